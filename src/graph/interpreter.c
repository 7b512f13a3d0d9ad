/* Each operation is written for one row, as plainly as graph.h describes it. Only the matrix
 * product works on many rows, so that weights are decoded once for a step. */
#include "graph/interpreter.h"

#include "base/machine.h"
#include "base/thread_pool.h"
#include "graph/cut.h"
#include "graph/formulas.h"

#include <stdlib.h>

enum { DOT_LANES = 32, MATRIX_ROWS_PER_TASK = 16 };

typedef struct row_place {
    const step_sequence *sequence;
    int position;
} row_place;

struct interpreter {
    arena memory;
    const graph *model;
    step_limits limits;
    thread_pool *pool;
    float *values, *logits;
    float *shared;  /* scratch of the node in progress */
    float *private; /* scratch of each worker */
    size_t private_floats;
    int32_t *chosen;
    size_t *cache_offsets; /* inside a page */
    size_t page_floats[POOL_COUNT];
    float *pages[POOL_COUNT], *states;
    size_t mapped_bytes; /* of `states` and the pages after them */
    /* The step in progress. */
    const step *rows;
    row_place *places;
    const node *current;
};

static float *result_row(const interpreter *self, const node *owner, size_t row) {
    const bool is_last = owner == &self->model->nodes.items[self->model->nodes.count - 1];
    return (is_last ? self->logits : self->values + owner->arena_offset * self->limits.rows) +
           row * owner->width;
}

static float *row_of(const interpreter *self, value input, size_t row) {
    return input.width ? result_row(self, &self->model->nodes.items[input.node], row) + input.offset
                       : NULL;
}

static float dot(const float *a, const float *b, int count) {
    float sums[DOT_LANES] = {0};
    int i = 0;
    for (; i + DOT_LANES <= count; i += DOT_LANES)
        for (int lane = 0; lane < DOT_LANES; lane++)
            sums[lane] += a[i + lane] * b[i + lane];
    float total = 0;
    for (; i < count; i++)
        total += a[i] * b[i];
    for (int lane = 0; lane < DOT_LANES / 4; lane++)
        total += (sums[lane] + sums[lane + 16]) + (sums[lane + 8] + sums[lane + 24]);
    return total;
}

static void add_scaled(float *restrict out, const float *restrict x, float scale, int count) {
    for (int i = 0; x && i < count; i++)
        out[i] += x[i] * scale;
}

static void normed_copy(const norm *form, const float *x, int width, float *out) {
    memcpy(out, x, (size_t)width * sizeof *out);
    norm_apply(form, out, out);
}

/* ---- Matrix products ---- */

typedef struct product {
    interpreter *self;
    const matrix *weights;
    int index; /* in the stack */
    const float *x;
    float *y;
    size_t rows, x_stride, y_stride;
} product;

static void multiply_task(void *context, size_t task, int worker) {
    const product *job = context;
    const matrix *weights = job->weights;
    float *decoded = job->self->private + worker * job->self->private_floats;
    const size_t first = task * MATRIX_ROWS_PER_TASK, columns = (size_t)weights->columns;
    const size_t count = MIN(MATRIX_ROWS_PER_TASK, weights->rows - first);
    const size_t in_stack = (size_t)job->index * weights->rows + first;
    for (size_t i = 0; i < count; i++)
        type_decode(weights->source->type, matrix_row(weights, (int64_t)(in_stack + i)),
                    decoded + i * columns, columns);
    const float scale = weights->scales ? weights->scales[job->index] : 1;
    for (size_t row = 0; row < job->rows; row++)
        for (size_t i = 0; i < count; i++)
            job->y[row * job->y_stride + first + i] =
                scale * dot(decoded + i * columns, job->x + row * job->x_stride, weights->columns) +
                (weights->bias ? weights->bias[in_stack + i] : 0);
}

static void multiply(product job) {
    thread_pool_for(job.self->pool, DIV_UP((size_t)job.weights->rows, MATRIX_ROWS_PER_TASK),
                    multiply_task, &job);
}

static void run_project(interpreter *self, const project_op *op, size_t rows) {
    const size_t columns = (size_t)op->x.width, width = (size_t)self->current->width;
    const bool gated = op->activation.kind != ACTIVATION_NONE;
    float *x = self->shared, *up = x + rows * columns, *y = result_row(self, self->current, 0);
    for (size_t row = 0; row < rows; row++)
        normed_copy(&op->norm, row_of(self, op->x, row), op->x.width, x + row * columns);
    for (int part = 0, offset = 0; part < op->part_count; offset += op->parts[part++].rows)
        multiply((product){self, &op->parts[part], 0, x, gated && part ? up : y + offset, rows,
                           columns, width});
    for (size_t i = 0; gated && i < rows * width; i++)
        y[i] = activation_apply(op->activation, y[i], up[i]);
    for (size_t row = 0; row < rows; row++)
        add_scaled(y + row * width, row_of(self, op->residual, row), 1, (int)width);
}

static void run_head_project(interpreter *self, const head_project_op *op, size_t row, float *y) {
    const matrix *weights = &op->weights;
    const int passed = op->x.width / weights->count - weights->columns;
    const float *x = row_of(self, op->x, row);
    for (int head = 0; head < weights->count; head++) {
        multiply((product){self, weights, head, x, y, 1});
        memcpy(y + weights->rows, x + weights->columns, (size_t)passed * sizeof *y);
        x += weights->columns + passed;
        y += weights->rows + passed;
    }
}

static void run_experts(interpreter *self, const experts_op *op, size_t row, float *y) {
    float *x = self->shared, *gate = x + op->x.width, *up = gate + op->up.rows;
    float *down = up + op->up.rows, *weights = down + op->down.rows;
    normed_copy(&op->norm, row_of(self, op->x, row), op->x.width, x);
    routing_choose(&op->routing, row_of(self, op->logits, row), op->logits.width,
                   weights + op->routing.used, self->chosen, weights);
    memset(y, 0, (size_t)op->down.rows * sizeof *y);
    for (int i = 0; i < op->routing.used; i++) {
        multiply((product){self, &op->gate, self->chosen[i], x, gate, 1});
        multiply((product){self, &op->up, self->chosen[i], x, up, 1});
        for (int j = 0; j < op->up.rows; j++)
            up[j] = activation_apply(op->activation, gate[j], up[j]);
        multiply((product){self, &op->down, self->chosen[i], up, down, 1});
        add_scaled(y, down, weights[i], op->down.rows);
    }
    add_scaled(y, row_of(self, op->residual, row), 1, op->down.rows);
}

/* ---- Attention ---- */

static size_t entry_floats(const kv_cache *cache) {
    return (size_t)cache->key_size + (cache->latent ? 0 : (size_t)cache->value_size);
}

/* A key, followed by its value. */
static float *cache_entry(interpreter *self, int index, const step_sequence *sequence, int position,
                          int head) {
    const kv_cache *cache = &self->model->caches.items[index];
    const page_pool pool = cache->window ? POOL_WINDOW : POOL_FULL;
    return interpreter_page(self, pool, sequence->pages[pool][position / PAGE_TOKENS]) +
           self->cache_offsets[index] +
           (size_t)(head * PAGE_TOKENS + position % PAGE_TOKENS) * entry_floats(cache);
}

static void prepare_head(const attention_op *op, const norm *head_norm, const float *x, int size,
                         int position, float *out) {
    const rope *turn = &op->rope;
    normed_copy(op->norm_after_rope ? &(norm){0} : head_norm, x, size, out);
    for (int i = 0; i < turn->pairs; i++) {
        const double angle = (double)position * turn->frequencies[i];
        const float cosine = (float)cos(angle) * turn->magnitude;
        const float sine = (float)sin(angle) * turn->magnitude;
        float *a = out + turn->offset + (turn->adjacent ? 2 * i : i);
        float *b = a + (turn->adjacent ? 1 : turn->pairs);
        const float turned = *a * cosine - *b * sine;
        *b = *a * sine + *b * cosine;
        *a = turned;
    }
    if (op->norm_after_rope)
        norm_apply(head_norm, out, out);
}

static void append_to_cache(interpreter *self, const attention_op *op, size_t row) {
    const kv_cache *cache = &self->model->caches.items[op->cache];
    const row_place place = self->places[row];
    for (int head = 0; head < cache->kv_heads; head++) {
        float *entry = cache_entry(self, op->cache, place.sequence, place.position, head);
        prepare_head(op, &op->k_norm, row_of(self, op->k, row) + head * cache->key_size,
                     cache->key_size, place.position, entry);
        if (!cache->latent)
            normed_copy(&op->v_norm, row_of(self, op->v, row) + head * cache->value_size,
                        cache->value_size, entry + cache->key_size);
    }
}

static void attend_task(void *context, size_t task, int worker) {
    interpreter *self = context;
    const attention_op *op = &self->current->attention;
    const kv_cache *cache = &self->model->caches.items[op->cache];
    const size_t row = task % (size_t)self->rows->row_count;
    const int head = (int)(task / (size_t)self->rows->row_count);
    const int kv_head = head / (op->heads / cache->kv_heads);
    const row_place place = self->places[row];
    const int first = cache->window ? MAX(place.position + 1 - cache->window, 0) : 0;

    float *q = self->private + worker * self->private_floats, *scores = q + cache->key_size;
    prepare_head(op, &op->q_norm, row_of(self, op->q, row) + head * cache->key_size,
                 cache->key_size, place.position, q);
    const float scale = attention_scale(op, place.position);
    const float sink = op->sinks ? op->sinks[head] : -INFINITY;
    float largest = sink;
    for (int at = first; at <= place.position; at++) {
        const float *key = cache_entry(self, op->cache, place.sequence, at, kv_head);
        scores[at] = scale * dot(q, key, cache->key_size);
        largest = MAX(largest, scores[at]);
    }
    double total = expf(sink - largest);
    for (int at = first; at <= place.position; at++) {
        scores[at] = expf(scores[at] - largest);
        total += scores[at];
    }
    float *y = result_row(self, self->current, row) + head * cache->value_size;
    memset(y, 0, (size_t)cache->value_size * sizeof *y);
    for (int at = first; at <= place.position; at++) {
        const float *key = cache_entry(self, op->cache, place.sequence, at, kv_head);
        /* Weights too small to matter would be subnormal, and slow. */
        if (!(scores[at] < 1e-25F))
            add_scaled(y, cache->latent ? key : key + cache->key_size, scores[at] / (float)total,
                       cache->value_size);
    }
}

static void run_attention(interpreter *self, const attention_op *op, size_t rows) {
    for (size_t row = 0; op->k.width && row < rows; row++)
        append_to_cache(self, op, row);
    thread_pool_for(self->pool, rows * (size_t)op->heads, attend_task, self);
}

/* ---- Recurrences ---- */

static float *state_of(interpreter *self, size_t row, size_t offset, size_t floats) {
    float *state = interpreter_state(self, self->places[row].sequence->state) + offset;
    if (self->places[row].position == 0)
        memset(state, 0, floats * sizeof *state);
    return state;
}

static void run_convolve(interpreter *self, const convolve_op *op, size_t row, float *y) {
    const size_t width = (size_t)op->x.width, past = (size_t)op->taps - 1;
    float *state = state_of(self, row, op->state_offset, past * width);
    const float *x = row_of(self, op->x, row);
    for (size_t i = 0; i < width; i++) {
        float sum = 0;
        for (size_t tap = 0; tap <= past; tap++)
            sum += op->weights[i * op->taps + tap] * (tap < past ? state[tap * width + i] : x[i]);
        y[i] = op->silu ? sum * sigmoid(sum) : sum;
    }
    memmove(state, state + width, (past - 1) * width * sizeof *state);
    memcpy(state + (past - 1) * width, x, width * sizeof *state);
}

static void run_delta(interpreter *self, const delta_op *op, size_t row, float *y) {
    const int keys = op->key_size, values = op->value_size;
    float *state = state_of(self, row, op->state_offset, (size_t)op->v.width * keys);
    const float *decay = row_of(self, op->decay, row);
    float *change = self->shared;
    for (int head = 0; head < op->value_heads; head++, state += keys * values, y += values) {
        const float *q = row_of(self, op->q, row) + head % op->key_heads * keys;
        const float *k = row_of(self, op->k, row) + head % op->key_heads * keys;
        const float q_scale = 1 / sqrtf((dot(q, q, keys) + op->epsilon) * (float)keys);
        const float k_scale = 1 / sqrtf(dot(k, k, keys) + op->epsilon);
        const float beta = sigmoid(row_of(self, op->beta, row)[head]);
        memcpy(change, row_of(self, op->v, row) + head * values, (size_t)values * sizeof *change);
        for (int i = 0; i < keys; i++) {
            const int column = op->decay.width == op->value_heads ? head : head * keys + i;
            const float kept = delta_decay(op, column, decay[column]);
            for (int j = 0; j < values; j++)
                state[i * values + j] *= kept;
            add_scaled(change, state + i * values, -k[i] * k_scale, values);
        }
        memset(y, 0, (size_t)values * sizeof *y);
        for (int i = 0; i < keys; i++) {
            add_scaled(state + i * values, change, k[i] * k_scale * beta, values);
            add_scaled(y, state + i * values, q[i] * q_scale, values);
        }
    }
}

/* ---- Operations on one row alone ---- */

static void run_embed(interpreter *self, const embed_op *op, size_t row, float *y) {
    const matrix *table = &op->table;
    type_decode(table->source->type, matrix_row(table, self->rows->tokens[row]), y,
                (size_t)table->columns);
    for (int i = 0; i < table->columns; i++)
        y[i] *= op->scale * (table->scales ? table->scales[0] : 1);
}

static void run_norm(interpreter *self, const norm_op *op, size_t row, float *y) {
    for (int at = 0; at < op->x.width; at += op->norm.width)
        norm_apply(&op->norm, row_of(self, op->x, row) + at, y + at);
    add_scaled(y, row_of(self, op->residual, row), 1, op->x.width);
    for (int i = 0; i < op->x.width; i++)
        y[i] *= op->scale;
}

static void run_gate(interpreter *self, const gate_op *op, size_t row, float *y) {
    const float *gate = row_of(self, op->gate, row), *up = row_of(self, op->up, row);
    for (int i = 0; i < op->up.width; i++)
        y[i] = activation_apply(op->activation, gate[i / (op->up.width / op->gate.width)], up[i]);
}

static void run_combine(interpreter *self, const combine_op *op, size_t row, float *y) {
    const float *a = row_of(self, op->a, row), *b = row_of(self, op->b, row);
    for (int i = 0; i < op->a.width; i++) {
        const float sum = a[i] * op->a_scale + (b ? b[i] * op->b_scale : 0);
        y[i] = op->cap > 0 ? op->cap * tanhf(sum / op->cap) : sum;
    }
}

static void run_row(interpreter *self, const node *current, size_t row) {
    float *y = result_row(self, current, row);
    switch (current->kind) {
    case OP_EMBED:
        return run_embed(self, &current->embed, row, y);
    case OP_NORM:
        return run_norm(self, &current->norm, row, y);
    case OP_HEAD_PROJECT:
        return run_head_project(self, &current->head_project, row, y);
    case OP_EXPERTS:
        return run_experts(self, &current->experts, row, y);
    case OP_GATE:
        return run_gate(self, &current->gate, row, y);
    case OP_COMBINE:
        return run_combine(self, &current->combine, row, y);
    case OP_CONVOLVE:
        return run_convolve(self, &current->convolve, row, y);
    case OP_DELTA:
        return run_delta(self, &current->delta, row, y);
    case OP_RECEIVE:
        memcpy(y, relay_row(self->model, self->rows, &current->relay, row),
               (size_t)current->width * sizeof *y);
        return;
    case OP_SEND:
        memcpy(relay_row(self->model, self->rows, &current->relay, row),
               row_of(self, current->relay.x, row), (size_t)current->relay.x.width * sizeof *y);
        return;
    default:
        memcpy(y, row_of(self, current->select.x, (size_t)step_output_row(self->rows, (int)row)),
               (size_t)current->width * sizeof *y);
    }
}

float *interpreter_run(interpreter *self, const step *rows) {
    self->rows = rows;
    for (const step_sequence *s = rows->sequences; s < rows->sequences + rows->sequence_count; s++)
        for (int i = 0; i < s->row_count; i++)
            self->places[s->first_row + i] = (row_place){s, s->position + i};
    for (int i = rows->first_node; i < step_end_node(rows, self->model); i++) {
        const node *current = self->current = &self->model->nodes.items[i];
        const size_t count = current->output_rows_only ? rows->output_count : rows->row_count;
        if (count == 0)
            break;
        if (current->kind == OP_PROJECT)
            run_project(self, &current->project, count);
        else if (current->kind == OP_ATTENTION)
            run_attention(self, &current->attention, count);
        else
            for (size_t row = 0; row < count; row++)
                run_row(self, current, row);
    }
    return self->logits;
}

/* ---- Memory ---- */

static size_t lay_out_page(const graph *model, page_pool pool, size_t *offsets) {
    size_t floats = 0;
    for (size_t i = 0; i < model->caches.count; i++) {
        const kv_cache *cache = &model->caches.items[i];
        if ((cache->window ? POOL_WINDOW : POOL_FULL) != pool)
            continue;
        if (offsets)
            offsets[i] = floats;
        floats += (size_t)cache->kv_heads * PAGE_TOKENS * entry_floats(cache);
    }
    return floats;
}

size_t interpreter_page_floats(const graph *model, page_pool pool) {
    return lay_out_page(model, pool, NULL);
}

float *interpreter_page(interpreter *self, page_pool pool, int page) {
    return self->pages[pool] + (size_t)page * self->page_floats[pool];
}

float *interpreter_state(interpreter *self, int state) {
    return self->states + (size_t)state * self->model->state_floats;
}

size_t interpreter_cache(const interpreter *self, int index, size_t *floats) {
    const kv_cache *cache = &self->model->caches.items[index];
    *floats = (size_t)cache->kv_heads * PAGE_TOKENS * entry_floats(cache);
    return self->cache_offsets[index];
}

/* No input, and no result but the logits, is wider. */
static size_t widest_row(const graph *model) {
    size_t widest = 0;
    for (size_t i = 0; i < model->nodes.count; i++) {
        const node *current = &model->nodes.items[i];
        if (i + 1 < model->nodes.count || current->kind != OP_PROJECT ||
            current->project.activation.kind != ACTIVATION_NONE)
            widest = MAX(widest, (size_t)current->width);
        if (current->kind == OP_EXPERTS)
            widest = MAX(widest, (size_t)current->experts.up.rows);
    }
    return widest;
}

static bool allocate(interpreter *self) {
    const graph *model = self->model;
    const step_limits *limits = &self->limits;
    const size_t rows = (size_t)limits->rows, widest = widest_row(model);
    arena *memory = &self->memory;
    self->values = ARENA_NEW(memory, float, rows * model->arena_width);
    self->logits = ARENA_NEW(memory, float, (size_t)limits->outputs * model->vocabulary);
    self->shared = ARENA_NEW(memory, float, MAX(2 * rows, 8) * widest);
    self->private_floats = MATRIX_ROWS_PER_TASK * widest + (size_t)limits->context;
    self->private = ARENA_NEW(memory, float, self->private_floats *thread_pool_size(self->pool));
    self->chosen = ARENA_NEW(memory, int32_t, widest);
    self->places = ARENA_NEW(memory, row_place, rows);
    self->cache_offsets = ARENA_NEW(memory, size_t, model->caches.count);

    size_t floats = (size_t)limits->states * model->state_floats, starts[POOL_COUNT];
    for (page_pool pool = 0; pool < POOL_COUNT; pool++) {
        self->page_floats[pool] = lay_out_page(model, pool, self->cache_offsets);
        starts[pool] = floats;
        floats += (size_t)limits->pages[pool] * self->page_floats[pool];
    }
    self->mapped_bytes = floats * sizeof(float);
    self->states = pages_alloc(self->mapped_bytes, false);
    for (page_pool pool = 0; self->states && pool < POOL_COUNT; pool++)
        self->pages[pool] = self->states + starts[pool];
    return self->states && !memory->failed;
}

stoker_status interpreter_create(const graph *model, const step_limits *limits, int threads,
                                 interpreter **created, stoker_error *error) {
    interpreter *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (interpreter){.model = model, .limits = *limits};
    stoker_status status = thread_pool_create(threads, &self->pool, error);
    if (status == STOKER_OK && !allocate(self))
        status = FAIL_MEMORY(error);
    if (status == STOKER_OK)
        *created = self;
    else
        interpreter_free(self);
    return status;
}

void interpreter_free(interpreter *self) {
    if (!self)
        return;
    thread_pool_free(self->pool);
    pages_free(self->states, self->mapped_bytes);
    arena_free(&self->memory);
    free(self);
}
