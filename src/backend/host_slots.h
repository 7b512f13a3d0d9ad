/* The functions that move pages and states, for a back end that keeps them in host memory. The file
 * that includes this defines `locate_slot`, and puts HOST_SLOT_FUNCTIONS in its table. */
#pragma once

#include "backend/backend.h"

typedef struct host_slot {
    void *data;
    size_t size;
} host_slot;

static host_slot locate_slot(runner *loaded, slot_kind kind, int slot);

static inline stoker_status host_save(runner *loaded, slot_kind kind, int slot, void *bytes,
                                      stoker_error *error) {
    (void)error;
    const host_slot held = locate_slot(loaded, kind, slot);
    memcpy(bytes, held.data, held.size);
    return STOKER_OK;
}

static inline stoker_status host_restore(runner *loaded, slot_kind kind, int slot,
                                         const void *bytes, stoker_error *error) {
    (void)error;
    const host_slot held = locate_slot(loaded, kind, slot);
    memcpy(held.data, bytes, held.size);
    return STOKER_OK;
}

static inline stoker_status host_copy_page(runner *loaded, page_pool pool, int from, int to,
                                           stoker_error *error) {
    const slot_kind kind = (slot_kind)pool;
    return host_save(loaded, kind, from, locate_slot(loaded, kind, to).data, error);
}

static inline stoker_status host_copy_state(runner *loaded, int from, int to, stoker_error *error) {
    return host_save(loaded, SLOT_STATE, from, locate_slot(loaded, SLOT_STATE, to).data, error);
}

#define HOST_SLOT_FUNCTIONS                                                                        \
    .copy_page = host_copy_page, .copy_state = host_copy_state, .save = host_save,                 \
    .restore = host_restore
