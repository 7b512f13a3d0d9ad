/* Attention. Scores have a deviation near 2, so that each row leans on a few keys and a wrong mask
 * or page shows. */
#include "cases.h"

#include <math.h>

typedef struct attention_case {
    const char *name;
    bool in_sample;
    int heads, kv_heads, key_size;
    int latent_size; /* if set, the size of the values in a latent cache */
    int window;
    int pairs, rope_offset;
    bool adjacent;
    float magnitude;
    bool qk_norm, v_norm, norm_after_rope;
    bool v_is_k, sinks, growth, borrowed, long_context;
    const char *cache_type;
} attention_case;

static const attention_case variants[] = {
    {"plain", true, 2, 2, 64},
    {"llama", true, 8, 2, 64, .pairs = 32, .adjacent = true},
    {"qk_norm", true, 4, 2, 128, .pairs = 64, .qk_norm = true},
    {"norm_after_rope", false, 4, 1, 64, .pairs = 32, .qk_norm = true, .norm_after_rope = true},
    {"head_96", true, 3, 3, 96, .pairs = 48, .magnitude = 1.2F},
    {"partial_rope", false, 3, 1, 128, .pairs = 48, .magnitude = 1.2F},
    {"head_256", true, 2, 1, 256, .pairs = 32, .qk_norm = true},
    {"head_512", false, 4, 1, 512, .pairs = 256, .qk_norm = true, .v_norm = true, .v_is_k = true},
    {"head_32", false, 4, 2, 32, .pairs = 16},
    {"head_16", false, 4, 2, 16, .pairs = 8, .adjacent = true},
    {"latent", false, 16, 1, 576, 512, .pairs = 32, .rope_offset = 512, .adjacent = true},
    {"latent_small", true, 3, 1, 96, 64, .pairs = 16, .rope_offset = 64, .adjacent = true},
    {"group_5", false, 10, 2, 64, .pairs = 32},
    {"group_6", false, 6, 1, 128, .pairs = 64},
    {"group_7", false, 14, 2, 64, .pairs = 32},
    {"group_8", false, 16, 2, 128, .pairs = 64, .adjacent = true},
    {"group_16", false, 16, 1, 64, .pairs = 32},
    {"growth", true, 2, 1, 64, .pairs = 32, .adjacent = true, .growth = true},
    {"sinks", false, 4, 2, 64, .pairs = 32, .sinks = true},
    {"window_1", false, 2, 1, 64, .window = 1},
    {"window_sinks", true, 4, 1, 64, .window = 24, .pairs = 32, .sinks = true},
    {"window_page", false, 2, 2, 64, .window = 64, .pairs = 32},
    {"window_wide", false, 2, 1, 256, .window = 100, .pairs = 128, .qk_norm = true, .v_norm = true},
    {"borrowed", true, 2, 1, 64, .pairs = 32, .qk_norm = true, .v_norm = true, .borrowed = true},
    {"borrowed_window", false, 2, 1, 64, .window = 40, .pairs = 32, .borrowed = true},
    {"long", true, 2, 1, 64, .pairs = 32, .long_context = true},
    {"long_group_8", false, 8, 1, 128, .pairs = 64, .sinks = true, .long_context = true},
    {"long_window", false, 4, 2, 64, .window = 300, .pairs = 32, .long_context = true},
    {"long_latent", false, 2, 1, 96, 64, .pairs = 16, .rope_offset = 64, .long_context = true},
    {"cache_f32", false, 4, 2, 64, .pairs = 32, .cache_type = "f32"},
    {"cache_f16", false, 4, 2, 64, .pairs = 32, .cache_type = "f16"},
    {"cache_bf16", false, 4, 2, 64, .pairs = 32, .cache_type = "bf16"},
    {"cache_q8_0", true, 4, 2, 64, .pairs = 32, .cache_type = "q8_0"},
    {"cache_q8_0_window", false, 3, 1, 96, .window = 70, .pairs = 48, .cache_type = "q8_0"},
};

static void set_norms_and_rope(fixture *parts, const attention_case *details, attention_op *op) {
    if (details->pairs > 0) {
        op->rope = fixture_rope(parts, details->pairs, details->adjacent);
        op->rope.offset = details->rope_offset;
        op->rope.magnitude = details->magnitude;
    }
    if (details->qk_norm) {
        op->q_norm = fixture_norm(parts, details->key_size);
        op->k_norm = fixture_norm(parts, details->key_size);
    }
    if (details->latent_size)
        op->k_norm = fixture_norm(parts, details->latent_size);
    if (details->v_norm)
        op->v_norm = (norm){.width = details->key_size, .epsilon = 0.5F};
    op->norm_after_rope = details->norm_after_rope;
}

static void build_attention(fixture *parts, const op_case *self) {
    const attention_case *details = self->details;
    const int q_width = details->heads * details->key_size;
    const int k_width = details->kv_heads * details->key_size;
    const kv_cache cache = {
        .kv_heads = details->kv_heads,
        .key_size = details->key_size,
        .value_size = details->latent_size ? details->latent_size : details->key_size,
        .latent = details->latent_size > 0,
        .window = details->window,
    };
    const float magnitude = details->magnitude ? details->magnitude : 1;
    attention_op op = {.cache = graph_add_cache(parts->model, cache),
                       .heads = details->heads,
                       .scale = 2 / (magnitude * magnitude * sqrtf((float)details->key_size))};
    value rest = fixture_input(parts, (details->borrowed ? 2 : 1) * q_width + 2 * k_width);
    op.q = fixture_take(parts, &rest, q_width);
    op.k = fixture_take(parts, &rest, k_width);
    if (!cache.latent)
        op.v = details->v_is_k ? op.k : fixture_take(parts, &rest, k_width);
    set_norms_and_rope(parts, details, &op);
    if (details->sinks)
        op.sinks = fixture_vector(parts, details->heads, 4, 1.5F);
    if (details->growth) {
        op.scale /= 2;
        op.query_growth = 0.5F;
        op.query_growth_period = 20;
    }
    const value own = graph_attention(parts->model, op);
    if (details->borrowed) {
        op.q = rest;
        op.k = op.v = (value){0};
        op.k_norm = op.v_norm = (norm){0};
        const value borrowed = graph_attention(parts->model, op);
        graph_combine(parts->model, (combine_op){own, borrowed, 1, 1});
    }
}

void add_attention_cases(case_list *cases) {
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        const attention_case *details = &variants[i];
        /* The scores' deviation doubles the errors of q and k; weights and values count once. */
        case_add(
            cases,
            (op_case){.in_sample = details->in_sample,
                      .build = build_attention,
                      .script = details->long_context ? script_long_context : script_conversations,
                      .int8_roundings = 4 + 4 + 1 + 1,
                      .float_roundings = 10,
                      .cache_type = details->cache_type,
                      .details = details},
            "attention/%s", details->name);
    }
}
