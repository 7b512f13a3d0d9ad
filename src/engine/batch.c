/* One step: its rows are gathered, replies first, then run and turned into tokens. */
#include "engine/scheduler.h"

#include <math.h>

enum {
    MOST_REPLAYED =
        5,         /* with more rows to run again after wrong drafts, a step takes no new ones */
    LONG_COPY = 3, /* a copy of this length is a better bet than a model's guesses */
};

/* What the clock needs to know about a step. */
typedef struct step_load {
    int replies, extra_rows; /* extra ones are drafts, and rows run again after a wrong draft */
    double reply_work, prompt_work;
    double guess_seconds; /* that a model took to make drafts */
    bool limited;
} step_load;

static int pending_rows(const engine_job *job) {
    return job->count - job->place.position;
}

static bool is_replying(const engine_job *job) {
    return job->place.position >= job->prompt_count && pending_rows(job) <= MAX_DRAFT + 1;
}

static sampler_input sampler_input_of(const engine_job *job) {
    return (sampler_input){
        .settings = &job->request.sampling,
        .guide = &job->request.guide,
        .history = job->tokens,
        .position = job->count,
        .logprobs = job->request.logprobs,
        .top_logprobs = job->request.top_logprobs,
    };
}

/* ---- Gathering ---- */

static int rows_left(const scheduler *self) {
    return self->plan->options.limits.rows - self->step.row_count;
}

static int outputs_left(const scheduler *self) {
    return self->plan->options.limits.outputs - self->step.output_count;
}

static bool in_step(const scheduler *self, const engine_job *job) {
    for (int i = 0; i < self->step.sequence_count; i++)
        if (self->parts[i].job == job)
            return true;
    return false;
}

/* Finds pages, if need be by preempting the youngest jobs, down to this one. */
static bool make_room(scheduler *self, engine_job *job, int rows) {
    while (!cache_reserve(self->pages, &job->place, rows)) {
        engine_job *youngest = job;
        while (youngest->next)
            youngest = youngest->next;
        if (youngest == self->running) {
            (void)FAIL_MEMORY(&job->outcome); /* the pools hold any one job, so it was the heap */
            scheduler_retire(self, job, true);
            return false;
        }
        scheduler_preempt(self, youngest);
        if (youngest == job)
            return false;
    }
    return true;
}

static void add_part(scheduler *self, step_part part, int rows, int outputs, bool is_prompt) {
    const sequence *place = &part.job->place;
    step_sequence *added = &self->sequences[self->step.sequence_count];
    *added = link_rows(&self->link, place, rows, outputs);
    added->first_row = self->step.row_count;
    added->is_prompt = is_prompt;
    memcpy(self->tokens + added->first_row, part.job->tokens + place->position,
           (size_t)rows * sizeof(int32_t));
    self->parts[self->step.sequence_count++] = part;
    self->step.row_count += rows;
    self->step.output_count += outputs;
}

static int guess_by_model(scheduler *self, engine_job *job, draft_odds odds, int limit,
                          step_load *load) {
    limit = MIN(limit, MAX_GUESSES);
    if (!cache_reserve(self->pages, &job->place, pending_rows(job) + limit))
        return 0;
    const double start = clock_seconds();
    const guess_input input = {&job->place, job->tokens, job->count, self->drafts.plain_seconds};
    const int drafts = guesser_propose(self->model, &input, odds, limit, job->tokens + job->count);
    load->guess_seconds += clock_seconds() - start;
    return drafts;
}

/* Puts guesses after the job's tokens, and returns how many there is room to run. */
static int add_drafts(scheduler *self, engine_job *job, int replies, int room, step_load *load) {
    const int pending = pending_rows(job);
    int limit = MIN(room, job->limit - job->count - 1);
    limit = MIN(limit, MIN(MAX_DRAFT + 1, cache_step_limit(self->pages, &job->place)) - pending);
    if (limit <= 0 || pending - 1 > MOST_REPLAYED || self->drafts.plain_seconds == 0)
        return 0;
    const draft_odds odds =
        draft_odds_of(&self->drafts, replies, pending - 1, !self->plan->cache.states);
    int32_t copy[MAX_DRAFT];
    const int copied = drafter_propose(&job->guesses, &self->drafts, odds, limit, copy);
    /* Beside other replies, the weights are read for several rows already. */
    int drafts = self->model && replies == 1 && copied < LONG_COPY
                     ? guess_by_model(self, job, odds, limit, load)
                     : 0;
    if (drafts == 0) {
        drafts = copied;
        memcpy(job->tokens + job->count, copy, (size_t)copied * sizeof *copy);
    }
    return drafts && cache_reserve(self->pages, &job->place, pending + drafts) &&
                   cache_save_state(self->pages, &job->place)
               ? drafts
               : 0;
}

static void gather_replies(scheduler *self, step_load *load) {
    int replies = 0;
    for (const engine_job *job = self->running; job; job = job->next)
        replies += is_replying(job);
    /* Beside a prompt, a wrong draft would take rows from it for nothing. */
    const bool may_draft = self->plan->drafts && replies == job_list_count(self->running);
    for (engine_job *job = self->running; job; job = job->next) {
        if (!is_replying(job))
            continue;
        const int later = replies - load->replies - 1; /* each of them keeps its one row */
        const int rows = MIN(pending_rows(job), rows_left(self) - later);
        if (!make_room(self, job, rows))
            break;
        const int room = MIN(rows_left(self) - rows, outputs_left(self) - 1) - later;
        const int drafts = may_draft ? add_drafts(self, job, replies, room, load) : 0;
        add_part(self, (step_part){job, drafts}, rows + drafts,
                 rows == pending_rows(job) ? 1 + drafts : 0, false);
        load->replies++;
        load->extra_rows += rows + drafts - 1;
        load->reply_work += pace_work(&self->pace, job->place.position, rows + drafts);
    }
}

/* Steps take turns to favour the oldest prompt and the shortest, so that a short one never waits
 * for a long one, and a long one is never starved. */
static engine_job *next_prompt(const scheduler *self) {
    engine_job *chosen = NULL;
    for (engine_job *job = self->running; job; job = job->next)
        if (!is_replying(job) && !in_step(self, job) &&
            (!chosen || (self->step_count % 2 && pending_rows(job) < pending_rows(chosen))))
            chosen = job;
    return chosen;
}

static int output_rows(const engine_job *job, int rows) {
    if (job->visit)
        return CLAMP(job->place.position + rows - job->first_visited, 0, rows);
    return rows == pending_rows(job) && job->count < job->limit;
}

static void gather_prompts(scheduler *self, step_load *load) {
    /* A request that arrives during a preparation should hardly notice it. */
    const bool brief = load->replies || (self->running && self->running->is_preparation);
    const double allowance =
        self->plan->fixed_batch && !brief ? INFINITY : pace_allowance(&self->pace, brief);
    engine_job *job;
    while (rows_left(self) && outputs_left(self) && !load->limited && (job = next_prompt(self))) {
        const int position = job->place.position;
        int wanted = MIN(pending_rows(job), cache_step_limit(self->pages, &job->place));
        wanted = MIN(wanted, rows_left(self));
        wanted -= MAX(output_rows(job, wanted) - outputs_left(self), 0);
        const int rows = pace_chunk(&self->pace, position, wanted, allowance - load->prompt_work);
        /* Preempting now could take a job that is in the step already. */
        if (self->step.row_count ? !cache_reserve(self->pages, &job->place, rows)
                                 : !make_room(self, job, rows))
            break;
        /* With steps of one row a prompt takes the path of replies, so that it can be measured. */
        add_part(self, (step_part){job}, rows, output_rows(job, rows),
                 self->plan->options.limits.rows > 1);
        load->prompt_work += pace_work(&self->pace, position, rows);
        load->limited = rows < wanted || load->prompt_work >= allowance;
    }
}

static int choose_top_k(const scheduler *self) {
    int top_k = 0;
    for (int i = 0; i < self->step.sequence_count; i++) {
        if (self->sequences[i].output_count == 0)
            continue;
        const sampler_input input = sampler_input_of(self->parts[i].job);
        const int needed = self->parts[i].job->visit ? 0 : sampler_top_k(&input);
        if (needed == 0)
            return 0;
        top_k = MAX(top_k, needed);
    }
    return top_k < self->plan->model->vocabulary ? top_k : 0;
}

/* ---- Results ---- */

static void finish(engine_job *job, stoker_finish reason) {
    job->finish = reason;
    job->over = true;
}

static void append_token(scheduler *self, engine_job *job, int32_t token) {
    const engine_request *request = &job->request;
    job->tokens[job->count++] = token;
    job->usage.generated_tokens++;
    self->totals.generated_tokens++;
    const double now = clock_seconds();
    if (!job->first_token_at)
        job->first_token_at = now;
    job->usage.generation_seconds = now - job->first_token_at;

    if (job->count == job->limit)
        finish(job, job->usage.generated_tokens == request->max_tokens ? STOKER_FINISH_MAX_TOKENS
                                                                       : STOKER_FINISH_CONTEXT);
    if (request->guide.accept && !request->guide.accept(request->guide.self, token))
        finish(job, STOKER_FINISH_STOP);
    for (size_t i = 0; i < request->end_token_count; i++)
        if (request->end_tokens[i] == token)
            finish(job, STOKER_FINISH_END);
}

/* Samples one output. Returns false if the job has no next token. */
static bool sample(scheduler *self, engine_job *job, const step_result *result, int output) {
    sampler_input input = sampler_input_of(job);
    if (result->logits) {
        input.logits = result->logits + (size_t)output * (size_t)self->plan->model->vocabulary;
    } else {
        input.top = result->top + (size_t)output * (size_t)self->step.top_k;
        input.top_count = self->step.top_k;
    }
    bool sampled = false;
    mutex_lock(&job->lock);
    stoker_logprob *entries = job_next_entries(job);
    if (!entries) {
        (void)FAIL_MEMORY(&job->outcome);
    } else if (!job->cancelled &&
               sampler_choose(self->sampler, &input, entries, &job->outcome) == STOKER_OK) {
        append_token(self, job, entries->token);
        job_queue_token(job);
        sampled = true;
    }
    mutex_unlock(&job->lock);
    job->over |= !sampled;
    if (sampled && self->plan->drafts)
        drafter_advance(&job->guesses, &self->drafts, job->tokens, job->count);
    return sampled;
}

/* Samples each output in turn, for as long as the token that it gives is the draft that the next
 * row was run with. Returns the number of drafts that stand. */
static int sample_part(scheduler *self, const step_part *part, const step_result *result,
                       int output) {
    engine_job *job = part->job;
    for (int accepted = 0;; accepted++) {
        const int32_t draft = accepted < part->drafts ? job->tokens[job->count] : -1;
        if (!sample(self, job, result, output + accepted) || job->over ||
            job->tokens[job->count - 1] != draft)
            return accepted;
    }
}

static void visit_part(scheduler *self, engine_job *job, const step_sequence *rows,
                       const step_result *result, int output) {
    const size_t vocabulary = (size_t)self->plan->model->vocabulary;
    const int first = rows->position + rows->row_count - rows->output_count;
    for (int i = 0; i < rows->output_count && job->outcome.status == STOKER_OK; i++) {
        const float *logits = result->logits + (size_t)(output + i) * vocabulary;
        if (sampler_check_logits(self->sampler, logits, &job->outcome) == STOKER_OK &&
            !job->visit(job->visit_user, (size_t)first + (size_t)i, logits))
            error_set(&job->outcome, STOKER_CANCELLED, "the evaluation was cancelled");
        job->first_visited = first + i + 1; /* for when it starts again after a preemption */
    }
}

static void note_prompt(scheduler *self, engine_job *job, int end) {
    const int read = MIN(end, job->prompt_count);
    stoker_usage *usage = &job->usage;
    if (read <= usage->read_tokens || job->is_preparation)
        return;
    self->totals.prompt_tokens += (uint64_t)(read - usage->read_tokens);
    usage->read_tokens = read;
    usage->prompt_seconds = clock_seconds() - job->started_at;
    usage->miss.seconds = usage->prompt_seconds * usage->miss.tokens /
                          MAX(job->prompt_count - usage->cached_tokens, 1);
}

static void absorb(scheduler *self, const step_result *result) {
    int output = 0;
    for (int i = 0; i < self->step.sequence_count; output += self->sequences[i++].output_count) {
        const step_sequence *rows = &self->sequences[i];
        const step_part *part = &self->parts[i];
        engine_job *job = part->job;
        note_prompt(self, job, rows->position + rows->row_count);
        int accepted = 0;
        if (job->visit)
            visit_part(self, job, rows, result, output);
        else if (rows->output_count)
            accepted = sample_part(self, part, result, output);
        job->usage.drafted_tokens += part->drafts;
        job->usage.accepted_tokens += accepted;
        cache_commit(self->pages, &job->place, job->tokens, rows->row_count,
                     rows->row_count - part->drafts + accepted);
        if (job->place.position == job->limit)
            finish(job, STOKER_FINISH_MAX_TOKENS);
        if (job->outcome.status == STOKER_DEVICE)
            scheduler_retire_spoilt(self, job);
        else if (job->over || job->outcome.status != STOKER_OK)
            scheduler_retire(self, job, true);
        else
            job_publish(job);
    }
}

static void record_time(scheduler *self, const step_load *load, double seconds) {
    const double prompt_share = load->prompt_work / (load->prompt_work + load->reply_work);
    if (self->running->is_preparation)
        self->running->prepared_seconds += seconds;
    else
        self->totals.prompt_seconds += seconds * prompt_share;
    self->totals.generation_seconds += seconds * (1 - prompt_share);
    pace_record(&self->pace, load->prompt_work, load->limited, seconds);
    if (load->prompt_work == 0)
        draft_record_step(&self->drafts, load->extra_rows, seconds - load->guess_seconds);
}

void scheduler_step(scheduler *self) {
    const double start = clock_seconds();
    step_load load = {0};
    self->step = (step){.tokens = self->tokens, .sequences = self->sequences};
    self->step_count++;
    gather_replies(self, &load);
    gather_prompts(self, &load);
    if (self->step.row_count == 0 || self->link.fault.status != STOKER_OK)
        return;
    self->step.top_k = choose_top_k(self);

    step_result result = {0};
    stoker_error failure = {0};
    failure.status =
        self->plan->target.backend->run(self->link.device, &self->step, &result, &failure);
    if (failure.status == STOKER_DEVICE) {
        self->link.fault = failure;
    } else if (failure.status != STOKER_OK) {
        for (int i = 0; i < self->step.sequence_count; i++) {
            self->parts[i].job->outcome = failure;
            scheduler_retire(self, self->parts[i].job, false);
        }
    } else {
        record_time(self, &load, clock_seconds() - start);
        absorb(self, &result);
    }
}
