/* Describes a model file as JSON, also one that cannot run, with the reason. */
#include "base/json.h"
#include "families/family.h"
#include "format/quantize.h"
#include "text/tokenizer.h"

enum { MAX_SHOWN_ITEMS = 128, KV_VALUE_BYTES = 2 };

/* A windowed cache and recurrent state do not grow with the context. */
static void write_needs(buffer *out, const graph *built) {
    int64_t per_token = 0, fixed = (int64_t)(built->state_floats * sizeof(float));
    for (size_t i = 0; i < built->caches.count; i++) {
        const kv_cache *cache = &built->caches.items[i];
        const int64_t bytes = (int64_t)cache->kv_heads * KV_VALUE_BYTES *
                              (cache->key_size + (cache->latent ? 0 : cache->value_size));
        if (cache->window)
            fixed += bytes * cache->window;
        else
            per_token += bytes;
    }
    json_format(out,
                "{'layers':%d,'width':%d,'vocabulary':%d,'trained_context':%d,'weight_bytes':%D,"
                "'kv_bytes_per_token':%D,'fixed_bytes_per_sequence':%D}",
                built->layer_count, built->width, built->vocabulary, built->trained_context,
                (int64_t)graph_weight_bytes(built), per_token, fixed);
}

static stoker_status write_verdict(buffer *out, const model_file *file, stoker_error *error) {
    stoker_error problem = {0};
    graph *built = NULL;
    tokenizer *words = NULL;
    stoker_status status = family_build_graph(file, 0, &built, &problem);
    buffer_append_string(out, "\"needs\":");
    if (status == STOKER_OK) {
        write_needs(out, built);
        graph_free(built);
        status = tokenizer_create(file, &words, &problem);
    } else {
        buffer_append_string(out, "null");
    }
    if (status == STOKER_OK)
        tokenizer_free(words);
    json_format(out, ",'runs':%b,'problem':%s", status == STOKER_OK,
                status == STOKER_OK ? NULL : problem.message);
    return status == STOKER_NO_MEMORY ? FAIL_MEMORY(error) : STOKER_OK;
}

static void write_types(buffer *out, const model_file *file) {
    const char *separator = "";
    for (uint32_t type = 0; type < TYPE_LIMIT; type++) {
        int64_t count = 0, weights = 0, bytes = 0;
        for (size_t i = 0; i < file->tensors.count; i++) {
            const tensor *next = &file->tensors.items[i];
            if (next->type != type)
                continue;
            count++;
            weights += next->shape[0] * tensor_row_count(next);
            bytes += (int64_t)tensor_bytes(next);
        }
        if (count == 0)
            continue;
        json_format(out, "%r{'type':%s,'tensors':%D,'parameters':%D,'bytes':%D}",
                    slice_of(separator), type_traits_of(type)->name, count, weights, bytes);
        separator = ",";
    }
}

static void write_element(buffer *out, const meta_entry *entry, size_t index) {
    slice text;
    int64_t integer;
    double number;
    if (meta_string_at(entry, index, &text))
        json_format(out, "%S", text);
    else if (meta_integer_at(entry, index, &integer) && entry->type == META_BOOL)
        json_format(out, "%b", integer != 0);
    else if (meta_integer_at(entry, index, &integer))
        json_format(out, "%D", integer);
    else if (meta_number_at(entry, index, &number))
        json_format(out, "%f", number);
}

static void write_metadata(buffer *out, const model_file *file) {
    for (size_t i = 0; i < file->entries.count; i++) {
        const meta_entry *entry = &file->entries.items[i];
        json_format(out, i ? ",%s:" : "%s:", entry->key);
        if (entry->count > MAX_SHOWN_ITEMS) {
            json_format(out, "{'count':%D}", (int64_t)entry->count);
            continue;
        }
        buffer_append_string(out, entry->is_array ? "[" : "");
        for (size_t k = 0; k < entry->count; k++) {
            buffer_append_string(out, k ? "," : "");
            write_element(out, entry, k);
        }
        buffer_append_string(out, entry->is_array ? "]" : "");
    }
}

static void write_tensors(buffer *out, const model_file *file) {
    for (size_t i = 0; i < file->tensors.count; i++) {
        const tensor *next = &file->tensors.items[i];
        json_format(out, "%r{'name':%s,'type':%s,'shape':[", slice_of(i ? "," : ""), next->name,
                    type_traits_of(next->type)->name);
        for (int k = 0; k < next->dims; k++)
            json_format(out, k ? ",%D" : "%D", next->shape[k]);
        json_format(out, "],'bytes':%D}", (int64_t)tensor_bytes(next));
    }
}

static stoker_status write_report(buffer *out, const model_file *file, stoker_error *error) {
    const uint64_t parameters = model_file_parameters(file);
    double bits = 0;
    for (size_t i = 0; i < file->tensors.count; i++)
        bits += 8 * (double)tensor_bytes(&file->tensors.items[i]);
    json_format(
        out,
        "{'path':%s,'format':%s,'file_size':%D,'architecture':%s,'name':%s,'weight_type':%s,"
        "'parameters':%D,'bits_per_weight':%f,'has_chat_template':%b,",
        file->path, file->format, (int64_t)file->size,
        meta_string(file, "general.architecture", NULL), meta_string(file, "general.name", NULL),
        parameters ? model_file_weight_type(file) : NULL, (int64_t)parameters,
        parameters ? bits / (double)parameters : 0,
        meta_find(file, "tokenizer.chat_template") != NULL);
    TRY(write_verdict(out, file, error));
    json_format(out, ",'types':[");
    write_types(out, file);
    json_format(out, "],'metadata':{");
    write_metadata(out, file);
    json_format(out, "},'tensors':[");
    write_tensors(out, file);
    json_format(out, "]}");
    return STOKER_OK;
}

stoker_status stoker_inspect(const char *path, char **report_json, stoker_error *error) {
    model_file *file = NULL;
    buffer out = {0};
    *report_json = NULL;
    TRY(model_file_open(path, &file, error));
    stoker_status status = write_report(&out, file, error);
    if (status == STOKER_OK && !(*report_json = buffer_take(&out)))
        status = FAIL_MEMORY(error);
    buffer_free(&out);
    model_file_free(file);
    return status;
}
