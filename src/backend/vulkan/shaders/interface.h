/* What the host and the shaders agree on, in the part of C that is GLSL too. Shaders reach all
 * memory through the addresses in their arguments; 0 is absent. Strides count floats. */
#ifndef STOKER_SHADER_INTERFACE_H
#define STOKER_SHADER_INTERFACE_H

#ifdef VULKAN
#define address uint64_t
#else
#include <stdint.h>
typedef uint64_t address;
#endif

#define GROUP_WEIGHTS 32 /* the unit in which a lane reads and decodes a row */
#define TILE_ROWS 8      /* rows whose groups are interleaved */
#define PAGE_POSITIONS 64
#define HEAD_PADDING 32
#define TOP_K_ITEMS 16 /* for each thread */
#define CONVOLVE_ROWS 16
#define WARMED_BYTES 32 /* that reading one word brings into the cache */

#define DECODER_BITS 0 /* unsigned codes, spread over planes of 4, 2 and 1 bits */
#define DECODER_IQ1_S 1
#define DECODER_IQ1_M 2
#define DECODER_BYTES 3 /* from here on, codes are signed */
#define DECODER_LEVELS 4
#define DECODER_IQ2_XXS 5
#define DECODER_IQ2_XS 6
#define DECODER_IQ2_S 7
#define DECODER_IQ3_XXS 8
#define DECODER_IQ3_S 9
#define DECODER_F8 10 /* from here on, weights are floats */
#define DECODER_F16 11
#define DECODER_BF16 12
#define DECODER_F32 13

/* What a group's code holds. It multiplies the scale and offset in its block's header. */
#define SCALES_NONE 0
#define SCALES_SIGNED 1   /* a byte for the group, or for each half */
#define SCALES_OFFSET 2   /* six bits of scale and two of offset; the header has four more */
#define SCALES_NIBBLES 3  /* a scale and an offset for each half */
#define SCALES_ODD 4      /* a nibble n for each half, which stands for 2n + 1 */
#define SCALES_EXPONENT 5 /* a power of two, with no header */
#define SCALES_FP8 6      /* a number for each half, with no header */
#define SCALES_INSIDE 7   /* the decoder finds them among the weights */

/* As activation_kind. */
#define GATE_NONE 0
#define GATE_SILU 2
#define GATE_GELU 3
#define GATE_SIGMOID 4
#define GATE_SWISH_PLUS_ONE 5

/* Which matrix of a stack meets which input. */
#define PRODUCT_DENSE 0
#define PRODUCT_HEADS 1
#define PRODUCT_EXPERTS_UP 2
#define PRODUCT_EXPERTS_DOWN 3

/* Prepared inputs, named by the 16-byte vectors that a group takes. INPUT_INT8 has 32 bytes, then
 * the scale and the scaled sums of the first half, of the second and of both. */
#define INPUT_INT8 3
#define INPUT_HALF 4
#define INPUT_FLOAT 8

#define MAP_GATE 0
#define MAP_COMBINE 1
#define MAP_SELECT 2
#define MAP_SUM_EXPERTS 3

struct sequence_info {
    address state;
    uint32_t first_row, row_count, position, unused;
};

/* A slab holds `count` pages of the first cache, then as many of the next, and so on. */
struct page_place {
    address slab;
    uint32_t index, count;
};

struct expert_choice {
    uint32_t expert;
    float weight;
};

/* `count` entries of the order of choices, from `first` on, that all go to one expert. */
struct expert_batch {
    uint32_t expert, first, count, unused;
};

struct embed_arguments {
    address weights, codebook, tokens, result;
    uint32_t first_token, token_count; /* the rows of the table that `weights` holds */
    float scale;
};

struct prepare_arguments {
    address x, norm_weight, prepared, factors;
    uint32_t x_stride, item_stride;
    float epsilon;
};

struct matvec_arguments {
    address weights, codebook, affine, x, norm_weight, factors, residual, result, choices, logits,
        choice_bias;
    uint32_t rows, tokens, x_stride, residual_stride, result_stride;
    uint32_t item_stride, result_item_stride; /* of heads, or of the rows of `logits` */
    float epsilon, limit, route_scale;
};

struct matmul_arguments {
    address weights, codebook, affine, prepared, factors, residual, result, order, batches;
    uint32_t rows, tokens, residual_stride, result_stride, result_item_stride;
    float limit, gain;
};

struct route_arguments {
    address logits, choice_bias, choices, order, batches;
    uint32_t logits_stride, choice_count, batch_size, batch_count;
    float scale;
};

/* `parameters` holds rows as long as a padded key: the low and the high words of each channel's
 * RoPE frequency, in turns as a 64-bit fraction and negative for the first of a pair, and the
 * weights of the norms of q and k. Those of v follow, padded too, and then the sinks. */
struct attention_arguments {
    address sequences, pages, parameters, q, k, v, result, partials;
    uint32_t q_stride, k_stride, v_stride, cache_offset, table_stride, window, growth_period;
    uint32_t splits, most_rows;
    float scale, magnitude, growth, q_epsilon, k_epsilon, v_epsilon;
};

struct norm_arguments {
    address x, weight, residual, result;
    uint32_t x_stride, residual_stride, result_stride, width;
    float epsilon, scale;
};

/* Columns come in runs of `run`, which start `*_run_stride` apart. */
struct map_arguments {
    address a, b, residual, result, row_numbers, choices;
    uint32_t a_stride, b_stride, residual_stride, result_stride;
    uint32_t width, run, a_run_stride, result_run_stride, used;
    float a_scale, b_scale, limit;
};

struct convolve_arguments {
    address sequences, x, weights, result;
    uint32_t x_stride, width, state_offset;
};

struct delta_arguments {
    address sequences, q, k, v, decay, beta, rate, bias, result;
    uint32_t q_stride, k_stride, v_stride, decay_stride, beta_stride, key_heads, state_offset;
    float epsilon, decay_floor;
};

struct spin_arguments {
    address nowhere;
    uint32_t rounds;
    float addend;
};

struct warm_arguments {
    address start;
    uint32_t lines, zero;
};

struct top_k_arguments {
    address candidates, result;
    uint32_t count, k;
};

#endif
