/* The nodes that carry state from row to row: convolution and the delta rule. */
#include "backend/cpu/runner.h"
#include "graph/formulas.h"

enum { STRIP_COLUMNS = 512, CHUNK_TOKENS = 32 };

/* A sequence's part of its state, zeroed if the sequence starts here. */
static float *state_of(const cpu_runner *self, const step_sequence *sequence, size_t offset,
                       size_t floats) {
    float *state = self->states + (size_t)sequence->state * self->model->state_floats + offset;
    if (sequence->position == 0)
        memset(state, 0, floats * sizeof *state);
    return state;
}

void cpu_plan_convolutions(cpu_runner *self) {
    for (size_t i = 0; i < self->model->nodes.count; i++) {
        const node *reader = &self->model->nodes.items[i];
        if (reader->kind != OP_CONVOLVE)
            continue;
        const size_t taps = (size_t)reader->convolve.taps, width = (size_t)reader->width;
        float *by_tap = ARENA_NEW(&self->memory, float, taps *width);
        for (size_t j = 0; by_tap && j < taps * width; j++)
            by_tap[j % taps * width + j / taps] = reader->convolve.weights[j];
        self->nodes[i].by_tap = by_tap;
    }
}

static void convolve_strip(const node_run *run, const step_sequence *sequence, size_t column) {
    const convolve_op *op = &run->node->convolve;
    const size_t width = (size_t)op->x.width, count = MIN(width - column, STRIP_COLUMNS);
    const row_view x = view_of(run->runner, op->x);
    const int past = op->taps - 1;
    float *state[MAX_TAPS];
    const float *window[MAX_TAPS];
    for (int tap = 0; tap < past; tap++)
        window[tap] = state[tap] =
            state_of(run->runner, sequence, op->state_offset + tap * width + column, count);
    for (int row = sequence->first_row; row < sequence->first_row + sequence->row_count; row++) {
        window[past] = view_row(x, (size_t)row) + column;
        run->kernels->convolve(window, run->plan->by_tap + column, width, op->taps, op->silu,
                               run->y + row * width + column, count);
        for (int tap = 0; tap < past; tap++)
            window[tap] = window[tap + 1];
    }
    for (int tap = 0; tap < past; tap++)
        memcpy(state[tap], window[tap], count * sizeof(float));
}

static void convolve_strips(void *context, size_t first, size_t end, int worker) {
    (void)worker;
    const node_run *run = context;
    const size_t strips = DIV_UP((size_t)run->node->width, STRIP_COLUMNS);
    for (size_t item = first; item < end; item++)
        convolve_strip(run, &run->runner->rows->sequences[item / strips],
                       item % strips * STRIP_COLUMNS);
}

static void run_convolve(const node_run *run) {
    const size_t strips = DIV_UP((size_t)run->node->width, STRIP_COLUMNS);
    cpu_for_ranges(run->runner, strips * run->runner->rows->sequence_count,
                   least_items((size_t)run->rows * 8 * STRIP_COLUMNS), convolve_strips,
                   (void *)run);
}

const node_kind cpu_convolve = {NULL, run_convolve};

/* What a chunk of tokens brings to one head. */
typedef struct delta_space {
    float *q, *k, *kept, *beta;
} delta_space;

static delta_space carve_delta_space(const delta_op *op, carver *area) {
    delta_space space;
    space.q = CARVE(area, float, CHUNK_TOKENS * op->key_size);
    space.k = CARVE(area, float, CHUNK_TOKENS * op->key_size);
    space.kept = CARVE(area, float, CHUNK_TOKENS * op->key_size);
    space.beta = CARVE(area, float, CHUNK_TOKENS);
    return space;
}

/* x / sqrt(sum of squares + epsilon) * scale */
static void to_unit_length(const node_run *run, value input, size_t row, int head, float scale,
                           float *out) {
    const delta_op *op = &run->node->delta;
    const float size = (float)op->key_size;
    const float *x =
        view_row(view_of(run->runner, input), row) + head % op->key_heads * op->key_size;
    run->kernels->norm(&(norm){op->key_size, op->epsilon / size}, x, out);
    run->kernels->combine(out, scale / sqrtf(size), NULL, 0, out, (size_t)op->key_size);
}

static void gather_token(const node_run *run, size_t row, int head, const delta_space *space,
                         int t) {
    const delta_op *op = &run->node->delta;
    const int size = op->key_size;
    to_unit_length(run, op->q, row, head, 1 / sqrtf((float)size), space->q + t * size);
    to_unit_length(run, op->k, row, head, 1, space->k + t * size);
    space->beta[t] = sigmoid(view_row(view_of(run->runner, op->beta), row)[head]);
    const float *decay = view_row(view_of(run->runner, op->decay), row);
    float *kept = space->kept + t * size;
    if (op->decay.width == op->value_heads) {
        const float factor = delta_decay(op, head, decay[head]);
        for (int i = 0; i < size; i++)
            kept[i] = factor;
    } else if (op->decay_kind == DECAY_SIGMOID) {
        run->kernels->combine(decay + head * size, op->decay_rate[head],
                              op->decay_bias + head * size, op->decay_rate[head], kept,
                              (size_t)size);
        run->kernels->bounded_decay(op->decay_floor, kept, (size_t)size);
    } else {
        for (int i = 0; i < size; i++)
            kept[i] = delta_decay(op, head * size + i, decay[head * size + i]);
    }
}

static void delta_heads(void *context, size_t first, size_t end, int worker) {
    const node_run *run = context;
    const delta_op *op = &run->node->delta;
    const size_t floats = (size_t)op->key_size * op->value_size;
    const row_view v = view_of(run->runner, op->v);
    carver area = private_area(run->runner, worker);
    const delta_space space = carve_delta_space(op, &area);
    for (size_t item = first; item < end; item++) {
        const step_sequence *sequence = &run->runner->rows->sequences[item / op->value_heads];
        const int head = (int)(item % op->value_heads);
        float *state = state_of(run->runner, sequence, op->state_offset + head * floats, floats);
        for (int done = 0; done < sequence->row_count; done += CHUNK_TOKENS) {
            const size_t row = (size_t)sequence->first_row + done;
            const int tokens = MIN(sequence->row_count - done, CHUNK_TOKENS);
            for (int t = 0; t < tokens; t++)
                gather_token(run, row + t, head, &space, t);
            run->kernels->delta(&(delta_call){
                .tokens = tokens,
                .key_size = op->key_size,
                .columns = op->value_size,
                .q = space.q,
                .k = space.k,
                .kept = space.kept,
                .beta = space.beta,
                .v = view_row(v, row) + head * op->value_size,
                .y = run->y + row * op->v.width + head * op->value_size,
                .state = state,
                .v_stride = v.stride,
                .y_stride = (size_t)op->v.width,
            });
        }
    }
}

static void measure_delta(const node_run *run, carver *shared, carver *private) {
    (void)shared;
    carve_delta_space(&run->node->delta, private);
}

static void run_delta(const node_run *run) {
    cpu_for_ranges(run->runner,
                   (size_t)run->node->delta.value_heads * run->runner->rows->sequence_count, 1,
                   delta_heads, (void *)run);
}

const node_kind cpu_delta = {measure_delta, run_delta};
