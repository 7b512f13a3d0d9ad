/* Turns the members of config.json into GGUF's keys. */
#include "families/importer.h"

#include "families/builder.h"

#include <math.h>
#include <stdio.h>

static const config_rule common_rules[] = {
    {"num_hidden_layers", NEEDED_COUNT, "block_count"},
    {"max_position_embeddings", NEEDED_COUNT, "context_length"},
    {"hidden_size", NEEDED_COUNT, "embedding_length"},
    {"intermediate_size", AS_COUNT, "feed_forward_length"},
    {"num_attention_heads", NEEDED_COUNT, "attention.head_count"},
    {"num_key_value_heads", AS_COUNT, "attention.head_count_kv"},
    {"rms_norm_eps", AS_NUMBER, "attention.layer_norm_rms_epsilon"},
    {"rms_norm_eps", DEFAULTS_TO, .number = 1e-6},
    {"vocab_size", AS_COUNT, "vocab_size"},
    {"final_logit_softcapping", AS_NUMBER, "final_logit_softcapping"},
    {"attn_logit_softcapping", MUST_BE, .number = 0},
    {"is_causal", MUST_BE, .number = 1},
    {"rope_interleaved", MUST_BE, .number = 0},
    {0},
};

void import_fail(importer *in, stoker_status status, const char *format, ...) {
    if (in->error.status != STOKER_OK)
        return;
    in->error.status = status;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(in->error.message, sizeof in->error.message, format, arguments);
    va_end(arguments);
}

static const json *find_member(const importer *in, const char *name) {
    const json *member = json_get(json_get(in->config, "text_config"), name);
    return member ? member : json_get(in->config, name);
}

const json *config_member(const importer *in, const char *name) {
    const json *member = find_member(in, name);
    return json_is_set(member) ? member : NULL;
}

double json_as_number(importer *in, const json *member, const char *name, double fallback) {
    if (json_is(member, JSON_BOOL))
        return member->boolean;
    if (json_is_number(member) && fabs(json_number(member, 0)) < 1e38)
        return json_number(member, 0);
    if (json_is_set(member))
        import_fail(in, STOKER_INVALID, "%s in config.json is not a usable number", name);
    return fallback;
}

static int checked_count(importer *in, double number, const char *name) {
    if (number >= 0 && number <= MAX_CONTEXT && number == floor(number))
        return (int)number;
    import_fail(in, STOKER_INVALID, "%s in config.json is %g, which is no possible count", name,
                number);
    return 0;
}

int json_as_count(importer *in, const json *member, const char *name, int fallback) {
    return checked_count(in, json_as_number(in, member, name, fallback), name);
}

static double default_in(const config_rule *rules, const char *name, double fallback) {
    for (; rules && rules->name; rules++)
        if (rules->use == DEFAULTS_TO && strcmp(rules->name, name) == 0)
            return rules->number;
    return fallback;
}

double config_number(importer *in, const char *name, double fallback) {
    const json *member = find_member(in, name);
    if (member)
        return json_as_number(in, member, name, fallback);
    return default_in(in->format->config, name, default_in(common_rules, name, fallback));
}

int config_count(importer *in, const char *name, int fallback) {
    return checked_count(in, config_number(in, name, fallback), name);
}

static const char *full_key(const importer *in, char full[MAX_NAME], const char *key) {
    snprintf(full, MAX_NAME, "%s.%s", in->architecture, key);
    return full;
}

void set_count(importer *in, const char *key, int count) {
    meta_set_u32(in->file, full_key(in, (char[MAX_NAME]){0}, key), (uint32_t)count);
}

void set_number(importer *in, const char *key, double number) {
    meta_set_f32(in->file, full_key(in, (char[MAX_NAME]){0}, key), (float)number);
}

void set_flag(importer *in, const char *key, bool flag) {
    meta_set_bool(in->file, full_key(in, (char[MAX_NAME]){0}, key), flag);
}

void set_text(importer *in, const char *key, const char *text) {
    meta_set_string(in->file, full_key(in, (char[MAX_NAME]){0}, key), slice_of(text));
}

void *set_array(importer *in, const char *key, meta_type type, int count) {
    void *items = arena_alloc(&in->file->memory, (size_t)count, meta_type_size(type));
    if (items)
        meta_set_array(in->file, full_key(in, (char[MAX_NAME]){0}, key), type, items,
                       (size_t)count);
    return items;
}

int imported_count(importer *in, const char *key) {
    return (int)meta_integer(in->file, full_key(in, (char[MAX_NAME]){0}, key), 0);
}

bool *layers_of_type(importer *in, const char *type, int period) {
    const json *types = config_member(in, "layer_types");
    bool *matches = ARENA_NEW(&in->file->memory, bool, (size_t)in->layer_count);
    if (types && json_count(types) != (size_t)in->layer_count)
        import_fail(in, STOKER_INVALID, "layer_types in config.json has %zu entries for %d layers",
                    json_count(types), in->layer_count);
    for (int i = 0; matches && i < in->layer_count; i++) {
        const char *name = json_string(json_at(types, (size_t)i), "");
        matches[i] = types ? strcmp(name, type) == 0 : period == 0 || (i + 1) % period != 0;
        if (types && !matches[i] && strcmp(name, "full_attention") != 0)
            import_fail(in, STOKER_UNSUPPORTED, "the layer type '%.100s' is not supported for %s",
                        name, in->architecture);
    }
    return in->error.status == STOKER_OK ? matches : NULL;
}

static void set_window(importer *in, const bool *local) {
    const int window = config_count(in, "sliding_window", 0);
    if (window == 0 || !local)
        return;
    set_count(in, "attention.sliding_window", window);
    meta_set_array(in->file, full_key(in, (char[MAX_NAME]){0}, "attention.sliding_window_pattern"),
                   META_BOOL, local, (size_t)in->layer_count);
}

void import_window(importer *in, int period) {
    set_window(in, layers_of_type(in, "sliding_attention", period));
}

void import_qwen_window(importer *in) {
    if (config_number(in, "use_sliding_window", false) == 0)
        return;
    bool *local = layers_of_type(in, "sliding_attention", 0);
    if (local && !config_member(in, "layer_types"))
        memset(local, false,
               (size_t)MIN(config_count(in, "max_window_layers", 0), in->layer_count));
    set_window(in, local);
}

static void apply_rules(importer *in, const config_rule *rules) {
    for (const config_rule *rule = rules; rule && rule->name; rule++) {
        const double number = config_number(in, rule->name, NAN);
        if (isnan(number) || rule->use == DEFAULTS_TO)
            continue;
        if (rule->use == AS_NUMBER)
            set_number(in, rule->key, number);
        else if (rule->use == AS_FLAG)
            set_flag(in, rule->key, number != 0);
        else if (rule->use != MUST_BE)
            set_count(in, rule->key, checked_count(in, number, rule->name));
        else if (number != rule->number)
            import_fail(in, STOKER_UNSUPPORTED, "%s = %g in config.json is not supported for %s",
                        rule->name, number, in->architecture);
    }
}

static void check_needed(importer *in, const config_rule *rules) {
    for (const config_rule *rule = rules; rule && rule->name; rule++)
        if (rule->use == NEEDED_COUNT && imported_count(in, rule->key) == 0)
            import_fail(in, STOKER_INVALID, "%s in config.json is missing or 0", rule->name);
}

static void check_activation(importer *in) {
    const char *expected = in->format->activation ? in->format->activation : "silu";
    const char *name = config_member(in, "hidden_activation") ? "hidden_activation" : "hidden_act";
    const char *found = json_string(config_member(in, name), expected);
    if (strcmp(strcmp(found, "swish") == 0 ? "silu" : found, expected) != 0)
        import_fail(in, STOKER_UNSUPPORTED, "%s '%.100s' in config.json is not supported for %s",
                    name, found, in->architecture);
    const json *both_ways = config_member(in, "use_bidirectional_attention");
    if (json_bool(both_ways, false) || slice_is(json_slice(both_ways), "all"))
        import_fail(in, STOKER_UNSUPPORTED,
                    "use_bidirectional_attention in config.json is not supported");
}

/* The sizes that the rest of the import computes with. */
static int bounded(importer *in, const char *name, int count, int high) {
    if (count < 1 || count > high)
        import_fail(in, STOKER_INVALID, "%s in config.json is %d, outside the range 1 to %d", name,
                    count, high);
    return CLAMP(count, 1, high);
}

void import_config(importer *in) {
    apply_rules(in, common_rules);
    apply_rules(in, in->format->config);
    check_needed(in, common_rules);
    check_needed(in, in->format->config);
    check_activation(in);

    in->layer_count =
        bounded(in, "num_hidden_layers", imported_count(in, "block_count"), MAX_LAYERS);
    in->width = bounded(in, "hidden_size", imported_count(in, "embedding_length"), MAX_WIDTH);
    in->heads =
        bounded(in, "num_attention_heads", imported_count(in, "attention.head_count"), MAX_HEADS);
    in->head_size =
        bounded(in, "head_dim", config_count(in, "head_dim", in->width / in->heads), MAX_HEAD_SIZE);
    set_count(in, "attention.key_length", in->head_size);
    set_count(in, "attention.value_length", in->head_size);
    if (in->error.status == STOKER_OK && in->format->import_keys)
        in->format->import_keys(in);
}
