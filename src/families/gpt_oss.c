/* gpt-oss: a window in every other layer, attention sinks, and experts with a clamped gate. */
#include "families/definition.h"

enum { WINDOW_PERIOD = 2, GATE_LIMIT = 7 };

static void build(builder *b) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){.exact_yarn_limits = true});
    key_integer(b, "attention.sliding_window", 1, MAX_CONTEXT, REQUIRED);
    while (next_layer(b)) {
        attention_op attention = begin_attention(b, x, read_window(b, WINDOW_PERIOD));
        attention.rope = rotation;
        attention.sinks = read_floats(b, "attn_sinks.weight", attention.heads, 1);
        x = end_attention(b, attention, x);
        const float limit = (float)key_number(b, "swiglu_clamp_exp", 0, 1e6, GATE_LIMIT);
        x = mix_experts(b, x, "post_attention_norm",
                        (activation){ACTIVATION_SWISH_PLUS_ONE, limit});
    }
    emit_logits(b, x, "output_norm", 1);
}

const family gpt_oss_family = {.name = "gpt-oss", .build = build};
