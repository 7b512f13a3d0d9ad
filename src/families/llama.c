/* Llama, Mistral, Mixtral, MiniCPM5 and the many models with their layout. */
#include "families/definition.h"

static void build(builder *b) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){.adjacent = true});
    const bool has_experts = key_integer(b, "expert_count", 0, MAX_EXPERTS, 0) > 0;
    while (next_layer(b)) {
        attention_op attention = begin_attention(b, x, read_window(b, 0));
        attention.rope = rotation;
        x = end_attention(b, attention, x);
        x = has_experts ? mix_experts(b, x, "ffn_norm", SILU) : feed_forward(b, x, "ffn_norm");
    }
    emit_logits(b, x, "output_norm", 1);
}

const family llama_family = {.name = "llama", .build = build};
