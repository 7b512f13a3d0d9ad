#include "backend/openvino/host_cache.h"

#include "base/machine.h"

/* Devices use page-aligned memory without a copy. */
enum { MAPPING_ALIGNMENT = 4096 };

static size_t page_key_bytes(const host_cache *self, const kv_cache *cache) {
    return self->element_size * cache->kv_heads * PAGE_TOKENS * cache->key_size;
}

stoker_status host_cache_plan(host_cache *self, const graph *model, element type,
                              stoker_error *error) {
    *self = (host_cache){.model = model, .element_size = (size_t)element_bits(type) / 8};
    self->offsets = ARENA_NEW(&self->memory, size_t, model->caches.count + 1);
    if (!self->offsets)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < model->caches.count; i++) {
        const kv_cache *cache = &model->caches.items[i];
        const size_t keys = page_key_bytes(self, cache);
        self->offsets[i] = self->page_bytes[cache_pool(cache)];
        self->page_bytes[cache_pool(cache)] +=
            keys + (cache->latent ? 0 : keys / cache->key_size * cache->value_size);
    }
    return STOKER_OK;
}

stoker_status host_cache_allocate(host_cache *self, const step_limits *limits,
                                  stoker_error *error) {
    const size_t state_bytes =
        ROUND_UP(self->model->state_floats * sizeof(float), MAPPING_ALIGNMENT);
    size_t size = state_bytes * (limits->states + 1) + 1;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        size += self->page_bytes[pool] * limits->pages[pool];
    self->states = ARENA_NEW(&self->memory, float *, limits->states + 1);
    uint8_t *next = self->mapping = self->states ? pages_alloc(size, false) : NULL;
    if (!next)
        return FAIL_MEMORY(error);
    self->mapped_bytes = size;
    for (int i = 0; i <= limits->states; i++, next += state_bytes)
        self->states[i] = (float *)next;
    self->spare_state = self->states[limits->states];
    for (page_pool pool = 0; pool < POOL_COUNT; pool++) {
        self->pages[pool] = next;
        next += self->page_bytes[pool] * limits->pages[pool];
    }
    return STOKER_OK;
}

void host_cache_free(host_cache *self) {
    if (self->mapping)
        pages_free(self->mapping, self->mapped_bytes);
    arena_free(&self->memory);
    *self = (host_cache){0};
}

size_t dense_rows_bytes(const host_cache *self, const port *source, int slots) {
    return self->element_size * source->shape.at[1] * slots * source->shape.at[3];
}

static void copy_rows(const host_cache *self, const step_sequence *sequence, int first, int end,
                      dense_rows dense, bool into_pages) {
    const kv_cache *cache = cache_of(self->model, dense.source->owner);
    const page_pool pool = cache_pool(cache);
    const size_t row_bytes = self->element_size * dense.source->shape.at[3];
    const size_t offset = self->offsets[dense.source->owner->attention.cache] +
                          (dense.source->kind == PORT_VALUES ? page_key_bytes(self, cache) : 0);
    for (int position = first, count; position < end; position += count) {
        const int row = position % PAGE_TOKENS, slot = (position - dense.base) % dense.slots;
        count = MIN(end - position, MIN(PAGE_TOKENS - row, dense.slots - slot));
        uint8_t *page = self->pages[pool] + offset +
                        self->page_bytes[pool] * sequence->pages[pool][position / PAGE_TOKENS];
        for (size_t head = 0; head < (size_t)cache->kv_heads; head++) {
            uint8_t *paged = page + (head * PAGE_TOKENS + row) * row_bytes;
            uint8_t *packed = dense.data + (head * dense.slots + slot) * row_bytes;
            memcpy(into_pages ? paged : packed, into_pages ? packed : paged, count * row_bytes);
        }
    }
}

void host_cache_read(const host_cache *self, const step_sequence *sequence, int first, int end,
                     dense_rows to) {
    copy_rows(self, sequence, first, end, to, false);
}

void host_cache_write(host_cache *self, const step_sequence *sequence, int first, int end,
                      dense_rows from) {
    copy_rows(self, sequence, first, end, from, true);
}
