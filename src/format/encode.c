/* One search finds the scales of every integer type, from its traits; only packing is per type.
 * It works on a strip of groups side by side, one in each vector lane, so nothing is summed across
 * lanes and every instruction set gives the same bytes. */
#include "format/encode.h"

#include "format/bit_fields.h"

#include <float.h>
#include <math.h>

#if defined(__x86_64__)
#define CLONED_FOR_VECTORS __attribute__((target_clones("default", "avx2", "avx512f")))
#else
#define CLONED_FOR_VECTORS
#endif

enum { LANES = 16, MAX_GROUP = 32 };

#define EACH_LANE(lane) _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++)

typedef float lanes[LANES];

/* Weight i of a group is taken to be scale * q - offset. */
typedef struct grid {
    lanes scale, offset;
} grid;

typedef struct strip {
    _Alignas(64) lanes x[MAX_GROUP];
    lanes importance[MAX_GROUP], q[MAX_GROUP];
    int8_t codes[MAX_GROUP][LANES]; /* the final q */
    lanes low, high;                /* the extreme weights */
    lanes sum_w, sum_wx;
    int size; /* of a group */
    float q_min, q_max;
    bool has_offset;
    bool offset_is_unsigned;
} strip;

BLOCK_INLINE float round_to_integer(float value) {
    return (value + 0x1.8p23F) - 0x1.8p23F;
}

BLOCK_INLINE float round_within(float value, float low, float high) {
    value = value > low ? value : low;
    return round_to_integer(value < high ? value : high);
}

/* Without a branch, so that it vectorises. Anything near 0 has a large but finite inverse. */
BLOCK_INLINE float inverse_of(float value) {
    return 1 / (value + copysignf(1e-30F, value));
}

/* ---- The search ---- */

/* Large weights matter more to a model than their share of the squared error suggests. */
BLOCK_INLINE void measure(strip *restrict s) {
    lanes squares = {0}, inverse_rms;
    EACH_LANE (l) {
        s->low[l] = s->high[l] = s->x[0][l];
        s->sum_w[l] = s->sum_wx[l] = 0;
    }
    for (int i = 0; i < s->size; i++)
        EACH_LANE (l) {
            const float x = s->x[i][l];
            s->low[l] = MIN(x, s->low[l]);
            s->high[l] = MAX(x, s->high[l]);
            squares[l] += x * x;
        }
    EACH_LANE (l)
        inverse_rms[l] = inverse_of(sqrtf(squares[l] / (float)s->size));
    for (int i = 0; i < s->size; i++)
        EACH_LANE (l) {
            const float w = 1 + fabsf(s->x[i][l]) * inverse_rms[l];
            s->importance[i][l] = w;
            s->sum_w[l] += w;
            s->sum_wx[l] += w * s->x[i][l];
        }
}

/* What a grid's choice of q contributes to the weighted squared error. */
typedef struct moments {
    lanes q, qq, qx;
} moments;

BLOCK_INLINE void round_to_grid(strip *restrict s, const grid *restrict to,
                                moments *restrict sums) {
    const float q_min = s->q_min, q_max = s->q_max;
    lanes inverse;
    *sums = (moments){0};
    EACH_LANE (l)
        inverse[l] = inverse_of(to->scale[l]);
    for (int i = 0; i < s->size; i++)
        EACH_LANE (l) {
            const float x = s->x[i][l];
            const float q = round_within((x + to->offset[l]) * inverse[l], q_min, q_max);
            const float weighted = s->importance[i][l] * q;
            s->q[i][l] = q;
            sums->q[l] += weighted;
            sums->qq[l] += weighted * q;
            sums->qx[l] += weighted * x;
        }
}

/* The grid with the least error for this choice of q. Where all q are alike it is nonsense, which
 * keep_better then passes over. */
BLOCK_INLINE void solve(const strip *restrict s, const moments *restrict sums,
                        grid *restrict best) {
    const float has_offset = s->has_offset, least = s->offset_is_unsigned ? 0 : -FLT_MAX;
    EACH_LANE (l) {
        const float determinant = s->sum_w[l] * sums->qq[l] - sums->q[l] * sums->q[l];
        const float moment = sums->q[l] * sums->qx[l] - sums->qq[l] * s->sum_wx[l];
        const float offset = has_offset * moment * inverse_of(determinant);
        best->offset[l] = MAX(offset, least);
    }
    EACH_LANE (l)
        best->scale[l] = (sums->qx[l] + best->offset[l] * sums->q[l]) * inverse_of(sums->qq[l]);
}

/* Takes `tried` for each group where it leaves less error with the current q. */
BLOCK_INLINE void keep_better(const strip *restrict s, const grid *restrict tried,
                              grid *restrict best, float *restrict least_error) {
    lanes error = {0};
    for (int i = 0; i < s->size; i++)
        EACH_LANE (l) {
            const float miss = tried->scale[l] * s->q[i][l] - tried->offset[l] - s->x[i][l];
            error[l] += s->importance[i][l] * miss * miss;
        }
    EACH_LANE (l) {
        const uint32_t take = -(uint32_t)(error[l] < least_error[l]);
        best->scale[l] = float_from_bits((float_to_bits(tried->scale[l]) & take) |
                                         (float_to_bits(best->scale[l]) & ~take));
        best->offset[l] = float_from_bits((float_to_bits(tried->offset[l]) & take) |
                                          (float_to_bits(best->offset[l]) & ~take));
        least_error[l] = MIN(error[l], least_error[l]);
    }
}

/* A grid whose ends reach `below` and `above` steps past the extreme weights. Without an offset,
 * the weight farthest from 0 meets the low end, which has one level more. */
BLOCK_INLINE void span_grid(const strip *restrict s, float below, float above, grid *restrict to) {
    const float most = s->offset_is_unsigned ? 0 : FLT_MAX;
    if (s->has_offset)
        EACH_LANE (l) {
            const float low = MIN(s->low[l], most);
            to->scale[l] = (s->high[l] - low) / (s->q_max - below - above);
            to->offset[l] = below * to->scale[l] - low;
        }
    else
        EACH_LANE (l) {
            const float farthest = copysignf(MAX(s->high[l], -s->low[l]), s->high[l] + s->low[l]);
            to->scale[l] = farthest / (s->q_min + below);
            to->offset[l] = 0;
        }
}

/* Each start is rounded to and refitted, and the best result wins. */
BLOCK_INLINE void search(strip *restrict s, grid *restrict best) {
    static const float starts[] = {0, -0.25F, 0.25F, -0.5F, 0.5F, -0.75F, 0.75F, -1, 1};
    const int count = s->q_max > 64 ? 1 : s->has_offset ? 3 : (int)COUNT_OF(starts);
    lanes least_error;
    moments sums;
    grid tried;
    EACH_LANE (l)
        least_error[l] = FLT_MAX;
    span_grid(s, 0, 0, best);
    if (count == 1) /* with 8 bits there is next to nothing to gain */
        return;
    for (int i = 0; i < (s->has_offset ? count * count : count); i++) {
        if (s->has_offset)
            span_grid(s, 1.4F * starts[i % count], 1.4F * starts[i / count], &tried);
        else
            span_grid(s, starts[i], 0, &tried);
        round_to_grid(s, &tried, &sums);
        if (i == 0) /* a group of equal weights fits this grid exactly, and cannot be solved for */
            keep_better(s, &tried, best, least_error);
        solve(s, &sums, &tried);
        keep_better(s, &tried, best, least_error);
    }
    round_to_grid(s, best, &sums);
    solve(s, &sums, &tried);
    keep_better(s, &tried, best, least_error);
}

/* ---- Rounding the scales to what a block can hold ---- */

/* Gives each group its block's f16 unit, such that the farthest of `values` is `multiple` units. */
BLOCK_INLINE void choose_units(const float *values, int groups, float multiple, float *units) {
    for (int first = 0; first < LANES; first += groups) {
        float farthest = 0;
        for (int g = first; g < first + groups; g++)
            farthest = fabsf(values[g]) > fabsf(farthest) ? values[g] : farthest;
        const float unit = f16_to_float(f16_from_float(farthest / multiple));
        for (int g = first; g < first + groups; g++)
            units[g] = unit;
    }
}

/* Tries the multiples of the units on both sides of the ideal grid. */
BLOCK_INLINE void choose_multiples(strip *restrict s, const grid *restrict units, float limit,
                                   grid *restrict chosen) {
    const grid ideal = *chosen;
    const float low = s->has_offset ? 0 : -limit, high = s->has_offset ? limit : limit - 1;
    lanes least_error;
    EACH_LANE (l)
        least_error[l] = FLT_MAX;
    for (int i = 0; i < (s->has_offset ? 4 : 2); i++) {
        const float scale_side = i % 2 ? 0.5F : -0.5F, offset_side = i / 2 ? 0.5F : -0.5F;
        moments sums;
        grid tried;
        EACH_LANE (l) {
            const float scale = ideal.scale[l] * inverse_of(units->scale[l]) + scale_side;
            tried.scale[l] = units->scale[l] * round_within(scale, low, high);
            /* The middle of the grid stays where it was. */
            const float moved = ideal.offset[l] + (tried.scale[l] - ideal.scale[l]) * s->q_max / 2;
            const float offset = moved * inverse_of(units->offset[l]) + offset_side;
            tried.offset[l] = units->offset[l] * round_within(offset, 0, high);
        }
        round_to_grid(s, &tried, &sums);
        keep_better(s, &tried, chosen, least_error);
    }
}

/* Leaves the codes in the strip. Each group's scale and offset are whole multiples of its units. */
CLONED_FOR_VECTORS static void fit(strip *restrict s, const type_traits *traits,
                                   grid *restrict units, grid *restrict chosen) {
    const int groups = traits->block_weights / traits->group_weights;
    const float limit = (float)traits->group_scale_limit;
    moments sums;
    measure(s);
    search(s, chosen);
    choose_units(chosen->scale, groups, groups == 1 || s->has_offset ? limit : -limit,
                 units->scale);
    choose_units(chosen->offset, groups, limit, units->offset);
    if (groups == 1)
        *chosen = *units;
    else
        choose_multiples(s, units, limit, chosen);
    round_to_grid(s, chosen, &sums);
    for (int i = 0; i < s->size; i++)
        EACH_LANE (l)
            s->codes[i][l] = (int8_t)s->q[i][l];
}

/* ---- Packing: the inverses of the decoders in tensor_type.c ---- */

/* Everything is counted from its lowest value, except Q6_K's group scales and Q8_0's q. */
typedef struct packed_values {
    uint8_t q[MAX_BLOCK_WEIGHTS];
    uint8_t group_scale[LANES], group_offset[LANES];
    uint16_t scale, offset;
} packed_values;

static void pack_k_header(const packed_values *in, uint8_t *bytes) {
    store_u16(bytes, in->scale);
    store_u16(bytes + 2, in->offset);
    for (int g = 0; g < 4; g++) {
        const uint8_t scale = in->group_scale[g + 4], offset = in->group_offset[g + 4];
        bytes[4 + g] = (uint8_t)(in->group_scale[g] | (scale >> 4) << 6);
        bytes[8 + g] = (uint8_t)(in->group_offset[g] | (offset >> 4) << 6);
        bytes[12 + g] = (uint8_t)((scale & 15) | (offset & 15) << 4);
    }
}

static void pack_small_block(const type_traits *traits, const packed_values *in, uint8_t *bytes) {
    store_u16(bytes, in->scale);
    if (traits->has_offset)
        store_u16(bytes += 2, in->offset ^ 0x8000);
    bytes += 2;
    if (traits->q_max - traits->q_min == 31) {
        fields_write(in->q, 4, 1, 1, 32, bytes);
        bytes += 4;
    }
    if (traits->q_max == 127)
        memcpy(bytes, in->q, 32);
    else
        fields_write(in->q, 0, 4, 16, 32, bytes);
}

static void pack(tensor_type type, const packed_values *in, uint8_t *bytes) {
    switch (type) {
    case TYPE_Q2_K:
        for (int g = 0; g < 16; g++)
            bytes[g] = (uint8_t)(in->group_scale[g] | in->group_offset[g] << 4);
        fields_write(in->q, 0, 2, 32, 256, bytes + 16);
        store_u16(bytes + 80, in->scale);
        store_u16(bytes + 82, in->offset);
        break;
    case TYPE_Q3_K:
        fields_write(in->q, 2, 1, 32, 256, bytes);
        fields_write(in->q, 0, 2, 32, 256, bytes + 32);
        fields_write(in->group_scale, 0, 4, 8, 16, bytes + 96);
        fields_write(in->group_scale, 4, 2, 4, 16, bytes + 104);
        store_u16(bytes + 108, in->scale);
        break;
    case TYPE_Q4_K:
        pack_k_header(in, bytes);
        fields_write(in->q, 0, 4, 32, 256, bytes + 16);
        break;
    case TYPE_Q5_K:
        pack_k_header(in, bytes);
        fields_write(in->q, 4, 1, 32, 256, bytes + 16);
        fields_write(in->q, 0, 4, 32, 256, bytes + 48);
        break;
    case TYPE_Q6_K:
        fields_write(in->q, 0, 4, 64, 256, bytes);
        fields_write(in->q, 4, 2, 32, 256, bytes + 128);
        memcpy(bytes + 192, in->group_scale, 16);
        store_u16(bytes + 208, in->scale);
        break;
    default:
        pack_small_block(type_traits_of(type), in, bytes);
    }
}

/* Packs the block whose groups start at lane `first`. False if its scales are beyond f16. */
static bool pack_block(tensor_type type, const strip *s, const grid *units, const grid *chosen,
                       int first, uint8_t *bytes) {
    const type_traits *traits = type_traits_of(type);
    const int q_bias = type == TYPE_Q8_0 ? 0 : -traits->q_min;
    const int scale_bias = type == TYPE_Q3_K ? traits->group_scale_limit : 0;
    if (!isfinite(units->scale[first]) || !isfinite(units->offset[first]))
        return false;
    packed_values values;
    values.scale = f16_from_float(units->scale[first]);
    values.offset = f16_from_float(units->offset[first]);
    for (int g = 0; g < traits->block_weights / s->size; g++) {
        const int l = first + g;
        const float scale = round_to_integer(chosen->scale[l] * inverse_of(units->scale[l]));
        const float offset = round_to_integer(chosen->offset[l] * inverse_of(units->offset[l]));
        values.group_scale[g] = (uint8_t)((int)scale + scale_bias);
        values.group_offset[g] = (uint8_t)(int)offset;
        for (int i = 0; i < s->size; i++)
            values.q[g * s->size + i] = (uint8_t)(s->codes[i][l] + q_bias);
    }
    pack(type, &values, bytes);
    return true;
}

static bool encode_integers(tensor_type type, const float *weights, uint8_t *bytes, size_t count) {
    const type_traits *traits = type_traits_of(type);
    const int size = traits->group_weights, block_groups = traits->block_weights / size;
    /* Other engines' 8-bit kernels negate q, so -128 is left out. */
    strip s = {.size = size,
               .q_min = (float)MAX(traits->q_min, -127),
               .q_max = (float)traits->q_max,
               .has_offset = traits->has_offset,
               .offset_is_unsigned = block_groups > 1};
    for (size_t left = count / (size_t)size; left > 0;) {
        const int groups = (int)MIN(left, LANES);
        for (int l = 0; l < groups; l++, left--)
            for (int i = 0; i < size; i++)
                s.x[i][l] = *weights++;
        grid units, chosen;
        fit(&s, traits, &units, &chosen);
        for (int first = 0; first < groups; first += block_groups, bytes += traits->block_bytes)
            if (!pack_block(type, &s, &units, &chosen, first, bytes))
                return false;
    }
    return true;
}

bool type_has_encoder(tensor_type type) {
    return type_traits_of(type) && (type <= TYPE_Q6_K || type == TYPE_BF16);
}

static bool all_below(const float *weights, size_t count, float limit) {
    int outside = 0;
    for (size_t i = 0; i < count; i++)
        outside |= !(fabsf(weights[i]) < limit);
    return !outside;
}

bool type_encode(tensor_type type, const float *weights, void *bytes, size_t count) {
    /* No integer block reaches 1e10, and the search's sums stay finite below it. */
    const float limit = type == TYPE_F32    ? INFINITY
                        : type == TYPE_BF16 ? 0x1.ffp127F
                        : type == TYPE_F16  ? 65520
                                            : 1e10F;
    if (!all_below(weights, count, limit))
        return false;
    if (type == TYPE_F32)
        memcpy(bytes, weights, count * sizeof *weights);
    else if (type == TYPE_F16)
        for (size_t i = 0; i < count; i++)
            store_u16((uint8_t *)bytes + 2 * i, f16_from_float(weights[i]));
    else if (type == TYPE_BF16)
        for (size_t i = 0; i < count; i++)
            store_u16((uint8_t *)bytes + 2 * i, bf16_from_float(weights[i]));
    else
        return encode_integers(type, weights, bytes, count);
    return true;
}
