/* The CPU's kernels. The sources in kernels/ are compiled once for each instruction level, and each
 * build fills one table. No kernel allocates or fails.
 *
 * At one level, a row's result never depends on the other rows of a call, nor on how the work is
 * cut up: every kernel adds in one fixed order. */
#pragma once

#include "backend/cpu/panel.h"
#include "graph/graph.h"

enum {
    /* Attention is computed for each such run of positions apart, and the runs are then merged. */
    SEGMENT_PAGES = 16,
};

typedef enum activation_number { NUMBER_F32, NUMBER_BF16, NUMBER_INT8 } activation_number;

/* How a type of weights wants its input. Types with equal forms can share one. */
typedef struct activation_form {
    activation_number number;
    int block_bytes;
    /* The rest is for NUMBER_INT8. */
    int scale_columns; /* 32 or 256 share a scale */
    int group;         /* 16 or 32 columns meet one scale of the weights */
    int zero;          /* the weights are stored this much too high */
    bool split_start;  /* `start` is two 16-bit halves */
    bool bounded;      /* the magnitudes of any 16 columns sum to at most 1023 */
    bool has_sums;
    int field_bits; /* if set, columns are in the order of a code book with fields this wide */
} activation_form;

/* How one KV head of one cache lies in a page. Keys and values are integers with a scale for each
 * position. */
typedef struct head_layout {
    int key_size, value_size;
    int key_bits, value_bits; /* 8 or 16 */
    bool latent;              /* only the keys are stored */
    int key_steps;            /* 32-bit words in a key */
    int padded_values;        /* `value_size` in whole vectors */
    size_t values_at, bytes;
} head_layout;

/* A softmax-weighted sum in progress: the result is sum / total, and both are 2^-shift too low. */
typedef struct partial_result {
    float shift, total;
    float unused[14];
    float sum[]; /* [padded_values] */
} partial_result;

/* A query of `key_steps` words follows. It sees positions `first` to `last`. */
typedef struct packed_query {
    float scale;
    int32_t start, first, last;
    int32_t words[];
} packed_query;

static inline size_t partial_bytes(const head_layout *head) {
    return sizeof(partial_result) + (size_t)head->padded_values * sizeof(float);
}

static inline size_t query_bytes(const head_layout *head) {
    return sizeof(packed_query) + (size_t)head->key_steps * sizeof(int32_t);
}

/* The largest power of two that divides a head, if it fills every level's vectors. */
static inline int spread_size(int head_size) {
    return head_size % 16 ? 1 : head_size & -head_size;
}

/* Queries of one KV head against one segment. Their `first` and `last` never fall. */
typedef struct attend_call {
    const head_layout *head;
    const uint8_t *queries;
    int query_count;
    const uint8_t *head_in_page_zero;
    size_t page_bytes;
    const int32_t *pages;
    int first_page, end_page;
    int last_page;     /* that a later call will read, for prefetching */
    uint8_t *partials; /* one for each query */
    void *scratch;     /* attend_scratch_bytes */
} attend_call;

/* One head of the delta rule, over consecutive tokens. */
typedef struct delta_call {
    int tokens, key_size, columns;
    const float *q, *k, *kept; /* [token][key_size]: normed, and the decay's factors */
    const float *beta;         /* [token] */
    const float *v;
    float *y, *state;
    size_t v_stride, y_stride;
} delta_call;

typedef struct cpu_kernels {
    const char *name;
    bool has_byte_dot; /* without one, 8-bit attention is slower than 16-bit */

    /* Matrix products. */
    activation_form (*form_of)(tensor_type type);
    size_t (*panel_bytes)(tensor_type type, int columns);
    /* `rows` are in the file's form; a NULL one is zeros. */
    void (*pack)(tensor_type type, const uint8_t *const rows[PANEL_ROWS], int columns,
                 uint8_t *packed);
    /* The inverse, for one row. `scratch` is as for a product. */
    void (*read_row)(tensor_type type, panel weights, int row, float *out, void *scratch);
    /* Writes norm(x) as the token that `out` starts at. */
    void (*prepare)(const activation_form *form, const norm *input_norm, const float *x,
                    int columns, activations out);
    multiply_kernel *multiply[TYPE_LIMIT];

    /* Copies the first `count` sums of each token to `y`, adding `residual` unless it is NULL. */
    void (*emit)(const float *sums, int tokens, int count, const float *residual,
                 size_t residual_stride, float *y, size_t y_stride);

    /* Rows. A result may be one of the inputs. */
    void (*norm)(const norm *form, const float *x, float *y);
    void (*activate)(activation form, const float *gate, const float *up, float *y, size_t count);
    /* y = a * a_scale + b * b_scale, where `b` may be NULL */
    void (*combine)(const float *a, float a_scale, const float *b, float b_scale, float *y,
                    size_t count);
    void (*soft_cap)(float cap, float *y, size_t count);
    /* y = exp(floor * sigmoid(y)) */
    void (*bounded_decay)(float floor, float *y, size_t count);
    /* y = the sum of rows[tap] * weights[tap * stride], then SiLU */
    void (*convolve)(const float *const *rows, const float *weights, size_t stride, int taps,
                     bool silu, float *y, size_t count);
    void (*delta)(const delta_call *call);

    /* Attention. `turns` are the cosine and sine of each pair: [2][pairs]. */
    void (*rotate)(const rope *form, const float *turns, float *head);
    /* Multiplies by the factors, then by a Hadamard matrix in each run of spread_size. */
    void (*spread)(const float *factors, int size, float *head);
    void (*store_key)(const head_layout *head, const float *key, uint8_t *page_head, int slot);
    void (*store_value)(const head_layout *head, const float *value, uint8_t *page_head, int slot);
    /* Sets all but `first` and `last`. */
    void (*pack_query)(const head_layout *head, const float *query, float scale,
                       packed_query *packed);
    void (*attend)(const attend_call *call);
    void (*merge)(const head_layout *head, partial_result *into, const partial_result *part);
} cpu_kernels;

/* Fills the table of the best level that the CPU has, or of the best up to `cap` if that is set. */
stoker_status cpu_kernels_choose(const char *cap, cpu_kernels *kernels, stoker_error *error);

head_layout head_layout_of(const kv_cache *cache, int key_bits, int value_bits);
