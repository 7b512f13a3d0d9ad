/* Pages of the cache and recurrent states: equal items, in slabs that are allocated when first
 * needed. Shaders are told each item's slab, so no buffer has to hold them all. An item has a part
 * for each layer, and a slab keeps like parts together, so that one layer's reading stays within
 * the GPU's address translation cache. */
#pragma once

#include "backend/vulkan/commands.h"

/* A zeroed pool takes parts, and can be freed. */
typedef struct item_pool {
    const gpu *owner;
    ARRAY(uint64_t) part_bytes;
    uint64_t item_bytes;
    int count, slab_items;
    gpu_buffer *slabs;
    struct page_place *places; /* of each item, or zeros until its slab exists */
} item_pool;

stoker_status item_pool_add_part(item_pool *self, uint64_t bytes, stoker_error *error);
stoker_status item_pool_create(item_pool *self, const gpu *owner, int count, stoker_error *error);
void item_pool_free(item_pool *self);

/* Sets `places[item]`. A new slab is zeroed by a command added to `pending`. */
stoker_status item_pool_commit(item_pool *self, int item, command_list *pending,
                               stoker_error *error);
stoker_status item_pool_copy(item_pool *self, int from, int to, command_list *pending,
                             stoker_error *error);

/* For a committed item: commands that copy its parts to the start of `host`, or back. */
void item_pool_transfer(const item_pool *self, int item, const gpu_buffer *host, bool to_host,
                        command_list *pending);

/* For a committed item of one part. */
static inline address item_pool_start(const item_pool *self, int item) {
    return self->places[item].slab + self->places[item].index * self->item_bytes;
}
