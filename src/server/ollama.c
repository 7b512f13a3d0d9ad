/* Ollama's routes. A stream is one JSON object a line. */
#include "server/request.h"
#include "server/routes.h"
#include "server/wire.h"

#include "base/thread.h"

#include <openssl/sha.h>
#include <stdio.h>
#include <time.h>

/* Clients choose features by this number, so it is the Ollama whose routes these match. */
#define OLLAMA_VERSION "0.13.0"

/* ---- Replies ---- */

static bool is_chat(const exchange *call) {
    return strcmp(call->path, "/api/chat") == 0;
}

/* Leaves the line open. `calls` are the parts to look through for whole calls. */
static void write_line_start(generation *run, slice text, slice thinking, const part *calls,
                             size_t count) {
    buffer *out = &run->call->out;
    json_format(out, "{'model':%s,'created_at':", run->call->model_name);
    write_time(out, time(NULL));
    json_format(
        out, is_chat(run->call) ? ",'message':{'role':'assistant','content':%S" : ",'response':%S",
        text);
    if (thinking.size)
        json_format(out, ",'thinking':%S", thinking);
    bool has_calls = false;
    for (size_t i = 0; i < count; i++) {
        /* Arguments are an object here, so a call that was cut short has no form. */
        if (calls[i].type != PART_CALL || !part_arguments(run, &calls[i]))
            continue;
        json_format(out, has_calls ? "," : ",'tool_calls':[");
        json_format(out, "{'id':%s,'function':{'index':%d,'name':%s,'arguments':%j}}",
                    calls[i].call_id, calls[i].call_index, calls[i].name,
                    part_arguments(run, &calls[i]));
        has_calls = true;
    }
    if (has_calls)
        buffer_append_char(out, ']');
    if (is_chat(run->call))
        buffer_append_char(out, '}');
}

static void write_new_logprobs(generation *run, choice *one) {
    choice_drop_end_token(one);
    if (one->tokens.count) {
        json_format(&run->call->out, ",'logprobs':");
        write_logprobs(run, one);
    }
    choice_clear_tokens(one);
}

static int64_t nanoseconds(double seconds) {
    return (int64_t)(seconds * 1e9);
}

static void write_last_line_end(generation *run) {
    choice *one = run->choices;
    const stoker_usage usage = one->usage;
    const double total = clock_seconds() - run->began;
    write_new_logprobs(run, one);
    json_format(&run->call->out,
                ",'done':true,'done_reason':%s,'total_duration':%D,'load_duration':%D,"
                "'prompt_eval_count':%d,'prompt_eval_duration':%D,'eval_count':%d,"
                "'eval_duration':%D}\n",
                choice_was_cut(one) ? "length" : "stop", nanoseconds(total),
                nanoseconds(run->load_seconds), usage.prompt_tokens,
                nanoseconds(usage.prompt_seconds), usage.generated_tokens,
                nanoseconds(usage.generation_seconds));
}

static void write_whole(generation *run) {
    const choice *one = run->choices;
    write_line_start(run, choice_text(run, one, PART_TEXT), choice_text(run, one, PART_REASONING),
                     one->parts.items, one->parts.count);
    write_last_line_end(run);
}

static void stream_line(generation *run, slice text, slice thinking, const part *call_part) {
    write_line_start(run, text, thinking, call_part, call_part != NULL);
    if (!run->choices->ended)
        write_new_logprobs(run, run->choices);
    json_format(&run->call->out, ",'done':false}\n");
}

static void stream_ping(generation *run) {
    stream_line(run, SLICE(""), SLICE(""), NULL);
}

static void stream_delta(generation *run, choice *one, const part *grown, slice text) {
    (void)one;
    if (grown->type == PART_TEXT)
        stream_line(run, text, SLICE(""), NULL);
    else if (grown->type == PART_REASONING)
        stream_line(run, SLICE(""), text, NULL);
}

static void stream_close(generation *run, choice *one, const part *closed) {
    (void)one;
    if (closed->type == PART_CALL)
        stream_line(run, SLICE(""), SLICE(""), closed);
}

static void stream_end(generation *run) {
    write_line_start(run, SLICE(""), SLICE(""), NULL, 0);
    write_last_line_end(run);
}

static void stream_fail(generation *run) {
    exchange_write_error(run->call);
    buffer_append_char(&run->call->out, '\n');
}

/* ---- Requests ---- */

static bool asks_to_unload(exchange *call) {
    const json *keep_alive = json_get(call->body, "keep_alive");
    const slice text = json_slice(keep_alive);
    return json_number(keep_alive, 1) == 0 || slice_is(text, "0") || slice_is(text, "0s") ||
           slice_is(text, "0m");
}

/* A request without input only loads or unloads its model. */
static void load_or_unload(exchange *call) {
    const bool unloads = asks_to_unload(call);
    if (!(unloads ? exchange_find_model(call) : exchange_open_model(call, true)))
        return;
    if (unloads)
        catalog_unload(call->service->models, call->entry);
    write_line_start(&(generation){.call = call}, SLICE(""), SLICE(""), NULL, 0);
    json_format(&call->out, ",'done':true,'done_reason':%s}\n", unloads ? "unload" : "load");
}

static generation *create(exchange *call) {
    static const reply_format format = {
        .stream_type = "application/x-ndjson",
        .whole = write_whole,
        .ping = stream_ping,
        .delta = stream_delta,
        .close = stream_close,
        .end = stream_end,
        .fail = stream_fail,
    };
    generation *run = generation_create(call, &format);
    if (!run)
        return NULL;
    run->stream = field_bool(call, call->body, "stream", true);
    call->inner_settings = field_of_type(call, call->body, "options", JSON_OBJECT);
    request_read_sampling(run, call->inner_settings);
    request_read_logprobs(run);
    const json *shape = field(call, call->body, "format");
    if (json_is(shape, JSON_OBJECT))
        run->request.schema = exchange_keep_json(call, shape).data;
    else if (slice_is(json_slice(shape), "json"))
        run->request.schema = JSON_MODE_SCHEMA;
    else if (shape && (!json_is(shape, JSON_STRING) || shape->string.size))
        REJECT(call, "\"format\" must be \"json\" or a JSON Schema");
    return run;
}

void ollama_chat(exchange *call) {
    if (!json_count(field_of_type(call, call->body, "messages", JSON_ARRAY))) {
        load_or_unload(call);
        return;
    }
    generation *run = create(call);
    if (!run)
        return;
    request_read_chat(run);
    generation_start(run);
}

void ollama_generate(exchange *call) {
    const slice prompt = field_text(call, call->body, "prompt");
    const slice suffix = field_text(call, call->body, "suffix");
    content_refuse_images(call, call->body);
    if (!prompt.size && !suffix.size) {
        load_or_unload(call);
        return;
    }
    generation *run = create(call);
    if (!run)
        return;
    if (field_bool(call, call->body, "raw", false) || suffix.size ||
        !stoker_model_get_info(call->model)->chat_template) {
        request_set_prompt(run, prompt);
        run->request.suffix = suffix.size ? suffix : (slice){0};
    } else {
        const slice system = field_text(call, call->body, "system");
        if (system.size)
            request_add_message(run, (stoker_message){.role = "system", .content = system});
        request_add_message(run, (stoker_message){.role = "user", .content = prompt});
        request_read_thinking(run);
    }
    generation_start(run);
}

/* ---- Models ---- */

static void write_details(buffer *out, const char *path, const char *family, uint64_t parameters,
                          const char *weight_type) {
    char size[32] = "";
    if (parameters >= 1000000000)
        snprintf(size, sizeof size, "%.1fB", (double)parameters / 1e9);
    else if (parameters)
        snprintf(size, sizeof size, "%.2fM", (double)parameters / 1e6);
    json_format(out,
                ",'details':{'parent_model':'','format':%s,'family':%s,'families':[%s],"
                "'parameter_size':%s,'quantization_level':%s}",
                slice_ends_with(slice_of(path), SLICE(".gguf")) ? "gguf" : "safetensors", family,
                family, size, weight_type);
}

/* Clients need something that tells one model from another; hashing the weights takes too long. */
static void write_digest(buffer *out, const model_summary *model) {
    unsigned char digest[SHA256_DIGEST_LENGTH] = {0};
    SHA256((const unsigned char *)model->path, strlen(model->path), digest);
    json_format(out, ",'digest':'");
    buffer_append_hex(out, digest, sizeof digest);
    buffer_append_char(out, '"');
}

static void list_models(exchange *call, bool only_loaded) {
    static const double FOR_EVER = 100 * 365 * 86400.0;
    buffer *out = &call->out;
    size_t count = 0;
    const model_summary *models =
        catalog_list(call->service->models, !only_loaded, &call->memory, &count);
    json_format(out, "{'models':[");
    for (size_t i = 0; i < count; i++) {
        const model_summary *model = &models[i];
        if (only_loaded && model->state != MODEL_LOADED)
            continue;
        const uint64_t memory = model->stats.weight_bytes + model->stats.cache_bytes;
        write_separator(out);
        json_format(out, "{'name':%s,'model':%s,'size':%D,'modified_at':", model->name, model->name,
                    (int64_t)(only_loaded ? memory : model->size));
        write_time(out, model->modified);
        write_digest(out, model);
        write_details(out, model->path, model->architecture, model->parameters, model->weight_type);
        if (only_loaded) {
            json_format(out, ",'context_length':%d,'size_vram':%D,'expires_at':", model->context,
                        (int64_t)(model->on_cpu ? 0 : memory));
            write_time(out, time(NULL) + (int64_t)MIN(model->sleeps_in, FOR_EVER));
        }
        buffer_append_char(out, '}');
    }
    buffer_append_string(out, "]}");
}

void ollama_tags(exchange *call) {
    list_models(call, false);
}

void ollama_ps(exchange *call) {
    list_models(call, true);
}

void ollama_show(exchange *call) {
    if (!exchange_open_model(call, false))
        return;
    buffer *out = &call->out;
    const stoker_model_info *info = stoker_model_get_info(call->model);
    const model_summary model = catalog_summarize(call->service->models, call->entry);
    /* Clients size their prompts by this, so it is the context in effect. */
    const int context = expected_context(call, model.context, info->trained_context);
    json_format(out,
                "{'modelfile':'','parameters':'num_ctx %d','template':%s,'modified_at':", context,
                info->chat_template ? info->chat_template : "");
    write_time(out, model.modified);
    write_details(out, model.path, info->architecture, info->parameters, info->weight_type);
    json_format(out,
                ",'model_info':{'general.architecture':%s,'general.basename':%s,"
                "'general.parameter_count':%D",
                info->architecture, model.name, (int64_t)info->parameters);
    const struct {
        const char *key;
        int value;
    } sizes[] = {{"context_length", context},
                 {"embedding_length", info->width},
                 {"block_count", info->layers},
                 {"vocab_size", info->vocabulary}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        json_format(out, ",%s:%d",
                    arena_printf(&call->memory, "%s.%s", info->architecture, sizes[i].key),
                    sizes[i].value);
    json_format(out, "},'capabilities':['completion'");
    json_format(out, info->chat_template ? ",'tools'" : "");
    json_format(out, info->has_reasoning ? ",'thinking'" : "");
    json_format(out, info->has_infill ? ",'insert']}" : "]}");
}

void ollama_version(exchange *call) {
    json_format(&call->out, "{'version':%s,'stoker':%s}", OLLAMA_VERSION, stoker_version());
}
