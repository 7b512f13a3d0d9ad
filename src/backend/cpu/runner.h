/* A graph loaded on the CPU, as the files of this back end share it. */
#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/thread_pool.h"

/* A matrix, or a stack of them, as panels. */
typedef struct packed_matrix {
    const matrix *source;
    activation_form form;
    int panels; /* in each matrix of the stack */
    size_t panel_bytes;
    uint8_t *data; /* NULL if it stays in the file, and each panel is packed when it is used */
} packed_matrix;

/* What a node needs beyond the graph. */
typedef struct node_plan {
    packed_matrix matrices[MAX_NODE_MATRICES];
    int matrix_count;
    const packed_matrix *tied; /* embedding: the output matrix, if that holds the same rows */
    size_t last_reader;
    bool stays_in_file;
    bool may_hand_on;  /* a gated projection that can leave its result rounded for the next node */
    bool only_outputs; /* only the rows that need logits are read from its result */
    int turns;         /* attention: the index of its RoPE table */
    const float *by_tap; /* convolution: its weights as [taps][width] */
} node_plan;

typedef struct cache_plan {
    head_layout head;
    page_pool pool;
    size_t offset; /* of its first head in a page */
    const attention_op *filler;
    float *factors; /* for 8-bit keys: [KV head][keys, then queries][key_size] */
} cache_plan;

/* The cosines and sines of one kind of RoPE, for each row of the step. */
typedef struct turn_table {
    const rope *form;
    float *rows;
} turn_table;

typedef struct row_place {
    const step_sequence *sequence;
    int position;
} row_place;

typedef struct cpu_runner {
    arena memory;
    const graph *model;
    step_limits limits;
    cpu_kernels kernels;
    int threads;
    thread_pool *pool;

    node_plan *nodes;
    size_t first_narrowed; /* from this node on, only the rows that need logits matter */
    cache_plan *caches;
    turn_table *turn_tables;
    int turn_table_count;
    size_t page_bytes[POOL_COUNT];
    size_t weight_bytes, expert_bytes; /* resident; the second is part of the first */

    /* Scratch of the node in progress: one part for all, and one for each worker. */
    size_t shared_bytes, private_bytes;
    uint8_t *shared, *private;
    float *values, *logits;
    uint8_t *weights, *work, *cache;
    size_t work_bytes, cache_bytes;
    uint8_t *pages[POOL_COUNT];
    float *states;

    /* The step in progress. */
    const step *rows;
    row_place *places;
    step_sequence *output_sequences;
} cpu_runner;

/* One node on the rows of a step. */
typedef struct node_run {
    cpu_runner *runner;
    const cpu_kernels *kernels;
    const node *node;
    const node_plan *plan;
    int rows;
    float *y;
} node_run;

/* Hands out aligned parts of a scratch area. With a NULL base it only measures. */
typedef struct carver {
    uint8_t *base;
    size_t used;
} carver;

static inline void *carve(carver *area, size_t bytes) {
    const size_t start = area->used;
    area->used += ROUND_UP(bytes, 64);
    return area->base ? area->base + start : NULL;
}

#define CARVE(area, type, count) ((type *)carve(area, sizeof(type) * (size_t)(count)))

static inline carver private_area(const cpu_runner *self, int worker) {
    return (carver){self->private + (size_t)worker * self->private_bytes};
}

/* The rows of a value. An absent one has NULL rows. */
typedef struct row_view {
    const float *first;
    size_t stride;
} row_view;

static inline row_view view_of(const cpu_runner *self, value input) {
    if (!input.width)
        return (row_view){0};
    const node *owner = &self->model->nodes.items[input.node];
    return (row_view){self->values + owner->arena_offset * (size_t)self->limits.rows + input.offset,
                      (size_t)owner->width};
}

static inline const float *view_row(row_view view, size_t row) {
    return view.first ? view.first + row * view.stride : NULL;
}

/* Runs `body` on ranges that cover `count` items, none smaller than `least` unless it is the last.
 * The ranges start long, which keeps reads from memory flowing, and shrink, so that fast and slow
 * cores finish together. */
typedef void range_task(void *context, size_t first, size_t end, int worker);
void cpu_for_ranges(const cpu_runner *self, size_t count, size_t least, range_task *body,
                    void *context);

/* The `least` for items of this many floats, below which another thread would only cost time. */
static inline size_t least_items(size_t floats_each) {
    return DIV_UP(16384, MAX(floats_each, 1));
}

/* Each kind of node measures the scratch that it needs for `run->rows`, and runs. */
typedef struct node_kind {
    void (*measure)(const node_run *run, carver *shared, carver *private);
    void (*run)(const node_run *run);
} node_kind;

extern const node_kind cpu_project, cpu_head_project, cpu_experts, cpu_attention, cpu_convolve,
    cpu_delta, cpu_rowwise;

/* nodes.c. Planning the nodes measures their scratch, so it comes last. */
void cpu_plan_readers(cpu_runner *self);
void cpu_plan_nodes(cpu_runner *self);
void cpu_run_step(cpu_runner *self, const step *rows);

/* weights.c. `room` is what resident weights may take; experts beyond it stay in the file. */
void cpu_plan_weights(cpu_runner *self, uint64_t room);
stoker_status cpu_load_weights(cpu_runner *self, const stoker_observer *observer,
                               stoker_error *error);
void cpu_pack_panel(const cpu_kernels *kernels, const packed_matrix *weights, size_t index,
                    uint8_t *packed);

/* attention.c. `key_bits` 0 chooses for each layer. */
void cpu_plan_caches(cpu_runner *self, int key_bits, int value_bits);
void cpu_fill_turn_tables(cpu_runner *self);

/* key_balance.c. The first reads no matrix, and tells whether large biases or norm weights would
 * make the scores of 8-bit keys too noisy. */
bool cpu_keys_fit_8_bits(const graph *model, const attention_op *op);
void cpu_balance_keys(cpu_runner *self);

/* project.c, once the weights are planned */
void cpu_plan_handovers(cpu_runner *self);

/* plain_cache.c: as in backend.h. */
void cpu_unpack_cache(runner *loaded, int cache, const void *page, float *plain);
void cpu_pack_cache(runner *loaded, int cache, const float *plain, void *page);

/* recurrent.c */
void cpu_plan_convolutions(cpu_runner *self);
