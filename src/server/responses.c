/* OpenAI's Responses, without stored state: the client sends the whole conversation. */
#include "server/request.h"
#include "server/routes.h"
#include "server/wire.h"

/* The model sees each tool as a function. A custom tool's free text is its argument "input". */
typedef struct offered_tool {
    const char *model_name; /* "namespace__name" inside a namespace */
    const char *name, *namespace;
    bool is_custom;
} offered_tool;

typedef struct responses_state {
    offered_tool *tools;
    size_t tool_count;
    int sequence_number;
} responses_state;

/* ---- The request ---- */

static const char *qualified_name(exchange *call, const char *namespace, const char *name) {
    return namespace && name ? arena_printf(&call->memory, "%s__%s", namespace, name) : name;
}

static void read_tool(generation *run, buffer *tools, const json *tool, const char *namespace) {
    exchange *call = run->call;
    responses_state *state = run->state;
    const slice type = json_slice(field_required(call, tool, "type", JSON_STRING));
    const bool is_custom = slice_is(type, "custom");
    if (slice_is(type, "namespace") && !namespace) {
        const char *name = json_string(field_required(call, tool, "name", JSON_STRING), "");
        JSON_EACH (member, json_get(tool, "tools"))
            read_tool(run, tools, member, name);
        return;
    }
    if (!is_custom && !slice_is(type, "function")) {
        exchange_ignore(call, type); /* a tool that a hosted service would run itself */
        return;
    }
    const char *name = json_string(field_required(call, tool, "name", JSON_STRING), NULL);
    const offered_tool offered = {qualified_name(call, namespace, name), name, namespace,
                                  is_custom};
    const json *schema = field_of_type(call, tool, "parameters", JSON_OBJECT);
    if (is_custom) {
        buffer text = {0};
        json_format(&text,
                    "{'type':'object','properties':{'input':{'type':'string','description':%s}},"
                    "'required':['input']}",
                    json_string(json_get(json_get(tool, "format"), "definition"), "free text"));
        json_parse(&call->memory, exchange_keep(call, &text), &schema, NULL);
    }
    if (exchange_failed(call))
        return;
    state->tools[state->tool_count++] = offered;
    tools_append(tools, offered.model_name, json_get(tool, "description"), schema);
}

/* One turn of the assistant's is several items: its reasoning, its text and each call. */
static stoker_message *assistant_turn(generation *run, part_type next) {
    const stoker_message *last = request_last_assistant(run);
    if (!last || (next == PART_TEXT && last->content.size) ||
        (next == PART_REASONING &&
         (last->reasoning.size || last->content.size || last->call_count)))
        request_add_message(run, (stoker_message){.role = "assistant"});
    return exchange_failed(run->call) ? NULL : request_last_assistant(run);
}

static void read_call(generation *run, const json *item) {
    exchange *call = run->call;
    json wrapped = {.type = JSON_OBJECT};
    const json *input = field(call, item, "input");
    if (input)
        json_set(&call->memory, &wrapped, "input", *input);
    if (assistant_turn(run, PART_CALL))
        request_add_call(run, field_string(call, item, "call_id"),
                         qualified_name(call, field_string(call, item, "namespace"),
                                        field_string(call, item, "name")),
                         input ? &wrapped : json_get(item, "arguments"));
}

static void read_item(generation *run, const json *item) {
    exchange *call = run->call;
    const slice type = field_text(call, item, "type");
    const char *role = field_string(call, item, "role");
    const json *content = field(call, item, "content");
    stoker_message *turn = NULL;
    if (slice_is(type, "function_call") || slice_is(type, "custom_tool_call")) {
        read_call(run, item);
    } else if (slice_is(type, "function_call_output") ||
               slice_is(type, "custom_tool_call_output")) {
        request_add_message(
            run, (stoker_message){.role = "tool",
                                  .content = content_flatten(call, field(call, item, "output")),
                                  .call_id = field_string(call, item, "call_id")});
    } else if (slice_is(type, "reasoning")) {
        const slice text =
            content_flatten(call, json_count(content) ? content : field(call, item, "summary"));
        if (text.size && (turn = assistant_turn(run, PART_REASONING)))
            turn->reasoning = text;
    } else if (slice_is(type, "item_reference")) {
        REJECT(call, "this server stores no items; send each whole, with \"store\": false");
    } else if (type.data && !slice_is(type, "message")) {
        exchange_ignore(call, type);
    } else if (!slice_is(slice_of(role), "assistant")) {
        request_add_message(
            run, (stoker_message){.role = role, .content = content_flatten(call, content)});
    } else if ((turn = assistant_turn(run, PART_TEXT))) {
        turn->content = content_flatten(call, content);
    }
}

static void read_input(generation *run) {
    exchange *call = run->call;
    if (field(call, call->body, "previous_response_id") || field(call, call->body, "conversation"))
        REJECT(call, "this server stores no responses; send the whole conversation as \"input\"");
    const slice instructions = field_text(call, call->body, "instructions");
    if (instructions.size)
        request_add_message(run, (stoker_message){.role = "system", .content = instructions});
    const json *input = field(call, call->body, "input");
    if (json_is(input, JSON_STRING))
        request_add_message(run, (stoker_message){.role = "user", .content = input->string});
    else if (!json_is(input, JSON_ARRAY))
        REJECT(call, "\"input\" must be a string or an array of items");
    JSON_EACH (item, input)
        read_item(run, item);
}

/* ---- Output items ---- */

static offered_tool tool_of(const generation *run, const part *item) {
    const responses_state *state = run->state;
    for (size_t i = 0; item->type == PART_CALL && i < state->tool_count; i++)
        if (strcmp(state->tools[i].model_name, item->name) == 0)
            return state->tools[i];
    return (offered_tool){.name = item->name};
}

static int index_of(const generation *run, const part *item) {
    return (int)(item - run->choices->parts.items);
}

static void write_item_id(generation *run, const part *item) {
    static const char *const prefixes[] = {
        [PART_TEXT] = "msg", [PART_REASONING] = "rs", [PART_CALL] = "fc"};
    buffer_printf(&run->call->out, "\"%s%s_%d\"", prefixes[item->type], strchr(run->id, '_'),
                  index_of(run, item));
}

static void write_content(generation *run, const part *item) {
    json_format(&run->call->out,
                item->type == PART_TEXT
                    ? "{'type':'output_text','text':%S,'annotations':[],'logprobs':[]}"
                    : "{'type':'reasoning_text','text':%S}",
                buffer_slice(&item->text));
}

static void write_item(generation *run, const part *item, bool finished) {
    buffer *out = &run->call->out;
    const choice *one = run->choices;
    const bool cut = choice_was_cut(one) && item == &one->parts.items[one->parts.count - 1];
    json_format(out, "{'id':");
    write_item_id(run, item);
    json_format(out, ",'status':%s", !finished ? "in_progress" : cut ? "incomplete" : "completed");
    if (item->type != PART_CALL) {
        json_format(out, item->type == PART_TEXT
                             ? ",'type':'message','role':'assistant','content':["
                             : ",'type':'reasoning','summary':[],'content':[");
        if (finished)
            write_content(run, item);
        buffer_append_string(out, "]}");
        return;
    }
    const offered_tool tool = tool_of(run, item);
    json_format(out, ",'call_id':%s,'name':%s", item->call_id, tool.name);
    if (tool.namespace)
        json_format(out, ",'namespace':%s", tool.namespace);
    if (tool.is_custom)
        json_format(out, ",'type':'custom_tool_call','input':%S}",
                    json_slice(json_get(part_arguments(run, item), "input")));
    else
        json_format(out, ",'type':'function_call','arguments':%S}", buffer_slice(&item->text));
}

static void write_outcome(generation *run) {
    buffer *out = &run->call->out;
    const choice *one = run->choices;
    const stoker_usage usage = one->usage;
    json_format(out,
                choice_was_cut(one)
                    ? ",'status':'incomplete','incomplete_details':{'reason':'max_output_tokens'}"
                    : ",'status':'completed','incomplete_details':null");
    json_format(out, ",'error':null,'output':[");
    for (size_t i = 0; i < one->parts.count; i++) {
        write_separator(out);
        write_item(run, &one->parts.items[i], true);
    }
    json_format(out,
                "],'usage':{'input_tokens':%d,'output_tokens':%d,'total_tokens':%d,"
                "'input_tokens_details':{'cached_tokens':%d,'cache_write_tokens':0},"
                "'output_tokens_details':{'reasoning_tokens':%d}}",
                usage.prompt_tokens, usage.generated_tokens,
                usage.prompt_tokens + usage.generated_tokens, usage.cached_tokens,
                usage.reasoning_tokens);
    write_timings(run, usage);
}

static void write_response(generation *run) {
    exchange *call = run->call;
    const json *tools = json_get(call->body, "tools");
    const json *tool_choice = json_get(call->body, "tool_choice");
    json_format(&call->out,
                "{'id':%s,'object':'response','created_at':%D,'model':%s,'store':false,"
                "'parallel_tool_calls':%b",
                run->id, run->created, call->model_name, !run->request.single_tool_call);
    json_format(&call->out, json_is_set(tools) ? ",'tools':%j" : ",'tools':[]", tools);
    json_format(&call->out,
                json_is_set(tool_choice) ? ",'tool_choice':%j" : ",'tool_choice':'auto'",
                tool_choice);
    if (exchange_failed(call))
        json_format(&call->out,
                    ",'status':'failed','output':[],'error':{'code':'server_error','message':%s}",
                    call->error.message);
    else if (run->done)
        write_outcome(run);
    else
        json_format(&call->out, ",'status':'in_progress','output':[]");
    buffer_append_char(&call->out, '}');
}

/* ---- The stream ---- */

static void begin_event(generation *run, const char *type) {
    responses_state *state = run->state;
    write_event_start(run, type);
    json_format(&run->call->out, ",'sequence_number':%d", state->sequence_number++);
}

static void response_event(generation *run, const char *type) {
    begin_event(run, type);
    json_format(&run->call->out, ",'response':");
    write_response(run);
    write_event_end(run);
}

static void item_event(generation *run, const char *type, const part *item, bool finished) {
    begin_event(run, type);
    json_format(&run->call->out, ",'output_index':%d,'item':", index_of(run, item));
    write_item(run, item, finished);
    write_event_end(run);
}

static void begin_inner_event(generation *run, const char *type, const part *item) {
    begin_event(run, type);
    json_format(&run->call->out, ",'output_index':%d,'item_id':", index_of(run, item));
    write_item_id(run, item);
    if (item->type != PART_CALL)
        json_format(&run->call->out, ",'content_index':0");
}

static void content_event(generation *run, const char *type, const part *item) {
    if (item->type == PART_CALL)
        return;
    begin_inner_event(run, type, item);
    json_format(&run->call->out, ",'part':");
    write_content(run, item);
    write_event_end(run);
}

static void text_event(generation *run, const part *item, slice text, bool whole) {
    static const struct {
        const char *delta, *done, *key;
    } names[] = {
        [PART_TEXT] = {"response.output_text.delta", "response.output_text.done", "text"},
        [PART_REASONING] = {"response.reasoning_text.delta", "response.reasoning_text.done",
                            "text"},
        [PART_CALL] = {"response.function_call_arguments.delta",
                       "response.function_call_arguments.done", "arguments"},
    };
    if (tool_of(run, item).is_custom)
        return; /* its input is known only once the arguments are whole */
    begin_inner_event(run, whole ? names[item->type].done : names[item->type].delta, item);
    json_format(&run->call->out, ",%s:%S", whole ? names[item->type].key : "delta", text);
    if (item->type == PART_TEXT)
        json_format(&run->call->out, ",'logprobs':[]");
    write_event_end(run);
}

/* Codex does not count a comment as a sign of life. */
static void stream_ping(generation *run) {
    response_event(run, "response.in_progress");
}

static void stream_begin(generation *run) {
    response_event(run, "response.created");
    stream_ping(run);
}

static void stream_open(generation *run, choice *one, const part *opened) {
    (void)one;
    item_event(run, "response.output_item.added", opened, false);
    content_event(run, "response.content_part.added", opened);
}

static void stream_delta(generation *run, choice *one, const part *grown, slice text) {
    (void)one;
    text_event(run, grown, text, false);
}

static void stream_close(generation *run, choice *one, const part *closed) {
    (void)one;
    text_event(run, closed, buffer_slice(&closed->text), true);
    content_event(run, "response.content_part.done", closed);
    item_event(run, "response.output_item.done", closed, true);
}

static void stream_end(generation *run) {
    response_event(run,
                   choice_was_cut(run->choices) ? "response.incomplete" : "response.completed");
}

static void stream_fail(generation *run) {
    response_event(run, "response.failed");
}

void responses_create(exchange *call) {
    static const reply_format format = {
        .id_prefix = "resp_",
        .whole = write_response,
        .begin = stream_begin,
        .ping = stream_ping,
        .open = stream_open,
        .delta = stream_delta,
        .close = stream_close,
        .end = stream_end,
        .fail = stream_fail,
    };
    const json *offered = field_of_type(call, call->body, "tools", JSON_ARRAY);
    size_t most_tools = 0;
    JSON_EACH (tool, offered)
        most_tools += 1 + json_count(json_get(tool, "tools"));
    responses_state *state = ARENA_NEW(&call->memory, responses_state, 1);
    offered_tool *room = ARENA_NEW(&call->memory, offered_tool, most_tools);
    generation *run = generation_create(call, &format);
    if (!run)
        return;
    state->tools = room;
    run->state = state;
    run->stream = field_bool(call, call->body, "stream", false);
    read_input(run);
    buffer tools = {0};
    JSON_EACH (tool, offered)
        read_tool(run, &tools, tool, NULL);
    request_set_tools(run, &tools);
    request_read_tool_choice(run);
    request_read_sampling(run, call->body);
    request_read_thinking(run);
    const json *text = field_of_type(call, call->body, "text", JSON_OBJECT);
    request_read_response_format(run, field_of_type(call, text, "format", JSON_OBJECT));
    generation_start(run);
}
