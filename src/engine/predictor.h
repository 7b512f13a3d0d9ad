/* A model's own block for predicting further tokens, as the source of drafts.
 *
 * The block attends to a cache of its own, whose entry for a position comes from the token there
 * and the model's hidden state before it. So model and block together pose as one back end: both
 * run every step, over the same page numbers, and the engine shares, evicts and saves them as one.
 */
#pragma once

#include "engine/guess.h"
#include "engine/link.h"

/* It outlives the device that stands for it. */
typedef struct predictor_setup {
    device host;        /* runs both graphs */
    const graph *block; /* as family_build_predicting gives it */
    backend table;      /* set by predicting_device */
} predictor_setup;

device predicting_device(predictor_setup *setup);
bool device_predicts(const device *target);

/* `link` is to such a device, and outlives the source. */
guess_source predictor_source(device_link *link);
