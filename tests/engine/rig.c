#include "rig.h"

#include "base/random.h"
#include "engine/draft_model.h"

#include <stdlib.h>

rig *rig_create(int kind, stoker_model_options options) {
    stoker_error error;
    rig *self = calloc(1, sizeof *self);
    assert_non_null(self);
    self->kind = kind;
    mutex_init(&self->bell.lock);
    condition_init(&self->bell.signal);
    options.context = options.context ? options.context : CONTEXT;
    assert_ok(fake_plan(&self->model, kind, options, false, &error));
    if (options.draft_model) {
        assert_ok(draft_model_plan(&(plan_request){&self->model.network, &self->model.options},
                                   &self->model.plan.target, &self->draft, &error));
        self->model.plan.draft = &self->draft;
    }
    assert_ok(scheduler_init(&self->work, &self->model.plan, &error));
    assert_ok(scheduler_load(&self->work, &error));
    scheduler_open_disk(&self->work, &self->bell);
    return self;
}

void turn(rig *self) {
    self->work.drafts.row_cost = 0.01; /* the fake's own timing says nothing */
    if (self->work.drafts.plain_seconds > 0)
        self->work.drafts.plain_seconds = 1;
    scheduler_admit(&self->work);
    if (self->work.running)
        scheduler_step(&self->work);
    assert_false(scheduler_handle_fault(&self->work));
    while (self->work.finished) {
        engine_job *job = self->work.finished;
        self->work.finished = job->next;
        job_end(job);
    }
}

void rig_free(rig *self) {
    turn(self);
    assert_true(!self->work.running && !self->work.waiting);
    if (self->work.disk)
        archive_flush(self->work.disk);
    cache_usage usage = cache_get_usage(self->work.pages);
    assert_int_equal(usage.active_pages, 0);
    assert_int_equal(usage.states, fake_kinds[self->kind].recurrent ? usage.snapshots : 0);
    cache_clear(self->work.pages);
    usage = cache_get_usage(self->work.pages);
    assert_int_equal(usage.pages + usage.window_pages + usage.states + usage.snapshots, 0);
    scheduler_destroy(&self->work);
    free(self);
}

engine_job *submit(rig *self, engine_request request) {
    stoker_error error;
    engine_job *job = NULL;
    assert_ok(job_create(&request, FAKE_VOCABULARY, self->model.plan.options.limits.context,
                         &self->bell, &job, &error));
    job->owners++;
    job_list_append(&self->work.waiting, job);
    return job;
}

void assert_right(const rig *self, const engine_job *job) {
    assert_int_equal(job->outcome.status, STOKER_OK);
    for (int i = job->prompt_count; i < job->count; i++)
        if (job->tokens[i] != fake_next_token(self->kind, job->tokens, i))
            fail_msg("%s: token %d is wrong", fake_kinds[self->kind].name, i);
}

void complete(rig *self, engine_job *job) {
    for (int turns = 0; !job->ended; turns++) {
        assert_in_range(turns, 0, 100000);
        turn(self);
    }
    assert_right(self, job);
}

stoker_usage ask(rig *self, engine_request request, int32_t *tokens) {
    engine_job *job = submit(self, request);
    complete(self, job);
    if (tokens)
        memcpy(tokens, job->tokens, (size_t)job->count * sizeof *tokens);
    const stoker_usage usage = job->usage;
    engine_job_free(job);
    return usage;
}

int cached(rig *self, const int32_t *tokens, int count) {
    return ask(self, greedy_request(tokens, count, 3), NULL).cached_tokens;
}

/* ---- Any order of events ---- */

static void join(rig *self, crowd *all, int slot) {
    uint64_t *seed = &self->seed;
    const int context = self->model.plan.options.limits.context;
    const int count = 1 + (int)random_below(seed, (uint32_t)context - 1);
    int32_t *topic = all->topics[all->topic_of[slot] = (int)random_below(seed, TOPICS)];
    if (random_below(seed, 3) == 0)
        fill_random(topic + random_below(seed, (uint32_t)count), 1, seed);
    const size_t points[] = {(size_t)count / 128 * 32, (size_t)count / 32 * 32};
    engine_request request = greedy_request(topic, count, (int)random_below(seed, 150) - 5);
    request.branch_points = points;
    request.branch_point_count = random_below(seed, 3);
    request.transient = random_below(seed, 8) == 0;
    request.cache_scope = random_below(seed, 8) ? NULL : "other";
    request.reuse_limit = random_below(seed, 8) ? 0 : random_below(seed, (uint32_t)count);
    all->jobs[slot] = submit(self, request);
}

static void leave(rig *self, crowd *all, int slot) {
    engine_job *job = all->jobs[slot];
    assert_right(self, job);
    if (job->ended)
        assert_int_equal(job->count, job->limit);
    memcpy(all->topics[all->topic_of[slot]], job->tokens, (size_t)job->count * sizeof(int32_t));
    all->cached += job->usage.cached_tokens;
    all->restored += job->usage.restored_tokens;
    all->accepted += job->usage.accepted_tokens;
    all->completed += job->ended;
    engine_job_free(job);
    all->jobs[slot] = NULL;
}

void choose_topics(crowd *all, uint64_t *seed) {
    fill_random(all->topics[0], CONTEXT, seed);
    memcpy(all->topics[1], all->topics[0], sizeof all->topics[0]);
    fill_random(all->topics[2], CONTEXT, seed);
}

void stir(rig *self, crowd *all, int events) {
    for (int event = 0; event < events; event++) {
        const int slot = (int)random_below(&self->seed, SLOTS);
        const uint32_t dice = random_below(&self->seed, 60);
        if (!all->jobs[slot])
            join(self, all, slot);
        else if (all->jobs[slot]->ended || dice == 0)
            leave(self, all, slot);
        else if (dice == 1 && self->work.running)
            scheduler_preempt(&self->work, self->work.running);
        else if (dice < 12 && self->work.disk)
            dice == 2 ? archive_flush(self->work.disk) : archive_save_next(self->work.disk);
        turn(self);
        for (const engine_job *job = self->work.waiting; job; job = job->next)
            all->preempted += job->started_at > 0;
    }
    for (int slot = 0; slot < SLOTS; slot++) {
        if (all->jobs[slot]) {
            complete(self, all->jobs[slot]);
            leave(self, all, slot);
        }
    }
}

uint64_t least_memory(int kind, stoker_model_options options) {
    fake_model probe;
    for (options.memory = WEIGHT_UNITS * FAKE_UNIT;
         fake_plan(&probe, kind, options, false, NULL) != STOKER_OK;)
        options.memory += FAKE_UNIT;
    return options.memory;
}
