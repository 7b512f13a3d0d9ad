/* What a model would get on a device, from the same plan that loading makes. */
#include "api/model.h"
#include "engine/spread.h"
#include "families/family.h"

#include <stdio.h>

enum { CONTEXT_STEP = 256 };

static bool holds(const graph *network, stoker_model_options options, int context) {
    options.context = context;
    const plan_request request = {network, &options};
    engine_plan plan;
    stoker_error error;
    if (plan_spread(&request, &plan, &error) != STOKER_OK)
        return false;
    plan_free(&plan);
    return true;
}

static int largest_context(const graph *network, const stoker_model_options *options, int known) {
    const int trained = network->trained_context;
    if (known >= trained || holds(network, *options, trained))
        return MAX(known, trained);
    int low = known / CONTEXT_STEP, high = (trained - 1) / CONTEXT_STEP;
    while (low < high) {
        const int middle = (low + high + 1) / 2;
        if (holds(network, *options, middle * CONTEXT_STEP))
            low = middle;
        else
            high = middle - 1;
    }
    return MAX(known, low * CONTEXT_STEP);
}

stoker_status stoker_model_fit(const stoker_model *model, const stoker_model_options *options,
                               stoker_fit *fit, stoker_error *error) {
    stoker_model_options asked = options ? *options : (stoker_model_options){0};
    asked.observer = (stoker_observer){0};
    graph *network = NULL;
    TRY(family_build_graph(model->file, MAX(asked.context, 0), &network, error));
    const plan_request request = {network, &asked};
    engine_plan plan;
    const stoker_status status = plan_spread(&request, &plan, error);
    if (status == STOKER_OK) {
        *fit = (stoker_fit){
            .context = plan.options.limits.context,
            .weight_bytes = plan.footprint.weights,
            .memory = plan.options.memory,
            .pages_weights = plan.pages_weights,
        };
        snprintf(fit->device, sizeof fit->device, "%s", plan.target.name);
        snprintf(fit->reason, sizeof fit->reason, "%s", plan.reason);
        plan_free(&plan);
        fit->largest_context = largest_context(network, &asked, fit->context);
    }
    graph_free(network);
    return status;
}
