/* The host's pages to and from plain floats, for a prompt that changes devices. */
#include "backend/openvino/host_cache.h"
#include "backend/openvino/translate.h"
#include "base/half.h"

static const rope *rope_of(const graph *model, int cache) {
    const node *filler = model->nodes.items;
    while (filler->kind != OP_ATTENTION || filler->attention.cache != cache)
        filler++;
    return &filler->attention.rope;
}

static void convert_row(const host_cache *self, void *stored, float *plain, const rope *turn,
                        int size, bool packs) {
    const float largest_half = 65504;
    for (int i = 0; i < size; i++) {
        float *number = plain + source_column(turn, i);
        if (self->element_size == sizeof(float) && packs)
            ((float *)stored)[i] = *number;
        else if (self->element_size == sizeof(float))
            *number = ((float *)stored)[i];
        else if (packs)
            ((uint16_t *)stored)[i] = f16_from_float(CLAMP(*number, -largest_half, largest_half));
        else
            *number = f16_to_float(((uint16_t *)stored)[i]);
    }
}

void host_cache_convert(const host_cache *self, int index, void *page, float *plain, bool packs) {
    const kv_cache *cache = &self->model->caches.items[index];
    const rope *turn = rope_of(self->model, index);
    const size_t rows = (size_t)cache->kv_heads * PAGE_TOKENS, size = self->element_size;
    const int values = cache->latent ? 0 : cache->value_size;
    uint8_t *keys = (uint8_t *)page + self->offsets[index];
    uint8_t *after_keys = keys + rows * cache->key_size * size;
    for (size_t row = 0; row < rows; row++, plain += cache->key_size + values) {
        convert_row(self, keys + row * cache->key_size * size, plain, turn, cache->key_size, packs);
        convert_row(self, after_keys + row * values * size, plain + cache->key_size, &(rope){0},
                    values, packs);
    }
}
