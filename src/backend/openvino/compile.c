#include "backend/openvino/compile.h"

#include "backend/openvino/disk_cache.h"
#include "base/machine.h"
#include "base/paths.h"
#include "base/thread.h"
#include "config.h"

/* Raise it when the same IR comes to mean other bytes in the blob. */
enum { PACKING_VERSION = 1 };

/* The most positions that any cache must hold. */
static int longest_past(const graph *model, int context) {
    int longest = 1;
    for (size_t i = 0; i < model->caches.count; i++)
        longest = MAX(longest, model->caches.items[i].window ? model->window : context);
    return MIN(longest, context);
}

static stoker_status plan_ladder(compiled_model *self, const graph *model,
                                 const step_limits *limits, stoker_error *error) {
    const int top = ROUND_UP(longest_past(model, limits->context), PAGE_TOKENS);
    translate_options options = self->settings.translation;
    for (int size = 0; size < top;) {
        size = self->rung_count == MAX_RUNGS - 1 ? top : MIN(MAX(2 * size, FIRST_RUNG), top);
        rung *next = &self->rungs[self->rung_count++];
        next->context = size < top ? size : limits->context;
        options.slots[POOL_FULL] = size;
        options.slots[POOL_WINDOW] = ROUND_UP(MIN(size, model->window), PAGE_TOKENS);
        options.rows =
            MIN(MIN(CHUNK_ROWS, delta_row_limit(model, true)), ROUND_UP(limits->rows, 16));
        TRY(program_translate(&next->many_rows, model, options, &self->blob, error));
        options.rows = 1;
        TRY(program_translate(&next->one_row, model, options, &self->blob, error));
    }
    return STOKER_OK;
}

stoker_status compiled_model_plan(compiled_model *self, const device *target, const graph *model,
                                  const backend_options *options, stoker_error *error) {
    TRY(runtime_open(error));
    TRY(settings_choose(&self->settings, target, model, options, error));
    if (self->settings.fixed_shapes)
        return plan_ladder(self, model, &options->limits, error);
    self->rung_count = 1;
    self->rungs[0].context = options->limits.context;
    return program_translate(&self->rungs[0].many_rows, model, self->settings.translation,
                             &self->blob, error);
}

static cache_entry open_cache(compiled_model *self, const device *target,
                              const backend_options *options) {
    if (!options->model_fingerprint)
        return (cache_entry){0};
    buffer identity = {0};
    buffer_printf(&identity, STOKER_VERSION " %d %s %s %s %s %s %llx %llx\n", PACKING_VERSION,
                  ov.version, target->name, target->description, target->driver, target->features,
                  (unsigned long long)options->model_fingerprint,
                  (unsigned long long)self->blob.hash);
    for (size_t i = 0; i < self->settings.properties.count; i++) {
        const ov_property *property = &self->settings.properties.items[i];
        buffer_printf(&identity, "%s=%s\n", property->key, property->value);
    }
    for (int i = 0; i < self->rung_count; i++)
        buffer_append_slice(&identity, buffer_slice(&self->rungs[i].many_rows.xml));
    const cache_entry entry =
        identity.failed
            ? (cache_entry){0}
            : disk_cache_open(&self->settings.memory, buffer_slice(&identity), options->observer);
    buffer_free(&identity);
    return entry;
}

/* OpenVINO owns the memory, and frees it once no compiled model refers to it. */
static stoker_status pack_weights(compiled_model *self, const backend_options *options,
                                  stoker_error *error) {
    const int64_t size = (int64_t)MAX(self->blob.size, 1);
    void *bytes;
    TRY(runtime_check(ov.tensor_create(ELEMENT_U8, (ov_shape){1, &size}, &self->weights),
                      "allocate the weights", error));
    TRY(runtime_check(ov.tensor_data(self->weights, &bytes), "allocate the weights", error));
    return blob_fill(&self->blob, bytes, self->settings.threads, options->observer, error);
}

static stoker_status compile(compiled_model *self, program *source, stoker_error *error) {
    const settings *chosen = &self->settings;
    ov_model *model;
    TRY(runtime_check(ov.core_read_model_from_memory_buffer(
                          self->core, source->xml.data, source->xml.size, self->weights, &model),
                      "read the model", error));
    const int result = ov.core_compile_model_props(self->core, model, chosen->device_name,
                                                   chosen->properties.count,
                                                   chosen->properties.items, &source->compiled);
    ov.model_free(model);
    buffer_free(&source->xml);
    if (result != 0)
        source->compiled = NULL;
    return runtime_check(result, "compile the model", error);
}

/* ---- One program, which is exported whole ---- */

static bool import(compiled_model *self, const char *path, program *into) {
    const settings *chosen = &self->settings;
    /* An import takes no properties, and forgets some of those that it was compiled with. */
    if (ov.core_set_properties(self->core, chosen->device_name, chosen->properties.count,
                               chosen->properties.items) != 0 ||
        file_map_open(path, &self->imported, NULL) != STOKER_OK)
        return false;
    if (ov.core_import_model(self->core, self->imported.data, self->imported.size,
                             chosen->device_name, &into->compiled) != 0)
        into->compiled = NULL;
    /* A GPU has its copy now, and the CPU plugin reads again only what it needs. */
    file_map_release(self->imported.data, self->imported.size);
    return into->compiled != NULL;
}

static void export(compiled_model *self, const cache_entry *entry, const char *path,
                   const stoker_observer *observer) {
    arena *memory = &self->settings.memory;
    const char *partial =
        arena_printf(memory, "%s.%llx", path, (unsigned long long)machine_entropy());
    if (!partial)
        return;
    if (ov.compiled_model_export_model(self->rungs[0].many_rows.compiled, partial) == 0 &&
        path_rename(partial, path)) {
        disk_cache_seal(memory, entry, observer);
    } else {
        report(observer, STOKER_LOG_WARNING, "%s: the compiled model could not be cached", path);
        path_remove(partial);
    }
}

static stoker_status build_single(compiled_model *self, const cache_entry *entry,
                                  const backend_options *options, bool *was_cached,
                                  stoker_error *error) {
    program *only = &self->rungs[0].many_rows;
    const char *path =
        entry->folder ? arena_printf(&self->settings.memory, "%s/model.blob", entry->folder) : NULL;
    *was_cached = path && entry->is_whole && import(self, path, only);
    if (*was_cached)
        return STOKER_OK;
    TRY(pack_weights(self, options, error));
    TRY(compile(self, only, error));
    ov.tensor_free(self->weights);
    self->weights = NULL;
    if (path)
        export(self, entry, path, options->observer);
    return STOKER_OK;
}

/* ---- A ladder. Each export would repeat the weights, so NPUW caches its layers without them. */

static stoker_status build_ladder(compiled_model *self, const cache_entry *entry,
                                  const backend_options *options, stoker_error *error) {
    settings *chosen = &self->settings;
    /* The programs share their weights through the bank of this name. */
    settings_set(
        chosen, "NPUW_WEIGHTS_BANK",
        arena_printf(&chosen->memory, "stoker%llx", (unsigned long long)machine_entropy()));
    if (entry->folder && !user_property(options, "NPUW_CACHE_DIR"))
        settings_set(chosen, "NPUW_CACHE_DIR", entry->folder);
    TRY(chosen->memory.failed ? FAIL_MEMORY(error) : pack_weights(self, options, error));
    for (int i = 0; i < self->rung_count; i++) {
        if (!report_progress(options->observer, "compiling", i, self->rung_count))
            return FAIL(error, STOKER_CANCELLED, "loading was cancelled");
        if (compile(self, &self->rungs[i].many_rows, error) == STOKER_OK &&
            compile(self, &self->rungs[i].one_row, error) == STOKER_OK)
            continue;
        if (i > 0)
            error_prefix(error, "a context of %d tokens fits the NPU (-c %d), but not one of %d",
                         self->rungs[i - 1].context, self->rungs[i - 1].context,
                         self->rungs[i].context);
        else if (!options->requantize)
            error_prefix(error, "the NPU refuses the model as it is (try --requantize int4-g128)");
        return STOKER_DEVICE;
    }
    report_progress(options->observer, "compiling", self->rung_count, self->rung_count);
    if (entry->folder)
        disk_cache_seal(&chosen->memory, entry, options->observer);
    return STOKER_OK;
}

static stoker_status report_weights(const compiled_model *self, const backend_options *options,
                                    stoker_error *error) {
    const weight_blob *blob = &self->blob;
    report(options->observer, STOKER_LOG_INFO, "weights: %.2f bits each on the device, %s",
           8 * (double)blob->matrix_bytes / (double)MAX(blob->matrix_weights, 1),
           options->requantize ? "requantized" : "with the values that the file gives them");
    if (!options->requantize)
        return STOKER_OK;
    double loss;
    TRY(blob_measure_loss(blob, &loss, error));
    report(options->observer, STOKER_LOG_WARNING,
           "requantizing to %s changed the weights by %.1f%% (RMS); `stoker perplexity` shows what "
           "that costs",
           options->requantize, 100 * loss);
    return STOKER_OK;
}

stoker_status compiled_model_build(compiled_model *self, const device *target,
                                   const backend_options *options, stoker_error *error) {
    const double start = clock_seconds();
    TRY(runtime_check(ov.core_create(&self->core), "start", error));
    const cache_entry entry = open_cache(self, target, options);
    bool was_cached = entry.is_whole;
    TRY(self->settings.fixed_shapes ? build_ladder(self, &entry, options, error)
                                    : build_single(self, &entry, options, &was_cached, error));
    buffer shapes = {0};
    if (self->settings.fixed_shapes) {
        buffer_printf(&shapes, "fixed shapes, in chunks of %d, for contexts of",
                      self->rungs[0].many_rows.options.rows);
        for (int i = 0; i < self->rung_count; i++)
            buffer_printf(&shapes, "%s %d", i ? "," : "", self->rungs[i].context);
    }
    report(options->observer, STOKER_LOG_INFO, "kernels: OpenVINO %.*s, %s; %s in %.1f s",
           (int)strcspn(ov.version, "-"), ov.version, shapes.data ? shapes.data : "stateful",
           was_cached ? "loaded from the cache" : "compiled", clock_seconds() - start);
    buffer_free(&shapes);
    return report_weights(self, options, error);
}

void compiled_model_free(compiled_model *self) {
    for (int i = 0; i < self->rung_count; i++) {
        program_free(&self->rungs[i].many_rows);
        program_free(&self->rungs[i].one_row);
    }
    if (self->core)
        ov.core_free(self->core);
    if (self->weights)
        ov.tensor_free(self->weights);
    file_map_close(&self->imported);
    blob_free(&self->blob);
    settings_free(&self->settings);
}
