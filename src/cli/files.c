/* The commands that load no model: pull, quantize, inspect and devices. */
#include "base/console.h"
#include "base/json.h"
#include "cli/cli.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct file_settings {
    bool as_json;
    int threads;
} file_settings;

static const option json_options[] = {
    {"--json", NULL, "Print JSON", OPTION_FLAG, offsetof(file_settings, as_json)},
    {0},
};

static const option quantize_options[] = {
    {"-t --threads", "N", "CPU threads (default: one for each fast core)", OPTION_INT,
     offsetof(file_settings, threads), 0, 1024},
    {0},
};

/* ---- pull and quantize ---- */

static int pull(invocation *call) {
    const string_list *operands = &call->arguments.operands;
    if (call->model_path || (operands->count == 1) == (call->repository != NULL))
        return print_usage_error(call,
                                 "name one repository, as in owner/name or owner/name:Q4_K_M");
    stoker_error error;
    char *path;
    if (stoker_pull(call->repository ? call->repository : operands->items[0], true,
                    &call->model.observer, &path, &error) != STOKER_OK)
        return print_failure(&error);
    progress_clear();
    print_text(slice_of(path));
    print_text(SLICE("\n"));
    stoker_free(path);
    return EXIT_SUCCESS;
}

static int quantize(invocation *call) {
    const file_settings *own = call->own;
    const bool named = call->model_path || call->repository;
    const char *const *operands = call->arguments.operands.items;
    const size_t count = call->arguments.operands.count;
    if (count != (named ? 2 : 3))
        return print_usage_error(call, "quantize needs a source, a target and a type");
    const char *source = operands[0];
    stoker_error error;
    console_catch_interrupts(); /* so that the unfinished file is removed */
    if ((named && invocation_model_path(call, &source, &error) != STOKER_OK) ||
        stoker_quantize(source, operands[count - 2], operands[count - 1], own->threads,
                        &call->model.observer, &error) != STOKER_OK)
        return print_failure(&error);
    return EXIT_SUCCESS;
}

/* ---- inspect and devices ---- */

static bool is_container(const json *value) {
    return value->type == JSON_ARRAY || value->type == JSON_OBJECT;
}

static void describe_scalar(buffer *out, const json *value) {
    const bool is_size =
        slice_find(value->key, SLICE("bytes")) != NOT_FOUND || slice_is(value->key, "file_size");
    if (value->type == JSON_STRING)
        json_write_escaped(out, value->string, false); /* keeps a file's text on its line */
    else if (value->type == JSON_INTEGER && is_size)
        buffer_append_string(out, size_text_of((uint64_t)value->integer).text);
    else if (value->type == JSON_REAL)
        buffer_printf(out, "%.4g", value->real);
    else if (value->type == JSON_BOOL)
        buffer_append_string(out, value->boolean ? "yes" : "no");
    else
        json_write(out, value, NULL);
}

static void describe_value(buffer *out, const json *value) {
    if (!is_container(value)) {
        describe_scalar(out, value);
        return;
    }
    JSON_EACH (item, value) {
        buffer_printf(out, "%s%.*s%s", item == value->items ? "" : ", ", SLICE_ARGS(item->key),
                      item->key.size ? " " : "");
        describe_scalar(out, item);
    }
}

/* A line for each member, and an indented line for each member of those. */
static void describe_members(buffer *out, const json *object, bool verbose) {
    JSON_EACH (member, object) {
        const bool detail = slice_is(member->key, "metadata") || slice_is(member->key, "tensors");
        if (member->type == JSON_NULL || (detail && !verbose))
            continue;
        buffer_printf(out, "%.*s:%s", SLICE_ARGS(member->key), is_container(member) ? "" : " ");
        if (!is_container(member))
            describe_scalar(out, member);
        JSON_EACH (item, member) {
            buffer_printf(out, "\n  %.*s%s", SLICE_ARGS(item->key), item->key.size ? ": " : "");
            describe_value(out, item);
        }
        buffer_append_char(out, '\n');
    }
}

static void describe_model(buffer *out, const json *model) {
    describe_members(out, model, false);
}

static void describe_model_fully(buffer *out, const json *model) {
    describe_members(out, model, true);
}

static void describe_devices(buffer *out, const json *devices) {
    JSON_EACH (each, devices) {
        buffer_printf(out, "%-16s", json_string(json_get(each, "name"), ""));
        if (!json_bool(json_get(each, "available"), false)) {
            buffer_printf(out, "not available: %s\n", json_string(json_get(each, "reason"), ""));
            continue;
        }
        const char *driver = json_string(json_get(each, "driver"), "");
        buffer_printf(
            out, "%s (%s), %s free of %s\n%-16s%s%s%s\n",
            json_string(json_get(each, "description"), ""), json_string(json_get(each, "kind"), ""),
            size_text_of((uint64_t)json_integer(json_get(each, "memory_free"), 0)).text,
            size_text_of((uint64_t)json_integer(json_get(each, "memory_total"), 0)).text, "",
            json_string(json_get(each, "features"), ""), *driver ? "; driver: " : "", driver);
    }
}

/* Prints and frees what the library handed over. */
static int print_report(invocation *call, char *report_text,
                        void (*describe)(buffer *out, const json *value)) {
    const file_settings *own = call->own;
    const json *value;
    stoker_error error;
    buffer out = {0};
    stoker_status status = json_parse(&call->memory, slice_of(report_text), &value, &error);
    if (status == STOKER_OK && own->as_json) {
        json_write(&out, value, &(json_style){",", ": ", "  "});
        buffer_append_char(&out, '\n');
    } else if (status == STOKER_OK) {
        describe(&out, value);
    }
    if (out.failed)
        status = FAIL_MEMORY(&error);
    if (status == STOKER_OK)
        print_text(buffer_slice(&out));
    buffer_free(&out);
    stoker_free(report_text);
    return status == STOKER_OK ? EXIT_SUCCESS : print_failure(&error);
}

static int inspect(invocation *call) {
    const string_list *operands = &call->arguments.operands;
    if ((operands->count == 1) == (call->model_path || call->repository))
        return print_usage_error(call, "name one model");
    const char *path = operands->count ? operands->items[0] : NULL;
    char *report_text;
    stoker_error error;
    if ((!path && invocation_model_path(call, &path, &error) != STOKER_OK) ||
        stoker_inspect(path, &report_text, &error) != STOKER_OK)
        return print_failure(&error);
    return print_report(call, report_text, call->verbose ? describe_model_fully : describe_model);
}

static int devices(invocation *call) {
    char *report_text;
    stoker_error error;
    if (stoker_devices(&report_text, &error) != STOKER_OK)
        return print_failure(&error);
    return print_report(call, report_text, describe_devices);
}

static int cache(invocation *call) {
    const string_list *operands = &call->arguments.operands;
    const bool clear = operands->count > 0;
    if (clear && strcmp(operands->items[0], "clear") != 0)
        return print_usage_error(call, "the only action is clear, not \"%s\"", operands->items[0]);
    char *folder;
    uint64_t bytes;
    stoker_error error;
    if (stoker_disk_cache(clear, &folder, &bytes, &error) != STOKER_OK)
        return print_failure(&error);
    printf("%s%s of prompts in %s\n", clear ? "deleted " : "", size_text_of(bytes).text, folder);
    stoker_free(folder);
    return EXIT_SUCCESS;
}

const command cache_command = {
    .name = "cache",
    .operands = "[clear]",
    .max_operands = 1,
    .summary = "Show or delete the prompts that are kept on disk",
    .examples = "stoker cache\nstoker cache clear\n",
    .run = cache,
};

const command pull_command = {
    .name = "pull",
    .operands = "REPO[:QUANT]",
    .max_operands = 1,
    .summary = "Download a model from Hugging Face, and print its path",
    .examples = "stoker pull HuggingFaceTB/SmolLM2-360M-Instruct\n",
    .uses = USES_SOURCE,
    .run = pull,
};

const command quantize_command = {
    .name = "quantize",
    .operands = "SOURCE TARGET TYPE",
    .min_operands = 2,
    .max_operands = 3,
    .summary = "Write a model as a GGUF of a type such as Q8_0, Q6_K or Q4_K_M",
    .examples = "stoker quantize model-bf16.gguf model-q4_k_m.gguf Q4_K_M\n"
                "stoker quantize -hf HuggingFaceTB/SmolLM2-360M-Instruct smol-q8_0.gguf Q8_0\n",
    .uses = USES_SOURCE,
    .options = quantize_options,
    .options_size = sizeof(file_settings),
    .run = quantize,
};

const command inspect_command = {
    .name = "inspect",
    .operands = "PATH",
    .max_operands = 1,
    .summary = "Say what a model file holds and what it needs",
    .examples = "stoker inspect model.gguf\n"
                "stoker inspect model.gguf -v   # with every key and tensor\n",
    .uses = USES_SOURCE,
    .options = json_options,
    .options_size = sizeof(file_settings),
    .run = inspect,
};

const command devices_command = {
    .name = "devices",
    .summary = "List the devices that can run a model",
    .examples = "stoker devices --json\n",
    .options = json_options,
    .options_size = sizeof(file_settings),
    .run = devices,
};
