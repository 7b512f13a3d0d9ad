/* Chooses the device. */
#include "engine/plan.h"

#include <stdio.h>

stoker_status plan_placement(const plan_request *request, engine_plan *plan, stoker_error *error) {
    const char *name = request->options->device;
    const bool named = name && strcmp(name, "auto") != 0;
    const backend_options options = plan_backend_options(request);
    device target;
    TRY(device_find(named ? name : "cpu", &options, &target, error));
    TRY(plan_for_device(request, &target, plan, error));
    snprintf(plan->reason, sizeof plan->reason, "%s", named ? "as asked" : "the default");
    return STOKER_OK;
}
