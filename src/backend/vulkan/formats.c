#include "backend/vulkan/formats.h"

#include "format/bit_fields.h"
#include "format/grids.h"

#include <math.h>

/* Where a piece of each group lies in a block of the file, for formats that are only moved. */
typedef struct piece {
    uint8_t start, size;
} piece;

typedef struct weight_format {
    uint8_t decoder, scales, zero;
    uint8_t wide_planes;
    bool pair_plane, word_plane;
    uint8_t header_bytes, code_bytes;
    piece pieces[3]; /* one after another they fill the pair, the word and the top of the code */
} weight_format;

/* clang-format off */
static const weight_format formats[TYPE_LIMIT] = {
    /*                decoder          scales         zero wide pair word header code */
    [TYPE_F32]     = {DECODER_F32,     SCALES_NONE,      0,  8},
    [TYPE_F16]     = {DECODER_F16,     SCALES_NONE,      0,  4},
    [TYPE_BF16]    = {DECODER_BF16,    SCALES_NONE,      0,  4},
    [TYPE_F8_E4M3] = {DECODER_F8,      SCALES_NONE,      0,  2},
    [TYPE_Q8_0]    = {DECODER_BYTES,   SCALES_NONE,      0,  2,  0,  0,  2},
    [TYPE_Q4_0]    = {DECODER_BITS,    SCALES_NONE,      8,  1,  0,  0,  2},
    [TYPE_Q4_1]    = {DECODER_BITS,    SCALES_NONE,      0,  1,  0,  0,  4},
    [TYPE_Q5_0]    = {DECODER_BITS,    SCALES_NONE,     16,  1,  0,  1,  2},
    [TYPE_Q5_1]    = {DECODER_BITS,    SCALES_NONE,      0,  1,  0,  1,  4},
    [TYPE_Q1_0]    = {DECODER_BITS,    SCALES_NONE,      1,  0,  0,  1,  2},
    [TYPE_Q2_0]    = {DECODER_BITS,    SCALES_NONE,      1,  0,  1,  0,  2},
    [TYPE_TQ1_0]   = {DECODER_BITS,    SCALES_NONE,      1,  0,  1,  0,  2},
    [TYPE_TQ2_0]   = {DECODER_BITS,    SCALES_NONE,      1,  0,  1,  0,  2},
    [TYPE_Q2_K]    = {DECODER_BITS,    SCALES_NIBBLES,   0,  0,  1,  0,  4,  2},
    [TYPE_Q3_K]    = {DECODER_BITS,    SCALES_SIGNED,    4,  0,  1,  1,  2,  2},
    [TYPE_Q4_K]    = {DECODER_BITS,    SCALES_OFFSET,    0,  1,  0,  0,  8,  1},
    [TYPE_Q5_K]    = {DECODER_BITS,    SCALES_OFFSET,    0,  1,  0,  1,  8,  1},
    [TYPE_Q6_K]    = {DECODER_BITS,    SCALES_SIGNED,   32,  1,  1,  0,  2,  2},
    [TYPE_IQ4_NL]  = {DECODER_LEVELS,  SCALES_NONE,      0,  1,  0,  0,  2},
    [TYPE_IQ4_XS]  = {DECODER_LEVELS,  SCALES_SIGNED,    0,  1,  0,  0,  2,  1},
    [TYPE_MXFP4]   = {DECODER_LEVELS,  SCALES_EXPONENT,  0,  1,  0,  0,  0,  1},
    [TYPE_NVFP4]   = {DECODER_LEVELS,  SCALES_FP8,       0,  1,  0,  0,  0,  2},
    [TYPE_IQ2_XXS] = {DECODER_IQ2_XXS, SCALES_INSIDE,    0,  0,  1,  0,  2,  0, {{2, 8}}},
    [TYPE_IQ2_XS]  = {DECODER_IQ2_XS,  SCALES_ODD,       0,  0,  1,  0,  2,  1, {{2, 8}}},
    [TYPE_IQ2_S]   = {DECODER_IQ2_S,   SCALES_ODD,       0,  0,  1,  0,  2,  2, {{2, 4}, {34, 4}, {66, 1}}},
    [TYPE_IQ3_XXS] = {DECODER_IQ3_XXS, SCALES_INSIDE,    0,  0,  1,  1,  2,  0, {{2, 8}, {66, 4}}},
    [TYPE_IQ3_S]   = {DECODER_IQ3_S,   SCALES_ODD,       0,  0,  1,  1,  2,  2, {{2, 8}, {74, 4}, {66, 1}}},
    [TYPE_IQ1_S]   = {DECODER_IQ1_S,   SCALES_INSIDE,    9,  0,  0,  1,  2,  2, {{2, 4}, {34, 2}}},
    [TYPE_IQ1_M]   = {DECODER_IQ1_M,   SCALES_ODD,       9,  0,  0,  1,  2,  3, {{0, 4}, {32, 2}}},
};
/* clang-format on */

/* Offsets in a tile, as in weights.glsl. */
typedef struct planes {
    size_t slots, pair, word, header, shorts, bytes, end;
} planes;

static int block_groups(tensor_type type) {
    return MAX(type_traits_of(type)->block_weights / GROUP_WEIGHTS, 1);
}

static planes planes_of(tensor_type type, int columns) {
    const weight_format *form = &formats[type];
    planes at = {.slots = (size_t)DIV_UP(columns, GROUP_WEIGHTS) * TILE_ROWS};
    at.pair = form->wide_planes * at.slots * 16;
    at.word = at.pair + form->pair_plane * at.slots * 8;
    at.header = at.word + form->word_plane * at.slots * 4;
    at.shorts = at.header + form->header_bytes * at.slots / (size_t)block_groups(type);
    at.bytes = at.shorts + (form->code_bytes & 2) * at.slots;
    at.end = at.bytes + (form->code_bytes & 1) * at.slots;
    return at;
}

size_t tile_bytes(tensor_type type, int columns) {
    return ROUND_UP(planes_of(type, columns).end, 64);
}

void format_describe(tensor_type type, int columns, kernel *key) {
    const weight_format *form = &formats[type];
    key->COLUMNS = (uint32_t)columns;
    key->DECODER = form->decoder;
    key->SCALES = form->scales;
    key->ZERO = form->zero;
    key->BLOCK_GROUPS = (uint32_t)block_groups(type);
    key->WIDE_PLANES = form->wide_planes;
    key->PAIR_PLANE = form->pair_plane;
    key->WORD_PLANE = form->word_plane;
    key->HEADER_BYTES = form->header_bytes;
    key->CODE_BYTES = form->code_bytes;
    key->HALF_GROUPS = type_traits_of(type)->group_weights == GROUP_WEIGHTS / 2;
    key->TILE_BYTES = (uint32_t)tile_bytes(type, columns);
}

int format_group_words(tensor_type type) {
    const weight_format *form = &formats[type];
    return 4 * form->wide_planes + 2 * form->pair_plane + form->word_plane +
           DIV_UP(form->header_bytes, 4) + (form->code_bytes > 0);
}

/* ---- Packing ---- */

typedef uint32_t four_words __attribute__((vector_size(16)));
typedef uint8_t group_bytes __attribute__((vector_size(16)));

typedef struct packed_group {
    four_words wide[2];
    uint32_t pair[2], word, code;
} packed_group;

/* Word i of `codes` has weights 4i to 4i + 3; each plane takes its bits from several words. */
BLOCK_INLINE void spread_bits(const weight_format *form, const uint8_t codes[GROUP_WEIGHTS],
                              packed_group *out) {
    const uint32_t each_byte = 0x01010101;
    four_words low, high;
    memcpy(&low, codes, sizeof low);
    memcpy(&high, codes + sizeof low, sizeof high);
    if (form->wide_planes) {
        const four_words even = {low[0], low[2], high[0], high[2]},
                         odd = {low[1], low[3], high[1], high[3]};
        out->wide[0] = (even & 15 * each_byte) | (odd & 15 * each_byte) << 4;
    }
    const int pair_shift = 4 * form->wide_planes;
    for (int half = 0; form->pair_plane && half < 2; half++) {
        const four_words bits = (half ? high : low) >> pair_shift & 3 * each_byte;
        out->pair[half] = bits[0] | bits[1] << 2 | bits[2] << 4 | bits[3] << 6;
    }
    if (form->word_plane) {
        const int shift = form->wide_planes ? 4 : form->pair_plane ? 2 : 1;
        const four_words bits = (low >> shift & each_byte) | (high >> shift & each_byte) << 4;
        out->word = bits[0] | bits[1] << 1 | bits[2] << 2 | bits[3] << 3;
    }
}

/* The nibbles end the block, in runs whose low halves come before their high halves. */
BLOCK_INLINE void read_level_numbers(const type_traits *traits, const uint8_t *bytes, int group,
                                     uint8_t *codes) {
    const uint8_t *nibbles = bytes + traits->block_bytes - traits->block_weights / 2 + 16 * group;
    if (traits->group_weights == GROUP_WEIGHTS)
        fields_read(nibbles, 4, 16, GROUP_WEIGHTS, codes);
    else
        fields_read(nibbles, 4, 8, GROUP_WEIGHTS, codes);
}

static void move_pieces(const weight_format *form, const uint8_t *bytes, int group,
                        packed_group *out) {
    uint8_t moved[16] = {0}, *next = moved;
    for (const piece *each = form->pieces; each < form->pieces + 3; next += each++->size)
        memcpy(next, bytes + each->start + group * each->size, each->size);
    memcpy(out->pair, moved, sizeof out->pair);
    out->word = load_u32(moved + 8 * form->pair_plane);
    out->code = (uint32_t)load_u16(moved + 8 * form->pair_plane + 4 * form->word_plane)
                << (form->scales == SCALES_ODD ? 8 : 0);
}

BLOCK_INLINE uint32_t scale_code(const weight_format *form, const uint8_t *bytes,
                                 const integer_block *block, int group, bool halves) {
    const int first = halves ? 2 * group : group, second = first + halves;
    const int32_t *scales = block->group_scale, *offsets = block->group_offset;
    switch (form->scales) {
    case SCALES_SIGNED:
        return (uint32_t)(scales[first] & 0xff) | (uint32_t)(scales[second] & 0xff) << 8;
    case SCALES_OFFSET:
        return (uint32_t)(scales[first] | (offsets[first] & 3) << 6);
    case SCALES_NIBBLES:
        return (uint32_t)(scales[first] | offsets[first] << 4 | scales[second] << 8 |
                          offsets[second] << 12);
    case SCALES_ODD:
        return (uint32_t)(scales[first] / 2 | scales[second] / 2 << 4);
    case SCALES_EXPONENT:
        return bytes[0];
    case SCALES_FP8:
        return (scales[first] ? bytes[first] : 0U) | (scales[second] ? bytes[second] : 0U) << 8;
    default:
        return 0;
    }
}

/* Grid types store eight or four times the scale that `unpack` gives. */
BLOCK_INLINE uint64_t block_header(const weight_format *form, const integer_block *block) {
    const float unit = form->decoder == DECODER_IQ3_XXS                               ? 4
                       : form->scales >= SCALES_ODD && form->decoder != DECODER_IQ3_S ? 8
                                                                                      : 1;
    uint64_t header = f16_from_float(block->scale * unit);
    if (form->header_bytes >= 4)
        header |= (uint64_t)f16_from_float(block->offset) << 16;
    for (int group = 0; form->header_bytes == 8 && group < 8; group++)
        header |= (uint64_t)(block->group_offset[group] >> 2) << (32 + 4 * group);
    return header;
}

BLOCK_INLINE void store_group(const weight_format *form, const planes *at,
                              const packed_group *group, size_t slot, uint8_t *tile) {
    for (int i = 0; i < form->wide_planes; i++)
        memcpy(tile + (i * at->slots + slot) * 16, &group->wide[i], 16);
    if (form->pair_plane)
        memcpy(tile + at->pair + slot * 8, group->pair, 8);
    if (form->word_plane)
        memcpy(tile + at->word + slot * 4, &group->word, 4);
    if (form->code_bytes & 2)
        store_u16(tile + at->shorts + slot * 2, (uint16_t)group->code);
    if (form->code_bytes & 1)
        tile[at->bytes + slot] = (uint8_t)(group->code >> (form->code_bytes & 2) * 8);
}

BLOCK_INLINE float pack_integers(tensor_type type, int columns, const uint8_t *bytes, int row,
                                 uint8_t *tile) {
    const weight_format *form = &formats[type];
    const type_traits *traits = type_traits_of(type);
    const planes at = planes_of(type, columns);
    const int groups = traits->block_weights / GROUP_WEIGHTS;
    const float reach =
        (float)traits->group_scale_limit * (float)MAX(traits->q_max, -traits->q_min);
    float bound = 0;
    integer_block block;
    for (int index = 0; index < columns / traits->block_weights;
         index++, bytes += traits->block_bytes) {
        traits->unpack(bytes, &block);
        bound = MAX(bound, fabsf(block.scale) * reach +
                               fabsf(block.offset) * (float)traits->group_scale_limit);
        const uint64_t header = block_header(form, &block);
        memcpy(tile + at.header + ((size_t)index * TILE_ROWS + row) * form->header_bytes, &header,
               form->header_bytes);
        for (int group = 0; group < groups; group++) {
            packed_group packed = {0};
            group_bytes codes[2];
            memcpy(codes, block.q + group * GROUP_WEIGHTS, sizeof codes);
            if (form->decoder == DECODER_BYTES) {
                memcpy(packed.wide, codes, sizeof codes);
            } else if (form->pieces[0].size) {
                move_pieces(form, bytes, group, &packed);
            } else {
                codes[0] += form->zero;
                codes[1] += form->zero;
                if (form->decoder == DECODER_LEVELS)
                    read_level_numbers(traits, bytes, group, (uint8_t *)codes);
                spread_bits(form, (const uint8_t *)codes, &packed);
            }
            packed.code |=
                scale_code(form, bytes, &block, group, traits->group_weights < GROUP_WEIGHTS);
            store_group(form, &at, &packed, (size_t)(index * groups + group) * TILE_ROWS + row,
                        tile);
        }
    }
    return bound;
}

static float pack_floats(tensor_type type, int columns, const uint8_t *bytes, int row,
                         uint8_t *tile) {
    const size_t slots = planes_of(type, columns).slots, size = type_size(type, (size_t)columns);
    const size_t wide = formats[type].wide_planes;
    for (size_t done = 0, slot = (size_t)row; done < size; slot += TILE_ROWS)
        for (size_t i = 0; i < wide && done < size; i++, done += 16) {
            if (done + 16 <= size)
                memcpy(tile + (i * slots + slot) * 16, bytes + done, 16);
            else
                memcpy(tile + (i * slots + slot) * 16, bytes + done, size - done);
        }
    if (type == TYPE_F16 || type == TYPE_F8_E4M3)
        return type == TYPE_F16 ? 65504 : 448;
    int16_t largest = 0; /* the upper half of a float */
    if (type == TYPE_BF16)
        for (size_t i = 0; i < size; i += 2)
            largest = MAX(largest, (int16_t)(load_u16(bytes + i) & 0x7fff));
    else
        for (size_t i = 2; i < size; i += 4)
            largest = MAX(largest, (int16_t)(load_u16(bytes + i) & 0x7fff));
    return bf16_to_float((uint16_t)(largest + 1));
}

float format_pack_row(tensor_type type, int columns, const uint8_t *source, int row,
                      uint8_t *tile) {
    /* Loading waits for this, so the commonest types get a copy with their format built in. */
    switch (type) {
    case TYPE_Q4_K:
        return pack_integers(TYPE_Q4_K, columns, source, row, tile);
    case TYPE_Q6_K:
        return pack_integers(TYPE_Q6_K, columns, source, row, tile);
    case TYPE_Q8_0:
        return pack_integers(TYPE_Q8_0, columns, source, row, tile);
    default:
        return formats[type].decoder >= DECODER_F8
                   ? pack_floats(type, columns, source, row, tile)
                   : pack_integers(type, columns, source, row, tile);
    }
}

/* ---- Code books ---- */

typedef struct grid_book {
    const uint16_t *entries;
    int count, weights; /* the latter in each entry */
    uint8_t magnitudes[8];
} grid_book;

static const grid_book grid_books[TYPE_LIMIT] = {
    [TYPE_IQ2_XXS] = {iq2_xxs_grid, COUNT_OF(iq2_xxs_grid), 8, {8, 25, 43}},
    [TYPE_IQ2_XS] = {iq2_xs_grid, COUNT_OF(iq2_xs_grid), 8, {8, 25, 43}},
    [TYPE_IQ2_S] = {iq2_s_grid, COUNT_OF(iq2_s_grid), 8, {8, 25, 43}},
    [TYPE_IQ3_XXS] = {iq3_xxs_grid, COUNT_OF(iq3_xxs_grid), 4, {4, 12, 20, 28, 36, 44, 52, 62}},
    [TYPE_IQ3_S] = {iq3_s_grid, COUNT_OF(iq3_s_grid), 4, {1, 3, 5, 7, 9, 11, 13, 15}},
    [TYPE_IQ1_S] = {iq1_grid, COUNT_OF(iq1_grid), 8, {0, 8, 16}},
    [TYPE_IQ1_M] = {iq1_grid, COUNT_OF(iq1_grid), 8, {0, 8, 16}},
};

size_t codebook_bytes(tensor_type type) {
    return type_traits_of(type)->levels
               ? 16 * sizeof(uint32_t)
               : (size_t)grid_books[type].count * (size_t)grid_books[type].weights;
}

void codebook_write(tensor_type type, uint8_t *table) {
    const int8_t *levels = type_traits_of(type)->levels;
    for (size_t i = 0; levels && i < 16; i++)
        memcpy(table + i * sizeof(uint32_t), &(uint32_t){(uint8_t)levels[i]}, sizeof(uint32_t));
    const grid_book *book = &grid_books[type];
    for (int entry = 0; entry < book->count; entry++)
        for (int i = 0, bits = 16 / book->weights; i < book->weights; i++)
            *table++ = book->magnitudes[book->entries[entry] >> i * bits & ((1 << bits) - 1)];
}
