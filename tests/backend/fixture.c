#include "fixture.h"

#include "base/random.h"
#include "unit.h"

#include <math.h>

void fixture_start(fixture *self, uint64_t seed) {
    self->random = seed;
    self->model = graph_create();
    assert_non_null(self->model);
}

void fixture_finish(fixture *self) {
    stoker_error error;
    assert_ok(graph_finish(self->model, &error));
}

void fixture_free(fixture *self) {
    if (self->model)
        graph_free(self->model);
    arena_free(&self->memory);
    self->model = NULL;
}

float *fixture_vector(fixture *self, size_t count, float center, float spread) {
    float *values = ARENA_NEW(&self->memory, float, count);
    assert_non_null(values);
    for (size_t i = 0; i < count; i++)
        values[i] = center + spread * random_signed(&self->random);
    return values;
}

static tensor *tensor_over(fixture *self, const void *data, tensor_type type, int columns, int rows,
                           int count) {
    tensor *made = ARENA_NEW(&self->memory, tensor, 1);
    assert_non_null(made);
    *made = (tensor){.name = "fixture.weight",
                     .type = type,
                     .dims = count > 1 ? 3 : 2,
                     .shape = {columns, rows, count, 1},
                     .row_bytes = type_size(type, columns),
                     .data = data};
    return made;
}

tensor *fixture_tensor(fixture *self, tensor_type type, int columns, int rows, int count,
                       float deviation) {
    const size_t weights = (size_t)columns * rows * count;
    void *data = arena_alloc(&self->memory, type_size(type, weights), 1);
    assert_non_null(data);
    type_fill_random(type, data, weights, deviation, random_next(&self->random));
    return tensor_over(self, data, type, columns, rows, count);
}

matrix fixture_matrix(fixture *self, tensor_type type, int columns, int rows, int count) {
    return matrix_of(fixture_tensor(self, type, columns, rows, count, 1 / sqrtf((float)columns)));
}

/* The epsilon is large, so that leaving it out shows. */
norm fixture_norm(fixture *self, int width) {
    return (norm){.width = width, .epsilon = 0.25F, .weight = fixture_vector(self, width, 1, 0.5F)};
}

/* The base is small, so that even the last pair turns far within a short test. */
rope fixture_rope(fixture *self, int pairs, bool adjacent) {
    float *frequencies = fixture_vector(self, pairs, 0, 0);
    for (int i = 0; i < pairs; i++)
        frequencies[i] = powf(50, (float)-i / (float)pairs);
    return (rope){.pairs = pairs, .adjacent = adjacent, .frequencies = frequencies};
}

value fixture_embed(fixture *self, const float *table, int width) {
    const tensor *source = tensor_over(self, table, TYPE_F32, width, FIXTURE_TOKENS, 1);
    return graph_embed(self->model, (embed_op){.table = matrix_of(source)});
}

value fixture_input(fixture *self, int width) {
    const float *table = fixture_vector(self, (size_t)FIXTURE_TOKENS * width, 0, sqrtf(3));
    return fixture_embed(self, table, width);
}

value fixture_take(fixture *self, value *rest, int width) {
    const value taken = graph_columns(self->model, *rest, 0, width);
    rest->offset += width;
    rest->width -= width;
    return taken;
}
