/* A model as a list of coarse operations on f32 values of shape [rows, width].
 *
 * Only the row count varies at run time. The operations are already fused as far as every back end
 * wants: a Llama layer is five of them. graph/interpreter.c is their specification. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "base/error.h"
#include "format/tensor.h"

/* The builder refuses more, so back ends may size arrays by these. */
enum { MAX_HEAD_SIZE = 1024, MAX_TAPS = 16 };

/* Columns `offset` up to `offset + width` of a node's result. A zeroed value is absent. */
typedef struct value {
    int node;
    int offset, width;
} value;

/* Rows of a tensor, as weights: y[i] = scale * (row i . x) + bias[i]. With `count` above 1 it is a
 * stack of such matrices, one for each expert or head. A zeroed matrix is absent. */
typedef struct matrix {
    const tensor *source;
    int rows, columns, count;
    /* Rows are numbered through the whole stack, and taken from the tensor in runs of `run_rows`
     * that start `run_stride` apart. This undoes fused and interleaved storage for free. */
    int64_t first_row, run_rows, run_stride;
    const float *scales; /* [count], or NULL for 1 */
    const float *bias;   /* [count * rows], or NULL */
} matrix;

/* x / sqrt(mean(x * x) + epsilon) * weight, over `width` values. Absent if `width` is 0. */
typedef struct norm {
    int width;
    float epsilon;
    const float *weight; /* [width], or NULL for 1 */
} norm;

typedef enum activation_kind {
    ACTIVATION_NONE,
    ACTIVATION_IDENTITY,
    ACTIVATION_SILU,
    ACTIVATION_GELU, /* the tanh form */
    ACTIVATION_SIGMOID,
    ACTIVATION_SWISH_PLUS_ONE, /* gpt-oss: gate * sigmoid(1.702 gate) * (up + 1) */
} activation_kind;

/* act(gate) * up. A `limit` above 0 first holds up within +-limit and gate below limit; with
 * `limit_after` it is act(gate) that is held below limit. */
typedef struct activation {
    activation_kind kind;
    float limit;
    bool limit_after;
} activation;

/* Turns `pairs` pairs of each head, from column `offset` on, by position * frequency, and
 * multiplies them by `magnitude`. Absent if `pairs` is 0. */
typedef struct rope {
    int pairs, offset;
    bool adjacent; /* pair i is (2i, 2i + 1), or else (i, i + pairs) */
    const float *frequencies;
    float magnitude;
} rope;

typedef enum op_kind {
    OP_EMBED,
    OP_NORM,
    OP_PROJECT,
    OP_HEAD_PROJECT,
    OP_ATTENTION,
    OP_EXPERTS,
    OP_GATE,
    OP_COMBINE,
    OP_CONVOLVE,
    OP_DELTA,
    OP_RECEIVE, /* these two join the parts of a graph; only graph/cut.c adds them */
    OP_SEND,
    OP_SELECT, /* keeps the rows of `x` that need logits; only graph_finish adds it */
} op_kind;

/* The table's row for each token, times `scale`. */
typedef struct embed_op {
    matrix table;
    float scale;
} embed_op;

/* (residual + norm(x)) * scale, for each run of `norm.width` columns. */
typedef struct norm_op {
    value x, residual;
    norm norm;
    float scale;
} norm_op;

enum { MAX_PROJECT_PARTS = 6 };

/* Multiplies norm(x) by each part, which may differ in type, and puts the products side by side.
 * With an activation there are two parts, gate and up, and the result is their gated product.
 * Last, adds `residual`. */
typedef struct project_op {
    value x, residual;
    norm norm;
    matrix parts[MAX_PROJECT_PARTS];
    int part_count;
    activation activation;
} project_op;

/* `x` has `weights.count` heads. Each head's first `weights.columns` values go through its own
 * matrix, and the rest of the head is passed on after the product. */
typedef struct head_project_op {
    value x;
    matrix weights;
} head_project_op;

/* Norms and turns q and k, appends k and v to a cache, and attends causally to it. The result is
 * [heads * value_size]. Query head h reads KV head h / (heads / kv_heads). */
typedef struct attention_op {
    value q, k, v; /* no `k`: an earlier node fills the cache. No `v`: the cache is latent */
    int cache;     /* index in graph.caches */
    int heads;
    norm q_norm, k_norm, v_norm; /* over the first `width` values of each head */
    bool norm_after_rope;
    rope rope;
    float scale; /* of the scores */
    /* If `period` is set, q is multiplied by 1 + growth * ln(1 + floor(position / period)). */
    float query_growth;
    int query_growth_period;
    const float *sinks; /* [heads] or NULL: one more score in each softmax, with no value */
} attention_op;

typedef enum score_kind { SCORE_SOFTMAX, SCORE_SIGMOID } score_kind;

/* Scores all experts, and chooses the `used` with the highest score + choice_bias; the lower index
 * wins a tie. Their weights are their scores, made to sum to 1 if `normalize`, times `scale`. */
typedef struct routing {
    score_kind score;
    int used;
    const float *choice_bias; /* [experts] or NULL */
    int groups, groups_used;  /* if set, only the groups whose two best experts sum highest count */
    bool normalize;
    float scale;
} routing;

/* residual + the weighted sum of down(act(gate(y)) * up(y)) over the chosen experts, for
 * y = norm(x). `logits` is the router's output, [experts]. */
typedef struct experts_op {
    value x, logits, residual;
    norm norm;
    routing routing;
    matrix gate, up, down;
    activation activation;
} experts_op;

/* act(gate) * up. A narrower `gate` has one value for each equal run of `up`'s columns. */
typedef struct gate_op {
    value gate, up;
    activation activation;
} gate_op;

/* y = a * a_scale + b * b_scale, where `b` is optional; then cap * tanh(y / cap) if `cap` is set.
 */
typedef struct combine_op {
    value a, b;
    float a_scale, b_scale, cap;
} combine_op;

/* Causal depthwise convolution. Its state is the last `taps - 1` input rows, oldest first. */
typedef struct convolve_op {
    value x;
    int taps;
    const float *weights; /* [width][taps]; the last tap meets the current row */
    bool silu;
    size_t state_offset; /* set by graph_convolve */
} convolve_op;

typedef enum decay_kind {
    DECAY_SOFTPLUS, /* log decay = rate * softplus(decay + bias) */
    DECAY_SIGMOID,  /* log decay = floor * sigmoid(rate * (decay + bias)) */
} decay_kind;

/* The gated delta rule. For each value head h, with q and k of key head h % key_heads divided by
 * sqrt(sum of squares + epsilon), and its state S of [key_size][value_size]:
 *     S *= exp(log decay);  S += k (sigmoid(beta) (v - S'k))';  result = S'q / sqrt(key_size)
 * `decay` and `decay_bias` have one value for each value head, or for each of its key channels. */
typedef struct delta_op {
    value q, k, v, decay, beta;
    int key_heads, value_heads, key_size, value_size;
    float epsilon;
    decay_kind decay_kind;
    const float *decay_rate; /* [value_heads] */
    const float *decay_bias;
    float decay_floor;
    size_t state_offset; /* set by graph_delta */
} delta_op;

typedef struct select_op {
    value x;
} select_op;

/* Takes the node's result from the step's relay, or leaves `x` there and has no result. */
typedef struct relay_op {
    value x;
    int column;
} relay_op;

typedef struct node {
    op_kind kind;
    int layer;
    int width;             /* of the result */
    bool output_rows_only; /* it runs only on the rows that need logits */
    /* For a step of up to R rows, the result is a dense [rows, width] array that starts
     * R * arena_offset floats into the arena. It overlaps none of the node's inputs. */
    size_t arena_offset;
    union {
        embed_op embed;
        norm_op norm;
        project_op project;
        head_project_op head_project;
        attention_op attention;
        experts_op experts;
        gate_op gate;
        combine_op combine;
        convolve_op convolve;
        delta_op delta;
        select_op select;
        relay_op relay;
    };
} node;

/* The keys and values of one attention layer. */
typedef struct kv_cache {
    int kv_heads, key_size, value_size;
    bool latent; /* a value is the first `value_size` numbers of its key */
    int window;  /* if set, a row sees only this many positions, its own included */
} kv_cache;

typedef struct graph {
    arena memory; /* owns the f32 vectors; tensors belong to the model file */
    ARRAY(node) nodes;
    ARRAY(kv_cache) caches;
    size_t state_floats; /* recurrent state for each sequence */
    int window;          /* the largest of any cache, or 0 */
    int layer;           /* while building: given to the nodes that follow */
    int layer_count, width, vocabulary, trained_context;
    /* The arena's floats for each row. The last node, whose result is the logits, is outside it. */
    size_t arena_width;
    int relay_width;    /* in a part of a graph: the floats in a row of the relay */
    stoker_error error; /* the first fault found while building */
} graph;

/* Building. Each function checks its operation's shapes. After a fault they all do nothing and
 * return an absent value, and graph_finish reports it. A `scale` or `magnitude` of 0 means 1. */
graph *graph_create(void);
void graph_free(graph *self);
void graph_fail(graph *self, stoker_status status, const char *format, ...) PRINTF_LIKE(3, 4);
int graph_add_cache(graph *self, kv_cache cache);
value graph_embed(graph *self, embed_op op);
value graph_norm(graph *self, norm_op op);
value graph_project(graph *self, project_op op);
value graph_head_project(graph *self, head_project_op op);
value graph_attention(graph *self, attention_op op);
value graph_experts(graph *self, experts_op op);
value graph_gate(graph *self, gate_op op);
value graph_combine(graph *self, combine_op op);
value graph_convolve(graph *self, convolve_op op);
value graph_delta(graph *self, delta_op op);
value graph_columns(graph *self, value whole, int offset, int width);

/* Takes the last node as the logits, limits everything after the last node with a cache or state
 * to the rows that need them, and plans the arena. */
stoker_status graph_finish(graph *self, stoker_error *error);
/* The last of those steps alone. Returns false when memory runs out. */
bool graph_plan_arena(graph *self);

/* The size in the file of all the matrices, counting a tied one once. */
uint64_t graph_weight_bytes(const graph *self);

/* The table of an embedding that `weights` repeats, as a tied output does, or NULL. */
const matrix *graph_tied_table(const graph *self, const matrix *weights);

/* All of a tensor: shape [columns, rows, count]. */
matrix matrix_of(const tensor *source);
/* Treats the rows of each matrix of a whole tensor as periods of `period` rows, and keeps `rows`
 * of each from `first` on. */
matrix matrix_slice(matrix whole, int first, int rows, int period);

/* `row` counts through the whole stack. */
static inline int64_t matrix_source_row(const matrix *weights, int64_t row) {
    return weights->first_row + row / weights->run_rows * weights->run_stride +
           row % weights->run_rows;
}

static inline const uint8_t *matrix_row(const matrix *weights, int64_t row) {
    return tensor_row(weights->source, matrix_source_row(weights, row));
}

enum { MAX_NODE_INPUTS = 5, MAX_NODE_MATRICES = MAX_PROJECT_PARTS };

/* Both list what is present, and return how many. */
int node_inputs(const node *self, const value *inputs[MAX_NODE_INPUTS]);
int node_matrices(const node *self, const matrix *matrices[MAX_NODE_MATRICES]);
