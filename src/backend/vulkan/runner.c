#include "backend/vulkan/runner.h"

#include "backend/vulkan/profile.h"
#include "base/thread.h"
#include "graph/cut.h"

#include <stdlib.h>

enum { LEAST_DEPTH = 256 };

static stoker_status create_pool(gpu_runner *self, slot_kind kind, int count, stoker_error *error) {
    const gpu *hardware = &self->session->hardware;
    item_pool *pool = gpu_runner_pool(self, kind);
    const graph *model = self->model;
    if (kind == SLOT_STATE && self->memory.state)
        TRY(item_pool_add_part(pool, self->memory.state, error));
    for (size_t i = 0; kind != SLOT_STATE && i < model->caches.count; i++)
        if ((model->caches.items[i].window ? POOL_WINDOW : POOL_FULL) == (page_pool)kind)
            TRY(item_pool_add_part(pool, cache_bytes(&model->caches.items[i]), error));
    TRY(item_pool_create(pool, hardware, count, error));
    /* Others could take a card's memory meanwhile, and nobody else gains by its being free. */
    for (int i = 0; hardware->info.kind == DEVICE_DISCRETE_GPU && i < pool->count; i++)
        TRY(item_pool_commit(pool, i, &self->pending, error));
    return STOKER_OK;
}

stoker_status gpu_runner_open(gpu_runner *self, gpu_session *session, const graph *model,
                              const step_limits *limits, const stoker_observer *observer,
                              stoker_error *error) {
    const gpu *hardware = &session->hardware;
    *self = (gpu_runner){.session = session, .model = model, .limits = *limits};
    if (!(self->steps = (kept_step **)calloc(model->nodes.count, sizeof *self->steps)))
        return FAIL_MEMORY(error);
    TRY(gpu_weights_lay_out(&self->weights, model, hardware->info.largest_buffer, error));
    self->memory = plan_memory(model, &self->weights, limits);
    for (scratch_kind kind = 0; kind < SCRATCH_COUNT; kind++)
        if (self->memory.scratch[kind])
            TRY(gpu_buffer_create(hardware, self->memory.scratch[kind], MEMORY_DEVICE,
                                  &self->scratch[kind], error));
    TRY(gpu_buffer_create(hardware, self->memory.inputs.size, MEMORY_INPUT, &self->inputs, error));
    TRY(gpu_buffer_create(hardware, self->memory.results, MEMORY_HOST, &self->results, error));
    if (model->relay_width > 0)
        TRY(gpu_buffer_create(hardware, sizeof(float) * limits->rows * model->relay_width,
                              MEMORY_HOST, &self->relay, error));
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        TRY(create_pool(self, (slot_kind)pool, limits->pages[pool], error));
    TRY(create_pool(self, SLOT_STATE, limits->states, error));
    return gpu_weights_upload(&self->weights, &session->queue, session->pool, observer, error);
}

static void forget_step(gpu_runner *self, kept_step *kept) {
    if (kept->work.timestamps)
        profile_report(&self->session->queue, &kept->work, &kept->shape, self->profiler);
    recording_free(&self->session->queue, &kept->work);
    *kept = (kept_step){0};
}

void gpu_runner_choose(gpu_runner *self, const kernel_choice *choice) {
    for (size_t start = 0; self->steps && start < self->model->nodes.count; start++) {
        for (int i = 0; self->steps[start] && i < KEPT_STEPS; i++)
            forget_step(self, &self->steps[start][i]);
        free(self->steps[start]);
        self->steps[start] = NULL;
    }
    self->choice = *choice;
}

void gpu_runner_close(gpu_runner *self) {
    if (!self->session)
        return;
    const gpu *hardware = &self->session->hardware;
    gpu_runner_choose(self, &(kernel_choice){0});
    for (scratch_kind kind = 0; kind < SCRATCH_COUNT; kind++)
        gpu_buffer_free(hardware, &self->scratch[kind]);
    gpu_buffer_free(hardware, &self->inputs);
    gpu_buffer_free(hardware, &self->results);
    gpu_buffer_free(hardware, &self->transfer);
    gpu_buffer_free(hardware, &self->relay);
    free((void *)self->steps);
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        item_pool_free(&self->pages[pool]);
    item_pool_free(&self->states);
    gpu_weights_free(&self->weights, hardware);
    free(self->pending.commands.items);
    *self = (gpu_runner){0};
}

/* ---- Steps ---- */

static step_shape shape_of(const graph *model, const step *rows) {
    step_shape shape = {rows->row_count, rows->output_count,
                        rows->top_k <= MAX_TOP_K ? rows->top_k : 0, rows->first_node,
                        step_end_node(rows, model)};
    for (const step_sequence *each = rows->sequences; each < rows->sequences + rows->sequence_count;
         each++) {
        sequence_class *own = &shape.classes[each->row_count > SHORT_ROWS];
        own->count++;
        own->most_rows = MAX(own->most_rows, each->row_count);
        own->depth = MAX(own->depth, LEAST_DEPTH);
        while (own->depth < each->position + each->row_count)
            own->depth *= 2;
    }
    return shape;
}

static command_list plan_commands(gpu_runner *self, const step_shape *shape) {
    planner planning = {
        .model = self->model,
        .weights = &self->weights,
        .info = &self->session->hardware.info,
        .choice = &self->choice,
        .memory = &self->memory,
        .scratch = self->scratch,
        .inputs = &self->inputs,
        .results = &self->results,
        .relay = self->relay.start,
        .most_rows = self->limits.rows,
        .pipelines = &self->session->pipelines,
        .shape = *shape,
    };
    plan_step(&planning);
    return planning.list;
}

void gpu_runner_foresee(gpu_runner *self, const step *rows) {
    const step_shape shape = shape_of(self->model, rows);
    free(plan_commands(self, &shape).commands.items);
}

static stoker_status find_step(gpu_runner *self, const step_shape *shape, kept_step **found,
                               stoker_error *error) {
    kept_step **steps = &self->steps[shape->first_node];
    if (!*steps && !(*steps = calloc(KEPT_STEPS, sizeof **steps)))
        return FAIL_MEMORY(error);
    kept_step *oldest = *steps;
    for (*found = *steps; *found < *steps + KEPT_STEPS; ++*found) {
        if (memcmp(&(*found)->shape, shape, sizeof *shape) == 0)
            return STOKER_OK;
        oldest = (*found)->last_use < oldest->last_use ? *found : oldest;
    }
    forget_step(self, *found = oldest);
    command_list list = plan_commands(self, shape);
    const stoker_status status =
        pipeline_set_compile(&self->session->pipelines, self->session->pool, error);
    if (status != STOKER_OK) {
        free(list.commands.items);
        return status;
    }
    TRY(recording_create(&self->session->queue, &list, self->profiler, &oldest->work, error));
    oldest->shape = *shape;
    return STOKER_OK;
}

static stoker_status write_sequence(gpu_runner *self, const step_sequence *sequence, size_t slot,
                                    stoker_error *error) {
    const input_layout *at = &self->memory.inputs;
    const int page_count = DIV_UP(sequence->position + sequence->row_count, PAGE_TOKENS);
    for (page_pool pool = 0; pool < POOL_COUNT; pool++) {
        item_pool *pages = &self->pages[pool];
        struct page_place *table = (struct page_place *)(self->inputs.mapped + at->tables[pool]) +
                                   slot * (size_t)at->table_stride;
        for (int i = 0; pages->count && i < page_count; i++) {
            const int page = sequence->pages[pool][i];
            if (page < 0)
                continue;
            TRY(item_pool_commit(pages, page, &self->pending, error));
            table[i] = pages->places[page];
        }
    }
    if (self->states.count)
        TRY(item_pool_commit(&self->states, sequence->state, &self->pending, error));
    ((struct sequence_info *)(self->inputs.mapped + at->sequences))[slot] = (struct sequence_info){
        self->states.count ? item_pool_start(&self->states, sequence->state) : 0,
        (uint32_t)sequence->first_row, (uint32_t)sequence->row_count, (uint32_t)sequence->position};
    return STOKER_OK;
}

static stoker_status write_inputs(gpu_runner *self, const step *rows, const step_shape *shape,
                                  stoker_error *error) {
    const input_layout *at = &self->memory.inputs;
    memcpy(self->inputs.mapped + at->tokens, rows->tokens,
           (size_t)rows->row_count * sizeof *rows->tokens);
    for (int i = 0; i < rows->output_count; i++)
        ((int32_t *)(self->inputs.mapped + at->output_rows))[i] = step_output_row(rows, i);
    size_t slots[2] = {0, (size_t)shape->classes[0].count};
    for (const step_sequence *each = rows->sequences; each < rows->sequences + rows->sequence_count;
         each++)
        TRY(write_sequence(self, each, slots[each->row_count > SHORT_ROWS]++, error));
    return STOKER_OK;
}

stoker_status gpu_runner_run(gpu_runner *self, const step *rows, step_result *result,
                             stoker_error *error) {
    command_queue *queue = &self->session->queue;
    const step_shape shape = shape_of(self->model, rows);
    kept_step *kept;
    TRY(find_step(self, &shape, &kept, error));
    kept->last_use = ++self->step_count;
    TRY(write_inputs(self, rows, &shape, error));
    float *relayed = (float *)self->relay.mapped;
    if (relayed)
        relayed += relay_pack(self->model, rows, OP_RECEIVE, relayed);
    if (self->pending.commands.count || self->pending.failed)
        TRY(command_queue_run(queue, &self->pending, error));
    TRY(command_queue_submit(queue, &kept->work, error));
    const double submitted = clock_seconds();
    TRY(command_queue_finish(queue, kept->seconds, error));
    kept->seconds = clock_seconds() - submitted;
    if (relayed)
        relay_unpack(self->model, rows, OP_SEND, relayed);
    *result = shape.top_k ? (step_result){.top = (token_logit *)self->results.mapped}
                          : (step_result){.logits = (float *)self->results.mapped};
    return STOKER_OK;
}
