/* Reads keys and tensors for a family, names what is wrong with them, and notices what is left. */
#include "families/builder.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Keys that change a model's result. One that holds anything but its neutral value, and that the
 * family did not read, is a feature that we lack. */
static const struct {
    const char *key;
    double neutral;
} feature_keys[] = {
    {"attention.causal", 1},
    {"attention.clamp_kqv", 0},
    {"attention.max_alibi_bias", 0},
    {"attention.output_scale", 1},
    {"attention.rope_pattern", 1},
    {"attention.shared_kv_layers", 0},
    {"attention.sliding_window", 0},
    {"attention.temperature_scale", 0},
    {"attention.value_scale", 1},
    {"attn_logit_softcapping", 0},
    {"embedding_scale", 1},
    {"expert_count", 0},
    {"logit_scale", 1},
    {"num_loops", 1},
    {"residual_scale", 1},
    {"rope.scaling.yarn_ext_factor", 1},
    {"router_logit_softcapping", 0},
    {"swiglu_clamp_exp", 0},
    {"swiglu_clamp_shexp", 0},
    {"use_parallel_residual", 0},
};

float *new_floats(builder *b, size_t count) {
    float *floats = builder_failed(b) ? NULL : ARENA_NEW(&b->graph->memory, float, count);
    if (!floats)
        graph_fail(b->graph, STOKER_NO_MEMORY, "out of memory");
    return floats;
}

static const meta_entry *find_key(const builder *b, const char *key) {
    char name[MAX_NAME];
    snprintf(name, sizeof name, "%s.%s", b->architecture, key);
    return meta_find(b->file, name);
}

bool has_key(const builder *b, const char *key) {
    return find_key(b, key) != NULL;
}

bool key_is_array(const builder *b, const char *key) {
    const meta_entry *entry = find_key(b, key);
    return entry && entry->is_array;
}

void key_fault(builder *b, const char *key, const char *format, ...) {
    char problem[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    graph_fail(b->graph, STOKER_INVALID, "the key %s.%s %s", b->architecture, key, problem);
}

static const meta_entry *take_key(builder *b, const char *key) {
    const meta_entry *entry = find_key(b, key);
    if (entry)
        b->entry_read[entry - b->file->entries.items] = true;
    return entry;
}

/* Reads a number or a bool. */
static bool number_at(const meta_entry *entry, size_t index, double *number) {
    int64_t integer = 0;
    if (!meta_integer_at(entry, index, &integer))
        return meta_number_at(entry, index, number);
    *number = (double)integer;
    return true;
}

double key_number(builder *b, const char *key, double low, double high, double fallback) {
    const meta_entry *entry = take_key(b, key);
    if (!entry) {
        if (fallback != REQUIRED)
            return fallback;
        key_fault(b, key, "is missing");
        return low;
    }
    double number = 0;
    if (entry->count != 1 && entry->count != (size_t)b->layer_count &&
        entry->count != (size_t)b->stored_layers)
        key_fault(b, key, "has %zu values, but the model has %d layers", entry->count,
                  b->layer_count);
    else if (!number_at(entry, entry->count > 1 ? (size_t)MAX(b->layer, 0) : 0, &number))
        key_fault(b, key, "is not a number");
    else if (!(number >= low && number <= high))
        key_fault(b, key, "is %.10g, outside the range %.10g to %.10g", number, low, high);
    else
        return number;
    return low;
}

int key_integer(builder *b, const char *key, int low, int high, int fallback) {
    const double number = key_number(b, key, low, high, fallback);
    if (number != floor(number))
        key_fault(b, key, "is %g, not a whole number", number);
    return (int)number;
}

int key_size(builder *b, const char *key, int high, int fallback) {
    const int size = key_integer(b, key, 1, high, fallback);
    const size_t end = b->shape_keys_used ? 0 : strlen(b->shape_keys);
    b->shape_keys_used = false;
    b->shape_keys[end] = '\0';
    if (has_key(b, key))
        snprintf(b->shape_keys + end, sizeof b->shape_keys - end, "%s%s.%s = %d", end ? ", " : "",
                 b->architecture, key, size);
    return size;
}

bool key_flag(builder *b, const char *key, bool fallback) {
    return key_integer(b, key, 0, 1, fallback) != 0;
}

slice key_text(builder *b, const char *key, const char *fallback) {
    const meta_entry *entry = take_key(b, key);
    slice text = slice_of(fallback);
    if (entry && !meta_string_at(entry, 0, &text))
        key_fault(b, key, "is not a string");
    return text;
}

static void tensor_name(char full[MAX_NAME], int layer, const char *name, const char *suffix) {
    if (layer == NO_LAYER)
        snprintf(full, MAX_NAME, "%s%s", name, suffix);
    else
        snprintf(full, MAX_NAME, "blk.%d.%s%s", layer, name, suffix);
}

static const tensor *find_tensor(const builder *b, int layer, const char *name,
                                 const char *suffix) {
    char full[MAX_NAME];
    tensor_name(full, layer, name, suffix);
    return model_file_tensor(b->file, full);
}

static const tensor *take_tensor(builder *b, const char *name, const char *suffix) {
    const tensor *found = find_tensor(b, b->layer, name, suffix);
    if (found)
        b->tensor_read[found - b->file->tensors.items] = true;
    return found;
}

bool has_tensor(const builder *b, const char *name) {
    return find_tensor(b, b->layer, name, "") != NULL;
}

void skip_tensor(builder *b, const char *name) {
    take_tensor(b, name, "");
}

typedef struct shape {
    int64_t sizes[TENSOR_MAX_DIMS];
} shape;

/* Converters differ in where they leave dimensions of size 1. */
static shape squeezed(const int64_t sizes[TENSOR_MAX_DIMS]) {
    shape kept = {{1, 1, 1, 1}};
    for (int i = 0, count = 0; i < TENSOR_MAX_DIMS; i++)
        if (sizes[i] != 1)
            kept.sizes[count++] = sizes[i];
    return kept;
}

static const char *shape_text(char *text, size_t size, const int64_t sizes[TENSOR_MAX_DIMS]) {
    int dims = TENSOR_MAX_DIMS;
    while (dims > 1 && sizes[dims - 1] == 1)
        dims--;
    for (int i = 0, end = 0; i < dims; i++)
        end += snprintf(text + end, size - (size_t)end, "%s%" PRId64, i ? ", " : "", sizes[i]);
    return text;
}

static const tensor *require_tensor(builder *b, const char *name, const char *suffix,
                                    shape expected, bool squeeze) {
    char full[MAX_NAME];
    tensor_name(full, b->layer, name, suffix);
    b->shape_keys_used = true;
    const tensor *found = take_tensor(b, name, suffix);
    if (!found) {
        graph_fail(b->graph, STOKER_INVALID, "the tensor %s is missing", full);
        return NULL;
    }
    const shape squeezed_found = squeezed(found->shape);
    const shape squeezed_expected = squeezed(expected.sizes);
    if (squeeze ? memcmp(&squeezed_found, &squeezed_expected, sizeof expected) != 0
                : memcmp(found->shape, expected.sizes, sizeof expected) != 0) {
        char has[128], needs[128];
        graph_fail(b->graph, STOKER_INVALID,
                   "the tensor %s has the shape [%s], but the model needs [%s]%s%s", full,
                   shape_text(has, sizeof has, found->shape),
                   shape_text(needs, sizeof needs, expected.sizes),
                   b->shape_keys[0] ? ", given " : "", b->shape_keys);
    }
    return builder_failed(b) ? NULL : found;
}

static float *decode_tensor(builder *b, const char *name, const char *suffix, int columns,
                            int rows) {
    const tensor *source = require_tensor(b, name, suffix, (shape){{columns, rows, 1, 1}}, true);
    const size_t count = (size_t)columns * (size_t)rows;
    float *floats = new_floats(b, count);
    if (!source || !floats)
        return NULL;
    for (int64_t row = 0; row < tensor_row_count(source); row++)
        type_decode(source->type, tensor_row(source, row), floats + row * source->shape[0],
                    (size_t)source->shape[0]);
    for (size_t i = 0; i < count; i++)
        if (!isfinite(floats[i])) {
            graph_fail(b->graph, STOKER_INVALID, "the tensor %s holds a number that is not finite",
                       source->name);
            return NULL;
        }
    return floats;
}

float *read_floats(builder *b, const char *name, int columns, int rows) {
    return decode_tensor(b, name, "", columns, rows);
}

norm read_norm(builder *b, const char *name, int width) {
    return (norm){width, b->epsilon, decode_tensor(b, name, ".weight", width, 1)};
}

/* Any matrix may have a bias, but one that a neighbouring layer has is not optional. */
static bool expects_bias(const builder *b, const char *name) {
    return find_tensor(b, b->layer, name, ".bias") ||
           (b->layer != NO_LAYER && find_tensor(b, b->layer > 0 ? b->layer - 1 : 1, name, ".bias"));
}

matrix read_weights(builder *b, const char *name, int columns, int rows, int count) {
    const shape expected = {{columns, rows, count, 1}};
    const tensor *source = require_tensor(b, name, ".weight", expected, false);
    return source ? matrix_of(source) : (matrix){0};
}

matrix read_stack(builder *b, const char *name, int columns, int rows, int count) {
    matrix weights = read_weights(b, name, columns, rows, count);
    if (expects_bias(b, name))
        weights.bias = decode_tensor(b, name, ".bias", rows, count);
    if (find_tensor(b, b->layer, name, ".scale"))
        weights.scales = decode_tensor(b, name, ".scale", count, 1);
    take_tensor(b, name, ".input_scale"); /* for hardware that rounds activations to FP8 or FP4 */
    return weights;
}

matrix read_matrix(builder *b, const char *name, int columns, int rows) {
    return read_stack(b, name, columns, rows, 1);
}

matrix slice_matrix(builder *b, matrix whole, int first, int rows, int period) {
    if (builder_failed(b))
        return (matrix){0};
    matrix part = matrix_slice(whole, first, rows, period);
    if (whole.bias) {
        const int64_t count = (int64_t)part.rows * part.count;
        float *bias = new_floats(b, (size_t)count);
        for (int64_t row = 0; bias && row < count; row++)
            bias[row] = whole.bias[matrix_source_row(&part, row)];
        part.bias = bias;
    }
    return part;
}

static const float *scaled_floats(builder *b, const float *floats, size_t count, float scale) {
    float *scaled = new_floats(b, count);
    for (size_t i = 0; scaled && i < count; i++)
        scaled[i] = floats ? floats[i] * scale : scale;
    return scaled;
}

matrix scale_matrix(builder *b, matrix weights, float scale) {
    if (scale == 1)
        return weights;
    const size_t count = (size_t)weights.count;
    weights.scales = scaled_floats(b, weights.scales, count, scale);
    if (weights.bias)
        weights.bias = scaled_floats(b, weights.bias, count * (size_t)weights.rows, scale);
    return weights;
}

void builder_start(builder *b) {
    b->layer = NO_LAYER;
    b->layer_count = b->stored_layers = 1;
    const int stored = key_integer(b, "block_count", 1, MAX_LAYERS, REQUIRED);
    b->layer_count = stored - key_integer(b, "nextn_predict_layers", 0, stored - 1, 0);
    b->stored_layers = stored;
    b->width = key_integer(b, "embedding_length", 1, MAX_WIDTH, REQUIRED);
    b->epsilon = (float)key_number(b, "attention.layer_norm_rms_epsilon", 0, 1, REQUIRED);
    b->graph->layer_count = b->layer_count;
    b->graph->width = b->width;
    b->graph->trained_context = key_integer(b, "context_length", 1, MAX_CONTEXT, REQUIRED);
    if (b->context <= 0)
        b->context = b->graph->trained_context;
}

bool next_layer(builder *b) {
    if (builder_failed(b) || b->layer + 1 == b->layer_count) {
        b->layer = NO_LAYER;
        return false;
    }
    b->graph->layer = ++b->layer;
    b->shape_keys_used = true;
    if (!has_tensor(b, "attn_norm.weight"))
        key_fault(b, "block_count", "is %d, but the tensor blk.%d.attn_norm.weight is missing",
                  b->stored_layers, b->layer);
    return true;
}

static void refuse_unread_tensors(builder *b) {
    for (size_t i = 0; i < b->file->tensors.count; i++) {
        const char *name = b->file->tensors.items[i].name;
        const long layer = strncmp(name, "blk.", 4) == 0 ? strtol(name + 4, NULL, 10) : NO_LAYER;
        if (layer >= b->stored_layers)
            key_fault(b, "block_count", "is %d, but there is a tensor %s", b->stored_layers, name);
        else if (!b->tensor_read[i] && layer < b->layer_count)
            graph_fail(b->graph, STOKER_UNSUPPORTED,
                       "the tensor %s belongs to no feature of %s that stoker implements", name,
                       b->architecture);
    }
}

static void refuse_unread_features(builder *b) {
    for (size_t i = 0; i < COUNT_OF(feature_keys); i++) {
        const meta_entry *entry = find_key(b, feature_keys[i].key);
        if (!entry || b->entry_read[entry - b->file->entries.items])
            continue;
        double number = 0;
        for (size_t at = 0; at < entry->count; at++)
            if (!number_at(entry, at, &number) || number != feature_keys[i].neutral) {
                graph_fail(b->graph, STOKER_UNSUPPORTED,
                           "the key %s asks for a feature that stoker does not implement for %s",
                           entry->key, b->architecture);
                break;
            }
    }
    if (meta_find(b->file, "prism.hadamard.version"))
        graph_fail(b->graph, STOKER_UNSUPPORTED,
                   "weights with a Hadamard rotation (prism.hadamard) are not supported");
}

void builder_finish(builder *b) {
    refuse_unread_features(b);
    refuse_unread_tensors(b);
}
