/* Turns a graph and the shape of a step into dispatches. */
#pragma once

#include "backend/vulkan/choice.h"
#include "backend/vulkan/weights.h"

enum {
    MAX_MATVEC_TOKENS = 8,
    MAX_TOP_K = 1024,
    TOP_K_NOTHING = -1, /* for timing: the results stay on the GPU */
    TOP_K_THREADS = 256,
    MAX_STAGE_GROUPS = 32, /* prepared inputs are padded to at most so many groups */
    SHORT_ROWS = 16,       /* replies and their drafts have no more */
};

/* Attention runs once for the short sequences of a step and once for the long ones. */
typedef struct sequence_class {
    int count, most_rows;
    int depth; /* a power of two that no sequence's end exceeds */
} sequence_class;

/* Steps of one shape run the same commands. */
typedef struct step_shape {
    int rows, outputs, top_k;
    int first_node, end_node;
    sequence_class classes[2];
} step_shape;

typedef enum scratch_kind {
    SCRATCH_VALUES, /* the graph's arena */
    SCRATCH_LOGITS,
    SCRATCH_PREPARED,
    SCRATCH_FACTORS,
    SCRATCH_UNGATED, /* gate and up products whose types differ */
    SCRATCH_HIDDEN,  /* between the experts' two products */
    SCRATCH_EXPERT_RESULTS,
    SCRATCH_CHOICES,
    SCRATCH_ORDER,
    SCRATCH_BATCHES,
    SCRATCH_PARTIALS,
    SCRATCH_CANDIDATES,
    SCRATCH_COUNT,
} scratch_kind;

/* Offsets in the buffer that the host fills for each step. Short sequences come first. */
typedef struct input_layout {
    size_t sequences, tables[POOL_COUNT], tokens, output_rows, size;
    int table_stride;
} input_layout;

typedef struct memory_plan {
    uint64_t scratch[SCRATCH_COUNT], results, page[POOL_COUNT], state; /* bytes */
    input_layout inputs;
} memory_plan;

memory_plan plan_memory(const graph *model, const gpu_weights *weights, const step_limits *limits);

typedef struct planner {
    const graph *model;
    const gpu_weights *weights;
    const gpu_info *info;
    const kernel_choice *choice;
    const memory_plan *memory;
    const gpu_buffer *scratch, *inputs, *results;
    address relay; /* the next of the stage's arrays, which lie as relay_pack leaves them */
    int most_rows;
    pipeline_set *pipelines;
    step_shape shape;
    command_list list;
    size_t node_index; /* in progress */
    int rows;          /* of that node */
    bool overlaps;     /* for the next dispatch */
} planner;

/* Fills `list`. The logits, or the best of them, end in `results`. */
void plan_step(planner *self);

/* ---- Between the parts of the planner ---- */

/* Rows of floats. */
typedef struct operand {
    address start;
    uint32_t stride;
} operand;

operand operand_of(const planner *self, value input);
operand result_of(const planner *self, const node *current);

static inline operand operand_from(operand whole, int column) {
    return (operand){whole.start ? whole.start + sizeof(float) * (size_t)column : 0, whole.stride};
}

static inline bool is_aligned(operand rows) {
    return rows.start % 16 == 0 && rows.stride % 4 == 0;
}

static inline address scratch_start(const planner *self, scratch_kind kind) {
    return self->scratch[kind].start;
}

/* For kernels with no tiling: workgroups of about this many threads. */
kernel simple_kernel(const planner *self, shader which, int threads);
kernel tiled_kernel(shader which, const tiling *form);

void launch(planner *self, const kernel *key, grid groups, const void *arguments, size_t size,
            double seconds);
#define LAUNCH(self, key, groups, arguments, seconds)                                              \
    launch(self, &(key), groups, &(arguments), sizeof(arguments), seconds)

/* Unless they are set, columns form one run and scales are 1. */
void plan_map(planner *self, int mode, activation form, int rows, struct map_arguments arguments);

/* Beside the last dispatch, which leaves memory idle, reads the weights that come next. */
void plan_warming(planner *self);

void plan_project(planner *self, const node *current, const node_weights *weights);
void plan_head_project(planner *self, const node *current, const node_weights *weights);
void plan_experts(planner *self, const node *current, const node_weights *weights);
void plan_attention(planner *self, const node *current, const node_weights *weights);

/* Bytes in a page. */
uint64_t cache_bytes(const kv_cache *cache);
uint64_t cache_offset(const graph *model, int cache);
