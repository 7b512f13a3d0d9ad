/* Norms, gates and sums. Their inputs are columns of a wider value, at odd offsets. */
#include "cases.h"

typedef struct norm_case {
    const char *name;
    int width, run;
    bool weightless, residual;
    float scale;
} norm_case;

static const norm_case norms[] = {
    {"row", 256, 256},
    {"odd", 75, 75, .residual = true},
    {"heads", 5 * 96, 96, .residual = true, .scale = 0.6F},
    {"weightless", 2880, 2880, .weightless = true, .scale = 3},
};

static void build_norm(fixture *parts, const op_case *self) {
    const norm_case *details = self->details;
    value rest = fixture_input(parts, 2 * details->width + 3);
    fixture_take(parts, &rest, 3);
    norm_op op = {.x = fixture_take(parts, &rest, details->width),
                  .norm = fixture_norm(parts, details->run),
                  .scale = details->scale};
    if (details->weightless)
        op.norm.weight = NULL;
    if (details->residual)
        op.residual = rest;
    graph_norm(parts->model, op);
}

typedef struct gate_case {
    const char *name;
    activation activation;
    int gate_width, width;
} gate_case;

static const gate_case gates[] = {
    {"identity", {ACTIVATION_IDENTITY}, 96, 96},
    {"silu", {ACTIVATION_SILU}, 77, 77},
    {"gelu", {ACTIVATION_GELU}, 256, 256},
    {"sigmoid_heads", {ACTIVATION_SIGMOID}, 3, 3 * 64},
    {"sigmoid_row", {ACTIVATION_SIGMOID}, 1, 160},
    {"swish_plus_one", {ACTIVATION_SWISH_PLUS_ONE, 2.5F}, 130, 130},
    {"silu_limit", {ACTIVATION_SILU, 1.2F}, 64, 64},
    {"silu_limit_after", {ACTIVATION_SILU, 1.2F, true}, 64, 64},
};

static void build_gate(fixture *parts, const op_case *self) {
    const gate_case *details = self->details;
    const int width = details->gate_width + details->width;
    value rest = fixture_embed(parts, fixture_vector(parts, FIXTURE_TOKENS * width, 0, 4), width);
    const value gate = fixture_take(parts, &rest, details->gate_width);
    graph_gate(parts->model, (gate_op){gate, rest, details->activation});
}

typedef struct combine_case {
    const char *name;
    int width;
    float a_scale, b_scale, cap; /* a `b_scale` of 0 leaves `b` out */
} combine_case;

static const combine_case combinations[] = {
    {"add", 256, 1, 1},
    {"scale", 33, 0.3F},
    {"scaled_add", 99, 2, -0.7F},
    {"cap", 1001, 4, 0, 3},
    {"cap_far_out", 64, 300, 0, 2},
};

static void build_combine(fixture *parts, const op_case *self) {
    const combine_case *details = self->details;
    value rest = fixture_input(parts, 2 * details->width);
    combine_op op = {.a = fixture_take(parts, &rest, details->width),
                     .a_scale = details->a_scale,
                     .b_scale = details->b_scale,
                     .cap = details->cap};
    if (details->b_scale != 0)
        op.b = rest;
    graph_combine(parts->model, op);
}

void add_elementwise_cases(case_list *cases) {
    op_case next = {.in_sample = true, .script = script_row_counts, .float_roundings = 4};
    next.build = build_norm;
    for (size_t i = 0; i < COUNT_OF(norms); i++) {
        next.details = &norms[i];
        case_add(cases, next, "norm/%s", norms[i].name);
    }
    next.build = build_gate;
    for (size_t i = 0; i < COUNT_OF(gates); i++) {
        next.details = &gates[i];
        case_add(cases, next, "gate/%s", gates[i].name);
    }
    next.build = build_combine;
    for (size_t i = 0; i < COUNT_OF(combinations); i++) {
        next.details = &combinations[i];
        case_add(cases, next, "combine/%s", combinations[i].name);
    }
}
