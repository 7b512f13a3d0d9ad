/* The graphs of the op suite, each with the steps to run on it. */
#pragma once

#include "fixture.h"
#include "trial.h"

/* The relative RMS error of one rounding. For int8 it is that of a block whose peak is four times
 * its RMS, 4 / (127 sqrt(12)); for floats it is the most that bf16 can be off. */
#define INT8_ERROR 0.0091
#define FLOAT_ERROR 0.0039

typedef struct op_case op_case;
struct op_case {
    char name[64];
    bool in_sample; /* it runs without --all */
    void (*build)(fixture *parts, const op_case *self);
    trial_script *script;
    /* How often a back end may round on the way to the result, each counted by the square of its
     * effect there. Independent errors add in squares. */
    int int8_roundings, float_roundings;
    const char *cache_type; /* a device may refuse it */
    /* For `build`. */
    tensor_type type;
    const void *details;
};

typedef ARRAY(op_case) case_list;

void case_add(case_list *cases, op_case added, const char *name_format, ...) PRINTF_LIKE(3, 4);

void add_elementwise_cases(case_list *cases);
void add_matrix_cases(case_list *cases);
void add_expert_cases(case_list *cases);
void add_attention_cases(case_list *cases);
void add_recurrent_cases(case_list *cases);
void add_model_cases(case_list *cases);
