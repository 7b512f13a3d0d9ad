/* The grammars of one reply: the answer's, and one for each tool argument that it comes to. */
#pragma once

#include "chat/grammar/grammar.h"

typedef struct compiled_matcher {
    const json *schema;
    grammar *compiled;
    grammar_matcher *matcher; /* NULL if nothing is enforced */
} compiled_matcher;

/* Zeroed is empty. */
typedef struct matchers {
    compiled_matcher answer;
    ARRAY(compiled_matcher) values;
} matchers;

/* From `request->schema` or `request->grammar`. What cannot be enforced is an error. */
stoker_status matchers_set_answer(matchers *self, const stoker_request *request,
                                  const token_trie *trie, stoker_error *error);

/* A matcher at the start of a value, compiled on first use. What cannot be enforced is left out and
 * logged, so this may be NULL. `schema` lies inside `parameters`. */
grammar_matcher *matchers_begin_value(matchers *self, const json *schema, const json *parameters,
                                      const stoker_observer *observer);

void matchers_free(matchers *self);
