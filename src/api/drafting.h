/* The second model that makes drafts: one that the user names, or a block in the model's file. */
#pragma once

#include "engine/predictor.h"
#include "format/model_file.h"

/* Zeroed is none. It must not move. */
typedef struct drafting {
    model_file *file;
    graph *network; /* the draft model, or the block */
    engine_plan plan;

    graph *sending_model; /* takes the place of the model's own graph */
    predictor_setup predictor;
    stoker_error unused_block; /* why the file's block makes no drafts */
} drafting;

/* Before the model is planned: opens a draft model, and reserves its memory in `request`. */
stoker_status drafting_open(drafting *self, const model_file *file, plan_request *request,
                            stoker_error *error);
/* Afterwards: adds the draft model or the block to the model's plan. */
stoker_status drafting_join(drafting *self, const model_file *file, const plan_request *request,
                            engine_plan *plan, stoker_error *error);
/* The start-up line. */
void drafting_report(const drafting *self, const engine_plan *plan);
void drafting_free(drafting *self);
