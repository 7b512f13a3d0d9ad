/* Building a graph: each operation's shapes are checked here, so that no back end has to. */
#include "graph/graph.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* Above any real model, and low enough that a product with a row count fits an int. */
enum { MAX_WIDTH = 1 << 21, MAX_EXPERTS = 4096 };

graph *graph_create(void) {
    return calloc(1, sizeof(graph));
}

void graph_free(graph *self) {
    if (!self)
        return;
    arena_free(&self->memory);
    free(self->nodes.items);
    free(self->caches.items);
    free(self);
}

void graph_fail(graph *self, stoker_status status, const char *format, ...) {
    if (self->error.status != STOKER_OK)
        return;
    char message[sizeof self->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(&self->error, status, "%s", message);
}

/* Returns whether the graph is still sound. */
static bool require(graph *self, bool holds, const char *what) {
    if (!holds)
        graph_fail(self, STOKER_INVALID, "layer %d: %s", self->layer, what);
    return self->error.status == STOKER_OK;
}

static bool require_width(graph *self, const char *what, int64_t found, int64_t expected) {
    if (found != expected)
        graph_fail(self, STOKER_INVALID, "layer %d: %s is %lld wide where %lld is needed",
                   self->layer, what, (long long)found, (long long)expected);
    return self->error.status == STOKER_OK;
}

static void require_optional(graph *self, const char *what, int found, int64_t expected) {
    if (found)
        require_width(self, what, found, expected);
}

static bool require_matrix(graph *self, const matrix *weights, int columns, int count) {
    return require(self,
                   weights->source && weights->rows > 0 && weights->columns > 0 &&
                       weights->count > 0,
                   "a matrix is missing or empty") &&
           require_width(self, weights->source->name, weights->columns, columns) &&
           require_width(self, "a stack of matrices", weights->count, count) &&
           require(self,
                   matrix_source_row(weights, (int64_t)weights->rows * count - 1) <
                       tensor_row_count(weights->source),
                   "a matrix reaches past its tensor");
}

static float one_if_zero(float scale) {
    return scale == 0 ? 1 : scale;
}

static value add_node(graph *self, node added, int64_t width) {
    if (!require(self, width > 0 && width <= MAX_WIDTH, "a result is empty or too wide"))
        return (value){0};
    added.layer = self->layer;
    added.width = (int)width;
    if (!ARRAY_PUSH(&self->nodes, added)) {
        graph_fail(self, STOKER_NO_MEMORY, "out of memory");
        return (value){0};
    }
    return (value){.node = (int)self->nodes.count - 1, .width = added.width};
}

int graph_add_cache(graph *self, kv_cache cache) {
    require(self,
            cache.kv_heads > 0 && cache.key_size > 0 && cache.value_size > 0 && cache.window >= 0,
            "a cache has no heads, or heads of no size");
    require(self, MAX(cache.key_size, cache.value_size) <= MAX_HEAD_SIZE, "heads are too large");
    require(self, !cache.latent || cache.value_size <= cache.key_size,
            "latent values are longer than their keys");
    if (!ARRAY_PUSH(&self->caches, cache))
        graph_fail(self, STOKER_NO_MEMORY, "out of memory");
    self->window = MAX(self->window, cache.window);
    return (int)self->caches.count - 1;
}

value graph_embed(graph *self, embed_op op) {
    require_matrix(self, &op.table, op.table.columns, 1);
    op.scale = one_if_zero(op.scale);
    return add_node(self, (node){.kind = OP_EMBED, .embed = op}, op.table.columns);
}

value graph_norm(graph *self, norm_op op) {
    require(self, op.norm.width > 0 && op.x.width % op.norm.width == 0,
            "a norm does not divide its input");
    require_optional(self, "a residual", op.residual.width, op.x.width);
    op.scale = one_if_zero(op.scale);
    return add_node(self, (node){.kind = OP_NORM, .norm = op}, op.x.width);
}

value graph_project(graph *self, project_op op) {
    if (!require(self, op.part_count > 0 && op.part_count <= MAX_PROJECT_PARTS,
                 "a projection has no parts or too many"))
        return (value){0};
    int64_t width = 0;
    for (int i = 0; i < op.part_count; i++) {
        require_matrix(self, &op.parts[i], op.x.width, 1);
        width += op.parts[i].rows;
    }
    if (op.activation.kind != ACTIVATION_NONE) {
        require(self, op.part_count == 2 && op.parts[0].rows == op.parts[1].rows,
                "the gate and up matrices differ in size");
        width = op.parts[0].rows;
    }
    require_optional(self, "a norm", op.norm.width, op.x.width);
    require_optional(self, "a residual", op.residual.width, width);
    return add_node(self, (node){.kind = OP_PROJECT, .project = op}, width);
}

value graph_head_project(graph *self, head_project_op op) {
    const matrix *weights = &op.weights;
    if (!require_matrix(self, weights, weights->columns, weights->count))
        return (value){0};
    const int passed = op.x.width / weights->count - weights->columns;
    require(self, op.x.width % weights->count == 0 && passed >= 0,
            "the matrices of the heads do not fit their input");
    return add_node(self, (node){.kind = OP_HEAD_PROJECT, .head_project = op},
                    weights->count * ((int64_t)weights->rows + passed));
}

static bool is_filled(const graph *self, int cache) {
    for (size_t i = 0; i < self->nodes.count; i++)
        if (self->nodes.items[i].kind == OP_ATTENTION &&
            self->nodes.items[i].attention.cache == cache)
            return true;
    return false;
}

value graph_attention(graph *self, attention_op op) {
    if (!require(self, op.cache >= 0 && (size_t)op.cache < self->caches.count,
                 "attention has no cache"))
        return (value){0};
    const kv_cache *cache = &self->caches.items[op.cache];
    require(self, op.heads > 0 && op.heads % cache->kv_heads == 0,
            "the query heads are not a multiple of the KV heads");
    require(self, is_filled(self, op.cache) == !op.k.width, "a cache must be filled exactly once");
    require_width(self, "the query", op.q.width, (int64_t)op.heads * cache->key_size);
    require_optional(self, "the key", op.k.width, (int64_t)cache->kv_heads * cache->key_size);
    require_width(self, "the value", op.v.width,
                  op.k.width && !cache->latent ? (int64_t)cache->kv_heads * cache->value_size : 0);
    require(self,
            MAX(op.q_norm.width, op.k_norm.width) <= cache->key_size &&
                op.v_norm.width <= cache->value_size,
            "a norm is wider than its head");
    require(self,
            op.rope.pairs >= 0 && op.rope.offset >= 0 &&
                op.rope.offset + 2 * (int64_t)op.rope.pairs <= cache->key_size &&
                (!op.rope.pairs || op.rope.frequencies),
            "RoPE does not fit its head");
    op.rope.magnitude = one_if_zero(op.rope.magnitude);
    op.scale = one_if_zero(op.scale);
    return add_node(self, (node){.kind = OP_ATTENTION, .attention = op},
                    (int64_t)op.heads * cache->value_size);
}

value graph_experts(graph *self, experts_op op) {
    const int experts = op.logits.width;
    routing *route = &op.routing;
    require(self, route->used > 0 && route->used <= experts && experts <= MAX_EXPERTS,
            "the number of experts, or of those used, is impossible");
    require(self,
            !route->groups ||
                (route->groups > 0 && experts % route->groups == 0 &&
                 experts / route->groups >= 2 && route->groups_used <= route->groups &&
                 (int64_t)route->groups_used * (experts / route->groups) >= route->used),
            "the groups do not fit the experts");
    require(self, op.activation.kind != ACTIVATION_NONE, "experts have no activation");
    require_matrix(self, &op.gate, op.x.width, experts);
    require_matrix(self, &op.up, op.x.width, experts);
    require_width(self, "an expert's up projection", op.up.rows, op.gate.rows);
    require_matrix(self, &op.down, op.up.rows, experts);
    require_optional(self, "a norm", op.norm.width, op.x.width);
    require_optional(self, "a residual", op.residual.width, op.down.rows);
    route->scale = one_if_zero(route->scale);
    return add_node(self, (node){.kind = OP_EXPERTS, .experts = op}, op.down.rows);
}

value graph_gate(graph *self, gate_op op) {
    require(self, op.gate.width > 0 && op.up.width % op.gate.width == 0,
            "a gate does not divide its input");
    require(self, op.activation.kind != ACTIVATION_NONE, "a gate has no activation");
    return add_node(self, (node){.kind = OP_GATE, .gate = op}, op.up.width);
}

value graph_combine(graph *self, combine_op op) {
    require_optional(self, "a term of a sum", op.b.width, op.a.width);
    op.a_scale = one_if_zero(op.a_scale);
    op.b_scale = one_if_zero(op.b_scale);
    return add_node(self, (node){.kind = OP_COMBINE, .combine = op}, op.a.width);
}

static size_t add_state(graph *self, size_t floats) {
    const size_t offset = self->state_floats;
    self->state_floats += ROUND_UP(floats, 16);
    return offset;
}

value graph_convolve(graph *self, convolve_op op) {
    if (require(self, op.taps >= 2 && op.taps <= MAX_TAPS && op.weights,
                "a convolution has too few or too many taps"))
        op.state_offset = add_state(self, (size_t)(op.taps - 1) * (size_t)op.x.width);
    return add_node(self, (node){.kind = OP_CONVOLVE, .convolve = op}, op.x.width);
}

value graph_delta(graph *self, delta_op op) {
    require(self,
            op.key_heads > 0 && op.value_heads > 0 && op.value_heads % op.key_heads == 0 &&
                MIN(op.key_size, op.value_size) > 0 &&
                MAX(op.key_size, op.value_size) <= MAX_HEAD_SIZE && op.decay_rate && op.decay_bias,
            "the heads of the delta rule are impossible");
    require_width(self, "the query", op.q.width, (int64_t)op.key_heads * op.key_size);
    require_width(self, "the key", op.k.width, op.q.width);
    require_width(self, "the value", op.v.width, (int64_t)op.value_heads * op.value_size);
    require_width(self, "beta", op.beta.width, op.value_heads);
    if (op.decay.width != op.value_heads)
        require_width(self, "the decay", op.decay.width, (int64_t)op.value_heads * op.key_size);
    op.state_offset = add_state(self, (size_t)op.v.width * (size_t)op.key_size);
    return add_node(self, (node){.kind = OP_DELTA, .delta = op}, op.v.width);
}

value graph_columns(graph *self, value whole, int offset, int width) {
    if (!require(self, offset >= 0 && width > 0 && (int64_t)offset + width <= whole.width,
                 "columns lie outside their value"))
        return (value){0};
    return (value){whole.node, whole.offset + offset, width};
}

matrix matrix_of(const tensor *source) {
    if (!source || source->shape[0] > MAX_WIDTH || tensor_row_count(source) > INT_MAX)
        return (matrix){0};
    return (matrix){
        .source = source,
        .columns = (int)source->shape[0],
        .rows = (int)source->shape[1],
        .count = (int)(source->shape[2] * source->shape[3]),
        .run_rows = tensor_row_count(source),
        .run_stride = tensor_row_count(source),
    };
}

matrix matrix_slice(matrix whole, int first, int rows, int period) {
    if (first < 0 || rows <= 0 || (int64_t)first + rows > period || whole.rows % period != 0)
        return (matrix){0};
    whole.rows = whole.rows / period * rows;
    whole.first_row = first;
    whole.run_rows = rows;
    whole.run_stride = period;
    return whole;
}
