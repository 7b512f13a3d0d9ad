/* The f32 interpreter as a device, so that any command can run on the oracle. */
#include "backend/host_slots.h"
#include "base/machine.h"
#include "graph/interpreter.h"

#include <stdlib.h>

typedef struct reference_runner {
    const graph *model;
    interpreter *oracle;
} reference_runner;

static stoker_status probe(const backend_options *options, device_list *devices,
                           stoker_error *error) {
    (void)options;
    const device found = {
        .backend = &reference_backend,
        .name = "reference",
        .description = "the f32 interpreter, slow and exact",
        .features = "plain C",
        .kind = DEVICE_SOFTWARE,
        .memory_total = machine_memory_total(),
        .memory_free = machine_memory_available(),
        .shares_host_memory = true,
    };
    return ARRAY_PUSH(devices, found) ? STOKER_OK : FAIL_MEMORY(error);
}

static stoker_status check(const device *target, const graph *model, const backend_options *options,
                           backend_footprint *footprint, stoker_error *error) {
    (void)target;
    const char *const types[] = {options->key_type, options->value_type, options->requantize};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i] && strcmp(types[i], "f32") != 0)
            return FAIL(error, STOKER_UNSUPPORTED, "the reference device works in f32, not %s",
                        types[i]);
    const step_limits *limits = &options->limits;
    *footprint = (backend_footprint){
        .weights = graph_weight_bytes(model),
        .pageable_weights = graph_weight_bytes(model),
        .scratch = sizeof(float) * (3 * (uint64_t)limits->rows * model->arena_width +
                                    (uint64_t)limits->outputs * model->vocabulary),
        .state = sizeof(float) * model->state_floats,
        .commits_lazily = true,
        .key_type = "f32",
        .value_type = "f32",
        .threads = options->threads ? options->threads : machine_thread_count(),
    };
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        footprint->page[pool] = footprint->saved[pool] =
            sizeof(float) * interpreter_page_floats(model, pool);
    footprint->saved[SLOT_STATE] = footprint->state;
    return STOKER_OK;
}

static stoker_status load(const device *target, const graph *model, const backend_options *options,
                          runner **loaded, stoker_error *error) {
    (void)target;
    reference_runner *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->model = model;
    const stoker_status status =
        interpreter_create(model, &options->limits, options->threads, &self->oracle, error);
    if (status == STOKER_OK)
        *loaded = self;
    else
        free(self);
    return status;
}

static stoker_status run(runner *loaded, const step *rows, step_result *result,
                         stoker_error *error) {
    (void)error;
    reference_runner *self = loaded;
    *result = (step_result){.logits = interpreter_run(self->oracle, rows)};
    return STOKER_OK;
}

static host_slot locate_slot(runner *loaded, slot_kind kind, int slot) {
    const reference_runner *self = loaded;
    if (kind == SLOT_STATE)
        return (host_slot){interpreter_state(self->oracle, slot),
                           sizeof(float) * self->model->state_floats};
    return (host_slot){interpreter_page(self->oracle, (page_pool)kind, slot),
                       sizeof(float) * interpreter_page_floats(self->model, (page_pool)kind)};
}

static void unpack_cache(runner *loaded, int cache, const void *page, float *plain) {
    size_t floats;
    const size_t offset = interpreter_cache(((reference_runner *)loaded)->oracle, cache, &floats);
    memcpy(plain, (const float *)page + offset, floats * sizeof *plain);
}

static void pack_cache(runner *loaded, int cache, const float *plain, void *page) {
    size_t floats;
    const size_t offset = interpreter_cache(((reference_runner *)loaded)->oracle, cache, &floats);
    memcpy((float *)page + offset, plain, floats * sizeof *plain);
}

static void free_runner(runner *loaded) {
    reference_runner *self = loaded;
    if (self)
        interpreter_free(self->oracle);
    free(self);
}

const backend reference_backend = {
    .name = "reference",
    .runs_stages = true,
    .probe = probe,
    .check = check,
    .load = load,
    .run = run,
    HOST_SLOT_FUNCTIONS,
    .unpack_cache = unpack_cache,
    .pack_cache = pack_cache,
    .free = free_runner,
};
