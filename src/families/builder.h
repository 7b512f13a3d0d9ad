/* Checked reading of a model's keys and tensors, for the family that turns them into a graph.
 *
 * The first fault goes to the graph. After it everything here returns harmless values, so a family
 * reads from top to bottom without checking. Keys are named without the architecture, and inside a
 * layer tensors are named without "blk.N.". A key may hold one value, or one for each layer. */
#pragma once

#include "format/model_file.h"
#include "graph/graph.h"

/* Far above any real model, and low enough that products of them fit an int. */
enum {
    MAX_LAYERS = 1024,
    MAX_HEADS = 1024,
    MAX_EXPERTS = 4096,
    MAX_WIDTH = 1 << 20,
    MAX_VOCABULARY = 1 << 24,
    MAX_CONTEXT = 1 << 30,
};

enum { NO_LAYER = -1, MAX_NAME = 160 };

typedef struct builder {
    const model_file *file;
    graph *graph;
    const char *architecture;
    int context; /* the most positions that the graph will run */
    int layer, layer_count;
    int stored_layers; /* with those that only predict further tokens */
    bool sends_hidden; /* the rows that give the logits also go to the relay, for a predictor */
    int width;
    float epsilon;
    bool *entry_read, *tensor_read;
    /* The latest run of key_size calls, which a misshapen tensor is said to contradict. */
    char shape_keys[256];
    bool shape_keys_used;
} builder;

/* Reads the keys that every family has. */
void builder_start(builder *b);
/* Refuses any tensor or feature that the family did not read. */
void builder_finish(builder *b);

static inline bool builder_failed(const builder *b) {
    return b->graph->error.status != STOKER_OK;
}

/* `while (next_layer(b))` visits each layer. */
bool next_layer(builder *b);

/* Zeroed floats that live as long as the graph. NULL after a fault. */
float *new_floats(builder *b, size_t count);

/* As a fallback, it makes a missing key a fault. */
enum { REQUIRED = -1 };

bool has_key(const builder *b, const char *key);
bool key_is_array(const builder *b, const char *key);
int key_integer(builder *b, const char *key, int low, int high, int fallback);
/* An integer from 1 to `high` that decides the shape of the tensors that are read next. */
int key_size(builder *b, const char *key, int high, int fallback);
double key_number(builder *b, const char *key, double low, double high, double fallback);
bool key_flag(builder *b, const char *key, bool fallback);
slice key_text(builder *b, const char *key, const char *fallback);
/* `key_fault(b, "block_count", "is odd")` */
void key_fault(builder *b, const char *key, const char *format, ...) PRINTF_LIKE(3, 4);

bool has_tensor(const builder *b, const char *name);
/* Says that a tensor, if it is there, has no part in the result. */
void skip_tensor(builder *b, const char *name);
/* A small tensor as floats. NULL after a fault. */
float *read_floats(builder *b, const char *name, int columns, int rows);

/* These take the name without ".weight". */
norm read_norm(builder *b, const char *name, int width);
matrix read_weights(builder *b, const char *name, int columns, int rows, int count);
/* These add the ".bias" and ".scale" that any matrix may have. */
matrix read_matrix(builder *b, const char *name, int columns, int rows);
matrix read_stack(builder *b, const char *name, int columns, int rows, int count);

/* matrix_slice, with the bias. */
matrix slice_matrix(builder *b, matrix whole, int first, int rows, int period);
/* Multiplies the result, bias included. */
matrix scale_matrix(builder *b, matrix weights, float scale);
