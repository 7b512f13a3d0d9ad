/* Turns config.json's RoPE parameters, in their old and new spellings, into keys and divisors. */
#include "families/importer.h"

#include "families/rope.h"

#include <math.h>

/* A divisor that stops a pair from turning. */
static const float STILL = 1e30F;

typedef struct rope_config {
    importer *in;
    const json *scaling, *parameters; /* the older object overrides the newer */
    int pairs;
    double base;
} rope_config;

static const json *rope_member(const rope_config *from, const char *name) {
    const json *member = json_get(from->scaling, name);
    return json_is_set(member) ? member : json_get(from->parameters, name);
}

/* Older files keep some parameters outside the objects. */
static double parameter(const rope_config *from, const char *name, double fallback) {
    const json *member = rope_member(from, name);
    return json_is_set(member) ? json_as_number(from->in, member, name, fallback)
                               : config_number(from->in, name, fallback);
}

static int set_original_context(const rope_config *from) {
    const char *const name = "original_max_position_embeddings";
    const int trained = config_count(from->in, name, imported_count(from->in, "context_length"));
    const int context = json_as_count(from->in, rope_member(from, name), name, trained);
    set_count(from->in, "rope.scaling.original_context_length", context);
    return MAX(context, 2);
}

static float *add_divisors(const rope_config *from, const char *name) {
    model_file *file = from->in->file;
    float *divisors = ARENA_NEW(&file->memory, float, (size_t)from->pairs);
    const tensor added = {.name = name,
                          .type = TYPE_F32,
                          .dims = 1,
                          .shape = {from->pairs},
                          .data = (const uint8_t *)divisors};
    model_file_add_tensor(file, &added);
    return divisors;
}

/* Slows the pairs that turn fewer than `low` times in the original context, keeps those that turn
 * more than `high` times, and blends the rest. */
static void import_llama3(const rope_config *from) {
    const double factor = parameter(from, "factor", 8);
    const double low = parameter(from, "low_freq_factor", 1);
    const double high = parameter(from, "high_freq_factor", 4);
    const double context = parameter(from, "original_max_position_embeddings", 8192);
    float *divisors = add_divisors(from, "rope_freqs.weight");
    for (int i = 0; divisors && i < from->pairs; i++) {
        const double turns = context * pow(from->base, -(double)i / from->pairs) / (2 * M_PI);
        const double kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
        divisors[i] = (float)(1 / (kept + (1 - kept) / factor));
    }
}

static void import_proportional(const rope_config *from) {
    const double turning = floor(parameter(from, "partial_rotary_factor", 1) * from->pairs);
    const float factor = (float)parameter(from, "factor", 1);
    float *divisors = add_divisors(from, "rope_freqs.weight");
    for (int i = 0; divisors && i < from->pairs; i++)
        divisors[i] = i < turning ? factor : STILL;
}

static void import_listed_divisors(const rope_config *from, const char *member, const char *name) {
    const json *list = rope_member(from, member);
    if (json_count(list) != (size_t)from->pairs)
        import_fail(from->in, STOKER_INVALID, "%s in config.json has %zu values for %d RoPE pairs",
                    member, json_count(list), from->pairs);
    float *divisors = add_divisors(from, name);
    for (int i = 0; divisors && i < from->pairs; i++)
        divisors[i] = (float)json_as_number(from->in, json_at(list, (size_t)i), member, 0);
}

static void import_longrope(const rope_config *from) {
    importer *in = from->in;
    const double original = set_original_context(from);
    const double factor =
        parameter(from, "factor", imported_count(in, "context_length") / original);
    const double magnitude = factor > 1 ? sqrt(1 + log(factor) / log(original)) : 1;
    set_text(in, "rope.scaling.type", "longrope");
    set_number(in, "rope.scaling.attn_factor", parameter(from, "attention_factor", magnitude));
    import_listed_divisors(from, "long_factor", "rope_factors_long.weight");
    import_listed_divisors(from, "short_factor", "rope_factors_short.weight");
}

static void import_yarn(const rope_config *from) {
    importer *in = from->in;
    const double original = set_original_context(from);
    const double factor =
        parameter(from, "factor", imported_count(in, "context_length") / original);
    set_text(in, "rope.scaling.type", "yarn");
    set_number(in, "rope.scaling.factor", factor);
    set_number(in, "rope.scaling.yarn_beta_fast", parameter(from, "beta_fast", 32));
    set_number(in, "rope.scaling.yarn_beta_slow", parameter(from, "beta_slow", 1));
    set_flag(in, "rope.scaling.yarn_truncate", parameter(from, "truncate", true) != 0);

    /* GGUF implies a magnitude; whatever the model wants beyond that goes into attn_factor. */
    const double own = parameter(from, "mscale", 0), all = parameter(from, "mscale_all_dim", 0);
    const bool has_both = own != 0 && all != 0;
    const double divisor = yarn_magnitude(factor, has_both ? all : 0);
    const double usual = yarn_magnitude(factor, has_both ? own : 1) / divisor;
    const double wanted =
        parameter(from, "attention_factor", usual * parameter(from, "attn_factor", 1));
    const double implied = yarn_magnitude(factor, 1) / divisor;
    if (has_both)
        set_number(in, "rope.scaling.yarn_log_multiplier", all);
    if (wanted != implied)
        set_number(in, "rope.scaling.attn_factor", wanted / implied);
    if (parameter(from, "llama_4_scaling_beta", 0) != 0)
        set_number(in, "attention.temperature_scale", parameter(from, "llama_4_scaling_beta", 0));
}

static const char *type_of(const json *parameters) {
    return json_string(json_get(parameters, "rope_type"),
                       json_string(json_get(parameters, "type"), "default"));
}

static void import_local(importer *in, const json *parameters) {
    const double base = json_as_number(in, json_get(parameters, "rope_theta"), "rope_theta",
                                       config_number(in, "rope_local_base_freq", 0));
    if (base != 0)
        set_number(in, "rope.freq_base_swa", base);
    if (strcmp(type_of(parameters), "default") != 0)
        import_fail(in, STOKER_UNSUPPORTED,
                    "the RoPE type '%.100s' is not supported in windowed layers",
                    type_of(parameters));
}

static rope_config find_rope_config(importer *in) {
    const json *all = config_member(in, "rope_parameters");
    const json *global = json_get(all, "full_attention");
    return (rope_config){in, config_member(in, "rope_scaling"), global ? global : all};
}

const json *config_rope_member(importer *in, const char *name) {
    const rope_config from = find_rope_config(in);
    return rope_member(&from, name);
}

void import_rope(importer *in) {
    rope_config from = find_rope_config(in);
    import_local(in, json_get(config_member(in, "rope_parameters"), "sliding_attention"));

    const slice type =
        slice_of(type_of(json_count(from.scaling) > 0 ? from.scaling : from.parameters));
    const bool is_proportional = slice_is(type, "proportional");
    const double share = is_proportional ? 1 : parameter(&from, "partial_rotary_factor", 1);
    const int given = imported_count(in, "rope.dimension_count");
    const int turned = given ? given : (int)(in->head_size * CLAMP(share, 0, 1));
    if (turned < 2 || turned > MAX_HEAD_SIZE) {
        import_fail(in, STOKER_INVALID, "config.json has RoPE turn %d values of a head", turned);
        return;
    }
    from.pairs = turned / 2;
    from.base = parameter(&from, "rope_theta", 10000);
    const double alpha = slice_is(type, "dynamic") ? parameter(&from, "alpha", 0) : 0;
    if (alpha > 0 && turned > 2)
        from.base *= pow(alpha, turned / (turned - 2.0));
    set_count(in, "rope.dimension_count", turned);
    set_number(in, "rope.freq_base", from.base);

    if (slice_is(type, "linear")) {
        set_text(in, "rope.scaling.type", "linear");
        set_number(in, "rope.scaling.factor", parameter(&from, "factor", 1));
    } else if (slice_is(type, "longrope") || rope_member(&from, "long_factor")) {
        import_longrope(&from); /* early Phi-3 files call it "su" or "yarn" */
    } else if (slice_is(type, "yarn")) {
        import_yarn(&from);
    } else if (slice_is(type, "llama3")) {
        import_llama3(&from);
    } else if (is_proportional) {
        import_proportional(&from);
    } else if (!slice_is(type, "default") && alpha <= 0) {
        import_fail(in, STOKER_UNSUPPORTED, "the RoPE type '%.100s' is not supported", type.data);
    }
}
