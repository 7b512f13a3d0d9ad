/* The engine with its own thread: plans, limits, faults and many readers. */
#include "fake.h"

#include "tests/unit.h"

#include <math.h>

static const int32_t greeting[] = {1, 2, 3, 4, 5};

typedef struct running_engine {
    fake_model model;
    engine *tested;
} running_engine;

static engine *start(running_engine *self, int kind, stoker_model_options options) {
    stoker_error error;
    assert_ok(fake_plan(&self->model, kind, options, false, &error));
    assert_ok(engine_create(&self->model.plan, &self->tested, &error));
    return self->tested;
}

static engine_job *submit(engine *tested, engine_request request) {
    stoker_error error;
    engine_job *job = NULL;
    assert_ok(engine_submit(tested, &request, &job, &error));
    return job;
}

/* Reads a job to its end, and frees it. Appends its tokens if `tokens` is not NULL. */
static stoker_status drain(engine_job *job, int32_t *tokens, stoker_event *last,
                           stoker_error *error) {
    stoker_status status;
    while ((status = engine_job_next(job, -1, last, error)) == STOKER_OK &&
           last->type != STOKER_EVENT_END)
        if (tokens && last->type == STOKER_EVENT_TOKEN)
            tokens[last->usage.prompt_tokens + last->usage.generated_tokens - 1] =
                last->token.token;
    engine_job_free(job);
    return status;
}

static stoker_status greet(engine *tested, stoker_error *error) {
    int32_t tokens[8] = {1, 2, 3, 4, 5};
    stoker_event last;
    TRY(drain(submit(tested, greedy_request(greeting, 5, 3)), tokens, &last, error));
    for (int i = 5; i < 8; i++)
        assert_int_equal(tokens[i], fake_next_token(FAKE_MIXED, tokens, i));
    return STOKER_OK;
}

static void wait_for_a_step(void) {
    while (fake.steps == 0)
        clock_sleep(0.002);
}

/* ---- Plans ---- */

static void the_context_is_the_models_as_far_as_memory_allows(void **state) {
    (void)state;
    stoker_error error;
    fake_model model;
    for (int kind = 0; kind < FAKE_KINDS; kind++) {
        int shorter = 0;
        for (uint64_t units = 120; units < 4000; units += units / 7) {
            const stoker_model_options options = {.memory = units * FAKE_UNIT};
            assert_ok(fake_plan(&model, kind, options, false, &error));
            const engine_plan *plan = &model.plan;
            assert_true(101 * FAKE_UNIT + plan->cache_bytes <= options.memory);
            assert_true(plan->cache.pages * PAGE_TOKENS > plan->options.limits.context);
            assert_int_equal(plan->context_reduced, plan->options.limits.context < 32768);
            shorter += plan->context_reduced;
        }
        assert_false(model.plan.context_reduced);
        assert_true(shorter > 0 || !fake_kinds[kind].full);
    }
}

static void too_little_memory_is_found_before_loading(void **state) {
    (void)state;
    stoker_error error;
    fake_model model;
    stoker_model_options options = {.memory = 90 * FAKE_UNIT};
    assert_fails(
        fake_plan(&model, FAKE_DENSE, options, false, &error), STOKER_NO_MEMORY,
        "needs 104 KiB (97.7 KiB of resident weights, 1000 B of scratch and 4.88 KiB for a context "
        "of 256 tokens), but the budget is 87.9 KiB");
    assert_ok(fake_plan(&model, FAKE_DENSE, options, true, &error));
    assert_true(model.plan.pages_weights);

    options = (stoker_model_options){.memory = 200 * FAKE_UNIT, .context = 32768};
    assert_fails(fake_plan(&model, FAKE_DENSE, options, true, &error), STOKER_NO_MEMORY,
                 "a shorter context");
    options = (stoker_model_options){.batch = 2, .parallel = 3};
    assert_fails(fake_plan(&model, FAKE_DENSE, options, true, &error), STOKER_INVALID, "batch");
    assert_int_equal(fake.loads, 0);
}

/* ---- Requests ---- */

static void wrong_requests_are_refused_at_once(void **state) {
    (void)state;
    stoker_error error;
    running_engine own;
    engine *tested = start(&own, FAKE_DENSE, (stoker_model_options){.context = 4});
    engine_job *job;
    engine_request request = greedy_request(greeting, 5, 0);
    assert_fails(engine_submit(tested, &request, &job, &error), STOKER_OVERFLOW,
                 "request (5 tokens) exceeds the available context size (4 tokens)");
    request.token_count = 4;
    assert_fails(engine_submit(tested, &request, &job, &error), STOKER_OVERFLOW, "a reply too");
    request.token_count = 0;
    assert_fails(engine_submit(tested, &request, &job, &error), STOKER_INVALID, "empty");
    request = greedy_request((int32_t[]){FAKE_VOCABULARY}, 1, 0);
    assert_fails(engine_submit(tested, &request, &job, &error), STOKER_INVALID, "token 97");
    request = greedy_request(greeting, 1, 0);
    request.sampling.temperature = NAN;
    assert_fails(engine_submit(tested, &request, &job, &error), STOKER_INVALID, "temperature");
    engine_free(tested);
    assert_int_equal(fake.steps, 0);
}

static void each_ending_has_its_reason(void **state) {
    (void)state;
    stoker_error error;
    running_engine own;
    engine *tested = start(&own, FAKE_DENSE, (stoker_model_options){.context = 12});
    const int32_t first = fake_next_token(FAKE_DENSE, greeting, 5);
    const struct {
        int max_tokens, end_tokens, generated;
        stoker_finish finish;
    } cases[] = {
        {3, 0, 3, STOKER_FINISH_MAX_TOKENS},  {7, 0, 7, STOKER_FINISH_MAX_TOKENS},
        {99, 0, 7, STOKER_FINISH_CONTEXT},    {0, 0, 7, STOKER_FINISH_CONTEXT},
        {-1, 0, 0, STOKER_FINISH_MAX_TOKENS}, {1, 1, 1, STOKER_FINISH_END},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        engine_request request = greedy_request(greeting, 5, cases[i].max_tokens);
        request.end_tokens = &first;
        request.end_token_count = (size_t)cases[i].end_tokens;
        stoker_event last;
        assert_ok(drain(submit(tested, request), NULL, &last, &error));
        assert_int_equal(last.finish, cases[i].finish);
        assert_int_equal(last.usage.generated_tokens, cases[i].generated);
        assert_int_equal(last.usage.read_tokens, 5);
    }
    const stoker_model_stats stats = engine_get_stats(tested);
    assert_int_equal(stats.prompt_tokens, 5 * COUNT_OF(cases));
    assert_int_equal(stats.generated_tokens, 25);
    assert_int_equal(stats.running + stats.waiting + stats.cache_active, 0);
    engine_free(tested);
}

static void the_queue_is_bounded_and_a_cancel_does_not_wait(void **state) {
    (void)state;
    stoker_error error;
    running_engine own;
    engine *tested = start(&own, FAKE_MIXED, (stoker_model_options){.parallel = 1});
    const engine_request request = greedy_request(greeting, 5, 0);
    engine_job *jobs[1 + MAX_WAITING_JOBS], *refused;
    fake.hold_steps = true;
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        jobs[i] = submit(tested, request);
        wait_for_a_step();
    }
    assert_fails(engine_submit(tested, &request, &refused, &error), STOKER_BUSY, "queue is full");
    stoker_event event;
    assert_ok(engine_job_next(jobs[1], 1, &event, &error));
    assert_int_equal(event.type, STOKER_EVENT_NONE);
    for (size_t i = 0; i < COUNT_OF(jobs); i++)
        engine_job_free(jobs[i]);
    fake.hold_steps = false;
    while (engine_get_stats(tested).waiting)
        clock_sleep(0.002);
    assert_int_equal(fake.steps, 1);
    assert_ok(greet(tested, &error));
    engine_free(tested);
}

typedef struct visits {
    const int32_t *tokens;
    size_t next, last;
} visits;

static bool visit(void *user, size_t index, const float *logits) {
    visits *seen = user;
    if (index == seen->next &&
        logits[fake_next_token(FAKE_MIXED, seen->tokens, (int)index + 1)] > 0)
        seen->next++;
    return index < seen->last;
}

static void an_evaluation_sees_each_position_once(void **state) {
    (void)state;
    stoker_error error;
    running_engine own;
    engine *tested = start(&own, FAKE_MIXED, (stoker_model_options){.context = 700});
    int32_t tokens[700];
    fill_random(tokens, 700, &(uint64_t){1});
    visits seen = {tokens, 130, SIZE_MAX};
    assert_ok(engine_evaluate(tested, tokens, 700, 130, visit, &seen, &error));
    assert_int_equal(seen.next, 700);
    seen = (visits){tokens, 0, 9};
    assert_fails(engine_evaluate(tested, tokens, 700, 0, visit, &seen, &error), STOKER_CANCELLED,
                 "cancelled");
    assert_int_equal(seen.next, 10);
    engine_free(tested);
}

typedef struct client {
    engine *tested;
    uint64_t seed;
    int wrong;
} client;

static void *converse(void *argument) {
    client *self = argument;
    int32_t tokens[600];
    fill_random(tokens, 600, &self->seed);
    for (int count = 20; count < 570; count += 25) {
        const engine_request request = greedy_request(tokens, count, 20);
        engine_job *job, *dropped;
        stoker_event last;
        if (engine_submit(self->tested, &request, &dropped, NULL) != STOKER_OK ||
            engine_submit(self->tested, &request, &job, NULL) != STOKER_OK)
            return self;
        engine_job_free(dropped);
        self->wrong += drain(job, tokens, &last, NULL) != STOKER_OK;
        for (int i = count; i < count + 20; i++)
            self->wrong += tokens[i] != fake_next_token(FAKE_MIXED, tokens, i);
    }
    self->tested = NULL;
    return self;
}

static void many_threads_get_their_own_replies(void **state) {
    (void)state;
    stoker_error error;
    running_engine own;
    engine *tested = start(&own, FAKE_MIXED, (stoker_model_options){.context = 600, .parallel = 4});
    client clients[12];
    thread threads[COUNT_OF(clients)];
    for (size_t i = 0; i < COUNT_OF(clients); i++) {
        clients[i] = (client){tested, i / 2};
        assert_ok(thread_start(&threads[i], converse, &clients[i], &error));
    }
    for (size_t i = 0; i < COUNT_OF(clients); i++)
        thread_join(threads[i]);
    engine_free(tested);
    for (size_t i = 0; i < COUNT_OF(clients); i++)
        assert_true(!clients[i].tested && !clients[i].wrong);
}

/* ---- Faults ---- */

static void a_lost_device_fails_its_jobs_and_then_works_again(void **state) {
    (void)state;
    stoker_error error;
    running_engine own;
    engine *tested = start(&own, FAKE_MIXED, (stoker_model_options){0});
    fake.step_failure = STOKER_DEVICE;
    fake.failing_step = 4;
    fake.fail_loads = fake.hold_steps = true;
    engine_job *first = submit(tested, greedy_request(greeting, 5, 0));
    engine_job *second = submit(tested, greedy_request(greeting + 1, 4, 0));
    fake.hold_steps = false;
    stoker_event last;
    assert_fails(drain(first, NULL, &last, &error), STOKER_DEVICE, "was lost");
    assert_fails(drain(second, NULL, &last, &error), STOKER_DEVICE, "was lost");
    assert_false(engine_get_stats(tested).healthy);
    assert_fails(greet(tested, &error), STOKER_DEVICE, "is gone");
    assert_false(engine_get_stats(tested).healthy);
    fake.fail_loads = false;
    assert_ok(greet(tested, &error));
    assert_true(engine_get_stats(tested).healthy);
    engine_free(tested);
}

static void health_returns_without_a_request(void **state) {
    (void)state;
    stoker_error error;
    running_engine own;
    engine *tested = start(&own, FAKE_MIXED, (stoker_model_options){0});
    assert_ok(greet(tested, &error));
    fake.fail_copies = true;
    assert_fails(greet(tested, &error), STOKER_DEVICE, "copy failed");
    for (int i = 0; i < 6000 && !engine_get_stats(tested).healthy; i++)
        clock_sleep(0.05);
    assert_true(engine_get_stats(tested).healthy);
    assert_int_equal(engine_get_stats(tested).cache_kept, 0);
    engine_free(tested);
}

static void other_failures_leave_nothing_wrong_behind(void **state) {
    (void)state;
    stoker_error error;
    for (int failing = 2; failing <= 3; failing++) {
        running_engine own;
        engine *tested = start(&own, FAKE_MIXED, (stoker_model_options){0});
        fake.failing_step = failing;
        assert_fails(greet(tested, &error), STOKER_DEVICE, "not a number");
        fake.failing_step = fake.steps + failing;
        fake.step_failure = STOKER_NO_MEMORY;
        assert_fails(greet(tested, &error), STOKER_NO_MEMORY, "was lost");
        assert_ok(greet(tested, &error));
        assert_int_equal(fake.loads, 1);
        engine_free(tested);
    }
}

static void a_second_nan_in_a_row_loads_the_device_again(void **state) {
    (void)state;
    stoker_error error;
    running_engine own;
    engine *tested = start(&own, FAKE_MIXED, (stoker_model_options){0});
    for (int i = 0; i < 2; i++) {
        fake.failing_step = fake.steps + 2;
        assert_fails(greet(tested, &error), STOKER_DEVICE, "not a number");
    }
    assert_ok(greet(tested, &error));
    assert_int_equal(fake.loads, 2);
    engine_free(tested);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_context_is_the_models_as_far_as_memory_allows),
        cmocka_unit_test(too_little_memory_is_found_before_loading),
        cmocka_unit_test(wrong_requests_are_refused_at_once),
        cmocka_unit_test(each_ending_has_its_reason),
        cmocka_unit_test(the_queue_is_bounded_and_a_cancel_does_not_wait),
        cmocka_unit_test(an_evaluation_sees_each_position_once),
        cmocka_unit_test(many_threads_get_their_own_replies),
        cmocka_unit_test(a_lost_device_fails_its_jobs_and_then_works_again),
        cmocka_unit_test(health_returns_without_a_request),
        cmocka_unit_test(other_failures_leave_nothing_wrong_behind),
        cmocka_unit_test(a_second_nan_in_a_row_loads_the_device_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
