/* Qwen2 and Qwen2.5: Llama with biases on q, k and v, and RoPE on the halves of each head. */
#include "families/definition.h"

static void build(builder *b) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){0});
    while (next_layer(b)) {
        attention_op attention = begin_attention(b, x, read_window(b, 0));
        attention.rope = rotation;
        x = end_attention(b, attention, x);
        x = feed_forward(b, x, "ffn_norm");
    }
    emit_logits(b, x, "output_norm", 1);
}

static const config_rule config_rules[] = {
    {"max_window_layers", DEFAULTS_TO, .number = 28},
    {0},
};

const family qwen2_family = {
    .name = "qwen2",
    .build = build,
    .checkpoint = {.classes = {"Qwen2ForCausalLM"},
                   .config = config_rules,
                   .import_keys = import_qwen_window},
};
