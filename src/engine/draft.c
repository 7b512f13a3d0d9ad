#include "engine/draft.h"

#include <stdlib.h>

enum {
    KEY_TOKENS = 3,
    HASH_BITS = 15,
    MAX_CANDIDATES = 32,
};

/* What is assumed before anything is measured. The cost drifts back to it, so that one slow step
 * cannot end drafting for good. */
static const double assumed_row_cost = 0.15;
/* Estimates are noisy, so a draft must promise this much more than a plain step. */
static const double required_gain = 1.05;

void draft_record_init(draft_record *record) {
    *record = (draft_record){.row_cost = assumed_row_cost};
    for (int match = KEY_TOKENS; match <= MAX_DRAFT_MATCH; match++)
        record->hit_rate[match] = 1 - 2.0F / (float)match;
}

void draft_record_step(draft_record *record, int extra_rows, double seconds) {
    if (extra_rows == 0) {
        const double weight = record->plain_seconds > 0 ? 0.25 : 1;
        record->plain_seconds += weight * (seconds - record->plain_seconds);
        record->row_cost += 0.002 * (assumed_row_cost - record->row_cost);
    } else if (record->plain_seconds > 0) {
        const double cost = (seconds / record->plain_seconds - 1) / extra_rows;
        record->row_cost += 0.2 * (CLAMP(cost, 0.005, 1.5) - record->row_cost);
    }
}

draft_odds draft_odds_of(const draft_record *record, int replies, int replayed, bool rewinds) {
    return (draft_odds){record->row_cost, .replayed = replayed, .rewinds = rewinds, .chance = 1,
                        .replies = replies};
}

draft_odds draft_odds_extend(draft_odds odds, double hit_rate) {
    odds.length++;
    odds.chance *= hit_rate;
    odds.guessed += odds.chance;
    return odds;
}

double draft_odds_speed(draft_odds odds) {
    /* Over the cases where the draft goes wrong: the rows before it, and its tokens that stand. */
    const double left_over =
        (1 - odds.chance) * (odds.replayed + 1) + odds.guessed - odds.chance * odds.length;
    const double rows = odds.replayed + odds.length + (odds.rewinds ? 0 : left_over);
    return (odds.replies + odds.guessed) / (1 + odds.overhead + odds.row_cost * rows) /
           (odds.length ? required_gain : 1);
}

void drafter_free(drafter *self) {
    free(self->text.items);
    free(self->latest);
    free(self->previous.items);
}

static uint32_t hash_before(const int32_t *tokens, int position) {
    uint32_t hash = 0;
    for (int i = position - KEY_TOKENS; i < position; i++)
        hash = (hash + (uint32_t)tokens[i]) * 0x9e3779b1U;
    return hash >> (32 - HASH_BITS);
}

static int match_before(const int32_t *tokens, int source, int count) {
    int match = 0;
    while (match < MIN(source, MAX_DRAFT_MATCH) &&
           tokens[source - 1 - match] == tokens[count - 1 - match])
        match++;
    return match;
}

static bool extend_index(drafter *self, const int32_t *tokens, int count) {
    if (!self->latest)
        self->latest = calloc(1U << HASH_BITS, sizeof *self->latest);
    if (!self->latest || !ARRAY_RESERVE(&self->previous, (size_t)count + 1))
        return false;
    for (int position = MAX((int)self->previous.count, KEY_TOKENS); position <= count; position++) {
        int32_t *latest = &self->latest[hash_before(tokens, position)];
        self->previous.items[position] = *latest;
        *latest = position;
    }
    self->previous.count = (size_t)count + 1;
    return true;
}

static void find_source(drafter *self, draft_record *record, const int32_t *tokens, int count) {
    const bool hit = self->source && tokens[self->source] == tokens[count - 1];
    if (self->source) {
        float *rate = &record->hit_rate[self->match];
        *rate += 0.04F * ((float)hit - *rate);
    }
    self->source = hit ? self->source + 1 : 0;
    self->match = hit ? MIN(self->match + 1, MAX_DRAFT_MATCH) : KEY_TOKENS - 1;
    if (count < KEY_TOKENS || !extend_index(self, tokens, count))
        return;
    int candidate = self->previous.items[count];
    for (int tried = 0; candidate && tried < MAX_CANDIDATES && self->match < MAX_DRAFT_MATCH;
         tried++, candidate = self->previous.items[candidate]) {
        const int match = match_before(tokens, candidate, count);
        if (match > self->match) {
            self->source = candidate;
            self->match = match;
        }
    }
}

void drafter_advance(drafter *self, draft_record *record, const int32_t *tokens, int count) {
    for (; self->own_tokens < count; self->own_tokens++) {
        if (!ARRAY_PUSH(&self->text, tokens[self->own_tokens])) {
            self->source = 0;
            return;
        }
    }
    find_source(self, record, self->text.items, (int)self->text.count);
}

int drafter_propose(const drafter *self, const draft_record *record, draft_odds odds, int limit,
                    int32_t *draft) {
    const int count = (int)self->text.count;
    int length = 0;
    double best_speed = draft_odds_speed(odds);
    for (int i = 0; self->source && i < MIN(limit, MAX_DRAFT); i++) {
        /* A source that runs into the draft itself repeats with that period. */
        const int from = self->source + i;
        draft[i] = from < count ? self->text.items[from] : draft[from - count];
        if (draft[i] < 0)
            break;
        odds = draft_odds_extend(odds, record->hit_rate[MIN(self->match + i, MAX_DRAFT_MATCH)]);
        if (draft_odds_speed(odds) > best_speed) {
            best_speed = draft_odds_speed(odds);
            length = i + 1;
        }
    }
    return length;
}
