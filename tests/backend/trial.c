#include "trial.h"

#include "base/random.h"
#include "fixture.h"
#include "unit.h"

#include <math.h>
#include <stdio.h>

enum { MAX_ROWS = 192, MAX_SEQUENCES = 4, CONTEXT = 1280 };

/* One number may be off by this many times the error allowed for its row as a whole. */
static const double peak_factor = 4;

stoker_status trial_start(trial *self, const graph *model, const trial_target *targets,
                          int target_count, double tolerance, stoker_error *error) {
    *self = (trial){
        .model = model, .targets = targets, .target_count = target_count, .tolerance = tolerance};
    const step_limits limits = {
        .rows = MAX_ROWS, .outputs = MAX_ROWS, .sequences = MAX_SEQUENCES, .context = CONTEXT};
    device reference;
    TRY(device_find("reference", NULL, &reference, error));
    TRY(driver_create(&reference, model, (backend_options){.limits = limits, .threads = 1},
                      &self->reference, error));
    for (int i = 0; i < target_count; i++) {
        backend_options options = targets[i].options;
        options.limits = limits;
        TRY(driver_create(&targets[i].device, targets[i].model ? targets[i].model : model, options,
                          &self->drivers[i], error));
    }
    return STOKER_OK;
}

void trial_free(trial *self) {
    driver_free(self->reference);
    for (int i = 0; i < self->target_count; i++)
        driver_free(self->drivers[i]);
    *self = (trial){0};
}

/* ---- Comparing ---- */

typedef struct compared_row {
    const trial_target *target;
    int index;
    const float *expected;
    double size; /* its RMS */
} compared_row;

static void note(trial *self, const compared_row *row, double excess, const char *what, int column,
                 double found, double expected) {
    if (isnan(excess))
        excess = INFINITY;
    if (excess <= self->worst)
        return;
    self->worst = excess;
    const char *isa = row->target->options.isa;
    snprintf(self->worst_place, sizeof self->worst_place,
             "%s %s, step %d, output %d: %s %d is %g, against %g", row->target->device.name,
             isa ? isa : "", self->step_count, row->index, what, column, found, expected);
}

static double allowed_error(const trial *self, const compared_row *row, double expected) {
    return peak_factor * self->tolerance * (row->size + fabs(expected));
}

static void compare_number(trial *self, const compared_row *row, int column, double found) {
    const double expected = row->expected[column];
    note(self, row, fabs(found - expected) / allowed_error(self, row, expected), "column", column,
         found, expected);
}

static void compare_logits(trial *self, const compared_row *row, const float *found) {
    const int width = self->model->vocabulary;
    double squares = 0;
    for (int i = 0; i < width; i++) {
        compare_number(self, row, i, found[i]);
        squares += pow(found[i] - row->expected[i], 2);
    }
    /* A short row is a small sample of the error, so its RMS scatters more. */
    const double allowed = self->tolerance * (1 + peak_factor / sqrt(width));
    const double error = sqrt(squares / width) / row->size;
    note(self, row, error / allowed, "the relative RMS error over", width, error, allowed);
}

static void compare_top(trial *self, const compared_row *row, const token_logit *top, int count) {
    double lowest = INFINITY;
    for (int i = 0; i < count; i++) {
        assert_in_range(top[i].token, 0, self->model->vocabulary - 1);
        compare_number(self, row, top[i].token, top[i].logit);
        lowest = fmin(lowest, top[i].logit);
    }
    for (int token = 0; token < self->model->vocabulary; token++) {
        int listed = 0;
        for (int i = 0; i < count; i++)
            listed += top[i].token == token;
        assert_in_range(listed, 0, 1);
        const double logit = row->expected[token];
        if (!listed)
            note(self, row, (logit - lowest) / allowed_error(self, row, logit),
                 "the logit of unlisted token", token, logit, lowest);
    }
}

static double root_mean_square(const float *values, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    return sqrt(squares / (double)count);
}

/* Draws the tokens of `parts`, and runs them everywhere. */
static void run_step(trial *self, driver_rows *parts, int part_count, int top_k) {
    int32_t tokens[MAX_ROWS];
    int rows = 0, outputs = 0;
    for (int i = 0; i < part_count; i++) {
        parts[i].tokens = tokens + rows;
        for (int r = 0; r < parts[i].count; r++)
            tokens[rows++] = (int32_t)random_below(&self->random, FIXTURE_TOKENS);
        outputs += parts[i].outputs;
    }
    const size_t width = self->model->vocabulary;
    const float *expected = driver_step(self->reference, parts, part_count, 0).logits;
    const double typical = outputs > 0 ? root_mean_square(expected, outputs * width) : 1;
    assert_true(typical > 0 && isfinite(typical));
    for (int t = 0; t < self->target_count; t++) {
        const step_result found = driver_step(self->drivers[t], parts, part_count, top_k);
        for (int r = 0; r < outputs; r++) {
            compared_row row = {&self->targets[t], r, expected + r * width};
            /* Where terms cancel, the row is small and the errors of its terms are not. */
            row.size = fmax(root_mean_square(row.expected, width), width < 32 ? 1 : typical / 2);
            if (found.logits)
                compare_logits(self, &row, found.logits + r * width);
            else
                compare_top(self, &row, found.top + (size_t)r * top_k, top_k);
        }
    }
    self->step_count++;
}

/* ---- Scripts ---- */

#define PROMPT(sequence, count, outputs) {sequence, count, outputs, true}
#define REPLY(sequence, count) {sequence, count, count, false}
#define STEP_TOP(top_k, ...)                                                                       \
    run_step(self, (driver_rows[]){__VA_ARGS__}, COUNT_OF(((driver_rows[]){__VA_ARGS__})), top_k)
#define STEP(...) STEP_TOP(0, __VA_ARGS__)
#define EVERYWHERE(action, ...)                                                                    \
    do {                                                                                           \
        action(self->reference, __VA_ARGS__);                                                      \
        for (int target = 0; target < self->target_count; target++)                                \
            action(self->drivers[target], __VA_ARGS__);                                            \
    } while (0)

void script_row_counts(trial *self) {
    STEP(PROMPT(0, 1, 1));
    for (int rows = 1; rows <= 9; rows++)
        STEP(REPLY(0, rows));
    STEP(PROMPT(1, 5, 5));
    STEP(PROMPT(1, 20, 0));
    STEP(PROMPT(1, 131, 131));
    STEP(REPLY(1, 1), PROMPT(2, 30, 17), PROMPT(3, 4, 0), REPLY(0, 2));
}

static void reject_draft(trial *self, int sequence, int rows, int kept) {
    const int start = driver_length(self->reference, sequence);
    EVERYWHERE(driver_mark, sequence);
    STEP(REPLY(sequence, rows));
    EVERYWHERE(driver_roll_back, sequence, self->model->state_floats > 0 ? start : start + kept);
}

void script_conversations(trial *self) {
    STEP(PROMPT(0, 37, 37));
    STEP(PROMPT(0, 19, 0));
    STEP(PROMPT(0, 70, 3));
    for (int i = 0; i < 4; i++) /* into the third page */
        STEP(REPLY(0, 1));
    reject_draft(self, 0, 5, 2);
    STEP(REPLY(0, 1));
    reject_draft(self, 0, 9, 0);
    STEP(REPLY(0, 2));

    EVERYWHERE(driver_fork, 0, 2);
    STEP(REPLY(2, 1), REPLY(0, 1), PROMPT(1, 1, 1));
    STEP(REPLY(0, 3), PROMPT(3, 64, 1), PROMPT(2, 66, 9), REPLY(1, 1));
    STEP(REPLY(3, 1), REPLY(2, 1), REPLY(1, 1), REPLY(0, 1));

    /* A long way back, and then pages and a state that hold someone else's numbers. */
    reject_draft(self, 3, 70, 1);
    EVERYWHERE(driver_restart, 2);
    EVERYWHERE(driver_restart, 0);
    STEP(PROMPT(2, 2, 2), REPLY(3, 1));
    STEP(REPLY(2, 1), PROMPT(0, 7, 1));
}

void script_long_context(trial *self) {
    for (int i = 0; i < 6; i++)
        STEP(PROMPT(0, MAX_ROWS - i, i % 2 * 5));
    STEP(REPLY(0, 1));
    reject_draft(self, 0, 4, 1);
    EVERYWHERE(driver_fork, 0, 1);
    STEP(REPLY(0, 1), PROMPT(2, 3, 1), REPLY(1, 1));
    const int rest = CONTEXT - driver_length(self->reference, 1);
    STEP(PROMPT(1, rest - 1, 8));
    STEP(REPLY(1, 1));
}

void script_top_k(trial *self) {
    STEP_TOP(1, PROMPT(0, 9, 1));
    STEP_TOP(40, REPLY(0, 1));
    STEP_TOP(7, REPLY(0, 3), PROMPT(1, 12, 0), PROMPT(2, 5, 2));
    STEP_TOP(64, REPLY(2, 1), REPLY(0, 1));
    STEP(REPLY(0, 1));
}
