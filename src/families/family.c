/* The list of families, and the way from a path to a finished graph. */
#include "families/family.h"

#include "families/definition.h"
#include "families/import.h"
#include "format/gguf.h"
#include "format/openvino_export.h"
#include "format/safetensors.h"

#include <stdio.h>

const family *const families[] = {
    &llama_family,         &minicpm_family,  &mistral3_family,    &qwen2_family,
    &qwen3_family,         &qwen3moe_family, &qwen35_family,      &qwen35moe_family,
    &hunyuan_dense_family, &phi3_family,     &lfm2_family,        &gpt_oss_family,
    &gemma3_family,        &gemma4_family,   &bailingmoe3_family, NULL,
};

/* Of the quantized checkpoints, MXFP4 and FP8 with one scale for a tensor have GGUF types. */
static stoker_status check_quantization(const char *folder, const json *config,
                                        stoker_error *error) {
    const json *settings = json_get(config, "quantization_config");
    const char *method = json_string(json_get(settings, "quant_method"), "unnamed");
    const bool has_blocks = json_is_set(json_get(settings, "weight_block_size"));
    if (!json_is_set(settings) || strcmp(method, "mxfp4") == 0 ||
        (strcmp(method, "fp8") == 0 && !has_blocks))
        return STOKER_OK;
    return FAIL(
        error, STOKER_UNSUPPORTED,
        "%s: the quantization '%.100s'%s is not supported; use the unquantized model or a GGUF",
        folder, method, has_blocks ? " in blocks" : "");
}

static bool holds(model_file *file, const char *folder, const char *name) {
    const char *path = arena_printf(&file->memory, "%s/%s", folder, name);
    return path && file_stat(path).exists;
}

static stoker_status read_container(model_file *file, const char *folder, const json *config,
                                    stoker_error *error) {
    if (holds(file, folder, OPENVINO_EXPORT_NAME ".xml")) {
        const slice type = json_slice(json_get(config, "model_type"));
        file->format = "OpenVINO IR";
        return openvino_export_read(folder, slice_starts_with(type, SLICE("gemma3")), file, error);
    }
    if (holds(file, folder, "openvino_language_model.xml"))
        return FAIL(error, STOKER_UNSUPPORTED,
                    "%s: OpenVINO exports of multimodal models are not supported; use a GGUF of it",
                    folder);
    TRY(check_quantization(folder, config, error));
    return safetensors_read(folder, file, error);
}

static stoker_status read_folder(model_file *file, const char *folder, stoker_error *error) {
    const char *path = arena_printf(&file->memory, "%s/config.json", folder);
    if (!path)
        return FAIL_MEMORY(error);
    if (!file_stat(path).exists)
        return FAIL(error, STOKER_INVALID, "%s: the folder holds no config.json and no GGUF file",
                    folder);
    const json *config = NULL;
    TRY(json_parse_file(&file->memory, path, &config, error));
    TRY(read_container(file, folder, config, error));
    return import_checkpoint(file, folder, config, error);
}

static stoker_status open_checkpoint(const char *path, model_file **file, stoker_error *error) {
    TRY(model_file_create(path, "safetensors", file, error));
    const stoker_status status = read_folder(*file, path, error);
    if (status != STOKER_OK) {
        model_file_free(*file);
        *file = NULL;
    }
    return status;
}

stoker_status model_file_open(const char *path, model_file **file, stoker_error *error) {
    if (!file_stat(path).is_folder)
        return gguf_open(path, file, error);
    arena scratch = {0};
    const char *gguf;
    stoker_status status = gguf_in_folder(&scratch, path, &gguf, error);
    if (status == STOKER_OK)
        status = gguf ? gguf_open(gguf, file, error) : open_checkpoint(path, file, error);
    arena_free(&scratch);
    return status;
}

static stoker_status find_family(const model_file *file, const family **found,
                                 stoker_error *error) {
    const char *name = meta_string(file, "general.architecture", NULL);
    if (!name)
        return FAIL(error, STOKER_INVALID, "the key general.architecture is missing");
    buffer known = {0};
    for (size_t i = 0; families[i] && !*found; i++) {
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

typedef enum graph_role { ROLE_MODEL, ROLE_SENDING_MODEL, ROLE_PREDICTOR } graph_role;

static stoker_status build_into(graph *model, const model_file *file, int context, graph_role role,
                                stoker_error *error) {
    const family *kind = NULL;
    TRY(find_family(file, &kind, error));
    builder b = {
        .file = file,
        .graph = model,
        .architecture = kind->name,
        .context = context,
        .sends_hidden = role == ROLE_SENDING_MODEL,
        .entry_read = ARENA_NEW(&model->memory, bool, file->entries.count + 1),
        .tensor_read = ARENA_NEW(&model->memory, bool, file->tensors.count + 1),
    };
    if (!b.entry_read || !b.tensor_read)
        return FAIL_MEMORY(error);
    builder_start(&b);
    if (role == ROLE_PREDICTOR) {
        kind->build_predictor(&b);
    } else {
        kind->build(&b);
        builder_finish(&b);
    }
    return graph_finish(model, error);
}

stoker_status family_build_graph(const model_file *file, int context, graph **built,
                                 stoker_error *error) {
    graph *model = graph_create();
    if (!model)
        return FAIL_MEMORY(error);
    const stoker_status status = build_into(model, file, context, ROLE_MODEL, error);
    if (status != STOKER_OK) {
        error_prefix(error, "%s", file->path);
        graph_free(model);
        return status;
    }
    *built = model;
    return STOKER_OK;
}

bool family_has_predictor(const model_file *file) {
    const family *kind = NULL;
    if (find_family(file, &kind, NULL) != STOKER_OK || !kind->build_predictor)
        return false;
    char key[MAX_NAME];
    snprintf(key, sizeof key, "%s.nextn_predict_layers", kind->name);
    return meta_integer(file, key, 0) > 0;
}

stoker_status family_build_predicting(const model_file *file, int context, graph **model,
                                      graph **predictor, stoker_error *error) {
    *model = graph_create();
    *predictor = graph_create();
    if (!*model || !*predictor)
        return FAIL_MEMORY(error);
    TRY(build_into(*predictor, file, context, ROLE_PREDICTOR, error));
    return build_into(*model, file, context, ROLE_SENDING_MODEL, error);
}
