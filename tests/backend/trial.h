/* Runs the same steps on the reference device and on the devices under test, and compares. */
#pragma once

#include "driver.h"

enum { TRIAL_MAX_TARGETS = 4 };

typedef struct trial_target {
    device device;
    backend_options options;
    const graph *model; /* NULL for the trial's own */
} trial_target;

/* A zeroed trial is ready for trial_start. */
typedef struct trial {
    const graph *model;
    const trial_target *targets;
    int target_count;
    driver *reference, *drivers[TRIAL_MAX_TARGETS];
    double tolerance; /* of an output row's RMS error, relative to its RMS */
    double worst;     /* the largest error so far, in units of what is allowed */
    char worst_place[256];
    int step_count;
    uint64_t random;
} trial;

/* Tokens are drawn below FIXTURE_TOKENS. */
stoker_status trial_start(trial *self, const graph *model, const trial_target *targets,
                          int target_count, double tolerance, stoker_error *error);
void trial_free(trial *self);

typedef void trial_script(trial *self);

/* Steps of 1 to 9 rows and of many, for graphs without a cache or state. */
void script_row_counts(trial *self);
/* Prompt chunks, replies, drafts that are taken back, forks, and several sequences in a step. */
void script_conversations(trial *self);
/* The same kinds of step after a long past. */
void script_long_context(trial *self);
void script_top_k(trial *self);
