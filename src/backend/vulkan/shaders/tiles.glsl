// Tiles of a product: TILE_M inputs, which all lanes read from shared memory, by TILE_N rows of
// weights, keys or values, which lanes bring in registers. SHARES neighbouring lanes hold a row
// between them, and take turns at its pairs of columns.
//
// That is how Intel's and NVIDIA's matrix units hold their second operand, so there (DIRECT) a lane
// fills its part of the operand in place. Vulkan promises no layout: DIRECT is used only where the
// check of the kernels passes, and elsewhere operands pass through shared memory.

const uint LANE_ROWS = MAX(TILE_N * SHARES / SUBGROUP, 1); // of one tile
#define SHARE (LANE % SHARES)

uint lane_row(uint index) {
    return (index / LANE_ROWS * TILE_N) + (LANE + index % LANE_ROWS * SUBGROUP) / SHARES % TILE_N;
}

// Lanes read `run` pairs at a time, which permutes the columns; inputs are permuted to match. This
// gives the place in the product of a pair in memory.
uint place_of_pair(uint pair, uint run) {
    return (pair / (run * SHARES) * run + pair % run) * SHARES + pair / run % SHARES;
}

uint pair_at_place(uint place, uint run) {
    return (place / (run * SHARES) * SHARES + place % SHARES) * run + place / SHARES % run;
}

#ifdef MATRIX
#ifdef INT8
#define ELEMENT int8_t
const uint WORD_ELEMENTS = 4;
#else
#define ELEMENT float16_t
const uint WORD_ELEMENTS = 2;
#endif

#define InputTile coopmat<ELEMENT, gl_ScopeSubgroup, TILE_M, TILE_K, gl_MatrixUseA>
#define RowTile coopmat<ELEMENT, gl_ScopeSubgroup, TILE_K, TILE_N, gl_MatrixUseB>
#define TileOf(type) coopmat<type, gl_ScopeSubgroup, TILE_M, TILE_N, gl_MatrixUseAccumulator>
#define SumTile TileOf(float)
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor

const uint CELLS = TILE_M * TILE_N / SUBGROUP;
const uint STEP_VECTORS = MAX(TILE_K / WORD_ELEMENTS / 4, 1);
const uint LANE_WORDS = MAX(TILE_K / WORD_ELEMENTS / SHARES, 1);

uint operand_words[LANE_ROWS * LANE_WORDS];
shared uvec4 operands[DIRECT ? 1 : SUBGROUPS * TILE_N * STEP_VECTORS];

RowTile tile_of_operand_words() {
    RowTile tile;
    if (DIRECT) {
        UNROLL(i, LANE_WORDS * WORD_ELEMENTS)
            if (i < tile.length()) {
#ifdef INT8
                tile[i] = unpack8(int(operand_words[i / 4]))[i % 4];
#else
                tile[i] = unpackFloat2x16(operand_words[i / 2])[i % 2];
#endif
            }
        return tile;
    }
    const uint first = gl_SubgroupID * TILE_N * STEP_VECTORS;
    subgroupBarrier();
    UNROLL(row, LANE_ROWS)
        UNROLL(i, LANE_WORDS) {
            const uint place = i * SHARES + SHARE;
            operands[first + lane_row(row) * STEP_VECTORS + place / 4][place % 4] =
                operand_words[row * LANE_WORDS + i];
        }
    subgroupBarrier();
    coopMatLoad(tile, operands, first, STEP_VECTORS, gl_CooperativeMatrixLayoutColumnMajor);
    return tile;
}

shared uint cell_numbers[TILE_M * TILE_N];
TileOf(float) cells;

// Finds out which sums of a tile this lane holds. Once, by all threads.
void find_cells() {
    for (uint i = THREAD; i < TILE_M * TILE_N; i += THREADS)
        cell_numbers[i] = floatBitsToUint(float(i));
    barrier();
    coopMatLoad(cells, cell_numbers, 0, TILE_N, ROW_MAJOR);
}

#define cell_input(cell) (uint(cells[cell]) / TILE_N % TILE_M)
#define cell_row(cell) (uint(cells[cell]) % TILE_N)
#else
// Without matrix units a tile has four inputs, and a row for each lane.
#define SumTile vec4
const uint CELLS = 4;

void find_cells() {}

#define cell_input(cell) (cell)
#define cell_row(cell) LANE
#endif
