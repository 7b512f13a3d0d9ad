/* `stoker bench`: speed through the same requests that users make, with llama-bench's flags. */
#include "cli/bench.h"

#include "base/file.h"
#include "base/random.h"
#include "base/thread.h"
#include "cli/cli.h"

#include <stdlib.h>

enum { MAX_TOKENS = 1 << 22, WARM_UP_TOKENS = 2 };

typedef struct bench_settings {
    string_list prompts, generations, pairs, depths;
    int repetitions, format;
    bool no_warm_up;
} bench_settings;

#define AT(field) offsetof(bench_settings, field)

static const option bench_options[] = {
    {"-p --n-prompt", "N,...", "Prompt tokens to read; 0 for no such test", OPTION_LIST,
     AT(prompts), .fallback = "512"},
    {"-n --n-gen", "N,...", "Tokens to generate; 0 for no such test", OPTION_LIST, AT(generations),
     .fallback = "128"},
    {"-pg", "P,N", "Read a prompt and then generate, timed together; repeatable", OPTION_LIST,
     AT(pairs)},
    {"-d --n-depth", "N,...", "Tokens already in the context", OPTION_LIST, AT(depths),
     .fallback = "0"},
    {"-r --repetitions", "N", "Times that each test runs", OPTION_INT, AT(repetitions), 1, 100000,
     "5"},
    {"-o --output", "md|json|jsonl|csv", "The format", OPTION_CHOICE, AT(format), .fallback = "md"},
    {"--no-warmup", NULL, "Do not run each test once before timing it", OPTION_FLAG,
     AT(no_warm_up)},
    {"--progress", NULL, NULL, OPTION_IGNORED},
    {0},
};

typedef ARRAY(int) int_list;

/* One shared option, and the values that it takes in turn. */
typedef struct axis {
    option_use use;
    string_list values;
} axis;

typedef struct bench {
    invocation *call;
    const bench_settings *own;
    ARRAY(bench_test) tests;
    ARRAY(axis) axes;
    int context;
    bench_report report;
} bench;

/* ---- The lists ---- */

static stoker_status split(arena *memory, const char *text, string_list *parts,
                           stoker_error *error) {
    for (;; text++) {
        const size_t size = strcspn(text, ",");
        const char *part = arena_copy(memory, text, size);
        if (!part || !ARRAY_PUSH(parts, part))
            return FAIL_MEMORY(error);
        text += size;
        if (!*text)
            return STOKER_OK;
    }
}

static stoker_status read_numbers(arena *memory, const char *name, const string_list *texts,
                                  int_list *numbers, stoker_error *error) {
    const option number = {name, .type = OPTION_INT, .max = MAX_TOKENS};
    string_list parts = {0};
    stoker_status status = STOKER_OK;
    for (size_t i = 0; i < texts->count && status == STOKER_OK; i++)
        status = split(memory, texts->items[i], &parts, error);
    if (status == STOKER_OK && !ARRAY_RESERVE(numbers, parts.count))
        status = FAIL_MEMORY(error);
    for (size_t i = 0; i < parts.count && status == STOKER_OK; i++)
        status = option_store(&number, parts.items[i], &numbers->items[numbers->count++], error);
    free(parts.items);
    return status;
}

static bool add_test(bench *self, bench_test test) {
    self->context = MAX(self->context, test.depth + test.prompt + test.generated + 2);
    return test.prompt + test.generated == 0 || ARRAY_PUSH(&self->tests, test);
}

static stoker_status combine_tests(bench *self, const int_list lists[4], stoker_error *error) {
    const int_list *prompts = &lists[0], *generations = &lists[1], *pairs = &lists[2];
    if (pairs->count != 2 * self->own->pairs.count)
        return FAIL(error, STOKER_INVALID, "-pg takes two numbers, as in 512,128");
    bool added = true;
    for (size_t d = 0; d < lists[3].count; d++) {
        const int depth = lists[3].items[d];
        for (size_t i = 0; i < prompts->count; i++)
            added &= add_test(self, (bench_test){prompts->items[i], 0, depth});
        for (size_t i = 0; i < generations->count; i++)
            added &= add_test(self, (bench_test){0, generations->items[i], depth});
        for (size_t i = 0; i < pairs->count; i += 2)
            added &= add_test(self, (bench_test){pairs->items[i], pairs->items[i + 1], depth});
    }
    if (!added)
        return FAIL_MEMORY(error);
    return self->tests.count
               ? STOKER_OK
               : FAIL(error, STOKER_INVALID, "-p 0 and -n 0 leave nothing to measure");
}

static stoker_status list_tests(bench *self, stoker_error *error) {
    const bench_settings *own = self->own;
    const string_list *texts[] = {&own->prompts, &own->generations, &own->pairs, &own->depths};
    static const char *const names[] = {"-p", "-n", "-pg", "-d"};
    int_list lists[4] = {0};
    stoker_status status = STOKER_OK;
    for (size_t i = 0; i < COUNT_OF(lists) && status == STOKER_OK; i++)
        status = read_numbers(&self->call->memory, names[i], texts[i], &lists[i], error);
    if (status == STOKER_OK)
        status = combine_tests(self, lists, error);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        free(lists[i].items);
    return status;
}

static stoker_status list_axes(bench *self, stoker_error *error) {
    const arguments *given = &self->call->arguments;
    for (const option_use *use = given->uses.items; use != given->uses.items + given->uses.count;
         use++) {
        if (use->table == bench_options || use->row->type == OPTION_IGNORED)
            continue;
        const bool varies = use->text && use->row->type != OPTION_LIST;
        size_t at = varies ? 0 : self->axes.count;
        while (at < self->axes.count && self->axes.items[at].use.row != use->row)
            at++;
        if (at == self->axes.count && !ARRAY_PUSH(&self->axes, (axis){*use}))
            return FAIL_MEMORY(error);
        string_list *values = &self->axes.items[at].values;
        if (varies && !(use->table == source_options && file_stat(use->text).exists))
            TRY(split(&self->call->memory, use->text, values, error));
        else if (!ARRAY_PUSH(values, use->text))
            return FAIL_MEMORY(error);
        self->report.settings_vary |= values->count > 1 && use->table == device_options;
    }
    return STOKER_OK;
}

/* ---- Measuring ---- */

/* Each stream has a context of its own, which is the same in every run, and then new tokens. */
static stoker_status submit(bench_streams *self, int stream, bench_test test, stoker_error *error) {
    const uint32_t vocabulary = (uint32_t)stoker_model_get_info(self->model)->vocabulary;
    const bool timed = test.prompt + test.generated > 0;
    const int count = test.depth + (timed ? MAX(test.prompt, 1) : 0);
    uint64_t own = (uint64_t)stream + 1;
    for (int i = 0; i < count; i++)
        self->tokens[i] = (int32_t)random_below(i < test.depth ? &own : &self->random, vocabulary);
    /* Varied tokens, since a reply that repeats itself would keep its experts in the CPU's cache.
     */
    const stoker_sampling sampling = {
        .temperature = 1000, .top_k = 40, .top_p = 1, .repeat_penalty = 1, .seed = stream};
    const stoker_request request = {
        .tokens = self->tokens,
        .token_count = (size_t)count,
        .sampling = &sampling,
        .max_tokens = timed ? test.generated + 1 : -1,
        .ignore_eos = true,
        .reuse_limit = (size_t)test.depth + 1,
        .transient = timed,
    };
    return stoker_submit(self->model, &request, &self->replies[stream], error);
}

static stoker_status await(const bench_streams *self, int stream, bench_test test,
                           stoker_usage *usage, stoker_error *error) {
    const bool timed = test.prompt + test.generated > 0;
    stoker_event event;
    do {
        TRY(stoker_reply_next(self->replies[stream], -1, &event, error));
        if (!timed && !self->quiet)
            progress_show("filling the context", (uint64_t)event.usage.read_tokens,
                          (uint64_t)test.depth);
    } while (event.type != STOKER_EVENT_END);
    *usage = event.usage;
    if (timed && usage->generated_tokens <= test.generated)
        return FAIL(error, STOKER_OVERFLOW, "the test needs a longer context than -c gives");
    if (timed && usage->cached_tokens != test.depth)
        return FAIL(error, STOKER_NO_MEMORY, "the cache cannot hold %d contexts of %d tokens",
                    self->count, test.depth);
    return STOKER_OK;
}

stoker_status bench_run_streams(bench_streams *self, bench_test test, double *seconds,
                                stoker_error *error) {
    const double start = clock_seconds();
    stoker_status status = STOKER_OK;
    for (int i = 0; i < self->count && status == STOKER_OK; i++)
        status = submit(self, i, test, error);
    *seconds = 0;
    for (int i = 0; i < self->count && status == STOKER_OK; i++) {
        stoker_usage usage = {0};
        status = await(self, i, test, &usage, error);
        *seconds = MAX(*seconds, usage.generation_seconds);
    }
    if (test.prompt)
        *seconds = clock_seconds() - start;
    for (int i = 0; i < self->count; i++) {
        stoker_reply_free(self->replies[i]);
        self->replies[i] = NULL;
    }
    return status;
}

static stoker_status run_tests(bench *self, invocation *variant, stoker_model *model,
                               stoker_error *error) {
    const stoker_model_info *info = stoker_model_get_info(model);
    bench_streams all = {
        .model = model,
        .count = info->parallel,
        .replies = ARENA_NEW(&variant->memory, stoker_reply *, info->parallel),
        .tokens = ARENA_NEW(&variant->memory, int32_t, self->context),
        .quiet = variant->quiet,
    };
    double *seconds = ARENA_NEW(&variant->memory, double, self->own->repetitions);
    if (variant->memory.failed)
        return FAIL_MEMORY(error);
    for (size_t t = 0; t < self->tests.count; t++) {
        const bench_test test = self->tests.items[t];
        if (test.depth)
            TRY(bench_run_streams(&all, (bench_test){.depth = test.depth}, seconds, error));
        const bench_test warm_up = {test.prompt, MIN(test.generated, WARM_UP_TOKENS), test.depth};
        if (!self->own->no_warm_up)
            TRY(bench_run_streams(&all, warm_up, seconds, error));
        for (int i = 0; i < self->own->repetitions; i++) {
            if (!variant->quiet)
                progress_show("measuring", (uint64_t)i, (uint64_t)self->own->repetitions);
            TRY(bench_run_streams(&all, test, &seconds[i], error));
        }
        const char *path = variant->model_path ? variant->model_path : variant->repository;
        const bench_result result = {variant, path, info, test, seconds, self->own->repetitions};
        TRY(bench_report_add(&self->report, &result, error));
    }
    return STOKER_OK;
}

static int load_and_run(bench *self, invocation *variant) {
    variant->model.no_drafts = true;
    variant->model.parallel = MAX(variant->model.parallel, 1);
    if (!variant->model.context)
        variant->model.context = self->context;
    stoker_model *model;
    stoker_error error;
    int status = invocation_load(variant, &model);
    if (status == EXIT_SUCCESS && run_tests(self, variant, model, &error) != STOKER_OK)
        status = print_failure(&error);
    stoker_model_free(model);
    return status;
}

/* Visits every choice of one value for each axis from `index` on. `uses` has room for them all. */
static int visit_variants(bench *self, option_use *uses, size_t index, bool only_check) {
    int status = EXIT_SUCCESS;
    if (index == self->axes.count) {
        invocation variant = {.command = self->call->command, .arguments.uses = {uses, index}};
        variant.model.ranks = self->call->model.ranks;
        status = invocation_prepare(&variant);
        if (status == EXIT_SUCCESS && !only_check)
            status = load_and_run(self, &variant);
        invocation_release(&variant);
        return status;
    }
    const axis *varied = &self->axes.items[index];
    for (size_t i = 0; i < varied->values.count && status == EXIT_SUCCESS; i++) {
        uses[index] = varied->use;
        uses[index].text = varied->values.items[i];
        status = visit_variants(self, uses, index + 1, only_check);
    }
    return status;
}

static int run(invocation *call) {
    bench self = {.call = call, .own = call->own};
    self.report.format = (bench_format)self.own->format;
    option_use *uses = ARENA_NEW(&call->memory, option_use, call->arguments.uses.count);
    stoker_error error;
    stoker_status listed = uses ? list_tests(&self, &error) : FAIL_MEMORY(&error);
    if (listed == STOKER_OK)
        listed = list_axes(&self, &error);
    int status = listed == STOKER_OK ? visit_variants(&self, uses, 0, true)
                                     : print_usage_error(call, "%s", error.message);
    if (status == EXIT_SUCCESS)
        status = visit_variants(&self, uses, 0, false);
    bench_report_finish(&self.report);
    for (size_t i = 0; i < self.axes.count; i++)
        free(self.axes.items[i].values.items);
    free(self.axes.items);
    free(self.tests.items);
    return status;
}

const command bench_command = {
    .name = "bench",
    .summary = "Measure prompt and generation speed; model and device options take comma lists",
    .examples = "stoker bench -m model.gguf\n"
                "stoker bench -m model.gguf -d 0,8192 -t 4,8 -o jsonl\n"
                "stoker bench -m model.gguf -p 0 -np 1,4\n",
    .uses = USES_SOURCE | USES_DEVICE,
    .options = bench_options,
    .options_size = sizeof(bench_settings),
    .takes_lists = true,
    .run = run,
};
