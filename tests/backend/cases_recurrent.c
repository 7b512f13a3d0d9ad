/* Convolutions and the delta rule, and small whole models that mix every kind of state. */
#include "cases.h"

typedef struct convolve_case {
    int width, taps;
    bool silu;
} convolve_case;

static const convolve_case convolutions[] = {{128, 3, false}, {203, 4, true}};

static value add_convolution(fixture *parts, value x, int taps, bool silu) {
    const float *weights = fixture_vector(parts, x.width * taps, 0, 1);
    return graph_convolve(parts->model, (convolve_op){x, taps, weights, silu});
}

static void build_convolve(fixture *parts, const op_case *self) {
    const convolve_case *details = self->details;
    value rest = fixture_input(parts, details->width + 5);
    fixture_take(parts, &rest, 5);
    add_convolution(parts, rest, details->taps, details->silu);
}

typedef struct delta_case {
    const char *name;
    bool in_sample;
    int key_heads, value_heads, key_size, value_size;
    decay_kind decay;
    bool per_channel;
    float strength; /* the size of a log decay */
} delta_case;

static const delta_case deltas[] = {
    {"heads", true, 2, 4, 32, 32, DECAY_SOFTPLUS, false, 0.1F},
    {"channels", true, 2, 2, 32, 32, DECAY_SIGMOID, true, 0.3F},
    {"heads_128", false, 1, 3, 128, 128, DECAY_SOFTPLUS, false, 0.02F},
    {"channels_128", false, 2, 2, 128, 128, DECAY_SIGMOID, true, 5},
    {"fast_decay", false, 2, 2, 64, 64, DECAY_SOFTPLUS, false, 12},
    {"unequal_sizes", false, 1, 2, 16, 48, DECAY_SOFTPLUS, true, 0.1F},
    {"sigmoid_heads", false, 3, 3, 64, 32, DECAY_SIGMOID, false, 0.3F},
};

static int decay_width(const delta_case *details) {
    return details->value_heads * (details->per_channel ? details->key_size : 1);
}

static int delta_input_width(const delta_case *details) {
    return 2 * details->key_heads * details->key_size +
           details->value_heads * (details->value_size + 1) + decay_width(details);
}

static value add_delta(fixture *parts, value rest, const delta_case *details) {
    delta_op op = {.key_heads = details->key_heads,
                   .value_heads = details->value_heads,
                   .key_size = details->key_size,
                   .value_size = details->value_size,
                   .epsilon = 4,
                   .decay_kind = details->decay,
                   .decay_bias = fixture_vector(parts, decay_width(details), 0, 1)};
    op.q = fixture_take(parts, &rest, op.key_heads * op.key_size);
    op.k = fixture_take(parts, &rest, op.key_heads * op.key_size);
    op.v = fixture_take(parts, &rest, op.value_heads * op.value_size);
    op.beta = fixture_take(parts, &rest, op.value_heads);
    op.decay = rest;
    const float rate = details->decay == DECAY_SOFTPLUS ? -details->strength : 1.5F;
    op.decay_rate = fixture_vector(parts, op.value_heads, rate, rate / 2);
    if (details->decay == DECAY_SIGMOID)
        op.decay_floor = -details->strength;
    return graph_delta(parts->model, op);
}

static void build_delta(fixture *parts, const op_case *self) {
    add_delta(parts, fixture_input(parts, delta_input_width(self->details)), self->details);
}

void add_recurrent_cases(case_list *cases) {
    op_case next = {.in_sample = true, .script = script_conversations};
    next.build = build_convolve;
    next.float_roundings = 4;
    for (size_t i = 0; i < COUNT_OF(convolutions); i++) {
        next.details = &convolutions[i];
        case_add(cases, next, "convolve/taps_%d", convolutions[i].taps);
    }
    /* Five inputs, the state and the result; a result is a sum of products that partly cancel. */
    next.build = build_delta;
    next.float_roundings = 4 * 7;
    for (size_t i = 0; i < COUNT_OF(deltas); i++) {
        next.in_sample = deltas[i].in_sample;
        next.details = &deltas[i];
        case_add(cases, next, "delta/%s", deltas[i].name);
    }
}

/* ---- Whole models ---- */

enum { WIDTH = 64, HEAD = 64 };

static value add_product(fixture *parts, tensor_type type, value x, int rows, value residual) {
    project_op op = {.x = x,
                     .residual = residual,
                     .parts = {fixture_matrix(parts, type, x.width, rows, 1)},
                     .part_count = 1};
    if (residual.width == 0)
        op.norm = fixture_norm(parts, x.width);
    return graph_project(parts->model, op);
}

static value add_attention(fixture *parts, value rest, int window) {
    const kv_cache cache = {.kv_heads = 1, .key_size = HEAD, .value_size = HEAD, .window = window};
    attention_op op = {.cache = graph_add_cache(parts->model, cache),
                       .heads = 2,
                       .rope = fixture_rope(parts, HEAD / 2, true),
                       .scale = 0.125F};
    op.q = fixture_take(parts, &rest, 2 * HEAD);
    op.k = fixture_take(parts, &rest, HEAD);
    op.v = rest;
    return graph_attention(parts->model, op);
}

/* A letter for each layer: f full attention, w and W windows, c a convolution, d the delta rule. */
static void build_model(fixture *parts, const op_case *self) {
    const value none = {0};
    value x = fixture_input(parts, WIDTH);
    for (const char *layer = self->details; *layer; layer++, parts->model->layer++) {
        const int width = *layer == 'd' ? delta_input_width(&deltas[0]) : 4 * HEAD;
        value mixed = add_product(parts, self->type, x, width, none);
        if (*layer == 'c')
            mixed = add_convolution(parts, mixed, 3, false);
        else if (*layer == 'd')
            mixed = add_delta(parts, add_convolution(parts, mixed, 4, true), &deltas[0]);
        else
            mixed = add_attention(parts, mixed, *layer == 'f' ? 0 : *layer == 'w' ? 20 : 70);
        x = add_product(parts, self->type, mixed, WIDTH, x);
        const project_op gated = {.x = x,
                                  .norm = fixture_norm(parts, WIDTH),
                                  .parts = {fixture_matrix(parts, self->type, WIDTH, 96, 1),
                                            fixture_matrix(parts, self->type, WIDTH, 96, 1)},
                                  .part_count = 2,
                                  .activation = {ACTIVATION_SILU}};
        x = add_product(parts, self->type, graph_project(parts->model, gated), WIDTH, x);
    }
    add_product(parts, self->type, x, FIXTURE_TOKENS, none);
}

void add_model_cases(case_list *cases) {
    static const char *const layouts[] = {"ff", "wfW", "dcfw"};
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        /* Each layer rounds before its four products. */
        const int roundings = 4 * (int)strlen(layouts[i]) + 1;
        case_add(cases,
                 (op_case){.in_sample = true,
                           .build = build_model,
                           .script = script_conversations,
                           .int8_roundings = roundings,
                           .float_roundings = 3 * roundings,
                           .type = i == 0 ? TYPE_Q4_0 : TYPE_Q8_0,
                           .details = layouts[i]},
                 "model/%s", layouts[i]);
    }
}
