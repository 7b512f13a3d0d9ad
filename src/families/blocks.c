/* Emits the parts that families share, in as few nodes as the operations allow. */
#include "families/blocks.h"

#include "families/prediction.h"

#include <math.h>

value embed_from(builder *b, const char *name, int width, float scale) {
    matrix table = read_matrix(b, name, width, b->graph->vocabulary);
    if (table.bias)
        graph_fail(b->graph, STOKER_UNSUPPORTED, "the tensor %s.bias is not supported", name);
    if (table.scales)
        scale *= table.scales[0];
    table.scales = NULL;
    return graph_embed(b->graph, (embed_op){.table = table, .scale = scale});
}

value embed_tokens(builder *b, float scale) {
    const tensor *table = model_file_tensor(b->file, "token_embd.weight");
    const int rows = table ? (int)MIN(table->shape[1], MAX_VOCABULARY) : 1;
    const meta_entry *tokens = meta_find(b->file, "tokenizer.ggml.tokens");
    if (table && tokens && tokens->count != (size_t)rows)
        graph_fail(b->graph, STOKER_INVALID,
                   "the tensor token_embd.weight has %d rows, but tokenizer.ggml.tokens has %zu "
                   "tokens",
                   rows, tokens->count);
    b->graph->vocabulary = key_size(b, "vocab_size", MAX_VOCABULARY, rows);
    return embed_from(b, "token_embd", key_size(b, "embedding_length", MAX_WIDTH, REQUIRED), scale);
}

void emit_logits(builder *b, value x, const char *norm_name, float scale) {
    const int width = key_size(b, "embedding_length", MAX_WIDTH, REQUIRED);
    const norm last = read_norm(b, norm_name, width);
    if (b->sends_hidden)
        send_hidden(b, x, last, false);
    const char *name = has_tensor(b, "output.weight") ? "output" : "token_embd";
    const matrix output = read_matrix(b, name, width, b->graph->vocabulary);
    const value logits = project(b, x, last, scale_matrix(b, output, scale), NO_VALUE);
    const float cap = (float)key_number(b, "final_logit_softcapping", 0, 1e6, 0);
    if (cap > 0)
        graph_combine(b->graph, (combine_op){.a = logits, .a_scale = 1, .cap = cap});
}

value project(builder *b, value x, norm before, matrix weights, value residual) {
    const project_op op = {
        .x = x, .residual = residual, .norm = before, .parts = {weights}, .part_count = 1};
    return graph_project(b->graph, op);
}

value project_back(builder *b, value x, const char *name, value residual) {
    return project(b, x, NO_NORM, read_matrix(b, name, x.width, b->width), residual);
}

value add_normed(builder *b, value x, const char *norm_name, value residual) {
    const norm after = read_norm(b, norm_name, b->width);
    return graph_norm(b->graph, (norm_op){.x = x, .residual = residual, .norm = after});
}

void project_input(builder *b, value x, const matrix *parts, int count, value *products) {
    project_op op = {.x = x, .norm = read_norm(b, "attn_norm", b->width), .part_count = count};
    memcpy(op.parts, parts, (size_t)count * sizeof *parts);
    const value all = graph_project(b->graph, op);
    for (int i = 0, offset = 0; i < count; offset += parts[i++].rows)
        products[i] = graph_columns(b->graph, all, offset, parts[i].rows);
}

static int head_size_from(builder *b, const char *key, int heads) {
    return key_size(b, key, MAX_HEAD_SIZE, CLAMP(b->width / heads, 1, MAX_HEAD_SIZE));
}

int read_head_size(builder *b) {
    const bool given = has_key(b, "attention.key_length");
    const int heads = given ? 1 : key_size(b, "attention.head_count", MAX_HEADS, REQUIRED);
    return head_size_from(b, "attention.key_length", heads);
}

head_shape read_heads_from(builder *b, const char *key_length, const char *value_length) {
    head_shape shape = {.heads = key_size(b, "attention.head_count", MAX_HEADS, REQUIRED)};
    shape.kv_heads = key_size(b, "attention.head_count_kv", MAX_HEADS, shape.heads);
    shape.size = head_size_from(b, key_length, shape.heads);
    if (shape.heads % shape.kv_heads != 0)
        key_fault(b, "attention.head_count_kv",
                  "is %d, which does not divide %s.attention.head_count = %d", shape.kv_heads,
                  b->architecture, shape.heads);
    const int value_size = key_integer(b, value_length, 1, MAX_HEAD_SIZE, shape.size);
    if (value_size != shape.size)
        key_fault(b, value_length, "is %d, but %s.%s is %d", value_size, b->architecture,
                  key_length, shape.size);
    return shape;
}

head_shape read_heads(builder *b) {
    return read_heads_from(b, "attention.key_length", "attention.value_length");
}

bool layer_is_local(builder *b, int period) {
    const char *const key = "attention.sliding_window_pattern";
    if (key_is_array(b, key))
        return key_flag(b, key, false);
    period = key_integer(b, key, 0, MAX_LAYERS, period);
    return period == 0 || (b->layer + 1) % period != 0;
}

int read_window(builder *b, int period) {
    const int window = key_integer(b, "attention.sliding_window", 0, MAX_CONTEXT, 0);
    const bool matters = window < MAX(b->context, b->graph->trained_context);
    return matters && layer_is_local(b, period) ? window : 0;
}

void read_qkv(builder *b, int query_rows, int kv_rows, matrix qkv[3]) {
    if (has_tensor(b, "attn_qkv.weight")) {
        const int rows = query_rows + 2 * kv_rows;
        const matrix fused = read_matrix(b, "attn_qkv", b->width, rows);
        qkv[0] = slice_matrix(b, fused, 0, query_rows, rows);
        qkv[1] = slice_matrix(b, fused, query_rows, kv_rows, rows);
        qkv[2] = slice_matrix(b, fused, query_rows + kv_rows, kv_rows, rows);
    } else {
        qkv[0] = read_matrix(b, "attn_q", b->width, query_rows);
        qkv[1] = read_matrix(b, "attn_k", b->width, kv_rows);
        qkv[2] = read_matrix(b, "attn_v", b->width, kv_rows);
    }
}

attention_op attention_over(builder *b, head_shape shape, const value qkv[3], int window) {
    const kv_cache cache = {.kv_heads = shape.kv_heads,
                            .key_size = shape.size,
                            .value_size = shape.size,
                            .window = window};
    const double scale = key_number(b, "attention.scale", 0, 1e3, 0);
    return (attention_op){.q = qkv[0],
                          .k = qkv[1],
                          .v = qkv[2],
                          .cache = graph_add_cache(b->graph, cache),
                          .heads = shape.heads,
                          .scale = (float)(scale > 0 ? scale : 1 / sqrt(shape.size))};
}

attention_op begin_attention(builder *b, value x, int window) {
    const head_shape shape = read_heads(b);
    matrix weights[3];
    value qkv[3];
    read_qkv(b, shape.heads * shape.size, shape.kv_heads * shape.size, weights);
    project_input(b, x, weights, 3, qkv);
    return attention_over(b, shape, qkv, window);
}

void add_qk_norms(builder *b, attention_op *attention) {
    const int head_size = attention->q.width / attention->heads;
    attention->q_norm = read_norm(b, "attn_q_norm", head_size);
    attention->k_norm = read_norm(b, "attn_k_norm", head_size);
}

value end_attention(builder *b, attention_op attention, value residual) {
    return project_back(b, graph_attention(b->graph, attention), "attn_output", residual);
}

value gated_delta(builder *b, delta_op delta, value gate, activation act) {
    delta.epsilon = 1e-6F; /* fixed by the makers' kernels, whatever the model's norms use */
    const norm_op each_head = {.x = graph_delta(b->graph, delta),
                               .norm = read_norm(b, "ssm_norm", delta.value_size)};
    return graph_gate(b->graph, (gate_op){gate, graph_norm(b->graph, each_head), act});
}

value gated_product(builder *b, value x, norm before, matrix gate, matrix up, activation act) {
    const project_op op = {
        .x = x, .norm = before, .parts = {gate, up}, .part_count = 2, .activation = act};
    return graph_project(b->graph, op);
}

value gated_hidden(builder *b, value x, norm before, activation act) {
    const int size = key_size(b, "feed_forward_length", MAX_WIDTH, REQUIRED);
    const matrix gate = read_matrix(b, "ffn_gate", b->width, size);
    return gated_product(b, x, before, gate, read_matrix(b, "ffn_up", b->width, size), act);
}

value feed_forward(builder *b, value x, const char *norm_name) {
    const value hidden = gated_hidden(b, x, read_norm(b, norm_name, b->width), SILU);
    return project_back(b, hidden, "ffn_down", x);
}

value shared_expert_hidden(builder *b, value x, norm before, activation act, int default_size) {
    const int size = key_size(b, "expert_shared_feed_forward_length", MAX_WIDTH, default_size);
    const matrix gate = read_matrix(b, "ffn_gate_shexp", b->width, size);
    return gated_product(b, x, before, gate, read_matrix(b, "ffn_up_shexp", b->width, size), act);
}

static routing read_routing(builder *b, int experts) {
    const int gating = key_integer(b, "expert_gating_func", 0, INT32_MAX, GATING_SOFTMAX);
    if (gating > GATING_SOFTMAX_WEIGHT)
        graph_fail(b->graph, STOKER_UNSUPPORTED, "%s.expert_gating_func %d is not supported",
                   b->architecture, gating);
    routing route = {
        .score = gating == GATING_SIGMOID ? SCORE_SIGMOID : SCORE_SOFTMAX,
        .used = key_integer(b, "expert_used_count", 1, experts, REQUIRED),
        .normalize = key_flag(b, "expert_weights_norm", true) || gating == GATING_SOFTMAX_WEIGHT,
        .scale = (float)key_number(b, "expert_weights_scale", 0, 1e6, 1),
    };
    const int groups = key_integer(b, "expert_group_count", 0, experts, 0);
    if (groups > 1) {
        const int group_size = experts / groups;
        if (experts % groups != 0 || group_size < 2)
            key_fault(b, "expert_group_count", "is %d, which does not suit %d experts", groups,
                      experts);
        route.groups = groups;
        route.groups_used = key_integer(b, "expert_group_used_count",
                                        DIV_UP(route.used, group_size), groups, REQUIRED);
    }
    return route;
}

experts_op read_experts(builder *b, value x, norm before, activation act) {
    const int count = key_size(b, "expert_count", MAX_EXPERTS, REQUIRED);
    const char *size_key = "expert_feed_forward_length";
    if (!has_key(b, size_key) && has_key(b, "feed_forward_length"))
        size_key = "feed_forward_length";
    const int size = key_size(b, size_key, MAX_WIDTH, REQUIRED);
    experts_op op = {.x = x, .norm = before, .routing = read_routing(b, count), .activation = act};
    if (has_tensor(b, "ffn_gate_up_exps.weight")) {
        const matrix fused = read_stack(b, "ffn_gate_up_exps", b->width, 2 * size, count);
        op.gate = slice_matrix(b, fused, 0, size, 2 * size);
        op.up = slice_matrix(b, fused, size, size, 2 * size);
    } else {
        op.gate = read_stack(b, "ffn_gate_exps", b->width, size, count);
        op.up = read_stack(b, "ffn_up_exps", b->width, size, count);
    }
    op.down = read_stack(b, "ffn_down_exps", size, b->width, count);
    return op;
}

value mix_experts(builder *b, value x, const char *norm_name, activation act) {
    experts_op op = read_experts(b, x, read_norm(b, norm_name, b->width), act);
    const matrix router = read_matrix(b, "ffn_gate_inp", b->width, op.gate.count);
    op.logits = project(b, x, op.norm, router, NO_VALUE);
    op.residual = x;
    return graph_experts(b->graph, op);
}
