/* Phi-3, Phi-3.5 and Phi-4: fused projections, RoPE on part of each head, and LongRoPE. */
#include "families/definition.h"

static value fused_feed_forward(builder *b, value x) {
    const norm before = read_norm(b, "ffn_norm", b->width);
    const int size = key_size(b, "feed_forward_length", MAX_WIDTH, REQUIRED);
    const matrix fused = read_matrix(b, "ffn_up", b->width, 2 * size);
    const matrix gate = slice_matrix(b, fused, 0, size, 2 * size);
    const matrix up = slice_matrix(b, fused, size, size, 2 * size);
    return project_back(b, gated_product(b, x, before, gate, up, SILU), "ffn_down", x);
}

static void build(builder *b) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){0});
    while (next_layer(b)) {
        attention_op attention = begin_attention(b, x, read_window(b, 0));
        attention.rope = rotation;
        x = end_attention(b, attention, x);
        x = fused_feed_forward(b, x);
    }
    emit_logits(b, x, "output_norm", 1);
}

static const config_rule config_rules[] = {
    {"original_max_position_embeddings", AS_COUNT, "rope.scaling.original_context_length"},
    {"sliding_window", AS_COUNT, "attention.sliding_window"},
    {"rms_norm_eps", DEFAULTS_TO, .number = 1e-5},
    {0},
};

static const tensor_rule tensor_rules[] = {
    {"self_attn.qkv_proj", "attn_qkv"},
    {"mlp.gate_up_proj", "ffn_up"},
    {0},
};

const family phi3_family = {
    .name = "phi3",
    .build = build,
    .checkpoint = {.classes = {"Phi3ForCausalLM", "Phi4ForCausalLMV"},
                   .config = config_rules,
                   .tensors = tensor_rules},
};
