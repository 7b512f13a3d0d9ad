/* The CPU as a back end: its options, and planning a graph's memory. */
#include "backend/cpu/runner.h"
#include "backend/host_slots.h"
#include "base/machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static stoker_status probe(const backend_options *options, device_list *devices,
                           stoker_error *error) {
    cpu_kernels kernels;
    TRY(cpu_kernels_choose(options ? options->isa : NULL, &kernels, error));
    device found = {
        .backend = &cpu_backend,
        .name = "cpu",
        .kind = DEVICE_CPU,
        .memory_total = machine_memory_total(),
        .memory_free = machine_memory_available(),
        .shares_host_memory = true,
    };
    machine_cpu_name(found.description, sizeof found.description);
    snprintf(found.features, sizeof found.features, "%s", kernels.name);
    return ARRAY_PUSH(devices, found) ? STOKER_OK : FAIL_MEMORY(error);
}

/* The cache holds integers. llama.cpp's names stand for the one of the same size. */
static stoker_status cache_bits(const char *type, int usual, int *bits, stoker_error *error) {
    static const struct {
        const char *name;
        int bits;
    } types[] = {{"i16", 16}, {"f16", 16}, {"bf16", 16}, {"i8", 8}, {"q8_0", 8}};
    *bits = type ? -1 : usual;
    for (size_t i = 0; type && i < COUNT_OF(types); i++)
        if (strcasecmp(type, types[i].name) == 0)
            *bits = types[i].bits;
    if (*bits < 0)
        return FAIL(error, STOKER_UNSUPPORTED,
                    "the CPU has no KV cache of type %s: use i16 (or f16, bf16) or i8 (or q8_0)",
                    type);
    return STOKER_OK;
}

static const char *cache_type_name(const cpu_runner *self, bool of_keys) {
    int seen = 0;
    for (size_t i = 0; i < self->model->caches.count; i++)
        seen |= of_keys ? self->caches[i].head.key_bits : self->caches[i].head.value_bits;
    return seen == 8 ? "i8" : seen == (8 | 16) ? "i8+i16" : "i16";
}

/* Lays out everything that a step works in, or only measures it while `self->work` is NULL. */
static void carve_work(cpu_runner *self) {
    const size_t rows = (size_t)self->limits.rows;
    carver area = {self->work};
    self->private = carve(&area, (size_t)self->threads * self->private_bytes);
    self->places = CARVE(&area, row_place, rows);
    self->output_sequences = CARVE(&area, step_sequence, self->limits.sequences);
    for (int i = 0; i < self->turn_table_count; i++)
        self->turn_tables[i].rows =
            CARVE(&area, float, rows * 2 * self->turn_tables[i].form->pairs);
    self->values = CARVE(&area, float, rows * self->model->arena_width);
    self->shared = carve(&area, self->shared_bytes);
    self->logits = CARVE(&area, float, (size_t)self->limits.outputs * self->model->vocabulary);
    self->work_bytes = area.used;
}

static void carve_cache(cpu_runner *self) {
    carver area = {self->cache};
    self->states = CARVE(&area, float, (size_t)self->limits.states * self->model->state_floats);
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        self->pages[pool] = carve(&area, (size_t)self->limits.pages[pool] * self->page_bytes[pool]);
    self->cache_bytes = area.used;
}

/* Decides everything, and takes no large memory. Weights that may stay in the file are resident as
 * far as `room` allows. */
static stoker_status plan(const graph *model, const backend_options *options, uint64_t room,
                          cpu_runner *self, stoker_error *error) {
    *self = (cpu_runner){.model = model, .limits = options->limits};
    if (options->requantize)
        return FAIL(error, STOKER_UNSUPPORTED, "the CPU cannot requantize to %s",
                    options->requantize);
    int key_bits, value_bits;
    TRY(cpu_kernels_choose(options->isa, &self->kernels, error));
    const bool prefers_bytes = self->kernels.has_byte_dot;
    TRY(cache_bits(options->key_type, prefers_bytes ? 0 : 16, &key_bits, error));
    TRY(cache_bits(options->value_type, prefers_bytes ? 8 : 16, &value_bits, error));
    self->threads = options->threads ? options->threads : machine_thread_count();
    self->nodes = ARENA_NEW(&self->memory, node_plan, model->nodes.count);
    self->caches = ARENA_NEW(&self->memory, cache_plan, model->caches.count);
    self->turn_tables = ARENA_NEW(&self->memory, turn_table, model->nodes.count);
    if (self->memory.failed)
        return FAIL_MEMORY(error);
    cpu_plan_caches(self, key_bits, value_bits);
    cpu_plan_weights(self, room);
    cpu_plan_readers(self);
    cpu_plan_handovers(self);
    cpu_plan_nodes(self);
    carve_work(self);
    return STOKER_OK;
}

static stoker_status check(const device *target, const graph *model, const backend_options *options,
                           backend_footprint *footprint, stoker_error *error) {
    (void)target;
    cpu_runner self;
    const stoker_status status = plan(model, options, UINT64_MAX, &self, error);
    if (status == STOKER_OK) {
        *footprint = (backend_footprint){
            .weights = self.weight_bytes,
            .pageable_weights = self.expert_bytes,
            .scratch = self.work_bytes,
            .page = {self.page_bytes[POOL_FULL], self.page_bytes[POOL_WINDOW]},
            .state = model->state_floats * sizeof(float),
            .commits_lazily = true,
            .key_type = cache_type_name(&self, true),
            .value_type = cache_type_name(&self, false),
            .threads = self.threads,
            .saved = {self.page_bytes[POOL_FULL], self.page_bytes[POOL_WINDOW],
                      model->state_floats * sizeof(float)},
        };
    }
    arena_free(&self.memory);
    return status;
}

static void free_runner(runner *loaded) {
    cpu_runner *self = loaded;
    if (!self)
        return;
    thread_pool_free(self->pool);
    pages_free(self->weights, self->weight_bytes);
    pages_free(self->work, self->work_bytes);
    pages_free(self->cache, self->cache_bytes);
    arena_free(&self->memory);
    free(self);
}

static stoker_status take_memory(cpu_runner *self, stoker_error *error) {
    carve_cache(self);
    self->work = pages_alloc(self->work_bytes, true);
    self->cache = pages_alloc(self->cache_bytes, true);
    if (!self->work || !self->cache)
        return FAIL_MEMORY(error);
    carve_work(self);
    carve_cache(self);
    TRY(thread_pool_create(self->threads, &self->pool, error));
    cpu_plan_convolutions(self);
    cpu_balance_keys(self);
    return self->memory.failed ? FAIL_MEMORY(error) : STOKER_OK;
}

/* What the budget leaves for weights. */
static uint64_t weight_room(const backend_options *options, const backend_footprint *costs) {
    uint64_t others = costs->scratch + options->limits.states * costs->state;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        others += options->limits.pages[pool] * costs->page[pool];
    return options->memory ? options->memory - MIN(others, options->memory) : UINT64_MAX;
}

static stoker_status load(const device *target, const graph *model, const backend_options *options,
                          runner **loaded, stoker_error *error) {
    backend_footprint costs;
    TRY(check(target, model, options, &costs, error));
    cpu_runner *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    stoker_status status = plan(model, options, weight_room(options, &costs), self, error);
    if (status == STOKER_OK)
        status = take_memory(self, error);
    if (status == STOKER_OK)
        status = cpu_load_weights(self, options->observer, error);
    if (status != STOKER_OK) {
        free_runner(self);
        return status;
    }
    report(options->observer, STOKER_LOG_INFO, "kernels: %s on %d thread%s", self->kernels.name,
           self->threads, self->threads == 1 ? "" : "s");
    if (self->expert_bytes < costs.pageable_weights)
        report(options->observer, STOKER_LOG_INFO, "%s of experts stay in the file",
               size_text_of(costs.pageable_weights - self->expert_bytes).text);
    *loaded = self;
    return STOKER_OK;
}

static stoker_status run(runner *loaded, const step *rows, step_result *result,
                         stoker_error *error) {
    (void)error;
    cpu_runner *self = loaded;
    cpu_run_step(self, rows);
    *result = (step_result){.logits = self->logits};
    return STOKER_OK;
}

static host_slot locate_slot(runner *loaded, slot_kind kind, int slot) {
    const cpu_runner *self = loaded;
    const size_t floats = self->model->state_floats;
    if (kind == SLOT_STATE)
        return (host_slot){self->states + slot * floats, floats * sizeof(float)};
    return (host_slot){self->pages[kind] + slot * self->page_bytes[kind], self->page_bytes[kind]};
}

const backend cpu_backend = {
    .name = "cpu",
    .runs_stages = true,
    .probe = probe,
    .check = check,
    .load = load,
    .run = run,
    HOST_SLOT_FUNCTIONS,
    .unpack_cache = cpu_unpack_cache,
    .pack_cache = cpu_pack_cache,
    .free = free_runner,
};
