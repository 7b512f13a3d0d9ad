/* What reading and writing GGUF share. */
#pragma once

#include "format/model_file.h"

#define GGUF_MAGIC "GGUF"

enum {
    GGUF_ARRAY = 9, /* the gap in meta_type */
    GGUF_ALIGNMENT = 32,
};

/* A shard's name ends like "-00002-of-00005.gguf". Returns the size of what comes before that, or
 * NOT_FOUND for any other name. */
size_t gguf_shard_stem(slice name, int *number, int *count);
/* `number` counts from 1. NULL when memory runs out. */
char *gguf_shard_name(arena *owner, slice stem, int number, int count);
