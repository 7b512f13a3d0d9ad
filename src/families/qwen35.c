/* Qwen3.5 and Qwen3.6, dense or with experts: three gated delta nets to each gated attention. */
#include "families/definition.h"

static bool layer_is_recurrent(builder *b) {
    const int interval = key_integer(b, "full_attention_interval", 1, MAX_LAYERS, 4);
    return key_flag(b, "attention.recurrent_layers", (b->layer + 1) % interval != 0);
}

static value delta_layer(builder *b, value x) {
    delta_op delta = {.decay_kind = DECAY_SOFTPLUS};
    delta.key_heads = key_size(b, "ssm.group_count", MAX_HEADS, REQUIRED);
    delta.value_heads = key_size(b, "ssm.time_step_rank", MAX_HEADS, REQUIRED);
    delta.key_size = key_size(b, "ssm.state_size", MAX_HEAD_SIZE, REQUIRED);
    const int values = key_size(b, "ssm.inner_size", MAX_WIDTH, REQUIRED);
    const int taps = key_size(b, "ssm.conv_kernel", MAX_TAPS, REQUIRED);
    const int keys = delta.key_heads * delta.key_size, heads = delta.value_heads;
    delta.value_size = values / heads;
    if (values % heads != 0 || heads % delta.key_heads != 0)
        key_fault(b, "ssm.time_step_rank",
                  "is %d, which does not suit ssm.inner_size = %d and ssm.group_count = %d", heads,
                  values, delta.key_heads);

    enum { QKV, GATE, BETA, DECAY, PARTS };
    matrix weights[PARTS];
    value products[PARTS];
    weights[QKV] = read_matrix(b, "attn_qkv", b->width, 2 * keys + values);
    weights[GATE] = read_matrix(b, "attn_gate", b->width, values);
    weights[BETA] = read_matrix(b, "ssm_beta", b->width, heads);
    weights[DECAY] = read_matrix(b, "ssm_alpha", b->width, heads);
    project_input(b, x, weights, PARTS, products);

    const float *kernel = read_floats(b, "ssm_conv1d.weight", taps, 2 * keys + values);
    const value qkv = graph_convolve(b->graph, (convolve_op){products[QKV], taps, kernel, true});
    delta.q = graph_columns(b->graph, qkv, 0, keys);
    delta.k = graph_columns(b->graph, qkv, keys, keys);
    delta.v = graph_columns(b->graph, qkv, 2 * keys, values);
    delta.beta = products[BETA];
    delta.decay = products[DECAY];
    delta.decay_rate = read_floats(b, "ssm_a", heads, 1);
    delta.decay_bias = read_floats(b, "ssm_dt.bias", heads, 1);
    return project_back(b, gated_delta(b, delta, products[GATE], SILU), "ssm_out", x);
}

static value attention_layer(builder *b, value x, rope rotation) {
    const head_shape shape = read_heads(b);
    enum { Q, K, V, GATE, PARTS };
    matrix weights[PARTS];
    value products[PARTS];
    read_qkv(b, 2 * shape.heads * shape.size, shape.kv_heads * shape.size, weights);
    /* Each query head is followed by its output gate. */
    weights[GATE] = slice_matrix(b, weights[Q], shape.size, shape.size, 2 * shape.size);
    weights[Q] = slice_matrix(b, weights[Q], 0, shape.size, 2 * shape.size);
    project_input(b, x, weights, PARTS, products);

    attention_op attention = attention_over(b, shape, products, 0);
    add_qk_norms(b, &attention);
    attention.rope = rotation;
    const gate_op gate = {products[GATE], graph_attention(b->graph, attention), SIGMOID};
    return project_back(b, graph_gate(b->graph, gate), "attn_output", x);
}

static value experts_layer(builder *b, value x) {
    const norm before = read_norm(b, "post_attention_norm", b->width);
    experts_op experts = read_experts(b, x, before, SILU);
    const int count = experts.gate.count;
    project_op routers = {.x = x, .norm = before, .part_count = 2};
    routers.parts[0] = read_matrix(b, "ffn_gate_inp", b->width, count);
    routers.parts[1] = read_matrix(b, "ffn_gate_inp_shexp", b->width, 1);
    const value logits = graph_project(b->graph, routers);
    experts.logits = graph_columns(b->graph, logits, 0, count);
    experts.residual = x;
    const value routed = graph_experts(b->graph, experts);

    const gate_op shared = {graph_columns(b->graph, logits, count, 1),
                            shared_expert_hidden(b, x, before, SILU, REQUIRED), SIGMOID};
    return project_back(b, graph_gate(b->graph, shared), "ffn_down_shexp", routed);
}

static void build_layers(builder *b, bool has_experts) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){0}); /* text needs only one of its axes */
    while (next_layer(b)) {
        x = layer_is_recurrent(b) ? delta_layer(b, x) : attention_layer(b, x, rotation);
        x = has_experts ? experts_layer(b, x) : feed_forward(b, x, "post_attention_norm");
    }
    emit_logits(b, x, "output_norm", 1);
}

static void build_dense(builder *b) {
    build_layers(b, false);
}

static void build_experts(builder *b) {
    build_layers(b, true);
}

const family qwen35_family = {.name = "qwen35", .build = build_dense};

const family qwen35moe_family = {.name = "qwen35moe", .build = build_experts};
