/* The op suite that every back end runs: small graphs, compared with the reference device. */
#include "cases.h"
#include "unit.h"

#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: ops_test [--device NAME] [--isa NAME] [--property KEY=VALUE]... [--threads N]\n"
    "                [--all] [--verbose] [PART_OF_NAME]...\n"
    "Runs a sample of the cases, or all of them, or those named, by default on each CPU level.\n";

enum { MAX_PROPERTIES = 16 };

static trial_target targets[TRIAL_MAX_TARGETS];
static int target_count;
static bool verbose;

/* Here and not on the stack, because a failed test leaves by a long jump. */
static fixture parts, changed_parts;
static trial running;

void case_add(case_list *cases, op_case added, const char *name_format, ...) {
    va_list arguments;
    va_start(arguments, name_format);
    vsnprintf(added.name, sizeof added.name, name_format, arguments);
    va_end(arguments);
    if (!ARRAY_PUSH(cases, added))
        abort();
}

static int clean_up(void **state) {
    (void)state;
    trial_free(&running);
    fixture_free(&parts);
    fixture_free(&changed_parts);
    return 0;
}

static void build(fixture *into, const op_case *chosen) {
    uint64_t seed = 0;
    for (const char *letter = chosen->name; *letter; letter++)
        seed = seed * 131 + (unsigned char)*letter;
    fixture_start(into, seed);
    chosen->build(into, chosen);
    fixture_finish(into);
}

static double tolerance_of(const op_case *chosen) {
    return sqrt(chosen->int8_roundings * INT8_ERROR * INT8_ERROR +
                chosen->float_roundings * FLOAT_ERROR * FLOAT_ERROR);
}

static void test_case(void **state) {
    const op_case *chosen = *state;
    build(&parts, chosen);
    for (int i = 0; i < target_count; i++)
        targets[i].options.key_type = targets[i].options.value_type = chosen->cache_type;
    stoker_error error;
    const stoker_status status =
        trial_start(&running, parts.model, targets, target_count, tolerance_of(chosen), &error);
    if (status == STOKER_UNSUPPORTED && chosen->cache_type) {
        print_message("%s\n", error.message);
        skip();
    }
    assert_ok(status);
    chosen->script(&running);
    if (running.worst > 1)
        fail_msg("%.3g times the tolerance: %s", running.worst, running.worst_place);
    if (verbose)
        print_message("%.2f of the tolerance of %.4f\n", running.worst, running.tolerance);
}

/* ---- The suite's own test: its tolerances must not hide a small mistake ---- */

static node *last_of(graph *model, op_kind kind) {
    node *found = &model->nodes.items[model->nodes.count - 1];
    while (found->kind != kind)
        found--;
    return found;
}

static void narrow_window(graph *model) {
    model->caches.items[0].window--;
}

static void drop_sinks(graph *model) {
    last_of(model, OP_ATTENTION)->attention.sinks = NULL;
}

static void turn_fewer_pairs(graph *model) {
    last_of(model, OP_ATTENTION)->attention.rope.pairs--;
}

static void use_fewer_experts(graph *model) {
    last_of(model, OP_EXPERTS)->experts.routing.used--;
}

static void limit_before(graph *model) {
    last_of(model, OP_GATE)->gate.activation.limit_after = false;
}

static void drop_norm_epsilon(graph *model) {
    last_of(model, OP_PROJECT)->project.norm.epsilon = 0;
}

static void drop_delta_epsilon(graph *model) {
    last_of(model, OP_DELTA)->delta.epsilon = 0;
}

static const struct {
    const char *case_name;
    void (*make)(graph *model);
} mistakes[] = {
    {"attention/window_page", narrow_window}, {"attention/window_sinks", drop_sinks},
    {"attention/growth", turn_fewer_pairs},   {"experts/groups", use_fewer_experts},
    {"gate/silu_limit_after", limit_before},  {"project/qkv_q8_q6", drop_norm_epsilon},
    {"delta/heads", drop_delta_epsilon},
};

static void test_mistakes_show(void **state) {
    const case_list *cases = *state;
    stoker_error error;
    trial_target mistaken = {.options = {.threads = 1}};
    assert_ok(device_find("reference", NULL, &mistaken.device, &error));
    for (size_t i = 0; i < COUNT_OF(mistakes); i++) {
        const op_case *chosen = cases->items;
        while (strcmp(chosen->name, mistakes[i].case_name) != 0)
            assert_true(++chosen < cases->items + cases->count);
        build(&parts, chosen);
        build(&changed_parts, chosen);
        mistakes[i].make(changed_parts.model);
        mistaken.model = changed_parts.model;
        assert_ok(trial_start(&running, parts.model, &mistaken, 1, tolerance_of(chosen), &error));
        chosen->script(&running);
        if (running.worst < 3)
            fail_msg("a mistake in %s is only %.2f of the tolerance", chosen->name, running.worst);
        clean_up(NULL);
    }
}

/* ---- The command line ---- */

static bool choose_targets(const char *name, const backend_options *options) {
    static const char *const levels[TRIAL_MAX_TARGETS] = {"generic", "avx2", "avx-vnni", "avx512"};
    stoker_error error;
    device found;
    if (device_find(name, options, &found, &error) != STOKER_OK) {
        fprintf(stderr, "%s\n", error.message);
        return false;
    }
    target_count = strcmp(name, "cpu") == 0 && !options->isa ? TRIAL_MAX_TARGETS : 1;
    for (int i = 0; i < target_count; i++) {
        targets[i] = (trial_target){found, *options};
        if (target_count > 1)
            targets[i].options.isa = levels[i];
    }
    return true;
}

static bool is_named(const char *name, char *const *filters) {
    for (; *filters; filters++)
        if (strstr(name, *filters))
            return true;
    return false;
}

static int run_cases(bool all, char *const *filters) {
    case_list cases = {0};
    add_elementwise_cases(&cases);
    add_matrix_cases(&cases);
    add_expert_cases(&cases);
    add_attention_cases(&cases);
    add_recurrent_cases(&cases);
    add_model_cases(&cases);
    struct CMUnitTest *tests = calloc(cases.count + 1, sizeof *tests);
    size_t count = 0;
    for (size_t i = 0; tests && i < cases.count; i++) {
        op_case *next = &cases.items[i];
        if (*filters ? is_named(next->name, filters) : all || next->in_sample)
            tests[count++] = (struct CMUnitTest){next->name, test_case, NULL, clean_up, next};
    }
    if (tests && (!*filters || is_named("mistakes_show", filters)))
        tests[count++] =
            (struct CMUnitTest){"mistakes_show", test_mistakes_show, NULL, clean_up, &cases};
    if (count == 0)
        fputs("no case has such a name\n", stderr);
    const int failures = count > 0 ? _cmocka_run_group_tests("ops", tests, count, NULL, NULL) : 1;
    free(tests);
    free(cases.items);
    return failures > 0;
}

int main(int argc, char **argv) {
    static const struct option flags[] = {
        {"device", required_argument, NULL, 'd'},
        {"isa", required_argument, NULL, 'i'},
        {"property", required_argument, NULL, 'p'},
        {"threads", required_argument, NULL, 't'},
        {"all", no_argument, NULL, 'a'},
        {"verbose", no_argument, NULL, 'v'},
        {0},
    };
    const char *properties[MAX_PROPERTIES + 1] = {NULL};
    backend_options options = {.threads = 1, .properties = properties};
    const char *name = "cpu";
    bool all = false;
    for (int flag, count = 0; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        if (flag == 'd')
            name = optarg;
        else if (flag == 'i')
            options.isa = optarg;
        else if (flag == 'p' && count < MAX_PROPERTIES)
            properties[count++] = optarg;
        else if (flag == 't')
            options.threads = (int)strtol(optarg, NULL, 10);
        else if (flag == 'a')
            all = true;
        else if (flag == 'v')
            verbose = true;
        else
            return fputs(usage, stderr), 2;
    }
    return choose_targets(name, &options) ? run_cases(all, argv + optind) : 1;
}
