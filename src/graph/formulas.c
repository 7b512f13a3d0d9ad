#include "graph/formulas.h"

float activation_apply(activation form, float gate, float up) {
    if (form.limit > 0) {
        up = CLAMP(up, -form.limit, form.limit);
        gate = form.limit_after ? gate : MIN(gate, form.limit);
    }
    switch (form.kind) {
    case ACTIVATION_SILU:
        gate *= sigmoid(gate);
        break;
    case ACTIVATION_GELU:
        gate *= 0.5F * (1 + tanhf(0.7978845608F * (gate + 0.044715F * gate * gate * gate)));
        break;
    case ACTIVATION_SIGMOID:
        gate = sigmoid(gate);
        break;
    case ACTIVATION_SWISH_PLUS_ONE:
        gate *= sigmoid(1.702F * gate);
        up += 1;
        break;
    default:
        break;
    }
    return (form.limit > 0 && form.limit_after ? MIN(gate, form.limit) : gate) * up;
}

void norm_apply(const norm *form, const float *x, float *out) {
    if (!form->width)
        return;
    double squares = 0;
    for (int i = 0; i < form->width; i++)
        squares += (double)x[i] * x[i];
    const float scale = 1 / sqrtf((float)(squares / form->width) + form->epsilon);
    for (int i = 0; i < form->width; i++)
        out[i] = x[i] * scale * (form->weight ? form->weight[i] : 1);
}

float attention_scale(const attention_op *op, int position) {
    if (op->query_growth_period <= 0)
        return op->scale;
    const int periods = position / op->query_growth_period;
    return op->scale * (1 + op->query_growth * log1pf((float)periods));
}

/* Always a valid index, even among NaNs. */
static int index_of_largest(const float *values, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        if (values[i] > values[best])
            best = i;
    return best;
}

static void drop_worst_groups(const routing *form, int experts, float *ranks, float *sums) {
    const int size = experts / form->groups;
    for (int group = 0; group < form->groups; group++) {
        float first = -INFINITY, second = -INFINITY;
        for (int i = group * size; i < (group + 1) * size; i++) {
            second = MAX(second, MIN(first, ranks[i]));
            first = MAX(first, ranks[i]);
        }
        sums[group] = first + second;
    }
    for (int kept = 0; kept < form->groups_used; kept++)
        sums[index_of_largest(sums, form->groups)] = -INFINITY;
    for (int i = 0; i < experts; i++)
        if (sums[i / size] != -INFINITY)
            ranks[i] = -INFINITY;
}

void routing_choose(const routing *form, const float *logits, int experts, float *scratch,
                    int32_t *chosen, float *weights) {
    float *scores = scratch, *ranks = scratch + experts;
    const float largest = logits[index_of_largest(logits, experts)];
    float total = 0;
    for (int i = 0; i < experts; i++) {
        scores[i] = form->score == SCORE_SOFTMAX ? expf(logits[i] - largest) : sigmoid(logits[i]);
        total += scores[i];
    }
    for (int i = 0; i < experts; i++) {
        scores[i] /= form->score == SCORE_SOFTMAX ? total : 1;
        ranks[i] = scores[i] + (form->choice_bias ? form->choice_bias[i] : 0);
    }
    if (form->groups)
        drop_worst_groups(form, experts, ranks, scratch + 2 * experts);
    total = 1e-20F;
    for (int i = 0; i < form->used; i++) {
        chosen[i] = index_of_largest(ranks, experts);
        ranks[chosen[i]] = -INFINITY;
        total += scores[chosen[i]];
    }
    for (int i = 0; i < form->used; i++)
        weights[i] = scores[chosen[i]] / (form->normalize ? total : 1) * form->scale;
}

float delta_decay(const delta_op *op, int column, float decay) {
    const float rate = op->decay_rate[column / (op->decay.width / op->value_heads)];
    const float x = decay + op->decay_bias[column];
    if (op->decay_kind == DECAY_SIGMOID)
        return expf(op->decay_floor * sigmoid(rate * x));
    return expf(rate * (x > 20 ? x : log1pf(expf(x))));
}
