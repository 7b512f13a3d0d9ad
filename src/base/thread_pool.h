/* Workers that run one function together. They spin briefly between calls, then sleep. */
#pragma once

#include "base/error.h"

typedef struct thread_pool thread_pool;

/* `thread_count` includes the caller; 0 takes machine_thread_count. */
stoker_status thread_pool_create(int thread_count, thread_pool **pool, stoker_error *error);
void thread_pool_free(thread_pool *pool);
int thread_pool_size(const thread_pool *pool);

/* Calls `task` once for each index below `count` and returns when all are done. Threads claim
 * indexes as they become free, so a slow core takes fewer. `worker` is below the pool's size. One
 * thread at a time may call this. A NULL pool runs everything on the caller. */
typedef void thread_task(void *context, size_t index, int worker);
void thread_pool_for(thread_pool *pool, size_t count, thread_task *task, void *context);
