/* One run of a program: making its inputs, and taking its outputs. */
#pragma once

#include "backend/openvino/lane.h"

/* Consecutive rows of one sequence. */
typedef struct piece {
    const step_sequence *sequence;
    const int32_t *tokens;
    int position, count;
    int output_count; /* its last rows; with fixed shapes at most 1 */
    float *relay;     /* the step's, in which the piece starts at these two: */
    int first_row, first_output;
    float *logits;
    lane *lane;
    const program *program;
    ov_request *request;
} piece;

/* Holds the inputs, which must last until the run has ended. Zeroed is ready. */
typedef struct feeder {
    void *memory;
    size_t capacity;
} feeder;

stoker_status feed_inputs(feeder *self, host_cache *cache, const piece *rows, stoker_error *error);
/* Copies the logits, writes the keys and values to the pages, and keeps the new state. */
stoker_status take_outputs(host_cache *cache, const piece *rows, stoker_error *error);
void feeder_free(feeder *self);
