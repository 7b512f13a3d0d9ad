/* Drafts from earlier text and from a second model. */
#include "rig.h"

#include <math.h>

static bool count_token(void *counter, int32_t token) {
    (void)token;
    return ++*(int *)counter < 400;
}

static void drafts_save_steps_and_change_no_sampled_token(void **state) {
    (void)state;
    EACH_KIND(kind) {
        enum { PLAIN, COPYING, DRAFT_MODEL, WAYS };
        int32_t tokens[WAYS][500];
        uint64_t steps[WAYS];
        for (int way = 0; way < WAYS; way++) {
            rig *self = rig_create(
                kind, (stoker_model_options){.no_drafts = way == PLAIN,
                                             .draft_model = way == DRAFT_MODEL ? "" : NULL});
            fill_random(tokens[way], 100, &self->seed);
            int seen = 0;
            engine_request request = greedy_request(tokens[way], 100, 0);
            request.sampling =
                (stoker_sampling){0.5F, 40, 1, 0, 1.05F, .penalty_window = 9, .seed = 5};
            request.guide = (token_guide){&seen, .accept = count_token};
            engine_job *job = submit(self, request);
            while (!job->ended)
                turn(self);
            assert_int_equal(job->finish, STOKER_FINISH_STOP);
            assert_int_equal(job->count, 500);
            memcpy(tokens[way], job->tokens, sizeof tokens[way]);
            steps[way] = self->work.step_count;
            engine_job_free(job);
            rig_free(self);
        }
        assert_memory_equal(tokens[PLAIN], tokens[COPYING], sizeof tokens[0]);
        assert_memory_equal(tokens[PLAIN], tokens[DRAFT_MODEL], sizeof tokens[0]);
        assert_true(steps[COPYING] < steps[PLAIN] * 9 / 10);
        assert_true(steps[DRAFT_MODEL] < steps[COPYING]);
    }
}

static void drafting_stops_when_it_does_not_pay(void **state) {
    (void)state;
    int32_t tokens[400], draft[MAX_DRAFT];
    uint64_t seed = 1;
    fill_random(tokens, 200, &seed);
    memcpy(tokens + 200, tokens, 200 * sizeof *tokens);
    draft_record record;
    draft_record_init(&record);
    draft_record_step(&record, 0, 1);
    drafter guesses = {0};
    for (int count = 200; count <= 300; count++)
        drafter_advance(&guesses, &record, tokens, count);
    assert_int_equal(
        drafter_propose(&guesses, &record, draft_odds_of(&record, 1, 0, true), 99, draft),
        MAX_DRAFT);
    assert_memory_equal(draft, tokens + 300, sizeof draft);
    for (int i = 0; i < 20; i++)
        draft_record_step(&record, 4, 5);
    assert_int_equal(
        drafter_propose(&guesses, &record, draft_odds_of(&record, 1, 0, true), 99, draft), 0);
    drafter_free(&guesses);
}

static void an_earlier_reply_of_the_same_scope_is_copied(void **state) {
    (void)state;
    rig *self = rig_create(FAKE_DENSE, (stoker_model_options){0});
    int32_t tokens[50];
    fill_random(tokens, 50, &self->seed);
    engine_request request = greedy_request(tokens, 50, 300);
    const int first = ask(self, request, NULL).accepted_tokens;
    assert_in_range(ask(self, request, NULL).accepted_tokens, 270, 300);
    request.cache_scope = "another key";
    const int apart = ask(self, request, NULL).accepted_tokens;
    assert_true(first < 220 && apart < 220);
    rig_free(self);
}

static void a_draft_model_follows_any_order_of_events(void **state) {
    (void)state;
    static crowd all;
    EACH_KIND(kind) {
        all = (crowd){0};
        rig *self = rig_create(
            kind, (stoker_model_options){.context = 600, .parallel = 1, .draft_model = ""});
        choose_topics(&all, &self->seed);
        stir(self, &all, 1500);
        rig_free(self);
        assert_true(all.accepted > 2 * 1500 / 3);
    }
}

/* A source that is sure of token 1. */
static const float *predict_one(void *calls, const guess_input *input, int ahead, int *vocabulary,
                                bool *typical) {
    (void)input, (void)ahead;
    static const float logits[] = {0, 20, NAN};
    ++*(int *)calls;
    *vocabulary = COUNT_OF(logits);
    *typical = false;
    return logits;
}

static void a_model_that_guesses_wrong_rests_until_it_is_right_again(void **state) {
    (void)state;
    enum { PHASE = 1000 };
    stoker_error error;
    static int32_t tokens[2 * PHASE + MAX_GUESSES];
    int calls = 0, drafts = 0;
    guesser *tested;
    assert_ok(
        guesser_create((guess_source){&calls, predict_one}, FAKE_VOCABULARY, &tested, &error));
    const draft_odds odds = draft_odds_of(&(draft_record){.row_cost = 0.2}, 1, 0, true);
    for (int count = 1; count < 2 * PHASE; count++) {
        const guess_input input = {&(sequence){.id = 1}, tokens, count, 1};
        drafts = guesser_propose(tested, &input, odds, MAX_GUESSES, tokens + count);
        tokens[count] = count > PHASE;
        if (count == 100)
            calls = 0;
        if (count == PHASE)
            assert_true(drafts == 0 && calls < 15);
    }
    assert_int_equal(drafts, MAX_GUESSES);
    guesser_free(tested);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drafts_save_steps_and_change_no_sampled_token),
        cmocka_unit_test(drafting_stops_when_it_does_not_pay),
        cmocka_unit_test(an_earlier_reply_of_the_same_scope_is_copied),
        cmocka_unit_test(a_draft_model_follows_any_order_of_events),
        cmocka_unit_test(a_model_that_guesses_wrong_rests_until_it_is_right_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
