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

const family minicpm_family = {.name = "minicpm", .build = build};
