/* Drives a runner the way the engine does, for tests: it numbers pages and states, in shuffled
 * order, and drops the pages that leave the window. A fault fails the running cmocka test. */
#pragma once

#include "backend/backend.h"

typedef struct driver driver;

/* More rows for one of the driver's sequences, which are numbered from 0. */
typedef struct driver_rows {
    int sequence;
    int count, outputs;
    bool is_prompt;
    const int32_t *tokens;
} driver_rows;

/* Checks and loads `model`. `options.limits` needs no pages or states: the driver asks for enough
 * that each of `limits.sequences` can fill its context. */
stoker_status driver_create(const device *target, const graph *model, backend_options options,
                            driver **created, stoker_error *error);
void driver_free(driver *self);

step_result driver_step(driver *self, const driver_rows *parts, int part_count, int top_k);
int driver_length(const driver *self, int sequence);

/* Remembers a sequence as it is now. One mark is kept, for any sequence. */
void driver_mark(driver *self, int sequence);
/* Drops a sequence's last tokens. With a window it can go back as far as the start of its last
 * step, and with recurrent state only to its mark. */
void driver_roll_back(driver *self, int sequence, int length);
/* Starts `to` anew as a copy of `from`, sharing all its whole pages. */
void driver_fork(driver *self, int from, int to);
/* Starts a sequence anew, in pages and a state that others have used. */
void driver_restart(driver *self, int sequence);
