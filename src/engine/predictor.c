#include "engine/predictor.h"

#include <stdlib.h>

typedef struct predicting_runner {
    arena memory;
    const backend *host;
    runner *model, *block;
    backend_options model_options, block_options;
    size_t width;
    int block_vocabulary;
    size_t model_page_bytes; /* as saved; the block's part follows */

    /* The last step: its sequences, the hidden state of each row, and the one before each row. */
    step_sequence *sequences, *block_sequences;
    int sequence_count;
    float *hidden, *before, *spare;
    float *carried; /* from one guess to the next */
} predicting_runner;

/* ---- Loading ---- */

static backend_options options_of_block(const backend_options *options) {
    backend_options own = *options;
    own.limits.outputs = 1;
    own.limits.pages[POOL_WINDOW] = own.limits.states = 0;
    own.memory = 0;
    own.observer = NULL;
    return own;
}

static uint64_t relay_bytes(const graph *model, const step_limits *limits) {
    return sizeof(float) * (uint64_t)limits->rows * (uint64_t)model->relay_width;
}

/* `added` is what the block costs beyond the model. */
static stoker_status check_parts(const predictor_setup *setup, const graph *model,
                                 const backend_options *options, backend_footprint *own,
                                 backend_footprint *added, stoker_error *error) {
    const device *host = &setup->host;
    const backend_options block_options = options_of_block(options);
    TRY(host->backend->check(host, model, options, own, error));
    TRY(host->backend->check(host, setup->block, &block_options, added, error));
    if (!host->backend->save || !own->page[POOL_FULL] || setup->block->window ||
        setup->block->state_floats)
        return FAIL(error, STOKER_UNSUPPORTED, "the block cannot share the model's pages on %s",
                    host->name);
    added->scratch += 3 * relay_bytes(model, &options->limits);
    return STOKER_OK;
}

static stoker_status check(const device *target, const graph *model, const backend_options *options,
                           backend_footprint *footprint, stoker_error *error) {
    backend_footprint added;
    TRY(check_parts(target->context, model, options, footprint, &added, error));
    footprint->weights += added.weights;
    footprint->scratch += added.scratch;
    footprint->page[POOL_FULL] += added.page[POOL_FULL];
    footprint->saved[SLOT_FULL_PAGE] += added.saved[SLOT_FULL_PAGE];
    return STOKER_OK;
}

static void free_runner(runner *loaded) {
    predicting_runner *self = loaded;
    if (self->block)
        self->host->free(self->block);
    if (self->model)
        self->host->free(self->model);
    arena_free(&self->memory);
    free(self);
}

static stoker_status load_parts(predicting_runner *self, const predictor_setup *setup,
                                const graph *model, stoker_error *error) {
    backend_options *options = &self->model_options;
    const step_limits *limits = &options->limits;
    backend_footprint own, added;
    TRY(check_parts(setup, model, options, &own, &added, error));
    self->model_page_bytes = own.saved[SLOT_FULL_PAGE];
    const uint64_t taken =
        added.weights + added.scratch + added.page[POOL_FULL] * (uint64_t)limits->pages[POOL_FULL];
    options->memory -= MIN(taken, options->memory);

    self->sequences = ARENA_NEW(&self->memory, step_sequence, limits->sequences);
    self->block_sequences = ARENA_NEW(&self->memory, step_sequence, limits->sequences);
    self->hidden = arena_alloc(&self->memory, 1, relay_bytes(model, limits));
    self->before = arena_alloc(&self->memory, 1, relay_bytes(model, limits));
    self->spare = arena_alloc(&self->memory, 1, relay_bytes(model, limits));
    self->carried = ARENA_NEW(&self->memory, float, self->width);
    if (self->memory.failed)
        return FAIL_MEMORY(error);
    TRY(self->host->load(&setup->host, model, options, &self->model, error));
    return self->host->load(&setup->host, setup->block, &self->block_options, &self->block, error);
}

static stoker_status load(const device *target, const graph *model, const backend_options *options,
                          runner **loaded, stoker_error *error) {
    const predictor_setup *setup = target->context;
    predicting_runner *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (predicting_runner){
        .host = setup->host.backend,
        .model_options = *options,
        .block_options = options_of_block(options),
        .width = (size_t)model->relay_width,
        .block_vocabulary = setup->block->vocabulary,
    };
    const stoker_status status = load_parts(self, setup, model, error);
    if (status == STOKER_OK)
        *loaded = self;
    else
        free_runner(self);
    return status;
}

/* ---- Running ---- */

/* Where the last step does not have it, as after a prompt from the cache, zeros take its place.
 * That makes one entry of the block's cache inexact, which only drafts depend on. */
static void copy_hidden_before(const predicting_runner *self, uint64_t id, int position,
                               float *out) {
    memset(out, 0, self->width * sizeof *out);
    for (const step_sequence *last = self->sequences; last < self->sequences + self->sequence_count;
         last++) {
        const int row = position - last->position;
        if (last->id == id && row >= 0 && row <= last->row_count)
            memcpy(out,
                   row ? self->hidden + (size_t)(last->first_row + row - 1) * self->width
                       : self->before + (size_t)last->first_row * self->width,
                   self->width * sizeof *out);
    }
}

static step_sequence block_rows(step_sequence rows, int outputs) {
    rows.output_count = outputs;
    rows.pages[POOL_WINDOW] = NULL;
    rows.state = 0;
    return rows;
}

static stoker_status run(runner *loaded, const step *rows, step_result *result,
                         stoker_error *error) {
    predicting_runner *self = loaded;
    float *before = self->spare;
    for (int i = 0; i < rows->sequence_count; i++) {
        const step_sequence *next = &rows->sequences[i];
        copy_hidden_before(self, next->id, next->position,
                           before + (size_t)next->first_row * self->width);
        self->block_sequences[i] = block_rows(*next, 0);
    }
    self->spare = self->before;
    self->before = before;
    self->sequence_count = rows->sequence_count;
    memcpy(self->sequences, rows->sequences,
           (size_t)rows->sequence_count * sizeof *self->sequences);

    step own = *rows;
    own.relay = self->hidden;
    TRY(self->host->run(self->model, &own, result, error));
    for (int i = 0; i < rows->sequence_count; i++) {
        const size_t first = (size_t)rows->sequences[i].first_row * self->width;
        memcpy(before + first + self->width, self->hidden + first,
               (size_t)(rows->sequences[i].row_count - 1) * self->width * sizeof *before);
    }
    own = (step){rows->tokens,          rows->row_count,      0,
                 self->block_sequences, rows->sequence_count, .relay = before};
    return self->host->run(self->block, &own, &(step_result){0}, error);
}

static const float *predict(void *context, const guess_input *input, int ahead, int *vocabulary,
                            bool *typical) {
    device_link *link = context;
    predicting_runner *self = link->device;
    if (!link_works(link))
        return NULL;
    step_sequence row = block_rows(link_rows(link, input->place, 1, 1), 1);
    row.position = input->count - 1 + ahead;
    if (ahead == 0)
        copy_hidden_before(self, row.id, row.position, self->carried);
    const step one = {input->tokens + row.position, 1, 1, &row, 1, .relay = self->carried};
    step_result result = {0};
    link->fault.status = self->host->run(self->block, &one, &result, &link->fault);
    *vocabulary = self->block_vocabulary;
    *typical = true;
    return link_works(link) ? result.logits : NULL;
}

/* ---- Pages and states ---- */

static stoker_status copy_page(runner *loaded, page_pool pool, int from, int to,
                               stoker_error *error) {
    const predicting_runner *self = loaded;
    TRY(self->host->copy_page(self->model, pool, from, to, error));
    return pool == POOL_FULL ? self->host->copy_page(self->block, pool, from, to, error)
                             : STOKER_OK;
}

static stoker_status copy_state(runner *loaded, int from, int to, stoker_error *error) {
    const predicting_runner *self = loaded;
    return self->host->copy_state(self->model, from, to, error);
}

static stoker_status save(runner *loaded, slot_kind kind, int slot, void *bytes,
                          stoker_error *error) {
    const predicting_runner *self = loaded;
    if (kind == SLOT_FULL_PAGE)
        TRY(self->host->save(self->block, kind, slot, (char *)bytes + self->model_page_bytes,
                             error));
    return self->host->save(self->model, kind, slot, bytes, error);
}

static stoker_status restore(runner *loaded, slot_kind kind, int slot, const void *bytes,
                             stoker_error *error) {
    const predicting_runner *self = loaded;
    if (kind == SLOT_FULL_PAGE)
        TRY(self->host->restore(self->block, kind, slot,
                                (const char *)bytes + self->model_page_bytes, error));
    return self->host->restore(self->model, kind, slot, bytes, error);
}

device predicting_device(predictor_setup *setup) {
    setup->table = (backend){
        .name = setup->host.backend->name,
        .check = check,
        .load = load,
        .run = run,
        .copy_page = copy_page,
        .copy_state = copy_state,
        .save = save,
        .restore = restore,
        .free = free_runner,
    };
    device both = setup->host;
    both.backend = &setup->table;
    both.context = setup;
    return both;
}

bool device_predicts(const device *target) {
    return target->backend->run == run;
}

guess_source predictor_source(device_link *link) {
    return (guess_source){link, predict};
}
