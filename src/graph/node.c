/* What a node reads. */
#include "graph/graph.h"

int node_inputs(const node *self, const value *inputs[MAX_NODE_INPUTS]) {
    const value *const by_kind[][MAX_NODE_INPUTS] = {
        [OP_EMBED] = {NULL},
        [OP_NORM] = {&self->norm.x, &self->norm.residual},
        [OP_PROJECT] = {&self->project.x, &self->project.residual},
        [OP_HEAD_PROJECT] = {&self->head_project.x},
        [OP_ATTENTION] = {&self->attention.q, &self->attention.k, &self->attention.v},
        [OP_EXPERTS] = {&self->experts.x, &self->experts.logits, &self->experts.residual},
        [OP_GATE] = {&self->gate.gate, &self->gate.up},
        [OP_COMBINE] = {&self->combine.a, &self->combine.b},
        [OP_CONVOLVE] = {&self->convolve.x},
        [OP_DELTA] = {&self->delta.q, &self->delta.k, &self->delta.v, &self->delta.decay,
                      &self->delta.beta},
        [OP_RECEIVE] = {NULL},
        [OP_SEND] = {&self->relay.x},
        [OP_SELECT] = {&self->select.x},
    };
    int count = 0;
    for (int i = 0; i < MAX_NODE_INPUTS; i++) {
        const value *input = by_kind[self->kind][i];
        if (input && input->width)
            inputs[count++] = input;
    }
    return count;
}

int node_matrices(const node *self, const matrix *matrices[MAX_NODE_MATRICES]) {
    switch (self->kind) {
    case OP_EMBED:
        matrices[0] = &self->embed.table;
        return 1;
    case OP_PROJECT:
        for (int i = 0; i < self->project.part_count; i++)
            matrices[i] = &self->project.parts[i];
        return self->project.part_count;
    case OP_HEAD_PROJECT:
        matrices[0] = &self->head_project.weights;
        return 1;
    case OP_EXPERTS:
        matrices[0] = &self->experts.gate;
        matrices[1] = &self->experts.up;
        matrices[2] = &self->experts.down;
        return 3;
    default:
        return 0;
    }
}

const matrix *graph_tied_table(const graph *self, const matrix *weights) {
    for (size_t i = 0; i < self->nodes.count; i++) {
        const matrix *table = &self->nodes.items[i].embed.table;
        if (self->nodes.items[i].kind == OP_EMBED && table != weights &&
            table->source == weights->source && table->rows == weights->rows &&
            table->first_row == weights->first_row && table->run_rows == weights->run_rows)
            return table;
    }
    return NULL;
}

uint64_t graph_weight_bytes(const graph *self) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < self->nodes.count; i++) {
        const node *reader = &self->nodes.items[i];
        const matrix *matrices[MAX_NODE_MATRICES];
        for (int j = node_matrices(reader, matrices); j--;) {
            const matrix *weights = matrices[j];
            if (reader->kind == OP_EMBED || !graph_tied_table(self, weights))
                bytes += (uint64_t)weights->count * weights->rows * weights->source->row_bytes;
        }
    }
    return bytes;
}
