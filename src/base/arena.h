/* Memory for objects that die together. */
#pragma once

#include "base/common.h"

/* A zeroed arena is empty and ready. Not thread-safe. */
typedef struct arena {
    struct arena_block *blocks;
    size_t size;  /* bytes taken from the system */
    size_t limit; /* if not 0, allocations fail rather than pass it */
    bool failed;  /* set by any failure, so that a run of allocations needs one check */
} arena;

/* Zeroed and aligned for any type. These return NULL on overflow or when memory runs out. */
void *arena_alloc(arena *owner, size_t count, size_t size);
#define ARENA_NEW(owner, type, count) ((type *)arena_alloc(owner, count, sizeof(type)))

/* The copy is followed by a NUL. */
void *arena_copy(arena *owner, const void *data, size_t size);
char *arena_string(arena *owner, const char *string);
char *arena_printf(arena *owner, const char *format, ...) PRINTF_LIKE(2, 3);

/* Leaves the arena empty and usable. */
void arena_free(arena *owner);
