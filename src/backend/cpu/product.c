#include "backend/cpu/product.h"

product_space product_space_carve(const node_run *run, carver *area) {
    size_t panel_bytes = 0;
    for (int i = 0; run->plan->stays_in_file && i < run->plan->matrix_count; i++)
        panel_bytes = MAX(panel_bytes, run->plan->matrices[i].panel_bytes);
    product_space space;
    space.unpacked = carve(area, MULTIPLY_SCRATCH_BYTES);
    for (size_t i = 0; i < COUNT_OF(space.sums); i++)
        space.sums[i] = CARVE(area, float, (PRODUCT_TOKENS + ACTIVATION_SLACK) * PANEL_ROWS);
    space.panel = carve(area, panel_bytes);
    return space;
}

activations activations_carve(const activation_form *form, int columns, size_t tokens,
                              carver *area) {
    const size_t stride = tokens * (size_t)form->block_bytes;
    const size_t slack = ACTIVATION_SLACK * (size_t)form->block_bytes;
    return (activations){carve(area, DIV_UP((size_t)columns, BLOCK_COLUMNS) * stride + slack),
                         stride};
}

static bool forms_equal(const activation_form *a, const activation_form *b) {
    return a->number == b->number && a->scale_columns == b->scale_columns && a->group == b->group &&
           a->zero == b->zero && a->split_start == b->split_start && a->bounded == b->bounded &&
           a->has_sums == b->has_sums && a->field_bits == b->field_bits;
}

void inputs_carve(const packed_matrix *matrices, int count, size_t tokens, activations *inputs,
                  carver *area) {
    for (int i = 0; i < count; i++) {
        int same = 0;
        while (!forms_equal(&matrices[same].form, &matrices[i].form) && same < i)
            same++;
        inputs[i] = same < i ? inputs[same]
                             : activations_carve(&matrices[i].form, matrices[i].source->columns,
                                                 tokens, area);
    }
}

bool input_is_own(const activations *inputs, int index) {
    for (int i = 0; i < index; i++)
        if (inputs[i].data == inputs[index].data)
            return false;
    return true;
}

typedef struct prepare_job {
    const cpu_kernels *kernels;
    const packed_matrix *matrices;
    int count;
    const activations *inputs;
    const norm *input_norm;
    row_view x;
} prepare_job;

static void prepare_rows(void *context, size_t first, size_t end, int worker) {
    (void)worker;
    const prepare_job *job = context;
    for (size_t row = first; row < end; row++)
        for (int i = 0; i < job->count; i++) {
            const packed_matrix *weights = &job->matrices[i];
            if (input_is_own(job->inputs, i))
                job->kernels->prepare(&weights->form, job->input_norm, view_row(job->x, row),
                                      weights->source->columns,
                                      activations_from(job->inputs[i], &weights->form, row));
        }
}

void inputs_prepare(const node_run *run, const packed_matrix *matrices, int count,
                    const activations *inputs, const norm *input_norm, row_view x, size_t tokens) {
    prepare_job job = {run->kernels, matrices, count, inputs, input_norm, x};
    cpu_for_ranges(run->runner, tokens, least_items(4 * (size_t)matrices->source->columns),
                   prepare_rows, &job);
}

int multiply_panel(const cpu_kernels *kernels, panel_product product, const product_space *space,
                   int slot) {
    const packed_matrix *weights = product.weights;
    const matrix *source = weights->source;
    const size_t in_stack = (size_t)product.index * weights->panels + product.panel;
    panel packed = {space->panel, source->columns};
    if (weights->data)
        packed.data = weights->data + in_stack * weights->panel_bytes;
    else
        cpu_pack_panel(kernels, weights, in_stack, space->panel);
    float *sums = space->sums[slot];
    kernels->multiply[source->source->type](
        packed, activations_from(product.x, &weights->form, product.first_token), product.tokens,
        sums, space->unpacked);

    const int first_row = product.panel * PANEL_ROWS;
    const int rows = MIN(source->rows - first_row, PANEL_ROWS);
    const float scale = source->scales ? source->scales[product.index] : 1;
    const float *bias =
        source->bias ? source->bias + (size_t)product.index * source->rows + first_row : NULL;
    for (int t = 0; (bias || scale != 1) && t < product.tokens; t++, sums += PANEL_ROWS)
        kernels->combine(sums, scale, bias, 1, sums, (size_t)rows);
    return rows;
}

int multiply_gated(const cpu_kernels *kernels, panel_product product, activations up_x,
                   activation form, const product_space *space) {
    multiply_panel(kernels, product, space, 0);
    product.weights++;
    product.x = up_x;
    const int rows = multiply_panel(kernels, product, space, 1);
    kernels->activate(form, space->sums[0], space->sums[1], space->sums[0],
                      (size_t)product.tokens * PANEL_ROWS);
    return rows;
}
