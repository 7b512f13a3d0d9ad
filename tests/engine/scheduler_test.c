/* Reuse of the cache in memory, and sharing the device. */
#include "rig.h"

/* ---- Any order of events ---- */

static void replies_are_right_and_counts_return_to_zero(void **state) {
    (void)state;
    static crowd all;
    EACH_KIND(kind) {
        all = (crowd){0};
        for (int trial = 0; trial < 12; trial++) {
            /* From the least memory that loads at all, to plenty. */
            stoker_model_options options = {.context = 200 + 29 * trial,
                                            .batch = (int[]){4, 37, 128, 512}[trial % 4],
                                            .parallel = 2 + trial % 3};
            options.memory =
                least_memory(kind, options) + (uint64_t)(trial % 5 * (trial % 5)) * 4 * FAKE_UNIT;
            rig *self = rig_create(kind, options);
            self->seed = (uint64_t)trial;
            choose_topics(&all, &self->seed);
            stir(self, &all, 1500);
            rig_free(self);
        }
        assert_true(all.cached > 1000 && all.accepted > 100);
        assert_true(all.preempted > 100 && all.completed > 100);
    }
}

/* ---- Reuse ---- */

static void reuse_is_exact_to_the_token(void **state) {
    (void)state;
    rig *self = rig_create(FAKE_DENSE, (stoker_model_options){0});
    int32_t tokens[300];
    fill_random(tokens, 300, &self->seed);
    assert_int_equal(cached(self, tokens, 300), 0);
    assert_int_equal(cached(self, tokens, 300), 299);
    const int changes[] = {299, 200, 129, 128, 127, 64, 1, 0};
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        tokens[changes[i]] = (tokens[changes[i]] + 1) % FAKE_VOCABULARY;
        const int before = fake.rows;
        assert_int_equal(cached(self, tokens, 300), changes[i]);
        assert_in_range(fake.rows - before, 300 - changes[i], 300 - changes[i] + 4);
    }
    rig_free(self);
}

static void scopes_limits_and_transient_jobs_keep_apart(void **state) {
    (void)state;
    EACH_KIND(kind) {
        rig *self = rig_create(kind, (stoker_model_options){0});
        int32_t tokens[200];
        fill_random(tokens, 200, &self->seed);
        engine_request request = greedy_request(tokens, 200, 5);
        request.transient = true;
        ask(self, request, NULL);
        assert_int_equal(cache_get_usage(self->work.pages).pages, 0);
        request.transient = false;
        request.cache_scope = "first key";
        ask(self, request, NULL);
        assert_int_equal(ask(self, request, NULL).cached_tokens, 199);
        assert_int_equal(cached(self, tokens, 200), 0);
        request.reuse_limit = 1;
        assert_int_equal(ask(self, request, NULL).cached_tokens, 0);
        rig_free(self);
    }
}

/* Forty tool rounds, each with a side request, in a cache that has few snapshots. Then the template
 * drops the thinking, and at last a compaction leaves only the instructions. */
static void an_agent_computes_only_what_changed(void **state) {
    (void)state;
    enum { SYSTEM = 700, QUESTION = 750, LENGTH = 4096 };
    EACH_KIND(kind) {
        rig *self =
            rig_create(kind, (stoker_model_options){.context = LENGTH, .memory = 400 * FAKE_UNIT});
        static int32_t tokens[LENGTH], side[100];
        fill_random(tokens, LENGTH, &self->seed);
        int count = QUESTION + 5, expected = 0;
        size_t points[] = {SYSTEM, QUESTION, 0};
        for (int round = 0; round < 40; round++) {
            engine_request request = greedy_request(tokens, count, 20);
            points[2] = (size_t)count - 2;
            request.branch_points = points;
            request.branch_point_count = 3;
            /* A wrong draft at the very end leaves recurrent state a few tokens back. */
            assert_in_range(ask(self, request, tokens).cached_tokens,
                            MAX(expected - MAX_DRAFT - 1, 0), expected);
            expected = count + 19;
            count += 20 + 40;
            if (round % 8 == 0) {
                fill_random(side, 100, &self->seed);
                cached(self, side, 100);
            }
        }
        tokens[QUESTION] = (tokens[QUESTION] + 1) % FAKE_VOCABULARY;
        assert_int_equal(cached(self, tokens, count), QUESTION);
        tokens[SYSTEM] = (tokens[SYSTEM] + 1) % FAKE_VOCABULARY;
        assert_int_equal(cached(self, tokens, 900), SYSTEM);
        rig_free(self);
    }
}

static void a_place_where_prompts_part_gets_a_snapshot(void **state) {
    (void)state;
    EACH_KIND(kind) {
        rig *self = rig_create(kind, (stoker_model_options){0});
        int32_t tokens[900];
        fill_random(tokens, 900, &self->seed);
        for (int32_t date = 0; date < 3; date++) {
            tokens[333] = date;
            const int reused = cached(self, tokens, 900);
            assert_int_equal(reused, date == 2 || (date && kind == FAKE_DENSE) ? 333 : 0);
        }
        rig_free(self);
    }
}

static void a_cancelled_prompt_resumes_where_it_stopped(void **state) {
    (void)state;
    EACH_KIND(kind) {
        rig *self = rig_create(kind, (stoker_model_options){.batch = 100});
        int32_t tokens[900];
        fill_random(tokens, 900, &self->seed);
        engine_job *job = submit(self, greedy_request(tokens, 900, 3));
        for (int i = 0; i < 3; i++)
            turn(self);
        engine_job_free(job);
        turn(self);
        assert_int_equal(fake.rows, 300);
        assert_int_equal(cached(self, tokens, 900), 300);
        rig_free(self);
    }
}

static void identical_prompts_in_flight_are_read_once(void **state) {
    (void)state;
    EACH_KIND(kind) {
        rig *self = rig_create(kind, (stoker_model_options){.batch = 128, .no_drafts = true});
        int32_t tokens[500];
        fill_random(tokens, 500, &self->seed);
        engine_job *jobs[4];
        for (int i = 0; i < 4; i++)
            jobs[i] = submit(self, greedy_request(tokens, 500, 10));
        for (int i = 0; i < 4; i++) {
            complete(self, jobs[i]);
            engine_job_free(jobs[i]);
        }
        assert_int_equal(fake.rows, 499 + 4 * 10);
        assert_in_range(fake.steps, 4 + 9, 4 + 11);
        rig_free(self);
    }
}

static void eviction_takes_the_end_of_the_oldest_conversation(void **state) {
    (void)state;
    rig *self =
        rig_create(FAKE_DENSE, (stoker_model_options){.memory = (WEIGHT_UNITS + 20) * FAKE_UNIT});
    int32_t old[600], recent[500], side[250];
    fill_random(old, 600, &self->seed);
    fill_random(recent, 500, &self->seed);
    fill_random(side, 250, &self->seed);
    cached(self, old, 600);
    cached(self, recent, 500);
    cached(self, side, 250); /* 10 + 8 + 4 pages, of 20 */
    assert_int_equal(cache_find(self->work.pages, "", recent, 500).position, 500);
    assert_int_equal(cache_find(self->work.pages, "", old, 600).position, 8 * PAGE_TOKENS);
    rig_free(self);
}

static void the_instructions_outlive_the_conversation_that_first_read_them(void **state) {
    (void)state;
    rig *self = rig_create(FAKE_RECURRENT, (stoker_model_options){.parallel = 1});
    int32_t tokens[1000], side[130];
    fill_random(tokens, 1000, &self->seed);
    fill_random(side, 130, &self->seed);
    const int lengths[] = {200, 1000, 200}; /* the second fills the cache */
    for (int i = 0; i < 3; i++) {
        tokens[100] = i;
        engine_request request = greedy_request(tokens, lengths[i], 3);
        request.branch_points = &(size_t){100};
        request.branch_point_count = 1;
        assert_int_equal(ask(self, request, NULL).cached_tokens, i ? 100 : 0);
        cached(self, side, 130);
    }
    rig_free(self);
}

static void memory_is_touched_only_as_needed(void **state) {
    (void)state;
    rig *self = rig_create(FAKE_WINDOWED, (stoker_model_options){.batch = 64});
    int32_t tokens[1000];
    for (int round = 0; round < 3; round++) {
        fill_random(tokens, 1000, &self->seed);
        engine_request request = greedy_request(tokens, 1000, 20);
        request.transient = true;
        engine_job *job = submit(self, request);
        for (; !job->ended; turn(self))
            assert_in_range(cache_get_usage(self->work.pages).window_pages, 0, 3);
        engine_job_free(job);
    }
    assert_int_equal(fake.highest_page, 15);
    rig_free(self);
}

/* ---- Sharing the device ---- */

static void a_nan_ends_only_its_own_job(void **state) {
    (void)state;
    EACH_KIND(kind) {
        rig *self = rig_create(kind, (stoker_model_options){.no_drafts = true});
        int32_t tokens[3][200];
        fill_random(tokens[0], 200, &self->seed);
        fill_random(tokens[1], 200, &self->seed);
        fill_random(tokens[2], 200, &self->seed);
        cached(self, tokens[2], 200);
        engine_job *spoilt = submit(self, greedy_request(tokens[0], 200, 50));
        engine_job *beside = submit(self, greedy_request(tokens[1], 200, 200));
        while (spoilt->usage.generated_tokens < 3)
            turn(self);
        fake.failing_step = fake.steps + 1;
        complete(self, beside);
        assert_int_equal(spoilt->outcome.status, STOKER_DEVICE);
        assert_int_equal(cached(self, tokens[2], 200), 199);
        assert_int_equal(cached(self, tokens[0], 200), 0);
        engine_job_free(spoilt);
        engine_job_free(beside);
        rig_free(self);
    }
}

static void a_long_prompt_stalls_neither_a_reply_nor_a_short_prompt(void **state) {
    (void)state;
    rig *self = rig_create(FAKE_DENSE, (stoker_model_options){.context = 8192, .no_drafts = true});
    static int32_t tokens[8000];
    fill_random(tokens, 8000, &self->seed);
    engine_job *reply = submit(self, greedy_request(tokens + 1, 10, 1000));
    turn(self);
    engine_job *long_one = submit(self, greedy_request(tokens, 8000, 1));
    engine_job *short_one = submit(self, greedy_request(tokens + 2, 40, 1));
    for (int i = 1; i <= 10; i++) {
        self->work.pace = (pace){.work_seconds = 0.002}; /* 75 rows beside a reply */
        turn(self);
        assert_int_equal(reply->usage.generated_tokens, 1 + i);
        assert_in_range(self->work.step.row_count, 32, 1 + 40 + 75);
        assert_true(i < 2 || short_one->ended);
    }
    engine_job_free(reply);
    self->work.pace = (pace){.work_seconds = 0.005};
    turn(self);
    assert_in_range(self->work.step.row_count, 96, 180);
    self->work.pace = (pace){.work_seconds = 0.001};
    turn(self);
    assert_int_equal(self->work.step.row_count, 512);
    engine_job_free(long_one);
    engine_job_free(short_one);
    rig_free(self);
}

static void jobs_that_outgrow_the_cache_together_all_finish(void **state) {
    (void)state;
    rig *self =
        rig_create(FAKE_DENSE, (stoker_model_options){.memory = (WEIGHT_UNITS + 17) * FAKE_UNIT});
    engine_job *jobs[4];
    for (int i = 0; i < 4; i++) {
        int32_t tokens[100];
        fill_random(tokens, 100, &self->seed);
        jobs[i] = submit(self, greedy_request(tokens, 100, 0));
    }
    turn(self);
    assert_int_equal(job_list_count(self->work.running), 4);
    for (int i = 0; i < 4; i++) {
        complete(self, jobs[i]);
        assert_int_equal(jobs[i]->count, CONTEXT);
        assert_int_equal(jobs[i]->finish, STOKER_FINISH_CONTEXT);
        engine_job_free(jobs[i]);
    }
    rig_free(self);
}

static void a_reader_that_stalls_gives_way(void **state) {
    (void)state;
    stoker_error error;
    rig *self =
        rig_create(FAKE_WINDOW_ONLY, (stoker_model_options){.context = 12000, .parallel = 1});
    int32_t tokens[10];
    fill_random(tokens, 10, &self->seed);
    engine_request request = greedy_request(tokens, 10, 11000);
    request.top_logprobs = FAKE_VOCABULARY;
    engine_job *slow = submit(self, request);
    ask(self, greedy_request(tokens, 5, 5), NULL);
    assert_false(slow->ended);
    int count = 0;
    for (stoker_event event = {0}; event.type != STOKER_EVENT_END;) {
        assert_ok(engine_job_next(slow, 0, &event, &error));
        if (event.type == STOKER_EVENT_NONE)
            turn(self);
        if (event.type == STOKER_EVENT_TOKEN)
            assert_int_equal(event.top[0].token, slow->tokens[10 + count++]);
    }
    assert_int_equal(count, 11000);
    assert_right(self, slow);
    engine_job_free(slow);
    rig_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(replies_are_right_and_counts_return_to_zero),
        cmocka_unit_test(reuse_is_exact_to_the_token),
        cmocka_unit_test(scopes_limits_and_transient_jobs_keep_apart),
        cmocka_unit_test(an_agent_computes_only_what_changed),
        cmocka_unit_test(a_place_where_prompts_part_gets_a_snapshot),
        cmocka_unit_test(a_cancelled_prompt_resumes_where_it_stopped),
        cmocka_unit_test(identical_prompts_in_flight_are_read_once),
        cmocka_unit_test(eviction_takes_the_end_of_the_oldest_conversation),
        cmocka_unit_test(the_instructions_outlive_the_conversation_that_first_read_them),
        cmocka_unit_test(memory_is_touched_only_as_needed),
        cmocka_unit_test(a_nan_ends_only_its_own_job),
        cmocka_unit_test(a_long_prompt_stalls_neither_a_reply_nor_a_short_prompt),
        cmocka_unit_test(jobs_that_outgrow_the_cache_together_all_finish),
        cmocka_unit_test(a_reader_that_stalls_gives_way),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
