#include "graph/cut.h"

enum { ALIGNMENT_FLOATS = 16, NOT_SENT = -1 };

/* A node of the whole graph, on its way into a part. */
typedef struct cut_node {
    node copy;
    int part, stage, last_stage; /* the last that reads its result */
    int column;                  /* in the relay */
    int local;                   /* the number of its result in the stage being written */
    int received_in;             /* the latest stage that took it, plus one */
} cut_node;

int graph_output_start(const graph *whole) {
    int start = (int)whole->nodes.count - 1;
    while (start > 0 && whole->nodes.items[start].kind != OP_PROJECT)
        start--;
    return start;
}

static bool turns_alike(const attention_op *a, const attention_op *b) {
    const rope *first = &a->rope, *second = &b->rope;
    return a->norm_after_rope == b->norm_after_rope && first->pairs == second->pairs &&
           first->offset == second->offset && first->adjacent == second->adjacent &&
           first->magnitude == second->magnitude && first->frequencies == second->frequencies;
}

/* Makes the first borrower of a cache in each part fill one from the same keys and values. */
static stoker_status copy_borrowed_cache(cut_node *nodes, int index, stoker_error *error) {
    attention_op *borrower = &nodes[index].copy.attention;
    const attention_op *filler = NULL;
    for (int i = index - 1; i >= 0; i--) {
        const node *earlier = &nodes[i].copy;
        if (earlier->kind != OP_ATTENTION || earlier->attention.cache != borrower->cache)
            continue;
        if (nodes[i].part == nodes[index].part)
            return STOKER_OK;
        filler = &earlier->attention;
    }
    if (!filler || !turns_alike(filler, borrower) || nodes[index].copy.output_rows_only)
        return FAIL(error, STOKER_UNSUPPORTED, "layer %d must stay with the cache that it borrows",
                    nodes[index].copy.layer);
    borrower->k = filler->k;
    borrower->v = filler->v;
    borrower->k_norm = filler->k_norm;
    borrower->v_norm = filler->v_norm;
    return STOKER_OK;
}

static stoker_status find_stages(graph_cut *self, cut_node *nodes, int count, stoker_error *error) {
    for (int i = 0; i < count; i++) {
        cut_node *each = &nodes[i];
        if (i == 0 || each->part != each[-1].part)
            self->stage_count++;
        each->stage = each->last_stage = self->stage_count - 1;
        /* Only the logits may end a part without being sent. */
        if (i + 1 < count && each->part != each[1].part)
            each->last_stage++;
        self->part_count = MAX(self->part_count, each->part + 1);
        if (each->copy.kind == OP_ATTENTION && !each->copy.attention.k.width)
            TRY(copy_borrowed_cache(nodes, i, error));
        const value *inputs[MAX_NODE_INPUTS];
        for (int j = node_inputs(&each->copy, inputs); j--;)
            nodes[inputs[j]->node].last_stage = MAX(nodes[inputs[j]->node].last_stage, each->stage);
    }
    return STOKER_OK;
}

static int column_end(const cut_node *sent) {
    return sent->column + ROUND_UP(sent->copy.width, ALIGNMENT_FLOATS);
}

/* What a stage sends never overlaps what it receives, so a back end may do both in any order. */
static void assign_columns(graph_cut *self, cut_node *nodes, int count) {
    for (cut_node *each = nodes; each < nodes + count; each++) {
        each->column = each->last_stage > each->stage ? 0 : NOT_SENT;
        if (each->column == NOT_SENT)
            continue;
        for (const cut_node *other = nodes; other < each;) {
            const bool collides = other->column != NOT_SENT && other->last_stage >= each->stage &&
                                  other->column < column_end(each) &&
                                  each->column < column_end(other);
            if (collides)
                each->column = column_end(other);
            other = collides ? nodes : other + 1;
        }
        self->relay_width = MAX(self->relay_width, column_end(each));
    }
}

/* Returns its number. */
static int append(graph *part, node added) {
    if (!ARRAY_PUSH(&part->nodes, added))
        graph_fail(part, STOKER_NO_MEMORY, "out of memory");
    return (int)part->nodes.count - 1;
}

static void receive_inputs(graph *part, cut_node *nodes, int first, int end) {
    const int mark = nodes[first].stage + 1;
    for (int i = first; i < end; i++) {
        const value *inputs[MAX_NODE_INPUTS];
        for (int j = node_inputs(&nodes[i].copy, inputs); j--;)
            nodes[inputs[j]->node].received_in = mark;
    }
    for (cut_node *source = nodes; source < nodes + first; source++)
        if (source->received_in == mark)
            source->local = append(part, (node){.kind = OP_RECEIVE,
                                                .layer = nodes[first].copy.layer,
                                                .width = source->copy.width,
                                                .output_rows_only = source->copy.output_rows_only,
                                                .relay = {.column = source->column}});
}

static void move_cache(graph_part *part, const graph *whole, attention_op *op) {
    if (op->k.width) {
        part->source_caches[part->model->caches.count] = op->cache;
        op->cache = graph_add_cache(part->model, whole->caches.items[op->cache]);
        return;
    }
    int local = 0;
    while ((size_t)local < part->model->caches.count && part->source_caches[local] != op->cache)
        local++;
    op->cache = local;
}

static void move_state(graph_part *part, size_t *offset, size_t floats) {
    if (part->model->state_floats == 0)
        part->state_origin = *offset;
    *offset -= part->state_origin;
    part->model->state_floats = *offset + ROUND_UP(floats, ALIGNMENT_FLOATS);
}

static void move_node(graph_part *part, const graph *whole, cut_node *nodes, int index) {
    cut_node *source = &nodes[index];
    node moved = source->copy;
    const value *inputs[MAX_NODE_INPUTS];
    for (int j = node_inputs(&moved, inputs); j--;)
        ((value *)inputs[j])->node = nodes[inputs[j]->node].local;
    if (moved.kind == OP_ATTENTION)
        move_cache(part, whole, &moved.attention);
    else if (moved.kind == OP_CONVOLVE)
        move_state(part, &moved.convolve.state_offset,
                   (size_t)(moved.convolve.taps - 1) * (size_t)moved.width);
    else if (moved.kind == OP_DELTA)
        move_state(part, &moved.delta.state_offset,
                   (size_t)moved.delta.key_size * (size_t)moved.width);
    source->local = append(part->model, moved);
    if (source->column != NOT_SENT)
        append(part->model, (node){.kind = OP_SEND,
                                   .layer = moved.layer,
                                   .output_rows_only = moved.output_rows_only,
                                   .relay = {{source->local, 0, moved.width}, source->column}});
}

static bool create_parts(graph_cut *self, const graph *whole) {
    self->stages = ARENA_NEW(&self->memory, graph_stage, self->stage_count);
    self->parts = ARENA_NEW(&self->memory, graph_part, self->part_count);
    for (int i = 0; self->parts && i < self->part_count; i++) {
        graph_part *part = &self->parts[i];
        part->source_caches = ARENA_NEW(&self->memory, int, whole->caches.count + 1);
        if (!(part->model = graph_create()))
            return false;
        part->model->width = whole->width;
        part->model->trained_context = whole->trained_context;
        part->model->relay_width = self->relay_width;
    }
    return !self->memory.failed;
}

static stoker_status finish_part(graph *part, stoker_error *error) {
    if (part->error.status != STOKER_OK || !graph_plan_arena(part))
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < part->nodes.count; i++)
        part->layer_count += i == 0 || part->nodes.items[i].layer != part->nodes.items[i - 1].layer;
    return STOKER_OK;
}

stoker_status graph_cut_make(graph_cut *self, const graph *whole, const int *part_of_node,
                             stoker_error *error) {
    *self = (graph_cut){0};
    const int count = (int)whole->nodes.count;
    cut_node *nodes = ARENA_NEW(&self->memory, cut_node, count);
    if (!nodes)
        return FAIL_MEMORY(error);
    for (int i = 0; i < count; i++)
        nodes[i] = (cut_node){.copy = whole->nodes.items[i], .part = part_of_node[i]};
    TRY(find_stages(self, nodes, count, error));
    assign_columns(self, nodes, count);
    if (!create_parts(self, whole))
        return FAIL_MEMORY(error);
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && nodes[end].stage == nodes[first].stage)
            end++;
        graph_part *part = &self->parts[nodes[first].part];
        const int first_node = (int)part->model->nodes.count;
        receive_inputs(part->model, nodes, first, end);
        for (int i = first; i < end; i++)
            move_node(part, whole, nodes, i);
        self->stages[nodes[first].stage] =
            (graph_stage){nodes[first].part, first_node, (int)part->model->nodes.count,
                          nodes[first].copy.output_rows_only};
    }
    self->parts[nodes[count - 1].part].model->vocabulary = whole->vocabulary;
    for (int i = 0; i < self->part_count; i++)
        TRY(finish_part(self->parts[i].model, error));
    return STOKER_OK;
}

void graph_cut_free(graph_cut *self) {
    for (int i = 0; self->parts && i < self->part_count; i++)
        graph_free(self->parts[i].model);
    arena_free(&self->memory);
    *self = (graph_cut){0};
}

/* ---- The relay as dense arrays ---- */

static size_t relay_copy(const graph *part, const step *rows, op_kind kind, float *into,
                         const float *from) {
    size_t floats = 0;
    for (int i = rows->first_node; i < step_end_node(rows, part); i++) {
        const node *each = &part->nodes.items[i];
        if (each->kind != kind)
            continue;
        const size_t width = (size_t)(kind == OP_SEND ? each->relay.x.width : each->width);
        const size_t count =
            (size_t)(each->output_rows_only ? rows->output_count : rows->row_count);
        for (size_t row = 0; row < count; row++, floats += width)
            if (into)
                memcpy(into + floats, relay_row(part, rows, &each->relay, row),
                       width * sizeof *into);
            else if (from)
                memcpy(relay_row(part, rows, &each->relay, row), from + floats,
                       width * sizeof *from);
    }
    return floats;
}

size_t relay_pack(const graph *part, const step *rows, op_kind kind, float *packed) {
    return relay_copy(part, rows, kind, packed, NULL);
}

size_t relay_unpack(const graph *part, const step *rows, op_kind kind, const float *packed) {
    return relay_copy(part, rows, kind, NULL, packed);
}
