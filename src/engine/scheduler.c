/* Admission, preemption and faults. */
#include "engine/scheduler.h"

/* Fewer tokens than this are cheaper to compute again than to wait or stop a step for. */
enum { WORTH_SHARING = 16 };

void job_list_append(engine_job **list, engine_job *jobs) {
    while (*list)
        list = &(*list)->next;
    *list = jobs;
}

int job_list_count(const engine_job *list) {
    int count = 0;
    for (; list; list = list->next)
        count++;
    return count;
}

static engine_job *unlink_job(engine_job **list, engine_job *job) {
    while (*list != job)
        list = &(*list)->next;
    *list = job->next;
    job->next = NULL;
    return job;
}

static void insert_by_age(engine_job **list, engine_job *job) {
    while (*list && (*list)->submitted_at <= job->submitted_at)
        list = &(*list)->next;
    job->next = *list;
    *list = job;
}

void scheduler_preempt(scheduler *self, engine_job *job) {
    cache_close(self->pages, &job->place, true);
    insert_by_age(&self->waiting, unlink_job(&self->running, job));
    self->drafts.plain_seconds = 0;
}

void scheduler_retire(scheduler *self, engine_job *job, bool intact) {
    cache_close(self->pages, &job->place, intact);
    job_list_append(&self->finished, unlink_job(&self->running, job));
    self->drafts.plain_seconds = 0;
}

/* ---- Admission ---- */

/* The tokens of a job that may come from the cache. */
static int reusable_tokens(const engine_job *job) {
    if (job->visit)
        return 0;
    const int most = job->count - (job->count < job->limit); /* sampling needs the last logits */
    const size_t limit = job->request.reuse_limit;
    return limit && !job->started_at ? (int)MIN((size_t)most, limit - 1) : most;
}

/* With the next token's. */
static int pages_needed(const engine_job *job) {
    return DIV_UP(MIN(job->count + 1, job->limit), PAGE_TOKENS);
}

/* Says whether a running job is about to compute the start of this one's prompt, and has it keep a
 * snapshot where the two part. */
static bool will_be_computed(scheduler *self, const engine_job *job, int cached) {
    for (engine_job *other = self->running; other; other = other->next) {
        const int done = MAX(other->place.position, cached);
        const int limit = MIN(reusable_tokens(job), other->count);
        if (other->place.transient || limit < done + WORTH_SHARING ||
            strcmp(other->place.scope, job->place.scope) != 0)
            continue;
        const int common = common_prefix(other->tokens, job->tokens, limit);
        if (common >= done + WORTH_SHARING) {
            sequence_mark(&other->place, common, common < limit);
            return true;
        }
    }
    return false;
}

/* Prompts that are being read keep their claim on pages, so that they do not preempt each other. */
static bool fits(const scheduler *self, const engine_job *job, const cache_match *match) {
    int spare = cache_spare_pages(self->pages);
    for (const engine_job *other = self->running; other; other = other->next)
        spare -= MAX(pages_needed(other) - other->place.page_count, 0) + 1;
    return !self->running || pages_needed(job) - match->active_pages < spare;
}

static void note_start(scheduler *self, engine_job *job) {
    job->started_at = clock_seconds();
    job->usage.queue_seconds = job->started_at - job->submitted_at;
    job->usage.cached_tokens = job->usage.read_tokens = job->place.position;
    self->totals.cached_tokens += (uint64_t)job->place.position;
    self->totals.prompt_tokens += (uint64_t)job->place.position;
    job_publish(job);
}

/* Returns false if the job has to wait for room. */
static bool start(scheduler *self, engine_job *job, const cache_match *match) {
    if (!fits(self, job, match))
        return false;
    if (match->common >= match->position + PAGE_TOKENS && match->common < reusable_tokens(job))
        sequence_mark(&job->place, match->common, true);
    if (!cache_open(self->pages, &job->place, match)) {
        if (self->running)
            return false;
        (void)FAIL_MEMORY(&job->outcome);
        job_list_append(&self->finished, unlink_job(&self->waiting, job));
        return true;
    }
    insert_by_age(&self->running, unlink_job(&self->waiting, job));
    self->drafts.plain_seconds = 0;
    if (!job->started_at)
        note_start(self, job);
    if (job->place.position == job->count) {
        job->finish = STOKER_FINISH_MAX_TOKENS;
        scheduler_retire(self, job, true);
    }
    return true;
}

void scheduler_admit(scheduler *self) {
    for (engine_job *job = self->running, *next; job; job = next) {
        next = job->next;
        if (job->cancelled)
            scheduler_retire(self, job, true);
        else if (job->backlogged)
            scheduler_preempt(self, job);
    }
    /* A job that waits for room holds back those after it, or small ones could starve it. */
    bool admitting = self->device != NULL;
    for (engine_job *job = self->waiting, *next; job; job = next) {
        next = job->next;
        admitting &= job_list_count(self->running) < self->plan->options.limits.sequences;
        if (job->cancelled) {
            job_list_append(&self->finished, unlink_job(&self->waiting, job));
        } else if (admitting && !job->backlogged) {
            const cache_match match =
                cache_find(self->pages, job->place.scope, job->tokens, reusable_tokens(job));
            if (!will_be_computed(self, job, match.position))
                admitting = start(self, job, &match);
        }
    }
}

/* ---- The device ---- */

/* A copy that fails leaves the accounts wrong, so any failure of one is a fault of the device. */
static void copy_page(void *context, page_pool pool, int from, int to) {
    scheduler *self = context;
    if (self->fault.status == STOKER_OK && self->plan->options.limits.pages[pool])
        self->fault.status =
            self->plan->target.backend->copy_page(self->device, pool, from, to, &self->fault);
}

static void copy_state(void *context, int from, int to) {
    scheduler *self = context;
    if (self->fault.status == STOKER_OK)
        self->fault.status =
            self->plan->target.backend->copy_state(self->device, from, to, &self->fault);
}

bool scheduler_handle_fault(scheduler *self) {
    if (self->fault.status == STOKER_OK)
        return false;
    report(self->plan->options.observer, STOKER_LOG_WARNING,
           "%s failed and will be loaded again: %s", self->plan->target.name, self->fault.message);
    while (self->running) {
        self->running->outcome = self->fault;
        scheduler_retire(self, self->running, false);
    }
    cache_clear(self->pages);
    self->plan->target.backend->free(self->device);
    self->device = NULL;
    self->fault.status = STOKER_OK;
    return true;
}

stoker_status scheduler_load(scheduler *self, stoker_error *error) {
    const engine_plan *plan = self->plan;
    stoker_error failure = {0};
    failure.status = plan->target.backend->load(&plan->target, plan->model, &plan->options,
                                                &self->device, &failure);
    if (failure.status == STOKER_OK)
        return STOKER_OK;
    self->device = NULL;
    for (engine_job *job = self->waiting; job; job = job->next)
        job->outcome = failure;
    job_list_append(&self->finished, self->waiting);
    self->waiting = NULL;
    return FAIL(error, failure.status, "%s", failure.message);
}

stoker_status scheduler_init(scheduler *self, const engine_plan *plan, stoker_error *error) {
    const step_limits *limits = &plan->options.limits;
    self->plan = plan;
    self->pace = pace_estimate(plan);
    draft_record_init(&self->drafts);
    self->tokens = ARENA_NEW(&self->memory, int32_t, limits->rows);
    self->sequences = ARENA_NEW(&self->memory, step_sequence, limits->sequences);
    self->parts = ARENA_NEW(&self->memory, step_part, limits->sequences);
    self->sampler = sampler_create(plan->model->vocabulary);
    if (self->memory.failed || !self->sampler)
        return FAIL_MEMORY(error);
    return cache_create(&plan->cache, (cache_mover){self, copy_page, copy_state}, &self->pages,
                        error);
}

void scheduler_destroy(scheduler *self) {
    if (self->device)
        self->plan->target.backend->free(self->device);
    cache_free(self->pages);
    sampler_free(self->sampler);
    arena_free(&self->memory);
}

stoker_model_stats scheduler_get_stats(const scheduler *self) {
    const backend_footprint *costs = &self->plan->footprint;
    const cache_usage usage = cache_get_usage(self->pages);
    stoker_model_stats stats = self->totals;
    stats.healthy = self->device != NULL;
    stats.running = job_list_count(self->running);
    stats.waiting = job_list_count(self->waiting);
    stats.cache_capacity = (uint64_t)self->plan->cache.pages * PAGE_TOKENS;
    stats.cache_active = (uint64_t)usage.active_pages * PAGE_TOKENS;
    stats.cache_kept = (uint64_t)(usage.pages - usage.active_pages) * PAGE_TOKENS;
    stats.weight_bytes = costs->weights;
    stats.cache_bytes = costs->page[POOL_FULL] * (uint64_t)usage.pages +
                        costs->page[POOL_WINDOW] * (uint64_t)usage.window_pages +
                        costs->state * (uint64_t)usage.states;
    return stats;
}
