/* Anthropic's Messages. */
#include "server/request.h"
#include "server/routes.h"
#include "server/wire.h"

/* ---- The request ---- */

/* Claude Code opens the system text with "x-anthropic-billing-header: key=value; ...", which
 * differs in every request and would leave nothing to reuse. */
static slice without_billing_line(slice text) {
    const slice label = SLICE("x-anthropic-billing-header:");
    if (!slice_starts_with(text, label))
        return text;
    const char *at = text.data + label.size;
    for (;;) {
        at += strspn(at, " ");
        const size_t size = strcspn(at, "; \r\n");
        if (!memchr(at, '=', size))
            break;
        at += size + (at[size] == ';');
    }
    at += strspn(at, "\r\n");
    return slice_range(text, (size_t)(at - text.data), text.size);
}

static bool is_block(const json *block, const char *type) {
    return slice_is(json_slice(json_get(block, "type")), type);
}

/* Tool results become messages of their own, before the rest. */
static void read_blocks(generation *run, const char *role, const json *blocks) {
    exchange *call = run->call;
    buffer text = {0};
    buffer thoughts = {0};
    bool has_results = false;
    JSON_EACH (block, blocks) {
        if (is_block(block, "tool_result")) {
            const slice result = content_flatten(call, field(call, block, "content"));
            request_add_message(
                run, (stoker_message){.role = "tool",
                                      .content = result,
                                      .call_id = field_string(call, block, "tool_use_id")});
            has_results = true;
        } else if (is_block(block, "thinking")) {
            buffer_append_slice(&thoughts, field_text(call, block, "thinking"));
        } else if (!is_block(block, "tool_use")) {
            content_append(call, &text, block);
        }
    }
    const stoker_message message = {
        .role = role,
        .content = exchange_keep(call, &text),
        .reasoning = exchange_keep(call, &thoughts),
    };
    if (message.content.size || !has_results)
        request_add_message(run, message);
    JSON_EACH (block, blocks)
        if (is_block(block, "tool_use"))
            request_add_call(run, field_string(call, block, "id"),
                             field_string(call, block, "name"), json_get(block, "input"));
}

static void read_tools(generation *run) {
    exchange *call = run->call;
    const json *offered = field_of_type(call, call->body, "tools", JSON_ARRAY);
    buffer tools = {0};
    JSON_EACH (tool, offered) {
        const json *schema = field_of_type(call, tool, "input_schema", JSON_OBJECT);
        const slice type = field_text(call, tool, "type");
        if (!schema && type.data && !slice_is(type, "custom"))
            exchange_ignore(call, type); /* a tool that only Anthropic's own models know */
        else
            tools_append(&tools, json_string(field_required(call, tool, "name", JSON_STRING), ""),
                         json_get(tool, "description"), schema);
    }
    request_set_tools(run, &tools);
    request_read_tool_choice(run);
}

static void read_request(generation *run) {
    exchange *call = run->call;
    const json *body = call->body;
    const slice system = without_billing_line(content_flatten(call, field(call, body, "system")));
    if (system.size)
        request_add_message(run, (stoker_message){.role = "system", .content = system});
    const json *messages = field_required(call, body, "messages", JSON_ARRAY);
    JSON_EACH (message, messages) {
        const char *role = field_string(call, message, "role");
        const json *content = field(call, message, "content");
        if (json_is(content, JSON_ARRAY))
            read_blocks(run, role, content);
        else
            request_add_message(
                run, (stoker_message){.role = role, .content = content_flatten(call, content)});
    }
    request_continue_assistant(run);
    read_tools(run);
    /* In this protocol a model thinks only when it is asked to. */
    if (run->request.reasoning == STOKER_REASONING_AUTO)
        run->request.reasoning = STOKER_REASONING_OFF;
    request_read_thinking(run);
    const json *output = field_of_type(call, body, "output_config", JSON_OBJECT);
    request_read_effort(run, field_string(call, output, "effort"));
    request_read_response_format(run, field_of_type(call, output, "format", JSON_OBJECT));
    request_read_response_format(run, field_of_type(call, body, "output_format", JSON_OBJECT));
}

/* ---- The reply ---- */

static void write_block(generation *run, const part *block) {
    buffer *out = &run->call->out;
    if (block->type == PART_TEXT) {
        json_format(out, "{'type':'text','text':%S}", buffer_slice(&block->text));
    } else if (block->type == PART_REASONING) {
        json_format(out, "{'type':'thinking','thinking':%S,'signature':''}",
                    buffer_slice(&block->text));
    } else {
        json_format(out, "{'type':'tool_use','id':%s,'name':%s,'input':%r}", block->call_id,
                    block->name,
                    part_arguments(run, block) ? buffer_slice(&block->text) : SLICE("{}"));
    }
}

static void write_stop(generation *run) {
    static const char *const reasons[] = {
        [STOKER_FINISH_END] = "end_turn",
        [STOKER_FINISH_STOP] = "stop_sequence",
        [STOKER_FINISH_TOOL_CALLS] = "tool_use",
        [STOKER_FINISH_MAX_TOKENS] = "max_tokens",
        [STOKER_FINISH_CONTEXT] = "model_context_window_exceeded",
    };
    const choice *one = run->choices;
    json_format(&run->call->out, "'stop_reason':%s,'stop_sequence':%s",
                one->ended ? reasons[one->finish] : NULL, one->stop.data);
}

static void write_usage(generation *run) {
    const stoker_usage usage = run->choices->usage;
    /* Here, unlike everywhere else, the input does not include what was cached. */
    json_format(&run->call->out,
                ",'usage':{'input_tokens':%d,'cache_read_input_tokens':%d,"
                "'cache_creation_input_tokens':0,'output_tokens':%d}",
                usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens,
                usage.generated_tokens);
}

static void write_message(generation *run) {
    buffer *out = &run->call->out;
    json_format(out, "{'id':%s,'type':'message','role':'assistant','model':%s,'content':[", run->id,
                run->call->model_name);
    for (size_t i = 0; i < run->choices->parts.count; i++) {
        write_separator(out);
        write_block(run, &run->choices->parts.items[i]);
    }
    buffer_append_string(out, "],");
    write_stop(run);
    write_usage(run);
    buffer_append_char(out, '}');
}

static void stream_begin(generation *run) {
    write_event_start(run, "message_start");
    json_format(&run->call->out, ",'message':");
    write_message(run);
    write_event_end(run);
}

static void stream_ping(generation *run) {
    write_event_start(run, "ping");
    write_event_end(run);
}

static void begin_block_event(generation *run, const char *type, const choice *one) {
    write_event_start(run, type);
    json_format(&run->call->out, ",'index':%d", (int)one->parts.count - 1);
}

static void stream_open(generation *run, choice *one, const part *opened) {
    begin_block_event(run, "content_block_start", one);
    json_format(&run->call->out, ",'content_block':");
    write_block(run, opened);
    write_event_end(run);
}

static void stream_delta(generation *run, choice *one, const part *grown, slice text) {
    static const char *const deltas[] = {
        [PART_TEXT] = ",'delta':{'type':'text_delta','text':%S}",
        [PART_REASONING] = ",'delta':{'type':'thinking_delta','thinking':%S}",
        [PART_CALL] = ",'delta':{'type':'input_json_delta','partial_json':%S}",
    };
    begin_block_event(run, "content_block_delta", one);
    json_format(&run->call->out, deltas[grown->type], text);
    write_event_end(run);
}

static void stream_close(generation *run, choice *one, const part *closed) {
    (void)closed;
    begin_block_event(run, "content_block_stop", one);
    write_event_end(run);
}

static void stream_end(generation *run) {
    write_event_start(run, "message_delta");
    json_format(&run->call->out, ",'delta':{");
    write_stop(run);
    buffer_append_char(&run->call->out, '}');
    write_usage(run);
    write_event_end(run);
    write_event_start(run, "message_stop");
    write_event_end(run);
}

static void stream_fail(generation *run) {
    buffer_append_string(&run->call->out, "event: error\n");
    write_error_event(run);
}

void anthropic_messages(exchange *call) {
    static const reply_format format = {
        .id_prefix = "msg_",
        .whole = write_message,
        .begin = stream_begin,
        .ping = stream_ping,
        .open = stream_open,
        .delta = stream_delta,
        .close = stream_close,
        .end = stream_end,
        .fail = stream_fail,
    };
    generation *run = generation_create(call, &format);
    if (!run)
        return;
    run->stream = field_bool(call, call->body, "stream", false);
    read_request(run);
    request_read_sampling(run, call->body);
    generation_start(run);
}

void anthropic_count_tokens(exchange *call) {
    generation *run = generation_create(call, NULL);
    if (!run)
        return;
    int count = 0;
    read_request(run);
    generation_render(run, &count);
    json_format(&call->out, "{'input_tokens':%d}", count);
}
