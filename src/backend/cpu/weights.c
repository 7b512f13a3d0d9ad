/* Planning and loading the resident weights. */
#include "backend/cpu/runner.h"
#include "base/machine.h"

#include <stdlib.h>

/* Kernels prefetch across panels, and a matrix starts on a cache line. */
static size_t resident_bytes(const packed_matrix *weights) {
    return ROUND_UP((size_t)weights->source->count * weights->panels * weights->panel_bytes, 64);
}

static size_t node_bytes(const node_plan *plan) {
    size_t bytes = 0;
    for (int i = 0; i < plan->matrix_count; i++)
        bytes += resident_bytes(&plan->matrices[i]);
    return bytes;
}

/* Embedding tables are not packed: a step reads only its own rows. */
static void plan_node(const cpu_kernels *kernels, const node *reader, node_plan *plan) {
    const matrix *matrices[MAX_NODE_MATRICES];
    plan->matrix_count = reader->kind == OP_EMBED ? 0 : node_matrices(reader, matrices);
    for (int i = 0; i < plan->matrix_count; i++) {
        const tensor_type type = matrices[i]->source->type;
        plan->matrices[i] = (packed_matrix){
            .source = matrices[i],
            .form = kernels->form_of(type),
            .panels = DIV_UP(matrices[i]->rows, PANEL_ROWS),
            .panel_bytes = kernels->panel_bytes(type, matrices[i]->columns),
        };
    }
}

/* Reading a tied table from the file would bring it into memory a second time. */
static void tie_tables(cpu_runner *self, const node_plan *plan) {
    for (int i = 0; i < plan->matrix_count; i++) {
        const matrix *table = graph_tied_table(self->model, plan->matrices[i].source);
        for (size_t j = 0; table && j < self->model->nodes.count; j++)
            if (table == &self->model->nodes.items[j].embed.table)
                self->nodes[j].tied = &plan->matrices[i];
    }
}

void cpu_plan_weights(cpu_runner *self, uint64_t room) {
    const graph *model = self->model;
    size_t dense = 0, experts = 0;
    for (size_t i = 0; i < model->nodes.count; i++) {
        plan_node(&self->kernels, &model->nodes.items[i], &self->nodes[i]);
        if (model->nodes.items[i].kind == OP_PROJECT && model->nodes.items[i].output_rows_only)
            tie_tables(self, &self->nodes[i]);
        *(model->nodes.items[i].kind == OP_EXPERTS ? &experts : &dense) +=
            node_bytes(&self->nodes[i]);
    }
    /* If some must stay in the file, half the room is left to the system's cache of it, which keeps
     * the experts that are in use. */
    const uint64_t expert_room = room > dense ? room - dense : 0;
    const uint64_t allowed = experts <= expert_room ? experts : expert_room / 2;
    for (size_t i = 0; i < model->nodes.count; i++) {
        node_plan *plan = &self->nodes[i];
        if (model->nodes.items[i].kind != OP_EXPERTS)
            continue;
        plan->stays_in_file = self->expert_bytes + node_bytes(plan) > allowed;
        self->expert_bytes += plan->stays_in_file ? 0 : node_bytes(plan);
    }
    self->weight_bytes = dense + self->expert_bytes;
}

/* `index` counts through the whole stack. */
static int64_t first_row_of(const packed_matrix *weights, size_t index) {
    return (int64_t)(index / weights->panels) * weights->source->rows +
           (int64_t)(index % weights->panels) * PANEL_ROWS;
}

void cpu_pack_panel(const cpu_kernels *kernels, const packed_matrix *weights, size_t index,
                    uint8_t *packed) {
    const matrix *source = weights->source;
    const int64_t first = first_row_of(weights, index);
    const uint8_t *rows[PANEL_ROWS] = {0};
    for (int i = 0; i < MIN(source->rows - first % source->rows, PANEL_ROWS); i++)
        rows[i] = matrix_row(source, first + i);
    kernels->pack(source->source->type, rows, source->columns, packed);
}

/* Enough that threads seldom meet in one huge page, and little enough to be released as we go. */
enum { BYTES_PER_PIECE = 4 << 20, PIECES_PER_REPORT = 64 };

typedef struct load_piece {
    const packed_matrix *weights;
    size_t first, end; /* panels */
} load_piece;

typedef struct load_job {
    const cpu_kernels *kernels;
    const load_piece *pieces;
} load_job;

static void load_task(void *context, size_t index, int worker) {
    (void)worker;
    const load_job *job = context;
    const load_piece piece = job->pieces[index];
    const packed_matrix *weights = piece.weights;
    const int64_t first = matrix_source_row(weights->source, first_row_of(weights, piece.first));
    const int64_t last = matrix_source_row(weights->source, first_row_of(weights, piece.end) - 1);
    for (size_t i = piece.first; i < piece.end; i++)
        cpu_pack_panel(job->kernels, weights, i, weights->data + i * weights->panel_bytes);
    tensor_release_rows(weights->source->source, first, last + 1 - first);
}

typedef ARRAY(load_piece) piece_list;

static bool place_matrices(cpu_runner *self, piece_list *pieces) {
    uint8_t *next = self->weights;
    for (node_plan *plan = self->nodes; plan < self->nodes + self->model->nodes.count; plan++)
        for (int i = 0; i < plan->matrix_count && !plan->stays_in_file; i++) {
            packed_matrix *weights = &plan->matrices[i];
            weights->data = next;
            next += resident_bytes(weights);
            const size_t panels = (size_t)weights->source->count * weights->panels;
            const size_t stride = DIV_UP(BYTES_PER_PIECE, weights->panel_bytes);
            for (size_t first = 0; first < panels; first += stride)
                if (!ARRAY_PUSH(pieces, (load_piece){weights, first, MIN(first + stride, panels)}))
                    return false;
        }
    return true;
}

stoker_status cpu_load_weights(cpu_runner *self, const stoker_observer *observer,
                               stoker_error *error) {
    piece_list pieces = {0};
    self->weights = pages_alloc(self->weight_bytes, true);
    stoker_status status =
        self->weights && place_matrices(self, &pieces) ? STOKER_OK : FAIL_MEMORY(error);
    for (size_t done = 0; status == STOKER_OK && done < pieces.count;) {
        const size_t count = MIN(pieces.count - done, PIECES_PER_REPORT);
        thread_pool_for(self->pool, count, load_task,
                        &(load_job){&self->kernels, pieces.items + done});
        done += count;
        if (!report_progress(observer, "loading", done, pieces.count))
            status = FAIL(error, STOKER_CANCELLED, "loading was cancelled");
    }
    free(pieces.items);
    return status;
}
