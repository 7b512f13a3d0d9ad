#include "chat/turns.h"

#include "chat/pattern.h"

#include <stdlib.h>

enum { MAX_CALLS_IN_TURN = 1024 };

typedef struct arrangement {
    const dialect *form;
    turn_list *turns; /* with room for all that can be added */
    bool alternate, shows_system;
    bool has_user, awaits_results;
    bool failed;
} arrangement;

stoker_message separate_reasoning(const reasoning_syntax *syntax, stoker_message message,
                                  bool *unclosed) {
    const slice opener = slice_of(syntax->opener), closer = slice_of(syntax->closer);
    slice text = slice_from(message.content, leading_space(message.content));
    *unclosed = false;
    if (message.reasoning.size || !slice_starts_with(text, opener))
        return message;
    text = slice_from(text, opener.size);
    const size_t end = slice_find(text, closer);
    *unclosed = end == NOT_FOUND;
    message.reasoning =
        *unclosed ? slice_from(text, leading_space(text)) : slice_trim(slice_range(text, 0, end));
    text = slice_from(text, *unclosed ? text.size : end + closer.size);
    message.content = slice_from(text, leading_space(text));
    return message;
}

static void append_paragraph(buffer *out, slice text) {
    if (out->size && text.size)
        buffer_append_string(out, "\n\n");
    buffer_append_slice(out, text);
}

/* NULL unless the last turn has that role. */
static turn *last_turn(const arrangement *self, turn_role role) {
    turn *last = self->turns->count ? &self->turns->items[self->turns->count - 1] : NULL;
    return last && last->role == role ? last : NULL;
}

static turn *new_turn(arrangement *self, turn_role role) {
    turn *added = &self->turns->items[self->turns->count++];
    *added = (turn){.role = role};
    self->has_user |= role == TURN_USER;
    self->awaits_results &= role == TURN_TOOL;
    return added;
}

/* Two questions stay two turns where they may. Other text joins its neighbour. */
static turn *user_turn(arrangement *self, bool is_question) {
    turn *user = last_turn(self, TURN_USER);
    if (user && is_question && user->is_question && !self->alternate)
        user = NULL;
    if (self->alternate && last_turn(self, TURN_TOOL))
        buffer_append_string(&new_turn(self, TURN_ASSISTANT)->content, "...");
    user = user ? user : new_turn(self, TURN_USER);
    user->is_question |= is_question;
    return user;
}

static turn *system_turn(arrangement *self, bool leading) {
    /* A late one stays where it is, since moving it up would change the cached prefix. */
    if (leading ? !self->shows_system : !self->form->shows_late_system || self->alternate)
        return user_turn(self, false);
    turn *system = last_turn(self, TURN_SYSTEM);
    return system ? system : new_turn(self, TURN_SYSTEM);
}

/* Clients send the text and each call of one turn as messages of their own. */
static stoker_status add_assistant(arrangement *self, const stoker_message *sent,
                                   stoker_error *error) {
    bool unclosed;
    const stoker_message message = separate_reasoning(self->form->reasoning, *sent, &unclosed);
    if (self->alternate && !message.content.size && !message.call_count)
        return STOKER_OK;
    if (self->alternate && !self->has_user)
        user_turn(self, false);
    turn *assistant = last_turn(self, TURN_ASSISTANT);
    if (!assistant || (!self->alternate && !message.call_count && !assistant->calls.count &&
                       assistant->content.size))
        assistant = new_turn(self, TURN_ASSISTANT);
    append_paragraph(&assistant->content, message.content);
    append_paragraph(&assistant->reasoning, message.reasoning);
    if (assistant->calls.count + message.call_count > MAX_CALLS_IN_TURN)
        return FAIL(error, STOKER_INVALID, "a turn has more than %d tool calls", MAX_CALLS_IN_TURN);
    for (size_t i = 0; i < message.call_count; i++)
        self->failed |= !ARRAY_PUSH(&assistant->calls, message.calls[i]);
    self->awaits_results = assistant->calls.count > 0;
    return STOKER_OK;
}

/* Templates drop or refuse a result that follows no call. */
static void add_result(arrangement *self, const stoker_message *message, bool last) {
    if (self->form->shows_results && self->awaits_results) {
        turn *result = new_turn(self, TURN_TOOL);
        result->call_id = message->call_id;
        result->name = message->name;
        buffer_append_slice(&result->content, message->content);
        return;
    }
    buffer *text = &user_turn(self, false)->content;
    /* Given tags, a small model imitates them. Given no cue, it repeats its call. */
    append_paragraph(text, SLICE("Result of the function call:\n"));
    buffer_append_slice(text, message->content);
    if (last && !self->form->shows_results)
        append_paragraph(text, SLICE("If this is all you need, tell me the answer in plain text."));
}

static bool has_role(const stoker_message *message, const char *role) {
    return slice_is(slice_of(message->role), role);
}

static bool is_result(const stoker_message *message) {
    return has_role(message, "tool") || has_role(message, "function");
}

static bool is_system(const stoker_message *message) {
    return has_role(message, "system") || has_role(message, "developer");
}

stoker_status turns_arrange(const dialect *form, const stoker_message *messages, size_t count,
                            slice instructions, bool alternate, turn_list *turns,
                            stoker_error *error) {
    /* A message adds at most two turns; the instructions and a missing user add the rest. */
    if (!ARRAY_RESERVE(turns, 2 * count + 3))
        return FAIL_MEMORY(error);
    arrangement self = {.form = form, .turns = turns, .alternate = alternate};
    const bool asks = count && has_role(&messages[count - 1], "user");
    self.shows_system = form->shows_system && (asks || !form->system_needs_question);
    size_t at = 0;
    for (; at < count && is_system(&messages[at]); at++)
        append_paragraph(&system_turn(&self, true)->content, messages[at].content);
    if (instructions.size)
        append_paragraph(&system_turn(&self, true)->content, instructions);

    for (; at < count; at++) {
        const stoker_message *message = &messages[at];
        if (is_system(message))
            append_paragraph(&system_turn(&self, false)->content, message->content);
        else if (has_role(message, "user"))
            append_paragraph(&user_turn(&self, true)->content, message->content);
        else if (has_role(message, "assistant"))
            TRY(add_assistant(&self, message, error));
        else if (is_result(message))
            add_result(&self, message, at + 1 == count || !is_result(message + 1));
        else
            return FAIL(error, STOKER_INVALID,
                        "messages[%zu] has the role \"%.40s\"; the roles are system, developer, "
                        "user, assistant and tool",
                        at, message->role ? message->role : "");
    }
    if (alternate && !self.has_user)
        user_turn(&self, false);

    for (size_t i = 0; i < turns->count; i++)
        self.failed |= turns->items[i].content.failed || turns->items[i].reasoning.failed;
    return self.failed ? FAIL_MEMORY(error) : STOKER_OK;
}

void turns_free(turn_list *turns) {
    for (size_t i = 0; i < turns->count; i++) {
        buffer_free(&turns->items[i].content);
        buffer_free(&turns->items[i].reasoning);
        free(turns->items[i].calls.items);
    }
    free(turns->items);
}
