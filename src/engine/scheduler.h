/* Decides which jobs run and what each step holds. It has no thread of its own: one caller turns
 * it, and nothing here waits except for the device. */
#pragma once

#include "engine/archive.h"
#include "engine/guess.h"
#include "engine/pace.h"
#include "engine/sampler.h"

/* A job's part of the step in progress. */
typedef struct step_part {
    engine_job *job;
    int drafts; /* its last rows */
} step_part;

typedef struct scheduler {
    const engine_plan *plan;
    device_link link; /* it has no device after a fault, until that has been loaded again */
    int spoilt_jobs;  /* that met a NaN, since one last ended well */
    cache *pages;
    journal history;
    archive *disk;  /* NULL if prompts are not kept there */
    guesser *model; /* NULL if no model makes drafts */
    sampler *sampler;
    pace pace;
    draft_record drafts;
    stoker_model_stats totals;
    /* Lists through `next`, oldest first. Finished jobs stay until the caller ends them. */
    engine_job *waiting, *running, *finished;
    engine_job *preparations; /* those that do not run now */
    uint64_t step_count;

    arena memory;
    int32_t *tokens;
    step_sequence *sequences;
    step_part *parts;
    step step;
} scheduler;

/* `self` starts zeroed and must not move. It needs scheduler_destroy even after a failure. */
stoker_status scheduler_init(scheduler *self, const engine_plan *plan, stoker_error *error);
void scheduler_destroy(scheduler *self);

/* Loads the weights on the device. A failure ends every waiting job with its message. */
stoker_status scheduler_load(scheduler *self, stoker_error *error);

/* Starts to keep the cache on disk, if the plan asks for it, and reports where or why not. `bell`
 * rings when archive_save_next can go on. */
void scheduler_open_disk(scheduler *self, doorbell *bell);

/* Queues a list of new jobs. */
void scheduler_add(scheduler *self, engine_job *jobs);
void scheduler_cancel_preparations(scheduler *self);

/* Drops cancelled jobs, and starts those that fit. */
void scheduler_admit(scheduler *self);
/* Frees the device and forgets its cache, if it has failed. The running jobs end with the fault.
 * Returns true if it had failed. */
bool scheduler_handle_fault(scheduler *self);
stoker_model_stats scheduler_get_stats(const scheduler *self);

/* Moves a running job back to the front of the queue. What it computed stays cached. */
void scheduler_preempt(scheduler *self, engine_job *job);
/* Moves a running job to the finished ones. `intact` is as in cache_close. */
void scheduler_retire(scheduler *self, engine_job *job, bool intact);
/* The same for a job whose logits were not numbers. */
void scheduler_retire_spoilt(scheduler *self, engine_job *job);

void job_list_append(engine_job **list, engine_job *jobs);
int job_list_count(const engine_job *list);

/* batch.c: runs one step of the running jobs, of which there is at least one. */
void scheduler_step(scheduler *self);
