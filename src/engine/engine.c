/* The engine's thread, and the door through which other threads reach it. */
#include "engine/scheduler.h"

#include "base/machine.h"

#include <math.h>
#include <stdlib.h>

/* Seconds between tries to load a failed device again, while no request asks for it. */
static const double first_retry = 1, last_retry = 60;
/* Saving waits for this long a pause, so that an agent's quick rounds do not each write a snapshot.
 */
static const double pause_before_saving = 1;

struct engine {
    scheduler work; /* the thread's alone */
    thread worker;
    double retry_at, retry_delay, save_at;

    doorbell bell; /* its lock guards the rest */
    engine_job *arrived;
    stoker_model_stats stats;
    bool stopping;
};

/* The figures come first, so that a reader who has seen the end of a job finds them true. */
static void publish(engine *self) {
    stoker_model_stats stats = scheduler_get_stats(&self->work);
    mutex_lock(&self->bell.lock);
    for (const engine_job *job = self->arrived; job; job = job->next)
        stats.waiting += !job->is_preparation;
    self->stats = stats;
    mutex_unlock(&self->bell.lock);
    while (self->work.finished) {
        engine_job *job = self->work.finished;
        self->work.finished = job->next;
        job_end(job);
    }
}

/* Takes in new jobs, after sleeping until `wake_at` or the bell. Returns false when the engine is
 * to stop. */
static bool answer_door(engine *self, double wake_at) {
    doorbell *bell = &self->bell;
    mutex_lock(&bell->lock);
    while (wake_at > 0 && !bell->rung && !self->stopping) {
        if (wake_at == INFINITY)
            condition_wait(&bell->signal, &bell->lock);
        else if (!condition_wait_until(&bell->signal, &bell->lock, wake_at))
            break;
    }
    bell->rung = false;
    scheduler_add(&self->work, self->arrived);
    self->arrived = NULL;
    const bool stopping = self->stopping;
    mutex_unlock(&bell->lock);
    return !stopping;
}

static void reload(engine *self) {
    const engine_plan *plan = self->work.plan;
    stoker_error error;
    if (scheduler_load(&self->work, &error) == STOKER_OK) {
        report(plan->options.observer, STOKER_LOG_INFO, "%s works again", plan->target.name);
        return;
    }
    report(plan->options.observer, STOKER_LOG_WARNING, "%s still fails: %s", plan->target.name,
           error.message);
    self->retry_delay = MIN(2 * self->retry_delay, last_retry);
    self->retry_at = clock_seconds() + self->retry_delay;
}

/* Does what can wait until no job runs, and returns when to look again. */
static double use_idle_time(engine *self) {
    archive *disk = self->work.disk;
    if (!disk || !archive_has_work(disk))
        return INFINITY;
    if (clock_seconds() < self->save_at)
        return self->save_at;
    archive_save_next(disk);
    return INFINITY;
}

static void *work(void *argument) {
    engine *self = argument;
    scheduler *jobs = &self->work;
    machine_keep_on_fast_cores(MAX(jobs->plan->footprint.threads, 1));
    for (double wake_at = INFINITY; answer_door(self, wake_at);) {
        if (!jobs->link.device && (jobs->waiting || clock_seconds() >= self->retry_at))
            reload(self);
        scheduler_admit(jobs);
        publish(self);
        wake_at = jobs->running ? 0 : use_idle_time(self);
        if (jobs->running) {
            scheduler_step(jobs);
            self->save_at = clock_seconds() + pause_before_saving;
        }
        if (scheduler_handle_fault(jobs)) {
            self->retry_delay = first_retry;
            self->retry_at = clock_seconds() + first_retry;
        }
        if (!jobs->link.device)
            wake_at = jobs->waiting ? 0 : self->retry_at;
        publish(self);
    }
    scheduler_cancel_preparations(jobs);
    scheduler_admit(jobs); /* every job has been cancelled */
    publish(self);
    if (jobs->disk)
        archive_flush(jobs->disk);
    return NULL;
}

static void destroy(engine *self) {
    scheduler_destroy(&self->work);
    condition_destroy(&self->bell.signal);
    mutex_destroy(&self->bell.lock);
    free(self);
}

stoker_status engine_create(const engine_plan *plan, engine **created, stoker_error *error) {
    engine *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    mutex_init(&self->bell.lock);
    condition_init(&self->bell.signal);
    stoker_status status = scheduler_init(&self->work, plan, error);
    if (status == STOKER_OK)
        status = scheduler_load(&self->work, error);
    if (status == STOKER_OK) {
        scheduler_open_disk(&self->work, &self->bell);
        publish(self);
        status = thread_start(&self->worker, work, self, error);
    }
    if (status == STOKER_OK)
        *created = self;
    else
        destroy(self);
    return status;
}

void engine_free(engine *self) {
    if (!self)
        return;
    mutex_lock(&self->bell.lock);
    self->stopping = true;
    condition_wake_all(&self->bell.signal);
    mutex_unlock(&self->bell.lock);
    thread_join(self->worker);
    destroy(self);
}

stoker_model_stats engine_get_stats(engine *self) {
    mutex_lock(&self->bell.lock);
    const stoker_model_stats stats = self->stats;
    mutex_unlock(&self->bell.lock);
    return stats;
}

static stoker_status create_job(engine *self, const engine_request *request, engine_job **job,
                                stoker_error *error) {
    const engine_plan *plan = self->work.plan;
    return job_create(request, plan->model->vocabulary, plan->options.limits.context, &self->bell,
                      job, error);
}

/* Frees the job if the queue is full. */
static stoker_status enqueue(engine *self, engine_job *job, stoker_error *error) {
    mutex_lock(&self->bell.lock);
    const bool full = self->stats.waiting >= MAX_WAITING_JOBS;
    if (!full) {
        job->owners++;
        job_list_append(&self->arrived, job);
        self->stats.waiting++;
    }
    mutex_unlock(&self->bell.lock);
    if (full) {
        job_release(job);
        return FAIL(error, STOKER_BUSY, "the queue is full: %d requests are waiting",
                    MAX_WAITING_JOBS);
    }
    doorbell_ring(&self->bell);
    return STOKER_OK;
}

stoker_status engine_submit(engine *self, const engine_request *request, engine_job **job,
                            stoker_error *error) {
    engine_job *created;
    TRY(create_job(self, request, &created, error));
    TRY(enqueue(self, created, error));
    *job = created;
    return STOKER_OK;
}

void engine_prepare(engine *self, const engine_request *request) {
    engine_request reading = *request;
    reading.max_tokens = -1;
    engine_job *job;
    if (create_job(self, &reading, &job, NULL) != STOKER_OK)
        return;
    job->is_preparation = true;
    mutex_lock(&self->bell.lock);
    job_list_append(&self->arrived, job);
    mutex_unlock(&self->bell.lock);
    doorbell_ring(&self->bell);
}

stoker_status engine_evaluate(engine *self, const int32_t *tokens, size_t count, size_t first,
                              stoker_logits_visitor *visit, void *user, stoker_error *error) {
    const engine_request request = {
        .tokens = tokens, .token_count = count, .max_tokens = -1, .transient = true};
    engine_job *job;
    TRY(create_job(self, &request, &job, error));
    job->visit = visit;
    job->visit_user = user;
    job->first_visited = (int)MIN(first, count);
    TRY(enqueue(self, job, error));
    stoker_event event = {0};
    stoker_status status = STOKER_OK;
    while (status == STOKER_OK && event.type != STOKER_EVENT_END)
        status = engine_job_next(job, -1, &event, error);
    engine_job_free(job);
    return status;
}
