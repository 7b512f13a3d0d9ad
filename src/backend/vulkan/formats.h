/* How weights lie on the GPU. Nothing is rounded on the way.
 *
 * A tile holds TILE_ROWS rows. Each row is cut into groups of GROUP_WEIGHTS, and each group into
 * pieces of 16, 8, 4, 2 and 1 bytes. Like pieces form a plane, ordered by group and then by row, so
 * a lane reads its group with a few aligned loads and its neighbours read the bytes next to them.
 */
#pragma once

#include "backend/vulkan/kernel.h"
#include "format/tensor_type.h"

size_t tile_bytes(tensor_type type, int columns);

/* Sets the constants that weights.glsl needs. */
void format_describe(tensor_type type, int columns, kernel *key);
/* The registers that a lane needs for one group. */
int format_group_words(tensor_type type);

/* Writes one row of a tile that began as zeros. Returns a bound on its weights' magnitudes. */
float format_pack_row(tensor_type type, int columns, const uint8_t *source, int row, uint8_t *tile);

/* The table that the type's decoder looks codes up in; most have none. */
size_t codebook_bytes(tensor_type type);
void codebook_write(tensor_type type, uint8_t *table);
