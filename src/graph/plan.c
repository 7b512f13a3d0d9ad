/* Finishing a graph: which nodes run only on the rows that need logits, and where results live. */
#include "graph/graph.h"

#include <stdlib.h>

/* Results start on a cache line whatever the row count. */
enum { ALIGNMENT_FLOATS = 16 };

/* The first node from which on no row depends on another. */
static int find_tail(const graph *self) {
    int tail = 0;
    for (int i = 0; i < (int)self->nodes.count; i++) {
        const op_kind kind = self->nodes.items[i].kind;
        if (kind == OP_EMBED || kind == OP_ATTENTION || kind == OP_CONVOLVE || kind == OP_DELTA ||
            (kind == OP_SEND && !self->nodes.items[i].output_rows_only))
            tail = i + 1;
    }
    return tail;
}

static bool insert_select(graph *self, int at, value input) {
    if (!ARRAY_RESERVE(&self->nodes, self->nodes.count + 1))
        return false;
    node *nodes = self->nodes.items;
    memmove(nodes + at + 1, nodes + at, (self->nodes.count++ - (size_t)at) * sizeof *nodes);
    nodes[at] = (node){
        .kind = OP_SELECT,
        .layer = nodes[at - 1].layer,
        .width = input.width,
        .select = {input},
    };
    for (size_t i = (size_t)at + 1; i < self->nodes.count; i++) {
        const value *inputs[MAX_NODE_INPUTS];
        for (int j = node_inputs(&nodes[i], inputs); j--;) {
            value *read = (value *)inputs[j];
            if (read->node >= at)
                read->node++;
            else if (memcmp(read, &input, sizeof input) == 0)
                *read = (value){.node = at, .width = input.width};
        }
    }
    return true;
}

static bool select_output_rows(graph *self) {
    const int tail = find_tail(self);
    if (tail == (int)self->nodes.count &&
        !insert_select(self, tail, (value){tail - 1, 0, self->nodes.items[tail - 1].width}))
        return false;
    for (int i = tail; i < (int)self->nodes.count; i++) {
        node *reader = &self->nodes.items[i];
        const value *inputs[MAX_NODE_INPUTS];
        for (int j = reader->kind == OP_SELECT ? 0 : node_inputs(reader, inputs); j--;)
            if (inputs[j]->node < tail) {
                if (!insert_select(self, i, *inputs[j]))
                    return false;
                break;
            }
        self->nodes.items[i].output_rows_only = true;
    }
    return true;
}

/* Gives each result the lowest place that no result still to be read occupies. */
bool graph_plan_arena(graph *self) {
    node *nodes = self->nodes.items;
    const int count = (int)self->nodes.count;
    int *last_reader = calloc(self->nodes.count, 2 * sizeof(int));
    if (!last_reader)
        return false;
    for (int i = 0; i < count; i++) {
        const value *inputs[MAX_NODE_INPUTS];
        for (int j = node_inputs(&nodes[i], inputs); j--;)
            last_reader[inputs[j]->node] = i;
    }
    int *live = last_reader + count; /* by rising offset */
    int live_count = 0;
    for (int i = 0; i < count - 1; i++) {
        int kept = 0;
        for (int j = 0; j < live_count; j++)
            if (last_reader[live[j]] >= i)
                live[kept++] = live[j];
        size_t offset = 0;
        int slot = 0;
        for (; slot < kept && nodes[live[slot]].arena_offset < offset + nodes[i].width; slot++)
            offset = nodes[live[slot]].arena_offset +
                     ROUND_UP((size_t)nodes[live[slot]].width, ALIGNMENT_FLOATS);
        memmove(live + slot + 1, live + slot, (size_t)(kept - slot) * sizeof *live);
        live[slot] = i;
        live_count = kept + 1;
        nodes[i].arena_offset = offset;
        self->arena_width =
            MAX(self->arena_width, offset + ROUND_UP((size_t)nodes[i].width, ALIGNMENT_FLOATS));
    }
    free(last_reader);
    return true;
}

stoker_status graph_finish(graph *self, stoker_error *error) {
    if (self->memory.failed)
        return FAIL_MEMORY(error);
    if (self->nodes.count == 0)
        graph_fail(self, STOKER_INVALID, "the model has no operations");
    if (self->error.status != STOKER_OK)
        return FAIL(error, self->error.status, "%s", self->error.message);
    self->vocabulary = self->nodes.items[self->nodes.count - 1].width;
    return select_output_rows(self) && graph_plan_arena(self) ? STOKER_OK : FAIL_MEMORY(error);
}
