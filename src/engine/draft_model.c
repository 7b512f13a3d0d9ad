#include "engine/draft_model.h"

#include "base/thread.h"
#include "engine/digest.h"
#include "engine/link.h"
#include "engine/pace.h"

#include <stdio.h>
#include <stdlib.h>

enum { LONGEST_CONTEXT = 32768, SHORTEST_CONTEXT = 2048, ROWS = 256, SNAPSHOTS = 4 };

/* While it catches up, it takes this many times as long as the step that it delays. */
static const double catching_up_share = 2;

typedef struct draft_model {
    arena memory;
    device_link link;
    cache *pages;
    pace pace;

    uint64_t followed; /* the id of the job's sequence, or 0 */
    digest_text scope;
    sequence place;
    int32_t *tokens; /* the job's, within this model's vocabulary */
    int count;
    int rows_ahead; /* guesses that were run behind `place`, and must be undone */
} draft_model;

/* ---- Planning ---- */

static void set_context(engine_plan *plan, int context) {
    const graph *model = plan->model;
    const backend_footprint *costs = &plan->footprint;
    cache_shape *shape = &plan->cache;
    *shape = (cache_shape){.pages = DIV_UP(context, PAGE_TOKENS) + 2, .window = model->window};
    shape->snapshots = model->window || model->state_floats ? SNAPSHOTS : 0;
    shape->states = model->state_floats ? 1 + SNAPSHOTS : 0;
    const int64_t each_window = DIV_UP(model->window, PAGE_TOKENS) + 2;
    if (model->window)
        shape->window_pages =
            (int)MIN(each_window * (1 + SNAPSHOTS) + ROWS / PAGE_TOKENS + 1, shape->pages);
    step_limits *limits = &plan->options.limits;
    limits->context = context;
    limits->pages[POOL_FULL] = costs->page[POOL_FULL] ? shape->pages : 0;
    limits->pages[POOL_WINDOW] = shape->window_pages;
    limits->states = shape->states;
    plan->cache_bytes = plan_cache_bytes(plan, costs);
}

stoker_status draft_model_plan(const plan_request *request, const device *target, engine_plan *plan,
                               stoker_error *error) {
    const stoker_model_options *options = request->options;
    *plan = (engine_plan){.model = request->model,
                          .target = *target,
                          .options = plan_device_options(request, target)};
    plan->options.key_type = plan->options.value_type = plan->options.requantize = NULL;
    plan->options.memory = options->memory ? options->memory : target->memory_free;
    int context = options->context > 0 ? options->context : LONGEST_CONTEXT;
    context = CLAMP(request->model->trained_context, 1, context);
    plan->options.limits =
        (step_limits){.rows = ROWS, .outputs = 1, .sequences = 1, .context = context};
    TRY(target->backend->check(target, plan->model, &plan->options, &plan->footprint, error));
    set_context(plan, context);
    while (context > SHORTEST_CONTEXT && plan->cache_bytes > plan->options.memory / 8)
        set_context(plan, context /= 2);
    const uint64_t needed = plan->footprint.weights + plan->footprint.scratch + plan->cache_bytes;
    if (needed > plan->options.memory / 2)
        return FAIL(error, STOKER_NO_MEMORY,
                    "it needs %s, which is more than half of the %s that %s has for both models",
                    size_text_of(needed).text, size_text_of(plan->options.memory).text,
                    target->name);
    plan->options.memory = needed;
    return STOKER_OK;
}

/* ---- Following a job ---- */

static void undo_guesses(draft_model *self) {
    if (self->rows_ahead)
        cache_commit(self->pages, &self->place, self->tokens, self->rows_ahead, 0);
    self->rows_ahead = 0;
}

static void copy_tokens(draft_model *self, const guess_input *input, int first, int end) {
    const int vocabulary = self->link.plan->model->vocabulary;
    for (int i = first; i < end; i++)
        self->tokens[i] = input->tokens[i] < vocabulary ? input->tokens[i] : 0;
}

/* Returns false if there is no room. */
static bool follow(draft_model *self, const guess_input *input) {
    const sequence *leader = input->place;
    const bool same = self->followed == leader->id;
    undo_guesses(self);
    copy_tokens(self, input, same ? self->count : 0, input->count);
    self->count = input->count;
    if (same)
        return true;
    if (self->followed)
        cache_close(self->pages, &self->place, true);
    snprintf(self->scope.text, sizeof self->scope.text, "%s", leader->scope);
    self->place.transient = leader->transient;
    self->place.mark_count = leader->mark_count;
    memcpy(self->place.marks, leader->marks, sizeof leader->marks);
    const cache_match match =
        cache_find(self->pages, self->scope.text, self->tokens, self->count - 1);
    self->followed = cache_open(self->pages, &self->place, &match) ? leader->id : 0;
    return self->followed != 0;
}

/* The rows start `skipped` behind the sequence's position. Returns the logits, if any. */
static const float *run_rows(draft_model *self, int skipped, int rows, int outputs) {
    step_sequence part = link_rows(&self->link, &self->place, rows, outputs);
    part.position += skipped;
    part.is_prompt = rows > MAX_DRAFT + 1;
    return link_run(&self->link, &(step){self->tokens + part.position, rows, outputs, &part, 1});
}

/* Returns the logits behind the job's last token, once it has come so far. */
static const float *catch_up(draft_model *self, const guess_input *input, bool *typical) {
    sequence *place = &self->place;
    const double allowance = catching_up_share * input->step_seconds / self->pace.work_seconds;
    const int behind = self->count - place->position;
    const int wanted = MIN(MIN(behind, ROWS), cache_step_limit(self->pages, place));
    const int rows = pace_chunk(&self->pace, place->position, wanted, allowance);
    if (rows <= 0 || !cache_reserve(self->pages, place, rows))
        return NULL;
    const double start = clock_seconds();
    const float *logits = run_rows(self, 0, rows, rows == behind);
    *typical = rows <= MAX_DRAFT + 1;
    if (!*typical)
        pace_record(&self->pace, pace_work(&self->pace, place->position, rows), rows < wanted,
                    clock_seconds() - start);
    cache_commit(self->pages, place, self->tokens, rows, rows);
    return logits;
}

static const float *run_guess(draft_model *self, const guess_input *input, int ahead) {
    if (!cache_reserve(self->pages, &self->place, ahead) ||
        (ahead == 1 && !cache_save_state(self->pages, &self->place)))
        return NULL;
    copy_tokens(self, input, self->count + ahead - 1, self->count + ahead);
    self->rows_ahead = ahead;
    return run_rows(self, ahead - 1, 1, 1);
}

static const float *predict(void *context, const guess_input *input, int ahead, int *vocabulary,
                            bool *typical) {
    draft_model *self = context;
    const engine_plan *plan = self->link.plan;
    if (!self->link.device || input->count + ahead > plan->options.limits.context)
        return NULL;
    *vocabulary = plan->model->vocabulary;
    const float *logits = ahead                 ? run_guess(self, input, ahead)
                          : follow(self, input) ? catch_up(self, input, typical)
                                                : NULL;
    if (link_works(&self->link))
        return logits;
    report(plan->options.observer, STOKER_LOG_WARNING,
           "the draft model failed and is no longer used: %s", self->link.fault.message);
    link_unload(&self->link);
    return NULL;
}

static void free_model(void *context) {
    draft_model *self = context;
    link_unload(&self->link);
    cache_free(self->pages);
    arena_free(&self->memory);
    free(self);
}

stoker_status draft_model_load(const engine_plan *plan, guess_source *source, stoker_error *error) {
    const int context = plan->options.limits.context;
    draft_model *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->link.plan = plan;
    self->pace = pace_estimate(plan);
    self->place.scope = self->scope.text;
    self->tokens = ARENA_NEW(&self->memory, int32_t, context);
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        self->place.pages[pool] = ARENA_NEW(&self->memory, int32_t, DIV_UP(context, PAGE_TOKENS));
    stoker_status status = self->memory.failed ? FAIL_MEMORY(error)
                                               : cache_create(&plan->cache, link_mover(&self->link),
                                                              &self->pages, error);
    if (status == STOKER_OK)
        status = link_load(&self->link, error);
    if (status == STOKER_OK)
        *source = (guess_source){self, predict, free_model};
    else
        free_model(self);
    return status;
}
