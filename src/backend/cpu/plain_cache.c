/* A page's integers to and from plain floats, for a prompt that changes devices. */
#include "backend/cpu/kernels/page.h"
#include "backend/cpu/runner.h"

/* The `index`th of the signed numbers of `bits` bits in a word. */
static inline float number_in(int32_t word, int bits, int index) {
    return (float)((int32_t)((uint32_t)word << (32 - bits * (index + 1))) >> (32 - bits));
}

static void load_key(const head_layout *head, const page_head *page, int slot, float *key) {
    const float scale = page->key_scale[slot];
    if (head->key_bits == 8)
        for (int i = 0; i < head->key_size; i++)
            key[i] = scale * number_in(page->keys[i / 4][slot] ^ (int32_t)0x80808080, 8, i % 4);
    else
        for (int i = 0; i < head->key_size; i++)
            key[i] = scale * number_in(page->keys[i / 2][slot], 16, i % 2);
}

static void load_value(const head_layout *head, const uint8_t *stored, int slot, float *x) {
    const int bits = head->value_bits, per_word = 32 / bits;
    const float scale = ((const page_head *)stored)->value_scale[slot];
    for (int at = 0; at < head->value_size; at += STRIP_WORDS) {
        const int32_t *words = (const int32_t *)(stored + head->values_at) + strip_start(bits, at) +
                               slot / per_word * strip_stride(head, at);
        for (int i = 0; i < MIN(head->value_size - at, STRIP_WORDS); i++)
            x[at + i] = scale * number_in(words[i], bits, slot % per_word);
    }
}

static int entry_floats(const head_layout *head) {
    return head->key_size + (head->latent ? 0 : head->value_size);
}

void cpu_unpack_cache(runner *loaded, int cache, const void *page, float *plain) {
    const cpu_runner *self = loaded;
    const cache_plan *plan = &self->caches[cache];
    const head_layout *head = &plan->head;
    const int size = head->key_size;
    float ones[MAX_HEAD_SIZE];
    for (int i = 0; i < size; i++)
        ones[i] = 1;
    for (int kv_head = 0; kv_head < self->model->caches.items[cache].kv_heads; kv_head++) {
        const uint8_t *stored = (const uint8_t *)page + plan->offset + kv_head * head->bytes;
        for (int slot = 0; slot < PAGE_TOKENS; slot++, plain += entry_floats(head)) {
            load_key(head, (const page_head *)stored, slot, plain);
            if (!head->latent)
                load_value(head, stored, slot, plain + size);
            if (!plan->factors)
                continue;
            /* A second turn undoes the first, and the queries' factors undo the keys'. */
            const float *inverses = plan->factors + (2 * kv_head + 1) * size;
            self->kernels.spread(ones, size, plain);
            for (int i = 0; i < size; i++)
                plain[i] *= inverses[i];
        }
    }
}

void cpu_pack_cache(runner *loaded, int cache, const float *plain, void *page) {
    const cpu_runner *self = loaded;
    const cache_plan *plan = &self->caches[cache];
    const head_layout *head = &plan->head;
    const int size = head->key_size;
    for (int kv_head = 0; kv_head < self->model->caches.items[cache].kv_heads; kv_head++) {
        uint8_t *stored = (uint8_t *)page + plan->offset + kv_head * head->bytes;
        for (int slot = 0; slot < PAGE_TOKENS; slot++, plain += entry_floats(head)) {
            float key[MAX_HEAD_SIZE];
            memcpy(key, plain, (size_t)size * sizeof *key);
            if (plan->factors)
                self->kernels.spread(plan->factors + 2 * kv_head * size, size, key);
            self->kernels.store_key(head, key, stored, slot);
            if (!head->latent)
                self->kernels.store_value(head, plain + size, stored, slot);
        }
    }
}
