/* Everything of a model that lies on the GPU unchanged: laid out first, which reads no weights, and
 * then packed and uploaded. */
#pragma once

#include "backend/vulkan/commands.h"

enum { MAX_MATVEC_TILES = 8 }; /* a matrix can be read this far past its end */

/* Has `data`, or is the tiles of a matrix. */
typedef struct region {
    uint64_t size, offset;
    const void *data;
    struct gpu_matrix *matrix;
    const gpu_buffer *buffer;
    address start; /* after the upload */
} region;

/* Parts of a product that share a type, one under the other or, if `gated`, row by row in turn. */
typedef struct gpu_matrix {
    const matrix *parts;
    int part_count;
    bool gated;
    tensor_type type;
    int first_row; /* it has only some of the parts' rows where one buffer cannot hold them */
    int rows, columns, count;
    int first_result; /* the column of its first row among the results of its product */
    const region *tiles, *codebook;
    const region *affine; /* a scale and a bias for each row, or NULL */
    float bound;          /* on its weights' magnitudes, after the upload */
} gpu_matrix;

typedef struct gpu_product {
    gpu_matrix **matrices;
    int count;
    int rows; /* of all of them */
} gpu_product;

typedef struct node_weights {
    gpu_product product, down;
    const region *norm;       /* never NULL where the node has a norm */
    const region *vectors[2]; /* the operation's other parameters, in the order of its fields */
} node_weights;

typedef struct gpu_weights {
    arena memory;
    node_weights *nodes;
    ARRAY(region *) regions;
    const region *codebooks[TYPE_LIMIT];
    uint64_t size, largest_buffer;
    gpu_buffer *buffers;
    size_t buffer_count;
} gpu_weights;

/* gpu_weights_free may follow a failure too, and needs `owner` only after an upload. */
stoker_status gpu_weights_lay_out(gpu_weights *self, const graph *model, uint64_t largest_buffer,
                                  stoker_error *error);
stoker_status gpu_weights_upload(gpu_weights *self, command_queue *queue, thread_pool *pool,
                                 const stoker_observer *observer, stoker_error *error);
void gpu_weights_free(gpu_weights *self, const gpu *owner);

static inline address region_start(const region *place) {
    return place ? place->start : 0;
}

/* Where a row comes from: its part, and its number through that part's stack. */
const matrix *gpu_matrix_source(const gpu_matrix *self, int stacked, int row, int64_t *source_row);
