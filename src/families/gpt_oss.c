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
        x = mix_experts(b, x, "post_attention_norm",
                        (activation){ACTIVATION_SWISH_PLUS_ONE, GATE_LIMIT});
    }
    emit_logits(b, x, "output_norm", 1);
}

static const config_rule config_rules[] = {
    {"num_local_experts", NEEDED_COUNT, "expert_count"},
    {"num_experts_per_tok", NEEDED_COUNT, "expert_used_count"},
    {"intermediate_size", NEEDED_COUNT, "expert_feed_forward_length"},
    {"head_dim", DEFAULTS_TO, .number = 64},
    {"rms_norm_eps", DEFAULTS_TO, .number = 1e-5},
    {"rope_theta", DEFAULTS_TO, .number = 150000},
    {"swiglu_alpha", MUST_BE, .number = 1.702},
    {"swiglu_limit", MUST_BE, .number = GATE_LIMIT},
    {0},
};

static void import_keys(importer *in) {
    import_window(in, WINDOW_PERIOD);
}

/* Gate and up alternate. Matrices are stored transposed, unless they are in blocks. */
static void transpose(importer *in, tensor *changed) {
    tensor_transpose(&in->file->memory, changed);
}

static void keep_alternate(importer *in, tensor *changed, int first) {
    const selection kept = {new_order(in, first, 1), 1, 2, 1};
    if (changed->dims < 3) {
        select_columns(in, changed, kept); /* a bias */
        return;
    }
    if (!slice_ends_with(slice_of(changed->name), SLICE("_blocks")))
        transpose(in, changed);
    select_outputs(in, changed, kept);
}

static void keep_gate(importer *in, tensor *changed) {
    keep_alternate(in, changed, 0);
}

static void keep_up(importer *in, tensor *changed) {
    keep_alternate(in, changed, 1);
}

static const tensor_rule tensor_rules[] = {
    {"self_attn.sinks", "attn_sinks.weight"},
    {"post_attention_layernorm", "post_attention_norm"},
    {"mlp.router", "ffn_gate_inp"},
    {"mlp.experts.gate_up_proj", "ffn_gate_exps.weight", keep_gate},
    {"mlp.experts.gate_up_proj", "ffn_up_exps.weight", keep_up},
    {"mlp.experts.gate_up_proj_blocks", "ffn_gate_exps.weight", keep_gate},
    {"mlp.experts.gate_up_proj_blocks", "ffn_up_exps.weight", keep_up},
    {"mlp.experts.gate_up_proj_bias", "ffn_gate_exps.bias", keep_gate},
    {"mlp.experts.gate_up_proj_bias", "ffn_up_exps.bias", keep_up},
    {"mlp.experts.down_proj", "ffn_down_exps.weight", transpose},
    {"mlp.experts.down_proj_blocks", "ffn_down_exps.weight"},
    {"mlp.experts.down_proj_bias", "ffn_down_exps.bias"},
    {0},
};

const family gpt_oss_family = {
    .name = "gpt-oss",
    .build = build,
    .checkpoint = {.classes = {"GptOssForCausalLM"},
                   .config = config_rules,
                   .import_keys = import_keys,
                   .tensors = tensor_rules},
};
