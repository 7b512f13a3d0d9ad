#include "chat/history.h"

#include "base/random.h"
#include "chat/markup.h"
#include "chat/turns.h"

#include <time.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum { SHORT_ID_SIZE = 9, LONG_ID_DIGITS = 24 };

/* Builds the template's variables. Running out of memory shows in `memory.failed`. */
typedef struct builder {
    dialect form; /* less what the repair takes from the template */
    history_repair repair;
    arena memory;
    markup marks;
    json messages;
} builder;

static const json empty_object = {.type = JSON_OBJECT}, empty_array = {.type = JSON_ARRAY};

static void set(builder *self, json *object, const char *key, json value) {
    json_set(&self->memory, object, key, value);
}

/* Moves a buffer's text into the builder's memory. */
static json keep(builder *self, buffer *text) {
    const char *copy = arena_copy(&self->memory, buffer_slice(text).data, text->size);
    const json kept = json_of_slice(copy ? (slice){copy, text->size} : SLICE(""));
    self->memory.failed |= text->failed;
    buffer_free(text);
    return kept;
}

static json message_of(builder *self, const char *role, json content) {
    json message = empty_object;
    set(self, &message, "role", json_of_string(role));
    set(self, &message, "content", content);
    return message;
}

/* ---- Calls and results ---- */

void call_id_write(const dialect *form, uint64_t seed, char id[CALL_ID_SIZE]) {
    static const char digits[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    char *at = stpcpy(id, form->short_ids ? "" : "call_");
    for (int i = 0; i < (form->short_ids ? SHORT_ID_SIZE : LONG_ID_DIGITS); i++)
        *at++ = digits[random_below(&seed, sizeof digits - 1)];
    *at = '\0';
}

/* The client's id if the template accepts it. A missing one is made from the call's position. */
static json id_of(builder *self, const turn *caller, size_t index, const char *sent) {
    const slice given = slice_of(sent);
    if (self->form.short_ids ? given.size == SHORT_ID_SIZE : given.size > 0)
        return json_of_slice(given);
    char id[CALL_ID_SIZE];
    const uint64_t position = (uint64_t)caller->calls.count << 32 | index;
    call_id_write(&self->form, given.size ? XXH3_64bits(given.data, given.size) : position, id);
    return json_of_string(arena_string(&self->memory, id));
}

/* The model must see what it wrote, or the tool's complaint about it makes no sense. */
static json arguments_of(builder *self, const stoker_tool_call *call) {
    const slice text = slice_trim(call->arguments);
    const json *parsed = NULL;
    if (text.size && json_parse(&self->memory, text, &parsed, NULL) == STOKER_OK &&
        json_is(parsed, JSON_OBJECT))
        return *parsed;
    json wrapped = empty_object;
    if (text.size && !slice_is(text, "null")) {
        buffer copy = {0};
        buffer_append_slice(&copy, text);
        set(self, &wrapped, "invalid_arguments", keep(self, &copy));
    }
    return wrapped;
}

static json function_of(builder *self, const stoker_tool_call *call, bool as_string) {
    json arguments = arguments_of(self, call), function = empty_object;
    if (as_string) {
        /* Clients send compact JSON back, but models write it with spaces. */
        buffer text = {0};
        json_write(&text, &arguments, &(json_style){.item_separator = ", ", .key_separator = ": "});
        arguments = keep(self, &text);
    }
    set(self, &function, "name",
        json_of_string(call->name && *call->name ? call->name : "unknown"));
    set(self, &function, "arguments", arguments);
    return function;
}

static json calls_of(builder *self, const turn *caller, size_t first, size_t count) {
    json calls = empty_array;
    for (size_t i = first; i < first + count; i++) {
        const stoker_tool_call *sent = &caller->calls.items[i];
        json call = empty_object;
        set(self, &call, "id", id_of(self, caller, i, sent->id));
        set(self, &call, "type", json_of_string("function"));
        set(self, &call, "function", function_of(self, sent, self->form.string_arguments));
        json_push(&self->memory, &calls, call);
    }
    return calls;
}

/* The call that the result at `position` answers: by id, or else by position. */
static size_t answered_call(const turn *caller, const turn *result, size_t position) {
    const size_t count = caller->calls.count;
    for (size_t i = 0; i < count && result->call_id; i++) {
        const size_t index = (position + i) % count;
        if (slice_is(slice_of(caller->calls.items[index].id), result->call_id))
            return index;
    }
    return MIN(position, count - 1);
}

static void push_result(builder *self, const turn *caller, size_t index, const turn *result) {
    const stoker_tool_call *call = &caller->calls.items[index];
    json message = message_of(self, "tool", json_of_slice(buffer_slice(&result->content)));
    const char *name = result->name ? result->name : call->name;
    set(self, &message, "tool_call_id", id_of(self, caller, index, call->id));
    set(self, &message, "name", json_of_string(name ? name : "unknown"));
    json_push(&self->memory, &self->messages, message);
}

/* ---- The assistant ---- */

/* Templates take all that stands before a closer for reasoning, and drop it. */
static void append_assistant_text(builder *self, const buffer *text, buffer *out) {
    const slice closer = slice_of(self->form.reasoning->closer);
    if (self->repair == HISTORY_AS_SENT && slice_find(buffer_slice(text), closer) == NOT_FOUND)
        buffer_append_slice(out, buffer_slice(text));
    else
        markup_write_hidden(&self->marks, buffer_slice(text), out);
}

static json content_part(builder *self, const char *type, json text) {
    json part = empty_object;
    set(self, &part, "type", json_of_string(type));
    set(self, &part, type, text);
    return part;
}

static void append_written_calls(builder *self, const turn *assistant, buffer *out) {
    json calls = empty_array;
    for (size_t i = 0; i < assistant->calls.count; i++)
        json_push(&self->memory, &calls, function_of(self, &assistant->calls.items[i], false));
    if (out->size && calls.count)
        buffer_append_char(out, '\n');
    markup_write_calls(&self->marks, self->form.calls, &calls, out);
}

/* Without the calls, unless they must be written into the text. */
static json assistant_message(builder *self, const turn *assistant) {
    const dialect *form = &self->form;
    buffer text = {0}, thought = {0};
    append_assistant_text(self, &assistant->reasoning, &thought);
    const bool moves_text = form->shows_calls && form->text_as_reasoning && assistant->calls.count;
    if (moves_text && thought.size && assistant->content.size)
        buffer_append_string(&thought, "\n\n");
    append_assistant_text(self, &assistant->content, moves_text ? &thought : &text);
    if (!form->shows_calls)
        append_written_calls(self, assistant, &text);

    const json content = keep(self, &text), reasoning = keep(self, &thought);
    json message = message_of(self, "assistant", content);
    if (reasoning.string.size && form->reasoning_parts) {
        json parts = empty_array;
        json_push(&self->memory, &parts, content_part(self, "thinking", reasoning));
        json_push(&self->memory, &parts, content_part(self, "text", content));
        set(self, &message, "content", parts);
    } else if (reasoning.string.size || form->needs_reasoning) {
        /* Each template reads one of these and ignores the others. */
        set(self, &message, "reasoning_content", reasoning);
        set(self, &message, "reasoning", reasoning);
        set(self, &message, "thinking", reasoning);
    }
    return message;
}

/* An assistant's turn and the results behind it. Where the template shows only one call in a turn,
 * each call becomes a turn of its own, followed by its results. */
static void push_exchange(builder *self, const turn *assistant, size_t result_count) {
    const turn *results = assistant + 1;
    size_t *answers = ARENA_NEW(&self->memory, size_t, result_count + 1);
    if (!answers)
        return;
    for (size_t i = 0; i < result_count; i++)
        answers[i] = answered_call(assistant, &results[i], i);

    const size_t count = assistant->calls.count;
    const size_t step = self->form.shows_calls && !self->form.shows_parallel_calls ? 1 : count;
    size_t first = 0;
    do {
        json message = assistant_message(self, first ? &(turn){0} : assistant);
        if (count && self->form.shows_calls)
            set(self, &message, "tool_calls", calls_of(self, assistant, first, step));
        json_push(&self->memory, &self->messages, message);
        for (size_t i = 0; i < result_count; i++)
            if (answers[i] >= first && answers[i] < first + step)
                push_result(self, assistant, answers[i], &results[i]);
        first += step;
    } while (first < count);
}

static void push_turns(builder *self, const turn_list *turns) {
    for (size_t i = 0; i < turns->count; i++) {
        const turn *next = &turns->items[i];
        if (next->role == TURN_ASSISTANT) {
            size_t results = 0;
            while (i + 1 + results < turns->count && next[1 + results].role == TURN_TOOL)
                results++;
            push_exchange(self, next, results);
            i += results;
        } else {
            json content = json_of_slice(buffer_slice(&next->content));
            if (self->repair == HISTORY_PLAIN) {
                buffer hidden = {0};
                markup_write_hidden(&self->marks, content.string, &hidden);
                content = keep(self, &hidden);
            }
            json_push(&self->memory, &self->messages,
                      message_of(self, next->role == TURN_USER ? "user" : "system", content));
        }
    }
}

/* ---- Variables ---- */

static json copy_members(builder *self, const json *object) {
    json copy = empty_object;
    if (json_is(object, JSON_OBJECT))
        JSON_EACH (member, object)
            json_push(&self->memory, &copy, *member);
    return copy;
}

static void set_default(builder *self, json *object, const char *key, json value) {
    if (!json_is_set(json_get(object, key)))
        set(self, object, key, value);
}

/* The fields that the protocol makes optional and templates take for granted. */
static json complete_tools(builder *self, const json *tools) {
    json completed = empty_array;
    JSON_EACH (sent, tools) {
        json tool = copy_members(self, sent);
        json function = copy_members(self, json_get(sent, "function"));
        json parameters = copy_members(self, json_get(&function, "parameters"));
        set_default(self, &parameters, "type", json_of_string("object"));
        set_default(self, &parameters, "properties", empty_object);
        set_default(self, &parameters, "required", empty_array);
        set_default(self, &function, "description", json_of_string(""));
        set(self, &function, "parameters", parameters);
        set_default(self, &tool, "type", json_of_string("function"));
        set(self, &tool, "function", function);
        json_push(&self->memory, &completed, tool);
    }
    return completed;
}

static stoker_status run_template(builder *self, const conversation *talk, jinja_output *output,
                                  stoker_error *error) {
    json trusted = empty_object, untrusted = copy_members(self, talk->variables);
    set(self, &trusted, "bos_token", json_of_slice(self->form.bos));
    set(self, &trusted, "eos_token", json_of_slice(self->form.eos));
    set_default(self, &untrusted, "add_generation_prompt",
                (json){.type = JSON_BOOL, .boolean = true});
    set(self, &untrusted, "messages", self->messages);
    if (talk->tools && self->form.shows_tools)
        set(self, &untrusted, "tools",
            self->repair == HISTORY_AS_SENT ? *talk->tools : complete_tools(self, talk->tools));
    if (self->memory.failed)
        return FAIL_MEMORY(error);
    TRY(jinja_render(self->form.template, &trusted, &untrusted, time(NULL), output, error));
    return markup_resolve(&self->marks, output) ? STOKER_OK : FAIL_MEMORY(error);
}

/* ---- Finding the questions again ---- */

static bool range_shows(const jinja_output *output, size_t index, const turn *question) {
    const text_range range = output->untrusted.items[index];
    const slice text = slice_range(buffer_slice(&output->text), range.begin, range.end);
    return slice_equal(slice_trim(text), slice_trim(buffer_slice(&question->content)));
}

/* A wrong or missing answer here only costs speed. */
static void locate_questions(const turn_list *turns, rendering *shown) {
    const jinja_output *output = &shown->output;
    size_t first = 0, slot = LAST_QUESTIONS, range = output->untrusted.count;
    while (first < turns->count && !turns->items[first].is_question)
        first++;
    for (size_t i = 0; i < range && first < turns->count && !shown->first_question; i++)
        if (range_shows(output, i, &turns->items[first]))
            shown->first_question = output->untrusted.items[i].begin;
    for (size_t i = turns->count; i-- > first && slot > 0;) {
        if (!turns->items[i].is_question)
            continue;
        while (range > 0 && !range_shows(output, range - 1, &turns->items[i]))
            range--;
        shown->question_ends[--slot] = range ? output->untrusted.items[--range].end : 0;
    }
}

stoker_status history_render(const dialect *form, const conversation *talk, history_repair repair,
                             rendering *shown, stoker_error *error) {
    builder self = {.form = *form, .repair = repair, .messages = empty_array};
    if (repair == HISTORY_PLAIN)
        self.form.shows_tools = self.form.shows_calls = self.form.shows_results = false;
    buffer instructions = {0};
    if (talk->tools && !self.form.shows_tools)
        markup_write_tools(&self.marks, form->calls, talk->tools, &instructions);
    self.memory.failed |= instructions.failed;

    turn_list turns = {0};
    stoker_status status =
        turns_arrange(&self.form, talk->messages, talk->message_count, buffer_slice(&instructions),
                      repair != HISTORY_AS_SENT, &turns, error);
    if (status == STOKER_OK) {
        push_turns(&self, &turns);
        status = run_template(&self, talk, &shown->output, error);
    }
    if (status == STOKER_OK)
        locate_questions(&turns, shown);
    turns_free(&turns);
    buffer_free(&instructions);
    markup_free(&self.marks);
    arena_free(&self.memory);
    return status;
}
