/* Tokens in, tokens out. The engine's own thread batches all jobs into steps on one device, over a
 * paged cache that keeps earlier prompts. Any thread may call; a job belongs to one at a time. */
#pragma once

#include "base/error.h"
#include "format/model_file.h"

enum { MAX_WAITING_JOBS = 256 };

typedef struct engine engine;
typedef struct engine_plan engine_plan;
typedef struct engine_job engine_job;

/* Steers one job's sampling. Its functions run on the engine's thread, and never after
 * engine_job_free has returned. Only tokens that enter the reply reach `accept`, in order. */
typedef struct token_guide {
    void *self;
    /* The only token that may come next, or -1. */
    int32_t (*forced)(void *self);
    /* The engine samples freely first, and asks for the mask only if this refuses many draws. */
    bool (*allows)(void *self, int32_t token);
    /* Sets bit `t % 64` of word `t / 64` for each token allowed. The words start zeroed. */
    void (*mask)(void *self, uint64_t *allowed);
    /* Returning false ends the job with STOKER_FINISH_STOP after this token. */
    bool (*accept)(void *self, int32_t token);
} token_guide;

/* engine_submit copies everything but the guide's `self`. */
typedef struct engine_request {
    const int32_t *tokens;
    size_t token_count;
    /* Prompt lengths, rising, at which later prompts are likely to branch off. Models whose state
     * cannot rewind keep snapshots at the first and the last three. */
    const size_t *branch_points;
    size_t branch_point_count;
    const int32_t *end_tokens; /* each ends the job with STOKER_FINISH_END, and is reported */
    size_t end_token_count;
    stoker_sampling sampling;
    token_guide guide; /* any of its functions may be NULL */
    /* As in stoker_request. */
    int max_tokens;
    bool logprobs;
    int top_logprobs;
    size_t reuse_limit;
    bool transient;
    const char *cache_scope;
} engine_request;

/* Loads the weights. The plan and all that it points to outlive the engine. */
stoker_status engine_create(const engine_plan *plan, engine **created, stoker_error *error);
/* Free its jobs first. Waits until the cache is on disk. */
void engine_free(engine *self);
stoker_model_stats engine_get_stats(engine *self);

/* Like stoker_evaluate. */
stoker_status engine_evaluate(engine *self, const int32_t *tokens, size_t count, size_t first,
                              stoker_logits_visitor *visit, void *user, stoker_error *error);

/* Fails with STOKER_OVERFLOW or STOKER_BUSY before any work. */
stoker_status engine_submit(engine *self, const engine_request *request, engine_job **job,
                            stoker_error *error);

/* Reads a prompt into the cache when there is nothing else to do, unless it is there already. Any
 * request interrupts that, and it is given up after two minutes of work. */
void engine_prepare(engine *self, const engine_request *request);

/* Like stoker_reply_next, but the only events are NONE, PROGRESS, TOKEN and END. */
stoker_status engine_job_next(engine_job *job, int timeout_ms, stoker_event *event,
                              stoker_error *error);

/* Cancels the job if it is still running, without waiting for the step in progress. */
void engine_job_free(engine_job *job);
