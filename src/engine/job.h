/* One request, and the queue that carries its tokens from the engine's thread to its reader. */
#pragma once

#include "base/thread.h"
#include "engine/cache.h"
#include "engine/draft.h"
#include "engine/engine.h"

#include <stdatomic.h>

/* Wakes the engine's thread. */
typedef struct doorbell {
    mutex lock;
    condition signal;
    bool rung;
} doorbell;

void doorbell_ring(doorbell *bell);

/* For each token its own entry, and then `top_logprobs` more. */
typedef ARRAY(stoker_logprob) token_queue;

struct engine_job {
    /* Fixed once it is submitted. */
    arena memory;
    engine_request request;       /* its `tokens` are the prompt at the start of `tokens` below */
    stoker_logits_visitor *visit; /* set for an evaluation */
    void *visit_user;
    int first_visited;
    bool is_preparation; /* it has no reader, and runs only while no other job does */
    doorbell *bell;
    double submitted_at;

    atomic_int owners; /* the reader and the engine */
    atomic_bool cancelled;
    atomic_bool backlogged; /* its reader is far behind, so it gives way until that has caught up */

    /* The engine's thread alone. */
    engine_job *next;
    int32_t *tokens; /* prompt and reply, then drafts */
    int count, prompt_count;
    int limit; /* the count at which it ends */
    sequence place;
    drafter guesses;
    stoker_usage usage;
    double started_at, first_token_at; /* 0 until then */
    double prepared_seconds;
    bool over;
    stoker_finish finish;
    stoker_error outcome; /* with `finish`, the reader's once `ended` is set */

    /* Under `lock`, which is also held while the guide runs. */
    mutex lock;
    condition changed;
    token_queue unread;
    stoker_usage published;
    bool ended;

    /* The reader alone. */
    token_queue reading;
    size_t read_offset;
    stoker_usage seen; /* as of `reading` */
    int tokens_reported, progress_reported;
};

/* Checks and copies a request. The job starts with one owner. */
stoker_status job_create(const engine_request *request, int vocabulary, int context, doorbell *bell,
                         engine_job **created, stoker_error *error);
void job_release(engine_job *job);

/* Room for the entries of one token, or NULL; and queueing them. Both need the lock. */
stoker_logprob *job_next_entries(engine_job *job);
void job_queue_token(engine_job *job);

/* Shows the reader the usage so far and the tokens queued. */
void job_publish(engine_job *job);
/* Shows the reader the end, and gives up the engine's share. */
void job_end(engine_job *job);
