/* One model on several devices or ranks. */
#pragma once

#include "engine/plan.h"

/* Like plan_placement, but it also follows the options for several devices. */
stoker_status plan_spread(const plan_request *request, engine_plan *plan, stoker_error *error);

/* The context that GPUs must have room for. */
int spread_context(const plan_request *request);

/* Places a model on GPUs by their free memory, and on the CPU what they cannot hold. */
stoker_status plan_overflow(const plan_request *request, const device *gpus, int count,
                            engine_plan *plan, stoker_error *error);

/* The device of this rank, with its part of the free memory. */
stoker_status spread_rank_device(const plan_request *request, device *found, stoker_error *error);
