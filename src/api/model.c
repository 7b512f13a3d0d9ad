/* Loading a model, and what is known about it. */
#include "api/model.h"

#include "backend/joint/remote.h"
#include "base/random.h"
#include "base/thread.h"
#include "config.h"
#include "engine/spread.h"
#include "families/family.h"
#include "format/hub/listing.h"
#include "format/quantize.h"

#include <stdlib.h>

const char *stoker_version(void) {
    return STOKER_VERSION;
}

void stoker_free(void *memory) {
    free(memory);
}

static const char *const *copy_list(arena *memory, const char *const *strings) {
    size_t count = 0;
    while (strings && strings[count])
        count++;
    const char **copy = strings ? ARENA_NEW(memory, const char *, count + 1) : NULL;
    for (size_t i = 0; copy && i < count; i++)
        copy[i] = arena_string(memory, strings[i]);
    return copy;
}

/* A device that has failed is loaded again with the same options, long after the call. */
static stoker_status copy_options(stoker_model *self, const stoker_model_options *options,
                                  stoker_error *error) {
    stoker_model_options *own = &self->options;
    *own = options ? *options : (stoker_model_options){0};
    const char **const strings[] = {
        &own->device,      &own->isa,           &own->key_type, &own->value_type,
        &own->requantize,  &own->chat_template, &own->shares,   &own->prefill_device,
        &own->draft_model, &own->draft_device};
    for (size_t i = 0; i < COUNT_OF(strings); i++)
        if (*strings[i])
            *strings[i] = arena_string(&self->memory, *strings[i]);
    own->openvino_properties = copy_list(&self->memory, own->openvino_properties);
    own->vulkan_options = copy_list(&self->memory, own->vulkan_options);
    return self->memory.failed ? FAIL_MEMORY(error) : STOKER_OK;
}

/* ---- What the file says ---- */

static const char *base_name(stoker_model *self) {
    slice name = slice_of(self->file->path);
    while (name.size > 1 && slice_ends_with(name, SLICE("/")))
        name.size--;
    if (slice_ends_with(name, SLICE(".gguf")))
        name.size -= strlen(".gguf");
    size_t start = name.size;
    while (start > 0 && name.data[start - 1] != '/')
        start--;
    return arena_copy(&self->memory, name.data + start, name.size - start);
}

static float sampling_number(const model_file *file, const char *key, float max, float fallback) {
    const double number = meta_number(file, key, fallback);
    return number >= 0 && number <= max ? (float)number : fallback;
}

/* The file's own, and otherwise llama.cpp's. */
static stoker_sampling default_sampling(const model_file *file) {
    const int64_t window = meta_integer(file, "general.sampling.penalty_last_n", 64);
    return (stoker_sampling){
        .temperature = sampling_number(file, "general.sampling.temp", 100, 0.8F),
        .top_k = (int)CLAMP(meta_integer(file, "general.sampling.top_k", 40), 0, INT32_MAX),
        .top_p = sampling_number(file, "general.sampling.top_p", 1, 0.95F),
        .min_p = sampling_number(file, "general.sampling.min_p", 1, 0.05F),
        .repeat_penalty = sampling_number(file, "general.sampling.penalty_repeat", 100, 1),
        .penalty_window = (int)CLAMP(window, -1, INT32_MAX),
        .seed = -1,
    };
}

/* Returns the bytes of the weights. */
static uint64_t describe_file(stoker_model *self) {
    const model_file *file = self->file;
    stoker_model_info *info = &self->info;
    /* A converter that ran on a folder of the hub's cache took its revision for the name. */
    const char *name = meta_string(file, "general.name", NULL);
    info->name = name && !is_hex_digest(name, SHA1_DIGITS) ? name : base_name(self);
    info->architecture = meta_string(file, "general.architecture", "");
    info->file_size = file->size;
    info->sampling = default_sampling(file);
    info->parameters = model_file_parameters(file);
    info->weight_type = model_file_weight_type(file);
    uint64_t total = 0;
    for (size_t i = 0; i < file->tensors.count; i++)
        total += tensor_bytes(&file->tensors.items[i]);
    return total;
}

static void mix_in(uint64_t *hash, uint64_t bits) {
    *hash ^= bits;
    *hash = random_next(hash);
}

/* From sizes and times, since reading the weights would cost as much as loading them. */
static uint64_t fingerprint_of(stoker_model *self) {
    const char *path = self->file->path;
    uint64_t hash = self->file->size;
    mix_in(&hash, (uint64_t)file_stat(path).modified_ns);
    const char **names;
    size_t count;
    if (file_stat(path).is_folder) {
        if (folder_list(&self->memory, path, &names, &count, NULL) != STOKER_OK)
            return 0;
        for (size_t i = 0; i < count; i++) {
            const char *inner = arena_printf(&self->memory, "%s/%s", path, names[i]);
            mix_in(&hash, inner ? (uint64_t)file_stat(inner).modified_ns : 0);
        }
    }
    for (const char *at = path; *at; at++)
        mix_in(&hash, (unsigned char)*at);
    for (size_t i = 0; i < self->file->tensors.count; i++)
        mix_in(&hash, self->file->tensors.items[i].type);
    return self->memory.failed ? 0 : hash | 1;
}

/* ---- Loading ---- */

typedef struct text_task {
    stoker_model *model;
    stoker_error outcome;
} text_task;

static void *load_text(void *argument) {
    text_task *task = argument;
    stoker_model *self = task->model;
    stoker_error *error = &task->outcome;
    error->status = tokenizer_create(self->file, &self->vocabulary, error);
    if (error->status == STOKER_OK)
        error->status = chat_create(self->file, self->vocabulary, self->options.chat_template,
                                    &self->options.observer, &self->conversations, error);
    return NULL;
}

static void describe_text(stoker_model *self) {
    const tokenizer_info *tokens = tokenizer_get_info(self->vocabulary);
    const chat_info *syntax = chat_get_info(self->conversations);
    stoker_model_info *info = &self->info;
    info->bos = tokens->bos;
    info->eos = tokens->eos;
    info->has_infill =
        tokens->fim_prefix >= 0 && tokens->fim_suffix >= 0 && tokens->fim_middle >= 0;
    info->chat_template = syntax->template_source;
    info->has_reasoning = syntax->has_reasoning;
    info->has_tool_syntax = syntax->has_tool_syntax;
    if (!self->network)
        info->vocabulary = tokens->size;
    else if (info->chat_template)
        report(&self->options.observer, STOKER_LOG_INFO,
               "chat: %s template, %s, tool calls in the %s syntax",
               self->options.chat_template ? "the given" : "the model's",
               info->has_reasoning ? "with reasoning" : "no reasoning", syntax->syntax_name);
}

static void describe_plan(stoker_model *self) {
    const engine_plan *plan = &self->plan;
    stoker_model_info *info = &self->info;
    info->device = plan->target.name;
    info->device_description = plan->target.description;
    info->key_type = plan->footprint.key_type;
    info->value_type = plan->footprint.value_type;
    info->threads = plan->footprint.threads;
    info->context = plan->options.limits.context;
    info->batch = plan->options.limits.rows;
    info->parallel = plan->options.limits.sequences;
    info->vocabulary = plan->model->vocabulary;
    info->width = plan->model->width;
    info->layers = plan->model->layer_count;
    info->trained_context = plan->model->trained_context;
}

static stoker_status load_weights(stoker_model *self, stoker_error *error) {
    const stoker_model_info *info = &self->info;
    TRY(family_build_graph(self->file, MAX(self->options.context, 0), &self->network, error));
    const uint64_t weight_bytes = describe_file(self);
    plan_request request = {self->network, &self->options, fingerprint_of(self)};
    TRY(drafting_open(&self->drafts, self->file, &request, error));
    TRY(plan_spread(&request, &self->plan, error));
    TRY(drafting_join(&self->drafts, self->file, &request, &self->plan, error));
    describe_plan(self);
    const bool billions = info->parameters >= 1000000000;
    report(&self->options.observer, STOKER_LOG_INFO,
           "model: %s (%s), %.*f%s parameters, %s, %.2f bits per weight", info->name,
           info->architecture, billions ? 2 : 1, (double)info->parameters / (billions ? 1e9 : 1e6),
           billions ? "B" : "M", info->weight_type,
           8 * (double)weight_bytes / (double)MAX(info->parameters, 1));
    plan_report(&self->plan);
    drafting_report(&self->drafts, &self->plan);
    return engine_create(&self->plan, &self->runner, error);
}

/* The int4 forms are a back end's own. Every other type is made here, for all of them. */
static stoker_status requantize(stoker_model *self, stoker_error *error) {
    stoker_model_options *options = &self->options;
    const char *type = options->requantize;
    if (!type || options->text_only || slice_starts_with(slice_of(type), SLICE("int4-")))
        return STOKER_OK;
    options->requantize = NULL;
    return model_file_requantize(&self->file, type, MAX(options->threads, 0), &options->observer,
                                 error);
}

/* The tokenizer and template are built beside the weights, so that they delay nothing. */
static stoker_status load(stoker_model *self, const char *path, stoker_error *error) {
    TRY(model_file_open(path, &self->file, error));
    TRY(requantize(self, error));
    text_task text = {self};
    if (self->options.text_only) {
        describe_file(self);
        load_text(&text);
    } else {
        thread helper;
        TRY(thread_start(&helper, load_text, &text, error));
        const stoker_status status = load_weights(self, error);
        thread_join(helper);
        TRY(status);
    }
    if (text.outcome.status != STOKER_OK)
        return FAIL(error, text.outcome.status, "%s", text.outcome.message);
    describe_text(self);
    return self->memory.failed ? FAIL_MEMORY(error) : STOKER_OK;
}

stoker_status stoker_model_load(const char *path, const stoker_model_options *options,
                                stoker_model **model, stoker_error *error) {
    *model = NULL;
    if (!path)
        return FAIL(error, STOKER_INVALID, "no path was given for the model");
    stoker_model *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    stoker_status status = copy_options(self, options, error);
    if (status == STOKER_OK)
        status = load(self, path, error);
    if (status == STOKER_OK)
        *model = self;
    else
        stoker_model_free(self);
    return status;
}

void stoker_model_free(stoker_model *model) {
    if (!model)
        return;
    engine_free(model->runner);
    plan_free(&model->plan);
    if (model->conversations)
        chat_free(model->conversations);
    tokenizer_free(model->vocabulary);
    drafting_free(&model->drafts);
    graph_free(model->network);
    model_file_free(model->file);
    arena_free(&model->memory);
    free(model);
}

const stoker_model_info *stoker_model_get_info(const stoker_model *model) {
    return &model->info;
}

stoker_model_stats stoker_model_get_stats(stoker_model *model) {
    return model->runner ? engine_get_stats(model->runner) : (stoker_model_stats){.healthy = true};
}

/* ---- A rank other than 0, whose model has no text and no engine ---- */

static stoker_status offer_layers(void *user, int context, remote_offer *offer,
                                  stoker_error *error) {
    stoker_model *self = user;
    graph_free(self->network);
    self->network = NULL;
    TRY(family_build_graph(self->file, context, &self->network, error));
    const plan_request request = {self->network, &self->options, fingerprint_of(self)};
    TRY(spread_rank_device(&request, &offer->target, error));
    offer->model = self->network;
    offer->options = plan_device_options(&request, &offer->target);
    return STOKER_OK;
}

static stoker_status work_for_rank_0(stoker_model *self, stoker_ranks *ranks, const char *path,
                                     stoker_error *error) {
    self->options.ranks = ranks;
    TRY(model_file_open(path, &self->file, error));
    TRY(requantize(self, error));
    return remote_work(ranks, offer_layers, self, error);
}

stoker_status stoker_ranks_work(stoker_ranks *ranks, const char *path,
                                const stoker_model_options *options, stoker_error *error) {
    if (!ranks || ranks->rank == 0 || !path)
        return FAIL(error, STOKER_INVALID, "only a rank other than 0 can work, and on a model");
    stoker_model *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    stoker_status status = copy_options(self, options, error);
    if (status == STOKER_OK)
        status = work_for_rank_0(self, ranks, path, error);
    stoker_model_free(self);
    return status;
}
