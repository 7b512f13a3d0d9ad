/* What the files of the translation share. A value is an f32 tensor of [1, rows, width].
 *
 * The plugins find their fused kernels by matching patterns of small operations, so the exact
 * form of each pattern matters. tests/openvino checks that they are found. */
#pragma once

#include "backend/openvino/program.h"

/* A node's result, in the pieces in which it was made. */
typedef struct translated_node {
    wire pieces[MAX_PROJECT_PARTS];
    int widths[MAX_PROJECT_PARTS];
    int piece_count;
    int *column_order; /* if not NULL, the column of the graph's result that each one holds */
} translated_node;

/* The keys and values of the rows, and of what came before: [1, heads, positions, size]. */
typedef struct translated_cache {
    wire keys, values, past_keys, past_values;
} translated_cache;

typedef struct translator {
    ir *ir;
    arena *memory;
    const graph *model;
    program *program;
    const node *current;
    translated_node *nodes;
    translated_cache *caches;
    ARRAY(wire) input_wires;
    int64_t rows; /* or ANY_SIZE */
    /* The last sums of groups that a product needed; the next one often needs the same. */
    wire summed, sums;
    int summed_group;
} translator;

/* Adds an input of the program, or returns the one that `is_same` says can serve this node too. */
wire translate_input(translator *self, port_kind kind, element type, dims shape,
                     bool (*is_same)(const graph *model, const node *a, const node *b));
bool always_same(const graph *model, const node *a, const node *b);
void translate_output(translator *self, port_kind kind, element type, dims shape, wire x);

wire translate_value(translator *self, value input);
/* Over the last axis. An absent norm does nothing. */
wire translate_norm(translator *self, wire x, const norm *form);
wire translate_activation(translator *self, activation form, wire gate, wire up);
wire translate_residual(translator *self, wire x, value residual);

/* Which matrices of a stack meet which rows. */
typedef struct stack_use {
    enum {
        STACK_NONE,     /* x is [1, rows, columns] */
        STACK_EVERY,    /* x is [count or 1, rows, columns] */
        STACK_GATHERED, /* x is [chosen, 1, columns] */
        STACK_GROUPED,  /* x is [chosen, columns], sorted by matrix */
    } kind;
    wire chosen;          /* the indexes of the matrices */
    wire group_ends;      /* STACK_GROUPED: where the rows of each matrix end */
    const int *row_order; /* STACK_NONE: the source of each row, or NULL */
} stack_use;

wire translate_product(translator *self, wire x, const matrix *weights, stack_use use);

/* The column of a head that goes to `column`. */
static inline int source_column(const rope *turn, int column) {
    const int place = column - turn->offset;
    if (!turn->adjacent || place < 0 || place >= 2 * turn->pairs)
        return column;
    return turn->offset + place % turn->pairs * 2 + place / turn->pairs;
}

/* Before any node: finds the projections that can deliver heads in the order that RoPE wants. */
stoker_status plan_head_orders(translator *self, stoker_error *error);
wire translate_attention(translator *self, const attention_op *op);
wire translate_experts(translator *self, const experts_op *op);
wire translate_convolve(translator *self, const convolve_op *op);
wire translate_delta(translator *self, const delta_op *op);
