/* One harness checks each kernel against its plain C version, and times it. */
#pragma once

#include "backend/cpu/kernels.h"

typedef enum input_kind {
    INPUT_RANDOM,
    INPUT_OUTLIERS, /* a few numbers are 1000 times the rest */
    INPUT_CONSTANT, /* all are equal, which drives integer sums to their limits */
    INPUT_ZERO,
    INPUT_KINDS,
} input_kind;

/* One use of a kernel. The same trial runs on each level, with the same seed. */
typedef struct trial {
    const cpu_kernels *kernels;
    arena memory;
    uint64_t seed;
    input_kind input;
    int variant, size, tokens;
    bool timed;
    /* Set by the case. */
    const float *result;
    size_t result_count;
    double tolerance; /* as a share of the largest result */
    double seconds, operations, bytes;
} trial;

typedef struct kernel_case {
    const char *name;
    void (*run)(trial *self);
    int variants;
    /* NULL if the variant does not exist. */
    const char *(*variant_name)(int variant);
    int sizes[4], tokens[8];         /* to check, up to a 0 */
    int timed_size, timed_tokens[4]; /* to time */
} kernel_case;

extern const kernel_case multiply_case, prepare_case, pack_case, activate_case, rows_case,
    delta_case, attend_case;

void *trial_alloc(trial *self, size_t bytes);
float *trial_floats(trial *self, size_t count);

/* `for (timer clock = {0}; trial_repeats(self, &clock);) kernel();` runs it once, or times it. */
typedef struct timer {
    double start, last;
} timer;
bool trial_repeats(trial *self, timer *clock);
