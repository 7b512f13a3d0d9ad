/* Qwen3.5 and Qwen3.6, dense or with experts: three gated delta nets to each gated attention. */
#include "families/definition.h"
#include "families/prediction.h"

#include <math.h>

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

static void build_predictor(builder *b) {
    const rope rotation = read_rope(b, (rope_options){0});
    value x = attention_layer(b, begin_prediction(b), rotation);
    x = has_tensor(b, "ffn_gate_inp.weight") ? experts_layer(b, x)
                                             : feed_forward(b, x, "post_attention_norm");
    end_prediction(b, x);
}

static const config_rule config_rules[] = {
    {"linear_conv_kernel_dim", NEEDED_COUNT, "ssm.conv_kernel"},
    {"linear_key_head_dim", NEEDED_COUNT, "ssm.state_size"},
    {"linear_num_key_heads", NEEDED_COUNT, "ssm.group_count"},
    {"linear_num_value_heads", NEEDED_COUNT, "ssm.time_step_rank"},
    {"full_attention_interval", AS_COUNT, "full_attention_interval"},
    {"num_experts", AS_COUNT, "expert_count"},
    {"num_experts_per_tok", AS_COUNT, "expert_used_count"},
    {"moe_intermediate_size", AS_COUNT, "expert_feed_forward_length"},
    {"shared_expert_intermediate_size", AS_COUNT, "expert_shared_feed_forward_length"},
    {"head_dim", DEFAULTS_TO, .number = 256},
    {"partial_rotary_factor", DEFAULTS_TO, .number = 0.25},
    {0},
};

static void import_keys(importer *in) {
    const int heads = imported_count(in, "ssm.time_step_rank");
    const int size = config_count(in, "linear_value_head_dim", 0);
    if (heads > MAX_HEADS || heads % imported_count(in, "ssm.group_count") != 0 || size < 1 ||
        MAX(size, imported_count(in, "ssm.state_size")) > MAX_HEAD_SIZE) {
        import_fail(in, STOKER_INVALID,
                    "the linear_* members of config.json describe impossible heads");
        return;
    }
    set_count(in, "ssm.inner_size", heads * size);
    const bool *recurrent =
        layers_of_type(in, "linear_attention", config_count(in, "full_attention_interval", 4));
    bool *flags = set_array(in, "attention.recurrent_layers", META_BOOL, in->layer_count);
    if (recurrent && flags)
        memcpy(flags, recurrent, (size_t)in->layer_count);

    /* How image positions share the pairs. Text does not need it, but llama.cpp does. */
    static const int32_t usual_sections[] = {11, 11, 10};
    const json *given = config_rope_member(in, "mrope_section");
    int32_t *sections = set_array(in, "rope.dimension_sections", META_I32, 4);
    for (size_t i = 0; sections && i < COUNT_OF(usual_sections); i++)
        sections[i] = json_as_count(in, json_at(given, i), "mrope_section", usual_sections[i]);
}

/* The checkpoint keeps the value heads of one key head together, where GGUF deals them out in
 * turn. Each has `size` rows or columns, and `skipped` others come first. */
static selection dealt_heads(importer *in, int skipped, int size) {
    const int key_heads = imported_count(in, "ssm.group_count");
    const int heads = imported_count(in, "ssm.time_step_rank");
    const int count = skipped + heads * size;
    int32_t *order = new_order(in, 0, count);
    for (int i = 0; order && i < heads * size; i++) {
        const int head = i / size % key_heads * (heads / key_heads) + i / size / key_heads;
        order[skipped + i] = skipped + head * size + i % size;
    }
    return (selection){order, count, count, 1};
}

static int value_size(importer *in) {
    return config_count(in, "linear_value_head_dim", 0);
}

static void deal_heads(importer *in, tensor *changed) {
    select_outputs(in, changed, dealt_heads(in, 0, 1));
}

static void deal_values(importer *in, tensor *changed) {
    select_outputs(in, changed, dealt_heads(in, 0, value_size(in)));
}

static void deal_qkv(importer *in, tensor *changed) {
    const int keys = imported_count(in, "ssm.group_count") * imported_count(in, "ssm.state_size");
    select_outputs(in, changed, dealt_heads(in, 2 * keys, value_size(in)));
}

static void deal_kernel(importer *in, tensor *changed) {
    as_kernel(in, changed);
    deal_qkv(in, changed);
}

static void deal_columns(importer *in, tensor *changed) {
    selection kept = dealt_heads(in, 0, 1);
    kept.unit = value_size(in);
    if (kept.count > imported_count(in, "ssm.group_count")) /* else there is nothing to copy for */
        select_columns(in, changed, kept);
}

static void deal_rates(importer *in, tensor *changed) {
    deal_heads(in, changed);
    float *rates = own_weights(in, changed);
    for (int64_t i = 0; rates && i < changed->shape[0]; i++)
        rates[i] = -expf(rates[i]);
}

static const tensor_rule tensor_rules[] = {
    {"norm", "output_norm", add_one},
    {"input_layernorm", "attn_norm", add_one},
    {"self_attn.q_norm", "attn_q_norm", add_one},
    {"self_attn.k_norm", "attn_k_norm", add_one},
    {"post_attention_layernorm", "post_attention_norm", add_one},
    {"linear_attn.in_proj_qkv", "attn_qkv", deal_qkv},
    {"linear_attn.in_proj_z", "attn_gate", deal_values},
    {"linear_attn.in_proj_b", "ssm_beta", deal_heads},
    {"linear_attn.in_proj_a", "ssm_alpha", deal_heads},
    {"linear_attn.conv1d", "ssm_conv1d", deal_kernel},
    {"linear_attn.A_log", "ssm_a", deal_rates},
    {"linear_attn.dt_bias", "ssm_dt.bias", deal_heads},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out", deal_columns},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {0},
};

const family qwen35_family = {
    .name = "qwen35",
    .build = build_dense,
    .build_predictor = build_predictor,
    .checkpoint = {.classes = {"Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"},
                   .config = config_rules,
                   .import_keys = import_keys,
                   .tensors = tensor_rules},
};

const family qwen35moe_family = {
    .name = "qwen35moe",
    .build = build_experts,
    .build_predictor = build_predictor,
    .checkpoint = {.classes = {"Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"},
                   .config = config_rules,
                   .import_keys = import_keys,
                   .tensors = tensor_rules},
};
