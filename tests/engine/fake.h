/* A back end whose "model" is a hash of exactly what its pages and states hold, so that one wrong
 * entry changes the reply, and a plain function says what the reply must be. It mostly repeats
 * itself, which gives drafts something to guess. It can be made to fail. */
#pragma once

#include "engine/plan.h"
#include "engine/scheduler.h"

enum { FAKE_VOCABULARY = 97, FAKE_UNIT = 1000 /* the bytes of a page, a state or the scratch */ };

typedef struct fake_kind {
    const char *name;
    bool full, recurrent;
    int window;
} fake_kind;

enum { FAKE_DENSE, FAKE_WINDOWED, FAKE_RECURRENT, FAKE_WINDOW_ONLY, FAKE_MIXED, FAKE_KINDS };
extern const fake_kind fake_kinds[FAKE_KINDS];

/* Any thread may use these. fake_plan resets them. */
typedef struct fake_controls {
    atomic_int steps, rows, loads, saves;
    atomic_int
        failing_step; /* counted from 1; it gives `step_failure`, or else leaves a NaN in a page */
    atomic_int step_failure;
    atomic_bool fail_loads, fail_copies, hold_steps;
    atomic_int highest_page;
} fake_controls;

extern fake_controls fake;

/* It must not move. */
typedef struct fake_model {
    kv_cache caches[2];
    graph network;
    stoker_model_options options;
    engine_plan plan;
} fake_model;

/* Its weights take 100 units, of which half can be paged if `pageable`. */
stoker_status fake_plan(fake_model *model, int kind, stoker_model_options options, bool pageable,
                        stoker_error *error);

/* The likeliest token after these. */
int32_t fake_next_token(int kind, const int32_t *tokens, int count);

void fill_random(int32_t *tokens, int count, uint64_t *seed);
engine_request greedy_request(const int32_t *tokens, int count, int max_tokens);
