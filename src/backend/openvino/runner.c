/* The back end: a step is one or more runs for each of its sequences, each in a lane of its own. */
#include "backend/host_slots.h"
#include "backend/openvino/devices.h"
#include "backend/openvino/feed.h"
#include "base/machine.h"
#include "base/thread.h"

#include <stdlib.h>

enum {
    NPU_DEFAULT_CONTEXT = 8192, /* each doubling is two more programs to compile */
    GATHERING_ROWS = 8,         /* each has a decompressed copy of its experts */
    FEW_ROWS = 4,               /* this many take less time one by one than as a padded chunk */
};

typedef struct openvino_runner {
    arena memory;
    compiled_model compiled;
    host_cache cache;
    feeder inputs;
    lane *lanes;
    int lane_count;
    size_t slot_budget; /* for all the lanes together */
    float *logits;
    stoker_observer observer;
    int row_limit; /* of a run, unless its shape is fixed */
    bool profiles;
    uint64_t run_count;
    double step_seconds, device_seconds;
} openvino_runner;

/* ---- Running ---- */

static size_t slot_count(const lane *holder) {
    return MAX(holder->positions[POOL_FULL].count, holder->positions[POOL_WINDOW].count);
}

static bool is_in_step(const lane *holder, const step *rows) {
    for (int i = 0; i < rows->sequence_count; i++)
        if (holder->rung && holder->sequence == rows->sequences[i].id)
            return true;
    return false;
}

/* Of the lanes that no sequence of the step has, the one that was used longest ago. */
static lane *oldest_idle_lane(openvino_runner *self, const step *rows, bool must_hold_something) {
    lane *oldest = NULL;
    for (lane *each = self->lanes; each < self->lanes + self->lane_count; each++)
        if (!is_in_step(each, rows) && (each->rung || !must_hold_something) &&
            (!oldest || each->last_use < oldest->last_use))
            oldest = each;
    return oldest;
}

/* The engine does not say when a sequence ends, so idle lanes go when room is needed. */
static lane *lane_for(openvino_runner *self, const step *rows, const step_sequence *sequence) {
    lane *own = NULL;
    size_t slots = (size_t)sequence->position + sequence->row_count;
    for (lane *each = self->lanes; each < self->lanes + self->lane_count; each++) {
        if (each->rung && each->sequence == sequence->id)
            own = each;
        else
            slots += slot_count(each);
    }
    for (lane *idle; slots > self->slot_budget && (idle = oldest_idle_lane(self, rows, true));) {
        slots -= slot_count(idle);
        lane_release(idle);
    }
    return own ? own : oldest_idle_lane(self, rows, false);
}

static stoker_status run_piece(openvino_runner *self, piece rows, stoker_error *error) {
    const rung *needed = self->compiled.rungs;
    while (needed->context < rows.position)
        needed++;
    TRY(lane_prepare(rows.lane, needed, &self->cache, rows.sequence, rows.position, error));
    rows.lane->last_use = ++self->run_count;
    const bool single = rows.count == 1 && rows.lane->one_row;
    rows.program = single ? &needed->one_row : &needed->many_rows;
    rows.request = single ? rows.lane->one_row : rows.lane->many_rows;
    TRY(feed_inputs(&self->inputs, &self->cache, &rows, error));
    const double start = clock_seconds();
    TRY(runtime_check(ov.infer_request_infer(rows.request), "run the model", error));
    self->device_seconds += clock_seconds() - start;
    TRY(take_outputs(&self->cache, &rows, error));
    return lane_advance(rows.lane, &self->cache, rows.sequence, rows.position,
                        rows.position + rows.count, error);
}

/* With fixed shapes a piece is at most a chunk, and ends at its first row that needs logits. */
static int piece_rows(const openvino_runner *self, int rows, int outputs) {
    const int chunk = self->compiled.rungs[0].many_rows.options.rows;
    if (!chunk)
        return MIN(rows, self->row_limit);
    const int count = MIN(rows - MAX(outputs - 1, 0), chunk);
    return count <= FEW_ROWS ? 1 : count;
}

static stoker_status run(runner *loaded, const step *rows, step_result *result,
                         stoker_error *error) {
    openvino_runner *self = loaded;
    const double start = clock_seconds();
    piece next = {.relay = rows->relay, .logits = self->logits};
    for (int i = 0; i < rows->sequence_count; i++) {
        const step_sequence *sequence = next.sequence = &rows->sequences[i];
        next.lane = lane_for(self, rows, sequence);
        for (int done = 0; done < sequence->row_count; done += next.count) {
            const int left = sequence->row_count - done,
                      outputs = MIN(sequence->output_count, left);
            next.first_row = sequence->first_row + done;
            next.tokens = rows->tokens + next.first_row;
            next.position = sequence->position + done;
            next.count = piece_rows(self, left, outputs);
            next.output_count = MAX(next.count - (left - outputs), 0);
            const stoker_status status = run_piece(self, next, error);
            if (status != STOKER_OK) {
                lane_release(next.lane);
                return status;
            }
            next.first_output += next.output_count;
            next.logits += (size_t)next.output_count * self->cache.model->vocabulary;
        }
    }
    *result = (step_result){.logits = self->logits};
    self->step_seconds += clock_seconds() - start;
    return STOKER_OK;
}

static host_slot locate_slot(runner *loaded, slot_kind kind, int slot) {
    const host_cache *cache = &((openvino_runner *)loaded)->cache;
    if (kind == SLOT_STATE)
        return (host_slot){cache->states[slot], sizeof(float) * cache->model->state_floats};
    return (host_slot){cache->pages[kind] + cache->page_bytes[kind] * slot,
                       cache->page_bytes[kind]};
}

static void unpack_cache(runner *loaded, int cache, const void *page, float *plain) {
    host_cache_convert(&((openvino_runner *)loaded)->cache, cache, (void *)page, plain, false);
}

static void pack_cache(runner *loaded, int cache, const float *plain, void *page) {
    host_cache_convert(&((openvino_runner *)loaded)->cache, cache, page, (float *)plain, true);
}

/* ---- Profiles ---- */

static int by_kernel(const void *a, const void *b) {
    const ov_profile_entry *first = a, *second = b;
    const int order = strcmp(first->type, second->type);
    return order ? order : strcmp(first->kernel, second->kernel);
}

static void report_profile(const openvino_runner *self) {
    const lane *last = self->lanes;
    for (const lane *each = self->lanes; each < self->lanes + self->lane_count; each++)
        last = each->last_use > last->last_use ? each : last;
    ov_profile profile;
    if (!last->rung || ov.infer_request_get_profiling_info(
                           last->one_row ? last->one_row : last->many_rows, &profile) != 0)
        return;
    if (profile.count > 0)
        qsort(profile.items, profile.count, sizeof *profile.items, by_kernel);
    int64_t count = 0, microseconds = 0;
    for (const ov_profile_entry *at = profile.items; at < profile.items + profile.count; at++) {
        count += at->status == OV_EXECUTED;
        microseconds += at->microseconds;
        if (at + 1 < profile.items + profile.count && by_kernel(at, at + 1) == 0)
            continue;
        if (count > 0)
            report(&self->observer, STOKER_LOG_INFO, "profile: %lld %s (%s), %.3f ms",
                   (long long)count, at->type, at->kernel, (double)microseconds / 1000);
        count = microseconds = 0;
    }
    ov.profiling_info_list_free(&profile);
}

/* ---- Loading ---- */

static void free_runner(runner *loaded) {
    openvino_runner *self = loaded;
    if (!self)
        return;
    if (self->step_seconds > 0) {
        if (self->profiles)
            report_profile(self);
        report(&self->observer, self->profiles ? STOKER_LOG_INFO : STOKER_LOG_DEBUG,
               "profile: %.2f%% of the time of the steps was spent outside OpenVINO's runs",
               100 * (1 - self->device_seconds / self->step_seconds));
    }
    for (int i = 0; i < self->lane_count; i++)
        lane_release(&self->lanes[i]);
    compiled_model_free(&self->compiled);
    feeder_free(&self->inputs);
    host_cache_free(&self->cache);
    arena_free(&self->memory);
    free(self);
}

static stoker_status plan(const device *target, const graph *model, const backend_options *options,
                          openvino_runner **planned, stoker_error *error) {
    openvino_runner *self = *planned = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    TRY(compiled_model_plan(&self->compiled, target, model, options, error));
    return host_cache_plan(&self->cache, model, self->compiled.settings.translation.cache_type,
                           error);
}

static backend_footprint footprint_of(const openvino_runner *self, const device *target,
                                      const step_limits *limits) {
    const graph *model = self->cache.model;
    const settings *chosen = &self->compiled.settings;
    const uint64_t rows = (uint64_t)limits->rows;
    /* Beside the blob, the CPU plugin and NPUW keep the weights in a layout of their own. */
    const int copies = target->kind == DEVICE_CPU || target->kind == DEVICE_NPU ? 2 : 1;
    backend_footprint footprint = {
        .weights = copies * self->compiled.blob.size,
        .scratch = sizeof(float) * (4 * rows * model->arena_width + 2 * rows * limits->context +
                                    2 * (uint64_t)limits->outputs * model->vocabulary),
        .state = target->shares_host_memory ? sizeof(float) * model->state_floats : 0,
        .commits_lazily = true,
        .key_type = chosen->cache_type,
        .value_type = chosen->cache_type,
        .threads = chosen->threads,
        .default_context = chosen->fixed_shapes ? NPU_DEFAULT_CONTEXT : 0,
        .chunk_rows = self->compiled.rungs[0].many_rows.options.rows,
        .saved_form = (uint64_t)chosen->translation.requantize_group,
        .saved = {self->cache.page_bytes[POOL_FULL], self->cache.page_bytes[POOL_WINDOW],
                  sizeof(float) * model->state_floats},
    };
    /* A lane has keys and values for each node that attends. The CPU plugin grows a cache, and the
     * ladder a lane, by doubling. */
    for (size_t i = 0; i < model->nodes.count; i++) {
        if (model->nodes.items[i].kind != OP_ATTENTION)
            continue;
        const kv_cache *cache = cache_of(model, &model->nodes.items[i]);
        footprint.page[cache_pool(cache)] += copies * self->cache.element_size * PAGE_TOKENS *
                                             cache->kv_heads *
                                             (cache->key_size + cache->value_size);
    }
    for (page_pool pool = 0; target->shares_host_memory && pool < POOL_COUNT; pool++)
        footprint.page[pool] += self->cache.page_bytes[pool];
    return footprint;
}

static stoker_status check(const device *target, const graph *model, const backend_options *options,
                           backend_footprint *footprint, stoker_error *error) {
    openvino_runner *self;
    const stoker_status status = plan(target, model, options, &self, error);
    if (status == STOKER_OK)
        *footprint = footprint_of(self, target, &options->limits);
    free_runner(self);
    return status;
}

/* The plugins leave some work for the first run, and with it some of their refusals. */
static stoker_status warm_up(openvino_runner *self, stoker_error *error) {
    const int32_t zero = 0;
    const step_sequence sequence = {.row_count = 1, .output_count = 1, .pages = {&zero, &zero}};
    step_result result;
    float *relay = ARENA_NEW(&self->memory, float, self->cache.model->relay_width + 1);
    if (!relay)
        return FAIL_MEMORY(error);
    TRY(run(self, &(step){&zero, 1, 1, &sequence, 1, .relay = relay}, &result, error));
    report(&self->observer, STOKER_LOG_DEBUG, "profile: the first run took %.1f s",
           self->step_seconds);
    lane_release(&self->lanes[0]);
    self->step_seconds = self->device_seconds = 0;
    return STOKER_OK;
}

static bool has_experts(const graph *model) {
    for (size_t i = 0; i < model->nodes.count; i++)
        if (model->nodes.items[i].kind == OP_EXPERTS)
            return true;
    return false;
}

static stoker_status start(openvino_runner *self, const device *target,
                           const backend_options *options, stoker_error *error) {
    const step_limits *limits = &options->limits;
    const graph *model = self->cache.model;
    const settings *chosen = &self->compiled.settings;
    self->observer = options->observer ? *options->observer : (stoker_observer){0};
    self->profiles = user_property_is(options, "PERF_COUNT", "YES");
    self->lanes = ARENA_NEW(&self->memory, lane, limits->sequences);
    self->logits = ARENA_NEW(&self->memory, float, (size_t)limits->outputs * model->vocabulary);
    if (self->memory.failed)
        return FAIL_MEMORY(error);
    self->lane_count = limits->sequences;
    self->slot_budget =
        (size_t)PAGE_TOKENS * MAX(limits->pages[POOL_FULL], limits->pages[POOL_WINDOW]);
    TRY(host_cache_allocate(&self->cache, limits, error));
    TRY(compiled_model_build(&self->compiled, target, options, error));
    const bool gathers = has_experts(model) && !chosen->translation.has_grouped_products;
    self->row_limit = gathers ? GATHERING_ROWS : delta_row_limit(model, false);
    if (gathers)
        report(options->observer, STOKER_LOG_WARNING,
               "%s cannot sort rows by expert, so prompts are slow: it %s", target->name,
               chosen->fixed_shapes ? "computes every expert for them"
                                    : "reads them a few tokens at a time");
    return warm_up(self, error);
}

static stoker_status load(const device *target, const graph *model, const backend_options *options,
                          runner **loaded, stoker_error *error) {
    openvino_runner *self;
    stoker_status status = plan(target, model, options, &self, error);
    if (status == STOKER_OK)
        status = start(self, target, options, error);
    if (status == STOKER_OK)
        *loaded = self;
    else
        free_runner(self);
    return status;
}

const backend openvino_backend = {
    .name = "openvino",
    .probe = openvino_probe,
    .advice = openvino_advice,
    .check = check,
    .load = load,
    .run = run,
    HOST_SLOT_FUNCTIONS,
    .unpack_cache = unpack_cache,
    .pack_cache = pack_cache,
    .free = free_runner,
};
