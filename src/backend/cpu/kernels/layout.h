/* How integer weights lie in memory. One layout serves prefill and decode, and loses nothing.
 *
 * A tile is LANES rows, one in each lane, stored block after block. A step is a vector with four
 * neighbouring weights of each row, as a dot product takes them; a chunk is eight steps. A block is
 *     the weights of each chunk, as planes
 *     the group scales, then the group offsets, as planes
 *     the scales, and the offsets, as floats
 * A plane of b bits holds 8 / b steps in one vector, each in its own bits of every byte. */
#pragma once

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/panel.h"
#include "format/grids.h"

enum { CHUNK_COLUMNS = 32, CHUNK_STEPS = 8, BLOCK_CHUNKS = 8, BLOCK_STEPS = 64, MAX_GROUPS = 16 };

/* How a group's sum of products gets its scale. */
typedef enum fold_kind {
    /* The sum fits 16 bits, so one integer instruction scales and adds it. */
    FOLD_SHORT,
    /* As a float, by the group scale. In both, activations have one scale to a block. */
    FOLD_FLOAT,
    /* By a float scale, and by that of the chunk's activations. */
    FOLD_CHUNK,
} fold_kind;

typedef enum scale_kind { SCALE_F16, SCALE_E8M0, SCALE_E4M3 } scale_kind;

/* A low plane, and perhaps a high one. */
typedef struct planes {
    int low, high;
} planes;

/* Weights whose magnitudes come from a code book keep their indexes, in place of the low plane: a
 * byte each, and `extra_bits` more. The high plane holds signs, unless an index's top bit does. */
typedef struct code_book {
    const uint16_t *entries;
    int size, extra_bits;
    bool sign_in_index;
} code_book;

typedef struct layout {
    fold_kind fold;
    int group;
    planes weights;
    int zero, largest; /* a weight is stored as q + zero, which is at most `largest` */
    bool has_offset;
    planes group_scales;
    int group_zero;    /* a group scale is stored this much too high... */
    bool odd_scales;   /* ...or, being odd, halved */
    int scale_columns; /* for FOLD_CHUNK */
    scale_kind scale;
    int scale_shift;      /* the stored scale is 2^scale_shift too high */
    const int8_t *levels; /* if set, what is stored is an index into these 16 values of q */
    code_book book;
} layout;

static const int8_t iq4_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t fp4_values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
static const int8_t sign_values[16] = {-1, 1};
static const int8_t iq1_values[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
static const int8_t iq2_values[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
static const int8_t iq3_xxs_values[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                          -4, -12, -20, -28, -36, -44, -52, -62};
static const int8_t iq3_s_values[16] = {1,  3,  5,  7,  9,  11,  13,  15,
                                        -1, -3, -5, -7, -9, -11, -13, -15};

#define GRID(shift, values, ...)                                                                   \
    false, {4}, .odd_scales = true, .scale_shift = shift, .levels = values, .book = {__VA_ARGS__}

/* clang-format off */
#define EACH_INTEGER_TYPE(X)                                                                       \
    /* type    fold     group  planes  zero largest offset */                                      \
    X(Q4_0,    FOLD_CHUNK, 32, {4},      8,  15, false, .scale_columns = 32)                       \
    X(Q4_1,    FOLD_CHUNK, 32, {4},      0,  15, true,  .scale_columns = 32)                       \
    X(Q5_0,    FOLD_CHUNK, 32, {4, 1},  16,  31, false, .scale_columns = 32)                       \
    X(Q5_1,    FOLD_CHUNK, 32, {4, 1},   0,  31, true,  .scale_columns = 32)                       \
    X(Q8_0,    FOLD_CHUNK, 32, {8},    128, 255, false, .scale_columns = 32)                       \
    X(Q1_0,    FOLD_CHUNK, 32, {1},      1,   2, false, .scale_columns = 128, .levels = sign_values) \
    X(Q2_0,    FOLD_CHUNK, 32, {2},      1,   3, false, .scale_columns = 64)                       \
    X(TQ2_0,   FOLD_CHUNK, 32, {2},      1,   3, false, .scale_columns = 256)                      \
    X(IQ4_NL,  FOLD_CHUNK, 32, {4},    128, 255, false, .scale_columns = 32, .levels = iq4_values) \
    X(MXFP4,   FOLD_CHUNK, 32, {4},     12,  24, false, .scale_columns = 32, SCALE_E8M0, .levels = fp4_values) \
    X(NVFP4,   FOLD_CHUNK, 16, {4},     12,  24, false, .scale_columns = 16, SCALE_E4M3, .levels = fp4_values) \
    X(Q2_K,    FOLD_SHORT, 16, {2},      0,   3, true,  {4})                                       \
    X(Q3_K,    FOLD_SHORT, 16, {2, 1},   4,   7, false, {4, 2}, 32)                                \
    X(Q4_K,    FOLD_SHORT, 32, {4},      0,  15, true,  {4, 2})                                    \
    X(Q5_K,    FOLD_FLOAT, 32, {4, 1},   0,  31, true,  {4, 2})                                    \
    X(Q6_K,    FOLD_SHORT, 16, {4, 2},  32,  63, false, {8}, 128)                                  \
    X(IQ4_XS,  FOLD_FLOAT, 32, {4},    128, 255, false, {8}, 128, .levels = iq4_values)            \
    X(IQ1_S,   FOLD_SHORT, 32, {2, 1},   9,  18, GRID(3, iq1_values, iq1_grid, 2048, 4, true))     \
    X(IQ1_M,   FOLD_SHORT, 16, {2, 1},   9,  18, GRID(3, iq1_values, iq1_grid, 2048, 4, true))     \
    X(IQ2_XXS, FOLD_FLOAT, 32, {2, 1},  43,  86, GRID(3, iq2_values, iq2_xxs_grid, 256, 0))        \
    X(IQ2_XS,  FOLD_FLOAT, 16, {2, 1},  43,  86, GRID(3, iq2_values, iq2_xs_grid, 512, 1))         \
    X(IQ2_S,   FOLD_FLOAT, 16, {2, 1},  43,  86, GRID(3, iq2_values, iq2_s_grid, 1024, 2))         \
    X(IQ3_XXS, FOLD_FLOAT, 32, {4, 1},  62, 124, GRID(2, iq3_xxs_values, iq3_xxs_grid, 256, 0))    \
    X(IQ3_S,   FOLD_SHORT, 32, {4, 1},  15,  30, GRID(0, iq3_s_values, iq3_s_grid, 512, 1))
/* clang-format on */

#define LAYOUT_ROW(type, ...) [TYPE_##type] = {__VA_ARGS__},
static const layout layouts[TYPE_LIMIT] = {EACH_INTEGER_TYPE(LAYOUT_ROW)};

/* NULL for a float type. TQ1_0's base-3 digits are held as two bits each. */
INLINE const layout *layout_of(tensor_type type) {
    const layout *found = &layouts[type == TYPE_TQ1_0 ? TYPE_TQ2_0 : type];
    return found->group ? found : NULL;
}

/* Without a byte dot product, the range of a type's weights decides how they are multiplied. */
typedef enum dot_kind {
    DOT_BYTES,
    DOT_HALVES,  /* a group is summed in two 16-bit halves */
    DOT_WIDENED, /* each step is widened to 32 bits */
    DOT_SIGNED,  /* likewise, and even one pair could overflow unless the weights are signed */
} dot_kind;

INLINE dot_kind dot_of(const layout *form) {
    if (HAS_BYTE_DOT)
        return DOT_BYTES;
    if (form->largest > 128)
        return DOT_SIGNED;
    return form->fold == FOLD_SHORT || form->largest <= 31 ? DOT_HALVES : DOT_WIDENED;
}

INLINE int zero_of(const layout *form) {
    return dot_of(form) == DOT_SIGNED ? 0 : form->zero;
}

INLINE int group_count(const layout *form) {
    return BLOCK_COLUMNS / form->group;
}

INLINE int planes_bytes(planes form, int steps) {
    return (form.low + form.high) * steps / 8 * VECTOR_BYTES;
}

INLINE int index_steps(const layout *form) {
    return form->weights.low * BLOCK_STEPS / 16;
}

INLINE int index_bytes(const layout *form) {
    return planes_bytes((planes){8, form->book.extra_bits}, index_steps(form));
}

INLINE int weight_bytes(const layout *form, int chunks) {
    if (form->book.entries)
        return index_bytes(form) + (form->book.sign_in_index ? 0 : BLOCK_CHUNKS * VECTOR_BYTES);
    return chunks * planes_bytes(form->weights, CHUNK_STEPS);
}

INLINE int group_scale_steps(const layout *form) {
    return group_count(form) / 4 * (form->has_offset ? 2 : 1);
}

INLINE int scale_count(const layout *form, int chunks) {
    return form->fold == FOLD_CHUNK ? DIV_UP(chunks * CHUNK_COLUMNS, form->scale_columns) : 1;
}

/* Of one scale, and its offset, for each lane. */
INLINE int scale_bytes(const layout *form) {
    return LANES * (form->scale == SCALE_F16 ? 2 : 1) * (form->has_offset ? 2 : 1);
}

INLINE int scales_at(const layout *form, int chunks) {
    return weight_bytes(form, chunks) + planes_bytes(form->group_scales, group_scale_steps(form));
}

/* Only the last block of a FOLD_CHUNK type can have fewer than BLOCK_CHUNKS. */
INLINE int block_bytes(const layout *form, int chunks) {
    return scales_at(form, chunks) + scale_count(form, chunks) * scale_bytes(form);
}

INLINE size_t tile_bytes(const layout *form, int columns) {
    const int rest = columns % BLOCK_COLUMNS / CHUNK_COLUMNS;
    return (size_t)(columns / BLOCK_COLUMNS) * (size_t)block_bytes(form, BLOCK_CHUNKS) +
           (rest ? (size_t)block_bytes(form, rest) : 0);
}

/* Step `step` of a plane, moved to bit `to` of each byte. */
INLINE vint plane_read(const uint8_t *plane, int bits, int step, int to) {
    const vint stored = load_int(plane + step / (8 / bits) * VECTOR_BYTES);
    const int from = step % (8 / bits) * bits;
    const vint moved = from >= to ? shift_down(stored, from - to) : shift_up(stored, to - from);
    return moved & (int32_t)(0x01010101U * (((1U << bits) - 1) << to));
}

INLINE vint planes_read(const uint8_t *stored, planes form, int steps, int step) {
    const vint low = plane_read(stored, form.low, step, 0);
    if (!form.high)
        return low;
    return low |
           plane_read(stored + planes_bytes((planes){form.low}, steps), form.high, step, form.low);
}

/* The order of each 16 columns in which the fields of a code book's entries make a plane. */
INLINE const int8_t *field_order(int field_bits) {
    static const int8_t two_bits[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    static const int8_t four_bits[16] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    return field_bits == 2 ? two_bits : four_bits;
}

/* One token's block of NUMBER_INT8 activations. */
typedef struct quantized_block {
    int8_t q[BLOCK_COLUMNS];
    float scale[BLOCK_CHUNKS];
    union { /* of each group's q, for the weights' offsets */
        int16_t sum[MAX_GROUPS];
        float scaled_sum[BLOCK_CHUNKS]; /* FOLD_CHUNK */
    };
    int32_t start[MAX_GROUPS]; /* what a group's sum starts at, to take out the weights' zero */
} quantized_block;

/* Float weights are tiles too, with the columns padded to whole chunks: a vector of numbers for
 * each column, or for BF16 a vector of pairs for every two. */
INLINE size_t float_tile_bytes(tensor_type type, int columns) {
    const size_t size = type == TYPE_F32 ? 4 : type == TYPE_F8_E4M3 ? 1 : 2;
    return ROUND_UP((size_t)columns, CHUNK_COLUMNS) * LANES * size;
}

void LEVELED(fill_multiply_integer)(multiply_kernel *by_type[TYPE_LIMIT]);
void LEVELED(fill_multiply_float)(multiply_kernel *by_type[TYPE_LIMIT], bool has_bf16);
void LEVELED(read_integer_row)(tensor_type type, panel weights, int row, float *out, void *scratch);
void LEVELED(read_float_row)(tensor_type type, panel weights, int row, float *out);
