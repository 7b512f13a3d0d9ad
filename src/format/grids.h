/* The code books of the I-quants. An entry holds one level number for each of its weights, the
 * first weight in the lowest bits. A spare entry ends each, for gathers that read 32 bits. */
#pragma once

#include <stdint.h>

/* Eight 2-bit numbers for the magnitudes 8, 25 and 43. */
extern const uint16_t iq2_xxs_grid[256 + 1];
extern const uint16_t iq2_xs_grid[512 + 1];
extern const uint16_t iq2_s_grid[1024 + 1];

/* Four 4-bit numbers n for the magnitudes 4 + 8n, but 62 for n = 7. */
extern const uint16_t iq3_xxs_grid[256 + 1];
/* Four 4-bit numbers n for the magnitudes 1 + 2n. */
extern const uint16_t iq3_s_grid[512 + 1];

/* Eight 2-bit numbers for -1, 0 and 1. IQ1_S and IQ1_M share it. */
extern const uint16_t iq1_grid[2048 + 1];
