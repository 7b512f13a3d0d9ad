/* Float weights, converted as they are read, times float activations. */
#include "backend/cpu/kernels/layout.h"

enum {
    PANEL_TILES = PANEL_ROWS / LANES,
    MAX_TILES = 4,
    /* Few tokens take more tiles at once, so that enough sums are in flight. */
    PATCH_TILES = REGISTERS == 32 ? 4 : 2,
    PATCH_TOKENS = 6,
    PREFETCH_DISTANCE = 1024,
};

/* Everything but the pointers and the stride is a constant. */
typedef struct patch {
    tensor_type type;
    bool in_pairs; /* the activations are BF16 too */
    int tiles, tokens;
    const uint8_t *weights;
    size_t tile_stride;
    const uint8_t *x;
    float *sums;
} patch;

INLINE int number_bytes(tensor_type type) {
    return (int)(float_tile_bytes(type, CHUNK_COLUMNS) / (CHUNK_COLUMNS * LANES));
}

INLINE int token_bytes(bool in_pairs) {
    return BLOCK_COLUMNS * (in_pairs ? 2 : 4);
}

/* Column `odd` of the two at `pair`. */
INLINE vfloat read_column(tensor_type type, const uint8_t *pair, int odd) {
    const uint8_t *own = pair + odd * LANES * number_bytes(type);
    if (type == TYPE_BF16)
        return (vfloat)(odd ? load_int(pair) & ~0xffff : shift_up(load_int(pair), 16));
    return type == TYPE_F32 ? load_float(own) : type == TYPE_F16 ? load_f16s(own) : load_f8s(own);
}

INLINE void add_column(const patch *p, int column, int odd, vfloat sums[PATCH_TOKENS][MAX_TILES]) {
    vfloat weights[MAX_TILES];
    UNROLLED_FOR (int r = 0; r < p->tiles; r++) {
        const uint8_t *pair =
            p->weights + r * p->tile_stride + column * LANES * number_bytes(p->type);
        if (!odd || p->type == TYPE_F32)
            prefetch(pair, PREFETCH_DISTANCE + odd * VECTOR_BYTES);
        weights[r] = p->in_pairs ? load_float(pair) : read_column(p->type, pair, odd);
    }
    UNROLLED_FOR (int t = 0; t < p->tokens; t++) {
        const vint x = splat_word(p->x + t * token_bytes(p->in_pairs) +
                                  (column + odd) * (p->in_pairs ? 2 : 4));
        UNROLLED_FOR (int r = 0; r < p->tiles; r++) {
#ifdef HAS_BF16_DOT
            if (p->in_pairs) {
                sums[t][r] = dot_bf16s(sums[t][r], (vint)weights[r], x);
                continue;
            }
#endif
            sums[t][r] = multiply_add(weights[r], (vfloat)x, sums[t][r]);
        }
    }
}

INLINE void multiply_block(patch p, int columns) {
    vfloat sums[PATCH_TOKENS][MAX_TILES] = {0};
    ROLLED_FOR (int column = 0; column < columns; column += 2) {
        add_column(&p, column, 0, sums);
        if (!p.in_pairs)
            add_column(&p, column, 1, sums);
    }
    UNROLLED_FOR (int t = 0; t < p.tokens; t++)
        UNROLLED_FOR (int r = 0; r < p.tiles; r++) {
            float *out = p.sums + t * PANEL_ROWS + r * LANES;
            store_float(out, multiply_add(sums[t][r], splat(p.type == TYPE_F8_E4M3 ? 256 : 1),
                                          load_float(out)));
        }
}

/* `tokens` are taken `patch_tokens` at a time. */
INLINE void multiply_panel(patch whole, int tiles, int patch_tokens, panel weights, activations x) {
    const size_t stride = float_tile_bytes(whole.type, weights.columns);
    for (int tile = 0; tile < PANEL_TILES; tile += tiles)
        for (int first = 0; first < weights.columns; first += BLOCK_COLUMNS)
            for (int t = 0; t < whole.tokens; t += patch_tokens)
                multiply_block(
                    (patch){whole.type, whole.in_pairs, tiles, patch_tokens,
                            weights.data + tile * stride + first * LANES * number_bytes(whole.type),
                            stride,
                            x.data + first / BLOCK_COLUMNS * x.block_stride +
                                t * token_bytes(whole.in_pairs),
                            whole.sums + t * PANEL_ROWS + tile * LANES},
                    MIN(weights.columns - first, BLOCK_COLUMNS));
}

#define DEFINE_MULTIPLY(name, type, in_pairs)                                                      \
    static void multiply_##name(panel weights, activations x, int tokens, float *sums,             \
                                void *scratch) {                                                   \
        (void)scratch;                                                                             \
        const patch whole = {type, in_pairs, .tokens = tokens, .sums = sums};                      \
        memset(sums, 0, (size_t)tokens *PANEL_ROWS * sizeof *sums);                                \
        if (tokens == 1)                                                                           \
            multiply_panel(whole, MAX_TILES, 1, weights, x);                                       \
        else if (tokens <= 4)                                                                      \
            multiply_panel(whole, MAX_TILES, 2, weights, x);                                       \
        else                                                                                       \
            multiply_panel(whole, PATCH_TILES, PATCH_TOKENS, weights, x);                          \
    }
DEFINE_MULTIPLY(f32, TYPE_F32, false)
DEFINE_MULTIPLY(f16, TYPE_F16, false)
DEFINE_MULTIPLY(bf16, TYPE_BF16, false)
DEFINE_MULTIPLY(f8, TYPE_F8_E4M3, false)
#ifdef HAS_BF16_DOT
DEFINE_MULTIPLY(bf16_pairs, TYPE_BF16, true)
#else
#define multiply_bf16_pairs NULL
#endif

void LEVELED(read_float_row)(tensor_type type, panel weights, int row, float *out) {
    const uint8_t *tile = weights.data + row / LANES * float_tile_bytes(type, weights.columns);
    for (int i = 0; i < weights.columns; i++)
        out[i] =
            read_column(type, tile + (i - i % 2) * LANES * number_bytes(type), i % 2)[row % LANES] *
            (type == TYPE_F8_E4M3 ? 256.0F : 1);
}

void LEVELED(fill_multiply_float)(multiply_kernel *by_type[TYPE_LIMIT], bool has_bf16) {
    by_type[TYPE_F32] = multiply_f32;
    by_type[TYPE_F16] = multiply_f16;
    by_type[TYPE_BF16] = has_bf16 ? multiply_bf16_pairs : multiply_bf16;
    by_type[TYPE_F8_E4M3] = multiply_f8;
}
