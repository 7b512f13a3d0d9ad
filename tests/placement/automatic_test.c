/* --device auto. The GPUs are the CPU back end under other names, and some of them misbehave. */
#include "../backend/fixture.h"
#include "base/file.h"
#include "base/paths.h"
#include "base/thread.h"
#include "engine/plan.h"
#include "unit.h"

#include <stdio.h>
#include <stdlib.h>

enum { WIDTH = 64, LAYERS = 3 };

typedef enum behaviour { SOUND, SLOW, WRONG, BROKEN } behaviour;

static backend gpu_backend;
static behaviour loaded_as;
static int loads;
static fixture weights;
static stoker_model_options options;
static char cache_home[32];

static stoker_status load_gpu(const device *target, const graph *model,
                              const backend_options *asked, runner **loaded, stoker_error *error) {
    loads++;
    loaded_as = (behaviour)target->index;
    return loaded_as == BROKEN ? FAIL(error, STOKER_DEVICE, "it fell off the bus")
                               : cpu_backend.load(target, model, asked, loaded, error);
}

static stoker_status run_gpu(runner *self, const step *rows, step_result *result,
                             stoker_error *error) {
    TRY(cpu_backend.run(self, rows, result, error));
    if (loaded_as == SLOW)
        clock_sleep(0.03);
    if (loaded_as == WRONG && rows->row_count == 1)
        memset(result->logits, 0, WIDTH * sizeof *result->logits);
    return STOKER_OK;
}

static stoker_status check_gpu(const device *target, const graph *model,
                               const backend_options *asked, backend_footprint *footprint,
                               stoker_error *error) {
    TRY(cpu_backend.check(target, model, asked, footprint, error));
    footprint->pageable_weights = 0;
    return STOKER_OK;
}

static device gpu_that_is(behaviour kind, device_kind listed_as, uint64_t memory) {
    device made = {&gpu_backend, .kind = listed_as, .index = (int)kind, .memory_free = memory};
    snprintf(made.name, sizeof made.name, "gpu:%d", kind);
    return made;
}

#define GPU(kind) gpu_that_is(kind, DEVICE_DISCRETE_GPU, 1 << 30)

static int set_up(void **state) {
    (void)state;
    strcpy(cache_home, "/tmp/stoker-test-XXXXXX");
    setenv("XDG_CACHE_HOME", mkdtemp(cache_home), true);
    fixture_start(&weights, 1);
    graph *model = weights.model;
    value x = fixture_input(&weights, WIDTH);
    for (model->layer = 0; model->layer < LAYERS; model->layer++) {
        const int own = graph_add_cache(model, (kv_cache){1, WIDTH, WIDTH});
        x = graph_project(model,
                          (project_op){x,
                                       x,
                                       fixture_norm(&weights, WIDTH),
                                       {fixture_matrix(&weights, TYPE_Q8_0, WIDTH, WIDTH, 1)},
                                       1});
        x = graph_attention(model, (attention_op){x, x, x, own, 1, .scale = 0.05F});
    }
    fixture_finish(&weights);
    model->layer_count = LAYERS;
    model->trained_context = 256;
    options = (stoker_model_options){.threads = 1};
    gpu_backend = cpu_backend;
    gpu_backend.check = check_gpu;
    gpu_backend.load = load_gpu;
    gpu_backend.run = run_gpu;
    loads = 0;
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    fixture_free(&weights);
    path_remove(cache_home);
    return 0;
}

static void expect_choice(device *devices, size_t count, const char *name, const char *reason) {
    stoker_error error;
    engine_plan plan;
    assert_ok(plan_fastest(&(plan_request){weights.model, &options}, &(device_list){devices, count},
                           &plan, &error));
    assert_string_equal(plan.target.name, name);
    if (!strstr(plan.reason, reason))
        fail_msg("\"%s\" is not in \"%s\"", reason, plan.reason);
    plan_free(&plan);
}

#define EXPECT(name, reason, ...)                                                                  \
    expect_choice((device[]){__VA_ARGS__}, COUNT_OF(((device[]){__VA_ARGS__})), name, reason)

static void test_a_slow_gpu_loses_and_is_timed_once(void **state) {
    (void)state;
    EXPECT("cpu", "times gpu:1", GPU(SLOW));
    EXPECT("cpu", "times gpu:1", GPU(SLOW));
    assert_int_equal(loads, 1);
}

static void test_the_faster_accelerator_wins(void **state) {
    (void)state;
    options.accelerator = true;
    EXPECT("gpu:0", "times gpu:1", GPU(SLOW), GPU(SOUND));
    EXPECT("gpu:1", "holds the model", GPU(SLOW));
}

static void test_a_wrong_or_broken_gpu_is_passed_over(void **state) {
    (void)state;
    options.accelerator = true;
    EXPECT("cpu", "gpu:2: its results differ", GPU(WRONG));
    EXPECT("cpu", "gpu:3: it fell off the bus", GPU(BROKEN));
    EXPECT("gpu:1", "holds the model", GPU(WRONG), GPU(BROKEN), GPU(SLOW));
}

static void test_only_gpus_that_hold_the_model_are_tried(void **state) {
    (void)state;
    EXPECT("cpu", "no GPU", gpu_that_is(SOUND, DEVICE_SOFTWARE, 1 << 30),
           gpu_that_is(SOUND, DEVICE_NPU, 1 << 30));
    EXPECT("cpu", "gpu:0: too little memory", gpu_that_is(SOUND, DEVICE_INTEGRATED_GPU, 1000));
    assert_int_equal(loads, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_a_slow_gpu_loses_and_is_timed_once, set_up, tear_down),
        cmocka_unit_test_setup_teardown(test_the_faster_accelerator_wins, set_up, tear_down),
        cmocka_unit_test_setup_teardown(test_a_wrong_or_broken_gpu_is_passed_over, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(test_only_gpus_that_hold_the_model_are_tried, set_up,
                                        tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
