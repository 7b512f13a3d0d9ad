/* Integer weights times int8 activations. One template serves every type, in two ways that give
 * the same bits: a few tokens read the packed tiles as they stream from memory, and many tokens
 * first unpack a block of the panel into the cache. */
#include "backend/cpu/kernels/tile_reader.h"

enum {
    PANEL_TILES = PANEL_ROWS / LANES,
    /* A patch of tiles by tokens has two registers of sums for each pair of them. */
    PATCH_TILES = REGISTERS == 32 ? 4 : 2,
    PATCH_TOKENS = 3,
    MAX_TOKENS = 4,
    PREFETCH_DISTANCE = 8192,
};

typedef struct unpacked_block {
    vint steps[BLOCK_STEPS][PATCH_TILES];
    block_scales scales[PATCH_TILES];
} unpacked_block;

_Static_assert(PANEL_TILES / PATCH_TILES * sizeof(unpacked_block) <= MULTIPLY_SCRATCH_BYTES, "");

/* One block of some tiles by some tokens. Everything but the pointers is a constant. */
typedef struct patch {
    const layout *form;
    int tiles, tokens;
    bool is_packed;
    const uint8_t *packed;          /* one tile... */
    const unpacked_block *unpacked; /* ...or else PATCH_TILES */
    const block_scales *scales;
    const quantized_block *x;
    float *sums;
} patch;

/* The steps that are summed before a fold. Five-bit weights with no zero fill 16 bits sooner. */
INLINE int fold_steps(const layout *form) {
    return dot_of(form) == DOT_HALVES && form->largest - form->zero > 16 && form->fold != FOLD_SHORT
               ? 4
               : form->group / 4;
}

INLINE vint add_products(const layout *form, vint sum, vint weights, vint x, bool is_first) {
#ifdef HAS_BYTE_PAIRS
    const bool is_empty = is_first && !zero_of(form);
    if (dot_of(form) == DOT_HALVES)
        return is_empty ? multiply_pairs(weights, x) : dot_pairs(sum, weights, x);
    const vint pairs =
        dot_of(form) == DOT_SIGNED ? multiply_signed_pairs(weights, x) : multiply_pairs(weights, x);
    return is_empty ? multiply_shorts(pairs, splat_int(0x10001))
                    : dot_shorts(sum, pairs, splat_int(0x10001));
#else
    (void)form, (void)is_first;
    return dot_bytes(sum, weights, x);
#endif
}

INLINE vint fold(const layout *form, vint total, vint sum, const block_scales *scales,
                 const quantized_block *x, int chunk, int step) {
    const int group = chunk * (CHUNK_COLUMNS / form->group) + step * 4 / form->group;
    if (form->fold == FOLD_SHORT)
        return dot_shorts(total, sum, scales->group[group]);
#ifdef HAS_BYTE_PAIRS
    if (dot_of(form) == DOT_HALVES)
        sum = multiply_shorts(sum, splat_int(0x10001));
#endif
    vfloat scale = (vfloat)scales->group[group];
    if (form->fold == FOLD_CHUNK)
        scale *= x->scale[chunk];
    vfloat folded = multiply_add(to_float(sum), scale, (vfloat)total);
    if (form->fold == FOLD_CHUNK && form->has_offset && step == 0)
        folded =
            multiply_add((vfloat)scales->group_offset[chunk], splat(x->scaled_sum[chunk]), folded);
    return (vint)folded;
}

INLINE void multiply_chunk(const patch *p, int chunk, vint totals[MAX_TOKENS][PATCH_TILES]) {
    const layout *form = p->form;
    chunk_planes looked_up = {0};
    if (p->is_packed && form->book.entries)
        looked_up = look_up_chunk(form, p->packed, chunk);
    UNROLLED_FOR (int first = 0; first < CHUNK_STEPS; first += fold_steps(form)) {
        const int group = chunk * (CHUNK_COLUMNS / form->group) + first * 4 / form->group;
        vint sums[MAX_TOKENS][PATCH_TILES] = {0};
        UNROLLED_FOR (int step = first; step < first + fold_steps(form); step++) {
            vint weights[PATCH_TILES];
            UNROLLED_FOR (int r = 0; r < p->tiles; r++)
                weights[r] = p->is_packed ? read_step(form, p->packed, chunk, step, &looked_up)
                                          : p->unpacked->steps[chunk * CHUNK_STEPS + step][r];
            UNROLLED_FOR (int t = 0; t < p->tokens; t++) {
                const vint x = splat_word(p->x[t].q + chunk * CHUNK_COLUMNS + 4 * step);
                UNROLLED_FOR (int r = 0; r < p->tiles; r++) {
                    if (step == first)
                        sums[t][r] = splat_int(zero_of(form) ? p->x[t].start[group] : 0);
                    sums[t][r] = add_products(form, sums[t][r], weights[r], x, step == first);
                }
            }
        }
        UNROLLED_FOR (int t = 0; t < p->tokens; t++)
            UNROLLED_FOR (int r = 0; r < p->tiles; r++)
                totals[t][r] =
                    fold(form, totals[t][r], sums[t][r], &p->scales[r], &p->x[t], chunk, first);
    }
}

/* Scales a block's totals, takes off the offsets, and adds them to the sums. */
INLINE void finish_block(const patch *p, vint totals[MAX_TOKENS][PATCH_TILES]) {
    const layout *form = p->form;
    const bool has_offset = form->has_offset && form->fold != FOLD_CHUNK;
    vint offsets[MAX_TOKENS][PATCH_TILES] = {0};
    const int pairs = has_offset ? group_count(form) / 2 : 0;
    UNROLLED_FOR (int pair = 0; pair < pairs; pair++)
        UNROLLED_FOR (int t = 0; t < p->tokens; t++)
            UNROLLED_FOR (int r = 0; r < p->tiles; r++)
                offsets[t][r] = dot_shorts(offsets[t][r], p->scales[r].group_offset[pair],
                                           splat_word(p->x[t].sum + 2 * pair));
    UNROLLED_FOR (int t = 0; t < p->tokens; t++)
        UNROLLED_FOR (int r = 0; r < p->tiles; r++) {
            float *sums = p->sums + t * PANEL_ROWS + r * LANES;
            vfloat total = form->fold == FOLD_SHORT ? to_float(totals[t][r]) : (vfloat)totals[t][r];
            if (form->fold == FOLD_CHUNK) {
                store_float(sums, load_float(sums) + total);
                continue;
            }
            total *= p->scales[r].scale;
            if (has_offset)
                total = multiply_add(to_float(offsets[t][r]), p->scales[r].offset, total);
            store_float(sums, multiply_add(total, splat(p->x[t].scale[0]), load_float(sums)));
        }
}

/* Each chunk asks for its share of the `ahead_bytes` from `ahead` on. */
INLINE void multiply_block(patch p, int chunks, const void *ahead, int ahead_bytes) {
    const int lines = DIV_UP(ahead_bytes, 64 * BLOCK_CHUNKS);
    vint totals[MAX_TOKENS][PATCH_TILES] = {0};
    ROLLED_FOR (int chunk = 0; chunk < chunks; chunk++) {
        UNROLLED_FOR (int line = 0; line < lines; line++)
            prefetch(ahead, chunk * (ahead_bytes / BLOCK_CHUNKS) + 64 * line);
        multiply_chunk(&p, chunk, totals);
    }
    finish_block(&p, totals);
}

INLINE int chunks_of(const layout *form, int columns_left) {
    return form->fold == FOLD_CHUNK ? MIN(columns_left / CHUNK_COLUMNS, BLOCK_CHUNKS)
                                    : BLOCK_CHUNKS;
}

/* ---- A few tokens ---- */

INLINE void stream_block(patch p, int tokens, int chunks, const void *ahead) {
    p.tokens = tokens;
    multiply_block(p, chunks, ahead, block_bytes(p.form, BLOCK_CHUNKS));
}

/* Takes the tokens up to `most_tokens` at a time. */
INLINE void stream_tile(const layout *form, int most_tokens, panel tile, activations x, int tokens,
                        float *sums) {
    for (int left = tile.columns; left > 0; left -= BLOCK_COLUMNS) {
        const int chunks = chunks_of(form, left);
        const void *ahead = (const void *)((uintptr_t)tile.data + PREFETCH_DISTANCE);
        block_scales scales;
        read_scales(form, tile.data, chunks, &scales);
        for (int t = 0; t < tokens; t += most_tokens, ahead = tile.data) {
            const patch p = {form,
                             1,
                             0,
                             true,
                             tile.data,
                             NULL,
                             &scales,
                             (const quantized_block *)x.data + t,
                             sums + t * PANEL_ROWS};
            if (most_tokens == 1 || tokens - t == 1)
                stream_block(p, 1, chunks, ahead);
            else if (tokens - t == 2)
                stream_block(p, 2, chunks, ahead);
            else
                stream_block(p, MAX_TOKENS, chunks, ahead);
        }
        tile.data += block_bytes(form, BLOCK_CHUNKS);
        x.data += x.block_stride;
    }
}

INLINE void stream_panel(const layout *form, int most_tokens, panel weights, activations x,
                         int tokens, float *sums) {
    const size_t stride = tile_bytes(form, weights.columns);
    for (int tile = 0; tile < PANEL_TILES; tile++, weights.data += stride)
        stream_tile(form, most_tokens, weights, x, tokens, sums + tile * LANES);
}

/* ---- Many tokens ---- */

/* One block of a panel, and the weights to ask for while it is multiplied. */
typedef struct block_work {
    unpacked_block *unpacked;
    int chunks, tokens;
    const quantized_block *x;
    float *sums;
    const uint8_t *packed;
    size_t tile_stride;
    ptrdiff_t next, next_end;
} block_work;

typedef void block_function(const block_work *work);

INLINE void unpack_block(const layout *form, const block_work *work) {
    const int chunks = form->fold == FOLD_CHUNK ? work->chunks : BLOCK_CHUNKS;
    ROLLED_FOR (int tile = 0; tile < PANEL_TILES; tile++) {
        const uint8_t *block = work->packed + tile * work->tile_stride;
        unpacked_block *out = &work->unpacked[tile / PATCH_TILES];
        read_scales(form, block, chunks, &out->scales[tile % PATCH_TILES]);
        ROLLED_FOR (int chunk = 0; chunk < chunks; chunk++) {
            chunk_planes looked_up = {0};
            if (form->book.entries)
                looked_up = look_up_chunk(form, block, chunk);
            UNROLLED_FOR (int step = 0; step < CHUNK_STEPS; step++)
                out->steps[chunk * CHUNK_STEPS + step][tile % PATCH_TILES] =
                    read_step(form, block, chunk, step, &looked_up);
        }
    }
}

INLINE void multiply_unpacked(const layout *form, block_work work) {
    const int chunks = form->fold == FOLD_CHUNK ? work.chunks : BLOCK_CHUNKS;
    const int lines =
        DIV_UP((int)(work.next_end - work.next) / 64 + 1, DIV_UP(work.tokens, PATCH_TOKENS));
    for (int t = 0; t < work.tokens; t += PATCH_TOKENS) {
        for (int line = 0; line < lines && work.next < work.next_end; line++, work.next += 64)
            UNROLLED_FOR (int tile = 0; tile < PANEL_TILES; tile++)
                prefetch_far(work.packed, (ptrdiff_t)(tile * work.tile_stride) + work.next);
        ROLLED_FOR (int part = 0; part < PANEL_TILES / PATCH_TILES; part++)
            multiply_block((patch){form, PATCH_TILES, PATCH_TOKENS, false, NULL,
                                   &work.unpacked[part], work.unpacked[part].scales, work.x + t,
                                   work.sums + t * PANEL_ROWS + part * PATCH_TILES * LANES},
                           chunks, work.x + t + 2 * PATCH_TOKENS,
                           PANEL_TILES == PATCH_TILES ? PATCH_TOKENS * sizeof *work.x : 0);
    }
}

/* Once unpacked, every type is multiplied like one of these. */
/* clang-format off */
#define EACH_ARITHMETIC(X)                                                                         \
    X(Q4_0) X(Q4_1) X(Q5_1) X(Q8_0) X(NVFP4) X(Q2_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_XS) X(IQ2_XXS)  \
    X(IQ2_S) X(IQ3_S)
/* clang-format on */

#define DEFINE_ARITHMETIC(type)                                                                    \
    static inline void multiply_like_##type(const block_work *work) {                              \
        multiply_unpacked(&layouts[TYPE_##type], *work);                                           \
    }
EACH_ARITHMETIC(DEFINE_ARITHMETIC)

INLINE bool is_alike(const layout *a, const layout *b) {
    return a->fold == b->fold && a->group == b->group && a->has_offset == b->has_offset &&
           dot_of(a) == dot_of(b) && fold_steps(a) == fold_steps(b);
}

#define IF_ALIKE(type) is_alike(form, &layouts[TYPE_##type]) ? multiply_like_##type:
INLINE block_function *arithmetic_of(const layout *form) {
    return EACH_ARITHMETIC(IF_ALIKE) NULL;
}

static void __attribute__((noinline)) unpack_and_multiply(const layout *form,
                                                          block_function *unpack,
                                                          block_function *multiply, panel weights,
                                                          activations x, block_work work) {
    const int bytes = block_bytes(form, BLOCK_CHUNKS);
    work.packed = weights.data;
    work.tile_stride = tile_bytes(form, weights.columns);
    for (int left = weights.columns; left > 0; left -= BLOCK_COLUMNS) {
        work.chunks = chunks_of(form, left);
        work.x = (const quantized_block *)x.data;
        /* After the last block comes the first of the following panel. */
        work.next = block_bytes(form, work.chunks) +
                    (left > BLOCK_COLUMNS ? 0 : (ptrdiff_t)((PANEL_TILES - 1) * work.tile_stride));
        work.next_end = work.next + bytes + 64;
        unpack(&work);
        multiply(&work);
        work.packed += bytes;
        x.data += x.block_stride;
    }
}

/* Each way of streaming costs time to build, so only the common types have them all. */
INLINE int stream_tokens(tensor_type type) {
    const bool is_common = type == TYPE_Q4_0 || type == TYPE_Q5_0 || type == TYPE_Q8_0 ||
                           type == TYPE_Q4_K || type == TYPE_Q5_K || type == TYPE_Q6_K ||
                           type == TYPE_IQ4_XS || type == TYPE_MXFP4;
    return LANES == 4 ? 0 : is_common ? MAX_TOKENS : 1;
}

#define DEFINE_MULTIPLY(type, ...)                                                                 \
    static void unpack_##type(const block_work *work) {                                            \
        unpack_block(&layouts[TYPE_##type], work);                                                 \
    }                                                                                              \
    static void multiply_##type(panel weights, activations x, int tokens, float *sums,             \
                                void *scratch) {                                                   \
        const layout *form = &layouts[TYPE_##type];                                                \
        const int most = stream_tokens(TYPE_##type);                                               \
        memset(sums, 0, (size_t)tokens *PANEL_ROWS * sizeof *sums);                                \
        if (most && tokens <= (most == 1 ? 2 : 4 * most))                                          \
            stream_panel(form, most, weights, x, tokens, sums);                                    \
        else                                                                                       \
            unpack_and_multiply(form, unpack_##type, arithmetic_of(form), weights, x,              \
                                (block_work){scratch, .tokens = tokens, .sums = sums});            \
    }
EACH_INTEGER_TYPE(DEFINE_MULTIPLY)

/* ---- One row, back as the file's numbers ---- */

static void read_group(const layout *form, const unpacked_block *block, int row, int group,
                       float *out) {
    const int tile = row / LANES % PATCH_TILES, lane = row % LANES, pair = group / 2;
    const block_scales *scales = &block->scales[tile];
    const int32_t own = scales->group[group][lane];
    float scale = form->fold == FOLD_SHORT ? (float)(int16_t)own : float_from_bits((uint32_t)own),
          offset = 0;
    if (form->fold != FOLD_CHUNK)
        scale *= scales->scale[lane];
    if (form->has_offset && form->fold == FOLD_CHUNK)
        offset = ((vfloat)scales->group_offset[group])[lane];
    else if (form->has_offset)
        offset = scales->offset[lane] *
                 (float)((vshort)scales->group_offset[pair])[2 * lane + group % 2];
    for (int i = group * form->group; i < (group + 1) * form->group; i++) {
        const int column =
            form->book.entries ? i / 16 * 16 + field_order(form->weights.low)[i % 16] : i;
        const uint8_t stored = (uint8_t)(block->steps[i / 4][tile][lane] >> i % 4 * 8);
        out[column] = scale * (float)(int8_t)(stored - zero_of(form)) + offset;
    }
}

#define UNPACKER(type, ...) [TYPE_##type] = unpack_##type,
void LEVELED(read_integer_row)(tensor_type type, panel weights, int row, float *out,
                               void *scratch) {
    static block_function *const unpackers[TYPE_LIMIT] = {EACH_INTEGER_TYPE(UNPACKER)};
    const layout *form = layout_of(type);
    block_work work = {scratch, .packed = weights.data,
                       .tile_stride = tile_bytes(form, weights.columns)};
    for (int first = 0; first < weights.columns; first += BLOCK_COLUMNS) {
        work.chunks = chunks_of(form, weights.columns - first);
        unpackers[form - layouts](&work);
        for (int group = 0; group < work.chunks * CHUNK_COLUMNS / form->group; group++)
            read_group(form, &work.unpacked[row / LANES / PATCH_TILES], row, group, out + first);
        work.packed += block_bytes(form, BLOCK_CHUNKS);
    }
}

#define SET_MULTIPLY(type, ...) by_type[TYPE_##type] = multiply_##type;
void LEVELED(fill_multiply_integer)(multiply_kernel *by_type[TYPE_LIMIT]) {
    EACH_INTEGER_TYPE(SET_MULTIPLY)
    by_type[TYPE_TQ1_0] = multiply_TQ2_0;
}
