/* Writes what the back end would give a device, as FOLDER/model.xml and model.bin, and prints the
 * properties. The tests then ask OpenVINO what it fuses, without running anything. */
#include "backend/openvino/compile.h"
#include "families/family.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct job {
    arena memory;
    model_file *file;
    graph *model;
    compiled_model planned;
} job;

static stoker_status write_ir(job *self, const char *path, const char *device_name,
                              const char *folder, stoker_error *error) {
    const backend_options options = {.limits = {.rows = 64, .context = 1024}, .threads = 1};
    device target;
    TRY(model_file_open(path, &self->file, error));
    TRY(family_build_graph(self->file, options.limits.context, &self->model, error));
    TRY(device_find(device_name, &options, &target, error));
    compiled_model *planned = &self->planned;
    TRY(compiled_model_plan(planned, &target, self->model, &options, error));
    const char *xml = arena_printf(&self->memory, "%s/model.xml", folder);
    const char *bin = arena_printf(&self->memory, "%s/model.bin", folder);
    char *bytes = ARENA_NEW(&self->memory, char, planned->blob.size);
    if (self->memory.failed)
        return FAIL_MEMORY(error);
    TRY(blob_fill(&planned->blob, (uint8_t *)bytes, 1, NULL, error));
    for (size_t i = 0; i < planned->settings.properties.count; i++)
        printf("%s=%s\n", planned->settings.properties.items[i].key,
               planned->settings.properties.items[i].value);
    TRY(file_write(xml, 0, buffer_slice(&planned->rungs[0].many_rows.xml), error));
    return file_write(bin, 0, (slice){bytes, planned->blob.size}, error);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: write_ir MODEL DEVICE FOLDER\n", stderr);
        return 2;
    }
    job work = {0};
    stoker_error error;
    const stoker_status status = write_ir(&work, argv[1], argv[2], argv[3], &error);
    if (status != STOKER_OK)
        fprintf(stderr, "%s\n", error.message);
    compiled_model_free(&work.planned);
    graph_free(work.model);
    model_file_free(work.file);
    arena_free(&work.memory);
    return status != STOKER_OK;
}
