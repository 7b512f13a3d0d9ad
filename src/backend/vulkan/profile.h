/* Where the GPU's time goes, for `profile=1`. */
#pragma once

#include "backend/vulkan/plan.h"

/* Logs the kernels of the last run of a profiled recording, the slowest first. */
void profile_report(const command_queue *queue, const recording *work, const step_shape *shape,
                    const stoker_observer *observer);
