#include "backend/vulkan/pools.h"

#include <stdlib.h>

stoker_status item_pool_add_part(item_pool *self, uint64_t bytes, stoker_error *error) {
    self->item_bytes += bytes;
    return ARRAY_PUSH(&self->part_bytes, bytes) ? STOKER_OK : FAIL_MEMORY(error);
}

stoker_status item_pool_create(item_pool *self, const gpu *owner, int count, stoker_error *error) {
    /* Where memory is the host's, small slabs let it grow with the context. */
    const uint64_t slab_bytes = MIN(owner->info.kind == DEVICE_DISCRETE_GPU ? 1000000000 : 64 << 20,
                                    owner->info.largest_buffer);
    if (self->item_bytes == 0 || count == 0)
        return STOKER_OK;
    self->owner = owner;
    self->count = count;
    self->slab_items = (int)CLAMP(slab_bytes / self->item_bytes, 1, (uint64_t)count);
    self->slabs = calloc((size_t)DIV_UP(count, self->slab_items), sizeof *self->slabs);
    self->places = calloc((size_t)count, sizeof *self->places);
    return self->slabs && self->places ? STOKER_OK : FAIL_MEMORY(error);
}

void item_pool_free(item_pool *self) {
    for (int i = 0; self->slabs && i < DIV_UP(self->count, self->slab_items); i++)
        gpu_buffer_free(self->owner, &self->slabs[i]);
    free(self->slabs);
    free(self->places);
    free(self->part_bytes.items);
    *self = (item_pool){0};
}

stoker_status item_pool_commit(item_pool *self, int item, command_list *pending,
                               stoker_error *error) {
    if (self->places[item].slab)
        return STOKER_OK;
    gpu_buffer *slab = &self->slabs[item / self->slab_items];
    const int first = item - item % self->slab_items,
              count = MIN(self->slab_items, self->count - first);
    TRY(gpu_buffer_create(self->owner, (uint64_t)count * self->item_bytes, MEMORY_DEVICE, slab,
                          error));
    command_copy(pending, NULL, 0, slab, 0, slab->size);
    for (int i = 0; i < count; i++)
        self->places[first + i] = (struct page_place){slab->start, (uint32_t)i, (uint32_t)count};
    return STOKER_OK;
}

/* Item `index` of the `count` in a buffer. */
typedef struct item_side {
    const gpu_buffer *buffer;
    uint64_t index, count;
} item_side;

static item_side side_of(const item_pool *self, int item) {
    return (item_side){&self->slabs[item / self->slab_items], self->places[item].index,
                       self->places[item].count};
}

static void copy_parts(const item_pool *self, item_side from, item_side to, command_list *pending) {
    uint64_t before = 0;
    for (size_t i = 0; i < self->part_bytes.count; before += self->part_bytes.items[i++]) {
        const uint64_t size = self->part_bytes.items[i];
        command_add(pending, &(command){.source = from.buffer->handle,
                                        .target = to.buffer->handle,
                                        .range = {from.count * before + from.index * size,
                                                  to.count * before + to.index * size, size},
                                        .overlaps = i > 0});
    }
}

stoker_status item_pool_copy(item_pool *self, int from, int to, command_list *pending,
                             stoker_error *error) {
    if (self->count == 0 || from == to)
        return STOKER_OK;
    TRY(item_pool_commit(self, from, pending, error));
    TRY(item_pool_commit(self, to, pending, error));
    copy_parts(self, side_of(self, from), side_of(self, to), pending);
    return STOKER_OK;
}

void item_pool_transfer(const item_pool *self, int item, const gpu_buffer *host, bool to_host,
                        command_list *pending) {
    const item_side own = side_of(self, item), other = {host, 0, 1};
    copy_parts(self, to_host ? own : other, to_host ? other : own, pending);
}
