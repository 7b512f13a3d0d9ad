/* llama-server's own routes for text and tokens. */
#include "server/request.h"
#include "server/routes.h"
#include "server/wire.h"

/* ---- /completion and /infill ---- */

/* Leaves the object open. */
static void write_piece(generation *run, choice *one, slice text) {
    buffer *out = &run->call->out;
    json_format(out,
                "%r{'index':%d,'content':%S,'tokens_predicted':%d,'tokens_evaluated':%d,'tokens':[",
                run->stream ? SLICE("data: ") : SLICE(""), one->index, text,
                one->usage.generated_tokens, one->usage.prompt_tokens);
    for (size_t i = 0; i < one->tokens.count; i++)
        json_format(out, i ? ",%d" : "%d", one->tokens.items[i].chosen.token);
    buffer_append_char(out, ']');
    if (run->request.logprobs && one->tokens.count) {
        json_format(out, ",'completion_probabilities':");
        write_logprobs(run, one);
    }
    choice_clear_tokens(one);
}

/* Leaves the object open. */
static void write_result(generation *run, choice *one, slice text) {
    const char *stop_type = one->finish == STOKER_FINISH_STOP ? "word" : "eos";
    write_piece(run, one, text);
    json_format(&run->call->out,
                ",'stop':true,'model':%s,'stop_type':%s,'stopping_word':%S,'truncated':%b,"
                "'tokens_cached':%d,'generation_settings':",
                run->call->model_name, choice_was_cut(one) ? "limit" : stop_type, one->stop,
                one->finish == STOKER_FINISH_CONTEXT, one->usage.cached_tokens);
    write_settings(&run->call->out, &run->sampling, run->request.max_tokens);
    write_timings(run, one->usage);
}

static void write_whole(generation *run) {
    buffer *out = &run->call->out;
    if (run->choice_count > 1)
        buffer_append_char(out, '[');
    for (int i = 0; i < run->choice_count; i++) {
        write_separator(out);
        write_result(run, &run->choices[i], choice_text(run, &run->choices[i], PART_TEXT));
        buffer_append_char(out, '}');
    }
    if (run->choice_count > 1)
        buffer_append_char(out, ']');
}

static void stream_progress(generation *run, choice *one) {
    write_piece(run, one, SLICE(""));
    write_progress(run, one);
    json_format(&run->call->out, ",'stop':false}\n\n");
}

static void stream_delta(generation *run, choice *one, const part *grown, slice text) {
    (void)grown;
    write_piece(run, one, text);
    json_format(&run->call->out, ",'stop':false}\n\n");
}

static void stream_finish(generation *run, choice *one) {
    write_result(run, one, SLICE(""));
    write_event_end(run);
}

static generation *create(exchange *call) {
    static const reply_format format = {
        .whole = write_whole,
        .progress = stream_progress,
        .delta = stream_delta,
        .finish = stream_finish,
        .fail = write_error_event,
    };
    generation *run = generation_create(call, &format);
    if (!run)
        return NULL;
    const json *body = call->body;
    run->stream = field_bool(call, body, "stream", false);
    run->copies = field_int(call, body, "n_cmpl", 1, MAX_CHOICES, 1);
    run->request.report_tokens = field_bool(call, body, "return_tokens", false) || run->stream;
    const int top = field_int(call, body, "n_probs", 0, INT32_MAX, 0);
    if (top)
        request_want_logprobs(run, top);
    request_read_sampling(run, body);
    request_read_extensions(run);
    return run;
}

void llama_completion(exchange *call) {
    generation *run = create(call);
    if (!run)
        return;
    request_read_prompts(run, field(call, call->body, "prompt"));
    generation_start(run);
}

void llama_infill(exchange *call) {
    generation *run = create(call);
    if (!run)
        return;
    const json *extra = field_of_type(call, call->body, "input_extra", JSON_ARRAY);
    buffer prefix = {0};
    JSON_EACH (file, extra) {
        buffer_append_slice(&prefix, field_text(call, file, "text"));
        buffer_append_char(&prefix, '\n');
    }
    buffer_append_slice(&prefix,
                        json_slice(field_required(call, call->body, "input_prefix", JSON_STRING)));
    buffer_append_slice(&prefix, field_text(call, call->body, "prompt"));
    request_set_prompt(run, exchange_keep(call, &prefix));
    run->request.suffix = json_slice(field_required(call, call->body, "input_suffix", JSON_STRING));
    generation_start(run);
}

/* ---- Text and tokens ---- */

static void write_token(exchange *call, int32_t token, bool with_piece) {
    write_separator(&call->out);
    if (!with_piece) {
        json_format(&call->out, "%d", token);
        return;
    }
    const slice piece = stoker_token_text(call->model, token);
    json_format(&call->out, "{'id':%d,'piece':", token);
    if (utf8_valid_size(piece) == piece.size)
        json_format(&call->out, "%S", piece);
    else
        write_bytes(&call->out, piece);
    buffer_append_char(&call->out, '}');
}

void llama_tokenize(exchange *call) {
    const json *body = call->body;
    const slice text = json_slice(field_required(call, body, "content", JSON_STRING));
    const unsigned flags =
        (field_bool(call, body, "add_special", false) ? STOKER_ADD_SPECIAL : 0) |
        (field_bool(call, body, "parse_special", true) ? STOKER_PARSE_SPECIAL : 0);
    const bool with_pieces = field_bool(call, body, "with_pieces", false);
    if (!exchange_open_model(call, false))
        return;
    int32_t *tokens = NULL;
    size_t count = 0;
    stoker_error error;
    exchange_check(call, stoker_tokenize(call->model, text, flags, &tokens, &count, &error),
                   &error);
    json_format(&call->out, "{'tokens':[");
    for (size_t i = 0; i < count; i++)
        write_token(call, tokens[i], with_pieces);
    buffer_append_string(&call->out, "]}");
    stoker_free(tokens);
}

void llama_detokenize(exchange *call) {
    const json *ids = field_required(call, call->body, "tokens", JSON_ARRAY);
    if (!exchange_open_model(call, false))
        return;
    const raw_prompt tokens = request_read_tokens(call, ids);
    if (exchange_failed(call))
        return;
    char *text = NULL;
    size_t size = 0;
    stoker_error error;
    exchange_check(
        call,
        stoker_detokenize(call->model, tokens.tokens, tokens.token_count, &text, &size, &error),
        &error);
    json_format(&call->out, "{'content':%S}", (slice){text, size});
    stoker_free(text);
}

void llama_apply_template(exchange *call) {
    generation *run = generation_create(call, NULL);
    if (!run)
        return;
    int count = 0;
    request_read_chat(run);
    json_format(&call->out, "{'prompt':%S}", generation_render(run, &count));
}
