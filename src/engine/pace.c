#include "engine/pace.h"

/* A cancel or a new request waits for the step in progress. */
static const double longest_step = 0.9;
/* Beside replies, a chunk may take this long, or this many times as long as they take. */
static const double shortest_share = 0.15, reply_multiple = 3;

enum { LEAST_CHUNK = 32 };

pace pace_estimate(const engine_plan *plan) {
    const graph *model = plan->model;
    double row_products = 1, position_products = 0;
    for (size_t i = 0; i < model->nodes.count; i++) {
        const node *each = &model->nodes.items[i];
        if (each->kind == OP_EMBED || each->output_rows_only)
            continue;
        const matrix *matrices[MAX_NODE_MATRICES];
        for (int m = node_matrices(each, matrices) - 1; m >= 0; m--)
            row_products +=
                (double)matrices[m]->rows * matrices[m]->columns *
                (each->kind == OP_EXPERTS ? each->experts.routing.used : matrices[m]->count);
        if (each->kind == OP_ATTENTION) {
            const kv_cache *kv = &model->caches.items[each->attention.cache];
            if (!kv->window)
                position_products +=
                    (double)each->attention.heads * (kv->key_size + kv->value_size);
        }
    }
    /* Products in a second. These only size the first chunk. */
    const int threads = MAX(plan->footprint.threads, 1);
    const double speed = plan->target.kind == DEVICE_CPU        ? 1e11 * threads
                         : plan->target.kind == DEVICE_SOFTWARE ? 5e9
                                                                : 3e12;
    return (pace){position_products / row_products, row_products / speed,
                  .chunk_rows = plan->footprint.chunk_rows};
}

double pace_work(const pace *self, int position, int rows) {
    return rows * (1 + self->depth_work * (position + rows / 2.0));
}

double pace_allowance(const pace *self, bool has_replies) {
    const double share = MAX(shortest_share, reply_multiple * self->reply_seconds);
    return (has_replies ? MIN(share, longest_step) : longest_step) / self->work_seconds;
}

int pace_chunk(const pace *self, int position, int wanted, double allowance) {
    if (pace_work(self, position, wanted) <= allowance)
        return wanted;
    if (self->chunk_rows) {
        int rows = self->chunk_rows;
        while (pace_work(self, position, rows + self->chunk_rows) <= allowance)
            rows += self->chunk_rows;
        return MIN(rows, wanted);
    }
    /* Chunks end on the same few boundaries however long the steps take. */
    int end = position / LEAST_CHUNK * LEAST_CHUNK + LEAST_CHUNK;
    while (pace_work(self, position, end + LEAST_CHUNK - position) <= allowance)
        end += LEAST_CHUNK;
    if (end - position > 4 * PAGE_TOKENS)
        end = end / PAGE_TOKENS * PAGE_TOKENS;
    /* A few rows left over would cost a whole pass over the weights. */
    return position + wanted - end < LEAST_CHUNK / 2 ? wanted : end - position;
}

void pace_record(pace *self, double prompt_work, bool limited, double seconds) {
    if (prompt_work == 0) {
        self->reply_seconds += 0.25 * (seconds - self->reply_seconds);
        return;
    }
    /* A short chunk is slow for each row, and says nothing against a longer one. */
    const double measured = MAX(seconds, 1e-6) / prompt_work;
    if (measured < self->work_seconds)
        self->work_seconds = measured;
    else if (limited || seconds > longest_step)
        self->work_seconds = MIN(measured, 4 * self->work_seconds);
    else if (prompt_work >= 4 * LEAST_CHUNK)
        self->work_seconds += 0.5 * (measured - self->work_seconds);
}
