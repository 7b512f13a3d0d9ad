#include "backend/vulkan/pools.h"

#include <stdlib.h>

stoker_status item_pool_create(item_pool *self, const gpu *owner, uint64_t item_bytes, int count,
                               stoker_error *error) {
    /* Where memory is the host's, small slabs let it grow with the context. */
    const uint64_t slab_bytes = MIN(owner->info.kind == DEVICE_DISCRETE_GPU ? 1000000000 : 64 << 20,
                                    owner->info.largest_buffer);
    *self = (item_pool){owner, item_bytes, item_bytes ? count : 0};
    if (self->count == 0)
        return STOKER_OK;
    self->slab_items = (int)CLAMP(slab_bytes / item_bytes, 1, (uint64_t)count);
    self->slabs = calloc((size_t)DIV_UP(count, self->slab_items), sizeof *self->slabs);
    self->starts = calloc((size_t)count, sizeof *self->starts);
    return self->slabs && self->starts ? STOKER_OK : FAIL_MEMORY(error);
}

void item_pool_free(item_pool *self) {
    for (int i = 0; self->slabs && i < DIV_UP(self->count, self->slab_items); i++)
        gpu_buffer_free(self->owner, &self->slabs[i]);
    free(self->slabs);
    free(self->starts);
    *self = (item_pool){0};
}

stoker_status item_pool_commit(item_pool *self, int item, command_list *pending,
                               stoker_error *error) {
    if (self->starts[item])
        return STOKER_OK;
    gpu_buffer *slab = &self->slabs[item / self->slab_items];
    const int first = item - item % self->slab_items,
              count = MIN(self->slab_items, self->count - first);
    TRY(gpu_buffer_create(self->owner, (uint64_t)count * self->item_bytes, MEMORY_DEVICE, slab,
                          error));
    command_copy(pending, NULL, 0, slab, 0, slab->size);
    for (int i = 0; i < count; i++)
        self->starts[first + i] = slab->start + (uint64_t)i * self->item_bytes;
    return STOKER_OK;
}

stoker_status item_pool_copy(item_pool *self, int from, int to, command_list *pending,
                             stoker_error *error) {
    if (self->count == 0 || from == to)
        return STOKER_OK;
    TRY(item_pool_commit(self, from, pending, error));
    TRY(item_pool_commit(self, to, pending, error));
    const gpu_buffer *source = &self->slabs[from / self->slab_items],
                     *target = &self->slabs[to / self->slab_items];
    command_copy(pending, source, self->starts[from] - source->start, target,
                 self->starts[to] - target->start, self->item_bytes);
    return STOKER_OK;
}

void item_pool_transfer(const item_pool *self, int item, const gpu_buffer *host, bool to_host,
                        command_list *pending) {
    const gpu_buffer *slab = &self->slabs[item / self->slab_items];
    const uint64_t offset = self->starts[item] - slab->start;
    if (to_host)
        command_copy(pending, slab, offset, host, 0, self->item_bytes);
    else
        command_copy(pending, host, 0, slab, offset, self->item_bytes);
}
