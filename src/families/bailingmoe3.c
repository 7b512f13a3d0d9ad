/* Ling 3.0: delta nets that decay each key channel, latent attention, and grouped experts. */
#include "families/definition.h"

#include <math.h>

/* The kernels of q, k and v, as one. */
static const float *read_kernels(builder *b, int taps, int width) {
    const char *const names[] = {"ssm_conv1d_q.weight", "ssm_conv1d_k.weight",
                                 "ssm_conv1d_v.weight"};
    const float *parts[3];
    for (int i = 0; i < 3; i++)
        parts[i] = read_floats(b, names[i], taps, width);
    const size_t count = (size_t)taps * (size_t)width;
    float *kernels = new_floats(b, 3 * count);
    for (size_t i = 0; kernels && i < 3; i++)
        memcpy(kernels + i * count, parts[i], count * sizeof *kernels);
    return kernels;
}

static value delta_layer(builder *b, value x) {
    const int heads = key_size(b, "attention.head_count", MAX_HEADS, REQUIRED);
    const int size = key_size(b, "kda.head_dim", MAX_HEAD_SIZE, REQUIRED);
    const int taps = key_size(b, "ssm.conv_kernel", MAX_TAPS, REQUIRED);
    const int width = heads * size;
    if (!key_flag(b, "kda.safe_gate", true))
        graph_fail(b->graph, STOKER_UNSUPPORTED, "%s.kda.safe_gate = false is not supported",
                   b->architecture);

    enum { Q, K, V, DECAY, GATE, BETA, PARTS };
    matrix weights[PARTS];
    value products[PARTS];
    read_qkv(b, width, width, weights);
    weights[DECAY] = read_matrix(b, "ssm_f_a", b->width, width);
    weights[GATE] = read_matrix(b, "ssm_g_a", b->width, width);
    weights[BETA] = read_matrix(b, "ssm_beta", b->width, heads);
    project_input(b, x, weights, PARTS, products);

    const value together = {products[Q].node, products[Q].offset, 3 * width};
    const convolve_op convolution = {together, taps, read_kernels(b, taps, width), true};
    const value qkv = graph_convolve(b->graph, convolution);
    const delta_op delta = {
        .q = graph_columns(b->graph, qkv, 0, width),
        .k = graph_columns(b->graph, qkv, width, width),
        .v = graph_columns(b->graph, qkv, 2 * width, width),
        .decay = products[DECAY],
        .beta = products[BETA],
        .key_heads = heads,
        .value_heads = heads,
        .key_size = size,
        .value_size = size,
        .decay_kind = DECAY_SIGMOID,
        .decay_rate = read_floats(b, "ssm_a", heads, 1),
        .decay_bias = read_floats(b, "ssm_dt.bias", width, 1),
        .decay_floor = (float)key_number(b, "kda.gate_lower_bound", -100, 0, REQUIRED),
    };
    return project_back(b, gated_delta(b, delta, products[GATE], SIGMOID), "attn_output", x);
}

/* All heads share one cached row: the latent, then the turned part of the key. Queries are moved
 * into the latent's space before attention, and results out of it after. */
static value latent_layer(builder *b, value x, rope rotation) {
    const int heads = key_size(b, "attention.head_count", MAX_HEADS, REQUIRED);
    const int latent = key_size(b, "attention.kv_lora_rank", MAX_HEAD_SIZE, REQUIRED);
    const int query_size = key_size(b, "attention.key_length_mla", MAX_HEAD_SIZE, REQUIRED);
    const int value_size = key_size(b, "attention.value_length_mla", MAX_HEAD_SIZE, REQUIRED);
    const int turned = key_size(b, "rope.dimension_count", query_size - 1, REQUIRED);
    const bool low_rank = key_integer(b, "attention.q_lora_rank", 0, MAX_WIDTH, 0) > 0;
    const int query_rows =
        low_rank ? key_size(b, "attention.q_lora_rank", MAX_WIDTH, REQUIRED) : heads * query_size;

    enum { Q, KV, GATE, PARTS };
    matrix weights[PARTS];
    value products[PARTS];
    weights[Q] = read_matrix(b, low_rank ? "attn_q_a" : "attn_q", b->width, query_rows);
    weights[KV] = read_matrix(b, "attn_kv_a_mqa", b->width, latent + turned);
    weights[GATE] = read_matrix(b, "attn_gate", b->width, heads);
    project_input(b, x, weights, PARTS, products);
    value q = products[Q];
    if (low_rank)
        q = project(b, q, read_norm(b, "attn_q_a_norm", query_rows),
                    read_matrix(b, "attn_q_b", query_rows, heads * query_size), NO_VALUE);

    const matrix into_latent = read_stack(b, "attn_k_b", query_size - turned, latent, heads);
    const matrix out_of_latent = read_stack(b, "attn_v_b", latent, value_size, heads);
    const kv_cache cache = {
        .kv_heads = 1, .key_size = latent + turned, .value_size = latent, .latent = true};
    rotation.offset = latent;
    const attention_op attention = {
        .q = graph_head_project(b->graph, (head_project_op){q, into_latent}),
        .k = products[KV],
        .cache = graph_add_cache(b->graph, cache),
        .heads = heads,
        .k_norm = read_norm(b, "attn_kv_a_norm", latent),
        .rope = rotation,
        .scale = 1 / sqrtf((float)query_size),
    };
    const head_project_op results = {graph_attention(b->graph, attention), out_of_latent};
    const gate_op gate = {products[GATE], graph_head_project(b->graph, results), SIGMOID};
    return project_back(b, graph_gate(b->graph, gate), "attn_output", x);
}

static activation clamped_silu(builder *b, const char *key) {
    return (activation){ACTIVATION_SILU, (float)key_number(b, key, 0, 1e6, 0), true};
}

static value feed_forward_layer(builder *b, value x) {
    const norm before = read_norm(b, "ffn_norm", b->width);
    const activation routed_act = clamped_silu(b, "swiglu_clamp_exp");
    const activation shared_act = clamped_silu(b, "swiglu_clamp_shexp");
    if (b->layer < key_integer(b, "leading_dense_block_count", 0, b->layer_count - 1, REQUIRED))
        return project_back(b, gated_hidden(b, x, before, shared_act), "ffn_down", x);

    experts_op experts = read_experts(b, x, before, routed_act);
    const matrix router = read_matrix(b, "ffn_gate_inp", b->width, experts.gate.count);
    experts.logits = project(b, x, before, router, NO_VALUE);
    experts.residual = x;
    experts.routing.choice_bias = read_floats(b, "exp_probs_b.bias", experts.gate.count, 1);
    key_integer(b, "expert_gating_func", 0, INT32_MAX, REQUIRED);
    const value routed = graph_experts(b->graph, experts);

    const int shared_size = experts.gate.rows * key_integer(b, "expert_shared_count", 1, 64, 1);
    const value hidden = shared_expert_hidden(b, x, before, shared_act, shared_size);
    return project_back(b, hidden, "ffn_down_shexp", routed);
}

static void build(builder *b) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){.adjacent = true});
    while (next_layer(b)) {
        const bool attends = key_integer(b, "attention.head_count_kv", 0, 1, REQUIRED) == 1;
        x = attends ? latent_layer(b, x, rotation) : delta_layer(b, x);
        x = feed_forward_layer(b, x);
    }
    emit_logits(b, x, "output_norm", 1);
}

const family bailingmoe3_family = {.name = "bailingmoe3", .build = build};
