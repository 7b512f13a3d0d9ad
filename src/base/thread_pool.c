/* A call waits for the indexes that were claimed, never for a worker to turn up, so a thread that
 * the system has set aside does not hold the others back. */
#include "base/thread_pool.h"

#include "base/machine.h"
#include "base/thread.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { CACHE_LINE = 64, SPINS_BEFORE_YIELD = 1000 };

/* Longer than the gap between two decode steps. */
static const double SECONDS_BEFORE_SLEEP = 0.002;

typedef struct pool_worker {
    thread_pool *pool;
    int index;
    thread handle;
} pool_worker;

struct thread_pool {
    /* The call in progress. A thread reads it only while it holds a claim. */
    alignas(CACHE_LINE) _Atomic int64_t unclaimed;
    thread_task *task;
    void *context;
    size_t count;
    alignas(CACHE_LINE) atomic_size_t unfinished;
    alignas(CACHE_LINE) atomic_int sleepers;
    atomic_bool stopping;
    mutex lock;
    condition wake;
    int size;
    pool_worker workers[];
};

static void relax(int spins) {
    if (spins >= SPINS_BEFORE_YIELD) {
        thread_yield();
        return;
    }
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static void claim_and_run(thread_pool *pool, int worker) {
    size_t done = 0;
    for (int64_t left; (left = atomic_fetch_sub(&pool->unclaimed, 1)) > 0; done++)
        pool->task(pool->context, pool->count - (size_t)left, worker);
    if (done)
        atomic_fetch_sub(&pool->unfinished, done);
}

static bool is_called(thread_pool *pool) {
    return atomic_load(&pool->unclaimed) > 0 || atomic_load(&pool->stopping);
}

static void wait_for_call(thread_pool *pool) {
    double deadline = 0;
    for (int spins = 0; !is_called(pool); spins++) {
        relax(spins);
        if (spins == SPINS_BEFORE_YIELD)
            deadline = clock_seconds() + SECONDS_BEFORE_SLEEP;
        if (spins <= SPINS_BEFORE_YIELD || clock_seconds() < deadline)
            continue;
        mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        if (!is_called(pool))
            condition_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        mutex_unlock(&pool->lock);
        spins = 0;
    }
}

static void *work(void *argument) {
    const pool_worker *self = argument;
    machine_keep_on_fast_cores(self->pool->size);
    while (!atomic_load(&self->pool->stopping)) {
        wait_for_call(self->pool);
        claim_and_run(self->pool, self->index);
    }
    return NULL;
}

static void wake_sleepers(thread_pool *pool) {
    if (atomic_load(&pool->sleepers) == 0)
        return;
    mutex_lock(&pool->lock);
    condition_wake_all(&pool->wake);
    mutex_unlock(&pool->lock);
}

static void stop_and_free(thread_pool *pool, int started) {
    atomic_store(&pool->stopping, true);
    wake_sleepers(pool);
    for (int i = 1; i < started; i++)
        thread_join(pool->workers[i].handle);
    condition_destroy(&pool->wake);
    mutex_destroy(&pool->lock);
    free(pool);
}

stoker_status thread_pool_create(int thread_count, thread_pool **pool, stoker_error *error) {
    const int size = thread_count > 0 ? thread_count : machine_thread_count();
    const size_t bytes = sizeof(thread_pool) + (size_t)size * sizeof(pool_worker);
    thread_pool *self = aligned_alloc(CACHE_LINE, ROUND_UP(bytes, CACHE_LINE));
    if (!self)
        return FAIL_MEMORY(error);
    *self = (thread_pool){.size = size};
    mutex_init(&self->lock);
    condition_init(&self->wake);
    for (int i = 1; i < size; i++) {
        pool_worker *worker = &self->workers[i];
        *worker = (pool_worker){.pool = self, .index = i};
        const stoker_status status = thread_start(&worker->handle, work, worker, error);
        if (status != STOKER_OK) {
            stop_and_free(self, i);
            return status;
        }
    }
    *pool = self;
    return STOKER_OK;
}

void thread_pool_free(thread_pool *pool) {
    if (pool)
        stop_and_free(pool, pool->size);
}

int thread_pool_size(const thread_pool *pool) {
    return pool ? pool->size : 1;
}

void thread_pool_for(thread_pool *pool, size_t count, thread_task *task, void *context) {
    if (thread_pool_size(pool) == 1 || count <= 1) {
        for (size_t i = 0; i < count; i++)
            task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    atomic_store(&pool->unclaimed, (int64_t)count);
    wake_sleepers(pool);
    claim_and_run(pool, 0);
    for (int spins = 0; atomic_load(&pool->unfinished); spins += spins < SPINS_BEFORE_YIELD)
        relax(spins);
}
