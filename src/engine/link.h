/* A graph on its device, as the cache uses it. A move that fails leaves the accounts wrong, so the
 * first failure is kept as a fault of the device, and later moves do nothing. */
#pragma once

#include "engine/plan.h"

typedef struct device_link {
    const engine_plan *plan;
    runner *device; /* NULL until it is loaded */
    stoker_error fault;
} device_link;

stoker_status link_load(device_link *self, stoker_error *error);
/* Also forgets the fault. */
void link_unload(device_link *self);

/* `self` must not move. */
cache_mover link_mover(device_link *self);

static inline bool link_works(const device_link *self) {
    return self->device && self->fault.status == STOKER_OK;
}

static inline bool link_can_save(const device_link *self) {
    return self->plan->target.backend->save != NULL;
}

/* These return false after a fault. */
bool link_save(device_link *self, slot_kind kind, int slot, void *bytes);
bool link_restore(device_link *self, slot_kind kind, int slot, const void *bytes);

/* A sequence's next rows, as a part of a step. */
step_sequence link_rows(const device_link *self, const sequence *place, int rows, int outputs);

/* Runs a step whose every failure is a fault. Returns its logits, or NULL if it has none. */
const float *link_run(device_link *self, const step *rows);
