/* Guesses the next tokens from a place in the conversation, or in an earlier reply, that ends the
 * same way, since edits, quotes and tool calls copy text. A guess costs one more row in a step, and
 * the reply is the same whether or not it was right. */
#pragma once

#include "base/buffer.h"

enum { MAX_DRAFT = 15, MAX_DRAFT_MATCH = 24 };

typedef ARRAY(int32_t) token_run;

/* One job's index. Zeroed is empty. */
typedef struct drafter {
    /* Its owner may put earlier replies here first, each followed by -1. The job's tokens follow.
     */
    token_run text;
    int own_tokens;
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

/* What a step promises with a draft of some length. */
typedef struct draft_odds {
    double row_cost;
    double overhead; /* of making the draft, as a share of a plain step */
    int replayed;    /* rows that the step runs again because of earlier wrong drafts */
    bool rewinds;    /* without that, a wrong draft leaves all the job's rows to be run again */
    int length;
    double chance;           /* that all of the draft is right */
    double replies, guessed; /* the tokens to expect of plain rows, and of the draft */
} draft_odds;

/* Without a draft. */
draft_odds draft_odds_of(const draft_record *record, int replies, int replayed, bool rewinds);
/* With one more token, which is right this often if those before it are. */
draft_odds draft_odds_extend(draft_odds odds, double hit_rate);
/* Tokens in the time of a plain step. */
double draft_odds_speed(draft_odds odds);

void drafter_free(drafter *self);
/* Call it after each new token. It scores the last guess, whether or not that was run, and finds
 * the next. Without memory there are no guesses. */
void drafter_advance(drafter *self, draft_record *record, const int32_t *tokens, int count);
/* Writes as many guesses as pay, at most `limit`, and counts them. */
int drafter_propose(const drafter *self, const draft_record *record, draft_odds odds, int limit,
                    int32_t *draft);
