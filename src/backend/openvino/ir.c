#include "backend/openvino/ir.h"

#include <stdio.h>

enum { MAX_OUTPUTS = 2 };

static const char *const element_names[] = {
    [ELEMENT_BOOLEAN] = "boolean", [ELEMENT_BF16] = "bf16", [ELEMENT_F16] = "f16",
    [ELEMENT_F32] = "f32",         [ELEMENT_I4] = "i4",     [ELEMENT_I8] = "i8",
    [ELEMENT_I32] = "i32",         [ELEMENT_U4] = "u4",     [ELEMENT_U8] = "u8",
};

typedef struct short_text {
    char text[256];
} short_text;

PRINTF_LIKE(1, 2) static short_text format_text(const char *format, ...) {
    short_text made;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    return made;
}

static short_text shape_text(dims shape) {
    short_text made = {""};
    for (int i = 0, size = 0; i < shape.rank; i++)
        size += snprintf(made.text + size, sizeof made.text - size, "%s%lld", i ? "," : "",
                         (long long)shape.at[i]);
    return made;
}

int ir_layer_id(wire output) {
    return output / MAX_OUTPUTS - 1;
}

wire ir_add(ir *self, ir_layer layer) {
    const int id = self->layer_count++, name_size = (int)strcspn(layer.operation, "-");
    const bool is_result = strcmp(layer.operation, "Result-1") == 0;
    const bool is_parameter = strcmp(layer.operation, "Parameter-1") == 0;
    buffer *out = &self->layers;
    buffer_printf(out, "<layer id='%d' name='layer%d.%.*s%d' type='%.*s' version='opset%s'", id,
                  self->group, name_size, layer.operation, id, name_size, layer.operation,
                  layer.operation + name_size + 1);
    if (is_result)
        buffer_printf(out, " output_names='output%d'", id);
    buffer_printf(out, "><data %s/><input>", layer.attributes ? layer.attributes : "");
    for (int i = 0; i < layer.input_count; i++) {
        buffer_printf(out, "<port id='%d'/>", i);
        buffer_printf(&self->edges,
                      "<edge from-layer='%d' from-port='%d' to-layer='%d' to-port='%d'/>\n",
                      ir_layer_id(layer.inputs[i]),
                      IR_FIRST_OUTPUT_PORT + layer.inputs[i] % MAX_OUTPUTS, id, i);
    }
    buffer_append_string(out, "</input><output>");
    for (int i = 0; i < layer.output_count; i++)
        buffer_printf(out, "<port id='%d' precision='UNSPECIFIED'%s/>", IR_FIRST_OUTPUT_PORT + i,
                      is_parameter ? format_text(" names='input%d'", id).text : "");
    buffer_printf(out, "</output>%s</layer>\n", layer.children ? layer.children : "");
    return (id + 1) * MAX_OUTPUTS;
}

wire ir_parameter(ir *self, element type, dims shape) {
    const short_text attributes =
        format_text("element_type='%s' shape='%s'", element_names[type], shape_text(shape).text);
    return ir_add(self, (ir_layer){"Parameter-1", attributes.text, .output_count = 1});
}

wire ir_result(ir *self, wire x) {
    return ir_add(self, (ir_layer){"Result-1", IR_INPUTS(x)});
}

wire ir_read_variable(ir *self, wire initial, dims shape) {
    const short_text attributes =
        format_text("variable_id='variable%d' variable_type='f32' variable_shape='%s'",
                    self->layer_count, shape_text(shape).text);
    return IR_WITH(self, "ReadValue-6", attributes.text, initial);
}

void ir_assign_variable(ir *self, wire read, wire x) {
    IR_WITH(self, "Assign-6", format_text("variable_id='variable%d'", ir_layer_id(read)).text, x);
}

size_t tensor_byte_size(element type, dims shape) {
    size_t bits = (size_t)element_bits(type);
    for (int i = 0; i < shape.rank; i++)
        bits *= (size_t)shape.at[i];
    return DIV_UP(bits, 8);
}

wire ir_blob_constant(ir *self, element type, dims shape, size_t offset) {
    const short_text attributes =
        format_text("element_type='%s' shape='%s' offset='%zu' size='%zu'", element_names[type],
                    shape_text(shape).text, offset, tensor_byte_size(type, shape));
    return ir_add(self, (ir_layer){"Const-1", attributes.text, .output_count = 1});
}

wire ir_constant(ir *self, element type, dims shape, const void *data) {
    const size_t offset =
        data ? blob_add_constant(self->blob, data, tensor_byte_size(type, shape)) : 0;
    self->layers.failed |= !data;
    return ir_blob_constant(self, type, shape, offset);
}

wire ir_float(ir *self, float number) {
    return ir_constant(self, ELEMENT_F32, SCALAR, &number);
}

wire ir_integer(ir *self, int32_t number) {
    return ir_constant(self, ELEMENT_I32, SCALAR, &number);
}

wire ir_integers(ir *self, dims numbers) {
    int32_t narrowed[MAX_RANK];
    for (int i = 0; i < numbers.rank; i++)
        narrowed[i] = (int32_t)numbers.at[i];
    return ir_constant(self, ELEMENT_I32, DIMS(numbers.rank), narrowed);
}

wire ir_counting(ir *self, int count) {
    int32_t *numbers = ARENA_NEW(&self->blob->memory, int32_t, count);
    for (int i = 0; numbers && i < count; i++)
        numbers[i] = i;
    return ir_constant(self, ELEMENT_I32, DIMS(count), numbers);
}

wire ir_convert(ir *self, wire x, element type) {
    return IR_WITH(self, "Convert-1",
                   format_text("destination_type='%s'", element_names[type]).text, x);
}

wire ir_decompress(ir *self, wire x) {
    return ir_add(self,
                  (ir_layer){"Convert-1", "destination_type='f32'",
                             "<rt_info><attribute name='decompression' version='0'/></rt_info>",
                             IR_INPUTS(x), .output_count = 1});
}

wire ir_reshape(ir *self, wire x, dims shape) {
    return IR_WITH(self, "Reshape-1", "special_zero='true'", x, ir_integers(self, shape));
}

wire ir_transpose(ir *self, wire x, dims order) {
    return IR(self, "Transpose-1", x, ir_integers(self, order));
}

wire ir_slice(ir *self, wire x, int axis, int begin, int end) {
    return IR(self, "Slice-8", x, ir_integers(self, DIMS(begin)), ir_integers(self, DIMS(end)),
              ir_integers(self, DIMS(1)), ir_integers(self, DIMS(axis)));
}

wire ir_concat(ir *self, const wire *parts, int count, int axis) {
    if (count == 1)
        return parts[0];
    const short_text attributes = format_text("axis='%d'", axis);
    return ir_add(self, (ir_layer){"Concat-1", attributes.text, NULL, parts, count, 1});
}

wire ir_gather(ir *self, wire x, wire indexes, int axis) {
    return IR_WITH(self, "Gather-8", "batch_dims='0'", x, indexes, ir_integer(self, axis));
}

wire ir_sum(ir *self, wire x, int axis, bool keep_axis) {
    return IR_WITH(self, "ReduceSum-1", keep_axis ? "keep_dims='true'" : "keep_dims='false'", x,
                   ir_integers(self, DIMS(axis)));
}

wire ir_size(ir *self, wire x, int axis) {
    const wire shape = IR_WITH(self, "ShapeOf-3", "output_type='i32'", x);
    return ir_gather(self, shape, ir_integer(self, axis), 0);
}

wire ir_scale(ir *self, wire x, float factor) {
    return factor == 1 ? x : IR(self, "Multiply-1", x, ir_float(self, factor));
}

void ir_finish(ir *self, buffer *xml) {
    buffer_printf(xml, "<layers>\n%s</layers>\n<edges>\n%s</edges>\n",
                  buffer_slice(&self->layers).data, buffer_slice(&self->edges).data);
    xml->failed |= self->layers.failed || self->edges.failed || self->blob->memory.failed;
    buffer_free(&self->layers);
    buffer_free(&self->edges);
}
