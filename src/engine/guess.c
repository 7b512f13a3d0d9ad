#include "engine/guess.h"

#include "base/thread.h"

#include <math.h>
#include <stdlib.h>

enum {
    CONFIDENCE_LEVELS = 8,
    LONGEST_REST = 127, /* steps between trials, while guessing does not pay */
};

struct guesser {
    guess_source source;
    int vocabulary;
    double level_rates[CONFIDENCE_LEVELS]; /* of hits, by the probability that the source gave */
    double usual_rate;
    double seconds; /* for one guess */
    int rest, rested;

    /* The last guesses, whether or not they were run. */
    uint64_t sequence_id;
    int position, count;
    int32_t tokens[MAX_GUESSES];
    int levels[MAX_GUESSES];
};

stoker_status guesser_create(guess_source source, int vocabulary, guesser **created,
                             stoker_error *error) {
    guesser *self = malloc(sizeof *self);
    if (!self) {
        if (source.free)
            source.free(source.self);
        return FAIL_MEMORY(error);
    }
    *self = (guesser){source, vocabulary, .usual_rate = 0.7};
    for (int level = 0; level < CONFIDENCE_LEVELS; level++)
        self->level_rates[level] = (level + 0.5) / CONFIDENCE_LEVELS;
    *created = self;
    return STOKER_OK;
}

void guesser_free(guesser *self) {
    if (self && self->source.free)
        self->source.free(self->source.self);
    free(self);
}

static void learn(guesser *self, const guess_input *input) {
    const int known = self->sequence_id == input->place->id ? input->count - self->position : 0;
    bool hit = true;
    for (int i = 0; hit && i < MIN(known, self->count); i++) {
        hit = input->tokens[self->position + i] == self->tokens[i];
        double *rate = &self->level_rates[self->levels[i]];
        *rate += 0.08 * (hit - *rate);
        self->usual_rate += (self->rest ? 0.15 : 0.04) * (hit - self->usual_rate);
    }
    self->sequence_id = input->place->id;
    self->position = input->count;
    self->count = 0;
}

/* Notes the likeliest token. Returns false if there is none. */
static bool take_guess(guesser *self, const float *logits, int vocabulary) {
    int32_t best = 0;
    float peak = -INFINITY, mass = 0;
    for (int32_t token = 0; token < vocabulary; token++) {
        if (logits[token] > peak) {
            peak = logits[token];
            best = token;
        }
    }
    for (int32_t token = 0; token < vocabulary; token++)
        if (logits[token] > peak - 8)
            mass += expf(logits[token] - peak);
    if (!isfinite(peak) || !(mass >= 1))
        return false;
    self->levels[self->count] = MIN((int)(CONFIDENCE_LEVELS / mass), CONFIDENCE_LEVELS - 1);
    self->tokens[self->count++] = best;
    return true;
}

static bool guess(guesser *self, const guess_input *input) {
    const double start = clock_seconds();
    int vocabulary = 0;
    bool typical = true;
    const float *logits =
        self->source.predict(self->source.self, input, self->count, &vocabulary, &typical);
    if (!logits || !take_guess(self, logits, MIN(vocabulary, self->vocabulary)))
        return false;
    /* One slow guess must not end guessing. */
    const double seconds = clock_seconds() - start;
    if (typical)
        self->seconds += (seconds < self->seconds ? 0.5 : 0.1) *
                         (MIN(seconds, input->step_seconds) - self->seconds);
    return true;
}

static bool pays(draft_odds odds, double hit_rate, double overhead) {
    draft_odds longer = draft_odds_extend(odds, hit_rate);
    longer.overhead += overhead;
    return draft_odds_speed(longer) > draft_odds_speed(odds);
}

/* While guessing does not pay, a trial now and then shows whether that has changed. */
static bool is_time_for_trial(guesser *self) {
    if (self->rested++ < self->rest)
        return false;
    self->rested = 0;
    self->rest = MIN(2 * self->rest + 1, LONGEST_REST);
    return true;
}

int guesser_propose(guesser *self, const guess_input *input, draft_odds odds, int limit,
                    int32_t *draft) {
    learn(self, input);
    const double cost = self->seconds / input->step_seconds;
    if (pays(odds, self->usual_rate, cost))
        self->rest = self->rested = 0;
    else if (!is_time_for_trial(self))
        return 0;
    while (guess(self, input)) {
        odds.overhead += cost;
        const double rate = self->level_rates[self->levels[odds.length]];
        if (!pays(odds, rate, 0))
            break;
        draft[odds.length] = self->tokens[odds.length];
        odds = draft_odds_extend(odds, rate);
        if (odds.length == MIN(limit, MAX_GUESSES) || !pays(odds, self->usual_rate, cost))
            break;
    }
    return odds.length;
}
