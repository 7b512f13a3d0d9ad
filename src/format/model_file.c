#include "format/model_file.h"

#include "base/half.h"

#include <inttypes.h>
#include <stdlib.h>

/* Tensors sorted by name. */
struct name_index {
    size_t count;
    const tensor *sorted[];
};

stoker_status model_file_create(const char *path, const char *format, model_file **file,
                                stoker_error *error) {
    *file = calloc(1, sizeof **file);
    if (!*file)
        return FAIL_MEMORY(error);
    (*file)->path = arena_string(&(*file)->memory, path);
    (*file)->format = arena_string(&(*file)->memory, format);
    if ((*file)->memory.failed) {
        model_file_free(*file);
        *file = NULL;
        return FAIL_MEMORY(error);
    }
    return STOKER_OK;
}

void model_file_free(model_file *file) {
    if (!file)
        return;
    for (size_t i = 0; i < file->maps.count; i++)
        file_map_close(&file->maps.items[i]);
    free(file->maps.items);
    free(file->entries.items);
    free(file->tensors.items);
    arena_free(&file->memory);
    free(file);
}

stoker_status model_file_map(model_file *file, const char *path, file_map *map,
                             stoker_error *error) {
    TRY(file_map_open(path, map, error));
    if (!ARRAY_PUSH(&file->maps, *map)) {
        file_map_close(map);
        return FAIL_MEMORY(error);
    }
    file->size += map->size;
    return STOKER_OK;
}

/* ---- Metadata ---- */

size_t meta_type_size(uint32_t type) {
    static const uint8_t sizes[] = {
        [META_U8] = 1,  [META_I8] = 1,  [META_BOOL] = 1, [META_U16] = 2,
        [META_I16] = 2, [META_U32] = 4, [META_I32] = 4,  [META_F32] = 4,
        [META_U64] = 8, [META_I64] = 8, [META_F64] = 8,
    };
    return type < COUNT_OF(sizes) ? sizes[type] : 0;
}

const meta_entry *meta_find(const model_file *file, const char *key) {
    for (size_t i = 0; i < file->entries.count; i++)
        if (strcmp(file->entries.items[i].key, key) == 0)
            return &file->entries.items[i];
    return NULL;
}

/* The element's bytes, with zeros above them. */
static bool read_bits(const meta_entry *entry, size_t index, uint64_t *bits) {
    if (!entry || index >= entry->count || entry->type == META_STRING)
        return false;
    const size_t size = meta_type_size(entry->type);
    *bits = 0;
    memcpy(bits, (const uint8_t *)entry->data + index * size, size);
    return true;
}

bool meta_integer_at(const meta_entry *entry, size_t index, int64_t *value) {
    uint64_t bits;
    if (!read_bits(entry, index, &bits) || entry->type == META_F32 || entry->type == META_F64 ||
        (entry->type == META_U64 && bits > INT64_MAX))
        return false;
    *value = entry->type == META_I8    ? (int8_t)bits
             : entry->type == META_I16 ? (int16_t)bits
             : entry->type == META_I32 ? (int32_t)bits
                                       : (int64_t)bits;
    return true;
}

bool meta_number_at(const meta_entry *entry, size_t index, double *value) {
    uint64_t bits;
    int64_t integer;
    if (!read_bits(entry, index, &bits))
        return false;
    if (entry->type == META_F64)
        memcpy(value, &bits, sizeof *value);
    else if (entry->type == META_F32)
        *value = float_from_bits((uint32_t)bits);
    else
        *value = meta_integer_at(entry, index, &integer) ? (double)integer : (double)bits;
    return true;
}

bool meta_string_at(const meta_entry *entry, size_t index, slice *value) {
    if (!entry || index >= entry->count || entry->type != META_STRING)
        return false;
    *value = ((const slice *)entry->data)[index];
    return true;
}

static const meta_entry *find_scalar(const model_file *file, const char *key) {
    const meta_entry *entry = meta_find(file, key);
    return entry && !entry->is_array ? entry : NULL;
}

int64_t meta_integer(const model_file *file, const char *key, int64_t fallback) {
    int64_t value;
    return meta_integer_at(find_scalar(file, key), 0, &value) ? value : fallback;
}

double meta_number(const model_file *file, const char *key, double fallback) {
    double value;
    return meta_number_at(find_scalar(file, key), 0, &value) ? value : fallback;
}

const char *meta_string(const model_file *file, const char *key, const char *fallback) {
    slice value;
    return meta_string_at(find_scalar(file, key), 0, &value) ? value.data : fallback;
}

static void set_entry(model_file *file, const char *key, meta_entry entry) {
    entry.key = arena_string(&file->memory, key);
    if (file->memory.failed)
        return;
    const meta_entry *old = meta_find(file, key);
    if (old)
        file->entries.items[old - file->entries.items] = entry;
    else if (!ARRAY_PUSH(&file->entries, entry))
        file->memory.failed = true;
}

static void set_scalar(model_file *file, const char *key, meta_type type, const void *value,
                       size_t size) {
    set_entry(
        file, key,
        (meta_entry){.type = type, .count = 1, .data = arena_copy(&file->memory, value, size)});
}

void meta_set_u32(model_file *file, const char *key, uint32_t value) {
    set_scalar(file, key, META_U32, &value, sizeof value);
}

void meta_set_f32(model_file *file, const char *key, float value) {
    set_scalar(file, key, META_F32, &value, sizeof value);
}

void meta_set_bool(model_file *file, const char *key, bool value) {
    set_scalar(file, key, META_BOOL, &(uint8_t){value}, 1);
}

void meta_set_string(model_file *file, const char *key, slice value) {
    const slice copy = {arena_copy(&file->memory, value.data, value.size), value.size};
    set_scalar(file, key, META_STRING, &copy, sizeof copy);
}

void meta_set_array(model_file *file, const char *key, meta_type type, const void *data,
                    size_t count) {
    set_entry(file, key,
              (meta_entry){.type = type, .is_array = true, .count = count, .data = data});
}

/* ---- Tensors ---- */

void model_file_add_tensor(model_file *file, const tensor *added) {
    tensor copy = *added;
    copy.name = arena_string(&file->memory, added->name);
    for (int i = MAX(copy.dims, 0); i < TENSOR_MAX_DIMS; i++)
        copy.shape[i] = 1;
    if (!copy.name || !ARRAY_PUSH(&file->tensors, copy))
        file->memory.failed = true;
}

stoker_status tensor_check_shape(tensor *checked, stoker_error *error) {
    /* Far beyond any model, and small enough that sizes in bytes and their sums cannot overflow. */
    const int64_t most_weights = INT64_C(1) << 40;
    const type_traits *traits = type_traits_of(checked->type);
    const int64_t *shape = checked->shape;
    int64_t weights = 1;
    for (int i = 0; i < TENSOR_MAX_DIMS; i++)
        if (shape[i] < 1 || MUL_OVERFLOWS(weights, shape[i], &weights) || weights > most_weights)
            return FAIL(error, STOKER_INVALID,
                        "tensor %s has the impossible shape [%" PRId64 ", %" PRId64 ", %" PRId64
                        ", %" PRId64 "]",
                        checked->name, shape[0], shape[1], shape[2], shape[3]);
    if (shape[0] % traits->block_weights)
        return FAIL(error, STOKER_INVALID,
                    "tensor %s has an impossible shape: rows of %" PRId64
                    " weights are not whole %s blocks of %d",
                    checked->name, shape[0], traits->name, traits->block_weights);
    checked->row_bytes = type_size(checked->type, (size_t)shape[0]);
    return STOKER_OK;
}

static int compare_tensors(const void *a, const void *b) {
    return strcmp((*(const tensor *const *)a)->name, (*(const tensor *const *)b)->name);
}

static stoker_status index_tensors(model_file *file, stoker_error *error) {
    const size_t count = file->tensors.count;
    struct name_index *index =
        arena_alloc(&file->memory, 1, sizeof *index + count * sizeof(void *));
    if (file->memory.failed)
        return FAIL_MEMORY(error);
    index->count = count;
    for (size_t i = 0; i < count; i++) {
        TRY(tensor_check_shape(&file->tensors.items[i], error));
        index->sorted[i] = &file->tensors.items[i];
    }
    qsort(index->sorted, count, sizeof index->sorted[0], compare_tensors);
    for (size_t i = 1; i < count; i++)
        if (compare_tensors(&index->sorted[i - 1], &index->sorted[i]) == 0)
            return FAIL(error, STOKER_INVALID, "tensor %s appears twice", index->sorted[i]->name);
    file->tensor_index = index;
    return STOKER_OK;
}

stoker_status model_file_finish(model_file *file, stoker_error *error) {
    const stoker_status status = index_tensors(file, error);
    if (status != STOKER_OK)
        error_prefix(error, "%s", file->path);
    return status;
}

const tensor *model_file_tensor(const model_file *file, const char *name) {
    const struct name_index *index = file->tensor_index;
    const tensor *wanted = &(tensor){.name = name};
    const tensor *const *found =
        index ? bsearch(&wanted, index->sorted, index->count, sizeof wanted, compare_tensors)
              : NULL;
    return found ? *found : NULL;
}
