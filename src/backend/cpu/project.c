/* Projections: the norm and rounding of the input, the products, the gate and the residual. */
#include "backend/cpu/product.h"

typedef struct project_job {
    const node_run *run;
    activations inputs[MAX_PROJECT_PARTS];
    int panels;       /* of the result */
    int token_stride; /* the items are [run of tokens][panel] */
} project_job;

/* A small matrix also splits its tokens, so that each thread has several items. */
static int choose_token_stride(const node_run *run, int panels) {
    enum { LEAST_TOKENS = 48, WHOLE_PATCHES = 12 };
    const int wanted = run->runner->threads > 1 ? DIV_UP(8 * run->runner->threads, panels) : 1;
    const int runs = MAX(MIN(wanted, run->rows / LEAST_TOKENS), DIV_UP(run->rows, PRODUCT_TOKENS));
    return ROUND_UP(DIV_UP(run->rows, runs), WHOLE_PATCHES);
}

static void project_items(void *context, size_t first, size_t end, int worker) {
    const project_job *job = context;
    const node_run *run = job->run;
    const project_op *op = &run->node->project;
    const row_view residual = view_of(run->runner, op->residual);
    carver area = private_area(run->runner, worker);
    const product_space space = product_space_carve(run, &area);
    for (size_t item = first; item < end; item++) {
        panel_product product = {run->plan->matrices, .panel = (int)(item % job->panels),
                                 .first_token = item / job->panels * job->token_stride};
        product.tokens = MIN(job->token_stride, run->rows - (int)product.first_token);
        int column = 0;
        for (; product.panel >= product.weights->panels; product.weights++) {
            product.panel -= product.weights->panels;
            column += product.weights->source->rows;
        }
        column += product.panel * PANEL_ROWS;
        product.x = job->inputs[product.weights - run->plan->matrices];
        const int count =
            op->activation.kind == ACTIVATION_NONE
                ? multiply_panel(run->kernels, product, &space, 0)
                : multiply_gated(run->kernels, product, job->inputs[1], op->activation, &space);
        run->kernels->emit(space.sums[0], product.tokens, count,
                           residual.first ? view_row(residual, product.first_token) + column : NULL,
                           residual.stride,
                           run->y + product.first_token * run->node->width + column,
                           (size_t)run->node->width);
    }
}

static void measure_project(const node_run *run, carver *shared, carver *private) {
    activations inputs[MAX_PROJECT_PARTS];
    inputs_carve(run->plan->matrices, run->plan->matrix_count, (size_t)run->rows, inputs, shared);
    product_space_carve(run, private);
}

static void run_project(const node_run *run) {
    const project_op *op = &run->node->project;
    const packed_matrix *parts = run->plan->matrices;
    project_job job = {run};
    inputs_carve(parts, op->part_count, (size_t)run->rows, job.inputs,
                 &(carver){run->runner->shared});
    inputs_prepare(run, parts, op->part_count, job.inputs, &op->norm, view_of(run->runner, op->x),
                   (size_t)run->rows);
    for (int i = 0; i < (op->activation.kind == ACTIVATION_NONE ? op->part_count : 1); i++)
        job.panels += parts[i].panels;
    job.token_stride = choose_token_stride(run, job.panels);
    cpu_for_ranges(run->runner, (size_t)job.panels * DIV_UP(run->rows, job.token_stride), 1,
                   project_items, &job);
}

const node_kind cpu_project = {measure_project, run_project};

/* ---- A matrix for each head ---- */

static activations carve_head_input(const node_run *run, carver *area) {
    const packed_matrix *weights = run->plan->matrices;
    return activations_carve(&weights->form, weights->source->columns,
                             (size_t)MIN(run->rows, PRODUCT_TOKENS), area);
}

static void project_heads(void *context, size_t first, size_t end, int worker) {
    const node_run *run = context;
    const packed_matrix *weights = run->plan->matrices;
    const matrix *source = weights->source;
    const row_view x = view_of(run->runner, run->node->head_project.x);
    const size_t width = (size_t)run->node->width, head_width = width / source->count;
    const size_t passed = head_width - source->rows;
    carver area = private_area(run->runner, worker);
    const product_space space = product_space_carve(run, &area);
    const activations input = carve_head_input(run, &area);
    for (size_t item = first; item < end; item++) {
        const size_t head = item % source->count, first_row = item / source->count * PRODUCT_TOKENS;
        const int tokens = MIN(run->rows - (int)first_row, PRODUCT_TOKENS);
        float *y = run->y + first_row * width + head * head_width;
        for (int t = 0; t < tokens; t++) {
            const float *own = view_row(x, first_row + t) + head * (source->columns + passed);
            run->kernels->prepare(&weights->form, &(norm){0}, own, source->columns,
                                  activations_from(input, &weights->form, (size_t)t));
            memcpy(y + t * width + source->rows, own + source->columns, passed * sizeof *y);
        }
        for (int i = 0; i < weights->panels; i++) {
            const int count = multiply_panel(
                run->kernels, (panel_product){weights, (int)head, i, input, 0, tokens}, &space, 0);
            run->kernels->emit(space.sums[0], tokens, count, NULL, 0, y + i * PANEL_ROWS, width);
        }
    }
}

static void measure_head_project(const node_run *run, carver *shared, carver *private) {
    (void)shared;
    product_space_carve(run, private);
    carve_head_input(run, private);
}

static void run_head_project(const node_run *run) {
    const size_t heads = (size_t)run->node->head_project.weights.count;
    cpu_for_ranges(run->runner, heads * DIV_UP(run->rows, PRODUCT_TOKENS), 1, project_heads,
                   (void *)run);
}

const node_kind cpu_head_project = {measure_head_project, run_head_project};
