#include "families/prediction.h"

#include "families/blocks.h"

/* The whole output matrix would cost several times the block itself, in time and in memory.
 * Vocabularies list their common tokens first, and a token that is never guessed is only slower. */
enum { PREDICTED_TOKENS = 65536 };

static value add_relay_node(builder *b, node added) {
    graph *model = b->graph;
    added.layer = model->layer;
    model->relay_width = b->width;
    if (!builder_failed(b) && !ARRAY_PUSH(&model->nodes, added))
        graph_fail(model, STOKER_NO_MEMORY, "out of memory");
    return builder_failed(b) ? NO_VALUE : (value){(int)model->nodes.count - 1, 0, added.width};
}

void send_hidden(builder *b, value x, norm last, bool output_rows_only) {
    const value hidden = graph_norm(b->graph, (norm_op){.x = x, .norm = last});
    add_relay_node(b, (node){OP_SEND, .output_rows_only = output_rows_only, .relay = {hidden}});
}

/* No operation puts two values side by side. But a matrix over both is the sum of two, which are
 * the even and the odd rows of the same bytes, seen as rows of half the length. */
static void split_columns(builder *b, matrix whole, matrix halves[2]) {
    tensor *folded = ARENA_NEW(&b->graph->memory, tensor, 1);
    if (!folded)
        graph_fail(b->graph, STOKER_NO_MEMORY, "out of memory");
    else if (whole.source && (whole.source->locate_row ||
                              b->width % type_traits_of(whole.source->type)->block_weights))
        graph_fail(b->graph, STOKER_UNSUPPORTED, "the rows of %s cannot be halved",
                   whole.source->name);
    if (builder_failed(b) || !folded || !whole.source)
        return;
    *folded = *whole.source;
    folded->shape[0] /= 2;
    folded->shape[1] *= 2;
    folded->row_bytes /= 2;
    for (int i = 0; i < 2; i++) {
        halves[i] = matrix_slice(matrix_of(folded), i, 1, 2);
        halves[i].scales = whole.scales;
    }
    halves[0].bias = whole.bias;
}

value begin_prediction(builder *b) {
    const value hidden = add_relay_node(b, (node){OP_RECEIVE, .width = b->width});
    value token = embed_tokens(b, 1);
    b->graph->layer_count = 1;
    b->layer = b->layer_count;
    if (has_tensor(b, "nextn.embed_tokens.weight")) {
        b->graph->nodes.count -= !builder_failed(b);
        token = embed_from(b, "nextn.embed_tokens", b->width, 1);
    }
    matrix halves[2] = {0};
    split_columns(b, read_matrix(b, "nextn.eh_proj", 2 * b->width, b->width), halves);
    const value from_token =
        project(b, token, read_norm(b, "nextn.enorm", b->width), halves[0], NO_VALUE);
    return project(b, hidden, read_norm(b, "nextn.hnorm", b->width), halves[1], from_token);
}

void end_prediction(builder *b, value x) {
    const int block = b->layer, vocabulary = b->graph->vocabulary;
    const bool own_norm = has_tensor(b, "nextn.shared_head_norm.weight");
    const bool own_output = has_tensor(b, "nextn.shared_head_head.weight");
    b->layer = own_norm ? block : NO_LAYER;
    const norm last = read_norm(b, own_norm ? "nextn.shared_head_norm" : "output_norm", b->width);
    b->layer = own_output ? block : NO_LAYER;
    const char *shared = has_tensor(b, "output.weight") ? "output" : "token_embd";
    const matrix output =
        read_matrix(b, own_output ? "nextn.shared_head_head" : shared, b->width, vocabulary);
    send_hidden(b, x, last, true);
    project(b, x, last, slice_matrix(b, output, 0, MIN(vocabulary, PREDICTED_TOKENS), vocabulary),
            NO_VALUE);
}
