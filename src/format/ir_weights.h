/* A constant of an OpenVINO model, with its decompression, as a tensor. */
#pragma once

#include "base/file.h"
#include "format/ir_file.h"
#include "format/tensor.h"

/* (codes - zeros) * scales, or only `codes`, which are floats then. */
typedef struct ir_weights {
    const ir_node *codes, *zeros, *scales;
    bool regrouped; /* the last two axes of the constants become one */
} ir_weights;

/* What `source` computes. `codes` is NULL if that is anything but constant weights. */
ir_weights ir_weights_at(const ir_node *source);

/* Sets everything but the name. Axes of size 1 are dropped. Reads no weights.
 *
 * Symmetric groups become Q4_0 or Q8_0, which is exact. Asymmetric 4-bit groups become Q4_1, with
 * the product of zero point and scale rounded to f16. No GGUF type holds asymmetric 8-bit codes, so
 * they become the f16 numbers that OpenVINO makes of them. */
stoker_status ir_weights_tensor(arena *owner, ir_weights stored, file_map bin, tensor *made,
                                stoker_error *error);
