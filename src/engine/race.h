/* Times a model's first layers on several devices, and keeps the times on disk. */
#pragma once

#include "engine/plan.h"

typedef struct race_entry {
    device target;
    double seconds;  /* for a typical turn in those layers; 0 if it failed or was wrong */
    char fault[160]; /* why not */
} race_entry;

/* The results of `entries[0]` are those that the others must agree with. */
stoker_status race_devices(const plan_request *request, race_entry *entries, int count,
                           stoker_error *error);
