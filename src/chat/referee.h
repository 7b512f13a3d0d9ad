/* Decides which bytes may come next in a reply, by feeding them to a copy of its parser. Since the
 * parser turns every notation into JSON, one grammar for each schema serves all syntaxes. */
#pragma once

#include "chat/matchers.h"
#include "chat/parser.h"

/* What the pieces so far add up to. */
typedef struct standing {
    const json *parameters; /* of the call in progress */
    grammar_matcher *value; /* NULL outside a value, or if it is free */
    int calls_ended;
    size_t text_size;
    bool broken;
} standing;

/* Set the first four members and zero the rest. */
typedef struct referee {
    parser position;
    matchers grammars;
    bool requires_call;
    const stoker_observer *observer;

    standing now;
    parser trial;
    buffer scratch;
} referee;

void referee_free(referee *self);

/* Whether the reply can still become a valid one after `bytes`. */
bool referee_allows(referee *self, slice bytes);
bool referee_allows_end(const referee *self);
/* Moves on, even by bytes that are not allowed. */
void referee_accept(referee *self, slice bytes);

/* The answer's matcher while it alone decides, or else NULL. */
grammar_matcher *referee_sole_matcher(const referee *self);

stoker_status referee_status(const referee *self, stoker_error *error);
