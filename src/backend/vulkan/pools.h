/* Pages of the cache and recurrent states: equal items, in slabs that are allocated when first
 * needed. Shaders are given each item's address, so no buffer has to hold them all. */
#pragma once

#include "backend/vulkan/commands.h"

/* A zeroed pool can be freed. */
typedef struct item_pool {
    const gpu *owner;
    uint64_t item_bytes;
    int count, slab_items;
    gpu_buffer *slabs;
    address *starts; /* of each item, or 0 until its slab exists */
} item_pool;

stoker_status item_pool_create(item_pool *self, const gpu *owner, uint64_t item_bytes, int count,
                               stoker_error *error);
void item_pool_free(item_pool *self);

/* Sets `starts[item]`. A new slab is zeroed by a command added to `pending`. */
stoker_status item_pool_commit(item_pool *self, int item, command_list *pending,
                               stoker_error *error);
stoker_status item_pool_copy(item_pool *self, int from, int to, command_list *pending,
                             stoker_error *error);

/* For a committed item: a command that copies it to the start of `host`, or back. */
void item_pool_transfer(const item_pool *self, int item, const gpu_buffer *host, bool to_host,
                        command_list *pending);
