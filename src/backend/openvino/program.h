/* A graph translated to OpenVINO's IR, and what the host feeds it and takes from it.
 *
 * A program runs consecutive rows of one sequence. The host looks up embeddings and computes
 * everything that depends on positions, so that neither is ever rounded to f16. */
#pragma once

#include "backend/openvino/ir.h"
#include "graph/step.h"

typedef enum port_kind {
    /* Inputs that are made for each run. */
    PORT_EMBEDDING,
    PORT_RELAY, /* an output too */
    PORT_COSINES,
    PORT_SINES,
    PORT_QUERY_SCALES,
    PORT_MASK,        /* added to the scores: [rows, the cache's slots and then the rows] */
    PORT_OUTPUT_ROWS, /* the indexes of those that need logits */
    PORT_ROW_COUNT,   /* without the padding */
    PORT_ROW_WEIGHTS, /* 1 for a row, 0 for padding */
    PORT_BEAM,        /* always 0; the plugins' cache patterns need it */
    /* As inputs, what came before the rows; as outputs, the rows' own, or the state after them. */
    PORT_KEYS,
    PORT_VALUES,
    PORT_STATE,
    PORT_LOGITS,
} port_kind;

typedef struct port {
    port_kind kind;
    const node *owner; /* the first that needs it */
    element type;
    dims shape;
} port;

typedef ARRAY(port) port_list;

typedef struct translate_options {
    element cache_type; /* on the host */
    bool has_grouped_products;
    int requantize_group; /* if not 0, matrices are rounded to int4 in groups of at most this */
    /* With `rows` 0 the program takes any number of rows, and each request keeps a cache of its
     * own, which starts as the keys and values that its first run is given. Otherwise all shapes
     * are fixed, one row has logits, and each run is given `slots` keys and values. */
    int rows;
    int slots[POOL_COUNT];
} translate_options;

typedef struct program {
    translate_options options;
    buffer xml;
    port_list inputs, outputs;
    ov_compiled *compiled;
} program;

/* Reads no matrices: it only plans their places in `blob`, which several programs may share. */
stoker_status program_translate(program *self, const graph *model, translate_options options,
                                weight_blob *blob, stoker_error *error);
void program_free(program *self);

/* The most rows that the model's delta rules can take in one run: this many, or no limit. */
enum { DELTA_ROWS = 64 };
int delta_row_limit(const graph *model, bool fixed_shapes);

static inline page_pool cache_pool(const kv_cache *cache) {
    return cache->window ? POOL_WINDOW : POOL_FULL;
}

static inline const kv_cache *cache_of(const graph *model, const node *attention) {
    return &model->caches.items[attention->attention.cache];
}
