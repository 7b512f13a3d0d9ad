/* The storage types of weights, and their exact decoding. */
#pragma once

#include "base/common.h"

/* The numbers are GGUF's. */
typedef enum tensor_type {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ2_XXS = 16,
    TYPE_IQ2_XS = 17,
    TYPE_IQ3_XXS = 18,
    TYPE_IQ1_S = 19,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ2_S = 22,
    TYPE_IQ4_XS = 23,
    TYPE_IQ1_M = 29,
    TYPE_BF16 = 30,
    TYPE_TQ1_0 = 34,
    TYPE_TQ2_0 = 35,
    TYPE_MXFP4 = 39,
    TYPE_NVFP4 = 40,
    TYPE_Q1_0 = 41,
    TYPE_Q2_0 = 42,
    TYPE_F8_E4M3 = 43,
    TYPE_LIMIT,
} tensor_type;

enum { MAX_BLOCK_WEIGHTS = 256, MIN_GROUP_WEIGHTS = 16 };

/* One block of an integer type. Weight i of group g is exactly
 *     (scale * group_scale[g]) * q[i] - offset * group_offset[g]
 * A type without group scales has group_scale 1, and one without an offset has zeros there. */
typedef struct integer_block {
    int8_t q[MAX_BLOCK_WEIGHTS];
    float scale, offset;
    int32_t group_scale[MAX_BLOCK_WEIGHTS / MIN_GROUP_WEIGHTS];
    int32_t group_offset[MAX_BLOCK_WEIGHTS / MIN_GROUP_WEIGHTS];
} integer_block;

typedef struct type_traits {
    const char *name;
    int block_weights, block_bytes;
    /* The rest is for integer types: all but F32, F16, BF16 and F8_E4M3. */
    int group_weights; /* 16 or 32 */
    int q_min, q_max;
    int group_scale_limit; /* the largest magnitude: at most 128, but 245760 for NVFP4 */
    bool has_offset;
    const int8_t *levels; /* if not NULL, every q is one of these 16 values */
    void (*unpack)(const uint8_t *bytes, integer_block *block); /* `bytes` may be unaligned */
} type_traits;

/* NULL if `type` is not a weight type. */
const type_traits *type_traits_of(uint32_t type);
/* Ignores case. */
bool type_from_name(const char *name, tensor_type *type);

/* `count` is a whole number of blocks. */
size_t type_size(tensor_type type, size_t count);
void type_decode(tensor_type type, const void *bytes, float *weights, size_t count);

/* Seeded random blocks with finite scales, whose weights have roughly this standard deviation. */
void type_fill_random(tensor_type type, void *bytes, size_t count, float deviation, uint64_t seed);
