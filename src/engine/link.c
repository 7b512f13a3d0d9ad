#include "engine/link.h"

#include "base/machine.h"

stoker_status link_load(device_link *self, stoker_error *error) {
    const engine_plan *plan = self->plan;
    runner *loaded = NULL;
    TRY(plan->target.backend->load(&plan->target, plan->model, &plan->options, &loaded, error));
    self->device = loaded;
    return STOKER_OK;
}

void link_unload(device_link *self) {
    if (self->device)
        self->plan->target.backend->free(self->device);
    self->device = NULL;
    self->fault.status = STOKER_OK;
}

bool link_save(device_link *self, slot_kind kind, int slot, void *bytes) {
    if (link_works(self))
        self->fault.status =
            self->plan->target.backend->save(self->device, kind, slot, bytes, &self->fault);
    return link_works(self);
}

bool link_restore(device_link *self, slot_kind kind, int slot, const void *bytes) {
    if (link_works(self))
        self->fault.status =
            self->plan->target.backend->restore(self->device, kind, slot, bytes, &self->fault);
    return link_works(self);
}

static void copy_page(void *context, page_pool pool, int from, int to) {
    device_link *self = context;
    if (link_works(self) && self->plan->options.limits.pages[pool])
        self->fault.status =
            self->plan->target.backend->copy_page(self->device, pool, from, to, &self->fault);
}

static void copy_state(void *context, int from, int to) {
    device_link *self = context;
    if (link_works(self))
        self->fault.status =
            self->plan->target.backend->copy_state(self->device, from, to, &self->fault);
}

static void wipe(void *context, slot_kind kind, int slot) {
    device_link *self = context;
    const size_t size = self->plan->footprint.saved[kind];
    if (size == 0)
        return;
    void *zeros = pages_alloc(size, false);
    if (!zeros) {
        (void)FAIL_MEMORY(&self->fault);
        return;
    }
    link_restore(self, kind, slot, zeros);
    pages_free(zeros, size);
}

cache_mover link_mover(device_link *self) {
    return (cache_mover){self, copy_page, copy_state, wipe};
}

step_sequence link_rows(const device_link *self, const sequence *place, int rows, int outputs) {
    step_sequence part = {
        .id = place->id,
        .row_count = rows,
        .position = place->position,
        .output_count = outputs,
        .state = MAX(place->state, 0),
    };
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        part.pages[pool] = self->plan->options.limits.pages[pool] ? place->pages[pool] : NULL;
    return part;
}

const float *link_run(device_link *self, const step *rows) {
    step_result result = {0};
    if (link_works(self))
        self->fault.status =
            self->plan->target.backend->run(self->device, rows, &result, &self->fault);
    return link_works(self) && rows->output_count ? result.logits : NULL;
}
