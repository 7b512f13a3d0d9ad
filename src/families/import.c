/* The steps of importing a checkpoint, and the keys that do not depend on its family. */
#include "families/import.h"

#include "families/definition.h"
#include "text/tokenizer.h"

#include <stdlib.h>

static const family *family_of_class(const char *class_name) {
    for (const family *const *kind = families; *kind; kind++)
        for (const char *const *known = (*kind)->checkpoint.classes; *known; known++)
            if (strcmp(*known, class_name) == 0)
                return *kind;
    return NULL;
}

/* The folder's own name, or in the Hugging Face cache the repository's: models--OWNER--NAME. */
static slice model_name(const char *folder) {
    const char *cached = strstr(folder, "models--");
    const char *owner_end = cached ? strstr(cached + strlen("models--"), "--") : NULL;
    if (owner_end)
        return (slice){owner_end + 2, strcspn(owner_end + 2, "/")};
    size_t end = strlen(folder);
    while (end > 0 && folder[end - 1] == '/')
        end--;
    size_t begin = end;
    while (begin > 0 && folder[begin - 1] != '/')
        begin--;
    return (slice){folder + begin, end - begin};
}

static stoker_status import_sampling(model_file *file, const char *folder, stoker_error *error) {
    static const struct {
        const char *name, *key;
    } numbers[] = {
        {"temperature", "general.sampling.temp"},
        {"top_p", "general.sampling.top_p"},
        {"min_p", "general.sampling.min_p"},
        {"repetition_penalty", "general.sampling.penalty_repeat"},
    };
    const char *path = arena_printf(&file->memory, "%s/generation_config.json", folder);
    const json *settings = NULL;
    if (path && file_stat(path).exists)
        TRY(json_parse_file(&file->memory, path, &settings, error));
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        const json *number = json_get(settings, numbers[i].name);
        if (json_is_number(number))
            meta_set_f32(file, numbers[i].key, (float)json_number(number, 0));
    }
    const json *top_k = json_get(settings, "top_k");
    if (json_is_number(top_k))
        meta_set_u32(file, "general.sampling.top_k",
                     (uint32_t)CLAMP(json_integer(top_k, 0), 0, INT32_MAX));
    return STOKER_OK;
}

static stoker_status import_model(importer *in, stoker_error *error) {
    model_file *file = in->file;
    model_file stored = {.tensors.items = file->tensors.items,
                         .tensors.count = file->tensors.count,
                         .tensor_index = file->tensor_index};
    memset(&file->tensors, 0, sizeof file->tensors);
    file->tensor_index = NULL;

    import_config(in);
    if (in->error.status == STOKER_OK)
        import_rope(in);
    import_tensors(in, &stored);
    free(stored.tensors.items);
    if (in->error.status != STOKER_OK)
        return FAIL(error, in->error.status, "%s: %s", file->path, in->error.message);
    TRY(model_file_finish(file, error));

    const bool is_tied = json_bool(json_get(in->config, "tie_word_embeddings"), false) ||
                         json_bool(config_member(in, "tie_word_embeddings"), true);
    if (!is_tied && !model_file_tensor(file, "output.weight"))
        return FAIL(error, STOKER_INVALID,
                    "%s: the tensor lm_head.weight is missing, and tie_word_embeddings is false",
                    file->path);
    return STOKER_OK;
}

stoker_status import_checkpoint(model_file *file, const char *folder, const json *config,
                                stoker_error *error) {
    const char *class_name = json_string(json_at(json_get(config, "architectures"), 0), NULL);
    if (!class_name)
        return FAIL(error, STOKER_INVALID, "%s: config.json names no architectures", folder);
    const family *kind = family_of_class(class_name);
    if (!kind)
        return FAIL(error, STOKER_UNSUPPORTED, "%s: the architecture '%.100s' is not supported",
                    folder, class_name);
    TRY(model_file_finish(file, error));
    meta_set_string(file, "general.architecture", slice_of(kind->name));
    meta_set_string(file, "general.name", model_name(folder));
    TRY(import_sampling(file, folder, error));

    importer in = {.file = file,
                   .architecture = kind->name,
                   .class_name = class_name,
                   .format = &kind->checkpoint,
                   .config = config};
    TRY(import_model(&in, error));
    const tensor *table = model_file_tensor(file, "token_embd.weight");
    TRY(tokenizer_import(folder, table ? table->shape[1] : 0, file, error));
    return file->memory.failed ? FAIL_MEMORY(error) : STOKER_OK;
}
