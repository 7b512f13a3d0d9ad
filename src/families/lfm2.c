/* LFM2 and LFM2.5: gated short convolutions, with attention in a few layers. */
#include "families/definition.h"

/* x + out_proj . (after * conv(before * input)) */
static value convolution_layer(builder *b, value x) {
    const int width = b->width;
    const int taps = key_size(b, "shortconv.l_cache", MAX_TAPS, REQUIRED);
    const matrix weights = read_matrix(b, "shortconv.in_proj", width, 3 * width);
    value all;
    project_input(b, x, &weights, 1, &all);
    const value before = graph_columns(b->graph, all, 0, width);
    const value after = graph_columns(b->graph, all, width, width);
    const value input = graph_columns(b->graph, all, 2 * width, width);

    const activation product = {ACTIVATION_IDENTITY};
    const convolve_op convolution = {
        .x = graph_gate(b->graph, (gate_op){before, input, product}),
        .taps = taps,
        .weights = read_floats(b, "shortconv.conv.weight", taps, width),
    };
    const value mixed = graph_convolve(b->graph, convolution);
    const value gated = graph_gate(b->graph, (gate_op){after, mixed, product});
    return project_back(b, gated, "shortconv.out_proj", x);
}

static void build(builder *b) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){0});
    while (next_layer(b)) {
        const int window = read_window(b, 0);
        if (key_integer(b, "attention.head_count_kv", 0, MAX_HEADS, REQUIRED) == 0) {
            x = convolution_layer(b, x);
        } else {
            attention_op attention = begin_attention(b, x, window);
            add_qk_norms(b, &attention);
            attention.rope = rotation;
            x = end_attention(b, attention, x);
        }
        x = feed_forward(b, x, "ffn_norm");
    }
    emit_logits(b, x, "token_embd_norm", 1);
}

static const config_rule config_rules[] = {
    {"norm_eps", AS_NUMBER, "attention.layer_norm_rms_epsilon"},
    {"norm_eps", DEFAULTS_TO, .number = 1e-5},
    {"conv_L_cache", AS_COUNT, "shortconv.l_cache"},
    {"conv_L_cache", DEFAULTS_TO, .number = 3},
    {"conv_bias", MUST_BE, .number = false},
    {"rope_theta", DEFAULTS_TO, .number = 1e6},
    {"block_ffn_dim_multiplier", DEFAULTS_TO, .number = 1},
    {0},
};

static int feed_forward_size(importer *in) {
    const int given = config_count(in, "block_ff_dim", imported_count(in, "feed_forward_length"));
    if (config_number(in, "block_auto_adjust_ff_dim", true) == 0)
        return given;
    const int size = (int)(2 * (int64_t)given / 3);
    const double multiplier = config_number(in, "block_ffn_dim_multiplier", 0);
    const int unit = config_count(in, "block_multiple_of", 256);
    if (multiplier <= 0 || unit == 0)
        return size;
    return ROUND_UP((int)MIN(multiplier * size, MAX_WIDTH), unit);
}

static void import_keys(importer *in) {
    set_count(in, "feed_forward_length", feed_forward_size(in));
    bool *convolves = layers_of_type(in, "conv", 0);
    JSON_EACH (index,
               config_member(in, "layer_types") ? NULL : config_member(in, "full_attn_idxs")) {
        const int layer = json_as_count(in, index, "full_attn_idxs", 0);
        if (convolves && layer < in->layer_count)
            convolves[layer] = false;
    }
    const int each = config_count(in, "num_key_value_heads", in->heads);
    int32_t *kv_heads = set_array(in, "attention.head_count_kv", META_I32, in->layer_count);
    for (int i = 0; convolves && kv_heads && i < in->layer_count; i++)
        kv_heads[i] = convolves[i] ? 0 : each;
}

static const tensor_rule tensor_rules[] = {
    {"embedding_norm", "token_embd_norm"},
    {"operator_norm", "attn_norm"},
    {"conv.in_proj", "shortconv.in_proj"},
    {"conv.conv", "shortconv.conv", as_kernel},
    {"conv.out_proj", "shortconv.out_proj"},
    {"self_attn.q_layernorm", "attn_q_norm"},
    {"self_attn.k_layernorm", "attn_k_norm"},
    {"self_attn.out_proj", "attn_output"},
    {"ffn_norm", "ffn_norm"},
    {"feed_forward.w1", "ffn_gate"},
    {"feed_forward.w2", "ffn_down"},
    {"feed_forward.w3", "ffn_up"},
    {0},
};

const family lfm2_family = {
    .name = "lfm2",
    .build = build,
    .checkpoint = {.classes = {"Lfm2ForCausalLM", "LFM2ForCausalLM",
                               "Lfm2VlForConditionalGeneration"},
                   .config = config_rules,
                   .import_keys = import_keys,
                   .tensors = tensor_rules},
};
