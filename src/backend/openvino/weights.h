/* The block of constants that OpenVINO reads a model's weights from. It is planned first, from
 * shapes alone, and filled only if no compiled model is cached. */
#pragma once

#include "backend/openvino/runtime.h"
#include "graph/graph.h"

/* How a matrix is held. With groups, a weight is (code - zero) * scale + offset. */
typedef struct weight_format {
    element codes;
    int group; /* weights that share an f16 scale, or 0 */
    int zero;
    bool has_offset;  /* an f16 for each group too */
    bool requantized; /* it loses precision */
} weight_format;

weight_format weight_format_exact(tensor_type type);
/* Symmetric codes in groups of `group` or, where that does not divide a row, of half as many or of
 * the whole row. */
weight_format weight_format_rounded(element codes, int group, int columns);
int element_bits(element type);

/* The offsets of a matrix's arrays in the blob. */
typedef struct packed_matrix {
    const matrix *source;
    const int *row_order; /* the source of each row, or NULL */
    weight_format format;
    size_t codes, scales, offsets;
} packed_matrix;

typedef struct blob_constant {
    const void *data;
    size_t size, offset;
    uint64_t hash;
} blob_constant;

/* A zeroed blob is empty and ready. Running out of memory shows in `memory.failed`. */
typedef struct weight_blob {
    arena memory;
    ARRAY(packed_matrix) matrices;
    ARRAY(blob_constant) constants;
    size_t size;
    uint64_t hash; /* of the constants */
    uint64_t matrix_bytes, matrix_weights;
} weight_blob;

/* Both give what was added before the place that it has already. A constant is copied. */
size_t blob_add_constant(weight_blob *self, const void *data, size_t size);
packed_matrix blob_add_matrix(weight_blob *self, const matrix *source, weight_format format,
                              const int *row_order);
void blob_free(weight_blob *self);

/* Writes `size` bytes. */
stoker_status blob_fill(const weight_blob *self, uint8_t *bytes, int threads,
                        const stoker_observer *observer, stoker_error *error);

/* The RMS error of the matrices rounded to int4, relative to their weights, on a sample of rows. */
stoker_status blob_measure_loss(const weight_blob *self, double *loss, stoker_error *error);
