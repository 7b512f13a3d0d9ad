/* Runs a model on the devices named, without the engine, and writes its logits to standard output
 * as f32.
 *
 * Standard input holds the steps as int32: the number of parts, and for each part its sequence,
 * whether it is a prompt, its number of outputs, its number of tokens, and the tokens. */
#include "engine/spread.h"
#include "families/family.h"
#include "tests/backend/driver.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_PARTS = 8, MAX_PROPERTIES = 8, PART_HEADER = 4 };

typedef struct request {
    const char *path, *device;
    const char *properties[MAX_PROPERTIES + 1];
    backend_options options;
    stoker_model_options placement;
} request;

static bool parse_arguments(int argc, char **argv, request *asked) {
    static const struct option known[] = {
        {"device", required_argument, NULL, 'd'},
        {"isa", required_argument, NULL, 'i'},
        {"threads", required_argument, NULL, 't'},
        {"context", required_argument, NULL, 'c'},
        {"rows", required_argument, NULL, 'r'},
        {"sequences", required_argument, NULL, 's'},
        {"kv", required_argument, NULL, 'k'},
        {"property", required_argument, NULL, 'p'},
        {"shares", required_argument, NULL, 'S'},
        {"prefill", required_argument, NULL, 'P'},
        {"layers", required_argument, NULL, 'L'},
        {"experts", required_argument, NULL, 'E'},
        {0},
    };
    *asked = (request){.device = "reference", .options = {.threads = 1, .limits = {1, 1, 1, 1}}};
    backend_options *options = &asked->options;
    options->properties = asked->properties;
    for (int flag, properties = 0; (flag = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        const int number = optarg ? (int)strtol(optarg, NULL, 10) : 0;
        if (flag == 'd')
            asked->device = optarg;
        else if (flag == 'i')
            options->isa = optarg;
        else if (flag == 't')
            options->threads = number;
        else if (flag == 'c')
            options->limits.context = number;
        else if (flag == 'r')
            options->limits.rows = options->limits.outputs = number;
        else if (flag == 's' && number <= MAX_PARTS)
            options->limits.sequences = number;
        else if (flag == 'k')
            options->key_type = options->value_type = optarg;
        else if (flag == 'p' && properties < MAX_PROPERTIES)
            asked->properties[properties++] = optarg;
        else if (flag == 'S')
            asked->placement.shares = optarg;
        else if (flag == 'P')
            asked->placement.prefill_device = optarg;
        else if (flag == 'L')
            asked->placement.device_layers = number;
        else if (flag == 'E')
            asked->placement.cpu_expert_layers = number;
        else
            return false;
    }
    asked->path = argv[optind];
    return optind + 1 == argc;
}

static void run_steps(driver *running, int vocabulary, slice script) {
    const int32_t *next = (const int32_t *)script.data;
    const int32_t *const end = next + script.size / sizeof *next;
    while (next < end) {
        driver_rows parts[MAX_PARTS];
        const int part_count = *next++;
        size_t outputs = 0;
        for (int i = 0; i < part_count; i++) {
            parts[i] = (driver_rows){.sequence = next[0],
                                     .is_prompt = next[1],
                                     .outputs = next[2],
                                     .count = next[3],
                                     .tokens = next + PART_HEADER};
            outputs += (size_t)parts[i].outputs;
            next += PART_HEADER + parts[i].count;
        }
        const step_result result = driver_step(running, parts, part_count, 0);
        if (outputs > 0)
            fwrite(result.logits, sizeof(float) * (size_t)vocabulary, outputs, stdout);
    }
}

static stoker_status run_graph(const request *asked, const graph *model, slice script,
                               stoker_error *error) {
    const backend_options *options = &asked->options;
    stoker_model_options placement = asked->placement;
    placement.device = asked->device;
    placement.threads = options->threads;
    placement.isa = options->isa;
    placement.key_type = placement.value_type = options->key_type;
    placement.openvino_properties = placement.vulkan_options = options->properties;
    placement.context = options->limits.context;
    engine_plan plan;
    driver *running = NULL;
    TRY(plan_spread(&(plan_request){model, &placement}, &plan, error));
    const stoker_status status = driver_create(&plan.target, model, *options, &running, error);
    if (status == STOKER_OK)
        run_steps(running, model->vocabulary, script);
    driver_free(running);
    plan_free(&plan);
    return status;
}

int main(int argc, char **argv) {
    request asked;
    if (!parse_arguments(argc, argv, &asked)) {
        fputs("usage: dump_logits MODEL [--device NAME] [--isa NAME] [--threads N] [--kv TYPE] "
              "[--property KEY=VALUE] [--context N] [--rows N] [--sequences N] [--shares A,B] "
              "[--prefill NAME] [--layers N] [--experts N] < STEPS\n",
              stderr);
        return 2;
    }
    stoker_error error = {0};
    buffer script = {0};
    model_file *file = NULL;
    graph *model = NULL;
    stoker_status status = file_read(NULL, &script, &error);
    if (status == STOKER_OK)
        status = model_file_open(asked.path, &file, &error);
    if (status == STOKER_OK)
        status = family_build_graph(file, asked.options.limits.context, &model, &error);
    if (status == STOKER_OK && script.size > 0)
        status = run_graph(&asked, model, buffer_slice(&script), &error);
    if (status != STOKER_OK)
        fprintf(stderr, "%s\n", error.message);
    graph_free(model);
    model_file_free(file);
    buffer_free(&script);
    return status != STOKER_OK;
}
