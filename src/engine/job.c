#include "engine/job.h"

#include "base/machine.h"
#include "engine/digest.h"
#include "engine/sampler.h"

#include <stdlib.h>

/* 8 MB, which only long lists of log probabilities reach. */
enum { MAX_UNREAD_ENTRIES = 1 << 20 };

/* A branch point this close to the end of a prompt does for the end too, and spares a step. */
enum { NEAR_PROMPT_END = 32, LAST_BRANCH_POINTS = 3 };

void doorbell_ring(doorbell *bell) {
    mutex_lock(&bell->lock);
    bell->rung = true;
    condition_wake_all(&bell->signal);
    mutex_unlock(&bell->lock);
}

static stoker_status check_request(const engine_request *request, int vocabulary, int context,
                                   stoker_error *error) {
    if (request->token_count == 0)
        return FAIL(error, STOKER_INVALID, "the prompt is empty");
    if (request->token_count + (request->max_tokens >= 0) > (size_t)context)
        return FAIL(error, STOKER_OVERFLOW,
                    "request (%zu tokens) exceeds the available context size (%d tokens)%s",
                    request->token_count, context,
                    request->token_count == (size_t)context ? ", which must hold a reply too" : "");
    for (size_t i = 0; i < request->token_count; i++)
        if (request->tokens[i] < 0 || request->tokens[i] >= vocabulary)
            return FAIL(error, STOKER_INVALID, "the prompt has token %d, but the vocabulary has %d",
                        request->tokens[i], vocabulary);
    if (request->top_logprobs < 0)
        return FAIL(error, STOKER_INVALID, "the number of log probabilities cannot be negative");
    return sampling_check(&request->sampling, vocabulary, error);
}

static void place_marks(engine_job *job, const engine_request *request) {
    size_t last = 0;
    for (size_t i = 0; i < request->branch_point_count; i++) {
        const size_t point = request->branch_points[i];
        if (point < request->token_count &&
            (i == 0 || i + LAST_BRANCH_POINTS >= request->branch_point_count)) {
            sequence_mark(&job->place, (int)point, false);
            last = point;
        }
    }
    /* The same prompt again must still compute its last token, for the logits. */
    if (request->max_tokens >= 0 && (!last || last + NEAR_PROMPT_END < request->token_count))
        sequence_mark(&job->place, job->prompt_count - 1, false);
}

static void *copy_items(arena *owner, const void *items, size_t count, size_t size) {
    return count ? arena_copy(owner, items, count * size) : NULL;
}

stoker_status job_create(const engine_request *request, int vocabulary, int context, doorbell *bell,
                         engine_job **created, stoker_error *error) {
    TRY(check_request(request, vocabulary, context, error));
    engine_job *job = calloc(1, sizeof *job);
    if (!job)
        return FAIL_MEMORY(error);
    mutex_init(&job->lock);
    condition_init(&job->changed);
    job->owners = 1;
    job->bell = bell;
    job->submitted_at = clock_seconds();
    job->count = job->prompt_count = job->usage.prompt_tokens = (int)request->token_count;
    job->published = job->usage;
    const int room = context - job->count;
    job->limit = job->count + (request->max_tokens ? CLAMP(request->max_tokens, 0, room) : room);

    arena *memory = &job->memory;
    engine_request *own = &job->request;
    *own = *request;
    own->tokens = job->tokens = ARENA_NEW(memory, int32_t, job->limit);
    own->branch_points = NULL;
    own->branch_point_count = 0;
    own->end_tokens = copy_items(memory, own->end_tokens, own->end_token_count, sizeof(int32_t));
    own->sampling.biases = copy_items(memory, own->sampling.biases, own->sampling.bias_count,
                                      sizeof(stoker_logit_bias));
    /* A scope may be a secret, and goes to disk. */
    const slice scope = slice_of(own->cache_scope);
    own->cache_scope =
        scope.size ? arena_string(memory, digest_text_of(digest_of(scope.data, scope.size)).text)
                   : "";
    own->top_logprobs = MIN(own->top_logprobs, vocabulary);
    own->logprobs |= own->top_logprobs > 0;
    if (own->sampling.seed < 0)
        own->sampling.seed = (int64_t)(machine_entropy() >> 1);
    job->place = (sequence){.scope = own->cache_scope, .transient = own->transient};
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        job->place.pages[pool] = ARENA_NEW(memory, int32_t, DIV_UP(job->limit, PAGE_TOKENS));
    if (memory->failed) {
        job_release(job);
        return FAIL_MEMORY(error);
    }
    memcpy(job->tokens, request->tokens, request->token_count * sizeof(int32_t));
    place_marks(job, request);
    *created = job;
    return STOKER_OK;
}

void job_release(engine_job *job) {
    if (--job->owners > 0)
        return;
    drafter_free(&job->guesses);
    free(job->unread.items);
    free(job->reading.items);
    arena_free(&job->memory);
    condition_destroy(&job->changed);
    mutex_destroy(&job->lock);
    free(job);
}

/* ---- The engine's side ---- */

static size_t entries_per_token(const engine_job *job) {
    return 1 + (size_t)job->request.top_logprobs;
}

stoker_logprob *job_next_entries(engine_job *job) {
    return ARRAY_RESERVE(&job->unread, job->unread.count + entries_per_token(job))
               ? job->unread.items + job->unread.count
               : NULL;
}

void job_queue_token(engine_job *job) {
    job->unread.count += entries_per_token(job);
    job->published = job->usage;
    if (job->unread.count > MAX_UNREAD_ENTRIES)
        job->backlogged = true;
}

static void publish(engine_job *job, bool ended) {
    mutex_lock(&job->lock);
    job->published = job->usage;
    job->ended = ended;
    condition_wake_all(&job->changed);
    mutex_unlock(&job->lock);
}

void job_publish(engine_job *job) {
    publish(job, false);
}

void job_end(engine_job *job) {
    publish(job, true);
    job_release(job);
}

/* ---- The reader's side ---- */

/* Waits for news and takes it. Returns true if the job has ended and nothing is left to take. */
static bool fetch(engine_job *job, int timeout_ms) {
    const double deadline = clock_seconds() + timeout_ms / 1e3;
    mutex_lock(&job->lock);
    while (!job->unread.count && !job->ended &&
           job->published.read_tokens == job->progress_reported) {
        if (timeout_ms < 0)
            condition_wait(&job->changed, &job->lock);
        else if (!condition_wait_until(&job->changed, &job->lock, deadline))
            break;
    }
    const token_queue emptied = {job->reading.items, 0, job->reading.capacity};
    job->reading = job->unread;
    job->unread = emptied;
    job->read_offset = 0;
    job->seen = job->published;
    const bool ended = job->ended && !job->reading.count;
    const bool caught_up = atomic_exchange(&job->backlogged, false);
    mutex_unlock(&job->lock);
    if (caught_up)
        doorbell_ring(job->bell);
    return ended;
}

stoker_status engine_job_next(engine_job *job, int timeout_ms, stoker_event *event,
                              stoker_error *error) {
    const bool ended = job->read_offset == job->reading.count && fetch(job, timeout_ms);
    *event = (stoker_event){.usage = job->seen};
    if (job->progress_reported != job->seen.read_tokens) {
        job->progress_reported = job->seen.read_tokens;
        event->type = STOKER_EVENT_PROGRESS;
    } else if (job->read_offset < job->reading.count) {
        event->type = STOKER_EVENT_TOKEN;
        event->token = job->reading.items[job->read_offset];
        event->top = job->reading.items + job->read_offset + 1;
        event->top_count = (size_t)job->request.top_logprobs;
        job->read_offset += entries_per_token(job);
        job->tokens_reported++;
    } else if (ended && job->outcome.status != STOKER_OK) {
        return FAIL(error, job->outcome.status, "%s", job->outcome.message);
    } else if (ended) {
        event->type = STOKER_EVENT_END;
        event->finish = job->finish;
    }
    event->usage.generated_tokens = job->tokens_reported;
    return STOKER_OK;
}

void engine_job_free(engine_job *job) {
    if (!job)
        return;
    mutex_lock(&job->lock); /* waits for the guide to return */
    job->cancelled = true;
    const bool ended = job->ended;
    mutex_unlock(&job->lock);
    if (!ended)
        doorbell_ring(job->bell);
    job_release(job);
}
