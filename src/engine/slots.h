/* Hands out numbers, lowest first: memory is committed when it is first touched, so the highest
 * number ever used decides the peak. */
#pragma once

#include "base/common.h"

#include <stdlib.h>

typedef struct slots {
    uint64_t *taken;
    int capacity, used;
    int high; /* no number from here on was ever taken */
} slots;

/* free() `taken` afterwards. */
static inline bool slots_init(slots *self, int capacity) {
    *self = (slots){calloc((size_t)capacity / 64 + 1, sizeof(uint64_t)), capacity};
    return self->taken != NULL;
}

static inline bool slots_full(const slots *self) {
    return self->used == self->capacity;
}

static inline bool slots_is_taken(const slots *self, int number) {
    return self->taken[number / 64] >> (number % 64) & 1;
}

/* There must be a free one. */
static inline int slots_take(slots *self) {
    int word = 0;
    while (self->taken[word] == UINT64_MAX)
        word++;
    const int bit = __builtin_ctzll(~self->taken[word]);
    self->taken[word] |= UINT64_C(1) << bit;
    self->used++;
    self->high = MAX(self->high, word * 64 + bit + 1);
    return word * 64 + bit;
}

static inline void slots_release(slots *self, int number) {
    self->taken[number / 64] &= ~(UINT64_C(1) << (number % 64));
    self->used--;
}
