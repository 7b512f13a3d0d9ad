/* Routing and expert products. */
#include "cases.h"

#include "base/random.h"

#include <math.h>

enum { MAX_EXPERTS = 256 };

typedef struct experts_case {
    const char *name;
    bool in_sample;
    int experts, width, hidden;
    tensor_type gate, up, down;
    routing routing;
    activation activation;
    bool choice_bias, tied_scores, norm, residual, bias, scale;
    int interleave; /* if set, gate and up take turns in one tensor, this many rows at a time */
} experts_case;

static const experts_case variants[] = {
    {"softmax",
     true,
     8,
     256,
     256,
     TYPE_Q4_K,
     TYPE_Q4_K,
     TYPE_Q6_K,
     {SCORE_SOFTMAX, 2, .normalize = true},
     {ACTIVATION_SILU},
     .norm = true,
     .residual = true},
    {"unnormalized",
     true,
     5,
     96,
     32,
     TYPE_Q8_0,
     TYPE_Q5_0,
     TYPE_F16,
     {SCORE_SOFTMAX, 3},
     {ACTIVATION_SILU}},
    {"one_used",
     false,
     4,
     64,
     64,
     TYPE_F32,
     TYPE_F32,
     TYPE_F32,
     {SCORE_SIGMOID, 1},
     {ACTIVATION_SILU, 0.9F, true}},
    {"all_used",
     false,
     3,
     64,
     96,
     TYPE_Q4_0,
     TYPE_Q4_0,
     TYPE_Q4_1,
     {SCORE_SOFTMAX, 3},
     {ACTIVATION_SILU}},
    {"gpt_oss",
     true,
     8,
     96,
     96,
     TYPE_MXFP4,
     TYPE_MXFP4,
     TYPE_MXFP4,
     {SCORE_SOFTMAX, 4, .normalize = true},
     {ACTIVATION_SWISH_PLUS_ONE, 1.5F},
     .bias = true,
     .interleave = 1},
    {"fused_scaled",
     true,
     6,
     64,
     160,
     TYPE_Q5_0,
     TYPE_Q5_0,
     TYPE_Q5_1,
     {SCORE_SOFTMAX, 2, .normalize = true},
     {ACTIVATION_GELU},
     .norm = true,
     .scale = true,
     .interleave = 160},
    {"choice_bias",
     false,
     16,
     64,
     32,
     TYPE_BF16,
     TYPE_BF16,
     TYPE_BF16,
     {SCORE_SIGMOID, 4, .scale = 0.5F},
     {ACTIVATION_SILU},
     .choice_bias = true},
    {"groups",
     true,
     32,
     64,
     32,
     TYPE_Q8_0,
     TYPE_Q8_0,
     TYPE_Q8_0,
     {SCORE_SIGMOID, 5, .groups = 8, .groups_used = 3, .normalize = true, .scale = 2.5F},
     {ACTIVATION_SILU},
     .choice_bias = true},
    {"tied_scores",
     true,
     8,
     64,
     32,
     TYPE_Q4_0,
     TYPE_Q4_0,
     TYPE_Q4_0,
     {SCORE_SOFTMAX, 3, .normalize = true},
     {ACTIVATION_SILU},
     .tied_scores = true},
    {"many",
     false,
     256,
     64,
     32,
     TYPE_IQ4_NL,
     TYPE_IQ4_NL,
     TYPE_Q8_0,
     {SCORE_SOFTMAX, 8, .normalize = true},
     {ACTIVATION_SILU}},
};

static void shuffle(fixture *parts, int *ranks, int count) {
    for (int i = 0; i < count; i++) {
        const int other = (int)random_below(&parts->random, i + 1);
        ranks[i] = other == i ? i : ranks[other];
        ranks[other] = i;
    }
}

static bool groups_tie(const int *ranks, int count, int groups) {
    bool seen[2 * MAX_EXPERTS] = {false};
    for (int group = 0; group < groups; group++) {
        int best = 0, second = 0;
        for (int i = group * count / groups; i < (group + 1) * count / groups; i++) {
            second = MAX(second, MIN(best, ranks[i]));
            best = MAX(best, ranks[i]);
        }
        if (seen[best + second])
            return true;
        seen[best + second] = true;
    }
    return false;
}

/* The experts' ranks are evenly spaced, so that no rounding changes which are chosen. */
static void draw_logits(fixture *parts, const experts_case *details, const float *choice_bias,
                        float *logits) {
    const int count = details->experts;
    int ranks[MAX_EXPERTS];
    do
        shuffle(parts, ranks, count);
    while (groups_tie(ranks, count, details->routing.groups));
    for (int i = 0; i < count; i++) {
        const int rank = details->tied_scores ? ranks[i] / 2 : ranks[i];
        if (details->routing.score == SCORE_SOFTMAX) {
            logits[i] = (float)(rank - count) / (count > 16 ? 8 : 2);
            continue;
        }
        const float score =
            0.25F + 0.5F * (float)rank / (float)count - (choice_bias ? choice_bias[i] : 0);
        logits[i] = logf(score / (1 - score));
    }
}

static void build_variant(fixture *parts, const experts_case *details) {
    const int count = details->experts, width = details->width, hidden = details->hidden;
    experts_op op = {.routing = details->routing, .activation = details->activation};
    if (details->choice_bias)
        op.routing.choice_bias = fixture_vector(parts, count, 0, 0.2F);
    const int input_width = count + 2 * width;
    float *table = fixture_vector(parts, FIXTURE_TOKENS * input_width, 0, sqrtf(3));
    for (int token = 0; token < FIXTURE_TOKENS; token++)
        draw_logits(parts, details, op.routing.choice_bias, table + token * input_width);
    value rest = fixture_embed(parts, table, input_width);
    op.logits = fixture_take(parts, &rest, count);
    op.x = fixture_take(parts, &rest, width);
    if (details->residual)
        op.residual = rest;
    if (details->norm)
        op.norm = fixture_norm(parts, width);

    const int run = details->interleave;
    op.gate = fixture_matrix(parts, details->gate, width, run ? 2 * hidden : hidden, count);
    op.up = run ? matrix_slice(op.gate, run, run, 2 * run)
                : fixture_matrix(parts, details->up, width, hidden, count);
    if (run)
        op.gate = matrix_slice(op.gate, 0, run, 2 * run);
    op.down = fixture_matrix(parts, details->down, hidden, width, count);
    matrix *const matrices[] = {&op.gate, &op.up, &op.down};
    for (size_t i = 0; i < COUNT_OF(matrices); i++) {
        if (details->bias)
            matrices[i]->bias = fixture_vector(parts, count * matrices[i]->rows, 0, 0.7F);
        if (details->scale)
            matrices[i]->scales = fixture_vector(parts, count, 1, 0.4F);
    }
    graph_experts(parts->model, op);
}

static void build_experts(fixture *parts, const op_case *self) {
    build_variant(parts, self->details);
}

/* The gate is a sigmoid: with SiLU, some blocks of 256 peak higher than the tolerance assumes. */
static void build_typed_experts(fixture *parts, const op_case *self) {
    const int size = MAX(type_traits_of(self->type)->block_weights, 64);
    build_variant(parts, &(experts_case){.experts = 4,
                                         .width = size,
                                         .hidden = size,
                                         .gate = self->type,
                                         .up = self->type,
                                         .down = self->type,
                                         .routing = {SCORE_SOFTMAX, 2, .normalize = true},
                                         .activation = {ACTIVATION_SIGMOID}});
}

void add_expert_cases(case_list *cases) {
    /* Four for the gated product, and four for rounding it, since its peaks are twice as high. */
    op_case next = {.script = script_row_counts, .int8_roundings = 8, .float_roundings = 12};
    next.build = build_experts;
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        next.in_sample = variants[i].in_sample;
        next.details = &variants[i];
        case_add(cases, next, "experts/%s", variants[i].name);
    }
    next.build = build_typed_experts;
    next.in_sample = false;
    for (next.type = 0; next.type < TYPE_LIMIT; next.type++)
        if (type_traits_of(next.type))
            case_add(cases, next, "experts/%s", type_traits_of(next.type)->name);
}
