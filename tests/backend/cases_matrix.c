/* Embeddings and matrix products, in every weight type. */
#include "cases.h"

/* An odd number of blocks, or for floats a length that no vector divides. */
static int odd_columns(tensor_type type) {
    const int block = type_traits_of(type)->block_weights;
    return block == 1 ? 75 : block * (block < 128 ? 5 : 3);
}

static void build_embed(fixture *parts, const op_case *self) {
    const tensor *table =
        fixture_tensor(parts, self->type, odd_columns(self->type), FIXTURE_TOKENS, 1, 0.5F);
    graph_embed(parts->model, (embed_op){.table = matrix_of(table), .scale = 2.5F});
}

static void build_product(fixture *parts, const op_case *self) {
    const int columns = odd_columns(self->type);
    graph_project(parts->model,
                  (project_op){.x = fixture_input(parts, columns),
                               .parts = {fixture_matrix(parts, self->type, columns, 67, 1)},
                               .part_count = 1});
}

typedef enum storage {
    SEPARATE,
    STACKED,     /* the parts follow each other in one tensor */
    INTERLEAVED, /* they take turns, 8 rows at a time */
    LOCATED,     /* each has its rows in reverse, behind `locate_row` */
} storage;

typedef struct project_case {
    const char *name;
    bool in_sample;
    int columns;
    struct {
        tensor_type type;
        int rows;
    } parts[MAX_PROJECT_PARTS];
    storage storage;
    bool norm, residual, bias, scale;
    activation activation;
} project_case;

static const project_case projections[] = {
    {"one_row", true, 64, {{TYPE_F32, 1}}},
    {"one_block", false, 32, {{TYPE_Q4_0, 7}}, .bias = true},
    {"long_rows", false, 8960, {{TYPE_Q4_K, 48}}, .residual = true},
    {"long_odd_rows", false, 2880, {{TYPE_Q5_0, 40}}, .norm = true},
    {"many_rows", false, 256, {{TYPE_Q6_K, 1543}}, .norm = true},
    {"whole_tiles", true, 512, {{TYPE_Q8_0, 256}}, .norm = true, .residual = true},
    {"qkv_q8_q6", true, 256, {{TYPE_Q8_0, 128}, {TYPE_Q6_K, 64}, {TYPE_Q8_0, 64}}, .norm = true},
    {"qkv_k_quants", true, 512, {{TYPE_Q4_K, 96}, {TYPE_Q5_K, 32}, {TYPE_Q6_K, 32}}, .bias = true},
    {"qkv_one_type", false, 256, {{TYPE_Q4_K, 50}, {TYPE_Q4_K, 9}, {TYPE_Q4_K, 21}}, .scale = true},
    {"six_parts",
     true,
     256,
     {{TYPE_IQ4_XS, 33},
      {TYPE_F32, 3},
      {TYPE_Q5_1, 16},
      {TYPE_BF16, 1},
      {TYPE_MXFP4, 20},
      {TYPE_Q2_K, 17}},
     .norm = true,
     .residual = true,
     .bias = true,
     .scale = true},
    {"stacked", true, 96, {{TYPE_Q4_1, 40}, {TYPE_Q4_1, 13}, {TYPE_Q4_1, 13}}, STACKED},
    {"interleaved", true, 256, {{TYPE_Q3_K, 40}, {TYPE_Q3_K, 40}}, INTERLEAVED, .bias = true},
    {"located", true, 64, {{TYPE_F16, 35}, {TYPE_Q8_0, 35}}, LOCATED},
    {"silu",
     true,
     256,
     {{TYPE_Q4_K, 96}, {TYPE_Q4_K, 96}},
     .norm = true,
     .activation = {ACTIVATION_SILU}},
    {"gelu_mixed",
     true,
     256,
     {{TYPE_Q6_K, 75}, {TYPE_Q8_0, 75}},
     .residual = true,
     .scale = true,
     .activation = {ACTIVATION_GELU}},
    {"silu_stacked",
     false,
     128,
     {{TYPE_BF16, 72}, {TYPE_BF16, 72}},
     STACKED,
     .activation = {ACTIVATION_SILU, 0.8F, true}},
    {"swish_plus_one",
     false,
     96,
     {{TYPE_MXFP4, 64}, {TYPE_MXFP4, 64}},
     INTERLEAVED,
     .bias = true,
     .activation = {ACTIVATION_SWISH_PLUS_ONE, 1.5F}},
    {"sigmoid", false, 64, {{TYPE_F16, 64}, {TYPE_Q4_0, 64}}, .activation = {ACTIVATION_SIGMOID}},
    {"identity", false, 64, {{TYPE_Q4_0, 64}, {TYPE_F32, 64}}, .activation = {ACTIVATION_IDENTITY}},
};

static const uint8_t *locate_in_reverse(const tensor *self, int64_t row) {
    return (const uint8_t *)self->origin + (tensor_row_count(self) - 1 - row) * self->row_bytes;
}

static matrix located_matrix(fixture *parts, tensor_type type, int columns, int rows) {
    tensor *source = fixture_tensor(parts, type, columns, rows, 1, 0.1F);
    source->origin = source->data;
    source->data = NULL;
    source->locate_row = locate_in_reverse;
    return matrix_of(source);
}

static void build_project(fixture *parts, const op_case *self) {
    const project_case *details = self->details;
    const int columns = details->columns;
    project_op op = {.activation = details->activation};
    int total = 0;
    while (op.part_count < MAX_PROJECT_PARTS && details->parts[op.part_count].rows > 0)
        total += details->parts[op.part_count++].rows;
    const matrix whole = fixture_matrix(parts, details->parts[0].type, columns, total, 1);
    for (int i = 0, first = 0; i < op.part_count; first += details->parts[i++].rows) {
        const tensor_type type = details->parts[i].type;
        const int rows = details->parts[i].rows;
        if (details->storage == STACKED)
            op.parts[i] = matrix_slice(whole, first, rows, total);
        else if (details->storage == INTERLEAVED)
            op.parts[i] = matrix_slice(whole, 8 * i, 8, 8 * op.part_count);
        else if (details->storage == LOCATED)
            op.parts[i] = located_matrix(parts, type, columns, rows);
        else
            op.parts[i] = fixture_matrix(parts, type, columns, rows, 1);
        if (details->bias && i != 2)
            op.parts[i].bias = fixture_vector(parts, rows, 0, 1);
        if (details->scale && i != 1)
            op.parts[i].scales = fixture_vector(parts, 1, 1.5F, 0.25F);
    }
    const int width = details->activation.kind ? total / 2 : total;
    value rest = fixture_input(parts, width + columns);
    const value residual = fixture_take(parts, &rest, width);
    op.x = rest;
    if (details->residual)
        op.residual = residual;
    if (details->norm)
        op.norm = fixture_norm(parts, columns);
    graph_project(parts->model, op);
}

/* The embedding and the output share a tensor. */
static void build_tied(fixture *parts, const op_case *self) {
    const matrix table = fixture_matrix(parts, self->type, 256, FIXTURE_TOKENS, 1);
    const value x = graph_embed(parts->model, (embed_op){.table = table, .scale = 16});
    graph_project(
        parts->model,
        (project_op){.x = x, .norm = fixture_norm(parts, 256), .parts = {table}, .part_count = 1});
}

static void build_vocabulary(fixture *parts, const op_case *self) {
    graph_project(parts->model,
                  (project_op){.x = fixture_input(parts, 64),
                               .parts = {fixture_matrix(parts, self->type, 64, 5003, 1)},
                               .part_count = 1});
}

typedef struct head_case {
    const char *name;
    tensor_type type;
    int heads, columns, rows, passed;
    int period; /* if set, the rows are the last of this many that each head stores */
} head_case;

static const head_case head_projections[] = {
    {"absorb", TYPE_Q8_0, 4, 128, 160, 64},
    {"expand", TYPE_Q4_K, 3, 512, 40},
    {"odd", TYPE_F16, 5, 24, 19, 3},
    {"sliced", TYPE_Q5_0, 2, 64, 24, .period = 56},
};

static void build_head_project(fixture *parts, const op_case *self) {
    const head_case *details = self->details;
    const int stored = MAX(details->period, details->rows);
    matrix weights = fixture_matrix(parts, details->type, details->columns, stored, details->heads);
    if (details->period) {
        weights = matrix_slice(weights, stored - details->rows, details->rows, stored);
        weights.scales = fixture_vector(parts, details->heads, 1, 0.5F);
        weights.bias = fixture_vector(parts, details->heads * details->rows, 0, 1);
    }
    const value x = fixture_input(parts, details->heads * (details->columns + details->passed));
    graph_head_project(parts->model, (head_project_op){x, weights});
}

static void add_type_cases(case_list *cases, tensor_type type, const char *name) {
    const op_case typed = {.script = script_row_counts, .type = type};
    op_case embed = typed, product = typed, tied = typed;
    embed.build = build_embed;
    embed.float_roundings = 2;
    embed.in_sample = type == TYPE_Q6_K || type == TYPE_BF16;
    case_add(cases, embed, "embed/%s", name);
    product.build = build_product;
    product.int8_roundings = 1;
    product.float_roundings = 2;
    product.in_sample = true;
    case_add(cases, product, "product/%s", name);
    tied.build = build_tied;
    tied.int8_roundings = 1;
    tied.float_roundings = 4;
    tied.in_sample = type == TYPE_Q4_K;
    case_add(cases, tied, "tied/%s", name);
}

void add_matrix_cases(case_list *cases) {
    for (tensor_type type = 0; type < TYPE_LIMIT; type++)
        if (type_traits_of(type))
            add_type_cases(cases, type, type_traits_of(type)->name);
    for (size_t i = 0; i < COUNT_OF(projections); i++) {
        /* A gate passes on the errors of both products, the first about twice. */
        const int products = projections[i].activation.kind ? 4 : 1;
        case_add(cases,
                 (op_case){.in_sample = projections[i].in_sample,
                           .build = build_project,
                           .script = script_row_counts,
                           .int8_roundings = products,
                           .float_roundings = 3 * products,
                           .details = &projections[i]},
                 "project/%s", projections[i].name);
    }
    op_case next = {.in_sample = true, .int8_roundings = 1, .float_roundings = 2};
    next.build = build_head_project;
    next.script = script_row_counts;
    for (size_t i = 0; i < COUNT_OF(head_projections); i++) {
        next.details = &head_projections[i];
        case_add(cases, next, "head_project/%s", head_projections[i].name);
    }
    next.build = build_vocabulary;
    next.script = script_top_k;
    next.type = TYPE_Q8_0;
    case_add(cases, next, "top_k");
}
