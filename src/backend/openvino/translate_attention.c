/* Attention, in the patterns that the plugins fuse with RoPE and with the cache.
 *
 * They fuse RoPE only for pairs that lie half a span apart. A score does not depend on the order of
 * a head's columns, so adjacent pairs are moved apart in q and k alike, where possible by
 * reordering the rows of the matrices that make them. */
#include "backend/openvino/translate.h"

static bool is_reordered(const rope *turn) {
    return turn->adjacent && turn->pairs > 0;
}

static bool is_only_reader(const graph *model, const value *read) {
    for (size_t i = 0; i < model->nodes.count; i++) {
        const value *inputs[MAX_NODE_INPUTS];
        for (int j = node_inputs(&model->nodes.items[i], inputs); j--;)
            if (inputs[j] != read && inputs[j]->node == read->node &&
                inputs[j]->offset < read->offset + read->width &&
                read->offset < inputs[j]->offset + inputs[j]->width)
                return false;
    }
    return true;
}

/* Whether a projection can reorder these heads, which must be a field of the reading node. */
static bool can_arrive_reordered(const graph *model, const value *heads) {
    const node *source = &model->nodes.items[heads->node];
    if (!heads->width || source->kind != OP_PROJECT || source->project.residual.width ||
        source->project.activation.kind != ACTIVATION_NONE)
        return false;
    for (int i = 0, end = 0; i < source->project.part_count; i++) {
        end += source->project.parts[i].rows;
        if (heads->offset < end && end < heads->offset + heads->width)
            return false;
    }
    return is_only_reader(model, heads);
}

static bool plan_order(translator *self, const value *heads, const rope *turn, int size) {
    if (!can_arrive_reordered(self->model, heads))
        return true;
    int **order = &self->nodes[heads->node].column_order;
    if (!*order) {
        const int width = self->model->nodes.items[heads->node].width;
        if (!(*order = ARENA_NEW(self->memory, int, width)))
            return false;
        for (int i = 0; i < width; i++)
            (*order)[i] = i;
    }
    for (int i = 0; i < heads->width; i++)
        (*order)[heads->offset + i] =
            heads->offset + i / size * size + source_column(turn, i % size);
    return true;
}

static bool ends_inside(const rope *turn, int width) {
    return width > turn->offset && width < turn->offset + 2 * turn->pairs;
}

stoker_status plan_head_orders(translator *self, stoker_error *error) {
    for (size_t i = 0; i < self->model->nodes.count; i++) {
        const node *reader = &self->model->nodes.items[i];
        const attention_op *op = &reader->attention;
        if (reader->kind != OP_ATTENTION || !is_reordered(&op->rope))
            continue;
        const kv_cache *cache = cache_of(self->model, reader);
        if (ends_inside(&op->rope, op->q_norm.width) || ends_inside(&op->rope, op->k_norm.width) ||
            (cache->latent && cache->value_size > op->rope.offset))
            return FAIL(
                error, STOKER_UNSUPPORTED,
                "layer %d: on OpenVINO a norm or a latent value cannot overlap RoPE in part",
                reader->layer);
        if (!plan_order(self, &op->q, &op->rope, cache->key_size) ||
            !plan_order(self, &op->k, &op->rope, cache->key_size))
            return FAIL_MEMORY(error);
    }
    return STOKER_OK;
}

/* ---- Queries, keys and values: [1, heads, rows, size] ---- */

/* `x` with `middle` in place of its columns from `begin` up to `end`. */
static wire replace_columns(ir *out, wire x, int size, int begin, int end, wire middle) {
    wire parts[3];
    int count = 0;
    if (begin > 0)
        parts[count++] = ir_slice(out, x, 3, 0, begin);
    parts[count++] = middle;
    if (end < size)
        parts[count++] = ir_slice(out, x, 3, end, TO_END);
    return ir_concat(out, parts, count, -1);
}

static wire columns_of(ir *out, wire x, int size, int begin, int end) {
    return end - begin == size ? x : ir_slice(out, x, 3, begin, end);
}

static wire norm_heads(translator *self, wire x, int size, norm form, const rope *turn) {
    if (!form.width)
        return x;
    if (form.weight && is_reordered(turn)) {
        float *weight = ARENA_NEW(self->memory, float, form.width);
        for (int i = 0; weight && i < form.width; i++)
            weight[i] = form.weight[source_column(turn, i)];
        form.weight = weight;
    }
    const wire normed = translate_norm(self, columns_of(self->ir, x, size, 0, form.width), &form);
    return replace_columns(self->ir, x, size, 0, form.width, normed);
}

static bool same_angles(const graph *model, const node *a, const node *b) {
    (void)model;
    const rope *first = &a->attention.rope, *second = &b->attention.rope;
    return first->pairs == second->pairs && first->magnitude == second->magnitude &&
           memcmp(first->frequencies, second->frequencies, first->pairs * sizeof(float)) == 0;
}

static wire turn_heads(translator *self, wire whole, int size, const rope *turn) {
    if (!turn->pairs)
        return whole;
    ir *out = self->ir;
    const int end = turn->offset + 2 * turn->pairs;
    const dims shape = DIMS(1, 1, self->rows, 2 * turn->pairs);
    const wire cosines = translate_input(self, PORT_COSINES, ELEMENT_F32, shape, same_angles);
    const wire sines = translate_input(self, PORT_SINES, ELEMENT_F32, shape, same_angles);
    const wire x = columns_of(out, whole, size, turn->offset, end);
    const wire swapped[] = {ir_scale(out, ir_slice(out, x, 3, turn->pairs, TO_END), -1),
                            ir_slice(out, x, 3, 0, turn->pairs)};
    const wire turned = IR(out, "Add-1", IR(out, "Multiply-1", x, cosines),
                           IR(out, "Multiply-1", ir_concat(out, swapped, 2, -1), sines));
    return replace_columns(out, whole, size, turn->offset, end, turned);
}

static wire prepare_heads(translator *self, const value *input, int size, norm form,
                          const rope *turn, bool norm_last) {
    ir *out = self->ir;
    wire x = ir_reshape(out, translate_value(self, *input), DIMS(0, 0, input->width / size, size));
    if (is_reordered(turn) && !can_arrive_reordered(self->model, input)) {
        int32_t *order = ARENA_NEW(self->memory, int32_t, size);
        for (int i = 0; order && i < size; i++)
            order[i] = source_column(turn, i);
        x = ir_gather(out, x, ir_constant(out, ELEMENT_I32, DIMS(size), order), 3);
    }
    if (!norm_last)
        x = norm_heads(self, x, size, form, turn);
    x = turn_heads(self, ir_transpose(out, x, DIMS(0, 2, 1, 3)), size, turn);
    return norm_last ? norm_heads(self, x, size, form, turn) : x;
}

/* ---- The cache ---- */

static int64_t past_slots(const translator *self, const kv_cache *cache) {
    return self->rows == ANY_SIZE ? ANY_SIZE : self->program->options.slots[cache_pool(cache)];
}

static wire widen(translator *self, wire x) {
    return self->program->options.cache_type == ELEMENT_F32 ? x
                                                            : ir_convert(self->ir, x, ELEMENT_F32);
}

/* Hands the rows' keys or values to the host, and returns those that came before. */
static wire exchange(translator *self, port_kind kind, const kv_cache *cache, int size,
                     wire added) {
    const element type = self->program->options.cache_type;
    translate_output(self, kind, type, DIMS(1, cache->kv_heads, self->rows, size), added);
    const wire past = translate_input(
        self, kind, type, DIMS(1, cache->kv_heads, past_slots(self, cache), size), NULL);
    return widen(self, past);
}

static translated_cache fill_cache(translator *self, const attention_op *op,
                                   const kv_cache *cache) {
    translated_cache made;
    made.keys =
        prepare_heads(self, &op->k, cache->key_size, op->k_norm, &op->rope, op->norm_after_rope);
    made.past_keys = exchange(self, PORT_KEYS, cache, cache->key_size, made.keys);
    if (cache->latent) {
        made.values = columns_of(self->ir, made.keys, cache->key_size, 0, cache->value_size);
        made.past_values =
            columns_of(self->ir, made.past_keys, cache->key_size, 0, cache->value_size);
    } else {
        made.values = prepare_heads(self, &op->v, cache->value_size, op->v_norm, &(rope){0}, false);
        made.past_values = exchange(self, PORT_VALUES, cache, cache->value_size, made.values);
    }
    return made;
}

/* The past and the rows together, once for each query head. The plugins fuse a variable with only
 * one reader, so a node that borrows a cache keeps a copy of it. */
static wire extend(translator *self, const attention_op *op, const kv_cache *cache, int size,
                   wire past, wire added) {
    ir *out = self->ir;
    wire all;
    if (self->rows == ANY_SIZE) {
        const wire beam =
            translate_input(self, PORT_BEAM, ELEMENT_I32, DIMS(ANY_SIZE), always_same);
        const wire kept =
            ir_read_variable(out, past, DIMS(ANY_SIZE, cache->kv_heads, ANY_SIZE, size));
        all = ir_concat(out, (wire[]){ir_gather(out, kept, beam, 0), added}, 2, 2);
        ir_assign_variable(out, kept, all);
    } else {
        all = ir_concat(out, (wire[]){past, added}, 2, 2);
    }
    const int group = op->heads / cache->kv_heads;
    if (group == 1)
        return all;
    const wire repeated = IR_WITH(out, "Broadcast-3", "mode='bidirectional'",
                                  IR(out, "Unsqueeze-1", all, ir_integer(out, 2)),
                                  ir_integers(out, DIMS(1, 1, group, 1, 1)));
    return ir_reshape(out, repeated, DIMS(0, op->heads, -1, size));
}

static bool same_window(const graph *model, const node *a, const node *b) {
    return cache_of(model, a)->window == cache_of(model, b)->window;
}

static bool same_growth(const graph *model, const node *a, const node *b) {
    (void)model;
    return a->attention.query_growth == b->attention.query_growth &&
           a->attention.query_growth_period == b->attention.query_growth_period;
}

wire translate_attention(translator *self, const attention_op *op) {
    ir *out = self->ir;
    const kv_cache *cache = cache_of(self->model, self->current);
    wire q =
        prepare_heads(self, &op->q, cache->key_size, op->q_norm, &op->rope, op->norm_after_rope);
    if (op->query_growth_period > 0)
        q = IR(out, "Multiply-1", q,
               translate_input(self, PORT_QUERY_SCALES, ELEMENT_F32, DIMS(1, 1, self->rows, 1),
                               same_growth));
    translated_cache *kv = &self->caches[op->cache];
    if (op->k.width)
        *kv = fill_cache(self, op, cache);
    const int64_t width = self->rows == ANY_SIZE ? ANY_SIZE : past_slots(self, cache) + self->rows;
    const wire mask = translate_input(self, PORT_MASK, self->program->options.cache_type,
                                      DIMS(1, 1, self->rows, width), same_window);
    wire inputs[6] = {q};
    inputs[1] = extend(self, op, cache, cache->key_size, kv->past_keys, kv->keys);
    inputs[2] = extend(self, op, cache, cache->value_size, kv->past_values, kv->values);
    inputs[3] = widen(self, mask);
    inputs[4] = ir_float(out, op->scale);
    if (op->sinks)
        inputs[5] = ir_constant(out, ELEMENT_F32, DIMS(1, op->heads, 1, 1), op->sinks);
    const wire y = ir_add(out, (ir_layer){"ScaledDotProductAttention-13", "causal='false'", NULL,
                                          inputs, op->sinks ? 6 : 5, 1});
    return ir_reshape(out, ir_transpose(out, y, DIMS(0, 2, 1, 3)),
                      DIMS(1, -1, self->current->width));
}
