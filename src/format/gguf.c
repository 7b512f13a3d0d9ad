/* Reads GGUF versions 2 and 3. Nothing in the file is trusted, and no weight is touched. */
#include "format/gguf.h"

#include "base/stand_in.h"

#include <ctype.h>
#include <inttypes.h>

enum {
    MAX_KEYS = 4096,
    MAX_TENSORS = 1 << 16,
    MAX_NAME_SIZE = 512,
    MAX_ALIGNMENT = 1 << 24,
};

typedef struct reader {
    model_file *file; /* takes the keys and tensors */
    file_map map;
    size_t at;
    stoker_error *error;
} reader;

static stoker_status fail_truncated(const reader *in) {
    return FAIL(in->error, STOKER_INVALID,
                "the file is truncated: it ends inside its header, after %zu bytes", in->map.size);
}

static inline stoker_status take(reader *in, uint64_t count, size_t size, const void **data) {
    uint64_t total;
    if (MUL_OVERFLOWS(count, size, &total) || total > in->map.size - in->at)
        return fail_truncated(in);
    *data = in->map.data + in->at;
    in->at += total;
    return STOKER_OK;
}

static inline stoker_status read_value(reader *in, void *value, size_t size) {
    const void *data = NULL;
    TRY(take(in, 1, size, &data));
    memcpy(value, data, size);
    return STOKER_OK;
}

#define READ(in, value) read_value(in, value, sizeof *(value))

static inline stoker_status read_string(reader *in, slice *text) {
    uint64_t size;
    const void *data = NULL;
    TRY(READ(in, &size));
    TRY(take(in, size, 1, &data));
    *text = (slice){data, size};
    return STOKER_OK;
}

/* Names end up in messages, so they must be short and printable. */
static stoker_status read_name(reader *in, const char *what, const char **name) {
    const size_t start = in->at;
    slice text;
    TRY(read_string(in, &text));
    bool printable = text.size > 0 && text.size <= MAX_NAME_SIZE;
    for (size_t i = 0; printable && i < text.size; i++)
        printable = (uint8_t)text.data[i] >= ' ';
    if (!printable)
        return FAIL(in->error, STOKER_INVALID, "the file is damaged: no %s name at byte %zu", what,
                    start);
    *name = arena_copy(&in->file->memory, text.data, text.size);
    return *name ? STOKER_OK : FAIL_MEMORY(in->error);
}

/* ---- What kind of file is it? ---- */

stoker_status fail_other_format(file_map map, const char *expected, stoker_error *error) {
    TRY(refuse_stand_in(map, error));
    if (strcmp(expected, "GGUF") == 0 && map.size > 10 &&
        memcmp(map.data + 4, "\0\0\0\0{\"", 6) == 0)
        return FAIL(error, STOKER_INVALID,
                    "the file is a safetensors file; give its folder, which must also hold "
                    "config.json");

    char magic[5] = {0};
    uint8_t bytes[4] = {0};
    memcpy(bytes, map.data, MIN(map.size, sizeof bytes));
    for (size_t i = 0; i < MIN(map.size, sizeof bytes); i++)
        magic[i] = (char)(bytes[i] >= ' ' && bytes[i] <= '~' ? bytes[i] : '.');
    return FAIL(error, STOKER_INVALID, "not a %s file: its magic is \"%s\" (%02x %02x %02x %02x)",
                expected, magic, bytes[0], bytes[1], bytes[2], bytes[3]);
}

static stoker_status read_version(reader *in) {
    if (in->map.size == 0 || memcmp(in->map.data, GGUF_MAGIC, MIN(in->map.size, 4)) != 0)
        return fail_other_format(in->map, "GGUF", in->error);
    uint32_t magic, version;
    TRY(READ(in, &magic));
    TRY(READ(in, &version));
    if (version == 2U << 24 || version == 3U << 24)
        return FAIL(in->error, STOKER_UNSUPPORTED, "big-endian GGUF files are not supported");
    if (version != 2 && version != 3)
        return FAIL(in->error, STOKER_UNSUPPORTED,
                    "GGUF version %" PRIu32 " is not supported, only 2 and 3", version);
    in->file->format = version == 2 ? "GGUF v2" : "GGUF v3";
    return STOKER_OK;
}

/* ---- Keys ---- */

static stoker_status read_strings(reader *in, meta_entry *entry) {
    if (entry->count > (in->map.size - in->at) / sizeof(uint64_t))
        return fail_truncated(in);
    slice *strings = ARENA_NEW(&in->file->memory, slice, entry->count);
    if (!strings)
        return FAIL_MEMORY(in->error);
    for (size_t i = 0; i < entry->count; i++)
        TRY(read_string(in, &strings[i]));
    if (!entry->is_array) /* meta_string promises a NUL */
        strings->data = arena_copy(&in->file->memory, strings->data, strings->size);
    entry->data = strings;
    return in->file->memory.failed ? FAIL_MEMORY(in->error) : STOKER_OK;
}

static stoker_status read_entry(reader *in) {
    meta_entry entry = {0};
    uint32_t type;
    uint64_t count = 1;
    TRY(read_name(in, "key", &entry.key));
    if (meta_find(in->file, entry.key))
        return FAIL(in->error, STOKER_INVALID, "key %s appears twice", entry.key);
    TRY(READ(in, &type));
    if (type == GGUF_ARRAY) {
        entry.is_array = true;
        TRY(READ(in, &type));
        TRY(READ(in, &count));
    }
    if (type == GGUF_ARRAY)
        return FAIL(in->error, STOKER_UNSUPPORTED, "key %s is an array of arrays", entry.key);
    if (type != META_STRING && meta_type_size(type) == 0)
        return FAIL(in->error, STOKER_INVALID, "key %s has the unknown value type %" PRIu32,
                    entry.key, type);
    if (count > INT32_MAX)
        return FAIL(in->error, STOKER_INVALID, "key %s has an impossible length: %" PRIu64,
                    entry.key, count);
    entry.type = (meta_type)type;
    entry.count = count;
    TRY(type == META_STRING ? read_strings(in, &entry)
                            : take(in, count, meta_type_size(type), &entry.data));
    return ARRAY_PUSH(&in->file->entries, entry) ? STOKER_OK : FAIL_MEMORY(in->error);
}

/* ---- Tensors ---- */

static stoker_status fail_tensor_type(const reader *in, const char *name, uint32_t type) {
    static const char *const others[] = {
        [4] = "Q4_2, withdrawn",        [5] = "Q4_3, withdrawn",
        [9] = "Q8_1, not for weights",  [15] = "Q8_K, not for weights",
        [24] = "I8, not for weights",   [25] = "I16, not for weights",
        [26] = "I32, not for weights",  [27] = "I64, not for weights",
        [28] = "F64, not for weights",  [31] = "Q4_0_4_4, withdrawn",
        [32] = "Q4_0_4_8, withdrawn",   [33] = "Q4_0_8_8, withdrawn",
        [36] = "IQ4_NL_4_4, withdrawn", [37] = "IQ4_NL_4_8, withdrawn",
        [38] = "IQ4_NL_8_8, withdrawn",
    };
    const char *what = type < COUNT_OF(others) ? others[type]
                       : type >= 97 ? "unknown; forks such as ik_llama.cpp use this range"
                                    : "unknown";
    return FAIL(in->error, STOKER_UNSUPPORTED,
                "tensor %s has the unsupported tensor type %" PRIu32 " (%s)", name, type, what);
}

static stoker_status read_tensor(reader *in, tensor *found, uint64_t *offset) {
    uint32_t dims, type;
    *found = (tensor){.shape = {1, 1, 1, 1}, .mapped = true};
    TRY(read_name(in, "tensor", &found->name));
    TRY(READ(in, &dims));
    if (dims > TENSOR_MAX_DIMS)
        return FAIL(in->error, STOKER_INVALID,
                    "tensor %s has an impossible shape: %" PRIu32 " dimensions", found->name, dims);
    for (uint32_t i = 0; i < dims; i++)
        TRY(READ(in, &found->shape[i]));
    TRY(READ(in, &type));
    TRY(READ(in, offset));
    if (!type_traits_of(type))
        return fail_tensor_type(in, found->name, type);
    found->dims = MAX((int)dims, 1);
    found->type = (tensor_type)type;
    return tensor_check_shape(found, in->error);
}

/* The data starts after the last description, so the tensors can be placed only then. */
static stoker_status place_tensors(reader *in, const uint64_t *offsets) {
    const char *key = "general.alignment";
    const int64_t alignment =
        meta_find(in->file, key) ? meta_integer(in->file, key, 0) : GGUF_ALIGNMENT;
    if (alignment < 1 || alignment > MAX_ALIGNMENT || (alignment & (alignment - 1)))
        return FAIL(in->error, STOKER_INVALID, "%s is not a usable power of two", key);

    const uint64_t start = ROUND_UP(in->at, (uint64_t)alignment);
    uint64_t needed = 0, total = start;
    for (size_t i = 0; i < in->file->tensors.count; i++) {
        const tensor *placed = &in->file->tensors.items[i];
        if (offsets[i] % (uint64_t)alignment || offsets[i] >> 56)
            return FAIL(in->error, STOKER_INVALID, "tensor %s has the impossible offset %" PRIu64,
                        placed->name, offsets[i]);
        needed = MAX(needed, start + offsets[i] + tensor_bytes(placed));
        total += tensor_bytes(placed);
    }
    if (needed > in->map.size)
        return FAIL(in->error, STOKER_INVALID,
                    "the file is truncated: it has %zu bytes and should have %" PRIu64,
                    in->map.size, needed);
    /* Otherwise a small file could ask for any amount of memory. */
    if (needed && total > needed)
        return FAIL(in->error, STOKER_INVALID, "the file is damaged: its tensors overlap");
    for (size_t i = 0; i < in->file->tensors.count; i++)
        in->file->tensors.items[i].data = in->map.data + start + offsets[i];
    return STOKER_OK;
}

static stoker_status read_contents(reader *in) {
    uint64_t tensor_count, key_count;
    TRY(read_version(in));
    TRY(READ(in, &tensor_count));
    TRY(READ(in, &key_count));
    if (tensor_count > MAX_TENSORS)
        return FAIL(in->error, STOKER_INVALID, "impossible tensor count: %" PRIu64, tensor_count);
    if (key_count > MAX_KEYS)
        return FAIL(in->error, STOKER_INVALID, "impossible key count: %" PRIu64, key_count);
    for (uint64_t i = 0; i < key_count; i++)
        TRY(read_entry(in));

    uint64_t *offsets = ARENA_NEW(&in->file->memory, uint64_t, tensor_count);
    if (!offsets)
        return FAIL_MEMORY(in->error);
    for (uint64_t i = 0; i < tensor_count; i++) {
        tensor found;
        TRY(read_tensor(in, &found, &offsets[i]));
        if (!ARRAY_PUSH(&in->file->tensors, found))
            return FAIL_MEMORY(in->error);
    }
    return place_tensors(in, offsets);
}

/* Reads `path` into `contents`, with `owner` keeping the mapping. */
static stoker_status read_file(model_file *owner, const char *path, model_file *contents,
                               stoker_error *error) {
    reader in = {.file = contents, .error = error};
    TRY(model_file_map(owner, path, &in.map, error));
    const stoker_status status = read_contents(&in);
    if (status != STOKER_OK)
        error_prefix(error, "%s", path);
    return status;
}

/* ---- Shards ---- */

size_t shard_stem(slice name, const char *extension, int *number, int *count) {
    const slice pattern = SLICE("-#####-of-#####"), ending = slice_of(extension);
    if (name.size < pattern.size + ending.size || !slice_ends_with(name, ending))
        return NOT_FOUND;
    const size_t stem = name.size - ending.size - pattern.size;
    *number = *count = 0;
    for (size_t i = 0; i < pattern.size; i++) {
        const char found = name.data[stem + i];
        int *value = i < pattern.size / 2 ? number : count;
        if (pattern.data[i] == '#' && isdigit((uint8_t)found))
            *value = *value * 10 + (found - '0');
        else if (pattern.data[i] == '#' || pattern.data[i] != found)
            return NOT_FOUND;
    }
    return stem;
}

size_t gguf_model_stem(const char *path) {
    const slice name = slice_of(path);
    const char *base = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    if (!slice_ends_with(name, SLICE(".gguf")) || strstr(base, "mmproj") ||
        strncmp(base, "imatrix", 7) == 0 || strncmp(base, "mtp-", 4) == 0)
        return NOT_FOUND;
    int number, count;
    const size_t stem = shard_stem(name, ".gguf", &number, &count);
    return stem == NOT_FOUND ? name.size - strlen(".gguf") : number == 1 ? stem : NOT_FOUND;
}

stoker_status gguf_in_folder(arena *owner, const char *folder, const char **path,
                             stoker_error *error) {
    const char **names, *models[2] = {0};
    size_t count, found = 0;
    *path = NULL;
    TRY(folder_list(owner, folder, &names, &count, error));
    for (size_t i = 0; i < count; i++) {
        if (slice_ends_with(slice_of(names[i]), SLICE(".safetensors")) ||
            slice_ends_with(slice_of(names[i]), SLICE("_model.xml")))
            return STOKER_OK;
        if (gguf_model_stem(names[i]) != NOT_FOUND && found++ < COUNT_OF(models))
            models[found - 1] = names[i];
    }
    if (found > 1)
        return FAIL(error, STOKER_INVALID, "%s: the folder holds %zu models (%s, %s%s); name one",
                    folder, found, models[0], models[1], found > 2 ? ", ..." : "");
    if (found && !(*path = arena_printf(owner, "%s/%s", folder, models[0])))
        return FAIL_MEMORY(error);
    return STOKER_OK;
}

static stoker_status add_shard(model_file *file, slice stem, int number, int count,
                               stoker_error *error) {
    const char *path =
        arena_printf(&file->memory, GGUF_SHARD_NAME, SLICE_ARGS(stem), number, count);
    if (!path)
        return FAIL_MEMORY(error);
    if (!file_stat(path).exists)
        return FAIL(error, STOKER_IO, "%s: shard %d of %d is missing", path, number, count);
    model_file *shard;
    TRY(model_file_create(path, "", &shard, error));
    stoker_status status = read_file(file, path, shard, error);
    if (status == STOKER_OK && (meta_integer(shard, "split.no", -1) != number - 1 ||
                                meta_integer(shard, "split.count", -1) != count))
        status =
            FAIL(error, STOKER_INVALID, "%s: the file is not shard %d of %d", path, number, count);
    for (size_t i = 0; status == STOKER_OK && i < shard->tensors.count; i++)
        model_file_add_tensor(file, &shard->tensors.items[i]);
    model_file_free(shard);
    return status;
}

static stoker_status add_shards(model_file *file, stoker_error *error) {
    const int64_t declared = meta_integer(file, "split.count", 1);
    if (declared <= 1)
        return STOKER_OK;
    const slice path = slice_of(file->path);
    int number, count;
    const size_t stem = shard_stem(path, ".gguf", &number, &count);
    if (meta_integer(file, "split.no", 0) != 0)
        return FAIL(error, STOKER_INVALID,
                    "%s: the file is a later shard; give the one named -00001-of-%05" PRId64,
                    file->path, declared);
    if (stem == NOT_FOUND || number != 1 || count != declared)
        return FAIL(error, STOKER_INVALID,
                    "%s: the file is the first of %" PRId64
                    " shards, so its name must end in -00001-of-%05" PRId64 ".gguf",
                    file->path, declared, declared);
    for (number = 2; number <= count; number++)
        TRY(add_shard(file, slice_range(path, 0, stem), number, count, error));
    const int64_t found = (int64_t)file->tensors.count;
    const int64_t expected = meta_integer(file, "split.tensors.count", found);
    if (found != expected && !file->memory.failed)
        return FAIL(error, STOKER_INVALID,
                    "%s: the shards hold %" PRId64 " tensors and should hold %" PRId64, file->path,
                    found, expected);
    return STOKER_OK;
}

stoker_status gguf_open(const char *path, model_file **file, stoker_error *error) {
    TRY(model_file_create(path, "GGUF", file, error));
    stoker_status status = read_file(*file, path, *file, error);
    if (status == STOKER_OK)
        status = add_shards(*file, error);
    if (status == STOKER_OK)
        status = model_file_finish(*file, error);
    if (status != STOKER_OK) {
        model_file_free(*file);
        *file = NULL;
    }
    return status;
}
