/* Hunyuan's dense models: each head of q and k is normed after RoPE. */
#include "families/definition.h"

static void build(builder *b) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){0});
    key_integer(b, "expert_count", 0, 1, 0); /* some files call the feed-forward one expert */
    while (next_layer(b)) {
        attention_op attention = begin_attention(b, x, 0);
        attention.rope = rotation;
        add_qk_norms(b, &attention);
        attention.norm_after_rope = true;
        x = end_attention(b, attention, x);
        x = feed_forward(b, x, "ffn_norm");
    }
    emit_logits(b, x, "output_norm", 1);
}

static const config_rule config_rules[] = {
    {"rms_norm_eps", DEFAULTS_TO, .number = 1e-5},
    {"use_cla", MUST_BE, .number = false},
    {"use_rotary_pos_emb", MUST_BE, .number = true},
    {0},
};

static const tensor_rule tensor_rules[] = {
    {"self_attn.query_layernorm", "attn_q_norm"},
    {"self_attn.key_layernorm", "attn_k_norm"},
    {0},
};

const family hunyuan_dense_family = {
    .name = "hunyuan-dense",
    .build = build,
    .checkpoint = {.classes = {"HunYuanDenseV1ForCausalLM"},
                   .config = config_rules,
                   .tensors = tensor_rules},
};
