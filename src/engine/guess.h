/* Drafts from a second model: how far to let it guess, and when to leave it alone. */
#pragma once

#include "engine/cache.h"
#include "engine/draft.h"

enum { MAX_GUESSES = 8 };

/* A job whose next tokens are wanted. It has pages for them. */
typedef struct guess_input {
    const sequence *place;
    const int32_t *tokens; /* the guesses so far follow the job's `count` */
    int count;
    double step_seconds; /* of the model that the drafts are for */
} guess_input;

typedef struct guess_source {
    void *self;
    /* The logits for token `count + ahead`, where `ahead` starts at 0 and rises by one; or NULL if
     * it cannot tell yet. It clears `*typical` if it had to catch up first. */
    const float *(*predict)(void *self, const guess_input *input, int ahead, int *vocabulary,
                            bool *typical);
    void (*free)(void *self); /* may be NULL */
} guess_source;

typedef struct guesser guesser;

/* Takes the source, even if it fails. Guesses are tokens below `vocabulary`. */
stoker_status guesser_create(guess_source source, int vocabulary, guesser **created,
                             stoker_error *error);
void guesser_free(guesser *self);

/* Writes as many guesses as pay, at most `limit`, and counts them. `draft` is where `input->tokens`
 * goes on. */
int guesser_propose(guesser *self, const guess_input *input, draft_odds odds, int limit,
                    int32_t *draft);
