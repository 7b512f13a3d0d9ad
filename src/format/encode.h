/* Rounding weights to a storage type. */
#pragma once

#include "format/tensor_type.h"

/* F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and the K-quants. */
bool type_has_encoder(tensor_type type);

/* `count` is a whole number of blocks. The result is the same on every processor. Returns false if
 * a weight is not finite, or too large for the type. */
bool type_encode(tensor_type type, const float *weights, void *bytes, size_t count);
