#include "cli/conversation.h"

#include "base/console.h"

#include <histedit.h>
#include <locale.h>
#include <stdlib.h>

enum { HISTORY_LINES = 1000 };

static const char help_text[] =
    "Ctrl-C stops a reply, and a line that ends in \\ goes on.\n"
    "/regen answers again, /clear starts over, /exit or Ctrl-D leaves.\n";

typedef struct conversation {
    invocation *call;
    stoker_model *model;
    ARRAY(stoker_message) messages; /* their texts are in the invocation's memory */
    size_t opening_count;           /* 1 with a system message */
    EditLine *editor;
    History *lines;
    bool continuing; /* the message has more lines */
} conversation;

/* ---- Reading ---- */

typedef enum read_result { READ_MESSAGE, READ_INTERRUPTED, READ_END } read_result;

static char *prompt_of(EditLine *editor) {
    static char first[] = "> ", further[] = ". ";
    conversation *self;
    el_get(editor, EL_CLIENTDATA, &self);
    return self->continuing ? further : first;
}

static bool open_editor(conversation *self) {
    setlocale(LC_CTYPE, "C.UTF-8"); /* under the C locale libedit drops all but ASCII */
    self->editor = el_init("stoker", stdin, stderr, stderr);
    self->lines = history_init();
    if (!self->editor || !self->lines)
        return false;
    HistEvent event;
    history(self->lines, &event, H_SETSIZE, HISTORY_LINES);
    el_set(self->editor, EL_CLIENTDATA, self);
    el_set(self->editor, EL_PROMPT, prompt_of);
    el_set(self->editor, EL_EDITOR, "emacs");
    el_set(self->editor, EL_SIGNAL, 1);
    el_set(self->editor, EL_HIST, history, self->lines);
    el_set(self->editor, EL_BIND, "^I", "ed-insert", NULL);
    el_source(self->editor, NULL);
    return true;
}

/* Lines that arrive together were pasted, and are one message. */
static read_result read_message(conversation *self, buffer *message) {
    buffer_truncate(message, 0);
    for (self->continuing = false;; self->continuing = true) {
        int size;
        const char *typed = el_gets(self->editor, &size);
        if (!typed) {
            print_aside(SLICE("\n"));
            return console_take_interrupt() ? READ_INTERRUPTED
                   : self->continuing       ? READ_MESSAGE
                                            : READ_END;
        }
        slice line = {typed, strcspn(typed, "\r\n")};
        const bool joined = slice_ends_with(line, SLICE("\\"));
        const bool pasted =
            (self->continuing || !slice_starts_with(line, SLICE("/"))) && console_input_pending();
        line.size -= joined && !pasted;
        buffer_append_string(message, self->continuing ? "\n" : "");
        buffer_append_slice(message, line);
        if (!joined && !pasted)
            return READ_MESSAGE;
    }
}

/* ---- Answering ---- */

static slice keep(conversation *self, slice text) {
    return (slice){text.size ? arena_copy(&self->call->memory, text.data, text.size) : "",
                   text.size};
}

static stoker_status add_message(conversation *self, const char *role, slice content,
                                 slice reasoning, stoker_error *error) {
    const stoker_message added = {role, keep(self, content),
                                  reasoning.size ? keep(self, reasoning) : (slice){0}};
    return !self->call->memory.failed && ARRAY_PUSH(&self->messages, added) ? STOKER_OK
                                                                            : FAIL_MEMORY(error);
}

/* Answers the last message. One that gets no answer leaves the conversation, so that turns still
 * alternate; it remains in the history of lines. */
static void answer_last(conversation *self) {
    const stoker_sampling sampling = invocation_sampling(self->call, self->model);
    stoker_request request = invocation_request(self->call, &sampling);
    request.messages = self->messages.items;
    request.message_count = self->messages.count;
    answer given = {0};
    stoker_error error;
    stoker_status status = answer_request(self->call, self->model, &request, &given, &error);
    const bool answered = status == STOKER_OK && (!given.interrupted || given.text.size);
    if (answered)
        status = add_message(self, "assistant", buffer_slice(&given.text),
                             buffer_slice(&given.reasoning), &error);
    if (!answered || status != STOKER_OK)
        self->messages.count--;
    if (status != STOKER_OK)
        print_line("stoker: %s%s", error.message,
                   status == STOKER_OVERFLOW ? "; /clear starts over" : "");
    answer_free(&given);
}

static void send_message(conversation *self, slice text) {
    stoker_error error;
    if (add_message(self, "user", text, (slice){0}, &error) == STOKER_OK)
        answer_last(self);
    else
        print_failure(&error);
}

/* Returns false when the user leaves. */
static bool obey(conversation *self, const buffer *message) {
    const slice word = slice_trim(buffer_slice(message));
    if (!word.size)
        return true;
    history(self->lines, &(HistEvent){0}, H_ENTER, message->data);
    if (slice_is(word, "/exit") || slice_is(word, "/quit"))
        return false;
    if (slice_is(word, "/help")) {
        print_aside(slice_of(help_text));
    } else if (slice_is(word, "/clear")) {
        self->messages.count = self->opening_count;
    } else if (slice_is(word, "/regen") && self->messages.count == self->opening_count) {
        print_line("there is no answer yet");
    } else if (slice_is(word, "/regen")) {
        self->messages.count--;
        answer_last(self);
    } else {
        send_message(self, buffer_slice(message));
    }
    return true;
}

static stoker_status converse(conversation *self, slice system, slice first_message,
                              stoker_error *error) {
    if (!open_editor(self))
        return FAIL_MEMORY(error);
    if (system.size)
        TRY(add_message(self, "system", system, (slice){0}, error));
    self->opening_count = self->messages.count;
    console_catch_interrupts();
    if (!self->call->quiet)
        print_aside(slice_of(help_text));
    if (first_message.size)
        send_message(self, first_message);
    buffer message = {0};
    for (bool open = true; open && !message.failed;) {
        print_aside(SLICE("\n"));
        console_take_interrupt();
        const read_result result = read_message(self, &message);
        if (result == READ_INTERRUPTED)
            print_aside(SLICE("(Ctrl-D or /exit leaves)\n"));
        else
            open = result == READ_MESSAGE && obey(self, &message);
    }
    const bool failed = message.failed;
    buffer_free(&message);
    return failed ? FAIL_MEMORY(error) : STOKER_OK;
}

int hold_conversation(invocation *call, stoker_model *model, slice system, slice first_message) {
    conversation self = {call, model};
    stoker_error error;
    const stoker_status status = converse(&self, system, first_message, &error);
    if (self.editor)
        el_end(self.editor);
    if (self.lines)
        history_end(self.lines);
    free(self.messages.items);
    return status == STOKER_OK ? EXIT_SUCCESS : print_failure(&error);
}
