#include "format/gguf.h"

static void write_u32(buffer *out, uint32_t value) {
    buffer_append(out, &value, sizeof value);
}

static void write_u64(buffer *out, uint64_t value) {
    buffer_append(out, &value, sizeof value);
}

static void write_string(buffer *out, slice text) {
    write_u64(out, text.size);
    buffer_append_slice(out, text);
}

/* These describe how the source was laid out, and are untrue of the copy. */
static bool is_layout_key(const meta_entry *entry) {
    return strncmp(entry->key, "split.", 6) == 0 || strcmp(entry->key, "general.alignment") == 0;
}

static void write_entry(buffer *out, const meta_entry *entry) {
    write_string(out, slice_of(entry->key));
    if (entry->is_array)
        write_u32(out, GGUF_ARRAY);
    write_u32(out, entry->type);
    if (entry->is_array)
        write_u64(out, entry->count);
    if (entry->type == META_STRING)
        for (size_t i = 0; i < entry->count; i++)
            write_string(out, ((const slice *)entry->data)[i]);
    else
        buffer_append(out, entry->data, entry->count * meta_type_size(entry->type));
}

void gguf_write_header(const model_file *file, const tensor *tensors, size_t tensor_count,
                       buffer *out) {
    size_t key_count = 0;
    for (size_t i = 0; i < file->entries.count; i++)
        key_count += !is_layout_key(&file->entries.items[i]);
    buffer_append_string(out, GGUF_MAGIC);
    write_u32(out, 3);
    write_u64(out, tensor_count);
    write_u64(out, key_count);
    for (size_t i = 0; i < file->entries.count; i++)
        if (!is_layout_key(&file->entries.items[i]))
            write_entry(out, &file->entries.items[i]);

    uint64_t offset = 0;
    for (const tensor *next = tensors; next < tensors + tensor_count; next++) {
        write_string(out, slice_of(next->name));
        write_u32(out, (uint32_t)next->dims);
        buffer_append(out, next->shape, (size_t)next->dims * sizeof next->shape[0]);
        write_u32(out, next->type);
        write_u64(out, offset);
        offset += ROUND_UP(tensor_bytes(next), GGUF_ALIGNMENT);
    }
    while (out->size % GGUF_ALIGNMENT && !out->failed)
        buffer_append_char(out, 0);
}
