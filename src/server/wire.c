#include "server/wire.h"

#include <time.h>

void write_separator(buffer *out) {
    if (out->size && !strchr("[{", out->data[out->size - 1]))
        buffer_append_char(out, ',');
}

void write_event_start(generation *run, const char *type) {
    buffer_printf(&run->call->out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

void write_event_end(generation *run) {
    buffer_append_string(&run->call->out, "}\n\n");
}

void write_error_event(generation *run) {
    buffer_append_string(&run->call->out, "data: ");
    exchange_write_error(run->call);
    buffer_append_string(&run->call->out, "\n\n");
}

void choice_drop_end_token(choice *one) {
    if (one->ended && one->tokens.count &&
        (one->finish == STOKER_FINISH_END || one->finish == STOKER_FINISH_TOOL_CALLS))
        one->tokens.count--;
}

void choice_clear_tokens(choice *one) {
    one->tokens.count = 0;
    one->tops.count = 0;
}

double logprob_for_json(float logprob) {
    return MAX(logprob, -9999);
}

void write_bytes(buffer *out, slice bytes) {
    buffer_append_char(out, '[');
    for (size_t i = 0; i < bytes.size; i++)
        buffer_printf(out, "%s%d", i ? "," : "", (unsigned char)bytes.data[i]);
    buffer_append_char(out, ']');
}

/* Leaves the object open. */
static void write_logprob(generation *run, stoker_logprob token) {
    buffer *out = &run->call->out;
    const slice text = stoker_token_text(run->call->model, token.token);
    write_separator(out);
    json_format(out, "{'id':%d,'token':%S,'bytes':", token.token, text);
    write_bytes(out, text);
    /* Nine digits name a float exactly, and a whole vocabulary is too much for a shorter search. */
    buffer_printf(out, ",\"logprob\":%.9g", logprob_for_json(token.logprob));
}

void write_logprobs(generation *run, const choice *one) {
    buffer *out = &run->call->out;
    buffer_append_char(out, '[');
    for (size_t i = 0; i < one->tokens.count; i++) {
        const sampled_token *token = &one->tokens.items[i];
        write_logprob(run, token->chosen);
        json_format(out, ",'top_logprobs':[");
        for (size_t j = 0; j < token->top_count; j++) {
            write_logprob(run, one->tops.items[token->top_begin + j]);
            buffer_append_char(out, '}');
        }
        buffer_append_string(out, "]}");
    }
    buffer_append_char(out, ']');
}

static void write_rate(buffer *out, const char *name, int tokens, double seconds, double speed) {
    buffer_printf(
        out, ",\"%s_n\":%d,\"%s_ms\":%.3f,\"%s_per_token_ms\":%.3f,\"%s_per_second\":%.3f", name,
        tokens, name, 1000 * seconds, name, speed > 0 ? 1000 / speed : 0, name, speed);
}

void write_timings(generation *run, stoker_usage usage) {
    buffer *out = &run->call->out;
    json_format(out, ",'timings':{'cache_n':%d", usage.cached_tokens);
    write_rate(out, "prompt", usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds,
               usage_prompt_speed(&usage));
    write_rate(out, "predicted", usage.generated_tokens, usage.generation_seconds,
               usage_reply_speed(&usage));
    if (usage.drafted_tokens)
        json_format(out, ",'draft_n':%d,'draft_n_accepted':%d", usage.drafted_tokens,
                    usage.accepted_tokens);
    if (usage.restored_tokens)
        json_format(out, ",'cache_disk_n':%d", usage.restored_tokens);
    if (usage.miss.cause) {
        json_format(out, ",'cache_miss':{'cause':%s,'position':%d,'place':%s,'n':%d",
                    usage.miss.cause == STOKER_MISS_CHANGED ? "changed" : "evicted",
                    usage.miss.position, usage.miss.place, usage.miss.tokens);
        buffer_printf(out, ",\"ms\":%.3f}", 1000 * usage.miss.seconds);
    }
    buffer_append_char(out, '}');
}

void write_progress(generation *run, const choice *one) {
    json_format(&run->call->out,
                ",'prompt_progress':{'total':%d,'cache':%d,'processed':%d,'time_ms':%D}",
                one->usage.prompt_tokens, one->usage.cached_tokens, one->usage.read_tokens,
                (int64_t)(1000 * one->usage.prompt_seconds));
}

void write_settings(buffer *out, const stoker_sampling *sampling, int max_tokens) {
    json_format(out,
                "{'n_predict':%d,'seed':%D,'temperature':%f,'top_k':%d,'top_p':%f,'min_p':%f,"
                "'repeat_last_n':%d,'repeat_penalty':%f,'presence_penalty':%f,"
                "'frequency_penalty':%f}",
                max_tokens ? MAX(max_tokens, 0) : -1, sampling->seed, sampling->temperature,
                sampling->top_k, sampling->top_p, sampling->min_p, sampling->penalty_window,
                sampling->repeat_penalty, sampling->presence_penalty, sampling->frequency_penalty);
}

void write_time(buffer *out, int64_t seconds) {
    const time_t moment = seconds;
    struct tm parts;
    char text[64] = "";
    if (gmtime_r(&moment, &parts))
        strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    json_format(out, "%s", text);
}
