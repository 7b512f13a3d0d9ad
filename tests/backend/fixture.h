/* Seeded random weights for graphs that tests build in memory. */
#pragma once

#include "graph/graph.h"

enum { FIXTURE_TOKENS = 211 };

/* A zeroed fixture is ready for fixture_start. */
typedef struct fixture {
    arena memory;
    uint64_t random;
    graph *model;
} fixture;

void fixture_start(fixture *self, uint64_t seed);
void fixture_finish(fixture *self);
void fixture_free(fixture *self);

/* Uniform, within `spread` of `center`. */
float *fixture_vector(fixture *self, size_t count, float center, float spread);
tensor *fixture_tensor(fixture *self, tensor_type type, int columns, int rows, int count,
                       float deviation);
/* Weights whose products have the size of their inputs. */
matrix fixture_matrix(fixture *self, tensor_type type, int columns, int rows, int count);
norm fixture_norm(fixture *self, int width);
rope fixture_rope(fixture *self, int pairs, bool adjacent);

/* Embeds each token as a row of `table`, which is [FIXTURE_TOKENS][width]. */
value fixture_embed(fixture *self, const float *table, int width);
/* Random rows with a deviation of 1. */
value fixture_input(fixture *self, int width);
/* Takes the first `width` columns off `rest`. */
value fixture_take(fixture *self, value *rest, int width);
