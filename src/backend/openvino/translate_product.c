/* Products with matrices that stay compressed.
 *
 * A weight is (code - zero) * scale + offset. The first term is OpenVINO's pattern for compressed
 * weights. An offset is no whole number of steps, so it cannot be a zero point; the offsets form a
 * small second matrix, which multiplies the sums of the input's groups. */
#include "backend/openvino/translate.h"

static bool feeds_router(const graph *model, const node *source) {
    for (const node *reader = source; reader < model->nodes.items + model->nodes.count; reader++)
        if (reader->kind == OP_EXPERTS &&
            &model->nodes.items[reader->experts.logits.node] == source)
            return true;
    return false;
}

/* Requantizing spares the routers, and leaves the output matrix 8 bits. */
static weight_format choose_format(const translator *self, const matrix *weights) {
    const translate_options *options = &self->program->options;
    const int columns = weights->columns;
    if (!options->requantize_group || columns % 2 != 0 || feeds_router(self->model, self->current))
        return weight_format_exact(weights->source->type);
    if (self->current->output_rows_only && self->current->width == self->model->vocabulary)
        return weight_format_rounded(ELEMENT_I8, columns, columns);
    return weight_format_rounded(ELEMENT_I4, MIN(options->requantize_group, columns), columns);
}

/* A constant with `shape` for each matrix of the stack, or for each that is gathered. */
static wire stacked_constant(translator *self, const matrix *weights, stack_use use, element type,
                             dims shape, size_t offset) {
    if (use.kind != STACK_NONE) {
        memmove(shape.at + 1, shape.at, shape.rank++ * sizeof *shape.at);
        shape.at[0] = weights->count;
    }
    const wire all = ir_blob_constant(self->ir, type, shape, offset);
    return use.kind == STACK_GATHERED ? ir_gather(self->ir, all, use.chosen, 0) : all;
}

static wire float_matrix(translator *self, const matrix *weights, stack_use use, element type,
                         int columns, size_t offset) {
    const wire stored =
        stacked_constant(self, weights, use, type, DIMS(weights->rows, columns), offset);
    if (type == ELEMENT_F32)
        return stored;
    return use.kind == STACK_GATHERED ? ir_convert(self->ir, stored, ELEMENT_F32)
                                      : ir_decompress(self->ir, stored);
}

static wire grouped_matrix(translator *self, const packed_matrix *packed, stack_use use) {
    ir *out = self->ir;
    const matrix *weights = packed->source;
    const weight_format format = packed->format;
    const int rows = weights->rows, groups = weights->columns / format.group;
    const wire codes = stacked_constant(
        self, weights, use, format.codes,
        groups > 1 ? DIMS(rows, groups, format.group) : DIMS(rows, format.group), packed->codes);
    const wire scales =
        stacked_constant(self, weights, use, ELEMENT_F16,
                         groups > 1 ? DIMS(rows, groups, 1) : DIMS(rows, 1), packed->scales);
    wire w = ir_convert(out, codes, ELEMENT_F16);
    if (format.zero) {
        const wire zero = ir_constant(out, ELEMENT_U8, SCALAR, &(uint8_t){(uint8_t)format.zero});
        w = IR(out, "Subtract-1", w, ir_convert(out, zero, ELEMENT_F16));
    }
    w = IR(out, "Multiply-1", w, scales);
    if (groups > 1)
        w = ir_reshape(out, w,
                       use.kind == STACK_NONE ? DIMS(rows, weights->columns)
                                              : DIMS(-1, rows, weights->columns));
    return ir_convert(out, w, ELEMENT_F32);
}

/* The GPU plugin keeps gathered weights compressed only in the form of an embedding: a table with a
 * row for each matrix, which is decompressed first. */
static wire looked_up_matrix(translator *self, packed_matrix packed, wire chosen) {
    const matrix *stack = packed.source;
    const matrix table = {.rows = stack->count, .columns = stack->rows * stack->columns};
    packed.source = &table;
    const wire all = grouped_matrix(self, &packed, (stack_use){STACK_NONE});
    return ir_reshape(self->ir, ir_gather(self->ir, all, chosen, 0),
                      DIMS(-1, stack->rows, stack->columns));
}

static wire main_matrix(translator *self, const packed_matrix *packed, stack_use use) {
    const matrix *weights = packed->source;
    if (!packed->format.group)
        return float_matrix(self, weights, use, packed->format.codes, weights->columns,
                            packed->codes);
    if (use.kind == STACK_GATHERED && self->rows == ANY_SIZE &&
        (int64_t)weights->rows * weights->columns <= INT32_MAX)
        return looked_up_matrix(self, *packed, use.chosen);
    return grouped_matrix(self, packed, use);
}

static wire multiply(translator *self, wire x, wire w, stack_use use) {
    if (use.kind == STACK_GROUPED)
        return IR(self->ir, "GroupedMatMul-17", x, w, use.group_ends);
    return IR_WITH(self->ir, "MatMul-1", "transpose_a='false' transpose_b='true'", x, w);
}

static wire group_sums(translator *self, wire x, int groups, int group, stack_use use) {
    if (self->summed != x || self->summed_group != group) {
        const dims shape =
            use.kind == STACK_GROUPED ? DIMS(0, groups, group) : DIMS(0, 0, groups, group);
        self->sums = ir_sum(self->ir, ir_reshape(self->ir, x, shape), shape.rank - 1, false);
        self->summed = x;
        self->summed_group = group;
    }
    return self->sums;
}

/* `width` numbers for each matrix, shaped to meet its products. */
static wire per_matrix(translator *self, const matrix *weights, stack_use use, const float *numbers,
                       int width) {
    const dims shape =
        use.kind == STACK_GROUPED ? DIMS(weights->count, width) : DIMS(weights->count, 1, width);
    const wire all = ir_constant(self->ir, ELEMENT_F32, shape, numbers);
    return use.chosen ? ir_gather(self->ir, all, use.chosen, 0) : all;
}

static const float *ordered_bias(translator *self, const matrix *weights, const int *row_order) {
    if (!row_order)
        return weights->bias;
    float *bias = ARENA_NEW(self->memory, float, weights->rows);
    for (int i = 0; bias && i < weights->rows; i++)
        bias[i] = weights->bias[row_order[i]];
    return bias;
}

wire translate_product(translator *self, wire x, const matrix *weights, stack_use use) {
    ir *out = self->ir;
    const packed_matrix packed =
        blob_add_matrix(out->blob, weights, choose_format(self, weights), use.row_order);
    const weight_format format = packed.format;
    wire y = multiply(self, x, main_matrix(self, &packed, use), use);
    if (format.has_offset) {
        const int groups = weights->columns / format.group;
        const wire sums = group_sums(self, x, groups, format.group, use);
        const wire offsets = float_matrix(self, weights, use, ELEMENT_F16, groups, packed.offsets);
        y = IR(out, "Add-1", y, multiply(self, sums, offsets, use));
    }
    if (weights->scales)
        y = IR(out, "Multiply-1", y, per_matrix(self, weights, use, weights->scales, 1));
    if (weights->bias) {
        const float *bias = ordered_bias(self, weights, use.row_order);
        y = IR(out, "Add-1", y, per_matrix(self, weights, use, bias, weights->rows));
    }
    return y;
}
