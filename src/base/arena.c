#include "base/arena.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_BLOCK_SIZE = 4 << 10, LARGEST_BLOCK_SIZE = 1 << 20 };

struct arena_block {
    struct arena_block *next;
    size_t used, capacity;
    alignas(max_align_t) unsigned char bytes[];
};

static struct arena_block *add_block(arena *owner, size_t size) {
    const size_t usual = CLAMP(owner->size, FIRST_BLOCK_SIZE, LARGEST_BLOCK_SIZE);
    const bool is_large = size > usual / 4;
    const size_t capacity = is_large ? size : usual;
    if (owner->limit && owner->size + capacity > owner->limit)
        return NULL;
    struct arena_block *block = calloc(1, sizeof *block + capacity);
    if (!block)
        return NULL;
    block->capacity = capacity;
    owner->size += capacity;
    /* A large allocation goes second, so that the room left in the first block is not lost. */
    struct arena_block **link = is_large && owner->blocks ? &owner->blocks->next : &owner->blocks;
    block->next = *link;
    *link = block;
    return block;
}

void *arena_alloc(arena *owner, size_t count, size_t size) {
    size_t total = 0;
    struct arena_block *block = NULL;
    if (!MUL_OVERFLOWS(count, size, &total) && total < SIZE_MAX / 4) {
        total = ROUND_UP(total, alignof(max_align_t));
        block = owner->blocks;
        if (!block || block->capacity - block->used < total)
            block = add_block(owner, total);
    }
    if (!block) {
        owner->failed = true;
        return NULL;
    }
    block->used += total;
    return block->bytes + block->used - total;
}

void *arena_copy(arena *owner, const void *data, size_t size) {
    void *copy = arena_alloc(owner, size + 1, 1);
    if (copy && size)
        memcpy(copy, data, size);
    return copy;
}

char *arena_string(arena *owner, const char *string) {
    return string ? arena_copy(owner, string, strlen(string)) : NULL;
}

char *arena_printf(arena *owner, const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    const int size = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (size < 0) {
        owner->failed = true;
        return NULL;
    }
    char *copy = arena_copy(owner, text, (size_t)size);
    free(text);
    return copy;
}

void arena_free(arena *owner) {
    while (owner->blocks) {
        struct arena_block *next = owner->blocks->next;
        free(owner->blocks);
        owner->blocks = next;
    }
    *owner = (arena){.limit = owner->limit};
}
