/* Small graphs of one operation, whose results on the GPU are compared with the interpreter's. */
#pragma once

#include "backend/vulkan/runner.h"

/* A product of `type`, or with `head_size` set an attention. */
typedef struct trial_subject {
    tensor_type type;
    int head_size, value_size, group, latent;
} trial_subject;

typedef struct kernel_trial kernel_trial;

/* A trial that will be timed is made large enough to fill the GPU. */
stoker_status kernel_trial_create(gpu_session *session, const trial_subject *subject, bool timed,
                                  kernel_trial **created, stoker_error *error);
void kernel_trial_free(kernel_trial *self);

/* Asks for the pipelines that kernel_trial_check will need. */
void kernel_trial_foresee(kernel_trial *self, const kernel_choice *choice, kernel_role role);
/* Fails only if the device does. A kernel that does not compile is not right. */
stoker_status kernel_trial_check(kernel_trial *self, const kernel_choice *choice, kernel_role role,
                                 bool *right, stoker_error *error);
/* After a check of the same choice: the bytes that a matvec reads, or the others' operations, each
 * second. */
stoker_status kernel_trial_time(kernel_trial *self, kernel_role role, double *rate,
                                stoker_error *error);

/* Vulkan does not tell how many cores a GPU has. Sets `choice->cores`. */
stoker_status count_cores(gpu_session *session, kernel_choice *choice, stoker_error *error);
