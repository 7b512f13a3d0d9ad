/* Convolutions and the delta rule. Their state comes from the host and goes back to it. */
#include "backend/openvino/translate.h"

wire translate_convolve(translator *self, const convolve_op *op) {
    ir *out = self->ir;
    const int width = op->x.width, past = op->taps - 1;
    const dims state_shape = DIMS(1, past, width);
    const wire parts[] = {translate_input(self, PORT_STATE, ELEMENT_F32, state_shape, NULL),
                          translate_value(self, op->x)};
    const wire all = ir_concat(out, parts, 2, 1);
    if (self->rows > 1) {
        const wire count = translate_input(self, PORT_ROW_COUNT, ELEMENT_I32, DIMS(1), always_same);
        translate_output(self, PORT_STATE, ELEMENT_F32, state_shape,
                         ir_gather(out, all, IR(out, "Add-1", count, ir_counting(out, past)), 1));
    } else {
        translate_output(self, PORT_STATE, ELEMENT_F32, state_shape,
                         ir_reshape(out, ir_slice(out, all, 1, -past, TO_END), state_shape));
    }
    float *weights = ARENA_NEW(self->memory, float, width);
    wire y = 0;
    for (int tap = 0; tap <= past; tap++) {
        for (int i = 0; weights && i < width; i++)
            weights[i] = op->weights[i * op->taps + tap];
        const wire x = tap < past ? ir_slice(out, all, 1, tap, tap - past) : parts[1];
        const wire term =
            IR(out, "Multiply-1", x, ir_constant(out, ELEMENT_F32, DIMS(1, 1, width), weights));
        y = y ? IR(out, "Add-1", y, term) : term;
    }
    return op->silu ? IR(out, "Swish-4", y) : y;
}

/* ---- The delta rule ---- */

/* The inputs of the loop, in the order of the pattern that the plugins fuse. */
enum { TRIPS, GO_ON, QUERY, KEY, VALUE, DECAY, BETA, STATE, RESULTS, LOOP_INPUTS };

/* A loop that does not become one kernel is slow, and the GPU plugin gets it wrong when the number
 * of rows changes. Only decay by head has a kernel, and the NPU has none. */
static bool has_kernel(const delta_op *op, bool fixed_shapes) {
    return op->decay.width == op->value_heads && !fixed_shapes;
}

int delta_row_limit(const graph *model, bool fixed_shapes) {
    for (size_t i = 0; i < model->nodes.count; i++)
        if (model->nodes.items[i].kind == OP_DELTA &&
            !has_kernel(&model->nodes.items[i].delta, fixed_shapes))
            return DELTA_ROWS;
    return INT32_MAX;
}

static wire unsqueeze(ir *out, wire x, int axis) {
    return IR(out, "Unsqueeze-1", x, ir_integer(out, axis));
}

/* [1, heads, 1, size] as [1, heads, size, 1]. */
static wire as_column(ir *out, wire row) {
    return unsqueeze(out, IR(out, "Squeeze-1", row, ir_integer(out, 2)), -1);
}

/* One row, with a decay that is shaped to meet the state. Returns the row's result,
 * [1, heads, 1, value size], and replaces in[STATE]. */
static wire delta_step(ir *out, wire decay, wire *in) {
    const wire state = IR(out, "Multiply-1", in[STATE], decay);
    const wire key = as_column(out, in[KEY]);
    const wire recalled = ir_sum(out, IR(out, "Multiply-1", state, key), -2, false);
    const wire value_row = IR(out, "Squeeze-1", in[VALUE], ir_integer(out, 2));
    const wire change = IR(out, "Multiply-1", IR(out, "Subtract-1", value_row, recalled), in[BETA]);
    in[STATE] = IR(out, "Add-1", state, IR(out, "Multiply-1", key, unsqueeze(out, change, -2)));
    return ir_sum(out, IR(out, "Multiply-1", in[STATE], as_column(out, in[QUERY])), -2, true);
}

static wire product(ir *out, wire a, wire b) {
    return IR(out, "MatMul-1", a, b);
}

/* Rows t and columns s of 0 and 1. Level 0 is the diagonal; level n has the s < t that share a
 * block of 2^n rows with t but none of half that size; TRIANGLE has all s <= t. */
enum { LEVELS = 7, TRIANGLE = LEVELS };
_Static_assert(DELTA_ROWS == 1 << (LEVELS - 1), "the last level is all the rows");

static wire row_pairs(translator *self, int level, wire rows) {
    ir *out = self->ir;
    float marks[DELTA_ROWS][DELTA_ROWS] = {{0}};
    for (int t = 0; t < DELTA_ROWS; t++)
        for (int s = 0; s <= t; s++)
            marks[t][s] = level == TRIANGLE || (level ? (t ^ s) >> (level - 1) == 1 : t == s);
    const wire all = ir_constant(out, ELEMENT_F32, DIMS(DELTA_ROWS, DELTA_ROWS), marks);
    return IR(out, "Slice-8", all, ir_integers(out, DIMS(0, 0)), rows,
              ir_integers(out, DIMS(1, 1)));
}

/* Inverts 1 + the part of `links` below the diagonal, for blocks that double in size. */
static wire invert_triangle(translator *self, wire links, wire rows) {
    ir *out = self->ir;
    wire inverse = row_pairs(self, 0, rows);
    for (int level = 1; level < LEVELS; level++) {
        wire joining = IR(out, "Multiply-1", links, row_pairs(self, level, rows));
        if (level > 1)
            joining = product(out, inverse, product(out, joining, inverse));
        inverse = IR(out, "Subtract-1", inverse, joining);
    }
    return inverse;
}

/* Up to DELTA_ROWS rows without a loop. What row t writes, u[t], is its beta times its value less
 * what its key recalls of the first state and of each u[s] before it: a triangular system. All is
 * [heads, rows, ...] here. Decays are summed over each span, never subtracted, which f16 could not
 * do exactly. */
static wire delta_rows(translator *self, const delta_op *op, wire *in) {
    ir *out = self->ir;
    const int heads = op->value_heads, channels = op->decay.width / heads;
    const wire q = ir_reshape(out, in[QUERY], DIMS(heads, -1, op->key_size));
    const wire k = ir_reshape(out, in[KEY], DIMS(heads, -1, op->key_size));
    const wire v = ir_reshape(out, in[VALUE], DIMS(heads, -1, op->value_size));
    const wire decay = ir_reshape(out, in[DECAY], DIMS(heads, -1, channels));
    const wire beta = ir_reshape(out, in[BETA], DIMS(heads, -1, 1));
    const wire state = ir_reshape(out, in[STATE], DIMS(heads, op->key_size, op->value_size));
    const wire count = unsqueeze(out, ir_size(out, k, 1), 0);
    const wire rows = ir_concat(out, (wire[]){count, count}, 2, 0);
    const wire upto = row_pairs(self, TRIANGLE, rows);

    /* [heads, t, s, key size]: what is left at row t of the key of row s. */
    const wire spans =
        IR(out, "ReLU-1", IR(out, "Subtract-1", unsqueeze(out, upto, 1), unsqueeze(out, upto, 0)));
    const wire faded = IR(out, "Multiply-1", unsqueeze(out, k, 1),
                          IR(out, "Exp-1", product(out, spans, unsqueeze(out, decay, 1))));
    const wire left = IR(out, "Exp-1", product(out, upto, decay)); /* of the first state */
    wire links[2], recalled[2];
    for (int i = 0; i < 2; i++) {
        const wire reader = i ? q : k;
        links[i] = IR(out, "Squeeze-1", product(out, faded, unsqueeze(out, reader, 3)),
                      ir_integer(out, 3));
        recalled[i] = product(out, IR(out, "Multiply-1", reader, left), state);
    }
    const wire written =
        product(out, invert_triangle(self, IR(out, "Multiply-1", links[0], beta), rows),
                IR(out, "Multiply-1", IR(out, "Subtract-1", v, recalled[0]), beta));

    const wire last_keys =
        ir_reshape(out, ir_slice(out, faded, 1, -1, TO_END), DIMS(heads, -1, op->key_size));
    const wire kept = ir_reshape(out, ir_slice(out, left, 1, -1, TO_END), DIMS(heads, channels, 1));
    const wire after = IR(out, "Add-1", IR(out, "Multiply-1", state, kept),
                          IR_WITH(out, "MatMul-1", "transpose_a='true'", last_keys, written));
    in[STATE] = ir_reshape(out, after, DIMS(1, heads, op->key_size, op->value_size));
    const wire y =
        IR(out, "Add-1", recalled[1], product(out, IR(out, "Multiply-1", links[1], upto), written));
    return unsqueeze(out, y, 0);
}

/* Writes the body and the port map of a loop whose outputs are the results and the state. */
static void write_loop(const translator *self, const delta_op *op, buffer *xml) {
    const int heads = op->value_heads;
    const dims key_row = DIMS(1, heads, 1, op->key_size), number = DIMS(1, heads, 1);
    const dims shapes[LOOP_INPUTS] = {
        [QUERY] = key_row,
        [KEY] = key_row,
        [VALUE] = DIMS(1, heads, 1, op->value_size),
        [DECAY] = number,
        [BETA] = number,
        [STATE] = DIMS(1, heads, op->key_size, op->value_size),
        [RESULTS] = DIMS(1, heads, self->rows, op->value_size),
    };
    ir body = {.blob = self->ir->blob, .group = self->ir->group};
    const wire index = ir_parameter(&body, ELEMENT_I32, SCALAR);
    buffer_printf(xml,
                  "<port_map><input external_port_id='-1' internal_layer_id='%d' "
                  "purpose='current_iteration'/>",
                  ir_layer_id(index));
    wire in[LOOP_INPUTS];
    for (int i = QUERY; i < LOOP_INPUTS; i++) {
        in[i] = ir_parameter(&body, ELEMENT_F32, shapes[i]);
        buffer_printf(xml, "<input external_port_id='%d' internal_layer_id='%d' %s/>", i,
                      ir_layer_id(in[i]),
                      i < STATE ? "axis='2' start='0' end='-1' stride='1' part_size='1'" : "");
    }
    const wire state_in = in[STATE];
    const wire row = delta_step(&body, unsqueeze(&body, IR(&body, "Exp-1", in[DECAY]), -1), in);
    const wire all = IR(&body, "ScatterUpdate-3", in[RESULTS], unsqueeze(&body, index, 0), row,
                        ir_integer(&body, 2));
    const wire go_on = ir_result(&body, ir_constant(&body, ELEMENT_BOOLEAN, SCALAR, &(uint8_t){1}));
    const wire state_out = ir_result(&body, in[STATE]), results_out = ir_result(&body, all);
    buffer_printf(xml,
                  "<output external_port_id='%d' internal_layer_id='%d'/>"
                  "<output external_port_id='%d' internal_layer_id='%d'/>"
                  "<output external_port_id='-1' internal_layer_id='%d' "
                  "purpose='execution_condition'/></port_map>"
                  "<back_edges><edge from-layer='%d' to-layer='%d'/>"
                  "<edge from-layer='%d' to-layer='%d'/></back_edges><body>\n",
                  IR_FIRST_OUTPUT_PORT, ir_layer_id(results_out), IR_FIRST_OUTPUT_PORT + 1,
                  ir_layer_id(state_out), ir_layer_id(go_on), ir_layer_id(state_out),
                  ir_layer_id(state_in), ir_layer_id(results_out), ir_layer_id(in[RESULTS]));
    ir_finish(&body, xml);
    buffer_append_string(xml, "</body>");
}

/* [1, rows, heads, size] as [1, heads, rows, size]. */
static wire by_head(ir *out, wire x) {
    return ir_transpose(out, x, DIMS(0, 2, 1, 3));
}

/* Of length 1, and once for each value head. */
static wire unit_heads(translator *self, const delta_op *op, value input) {
    ir *out = self->ir;
    wire x = translate_value(self, input);
    if (op->value_heads > op->key_heads)
        x = IR(out, "Tile-1", x, ir_integers(out, DIMS(1, 1, op->value_heads / op->key_heads)));
    x = ir_reshape(out, x, DIMS(0, 0, op->value_heads, op->key_size));
    const wire squares = ir_sum(out, IR(out, "Multiply-1", x, x), -1, true);
    const wire length = IR(out, "Sqrt-1", IR(out, "Add-1", squares, ir_float(out, op->epsilon)));
    return by_head(out, IR(out, "Multiply-1", x, IR(out, "Divide-1", ir_float(out, 1), length)));
}

static wire log_decay(translator *self, const delta_op *op) {
    ir *out = self->ir;
    const int width = op->decay.width;
    float *rates = ARENA_NEW(self->memory, float, width);
    for (int i = 0; rates && i < width; i++)
        rates[i] = op->decay_rate[i / (width / op->value_heads)];
    const wire rate = ir_constant(out, ELEMENT_F32, DIMS(1, 1, width), rates);
    const wire x = IR(out, "Add-1", translate_value(self, op->decay),
                      ir_constant(out, ELEMENT_F32, DIMS(1, 1, width), op->decay_bias));
    if (op->decay_kind == DECAY_SOFTPLUS)
        return IR(out, "Multiply-1", IR(out, "SoftPlus-4", x), rate);
    return ir_scale(out, IR(out, "Sigmoid-1", IR(out, "Multiply-1", x, rate)), op->decay_floor);
}

wire translate_delta(translator *self, const delta_op *op) {
    ir *out = self->ir;
    const int heads = op->value_heads;
    const dims state_shape = DIMS(1, heads, op->key_size, op->value_size);
    wire decay = log_decay(self, op), beta = IR(out, "Sigmoid-1", translate_value(self, op->beta));
    if (self->rows > 1) { /* padding must leave the state as it is */
        const wire live = translate_input(self, PORT_ROW_WEIGHTS, ELEMENT_F32,
                                          DIMS(1, self->rows, 1), always_same);
        decay = IR(out, "Multiply-1", decay, live);
        beta = IR(out, "Multiply-1", beta, live);
    }
    wire in[LOOP_INPUTS];
    const wire q = unit_heads(self, op, op->q);
    const wire size = ir_convert(out, ir_size(out, q, 3), ELEMENT_F32);
    in[QUERY] = IR(out, "Divide-1", q, IR(out, "Power-1", size, ir_float(out, 0.5F)));
    in[KEY] = unit_heads(self, op, op->k);
    in[VALUE] = by_head(
        out, ir_reshape(out, translate_value(self, op->v), DIMS(0, 0, heads, op->value_size)));
    in[DECAY] = op->decay.width > heads
                    ? by_head(out, ir_reshape(out, decay, DIMS(0, 0, heads, op->key_size)))
                    : ir_transpose(out, decay, DIMS(0, 2, 1));
    in[BETA] = ir_transpose(out, beta, DIMS(0, 2, 1));
    in[STATE] = translate_input(self, PORT_STATE, ELEMENT_F32, state_shape, NULL);
    wire y;
    if (self->rows == 1) {
        const wire left = IR(out, "Exp-1", in[DECAY]);
        y = delta_step(out, ir_reshape(out, left, DIMS(1, heads, -1, 1)), in);
    } else if (!has_kernel(op, self->rows != ANY_SIZE)) {
        y = delta_rows(self, op, in);
    } else {
        in[TRIPS] = ir_size(out, in[VALUE], 2);
        in[GO_ON] = ir_constant(out, ELEMENT_BOOLEAN, SCALAR, &(uint8_t){1});
        in[RESULTS] = ir_scale(out, in[VALUE], 0);
        buffer loop = {0};
        write_loop(self, op, &loop);
        y = ir_add(out, (ir_layer){"Loop-5", NULL, loop.data, in, LOOP_INPUTS, 2});
        in[STATE] = y + 1;
        self->memory->failed |= loop.failed;
        buffer_free(&loop);
    }
    translate_output(self, PORT_STATE, ELEMENT_F32, state_shape, in[STATE]);
    return ir_reshape(out, by_head(out, y), DIMS(0, 0, self->current->width));
}
