/* How one KV head lies in a page, ready for dot products.
 *
 * A word is two 16-bit or four 8-bit numbers. Keys are [step][position], where a word holds
 * neighbouring dimensions. Values are strips of up to STRIP_WORDS dimensions, each
 * [step][dimension], where a word holds neighbouring positions. So scores and weighted sums are the
 * same product: vectors of stored words times words broadcast from a query. */
#pragma once

#include "backend/cpu/kernels.h"
#include "graph/step.h"

enum {
    STRIP_WORDS = PAGE_TOKENS,
    VALUE_PADDING = 32,
    /* A 16-bit key or query has this length at most, so that no score can overflow. */
    LONGEST_HEAD = 32000,
    /* The largest 16-bit value and weight: PAGE_TOKENS products of them fit 32 bits. */
    LARGEST_VALUE = 4095,
    LARGEST_WEIGHT = 8191,
};

typedef struct page_head {
    float key_scale[PAGE_TOKENS], value_scale[PAGE_TOKENS];
    int32_t keys[][PAGE_TOKENS]; /* 8-bit keys are stored 128 too high */
} page_head;

/* A vector of totals for each query, and the values of a latent page. */
static inline size_t attend_scratch_bytes(const head_layout *head, int queries) {
    return (size_t)queries * 64 + (size_t)head->padded_values * PAGE_TOKENS * 2;
}

static inline int value_steps(int bits) {
    return PAGE_TOKENS * bits / 32;
}

/* In words: where the strip of a dimension starts, and the distance between its steps. */
static inline size_t strip_start(int bits, int dimension) {
    return (size_t)(dimension / STRIP_WORDS * STRIP_WORDS) * (size_t)value_steps(bits);
}

static inline int strip_stride(const head_layout *head, int dimension) {
    return MIN(head->padded_values - dimension / STRIP_WORDS * STRIP_WORDS, STRIP_WORDS);
}
