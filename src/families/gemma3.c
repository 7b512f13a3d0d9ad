/* Gemma 3: norms on both sides of each branch, and five windowed layers to each full one. */
#include "families/definition.h"

#include <math.h>

enum { WINDOW_PERIOD = 6, LAYERS_OF_27B = 62 };

static void build(builder *b) {
    value x = embed_tokens(b, sqrtf((float)b->width));
    const rope global = read_rope(b, (rope_options){0});
    const rope local = read_local_rope(b, read_head_size(b));
    const bool has_window = key_integer(b, "attention.sliding_window", 0, MAX_CONTEXT, 0) > 0;
    while (next_layer(b)) {
        attention_op attention = begin_attention(b, x, read_window(b, WINDOW_PERIOD));
        add_qk_norms(b, &attention);
        attention.rope = has_window && layer_is_local(b, WINDOW_PERIOD) ? local : global;
        /* The 27B model scales scores by its own number, which its GGUF files do not record. */
        if (b->layer_count == LAYERS_OF_27B && !has_key(b, "attention.scale"))
            attention.scale = sqrtf((float)attention.heads / (float)b->width);
        x = add_normed(b, end_attention(b, attention, NO_VALUE), "post_attention_norm", x);

        const value hidden = gated_hidden(b, x, read_norm(b, "ffn_norm", b->width), GELU);
        x = add_normed(b, project_back(b, hidden, "ffn_down", NO_VALUE), "post_ffw_norm", x);
    }
    emit_logits(b, x, "output_norm", 1);
}

/* Google's files with a vision tower leave out all that equals the class's default. */
static const config_rule config_rules[] = {
    {"max_position_embeddings", DEFAULTS_TO, .number = 131072},
    {"num_attention_heads", DEFAULTS_TO, .number = 8},
    {"num_key_value_heads", DEFAULTS_TO, .number = 4},
    {"head_dim", DEFAULTS_TO, .number = 256},
    {"sliding_window", DEFAULTS_TO, .number = 4096},
    {"rope_theta", DEFAULTS_TO, .number = 1e6},
    {"rope_local_base_freq", DEFAULTS_TO, .number = 1e4},
    {0},
};

static void import_keys(importer *in) {
    import_window(in, config_count(in, "sliding_window_pattern", WINDOW_PERIOD));
    set_number(in, "attention.scale", 1 / sqrt(config_number(in, "query_pre_attn_scalar", 256)));
}

static const tensor_rule tensor_rules[] = {
    {"norm", "output_norm", add_one},
    {"input_layernorm", "attn_norm", add_one},
    {"self_attn.q_norm", "attn_q_norm", add_one},
    {"self_attn.k_norm", "attn_k_norm", add_one},
    {"post_attention_layernorm", "post_attention_norm", add_one},
    {"pre_feedforward_layernorm", "ffn_norm", add_one},
    {"post_feedforward_layernorm", "post_ffw_norm", add_one},
    {0},
};

const family gemma3_family = {
    .name = "gemma3",
    .build = build,
    .checkpoint = {.classes = {"Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"},
                   .activation = "gelu_pytorch_tanh",
                   .config = config_rules,
                   .import_keys = import_keys,
                   .tensors = tensor_rules},
};
