#include "backend/vulkan/slots.h"

#include "base/half.h"

/* Halves in one head of a page. */
typedef struct head_layout {
    size_t key_columns, values_start, size;
} head_layout;

static head_layout layout_of(const kv_cache *cache) {
    const size_t key_columns = ROUND_UP((size_t)cache->key_size, HEAD_PADDING);
    return (head_layout){key_columns, PAGE_TOKENS * key_columns,
                         cache_bytes(cache) / (size_t)cache->kv_heads / sizeof(uint16_t)};
}

static size_t half_at(size_t row, size_t column, size_t columns) {
    return ((row / 8 * (columns / 8) + column / 8) * 8 + row % 8) * 8 + column % 8;
}

/* Moves the pairs of positions in eight rows of values, as pair_at_place in tiles.glsl does. */
static void reorder_rows(uint8_t *rows, size_t shares, bool to_natural) {
    uint16_t before[8 * PAGE_TOKENS];
    memcpy(before, rows, sizeof before);
    for (size_t place = 0; place < PAGE_TOKENS / 2; place++) {
        const size_t pair =
            (place / (4 * shares) * shares + place % shares) * 4 + place / shares % 4;
        const size_t natural = half_at(0, 2 * place, PAGE_TOKENS),
                     stored = half_at(0, 2 * pair, PAGE_TOKENS);
        for (size_t row = 0; row < 8; row++)
            memcpy(rows + sizeof *before * ((to_natural ? natural : stored) + 8 * row),
                   &before[(to_natural ? stored : natural) + 8 * row], 2 * sizeof *before);
    }
}

static void reorder_values(const gpu_runner *self, slot_kind kind, uint8_t *page, bool to_natural) {
    const size_t shares = (size_t)self->choice.roles[ROLE_PROMPT_ATTENTION].shares;
    for (size_t i = 0; kind != SLOT_STATE && shares > 1 && i < self->model->caches.count; i++) {
        const kv_cache *cache = &self->model->caches.items[i];
        if ((cache->window ? POOL_WINDOW : POOL_FULL) != (page_pool)kind)
            continue;
        const head_layout head = layout_of(cache);
        for (int each = 0; each < cache->kv_heads; each++, page += head.size * sizeof(uint16_t))
            for (size_t at = head.values_start; at < head.size; at += 8 * PAGE_TOKENS)
                reorder_rows(page + at * sizeof(uint16_t), shares, to_natural);
    }
}

static stoker_status prepare_transfer(gpu_runner *self, slot_kind kind, int slot,
                                      stoker_error *error) {
    const memory_plan *sizes = &self->memory;
    const uint64_t largest =
        MAX(MAX(sizes->page[POOL_FULL], sizes->page[POOL_WINDOW]), sizes->state);
    if (!self->transfer.handle)
        TRY(gpu_buffer_create(&self->session->hardware, largest, MEMORY_HOST, &self->transfer,
                              error));
    return item_pool_commit(gpu_runner_pool(self, kind), slot, &self->pending, error);
}

stoker_status slot_save(gpu_runner *self, slot_kind kind, int slot, void *bytes,
                        stoker_error *error) {
    TRY(prepare_transfer(self, kind, slot, error));
    item_pool_transfer(gpu_runner_pool(self, kind), slot, &self->transfer, true, &self->pending);
    TRY(command_queue_run(&self->session->queue, &self->pending, error));
    memcpy(bytes, self->transfer.mapped, gpu_runner_pool(self, kind)->item_bytes);
    reorder_values(self, kind, bytes, true);
    return STOKER_OK;
}

stoker_status slot_restore(gpu_runner *self, slot_kind kind, int slot, const void *bytes,
                           stoker_error *error) {
    TRY(prepare_transfer(self, kind, slot, error));
    memcpy(self->transfer.mapped, bytes, gpu_runner_pool(self, kind)->item_bytes);
    reorder_values(self, kind, self->transfer.mapped, false);
    item_pool_transfer(gpu_runner_pool(self, kind), slot, &self->transfer, false, &self->pending);
    return command_queue_run(&self->session->queue, &self->pending, error);
}

void saved_cache_unpack(const graph *model, int cache, const void *page, float *plain) {
    const kv_cache *form = &model->caches.items[cache];
    const head_layout head = layout_of(form);
    const uint16_t *halves = (const uint16_t *)page + cache_offset(model, cache) / sizeof *halves;
    for (int each = 0; each < form->kv_heads; each++, halves += head.size)
        for (size_t position = 0; position < PAGE_TOKENS; position++) {
            for (size_t i = 0; i < (size_t)form->key_size; i++)
                *plain++ = f16_to_float(halves[half_at(position, i, head.key_columns)]);
            for (size_t i = 0; !form->latent && i < (size_t)form->value_size; i++)
                *plain++ =
                    f16_to_float(halves[head.values_start + half_at(i, position, PAGE_TOKENS)]);
        }
}

static uint16_t finite_half(float number) {
    return f16_from_float(number >= -65504 ? MIN(number, 65504) : number < 0 ? -65504 : 0);
}

void saved_cache_pack(const graph *model, int cache, const float *plain, void *page) {
    const kv_cache *form = &model->caches.items[cache];
    const head_layout head = layout_of(form);
    uint16_t *halves = (uint16_t *)page + cache_offset(model, cache) / sizeof *halves;
    memset(halves, 0, cache_bytes(form));
    for (int each = 0; each < form->kv_heads; each++, halves += head.size)
        for (size_t position = 0; position < PAGE_TOKENS; position++) {
            const float *values = form->latent ? plain : plain + form->key_size;
            for (size_t i = 0; i < (size_t)form->key_size; i++)
                halves[half_at(position, i, head.key_columns)] = finite_half(plain[i]);
            for (size_t i = 0; i < (size_t)form->value_size; i++)
                halves[head.values_start + half_at(i, position, PAGE_TOKENS)] =
                    finite_half(values[i]);
            plain += form->key_size + (form->latent ? 0 : form->value_size);
        }
}
