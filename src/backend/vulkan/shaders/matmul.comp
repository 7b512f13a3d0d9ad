// Products with many inputs. A workgroup passes TOKEN_TILES tiles of prepared inputs through shared
// memory, DEPTH steps at a time. Each subgroup decodes ROW_TILES tiles of weights of its own
// straight into registers.
#version 460
#define ARGUMENTS matmul_arguments
#include "common.glsl"
#include "int8.glsl"
#include "tiles.glsl"
#include "weights.glsl"

#if defined(DOT) || defined(INT8)
const uint GROUP_VECTORS = INPUT_INT8, STEP_GROUPS = 1;
#elif defined(MATRIX)
const uint GROUP_VECTORS = INPUT_HALF, STEP_GROUPS = SHARES; // a whole group for each share
#else
const uint GROUP_VECTORS = INPUT_FLOAT, STEP_GROUPS = 1;
#endif

const bool ROUTED = MODE >= PRODUCT_EXPERTS_UP;
const uint TOKENS = TOKEN_TILES * TILE_M, ROWS = ROW_TILES * TILE_N; // the latter for a subgroup
const uint HELD = ROW_TILES * LANE_ROWS;
const uint STAGES = DIV_UP(GROUPS, STEP_GROUPS *DEPTH);
const uint STAGE_VECTORS = DEPTH * STEP_GROUPS * GROUP_VECTORS;
const uint STRIDE = STAGE_VECTORS | 1; // odd strides spread over the banks
const uint FETCHES = DIV_UP(TOKENS * STAGE_VECTORS, THREADS);
const uint RESULT_STRIDE = ROWS / 4 | 1;

SOURCE(Batches, expert_batch, 16);

// Inputs, and at the end sums on their way out.
shared uvec4 staged[MAX(BUFFERS * TOKENS * STRIDE, SUBGROUPS *TILE_M *RESULT_STRIDE)];

expert_batch batch; // without experts, a run of tokens and the number of their head
uint first_row;
address tiles[HELD];
uint sources[FETCHES];
uvec4 fetched[FETCHES];
Group groups[HELD], next_groups[HELD];
SumTile sums[TOKEN_TILES * ROW_TILES];

// The number of a token, or of a choice of an expert.
uint entry_at(uint index) {
    return ROUTED ? Words(args.order).at[batch.first + min(index, batch.count - 1)]
                  : batch.first + index;
}

uint input_of(uint entry) {
    return MODE == PRODUCT_EXPERTS_UP ? entry / MAX(USED, 1)
           : MODE == PRODUCT_HEADS    ? entry * gl_NumWorkGroups.z + batch.expert
                                      : entry;
}

bool is_fetched(uint index) {
    return TOKENS * STAGE_VECTORS % THREADS == 0 ||
           index * THREADS + THREAD < TOKENS * STAGE_VECTORS;
}

void fetch_inputs(uint stage) {
    Vectors inputs = Vectors(args.prepared + stage * STAGE_VECTORS * 16);
    UNROLL(i, FETCHES)
        if (is_fetched(i))
            fetched[i] = inputs.at[sources[i]];
}

void stage_inputs(uint side) {
    UNROLL(i, FETCHES)
        if (is_fetched(i)) {
            const uint vector = i * THREADS + THREAD;
            staged[(side * TOKENS + vector / STAGE_VECTORS) * STRIDE + vector % STAGE_VECTORS] =
                fetched[i];
        }
}

// Past the last group, inputs are zero.
void fetch_weights(uint step) {
    const uint index = min(step * STEP_GROUPS + LANE % STEP_GROUPS, GROUPS - 1);
    UNROLL(i, HELD)
        next_groups[i] = fetch_group(tiles[i], lane_row(i) % TILE_ROWS, index);
}

// Each form multiplies `groups` by the inputs from vector `first` on.
#if defined(MATRIX) && !defined(INT8)
void multiply(uint first) {
    f16vec4 scales[HELD];
    UNROLL(i, HELD)
        scales[i] = f16vec4(group_scales(groups[i]) * args.gain);
    UNROLL(part, 16 / LANE_WORDS) {
        RowTile weights[ROW_TILES];
        UNROLL(tile, ROW_TILES) {
            UNROLL(row, LANE_ROWS)
                UNROLL(i, LANE_WORDS) {
                    const uint held = tile * LANE_ROWS + row, pair = part * LANE_WORDS + i;
                    operand_words[row * LANE_WORDS + i] =
                        group_halves(groups[held], scales[held], args.gain, pair / 2)[pair % 2];
                }
            weights[tile] = tile_of_operand_words();
        }
        UNROLL(t, TOKEN_TILES) {
            InputTile inputs;
            coopMatLoad(inputs, staged, first + t * TILE_M * STRIDE + part * STEP_VECTORS, STRIDE,
                        ROW_MAJOR);
            UNROLL(tile, ROW_TILES)
                sums[t * ROW_TILES + tile] =
                    coopMatMulAdd(inputs, weights[tile], sums[t * ROW_TILES + tile]);
        }
    }
}
#elif defined(MATRIX)
// A tile is one group deep. Where its halves have scales of their own, each half is multiplied with
// the other zeroed.
RowTile weight_tile(uint tile, uint part) {
    UNROLL(row, LANE_ROWS)
        UNROLL(i, LANE_WORDS) {
            uint word = 0;
            UNROLL(share, SHARES)
                if (share == SHARE && (!HALF_GROUPS || (i * SHARES + share) / 4 == part))
                    word = centred_codes(groups[tile * LANE_ROWS + row], i * SHARES + share);
            operand_words[row * LANE_WORDS + i] = word;
        }
    return tile_of_operand_words();
}

void multiply(uint first) {
    const uint parts = HALF_GROUPS ? 2 : 1;
    vec4 scales[HELD];
    UNROLL(i, HELD)
        scales[i] = group_scales(groups[i]);
    RowTile weights[2 * ROW_TILES];
    UNROLL(tile, ROW_TILES)
        UNROLL(part, parts)
            weights[2 * tile + part] = weight_tile(tile, part);
    UNROLL(t, TOKEN_TILES) {
        InputTile inputs;
        coopMatLoad(inputs, staged, first + t * TILE_M * STRIDE, STRIDE, ROW_MAJOR);
        UNROLL(tile, ROW_TILES) {
            TileOf(int) dots[2] = {TileOf(int)(0), TileOf(int)(0)};
            UNROLL(part, parts)
                dots[part] = coopMatMulAdd(inputs, weights[2 * tile + part], dots[part]);
            UNROLL(cell, CELLS) {
                vec4 own = scales[tile * LANE_ROWS];
                if (!DIRECT || SHARES > 1) // otherwise a lane's sums are all of its own row
                    UNROLL(row, LANE_ROWS) {
                        const uint holder = cell_row(cell) * SHARES;
                        const vec4 found =
                            subgroupShuffle(scales[tile * LANE_ROWS + row], holder % SUBGROUP);
                        own = holder / SUBGROUP == row ? found : own;
                    }
                const vec4 summary =
                    uintBitsToFloat(staged[first + (t * TILE_M + cell_input(cell)) * STRIDE + 2]);
                sums[t * ROW_TILES + tile][cell] =
                    add_group(sums[t * ROW_TILES + tile][cell], ivec2(dots[0][cell], dots[1][cell]),
                              own, summary, HAS_OFFSET);
            }
        }
    }
}
#elif defined(DOT)
void multiply(uint first) {
    vec4 scales[HELD];
    int words[HELD * 8];
    UNROLL(tile, HELD) {
        scales[tile] = group_scales(groups[tile]);
        UNROLL(i, 8)
            words[tile * 8 + i] = int(centred_codes(groups[tile], i));
    }
    UNROLL(token, TOKENS) {
        const uint at = first + token * STRIDE;
        const ivec4 low = ivec4(staged[at]), high = ivec4(staged[at + 1]);
        const vec4 summary = uintBitsToFloat(staged[at + 2]);
        UNROLL(tile, HELD) {
            ivec2 dots = ivec2(0);
            UNROLL(i, 8)
                dots[HALF_GROUPS ? i / 4 : 0] +=
                    dotPacked4x8EXT(words[tile * 8 + i], i < 4 ? low[i % 4] : high[i % 4]);
            const uint sum = token / 4 * ROW_TILES + tile;
            sums[sum][token % 4] =
                add_group(sums[sum][token % 4], dots, scales[tile], summary, HAS_OFFSET);
        }
    }
}
#else
void multiply(uint first) {
    vec4 scales[HELD], weights[HELD];
    UNROLL(tile, HELD)
        scales[tile] = group_scales(groups[tile]);
    UNROLL(i, 8) {
        UNROLL(tile, HELD)
            weights[tile] = group_floats(groups[tile], scales[tile], i);
        UNROLL(token, TOKENS) {
            const vec4 quad = uintBitsToFloat(staged[first + token * STRIDE + i]);
            UNROLL(tile, HELD)
                UNROLL(j, 4)
                    sums[token / 4 * ROW_TILES + tile][token % 4] += weights[tile][j] * quad[j];
        }
    }
}
#endif

vec4 scaled_quad(vec4 quad, uint entry, uint row) {
    quad *= Floats(args.factors).at[input_of(entry)] / args.gain;
    if (args.affine != 0)
        UNROLL(i, 4) {
            const vec2 affine =
                FloatPairs(args.affine).at[batch.expert * args.rows + min(row + i, args.rows - 1)];
            quad[i] = quad[i] * affine.x + affine.y;
        }
    if (ACTIVATION != GATE_NONE) // gate and up rows alternate
        quad.xy =
            vec2(apply_gate(quad.x, quad.y, args.limit), apply_gate(quad.z, quad.w, args.limit));
    if (args.residual == 0)
        return quad;
    const address residual = float_address(args.residual, entry * args.residual_stride);
    if (ACTIVATION == GATE_NONE)
        return quad + load_quad(residual, row, args.rows);
    UNROLL(i, 2)
        quad[i] += Floats(residual).at[min(row / 2 + i, args.rows / 2 - 1)];
    return quad;
}

void store_result(vec4 quad, uint entry, uint row) {
    const address result = float_address(
        args.result, entry * args.result_stride + gl_WorkGroupID.z * args.result_item_stride);
    if (ACTIVATION == GATE_NONE)
        store_quad(result, row, args.rows, quad);
    else if (!ALIGNED)
        UNROLL(i, 2) {
            if (row + 2 * i < args.rows)
                OutFloats(result).at[row / 2 + i] = quad[i];
        }
    else if (row < args.rows)
        OutFloatPairs(result).at[row / 4] = quad.xy;
}

// Sums pass through shared memory, so that each lane gets four neighbouring rows of one input.
void finish(uint token_tile) {
    const uint first = gl_SubgroupID * TILE_M * RESULT_STRIDE;
    subgroupBarrier();
    UNROLL(tile, ROW_TILES) {
#ifdef MATRIX
        coopMatStore(sums[token_tile * ROW_TILES + tile], staged, first + tile * TILE_N / 4,
                     RESULT_STRIDE, ROW_MAJOR);
#else
        UNROLL(i, 4)
            staged[first + i * RESULT_STRIDE + (tile * TILE_N + LANE) / 4][LANE % 4] =
                floatBitsToUint(sums[token_tile * ROW_TILES + tile][i]);
#endif
    }
    subgroupBarrier();
    const uint QUADS = MAX(TILE_M * ROWS / 4 / SUBGROUP, 1), ROW_QUADS = MAX(ROWS / 4, 1);
    vec4 quads[QUADS];
    uint entries[QUADS];
    UNROLL(i, QUADS) {
        const uint token = (i * SUBGROUP + LANE) / ROW_QUADS,
                   quad = (i * SUBGROUP + LANE) % ROW_QUADS;
        entries[i] = entry_at(min(token_tile * TILE_M + token, batch.count - 1));
        quads[i] = scaled_quad(uintBitsToFloat(staged[first + token * RESULT_STRIDE + quad]),
                               entries[i], first_row + 4 * quad);
    }
    UNROLL(i, QUADS)
        if (token_tile * TILE_M + (i * SUBGROUP + LANE) / ROW_QUADS < batch.count)
            store_result(quads[i], entries[i], first_row + (i * SUBGROUP + LANE) % ROW_QUADS * 4);
}

void main() {
    const uint first_token = gl_WorkGroupID.x * TOKENS;
    // Debian 12's glslc writes invalid code for a ?: between a buffer's struct and a local one.
    if (ROUTED)
        batch = Batches(args.batches).at[gl_WorkGroupID.x];
    else
        batch =
            expert_batch(gl_WorkGroupID.z, first_token, min(args.tokens - first_token, TOKENS), 0);
    if (batch.count == 0)
        return;
    load_levels();
#ifdef INT8
    find_cells();
#endif
    const uint tile_count = DIV_UP(args.rows, TILE_ROWS);
    first_row = (gl_WorkGroupID.y * SUBGROUPS + gl_SubgroupID) * ROWS;
    UNROLL(i, HELD)
        tiles[i] = tile_address(batch.expert * tile_count +
                                min((first_row + lane_row(i)) / TILE_ROWS, tile_count - 1));
    UNROLL(i, FETCHES) {
        const uint vector = i * THREADS + THREAD;
        sources[i] = input_of(entry_at(min(vector / STAGE_VECTORS, batch.count - 1))) *
                         PADDED_GROUPS * GROUP_VECTORS +
                     vector % STAGE_VECTORS;
    }
    SumTile zero = SumTile(0);
#if defined(MATRIX) && !defined(INT8)
    // Mesa 26.1 keeps sums that start as a constant twice, once whole and once in pieces.
    zero = coopMatMulAdd(InputTile(0), RowTile(0), zero);
#endif
    UNROLL(i, TOKEN_TILES * ROW_TILES)
        sums[i] = zero;

    fetch_inputs(0);
    fetch_weights(0);
    // One loop, since Intel's compiler copies the sums at each level of nesting.
    [[dont_unroll]] for (uint step = 0; step < STAGES * DEPTH; step++) {
        const uint stage = step / DEPTH, side = stage % BUFFERS;
        if (step % DEPTH == 0) {
            if (BUFFERS == 1)
                barrier();
            stage_inputs(side);
            barrier();
            fetch_inputs(min(stage + 1, STAGES - 1));
        }
        UNROLL(i, HELD)
            groups[i] = next_groups[i];
        if (PREFETCH)
            fetch_weights(step + 1);
        multiply(side * TOKENS * STRIDE + step % DEPTH * STEP_GROUPS * GROUP_VECTORS);
        if (!PREFETCH)
            fetch_weights(step + 1);
    }
    barrier();
    UNROLL(i, TOKEN_TILES)
        finish(i);
}
