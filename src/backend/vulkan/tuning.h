/* Chooses kernels by trying them on the GPU, and keeps the choice on disk. */
#pragma once

#include "backend/vulkan/runner.h"

/* Reports the choice and how it was made. */
stoker_status choose_kernels(gpu_session *session, const graph *model,
                             const vulkan_settings *settings, const stoker_observer *observer,
                             kernel_choice *choice, stoker_error *error);
