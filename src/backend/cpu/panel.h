/* The operands of a matrix product, as the kernels take them. */
#pragma once

#include "format/tensor_type.h"

enum {
    BLOCK_COLUMNS = 256, /* weights and activations are stored in blocks of this many columns */
    PANEL_ROWS = 64,     /* matrices are packed, and multiplied, this many rows at a time */
    /* Kernels may read this many tokens' blocks past the end of their activations. */
    ACTIVATION_SLACK = 8,
    MULTIPLY_SCRATCH_BYTES = 32 << 10,
};

/* Rows of input, as [block][token] so that a product reads them front to back. */
typedef struct activations {
    uint8_t *data;
    size_t block_stride;
} activations;

/* PANEL_ROWS packed rows. */
typedef struct panel {
    const uint8_t *data;
    int columns;
} panel;

/* Sets sums[token][PANEL_ROWS], which has room for ACTIVATION_SLACK more tokens. */
typedef void multiply_kernel(panel weights, activations x, int tokens, float *sums, void *scratch);
