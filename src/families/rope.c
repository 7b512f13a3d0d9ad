/* Frequency tables for plain RoPE, linear and NTK scaling, per-pair divisors, LongRoPE and YaRN. */
#include "families/rope.h"

#include "families/blocks.h"

#include <math.h>

static const double MIN_BASE = 1.001, MAX_BASE = 1e30, MAX_FACTOR = 1e6;

static int read_pairs(builder *b, const char *key, int head_size) {
    const int turned = key_size(b, key, head_size, head_size);
    if (turned % 2 != 0)
        key_fault(b, key, "is %d, which is odd", turned);
    return turned / 2;
}

static float *plain_frequencies(builder *b, int pairs, double base) {
    float *frequencies = new_floats(b, (size_t)pairs);
    for (int i = 0; frequencies && i < pairs; i++)
        frequencies[i] = (float)pow(base, -(double)i / pairs);
    return frequencies;
}

static void divide_by_tensor(builder *b, float *frequencies, int pairs, const char *name) {
    const float *divisors = read_floats(b, name, pairs, 1);
    for (int i = 0; divisors && i < pairs; i++) {
        if (divisors[i] < 1 / MAX_FACTOR)
            graph_fail(b->graph, STOKER_INVALID, "the tensor %s holds the divisor %g", name,
                       (double)divisors[i]);
        else
            frequencies[i] /= divisors[i];
    }
}

double yarn_magnitude(double factor, double log_multiplier) {
    return factor <= 1 ? 1 : 1 + 0.1 * log_multiplier * log(factor);
}

/* Pairs that turn many times within the original context keep their frequency, those that turn
 * about once or less are slowed by `factor`, and the ones between are blended. */
static double apply_yarn(builder *b, rope_options options, float *frequencies, int pairs,
                         double base, double factor, int original_context) {
    const double fast = key_number(b, "rope.scaling.yarn_beta_fast", 1e-3, MAX_FACTOR, 32);
    const double slow = key_number(b, "rope.scaling.yarn_beta_slow", 1e-3, fast, 1);
    double first = pairs * log(original_context / (2 * M_PI * fast)) / log(base);
    double last = pairs * log(original_context / (2 * M_PI * slow)) / log(base);
    if (key_flag(b, "rope.scaling.yarn_truncate", !options.exact_yarn_limits)) {
        first = floor(first);
        last = ceil(last);
    }
    first = fmax(first, 0);
    const double span = fmax(fmin(last, 2 * pairs - 1) - first, 1e-3);
    for (int i = 0; i < pairs; i++) {
        const double slowed = CLAMP((i - first) / span, 0, 1);
        frequencies[i] = (float)(frequencies[i] * (1 - slowed + slowed / factor));
    }

    const double log_multiplier = key_number(b, "rope.scaling.yarn_log_multiplier", 0, 100, 0);
    const double magnitude = yarn_magnitude(factor, 1) / yarn_magnitude(factor, log_multiplier);
    /* Converters store two things here: a magnitude of the model's own, which is at least 1, or a
     * multiplier that cancels the usual one. */
    const double given = key_number(b, "rope.scaling.yarn_attn_factor", 1e-3, 100, 0);
    if (given == 0)
        return magnitude;
    return given < 1 ? magnitude * given : given;
}

rope read_rope(builder *b, rope_options options) {
    const int pairs = read_pairs(b, "rope.dimension_count", read_head_size(b));
    double base = key_number(b, "rope.freq_base", MIN_BASE, MAX_BASE, 10000);
    const double alpha = key_number(b, "rope.scaling.alpha", 0, MAX_FACTOR, 0);
    if (alpha > 1 && pairs > 1)
        base *= pow(alpha, pairs / (pairs - 1.0));
    float *frequencies = plain_frequencies(b, pairs, base);
    if (!frequencies)
        return (rope){0};

    const int original_context = key_integer(b, "rope.scaling.original_context_length", 1,
                                             MAX_CONTEXT, b->graph->trained_context);
    const slice type = key_text(b, "rope.scaling.type", "linear");
    if (has_tensor(b, "rope_freqs.weight")) {
        divide_by_tensor(b, frequencies, pairs, "rope_freqs.weight");
    } else if (slice_is(type, "longrope") || has_tensor(b, "rope_factors_long.weight") ||
               has_tensor(b, "rope_factors_short.weight")) {
        /* Cached keys suit one table only, so the context decides and not the position. */
        const char *const tables[] = {"rope_factors_short.weight", "rope_factors_long.weight"};
        const bool is_long = b->context > original_context;
        divide_by_tensor(b, frequencies, pairs, tables[is_long]);
        read_floats(b, tables[!is_long], pairs, 1);
    }

    double factor = key_number(b, "rope.scaling.factor", 0, MAX_FACTOR,
                               key_number(b, "rope.scale_linear", 0, MAX_FACTOR, 0));
    if (factor == 0)
        factor = 1;
    else if (factor < 1 / MAX_FACTOR)
        key_fault(b, "rope.scaling.factor", "is %g", factor);
    double magnitude = key_number(b, "rope.scaling.attn_factor", 1e-3, 100, 1);
    if (slice_is(type, "yarn"))
        magnitude *= apply_yarn(b, options, frequencies, pairs, base, factor, original_context);
    else if (slice_is(type, "linear"))
        for (int i = 0; i < pairs; i++)
            frequencies[i] = (float)(frequencies[i] / factor);
    else if (!slice_is(type, "none") && !slice_is(type, "longrope"))
        graph_fail(b->graph, STOKER_UNSUPPORTED, "%s.rope.scaling.type '%.*s' is not supported",
                   b->architecture, SLICE_ARGS(type));
    return (rope){.pairs = pairs,
                  .adjacent = options.adjacent,
                  .frequencies = frequencies,
                  .magnitude = (float)magnitude};
}

rope read_local_rope(builder *b, int head_size) {
    const int pairs = read_pairs(b, "rope.dimension_count_swa", head_size);
    const double base = key_number(b, "rope.freq_base_swa", MIN_BASE, MAX_BASE, 10000);
    return (rope){.pairs = pairs, .frequencies = plain_frequencies(b, pairs, base), .magnitude = 1};
}
