/* One decoder for each block format. The comment above each lists the block's parts in order, with
 * their sizes in bytes; `d` is its f16 scale and `m` its f16 offset. */
#include "format/tensor_type.h"

#include "base/random.h"
#include "format/bit_fields.h"
#include "format/grids.h"

#include <math.h>
#include <strings.h>

#define UNPACK(name)                                                                               \
    static void unpack_##name(const uint8_t *restrict bytes, integer_block *restrict block)

static const int8_t iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
/* Twice the values of FP4 (E2M1). */
static const int8_t fp4_levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* Starts a block with no offset and no group scales; types that have them go on to set them. */
BLOCK_INLINE void set_scale(integer_block *block, float scale, int groups) {
    block->scale = scale;
    block->offset = 0;
    for (int g = 0; g < groups; g++) {
        block->group_scale[g] = 1;
        block->group_offset[g] = 0;
    }
}

BLOCK_INLINE void read_q(integer_block *block, const uint8_t *bytes, int bits, int run, int count,
                         int zero) {
    fields_read(bytes, bits, run, count, (uint8_t *)block->q);
    for (int i = 0; i < count; i++)
        block->q[i] = (int8_t)(block->q[i] - zero);
}

BLOCK_INLINE void add_high_bits(integer_block *block, const uint8_t *high, int shift, int count) {
    for (int i = 0; i < count; i++)
        block->q[i] = (int8_t)(block->q[i] + (high[i] << shift));
}

BLOCK_INLINE void read_levels(integer_block *block, const uint8_t *bytes, const int8_t *levels,
                              int run, int count) {
    for (int first = 0; first < count; first += 2 * run, bytes += run)
        for (int i = 0; i < run; i++) {
            block->q[first + i] = levels[bytes[i] & 15];
            block->q[first + run + i] = levels[bytes[i] >> 4];
        }
}

/* ---- One scale to a block ---- */

/* d, q 16 */
UNPACK(q4_0) {
    set_scale(block, load_f16(bytes), 1);
    read_q(block, bytes + 2, 4, 16, 32, 8);
}

BLOCK_INLINE void set_scale_and_minimum(integer_block *block, const uint8_t *bytes) {
    set_scale(block, load_f16(bytes), 1);
    block->offset = -load_f16(bytes + 2);
    block->group_offset[0] = 1;
}

/* d, m, q 16 */
UNPACK(q4_1) {
    set_scale_and_minimum(block, bytes);
    read_q(block, bytes + 4, 4, 16, 32, 0);
}

BLOCK_INLINE void read_five_bits(integer_block *block, const uint8_t *bytes, int zero) {
    uint8_t high[32];
    bits_read(bytes, 32, high);
    read_q(block, bytes + 4, 4, 16, 32, zero);
    add_high_bits(block, high, 4, 32);
}

/* d, high bits 4, low bits 16 */
UNPACK(q5_0) {
    set_scale(block, load_f16(bytes), 1);
    read_five_bits(block, bytes + 2, 16);
}

/* d, m, high bits 4, low bits 16 */
UNPACK(q5_1) {
    set_scale_and_minimum(block, bytes);
    read_five_bits(block, bytes + 4, 0);
}

/* d, q 32 */
UNPACK(q8_0) {
    set_scale(block, load_f16(bytes), 1);
    memcpy(block->q, bytes + 2, 32);
}

/* d, signs 16 */
UNPACK(q1_0) {
    set_scale(block, load_f16(bytes), 4);
    bits_read(bytes + 2, 128, (uint8_t *)block->q);
    for (int i = 0; i < 128; i++)
        block->q[i] = (int8_t)(2 * block->q[i] - 1);
}

/* d, q 16 */
UNPACK(q2_0) {
    set_scale(block, load_f16(bytes), 2);
    read_q(block, bytes + 2, 2, 1, 64, 1);
}

/* A byte is a fraction of 256 whose digits in base 3 are weights. */
BLOCK_INLINE void read_trits(const uint8_t *restrict bytes, int run, int digits,
                             int8_t *restrict q) {
    uint8_t power = 1;
    for (int digit = 0; digit < digits; digit++, power *= 3)
        for (int i = 0; i < run; i++)
            q[digit * run + i] = (int8_t)((((uint8_t)(bytes[i] * power) * 3) >> 8) - 1);
}

/* trits 32 + 16 + 4, d */
UNPACK(tq1_0) {
    set_scale(block, load_f16(bytes + 52), 8);
    read_trits(bytes, 32, 5, block->q);
    read_trits(bytes + 32, 16, 5, block->q + 160);
    read_trits(bytes + 48, 4, 4, block->q + 240);
}

/* q 64, d */
UNPACK(tq2_0) {
    set_scale(block, load_f16(bytes + 64), 8);
    read_q(block, bytes, 2, 32, 256, 1);
}

/* ---- K-quants ---- */

/* group scales and offsets 16, q 64, d, m */
UNPACK(q2_k) {
    block->scale = load_f16(bytes + 80);
    block->offset = load_f16(bytes + 82);
    for (int g = 0; g < 16; g++) {
        block->group_scale[g] = bytes[g] & 15;
        block->group_offset[g] = bytes[g] >> 4;
    }
    read_q(block, bytes + 16, 2, 32, 256, 0);
}

/* Group scales from -32 to 31, stored as 4 low bits and 2 high ones. */
BLOCK_INLINE void read_split_scales(integer_block *block, const uint8_t *low_bytes, int low_run,
                                    const uint8_t *high_bytes, int high_run, int groups) {
    uint8_t low[16], high[16];
    fields_read(low_bytes, 4, low_run, groups, low);
    fields_read(high_bytes, 2, high_run, groups, high);
    for (int g = 0; g < groups; g++)
        block->group_scale[g] = (low[g] | high[g] << 4) - 32;
}

/* high bits 32, low bits 64, group scales 8 + 4, d */
UNPACK(q3_k) {
    uint8_t high[256];
    set_scale(block, load_f16(bytes + 108), 16);
    read_split_scales(block, bytes + 96, 8, bytes + 104, 4, 16);
    fields_read(bytes, 1, 32, 256, high);
    read_q(block, bytes + 32, 2, 32, 256, 4);
    add_high_bits(block, high, 2, 256);
}

/* d, m, then 6-bit scales and offsets. Those of the first four groups have a byte each; the others
 * are a nibble of the last four bytes, under the spare bits of those bytes. */
BLOCK_INLINE void read_k_header(integer_block *block, const uint8_t *bytes) {
    block->scale = load_f16(bytes);
    block->offset = load_f16(bytes + 2);
    for (int g = 0; g < 4; g++) {
        const uint8_t scale = bytes[4 + g], offset = bytes[8 + g], nibbles = bytes[12 + g];
        block->group_scale[g] = scale & 63;
        block->group_offset[g] = offset & 63;
        block->group_scale[g + 4] = (scale >> 6) << 4 | (nibbles & 15);
        block->group_offset[g + 4] = (offset >> 6) << 4 | nibbles >> 4;
    }
}

/* header 16, q 128 */
UNPACK(q4_k) {
    read_k_header(block, bytes);
    read_q(block, bytes + 16, 4, 32, 256, 0);
}

/* header 16, high bits 32, low bits 128 */
UNPACK(q5_k) {
    uint8_t high[256];
    read_k_header(block, bytes);
    fields_read(bytes + 16, 1, 32, 256, high);
    read_q(block, bytes + 48, 4, 32, 256, 0);
    add_high_bits(block, high, 4, 256);
}

/* low bits 128, high bits 64, group scales 16, d */
UNPACK(q6_k) {
    uint8_t high[256];
    set_scale(block, load_f16(bytes + 208), 16);
    for (int g = 0; g < 16; g++)
        block->group_scale[g] = (int8_t)bytes[192 + g];
    fields_read(bytes + 128, 2, 32, 256, high);
    read_q(block, bytes, 4, 64, 256, 32);
    add_high_bits(block, high, 4, 256);
}

/* ---- Sixteen levels ---- */

/* d, q 16 */
UNPACK(iq4_nl) {
    set_scale(block, load_f16(bytes), 1);
    read_levels(block, bytes + 2, iq4_levels, 16, 32);
}

/* d, group scales 2 + 4, q 128 */
UNPACK(iq4_xs) {
    set_scale(block, load_f16(bytes), 8);
    read_split_scales(block, bytes + 4, 1, bytes + 2, 1, 8);
    read_levels(block, bytes + 8, iq4_levels, 16, 256);
}

/* exponent 1, q 16 */
UNPACK(mxfp4) {
    const uint32_t exponent = bytes[0]; /* the scale is 2^(exponent - 128), maybe subnormal */
    set_scale(block, float_from_bits(exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23),
              1);
    read_levels(block, bytes + 1, fp4_levels, 16, 32);
}

/* The magnitude of an FP8 (E4M3) number in units of 2^-9. */
BLOCK_INLINE int32_t e4m3_units(uint8_t bits) {
    const int exponent = (bits >> 3) & 15, mantissa = bits & 7;
    return exponent ? (8 + mantissa) << (exponent - 1) : mantissa;
}

/* FP8 group scales 4, q 32 */
UNPACK(nvfp4) {
    set_scale(block, 0x1p-10F, 4);
    for (int g = 0; g < 4; g++)
        block->group_scale[g] = bytes[g] == 0x7f ? 0 : e4m3_units(bytes[g]);
    read_levels(block, bytes + 4, fp4_levels, 8, 64);
}

/* ---- Grids: eight weights at a time, one in each byte of a word ---- */

#define EACH_BYTE 0x0101010101010101U

BLOCK_INLINE uint64_t spread_pairs(uint64_t entry) {
    entry = (entry | entry << 24) & 0x000000ff000000ffU;
    entry = (entry | entry << 12) & 0x000f000f000f000fU;
    return (entry | entry << 6) & 3 * EACH_BYTE;
}

BLOCK_INLINE uint64_t spread_nibbles(uint64_t first, uint64_t second) {
    uint64_t entries = first | second << 32;
    entries = (entries | entries << 8) & 0x00ff00ff00ff00ffU;
    return (entries | entries << 4) & 15 * EACH_BYTE;
}

/* No magnitude is 0, so negating one carries nothing into the next. */
BLOCK_INLINE void store_signed(int8_t *q, uint64_t magnitudes, uint8_t signs) {
    const uint64_t negative = bits_to_bytes(signs);
    const uint64_t weights = (magnitudes ^ negative * 0xff) + negative;
    memcpy(q, &weights, sizeof weights);
}

/* Seven signs are stored; the eighth makes the number of negative weights even. */
BLOCK_INLINE uint8_t even_signs(uint32_t bits) {
    return (uint8_t)((bits & 127) | __builtin_parity(bits & 127) << 7);
}

BLOCK_INLINE void store_iq2(int8_t *q, uint16_t entry, uint8_t signs) {
    const uint64_t level = spread_pairs(entry);
    store_signed(q, 8 * EACH_BYTE + 17 * level + (level >> 1 & EACH_BYTE), signs);
}

BLOCK_INLINE void read_odd_scales(integer_block *block, const uint8_t *bytes, int groups) {
    for (int g = 0; g < groups; g++)
        block->group_scale[g] = 2 * (bytes[g / 2] >> (g % 2 * 4) & 15) + 1;
}

/* d, then for each group: indexes 4, signs and scale 4 */
UNPACK(iq2_xxs) {
    set_scale(block, load_f16(bytes) / 8, 8);
    for (int g = 0; g < 8; g++) {
        const uint8_t *indexes = bytes + 2 + 8 * g;
        const uint32_t extra = load_u32(indexes + 4);
        block->group_scale[g] = (int32_t)(2 * (extra >> 28) + 1);
        for (int i = 0; i < 4; i++)
            store_iq2(block->q + 32 * g + 8 * i, iq2_xxs_grid[indexes[i]],
                      even_signs(extra >> (7 * i)));
    }
}

/* d, indexes with signs 64, group scales 8 */
UNPACK(iq2_xs) {
    set_scale(block, load_f16(bytes) / 8, 16);
    read_odd_scales(block, bytes + 66, 16);
    for (int i = 0; i < 32; i++) {
        const uint16_t code = load_u16(bytes + 2 + 2 * i);
        store_iq2(block->q + 8 * i, iq2_xs_grid[code & 511], even_signs(code >> 9));
    }
}

/* d, low index bits 32, signs 32, high index bits 8, group scales 8 */
UNPACK(iq2_s) {
    uint8_t high[32];
    set_scale(block, load_f16(bytes) / 8, 16);
    read_odd_scales(block, bytes + 74, 16);
    fields_read(bytes + 66, 2, 1, 32, high);
    for (int i = 0; i < 32; i++)
        store_iq2(block->q + 8 * i, iq2_s_grid[bytes[2 + i] | high[i] << 8], bytes[34 + i]);
}

/* d, indexes 64, signs and scales 32 */
UNPACK(iq3_xxs) {
    set_scale(block, load_f16(bytes) / 4, 8);
    for (int g = 0; g < 8; g++) {
        const uint32_t extra = load_u32(bytes + 66 + 4 * g);
        block->group_scale[g] = (int32_t)(2 * (extra >> 28) + 1);
        for (int i = 0; i < 4; i++) {
            const uint8_t *pair = bytes + 2 + 8 * g + 2 * i;
            const uint64_t level = spread_nibbles(iq3_xxs_grid[pair[0]], iq3_xxs_grid[pair[1]]);
            const uint64_t highest = (level + EACH_BYTE) >> 3 & EACH_BYTE;
            store_signed(block->q + 32 * g + 8 * i, 4 * EACH_BYTE + 8 * level + 2 * highest,
                         even_signs(extra >> (7 * i)));
        }
    }
}

/* d, low index bits 64, high index bits 8, signs 32, group scales 4 */
UNPACK(iq3_s) {
    uint8_t high[64];
    set_scale(block, load_f16(bytes), 8);
    read_odd_scales(block, bytes + 106, 8);
    bits_read(bytes + 66, 64, high);
    for (int i = 0; i < 64; i += 2) {
        const uint64_t level = spread_nibbles(iq3_s_grid[bytes[2 + i] | high[i] << 8],
                                              iq3_s_grid[bytes[3 + i] | high[i + 1] << 8]);
        store_signed(block->q + 4 * i, EACH_BYTE + 2 * level, bytes[74 + i / 2]);
    }
}

/* A weight is -1, 0 or 1, moved by an eighth, so q counts eighths. The bytes are summed with a bias
 * of 128, which keeps borrows from crossing between them. */
BLOCK_INLINE void store_iq1(int8_t *q, unsigned index, bool down) {
    const uint64_t biased = 8 * spread_pairs(iq1_grid[index]) + (down ? 119 : 121) * EACH_BYTE;
    const uint64_t weights = biased ^ 128 * EACH_BYTE;
    memcpy(q, &weights, sizeof weights);
}

/* d, low index bits 32, then for each group: high index bits, scale and direction 2 */
UNPACK(iq1_s) {
    set_scale(block, load_f16(bytes) / 8, 8);
    for (int g = 0; g < 8; g++) {
        const uint16_t extra = load_u16(bytes + 34 + 2 * g);
        block->group_scale[g] = 2 * (extra >> 12 & 7) + 1;
        for (int i = 0; i < 4; i++)
            store_iq1(block->q + 32 * g + 8 * i, bytes[2 + 4 * g + i] | (extra >> (3 * i) & 7) << 8,
                      extra >> 15);
    }
}

/* low index bits 32, high index bits with directions 16, then four words of four group scales and a
 * nibble of d each */
UNPACK(iq1_m) {
    uint8_t high[32];
    uint16_t words[4], half = 0;
    memcpy(words, bytes + 48, sizeof words);
    for (int i = 0; i < 4; i++)
        half |= (words[i] >> 12) << (4 * i);
    set_scale(block, f16_to_float(half) / 8, 16);
    for (int g = 0; g < 16; g++)
        block->group_scale[g] = 2 * (words[g / 4] >> (g % 4 * 3) & 7) + 1;
    fields_read(bytes + 32, 4, 1, 32, high);
    for (int i = 0; i < 32; i++)
        store_iq1(block->q + 8 * i, bytes[i] | (high[i] & 7) << 8, high[i] >> 3);
}

/* ---- The table ---- */

typedef struct type_row {
    type_traits traits;
    int scale_at; /* where d is; m follows it */
} type_row;

/* clang-format off */
static const type_row types[TYPE_LIMIT] = {
    /*                 name  weights bytes group   q range  scale  offset  levels */
    [TYPE_F32]     = {{"F32",       1,   4}},
    [TYPE_F16]     = {{"F16",       1,   2}},
    [TYPE_BF16]    = {{"BF16",      1,   2}},
    [TYPE_F8_E4M3] = {{"F8_E4M3",   1,   1}},
    [TYPE_Q4_0]    = {{"Q4_0",     32,  18, 32,   -8,   7,      1, false, NULL, unpack_q4_0}},
    [TYPE_Q4_1]    = {{"Q4_1",     32,  20, 32,    0,  15,      1, true,  NULL, unpack_q4_1}},
    [TYPE_Q5_0]    = {{"Q5_0",     32,  22, 32,  -16,  15,      1, false, NULL, unpack_q5_0}},
    [TYPE_Q5_1]    = {{"Q5_1",     32,  24, 32,    0,  31,      1, true,  NULL, unpack_q5_1}},
    [TYPE_Q8_0]    = {{"Q8_0",     32,  34, 32, -128, 127,      1, false, NULL, unpack_q8_0}},
    [TYPE_Q1_0]    = {{"Q1_0",    128,  18, 32,   -1,   1,      1, false, NULL, unpack_q1_0}},
    [TYPE_Q2_0]    = {{"Q2_0",     64,  18, 32,   -1,   2,      1, false, NULL, unpack_q2_0}},
    [TYPE_TQ1_0]   = {{"TQ1_0",   256,  54, 32,   -1,   1,      1, false, NULL, unpack_tq1_0}, 52},
    [TYPE_TQ2_0]   = {{"TQ2_0",   256,  66, 32,   -1,   2,      1, false, NULL, unpack_tq2_0}, 64},
    [TYPE_Q2_K]    = {{"Q2_K",    256,  84, 16,    0,   3,     15, true,  NULL, unpack_q2_k}, 80},
    [TYPE_Q3_K]    = {{"Q3_K",    256, 110, 16,   -4,   3,     32, false, NULL, unpack_q3_k}, 108},
    [TYPE_Q4_K]    = {{"Q4_K",    256, 144, 32,    0,  15,     63, true,  NULL, unpack_q4_k}},
    [TYPE_Q5_K]    = {{"Q5_K",    256, 176, 32,    0,  31,     63, true,  NULL, unpack_q5_k}},
    [TYPE_Q6_K]    = {{"Q6_K",    256, 210, 16,  -32,  31,    128, false, NULL, unpack_q6_k}, 208},
    [TYPE_IQ1_S]   = {{"IQ1_S",   256,  50, 32,   -9,   9,     15, false, NULL, unpack_iq1_s}},
    [TYPE_IQ1_M]   = {{"IQ1_M",   256,  56, 16,   -9,   9,     15, false, NULL, unpack_iq1_m}},
    [TYPE_IQ2_XXS] = {{"IQ2_XXS", 256,  66, 32,  -43,  43,     31, false, NULL, unpack_iq2_xxs}},
    [TYPE_IQ2_XS]  = {{"IQ2_XS",  256,  74, 16,  -43,  43,     31, false, NULL, unpack_iq2_xs}},
    [TYPE_IQ2_S]   = {{"IQ2_S",   256,  82, 16,  -43,  43,     31, false, NULL, unpack_iq2_s}},
    [TYPE_IQ3_XXS] = {{"IQ3_XXS", 256,  98, 32,  -62,  62,     31, false, NULL, unpack_iq3_xxs}},
    [TYPE_IQ3_S]   = {{"IQ3_S",   256, 110, 32,  -15,  15,     31, false, NULL, unpack_iq3_s}},
    [TYPE_IQ4_NL]  = {{"IQ4_NL",   32,  18, 32, -127, 113,      1, false, iq4_levels, unpack_iq4_nl}},
    [TYPE_IQ4_XS]  = {{"IQ4_XS",  256, 136, 32, -127, 113,     32, false, iq4_levels, unpack_iq4_xs}},
    [TYPE_MXFP4]   = {{"MXFP4",    32,  17, 32,  -12,  12,      1, false, fp4_levels, unpack_mxfp4}},
    [TYPE_NVFP4]   = {{"NVFP4",    64,  36, 16,  -12,  12, 245760, false, fp4_levels, unpack_nvfp4}},
};
/* clang-format on */

const type_traits *type_traits_of(uint32_t type) {
    return type < TYPE_LIMIT && types[type].traits.name ? &types[type].traits : NULL;
}

bool type_from_name(const char *name, tensor_type *type) {
    for (uint32_t id = 0; id < TYPE_LIMIT; id++)
        if (types[id].traits.name && strcasecmp(types[id].traits.name, name) == 0) {
            *type = (tensor_type)id;
            return true;
        }
    return false;
}

size_t type_size(tensor_type type, size_t count) {
    return count / (size_t)types[type].traits.block_weights *
           (size_t)types[type].traits.block_bytes;
}

/* Without branches, so that it vectorises. */
BLOCK_INLINE float e4m3_to_float(uint32_t bits) {
    const uint32_t magnitude = bits & 0x7f;
    const uint32_t subnormal = -(uint32_t)(magnitude < 8),
                   not_a_number = -(uint32_t)(magnitude == 0x7f);
    const uint32_t small = float_to_bits((float)(int32_t)magnitude * 0x1p-9F);
    const uint32_t normal = (magnitude + 960) << 20;
    return float_from_bits((bits & 0x80) << 24 | (small & subnormal) | (normal & ~subnormal) |
                           (0x7fc00000 & not_a_number));
}

BLOCK_INLINE void decode_blocks(const type_traits *traits, int group_weights, const uint8_t *bytes,
                                float *restrict weights, size_t count) {
    const int groups = traits->block_weights / group_weights;
    integer_block block;
    for (const float *end = weights + count; weights < end; bytes += traits->block_bytes) {
        traits->unpack(bytes, &block);
        for (int g = 0; g < groups; g++, weights += group_weights) {
            const float scale = block.scale * (float)block.group_scale[g];
            const float offset = block.offset * (float)block.group_offset[g];
#pragma GCC unroll 1
            for (int i = 0; i < group_weights; i++)
                weights[i] = scale * (float)block.q[g * group_weights + i] - offset;
        }
    }
}

void type_decode(tensor_type type, const void *bytes, float *weights, size_t count) {
    const uint8_t *source = bytes;
    const type_traits *traits = &types[type].traits;
    if (type == TYPE_F32)
        memcpy(weights, source, count * sizeof(float));
    else if (type == TYPE_F16)
        for (size_t i = 0; i < count; i++)
            weights[i] = load_f16(source + 2 * i);
    else if (type == TYPE_BF16)
        for (size_t i = 0; i < count; i++)
            weights[i] = bf16_to_float(load_u16(source + 2 * i));
    else if (type == TYPE_F8_E4M3)
        for (size_t i = 0; i < count; i++)
            weights[i] = e4m3_to_float(source[i]);
    else if (traits->group_weights == 16)
        decode_blocks(traits, 16, source, weights, count);
    else
        decode_blocks(traits, 32, source, weights, count);
}

/* ---- Random weights ---- */

/* A nearby FP8 number, for a value that need not be met exactly. */
static uint8_t e4m3_near(float value) {
    const float magnitude = fminf(fabsf(value), 448);
    const uint32_t bits = magnitude < 0x1p-6F ? (uint32_t)(magnitude * 0x1p9F + 0.5F)
                                              : ((float_to_bits(magnitude) + 0x80000) >> 20) - 960;
    return (uint8_t)(bits | (value < 0 ? 0x80 : 0));
}

static void store_float(tensor_type type, uint8_t *bytes, float value) {
    if (type == TYPE_F32)
        memcpy(bytes, &value, sizeof value);
    else if (type == TYPE_F8_E4M3)
        *bytes = e4m3_near(value);
    else
        store_u16(bytes, type == TYPE_F16 ? f16_from_float(value) : bf16_from_float(value));
}

/* Gives a block of random bytes a scale near `scale`, and weights that centre on 0. */
static void store_random_scale(tensor_type type, uint8_t *bytes, float scale, uint64_t *seed) {
    const type_row *row = &types[type];
    const float jitter = random_signed(seed);
    const float size = scale * (0.5F + fabsf(jitter));
    const uint16_t half = f16_from_float(copysignf(size, jitter));
    if (type == TYPE_MXFP4) {
        bytes[0] = (uint8_t)(((float_to_bits(size) + 0x400000) >> 23) + 1);
    } else if (type == TYPE_NVFP4) {
        for (int g = 0; g < 4; g++)
            bytes[g] = e4m3_near(fmaxf(size * (1.5F + (float)bytes[g] / 256), 0x1p-9F));
    } else if (type == TYPE_IQ1_M) {
        for (int i = 0; i < 4; i++)
            bytes[49 + 2 * i] = (uint8_t)((bytes[49 + 2 * i] & 15) | (half >> (4 * i) & 15) << 4);
    } else if (row->traits.has_offset) {
        const float middle = size * (float)row->traits.q_max / 2;
        store_u16(bytes + row->scale_at, f16_from_float(size));
        store_u16(bytes + row->scale_at + 2,
                  f16_from_float(row->traits.block_weights == 32 ? -middle : middle));
    } else {
        store_u16(bytes + row->scale_at, half);
    }
}

static void fill_blocks(tensor_type type, uint8_t *bytes, size_t count, float scale,
                        uint64_t seed) {
    const size_t size = type_size(type, count);
    for (size_t at = 0; at < size; at += 8) {
        const uint64_t bits = random_next(&seed);
        if (size - at >= 8)
            memcpy(bytes + at, &bits, 8);
        else
            memcpy(bytes + at, &bits, size - at);
    }
    for (size_t at = 0; at < size; at += (size_t)types[type].traits.block_bytes)
        store_random_scale(type, bytes + at, scale, &seed);
}

/* The deviation of random blocks with scale 1. */
static float unit_deviation(tensor_type type) {
    enum { SAMPLES = 2048 };
    uint8_t bytes[sizeof(float) * SAMPLES];
    float weights[SAMPLES], sum = 0;
    fill_blocks(type, bytes, SAMPLES, 1, 0);
    type_decode(type, bytes, weights, SAMPLES);
    for (int i = 0; i < SAMPLES; i++)
        sum += weights[i] * weights[i];
    return sqrtf(sum / SAMPLES);
}

void type_fill_random(tensor_type type, void *bytes, size_t count, float deviation, uint64_t seed) {
    const type_traits *traits = &types[type].traits;
    if (traits->unpack) {
        fill_blocks(type, bytes, count, deviation / unit_deviation(type), seed);
        return;
    }
    const float limit = deviation * sqrtf(3);
    for (size_t i = 0; i < count; i++)
        store_float(type, (uint8_t *)bytes + i * (size_t)traits->block_bytes,
                    limit * random_signed(&seed));
}
