/* From a row of floats to the activations that a type of weights is multiplied by. */
#include "backend/cpu/kernels/layout.h"
#include "backend/cpu/kernels/parts.h"

#include <math.h>

enum {
    BLOCK_VECTORS = BLOCK_COLUMNS / LANES,
    /* With weights of up to 32 in groups of 16, or of up to 16 in groups of 32, this keeps a
     * group's sum within 16 bits. Real rows seldom reach it. */
    MAGNITUDE_BOUND = 1023,
};

static activation_form form_of(tensor_type type) {
    const layout *form = layout_of(type);
    if (!form)
        return (activation_form){NUMBER_F32, BLOCK_COLUMNS * sizeof(float)};
    return (activation_form){
        .number = NUMBER_INT8,
        .block_bytes = sizeof(quantized_block),
        .scale_columns = form->fold == FOLD_CHUNK ? CHUNK_COLUMNS : BLOCK_COLUMNS,
        .group = form->group,
        .zero = zero_of(form),
        .split_start = dot_of(form) == DOT_HALVES,
        .bounded = form->fold == FOLD_SHORT,
        .has_sums = form->has_offset,
        .field_bits = form->book.entries ? form->weights.low : 0,
    };
}

static activation_form form_with_bf16(tensor_type type) {
    return type == TYPE_BF16 ? (activation_form){NUMBER_BF16, BLOCK_COLUMNS * 2} : form_of(type);
}

INLINE float inverse_of(float scale) {
    return scale > 0x1p-120F ? 1 / scale : 0;
}

/* The sums of every four lanes of four vectors, in order, and in 16-bit halves. */
INLINE vint sum_runs(const vint four[4]) {
    const vint low = add_shorts(even_lanes(four[0], four[1]), odd_lanes(four[0], four[1]));
    const vint high = add_shorts(even_lanes(four[2], four[3]), odd_lanes(four[2], four[3]));
    return add_shorts(even_lanes(low, high), odd_lanes(low, high));
}

INLINE vshort magnitude(vshort numbers) {
    return (numbers ^ (numbers >> 15)) - (numbers >> 15);
}

/* Writes q, and the sum of each run of 16 in halves. Returns whether a run passes the bound. */
INLINE bool round_block(const activation_form *form, const vfloat *x, const float *inverses,
                        int8_t *q, int32_t halves[MAX_GROUPS]) {
    bool is_over = false;
    for (int run = 0; run < MAX_GROUPS; run += LANES) {
        vint pairs[4], sizes[4];
        UNROLLED_FOR (int part = 0; part < 4; part++) {
            const int first = 16 * run / LANES + 4 * part;
            vint rounded[4];
            UNROLLED_FOR (int i = 0; i < 4; i++)
                rounded[i] =
                    round_to_int(x[first + i] * inverses[(first + i) * LANES / CHUNK_COLUMNS]);
            vint bytes = narrow_to_bytes(rounded, true);
            if (form->field_bits)
                bytes = reorder_bytes(bytes, field_order(form->field_bits));
            store_int(q + first * LANES, bytes);
            const vshort even = (vshort)((vushort)bytes << 8) >> 8, odd = (vshort)bytes >> 8;
            pairs[part] = (vint)(even + odd);
            sizes[part] = (vint)(magnitude(even) + magnitude(odd));
        }
        store_int(halves + run, sum_runs(pairs));
        const vint size = sum_runs(sizes);
        is_over |= any_greater(to_float((size & 0xffff) + (size >> 16)), splat(MAGNITUDE_BOUND));
    }
    return is_over;
}

/* The scale at which no run passes the bound, though each of its roundings may add a half. */
static float bounded_scale(const vfloat *x) {
    float largest = 0;
    for (int run = 0; run < MAX_GROUPS; run++) {
        float size = 0;
        for (int i = 16 * run; i < 16 * (run + 1); i++)
            size += fabsf(x[i / LANES][i % LANES]);
        largest = MAX(largest, size);
    }
    return largest / (MAGNITUDE_BOUND - 9);
}

INLINE void choose_scales(const vfloat *x, int scale_columns, float *scales, float *inverses) {
    const int vectors = scale_columns / LANES, chunks = scale_columns / CHUNK_COLUMNS;
    for (int first = 0; first < BLOCK_CHUNKS; first += chunks, x += vectors) {
        vint largest = {0};
        UNROLLED_FOR (int i = 0; i < vectors; i++)
            largest = larger_magnitude(largest, x[i]);
        const float scale = largest_magnitude(largest) * (1.0F / 127), inverse = inverse_of(scale);
        for (int chunk = first; chunk < first + chunks; chunk++) {
            scales[chunk] = scale;
            inverses[chunk] = inverse;
        }
    }
}

INLINE void write_sums(const activation_form *form, int group, const int32_t *halves,
                       quantized_block *restrict out) {
    const int groups = BLOCK_COLUMNS / group, zero = form->zero;
    int32_t low[MAX_GROUPS], high[MAX_GROUPS];
    for (int g = 0; g < groups; g++) {
        const int32_t first = halves[g * group / 16], second = group == 32 ? halves[2 * g + 1] : 0;
        low[g] = (int16_t)first + (int16_t)second;
        high[g] = (first >> 16) + (second >> 16);
    }
    if (form->has_sums && form->scale_columns == CHUNK_COLUMNS)
        for (int g = 0; g < BLOCK_CHUNKS; g++)
            out->scaled_sum[g] = (float)(low[g] + high[g]) * out->scale[g];
    else if (form->has_sums)
        for (int g = 0; g < groups; g++)
            out->sum[g] = (int16_t)(low[g] + high[g]);
    else if (form->split_start)
        for (int g = 0; g < groups; g++)
            out->start[g] =
                (int32_t)((uint16_t)(-zero * low[g]) | (uint32_t)(-zero * high[g]) << 16);
    else
        for (int g = 0; g < groups; g++)
            out->start[g] = -zero * (low[g] + high[g]);
}

static void quantize_block(const activation_form *form, const vfloat *x, quantized_block *out) {
    float inverses[BLOCK_CHUNKS];
    int32_t halves[MAX_GROUPS];
    if (form->scale_columns == CHUNK_COLUMNS)
        choose_scales(x, CHUNK_COLUMNS, out->scale, inverses);
    else
        choose_scales(x, BLOCK_COLUMNS, out->scale, inverses);
    if (round_block(form, x, inverses, out->q, halves) && form->bounded &&
        isfinite(out->scale[0])) {
        out->scale[0] = bounded_scale(x);
        for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk++)
            inverses[chunk] = inverse_of(out->scale[0]);
        round_block(form, x, inverses, out->q, halves);
    }
    if (form->group == 16)
        write_sums(form, 16, halves, out);
    else
        write_sums(form, 32, halves, out);
}

/* `weight` may be NULL. */
INLINE void read_block(const float *x, float factor, const float *weight, int count,
                       vfloat *block) {
    for (int i = 0; i < BLOCK_VECTORS; i++) {
        const int at = count == BLOCK_COLUMNS ? i * LANES : MIN(i * LANES, count);
        const int left = count == BLOCK_COLUMNS ? LANES : count - at;
        block[i] = load_some(x + at, left) * factor;
        if (weight)
            block[i] *= load_some(weight + at, left);
    }
}

/* A NaN stays one, since arithmetic only makes those with an empty low half. */
INLINE vint round_to_bf16(vfloat x) {
    return (vint)((vuint)x + 0x7fff + ((vuint)x >> 16 & 1)) >> 16;
}

static void prepare(const activation_form *form, const norm *input_norm, const float *x,
                    int columns, activations out) {
    const float factor = input_norm->width ? LEVELED(norm_factor)(input_norm, x) : 1;
    const float *weight = input_norm->width ? input_norm->weight : NULL;
    for (int first = 0; first < columns; first += BLOCK_COLUMNS, out.data += out.block_stride) {
        vfloat block[BLOCK_VECTORS];
        if (columns - first >= BLOCK_COLUMNS)
            read_block(x + first, factor, weight ? weight + first : NULL, BLOCK_COLUMNS, block);
        else
            read_block(x + first, factor, weight ? weight + first : NULL, columns - first, block);
        if (form->number == NUMBER_INT8)
            quantize_block(form, block, (quantized_block *)out.data);
        else if (form->number == NUMBER_F32)
            memcpy(out.data, block, sizeof block);
        else
            for (int i = 0; i < BLOCK_VECTORS; i += 2)
                store_int(out.data + i * LANES * 2,
                          narrow_to_shorts(round_to_bf16(block[i]), round_to_bf16(block[i + 1])));
    }
}

void LEVELED(fill_prepare)(cpu_kernels *kernels, bool has_bf16) {
    kernels->form_of = has_bf16 ? form_with_bf16 : form_of;
    kernels->prepare = prepare;
}
