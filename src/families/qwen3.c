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

const family qwen3_family = {.name = "qwen3", .build = build_dense};

const family qwen3moe_family = {.name = "qwen3moe", .build = build_experts};
