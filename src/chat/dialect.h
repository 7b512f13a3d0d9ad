/* What a chat template can show, and in which syntax, found by rendering sample conversations. */
#pragma once

#include "chat/syntax.h"
#include "text/jinja.h"

typedef struct dialect {
    jinja_template *template;
    slice bos, eos;

    const call_syntax *calls;
    const reasoning_syntax *reasoning;
    bool has_reasoning; /* the template itself names that syntax */

    /* What it does not show is written into the text of other messages. */
    bool shows_system, shows_late_system;
    bool shows_tools, shows_calls, shows_parallel_calls, shows_results;

    bool system_needs_question; /* it shows system text only if a user has the last word */
    bool string_arguments;      /* and not an object */
    bool short_ids;             /* of nine letters and digits */
    bool needs_reasoning;       /* in every assistant's message, even if it is empty */
    bool reasoning_parts;       /* reasoning goes in an array of content parts */
    bool text_as_reasoning;     /* it has no place for text before a call */

    buffer after_user;   /* what follows a user's text both in a new turn and in a past one */
    buffer after_answer; /* what follows an assistant's text */
} dialect;

/* Call dialect_free even if this fails. */
stoker_status dialect_learn(slice source, slice bos, slice eos, dialect *learned,
                            stoker_error *error);
void dialect_free(dialect *self);
