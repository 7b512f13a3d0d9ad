/* OpenAI's Chat Completions and Completions. */
#include "server/request.h"
#include "server/routes.h"
#include "server/wire.h"

typedef struct openai_state {
    bool include_usage;
    bool echo; /* Completions: the text begins with the prompt */
} openai_state;

static bool is_chat(const generation *run) {
    return !run->prompts;
}

static const char *finish_reason(const choice *one) {
    if (!one->ended)
        return NULL;
    if (choice_was_cut(one))
        return "length";
    return one->finish == STOKER_FINISH_TOOL_CALLS ? "tool_calls" : "stop";
}

/* Up to the first choice. */
static void write_head(generation *run) {
    const char *chat_object = run->stream ? "chat.completion.chunk" : "chat.completion";
    json_format(&run->call->out, "%r{'id':%s,'object':%s,'created':%D,'model':%s,'choices':[",
                run->stream ? SLICE("data: ") : SLICE(""), run->id,
                is_chat(run) ? chat_object : "text_completion", run->created,
                run->call->model_name);
}

static void write_usage(generation *run) {
    const stoker_usage usage = generation_usage(run);
    json_format(&run->call->out,
                ",'usage':{'prompt_tokens':%d,'completion_tokens':%d,'total_tokens':%d,"
                "'prompt_tokens_details':{'cached_tokens':%d},"
                "'completion_tokens_details':{'reasoning_tokens':%d}}",
                usage.prompt_tokens, usage.generated_tokens,
                usage.prompt_tokens + usage.generated_tokens, usage.cached_tokens,
                usage.reasoning_tokens);
    write_timings(run, usage);
}

/* The older form of Completions: four arrays side by side. */
static void write_logprob_columns(generation *run, choice *one) {
    static const char *const columns[] = {"tokens", "token_logprobs", "top_logprobs",
                                          "text_offset"};
    buffer *out = &run->call->out;
    const stoker_model *model = run->call->model;
    for (size_t column = 0; column < COUNT_OF(columns); column++) {
        json_format(out, ",%s:[", columns[column]);
        for (size_t i = 0; i < one->tokens.count; i++) {
            const sampled_token *token = &one->tokens.items[i];
            const slice text = stoker_token_text(model, token->chosen.token);
            write_separator(out);
            if (column == 0) {
                json_format(out, "%S", text);
            } else if (column == 1) {
                json_format(out, "%f", logprob_for_json(token->chosen.logprob));
            } else if (column == 2) {
                buffer_append_char(out, '{');
                for (size_t j = 0; j < token->top_count; j++) {
                    const stoker_logprob top = one->tops.items[token->top_begin + j];
                    write_separator(out);
                    json_format(out, "%S:%f", stoker_token_text(model, top.token),
                                logprob_for_json(top.logprob));
                }
                buffer_append_char(out, '}');
            } else {
                json_format(out, "%D", one->written_characters);
                for (size_t j = 0; j < text.size; j++)
                    one->written_characters += (text.data[j] & 0xc0) != 0x80;
            }
        }
        buffer_append_char(out, ']');
    }
}

/* What follows a choice's text or message. */
static void write_choice_end(generation *run, choice *one, const char *reason) {
    buffer *out = &run->call->out;
    choice_drop_end_token(one);
    if (one->tokens.count || (run->request.logprobs && !run->stream)) {
        json_format(out, ",'logprobs':{'content':");
        write_logprobs(run, one);
        if (!is_chat(run))
            write_logprob_columns(run, one);
        buffer_append_char(out, '}');
    } else {
        json_format(out, ",'logprobs':null");
    }
    choice_clear_tokens(one);
    json_format(out, ",'finish_reason':%s}", reason);
}

static void write_chunk_start(generation *run, const choice *one) {
    write_head(run);
    json_format(&run->call->out, "{'index':%d,", one->index);
}

static void write_chunk_end(generation *run, choice *one) {
    write_choice_end(run, one, NULL);
    buffer_append_string(&run->call->out, "]}\n\n");
}

/* Leaves the chunk open behind its choices. */
static void write_empty_chunk(generation *run, choice *one) {
    write_chunk_start(run, one);
    json_format(&run->call->out, is_chat(run) ? "'delta':{}" : "'text':''");
    write_choice_end(run, one, finish_reason(one));
    buffer_append_char(&run->call->out, ']');
}

static void stream_progress(generation *run, choice *one) {
    write_empty_chunk(run, one);
    write_progress(run, one);
    write_event_end(run);
}

static void stream_finish(generation *run, choice *one) {
    const openai_state *state = run->state;
    write_empty_chunk(run, one);
    if (!state->include_usage)
        write_timings(run, one->usage);
    write_event_end(run);
}

static void stream_end(generation *run) {
    const openai_state *state = run->state;
    if (state->include_usage) {
        write_head(run);
        buffer_append_char(&run->call->out, ']');
        write_usage(run);
        write_event_end(run);
    }
    buffer_append_string(&run->call->out, "data: [DONE]\n\n");
}

static void write_message(generation *run, const choice *one) {
    buffer *out = &run->call->out;
    const slice text = choice_text(run, one, PART_TEXT);
    const slice reasoning = choice_text(run, one, PART_REASONING);
    json_format(out, "'message':{'role':'assistant'");
    if (reasoning.size)
        json_format(out, ",'reasoning_content':%S", reasoning);
    bool has_calls = false;
    for (size_t i = 0; i < one->parts.count; i++) {
        const part *item = &one->parts.items[i];
        if (item->type != PART_CALL)
            continue;
        json_format(out, has_calls ? "," : ",'tool_calls':[");
        json_format(out, "{'id':%s,'type':'function','function':{'name':%s,'arguments':%S}}",
                    item->call_id, item->name, buffer_slice(&item->text));
        has_calls = true;
    }
    if (has_calls)
        buffer_append_char(out, ']');
    json_format(out, has_calls && !text.size ? ",'content':null}" : ",'content':%S}", text);
}

static slice echoed_prompt(const generation *run, const choice *one) {
    const openai_state *state = run->state;
    return state->echo ? run->prompts[one->index / run->copies].text : (slice){0};
}

static void write_whole(generation *run) {
    buffer *out = &run->call->out;
    write_head(run);
    for (int i = 0; i < run->choice_count; i++) {
        choice *one = &run->choices[i];
        write_separator(out);
        json_format(out, "{'index':%d,", i);
        if (is_chat(run)) {
            write_message(run, one);
        } else {
            json_format(out, "'text':'");
            json_write_escaped(out, echoed_prompt(run, one), false);
            json_write_escaped(out, choice_text(run, one, PART_TEXT), false);
            buffer_append_char(out, '"');
        }
        write_choice_end(run, one, finish_reason(one));
    }
    buffer_append_char(out, ']');
    write_usage(run);
    buffer_append_char(out, '}');
}

static generation *create(exchange *call, const reply_format *format) {
    openai_state *state = ARENA_NEW(&call->memory, openai_state, 1);
    generation *run = generation_create(call, format);
    if (!run)
        return NULL;
    const json *body = call->body;
    run->state = state;
    run->stream = field_bool(call, body, "stream", false);
    run->copies = field_int(call, body, "n", 1, MAX_CHOICES, 1);
    state->include_usage = field_bool(
        call, field_of_type(call, body, "stream_options", JSON_OBJECT), "include_usage", false);
    request_read_sampling(run, body);
    request_read_extensions(run);
    request_read_response_format(run, field_of_type(call, body, "response_format", JSON_OBJECT));
    return run;
}

/* ---- Chat Completions ---- */

static void chat_begin(generation *run) {
    for (int i = 0; i < run->choice_count; i++) {
        write_chunk_start(run, &run->choices[i]);
        json_format(&run->call->out, "'delta':{'role':'assistant','content':''}");
        write_chunk_end(run, &run->choices[i]);
    }
}

static void chat_open(generation *run, choice *one, const part *opened) {
    if (opened->type != PART_CALL)
        return;
    write_chunk_start(run, one);
    json_format(&run->call->out,
                "'delta':{'tool_calls':[{'index':%d,'id':%s,'type':'function',"
                "'function':{'name':%s,'arguments':''}}]}",
                opened->call_index, opened->call_id, opened->name);
    write_chunk_end(run, one);
}

static void chat_delta(generation *run, choice *one, const part *grown, slice text) {
    buffer *out = &run->call->out;
    write_chunk_start(run, one);
    if (grown->type == PART_CALL)
        json_format(out, "'delta':{'tool_calls':[{'index':%d,'function':{'arguments':%S}}]}",
                    grown->call_index, text);
    else
        json_format(out, "'delta':{%s:%S}",
                    grown->type == PART_TEXT ? "content" : "reasoning_content", text);
    write_chunk_end(run, one);
}

void openai_chat(exchange *call) {
    static const reply_format format = {
        .id_prefix = "chatcmpl-",
        .whole = write_whole,
        .begin = chat_begin,
        .progress = stream_progress,
        .open = chat_open,
        .delta = chat_delta,
        .finish = stream_finish,
        .end = stream_end,
        .fail = write_error_event,
    };
    generation *run = create(call, &format);
    if (!run)
        return;
    request_read_chat(run);
    request_read_logprobs(run);
    generation_start(run);
}

/* ---- Completions ---- */

static void completion_delta(generation *run, choice *one, const part *grown, slice text) {
    (void)grown;
    write_chunk_start(run, one);
    json_format(&run->call->out, "'text':%S", text);
    write_chunk_end(run, one);
}

static void completion_begin(generation *run) {
    for (int i = 0; i < run->choice_count; i++)
        if (echoed_prompt(run, &run->choices[i]).size)
            completion_delta(run, &run->choices[i], NULL, echoed_prompt(run, &run->choices[i]));
}

void openai_completions(exchange *call) {
    static const reply_format format = {
        .id_prefix = "cmpl-",
        .whole = write_whole,
        .begin = completion_begin,
        .progress = stream_progress,
        .delta = completion_delta,
        .finish = stream_finish,
        .end = stream_end,
        .fail = write_error_event,
    };
    generation *run = create(call, &format);
    if (!run)
        return;
    openai_state *state = run->state;
    request_read_prompts(run, field(call, call->body, "prompt"));
    const slice suffix = field_text(call, call->body, "suffix");
    if (suffix.size)
        run->request.suffix = suffix;
    const int top = field_int(call, call->body, "logprobs", 0, INT32_MAX, -1);
    if (top >= 0)
        request_want_logprobs(run, top);
    state->echo = field_bool(call, call->body, "echo", false);
    for (int i = 0; state->echo && run->prompts && i < run->prompt_count; i++)
        if (top >= 0 || run->prompts[i].tokens)
            REJECT(call, "\"echo\" works only for prompts of text, and without \"logprobs\"");
    generation_start(run);
}
