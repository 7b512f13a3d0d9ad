/* Cuts a graph into parts, one for each runner.
 *
 * A stage is a run of neighbouring nodes in one part. It takes what it needs of earlier stages from
 * the step's relay and leaves its results there, so it keeps nothing but caches and states. */
#pragma once

#include "graph/graph.h"
#include "graph/step.h"

typedef struct graph_part {
    graph *model;        /* has a vocabulary only if it ends in the logits */
    int *source_caches;  /* the whole graph's number for each of its caches */
    size_t state_origin; /* where its state lies in the whole graph's */
} graph_part;

typedef struct graph_stage {
    int part, first_node, end_node;
    bool output_rows_only; /* it has nothing to do in a step without outputs */
} graph_stage;

/* A zeroed cut can be freed. */
typedef struct graph_cut {
    arena memory;
    graph_part *parts;
    graph_stage *stages; /* in the order in which they run */
    int part_count, stage_count, relay_width;
} graph_cut;

/* Parts are numbered from 0, and the nodes with state in one part must follow each other. A part
 * that borrows another's cache gets a copy to fill. `whole` outlives the cut, which needs
 * graph_cut_free even after a failure. */
stoker_status graph_cut_make(graph_cut *self, const graph *whole, const int *part_of_node,
                             stoker_error *error);
void graph_cut_free(graph_cut *self);

/* The first node of the output layer, which makes the logits from the last layer's result. */
int graph_output_start(const graph *whole);

/* The rows of a step's nodes of one kind, OP_RECEIVE or OP_SEND, as dense arrays that follow each
 * other in `packed`. Both return the number of floats, and only count if `packed` is NULL. */
size_t relay_pack(const graph *part, const step *rows, op_kind kind, float *packed);
size_t relay_unpack(const graph *part, const step *rows, op_kind kind, const float *packed);

static inline int step_end_node(const step *rows, const graph *model) {
    return rows->end_node ? rows->end_node : (int)model->nodes.count;
}

static inline float *relay_row(const graph *part, const step *rows, const relay_op *op,
                               size_t row) {
    return rows->relay + row * (size_t)part->relay_width + op->column;
}
