/* Another rank's device, which rank 0 uses like one of its own for a range of layers. */
#pragma once

#include "backend/joint/ranks.h"

extern const backend remote_backend;

/* On rank 0: has the rank build its graph for `context`, checks that it equals `model`, and gives
 * the rank's device. */
stoker_status remote_open(stoker_ranks *job, int rank, const graph *model, int context,
                          device *found, stoker_error *error);

/* What another rank offers. All of it lives until the next call of `open`. */
typedef struct remote_offer {
    const graph *model;
    device target; /* its free memory is what this rank may take */
    backend_options options;
} remote_offer;

typedef stoker_status remote_opener(void *user, int context, remote_offer *offer,
                                    stoker_error *error);

/* On the other ranks: answers rank 0 until it leaves. */
stoker_status remote_work(stoker_ranks *job, remote_opener *open, void *user, stoker_error *error);
