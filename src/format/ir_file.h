/* The layers and edges of a model in OpenVINO's IR, as far as finding its weights needs them. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "base/error.h"

enum { IR_FILE_MAX_INPUTS = 6, IR_FILE_MAX_RANK = 6 };

typedef struct ir_node ir_node;
struct ir_node {
    int64_t id;
    const char *name, *type;
    const ir_node *inputs[IR_FILE_MAX_INPUTS]; /* NULL where there is none; may form cycles */
    const ir_node *reader;                     /* the first, or NULL */
    bool transposes_b;
    /* Of a constant. */
    const char *element;
    int rank;
    int64_t shape[IR_FILE_MAX_RANK], offset, size;
};

/* `operation` may be NULL. */
static inline bool ir_is(const ir_node *operation, const char *type) {
    return operation && strcmp(operation->type, type) == 0;
}

/* In the file's order, and without the bodies of loops. The nodes belong to `owner`. */
stoker_status ir_file_read(arena *owner, const char *path, const ir_node **nodes, size_t *count,
                           stoker_error *error);
