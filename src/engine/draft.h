/* Guesses the next tokens from an earlier place in the same conversation that ends the same way,
 * since edits, quotes and tool calls copy text. A guess costs one more row in a step, and the reply
 * is the same whether or not it was right. */
#pragma once

#include "base/buffer.h"

enum { MAX_DRAFT = 15, MAX_DRAFT_MATCH = 24 };

/* One job's index. Zeroed is empty. */
typedef struct drafter {
    int32_t *latest;         /* by the hash of a few tokens: the last position that follows them */
    ARRAY(int32_t) previous; /* by position: the one before with the same hash, or 0 */
    int source;              /* the position whose token is the guess, or 0 for no guess */
    int match;               /* how many tokens before it are the same as the last ones */
} drafter;

/* What drafts yield and cost on this model and device. */
typedef struct draft_record {
    float hit_rate[MAX_DRAFT_MATCH + 1]; /* by the length of the match */
    double plain_seconds;                /* of a step without drafts; 0 until it is measured */
    double row_cost;                     /* of one more row, as a share of that */
} draft_record;

void draft_record_init(draft_record *record);
/* Learns from a step that had only replies. */
void draft_record_step(draft_record *record, int extra_rows, double seconds);

void drafter_free(drafter *self);
/* Call it after each new token. It scores the last guess, whether or not that was run, and finds
 * the next. Without memory there are no guesses. */
void drafter_advance(drafter *self, draft_record *record, const int32_t *tokens, int count);
/* Writes as many guesses as pay in a step of `replies` jobs, at most `limit`, and counts them. */
int drafter_propose(const drafter *self, const draft_record *record, const int32_t *tokens,
                    int count, int replies, int limit, int32_t *draft);
