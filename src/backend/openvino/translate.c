/* The walk over a graph, and the operations that need no file of their own. */
#include "backend/openvino/translate.h"

#include <stdlib.h>

bool always_same(const graph *model, const node *a, const node *b) {
    (void)model, (void)a, (void)b;
    return true;
}

wire translate_input(translator *self, port_kind kind, element type, dims shape,
                     bool (*is_same)(const graph *model, const node *a, const node *b)) {
    port_list *inputs = &self->program->inputs;
    for (size_t i = 0; is_same && i < self->input_wires.count; i++)
        if (inputs->items[i].kind == kind &&
            is_same(self->model, inputs->items[i].owner, self->current))
            return self->input_wires.items[i];
    const wire added = ir_parameter(self->ir, type, shape);
    if (!ARRAY_PUSH(inputs, (port){kind, self->current, type, shape}) ||
        !ARRAY_PUSH(&self->input_wires, added))
        self->memory->failed = true;
    return added;
}

void translate_output(translator *self, port_kind kind, element type, dims shape, wire x) {
    if (type != ELEMENT_F32)
        x = ir_convert(self->ir, x, type);
    /* NPUW loses track of a result that comes straight from a conversion. */
    if (type != ELEMENT_F32 && self->rows != ANY_SIZE)
        x = ir_reshape(self->ir, x, DIMS(1, -1));
    ir_result(self->ir, x);
    if (!ARRAY_PUSH(&self->program->outputs, (port){kind, self->current, type, shape}))
        self->memory->failed = true;
}

wire translate_value(translator *self, value input) {
    const translated_node *source = &self->nodes[input.node];
    wire parts[MAX_PROJECT_PARTS];
    int count = 0;
    for (int i = 0, first = 0; i < source->piece_count; first += source->widths[i++]) {
        const int begin = MAX(input.offset - first, 0);
        const int end = MIN(input.offset + input.width - first, source->widths[i]);
        if (end - begin == source->widths[i])
            parts[count++] = source->pieces[i];
        else if (begin < end)
            parts[count++] = ir_slice(self->ir, source->pieces[i], 2, begin, end);
    }
    return ir_concat(self->ir, parts, count, 2);
}

wire translate_norm(translator *self, wire x, const norm *form) {
    if (!form->width)
        return x;
    ir *out = self->ir;
    const float *weight = form->weight;
    if (!weight) { /* the pattern ends in a weight */
        float *ones = ARENA_NEW(self->memory, float, form->width);
        for (int i = 0; ones && i < form->width; i++)
            ones[i] = 1;
        weight = ones;
    }
    const wire squares = IR(out, "Power-1", x, ir_float(out, 2));
    const wire mean =
        IR_WITH(out, "ReduceMean-1", "keep_dims='true'", squares, ir_integers(out, DIMS(-1)));
    const wire root = IR(out, "Sqrt-1", IR(out, "Add-1", mean, ir_float(out, form->epsilon)));
    const wire normed = IR(out, "Multiply-1", x, IR(out, "Divide-1", ir_float(out, 1), root));
    return IR(out, "Multiply-1", ir_constant(out, ELEMENT_F32, DIMS(form->width), weight), normed);
}

wire translate_activation(translator *self, activation form, wire gate, wire up) {
    ir *out = self->ir;
    if (form.limit > 0) {
        up = IR(out, "Minimum-1", up, ir_float(out, form.limit));
        up = IR(out, "Maximum-1", up, ir_float(out, -form.limit));
        if (!form.limit_after)
            gate = IR(out, "Minimum-1", gate, ir_float(out, form.limit));
    }
    if (form.kind == ACTIVATION_SILU) {
        gate = IR(out, "Swish-4", gate);
    } else if (form.kind == ACTIVATION_GELU) {
        gate = IR_WITH(out, "Gelu-7", "approximation_mode='TANH'", gate);
    } else if (form.kind == ACTIVATION_SIGMOID) {
        gate = IR(out, "Sigmoid-1", gate);
    } else if (form.kind == ACTIVATION_SWISH_PLUS_ONE) {
        gate = IR(out, "Swish-4", gate, ir_float(out, 1.702F));
        up = IR(out, "Add-1", up, ir_float(out, 1));
    }
    if (form.limit > 0 && form.limit_after)
        gate = IR(out, "Minimum-1", gate, ir_float(out, form.limit));
    return IR(out, "Multiply-1", gate, up);
}

wire translate_residual(translator *self, wire x, value residual) {
    return residual.width ? IR(self->ir, "Add-1", translate_value(self, residual), x) : x;
}

/* A value as [1, rows, runs, width / runs]. */
static wire in_runs(translator *self, value input, int runs) {
    return ir_reshape(self->ir, translate_value(self, input), DIMS(0, 0, runs, input.width / runs));
}

static wire flatten(translator *self, wire x) {
    return ir_reshape(self->ir, x, DIMS(0, 0, self->current->width));
}

static wire translate_norm_node(translator *self, const norm_op *op) {
    const int runs = op->x.width / op->norm.width;
    const wire y = runs > 1
                       ? flatten(self, translate_norm(self, in_runs(self, op->x, runs), &op->norm))
                       : translate_norm(self, translate_value(self, op->x), &op->norm);
    return ir_scale(self->ir, translate_residual(self, y, op->residual), op->scale);
}

/* Returns 0 if it leaves the result in pieces. */
static wire translate_project(translator *self, const project_op *op, translated_node *result) {
    const wire x = translate_norm(self, translate_value(self, op->x), &op->norm);
    for (int i = 0, first = 0; i < op->part_count; first += op->parts[i++].rows) {
        int *order = result->column_order ? result->column_order + first : NULL;
        for (int row = 0; order && row < op->parts[i].rows; row++)
            order[row] -= first;
        result->pieces[i] =
            translate_product(self, x, &op->parts[i], (stack_use){.row_order = order});
        result->widths[i] = op->parts[i].rows;
    }
    result->piece_count = op->part_count;
    if (op->activation.kind == ACTIVATION_NONE && !op->residual.width)
        return 0;
    const wire y =
        op->activation.kind == ACTIVATION_NONE
            ? ir_concat(self->ir, result->pieces, op->part_count, 2)
            : translate_activation(self, op->activation, result->pieces[0], result->pieces[1]);
    return translate_residual(self, y, op->residual);
}

static wire translate_head_project(translator *self, const head_project_op *op) {
    ir *out = self->ir;
    const int heads = op->weights.count, size = op->x.width / heads, columns = op->weights.columns;
    const wire by_row = ir_reshape(out, translate_value(self, op->x), DIMS(-1, heads, size));
    const wire x = ir_transpose(out, by_row, DIMS(1, 0, 2));
    wire y = translate_product(self, size > columns ? ir_slice(out, x, 2, 0, columns) : x,
                               &op->weights, (stack_use){STACK_EVERY});
    if (size > columns)
        y = ir_concat(out, (wire[]){y, ir_slice(out, x, 2, columns, size)}, 2, 2);
    return ir_reshape(out, ir_transpose(out, y, DIMS(1, 0, 2)), DIMS(1, -1, self->current->width));
}

static wire translate_gate(translator *self, const gate_op *op) {
    const int runs = op->gate.width;
    if (runs == op->up.width || runs == 1)
        return translate_activation(self, op->activation, translate_value(self, op->gate),
                                    translate_value(self, op->up));
    return flatten(self, translate_activation(self, op->activation, in_runs(self, op->gate, runs),
                                              in_runs(self, op->up, runs)));
}

static wire translate_combine(translator *self, const combine_op *op) {
    ir *out = self->ir;
    wire y = ir_scale(out, translate_value(self, op->a), op->a_scale);
    if (op->b.width)
        y = IR(out, "Add-1", y, ir_scale(out, translate_value(self, op->b), op->b_scale));
    if (op->cap != 0)
        y = ir_scale(out, IR(out, "Tanh-1", ir_scale(out, y, 1 / op->cap)), op->cap);
    return y;
}

static int64_t output_rows(const translator *self) {
    return self->rows == ANY_SIZE ? ANY_SIZE : 1;
}

static wire translate_select(translator *self, const select_op *op) {
    const wire x = translate_value(self, op->x);
    if (self->rows == 1)
        return x;
    const wire chosen =
        translate_input(self, PORT_OUTPUT_ROWS, ELEMENT_I32, DIMS(output_rows(self)), always_same);
    return ir_gather(self->ir, x, chosen, 1);
}

static dims relay_shape(const translator *self, int width) {
    return DIMS(1, self->current->output_rows_only ? output_rows(self) : self->rows, width);
}

static wire translate_node(translator *self, const node *next, translated_node *result) {
    switch (next->kind) {
    case OP_EMBED:
        return translate_input(self, PORT_EMBEDDING, ELEMENT_F32, DIMS(1, self->rows, next->width),
                               NULL);
    case OP_NORM:
        return translate_norm_node(self, &next->norm);
    case OP_PROJECT:
        return translate_project(self, &next->project, result);
    case OP_HEAD_PROJECT:
        return translate_head_project(self, &next->head_project);
    case OP_ATTENTION:
        return translate_attention(self, &next->attention);
    case OP_EXPERTS:
        return translate_experts(self, &next->experts);
    case OP_GATE:
        return translate_gate(self, &next->gate);
    case OP_COMBINE:
        return translate_combine(self, &next->combine);
    case OP_CONVOLVE:
        return translate_convolve(self, &next->convolve);
    case OP_DELTA:
        return translate_delta(self, &next->delta);
    case OP_RECEIVE:
        return translate_input(self, PORT_RELAY, ELEMENT_F32, relay_shape(self, next->width), NULL);
    case OP_SEND:
        translate_output(self, PORT_RELAY, ELEMENT_F32, relay_shape(self, next->relay.x.width),
                         translate_value(self, next->relay.x));
        return 0;
    case OP_SELECT:
        return translate_select(self, &next->select);
    }
    return 0;
}

static void translate_nodes(translator *self) {
    const int count = (int)self->model->nodes.count;
    for (int i = 0; i < count; i++) {
        self->current = &self->model->nodes.items[i];
        self->ir->group = self->current->layer;
        const wire whole = translate_node(self, self->current, &self->nodes[i]);
        if (whole)
            self->nodes[i] = (translated_node){{whole}, {self->current->width}, 1};
    }
    const int width = self->model->vocabulary;
    if (width > 0)
        translate_output(self, PORT_LOGITS, ELEMENT_F32, DIMS(1, output_rows(self), width),
                         translate_value(self, (value){count - 1, 0, width}));
}

stoker_status program_translate(program *self, const graph *model, translate_options options,
                                weight_blob *blob, stoker_error *error) {
    *self = (program){.options = options};
    arena memory = {0};
    ir out = {.blob = blob};
    translator walk = {
        .ir = &out,
        .memory = &memory,
        .model = model,
        .program = self,
        .nodes = ARENA_NEW(&memory, translated_node, model->nodes.count),
        .caches = ARENA_NEW(&memory, translated_cache, model->caches.count + 1),
        .rows = options.rows ? options.rows : ANY_SIZE,
    };
    stoker_status status = memory.failed ? FAIL_MEMORY(error) : plan_head_orders(&walk, error);
    if (status == STOKER_OK) {
        translate_nodes(&walk);
        buffer_printf(&self->xml, "<net name='stoker_%d_%d' version='11'>\n", options.rows,
                      options.slots[POOL_FULL]);
        ir_finish(&out, &self->xml);
        buffer_append_string(&self->xml, "</net>\n");
        if (memory.failed || self->xml.failed)
            status = FAIL_MEMORY(error);
    }
    free(walk.input_wires.items);
    arena_free(&memory);
    return status;
}

void program_free(program *self) {
    if (self->compiled)
        ov.compiled_model_free(self->compiled);
    buffer_free(&self->xml);
    free(self->inputs.items);
    free(self->outputs.items);
    *self = (program){0};
}
