/* What reading and writing GGUF share. */
#pragma once

#include "format/model_file.h"

#define GGUF_MAGIC "GGUF"

enum {
    GGUF_ARRAY = 9, /* the gap in meta_type */
    GGUF_ALIGNMENT = 32,
};

/* A shard's name, from its stem ("%.*s"), its number counted from 1, and the count. */
#define GGUF_SHARD_NAME "%.*s-%05d-of-%05d.gguf"

/* The size of what comes before a name's "-00002-of-00005" and `extension`, or NOT_FOUND. */
size_t shard_stem(slice name, const char *extension, int *number, int *count);

/* The size of a model's name without shard numbers, or NOT_FOUND if this file starts no model. */
size_t gguf_model_stem(const char *path);

/* Finds the one GGUF model in a folder; several are an error. `*path` is NULL if there is none, or
 * if the folder holds a checkpoint of another format. */
stoker_status gguf_in_folder(arena *owner, const char *folder, const char **path,
                             stoker_error *error);

/* Appends everything that comes before the weights, padded to the alignment. `tensors` take the
 * place of the file's own, and their data must follow in order, each padded likewise. */
void gguf_write_header(const model_file *file, const tensor *tensors, size_t tensor_count,
                       buffer *out);
