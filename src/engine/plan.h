/* Where a model will run and how large its context and pools will be, decided before it loads. */
#pragma once

#include "backend/backend.h"
#include "engine/cache.h"

typedef struct engine_plan {
    const graph *model;
    device target;
    char reason[256]; /* why this device, for the start-up lines */
    backend_options options;
    backend_footprint footprint;
    cache_shape cache;
    uint64_t cache_bytes; /* with every page and state in use */
    bool pages_weights;   /* memory is short, so some weights stay in the file */
    bool context_reduced; /* memory holds less than the model's own context */
    bool fixed_batch;     /* the user chose the size of steps */
    bool drafts;
    uint64_t disk_cache;             /* as in stoker_model_options */
    const struct engine_plan *draft; /* of a draft model, or NULL; the caller sets it */
} engine_plan;

/* What a plan is made for. All of it outlives the plan. */
typedef struct plan_request {
    const graph *model;
    const stoker_model_options *options;
    uint64_t fingerprint; /* as in backend_options */
    uint64_t reserved;    /* bytes of the budget that a draft model takes */
} plan_request;

/* The back end's options, less the limits. */
backend_options plan_backend_options(const plan_request *request);

/* The same, with the properties that are meant for this device. */
backend_options plan_device_options(const plan_request *request, const device *target);

/* Fits the model on one device, or says what it lacks or how much memory is missing. The plan
 * takes over a joint device if this succeeds. */
stoker_status plan_for_device(const plan_request *request, const device *target, engine_plan *plan,
                              stoker_error *error);

/* Whether the memory of each GPU in `target` holds its part with such a context. */
stoker_status plan_fits_gpus(const plan_request *request, const device *target, int context,
                             bool *fits, stoker_error *error);

/* A zeroed plan can be freed. */
void plan_free(engine_plan *plan);

/* What the plan's pages and states take at these costs. */
uint64_t plan_cache_bytes(const engine_plan *plan, const backend_footprint *costs);

/* placement.c: chooses the device too. */
stoker_status plan_placement(const plan_request *request, engine_plan *plan, stoker_error *error);

/* What `auto` does with the devices that it finds. The plan may span several. */
stoker_status plan_fastest(const plan_request *request, const device_list *devices,
                           engine_plan *plan, stoker_error *error);

/* The start-up lines about device, context and memory. */
void plan_report(const engine_plan *plan);
