/* Chooses the device: the one named, or the fastest that can hold the model. */
#include "engine/race.h"
#include "engine/spread.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_GPUS = 8 };

typedef struct gpu_survey {
    race_entry entries[1 + MAX_GPUS]; /* the CPU, then the GPUs that hold the model */
    int count;
    device small[MAX_GPUS]; /* cards of one back end that might hold it together or with the CPU */
    int small_count;
    char obstacle[200]; /* why the first GPU that was passed over cannot serve */
} gpu_survey;

static void pass_over(gpu_survey *survey, const device *target, const char *why) {
    if (!*survey->obstacle)
        snprintf(survey->obstacle, sizeof survey->obstacle, "%s: %.160s", target->name, why);
}

static void consider(const plan_request *request, const device *target, gpu_survey *survey) {
    stoker_error why = {.message = "too little memory"};
    bool fits = false;
    const bool runs =
        plan_fits_gpus(request, target, spread_context(request), &fits, &why) == STOKER_OK;
    if (runs && fits) {
        survey->entries[survey->count++].target = *target;
        return;
    }
    pass_over(survey, target, why.message);
    if (runs && target->kind == DEVICE_DISCRETE_GPU &&
        (survey->small_count == 0 || survey->small[0].backend == target->backend))
        survey->small[survey->small_count++] = *target;
}

static stoker_status plan_with_reason(const plan_request *request, const device *target,
                                      const char *reason, engine_plan *plan, stoker_error *error) {
    TRY(plan_for_device(request, target, plan, error));
    snprintf(plan->reason, sizeof plan->reason, "%s", reason);
    return STOKER_OK;
}

/* Fastest first, and those that failed last. */
static int by_speed(const void *a, const void *b) {
    const double x = ((const race_entry *)a)->seconds, y = ((const race_entry *)b)->seconds;
    return (x == 0) != (y == 0) ? (x == 0) - (y == 0) : (x > y) - (x < y);
}

static stoker_status plan_race(const plan_request *request, gpu_survey *survey, bool *planned,
                               engine_plan *plan, stoker_error *error) {
    const stoker_model_options *options = request->options;
    TRY(race_devices(request, survey->entries, survey->count, error));
    for (const race_entry *each = survey->entries + 1; each < survey->entries + survey->count;
         each++)
        if (each->seconds == 0) {
            report(&options->observer, STOKER_LOG_WARNING, "%s was passed over: %s",
                   each->target.name, each->fault);
            pass_over(survey, &each->target, each->fault);
        }
    engine_plan on_cpu;
    const bool cpu_serves =
        !options->accelerator &&
        plan_for_device(request, &survey->entries[0].target, &on_cpu, NULL) == STOKER_OK &&
        !on_cpu.pages_weights;
    race_entry *ranked = survey->entries + !cpu_serves;
    const int count = survey->count - !cpu_serves;
    qsort(ranked, (size_t)count, sizeof *ranked, by_speed);
    const bool compared = count > 1 && ranked[1].seconds > 0;
    *planned = compared || (ranked->seconds > 0 && ranked->target.kind != DEVICE_CPU);
    char reason[sizeof plan->reason] = "the GPU that holds the model";
    if (compared)
        snprintf(reason, sizeof reason, "the fastest: %.1f times %s on the first layers",
                 ranked[1].seconds / ranked->seconds, ranked[1].target.name);
    return *planned ? plan_with_reason(request, &ranked->target, reason, plan, error) : STOKER_OK;
}

stoker_status plan_fastest(const plan_request *request, const device_list *devices,
                           engine_plan *plan, stoker_error *error) {
    const backend_options options = plan_backend_options(request);
    gpu_survey survey = {.count = 1};
    device cpu;
    TRY(device_find("cpu", &options, &cpu, error));
    survey.entries[0].target = cpu;
    for (const device *each = devices->items; each < devices->items + devices->count; each++)
        if ((each->kind == DEVICE_DISCRETE_GPU || each->kind == DEVICE_INTEGRATED_GPU) &&
            survey.count + survey.small_count <= MAX_GPUS)
            consider(request, each, &survey);

    bool planned = false;
    if (survey.count > 1)
        TRY(plan_race(request, &survey, &planned, plan, error));
    if (planned ||
        (survey.small_count > 0 &&
         plan_overflow(request, survey.small, survey.small_count, plan, NULL) == STOKER_OK))
        return STOKER_OK;
    return plan_with_reason(request, &cpu, *survey.obstacle ? survey.obstacle : "no GPU was found",
                            plan, error);
}

stoker_status plan_placement(const plan_request *request, engine_plan *plan, stoker_error *error) {
    const char *name = request->options->device;
    const backend_options options = plan_backend_options(request);
    if (name && strcmp(name, "auto") != 0) {
        device target;
        TRY(device_find(name, &options, &target, error));
        return plan_with_reason(request, &target, "as asked", plan, error);
    }
    device_list devices = {0};
    for (const backend *const *each = backends; *each; each++)
        (*each)->probe(&options, &devices, NULL);
    const stoker_status status = plan_fastest(request, &devices, plan, error);
    free(devices.items);
    return status;
}
