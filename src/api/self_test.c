/* Runs a tiny Llama of random weights on a device, and compares its logits with the interpreter's.
 */
#include "base/random.h"
#include "engine/plan.h"
#include "families/family.h"
#include "format/encode.h"

#include <math.h>
#include <stdio.h>

enum {
    LAYERS = 2,
    HEADS = 2,
    HEAD_SIZE = 128,
    WIDTH = HEADS * HEAD_SIZE,
    HIDDEN = 512,
    VOCABULARY = 256,
    PAGES = 2,
    PROMPT_ROWS = PAGE_TOKENS + 8,
    REPLY_ROWS = 8,
    OUTPUTS = 1 + REPLY_ROWS,
};

/* Three times what rounding activations and the cache to 8 bits costs. */
static const double TOLERANCE = 0.05;

typedef struct weight_shape {
    const char *name;
    tensor_type type;
    int columns, rows; /* a norm has one row */
} weight_shape;

static const weight_shape outer_weights[] = {
    {"token_embd", TYPE_Q8_0, WIDTH, VOCABULARY},
    {"output_norm", TYPE_F32, WIDTH, 1},
    {"output", TYPE_Q6_K, WIDTH, VOCABULARY},
};

static const weight_shape layer_weights[] = {
    {"attn_norm", TYPE_F32, WIDTH, 1},        {"attn_q", TYPE_Q5_K, WIDTH, WIDTH},
    {"attn_k", TYPE_Q8_0, WIDTH, HEAD_SIZE},  {"attn_v", TYPE_F16, WIDTH, HEAD_SIZE},
    {"attn_output", TYPE_Q4_0, WIDTH, WIDTH}, {"ffn_norm", TYPE_F32, WIDTH, 1},
    {"ffn_gate", TYPE_Q4_K, WIDTH, HIDDEN},   {"ffn_up", TYPE_Q4_K, WIDTH, HIDDEN},
    {"ffn_down", TYPE_Q6_K, HIDDEN, WIDTH},
};

static stoker_status add_weights(model_file *file, const char *prefix, const weight_shape *shape,
                                 bool for_npu, uint64_t *random, stoker_error *error) {
    char name[64];
    snprintf(name, sizeof name, "%s%s.weight", prefix, shape->name);
    const bool is_norm = shape->rows == 1;
    /* The NPU takes no K-quants. */
    const bool is_replaced = for_npu && type_traits_of(shape->type)->block_weights == 256;
    tensor added = {name,
                    is_replaced ? TYPE_Q8_0 : shape->type,
                    is_norm ? 1 : 2,
                    {shape->columns, shape->rows, 1, 1}};
    TRY(tensor_check_shape(&added, error));
    uint8_t *data = ARENA_NEW(&file->memory, uint8_t, tensor_bytes(&added));
    if (!data)
        return FAIL_MEMORY(error);
    /* Embeddings and products have a variance near 1, so that no layer magnifies rounding. */
    const float scale = sqrtf(3.0F / (float)(shape == outer_weights ? 1 : shape->columns));
    for (int row = 0; row < shape->rows; row++) {
        float values[MAX(WIDTH, HIDDEN)];
        for (int i = 0; i < shape->columns; i++)
            values[i] = (float)is_norm + scale * random_signed(random);
        type_encode(added.type, values, data + row * added.row_bytes, (size_t)shape->columns);
    }
    added.data = data;
    model_file_add_tensor(file, &added);
    return STOKER_OK;
}

static stoker_status fill_model(model_file *file, bool for_npu, stoker_error *error) {
    meta_set_string(file, "general.architecture", SLICE("llama"));
    meta_set_u32(file, "llama.block_count", LAYERS);
    meta_set_u32(file, "llama.context_length", PAGES * PAGE_TOKENS);
    meta_set_u32(file, "llama.embedding_length", WIDTH);
    meta_set_u32(file, "llama.feed_forward_length", HIDDEN);
    meta_set_u32(file, "llama.attention.head_count", HEADS);
    meta_set_u32(file, "llama.attention.head_count_kv", 1);
    meta_set_f32(file, "llama.attention.layer_norm_rms_epsilon", 1e-6F);
    uint64_t random = 1;
    for (size_t i = 0; i < COUNT_OF(outer_weights); i++)
        TRY(add_weights(file, "", &outer_weights[i], for_npu, &random, error));
    for (int layer = 0; layer < LAYERS; layer++) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "blk.%d.", layer);
        for (size_t i = 0; i < COUNT_OF(layer_weights); i++)
            TRY(add_weights(file, prefix, &layer_weights[i], for_npu, &random, error));
    }
    return model_file_finish(file, error);
}

/* A prompt that crosses a page, and then single rows, so that both kinds of kernel run. */
static stoker_status run_steps(const backend *owner, runner *loaded, float (*logits)[VOCABULARY],
                               stoker_error *error) {
    static const int32_t pages[PAGES] = {1, 0};
    int32_t tokens[PROMPT_ROWS + REPLY_ROWS];
    uint64_t random = 2;
    for (size_t i = 0; i < COUNT_OF(tokens); i++)
        tokens[i] = (int32_t)random_below(&random, VOCABULARY);
    for (int output = 0, position = 0; output < OUTPUTS; output++) {
        const step_sequence part = {
            .id = 1,
            .row_count = output ? 1 : PROMPT_ROWS,
            .position = position,
            .output_count = 1,
            .is_prompt = output == 0,
            .pages[POOL_FULL] = pages,
        };
        const step rows = {tokens + position, part.row_count, 1, &part, 1};
        step_result result;
        TRY(owner->run(loaded, &rows, &result, error));
        memcpy(logits[output], result.logits, sizeof logits[output]);
        position += part.row_count;
    }
    return STOKER_OK;
}

static stoker_status run_on(const graph *network, stoker_model_options options,
                            float (*logits)[VOCABULARY], stoker_error *error) {
    options.context = PAGES * PAGE_TOKENS;
    options.batch = options.context;
    options.parallel = 1;
    options.memory = 0;
    options.requantize = NULL;
    const plan_request request = {network, &options};
    const backend_options probing = plan_backend_options(&request);
    device target;
    engine_plan plan;
    runner *loaded = NULL;
    TRY(device_find(options.device ? options.device : "cpu", &probing, &target, error));
    TRY(plan_for_device(&request, &target, &plan, error));
    plan.options.limits.pages[POOL_FULL] = PAGES;
    TRY(target.backend->load(&target, network, &plan.options, &loaded, error));
    const stoker_status status = run_steps(target.backend, loaded, logits, error);
    target.backend->free(loaded);
    return status;
}

static stoker_status compare(const graph *network, const stoker_model_options *options,
                             double *difference, stoker_error *error) {
    float found[OUTPUTS][VOCABULARY], expected[OUTPUTS][VOCABULARY];
    TRY(run_on(network, *options, found, error));
    TRY(run_on(network, (stoker_model_options){.device = "reference"}, expected, error));
    *difference = 0;
    for (int output = 0; output < OUTPUTS; output++) {
        double wrong = 0, whole = 0;
        for (int i = 0; i < VOCABULARY; i++) {
            wrong += pow(found[output][i] - expected[output][i], 2);
            whole += pow(expected[output][i], 2);
        }
        *difference = MAX(*difference, isfinite(wrong) ? sqrt(wrong / whole) : INFINITY);
        if (*difference > TOLERANCE)
            return FAIL(error, STOKER_DEVICE,
                        "its logits after %s are %.3g%% off, and at most %g%% is rounding",
                        output ? "a generated token" : "the prompt", 100 * *difference,
                        100 * TOLERANCE);
    }
    return STOKER_OK;
}

stoker_status stoker_self_test(const stoker_model_options *options, double *difference,
                               stoker_error *error) {
    model_file *file = NULL;
    graph *network = NULL;
    *difference = NAN;
    TRY(model_file_create("the self-test's model", "GGUF", &file, error));
    const bool for_npu = options && slice_is(slice_of(options->device), "openvino:npu");
    stoker_status status = fill_model(file, for_npu, error);
    if (status == STOKER_OK)
        status = family_build_graph(file, 0, &network, error);
    if (status == STOKER_OK)
        status =
            compare(network, options ? options : &(stoker_model_options){0}, difference, error);
    graph_free(network);
    model_file_free(file);
    return status;
}
