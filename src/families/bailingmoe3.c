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

    key_integer(b, "attention.key_length", latent + turned, latent + turned, 0);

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
        return project_back(b, gated_hidden(b, x, before, SILU), "ffn_down", x);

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

/* Where a key has two rules, the second name is the one that transformers saves. */
static const config_rule config_rules[] = {
    {"model_max_length", AS_COUNT, "context_length"},
    {"head_dim", NEEDED_COUNT, "kda.head_dim"},
    {"linear_head_dim", AS_COUNT, "kda.head_dim"},
    {"short_conv_kernel_size", NEEDED_COUNT, "ssm.conv_kernel"},
    {"kda_lower_bound", AS_NUMBER, "kda.gate_lower_bound"},
    {"kda_safe_gate", MUST_BE, .number = true},
    {"no_kda_lora", MUST_BE, .number = true},
    {"q_lora_rank", AS_COUNT, "attention.q_lora_rank"},
    {"kv_lora_rank", NEEDED_COUNT, "attention.kv_lora_rank"},
    {"qk_rope_head_dim", NEEDED_COUNT, "rope.dimension_count"},
    {"v_head_dim", NEEDED_COUNT, "attention.value_length_mla"},
    {"rope_interleave", MUST_BE, .number = true},
    {"first_k_dense_replace", AS_COUNT, "leading_dense_block_count"},
    {"num_experts", NEEDED_COUNT, "expert_count"},
    {"num_experts_per_tok", NEEDED_COUNT, "expert_used_count"},
    {"num_experts_per_token", AS_COUNT, "expert_used_count"},
    {"n_group", AS_COUNT, "expert_group_count"},
    {"num_expert_group", AS_COUNT, "expert_group_count"},
    {"topk_group", AS_COUNT, "expert_group_used_count"},
    {"norm_topk_prob", AS_FLAG, "expert_weights_norm"},
    {"moe_renormalize", AS_FLAG, "expert_weights_norm"},
    {"routed_scaling_factor", AS_NUMBER, "expert_weights_scale"},
    {"moe_intermediate_size", NEEDED_COUNT, "expert_feed_forward_length"},
    {"moe_shared_expert_intermediate_size", AS_COUNT, "expert_shared_feed_forward_length"},
    {"num_shared_experts", AS_COUNT, "expert_shared_count"},
    {"num_shared_experts", DEFAULTS_TO, .number = 1},
    {"rope_theta", DEFAULTS_TO, .number = 6e6},
    {0},
};

static void import_limits(importer *in, const char *name, const char *key) {
    const json *list = config_member(in, name);
    float *limits = list ? set_array(in, key, META_F32, in->layer_count) : NULL;
    for (int i = 0; limits && i < in->layer_count; i++)
        limits[i] = (float)json_as_number(in, json_at(list, (size_t)i), name, 0);
}

static void import_keys(importer *in) {
    const int latent = MIN(imported_count(in, "attention.kv_lora_rank"), MAX_WIDTH);
    const int plain = config_count(in, "qk_nope_head_dim", 0);
    const int turned = imported_count(in, "rope.dimension_count");
    set_count(in, "attention.key_length", latent + turned);
    set_count(in, "attention.key_length_mla", MIN(plain, MAX_WIDTH) + turned);

    if (json_number(config_rope_member(in, "mscale_all_dim"), 0) != 0)
        import_fail(in, STOKER_UNSUPPORTED, "mscale_all_dim in config.json is not supported for %s",
                    in->architecture);

    const bool is_softmax = slice_is(json_slice(config_member(in, "score_function")), "softmax");
    set_count(in, "expert_gating_func", is_softmax ? GATING_SOFTMAX : GATING_SIGMOID);
    import_limits(in, "expert_swiglu_limit_list", "swiglu_clamp_exp");
    import_limits(in, "share_expert_swiglu_limit_list", "swiglu_clamp_shexp");

    /* Without a list of types, the layers after the last whole group attend too. */
    const int group = MAX(config_count(in, "layer_group_size", 1), 1);
    const int grouped =
        in->layer_count - (config_member(in, "layer_types") ? 0 : in->layer_count % group);
    const bool *recurrent = layers_of_type(in, "linear_attention", group);
    int32_t *kv_heads = set_array(in, "attention.head_count_kv", META_I32, in->layer_count);
    for (int i = 0; recurrent && kv_heads && i < in->layer_count; i++)
        kv_heads[i] = !recurrent[i] || i >= grouped;
}

static void keep_kernel(importer *in, tensor *changed) {
    as_kernel(in, changed);
    changed->dims = 3;
    changed->shape[2] *= changed->shape[1];
    changed->shape[1] = 1;
}

static void as_rates(importer *in, tensor *changed) {
    float *rates = own_weights(in, changed);
    const int64_t count = changed->shape[0] * tensor_row_count(changed);
    for (int64_t i = 0; rates && i < count; i++)
        rates[i] = expf(rates[i]);
    *changed = (tensor){changed->name, TYPE_F32, 2, {1, count}, .data = (const uint8_t *)rates};
}

/* Both kinds of layer have a g_proj; attention's has one row for each head. */
static void name_gate(importer *in, tensor *changed) {
    if (changed->shape[1] == in->heads)
        changed->name = arena_printf(&in->file->memory, "blk.%d.attn_gate.weight", in->layer);
}

/* For each head, kv_b_proj has the rows of its key and then those of its value. */
static void split_heads(importer *in, tensor *changed, bool keys) {
    const int value_rows = imported_count(in, "attention.value_length_mla");
    const int key_rows =
        imported_count(in, "attention.key_length_mla") - imported_count(in, "rope.dimension_count");
    const int rows = keys ? key_rows : value_rows;
    const int64_t period = (int64_t)key_rows + value_rows;
    if (changed->dims != 2 || changed->shape[1] != in->heads * period || key_rows == 0) {
        import_fail(in, STOKER_INVALID, "the tensor %s does not suit the heads of config.json",
                    changed->name);
        return;
    }
    select_outputs(in, changed,
                   (selection){new_order(in, keys ? 0 : key_rows, rows), rows, period, 1});
    changed->dims = 3;
    changed->shape[1] = rows;
    changed->shape[2] = in->heads;
}

static void keep_keys(importer *in, tensor *changed) {
    split_heads(in, changed, true);
    tensor_transpose(&in->file->memory, changed);
}

static void keep_values(importer *in, tensor *changed) {
    split_heads(in, changed, false);
}

static const tensor_rule tensor_rules[] = {
    {"word_embeddings", "token_embd"},
    {"attention.q_proj", "attn_q"},
    {"attention.k_proj", "attn_k"},
    {"attention.v_proj", "attn_v"},
    {"attention.q_conv1d", "ssm_conv1d_q", keep_kernel},
    {"attention.k_conv1d", "ssm_conv1d_k", keep_kernel},
    {"attention.v_conv1d", "ssm_conv1d_v", keep_kernel},
    {"attention.f_proj", "ssm_f_a"},
    {"attention.b_proj", "ssm_beta"},
    {"attention.g_proj", "ssm_g_a", name_gate},
    {"attention.A_log", "ssm_a", as_rates},
    {"attention.dt_bias", "ssm_dt.bias"},
    {"attention.o_norm", "ssm_norm"},
    {"attention.o_proj", "attn_output"},
    {"attention.q_a_proj", "attn_q_a"},
    {"attention.q_a_layernorm", "attn_q_a_norm"},
    {"attention.q_b_proj", "attn_q_b"},
    {"attention.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"attention.kv_a_layernorm", "attn_kv_a_norm"},
    {"attention.kv_b_proj", "attn_k_b", keep_keys},
    {"attention.kv_b_proj", "attn_v_b", keep_values},
    {"attention.dense", "attn_output"},
    {"mlp.gate.expert_bias", "exp_probs_b.bias"},
    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
    {0},
};

const family bailingmoe3_family = {
    .name = "bailingmoe3",
    .build = build,
    .checkpoint = {.classes = {"BailingMoeV3ForCausalLM", "BailingHybridForCausalLM"},
                   .config = config_rules,
                   .import_keys = import_keys,
                   .tensors = tensor_rules},
};
