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

static const config_rule config_rules[] = {
    {"num_local_experts", AS_COUNT, "expert_count"},
    {"num_experts_per_tok", AS_COUNT, "expert_used_count"},
    {0},
};

static void import_keys(importer *in) {
    if (strcmp(in->class_name, "LlamaForCausalLM") != 0)
        import_window(in, 0);
}

static const tensor_rule tensor_rules[] = {
    {"self_attn.q_proj", "attn_q", pair_rotary_rows},
    {"self_attn.k_proj", "attn_k", pair_rotary_rows},
    {"block_sparse_moe.gate", "ffn_gate_inp"},
    {"block_sparse_moe.experts.#.w1", "ffn_gate_exps"},
    {"block_sparse_moe.experts.#.w2", "ffn_down_exps"},
    {"block_sparse_moe.experts.#.w3", "ffn_up_exps"},
    {0},
};

const family llama_family = {
    .name = "llama",
    .build = build,
    .checkpoint = {.classes = {"LlamaForCausalLM", "MistralForCausalLM", "MixtralForCausalLM",
                               "MinistralForCausalLM"},
                   .config = config_rules,
                   .import_keys = import_keys,
                   .tensors = tensor_rules},
};
