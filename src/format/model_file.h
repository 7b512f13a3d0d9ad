/* A model's metadata and tensors under GGUF's keys, names and layouts, whatever it was stored as.
 * Once opened it is only read, by any thread. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "base/error.h"
#include "base/file.h"
#include "format/tensor.h"

/* The numbers are GGUF's. */
typedef enum meta_type {
    META_U8,
    META_I8,
    META_U16,
    META_I16,
    META_U32,
    META_I32,
    META_F32,
    META_BOOL,
    META_STRING,
    META_U64 = 10,
    META_I64,
    META_F64,
} meta_type;

/* Of one packed number; 0 for anything else. */
size_t meta_type_size(uint32_t type);

/* A scalar is an entry of one element. */
typedef struct meta_entry {
    const char *key;
    meta_type type;
    bool is_array;
    size_t count;
    const void *data; /* packed numbers, maybe unaligned, or an array of `slice` */
} meta_entry;

typedef struct model_file {
    arena memory; /* owns whatever is not in a mapping */
    const char *path;
    const char *format; /* "GGUF v3", "safetensors", ... */
    uint64_t size;      /* of all its files */
    ARRAY(meta_entry) entries;
    ARRAY(tensor) tensors;
    ARRAY(file_map) maps;
    struct name_index *tensor_index;
} model_file;

/* Opens a GGUF file with all its shards. Says what the file is if it is something else. */
stoker_status gguf_open(const char *path, model_file **file, stoker_error *error);
void model_file_free(model_file *file);

/* These return NULL for what is absent. */
const meta_entry *meta_find(const model_file *file, const char *key);
const tensor *model_file_tensor(const model_file *file, const char *name);

/* Element `index` of an entry, which may be NULL. False if it is absent or of another kind; an
 * integer is a number too, and a bool an integer. */
bool meta_integer_at(const meta_entry *entry, size_t index, int64_t *value);
bool meta_number_at(const meta_entry *entry, size_t index, double *value);
bool meta_string_at(const meta_entry *entry, size_t index, slice *value);

/* Scalars, with the fallback for a key that is absent or of another kind. */
int64_t meta_integer(const model_file *file, const char *key, int64_t fallback);
double meta_number(const model_file *file, const char *key, double fallback);
const char *meta_string(const model_file *file, const char *key, const char *fallback);

/* For readers of other formats. Setting a key again replaces it. Keys, names and scalars are
 * copied; an array's data must outlive the file, as it does in `file->memory`. Running out of
 * memory shows in model_file_finish, which also checks the tensors and indexes them. */
stoker_status model_file_create(const char *path, const char *format, model_file **file,
                                stoker_error *error);
stoker_status model_file_map(model_file *file, const char *path, file_map *map,
                             stoker_error *error);
/* Says what a file is that is not of the `expected` format. */
stoker_status fail_other_format(file_map map, const char *expected, stoker_error *error);
void meta_set_u32(model_file *file, const char *key, uint32_t value);
void meta_set_f32(model_file *file, const char *key, float value);
void meta_set_bool(model_file *file, const char *key, bool value);
void meta_set_string(model_file *file, const char *key, slice value);
void meta_set_array(model_file *file, const char *key, meta_type type, const void *data,
                    size_t count);
void model_file_add_tensor(model_file *file, const tensor *added);
/* Sets `row_bytes` if the shape is possible for the type. */
stoker_status tensor_check_shape(tensor *checked, stoker_error *error);
stoker_status model_file_finish(model_file *file, stoker_error *error);
