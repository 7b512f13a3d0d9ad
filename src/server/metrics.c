/* /metrics in Prometheus's text format. What llama-server also measures has its names, and what
 * routers look for has vLLM's too. */
#include "server/routes.h"

#include <inttypes.h>

typedef struct metric {
    const char *name, *help;
    double value;
} metric;

enum { MODEL_METRIC_COUNT = 18 };

static double ratio(uint64_t count, double whole) {
    return whole > 0 ? (double)count / whole : 0;
}

static metric model_metric(const stoker_model_stats *stats, size_t index) {
    const uint64_t computed = stats->prompt_tokens - stats->cached_tokens;
    const metric metrics[MODEL_METRIC_COUNT] = {
        {"llamacpp:prompt_tokens_total", "Prompt tokens computed.", (double)computed},
        {"llamacpp:prompt_seconds_total", "Time spent on prompts.", stats->prompt_seconds},
        {"llamacpp:prompt_tokens_seconds", "Mean speed of reading prompts, in tokens a second.",
         ratio(computed, stats->prompt_seconds)},
        {"llamacpp:tokens_predicted_total", "Tokens generated.", (double)stats->generated_tokens},
        {"llamacpp:tokens_predicted_seconds_total", "Time spent generating.",
         stats->generation_seconds},
        {"llamacpp:predicted_tokens_seconds", "Mean speed of generating, in tokens a second.",
         ratio(stats->generated_tokens, stats->generation_seconds)},
        {"llamacpp:requests_processing", "Requests running.", stats->running},
        {"llamacpp:requests_deferred", "Requests waiting.", stats->waiting},
        {"vllm:num_requests_running", "Requests running.", stats->running},
        {"vllm:num_requests_waiting", "Requests waiting.", stats->waiting},
        {"vllm:kv_cache_usage_perc", "The share of the cache that running requests hold, up to 1.",
         ratio(stats->cache_active, (double)stats->cache_capacity)},
        {"stoker:prompt_tokens_cached_total", "Prompt tokens taken from the cache.",
         (double)stats->cached_tokens},
        {"stoker:cache_capacity_tokens", "Tokens that the cache can hold.",
         (double)stats->cache_capacity},
        {"stoker:cache_active_tokens", "Cached tokens of running requests.",
         (double)stats->cache_active},
        {"stoker:cache_kept_tokens", "Cached tokens kept for later requests.",
         (double)stats->cache_kept},
        {"stoker:cache_bytes", "Memory of the cache.", (double)stats->cache_bytes},
        {"stoker:weight_bytes", "Memory of the weights.", (double)stats->weight_bytes},
        {"stoker:healthy", "0 from a device fault until the device works again.", stats->healthy},
    };
    return metrics[index];
}

static void write_heading(buffer *out, const char *name, const char *help) {
    buffer_printf(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name,
                  slice_ends_with(slice_of(name), SLICE("_total")) ? "counter" : "gauge");
}

static void write_label_value(buffer *out, const char *value) {
    buffer valid = {0};
    buffer_append_utf8(&valid, slice_of(value));
    for (size_t i = 0; i < valid.size; i++) {
        if (strchr("\\\"\n", valid.data[i]))
            buffer_append_char(out, '\\');
        buffer_append_char(out, valid.data[i] == '\n' ? 'n' : valid.data[i]);
    }
    buffer_free(&valid);
}

void metrics_show(exchange *call) {
    buffer *out = &call->out;
    size_t count = 0;
    const model_summary *models = catalog_list(call->service->models, false, &call->memory, &count);
    for (size_t index = 0; index < MODEL_METRIC_COUNT; index++) {
        const metric named = model_metric(&(stoker_model_stats){0}, index);
        write_heading(out, named.name, named.help);
        for (size_t i = 0; i < count; i++) {
            if (models[i].state != MODEL_LOADED)
                continue;
            const bool is_vllm = slice_starts_with(slice_of(named.name), SLICE("vllm:"));
            buffer_printf(out, "%s{%s=\"", named.name, is_vllm ? "model_name" : "model");
            write_label_value(out, models[i].name);
            buffer_printf(out, "\"} %.15g\n", model_metric(&models[i].stats, index).value);
        }
    }
    write_heading(out, "stoker:replies_total", "Replies, by how they ended.");
    for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++)
        buffer_printf(out, "stoker:replies_total{finish=\"%s\"} %" PRId64 "\n",
                      outcome_names[outcome], (int64_t)call->service->outcomes[outcome]);
    write_heading(out, "stoker:refusals_total", "Requests refused before any work.");
    buffer_printf(out, "stoker:refusals_total %" PRId64 "\n", (int64_t)call->service->refusals);
    call->content_type = "text/plain; version=0.0.4; charset=utf-8";
}
