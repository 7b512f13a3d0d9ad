/* `stoker doctor`: what is there, whether it computes correctly, and how a model would do on it. */
#include "cli/doctor.h"

#include "base/machine.h"
#include "cli/bench.h"
#include "cli/doctor_advice.h"

#include <stdlib.h>

enum { REPORT_VERSION = 1, PROMPT_TOKENS = 256, GENERATED_TOKENS = 32 };

/* A test runs again until it has taken this long, or has run so often. */
static const double ENOUGH_SECONDS = 1;
enum { MOST_RUNS = 16 };

typedef struct doctor_settings {
    bool as_json, no_speed;
    int depth;
} doctor_settings;

#define AT(field) offsetof(doctor_settings, field)

static const option options[] = {
    {"--json", NULL, "Print JSON, to paste into a bug report", OPTION_FLAG, AT(as_json)},
    {"-d --n-depth", "N", "Measure speed at depth 0 and at this one, as far as it fits", OPTION_INT,
     AT(depth), 0, 1 << 22, "8192"},
    {"--no-speed", NULL, "Load no weights, and measure nothing", OPTION_FLAG, AT(no_speed)},
    {0},
};

typedef struct doctor {
    invocation *call;
    const doctor_settings *own;
    arena *memory;
    json report;
    buffer part; /* the JSON of the part that is being written */
    bool faulty;
} doctor;

/* ---- The report ---- */

/* A report is meant to be shared, so it does not name the user's home. */
static void hide_home(buffer *text) {
    const char *home = getenv("HOME");
    if (!home || strlen(home) < 2)
        return;
    buffer escaped = {0}, hidden = {0};
    json_write_escaped(&escaped, slice_of(home), false);
    buffer_append_string(&escaped, slice_ends_with(slice_of(home), SLICE("/")) ? "" : "/");
    slice rest = buffer_slice(text);
    for (size_t at;
         !escaped.failed && (at = slice_find(rest, buffer_slice(&escaped))) != NOT_FOUND;) {
        buffer_printf(&hidden, "%.*s~/", (int)at, rest.data);
        rest = slice_range(rest, at + escaped.size, rest.size);
    }
    buffer_append_slice(&hidden, rest);
    hidden.failed |= text->failed || escaped.failed;
    buffer_free(&escaped);
    buffer_free(text);
    *text = hidden;
}

/* Takes the part that was written. People see it at once, since the next may take minutes. */
static json finish_part(doctor *self, doctor_describer *describe) {
    const json *part = NULL;
    hide_home(&self->part);
    if (self->part.failed ||
        json_parse(self->memory, buffer_slice(&self->part), &part, NULL) != STOKER_OK)
        self->memory->failed = true;
    buffer_free(&self->part);
    progress_clear();
    if (part && !self->own->as_json) {
        buffer text = {0};
        describe(&text, part);
        print_text(buffer_slice(&text));
        buffer_free(&text);
    }
    return part ? *part : (json){.type = JSON_NULL};
}

/* ---- The machine ---- */

static void report_system(doctor *self, const hardware *machine) {
    buffer *out = &self->part;
    json_format(out,
                "{'stoker':%s,'name':%s,'kernel':%s,'architecture':%s,'fast_cores':%d,"
                "'memory_total':%D,'memory_free':%D,'accelerators':[",
                stoker_version(), machine->system_name, machine->kernel, machine->architecture,
                machine_thread_count(), (int64_t)machine_memory_total(),
                (int64_t)machine_memory_available());
    for (size_t i = 0; i < machine->accelerator_count; i++) {
        const accelerator *found = &machine->accelerators[i];
        json_format(out,
                    "%r{'name':%s,'id':%s,'address':%s,'kernel_driver':%s,'node':%s,"
                    "'accessible':%b,'window_bytes':%D}",
                    slice_of(i ? "," : ""), accelerator_name(found),
                    arena_printf(self->memory, "%04x:%04x", found->vendor, found->product),
                    found->address, found->kernel_driver, found->node, found->accessible,
                    (int64_t)found->window_bytes);
    }
    buffer_append_string(out, "]}");
    json_set(self->memory, &self->report, "system", finish_part(self, describe_system));
}

/* The devices that were named, or else all real ones. "vulkan" names each of vulkan:N. */
static bool is_wanted(const doctor *self, const json *found) {
    const char *name = json_string(json_get(found, "name"), ""), *named = self->call->model.device;
    if (!json_bool(json_get(found, "available"), false))
        return false;
    if (strcmp(named, "auto") == 0)
        return !slice_is(json_slice(json_get(found, "kind")), "software");
    while (*named) {
        const slice one = next_word(&named, ",");
        if (slice_starts_with(slice_of(name), one) && strchr(":.", name[one.size]))
            return true;
    }
    return false;
}

/* The library's start-up lines would only repeat the report. */
static stoker_model_options options_for(const doctor *self, const json *found) {
    stoker_model_options chosen = self->call->model;
    if (found)
        chosen.device = json_string(json_get(found, "name"), "");
    if (!self->call->verbose)
        chosen.observer.log = NULL;
    return chosen;
}

static void test_device(doctor *self, const json *found) {
    const stoker_model_options chosen = options_for(self, found);
    stoker_error error;
    double difference;
    const bool passed = stoker_self_test(&chosen, &difference, &error) == STOKER_OK;
    json_format(&self->part, "{'passed':%b,'difference':%f,'problem':%s}", passed, difference,
                passed ? NULL : error.message);
    self->faulty |= !passed;
}

static json report_devices(doctor *self, const json *devices) {
    json tested = {.type = JSON_ARRAY};
    JSON_EACH (found, devices) {
        if (slice_is(json_slice(json_get(found, "name")), "reference"))
            continue;
        buffer_append_char(&self->part, '{');
        JSON_EACH (member, found)
            json_format(&self->part, "%S:%j,", member->key, member);
        json_format(&self->part, "'self_test':");
        if (is_wanted(self, found))
            test_device(self, found);
        else
            buffer_append_string(&self->part, "null");
        buffer_append_char(&self->part, '}');
        json_push(self->memory, &tested, finish_part(self, describe_tested_device));
    }
    json_set(self->memory, &self->report, "devices", tested);
    return tested;
}

/* ---- The model ---- */

static bool thinking_switches(const stoker_model *model) {
    const stoker_message question = {.role = "user", .content = SLICE("Hello")};
    stoker_request request = {.messages = &question, .message_count = 1};
    char *prompts[2] = {0};
    size_t size;
    for (size_t i = 0; i < COUNT_OF(prompts); i++) {
        request.reasoning = i ? STOKER_REASONING_ON : STOKER_REASONING_OFF;
        stoker_error error;
        stoker_render(model, &request, &prompts[i], &size, NULL, NULL, &error);
    }
    const bool differ = prompts[0] && prompts[1] && strcmp(prompts[0], prompts[1]) != 0;
    stoker_free(prompts[0]);
    stoker_free(prompts[1]);
    return differ;
}

static void write_model(doctor *self, const stoker_model *model) {
    const stoker_model_info *info = stoker_model_get_info(model);
    const char *tools = !info->chat_template    ? "none"
                        : info->has_tool_syntax ? "native"
                                                : "generic";
    const char *thinking = !info->has_reasoning       ? "none"
                           : thinking_switches(model) ? "switch"
                                                      : "fixed";
    json_format(&self->part,
                "{'name':%s,'architecture':%s,'weight_type':%s,'parameters':%D,'file_size':%D,"
                "'tools':%s,'thinking':%s,",
                info->name, info->architecture, info->weight_type, (int64_t)info->parameters,
                (int64_t)info->file_size, tools, thinking);
    stoker_fit fit;
    stoker_error error;
    if (stoker_model_fit(model, &self->call->model, &fit, &error) == STOKER_OK)
        json_format(&self->part, "'device':%s,'reason':%s,'problem':null}", fit.device, fit.reason);
    else
        json_format(&self->part, "'problem':%s}", error.message);
}

typedef struct measurement {
    bench_streams streams;
    bool on_card;
    energy_meter meter;
} measurement;

static stoker_status write_speed(doctor *self, measurement *taken, bench_test test, buffer *out,
                                 stoker_error *error) {
    double seconds = 0;
    int tokens = 0;
    energy_start(self->memory, "", taken->on_card, &taken->meter);
    for (int run = 0; run < MOST_RUNS && seconds < ENOUGH_SECONDS; run++) {
        double once;
        TRY(bench_run_streams(&taken->streams, test, &once, error));
        seconds += once;
        tokens += test.prompt + test.generated;
    }
    json_format(out, "{'tokens_per_second':%f,'joules_per_token':%f}", tokens / seconds,
                energy_joules(&taken->meter) / tokens);
    return STOKER_OK;
}

static stoker_status write_depth(doctor *self, measurement *taken, int depth, int prompt,
                                 buffer *out, stoker_error *error) {
    double seconds;
    /* At depth 0 this warms the device up, and at any other it fills the context. */
    const bench_test before = depth ? (bench_test){.depth = depth} : (bench_test){prompt, 1};
    TRY(bench_run_streams(&taken->streams, before, &seconds, error));
    json_format(out, "%r{'depth':%d,'prompt':", slice_of(depth ? "," : ""), depth);
    TRY(write_speed(self, taken, (bench_test){prompt, 0, depth}, out, error));
    json_format(out, ",'generation':");
    TRY(write_speed(self, taken, (bench_test){0, MIN(prompt, GENERATED_TOKENS), depth}, out,
                    error));
    buffer_append_char(out, '}');
    return STOKER_OK;
}

static stoker_status write_speeds(doctor *self, const char *path, const json *found, int context,
                                  stoker_error *error) {
    const int prompt = CLAMP(context / 4, 1, PROMPT_TOKENS);
    const int depths[] = {0, MIN(self->own->depth, context - 2 * prompt)};
    stoker_model_options chosen = options_for(self, found);
    chosen.context = MIN(context, depths[1] + 2 * prompt);
    chosen.parallel = 1;
    chosen.no_drafts = true;
    chosen.disk_cache = 0;
    stoker_reply *reply = NULL;
    measurement taken = {
        .streams = {.count = 1, .replies = &reply, .quiet = self->call->quiet},
        .on_card = !json_bool(json_get(found, "shares_host_memory"), true),
    };
    if (!(taken.streams.tokens = ARENA_NEW(self->memory, int32_t, chosen.context + 1)))
        return FAIL_MEMORY(error);
    TRY(stoker_model_load(path, &chosen, &taken.streams.model, error));
    buffer speeds = {0};
    stoker_status status = STOKER_OK;
    for (int i = 0; i < 1 + (depths[1] > 0) && status == STOKER_OK; i++)
        status = write_depth(self, &taken, depths[i], prompt, &speeds, error);
    if (status == STOKER_OK)
        json_format(&self->part, "'speeds':[%r],'energy_needs_root':%b,", buffer_slice(&speeds),
                    taken.meter.denied);
    self->part.failed |= speeds.failed;
    buffer_free(&speeds);
    stoker_model_free(taken.streams.model);
    return status;
}

static void write_placement(doctor *self, const char *path, const stoker_model *model,
                            const json *found) {
    const stoker_model_options chosen = options_for(self, found);
    stoker_fit fit;
    stoker_error error;
    stoker_status status = stoker_model_fit(model, &chosen, &fit, &error);
    json_format(&self->part, "{'device':%s,'fits':%b,", chosen.device, status == STOKER_OK);
    if (status == STOKER_OK) {
        json_format(&self->part,
                    "'weight_bytes':%D,'memory':%D,'pages_weights':%b,'context':%d,"
                    "'largest_context':%d,",
                    (int64_t)fit.weight_bytes, (int64_t)fit.memory, fit.pages_weights, fit.context,
                    fit.largest_context);
        if (!self->own->no_speed)
            status = write_speeds(self, path, found, fit.largest_context, &error);
        self->faulty |= status != STOKER_OK;
    }
    json_format(&self->part, "'problem':%s}", status == STOKER_OK ? NULL : error.message);
}

static void report_model(doctor *self, const json *tested) {
    stoker_model_options reading = options_for(self, NULL);
    reading.text_only = true;
    stoker_model *model = NULL;
    stoker_error error;
    const char *path;
    if (invocation_model_path(self->call, &path, &error) == STOKER_OK &&
        stoker_model_load(path, &reading, &model, &error) == STOKER_OK)
        write_model(self, model);
    else
        json_format(&self->part, "{'problem':%s}", error.message);
    const json examined = finish_part(self, describe_examined_model);
    self->faulty |= json_is_set(json_get(&examined, "problem"));
    json_set(self->memory, &self->report, "model", examined);

    json placements = {.type = JSON_ARRAY};
    JSON_EACH (found, tested) {
        if (!model || !json_bool(json_get(json_get(found, "self_test"), "passed"), false))
            continue;
        write_placement(self, path, model, found);
        json_push(self->memory, &placements, finish_part(self, describe_placement));
    }
    json_set(self->memory, &self->report, "placements", placements);
    stoker_model_free(model);
}

/* ---- The command ---- */

static stoker_status find_devices(doctor *self, const json **devices, stoker_error *error) {
    char *text;
    TRY(stoker_devices(&text, error));
    const stoker_status status = json_parse(self->memory, slice_of(text), devices, error);
    stoker_free(text);
    return status;
}

static stoker_status examine(doctor *self, stoker_error *error) {
    hardware machine;
    const json *devices;
    if (!hardware_survey(self->memory, "", &machine))
        return FAIL_MEMORY(error);
    report_system(self, &machine);
    TRY(find_devices(self, &devices, error));
    const json tested = report_devices(self, devices);

    buffer_append_char(&self->part, '[');
    advice_write(&machine, devices, &self->part);
    buffer_append_char(&self->part, ']');
    json_set(self->memory, &self->report, "advice", finish_part(self, describe_advice));

    if (self->call->model_path || self->call->repository)
        report_model(self, &tested);
    if (self->own->as_json) {
        json_write(&self->part, &self->report, &(json_style){",", ": ", "  "});
        buffer_append_char(&self->part, '\n');
    }
    if (self->memory->failed || self->part.failed)
        return FAIL_MEMORY(error);
    print_text(buffer_slice(&self->part));
    JSON_EACH (found, &tested)
        if (json_is_set(json_get(found, "self_test")))
            return STOKER_OK;
    return FAIL(error, STOKER_DEVICE, "there is no device %s to test", self->call->model.device);
}

static int run(invocation *call) {
    if (call->model.requantize &&
        !slice_starts_with(slice_of(call->model.requantize), SLICE("int4-")))
        return print_usage_error(call, "to try a GGUF type, write it with `stoker quantize` first");
    doctor self = {call, call->own, &call->memory, {.type = JSON_OBJECT}};
    json_set(self.memory, &self.report, "version",
             (json){.type = JSON_INTEGER, .integer = REPORT_VERSION});
    stoker_error error;
    const stoker_status status = examine(&self, &error);
    buffer_free(&self.part);
    if (status != STOKER_OK)
        return print_failure(&error);
    return self.faulty ? EXIT_FAILURE : EXIT_SUCCESS;
}

const command doctor_command = {
    .name = "doctor",
    .summary = "Test each device and say what is missing; with a model, how it fits and how fast",
    .examples = "stoker doctor\n"
                "stoker doctor -m model.gguf\n"
                "stoker doctor -m model.gguf -d 2048 --json   # for a bug report\n",
    .uses = USES_SOURCE | USES_DEVICE,
    .options = options,
    .options_size = sizeof(doctor_settings),
    .run = run,
};
