/* Other layouts of a tensor, for formats that store weights differently from GGUF.
 *
 * None of these reads a weight. Rows that are only reordered stay where they are, and rows that
 * must be rewritten are made when they are first asked for. Each takes tensors that have passed
 * tensor_check_shape, and shows a failure in `owner->failed`. */
#pragma once

#include "base/arena.h"
#include "format/tensor.h"

/* Of each `period` units of `unit` rows or columns, keeps `count` in the given order. */
typedef struct selection {
    const int32_t *order; /* must outlive the tensor */
    int64_t count, period, unit;
} selection;

/* The selection's period must divide the rows of each matrix, or the length of a row. */
void tensor_select_rows(arena *owner, tensor *changed, selection kept);
void tensor_select_columns(arena *owner, tensor *changed, selection kept);
/* Of each matrix. */
void tensor_transpose(arena *owner, tensor *changed);
void tensor_widen_to_f32(arena *owner, tensor *changed);

/* Matrices of one type and shape, as one tensor. `parts` must outlive it. */
tensor tensor_stack(const tensor *parts, int64_t count);

/* Gives a tensor, whose type and shape are set, rows that `write` makes, on any thread. `context`
 * must outlive it. */
typedef void row_writer(const void *context, int64_t row, uint8_t *bytes);
void tensor_compute_rows(arena *owner, tensor *changed, row_writer *write, const void *context);
