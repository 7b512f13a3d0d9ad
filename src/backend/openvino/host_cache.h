/* The engine's pages and states, on the host. The C API cannot read or cut a device's own cache, so
 * these hold the truth, and any device cache can be rebuilt from them. */
#pragma once

#include "backend/openvino/program.h"

/* A zeroed cache can be freed. */
typedef struct host_cache {
    arena memory;
    const graph *model;
    size_t element_size;
    size_t
        *offsets; /* of each cache in a page, where it is [keys, values][heads][positions][size] */
    size_t page_bytes[POOL_COUNT];
    uint8_t *pages[POOL_COUNT];
    float **states; /* for each slot; a run writes to `spare_state`, and the two change places */
    float *spare_state;
    void *mapping;
    size_t mapped_bytes;
} host_cache;

/* Only sets the sizes. */
stoker_status host_cache_plan(host_cache *self, const graph *model, element type,
                              stoker_error *error);
stoker_status host_cache_allocate(host_cache *self, const step_limits *limits, stoker_error *error);
void host_cache_free(host_cache *self);

/* Keys or values in one tensor of [heads][slots][size], with position p in slot
 * (p - base) % slots. */
typedef struct dense_rows {
    const port *source;
    uint8_t *data;
    int slots, base;
} dense_rows;

size_t dense_rows_bytes(const host_cache *self, const port *source, int slots);

/* Both copy the positions from `first` up to `end`. */
void host_cache_read(const host_cache *self, const step_sequence *sequence, int first, int end,
                     dense_rows to);
void host_cache_write(host_cache *self, const step_sequence *sequence, int first, int end,
                      dense_rows from);

/* plain_cache.c: backend.h's pack_cache, or else unpack_cache. Neither writes to its source. */
void host_cache_convert(const host_cache *self, int index, void *page, float *plain, bool packs);
