/* Sharing a run of items among the threads. */
#include "backend/cpu/runner.h"

typedef struct range_job {
    size_t count, least, threads;
    range_task *body;
    void *context;
} range_job;

/* Each round gives every thread one range, and covers half of what is left. */
static size_t range_size(const range_job *job, size_t first) {
    return MAX((job->count - first) / (2 * job->threads), job->least);
}

static void run_range(void *context, size_t index, int worker) {
    const range_job *job = context;
    size_t first = 0;
    for (; index >= job->threads; index -= job->threads)
        first += job->threads * range_size(job, first);
    const size_t size = range_size(job, first);
    first += index * size;
    job->body(job->context, first, MIN(first + size, job->count), worker);
}

void cpu_for_ranges(const cpu_runner *self, size_t count, size_t least, range_task *body,
                    void *context) {
    range_job job = {count, least, (size_t)self->threads, body, context};
    if (job.threads == 1 || count <= least) {
        body(context, 0, count, 0);
        return;
    }
    size_t ranges = 0;
    for (size_t first = 0; first < count;) {
        const size_t size = range_size(&job, first);
        const size_t in_round = MIN(job.threads, DIV_UP(count - first, size));
        ranges += in_round;
        first += in_round * size;
    }
    thread_pool_for(self->pool, ranges, run_range, &job);
}
