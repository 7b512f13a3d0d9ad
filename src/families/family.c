/* The list of families, and the way from a path to a finished graph. */
#include "families/family.h"

#include "families/definition.h"

static const family *const families[] = {
    &llama_family,         &minicpm_family,  &mistral3_family,    &qwen2_family,
    &qwen3_family,         &qwen3moe_family, &qwen35_family,      &qwen35moe_family,
    &hunyuan_dense_family, &phi3_family,     &lfm2_family,        &gpt_oss_family,
    &gemma3_family,        &gemma4_family,   &bailingmoe3_family,
};

stoker_status model_file_open(const char *path, model_file **file, stoker_error *error) {
    return gguf_open(path, file, error);
}

static stoker_status find_family(const model_file *file, const family **found,
                                 stoker_error *error) {
    const char *name = meta_string(file, "general.architecture", NULL);
    if (!name)
        return FAIL(error, STOKER_INVALID, "the key general.architecture is missing");
    buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(families) && !*found; i++) {
        if (strcmp(name, families[i]->name) == 0)
            *found = families[i];
        buffer_printf(&known, "%s%s", i ? ", " : "", families[i]->name);
    }
    if (!*found)
        error_set(error, STOKER_UNSUPPORTED,
                  "the architecture '%.100s' is not supported; stoker runs %.*s", name,
                  SLICE_ARGS(buffer_slice(&known)));
    buffer_free(&known);
    return *found ? STOKER_OK : STOKER_UNSUPPORTED;
}

static stoker_status build_into(graph *model, const model_file *file, int context,
                                stoker_error *error) {
    const family *kind = NULL;
    TRY(find_family(file, &kind, error));
    builder b = {
        .file = file,
        .graph = model,
        .architecture = kind->name,
        .context = context,
        .entry_read = ARENA_NEW(&model->memory, bool, file->entries.count + 1),
        .tensor_read = ARENA_NEW(&model->memory, bool, file->tensors.count + 1),
    };
    if (!b.entry_read || !b.tensor_read)
        return FAIL_MEMORY(error);
    builder_start(&b);
    kind->build(&b);
    builder_finish(&b);
    return graph_finish(model, error);
}

stoker_status family_build_graph(const model_file *file, int context, graph **built,
                                 stoker_error *error) {
    graph *model = graph_create();
    if (!model)
        return FAIL_MEMORY(error);
    const stoker_status status = build_into(model, file, context, error);
    if (status != STOKER_OK) {
        error_prefix(error, "%s", file->path);
        graph_free(model);
        return status;
    }
    *built = model;
    return STOKER_OK;
}
