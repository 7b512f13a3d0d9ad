/* From the file's rows to the tiles of layout.h, through each type's one decoder. */
#include "backend/cpu/kernels/layout.h"
#include "backend/cpu/kernels/parts.h"

#include <stdatomic.h>

/* A block of each row of a tile, in the file's numbers. */
typedef struct source_block {
    integer_block rows[LANES];
    /* For FOLD_CHUNK, where each of the file's blocks, or groups, has a float scale. */
    float scale[MAX_GROUPS][LANES], offset[MAX_GROUPS][LANES];
} source_block;

static void read_row(const layout *form, const type_traits *traits, const uint8_t *bytes,
                     int chunks, source_block *source, int lane) {
    if (form->fold != FOLD_CHUNK) {
        traits->unpack(bytes, &source->rows[lane]);
        return;
    }
    const int scales = traits->block_weights / form->scale_columns;
    for (int first = 0, scale = 0; first < chunks * CHUNK_COLUMNS; first += traits->block_weights) {
        integer_block block;
        traits->unpack(bytes, &block);
        bytes += traits->block_bytes;
        for (int i = 0; i < traits->block_weights; i += CHUNK_COLUMNS)
            memcpy(source->rows[lane].q + first + i, block.q + i, CHUNK_COLUMNS);
        for (int i = 0; i < scales; i++, scale++) {
            source->scale[scale][lane] = block.scale * (float)block.group_scale[i];
            source->offset[scale][lane] = block.offset;
        }
    }
}

/* Turns `count` 32-bit words of each row into `count` vectors, rounded up to a multiple of LANES.
 */
static void transpose_rows(const void *first_row, size_t row_stride, int count, vint *steps) {
    for (int first = 0; first < count; first += LANES) {
        vint square[LANES];
        UNROLLED_FOR (int lane = 0; lane < LANES; lane++)
            square[lane] = load_int((const uint8_t *)first_row + lane * row_stride + 4 * first);
        transpose(square);
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            steps[first + i] = square[i];
    }
}

INLINE uint8_t *write_fields(uint8_t *out, const vint *steps, int count, int bits, int from) {
    const int32_t mask = (int32_t)(0x01010101U * ((1U << bits) - 1));
    for (int first = 0; first < count; first += 8 / bits, out += VECTOR_BYTES) {
        vint packed = {0};
        UNROLLED_FOR (int field = 0; field < 8 / bits; field++)
            packed |= shift_up(shift_down(steps[first + field], from) & mask, field * bits);
        store_int(out, packed);
    }
    return out;
}

/* Writes `bits` bits of each byte, from bit `from` up. */
static uint8_t *plane_write(uint8_t *out, const vint *steps, int count, int bits, int from) {
    switch (bits) {
    case 1:
        return write_fields(out, steps, count, 1, from);
    case 2:
        return write_fields(out, steps, count, 2, from);
    case 4:
        return write_fields(out, steps, count, 4, from);
    case 8:
        return write_fields(out, steps, count, 8, from);
    default:
        return out;
    }
}

static uint8_t *planes_write(uint8_t *out, planes form, const vint *steps, int count) {
    out = plane_write(out, steps, count, form.low, 0);
    return plane_write(out, steps, count, form.high, form.low);
}

/* What stands for each weight: the first level that it equals, or its value plus the zero. */
static void encode_weights(const layout *form, vint *steps, int count) {
    const int zero = zero_of(form);
    for (int i = 0; !form->levels && i < count; i++)
        steps[i] = add_bytes(steps[i], zero);
    for (int i = 0; form->levels && i < count; i++) {
        vbyte code = {0};
        UNROLLED_FOR (int level = 15; level >= 0; level--) {
            const vbyte equal = (vbyte)((vbyte)steps[i] == (uint8_t)form->levels[level]);
            code = (code & ~equal) | (equal & (uint8_t)level);
        }
        steps[i] = (vint)code;
    }
}

/* The index of each entry of a type's code book. Threads may race to fill it, with equal values. */
static const _Atomic uint16_t *book_indexes(const layout *form) {
    static _Atomic uint16_t indexes[TYPE_IQ1_M - TYPE_IQ2_XXS + 1][1 << 16];
    static atomic_bool filled[COUNT_OF(indexes)];
    const ptrdiff_t book = form - &layouts[TYPE_IQ2_XXS];
    if (!atomic_load(&filled[book])) {
        for (int i = 0; i < form->book.size; i++)
            atomic_store(&indexes[book][form->book.entries[i]], (uint16_t)i);
        atomic_store(&filled[book], true);
    }
    return indexes[book];
}

/* A code's low three bits are its magnitude's field, and the fourth is its sign. */
static uint8_t *write_indexes(const layout *form, const vint *codes, uint8_t *out) {
    const _Atomic uint16_t *index_of = book_indexes(form);
    const int bits = form->weights.low, steps = index_steps(form);
    vint magnitudes[BLOCK_STEPS], low[BLOCK_STEPS / 4], extra[BLOCK_STEPS / 4];
    vushort entries[BLOCK_STEPS];
    for (int i = 0; i < BLOCK_STEPS; i++)
        magnitudes[i] = codes[i] & 0x07070707;
    plane_write((uint8_t *)entries, magnitudes, BLOCK_STEPS, bits, 0);
    for (int step = 0; step < steps; step++) {
        vint pair[2];
        for (int half = 0; half < 2; half++) {
            vushort indexes = entries[2 * step + half];
            for (int i = 0; i < 2 * LANES; i++)
                indexes[i] = atomic_load_explicit(&index_of[indexes[i]], memory_order_relaxed);
            pair[half] = (vint)indexes;
            if (form->book.sign_in_index)
                pair[half] |= shift_up(codes[(2 * step + half) * 4] & 0x00080008, 8);
        }
        low[step] = (pair[0] & 0x00ff00ff) | shift_up(pair[1] & 0x00ff00ff, 8);
        extra[step] = (shift_down(pair[0], 8) & 0x00ff00ff) | (pair[1] & ~0x00ff00ff);
    }
    out = plane_write(out, low, steps, 8, 0);
    out = plane_write(out, extra, steps, form->book.extra_bits, 0);
    return plane_write(out, codes, BLOCK_STEPS, form->book.sign_in_index ? 0 : 1, 3);
}

static uint8_t *write_weights(const layout *form, source_block *source, int chunks, uint8_t *out) {
    for (int lane = 0; form->book.entries && lane < LANES; lane++)
        for (int8_t *q = source->rows[lane].q; q < source->rows[lane].q + BLOCK_COLUMNS;
             q += VECTOR_BYTES)
            store_int(q, reorder_bytes(load_int(q), field_order(form->weights.low)));
    vint steps[BLOCK_STEPS];
    transpose_rows(source->rows[0].q, sizeof(integer_block), chunks * CHUNK_STEPS, steps);
    encode_weights(form, steps, chunks * CHUNK_STEPS);
    if (form->book.entries)
        return write_indexes(form, steps, out);
    for (int chunk = 0; chunk < chunks; chunk++)
        out = planes_write(out, form->weights, steps + chunk * CHUNK_STEPS, CHUNK_STEPS);
    return out;
}

/* Offsets lie so that every other byte makes a pair of neighbours, as the sums of a block do. */
static uint8_t *write_group_scales(const layout *form, const source_block *source, uint8_t *out) {
    const int quads = group_count(form) / 4;
    vint each[MAX_GROUPS], steps[2 * MAX_GROUPS / 4];
    transpose_rows(source->rows[0].group_scale, sizeof(integer_block), 4 * quads, each);
    for (int i = 0; i < quads; i++) {
        steps[i] = (vint){0};
        for (int byte = 0; byte < 4; byte++)
            steps[i] |= shift_up(
                (each[4 * i + byte] + form->group_zero) >> (form->odd_scales ? 1 : 0), 8 * byte);
    }
    if (form->has_offset) {
        transpose_rows(source->rows[0].group_offset, sizeof(integer_block), 4 * quads, each);
        for (int i = 0; i < quads; i++)
            steps[quads + i] = each[4 * i] | shift_up(each[4 * i + 1], 16) |
                               shift_up(each[4 * i + 2], 8) | shift_up(each[4 * i + 3], 24);
    }
    return planes_write(out, form->group_scales, steps, group_scale_steps(form));
}

static uint8_t *write_numbers(scale_kind kind, const float numbers[LANES], uint8_t *out) {
    if (kind == SCALE_F16) {
        store_f16s(out, load_float(numbers));
        return out + 2 * LANES;
    }
    for (int lane = 0; lane < LANES; lane++)
        out[lane] = kind == SCALE_E8M0 ? (uint8_t)(float_to_bits(numbers[lane]) >> 23)
                                       : (uint8_t)(f16_from_float(numbers[lane] * 0x1p-7F) >> 7);
    return out + LANES;
}

static uint8_t *write_block(const layout *form, source_block *source, int chunks, uint8_t *out) {
    out = write_weights(form, source, chunks, out);
    if (form->fold != FOLD_CHUNK) {
        out = write_group_scales(form, source, out);
        for (int lane = 0; lane < LANES; lane++) {
            source->scale[0][lane] = source->rows[lane].scale * (float)(1 << form->scale_shift);
            source->offset[0][lane] = source->rows[lane].offset;
        }
    }
    for (int i = 0; i < scale_count(form, chunks); i++) {
        out = write_numbers(form->scale, source->scale[i], out);
        if (form->has_offset)
            out = write_numbers(form->scale, source->offset[i], out);
    }
    return out;
}

/* In every type, zero bytes are a block of zeros. */
static const uint8_t zeros[BLOCK_COLUMNS * sizeof(float)];

static void pack_integer_tile(tensor_type type, const uint8_t *const *rows, int columns,
                              uint8_t *out) {
    const layout *form = layout_of(type);
    const type_traits *traits = type_traits_of(type);
    const size_t source_bytes = type_size(type, BLOCK_COLUMNS);
    /* Rows usually follow each other, so the next tile is asked for front to back. */
    const size_t next_tile = LANES * type_size(type, (size_t)columns);
    source_block source;
    if (columns < BLOCK_COLUMNS)
        memset(&source, 0, sizeof source);
    for (int block = 0; block * BLOCK_COLUMNS < columns; block++) {
        const int chunks = MIN(columns / CHUNK_COLUMNS - block * BLOCK_CHUNKS, BLOCK_CHUNKS);
        for (int lane = 0; lane < LANES; lane++) {
            const uint8_t *bytes = rows[lane] ? rows[lane] + block * source_bytes : zeros;
            const size_t share = ((size_t)block * LANES + lane) * source_bytes;
            for (size_t line = 0; line < source_bytes; line += 64)
                prefetch_far(rows[0], (ptrdiff_t)(next_tile + share + line));
            read_row(form, traits, bytes, chunks, &source, lane);
        }
        out = write_block(form, &source, chunks, out);
    }
}

static void pack_float_tile(tensor_type type, const uint8_t *const *rows, int columns,
                            uint8_t *out) {
    const size_t size = type_size(type, 1), row_bytes = (size_t)columns * size;
    const size_t padded_bytes = float_tile_bytes(type, columns) / LANES;
    for (size_t at = 0; at < padded_bytes; at += VECTOR_BYTES) {
        vint square[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            prefetch_far(rows[0], (ptrdiff_t)(LANES * (row_bytes + at) + lane * VECTOR_BYTES));
            square[lane] = (vint){0};
            if (rows[lane] && at + VECTOR_BYTES <= row_bytes)
                square[lane] = load_int(rows[lane] + at);
            else if (rows[lane] && at < row_bytes)
                memcpy(&square[lane], rows[lane] + at, row_bytes - at);
        }
        transpose(square);
        for (size_t i = 0; i < MIN(LANES, (padded_bytes - at) / 4); i++, out += VECTOR_BYTES) {
            vint word = square[i];
            if (type == TYPE_F16)
                word = narrow_to_shorts(shift_up(word, 16) >> 16, word >> 16);
            if (type == TYPE_F8_E4M3)
                word = narrow_to_bytes((vint[]){word & 255, shift_down(word, 8) & 255,
                                                shift_down(word, 16) & 255, shift_down(word, 24)},
                                       false);
            store_int(out, word);
        }
    }
}

static size_t panel_bytes(tensor_type type, int columns) {
    const layout *form = layout_of(type);
    return PANEL_ROWS / LANES *
           (form ? tile_bytes(form, columns) : float_tile_bytes(type, columns));
}

static void pack(tensor_type type, const uint8_t *const rows[PANEL_ROWS], int columns,
                 uint8_t *packed) {
    const size_t stride = panel_bytes(type, columns) / (PANEL_ROWS / LANES);
    for (int first = 0; first < PANEL_ROWS; first += LANES, packed += stride)
        (layout_of(type) ? pack_integer_tile : pack_float_tile)(type, rows + first, columns,
                                                                packed);
}

static void read_back(tensor_type type, panel weights, int row, float *out, void *scratch) {
    if (layout_of(type))
        LEVELED(read_integer_row)(type, weights, row, out, scratch);
    else
        LEVELED(read_float_row)(type, weights, row, out);
}

void LEVELED(fill_pack)(cpu_kernels *kernels) {
    kernels->panel_bytes = panel_bytes;
    kernels->pack = pack;
    kernels->read_row = read_back;
}
