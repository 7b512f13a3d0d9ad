/* Renders a conversation through a template, in the shapes that this template wants. */
#pragma once

#include "chat/dialect.h"

typedef struct conversation {
    const stoker_message *messages;
    size_t message_count;
    const json *tools;     /* an array; may be NULL */
    const json *variables; /* an object; may be NULL */
} conversation;

/* What to try next when a template refuses. */
typedef enum history_repair {
    HISTORY_AS_SENT,
    HISTORY_ORDERLY, /* roles alternate, tools have every field, the assistant's tags are hidden */
    HISTORY_PLAIN,   /* also, the template sees nothing of tools but text, and no tags */
} history_repair;

enum { LAST_QUESTIONS = 2 };

typedef struct rendering {
    jinja_output output;
    /* Offsets in the text, or 0 if not known: where the first user message begins, and where the
     * last ones end, in rising order. */
    size_t first_question, question_ends[LAST_QUESTIONS];
} rendering;

/* The prompt ends where the assistant's turn begins. Free `shown->output` even if this fails. */
stoker_status history_render(const dialect *form, const conversation *talk, history_repair repair,
                             rendering *shown, stoker_error *error);

enum { CALL_ID_SIZE = 32 };

/* An id that the template accepts. The same seed gives the same id. */
void call_id_write(const dialect *form, uint64_t seed, char id[CALL_ID_SIZE]);
