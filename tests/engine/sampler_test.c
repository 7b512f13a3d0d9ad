/* The sampler against the textbook method, which sorts. `--time` prints its cost instead. */
#include "engine/sampler.h"

#include "base/random.h"
#include "base/thread.h"
#include "tests/unit.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { VOCABULARY = 203, DRAWS = 20000 };

static const token_guide no_guide;

static void fill_logits(float *logits, int count, uint64_t seed) {
    for (int i = 0; i < count; i++)
        logits[i] = 3 * (random_signed(&seed) + random_signed(&seed) + random_signed(&seed));
}

static stoker_status choose(const float *logits, sampler_input input, stoker_logprob *chosen,
                            stoker_error *error) {
    static sampler *shared;
    shared = shared ? shared : sampler_create(VOCABULARY);
    float changed[VOCABULARY];
    input.logits = logits ? memcpy(changed, logits, sizeof changed) : NULL;
    input.guide = input.guide ? input.guide : &no_guide;
    return sampler_choose(shared, &input, chosen, error);
}

static int32_t pick(const float *logits, sampler_input input) {
    stoker_error error;
    stoker_logprob chosen = {0};
    assert_ok(choose(logits, input, &chosen, &error));
    return chosen.token;
}

static int by_logit(const void *a, const void *b) {
    const token_logit *first = a, *second = b;
    return (first->logit < second->logit) - (first->logit > second->logit);
}

static void sort_logits(const float *logits, token_logit *sorted) {
    for (int i = 0; i < VOCABULARY; i++)
        sorted[i] = (token_logit){i, logits[i]};
    qsort(sorted, VOCABULARY, sizeof *sorted, by_logit);
}

static void textbook(const float *logits, const stoker_sampling *settings, double *chances) {
    token_logit sorted[VOCABULARY];
    sort_logits(logits, sorted);
    const int count = settings->top_k ? MIN(settings->top_k, VOCABULARY) : VOCABULARY;
    double total = 0, before = 0, tempered = 0;
    for (int i = 0; i < count; i++)
        total += exp((double)sorted[i].logit);
    for (int i = 0; i < count && (i == 0 || before < settings->top_p * total); i++) {
        before += exp((double)sorted[i].logit);
        if (exp((double)sorted[i].logit - sorted[0].logit) >= settings->min_p)
            tempered += chances[sorted[i].token] =
                exp((double)sorted[i].logit / settings->temperature);
    }
    for (int i = 0; i < VOCABULARY; i++)
        chances[i] /= tempered;
}

static void draws_follow_the_textbook_distribution(void **state) {
    (void)state;
    const stoker_sampling cases[] = {
        {0.8F, 40, 0.95F, 0.05F}, {1, 0, 1, 0},    {2.5F, 0, 0.7F, 0}, {0.6F, 0, 0.9F, 0.02F},
        {3, 0, 1, 0.1F},          {1.5F, 5, 1, 0}, {1, 1000, 0.5F, 0}, {1, 0, 0, 0},
    };
    for (size_t c = 0; c < COUNT_OF(cases); c++) {
        float logits[VOCABULARY];
        fill_logits(logits, VOCABULARY, c);
        double chances[VOCABULARY] = {0};
        int counts[VOCABULARY] = {0};
        textbook(logits, &cases[c], chances);
        for (int position = 0; position < DRAWS; position++)
            counts[pick(logits, (sampler_input){&cases[c], .position = position})]++;
        for (int i = 0; i < VOCABULARY; i++) {
            const double expected = DRAWS * chances[i];
            /* Five deviations, and room for the rare tokens, whose counts are far from normal. */
            if (fabs(counts[i] - expected) > (expected > 0 ? 5 * sqrt(expected) + 2 : 0))
                fail_msg("case %zu drew token %d %d times, not %.1f", c, i, counts[i], expected);
        }
    }
}

static void the_choice_depends_on_seed_and_position_alone(void **state) {
    (void)state;
    float logits[VOCABULARY];
    fill_logits(logits, VOCABULARY, 9);
    token_logit best[VOCABULARY], reversed[50];
    sort_logits(logits, best);
    for (int i = 0; i < 50; i++)
        reversed[i] = best[49 - i];
    const stoker_sampling settings = {2, 40, 0.99F, .seed = 1},
                          reseeded = {2, 40, 0.99F, .seed = 2};
    int same = 0;
    for (int position = 0; position < 200; position++) {
        const sampler_input input = {&settings, &no_guide, .position = position, .top = reversed,
                                     .top_count = 50};
        assert_int_equal(sampler_top_k(&input), 40);
        assert_int_equal(pick(logits, input), pick(NULL, input));
        same +=
            pick(logits, input) == pick(logits, (sampler_input){&reseeded, .position = position});
    }
    assert_in_range(same, 0, 60);
}

static void penalties_and_biases_move_the_best_token(void **state) {
    (void)state;
    float logits[VOCABULARY] = {[10] = 6, [20] = 5, [202] = 4};
    const int32_t history[] = {20, 10, 10, 7};
    const struct {
        stoker_sampling settings;
        int32_t expected;
    } cases[] = {
        {{.repeat_penalty = 2, .penalty_window = 0}, 10},
        {{.repeat_penalty = 2, .penalty_window = 1}, 10},
        {{.repeat_penalty = 2, .penalty_window = 2}, 20},
        {{.repeat_penalty = 2, .penalty_window = -1}, 202},
        {{.repeat_penalty = 1.1F, .penalty_window = 3}, 10},
        {{.presence_penalty = 0.75F, .penalty_window = 3}, 10},
        {{.frequency_penalty = 0.75F, .penalty_window = 3}, 20},
        {{.biases = &(stoker_logit_bias){10, -INFINITY}, .bias_count = 1}, 20},
        {{.biases = &(stoker_logit_bias){0, INFINITY}, .bias_count = 1}, 0},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const sampler_input input = {&cases[i].settings, &no_guide, history, 4};
        assert_int_equal(pick(logits, input), cases[i].expected);
        assert_int_equal(sampler_top_k(&input), i == 0);
    }
}

static void log_probabilities_are_the_models_own(void **state) {
    (void)state;
    stoker_error error;
    float logits[VOCABULARY];
    fill_logits(logits, VOCABULARY, 4);
    token_logit sorted[VOCABULARY];
    sort_logits(logits, sorted);
    double total = 0;
    for (int i = 0; i < VOCABULARY; i++)
        total += exp((double)logits[i]);
    const stoker_sampling settings = {.biases = &(stoker_logit_bias){77, 100}, .bias_count = 1};
    stoker_logprob chosen[1 + VOCABULARY];
    assert_ok(choose(logits,
                     (sampler_input){&settings, .logprobs = true, .top_logprobs = VOCABULARY},
                     chosen, &error));
    for (int i = 0; i <= VOCABULARY; i++) {
        assert_int_equal(chosen[i].token, i ? sorted[i - 1].token : 77);
        assert_float_equal(chosen[i].logprob, logits[chosen[i].token] - log(total), 1e-5);
    }
}

static bool allows_from(void *lowest, int32_t token) {
    return token >= *(int *)lowest;
}

static void mask_from(void *lowest, uint64_t *allowed) {
    for (int token = *(int *)lowest; token < VOCABULARY; token++)
        allowed[token / 64] |= UINT64_C(1) << (token % 64);
}

static int32_t force(void *token) {
    return *(int *)token;
}

static void a_guide_is_obeyed(void **state) {
    (void)state;
    stoker_error error;
    float logits[VOCABULARY];
    fill_logits(logits, VOCABULARY, 5);
    int lowest = 0;
    token_guide guide = {&lowest, .allows = allows_from, .mask = mask_from};
    const stoker_sampling settings[] = {{5, 40, 1}, {5, 0, 0.9F}};
    for (; lowest < VOCABULARY; lowest++)
        assert_in_range(pick(logits, (sampler_input){&settings[lowest % 2], &guide}), lowest,
                        VOCABULARY - 1);
    assert_fails(choose(logits, (sampler_input){settings, &guide}, &(stoker_logprob){0}, &error),
                 STOKER_INVALID, "no next token");
    guide = (token_guide){&(int){3}, force};
    assert_int_equal(pick(logits, (sampler_input){settings, &guide}), 3);
}

static void refuse_to_mask(void *lowest, uint64_t *allowed) {
    (void)lowest, (void)allowed;
    fail();
}

static void a_few_refusals_need_no_mask(void **state) {
    (void)state;
    float logits[VOCABULARY];
    for (int token = 0; token < VOCABULARY; token++)
        logits[token] = (float)-token;
    const token_guide guide = {&(int){20}, .allows = allows_from, .mask = refuse_to_mask};
    assert_int_equal(pick(logits, (sampler_input){&(stoker_sampling){0}, &guide}), 20);
}

static void a_logit_that_is_not_a_number_is_an_error(void **state) {
    (void)state;
    stoker_error error;
    for (int i = 0; i < VOCABULARY; i++) {
        float logits[VOCABULARY] = {0};
        logits[i] = i % 3 ? NAN : INFINITY;
        assert_fails(
            choose(logits, (sampler_input){&(stoker_sampling){0}}, &(stoker_logprob){0}, &error),
            STOKER_DEVICE, "not a number");
    }
}

static int print_times(void) {
    enum { LARGE = 262144, ROUNDS = 200 };
    static float logits[LARGE];
    fill_logits(logits, LARGE, 1);
    logits[LARGE / 2] = 20;
    const struct {
        const char *name;
        stoker_sampling settings;
    } cases[] = {
        {"greedy", {0}},
        {"defaults", {0.8F, 40, 0.95F, 0.05F}},
        {"no top-k", {0.8F, 0, 0.95F, 0.05F}},
        {"top-p alone", {1, 0, 0.95F}},
        {"temperature alone", {1, 0, 1}},
    };
    sampler *self = sampler_create(LARGE);
    for (size_t i = 0; self && i < COUNT_OF(cases); i++) {
        const double start = clock_seconds();
        for (int position = 0; position < ROUNDS; position++)
            sampler_choose(self,
                           &(sampler_input){&cases[i].settings, &no_guide, NULL, position, logits},
                           &(stoker_logprob){0}, NULL);
        printf("%-18s %.3f ms\n", cases[i].name, 1e3 * (clock_seconds() - start) / ROUNDS);
    }
    sampler_free(self);
    return 0;
}

int main(int count, char **words) {
    if (count > 1 && strcmp(words[1], "--time") == 0)
        return print_times();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(draws_follow_the_textbook_distribution),
        cmocka_unit_test(the_choice_depends_on_seed_and_position_alone),
        cmocka_unit_test(penalties_and_biases_move_the_best_token),
        cmocka_unit_test(log_probabilities_are_the_models_own),
        cmocka_unit_test(a_guide_is_obeyed),
        cmocka_unit_test(a_few_refusals_need_no_mask),
        cmocka_unit_test(a_logit_that_is_not_a_number_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
