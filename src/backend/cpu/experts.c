/* A mixture of experts. Each row takes one slot for each expert that it chose, and the slots are
 * sorted by expert, so that an expert's weights are read once for all its rows. */
#include "backend/cpu/product.h"
#include "graph/formulas.h"

enum { GATE, UP, DOWN };

/* Up to PRODUCT_TOKENS slots of one expert. */
typedef struct expert_batch {
    int expert, first_slot, slots;
} expert_batch;

typedef struct experts_job {
    const node_run *run;
    size_t slots;
    int32_t *chosen, *slot_of; /* [row][used] */
    float *weights;            /* likewise */
    int32_t *choice_of;        /* [slot]: the index into those */
    int32_t *next_slot;        /* [expert] */
    expert_batch *batches;
    int batch_count;
    activations inputs[2], hidden_input;
    float *hidden; /* [slot][rows of up] */
} experts_job;

static experts_job carve_job(const node_run *run, carver *area) {
    const experts_op *op = &run->node->experts;
    experts_job job = {run, (size_t)run->rows * op->routing.used};
    job.chosen = CARVE(area, int32_t, job.slots);
    job.slot_of = CARVE(area, int32_t, job.slots);
    job.weights = CARVE(area, float, job.slots);
    job.choice_of = CARVE(area, int32_t, job.slots);
    job.next_slot = CARVE(area, int32_t, op->logits.width);
    job.batches = CARVE(area, expert_batch, op->logits.width + job.slots / PRODUCT_TOKENS);
    inputs_carve(run->plan->matrices, 2, job.slots, job.inputs, area);
    inputs_carve(&run->plan->matrices[DOWN], 1, job.slots, &job.hidden_input, area);
    job.hidden = CARVE(area, float, job.slots * op->up.rows);
    return job;
}

static float *carve_routing_scratch(const node_run *run, carver *area) {
    return CARVE(area, float, 3 * run->node->experts.logits.width);
}

static void route_rows(void *context, size_t first, size_t end, int worker) {
    const experts_job *job = context;
    const experts_op *op = &job->run->node->experts;
    const row_view logits = view_of(job->run->runner, op->logits);
    carver area = private_area(job->run->runner, worker);
    float *scratch = carve_routing_scratch(job->run, &area);
    for (size_t row = first; row < end; row++)
        routing_choose(&op->routing, view_row(logits, row), op->logits.width, scratch,
                       job->chosen + row * op->routing.used, job->weights + row * op->routing.used);
}

static void sort_by_expert(experts_job *job, int experts) {
    memset(job->next_slot, 0, (size_t)experts * sizeof *job->next_slot);
    for (size_t choice = 0; choice < job->slots; choice++)
        job->next_slot[job->chosen[choice]]++;
    for (int expert = 0, first = 0; expert < experts; expert++) {
        const int end = first + job->next_slot[expert];
        job->next_slot[expert] = first;
        for (int slots; (slots = MIN(end - first, PRODUCT_TOKENS)) > 0; first += slots)
            job->batches[job->batch_count++] = (expert_batch){expert, first, slots};
    }
    for (size_t choice = 0; choice < job->slots; choice++) {
        job->slot_of[choice] = job->next_slot[job->chosen[choice]]++;
        job->choice_of[job->slot_of[choice]] = (int32_t)choice;
    }
}

/* A row is rounded once, into its first slot, and copied to the others. */
static void fill_slots(void *context, size_t first, size_t end, int worker) {
    (void)worker;
    const experts_job *job = context;
    const experts_op *op = &job->run->node->experts;
    const row_view x = view_of(job->run->runner, op->x);
    for (size_t row = first; row < end; row++)
        for (int i = GATE; i <= UP && input_is_own(job->inputs, i); i++) {
            const activation_form *form = &job->run->plan->matrices[i].form;
            const int32_t *slots = job->slot_of + row * op->routing.used;
            const activations source = activations_from(job->inputs[i], form, (size_t)slots[0]);
            job->run->kernels->prepare(form, &op->norm, view_row(x, row), op->x.width, source);
            for (int j = 1; j < op->routing.used; j++)
                for (size_t block = 0; block < DIV_UP((size_t)op->x.width, BLOCK_COLUMNS); block++)
                    memcpy(activations_from(job->inputs[i], form, (size_t)slots[j]).data +
                               block * source.block_stride,
                           source.data + block * source.block_stride, (size_t)form->block_bytes);
        }
}

static void multiply_up(void *context, size_t first, size_t end, int worker) {
    const experts_job *job = context;
    const node_run *run = job->run;
    const packed_matrix *gate = &run->plan->matrices[GATE];
    const size_t width = (size_t)gate->source->rows;
    carver area = private_area(run->runner, worker);
    const product_space space = product_space_carve(run, &area);
    for (size_t item = first; item < end; item++) {
        const expert_batch batch = job->batches[item / gate->panels];
        const panel_product product = {gate,
                                       batch.expert,
                                       (int)(item % gate->panels),
                                       job->inputs[GATE],
                                       (size_t)batch.first_slot,
                                       batch.slots};
        const int count = multiply_gated(run->kernels, product, job->inputs[UP],
                                         run->node->experts.activation, &space);
        run->kernels->emit(space.sums[0], batch.slots, count, NULL, 0,
                           job->hidden + batch.first_slot * width + product.panel * PANEL_ROWS,
                           width);
    }
}

/* Owns some columns of the result, and adds the experts to them in the order of their numbers. */
static void multiply_down(void *context, size_t first, size_t end, int worker) {
    const experts_job *job = context;
    const node_run *run = job->run;
    const experts_op *op = &run->node->experts;
    const size_t width = (size_t)run->node->width, column = first * PANEL_ROWS;
    const size_t bytes = (MIN(end * PANEL_ROWS, width) - column) * sizeof(float);
    const row_view residual = view_of(run->runner, op->residual);
    carver area = private_area(run->runner, worker);
    const product_space space = product_space_carve(run, &area);
    for (size_t row = 0; row < (size_t)run->rows; row++)
        if (residual.first)
            memcpy(run->y + row * width + column, view_row(residual, row) + column, bytes);
        else
            memset(run->y + row * width + column, 0, bytes);
    for (const expert_batch *batch = job->batches; batch < job->batches + job->batch_count; batch++)
        for (size_t i = first; i < end; i++) {
            const panel_product product = {
                &run->plan->matrices[DOWN], batch->expert, (int)i, job->hidden_input,
                (size_t)batch->first_slot,  batch->slots};
            const int count = multiply_panel(run->kernels, product, &space, 0);
            for (int t = 0; t < batch->slots; t++) {
                const int32_t choice = job->choice_of[batch->first_slot + t];
                float *y = run->y + choice / op->routing.used * width + i * PANEL_ROWS;
                run->kernels->combine(space.sums[0] + t * PANEL_ROWS, job->weights[choice], y, 1, y,
                                      (size_t)count);
            }
        }
}

static void measure_experts(const node_run *run, carver *shared, carver *private) {
    carve_job(run, shared);
    product_space_carve(run, private);
    carve_routing_scratch(run, private);
}

static void run_experts(const node_run *run) {
    const experts_op *op = &run->node->experts;
    const cpu_runner *self = run->runner;
    const packed_matrix *matrices = run->plan->matrices;
    experts_job job = carve_job(run, &(carver){self->shared});
    cpu_for_ranges(self, (size_t)run->rows, 8, route_rows, &job);
    sort_by_expert(&job, op->logits.width);
    cpu_for_ranges(self, (size_t)run->rows, 2, fill_slots, &job);
    cpu_for_ranges(self, (size_t)job.batch_count * matrices[GATE].panels, 1, multiply_up, &job);
    inputs_prepare(run, &matrices[DOWN], 1, &job.hidden_input, &(norm){0},
                   (row_view){job.hidden, (size_t)op->up.rows}, job.slots);
    cpu_for_ranges(self, (size_t)matrices[DOWN].panels, 1, multiply_down, &job);
}

const node_kind cpu_experts = {measure_experts, run_experts};
