/* A graph loaded on an open GPU. */
#pragma once

#include "backend/vulkan/plan.h"
#include "backend/vulkan/pools.h"

/* What the runners on one GPU share: the model's, and those that try kernels out. */
typedef struct gpu_session {
    arena memory;
    gpu hardware;
    pipeline_set pipelines;
    command_queue queue;
    thread_pool *pool;
    const char *cache_stem; /* the start of the paths of this device's files, or NULL */
} gpu_session;

typedef struct kept_step {
    step_shape shape;
    recording work;
    uint64_t last_use;
    double seconds; /* that its last run took */
} kept_step;

enum { KEPT_STEPS = 32 };

typedef struct gpu_runner {
    gpu_session *session;
    const graph *model;
    step_limits limits;
    kernel_choice choice;
    const stoker_observer *profiler; /* if set, it gets a profile of each shape of step */
    gpu_weights weights;
    memory_plan memory;
    gpu_buffer scratch[SCRATCH_COUNT], inputs, results, relay;
    gpu_buffer transfer; /* for one slot on its way to or from the host, once one has gone */
    item_pool pages[POOL_COUNT], states;
    command_list pending; /* to run before the next step */
    kept_step **steps;    /* [KEPT_STEPS] for each node at which a step has started */
    uint64_t step_count;
} gpu_runner;

/* gpu_runner_close may follow a failure too. */
stoker_status gpu_runner_open(gpu_runner *self, gpu_session *session, const graph *model,
                              const step_limits *limits, const stoker_observer *observer,
                              stoker_error *error);
void gpu_runner_close(gpu_runner *self);

/* Must come before the first step. Another choice later may leave the cache unreadable. */
void gpu_runner_choose(gpu_runner *self, const kernel_choice *choice);
/* Asks for the pipelines of such a step, so that many can be compiled side by side. */
void gpu_runner_foresee(gpu_runner *self, const step *rows);
stoker_status gpu_runner_run(gpu_runner *self, const step *rows, step_result *result,
                             stoker_error *error);

static inline item_pool *gpu_runner_pool(gpu_runner *self, slot_kind kind) {
    return kind == SLOT_STATE ? &self->states : &self->pages[kind];
}
