/* The Vulkan back end's entry points. */
#include "backend/vulkan/slots.h"
#include "backend/vulkan/tuning.h"
#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>

/* The largest that the shaders' shared memory, 32-bit offsets and grids hold on any device. */
enum { MAX_HEAD = 768, MAX_EXPERTS = 1024, MAX_GRID = 65535, MAX_SCRATCH_BYTES = INT32_MAX };

typedef struct vulkan_runner {
    gpu_session session;
    gpu_runner loaded;
    stoker_observer observer;
} vulkan_runner;

static void describe_features(const gpu_info *info, buffer *out) {
    const matrix_shapes *lists[] = {&info->half_shapes, &info->int8_shapes};
    for (int list = 0; list < 2; list++)
        for (int i = 0; i < lists[list]->count; i++) {
            const matrix_shape *shape = &lists[list]->items[i];
            buffer_printf(out, "%s %dx%dx%d%s",
                          i > 0  ? ""
                          : list ? "int8 matrices"
                                 : "f16 matrices",
                          shape->m, shape->n, shape->k, i + 1 == lists[list]->count ? ", " : "");
        }
    if (info->half_shapes.count + info->int8_shapes.count == 0)
        buffer_append_string(out, info->hides_matrices
                                      ? "no matrices (this build lacks their shaders), "
                                      : "no matrices, ");
    buffer_append_string(out, info->has_dot ? "integer dot products, plain" : "plain");
}

static stoker_status vulkan_probe(const backend_options *options, device_list *devices,
                                  stoker_error *error) {
    (void)options;
    gpu_info gpus[MAX_GPUS];
    int count, usable = 0;
    TRY(gpu_list(gpus, &count, error));
    for (int i = 0; i < count; i++) {
        const gpu_info *info = &gpus[i];
        if (info->lacks)
            continue;
        device found = {.backend = &vulkan_backend,
                        .kind = info->kind,
                        .index = i,
                        .memory_total = info->memory_total,
                        .memory_free = info->memory_free,
                        .shares_host_memory = info->kind != DEVICE_DISCRETE_GPU};
        buffer features = {0};
        describe_features(info, &features);
        snprintf(found.name, sizeof found.name, "vulkan:%d", i);
        snprintf(found.description, sizeof found.description, "%.127s",
                 info->properties.deviceName);
        snprintf(found.driver, sizeof found.driver, "%s", info->driver);
        snprintf(found.features, sizeof found.features, "%s", buffer_slice(&features).data);
        buffer_free(&features);
        if (!ARRAY_PUSH(devices, found))
            return FAIL_MEMORY(error);
        usable++;
    }
    return usable ? STOKER_OK
                  : FAIL(error, STOKER_DEVICE, "%s lacks %s; a newer driver may have it",
                         gpus[0].properties.deviceName, gpus[0].lacks);
}

static stoker_status find_gpu(const device *target, gpu_info *info, stoker_error *error) {
    gpu_info gpus[MAX_GPUS];
    int count;
    TRY(gpu_list(gpus, &count, error));
    if (target->index >= count || gpus[target->index].lacks)
        return FAIL(error, STOKER_DEVICE, "%s is gone", target->name);
    *info = gpus[target->index];
    return STOKER_OK;
}

static stoker_status check_graph(const graph *model, const step_limits *limits,
                                 stoker_error *error) {
    for (const kv_cache *cache = model->caches.items;
         cache < model->caches.items + model->caches.count; cache++)
        if (cache->key_size > MAX_HEAD)
            return FAIL(error, STOKER_UNSUPPORTED, "Vulkan runs heads of up to %d, not %d",
                        MAX_HEAD, cache->key_size);
    for (const node *each = model->nodes.items; each < model->nodes.items + model->nodes.count;
         each++) {
        const int64_t items = each->kind == OP_EXPERTS ? each->experts.routing.used : 1;
        if (each->kind == OP_EXPERTS && each->experts.logits.width > MAX_EXPERTS)
            return FAIL(error, STOKER_UNSUPPORTED, "Vulkan runs up to %d experts, not %d",
                        MAX_EXPERTS, each->experts.logits.width);
        if (limits->rows * items > MAX_GRID)
            return FAIL(error, STOKER_UNSUPPORTED,
                        "Vulkan runs this model in batches of up to %d tokens",
                        (int)(MAX_GRID / items));
    }
    return STOKER_OK;
}

static stoker_status check_options(const backend_options *options, const gpu_info *info,
                                   stoker_error *error) {
    const char *const cache_types[] = {options->key_type, options->value_type};
    for (size_t i = 0; i < COUNT_OF(cache_types); i++)
        if (cache_types[i] && strcmp(cache_types[i], "f16") != 0)
            return FAIL(error, STOKER_UNSUPPORTED, "Vulkan keeps its cache in f16, not %s",
                        cache_types[i]);
    if (options->requantize)
        return FAIL(error, STOKER_UNSUPPORTED, "%s is for OpenVINO; Vulkan takes a GGUF type",
                    options->requantize);
    return settings_read(options->properties, info, &(vulkan_settings){0}, error);
}

static stoker_status check_memory(const memory_plan *memory, const gpu_info *info,
                                  backend_footprint *footprint, stoker_error *error) {
    const uint64_t limit = MIN(info->largest_buffer, MAX_SCRATCH_BYTES);
    uint64_t largest = 0;
    footprint->scratch =
        memory->inputs.size + (info->kind == DEVICE_DISCRETE_GPU ? 0 : memory->results);
    for (scratch_kind kind = 0; kind < SCRATCH_COUNT; kind++) {
        footprint->scratch += memory->scratch[kind];
        largest = MAX(largest, memory->scratch[kind]);
    }
    memcpy(footprint->page, memory->page, sizeof footprint->page);
    footprint->state = footprint->saved[SLOT_STATE] = memory->state;
    memcpy(footprint->saved, memory->page, sizeof memory->page);
    const uint64_t item =
        MAX(MAX(memory->page[POOL_FULL], memory->page[POOL_WINDOW]), memory->state);
    if (MAX(largest, item) > limit)
        return FAIL(error, STOKER_NO_MEMORY, "%s needs a buffer of %s, and the GPU's largest is %s",
                    item > limit ? "the model's cache" : "so large a batch",
                    size_text_of(MAX(largest, item)).text, size_text_of(limit).text);
    return STOKER_OK;
}

static stoker_status vulkan_check(const device *target, const graph *model,
                                  const backend_options *options, backend_footprint *footprint,
                                  stoker_error *error) {
    gpu_info info;
    TRY(find_gpu(target, &info, error));
    TRY(check_options(options, &info, error));
    TRY(check_graph(model, &options->limits, error));
    gpu_weights weights;
    stoker_status status = gpu_weights_lay_out(&weights, model, info.largest_buffer, error);
    if (status == STOKER_OK) {
        const memory_plan memory = plan_memory(model, &weights, &options->limits);
        *footprint = (backend_footprint){.weights = weights.size,
                                         .commits_lazily = info.kind != DEVICE_DISCRETE_GPU,
                                         .key_type = "f16",
                                         .value_type = "f16",
                                         .threads = 1};
        status = check_memory(&memory, &info, footprint, error);
    }
    gpu_weights_free(&weights, NULL);
    return status;
}

/* What a driver compiled, and what was fastest with it, holds for one build of the shaders. */
static const char *cache_stem(gpu_session *session, const gpu_info *info) {
    const VkPhysicalDeviceProperties *properties = &info->properties;
    const char *folder;
    uint64_t driver[2];
    memcpy(driver, properties->pipelineCacheUUID, sizeof driver);
    if (cache_folder_create(&session->memory, "vulkan", &folder, NULL) != STOKER_OK)
        return NULL;
    return arena_printf(&session->memory, "%s/%04x-%04x-%08x-%016llx", folder, properties->vendorID,
                        properties->deviceID, properties->driverVersion,
                        (unsigned long long)(driver[0] ^ driver[1] ^ shaders_fingerprint()));
}

static stoker_status open_session(gpu_session *session, const gpu_info *info,
                                  const backend_options *options, stoker_error *error) {
    session->cache_stem = options->model_fingerprint ? cache_stem(session, info) : NULL;
    TRY(thread_pool_create(options->threads, &session->pool, error));
    TRY(gpu_open(&session->hardware, info, error));
    TRY(pipeline_set_open(&session->pipelines, &session->hardware,
                          session->cache_stem
                              ? arena_printf(&session->memory, "%s.pipelines", session->cache_stem)
                              : NULL,
                          error));
    return command_queue_open(&session->queue, &session->hardware, &session->pipelines, error);
}

static void vulkan_free(runner *loaded) {
    vulkan_runner *self = loaded;
    if (!self)
        return;
    gpu_runner_close(&self->loaded);
    command_queue_close(&self->session.queue);
    pipeline_set_close(&self->session.pipelines);
    gpu_close(&self->session.hardware);
    thread_pool_free(self->session.pool);
    arena_free(&self->session.memory);
    free(self);
}

static stoker_status start(vulkan_runner *self, const device *target, const graph *model,
                           const backend_options *options, stoker_error *error) {
    gpu_info info;
    vulkan_settings settings;
    kernel_choice choice;
    self->observer = options->observer ? *options->observer : (stoker_observer){0};
    TRY(find_gpu(target, &info, error));
    TRY(settings_read(options->properties, &info, &settings, error));
    TRY(open_session(&self->session, &info, options, error));
    TRY(choose_kernels(&self->session, model, &settings, &self->observer, &choice, error));
    TRY(gpu_runner_open(&self->loaded, &self->session, model, &options->limits, &self->observer,
                        error));
    gpu_runner_choose(&self->loaded, &choice);
    self->loaded.profiler = settings.profile && info.properties.limits.timestampComputeAndGraphics
                                ? &self->observer
                                : NULL;
    return STOKER_OK;
}

static stoker_status vulkan_load(const device *target, const graph *model,
                                 const backend_options *options, runner **loaded,
                                 stoker_error *error) {
    vulkan_runner *self = calloc(1, sizeof *self);
    const stoker_status status =
        self ? start(self, target, model, options, error) : FAIL_MEMORY(error);
    if (status == STOKER_OK)
        *loaded = self;
    else
        vulkan_free(self);
    return status;
}

static stoker_status vulkan_run(runner *self, const step *rows, step_result *result,
                                stoker_error *error) {
    return gpu_runner_run(&((vulkan_runner *)self)->loaded, rows, result, error);
}

static stoker_status vulkan_copy_page(runner *self, page_pool pool, int from, int to,
                                      stoker_error *error) {
    gpu_runner *loaded = &((vulkan_runner *)self)->loaded;
    return item_pool_copy(&loaded->pages[pool], from, to, &loaded->pending, error);
}

static stoker_status vulkan_copy_state(runner *self, int from, int to, stoker_error *error) {
    gpu_runner *loaded = &((vulkan_runner *)self)->loaded;
    return item_pool_copy(&loaded->states, from, to, &loaded->pending, error);
}

static stoker_status vulkan_save(runner *self, slot_kind kind, int slot, void *bytes,
                                 stoker_error *error) {
    return slot_save(&((vulkan_runner *)self)->loaded, kind, slot, bytes, error);
}

static stoker_status vulkan_restore(runner *self, slot_kind kind, int slot, const void *bytes,
                                    stoker_error *error) {
    return slot_restore(&((vulkan_runner *)self)->loaded, kind, slot, bytes, error);
}

static void vulkan_unpack_cache(runner *self, int cache, const void *page, float *plain) {
    saved_cache_unpack(((vulkan_runner *)self)->loaded.model, cache, page, plain);
}

static void vulkan_pack_cache(runner *self, int cache, const float *plain, void *page) {
    saved_cache_pack(((vulkan_runner *)self)->loaded.model, cache, plain, page);
}

const backend vulkan_backend = {
    .name = "vulkan",
    .runs_stages = true,
    .probe = vulkan_probe,
    .check = vulkan_check,
    .load = vulkan_load,
    .run = vulkan_run,
    .copy_page = vulkan_copy_page,
    .copy_state = vulkan_copy_state,
    .save = vulkan_save,
    .restore = vulkan_restore,
    .unpack_cache = vulkan_unpack_cache,
    .pack_cache = vulkan_pack_cache,
    .free = vulkan_free,
};
