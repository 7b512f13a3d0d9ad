/* Gemma 4: Gemma 3 with two head sizes and, by model, values taken from the keys, experts beside
 * the feed-forward, an embedding for each layer, and last layers that borrow a cache. */
#include "families/definition.h"

#include <math.h>

enum { WINDOW_PERIOD = 6, NO_CACHE = -1 };

/* What the windowed layers, or the full ones, have in common. */
typedef struct layer_kind {
    const char *key_length, *value_length; /* the names of the keys */
    rope rotation;
    int latest_cache;
} layer_kind;

static attention_op begin_own_attention(builder *b, value x, head_shape shape) {
    const int query_rows = shape.heads * shape.size, kv_rows = shape.kv_heads * shape.size;
    matrix weights[3];
    value qkv[3];
    if (has_tensor(b, "attn_v.weight") || has_tensor(b, "attn_qkv.weight") ||
        layer_is_local(b, WINDOW_PERIOD)) {
        read_qkv(b, query_rows, kv_rows, weights);
        project_input(b, x, weights, 3, qkv);
    } else {
        weights[0] = read_matrix(b, "attn_q", b->width, query_rows);
        weights[1] = read_matrix(b, "attn_k", b->width, kv_rows);
        project_input(b, x, weights, 2, qkv);
        qkv[2] = qkv[1];
    }
    attention_op attention = attention_over(b, shape, qkv, read_window(b, WINDOW_PERIOD));
    add_qk_norms(b, &attention);
    attention.v_norm = (norm){.width = shape.size, .epsilon = b->epsilon};
    return attention;
}

static attention_op begin_borrowing_attention(builder *b, value x, head_shape shape, int cache) {
    if (cache == NO_CACHE)
        key_fault(b, "attention.shared_kv_layers", "leaves layer %d no cache to borrow", b->layer);
    const matrix weights = read_matrix(b, "attn_q", b->width, shape.heads * shape.size);
    attention_op attention = {.cache = cache, .heads = shape.heads};
    project_input(b, x, &weights, 1, &attention.q);
    attention.q_norm = read_norm(b, "attn_q_norm", shape.size);
    skip_tensor(b, "attn_k.weight");
    skip_tensor(b, "attn_v.weight");
    skip_tensor(b, "attn_k_norm.weight");
    return attention;
}

static value attention_branch(builder *b, value x, layer_kind *kind) {
    const int borrowing = key_integer(b, "attention.shared_kv_layers", 0, b->layer_count, 0);
    const head_shape shape = read_heads_from(b, kind->key_length, kind->value_length);
    attention_op attention = b->layer < b->layer_count - borrowing
                                 ? begin_own_attention(b, x, shape)
                                 : begin_borrowing_attention(b, x, shape, kind->latest_cache);
    kind->latest_cache = attention.cache;
    attention.rope = kind->rotation;
    attention.scale = 1;
    return end_attention(b, attention, NO_VALUE);
}

static value experts_branch(builder *b, value x) {
    experts_op experts = read_experts(b, x, read_norm(b, "pre_ffw_norm_2", b->width), GELU);
    /* Unlike any other ".scale", the router's is the weight of its norm. */
    const norm before = {b->width, b->epsilon, read_floats(b, "ffn_gate_inp.scale", b->width, 1)};
    const matrix router = read_weights(b, "ffn_gate_inp", b->width, experts.gate.count, 1);
    const matrix scaled = scale_matrix(b, router, 1 / sqrtf((float)b->width));
    experts.logits = project(b, x, before, scaled, NO_VALUE);
    return graph_experts(b->graph, experts);
}

static value feed_forward_branch(builder *b, value x) {
    const value hidden = gated_hidden(b, x, read_norm(b, "ffn_norm", b->width), GELU);
    const value dense = project_back(b, hidden, "ffn_down", NO_VALUE);
    if (key_integer(b, "expert_count", 0, MAX_EXPERTS, 0) == 0)
        return dense;
    const value normed = add_normed(b, dense, "post_ffw_norm_1", NO_VALUE);
    return add_normed(b, experts_branch(b, x), "post_ffw_norm_2", normed);
}

/* [layers * size]: the mean of a second embedding and a projection of the first. */
static value embed_for_layers(builder *b, value x) {
    const int size = key_size(b, "embedding_length_per_layer_input", MAX_HEAD_SIZE, REQUIRED);
    const int width = size * b->layer_count;
    const matrix weights = read_matrix(b, "per_layer_model_proj", b->width, width);
    norm_op sum = {.norm = read_norm(b, "per_layer_proj_norm", size), .scale = (float)M_SQRT1_2};
    sum.x = project(b, x, NO_NORM, scale_matrix(b, weights, 1 / sqrtf((float)b->width)), NO_VALUE);
    sum.residual = embed_from(b, "per_layer_token_embd", width, sqrtf((float)size));
    return graph_norm(b->graph, sum);
}

static value layer_embedding_branch(builder *b, value x, value embeddings) {
    const int size = embeddings.width / b->layer_count;
    const value own = graph_columns(b->graph, embeddings, b->layer * size, size);
    const value gate = project(b, x, NO_NORM, read_matrix(b, "inp_gate", b->width, size), NO_VALUE);
    return project_back(b, graph_gate(b->graph, (gate_op){gate, own, GELU}), "proj", NO_VALUE);
}

/* The last branch of a layer also applies the layer's scale. */
static value end_layer(builder *b, value branch, const char *norm_name, value x) {
    const char *const name = "layer_output_scale.weight";
    const float *scale = has_tensor(b, name) ? read_floats(b, name, 1, 1) : NULL;
    if (scale && *scale == 0)
        graph_fail(b->graph, STOKER_INVALID, "the tensor blk.%d.%s is zero", b->layer, name);
    const norm_op sum = {branch, x, read_norm(b, norm_name, b->width), scale ? *scale : 1};
    return graph_norm(b->graph, sum);
}

static void build(builder *b) {
    value x = embed_tokens(b, sqrtf((float)b->width));
    const bool embeds_layers =
        key_integer(b, "embedding_length_per_layer_input", 0, MAX_HEAD_SIZE, 0) > 0;
    const value embeddings = embeds_layers ? embed_for_layers(b, x) : NO_VALUE;

    key_integer(b, "attention.sliding_window", 1, MAX_CONTEXT, REQUIRED);
    layer_kind global = {"attention.key_length", "attention.value_length",
                         read_rope(b, (rope_options){0}), NO_CACHE};
    read_floats(b, "rope_freqs.weight", global.rotation.pairs, 1); /* not optional here */
    layer_kind local = {"attention.key_length_swa", "attention.value_length_swa",
                        .latest_cache = NO_CACHE};
    local.rotation = read_local_rope(b, key_size(b, local.key_length, MAX_HEAD_SIZE, REQUIRED));

    while (next_layer(b)) {
        layer_kind *kind = layer_is_local(b, WINDOW_PERIOD) ? &local : &global;
        x = add_normed(b, attention_branch(b, x, kind), "post_attention_norm", x);
        if (embeds_layers) {
            x = add_normed(b, feed_forward_branch(b, x), "post_ffw_norm", x);
            x = end_layer(b, layer_embedding_branch(b, x, embeddings), "post_norm", x);
        } else {
            x = end_layer(b, feed_forward_branch(b, x), "post_ffw_norm", x);
        }
    }
    emit_logits(b, x, "output_norm", 1);
}

static const config_rule config_rules[] = {
    {"num_kv_shared_layers", AS_COUNT, "attention.shared_kv_layers"},
    {"hidden_size_per_layer_input", AS_COUNT, "embedding_length_per_layer_input"},
    {"hidden_size_per_layer_input", DEFAULTS_TO, .number = 256},
    {"head_dim", DEFAULTS_TO, .number = 256},
    {"sliding_window", DEFAULTS_TO, .number = 512},
    {0},
};

/* Newer files list what differs for each full layer, where older ones have a member for all. */
static int full_layer_count(importer *in, const char *name, int fallback) {
    const json *layer = json_at(config_member(in, "per_layer_config"), 0);
    return json_as_count(in, json_get(layer, name), name, fallback);
}

static void import_head_keys(importer *in, const bool *local) {
    const int usual_size = config_member(in, "per_layer_config") ? in->head_size : 512;
    const int global_size =
        full_layer_count(in, "head_dim", config_count(in, "global_head_dim", usual_size));
    set_count(in, "attention.key_length", global_size);
    set_count(in, "attention.value_length", global_size);
    set_count(in, "rope.dimension_count", global_size);
    set_count(in, "attention.key_length_swa", in->head_size);
    set_count(in, "attention.value_length_swa", in->head_size);
    set_count(in, "rope.dimension_count_swa", in->head_size);

    const int local_heads = config_count(in, "num_key_value_heads", in->heads);
    int global_heads = local_heads;
    if (config_number(in, "attention_k_eq_v", false) != 0)
        global_heads = config_count(in, "num_global_key_value_heads", local_heads);
    global_heads = full_layer_count(in, "num_key_value_heads", global_heads);
    int32_t *kv_heads = set_array(in, "attention.head_count_kv", META_I32, in->layer_count);
    for (int i = 0; kv_heads && i < in->layer_count; i++)
        kv_heads[i] = local[i] ? local_heads : global_heads;
}

static void import_keys(importer *in) {
    const bool *local = layers_of_type(in, "sliding_attention", WINDOW_PERIOD);
    if (!local)
        return;
    import_window(in, WINDOW_PERIOD);
    import_head_keys(in, local);
    if (config_number(in, "use_double_wide_mlp", false) != 0) {
        const int size = MIN(imported_count(in, "feed_forward_length"), MAX_WIDTH);
        const int first_wide = in->layer_count - imported_count(in, "attention.shared_kv_layers");
        int32_t *sizes = set_array(in, "feed_forward_length", META_I32, in->layer_count);
        for (int i = 0; sizes && i < in->layer_count; i++)
            sizes[i] = i < first_wide ? size : 2 * size;
    }
    if (config_number(in, "enable_moe_block", false) != 0) {
        const int size = config_count(in, "expert_intermediate_size", 0);
        set_count(in, "expert_count", config_count(in, "num_experts", 0));
        set_count(in, "expert_used_count", config_count(in, "top_k_experts", 0));
        set_count(in, "expert_feed_forward_length",
                  config_count(in, "moe_intermediate_size", size));
    }
}

static const tensor_rule tensor_rules[] = {
    {"embed_tokens_per_layer", "per_layer_token_embd"},
    {"per_layer_model_projection", "per_layer_model_proj"},
    {"per_layer_projection_norm", "per_layer_proj_norm"},
    {"post_attention_layernorm", "post_attention_norm"},
    {"pre_feedforward_layernorm", "ffn_norm"},
    {"post_feedforward_layernorm", "post_ffw_norm"},
    {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
    {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
    {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
    {"router.proj", "ffn_gate_inp"},
    {"router.scale", "ffn_gate_inp.scale"},
    {"router.per_expert_scale", "ffn_down_exps.scale"},
    {"experts.gate_up_proj", "ffn_gate_up_exps.weight"},
    {"experts.down_proj", "ffn_down_exps.weight"},
    {"per_layer_input_gate", "inp_gate"},
    {"per_layer_projection", "proj"},
    {"post_per_layer_input_norm", "post_norm"},
    {"layer_scalar", "layer_output_scale.weight"},
    {0},
};

const family gemma4_family = {
    .name = "gemma4",
    .build = build,
    .checkpoint = {.classes = {"Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"},
                   .activation = "gelu_pytorch_tanh",
                   .config = config_rules,
                   .import_keys = import_keys,
                   .tensors = tensor_rules},
};
