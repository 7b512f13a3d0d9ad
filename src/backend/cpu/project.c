/* Projections: the norm and rounding of the input, the products, the gate and the residual. */
#include "backend/cpu/product.h"

enum { LEAST_TOKENS = 48, ITEMS_PER_THREAD = 8, BLOCK_PANELS = BLOCK_COLUMNS / PANEL_ROWS };

typedef struct project_job {
    const node_run *run;
    activations inputs[MAX_PROJECT_PARTS];
    int strips;       /* of the result: panels, or blocks if it is handed on rounded */
    int token_stride; /* the items are [run of tokens][strip] */
} project_job;

/* A small matrix also splits its tokens, so that each thread has several items. */
static int choose_token_stride(const node_run *run, int strips) {
    enum { WHOLE_PATCHES = 12 };
    const int threads = run->runner->threads;
    const int wanted = threads > 1 ? DIV_UP(ITEMS_PER_THREAD * threads, strips) : 1;
    const int runs = MAX(MIN(wanted, run->rows / LEAST_TOKENS), DIV_UP(run->rows, PRODUCT_TOKENS));
    return ROUND_UP(DIV_UP(run->rows, runs), WHOLE_PATCHES);
}

static panel_product product_of(const project_job *job, size_t item) {
    const size_t first_token = item / job->strips * job->token_stride;
    return (panel_product){job->run->plan->matrices,
                           0,
                           (int)(item % job->strips),
                           job->inputs[0],
                           first_token,
                           MIN(job->token_stride, job->run->rows - (int)first_token)};
}

static void project_panels(void *context, size_t first, size_t end, int worker) {
    const project_job *job = context;
    const node_run *run = job->run;
    const project_op *op = &run->node->project;
    const row_view residual = view_of(run->runner, op->residual);
    carver area = private_area(run->runner, worker);
    const product_space space = product_space_carve(run, &area);
    for (size_t item = first; item < end; item++) {
        panel_product product = product_of(job, item);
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

/* ---- Handing a gated product on, rounded ----
 *
 * The widest value of a layer is read only by the projection that follows. Rounding each block
 * while it is in the cache saves writing it to memory as floats, and reading it back. */

void cpu_plan_handovers(cpu_runner *self) {
    const graph *model = self->model;
    for (size_t i = 0; i + 1 < model->nodes.count; i++) {
        const node *gate = &model->nodes.items[i], *down = gate + 1;
        self->nodes[i].may_hand_on =
            gate->kind == OP_PROJECT && gate->project.activation.kind != ACTIVATION_NONE &&
            !gate->project.residual.width && gate->width >= BLOCK_COLUMNS &&
            down->kind == OP_PROJECT && down->project.part_count == 1 &&
            !down->project.norm.width && down->project.x.node == (int)i &&
            down->project.x.width == gate->width &&
            !(down->project.residual.width && down->project.residual.node == (int)i) &&
            self->nodes[i + 1].matrices[0].form.number == NUMBER_INT8 &&
            self->nodes[i].last_reader == i + 1;
    }
}

/* Blocks are coarser work than panels, so there must be enough of them. */
static bool hands_on(const node_run *run, const node_plan *gate) {
    const int blocks = DIV_UP(gate->matrices[0].panels, BLOCK_PANELS);
    return gate->may_hand_on &&
           blocks * MAX(run->rows / LEAST_TOKENS, 1) >= ITEMS_PER_THREAD * run->runner->threads;
}

/* The rounded blocks take the place of the result, which is larger. */
static activations handed_on(const node_run *run, const float *result, const node_plan *down) {
    return (activations){(uint8_t *)result, (size_t)run->rows * down->matrices[0].form.block_bytes};
}

static float *carve_block(const node_run *run, carver *area) {
    return CARVE(area, float, run->plan->may_hand_on ? PRODUCT_TOKENS *BLOCK_COLUMNS : 0);
}

static void project_blocks(void *context, size_t first, size_t end, int worker) {
    const project_job *job = context;
    const node_run *run = job->run;
    const activation_form *form = &run->plan[1].matrices[0].form;
    carver area = private_area(run->runner, worker);
    const product_space space = product_space_carve(run, &area);
    float *block = carve_block(run, &area);
    for (size_t item = first; item < end; item++) {
        panel_product product = product_of(job, item);
        activations out = handed_on(run, run->y, run->plan + 1);
        out.data += product.panel * out.block_stride;
        product.panel *= BLOCK_PANELS;
        int columns = 0;
        for (; columns < BLOCK_COLUMNS && product.panel < product.weights->panels;
             product.panel++) {
            const int count = multiply_gated(run->kernels, product, job->inputs[1],
                                             run->node->project.activation, &space);
            run->kernels->emit(space.sums[0], product.tokens, count, NULL, 0, block + columns,
                               BLOCK_COLUMNS);
            columns += count;
        }
        for (int t = 0; t < product.tokens; t++)
            run->kernels->prepare(form, &(norm){0}, block + t * BLOCK_COLUMNS, columns,
                                  activations_from(out, form, product.first_token + t));
    }
}

static void measure_project(const node_run *run, carver *shared, carver *private) {
    activations inputs[MAX_PROJECT_PARTS];
    inputs_carve(run->plan->matrices, run->plan->matrix_count, (size_t)run->rows, inputs, shared);
    product_space_carve(run, private);
    carve_block(run, private);
}

static void run_project(const node_run *run) {
    const project_op *op = &run->node->project;
    const packed_matrix *parts = run->plan->matrices;
    const row_view x = view_of(run->runner, op->x);
    project_job job = {run};
    if (hands_on(run, run->plan - 1)) {
        job.inputs[0] = handed_on(run, x.first, run->plan);
    } else {
        inputs_carve(parts, op->part_count, (size_t)run->rows, job.inputs,
                     &(carver){run->runner->shared});
        inputs_prepare(run, parts, op->part_count, job.inputs, &op->norm, x, (size_t)run->rows);
    }
    for (int i = 0; i < (op->activation.kind == ACTIVATION_NONE ? op->part_count : 1); i++)
        job.strips += parts[i].panels;
    const bool in_blocks = hands_on(run, run->plan);
    job.strips = in_blocks ? DIV_UP(job.strips, BLOCK_PANELS) : job.strips;
    job.token_stride = choose_token_stride(run, job.strips);
    cpu_for_ranges(run->runner, (size_t)job.strips * DIV_UP(run->rows, job.token_stride), 1,
                   in_blocks ? project_blocks : project_panels, &job);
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
