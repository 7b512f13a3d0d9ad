/* From a row of floats to the activations that a type of weights is multiplied by. */
#include "backend/cpu/kernels/layout.h"
#include "backend/cpu/kernels/parts.h"

#include <math.h>

enum {
    BLOCK_VECTORS = BLOCK_COLUMNS / LANES,
    /* With weights of up to 32 in groups of 16, or of up to 16 in groups of 32, this keeps a
     * group's sum within 16 bits. Real rows almost never reach it. */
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

/* Sums every 16 bytes into the two 16-bit halves of their first lane. */
INLINE vint sum_runs(vshort even, vshort odd) {
    vint sums = (vint)(even + odd);
    sums = add_shorts(sums, SWAP_LANES(sums, 1));
    return add_shorts(sums, SWAP_LANES(sums, 2));
}

INLINE vshort magnitude(vshort numbers) {
    return (numbers ^ (numbers >> 15)) - (numbers >> 15);
}

/* Writes q, and the halves of each run of 16. Returns the largest sum of a run's magnitudes. */
INLINE int round_block(const activation_form *form, const vfloat *x, const float *inverses,
                       int8_t *q, int32_t halves[BLOCK_STEPS]) {
    vint largest = {0};
    for (int first = 0; first < BLOCK_VECTORS; first += 4) {
        vint rounded[4];
        UNROLLED_FOR (int i = 0; i < 4; i++)
            rounded[i] = round_to_int(x[first + i] * inverses[(first + i) * LANES / CHUNK_COLUMNS]);
        vint bytes = narrow_to_bytes(rounded, true);
        if (form->field_bits)
            bytes = reorder_bytes(bytes, field_order(form->field_bits));
        store_int(q + first * LANES, bytes);
        const vshort even = (vshort)((vushort)bytes << 8) >> 8, odd = (vshort)bytes >> 8;
        store_int(halves + first * LANES / 4, sum_runs(even, odd));
        const vint sizes = sum_runs(magnitude(even), magnitude(odd));
        largest = max_int(largest, (sizes & 0xffff) + (sizes >> 16));
    }
    REDUCE(largest, max_int);
    return largest[0];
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
                       quantized_block *out) {
    for (int g = 0; g < BLOCK_COLUMNS / group; g++, halves += group / 4) {
        const int32_t second = group == 32 ? halves[4] : 0;
        const int low = (int16_t)halves[0] + (int16_t)second;
        const int high = (halves[0] >> 16) + (second >> 16);
        if (form->has_sums && form->scale_columns == CHUNK_COLUMNS)
            out->scaled_sum[g % BLOCK_CHUNKS] = (float)(low + high) * out->scale[g % BLOCK_CHUNKS];
        else if (form->has_sums)
            out->sum[g] = (int16_t)(low + high);
        else if (form->split_start)
            out->start[g] =
                (int32_t)((uint16_t)(-form->zero * low) | (uint32_t)(-form->zero * high) << 16);
        else
            out->start[g] = -form->zero * (low + high);
    }
}

static void quantize_block(const activation_form *form, const vfloat *x, quantized_block *out) {
    float inverses[BLOCK_CHUNKS];
    int32_t halves[BLOCK_STEPS];
    if (form->scale_columns == CHUNK_COLUMNS)
        choose_scales(x, CHUNK_COLUMNS, out->scale, inverses);
    else
        choose_scales(x, BLOCK_COLUMNS, out->scale, inverses);
    const int reach = round_block(form, x, inverses, out->q, halves);
    if (form->bounded && reach > MAGNITUDE_BOUND) {
        /* Each rounding may have hidden, and may add, a half for each of the 16. */
        out->scale[0] *= (float)(reach + 8) / (MAGNITUDE_BOUND - 9);
        for (int chunk = 0; chunk < BLOCK_CHUNKS; chunk++)
            inverses[chunk] = inverse_of(out->scale[0]);
        round_block(form, x, inverses, out->q, halves);
    }
    if (form->group == 16)
        write_sums(form, 16, halves, out);
    else
        write_sums(form, 32, halves, out);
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
        for (int i = 0, at = first; i < BLOCK_VECTORS; i++, at += LANES) {
            block[i] = at < columns ? load_some(x + at, columns - at) * factor : (vfloat){0};
            if (weight && at < columns)
                block[i] *= load_some(weight + at, columns - at);
        }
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
