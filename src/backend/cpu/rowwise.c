/* The nodes that need nothing but their own row. */
#include "backend/cpu/runner.h"
#include "graph/cut.h"

static const float *row_of(const node_run *run, value input, size_t row) {
    return view_row(view_of(run->runner, input), row);
}

static void embed_row(const node_run *run, const embed_op *op, size_t row, float *y, int worker) {
    const matrix *table = &op->table;
    const size_t width = (size_t)table->columns;
    const packed_matrix *tied = run->plan->tied;
    const int32_t token = run->runner->rows->tokens[row];
    if (tied)
        run->kernels->read_row(
            table->source->type,
            (panel){tied->data + token / PANEL_ROWS * tied->panel_bytes, table->columns},
            token % PANEL_ROWS, y, private_area(run->runner, worker).base);
    else
        type_decode(table->source->type, matrix_row(table, token), y, width);
    run->kernels->combine(y, op->scale * (table->scales ? table->scales[0] : 1), NULL, 0, y, width);
}

static void norm_row(const node_run *run, const norm_op *op, size_t row, float *y) {
    for (int at = 0; at < op->x.width; at += op->norm.width)
        run->kernels->norm(&op->norm, row_of(run, op->x, row) + at, y + at);
    if (op->residual.width || op->scale != 1)
        run->kernels->combine(y, op->scale, row_of(run, op->residual, row), op->scale, y,
                              (size_t)op->x.width);
}

static void gate_row(const node_run *run, const gate_op *op, size_t row, float *y) {
    const float *gate = row_of(run, op->gate, row);
    const int repeats = op->up.width / op->gate.width;
    if (repeats > 1) {
        for (int i = 0; i < op->gate.width; i++)
            for (int j = 0; j < repeats; j++)
                y[i * repeats + j] = gate[i];
        gate = y;
    }
    run->kernels->activate(op->activation, gate, row_of(run, op->up, row), y, (size_t)op->up.width);
}

static void combine_row(const node_run *run, const combine_op *op, size_t row, float *y) {
    run->kernels->combine(row_of(run, op->a, row), op->a_scale, row_of(run, op->b, row),
                          op->b_scale, y, (size_t)op->a.width);
    if (op->cap > 0)
        run->kernels->soft_cap(op->cap, y, (size_t)op->a.width);
}

static void hand_over_row(const node_run *run, const relay_op *op, size_t row, float *y) {
    float *relayed = relay_row(run->runner->model, run->runner->rows, op, row);
    if (run->node->kind == OP_SEND)
        memcpy(relayed, row_of(run, op->x, row), (size_t)op->x.width * sizeof *y);
    else
        memcpy(y, relayed, (size_t)run->node->width * sizeof *y);
}

static void run_rows(void *context, size_t first, size_t end, int worker) {
    const node_run *run = context;
    const node *current = run->node;
    for (size_t row = first; row < end; row++) {
        float *y = run->y + row * current->width;
        if (current->kind == OP_EMBED)
            embed_row(run, &current->embed, row, y, worker);
        else if (current->kind == OP_NORM)
            norm_row(run, &current->norm, row, y);
        else if (current->kind == OP_GATE)
            gate_row(run, &current->gate, row, y);
        else if (current->kind == OP_COMBINE)
            combine_row(run, &current->combine, row, y);
        else if (current->kind == OP_RECEIVE || current->kind == OP_SEND)
            hand_over_row(run, &current->relay, row, y);
        else
            memcpy(y,
                   row_of(run, current->select.x,
                          (size_t)step_output_row(run->runner->rows, (int)row)),
                   (size_t)current->width * sizeof *y);
    }
}

static void measure_rowwise(const node_run *run, carver *shared, carver *private) {
    (void)shared;
    carve(private, run->plan->tied ? MULTIPLY_SCRATCH_BYTES : 0);
}

static void run_rowwise(const node_run *run) {
    cpu_for_ranges(run->runner, (size_t)run->rows, least_items((size_t)run->node->width), run_rows,
                   (void *)run);
}

const node_kind cpu_rowwise = {measure_rowwise, run_rowwise};
