/* From a graph to the compiled programs that run it on one device. */
#pragma once

#include "backend/openvino/settings.h"
#include "base/file.h"

enum { CHUNK_ROWS = 256, FIRST_RUNG = 1024, MAX_RUNGS = 16 };

/* The programs for sequences of up to `context` positions. With fixed shapes there is a ladder of
 * these, so that a short conversation does not pay for a long context. */
typedef struct rung {
    int context;
    program many_rows;
    program one_row; /* only with fixed shapes */
} rung;

/* A zeroed model can be freed. */
typedef struct compiled_model {
    settings settings;
    weight_blob blob;
    rung rungs[MAX_RUNGS];
    int rung_count;
    ov_core *core;
    ov_tensor *weights; /* kept for NPUW, which reads them after compiling */
    file_map imported;  /* a model from the cache goes on referring to its file */
} compiled_model;

/* Translates, without reading weights. Free the model after a failure too. */
stoker_status compiled_model_plan(compiled_model *self, const device *target, const graph *model,
                                  const backend_options *options, stoker_error *error);
/* Compiles what was planned, or takes it from the cache on disk. */
stoker_status compiled_model_build(compiled_model *self, const device *target,
                                   const backend_options *options, stoker_error *error);
void compiled_model_free(compiled_model *self);
