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

const family gemma3_family = {.name = "gemma3", .build = build};
