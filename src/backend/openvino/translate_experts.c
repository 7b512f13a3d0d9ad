/* Routing, and the products of the chosen experts. */
#include "backend/openvino/translate.h"

/* The experts of each row and their weights: [rows, used]. */
typedef struct choice {
    wire experts, weights;
} choice;

/* The first `count` of the last axis in sorted order, and as the next output their indexes. */
static wire sort(ir *out, wire x, wire count, bool falling) {
    const char *attributes =
        falling ? "axis='-1' mode='max' sort='value' stable='true' index_element_type='i32'"
                : "axis='-1' mode='min' sort='value' stable='true' index_element_type='i32'";
    return ir_add(out, (ir_layer){"TopK-11", attributes, IR_INPUTS(x, count), .output_count = 2});
}

static wire drop_worst_groups(ir *out, const routing *form, int experts, wire ranks) {
    const wire grouped = ir_reshape(out, ranks, DIMS(0, form->groups, experts / form->groups));
    const wire sums = ir_sum(out, sort(out, grouped, ir_integer(out, 2), true), 2, false);
    const wire best = sort(out, sums, ir_integer(out, form->groups_used), true) + 1;
    const wire hits = IR(out, "Equal-1", ir_reshape(out, best, DIMS(0, form->groups_used, 1)),
                         ir_counting(out, form->groups));
    const wire kept = ir_reshape(out, ir_sum(out, ir_convert(out, hits, ELEMENT_F32), 1, false),
                                 DIMS(0, form->groups, 1));
    const wire penalty = ir_scale(out, IR(out, "Subtract-1", kept, ir_float(out, 1)), 1e4F);
    return ir_reshape(out, IR(out, "Add-1", grouped, penalty), DIMS(0, experts));
}

static choice route(translator *self, const experts_op *op) {
    ir *out = self->ir;
    const routing *form = &op->routing;
    const int experts = op->logits.width;
    const wire logits = ir_reshape(out, translate_value(self, op->logits), DIMS(-1, experts));
    const wire scores = form->score == SCORE_SOFTMAX ? IR_WITH(out, "Softmax-8", "axis='1'", logits)
                                                     : IR(out, "Sigmoid-1", logits);
    /* Where it makes no difference the logits decide, which tie less often in f16. */
    wire ranks = form->choice_bias || form->groups ? scores : logits;
    if (form->choice_bias)
        ranks = IR(out, "Add-1", ranks,
                   ir_constant(out, ELEMENT_F32, DIMS(1, experts), form->choice_bias));
    if (form->groups)
        ranks = drop_worst_groups(out, form, experts, ranks);
    choice chosen = {.experts = sort(out, ranks, ir_integer(out, form->used), true) + 1};
    chosen.weights = IR_WITH(out, "GatherElements-6", "axis='1'", scores, chosen.experts);
    if (form->normalize)
        chosen.weights = IR(out, "Divide-1", chosen.weights, ir_sum(out, chosen.weights, 1, true));
    chosen.weights = ir_scale(out, chosen.weights, form->scale);
    return chosen;
}

static wire run_experts(translator *self, const experts_op *op, wire x, stack_use use) {
    const wire gate = translate_product(self, x, &op->gate, use);
    const wire up = translate_product(self, x, &op->up, use);
    return translate_product(self, translate_activation(self, op->activation, gate, up), &op->down,
                             use);
}

static wire weighted_sum(ir *out, wire y, wire weights, int axis) {
    return ir_sum(out, IR(out, "Multiply-1", y, weights), axis, false);
}

static wire for_each_choice(ir *out, const experts_op *op, wire x) {
    return IR(out, "Tile-1", x, ir_integers(out, DIMS(1, 1, op->routing.used)));
}

/* `y` has the results of each row's experts, one after another. */
static wire mix(ir *out, const experts_op *op, wire y, choice chosen) {
    const int used = op->routing.used;
    return weighted_sum(out, ir_reshape(out, y, DIMS(-1, used, op->down.rows)),
                        ir_reshape(out, chosen.weights, DIMS(-1, used, 1)), 1);
}

/* Sorts the pairs of row and expert by expert, so that each expert meets only its own rows. */
static wire run_grouped(translator *self, const experts_op *op, wire x, choice chosen) {
    ir *out = self->ir;
    const wire pairs = ir_reshape(out, chosen.experts, DIMS(-1));
    const wire count = ir_size(out, pairs, 0);
    const wire sorted = sort(out, pairs, count, false), order = sorted + 1;
    const wire before = IR(out, "LessEqual-1", ir_reshape(out, pairs, DIMS(-1, 1)),
                           ir_counting(out, op->logits.width));
    const stack_use use = {STACK_GROUPED, sorted,
                           ir_sum(out, ir_convert(out, before, ELEMENT_I32), 0, false)};
    const wire copies = ir_reshape(out, for_each_choice(out, op, x), DIMS(-1, op->x.width));
    const wire y = run_experts(self, op, ir_gather(out, copies, order, 0), use);
    const wire places = sort(out, order, count, false) + 1;
    return mix(out, op, ir_gather(out, y, places, 0), chosen);
}

/* Gathers the weights of each row's experts, so it suits only a few rows. */
static wire run_gathered(translator *self, const experts_op *op, wire x, choice chosen) {
    ir *out = self->ir;
    const stack_use use = {STACK_GATHERED, ir_reshape(out, chosen.experts, DIMS(-1))};
    const wire rows = ir_reshape(out, for_each_choice(out, op, x), DIMS(-1, 1, op->x.width));
    return mix(out, op, run_experts(self, op, rows, use), chosen);
}

/* A chunk of fixed shape cannot be sorted into groups, so every expert meets every row. */
static wire run_all(translator *self, const experts_op *op, wire x, choice chosen) {
    ir *out = self->ir;
    const int experts = op->logits.width, used = op->routing.used;
    const wire hits = IR(out, "Equal-1", ir_reshape(out, chosen.experts, DIMS(1, -1, used)),
                         ir_reshape(out, ir_counting(out, experts), DIMS(experts, 1, 1)));
    const wire weights = ir_sum(
        out, IR(out, "Multiply-1", ir_convert(out, hits, ELEMENT_F32), chosen.weights), 2, true);
    const wire copies = IR(out, "Tile-1", x, ir_integers(out, DIMS(experts, 1, 1)));
    return weighted_sum(out, run_experts(self, op, copies, (stack_use){STACK_EVERY}), weights, 0);
}

wire translate_experts(translator *self, const experts_op *op) {
    const wire x = translate_norm(self, translate_value(self, op->x), &op->norm);
    const choice chosen = route(self, op);
    const bool is_chunk = self->rows > 1 && !self->current->output_rows_only;
    const wire y = self->program->options.has_grouped_products ? run_grouped(self, op, x, chosen)
                   : is_chunk                                  ? run_all(self, op, x, chosen)
                                                               : run_gathered(self, op, x, chosen);
    return translate_residual(self, ir_reshape(self->ir, y, DIMS(1, -1, op->down.rows)),
                              op->residual);
}
