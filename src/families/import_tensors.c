/* Gives a checkpoint's tensors GGUF's names and layouts, by the rules of its family. */
#include "families/importer.h"

#include "families/builder.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static bool has_failed(const importer *in) {
    return in->error.status != STOKER_OK || in->file->memory.failed;
}

float *own_weights(importer *in, tensor *changed) {
    const size_t rows = (size_t)tensor_row_count(changed), columns = (size_t)changed->shape[0];
    float *weights = has_failed(in) ? NULL : ARENA_NEW(&in->file->memory, float, rows *columns);
    if (!weights)
        return NULL;
    for (size_t row = 0; row < rows; row++)
        type_decode(changed->type, tensor_row(changed, (int64_t)row), weights + row * columns,
                    columns);
    changed->type = TYPE_F32;
    changed->row_bytes = columns * sizeof(float);
    changed->mapped = false;
    changed->data = (const uint8_t *)weights;
    changed->locate_row = NULL;
    return weights;
}

int32_t *new_order(importer *in, int64_t first, int64_t count) {
    int32_t *order = has_failed(in) ? NULL : ARENA_NEW(&in->file->memory, int32_t, (size_t)count);
    for (int64_t i = 0; order && i < count; i++)
        order[i] = (int32_t)(first + i);
    return order;
}

static bool selection_fits(importer *in, const tensor *source, int64_t size, selection kept) {
    const int64_t period = kept.period * kept.unit;
    if (kept.order && (kept.count < 1 || period < 1 || size % period != 0))
        import_fail(in, STOKER_INVALID,
                    "the tensor %s has a dimension of %" PRId64
                    ", but config.json implies a multiple of %" PRId64,
                    source->name, size, period);
    return !has_failed(in);
}

void select_columns(importer *in, tensor *changed, selection kept) {
    if (selection_fits(in, changed, changed->shape[0], kept))
        tensor_select_columns(&in->file->memory, changed, kept);
}

void select_outputs(importer *in, tensor *changed, selection kept) {
    if (changed->dims == 1)
        select_columns(in, changed, kept);
    else if (selection_fits(in, changed, changed->shape[1], kept))
        tensor_select_rows(&in->file->memory, changed, kept);
}

void pair_rotary_rows(importer *in, tensor *changed) {
    const int pairs = imported_count(in, "rope.dimension_count") / 2;
    int32_t *order = new_order(in, 0, in->head_size);
    for (int i = 0; order && i < 2 * pairs; i++)
        order[i] = i / 2 + i % 2 * pairs;
    select_outputs(in, changed, (selection){order, in->head_size, in->head_size, 1});
}

void add_one(importer *in, tensor *changed) {
    float *weights = own_weights(in, changed);
    for (size_t i = 0; weights && i < tensor_bytes(changed) / sizeof(float); i++)
        weights[i] += 1;
}

void as_kernel(importer *in, tensor *changed) {
    if (own_weights(in, changed) && changed->dims == 3 && changed->shape[1] == 1) {
        changed->dims = 2;
        changed->shape[1] = changed->shape[2];
        changed->shape[2] = 1;
    }
}

static void keep_half(importer *in, tensor *changed, int half) {
    const selection kept = {new_order(in, half, 1), 1, 2, MAX(changed->shape[1] / 2, 1)};
    select_outputs(in, changed, kept);
}

static void first_half(importer *in, tensor *changed) {
    keep_half(in, changed, 0);
}

static void second_half(importer *in, tensor *changed) {
    keep_half(in, changed, 1);
}

static const tensor_rule common_rules[] = {
    {"embed_tokens", "token_embd"},
    {"norm", "output_norm"},
    {"lm_head", "output"},
    {"input_layernorm", "attn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.experts.#.gate_proj", "ffn_gate_exps"},
    {"mlp.experts.#.up_proj", "ffn_up_exps"},
    {"mlp.experts.#.down_proj", "ffn_down_exps"},
    {"mlp.experts.gate_up_proj", "ffn_gate_exps.weight", first_half},
    {"mlp.experts.gate_up_proj", "ffn_up_exps.weight", second_half},
    {"mlp.experts.gate_proj", "ffn_gate_exps.weight"},
    {"mlp.experts.up_proj", "ffn_up_exps.weight"},
    {"mlp.experts.down_proj", "ffn_down_exps.weight"},
    {0},
};

/* Parts that text generation does not use: other senses, and the drafting head. */
static const char *const unused_prefixes[] = {
    "audio_tower.",           "embed_audio.", "embed_vision.", "mm_projector.",
    "multi_modal_projector.", "mtp.",         "vision_tower.", "visual.",
};
static const char *const unused_suffixes[] = {".activation_scale", ".input_scale", ".inv_freq"};

static const struct {
    const char *from, *to;
} suffixes[] = {
    {".weight", ".weight"},
    {".bias", ".bias"},
    {".weight_scale", ".scale"},
    {".weight_scale_inv", ".scale"},
};

typedef struct parsed_name {
    int layer, expert;                  /* or -1 */
    const char *expert_at, *expert_end; /* in the stored name */
    char stem[MAX_NAME];                /* as in the rules */
    const char *suffix;                 /* GGUF's */
} parsed_name;

static bool skip_prefix(const char **text, const char *prefix) {
    const bool found = strncmp(*text, prefix, strlen(prefix)) == 0;
    *text += found ? strlen(prefix) : 0;
    return found;
}

/* Reads a number that a dot follows, or gives -1. */
static int read_index(const char **text) {
    const size_t digits = strspn(*text, "0123456789");
    if (digits == 0 || digits > 6 || (*text)[digits] != '.')
        return -1;
    const int index = (int)strtol(*text, NULL, 10);
    *text += digits;
    return index;
}

/* Returns false for a tensor that has no part in the result. */
static bool parse_name(importer *in, const char *name, parsed_name *parsed) {
    while (skip_prefix(&name, "model.") || skip_prefix(&name, "language_model."))
        ;
    for (size_t i = 0; i < COUNT_OF(unused_prefixes); i++)
        if (skip_prefix(&name, unused_prefixes[i]))
            return false;
    for (size_t i = 0; i < COUNT_OF(unused_suffixes); i++)
        if (slice_ends_with(slice_of(name), slice_of(unused_suffixes[i])))
            return false;

    *parsed = (parsed_name){.layer = -1, .expert = -1, .suffix = ""};
    if (skip_prefix(&name, "layers.") && (parsed->layer = read_index(&name)) >= 0)
        name++;
    const char *experts = strstr(name, "experts.");
    if (experts) {
        parsed->expert_at = parsed->expert_end = experts + strlen("experts.");
        parsed->expert = read_index(&parsed->expert_end);
    }
    if (parsed->expert < 0)
        snprintf(parsed->stem, sizeof parsed->stem, "%s", name);
    else
        snprintf(parsed->stem, sizeof parsed->stem, "%.*s#%s", (int)(parsed->expert_at - name),
                 name, parsed->expert_end);
    char *last = strrchr(parsed->stem, '.');
    for (size_t i = 0; last && i < COUNT_OF(suffixes); i++)
        if (strcmp(last, suffixes[i].from) == 0) {
            parsed->suffix = suffixes[i].to;
            *last = '\0';
        }
    return parsed->layer < in->layer_count ||
           parsed->layer >= in->layer_count + config_count(in, "num_nextn_predict_layers", 0);
}

/* Replaces the tensor of expert 0 with the stack of all. */
static void stack_experts(importer *in, const model_file *stored, const parsed_name *parsed,
                          tensor *first) {
    const int count = imported_count(in, "expert_count");
    tensor *parts = ARENA_NEW(&in->file->memory, tensor, (size_t)count);
    for (int i = 0; parts && i < count; i++) {
        char name[2 * MAX_NAME];
        snprintf(name, sizeof name, "%.*s%d%s", (int)(parsed->expert_at - first->name), first->name,
                 i, parsed->expert_end);
        const tensor *part = model_file_tensor(stored, name);
        if (!part || part->type != first->type || part->dims > 2 ||
            memcmp(part->shape, first->shape, sizeof part->shape) != 0) {
            import_fail(in, STOKER_INVALID, "the tensor %s %s", name,
                        part ? "differs in type or shape from the other experts'" : "is missing");
            return;
        }
        parts[i] = *part;
    }
    if (parts)
        *first = tensor_stack(parts, count);
}

static void add_tensor(importer *in, const tensor_rule *rule, const parsed_name *parsed,
                       tensor added) {
    char name[MAX_NAME];
    if (parsed->layer < 0)
        snprintf(name, sizeof name, "%s%s", rule->to, parsed->suffix);
    else
        snprintf(name, sizeof name, "blk.%d.%s%s", parsed->layer, rule->to, parsed->suffix);
    const char *stored_name = added.name;
    const bool is_scale = slice_is(slice_of(parsed->suffix), ".scale");
    in->layer = parsed->layer;
    if (rule->change && !is_scale)
        rule->change(in, &added);
    if (added.name == stored_name)
        added.name = name;
    /* GGUF keeps everything small in F32, and routers too, since rounding would change a choice. */
    if (is_scale && own_weights(in, &added)) {
        const int64_t count = added.shape[0] * tensor_row_count(&added);
        added = (tensor){added.name, TYPE_F32, 1, {count}, .data = added.data};
    } else if (added.dims == 1 || slice_ends_with(slice_of(added.name), SLICE(".bias"))) {
        own_weights(in, &added);
    } else if (strstr(added.name, "ffn_gate_inp")) {
        tensor_widen_to_f32(&in->file->memory, &added);
    }
    model_file_add_tensor(in->file, &added);
}

static bool apply_rules(importer *in, const tensor_rule *rules, const parsed_name *parsed,
                        const tensor *source) {
    bool matched = false;
    for (const tensor_rule *rule = rules; rule && rule->from; rule++)
        if (strcmp(rule->from, parsed->stem) == 0) {
            add_tensor(in, rule, parsed, *source);
            matched = true;
        }
    return matched;
}

static void import_tensor(importer *in, const model_file *stored, tensor source) {
    parsed_name parsed;
    if (!parse_name(in, source.name, &parsed))
        return;
    const int experts = imported_count(in, "expert_count");
    if (parsed.expert >= experts || experts > MAX_EXPERTS)
        import_fail(in, STOKER_INVALID, "the tensor %s does not suit the %d experts of config.json",
                    source.name, experts);
    else if (parsed.expert == 0)
        stack_experts(in, stored, &parsed, &source);
    if (parsed.expert > 0 || has_failed(in))
        return;
    if (!apply_rules(in, in->format->tensors, &parsed, &source) &&
        !apply_rules(in, common_rules, &parsed, &source))
        import_fail(in, STOKER_UNSUPPORTED,
                    "the tensor %s belongs to no feature of %s that stoker implements", source.name,
                    in->architecture);
}

void import_tensors(importer *in, const model_file *stored) {
    for (size_t i = 0; i < stored->tensors.count && !has_failed(in); i++)
        import_tensor(in, stored, stored->tensors.items[i]);
}
