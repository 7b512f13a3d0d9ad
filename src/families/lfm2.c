/* LFM2 and LFM2.5: gated short convolutions, with attention in a few layers. */
#include "families/definition.h"

/* x + out_proj . (after * conv(before * input)) */
static value convolution_layer(builder *b, value x) {
    const int width = b->width;
    const int taps = key_size(b, "shortconv.l_cache", MAX_TAPS, REQUIRED);
    const matrix weights = read_matrix(b, "shortconv.in_proj", width, 3 * width);
    value all;
    project_input(b, x, &weights, 1, &all);
    const value before = graph_columns(b->graph, all, 0, width);
    const value after = graph_columns(b->graph, all, width, width);
    const value input = graph_columns(b->graph, all, 2 * width, width);

    const activation product = {ACTIVATION_IDENTITY};
    const convolve_op convolution = {
        .x = graph_gate(b->graph, (gate_op){before, input, product}),
        .taps = taps,
        .weights = read_floats(b, "shortconv.conv.weight", taps, width),
    };
    const value mixed = graph_convolve(b->graph, convolution);
    const value gated = graph_gate(b->graph, (gate_op){after, mixed, product});
    return project_back(b, gated, "shortconv.out_proj", x);
}

static void build(builder *b) {
    value x = embed_tokens(b, 1);
    const rope rotation = read_rope(b, (rope_options){0});
    while (next_layer(b)) {
        const int window = read_window(b, 0);
        if (key_integer(b, "attention.head_count_kv", 0, MAX_HEADS, REQUIRED) == 0) {
            x = convolution_layer(b, x);
        } else {
            attention_op attention = begin_attention(b, x, window);
            add_qk_norms(b, &attention);
            attention.rope = rotation;
            x = end_attention(b, attention, x);
        }
        x = feed_forward(b, x, "ffn_norm");
    }
    emit_logits(b, x, "token_embd_norm", 1);
}

const family lfm2_family = {.name = "lfm2", .build = build};
