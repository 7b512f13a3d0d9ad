/* Qwen3, dense or with experts: each head of q and k is normed before RoPE. */
#include "families/definition.h"

static void build_layers(builder *b, bool has_experts) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){0});
    while (next_layer(b)) {
        attention_op attention = begin_attention(b, x, read_window(b, 0));
        add_qk_norms(b, &attention);
        attention.rope = rotation;
        x = end_attention(b, attention, x);
        x = has_experts ? mix_experts(b, x, "ffn_norm", SILU) : feed_forward(b, x, "ffn_norm");
    }
    emit_logits(b, x, "output_norm", 1);
}

static void build_dense(builder *b) {
    build_layers(b, false);
}

static void build_experts(builder *b) {
    build_layers(b, true);
}

static const config_rule dense_rules[] = {
    {"head_dim", DEFAULTS_TO, .number = 128},
    {"max_window_layers", DEFAULTS_TO, .number = 28},
    {0},
};

static const config_rule expert_rules[] = {
    {"num_experts", AS_COUNT, "expert_count"},
    {"num_local_experts", AS_COUNT, "expert_count"},
    {"num_experts_per_tok", NEEDED_COUNT, "expert_used_count"},
    {"moe_intermediate_size", NEEDED_COUNT, "expert_feed_forward_length"},
    {"norm_topk_prob", AS_FLAG, "expert_weights_norm"},
    {"norm_topk_prob", DEFAULTS_TO, .number = false},
    {"decoder_sparse_step", MUST_BE, .number = 1},
    {0},
};

static void import_expert_keys(importer *in) {
    if (json_count(config_member(in, "mlp_only_layers")) > 0)
        import_fail(in, STOKER_UNSUPPORTED, "mlp_only_layers in config.json is not supported");
    if (config_number(in, "use_sliding_window", false) != 0)
        import_window(in, 0);
}

const family qwen3_family = {
    .name = "qwen3",
    .build = build_dense,
    .checkpoint = {.classes = {"Qwen3ForCausalLM"},
                   .config = dense_rules,
                   .import_keys = import_qwen_window},
};

const family qwen3moe_family = {
    .name = "qwen3moe",
    .build = build_experts,
    .checkpoint = {.classes = {"Qwen3MoeForCausalLM"},
                   .config = expert_rules,
                   .import_keys = import_expert_keys},
};
