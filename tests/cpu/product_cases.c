/* The kernels of a matrix product. */
#include "harness.h"

#include "../unit.h"
#include "base/machine.h"

#include <math.h>

enum { ROWS = PANEL_ROWS - 3 };

static const char *type_name(int variant) {
    return type_traits_of((uint32_t)variant) ? type_traits_of((uint32_t)variant)->name : NULL;
}

typedef struct operands {
    tensor_type type;
    int columns;
    const uint8_t *rows[PANEL_ROWS];
    size_t panel_bytes;
    uint8_t *packed;
    activation_form form;
    float *x, *sums;
    activations input;
    void *scratch;
} operands;

/* With constant input, each row repeats one byte where it can, to reach the largest sums. */
static void push_to_extremes(tensor_type type, uint8_t *row, size_t bytes, int index) {
    static const uint8_t patterns[] = {0x00, 0xff, 0x80, 0x7f};
    const size_t block = (size_t)type_traits_of(type)->block_bytes;
    for (size_t i = 0; block > 4 && type != TYPE_IQ1_M && i < bytes; i++)
        if (i % block >= 4 && (i % block + 4 < block || block < 50))
            row[i] = patterns[index % 4];
}

static void prepare_all(const trial *self, const operands *made) {
    for (int t = 0; t < self->tokens; t++)
        self->kernels->prepare(&made->form, &(norm){0}, made->x + (size_t)t * made->columns,
                               made->columns,
                               (activations){made->input.data + (size_t)t * made->form.block_bytes,
                                             made->input.block_stride});
}

static operands make_operands(trial *self) {
    operands made = {.type = (tensor_type)self->variant};
    made.columns = ROUND_UP(self->size, type_traits_of(made.type)->block_weights);
    const size_t row_bytes = type_size(made.type, (size_t)made.columns);
    uint8_t *source = trial_alloc(self, ROWS * row_bytes);
    type_fill_random(made.type, source, (size_t)ROWS * made.columns, 1, self->seed);
    for (int i = 0; i < ROWS; i++) {
        made.rows[i] = source + i * row_bytes;
        if (self->input == INPUT_CONSTANT)
            push_to_extremes(made.type, source + i * row_bytes, row_bytes, i);
    }
    made.panel_bytes = self->kernels->panel_bytes(made.type, made.columns);
    made.packed = trial_alloc(self, made.panel_bytes);
    self->kernels->pack(made.type, made.rows, made.columns, made.packed);
    made.form = self->kernels->form_of(made.type);
    made.x = trial_floats(self, (size_t)self->tokens * made.columns);
    const size_t stride = (size_t)self->tokens * made.form.block_bytes;
    const size_t bytes =
        stride * DIV_UP(made.columns, BLOCK_COLUMNS) + ACTIVATION_SLACK * made.form.block_bytes;
    made.input = (activations){trial_alloc(self, bytes), stride};
    made.sums =
        trial_alloc(self, (size_t)(self->tokens + ACTIVATION_SLACK) * PANEL_ROWS * sizeof(float));
    made.scratch = trial_alloc(self, MULTIPLY_SCRATCH_BYTES);
    prepare_all(self, &made);
    return made;
}

/* Each activation is off by at most half a step: 1/127 of the largest in its block, or twice that
 * where a block's sums had to be bounded. */
static void check_against_doubles(trial *self, const operands *made) {
    float *weights = trial_alloc(self, (size_t)made->columns * sizeof(float));
    const float *x = made->x + (size_t)(self->tokens - 1) * made->columns;
    float largest = 0;
    for (int i = 0; i < made->columns; i++)
        largest = fmaxf(largest, fabsf(x[i]));
    const double share = made->form.number == NUMBER_F32 ? 1e-5
                         : made->form.bounded            ? 1.02 / 127
                                                         : 0.51 / 127;
    for (int row = 0; row < ROWS; row++) {
        type_decode(made->type, made->rows[row], weights, (size_t)made->columns);
        double exact = 0, bound = 0;
        for (int i = 0; i < made->columns; i++) {
            exact += (double)weights[i] * x[i];
            bound += fabsf(weights[i]) * largest * share;
        }
        const float found = made->sums[(self->tokens - 1) * PANEL_ROWS + row];
        if (!(fabs(found - exact) <= bound))
            fail_msg("%s on %s: row %d is %g, not %g", type_name(self->variant),
                     self->kernels->name, row, found, exact);
    }
}

static void check_lossless(trial *self, const operands *made) {
    float *file = trial_alloc(self, (size_t)made->columns * sizeof(float));
    float *packed = trial_alloc(self, (size_t)made->columns * sizeof(float));
    for (int row = self->tokens % 5; row < ROWS; row += 5) {
        type_decode(made->type, made->rows[row], file, (size_t)made->columns);
        self->kernels->read_row(made->type, (panel){made->packed, made->columns}, row, packed,
                                made->scratch);
        for (int i = 0; i < made->columns; i++)
            if (packed[i] != file[i])
                fail_msg("%s on %s: weight %d of row %d is %a, not %a", type_name(self->variant),
                         self->kernels->name, i, row, packed[i], file[i]);
    }
}

static void check_alone(trial *self, const operands *made) {
    float *alone = trial_alloc(self, (1 + ACTIVATION_SLACK) * PANEL_ROWS * sizeof(float));
    const size_t last = (size_t)self->tokens - 1;
    self->kernels->multiply[made->type](
        (panel){made->packed, made->columns},
        (activations){made->input.data + last * made->form.block_bytes, made->input.block_stride},
        1, alone, made->scratch);
    assert_memory_equal(alone, made->sums + last * PANEL_ROWS, PANEL_ROWS * sizeof(float));
}

static void run_multiply(trial *self) {
    const operands made = make_operands(self);
    /* Timed decoding streams far more weights than the caches hold. */
    const size_t panels = !self->timed ? 1 : self->tokens > 64 ? 8 : (256 << 20) / made.panel_bytes;
    uint8_t *many = pages_alloc(panels * made.panel_bytes, self->timed);
    assert_non_null(many);
    for (size_t i = 0; i < panels; i++)
        memcpy(many + i * made.panel_bytes, made.packed, made.panel_bytes);
    for (timer clock = {0}; trial_repeats(self, &clock);)
        for (size_t i = 0; i < panels; i++)
            self->kernels->multiply[made.type]((panel){many + i * made.panel_bytes, made.columns},
                                               made.input, self->tokens, made.sums, made.scratch);
    pages_free(many, panels * made.panel_bytes);
    check_against_doubles(self, &made);
    check_alone(self, &made);
    check_lossless(self, &made);
    self->result = made.sums;
    self->result_count = (size_t)self->tokens * PANEL_ROWS;
    self->tolerance = made.form.number == NUMBER_BF16 ? 0x1p-7 : 1e-5;
    self->operations = 2.0 * (double)panels * PANEL_ROWS * made.columns * self->tokens;
    self->bytes = (double)(panels * made.panel_bytes);
}

const kernel_case multiply_case = {"multiply", run_multiply,     TYPE_LIMIT, type_name,
                                   {7, 601},   {1, 2, 3, 7, 17}, 2048,       {1, 4, 32, 510}};

/* These two are checked through the products above, since their layouts differ by level. */
static void run_prepare(trial *self) {
    const operands made = make_operands(self);
    for (timer clock = {0}; trial_repeats(self, &clock);)
        prepare_all(self, &made);
    self->operations = (double)self->tokens * made.columns;
    self->bytes = self->operations * sizeof(float);
}

static void run_pack(trial *self) {
    const operands made = make_operands(self);
    for (timer clock = {0}; trial_repeats(self, &clock);)
        self->kernels->pack(made.type, made.rows, made.columns, made.packed);
    self->operations = (double)PANEL_ROWS * made.columns;
    self->bytes = (double)made.panel_bytes;
}

const kernel_case prepare_case = {"prepare", run_prepare, TYPE_LIMIT, type_name,
                                  {0},       {0},         2048,       {32}};
const kernel_case pack_case = {"pack", run_pack, TYPE_LIMIT, type_name, {0}, {0}, 2048, {1}};
