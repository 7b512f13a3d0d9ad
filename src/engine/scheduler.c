/* Admission, preemption and faults. */
#include "engine/scheduler.h"

#include "engine/draft_model.h"
#include "engine/predictor.h"

/* Fewer tokens than this are cheaper to compute again than to wait or stop a step for. */
enum { WORTH_SHARING = 16 };

enum { MAX_PREPARATIONS = 4 };
static const double longest_preparation = 120;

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

static engine_job **queue_of(scheduler *self, const engine_job *job) {
    return job->is_preparation ? &self->preparations : &self->waiting;
}

static void drop_queued(scheduler *self, engine_job *job) {
    job_list_append(&self->finished, unlink_job(queue_of(self, job), job));
}

void scheduler_add(scheduler *self, engine_job *jobs) {
    while (jobs) {
        engine_job *job = unlink_job(&jobs, jobs);
        job_list_append(queue_of(self, job), job);
    }
    while (job_list_count(self->preparations) > MAX_PREPARATIONS)
        drop_queued(self, self->preparations);
}

void scheduler_cancel_preparations(scheduler *self) {
    while (self->preparations)
        drop_queued(self, self->preparations);
    if (self->running && self->running->is_preparation)
        self->running->cancelled = true;
}

void scheduler_preempt(scheduler *self, engine_job *job) {
    cache_close(self->pages, &job->place, true);
    insert_by_age(queue_of(self, job), unlink_job(&self->running, job));
    self->drafts.plain_seconds = 0;
}

static void move_to_finished(scheduler *self, engine_job *job) {
    job_list_append(&self->finished, unlink_job(&self->running, job));
    self->drafts.plain_seconds = 0;
}

void scheduler_retire(scheduler *self, engine_job *job, bool intact) {
    if (intact && !job->place.transient) {
        journal_add(&self->history, &job->place, job->tokens, job->is_preparation);
        if (self->plan->drafts)
            journal_add_reply(&self->history, job->place.scope, job->tokens, job->prompt_count,
                              job->count);
    }
    if (intact && job->usage.generated_tokens)
        self->spoilt_jobs = 0;
    cache_close(self->pages, &job->place, intact);
    move_to_finished(self, job);
}

/* A NaN stays behind in pages, where it would spoil their next owners. If wiping them has not
 * helped, it may be the weights on the device that are damaged. */
void scheduler_retire_spoilt(scheduler *self, engine_job *job) {
    if (self->disk && job->usage.cached_tokens)
        archive_forget(self->disk, job->place.scope, job->tokens, job->usage.cached_tokens);
    if (self->spoilt_jobs++ || !link_can_save(&self->link)) {
        self->link.fault = job->outcome;
        cache_close(self->pages, &job->place, false);
    } else {
        cache_close_spoilt(self->pages, &job->place);
    }
    move_to_finished(self, job);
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
    if (job->is_preparation)
        return;
    /* A request that limits reuse wants to be computed afresh. */
    if (!job->visit && !job->request.reuse_limit) {
        job->usage.miss = journal_find_miss(&self->history, job->place.scope, job->tokens,
                                            reusable_tokens(job), job->place.position);
        if (self->plan->drafts)
            journal_list_replies(&self->history, job->place.scope, &job->guesses.text);
    }
    self->totals.cached_tokens += (uint64_t)job->place.position;
    self->totals.prompt_tokens += (uint64_t)job->place.position;
    job_publish(job);
}

/* Returns the match after taking what the disk has. */
static cache_match restore(scheduler *self, engine_job *job, cache_match match) {
    const int count = reusable_tokens(job);
    if (!self->disk || !archive_restore(self->disk, job->place.scope, job->tokens, count, &match))
        return match;
    const cache_match deeper = cache_find(self->pages, job->place.scope, job->tokens, count);
    if (!job->started_at)
        job->usage.restored_tokens = MAX(deeper.position - match.position, 0);
    return deeper;
}

/* Returns false if the job has to wait for room. */
static bool start(scheduler *self, engine_job *job, cache_match match) {
    if (!fits(self, job, &match))
        return false;
    match = restore(self, job, match);
    const int count = reusable_tokens(job);
    const int seen = journal_common(&self->history, job->place.scope, job->tokens, count);
    const int common = MAX(match.common, seen);
    if (common >= match.position + PAGE_TOKENS && common < count)
        sequence_mark(&job->place, common, true);
    if (!cache_open(self->pages, &job->place, &match)) {
        if (self->running)
            return false;
        (void)FAIL_MEMORY(&job->outcome);
        drop_queued(self, job);
        return true;
    }
    insert_by_age(&self->running, unlink_job(queue_of(self, job), job));
    self->drafts.plain_seconds = 0;
    if (!job->started_at)
        note_start(self, job);
    if (job->place.position == job->count) {
        job->finish = STOKER_FINISH_MAX_TOKENS;
        scheduler_retire(self, job, true);
    }
    return true;
}

/* One is needless once its turn has come, or if the cache has nearly all of it. */
static void start_preparation(scheduler *self) {
    while (self->preparations && !self->running) {
        engine_job *job = self->preparations;
        const char *scope = job->place.scope;
        const cache_match match = cache_find(self->pages, scope, job->tokens, job->count);
        if (match.position + WORTH_SHARING > job->count ||
            journal_common(&self->history, scope, job->tokens, job->count) == job->count)
            drop_queued(self, job);
        else
            start(self, job, match);
    }
}

void scheduler_admit(scheduler *self) {
    for (engine_job *job = self->running, *next; job; job = next) {
        next = job->next;
        if (job->cancelled || job->prepared_seconds > longest_preparation)
            scheduler_retire(self, job, true);
        else if (job->backlogged || (job->is_preparation && self->waiting))
            scheduler_preempt(self, job);
    }
    /* A job that waits for room holds back those after it, or small ones could starve it. */
    bool admitting = self->link.device != NULL;
    for (engine_job *job = self->waiting, *next; job; job = next) {
        next = job->next;
        admitting &= job_list_count(self->running) < self->plan->options.limits.sequences;
        if (job->cancelled) {
            drop_queued(self, job);
        } else if (admitting && !job->backlogged) {
            const cache_match match =
                cache_find(self->pages, job->place.scope, job->tokens, reusable_tokens(job));
            if (!will_be_computed(self, job, match.position))
                admitting = start(self, job, match);
        }
    }
    if (self->link.device && !self->waiting)
        start_preparation(self);
}

/* ---- The device ---- */

bool scheduler_handle_fault(scheduler *self) {
    if (self->link.fault.status == STOKER_OK)
        return false;
    report(self->plan->options.observer, STOKER_LOG_WARNING,
           "%s failed and will be loaded again: %s", self->plan->target.name,
           self->link.fault.message);
    while (self->running) {
        self->running->outcome = self->link.fault;
        scheduler_retire(self, self->running, false);
    }
    cache_clear(self->pages);
    link_unload(&self->link);
    self->spoilt_jobs = 0;
    return true;
}

stoker_status scheduler_load(scheduler *self, stoker_error *error) {
    stoker_error failure = {0};
    failure.status = link_load(&self->link, &failure);
    if (failure.status == STOKER_OK)
        return STOKER_OK;
    for (engine_job *job = self->waiting; job; job = job->next)
        job->outcome = failure;
    job_list_append(&self->finished, self->waiting);
    self->waiting = NULL;
    return FAIL(error, failure.status, "%s", failure.message);
}

stoker_status scheduler_init(scheduler *self, const engine_plan *plan, stoker_error *error) {
    const step_limits *limits = &plan->options.limits;
    self->plan = self->link.plan = plan;
    self->pace = pace_estimate(plan);
    draft_record_init(&self->drafts);
    self->tokens = ARENA_NEW(&self->memory, int32_t, limits->rows);
    self->sequences = ARENA_NEW(&self->memory, step_sequence, limits->sequences);
    self->parts = ARENA_NEW(&self->memory, step_part, limits->sequences);
    self->sampler = sampler_create(plan->model->vocabulary);
    if (self->memory.failed || !self->sampler)
        return FAIL_MEMORY(error);
    if (plan->draft || device_predicts(&plan->target)) {
        guess_source source = predictor_source(&self->link);
        if (plan->draft)
            TRY(draft_model_load(plan->draft, &source, error));
        TRY(guesser_create(source, plan->model->vocabulary, &self->model, error));
    }
    return cache_create(&plan->cache, link_mover(&self->link), &self->pages, error);
}

void scheduler_open_disk(scheduler *self, doorbell *bell) {
    const archive_setup setup = {&self->link, self->pages, &self->history, bell,
                                 self->plan->disk_cache};
    const stoker_observer *observer = self->plan->options.observer;
    stoker_error error;
    if (!setup.capacity)
        return;
    if (archive_open(&setup, &self->disk, &error) == STOKER_OK)
        report(observer, STOKER_LOG_INFO, "disk cache: prompts are kept for a week in %s, up to %s",
               archive_folder(self->disk), size_text_of(setup.capacity).text);
    else
        report(observer, STOKER_LOG_WARNING, "prompts are not kept on disk: %s", error.message);
}

void scheduler_destroy(scheduler *self) {
    archive_close(self->disk);
    guesser_free(self->model);
    link_unload(&self->link);
    journal_free(&self->history);
    cache_free(self->pages);
    sampler_free(self->sampler);
    arena_free(&self->memory);
}

stoker_model_stats scheduler_get_stats(const scheduler *self) {
    const backend_footprint *costs = &self->plan->footprint;
    const cache_usage usage = cache_get_usage(self->pages);
    stoker_model_stats stats = self->totals;
    stats.healthy = self->link.device != NULL;
    stats.running =
        self->running && self->running->is_preparation ? 0 : job_list_count(self->running);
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
