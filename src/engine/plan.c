/* Divides a memory budget between weights, context, kept prompts and snapshots. */
#include "engine/plan.h"

#include "base/machine.h"
#include "engine/seats.h"

#include <limits.h>

enum {
    DEFAULT_BATCH = 512,
    PIPELINE_BATCH = 2048, /* several pieces of the usual size */
    DEFAULT_PARALLEL = 8,
    MAX_PARALLEL = 256,
    MAX_BATCH = 1 << 16,
    MAX_CONTEXT = 1 << 24,
    MAX_THREADS = 1024,
    USEFUL_CONTEXT = 4096, /* a default context takes all the memory that it needs to reach this */
    LEAST_CONTEXT = 256,
    KEPT_TOKENS = 65536, /* room for other conversations, beyond one whole context */
    OUTPUT_ROWS = 64,
    MOST_SNAPSHOTS = 32,
    LEAST_SNAPSHOTS = 2,
};

/* The choices that decide what the cache costs. */
typedef struct sizes {
    int context, rows, parallel, snapshots;
    int extra_pages; /* beyond those of one whole context */
} sizes;

static cache_shape shape_of(const graph *model, const sizes *chosen) {
    /* One more than a context, since a fork holds both its source and its copy for a moment. */
    cache_shape shape = {.pages = DIV_UP(chosen->context, PAGE_TOKENS) + 1 + chosen->extra_pages,
                         .window = model->window};
    if (model->window || model->state_floats)
        shape.snapshots = chosen->snapshots;
    if (model->state_floats)
        shape.states = chosen->parallel + chosen->snapshots;
    if (model->window) {
        /* A window straddles one more page than it fills, and so do the rows of a step. */
        const int64_t each = DIV_UP(MIN(model->window, chosen->context), PAGE_TOKENS) + 1;
        const int64_t pages = (each + 1) * chosen->parallel + each * chosen->snapshots +
                              DIV_UP(chosen->rows, PAGE_TOKENS) + 1;
        shape.window_pages = (int)MIN(pages, shape.pages);
    }
    return shape;
}

/* In floating point, since a file's shapes can multiply to anything. */
static double shape_cost(const backend_footprint *costs, cache_shape shape) {
    return (double)costs->page[POOL_FULL] * shape.pages +
           (double)costs->page[POOL_WINDOW] * shape.window_pages +
           (double)costs->state * shape.states;
}

static double cost_of(const engine_plan *plan, const sizes *chosen) {
    return shape_cost(&plan->footprint, shape_of(plan->model, chosen));
}

uint64_t plan_cache_bytes(const engine_plan *plan, const backend_footprint *costs) {
    return (uint64_t)shape_cost(costs, plan->cache);
}

/* Sets `*field`, one of the sizes, to the largest multiple of `unit` or `high` itself that the
 * budget holds, but not below `low`. */
static void grow_within(const engine_plan *plan, sizes *chosen, int *field, int low, int high,
                        int unit, double budget) {
    int fits = low;
    for (int top = high; fits < top;) {
        *field = fits + (top - fits + 1) / 2;
        if (cost_of(plan, chosen) <= budget)
            fits = *field;
        else
            top = *field - 1;
    }
    *field = fits == high ? high : MAX(fits / unit * unit, low);
}

/* Gives up snapshots, and replies at once unless the user chose them, until the budget holds. */
static void trim_sequences(const engine_plan *plan, sizes *chosen, bool keep_parallel,
                           double budget) {
    while (cost_of(plan, chosen) > budget) {
        if (!keep_parallel && chosen->parallel > 1 && chosen->snapshots <= 3 * chosen->parallel)
            chosen->parallel /= 2;
        else if (chosen->snapshots > LEAST_SNAPSHOTS)
            chosen->snapshots--;
        else
            break;
    }
}

static uint64_t device_room(const device *target, uint64_t budget) {
    /* A GPU's driver and the desktop need some of what is free now. */
    const uint64_t room =
        target->kind == DEVICE_DISCRETE_GPU ? target->memory_free / 16 * 15 : target->memory_free;
    if (!target->shares_host_memory)
        return budget ? MIN(budget, target->memory_free) : room;
    /* The user's figure stands for host memory, where others can be paged out. */
    uint64_t available = machine_memory_available();
    available -= MIN(available / 8, UINT64_C(2) << 30); /* for the user's other programs */
    return budget ? MIN(budget, MAX(target->memory_total, room))
           : room ? MIN(room, available)
                  : available;
}

/* What a draft model leaves of some room. */
static uint64_t beside_draft(const plan_request *request, uint64_t room) {
    return room - MIN(request->reserved, room / 8 * 7);
}

static stoker_status too_little_memory(const engine_plan *plan, const sizes *least,
                                       const stoker_model_options *options, stoker_error *error) {
    const backend_footprint *costs = &plan->footprint;
    const uint64_t weights = costs->weights - (plan->pages_weights ? costs->pageable_weights : 0);
    const uint64_t cache_bytes = (uint64_t)MIN(cost_of(plan, least), 0x1p62);
    const uint64_t room = plan->options.memory;
    return FAIL(
        error, STOKER_NO_MEMORY,
        "too little memory on %s: the model needs %s (%s of resident weights, %s of scratch and %s "
        "for a context of %d tokens), but %s %s; try %s",
        plan->target.name, size_text_of(weights + costs->scratch + cache_bytes).text,
        size_text_of(weights).text, size_text_of(costs->scratch).text,
        size_text_of(cache_bytes).text, least->context,
        room == options->memory ? "the budget is" : "what is free is", size_text_of(room).text,
        weights + costs->scratch < room && options->context ? "a shorter context"
        : plan->target.kind == DEVICE_DISCRETE_GPU
            ? "a smaller quantization, or leave some of it on the CPU (-cmoe, -ngl)"
            : "a smaller quantization or another device");
}

static stoker_status check_footprint(engine_plan *plan, const sizes *chosen, stoker_error *error) {
    plan->options.limits = (step_limits){
        .rows = chosen->rows,
        .outputs = MIN(chosen->rows, MAX(OUTPUT_ROWS, chosen->parallel)),
        .sequences = chosen->parallel,
        .context = chosen->context,
    };
    return plan->target.backend->check(&plan->target, plan->model, &plan->options, &plan->footprint,
                                       error);
}

static stoker_status check_options(const stoker_model_options *options, stoker_error *error) {
    const struct {
        const char *name;
        int value, max;
    } counts[] = {
        {"context", options->context, MAX_CONTEXT},
        {"batch", options->batch, MAX_BATCH},
        {"number of parallel replies", options->parallel, MAX_PARALLEL},
        {"number of threads", options->threads, MAX_THREADS},
    };
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (counts[i].value < 0 || counts[i].value > counts[i].max)
            return FAIL(error, STOKER_INVALID, "the %s must be from 0 to %d, not %d",
                        counts[i].name, counts[i].max, counts[i].value);
    if (options->batch && options->parallel > options->batch)
        return FAIL(error, STOKER_INVALID, "%d parallel replies do not fit a batch of %d tokens",
                    options->parallel, options->batch);
    return STOKER_OK;
}

/* What the cache takes of the memory that the weights leave, unless the context needs more. */
static double comfortable_share(const engine_plan *plan, const stoker_model_options *options) {
    if (plan->pages_weights)
        return 0.125;
    if (options->memory || !plan->target.shares_host_memory)
        return 1;
    return plan->footprint.commits_lazily ? 0.5 : 0.25;
}

static void divide(const engine_plan *plan, const stoker_model_options *options, double room,
                   sizes *chosen) {
    const int wanted = chosen->context;
    const double share = room * comfortable_share(plan, options);

    /* Windows and states may take a third. */
    sizes bare = {wanted, chosen->rows};
    const double pages_cost = cost_of(plan, &bare);
    trim_sequences(plan, chosen, options->parallel, pages_cost + share / 3);
    if (!options->context) {
        grow_within(plan, chosen, &chosen->context, MIN(wanted, USEFUL_CONTEXT), wanted,
                    LEAST_CONTEXT, share);
        grow_within(plan, chosen, &chosen->context, MIN(wanted, LEAST_CONTEXT), chosen->context,
                    LEAST_CONTEXT, room);
    }
    trim_sequences(plan, chosen, options->parallel, room);

    const int64_t others = (int64_t)(chosen->context + PAGE_TOKENS) * (chosen->parallel - 1);
    int64_t extra = options->parallel ? MIN(others, MAX_CONTEXT) : MIN(others, KEPT_TOKENS);
    if (plan->footprint.commits_lazily)
        extra = MAX(extra, KEPT_TOKENS);
    grow_within(plan, chosen, &chosen->extra_pages, 0,
                (int)DIV_UP(extra, PAGE_TOKENS) + chosen->parallel, 1, share);
}

static bool has_full_pool(const graph *model) {
    for (size_t i = 0; i < model->caches.count; i++)
        if (!model->caches.items[i].window)
            return true;
    return false;
}

backend_options plan_backend_options(const plan_request *request) {
    const stoker_model_options *options = request->options;
    return (backend_options){
        .threads = options->threads,
        .isa = options->isa,
        .key_type = options->key_type,
        .value_type = options->value_type,
        .requantize = options->requantize,
        .properties = options->openvino_properties,
        .model_fingerprint = request->fingerprint,
        .memory = options->memory,
        .observer = &options->observer,
    };
}

backend_options plan_device_options(const plan_request *request, const device *target) {
    backend_options options = plan_backend_options(request);
    if (strcmp(target->backend->name, "vulkan") == 0)
        options.properties = request->options->vulkan_options;
    return options;
}

static int batch_of(const stoker_model_options *options, const device *target) {
    const bool pipelines = target->backend == &joint_backend && joint_pipelines(target->context);
    return options->batch ? options->batch : pipelines ? PIPELINE_BATCH : DEFAULT_BATCH;
}

/* Lowers the sizes to what the plan's memory holds. */
static stoker_status fit(engine_plan *plan, const stoker_model_options *options, sizes *chosen,
                         stoker_error *error) {
    const backend_footprint *costs = &plan->footprint;
    const int wanted = chosen->context;
    double room = (double)plan->options.memory - (double)costs->weights - (double)costs->scratch;
    if (plan->disk_cache) /* one slot at a time is on its way there */
        room -= (double)MAX(costs->saved[SLOT_STATE],
                            MAX(costs->saved[SLOT_FULL_PAGE], costs->saved[SLOT_WINDOW_PAGE]));
    sizes least = {options->context ? wanted : MIN(wanted, USEFUL_CONTEXT), chosen->rows,
                   MAX(options->parallel, 1), LEAST_SNAPSHOTS};
    /* Paging weights is slow, so it is only for a model that leaves no room for a useful context.
     */
    sizes useful = least;
    useful.context = MIN(wanted, USEFUL_CONTEXT);
    plan->pages_weights = costs->pageable_weights && cost_of(plan, &useful) > room;
    if (plan->pages_weights)
        room += (double)costs->pageable_weights;
    if (!options->context)
        least.context = MIN(wanted, LEAST_CONTEXT);
    if (cost_of(plan, &least) > room)
        return too_little_memory(plan, &least, options, error);
    divide(plan, options, room, chosen);
    return STOKER_OK;
}

/* ---- A joint device. Its members draw on several limits: that of each device, which has the
 * number of its first member; then the host's memory; and last the user's budget. ---- */

static bool is_remote(const device *target) {
    return target->context != NULL;
}

static bool draws_on(const joint_layout *layout, int limit, const device *member) {
    if (limit < layout->member_count)
        return strcmp(member->name, layout->members[limit].target.name) == 0;
    return !is_remote(member) && (member->shares_host_memory || limit > layout->member_count);
}

/* Makes `view` a plan for one device that has the limit's room and all its costs. Returns false if
 * there is no such limit. */
static bool view_limit(const engine_plan *plan, const plan_request *request, int limit,
                       engine_plan *view) {
    const joint_layout *layout = plan->target.context;
    const uint64_t budget = request->options->memory;
    int first = -1;
    *view = *plan;
    view->footprint = (backend_footprint){.commits_lazily = true};
    for (int i = layout->member_count; i--;)
        if (draws_on(layout, limit, &layout->members[i].target)) {
            footprint_add(&view->footprint, &layout->members[i].footprint);
            first = i;
        }
    if (limit < layout->member_count) {
        view->target = layout->members[limit].target;
        view->options.memory = is_remote(&view->target) ? view->target.memory_free
                                                        : device_room(&view->target, budget);
        const char *drafter = request->options->draft_device;
        if (drafter && slice_starts_with(slice_of(view->target.name), slice_of(drafter)))
            view->options.memory = beside_draft(request, view->options.memory);
        return first == limit;
    }
    const bool is_host = limit == layout->member_count;
    view->target = (device){
        .name = "this machine", .memory_total = machine_memory_total(), .shares_host_memory = true};
    view->options.memory =
        beside_draft(request, is_host ? device_room(&view->target, budget) : budget);
    memcpy(view->footprint.saved, plan->footprint.saved, sizeof view->footprint.saved);
    return first >= 0 && (is_host || budget);
}

static int limit_count(const engine_plan *plan) {
    return ((const joint_layout *)plan->target.context)->member_count + 2;
}

static stoker_status fit_jointly(engine_plan *plan, const plan_request *request, sizes *chosen,
                                 stoker_error *error) {
    const sizes wanted = *chosen;
    int pages = INT_MAX;
    engine_plan view;
    for (int limit = 0; limit < limit_count(plan); limit++) {
        if (!view_limit(plan, request, limit, &view))
            continue;
        sizes own = wanted;
        TRY(fit(&view, request->options, &own, error));
        chosen->context = MIN(chosen->context, own.context);
        chosen->parallel = MIN(chosen->parallel, own.parallel);
        chosen->snapshots = MIN(chosen->snapshots, own.snapshots);
        pages = MIN(pages, DIV_UP(own.context, PAGE_TOKENS) + own.extra_pages);
        plan->pages_weights |= view.pages_weights;
    }
    chosen->extra_pages = pages - DIV_UP(chosen->context, PAGE_TOKENS);
    return STOKER_OK;
}

static double total_cost(const engine_plan *plan, const backend_footprint *costs) {
    return (double)costs->weights + (double)costs->scratch + shape_cost(costs, plan->cache);
}

/* A member's budget is what the others leave under the tightest of its limits. */
static void grant_memory(engine_plan *plan, const plan_request *request) {
    joint_layout *layout = plan->target.context;
    for (int i = 0; i < layout->member_count; i++)
        layout->members[i].options.memory = UINT64_MAX;
    engine_plan view;
    for (int limit = 0; limit < limit_count(plan); limit++) {
        if (!view_limit(plan, request, limit, &view))
            continue;
        const double spare = (double)view.options.memory - total_cost(plan, &view.footprint);
        for (joint_member *each = layout->members; each < layout->members + layout->member_count;
             each++) {
            const double own = CLAMP(spare + total_cost(plan, &each->footprint), 1, 0x1p62);
            if (draws_on(layout, limit, &each->target))
                each->options.memory = MIN(each->options.memory, (uint64_t)own);
        }
    }
    plan->options.memory = request->options->memory;
}

static bool is_too_small(const engine_plan *view, const sizes *wanted) {
    const backend_footprint *costs = &view->footprint;
    const device_kind kind = view->target.kind;
    return (kind == DEVICE_DISCRETE_GPU || kind == DEVICE_INTEGRATED_GPU) &&
           (double)costs->weights + (double)costs->scratch + cost_of(view, wanted) >
               (double)view->options.memory;
}

stoker_status plan_fits_gpus(const plan_request *request, const device *target, int context,
                             bool *fits, stoker_error *error) {
    const stoker_model_options *options = request->options;
    TRY(check_options(options, error));
    engine_plan plan = {request->model, *target, .options = plan_device_options(request, target)};
    sizes wanted = {context, batch_of(options, target), MAX(options->parallel, 1),
                    3 * LEAST_SNAPSHOTS};
    /* Scratch depends on the replies at once, so it is that of the most there could be. */
    sizes largest = wanted;
    largest.parallel = options->parallel ? options->parallel : MIN(DEFAULT_PARALLEL, wanted.rows);
    if (!options->context)
        largest.context = CLAMP(request->model->trained_context, 1, MAX_CONTEXT);
    TRY(check_footprint(&plan, &largest, error));
    plan.options.memory = beside_draft(request, device_room(target, options->memory));
    *fits = target->backend == &joint_backend || !is_too_small(&plan, &wanted);
    engine_plan view;
    for (int limit = 0; target->backend == &joint_backend && limit < limit_count(&plan); limit++)
        *fits &= !view_limit(&plan, request, limit, &view) || !is_too_small(&view, &wanted);
    return STOKER_OK;
}

/* ---- The whole plan ---- */

void plan_free(engine_plan *plan) {
    seating_release(&plan->target);
}

stoker_status plan_for_device(const plan_request *request, const device *target, engine_plan *plan,
                              stoker_error *error) {
    const stoker_model_options *options = request->options;
    const graph *model = request->model;
    TRY(check_options(options, error));
    *plan = (engine_plan){.model = model,
                          .target = *target,
                          .options = plan_device_options(request, target),
                          .fixed_batch = options->batch > 0,
                          .drafts = !options->no_drafts,
                          .disk_cache = options->disk_cache};
    plan->options.memory = beside_draft(request, device_room(target, options->memory));

    int wanted =
        options->context ? options->context : CLAMP(model->trained_context, 1, MAX_CONTEXT);
    sizes chosen = {wanted, batch_of(options, target)};
    chosen.parallel = options->parallel ? options->parallel : MIN(DEFAULT_PARALLEL, chosen.rows);
    chosen.snapshots = MAX(MOST_SNAPSHOTS, chosen.parallel);
    TRY(check_footprint(plan, &chosen, error));

    const backend_footprint *costs = &plan->footprint;
    if (!options->context && costs->default_context && wanted > costs->default_context) {
        wanted = chosen.context = costs->default_context;
        TRY(check_footprint(plan, &chosen, error));
    }
    TRY(target->backend == &joint_backend ? fit_jointly(plan, request, &chosen, error)
                                          : fit(plan, options, &chosen, error));
    TRY(check_footprint(plan, &chosen, error));
    plan->cache = shape_of(model, &chosen);
    plan->cache_bytes = (uint64_t)cost_of(plan, &chosen);
    plan->context_reduced = chosen.context < wanted;
    plan->options.limits.pages[POOL_FULL] = has_full_pool(model) ? plan->cache.pages : 0;
    plan->options.limits.pages[POOL_WINDOW] = plan->cache.window_pages;
    plan->options.limits.states = plan->cache.states;
    if (target->backend == &joint_backend)
        grant_memory(plan, request);
    return STOKER_OK;
}

void plan_report(const engine_plan *plan) {
    const stoker_observer *observer = plan->options.observer;
    const backend_footprint *costs = &plan->footprint;
    const step_limits *limits = &plan->options.limits;
    const int trained = plan->model->trained_context;
    report(observer, STOKER_LOG_INFO, "device: %s, %s (%s)", plan->target.name,
           plan->target.description, plan->reason);
    if (plan->target.backend == &joint_backend)
        seating_report(plan);
    report(observer, STOKER_LOG_INFO,
           "context: %d tokens%s, keys %s, values %s; %d at once; the cache holds %lld tokens",
           limits->context, plan->context_reduced ? " (as memory allows)" : "", costs->key_type,
           costs->value_type, limits->sequences, (long long)plan->cache.pages * PAGE_TOKENS);
    report(observer, STOKER_LOG_INFO, "memory: weights %s, scratch %s, cache %s%s%s%s",
           size_text_of(costs->weights).text, size_text_of(costs->scratch).text,
           costs->commits_lazily ? "up to " : "", size_text_of(plan->cache_bytes).text,
           plan->options.memory ? ", within " : "",
           plan->options.memory ? size_text_of(plan->options.memory).text : "");
    if (plan->pages_weights)
        report(observer, STOKER_LOG_WARNING,
               "the weights do not fit in memory, so up to %s will be read from the file as needed",
               size_text_of(costs->pageable_weights).text);
    if (limits->context > trained)
        report(observer, STOKER_LOG_WARNING,
               "the context of %d tokens is longer than the %d that the model was trained on",
               limits->context, trained);
}
