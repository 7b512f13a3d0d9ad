/* Placement by free memory, and the joint back end's slots and faults. The GPUs are the CPU back
 * end under other names and with little memory. */
#include "../backend/fixture.h"
#include "backend/joint/joint.h"
#include "engine/seats.h"
#include "engine/spread.h"
#include "unit.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    LAYERS = 6,
    WIDTH = 128,
    HIDDEN = 512,
    EXPERTS = 8,
    HEAD = 64,
    CONTEXT = 512,
    MIB = 1 << 20
};

static backend gpu_backend;
static atomic_int runs_until_fault;

typedef struct subject {
    fixture weights;
    stoker_model_options options;
    plan_request request;
    buffer log;
} subject;

static stoker_status check_gpu(const device *target, const graph *model,
                               const backend_options *options, backend_footprint *footprint,
                               stoker_error *error) {
    TRY(cpu_backend.check(target, model, options, footprint, error));
    footprint->pageable_weights = footprint->scratch = 0;
    footprint->commits_lazily = false;
    return STOKER_OK;
}

static stoker_status load_gpu(const device *target, const graph *model,
                              const backend_options *options, runner **loaded,
                              stoker_error *error) {
    backend_options unlimited = *options;
    unlimited.memory = 0;
    return cpu_backend.load(target, model, &unlimited, loaded, error);
}

static stoker_status run_gpu(runner *self, const step *rows, step_result *result,
                             stoker_error *error) {
    if (atomic_fetch_sub(&runs_until_fault, 1) == 1)
        return FAIL(error, STOKER_DEVICE, "it fell off the bus");
    return cpu_backend.run(self, rows, result, error);
}

static device gpu_with(int index, double mebibytes) {
    device made = {&gpu_backend, .kind = DEVICE_DISCRETE_GPU,
                   .memory_free = (uint64_t)(mebibytes * MIB / 15 * 16)};
    snprintf(made.name, sizeof made.name, "gpu:%d", index);
    return made;
}

static value project(fixture *weights, value x, int rows, value residual) {
    const project_op op = {x,
                           residual,
                           fixture_norm(weights, x.width),
                           {fixture_matrix(weights, TYPE_F16, x.width, rows, 1)},
                           1};
    return graph_project(weights->model, op);
}

static void keep_line(void *user, stoker_log_level level, const char *line) {
    (void)level;
    buffer_printf(user, "%s\n", line);
}

/* A layer has 0.1 MiB of attention, a cache of 0.15 MiB, and 3 MiB of experts. */
static int set_up(void **state) {
    subject *self = *state = calloc(1, sizeof *self);
    fixture *weights = &self->weights;
    fixture_start(weights, 1);
    graph *model = weights->model;
    value x = fixture_input(weights, WIDTH);
    for (model->layer = 0; model->layer < LAYERS; model->layer++) {
        x = graph_convolve(model,
                           (convolve_op){x, 2, fixture_vector(weights, 2 * WIDTH, 0.5F, 0.2F)});
        value qkv = project(weights, x, WIDTH + 2 * HEAD, (value){0});
        attention_op attention = {.heads = WIDTH / HEAD, .scale = 0.125F};
        attention.q = fixture_take(weights, &qkv, WIDTH);
        attention.k = fixture_take(weights, &qkv, HEAD);
        attention.v = qkv;
        attention.cache = graph_add_cache(model, (kv_cache){1, HEAD, HEAD});
        x = project(weights, graph_attention(model, attention), WIDTH, x);
        experts_op experts = {x,
                              project(weights, x, EXPERTS, (value){0}),
                              x,
                              fixture_norm(weights, WIDTH),
                              {.used = 2, .normalize = true}};
        experts.gate = experts.up = fixture_matrix(weights, TYPE_F16, WIDTH, HIDDEN, EXPERTS);
        experts.down = fixture_matrix(weights, TYPE_F16, HIDDEN, WIDTH, EXPERTS);
        experts.activation.kind = ACTIVATION_SILU;
        x = graph_experts(model, experts);
    }
    model->layer--;
    project(weights, x, FIXTURE_TOKENS, (value){0});
    fixture_finish(weights);
    model->layer_count = LAYERS;
    model->trained_context = CONTEXT;
    self->options = (stoker_model_options){.threads = 1,
                                           .key_type = "i16",
                                           .value_type = "i16",
                                           .observer = {keep_line, NULL, &self->log}};
    self->request = (plan_request){model, &self->options};
    gpu_backend = cpu_backend;
    gpu_backend.check = check_gpu;
    gpu_backend.load = load_gpu;
    gpu_backend.run = run_gpu;
    return 0;
}

static int tear_down(void **state) {
    subject *self = *state;
    fixture_free(&self->weights);
    buffer_free(&self->log);
    free(self);
    return 0;
}

static void expect_plan(subject *self, const device *gpus, int count, const char *const *lines) {
    stoker_error error;
    engine_plan plan;
    assert_ok(plan_overflow(&self->request, gpus, count, &plan, &error));
    buffer_truncate(&self->log, 0);
    plan_report(&plan);
    for (; *lines; lines++)
        if (!strstr(self->log.data, *lines))
            fail_msg("\"%s\" is not in:\n%s", *lines, self->log.data);
    assert_int_equal(plan.options.limits.context, CONTEXT);
    assert_false(plan.pages_weights);
    const joint_layout *layout = plan.target.context;
    for (int i = 0; layout && i < layout->member_count; i++) {
        const joint_member *member = &layout->members[i];
        assert_true(member->footprint.weights + plan_cache_bytes(&plan, &member->footprint) <=
                    member->target.memory_free);
    }
    plan_free(&plan);
}

#define LINES(...) ((const char *const[]){__VA_ARGS__, NULL})

static void test_experts_leave_first_and_then_layers(void **state) {
    expect_plan(*state, (device[]){gpu_with(0, 64)}, 1, LINES("device: gpu:0,"));
    expect_plan(*state, (device[]){gpu_with(0, 15.5)}, 1,
                LINES("cpu: the experts of layers 0-1;", "gpu:0: layers 0-5 and the output;"));
    expect_plan(*state, (device[]){gpu_with(0, 3)}, 1,
                LINES("cpu: the experts of layers 0-5;", "gpu:0: layers 0-5 and the output;"));
    expect_plan(*state, (device[]){gpu_with(0, 1)}, 1,
                LINES("cpu: layers 0-2 and the experts of layers 3-5;",
                      "gpu:0: layers 3-5 and the output;"));
}

static void test_gpus_share_by_free_memory(void **state) {
    expect_plan(*state, (device[]){gpu_with(0, 16), gpu_with(1, 8)}, 2,
                LINES("device: gpu:0,gpu:1,", "gpu:0: layers 0-3;", "gpu:1: layers 4-5 and the"));
    expect_plan(*state, (device[]){gpu_with(0, 8), gpu_with(1, 8)}, 2,
                LINES("cpu: the experts of layers 0-1;", "gpu:0: layers 0-3;"));
}

static void test_what_cannot_fit_is_refused_with_its_sizes(void **state) {
    subject *self = *state;
    stoker_error error;
    engine_plan plan;
    const device small = gpu_with(0, 0.03125);
    assert_fails(plan_overflow(&self->request, &small, 1, &plan, &error), STOKER_NO_MEMORY,
                 "too little memory on gpu:0");
    assert_non_null(strstr(error.message, "what is free is 32"));
}

static device join(subject *self, bool has_prefill) {
    stoker_error error;
    seating *seats = calloc(1, sizeof *seats);
    *seats = (seating){&self->request, .count = 3, .host_layers = BY_SHARE};
    for (int i = 0; i < seats->count; i++)
        seats->seats[i] = (seat){gpu_with(i, 64), 1};
    if (has_prefill)
        seats->prefill = gpu_with(seats->count, 64);
    device joined;
    assert_ok(seating_join(seats, &joined, &error));
    free(seats);
    return joined;
}

enum { PROMPT = 400, PAGES = CONTEXT / PAGE_TOKENS };

static stoker_status run_rows(runner *loaded, int slot, int position, int count, float *logits,
                              stoker_error *error) {
    int32_t tokens[PROMPT], pages[PAGES];
    for (int i = 0; i < count; i++)
        tokens[i] = (position + i) * 7 % FIXTURE_TOKENS;
    for (int i = 0; i < PAGES; i++)
        pages[i] = slot * PAGES + i;
    const step_sequence rows = {1 + (uint64_t)slot, 0,       count, position, 1,
                                count > 1,          {pages}, slot};
    step_result result;
    TRY(joint_backend.run(loaded, &(step){tokens, count, 1, &rows, 1}, &result, error));
    memcpy(logits, result.logits, FIXTURE_TOKENS * sizeof *logits);
    return STOKER_OK;
}

static runner *load(subject *self, const device *joined, backend_footprint *costs) {
    const backend_options options = {{PROMPT, 1, 1, CONTEXT, {2 * PAGES}, 2}, 1};
    stoker_error error;
    runner *loaded;
    assert_ok(joint_backend.check(joined, self->request.model, &options, costs, &error));
    assert_ok(joint_backend.load(joined, self->request.model, &options, &loaded, &error));
    return loaded;
}

static void test_saved_slots_resume_in_another_runner(void **state) {
    stoker_error error;
    for (int has_prefill = 0; has_prefill < 2; has_prefill++) {
        device joined = join(*state, has_prefill);
        backend_footprint costs;
        runner *first = load(*state, &joined, &costs), *second = load(*state, &joined, &costs);
        float expected[FIXTURE_TOKENS], found[FIXTURE_TOKENS];
        assert_ok(run_rows(first, 0, 0, PROMPT, expected, &error));
        void *bytes = malloc(costs.saved[SLOT_FULL_PAGE] + costs.saved[SLOT_STATE]);
        for (int i = 0; i <= PAGES; i++) {
            const slot_kind kind = i < PAGES ? SLOT_FULL_PAGE : SLOT_STATE;
            assert_ok(joint_backend.save(first, kind, i % PAGES, bytes, &error));
            assert_ok(
                joint_backend.restore(second, kind, i < PAGES ? PAGES + i : 1, bytes, &error));
        }
        assert_ok(run_rows(first, 0, PROMPT, 1, expected, &error));
        assert_ok(run_rows(second, 1, PROMPT, 1, found, &error));
        assert_memory_equal(found, expected, sizeof found);
        free(bytes);
        joint_backend.free(first);
        joint_backend.free(second);
        seating_release(&joined);
    }
}

static void test_a_fault_anywhere_in_a_pipeline_ends_the_step(void **state) {
    enum { RUNS = 3 * 3 }; /* pieces and stages */
    stoker_error error;
    device joined = join(*state, false);
    runner *loaded = load(*state, &joined, &(backend_footprint){0});
    float logits[FIXTURE_TOKENS];
    for (int fault = 1; fault <= RUNS; fault += 2) {
        runs_until_fault = fault;
        assert_fails(run_rows(loaded, 0, 0, PROMPT, logits, &error), STOKER_DEVICE, "the bus");
        assert_memory_equal(error.message, "gpu:", 4);
    }
    runs_until_fault = RUNS + 1;
    assert_ok(run_rows(loaded, 0, 0, PROMPT, logits, &error));
    runs_until_fault = 0;
    joint_backend.free(loaded);
    seating_release(&joined);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_experts_leave_first_and_then_layers),
        cmocka_unit_test(test_gpus_share_by_free_memory),
        cmocka_unit_test(test_what_cannot_fit_is_refused_with_its_sizes),
        cmocka_unit_test(test_saved_slots_resume_in_another_runner),
        cmocka_unit_test(test_a_fault_anywhere_in_a_pipeline_ends_the_step),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
