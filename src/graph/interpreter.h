/* Runs a graph in plain f32, straight from the file's weights: the oracle of every back end. */
#pragma once

#include "graph/graph.h"
#include "graph/step.h"

typedef struct interpreter interpreter;

/* `model` outlives it. */
stoker_status interpreter_create(const graph *model, const step_limits *limits, int threads,
                                 interpreter **created, stoker_error *error);
void interpreter_free(interpreter *self);

/* Returns the logits, which live until the next step. */
float *interpreter_run(interpreter *self, const step *rows);

/* The floats of one page, or of one state. */
size_t interpreter_page_floats(const graph *model, page_pool pool);
float *interpreter_page(interpreter *self, page_pool pool, int page);
float *interpreter_state(interpreter *self, int state);
/* Where a cache starts in a page, and how many floats it has there. */
size_t interpreter_cache(const interpreter *self, int index, size_t *floats);
