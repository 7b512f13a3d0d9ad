#include "backend/openvino/settings.h"

#include "base/machine.h"

#include <limits.h>
#include <stdlib.h>
#include <strings.h>

enum { FEWEST_FOLDED_LAYERS = 12 };

const char *user_property(const backend_options *options, const char *key) {
    const char *found = NULL;
    const size_t size = strlen(key);
    for (const char *const *each = options ? options->properties : NULL; each && *each; each++)
        if (strncmp(*each, key, size) == 0 && (*each)[size] == '=')
            found = *each + size + 1;
    return found;
}

bool user_property_is(const backend_options *options, const char *key, const char *expected) {
    const char *found = user_property(options, key);
    return found && strcmp(found, expected) == 0;
}

void settings_set(settings *self, const char *key, const char *text) {
    for (size_t i = 0; key && i < self->properties.count; i++) {
        if (strcmp(self->properties.items[i].key, key) == 0) {
            self->properties.items[i].value = text;
            return;
        }
    }
    if (!key || !ARRAY_PUSH(&self->properties, (ov_property){key, text}))
        self->memory.failed = true;
}

static bool property_has(const settings *self, const char *key, const char *word) {
    char text[4096];
    runtime_property(self->device_name, key, text, sizeof text);
    return strstr(text, word) != NULL;
}

static stoker_status choose_cache_type(settings *self, const device *target,
                                       const backend_options *options, stoker_error *error) {
    const char *keys = options->key_type ? options->key_type : options->value_type;
    if (options->value_type && strcasecmp(keys, options->value_type) != 0)
        return FAIL(error, STOKER_UNSUPPORTED, "%s needs one type for keys and values",
                    target->name);
    const bool is_cpu = target->kind == DEVICE_CPU, is_gpu = !is_cpu && !self->fixed_shapes;
    const struct {
        const char *name, *precision;
        bool offered;
    } types[] = {
        {"f16", "f16", !is_gpu || property_has(self, "OPTIMIZATION_CAPABILITIES", "FP16")},
        {"f32", "f32", !self->fixed_shapes}, /* NPUW gives wrong results with it */
        {"bf16", "bf16", is_cpu},
        {"q8_0", is_cpu ? "u8" : "i8", !self->fixed_shapes},
    };
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        if (!types[i].offered || (keys && strcasecmp(keys, types[i].name) != 0))
            continue;
        self->cache_type = types[i].name;
        self->translation.cache_type = strcmp(types[i].name, "f32") ? ELEMENT_F16 : ELEMENT_F32;
        /* Left alone, the plugins would choose 8 or even 4 bits. */
        if (!self->fixed_shapes)
            settings_set(self, "KV_CACHE_PRECISION", types[i].precision);
        return STOKER_OK;
    }
    return FAIL(error, STOKER_UNSUPPORTED, "%s has no cache of type %s", target->name, keys);
}

static stoker_status choose_requantization(settings *self, const backend_options *options,
                                           stoker_error *error) {
    if (!options->requantize)
        return STOKER_OK;
    if (strcasecmp(options->requantize, "int4-g128") == 0)
        self->translation.requantize_group = 128;
    else if (strcasecmp(options->requantize, "int4-channel") == 0)
        self->translation.requantize_group = INT_MAX;
    else
        return FAIL(error, STOKER_UNSUPPORTED,
                    "OpenVINO requantizes to int4-g128 or int4-channel, not to %s",
                    options->requantize);
    return STOKER_OK;
}

/* The NPU's compiler is known to take symmetric groups. Others can end the process. */
static stoker_status check_npu_weights(const graph *model, stoker_error *error) {
    for (size_t i = 0; i < model->nodes.count; i++) {
        const node *reader = &model->nodes.items[i];
        const matrix *matrices[MAX_NODE_MATRICES];
        for (int j = reader->kind == OP_EMBED ? 0 : node_matrices(reader, matrices); j--;) {
            const tensor *source = matrices[j]->source;
            const weight_format format = weight_format_exact(source->type);
            if (format.zero || format.has_offset)
                return FAIL(error, STOKER_UNSUPPORTED,
                            "the NPU cannot take %s as it is, in %s; use a file in Q4_0, Q8_0 or "
                            "F16, or give up some accuracy with --requantize int4-g128",
                            source->name, type_traits_of(source->type)->name);
        }
    }
    return STOKER_OK;
}

/* Gemma adds normed branches with large weights, and their sum outgrows f16. */
static bool has_large_activations(const graph *model) {
    for (size_t i = 0; i < model->nodes.count; i++)
        if (model->nodes.items[i].kind == OP_NORM && model->nodes.items[i].norm.residual.width)
            return true;
    return false;
}

static void choose_for_cpu(settings *self) {
    self->device_name = "CPU";
    self->translation.has_grouped_products = true;
    /* Where the processor has bf16 the plugin would use it, which fails the accuracy gate. */
    settings_set(self, "INFERENCE_PRECISION_HINT", "f32");
    settings_set(self, "INFERENCE_NUM_THREADS", arena_printf(&self->memory, "%d", self->threads));
}

static void choose_for_gpu(settings *self, const device *target, const graph *model) {
    self->device_name = arena_printf(&self->memory, "GPU.%d", target->index);
    if (!self->device_name)
        return;
    self->translation.has_grouped_products =
        property_has(self, "OPTIMIZATION_CAPABILITIES", "GPU_HW_MATMUL");
    if (has_large_activations(model))
        settings_set(self, "ACTIVATIONS_SCALE_FACTOR", "8");
}

/* NPUW, a part of the NPU plugin, compiles each kind of layer only once. */
static void choose_for_npu(settings *self, const graph *model) {
    self->device_name = "NPU";
    self->fixed_shapes = true;
    settings_set(self, "NPU_USE_NPUW", "YES");
    settings_set(self, "NPUW_DEVICES", "NPU");
    settings_set(self, "NPUW_FOLD", "YES");
    settings_set(self, "NPUW_FUNCALL_FOR_ALL", "YES");
    /* Where it finds no repeated layers it cuts anywhere, and some cuts give wrong results. */
    if (model->layer_count < FEWEST_FOLDED_LAYERS)
        settings_set(self, "NPUW_ONLINE_PIPELINE", "NONE");
    /* The compiler gets the weights compressed. NPUW's own rewriting of them breaks stacks. */
    settings_set(self, "NPUW_DQ", "YES");
    settings_set(self, "NPUW_DQ_FULL", "NO");
    if (property_has(self, "SUPPORTED_PROPERTIES", "NPU_COMPILER_DYNAMIC_QUANTIZATION"))
        settings_set(self, "NPU_COMPILER_DYNAMIC_QUANTIZATION", "YES");
    /* The squares in a norm overflow f16. */
    settings_set(self, "NPU_COMPILATION_MODE_PARAMS",
                 "compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm");
}

static stoker_status add_user_properties(settings *self, const backend_options *options,
                                         stoker_error *error) {
    for (const char *const *each = options->properties; each && *each; each++) {
        const char *equals = strchr(*each, '=');
        if (!equals || equals == *each)
            return FAIL(error, STOKER_INVALID, "the OpenVINO property \"%s\" is not KEY=VALUE",
                        *each);
        /* One list serves all the devices, and the others refuse what is meant for the NPU. */
        if (self->fixed_shapes || strncmp(*each, "NPU", 3) != 0)
            settings_set(self, arena_copy(&self->memory, *each, (size_t)(equals - *each)),
                         arena_string(&self->memory, equals + 1));
    }
    return STOKER_OK;
}

stoker_status settings_choose(settings *self, const device *target, const graph *model,
                              const backend_options *options, stoker_error *error) {
    *self = (settings){.threads = options->threads ? options->threads : machine_thread_count()};
    if (target->kind == DEVICE_CPU)
        choose_for_cpu(self);
    else if (target->kind == DEVICE_NPU)
        choose_for_npu(self, model);
    else
        choose_for_gpu(self, target, model);
    TRY(choose_cache_type(self, target, options, error));
    TRY(choose_requantization(self, options, error));
    if (self->fixed_shapes && !options->requantize)
        TRY(check_npu_weights(model, error));
    TRY(add_user_properties(self, options, error));
    return self->memory.failed ? FAIL_MEMORY(error) : STOKER_OK;
}

void settings_free(settings *self) {
    arena_free(&self->memory);
    free(self->properties.items);
    *self = (settings){0};
}
