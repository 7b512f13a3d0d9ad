/* One run of a graph over rows from any number of sequences. */
#pragma once

#include "base/common.h"

/* A page holds this many positions of every cache in its pool. */
enum { PAGE_TOKENS = 64 };

typedef enum page_pool {
    POOL_FULL,   /* caches without a window */
    POOL_WINDOW, /* caches with one */
    POOL_COUNT,
} page_pool;

/* Consecutive rows of one sequence: a chunk of its prompt, or a token and its drafts. */
typedef struct step_sequence {
    /* The same for as long as the sequence only grows or drops its last tokens, and never used
     * again. Back ends that keep state beside the pages tell sequences apart by it. */
    uint64_t id;
    int first_row, row_count;
    int position;     /* of its first row; all earlier ones are in its pages and state */
    int output_count; /* its last rows, that need logits */
    /* Prompt rows may round differently from reply rows, whose results do not depend, on the CPU,
     * on what else is in the step. */
    bool is_prompt;
    /* Entry i holds positions from i * PAGE_TOKENS on. A pool that the graph does not use has no
     * table, and pages that have left the window are -1. Positions past the sequence's end hold
     * stale but finite numbers. A page that is written belongs to this sequence alone. */
    const int32_t *pages[POOL_COUNT];
    int state; /* its slot of recurrent state, which counts as zero at position 0 */
} step_sequence;

typedef struct step {
    const int32_t *tokens; /* [row_count] */
    int row_count, output_count;
    const step_sequence *sequences; /* in the order of their rows */
    int sequence_count;
    int top_k; /* if not 0, the best this many tokens of each output would do instead of logits */
    /* For a part of a graph (graph/cut.h): the host's [row_count][relay_width], and the nodes to
     * run, which are all if `end_node` is 0. Only the whole graph's last node gives a result. */
    float *relay;
    int first_node, end_node;
} step;

/* The row that gives output number `output`. */
static inline int step_output_row(const step *rows, int output) {
    const step_sequence *sequence = rows->sequences;
    for (; output >= sequence->output_count; sequence++)
        output -= sequence->output_count;
    return sequence->first_row + sequence->row_count - sequence->output_count + output;
}

typedef struct token_logit {
    int32_t token;
    float logit;
} token_logit;

/* One of the two is set. The memory is the back end's, and the caller may change it until the
 * next step. */
typedef struct step_result {
    float *logits;    /* [output_count][vocabulary] */
    token_logit *top; /* [output_count][top_k], in any order */
} step_result;

/* The sizes that a loaded graph must serve. */
typedef struct step_limits {
    int rows, outputs, sequences; /* in one step */
    int context;                  /* positions in one sequence */
    int pages[POOL_COUNT];
    int states;
} step_limits;
