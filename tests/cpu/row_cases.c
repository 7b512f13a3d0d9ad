/* The kernels along rows, and the delta rule. */
#include "harness.h"

#include "../unit.h"
#include "base/random.h"
#include "graph/formulas.h"

static const char *activation_name(int variant) {
    return (const char *[]){NULL, "identity", "silu", "gelu", "sigmoid", "swish+1"}[variant];
}

static void finish(trial *self, const float *result, size_t count) {
    self->result = result;
    self->result_count = count;
    self->tolerance = 2e-6;
    self->operations = (double)count;
    self->bytes = 2.0 * (double)count * sizeof(float);
}

/* One token has no limit; two and three have it before and after the activation. */
static void run_activate(trial *self) {
    const activation form = {self->variant, self->tokens > 1 ? 2 : 0, self->tokens > 2};
    const size_t count = (size_t)self->size;
    const float *gate = trial_floats(self, count), *up = trial_floats(self, count);
    float *y = trial_alloc(self, count * sizeof *y);
    for (timer clock = {0}; trial_repeats(self, &clock);)
        self->kernels->activate(form, gate, up, y, count);
    for (size_t i = 0; i < count; i++) {
        const float expected = activation_apply(form, gate[i], up[i]);
        assert_true(fabsf(y[i] - expected) <= 1e-6F * (1 + fabsf(gate[i])) * (1 + fabsf(up[i])));
    }
    finish(self, y, count);
}

const kernel_case activate_case = {"activate",   run_activate, 6,    activation_name,
                                   {1, 37, 256}, {1, 2, 3},    4096, {1}};

enum {
    NORM,
    COMBINE,
    SOFT_CAP,
    DECAY,
    CONVOLVE,
    ROTATE,
    ROTATE_ADJACENT,
    EMIT,
    SPREAD,
    ROW_KERNELS
};

static const char *row_name(int variant) {
    return (const char *[]){"norm",   "combine",  "soft_cap", "decay", "convolve",
                            "rotate", "adjacent", "emit",     "spread"}[variant];
}

static void run_rows(trial *self) {
    const cpu_kernels *kernels = self->kernels;
    const size_t count = (size_t)self->size;
    const float *a = trial_floats(self, 3 * count + PANEL_ROWS), *b = trial_floats(self, 3 * count);
    float *y = trial_floats(self, count);
    for (timer clock = {0}; trial_repeats(self, &clock);)
        if (self->variant == NORM)
            kernels->norm(&(norm){self->size, 1e-6F, b}, a, y);
        else if (self->variant == COMBINE)
            kernels->combine(a, 0.5F, b, -2, y, count);
        else if (self->variant == SOFT_CAP)
            kernels->soft_cap(5, y, count);
        else if (self->variant == DECAY)
            kernels->bounded_decay(-5, y, count);
        else if (self->variant == CONVOLVE)
            kernels->convolve((const float *[]){a, a + count, a + 2 * count}, b, count, 3, true, y,
                              count);
        else if (self->variant == SPREAD)
            kernels->spread(a, self->size, y);
        else if (self->variant == EMIT)
            kernels->emit(a, DIV_UP(self->size, PANEL_ROWS), MIN(self->size, PANEL_ROWS), b,
                          PANEL_ROWS, y, PANEL_ROWS);
        else
            kernels->rotate(&(rope){self->size / 2, 0, self->variant == ROTATE_ADJACENT}, a, y);
    finish(self, y, count);
}

const kernel_case rows_case = {"rows",       run_rows, ROW_KERNELS, row_name,
                               {2, 37, 320}, {1},      4096,        {1}};

static const char *delta_name(int variant) {
    (void)variant;
    return "rule";
}

static void run_delta(trial *self) {
    const size_t size = (size_t)self->size, count = self->tokens * size;
    float *q = trial_floats(self, count), *k = trial_floats(self, count);
    float *kept = trial_alloc(self, count * sizeof(float));
    for (size_t i = 0; i < count; i++)
        kept[i] = (float)random_unit(&self->seed);
    for (size_t at = 0; at < count; at += size)
        norm_apply(&(norm){self->size, 1e-6F}, k + at, k + at);
    for (size_t i = 0; i < count; i++)
        k[i] /= sqrtf((float)size);
    const delta_call call = {self->tokens,
                             self->size,
                             self->size,
                             q,
                             k,
                             kept,
                             .beta = kept,
                             .v = trial_floats(self, count),
                             .y = trial_alloc(self, count * sizeof(float)),
                             .state = trial_floats(self, size * size),
                             size,
                             size};
    for (timer clock = {0}; trial_repeats(self, &clock);)
        self->kernels->delta(&call);
    finish(self, call.y, count);
    self->tolerance = 1e-5;
    self->operations = 7.0 * (double)(count * size);
}

const kernel_case delta_case = {"delta",      run_delta, 1,   delta_name,
                                {5, 83, 128}, {1, 2, 9}, 128, {1, 32}};
