/* MiniCPM 1 to 4: Llama with scales on the embedding, the branches and the logits. */
#include "families/definition.h"

#include <math.h>

/* The makers' constants, for early files that lack the keys. */
static const double EMBEDDING_SCALE = 12, DEPTH_SCALE = 1.4, BASE_WIDTH = 256;

static float read_scale(builder *b, const char *key, double fallback) {
    return (float)key_number(b, key, 1e-6, 1e6, fallback);
}

static value add_branch(builder *b, value x, value branch, const char *name) {
    const float scale = read_scale(b, "residual_scale", DEPTH_SCALE / sqrt(b->layer_count));
    const matrix weights = read_matrix(b, name, branch.width, b->width);
    return project(b, branch, NO_NORM, scale_matrix(b, weights, scale), x);
}

static void build(builder *b) {
    value x = embed_tokens(b, read_scale(b, "embedding_scale", EMBEDDING_SCALE));
    const rope rotation = read_rope(b, (rope_options){.adjacent = true});
    while (next_layer(b)) {
        attention_op attention = begin_attention(b, x, 0);
        attention.rope = rotation;
        x = add_branch(b, x, graph_attention(b->graph, attention), "attn_output");
        const value hidden = gated_hidden(b, x, read_norm(b, "ffn_norm", b->width), SILU);
        x = add_branch(b, x, hidden, "ffn_down");
    }
    emit_logits(b, x, "output_norm", 1 / read_scale(b, "logit_scale", b->width / BASE_WIDTH));
}

static void import_keys(importer *in) {
    set_number(in, "embedding_scale", config_number(in, "scale_emb", 1));
    set_number(in, "residual_scale", config_number(in, "scale_depth", 1) / sqrt(in->layer_count));
    set_number(in, "logit_scale", in->width / fmax(config_number(in, "dim_model_base", 1), 1));
    if (config_member(in, "sparse_config"))
        import_fail(in, STOKER_UNSUPPORTED, "sparse_config in config.json is not supported");
}

static const tensor_rule tensor_rules[] = {
    {"self_attn.q_proj", "attn_q", pair_rotary_rows},
    {"self_attn.k_proj", "attn_k", pair_rotary_rows},
    {0},
};

const family minicpm_family = {
    .name = "minicpm",
    .build = build,
    .checkpoint = {.classes = {"MiniCPMForCausalLM"},
                   .import_keys = import_keys,
                   .tensors = tensor_rules},
};
