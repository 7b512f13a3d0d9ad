/* Reading the tiles of layout.h. With a constant layout, each of these folds to a few instructions.
 */
#pragma once

#include "backend/cpu/kernels/layout.h"

typedef struct block_scales {
    vint group[MAX_GROUPS]; /* FOLD_SHORT: 16-bit numbers; otherwise floats */
    /* FOLD_CHUNK: a float for each chunk; otherwise 16-bit numbers, two groups in a lane */
    vint group_offset[MAX_GROUPS / 2];
    vfloat scale, offset;
} block_scales;

INLINE vfloat read_number(scale_kind kind, const uint8_t *stored) {
    if (kind == SCALE_E8M0)
        return (vfloat)shift_up(load_bytes(stored), 23);
    return kind == SCALE_E4M3 ? load_f8s(stored) * 0x1p7F : load_f16s(stored);
}

INLINE void read_chunk_scales(const layout *form, const uint8_t *stored, int chunks,
                              block_scales *out) {
    for (int g = 0; g < chunks * CHUNK_COLUMNS / form->group; g++) {
        const uint8_t *own = stored + g * form->group / form->scale_columns * scale_bytes(form);
        out->group[g] = (vint)read_number(form->scale, own);
        if (form->has_offset)
            out->group_offset[g] = (vint)-load_f16s(own + 2 * LANES);
    }
}

INLINE vint widen_group_scale(const layout *form, vint quad, int byte) {
    const vint scale = shift_up(quad, 24 - 8 * byte) >> 24;
    if (form->fold == FOLD_FLOAT)
        return (vint)to_float(scale);
    return dot_of(form) == DOT_HALVES ? (scale & 0xffff) | shift_up(scale, 16) : scale & 0xffff;
}

INLINE void read_scales(const layout *form, const uint8_t *block, int chunks, block_scales *out) {
    const uint8_t *numbers = block + scales_at(form, chunks);
    if (form->fold == FOLD_CHUNK) {
        read_chunk_scales(form, numbers, chunks, out);
        return;
    }
    const uint8_t *stored = block + weight_bytes(form, chunks);
    const int quads = group_count(form) / 4, steps = group_scale_steps(form);
    UNROLLED_FOR (int i = 0; i < quads; i++) {
        vint quad = add_bytes(planes_read(stored, form->group_scales, steps, i), -form->group_zero);
        if (form->odd_scales)
            quad = quad + quad + 0x01010101;
        UNROLLED_FOR (int byte = 0; byte < 4; byte++)
            out->group[4 * i + byte] = widen_group_scale(form, quad, byte);
        if (form->has_offset) {
            quad = planes_read(stored, form->group_scales, steps, quads + i);
            out->group_offset[2 * i] = quad & 0x00ff00ff;
            out->group_offset[2 * i + 1] = (vint)((vushort)quad >> 8);
        }
    }
    out->scale = load_f16s(numbers) * (1.0F / (float)(1 << form->scale_shift));
    if (form->has_offset)
        out->offset = -load_f16s(numbers + 2 * LANES);
}

/* The planes of a chunk whose magnitudes are in a code book. */
typedef struct chunk_planes {
    vint low[4], signs[2];
} chunk_planes;

INLINE chunk_planes look_up_chunk(const layout *form, const uint8_t *block, int chunk) {
    const code_book *book = &form->book;
    const int steps = form->weights.low / 2;
    chunk_planes found = {0};
    UNROLLED_FOR (int i = 0; i < steps; i++) {
        const vint low = plane_read(block, 8, chunk * steps + i, 0);
        const vint extra = book->extra_bits ? plane_read(block + index_steps(form) * VECTOR_BYTES,
                                                         book->extra_bits, chunk * steps + i, 0)
                                            : (vint){0};
        const vint indexes[2] = {(low & 0x00ff00ff) | (vint)((vushort)extra << 8),
                                 (vint)((vushort)low >> 8) | (extra & ~0x00ff00ff)};
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            found.low[2 * i + half] =
                look_up_shorts(book->entries, book->size,
                               book->sign_in_index ? indexes[half] & 0x07ff07ff : indexes[half]);
            found.signs[half] = (vint)((vshort)((vushort)indexes[half] << 4) >> 15) & 0x08080808;
        }
    }
    return found;
}

/* The eight steps of a chunk, as the dot product takes them, for a constant `step`. */
INLINE vint read_step(const layout *form, const uint8_t *block, int chunk, int step,
                      const chunk_planes *looked_up) {
    vint code;
    if (!form->book.entries)
        code = planes_read(block + weight_bytes(form, chunk), form->weights, CHUNK_STEPS, step);
    else
        code = plane_read((const uint8_t *)looked_up->low, form->weights.low, step, 0) |
               (form->book.sign_in_index
                    ? looked_up->signs[step / 4]
                    : plane_read(block + index_bytes(form) + chunk * VECTOR_BYTES, 1, step, 3));
    if (!form->levels)
        return code;
    int8_t table[16];
    UNROLLED_FOR (int i = 0; i < 16; i++)
        table[i] = (int8_t)(form->levels[i] + zero_of(form));
    return look_up_bytes(table, code);
}
