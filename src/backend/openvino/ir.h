/* Writes OpenVINO's IR, an XML list of layers and edges. OpenVINO infers the shapes. */
#pragma once

#include "backend/openvino/weights.h"

/* An output of a layer. The next output of the same layer is `wire + 1`; 0 is none. */
typedef int wire;

enum { MAX_RANK = 6, ANY_SIZE = -1, TO_END = INT32_MAX };

/* A shape, or any other short list of integers. */
typedef struct dims {
    int rank;
    int64_t at[MAX_RANK];
} dims;

#define DIMS(...) ((dims){(int)COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})
#define SCALAR ((dims){0})

size_t tensor_byte_size(element type, dims shape);

/* Starts zeroed, with a blob. Running out of memory shows in ir_finish. */
typedef struct ir {
    weight_blob *blob;
    buffer layers, edges;
    int layer_count;
    int group; /* part of the names of the layers that follow, for profiles and errors */
} ir;

typedef struct ir_layer {
    const char *operation;  /* as the specification names it, such as "Gather-8" */
    const char *attributes; /* XML attributes, or NULL */
    const char *children;   /* further XML elements, or NULL */
    const wire *inputs;
    int input_count, output_count;
} ir_layer;

wire ir_add(ir *self, ir_layer layer);

#define IR_INPUTS(...)                                                                             \
    .inputs = (wire[]){__VA_ARGS__}, .input_count = (int)COUNT_OF(((wire[]){__VA_ARGS__}))
/* Adds an operation with one output. */
#define IR_WITH(self, operation, attributes, ...)                                                  \
    ir_add(self, (ir_layer){operation, attributes, IR_INPUTS(__VA_ARGS__), .output_count = 1})
#define IR(self, operation, ...) IR_WITH(self, operation, NULL, __VA_ARGS__)

/* The ids by which a loop's port map refers to its own outputs and to the layers of its body. */
enum { IR_FIRST_OUTPUT_PORT = 1000 };
int ir_layer_id(wire output);

/* Inputs and outputs of the model are numbered in the order in which they are added. */
wire ir_parameter(ir *self, element type, dims shape);
wire ir_result(ir *self, wire x);

/* A variable keeps its value from one run of a request to the next, and starts as `initial`. */
wire ir_read_variable(ir *self, wire initial, dims shape);
void ir_assign_variable(ir *self, wire read, wire x);

wire ir_blob_constant(ir *self, element type, dims shape, size_t offset);
wire ir_constant(ir *self, element type, dims shape, const void *data);
wire ir_float(ir *self, float number);
wire ir_integer(ir *self, int32_t number);
wire ir_integers(ir *self, dims numbers);
/* 0, 1, 2 and so on. */
wire ir_counting(ir *self, int count);

wire ir_convert(ir *self, wire x, element type);
/* Converts a constant to f32 when it is used, not when the model is compiled. */
wire ir_decompress(ir *self, wire x);
/* A size of 0 keeps that of `x`. */
wire ir_reshape(ir *self, wire x, dims shape);
wire ir_transpose(ir *self, wire x, dims order);
wire ir_slice(ir *self, wire x, int axis, int begin, int end);
wire ir_concat(ir *self, const wire *parts, int count, int axis);
wire ir_gather(ir *self, wire x, wire indexes, int axis);
wire ir_sum(ir *self, wire x, int axis, bool keep_axis);
/* The size of an axis, as an i32 scalar. */
wire ir_size(ir *self, wire x, int axis);
/* Does nothing for a factor of 1. */
wire ir_scale(ir *self, wire x, float factor);

/* Appends the layers and edges, and frees them. */
void ir_finish(ir *self, buffer *xml);
