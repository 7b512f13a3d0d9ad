/* The devices that are to share a model, and the layers that each takes. Layers count from 0, and
 * the output is one more layer after the last. */
#pragma once

#include "backend/joint/joint.h"
#include "engine/plan.h"

enum { MAX_SEATS = 64, BY_SHARE = -1 };

typedef struct seat {
    device target;
    double share;
} seat;

typedef struct seating {
    const plan_request *request;
    seat seats[MAX_SEATS]; /* in the order of their layers */
    int count;
    bool counts_layers; /* shares are of the number of layers, not of their bytes */
    /* If either of these is used, the first seat is the CPU. */
    int host_layers;   /* those of the first seat, or BY_SHARE */
    int expert_layers; /* the experts of the layers below this are on the first seat */
    device prefill;    /* absent if it has no back end */
} seating;

/* Makes the device that runs the model as seated, which is a joint one unless one seat takes all.
 * Free it with seating_release. */
stoker_status seating_join(const seating *self, device *joined, stoker_error *error);
void seating_release(device *joined);

/* One line for each seat of a joint device that has been checked. */
void seating_report(const engine_plan *plan);
