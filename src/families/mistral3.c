/* Ministral 3 and Mistral Small 3: Llama whose queries grow past the original context. */
#include "families/definition.h"

static void build(builder *b) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){.adjacent = true});
    const float growth = (float)key_number(b, "attention.temperature_scale", 0, 100, 0);
    const int period = key_integer(b, "rope.scaling.original_context_length", 1, MAX_CONTEXT,
                                   b->graph->trained_context);
    while (next_layer(b)) {
        attention_op attention = begin_attention(b, x, read_window(b, 0));
        attention.rope = rotation;
        attention.query_growth = growth;
        attention.query_growth_period = growth > 0 ? period : 0;
        x = end_attention(b, attention, x);
        x = feed_forward(b, x, "ffn_norm");
    }
    emit_logits(b, x, "output_norm", 1);
}

static void import_keys(importer *in) {
    import_window(in, 0);
}

static const tensor_rule tensor_rules[] = {
    {"self_attn.q_proj", "attn_q", pair_rotary_rows},
    {"self_attn.k_proj", "attn_k", pair_rotary_rows},
    {0},
};

const family mistral3_family = {
    .name = "mistral3",
    .build = build,
    .checkpoint = {.classes = {"Mistral3ForConditionalGeneration", "Ministral3ForCausalLM"},
                   .import_keys = import_keys,
                   .tensors = tensor_rules},
};
