/* Reads safetensors files: a 64-bit size, that much JSON, then the tensors' bytes. */
#include "format/safetensors.h"

#include "base/json.h"
#include "format/tensor_view.h"

#include <inttypes.h>
#include <stdlib.h>

enum { SIZE_BYTES = 8, MAX_HEADER_BYTES = 100000000, MXFP4_CODE_BYTES = 16 };

typedef struct reader {
    model_file *file;
    arena scratch;
    ARRAY(tensor) bytes; /* U8 tensors, whose halves of an MXFP4 pair may lie in different shards */
    uint64_t claimed;    /* bytes, by all the tensors so far */
    stoker_error *error;
} reader;

static const struct {
    const char *name;
    tensor_type type;
} dtypes[] = {
    {"F32", TYPE_F32},         {"F16", TYPE_F16},    {"BF16", TYPE_BF16},
    {"F8_E4M3", TYPE_F8_E4M3}, {"U8", TYPE_F8_E4M3}, /* which is read for its size alone */
};

static stoker_status read_type_and_shape(reader *in, const json *entry, tensor *read) {
    const char *dtype = json_string(json_get(entry, "dtype"), "");
    size_t known = 0;
    while (known < COUNT_OF(dtypes) && strcmp(dtype, dtypes[known].name) != 0)
        known++;
    if (known == COUNT_OF(dtypes))
        return FAIL(in->error, STOKER_UNSUPPORTED, "tensor %s has the unsupported type '%.20s'",
                    read->name, dtype);
    read->type = dtypes[known].type;

    const json *shape = json_get(entry, "shape");
    if (!json_is(shape, JSON_ARRAY))
        return FAIL(in->error, STOKER_INVALID, "tensor %s has no shape", read->name);
    const size_t dims = json_count(shape);
    read->dims = (int)CLAMP(dims, 1, TENSOR_MAX_DIMS);
    for (size_t i = 0; i < dims; i++) {
        /* Only a vision tower has more dimensions than a tensor here; they join the last. */
        int64_t *size = &read->shape[MIN(i, TENSOR_MAX_DIMS - 1)];
        const int64_t factor = json_integer(json_at(shape, dims - 1 - i), 0);
        if (factor < 1 || MUL_OVERFLOWS(*size, factor, size))
            *size = 0;
    }
    return tensor_check_shape(read, in->error);
}

static stoker_status read_tensor(reader *in, const json *entry, const uint8_t *data, size_t size) {
    tensor read = {.name = entry->key.data, .shape = {1, 1, 1, 1}, .mapped = true};
    TRY(read_type_and_shape(in, entry, &read));
    const json *offsets = json_get(entry, "data_offsets");
    const int64_t begin = json_integer(json_at(offsets, 0), -1);
    const int64_t end = json_integer(json_at(offsets, 1), -1);
    if (begin < 0 || end < begin || (uint64_t)(end - begin) != tensor_bytes(&read))
        return FAIL(in->error, STOKER_INVALID,
                    "tensor %s has data_offsets that do not match its %zu bytes", read.name,
                    tensor_bytes(&read));
    if ((uint64_t)end > size)
        return FAIL(in->error, STOKER_INVALID,
                    "the file is truncated: tensor %s ends at byte %" PRId64
                    " of its data, which has only %zu",
                    read.name, end, size);
    in->claimed += tensor_bytes(&read);
    if (in->claimed > in->file->size)
        return FAIL(in->error, STOKER_INVALID, "tensor %s overlaps others", read.name);
    read.data = data + begin;
    if (!slice_is(json_slice(json_get(entry, "dtype")), "U8"))
        model_file_add_tensor(in->file, &read);
    else if (!ARRAY_PUSH(&in->bytes, read))
        return FAIL_MEMORY(in->error);
    return STOKER_OK;
}

static stoker_status read_contents(reader *in, file_map map) {
    if (map.size == 0)
        return fail_other_format(map, "safetensors", in->error);
    if (map.size <= SIZE_BYTES)
        return FAIL(in->error, STOKER_INVALID, "the file is truncated: it has only %zu bytes",
                    map.size);
    uint64_t header_size;
    memcpy(&header_size, map.data, sizeof header_size);
    if (header_size > MAX_HEADER_BYTES || map.data[SIZE_BYTES] != '{')
        return fail_other_format(map, "safetensors", in->error);
    if (header_size > map.size - SIZE_BYTES)
        return FAIL(in->error, STOKER_INVALID,
                    "the file is truncated: its header needs %" PRIu64 " bytes, but it has %zu",
                    header_size + SIZE_BYTES, map.size);
    const json *header = NULL;
    const slice text = {(const char *)map.data + SIZE_BYTES, header_size};
    TRY(json_parse(&in->scratch, text, &header, in->error));
    const size_t start = SIZE_BYTES + header_size;
    JSON_EACH (entry, header)
        if (!slice_is(entry->key, "__metadata__"))
            TRY(read_tensor(in, entry, map.data + start, map.size - start));
    return STOKER_OK;
}

static stoker_status read_shard(reader *in, const char *path) {
    file_map map;
    if (!path)
        return FAIL_MEMORY(in->error);
    TRY(model_file_map(in->file, path, &map, in->error));
    const stoker_status status = read_contents(in, map);
    if (status != STOKER_OK)
        error_prefix(in->error, "%s", path);
    return status;
}

static int compare_strings(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static stoker_status read_listed_shards(reader *in, const char *folder, const char *index_path) {
    const json *index = NULL;
    TRY(json_parse_file(&in->scratch, index_path, &index, in->error));
    const json *places = json_get(index, "weight_map");
    const size_t count = json_count(places);
    if (count == 0)
        return FAIL(in->error, STOKER_INVALID, "%s: weight_map is missing or empty", index_path);
    const char **names = ARENA_NEW(&in->scratch, const char *, count);
    if (!names)
        return FAIL_MEMORY(in->error);
    for (size_t i = 0; i < count; i++) {
        names[i] = json_string(json_at(places, i), "");
        if (!names[i][0] || strpbrk(names[i], "/\\"))
            return FAIL(in->error, STOKER_INVALID, "%s: '%.200s' is not a file in this folder",
                        index_path, names[i]);
    }
    qsort(names, count, sizeof *names, compare_strings);
    for (size_t i = 0; i < count; i++)
        if (i == 0 || strcmp(names[i - 1], names[i]) != 0)
            TRY(read_shard(in, arena_printf(&in->scratch, "%s/%s", folder, names[i])));
    return STOKER_OK;
}

typedef struct mxfp4_pair {
    const uint8_t *codes, *scales;
    int64_t row_blocks;
} mxfp4_pair;

/* Here neighbouring weights share a byte. In GGUF's block, weights 16 apart do, after the scale. */
static void write_mxfp4_row(const void *context, int64_t row, uint8_t *bytes) {
    const mxfp4_pair *pair = context;
    for (int64_t block = row * pair->row_blocks; block < (row + 1) * pair->row_blocks; block++) {
        const uint8_t *low = pair->codes + block * MXFP4_CODE_BYTES;
        const uint8_t *high = low + MXFP4_CODE_BYTES / 2;
        *bytes++ = pair->scales[block];
        for (int i = 0; i < MXFP4_CODE_BYTES / 2; i++) {
            *bytes++ = (uint8_t)((low[i] & 0x0f) | high[i] << 4);
            *bytes++ = (uint8_t)(low[i] >> 4 | (high[i] & 0xf0));
        }
    }
}

static bool is_mxfp4_pair(const tensor *codes, const tensor *scales) {
    const slice name = slice_of(codes->name), suffix = SLICE("_blocks");
    if (!slice_ends_with(name, suffix))
        return false;
    const size_t stem = name.size - suffix.size;
    return strncmp(codes->name, scales->name, stem) == 0 &&
           strcmp(scales->name + stem, "_scales") == 0 && codes->shape[0] == MXFP4_CODE_BYTES &&
           scales->shape[3] == 1 &&
           memcmp(codes->shape + 1, scales->shape, 3 * sizeof *codes->shape) == 0;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const tensor *)a)->name, ((const tensor *)b)->name);
}

static stoker_status join_mxfp4_pairs(reader *in, const char *folder) {
    arena *memory = &in->file->memory;
    if (in->bytes.count > 0)
        qsort(in->bytes.items, in->bytes.count, sizeof(tensor), compare_names);
    for (size_t i = 0; i < in->bytes.count; i += 2) {
        const tensor *codes = &in->bytes.items[i], *scales = codes + 1;
        if (i + 1 == in->bytes.count || !is_mxfp4_pair(codes, scales))
            return FAIL(in->error, STOKER_UNSUPPORTED,
                        "%s: tensor %s has the type U8, but is not half of an MXFP4 pair", folder,
                        codes->name);
        const mxfp4_pair pair = {codes->data, scales->data, scales->shape[0]};
        tensor joined = *scales;
        joined.name = codes->name;
        joined.type = TYPE_MXFP4;
        joined.shape[0] *= 2 * MXFP4_CODE_BYTES;
        tensor_compute_rows(memory, &joined, write_mxfp4_row,
                            arena_copy(memory, &pair, sizeof pair));
        model_file_add_tensor(in->file, &joined);
    }
    return memory->failed ? FAIL_MEMORY(in->error) : STOKER_OK;
}

static stoker_status read_folder(reader *in, const char *folder) {
    const char *single = arena_printf(&in->scratch, "%s/model.safetensors", folder);
    const char *index = arena_printf(&in->scratch, "%s/model.safetensors.index.json", folder);
    if (!single || !index)
        return FAIL_MEMORY(in->error);
    if (file_stat(single).exists)
        TRY(read_shard(in, single));
    else if (file_stat(index).exists)
        TRY(read_listed_shards(in, folder, index));
    else
        return FAIL(in->error, STOKER_INVALID,
                    "%s: the folder holds neither model.safetensors nor "
                    "model.safetensors.index.json",
                    folder);
    return join_mxfp4_pairs(in, folder);
}

stoker_status safetensors_read(const char *folder, model_file *file, stoker_error *error) {
    reader in = {.file = file, .error = error};
    const stoker_status status = read_folder(&in, folder);
    free(in.bytes.items);
    arena_free(&in.scratch);
    return status;
}
