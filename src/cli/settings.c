/* The options that several commands share, under llama.cpp's names where it has them. */
#include "cli/cli.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#define AT(field) offsetof(invocation, field)

/* llama.cpp's users write 99 or 999 for "all". */
enum { ALL_LAYERS = 99 };

const option general_options[] = {
    {"-h --help", NULL, "Show this help", OPTION_IGNORED}, /* main.c expects it first */
    {"-v --verbose", NULL, "Say more on standard error", OPTION_FLAG, AT(verbose)},
    {"-q --log-disable --quiet", NULL, "Say only warnings and errors", OPTION_FLAG, AT(quiet)},
    {0},
};

const option source_options[] = {
    {"-m --model", "PATH",
     "A GGUF file or its first shard, a safetensors folder or an OpenVINO export", OPTION_STRING,
     AT(model_path)},
    {"-hf -hfr --hf-repo", "REPO[:QUANT]", "A Hugging Face repository, downloaded once",
     OPTION_STRING, AT(repository)},
    {0},
};

const option device_options[] = {
    {"-dev --device", "NAME[,NAME...]",
     "auto, cpu, vulkan[:N], openvino:cpu, openvino:gpu[.N] or openvino:npu; a list splits the "
     "layers",
     OPTION_STRING, AT(model.device), .fallback = "auto"},
    {"-ngl --gpu-layers --n-gpu-layers", "N",
     "Layers that leave the CPU, the output included; 99 or all is every one", OPTION_STRING,
     AT(gpu_layers)},
    {"-ts --tensor-split", "A,B...", "Proportions of the layers (default: by free memory)",
     OPTION_STRING, AT(model.shares)},
    {"-cmoe --cpu-moe", NULL, "Keep all experts on the CPU", OPTION_FLAG, AT(all_experts_on_cpu)},
    {"-ncmoe --n-cpu-moe", "N", "Keep the experts of the first N layers on the CPU", OPTION_INT,
     AT(model.cpu_expert_layers), 0, INT_MAX},
    {"--prefill-device", "NAME", "Read prompts there, with a second copy of the weights",
     OPTION_STRING, AT(model.prefill_device)},
    {"-c --ctx-size", "N",
     "Tokens in one conversation (default: the model's, as far as memory allows)", OPTION_INT,
     AT(model.context), 0, 1 << 24},
    {"-t --threads", "N", "CPU threads (default: one for each fast core)", OPTION_INT,
     AT(model.threads), -1, 1024},
    {"-b --batch-size", "N", "Tokens in one step (default: up to 512, and under a second's worth)",
     OPTION_INT, AT(model.batch), 1, 1 << 16},
    {"-ub --ubatch-size", "N", "The same; given both, the smaller counts", OPTION_INT,
     AT(micro_batch), 1, 1 << 16},
    {"-np --parallel", "N", "Replies in progress at once", OPTION_INT, AT(model.parallel), -1, 256},
    {"-ctk --cache-type-k", "TYPE", "Type of the cached keys, such as f16", OPTION_STRING,
     AT(model.key_type)},
    {"-ctv --cache-type-v", "TYPE", "Type of the cached values", OPTION_STRING,
     AT(model.value_type)},
    {"--memory", "SIZE", "One budget for weights and caches, such as 8G", OPTION_SIZE,
     AT(model.memory)},
    {"--isa", "NAME", "Cap the CPU kernels at generic, avx2, avx-vnni or avx512", OPTION_STRING,
     AT(model.isa)},
    {"--requantize", "TYPE",
     "Change the weights as they load: a GGUF type, int4-g128 or int4-channel", OPTION_STRING,
     AT(model.requantize)},
    {"--openvino-property", "KEY=VALUE", "Passed to OpenVINO; repeatable", OPTION_LIST,
     AT(properties)},
    {"--vulkan-option", "KEY=VALUE", "Limits the GPU's kernels, such as tier=dot; repeatable",
     OPTION_LIST, AT(vulkan_options)},
    {"-fa --flash-attn", "VALUE", "Accepted; always on", OPTION_IGNORED},
    {"--jinja", NULL, "Accepted; always on", OPTION_IGNORED},
    {0},
};

const option reply_options[] = {
    {"-n --predict --n-predict", "N", "Most tokens in a reply; -1 for no limit", OPTION_INT,
     AT(max_tokens), -2, INT_MAX, "-1"},
    {"-rea --reasoning", "auto|on|off", "Whether the model thinks first", OPTION_CHOICE,
     AT(reasoning), .fallback = "auto"},
    {"--reasoning-budget", "N", "Most tokens of thinking; -1 for no limit", OPTION_INT,
     AT(reasoning_budget), -1, INT_MAX, "-1"},
    {"--chat-template-file", "PATH", "A Jinja template to use instead of the model's",
     OPTION_STRING, AT(template_file)},
    {"-l --logit-bias", "TOKEN+BIAS", "Such as 15043+1 or 15043-inf; repeatable", OPTION_LIST,
     AT(bias_texts)},
    {"--no-draft", NULL, "Never guess tokens ahead; the reply is the same either way", OPTION_FLAG,
     AT(model.no_drafts)},
    {"-md --model-draft", "PATH", "A small model with the same vocabulary, to guess tokens ahead",
     OPTION_STRING, AT(model.draft_model)},
    {"-devd --device-draft", "NAME", "Where that runs (default: with the model)", OPTION_STRING,
     AT(model.draft_device)},
    {"--disk-cache", "SIZE", "Most that all models keep of their prompts on disk, for a week",
     OPTION_SIZE, AT(model.disk_cache), .fallback = "10G"},
    {"--no-disk-cache", NULL, "Neither keep prompts on disk nor read them from there", OPTION_FLAG,
     AT(no_disk_cache)},
    {"--no-prepare", NULL, "Do not use idle time to prepare a conversation's next turn",
     OPTION_FLAG, AT(no_preparing)},
    {0},
};

#define SAMPLING(field) offsetof(stoker_sampling, field)

const option sampling_options[] = {
    {"--temperature --temp", "X", "0 takes the likeliest token (0.8)", OPTION_FLOAT,
     SAMPLING(temperature), 0, 1000},
    {"--top-k", "N", "Keep this many tokens; 0 for all (40)", OPTION_INT, SAMPLING(top_k), 0,
     INT_MAX},
    {"--top-p", "X", "Keep this much of the probability (0.95)", OPTION_FLOAT, SAMPLING(top_p), 0,
     1},
    {"--min-p", "X", "Keep tokens with this share of the best one's probability (0.05)",
     OPTION_FLOAT, SAMPLING(min_p), 0, 1},
    {"--repeat-penalty", "X", "Divides the logits of recent tokens (1)", OPTION_FLOAT,
     SAMPLING(repeat_penalty), 0, 1000},
    {"--presence-penalty", "X", "Is taken from the logits of recent tokens (0)", OPTION_FLOAT,
     SAMPLING(presence_penalty), -1000, 1000},
    {"--frequency-penalty", "X", "Likewise, once for each use (0)", OPTION_FLOAT,
     SAMPLING(frequency_penalty), -1000, 1000},
    {"--repeat-last-n", "N", "Tokens that count as recent; -1 for all (64)", OPTION_INT,
     SAMPLING(penalty_window), -1, INT_MAX},
    {"-s --seed", "N", "-1 for a random one", OPTION_INT64, SAMPLING(seed), -1, 0x1p63},
    {0},
};

static stoker_status read_gpu_layers(invocation *call, stoker_error *error) {
    static const option count = {"-ngl", .type = OPTION_INT, .min = -2, .max = INT_MAX};
    const char *text = call->gpu_layers;
    if (!text || strcmp(text, "auto") == 0)
        return STOKER_OK;
    int layers = ALL_LAYERS;
    if (strcmp(text, "all") != 0)
        TRY(option_store(&count, text, &layers, error));
    const char *name = call->model.device;
    if (layers == 0 && strcmp(name, "auto") != 0 && strcmp(name, "cpu") != 0)
        return FAIL(error, STOKER_INVALID, "-ngl 0 asks for the CPU, and --device for %s", name);
    if (layers == 0)
        call->model.device = "cpu";
    call->model.accelerator = layers != 0 && layers != -1;
    call->model.device_layers = layers > 0 && layers < ALL_LAYERS ? layers : 0;
    return STOKER_OK;
}

static stoker_status read_biases(invocation *call, stoker_error *error) {
    stoker_logit_bias *biases = ARENA_NEW(&call->memory, stoker_logit_bias, call->bias_texts.count);
    if (!biases)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < call->bias_texts.count; i++) {
        const char *text = call->bias_texts.items[i];
        char *sign, *end;
        const long token = strtol(text, &sign, 10);
        const float bias = strtof(sign, &end);
        if (sign == text || token < 0 || token > INT32_MAX || (*sign != '+' && *sign != '-') ||
            *end || isnan(bias))
            return FAIL(error, STOKER_INVALID,
                        "--logit-bias takes a token and a signed bias, such as 15043+1, not \"%s\"",
                        text);
        biases[i] = (stoker_logit_bias){(int32_t)token, bias};
    }
    call->biases = biases;
    return STOKER_OK;
}

/* llama.cpp writes "none" as 0 and "no limit" as -1. Requests have them the other way round. */
static void translate_limits(invocation *call) {
    call->max_tokens = call->max_tokens < 0 ? 0 : call->max_tokens ? call->max_tokens : -1;
    if (call->reasoning_budget == 0)
        call->reasoning = STOKER_REASONING_OFF;
    call->reasoning_budget = MAX(call->reasoning_budget, 0);
}

static stoker_status read_options(invocation *call, stoker_error *error) {
    const option *const tables[] = {general_options, source_options, device_options, reply_options};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        TRY(options_store(tables[i], &call->arguments, call, error));
    stoker_sampling checked;
    TRY(options_store(sampling_options, &call->arguments, &checked, error));
    if (call->model_path && call->repository)
        return FAIL(error, STOKER_INVALID, "give the model with -m or with -hf, not both");

    stoker_model_options *model = &call->model;
    model->observer = terminal_observer(call->verbose ? STOKER_LOG_DEBUG
                                        : call->quiet ? STOKER_LOG_WARNING
                                                      : STOKER_LOG_INFO);
    model->openvino_properties = call->properties.items;
    model->vulkan_options = call->vulkan_options.items;
    model->threads = MAX(model->threads, 0);
    model->parallel = MAX(model->parallel, 0);
    if (call->micro_batch)
        model->batch = model->batch ? MIN(model->batch, call->micro_batch) : call->micro_batch;
    if (strcmp(model->device, "none") == 0)
        model->device = "cpu";
    if (call->all_experts_on_cpu)
        model->cpu_expert_layers = INT_MAX;
    if (call->no_disk_cache || !(call->command->uses & USES_REPLY))
        model->disk_cache = 0;
    if (model->no_drafts && model->draft_model)
        return FAIL(error, STOKER_INVALID, "-md asks for drafts, and --no-draft for none");
    translate_limits(call);
    TRY(read_gpu_layers(call, error));
    return read_biases(call, error);
}

int invocation_prepare(invocation *call) {
    stoker_error error;
    if (read_options(call, &error) != STOKER_OK)
        return print_usage_error(call, "%s", error.message);
    if (!call->template_file)
        return EXIT_SUCCESS;
    buffer source = {0};
    stoker_status status = read_text(call->template_file, &source, &error);
    call->model.chat_template = arena_copy(&call->memory, buffer_slice(&source).data, source.size);
    buffer_free(&source);
    if (status == STOKER_OK && !call->model.chat_template)
        status = FAIL_MEMORY(&error);
    return status == STOKER_OK ? EXIT_SUCCESS : print_failure(&error);
}

void invocation_release(invocation *call) {
    options_release(device_options, call);
    options_release(reply_options, call);
    arena_free(&call->memory);
}

stoker_status invocation_model_path(invocation *call, const char **path, stoker_error *error) {
    *path = call->model_path;
    if (*path)
        return STOKER_OK;
    if (!call->repository)
        return FAIL(error, STOKER_INVALID, NO_MODEL_MESSAGE);
    char *pulled;
    TRY(stoker_pull(call->repository, false, &call->model.observer, &pulled, error));
    *path = arena_string(&call->memory, pulled);
    stoker_free(pulled);
    return *path ? STOKER_OK : FAIL_MEMORY(error);
}

int invocation_load(invocation *call, stoker_model **model) {
    stoker_error error;
    const char *path;
    *model = NULL;
    if (invocation_model_path(call, &path, &error) != STOKER_OK)
        return call->repository ? print_failure(&error)
                                : print_usage_error(call, "%s", error.message);
    if (stoker_model_load(path, &call->model, model, &error) != STOKER_OK)
        return print_failure(&error);
    progress_clear();
    return EXIT_SUCCESS;
}

stoker_sampling invocation_sampling(const invocation *call, const stoker_model *model) {
    stoker_sampling sampling = stoker_model_get_info(model)->sampling;
    options_store(sampling_options, &call->arguments, &sampling, NULL); /* checked before */
    sampling.biases = call->biases;
    sampling.bias_count = call->bias_texts.count;
    return sampling;
}
