/* The kernels of attention, from storing a head to merging segments. */
#include "harness.h"

#include "../unit.h"
#include "backend/cpu/kernels/page.h"
#include "base/machine.h"

#include <math.h>

static const struct {
    const char *name;
    int key_bits, value_bits;
    bool latent;
    int timed_size;
} variants[] = {
    {"i16-128", 16, 16, false, 128}, {"i8-128", 8, 8, false, 128},  {"i16-64", 16, 16, false, 64},
    {"i8-64", 8, 8, false, 64},      {"i16-i8", 16, 8, false, 128}, {"latent", 16, 16, true, 576},
};

static const char *variant_name(int variant) {
    return variants[variant].name;
}

static void fill_pages(trial *self, const head_layout *head, uint8_t *pages, int count) {
    enum { DISTINCT = 4 };
    for (int position = 0; position < MIN(count, DISTINCT) * PAGE_TOKENS; position++) {
        uint8_t *page = pages + position / PAGE_TOKENS * head->bytes;
        self->kernels->store_key(head, trial_floats(self, (size_t)head->key_size), page,
                                 position % PAGE_TOKENS);
        if (!head->latent)
            self->kernels->store_value(head, trial_floats(self, (size_t)head->value_size), page,
                                       position % PAGE_TOKENS);
    }
    for (int page = DISTINCT; page < count; page++)
        memcpy(pages + page * head->bytes, pages + page % DISTINCT * head->bytes, head->bytes);
}

static void run_attend(trial *self) {
    const int size = self->timed ? variants[self->variant].timed_size : self->size;
    const bool latent = variants[self->variant].latent;
    const head_layout head =
        head_layout_of(&(kv_cache){1, size, latent ? size - size / 9 : size, latent},
                       variants[self->variant].key_bits, variants[self->variant].value_bits);
    const int page_count = !self->timed        ? 3
                           : self->tokens > 16 ? 128
                                               : (int)((256 << 20) / head.bytes);
    const int positions = page_count * PAGE_TOKENS;
    uint8_t *pages = pages_alloc(page_count * head.bytes, self->timed);
    assert_non_null(pages);
    fill_pages(self, &head, pages, page_count);
    int32_t *table = trial_alloc(self, page_count * sizeof *table);
    for (int i = 0; i < page_count; i++)
        table[i] = page_count - 1 - i;
    uint8_t *queries = trial_alloc(self, self->tokens * query_bytes(&head));
    for (int t = 0; t < self->tokens; t++) {
        packed_query *query = (packed_query *)(queries + t * query_bytes(&head));
        const float scale = self->input == INPUT_OUTLIERS ? 1e-4F : 0.3F;
        self->kernels->pack_query(&head, trial_floats(self, (size_t)size),
                                  scale / sqrtf((float)size), query);
        query->first = self->timed ? 0 : 5 * t;
        query->last = positions - (self->timed ? 1 : 5 * (self->tokens - t));
    }
    const size_t bytes = self->tokens * partial_bytes(&head);
    uint8_t *first = trial_alloc(self, bytes), *rest = trial_alloc(self, bytes);
    attend_call call = {&head,
                        queries,
                        self->tokens,
                        pages,
                        head.bytes,
                        table,
                        0,
                        1,
                        page_count - 1,
                        first,
                        trial_alloc(self, attend_scratch_bytes(&head, self->tokens))};
    self->kernels->attend(&call);
    call.first_page = 1, call.end_page = page_count, call.partials = rest;
    for (timer clock = {0}; trial_repeats(self, &clock);)
        self->kernels->attend(&call);
    pages_free(pages, page_count * head.bytes);

    float *y = trial_alloc(self, (size_t)self->tokens * head.value_size * sizeof *y);
    for (int t = 0; t < self->tokens; t++) {
        partial_result *whole = (partial_result *)(first + t * partial_bytes(&head));
        self->kernels->merge(&head, whole, (partial_result *)(rest + t * partial_bytes(&head)));
        self->kernels->combine(whole->sum, 1 / whole->total, NULL, 0, y + t * head.value_size,
                               (size_t)head.value_size);
    }
    self->result = y;
    self->result_count = (size_t)self->tokens * head.value_size;
    /* The levels' floats differ in their last bit, which can move a weight by one step. */
    self->tolerance = head.value_bits == 8 ? 2.0 / 255 : 4.0 / LARGEST_WEIGHT;
    self->operations = 2.0 * (head.key_size + head.value_size) * positions * self->tokens;
    self->bytes = (double)(page_count * head.bytes);
}

const kernel_case attend_case = {
    "attend",       run_attend, COUNT_OF(variants), variant_name, {18, 96, 288},
    {1, 5, 14, 25}, 0,          {4, 8, 96}};
