/* The scalar formulas of the operations, for the interpreter and for back ends on the host. */
#pragma once

#include "graph/graph.h"

#include <math.h>

static inline float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

float activation_apply(activation form, float gate, float up);

/* `out` may be `x`. */
void norm_apply(const norm *form, const float *x, float *out);

/* The factor of an attention's scores for a query at `position`. */
float attention_scale(const attention_op *op, int position);

/* Writes the chosen experts, best first, and their weights. `scratch` is [3 * experts]. */
void routing_choose(const routing *form, const float *logits, int experts, float *scratch,
                    int32_t *chosen, float *weights);

/* The factor by which the state decays, for column `column` of the op's `decay`. */
float delta_decay(const delta_op *op, int column, float decay);
