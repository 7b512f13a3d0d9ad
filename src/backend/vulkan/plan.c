/* Memory, the order of a step, and the small operations. */
#include "backend/vulkan/plan.h"

#include "backend/vulkan/formats.h"

#include <assert.h>

static_assert(PAGE_POSITIONS == PAGE_TOKENS && GATE_NONE == ACTIVATION_NONE &&
                  GATE_SILU == ACTIVATION_SILU && GATE_GELU == ACTIVATION_GELU &&
                  GATE_SIGMOID == ACTIVATION_SIGMOID &&
                  GATE_SWISH_PLUS_ONE == ACTIVATION_SWISH_PLUS_ONE,
              "the shaders repeat these numbers");
static_assert(sizeof(struct matvec_arguments) <= ARGUMENT_BYTES &&
                  sizeof(struct attention_arguments) <= ARGUMENT_BYTES,
              "arguments must fit the push constants");

enum {
    TOP_K_SLICE = TOP_K_THREADS * TOP_K_ITEMS,
    MOST_PARTIAL_BYTES = 32 << 20,
    WARMED_BYTES_PER_CORE = 100 << 10, /* what it reads in a few microseconds */
};

static const double launch_seconds = 3e-6;

/* ---- Memory ---- */

static void need(memory_plan *plan, scratch_kind kind, uint64_t count, uint64_t size) {
    plan->scratch[kind] = MAX(plan->scratch[kind], count * size);
}

static void need_inputs(memory_plan *plan, uint64_t count, int columns) {
    need(plan, SCRATCH_PREPARED, count,
         sizeof(float) * ROUND_UP((uint64_t)columns, MAX_STAGE_GROUPS * GROUP_WEIGHTS));
    need(plan, SCRATCH_FACTORS, count, sizeof(float));
}

static void need_experts(memory_plan *plan, const experts_op *op, const node_weights *weights,
                         uint64_t rows) {
    const uint64_t choices = rows * (uint64_t)op->routing.used;
    need_inputs(plan, rows, op->x.width);
    need_inputs(plan, choices, op->up.rows);
    if (weights->product.count > 1)
        need(plan, SCRATCH_UNGATED, choices, 2 * sizeof(float) * op->up.rows);
    need(plan, SCRATCH_HIDDEN, choices, sizeof(float) * op->up.rows);
    need(plan, SCRATCH_EXPERT_RESULTS, choices, sizeof(float) * op->down.rows);
    need(plan, SCRATCH_CHOICES, choices, sizeof(struct expert_choice));
    need(plan, SCRATCH_ORDER, choices, sizeof(uint32_t));
    need(plan, SCRATCH_BATCHES, choices, sizeof(struct expert_batch));
}

static input_layout lay_out_inputs(const step_limits *limits) {
    input_layout at = {.table_stride = DIV_UP(limits->context, PAGE_TOKENS)};
    at.size = ROUND_UP((size_t)limits->sequences * sizeof(struct sequence_info), 16);
    for (page_pool pool = 0; pool < POOL_COUNT; pool++) {
        at.tables[pool] = at.size;
        at.size += (size_t)limits->sequences * (size_t)at.table_stride * sizeof(struct page_place);
    }
    at.tokens = at.size;
    at.output_rows = at.tokens + (size_t)limits->rows * sizeof(int32_t);
    at.size = at.output_rows + (size_t)limits->outputs * sizeof(int32_t);
    return at;
}

static uint64_t candidate_bytes(const graph *model, int outputs) {
    return (uint64_t)outputs * (uint64_t)DIV_UP(model->vocabulary, TOP_K_SLICE) * MAX_TOP_K *
           sizeof(token_logit);
}

memory_plan plan_memory(const graph *model, const gpu_weights *weights, const step_limits *limits) {
    memory_plan plan = {.state = model->state_floats * sizeof(float),
                        .inputs = lay_out_inputs(limits)};
    need(&plan, SCRATCH_VALUES, (uint64_t)limits->rows, model->arena_width * sizeof(float));
    need(&plan, SCRATCH_LOGITS, (uint64_t)limits->outputs,
         (uint64_t)model->vocabulary * sizeof(float));
    need(&plan, SCRATCH_CANDIDATES, 2, candidate_bytes(model, limits->outputs));
    plan.results = MAX(plan.scratch[SCRATCH_LOGITS],
                       (uint64_t)limits->outputs * MAX_TOP_K * sizeof(token_logit));
    for (size_t i = 0; i < model->nodes.count; i++) {
        const node *current = &model->nodes.items[i];
        const uint64_t rows =
            (uint64_t)(current->output_rows_only ? limits->outputs : limits->rows);
        if (current->kind == OP_PROJECT) {
            need_inputs(&plan, rows, current->project.x.width);
            if (current->project.activation.kind != ACTIVATION_NONE &&
                !weights->nodes[i].product.matrices[0]->gated)
                need(&plan, SCRATCH_UNGATED, rows, 2 * sizeof(float) * current->width);
        } else if (current->kind == OP_HEAD_PROJECT) {
            need_inputs(&plan, rows * (uint64_t)current->head_project.weights.count,
                        current->head_project.weights.columns);
        } else if (current->kind == OP_EXPERTS) {
            need_experts(&plan, &current->experts, &weights->nodes[i], rows);
        } else if (current->kind == OP_ATTENTION) {
            need(&plan, SCRATCH_PARTIALS, 1,
                 MIN(MAX(8 * rows, 256) * sizeof(float) * current->width, MOST_PARTIAL_BYTES));
        }
    }
    for (const kv_cache *cache = model->caches.items;
         cache < model->caches.items + model->caches.count; cache++)
        plan.page[cache->window ? POOL_WINDOW : POOL_FULL] += cache_bytes(cache);
    return plan;
}

/* ---- Helpers ---- */

operand result_of(const planner *self, const node *current) {
    const bool is_last = current == &self->model->nodes.items[self->model->nodes.count - 1];
    return (operand){is_last ? scratch_start(self, SCRATCH_LOGITS)
                             : scratch_start(self, SCRATCH_VALUES) +
                                   current->arena_offset * self->most_rows * sizeof(float),
                     (uint32_t)current->width};
}

operand operand_of(const planner *self, value input) {
    return input.width
               ? operand_from(result_of(self, &self->model->nodes.items[input.node]), input.offset)
               : (operand){0};
}

kernel simple_kernel(const planner *self, shader which, int threads) {
    const int subgroup = self->choice->roles[ROLE_MATVEC].subgroup;
    const int most = MIN(self->info->most_threads, self->info->most_subgroups * subgroup);
    return (kernel){.shader = which,
                    .SUBGROUP = (uint32_t)subgroup,
                    .THREADS = (uint32_t)MIN(ROUND_UP(threads, subgroup), most),
                    .TILE_M = 4,
                    .TILE_N = (uint32_t)subgroup,
                    .SHARES = 1};
}

kernel tiled_kernel(shader which, const tiling *form) {
    return (kernel){
        .shader = which,
        .THREADS = (uint32_t)(form->subgroups * form->subgroup),
        .SUBGROUP = (uint32_t)form->subgroup,
        .TILE_M = (uint32_t)form->m,
        .TILE_N = (uint32_t)form->n,
        .TILE_K = (uint32_t)form->k,
        .SHARES = (uint32_t)form->shares,
        .DIRECT = (uint32_t)form->direct,
        .ROW_TILES = (uint32_t)form->row_tiles,
        .TOKEN_TILES = (uint32_t)form->token_tiles,
        .DEPTH = (uint32_t)form->depth,
        .BUFFERS = (uint32_t)form->buffers,
        .PREFETCH = (uint32_t)form->prefetch,
    };
}

void launch(planner *self, const kernel *key, grid groups, const void *arguments, size_t size,
            double seconds) {
    command added = {.pipeline = pipeline_set_add(self->pipelines, key),
                     .groups = groups,
                     .overlaps = self->overlaps,
                     .seconds = seconds + launch_seconds};
    memcpy(added.arguments, arguments, size);
    self->list.failed |= added.pipeline < 0;
    command_add(&self->list, &added);
    self->overlaps = false;
}

void plan_map(planner *self, int mode, activation form, int rows, struct map_arguments arguments) {
    kernel key = simple_kernel(self, SHADER_MAP, 256);
    key.MODE = (uint32_t)mode;
    key.ACTIVATION = form.kind;
    key.LIMIT_AFTER = form.limit_after;
    arguments.limit = form.limit;
    arguments.run = arguments.run ? arguments.run : arguments.width;
    arguments.a_scale = arguments.a_scale != 0 ? arguments.a_scale : 1;
    LAUNCH(self, key, ((grid){(int)DIV_UP(arguments.width, key.THREADS), rows}), arguments, 0);
}

void plan_warming(planner *self) {
    const kernel key = simple_kernel(self, SHADER_WARM, 256);
    uint64_t left = (uint64_t)self->choice->cores * WARMED_BYTES_PER_CORE;
    for (size_t i = self->node_index + 1; left > 0 && i < self->model->nodes.count; i++) {
        const op_kind kind = self->model->nodes.items[i].kind;
        if (kind == OP_EXPERTS || kind == OP_ATTENTION)
            return;
        if (kind != OP_PROJECT)
            continue;
        const region *tiles = self->weights->nodes[i].product.matrices[0]->tiles;
        const struct warm_arguments arguments = {tiles->start,
                                                 (uint32_t)(MIN(tiles->size, left) / WARMED_BYTES)};
        left -= MIN(tiles->size, left);
        self->overlaps = true;
        LAUNCH(self, key, ((grid){self->choice->cores}), arguments, 0);
    }
}

/* ---- Operations ---- */

static void plan_embed(planner *self, const node *current, const node_weights *weights) {
    const matrix *table = &current->embed.table;
    const operand result = result_of(self, current);
    kernel key = simple_kernel(self, SHADER_EMBED, 64);
    format_describe(table->source->type, table->columns, &key);
    key.ALIGNED = is_aligned(result);
    for (int i = 0; i < weights->product.count; i++) {
        const gpu_matrix *piece = weights->product.matrices[i];
        const struct embed_arguments arguments = {
            .weights = piece->tiles->start,
            .codebook = region_start(piece->codebook),
            .tokens = self->inputs->start + self->memory->inputs.tokens,
            .result = result.start,
            .first_token = (uint32_t)piece->first_row,
            .token_count = (uint32_t)piece->rows,
            .scale = current->embed.scale * (table->scales ? table->scales[0] : 1),
        };
        LAUNCH(self, key,
               ((grid){DIV_UP(table->columns, GROUP_WEIGHTS * (int)key.THREADS), self->rows}),
               arguments, 0);
    }
}

static void plan_norm(planner *self, const node *current, const node_weights *weights) {
    const norm_op *op = &current->norm;
    const operand x = operand_of(self, op->x), residual = operand_of(self, op->residual),
                  result = result_of(self, current);
    kernel key = simple_kernel(self, SHADER_NORM, DIV_UP(op->norm.width, 4));
    key.ALIGNED = is_aligned(x) && is_aligned(residual) && op->norm.width % 4 == 0;
    const struct norm_arguments arguments = {x.start,          weights->norm->start,
                                             residual.start,   result.start,
                                             x.stride,         residual.stride,
                                             result.stride,    (uint32_t)op->norm.width,
                                             op->norm.epsilon, op->scale};
    LAUNCH(self, key, ((grid){op->x.width / op->norm.width, self->rows}), arguments, 0);
}

static void plan_elementwise(planner *self, const node *current) {
    const value *inputs[MAX_NODE_INPUTS];
    const int count = node_inputs(current, inputs);
    const operand a = operand_of(self, *inputs[0]), result = result_of(self, current);
    const operand b = count > 1 ? operand_of(self, *inputs[1]) : (operand){0};
    struct map_arguments arguments = {.a = a.start,
                                      .a_stride = a.stride,
                                      .b = b.start,
                                      .b_stride = b.stride,
                                      .result = result.start,
                                      .result_stride = result.stride,
                                      .width = (uint32_t)current->width};
    activation form = {0};
    if (current->kind == OP_GATE) {
        form = current->gate.activation;
        arguments.run = arguments.result_run_stride =
            (uint32_t)(current->width / current->gate.gate.width);
    } else if (current->kind == OP_COMBINE) {
        form.limit = current->combine.cap;
        arguments.a_scale = current->combine.a_scale;
        arguments.b_scale = current->combine.b_scale;
    } else {
        arguments.row_numbers = self->inputs->start + self->memory->inputs.output_rows;
    }
    plan_map(self,
             current->kind == OP_GATE     ? MAP_GATE
             : current->kind == OP_SELECT ? MAP_SELECT
                                          : MAP_COMBINE,
             form, self->rows, arguments);
}

static int sequence_count(const planner *self) {
    return self->shape.classes[0].count + self->shape.classes[1].count;
}

static void plan_convolve(planner *self, const node *current, const node_weights *weights) {
    const convolve_op *op = &current->convolve;
    const operand x = operand_of(self, op->x);
    kernel key = simple_kernel(self, SHADER_CONVOLVE, 128);
    key.TAPS = (uint32_t)op->taps;
    key.ACTIVATION = op->silu ? ACTIVATION_SILU : ACTIVATION_NONE;
    const struct convolve_arguments arguments = {self->inputs->start +
                                                     self->memory->inputs.sequences,
                                                 x.start,
                                                 weights->vectors[0]->start,
                                                 result_of(self, current).start,
                                                 x.stride,
                                                 (uint32_t)current->width,
                                                 (uint32_t)op->state_offset};
    const int most_rows = MAX(self->shape.classes[0].most_rows, self->shape.classes[1].most_rows);
    LAUNCH(self, key,
           ((grid){DIV_UP(current->width, (int)key.THREADS), DIV_UP(most_rows, CONVOLVE_ROWS),
                   sequence_count(self)}),
           arguments, 0);
}

static void plan_delta(planner *self, const node *current, const node_weights *weights) {
    const delta_op *op = &current->delta;
    const operand q = operand_of(self, op->q), k = operand_of(self, op->k),
                  v = operand_of(self, op->v);
    const operand decay = operand_of(self, op->decay), beta = operand_of(self, op->beta);
    kernel key = simple_kernel(self, SHADER_DELTA, 128);
    key.KEY_SIZE = (uint32_t)op->key_size;
    key.VALUE_SIZE = (uint32_t)op->value_size;
    key.CHANNEL_DECAY = op->decay.width != op->value_heads;
    key.SIGMOID = op->decay_kind == DECAY_SIGMOID;
    key.ALIGNED = is_aligned(q) && is_aligned(k) && op->key_size % 4 == 0;
    key.DEPTH =
        MIN(key.THREADS / 8, 2048 / ROUND_UP(key.KEY_SIZE, 32)); /* 24 KiB of shared memory */
    const struct delta_arguments arguments = {self->inputs->start + self->memory->inputs.sequences,
                                              q.start,
                                              k.start,
                                              v.start,
                                              decay.start,
                                              beta.start,
                                              weights->vectors[0]->start,
                                              weights->vectors[1]->start,
                                              result_of(self, current).start,
                                              q.stride,
                                              k.stride,
                                              v.stride,
                                              decay.stride,
                                              beta.stride,
                                              (uint32_t)op->key_heads,
                                              (uint32_t)op->state_offset,
                                              op->epsilon,
                                              op->decay_floor};
    /* It runs at a small share of the speed of a product. */
    const double seconds =
        100.0 * self->rows * op->v.width * op->key_size / (1e9 * self->choice->gflops);
    LAUNCH(self, key,
           ((grid){DIV_UP(op->value_size, (int)key.THREADS / 8), op->value_heads,
                   sequence_count(self)}),
           arguments, seconds);
}

static void plan_relay(planner *self, const node *current, const node_weights *weights) {
    (void)weights;
    const bool sends = current->kind == OP_SEND;
    const uint32_t width = (uint32_t)(sends ? current->relay.x.width : current->width);
    const operand relayed = {self->relay, width};
    const operand from = sends ? operand_of(self, current->relay.x) : relayed;
    const operand to = sends ? relayed : result_of(self, current);
    self->relay += sizeof(float) * (size_t)self->rows * width;
    self->overlaps = !sends && self->list.commands.count > 0 && current[-1].kind == OP_RECEIVE;
    plan_map(self, MAP_COMBINE, (activation){0}, self->rows,
             (struct map_arguments){.a = from.start,
                                    .a_stride = from.stride,
                                    .result = to.start,
                                    .result_stride = to.stride,
                                    .width = width});
}

static void plan_results(planner *self) {
    const int outputs = self->shape.outputs, k = self->shape.top_k;
    if (k == TOP_K_NOTHING)
        return;
    if (k == 0) {
        command_copy(&self->list, &self->scratch[SCRATCH_LOGITS], 0, self->results, 0,
                     (uint64_t)outputs * self->model->vocabulary * sizeof(float));
        return;
    }
    kernel key = simple_kernel(self, SHADER_TOP_K, TOP_K_THREADS);
    struct top_k_arguments arguments = {scratch_start(self, SCRATCH_LOGITS), 0,
                                        (uint32_t)self->model->vocabulary, (uint32_t)k};
    for (int round = 0, slices = 0; slices != 1; round++) {
        slices = (int)DIV_UP(arguments.count, TOP_K_SLICE);
        key.PREPARED = round > 0;
        arguments.result = slices == 1 ? self->results->start
                                       : scratch_start(self, SCRATCH_CANDIDATES) +
                                             round % 2 * candidate_bytes(self->model, outputs);
        LAUNCH(self, key, ((grid){slices, outputs}), arguments, 0);
        arguments.candidates = arguments.result;
        arguments.count = (uint32_t)(slices * k);
    }
}

void plan_step(planner *self) {
    static void (*const planners[OP_SELECT + 1])(planner *, const node *, const node_weights *) = {
        [OP_EMBED] = plan_embed,         [OP_NORM] = plan_norm,
        [OP_PROJECT] = plan_project,     [OP_HEAD_PROJECT] = plan_head_project,
        [OP_ATTENTION] = plan_attention, [OP_EXPERTS] = plan_experts,
        [OP_CONVOLVE] = plan_convolve,   [OP_DELTA] = plan_delta,
        [OP_RECEIVE] = plan_relay,       [OP_SEND] = plan_relay,
    };
    for (int i = self->shape.first_node; i < self->shape.end_node; i++) {
        const node *current = &self->model->nodes.items[i];
        self->node_index = i;
        self->rows = current->output_rows_only ? self->shape.outputs : self->shape.rows;
        if (self->rows == 0)
            return;
        if (planners[current->kind])
            planners[current->kind](self, current, &self->weights->nodes[i]);
        else
            plan_elementwise(self, current);
    }
    if (self->model->vocabulary > 0 && (size_t)self->shape.end_node == self->model->nodes.count)
        plan_results(self);
}
