/* A tensor in a model file, seen as rows of weights. */
#pragma once

#include "format/tensor_type.h"

enum { TENSOR_MAX_DIMS = 4 };

typedef struct tensor tensor;
struct tensor {
    const char *name;
    tensor_type type;
    int dims;
    int64_t shape[TENSOR_MAX_DIMS]; /* GGUF's order: the length of a row first; unused ones are 1 */
    size_t row_bytes;
    bool mapped;         /* its rows lie in a file mapping, so their pages can be released */
    const uint8_t *data; /* the rows, one after another, unless `locate_row` is set */
    /* For rows that another format stores in another order or in several pieces. */
    const uint8_t *(*locate_row)(const tensor *self, int64_t row);
    const void *origin; /* for `locate_row` */
};

static inline int64_t tensor_row_count(const tensor *source) {
    return source->shape[1] * source->shape[2] * source->shape[3];
}

static inline size_t tensor_bytes(const tensor *source) {
    return (size_t)tensor_row_count(source) * source->row_bytes;
}

/* Rows count through all the outer dimensions. The pointer may be unaligned. */
static inline const uint8_t *tensor_row(const tensor *source, int64_t row) {
    return source->locate_row ? source->locate_row(source, row)
                              : source->data + (size_t)row * source->row_bytes;
}

/* Says that these rows were copied elsewhere and need not stay resident. They remain readable. */
void tensor_release_rows(const tensor *source, int64_t first, int64_t count);
