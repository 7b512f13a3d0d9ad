/* The pieces that every node with a matrix is made of. */
#pragma once

#include "backend/cpu/runner.h"

/* The most tokens in one call of a kernel, so that its sums stay in the second-level cache. */
enum { PRODUCT_TOKENS = 516 };

/* A worker's scratch. */
typedef struct product_space {
    float *sums[2]; /* [PRODUCT_TOKENS][PANEL_ROWS] */
    void *unpacked;
    uint8_t *panel; /* for a matrix that stays in the file */
} product_space;

product_space product_space_carve(const node_run *run, carver *area);

activations activations_carve(const activation_form *form, int columns, size_t tokens,
                              carver *area);

static inline activations activations_from(activations all, const activation_form *form,
                                           size_t token) {
    return (activations){all.data + token * (size_t)form->block_bytes, all.block_stride};
}

/* Gives each matrix its input, shared among those that take the same form. */
void inputs_carve(const packed_matrix *matrices, int count, size_t tokens, activations *inputs,
                  carver *area);

/* Whether inputs[index] is the first with its form, and so has to be filled. */
bool input_is_own(const activations *inputs, int index);

/* Fills the inputs from `tokens` rows, on all threads. */
void inputs_prepare(const node_run *run, const packed_matrix *matrices, int count,
                    const activations *inputs, const norm *input_norm, row_view x, size_t tokens);

/* One panel of matrix `index` of a stack, times `tokens` of `x` from `first_token` on. */
typedef struct panel_product {
    const packed_matrix *weights;
    int index, panel;
    activations x;
    size_t first_token;
    int tokens;
} panel_product;

/* Sets space->sums[slot], with the matrix's scale and bias. Returns the rows that the panel has. */
int multiply_panel(const cpu_kernels *kernels, panel_product product, const product_space *space,
                   int slot);

/* act(gate) * up into space->sums[0]. `product` is the gate's; the up matrix follows it. */
int multiply_gated(const cpu_kernels *kernels, panel_product product, activations up_x,
                   activation form, const product_space *space);
