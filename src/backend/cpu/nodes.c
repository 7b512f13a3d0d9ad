/* Running a step, node by node. */
#include "backend/cpu/runner.h"
#include "graph/cut.h"

static const node_kind *const node_kinds[] = {
    [OP_EMBED] = &cpu_rowwise,       [OP_NORM] = &cpu_rowwise,
    [OP_PROJECT] = &cpu_project,     [OP_HEAD_PROJECT] = &cpu_head_project,
    [OP_ATTENTION] = &cpu_attention, [OP_EXPERTS] = &cpu_experts,
    [OP_GATE] = &cpu_rowwise,        [OP_COMBINE] = &cpu_rowwise,
    [OP_CONVOLVE] = &cpu_convolve,   [OP_DELTA] = &cpu_delta,
    [OP_RECEIVE] = &cpu_rowwise,     [OP_SEND] = &cpu_rowwise,
    [OP_SELECT] = &cpu_rowwise,
};

static node_run run_of(cpu_runner *self, size_t index, int rows, int outputs) {
    const node *current = &self->model->nodes.items[index];
    return (node_run){self, &self->kernels, current, &self->nodes[index],
                      current->output_rows_only ? outputs : rows};
}

/* Whether a node works on every row: it leaves something behind, or brings rows in. */
static bool needs_all_rows(const node *each) {
    switch (each->kind) {
    case OP_ATTENTION:
        return each->attention.k.width;
    case OP_EMBED:
    case OP_CONVOLVE:
    case OP_DELTA:
    case OP_RECEIVE:
    case OP_SEND:
        return true;
    default:
        return false;
    }
}

void cpu_plan_readers(cpu_runner *self) {
    for (size_t i = 0; i < self->model->nodes.count; i++) {
        const value *inputs[MAX_NODE_INPUTS];
        for (int j = node_inputs(&self->model->nodes.items[i], inputs); j--;)
            self->nodes[inputs[j]->node].last_reader = i;
        if (needs_all_rows(&self->model->nodes.items[i]))
            self->first_narrowed = i + 1;
    }
}

void cpu_plan_nodes(cpu_runner *self) {
    for (size_t i = 0; i < self->model->nodes.count; i++) {
        const node_run run = run_of(self, i, self->limits.rows, self->limits.outputs);
        carver shared = {0}, private = {0};
        if (node_kinds[run.node->kind]->measure)
            node_kinds[run.node->kind]->measure(&run, &shared, &private);
        self->shared_bytes = MAX(self->shared_bytes, shared.used);
        self->private_bytes = MAX(self->private_bytes, private.used);
        self->nodes[i].only_outputs = i + 1 == self->first_narrowed;
    }
}

static void set_rows(cpu_runner *self, const step *rows) {
    self->rows = rows;
    for (const step_sequence *s = rows->sequences; s < rows->sequences + rows->sequence_count; s++)
        for (int i = 0; i < s->row_count; i++)
            self->places[s->first_row + i] = (row_place){s, s->position + i};
}

static float *result_of(const cpu_runner *self, size_t index) {
    if (index + 1 == self->model->nodes.count)
        return self->logits;
    return self->values + self->model->nodes.items[index].arena_offset * (size_t)self->limits.rows;
}

/* Drops the rows that need no logits, from the step and from the results still to be read. The
 * graph does that after its last attention; but layers that only read an earlier layer's cache, as
 * half of a small Gemma 4's do, have no use for those rows either. */
static step narrow(cpu_runner *self, const step *rows) {
    for (size_t i = 0; i < self->first_narrowed; i++) {
        const size_t width = (size_t)self->model->nodes.items[i].width;
        float *result = result_of(self, i);
        if (self->nodes[i].last_reader < self->first_narrowed ||
            self->model->nodes.items[i].output_rows_only)
            continue;
        for (int output = 0; output < rows->output_count; output++)
            memmove(result + output * width, result + step_output_row(rows, output) * width,
                    width * sizeof *result);
    }
    for (int i = 0, first_row = 0; i < rows->sequence_count; i++) {
        step_sequence *kept = &self->output_sequences[i];
        *kept = rows->sequences[i];
        kept->position += kept->row_count - kept->output_count;
        kept->row_count = kept->output_count;
        kept->first_row = first_row;
        first_row += kept->row_count;
    }
    return (step){.row_count = rows->output_count,
                  .output_count = rows->output_count,
                  .sequences = self->output_sequences,
                  .sequence_count = rows->sequence_count};
}

static void run_nodes(cpu_runner *self, const step *rows, size_t first, size_t end) {
    set_rows(self, rows);
    bool has_turns = false;
    for (size_t i = first; i < end; i++) {
        node_run current = run_of(self, i, rows->row_count, rows->output_count);
        if (current.rows == 0)
            break;
        if (current.node->kind == OP_ATTENTION && !has_turns) {
            cpu_fill_turn_tables(self);
            has_turns = true;
        }
        current.y = result_of(self, i);
        node_kinds[current.node->kind]->run(&current);
    }
}

void cpu_run_step(cpu_runner *self, const step *rows) {
    const size_t first = (size_t)rows->first_node, end = (size_t)step_end_node(rows, self->model);
    run_nodes(self, rows, first, MIN(end, self->first_narrowed));
    if (end <= self->first_narrowed)
        return;
    const step outputs = narrow(self, rows);
    run_nodes(self, &outputs, self->first_narrowed, end);
}
