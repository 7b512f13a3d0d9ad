/* A small model as the source of drafts. It has a cache of its own, follows one job at a time, and
 * reads that job's prompt in small pieces once the reply has begun. */
#pragma once

#include "engine/guess.h"
#include "engine/plan.h"

/* Fits a draft model on `target`, with no room for more than one conversation. `request` has the
 * options of the model that it serves. */
stoker_status draft_model_plan(const plan_request *request, const device *target, engine_plan *plan,
                               stoker_error *error);

/* `plan` outlives the source. */
stoker_status draft_model_load(const engine_plan *plan, guess_source *source, stoker_error *error);
