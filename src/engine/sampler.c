/* Nothing here sorts the vocabulary. One vectorised pass finds the maximum of each block of logits,
 * and every later pass skips the blocks that cannot matter. */
#include "engine/sampler.h"

#include "base/random.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

enum {
    BLOCK = 64, /* also the tokens in one word of a mask */
    LANES = 4,
    MAX_DEVICE_TOP_K = 64,
    MAX_REDRAWS = 32,
};

/* The width that every processor has, so that this file needs no variants. */
typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t lane_bits __attribute__((vector_size(LANES * sizeof(float))));

struct sampler {
    arena memory;
    int vocabulary, blocks;
    float peak;
    float *block_peaks, *block_masses;
    float tail[BLOCK]; /* the last block, padded */
    float *working;    /* a copy of the logits, when the originals are needed afterwards */
    token_logit *best;
    int32_t *counts; /* zero between calls */
    uint64_t *allowed;
};

sampler *sampler_create(int vocabulary) {
    sampler *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    self->vocabulary = vocabulary;
    self->blocks = DIV_UP(vocabulary, BLOCK);
    self->block_peaks = ARENA_NEW(&self->memory, float, self->blocks);
    self->block_masses = ARENA_NEW(&self->memory, float, self->blocks);
    self->working = ARENA_NEW(&self->memory, float, vocabulary);
    self->best = ARENA_NEW(&self->memory, token_logit, MAX(vocabulary, MAX_DEVICE_TOP_K));
    self->counts = ARENA_NEW(&self->memory, int32_t, vocabulary);
    self->allowed = ARENA_NEW(&self->memory, uint64_t, self->blocks);
    if (self->memory.failed) {
        sampler_free(self);
        return NULL;
    }
    return self;
}

void sampler_free(sampler *self) {
    if (self)
        arena_free(&self->memory);
    free(self);
}

stoker_status sampling_check(const stoker_sampling *settings, int vocabulary, stoker_error *error) {
    const struct {
        const char *name;
        double value, min, max;
    } ranges[] = {
        {"temperature", settings->temperature, 0, 1000},
        {"top_k", settings->top_k, 0, INT32_MAX},
        {"top_p", settings->top_p, 0, 1},
        {"min_p", settings->min_p, 0, 1},
        {"repeat_penalty", settings->repeat_penalty, 0, 1000},
        {"presence_penalty", settings->presence_penalty, -1000, 1000},
        {"frequency_penalty", settings->frequency_penalty, -1000, 1000},
        {"the penalty window", settings->penalty_window, -1, INT32_MAX},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++)
        if (!(ranges[i].value >= ranges[i].min && ranges[i].value <= ranges[i].max))
            return FAIL(error, STOKER_INVALID, "%s must be from %.10g to %.10g, not %g",
                        ranges[i].name, ranges[i].min, ranges[i].max, ranges[i].value);
    for (size_t i = 0; i < settings->bias_count; i++) {
        const stoker_logit_bias *bias = &settings->biases[i];
        if (bias->token < 0 || bias->token >= vocabulary)
            return FAIL(error, STOKER_INVALID,
                        "a logit bias names token %d, but the vocabulary has %d", bias->token,
                        vocabulary);
        if (isnan(bias->bias))
            return FAIL(error, STOKER_INVALID, "the bias of token %d is not a number", bias->token);
    }
    return STOKER_OK;
}

/* ---- Passes over the vocabulary ---- */

static floats load(const float *values) {
    floats loaded;
    memcpy(&loaded, values, sizeof loaded);
    return loaded;
}

static floats larger(floats a, floats b) {
#ifdef __SSE__
    return __builtin_ia32_maxps(a, b);
#else
    const lane_bits first = a > b;
    return (floats)(((lane_bits)a & first) | ((lane_bits)b & ~first));
#endif
}

static const float *block_of(const sampler *self, const float *logits, int block) {
    return block == self->blocks - 1 ? self->tail : logits + (size_t)block * BLOCK;
}

/* Finds the peaks that the passes below rely on. Returns false if a logit is NaN or +infinity. */
static bool scan(sampler *self, const float *logits) {
    const int whole = (self->blocks - 1) * BLOCK;
    for (int i = 0; i < BLOCK; i++)
        self->tail[i] = whole + i < self->vocabulary ? logits[whole + i] : -INFINITY;
    floats sum = {0}; /* carries a NaN along, which a maximum would lose */
    float peak = -INFINITY;
    for (int block = 0; block < self->blocks; block++) {
        const float *values = block_of(self, logits, block);
        floats high = load(values), total = {0};
        for (int i = 0; i < BLOCK; i += 2 * LANES) {
            const floats a = load(values + i), b = load(values + i + LANES);
            high = larger(high, larger(a, b));
            total += a + b;
        }
        sum += total;
        high = larger(high, (floats){high[2], high[3], high[0], high[1]});
        self->block_peaks[block] = MAX(high[0], high[1]);
        peak = MAX(peak, self->block_peaks[block]);
    }
    self->peak = peak;
    return !isnan(sum[0] + sum[1] + sum[2] + sum[3]) && peak != INFINITY;
}

/* 2^x for x from -126 to 0, within 4e-6 of it: the Taylor series of the fraction. */
static floats power_of_two(floats x) {
    const floats shifted = x + 0x1.8p23F; /* leaves the nearest integer in the low bits */
    const floats f = x - (shifted - 0x1.8p23F);
    const floats series =
        1 + f * (0.69314718F +
                 f * (0.24022651F + f * (0.05550411F + f * (0.00961813F + f * 0.00133336F))));
    typedef uint32_t words __attribute__((vector_size(sizeof(floats))));
    return (floats)((words)series + ((words)shifted << 23));
}

typedef struct weighting {
    float lowest; /* lower logits weigh nothing */
    float scale;  /* log2(e) / temperature */
} weighting;

/* Leaves out what is under 2^-40 of the peak, which even a million tokens cannot make matter. */
static weighting weighting_of(const sampler *self, float lowest, float temperature) {
    const float scale = (float)M_LOG2E / temperature;
    return (weighting){MAX(lowest, self->peak - 40 / scale), scale};
}

static floats weigh(const sampler *self, floats logits, weighting by) {
    return (floats)((lane_bits)power_of_two((logits - self->peak) * by.scale) &
                    (logits >= by.lowest));
}

/* The sum of the weights, where the peak weighs 1. Leaves each block's in `block_masses`. */
static double total_mass(sampler *self, const float *logits, weighting by) {
    double total = 0;
    for (int block = 0; block < self->blocks; block++) {
        const float *values = block_of(self, logits, block);
        floats sum = {0};
        if (self->block_peaks[block] >= by.lowest)
            for (int i = 0; i < BLOCK; i += LANES)
                sum += weigh(self, load(values + i), by);
        self->block_masses[block] = (sum[0] + sum[1]) + (sum[2] + sum[3]);
        total += self->block_masses[block];
    }
    return total;
}

static int32_t draw_by_mass(sampler *self, const float *logits, weighting by, uint64_t *random) {
    double rest = total_mass(self, logits, by) * random_unit(random);
    int block = 0;
    for (int each = 0; each < self->blocks; each++) {
        if (self->block_masses[each] > 0) {
            block = each;
            if (rest < self->block_masses[each])
                break;
            rest -= self->block_masses[each];
        }
    }
    const float *values = block_of(self, logits, block);
    int chosen = 0;
    for (int i = 0; i < BLOCK && rest >= 0; i++) {
        const float weight = weigh(self, load(values + i - i % LANES), by)[i % LANES];
        chosen = weight > 0 ? i : chosen;
        rest -= weight;
    }
    return block * BLOCK + chosen;
}

/* Draws without top-k. A token outside the top-p set is rejected together with all below it, which
 * ends in a few rounds and leaves the same distribution as sorting would. */
static int32_t draw_from_all(sampler *self, const float *logits, const stoker_sampling *settings,
                             uint64_t *random) {
    float lowest = self->peak + logf(settings->min_p);
    double total = 0; /* only a token other than the peak needs it */
    for (;;) {
        const int32_t token =
            draw_by_mass(self, logits, weighting_of(self, lowest, settings->temperature), random);
        if (settings->top_p >= 1 || logits[token] == self->peak)
            return token;
        if (total == 0)
            total = total_mass(self, logits, weighting_of(self, -FLT_MAX, 1));
        lowest = nextafterf(logits[token], INFINITY);
        if (total_mass(self, logits, weighting_of(self, lowest, 1)) < settings->top_p * total)
            return token;
    }
}

/* ---- The best few ---- */

static bool ranks_below(token_logit a, token_logit b) {
    return a.logit < b.logit || (a.logit == b.logit && a.token > b.token);
}

static int compare_ranks(const void *a, const void *b) {
    const token_logit *first = a, *second = b;
    return ranks_below(*first, *second) - ranks_below(*second, *first);
}

/* The heap has its worst token on top. */
static void replace_worst(token_logit *heap, int count, token_logit added) {
    int at = 0;
    for (int child = 1; child < count; child = 2 * at + 1) {
        child += child + 1 < count && ranks_below(heap[child + 1], heap[child]);
        if (!ranks_below(heap[child], added))
            break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = added;
}

/* Leaves them in `best`, in order. Places for which there is no finite logit get token 0. */
static void select_best(sampler *self, const float *logits, int count) {
    token_logit *heap = self->best;
    for (int i = 0; i < count; i++)
        heap[i] = (token_logit){0, -INFINITY};
    for (int block = 0; block < self->blocks; block++) {
        if (self->block_peaks[block] <= heap[0].logit)
            continue;
        const float *values = block_of(self, logits, block);
        for (int i = 0; i < BLOCK; i++)
            if (values[i] > heap[0].logit)
                replace_worst(heap, count, (token_logit){block * BLOCK + i, values[i]});
    }
    qsort(heap, (size_t)count, sizeof *heap, compare_ranks);
}

static double sum_weights(const token_logit *best, int count, float temperature) {
    double total = 0;
    for (int i = 0; i < count; i++)
        total += expf((best[i].logit - best[0].logit) / temperature);
    return total;
}

static int32_t draw_from_best(const token_logit *best, int count, const stoker_sampling *settings,
                              uint64_t *random) {
    const double nucleus =
        settings->top_p < 1 ? settings->top_p * sum_weights(best, count, 1) : INFINITY;
    int kept = 1;
    for (double mass = 1; kept < count && mass < nucleus; kept++) {
        const float weight = expf(best[kept].logit - best[0].logit);
        if (weight < settings->min_p || best[kept].logit == -INFINITY)
            break;
        mass += weight;
    }
    if (kept == 1)
        return best[0].token;
    double rest = sum_weights(best, kept, settings->temperature) * random_unit(random);
    int chosen = 0;
    while (chosen < kept - 1 &&
           (rest -= expf((best[chosen].logit - best[0].logit) / settings->temperature)) >= 0)
        chosen++;
    return best[chosen].token;
}

/* ---- Choosing ---- */

/* 0 for all tokens. Below that temperature, weights are all or nothing and their scale overflows.
 */
static int candidate_count(const stoker_sampling *settings) {
    return settings->temperature < 1e-6F ? 1 : settings->top_k;
}

static bool has_penalties(const stoker_sampling *settings) {
    return settings->penalty_window != 0 &&
           ((settings->repeat_penalty != 1 && settings->repeat_penalty != 0) ||
            settings->presence_penalty != 0 || settings->frequency_penalty != 0);
}

int sampler_top_k(const sampler_input *input) {
    const stoker_sampling *settings = input->settings;
    if (input->logprobs || input->guide->allows || settings->bias_count || has_penalties(settings))
        return 0;
    return candidate_count(settings) <= MAX_DEVICE_TOP_K ? candidate_count(settings) : 0;
}

static void adjust(sampler *self, const sampler_input *input, float *logits) {
    const stoker_sampling *settings = input->settings;
    const float largest = 1e20F; /* sums of these stay finite */
    for (size_t i = 0; i < settings->bias_count; i++)
        logits[settings->biases[i].token] += MIN(settings->biases[i].bias, largest);
    if (!has_penalties(settings))
        return;
    const int window = settings->penalty_window;
    const int first = window < 0 ? 0 : MAX(input->position - window, 0);
    const float repeat = settings->repeat_penalty ? MAX(settings->repeat_penalty, 1e-6F) : 1;
    for (int i = first; i < input->position; i++)
        self->counts[input->history[i]]++;
    for (int i = first; i < input->position; i++) {
        const int32_t token = input->history[i], count = self->counts[token];
        if (count == 0)
            continue;
        self->counts[token] = 0;
        logits[token] = logits[token] > 0 ? logits[token] / repeat : logits[token] * repeat;
        logits[token] -= settings->presence_penalty + (float)count * settings->frequency_penalty;
    }
}

static stoker_status not_a_number(stoker_error *error) {
    return FAIL(error, STOKER_DEVICE,
                "the model's output is not a number: its file is damaged, or the device "
                "miscalculated");
}

stoker_status sampler_check_logits(sampler *self, const float *logits, stoker_error *error) {
    return scan(self, logits) ? STOKER_OK : not_a_number(error);
}

static stoker_status draw(sampler *self, const float *logits, const stoker_sampling *settings,
                          uint64_t *random, int32_t *token, stoker_error *error) {
    TRY(sampler_check_logits(self, logits, error));
    if (self->peak == -INFINITY)
        return FAIL(error, STOKER_INVALID, "the grammar and logit biases allow no next token");
    const int count = candidate_count(settings);
    if (count == 0 || count >= self->vocabulary) {
        *token = draw_from_all(self, logits, settings, random);
    } else {
        select_best(self, logits, count);
        *token = draw_from_best(self->best, count, settings, random);
    }
    return STOKER_OK;
}

static stoker_status draw_from_top(sampler *self, const sampler_input *input, uint64_t *random,
                                   int32_t *token, stoker_error *error) {
    for (int i = 0; i < input->top_count; i++) {
        self->best[i] = input->top[i];
        if (!(input->top[i].logit < INFINITY) || input->top[i].token < 0 ||
            input->top[i].token >= self->vocabulary)
            return not_a_number(error);
    }
    qsort(self->best, (size_t)input->top_count, sizeof *self->best, compare_ranks);
    if (self->best[0].logit == -INFINITY)
        return not_a_number(error);
    const int count = MIN(candidate_count(input->settings), input->top_count);
    *token = draw_from_best(self->best, count, input->settings, random);
    return STOKER_OK;
}

static stoker_status draw_guided(sampler *self, const sampler_input *input, uint64_t *random,
                                 int32_t *token, stoker_error *error) {
    const token_guide *guide = input->guide;
    float *logits = input->logits;
    if (input->logprobs)
        logits = memcpy(self->working, logits, (size_t)self->vocabulary * sizeof *logits);
    adjust(self, input, logits);
    /* A mask is slow where most tokens are allowed, and there the next draw is likely to be. */
    for (int draws = 0; draws <= MAX_REDRAWS; draws++) {
        const stoker_status status = draw(self, logits, input->settings, random, token, error);
        if (status != STOKER_OK && draws == 0)
            return status;
        if (status != STOKER_OK)
            break;
        if (!guide->allows || !guide->mask || guide->allows(guide->self, *token))
            return STOKER_OK;
        logits[*token] = -INFINITY;
    }

    memset(self->allowed, 0, (size_t)self->blocks * sizeof *self->allowed);
    guide->mask(guide->self, self->allowed);
    for (int block = 0; block < self->blocks; block++) {
        const uint64_t allowed = self->allowed[block];
        float *values = logits + (size_t)block * BLOCK;
        const int count = MIN(BLOCK, self->vocabulary - block * BLOCK);
        if (allowed == 0) {
            for (int i = 0; i < count; i++)
                values[i] = -INFINITY;
        } else {
            for (uint64_t refused = ~allowed; refused; refused &= refused - 1)
                if (__builtin_ctzll(refused) < count)
                    values[__builtin_ctzll(refused)] = -INFINITY;
        }
    }
    return draw(self, logits, input->settings, random, token, error);
}

stoker_status sampler_choose(sampler *self, const sampler_input *input, stoker_logprob *chosen,
                             stoker_error *error) {
    uint64_t random = (uint64_t)input->settings->seed;
    random = random_next(&random) ^ (uint64_t)input->position;
    random = random_next(&random);

    int32_t token = input->guide->forced ? input->guide->forced(input->guide->self) : -1;
    if (token >= self->vocabulary)
        return FAIL(error, STOKER_INVALID, "token %d is outside the model's vocabulary", token);
    if (token < 0)
        TRY(input->logits ? draw_guided(self, input, &random, &token, error)
                          : draw_from_top(self, input, &random, &token, error));
    chosen[0] = (stoker_logprob){token};
    if (!input->logprobs || !input->logits)
        return STOKER_OK;

    TRY(sampler_check_logits(self, input->logits, error));
    const float log_total =
        (float)log(total_mass(self, input->logits, weighting_of(self, -FLT_MAX, 1)));
    chosen[0].logprob = input->logits[token] - self->peak - log_total;
    if (input->top_logprobs > 0)
        select_best(self, input->logits, input->top_logprobs);
    for (int i = 0; i < input->top_logprobs; i++)
        chosen[1 + i] =
            (stoker_logprob){self->best[i].token, self->best[i].logit - self->peak - log_total};
    return STOKER_OK;
}
