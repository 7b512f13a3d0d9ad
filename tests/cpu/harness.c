/* kernels_test                          checks every level against plain C
 * kernels_test --time [case [variant [level]]]   prints each kernel's speed on one core */
#include "harness.h"

#include "../unit.h"
#include "base/machine.h"
#include "base/random.h"
#include "base/thread.h"

#include <math.h>
#include <stdio.h>

static const char *const levels[] = {"generic", "avx2", "avx-vnni", "avx512"};
static const kernel_case *const cases[] = {&multiply_case, &prepare_case, &pack_case,
                                           &activate_case, &rows_case,    &delta_case,
                                           &attend_case};

void *trial_alloc(trial *self, size_t bytes) {
    uint8_t *memory = arena_alloc(&self->memory, bytes + 64, 1);
    assert_non_null(memory);
    return memory + 64 - (uintptr_t)memory % 64;
}

float *trial_floats(trial *self, size_t count) {
    float *numbers = trial_alloc(self, count * sizeof(float));
    for (size_t i = 0; i < count && self->input != INPUT_ZERO; i++) {
        numbers[i] = self->input == INPUT_CONSTANT ? -3 : 3 * random_signed(&self->seed);
        if (self->input == INPUT_OUTLIERS && random_below(&self->seed, 100) == 0)
            numbers[i] *= 1000;
    }
    return numbers;
}

bool trial_repeats(trial *self, timer *clock) {
    const double now = clock_seconds();
    if (clock->start == 0) {
        *clock = (timer){now, now};
        self->seconds = INFINITY;
        return true;
    }
    self->seconds = fmin(self->seconds, now - clock->last);
    clock->last = now;
    return self->timed && now - clock->start < 0.08;
}

static bool level_kernels(const char *level, cpu_kernels *kernels) {
    return cpu_kernels_choose(level, kernels, NULL) == STOKER_OK &&
           strcmp(kernels->name, level) == 0;
}

static void compare_levels(const kernel_case *kind, trial form) {
    cpu_kernels plain, fast;
    assert_true(level_kernels("generic", &plain));
    trial expected = form;
    expected.kernels = &plain;
    kind->run(&expected);
    double largest = 0;
    for (size_t i = 0; i < expected.result_count; i++)
        largest = fmax(largest, fabsf(expected.result[i]));
    for (size_t level = 1; level < COUNT_OF(levels); level++) {
        if (!level_kernels(levels[level], &fast))
            continue;
        trial found = form;
        found.kernels = &fast;
        kind->run(&found);
        assert_int_equal(found.result_count, expected.result_count);
        for (size_t i = 0; i < found.result_count; i++)
            if (!(fabsf(found.result[i] - expected.result[i]) <= found.tolerance * largest))
                fail_msg("%s/%s on %s, size %d, %d tokens, input %d: result %zu is %g, not %g",
                         kind->name, kind->variant_name(form.variant), levels[level], form.size,
                         form.tokens, form.input, i, found.result[i], expected.result[i]);
        arena_free(&found.memory);
    }
    arena_free(&expected.memory);
}

static void check_case(void **state) {
    const kernel_case *kind = *state;
    uint64_t seed = 0;
    for (int variant = 0; variant < kind->variants; variant++)
        for (const int *size = kind->sizes; *size && kind->variant_name(variant); size++)
            for (const int *tokens = kind->tokens; *tokens; tokens++)
                for (input_kind input = 0; input < INPUT_KINDS; input++)
                    compare_levels(kind, (trial){.seed = seed++, input, variant, *size, *tokens});
}

static void time_variant(const kernel_case *kind, int variant, const char *only_level) {
    for (const int *tokens = kind->timed_tokens; *tokens; tokens++) {
        printf("%-9s %-9s %4d tokens", kind->name, kind->variant_name(variant), *tokens);
        for (size_t level = 0; level < COUNT_OF(levels); level++) {
            cpu_kernels kernels;
            if (!strstr(levels[level], only_level) || !level_kernels(levels[level], &kernels))
                continue;
            trial run = {&kernels, .variant = variant, kind->timed_size, *tokens, true};
            kind->run(&run);
            printf(" | %s %6.1f Gop/s %5.1f GB/s", levels[level],
                   run.operations / run.seconds / 1e9, run.bytes / run.seconds / 1e9);
            arena_free(&run.memory);
        }
        printf("\n");
    }
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "--time") == 0) {
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            for (int variant = 0; variant < cases[i]->variants; variant++) {
                const char *name = cases[i]->variant_name(variant);
                if (name && (argc < 3 || strstr(argv[2], cases[i]->name)) &&
                    (argc < 4 || !*argv[3] || strstr(argv[3], name)))
                    time_variant(cases[i], variant, argc < 5 ? "" : argv[4]);
            }
        return 0;
    }
    struct CMUnitTest tests[COUNT_OF(cases)];
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        tests[i] =
            (struct CMUnitTest){cases[i]->name, check_case, .initial_state = (void *)cases[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
