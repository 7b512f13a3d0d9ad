#include "chat/recall.h"

#include "base/battery.h"
#include "chat/pattern.h"

#include <stdio.h>
#include <stdlib.h>

enum { HEAD_SIZE = 32, LONGEST_NAME = 64 };

/* ---- Keeping the request ---- */

static const char *keep_string(recall *self, const char *string) {
    return string ? arena_string(&self->memory, string) : NULL;
}

static slice keep_text(recall *self, slice text) {
    return (slice){text.data ? arena_copy(&self->memory, text.data, text.size) : NULL, text.size};
}

static stoker_message keep_message(recall *self, const stoker_message *sent) {
    stoker_tool_call *calls =
        sent->call_count ? ARENA_NEW(&self->memory, stoker_tool_call, sent->call_count) : NULL;
    for (size_t i = 0; calls && i < sent->call_count; i++)
        calls[i] = (stoker_tool_call){keep_string(self, sent->calls[i].id),
                                      keep_string(self, sent->calls[i].name),
                                      keep_text(self, sent->calls[i].arguments)};
    return (stoker_message){
        .role = keep_string(self, sent->role),
        .content = keep_text(self, sent->content),
        .reasoning = keep_text(self, sent->reasoning),
        .calls = calls,
        .call_count = sent->call_count,
        .call_id = keep_string(self, sent->call_id),
        .name = keep_string(self, sent->name),
    };
}

stoker_status recall_keep(recall *self, const stoker_request *request, stoker_error *error) {
    if (!request->message_count)
        return STOKER_OK;
    self->messages = ARENA_NEW(&self->memory, stoker_message, request->message_count + 2);
    for (size_t i = 0; self->messages && i < request->message_count; i++)
        self->messages[i] = keep_message(self, &request->messages[i]);
    self->request = (stoker_request){
        .messages = self->messages,
        .message_count = request->message_count,
        .template_arguments = keep_string(self, request->template_arguments),
        .tools = keep_string(self, request->tools),
        .tool_choice =
            request->tool_choice == STOKER_TOOLS_NONE ? STOKER_TOOLS_NONE : STOKER_TOOLS_AUTO,
        .reasoning = request->reasoning,
        .reasoning_effort = keep_string(self, request->reasoning_effort),
        .cache_scope = keep_string(self, request->cache_scope),
        .prepares_next_turn = request->prepares_next_turn && !request->continue_last &&
                              !request->transient && !request->reuse_limit,
    };
    return self->memory.failed ? FAIL_MEMORY(error) : STOKER_OK;
}

void recall_free(recall *self) {
    prompt_free(&self->built);
    arena_free(&self->memory);
    buffer_free(&self->answer);
    buffer_free(&self->reasoning);
}

/* ---- Where the cache missed ---- */

/* Where a message or a tool begins in the prompt. */
typedef struct landmark {
    size_t offset;
    size_t message;   /* its index, or NOT_FOUND */
    const char *tool; /* its name, or NULL */
} landmark;

static slice range_text(const jinja_output *output, size_t index) {
    const text_range range = output->untrusted.items[index];
    return slice_range(buffer_slice(&output->text), range.begin, range.end);
}

static bool opens_with(slice shown, slice sent) {
    sent = slice_trim(sent);
    return sent.size &&
           slice_starts_with(slice_trim(shown), slice_range(sent, 0, MIN(sent.size, HEAD_SIZE)));
}

static bool opens_message(slice shown, const stoker_message *message) {
    return opens_with(shown, message->reasoning) || opens_with(shown, message->content) ||
           (message->call_count && opens_with(shown, slice_of(message->calls[0].name)));
}

/* Keeps the last landmark that is not behind `limit`. */
static void consider(landmark *best, landmark found, size_t limit) {
    if (found.offset <= limit && found.offset >= best->offset)
        *best = found;
}

/* A template may leave a message out, or merge it with another, which then stands for it. */
static void find_message(const recall *self, size_t limit, landmark *best) {
    const jinja_output *output = &self->built.text;
    for (size_t i = 0, next = 0; i < self->request.message_count; i++) {
        size_t range = next;
        while (range < output->untrusted.count &&
               !opens_message(range_text(output, range), &self->messages[i]))
            range++;
        if (range == output->untrusted.count)
            continue;
        consider(best, (landmark){output->untrusted.items[range].begin, i}, limit);
        next = range + 1;
    }
}

static bool is_name_byte(char byte) {
    return byte == '_' || (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z');
}

/* A name stands at the start of a range, or in JSON. Elsewhere it is only mentioned. */
static size_t find_tool_name(const jinja_output *output, slice name, size_t from) {
    for (size_t i = 0; name.size && i < output->untrusted.count; i++) {
        const slice text = range_text(output, i);
        const size_t begin = output->untrusted.items[i].begin;
        for (size_t at = MAX(from, begin) - begin, found;
             at < text.size && (found = slice_find(slice_from(text, at), name)) != NOT_FOUND;
             at++) {
            at += found;
            const slice before = slice_range(text, 0, at), after = slice_from(text, at + name.size);
            if ((at == 0 || slice_ends_with(before, SLICE("\"name\": \"")) ||
                 slice_ends_with(before, SLICE("\"name\":\""))) &&
                (!after.size || !is_name_byte(after.data[0])))
                return begin + at;
        }
    }
    return NOT_FOUND;
}

static void find_tool(recall *self, size_t limit, landmark *best) {
    const json *tools = NULL;
    if (!self->request.tools ||
        json_parse(&self->memory, slice_of(self->request.tools), &tools, NULL) != STOKER_OK)
        return;
    size_t from = 0;
    JSON_EACH (tool, tools) {
        const char *name = json_string(json_get(json_get(tool, "function"), "name"), "");
        const size_t offset = find_tool_name(&self->built.text, slice_of(name), from);
        if (offset == NOT_FOUND)
            return;
        consider(best, (landmark){offset, NOT_FOUND, name}, limit);
        from = offset + 1;
    }
}

static void describe_place(recall *self, stoker_cache_miss *miss) {
    const jinja_output *output = &self->built.text;
    /* The token that differs may begin with what is still the same, such as a quote. */
    const size_t offset =
        prompt_offset_behind(&self->built, self->vocabulary, (size_t)miss->position);
    size_t range = 0;
    while (range < output->untrusted.count && output->untrusted.items[range].end <= offset)
        range++;
    if (range == output->untrusted.count) {
        snprintf(miss->place, sizeof miss->place, "after the last message");
        return;
    }
    /* The template's own text counts towards what follows it. */
    const size_t begin = output->untrusted.items[range].begin;
    const size_t token_end =
        prompt_offset_behind(&self->built, self->vocabulary, (size_t)miss->position + 1);
    const size_t limit = MAX(begin, MAX(token_end, offset + 1) - 1);
    landmark best = {0, NOT_FOUND};
    find_message(self, limit, &best);
    find_tool(self, limit, &best);
    const char *relation = best.offset >= token_end && best.offset > offset ? "before" : "in";
    if (best.tool) {
        const slice name =
            slice_range(slice_of(best.tool), 0, MIN(strlen(best.tool), LONGEST_NAME));
        snprintf(miss->place, sizeof miss->place, "%s tool \"%.*s\"", relation,
                 (int)utf8_valid_size(name), name.data);
    } else if (best.message != NOT_FOUND) {
        snprintf(miss->place, sizeof miss->place, "%s message %zu (%.16s)", relation,
                 best.message + 1, self->messages[best.message].role);
    } else {
        snprintf(miss->place, sizeof miss->place, "before the first message");
    }
}

void recall_place_miss(recall *self, stoker_cache_miss *miss) {
    if (!miss->cause || !self->messages)
        return;
    if (!self->placed.cause) {
        self->placed = *miss;
        describe_place(self, &self->placed);
    }
    memcpy(miss->place, self->placed.place, sizeof miss->place);
}

/* ---- The next turn ---- */

void recall_hear(recall *self, const stoker_event *event) {
    if (self->request.prepares_next_turn && event->type == STOKER_EVENT_TEXT)
        buffer_append_slice(&self->answer, event->text);
    if (self->request.prepares_next_turn && event->type == STOKER_EVENT_REASONING)
        buffer_append_slice(&self->reasoning, event->text);
}

/* Until a client shows that it sends reasoning back, assume that it does not. If it does and the
 * template keeps it, the cache has that form already. */
static bool client_returns_reasoning(const recall *self) {
    for (size_t i = 0; i < self->request.message_count; i++)
        if (self->messages[i].reasoning.size)
            return true;
    return false;
}

void recall_prepare_next_turn(recall *self) {
    const slice stand_in = SLICE("Go on.");
    if (!self->answer.size || self->answer.failed || battery_is_draining(POWER_SUPPLIES))
        return;
    stoker_request next = self->request;
    self->messages[next.message_count++] = (stoker_message){
        .role = "assistant",
        .content = buffer_slice(&self->answer),
        .reasoning = client_returns_reasoning(self) ? buffer_slice(&self->reasoning) : (slice){0},
    };
    self->messages[next.message_count++] = (stoker_message){.role = "user", .content = stand_in};
    prompt built;
    size_t range = 0;
    if (prompt_build(self->form, self->vocabulary, &next, NULL, &self->memory, &built, NULL) ==
        STOKER_OK)
        range = built.text.untrusted.count;
    /* Some templates move the instructions to the last question, and so leave nothing to prepare.
     */
    if (range && slice_equal(range_text(&built.text, range - 1), stand_in)) {
        const size_t count = prompt_tokens_before(&built, self->vocabulary,
                                                  built.text.untrusted.items[range - 1].begin);
        /* The last token may merge with the start of the real question. */
        engine_prepare(self->runner, &(engine_request){
                                         .tokens = built.tokens.items,
                                         .token_count = count - (count > 0),
                                         .branch_points = built.branch_points,
                                         .branch_point_count = built.branch_point_count,
                                         .cache_scope = next.cache_scope,
                                     });
    }
    prompt_free(&built);
}
