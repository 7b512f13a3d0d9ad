/* Matrix products: projections, heads and experts. */
#include "backend/vulkan/formats.h"
#include "backend/vulkan/plan.h"

#include <math.h>

enum {
    LANE_WEIGHT_WORDS = 36, /* registers that a lane may fill with packed weights */
    MATVEC_SUMS = 32,       /* and with sums */
    MATVEC_LEAST_THREADS = 128,
    PREPARED_MATVEC_TOKENS = 3, /* from here on, quantizing once beats a dispatch less */
};

/* Everything about a product but its weights. */
typedef struct product_job {
    int mode;
    int tokens, items; /* each token has several heads or chosen experts, or one item */
    operand x, residual, result;
    int x_item_stride, result_item_stride;
    const norm *norm;
    const region *norm_weight;
    activation activation;
    const experts_op *experts;
    const region *choice_bias;
    int batch_tokens; /* if set, the choices have been grouped in batches of so many */
    /* What SCRATCH_PREPARED holds by now. */
    int prepared_form, prepared_groups;
} product_job;

static bool has_float_weights(const gpu_matrix *weights) {
    return !type_traits_of(weights->type)->unpack;
}

static const tiling *matmul_tiling(const planner *self, const gpu_matrix *weights) {
    return &self->choice->roles[has_float_weights(weights) ? ROLE_FLOAT_MATMUL : ROLE_MATMUL];
}

static bool leaves_cores_idle(const planner *self, int64_t workgroups) {
    return workgroups < self->choice->cores * 7 / 8;
}

static double product_seconds(const planner *self, const product_job *job,
                              const gpu_matrix *weights) {
    const double uses = (double)job->tokens * job->items,
                 size = (double)weights->rows * weights->columns;
    const double bytes = (double)weights->tiles->size * MIN(uses / weights->count, 1);
    return 1e-9 * (2 * uses * size / self->choice->gflops + bytes / self->choice->gigabytes);
}

static void describe_routing(const experts_op *op, kernel *key) {
    key->EXPERTS = (uint32_t)op->logits.width;
    key->USED = (uint32_t)op->routing.used;
    key->EXPERT_GROUPS = (uint32_t)op->routing.groups;
    key->EXPERT_GROUPS_USED = (uint32_t)op->routing.groups_used;
    key->SIGMOID = op->routing.score == SCORE_SIGMOID;
    key->NORMALIZE = op->routing.normalize;
}

static void describe_product(const product_job *job, const gpu_matrix *weights, kernel *key) {
    format_describe(weights->type, weights->columns, key);
    key->MODE = (uint32_t)job->mode;
    key->ACTIVATION = job->activation.kind;
    key->LIMIT_AFTER = job->activation.limit_after;
    key->USED = job->experts ? (uint32_t)job->experts->routing.used : 0;
}

static bool input_is_aligned(const product_job *job, const gpu_matrix *weights) {
    return is_aligned(job->x) && job->x_item_stride % 4 == 0 && weights->columns % 4 == 0;
}

static void prepare_inputs(planner *self, product_job *job, const gpu_matrix *weights, int form,
                           int shares, int groups) {
    if (job->prepared_form == form && job->prepared_groups == groups)
        return;
    job->prepared_form = form;
    job->prepared_groups = groups;
    kernel key = simple_kernel(self, SHADER_PREPARE, DIV_UP(groups * GROUP_WEIGHTS / 4, 4));
    key.MODE = (uint32_t)form;
    key.COLUMNS = (uint32_t)weights->columns;
    key.PADDED_GROUPS = (uint32_t)groups;
    key.SHARES = (uint32_t)shares;
    key.NORMED = job->norm_weight != NULL;
    key.ALIGNED = input_is_aligned(job, weights);
    const bool own_inputs = job->mode == PRODUCT_HEADS || job->mode == PRODUCT_EXPERTS_DOWN;
    const struct prepare_arguments arguments = {job->x.start,
                                                region_start(job->norm_weight),
                                                scratch_start(self, SCRATCH_PREPARED),
                                                scratch_start(self, SCRATCH_FACTORS),
                                                job->x.stride,
                                                (uint32_t)job->x_item_stride,
                                                job->norm_weight ? job->norm->epsilon : 0};
    self->overlaps = false;
    LAUNCH(self, key, ((grid){own_inputs ? job->items : 1, job->tokens}), arguments, 0);
}

static int first_column(const product_job *job, const gpu_matrix *weights) {
    return weights->first_result / (job->activation.kind != ACTIVATION_NONE ? 2 : 1);
}

/* ---- Few tokens ---- */

/* Small matrices get few rows and many threads to a workgroup, so that every core has work and all
 * of it is requested from memory at once. */
static kernel shape_matvec(const planner *self, const product_job *job, const gpu_matrix *weights,
                           grid *groups) {
    const tiling *form = &self->choice->roles[ROLE_MATVEC];
    int tokens = 1, tiles = form->row_tiles;
    while (!job->experts && tokens < MIN(job->tokens, MAX_MATVEC_TOKENS))
        tokens *= 2;
    const int most_threads = form->subgroups * form->subgroup /
                             (tokens > 2 && form->subgroups * form->subgroup > 256 ? 2 : 1);
    *groups =
        (grid){0, DIV_UP(job->tokens, tokens), job->mode == PRODUCT_EXPERTS_DOWN ? 1 : job->items};
    const int all_tiles = DIV_UP(weights->rows, TILE_ROWS), copies = groups->y * groups->z;
    /* Each result takes a thread, and a float of shared memory for each subgroup. */
    const int most_results =
        MIN(most_threads, (int)sqrt((double)self->info->shared_bytes * form->subgroup / 8));
    while (tiles > 1 &&
           (tiles * format_group_words(weights->type) > LANE_WEIGHT_WORDS * form->depth ||
            tiles * tokens > MATVEC_SUMS || tiles * tokens * TILE_ROWS > most_results ||
            leaves_cores_idle(self, (int64_t)DIV_UP(all_tiles, tiles) * copies)))
        tiles /= 2;
    groups->x = DIV_UP(all_tiles, tiles);

    const int units = DIV_UP(weights->columns, GROUP_WEIGHTS) *
                      (job->mode == PRODUCT_EXPERTS_DOWN ? job->items : 1);
    const int64_t share =
        (int64_t)self->choice->cores * most_threads * form->waves / ((int64_t)groups->x * copies);
    const int fitting = self->info->shared_bytes / 2 /
                        (tokens * tiles * TILE_ROWS * (int)sizeof(float)) * form->subgroup;
    const int wanted =
        (int)MIN(MAX(share, MATVEC_LEAST_THREADS * form->buffers), MIN(most_threads, fitting)) /
        form->subgroup * form->subgroup;
    const int rounds = DIV_UP(units * TILE_ROWS, wanted);
    const int threads = MAX(DIV_UP(units, rounds) * TILE_ROWS, tokens * tiles * TILE_ROWS);

    const bool integers = form->tier == TIER_DOT && !has_float_weights(weights);
    return (kernel){
        .shader = integers ? SHADER_MATVEC_DOT : SHADER_MATVEC,
        .THREADS = (uint32_t)ROUND_UP(threads, form->subgroup),
        .SUBGROUP = (uint32_t)form->subgroup,
        .ROW_TILES = (uint32_t)tiles,
        .TOKEN_TILES = (uint32_t)tokens,
        .PREFETCH = (uint32_t)form->prefetch,
        .PREPARED = integers && job->mode == PRODUCT_DENSE && job->tokens >= PREPARED_MATVEC_TOKENS,
    };
}

static void plan_matvec(planner *self, product_job *job, const gpu_matrix *weights) {
    grid groups;
    kernel key = shape_matvec(self, job, weights, &groups);
    describe_product(job, weights, &key);
    const operand logits = job->experts ? operand_of(self, job->experts->logits) : (operand){0};
    if (job->mode == PRODUCT_EXPERTS_UP)
        describe_routing(job->experts, &key);
    if (key.PREPARED) {
        key.PADDED_GROUPS = (uint32_t)DIV_UP(weights->columns, GROUP_WEIGHTS);
        prepare_inputs(self, job, weights, INPUT_INT8, 1, (int)key.PADDED_GROUPS);
    } else {
        key.NORMED = job->norm_weight != NULL;
        key.ALIGNED = input_is_aligned(job, weights);
    }
    const struct matvec_arguments arguments = {
        .weights = weights->tiles->start,
        .codebook = region_start(weights->codebook),
        .affine = region_start(weights->affine),
        .x = key.PREPARED ? scratch_start(self, SCRATCH_PREPARED) : job->x.start,
        .norm_weight = region_start(job->norm_weight),
        .factors = scratch_start(self, SCRATCH_FACTORS),
        .residual = operand_from(job->residual, first_column(job, weights)).start,
        .result = operand_from(job->result, first_column(job, weights)).start,
        .choices = weights->first_result == 0 ? scratch_start(self, SCRATCH_CHOICES) : 0,
        .logits = logits.start,
        .choice_bias = region_start(job->choice_bias),
        .rows = (uint32_t)weights->rows,
        .tokens = (uint32_t)job->tokens,
        .x_stride =
            job->mode == PRODUCT_EXPERTS_DOWN ? (uint32_t)job->x_item_stride : job->x.stride,
        .residual_stride = job->residual.stride,
        .result_stride = job->result.stride,
        .item_stride = job->experts ? logits.stride : (uint32_t)job->x_item_stride,
        .result_item_stride = (uint32_t)job->result_item_stride,
        .epsilon = job->norm_weight ? job->norm->epsilon : 0,
        .limit = job->activation.limit,
        .route_scale = job->experts ? job->experts->routing.scale : 0,
    };
    LAUNCH(self, key, groups, arguments, product_seconds(self, job, weights));
}

/* ---- Many tokens ---- */

static int input_form(const tiling *form) {
    return form->tier == TIER_PLAIN    ? INPUT_FLOAT
           : form->tier == TIER_MATRIX ? INPUT_HALF
                                       : INPUT_INT8;
}

static int step_groups(const tiling *form) {
    return form->tier == TIER_MATRIX ? form->shares : 1;
}

/* As matmul.comp declares it. */
static bool matmul_fits(const planner *self, const tiling *form) {
    const int inputs = form->buffers * form->token_tiles * form->m *
                       (form->depth * step_groups(form) * input_form(form) | 1);
    const int results = form->subgroups * form->m * (form->row_tiles * form->n / 4 | 1);
    const int operands =
        form->tier >= TIER_MATRIX && !form->direct ? form->subgroups * form->n * 2 : 0;
    return 16 * (MAX(inputs, results) + operands) + 2048 <= self->info->shared_bytes;
}

static int batch_count(const product_job *job, const gpu_matrix *weights) {
    const int choices = job->tokens * job->items;
    return MIN(choices, choices / job->batch_tokens + weights->count);
}

static grid matmul_grid(const product_job *job, const gpu_matrix *weights, const tiling *form) {
    return (grid){job->batch_tokens ? batch_count(job, weights)
                                    : DIV_UP(job->tokens, form->token_tiles * form->m),
                  DIV_UP(weights->rows, form->subgroups * form->row_tiles * form->n),
                  job->experts ? 1 : job->items};
}

static tiling shape_matmul(const planner *self, const product_job *job, const gpu_matrix *weights) {
    tiling form = *matmul_tiling(self, weights);
    const int lane_rows = MAX(form.n * form.shares / form.subgroup, 1);
    while (form.row_tiles > 1 && form.row_tiles * lane_rows * format_group_words(weights->type) >
                                     (form.subgroup >= 32 ? 2 : 1) * LANE_WEIGHT_WORDS)
        form.row_tiles /= 2;
    form.prefetch &= format_group_words(weights->type) <= 16 || form.subgroup >= 32;
    while (form.token_tiles > 1 &&
           form.token_tiles / 2 * form.m >= (job->batch_tokens ? job->batch_tokens : job->tokens))
        form.token_tiles /= 2;
    for (;;) {
        const grid groups = matmul_grid(job, weights, &form);
        const bool idle =
            leaves_cores_idle(self, (int64_t)groups.x * groups.y * groups.z) && !job->experts;
        const bool wide = weights->rows <= form.subgroups * form.row_tiles * form.n / 2;
        if ((idle || wide) && form.row_tiles > 2)
            form.row_tiles /= 2;
        else if ((idle || wide) && form.subgroups > 4)
            form.subgroups /= 2;
        else if (idle && form.token_tiles * form.m > 16 && form.token_tiles > 1)
            form.token_tiles /= 2;
        else
            break;
    }
    while (!matmul_fits(self, &form)) {
        int *halved = form.depth > 1                   ? &form.depth
                      : form.buffers > 1               ? &form.buffers
                      : form.token_tiles * form.m > 64 ? &form.token_tiles
                      : form.subgroups > 1             ? &form.subgroups
                                                       : &form.row_tiles;
        *halved /= 2;
    }
    return form;
}

/* A power of two that brings the weights well inside the range of halves. */
static float half_gain(const gpu_matrix *weights) {
    const float bound = weights->tiles->matrix->bound;
    return weights->type == TYPE_F16 || !isnormal(bound)
               ? 1
               : ldexpf(1, CLAMP(13 - ilogbf(bound), -60, 60));
}

static void plan_matmul(planner *self, product_job *job, const gpu_matrix *weights) {
    static const shader shaders[TIER_COUNT] = {SHADER_MATMUL, SHADER_MATMUL_DOT,
                                               SHADER_MATMUL_MATRIX, SHADER_MATMUL_MATRIX_INT8};
    const tiling form = shape_matmul(self, job, weights);
    const int groups = ROUND_UP(DIV_UP(weights->columns, GROUP_WEIGHTS),
                                matmul_tiling(self, weights)->depth * step_groups(&form));
    prepare_inputs(self, job, weights, input_form(&form), form.shares, groups);

    const operand residual = operand_from(job->residual, first_column(job, weights));
    operand result = operand_from(job->result, first_column(job, weights));
    if (job->experts) /* each choice has a row */
        result.stride = (uint32_t)job->result_item_stride;
    kernel key = tiled_kernel(shaders[form.tier], &form);
    describe_product(job, weights, &key);
    key.PADDED_GROUPS = (uint32_t)groups;
    key.ALIGNED = is_aligned(residual) && is_aligned(result) && job->result_item_stride % 4 == 0 &&
                  weights->rows % 4 == 0;
    const struct matmul_arguments arguments = {
        .weights = weights->tiles->start,
        .codebook = region_start(weights->codebook),
        .affine = region_start(weights->affine),
        .prepared = scratch_start(self, SCRATCH_PREPARED),
        .factors = scratch_start(self, SCRATCH_FACTORS),
        .residual = residual.start,
        .result = result.start,
        .order = scratch_start(self, SCRATCH_ORDER),
        .batches = scratch_start(self, SCRATCH_BATCHES),
        .rows = (uint32_t)weights->rows,
        .tokens = (uint32_t)job->tokens,
        .residual_stride = residual.stride,
        .result_stride = result.stride,
        .result_item_stride = (uint32_t)job->result_item_stride,
        .limit = job->activation.limit,
        .gain = form.tier == TIER_MATRIX ? half_gain(weights) : 1,
    };
    LAUNCH(self, key, matmul_grid(job, weights, &form), arguments,
           product_seconds(self, job, weights));
}

/* ---- Operations ---- */

static void plan_matrices(planner *self, product_job job, const gpu_product *product) {
    const bool many = job.experts ? job.batch_tokens > 0 : job.tokens > MAX_MATVEC_TOKENS;
    for (int i = 0; i < product->count; i++) {
        self->overlaps = i > 0;
        (many ? plan_matmul : plan_matvec)(self, &job, product->matrices[i]);
    }
}

/* A gate whose rows alternate with those of up is applied by the product, and others after it. */
static void plan_product(planner *self, product_job job, const gpu_product *product) {
    const bool alternates = product->matrices[0]->gated;
    if (job.activation.kind == ACTIVATION_NONE || alternates) {
        plan_matrices(self, job, product);
        return;
    }
    const uint32_t width = (uint32_t)product->rows / 2;
    const operand both = {scratch_start(self, SCRATCH_UNGATED), 2 * width * (uint32_t)job.items};
    product_job ungated = job;
    ungated.activation = (activation){0};
    ungated.residual = (operand){0};
    ungated.result = both;
    ungated.result_item_stride = product->rows;
    plan_matrices(self, ungated, product);
    plan_map(self, MAP_GATE, job.activation, job.tokens * job.items,
             (struct map_arguments){.a = both.start,
                                    .b = operand_from(both, (int)width).start,
                                    .a_stride = 2 * width,
                                    .b_stride = 2 * width,
                                    .residual = job.residual.start,
                                    .residual_stride = job.residual.stride,
                                    .result = job.result.start,
                                    .result_stride = width,
                                    .width = width,
                                    .run = 1,
                                    .result_run_stride = 1});
}

void plan_project(planner *self, const node *current, const node_weights *weights) {
    const project_op *op = &current->project;
    plan_product(self,
                 (product_job){.mode = PRODUCT_DENSE,
                               .tokens = self->rows,
                               .items = 1,
                               .x = operand_of(self, op->x),
                               .residual = operand_of(self, op->residual),
                               .result = result_of(self, current),
                               .norm = &op->norm,
                               .norm_weight = weights->norm,
                               .activation = op->activation},
                 &weights->product);
}

void plan_head_project(planner *self, const node *current, const node_weights *weights) {
    const matrix *heads = &current->head_project.weights;
    const product_job job = {.mode = PRODUCT_HEADS,
                             .tokens = self->rows,
                             .items = heads->count,
                             .x = operand_of(self, current->head_project.x),
                             .result = result_of(self, current),
                             .x_item_stride = current->head_project.x.width / heads->count,
                             .result_item_stride = current->width / heads->count};
    plan_matrices(self, job, &weights->product);
    const uint32_t passed = (uint32_t)(job.x_item_stride - heads->columns);
    if (passed == 0)
        return;
    self->overlaps = true;
    plan_map(self, MAP_COMBINE, (activation){0}, self->rows,
             (struct map_arguments){.a = operand_from(job.x, heads->columns).start,
                                    .a_stride = job.x.stride,
                                    .result = operand_from(job.result, heads->rows).start,
                                    .result_stride = job.result.stride,
                                    .width = passed * (uint32_t)heads->count,
                                    .run = passed,
                                    .a_run_stride = (uint32_t)job.x_item_stride,
                                    .result_run_stride = (uint32_t)job.result_item_stride});
}

/* Room for half as many again as an expert gets on average, within what every kernel can take. */
static int expert_batch_tokens(const planner *self, product_job job, const node_weights *weights) {
    const gpu_matrix *down = weights->down.matrices[0];
    job.batch_tokens = 16;
    while (job.batch_tokens < 3 * job.tokens * job.items / (2 * down->count))
        job.batch_tokens *= 2;
    for (int i = 0; i <= weights->product.count; i++) {
        const tiling form = shape_matmul(
            self, &job, i < weights->product.count ? weights->product.matrices[i] : down);
        job.batch_tokens = MIN(job.batch_tokens, form.token_tiles * form.m);
    }
    return job.batch_tokens;
}

static void plan_grouping(planner *self, const product_job *job, const gpu_matrix *down) {
    const operand logits = operand_of(self, job->experts->logits);
    const struct route_arguments arguments = {logits.start,
                                              region_start(job->choice_bias),
                                              scratch_start(self, SCRATCH_CHOICES),
                                              scratch_start(self, SCRATCH_ORDER),
                                              scratch_start(self, SCRATCH_BATCHES),
                                              logits.stride,
                                              (uint32_t)(job->tokens * job->items),
                                              (uint32_t)job->batch_tokens,
                                              (uint32_t)batch_count(job, down),
                                              job->experts->routing.scale};
    kernel key = simple_kernel(self, SHADER_ROUTE, MIN(down->count, 256));
    describe_routing(job->experts, &key);
    LAUNCH(self, key, ((grid){job->tokens}), arguments, 0);
    key = simple_kernel(self, SHADER_GROUP_EXPERTS, 1024);
    key.EXPERTS = (uint32_t)down->count;
    LAUNCH(self, key, ((grid){1}), arguments, 0);
}

void plan_experts(planner *self, const node *current, const node_weights *weights) {
    const experts_op *op = &current->experts;
    const int used = op->routing.used;
    const operand hidden = {scratch_start(self, SCRATCH_HIDDEN), (uint32_t)(used * op->up.rows)};
    product_job up = {.mode = PRODUCT_EXPERTS_UP,
                      .tokens = self->rows,
                      .items = used,
                      .x = operand_of(self, op->x),
                      .result = hidden,
                      .result_item_stride = op->up.rows,
                      .norm = &op->norm,
                      .norm_weight = weights->norm,
                      .activation = op->activation,
                      .experts = op,
                      .choice_bias = weights->vectors[0]};
    /* Until tokens begin to share experts, grouping them saves no reading. */
    if (self->rows > MAX_MATVEC_TOKENS && self->rows * used > op->logits.width) {
        up.batch_tokens = expert_batch_tokens(self, up, weights);
        plan_grouping(self, &up, weights->down.matrices[0]);
    }
    plan_product(self, up, &weights->product);

    const operand residual = operand_of(self, op->residual), result = result_of(self, current);
    product_job down = {.mode = PRODUCT_EXPERTS_DOWN,
                        .tokens = self->rows,
                        .items = used,
                        .x = hidden,
                        .x_item_stride = op->up.rows,
                        .residual = residual,
                        .result = result,
                        .experts = op,
                        .batch_tokens = up.batch_tokens};
    if (!down.batch_tokens) {
        plan_matrices(self, down, &weights->down);
        return;
    }
    down.residual = (operand){0};
    down.result = (operand){scratch_start(self, SCRATCH_EXPERT_RESULTS)};
    down.result_item_stride = current->width;
    plan_matrices(self, down, &weights->down);
    plan_map(self, MAP_SUM_EXPERTS, (activation){0}, self->rows,
             (struct map_arguments){.a = down.result.start,
                                    .a_stride = result.stride,
                                    .choices = scratch_start(self, SCRATCH_CHOICES),
                                    .residual = residual.start,
                                    .residual_stride = residual.stride,
                                    .result = result.start,
                                    .result_stride = result.stride,
                                    .width = result.stride,
                                    .used = (uint32_t)used});
}
