// Products with TOKEN_TILES inputs, which are bound by the reading of weights. A workgroup takes
// ROW_TILES tiles of rows. Eight neighbouring lanes take one group of each of a tile's rows, and
// norm and quantize that group of the input between them, so no pass has to come first and no
// barrier interrupts the reading.
#version 460
#define ARGUMENTS matvec_arguments
#include "common.glsl"
#include "int8.glsl"
#include "routing.glsl"
#include "weights.glsl"

const uint TOKENS = TOKEN_TILES, ROWS = ROW_TILES * TILE_ROWS;
// On the way down, a token's experts count as one matrix with their columns side by side.
const bool SUMS_EXPERTS = MODE == PRODUCT_EXPERTS_DOWN;
const uint UNITS = GROUPS * (SUMS_EXPERTS ? USED : 1), SLICES = THREADS / TILE_ROWS;
const uint ROUNDS = DIV_UP(UNITS, SLICES);

shared float partial[SUBGROUPS * TOKENS * ROWS], partial_squares[SUBGROUPS * TOKENS];

uint first_token, stacked; // the latter is the matrix's number in its stack
Group groups[2 * ROW_TILES];
vec4 quads[2 * TOKENS], weightings[2];
float sums[TOKENS * ROW_TILES], squares[TOKENS];

uint token_at(uint index) {
    return TOKENS > 1 ? min(first_token + index, args.tokens - 1) : first_token;
}

uint unit_at(uint round) {
    const uint unit = round * SLICES + THREAD / TILE_ROWS;
    return UNITS % SLICES == 0 ? unit : min(unit, UNITS - 1);
}

void fetch(uint round, uint side) {
    const uint unit = unit_at(round), row = LANE % TILE_ROWS;
    const uint index = SUMS_EXPERTS ? unit % GROUPS : unit;
    const uint slot = first_token * USED + unit / GROUPS;
    expert_choice choice = expert_choice(stacked, 1);
    if (SUMS_EXPERTS)
        choice = Choices(args.choices).at[slot];
    const address first_tile =
        tile_address(choice.expert * DIV_UP(args.rows, TILE_ROWS) + gl_WorkGroupID.x * ROW_TILES);
    UNROLL(i, ROW_TILES)
        groups[side * ROW_TILES + i] = fetch_group(first_tile + i * TILE_BYTES, row, index);
    if (PREPARED)
        return;

    const uint column = index * GROUP_WEIGHTS + 4 * row;
    const uint width = COLUMNS % GROUP_WEIGHTS == 0 ? ~0u : COLUMNS;
    UNROLL(i, TOKENS) {
        const uint start = (SUMS_EXPERTS ? slot : token_at(i)) * args.x_stride +
                           (MODE == PRODUCT_HEADS ? stacked * args.item_stride : 0);
        quads[side * TOKENS + i] = load_quad(float_address(args.x, start), column, width);
    }
    weightings[side] = NORMED ? load_quad(args.norm_weight, column, width) : vec4(choice.weight);
    if (SUMS_EXPERTS && args.affine != 0)
        weightings[side] *= FloatPairs(args.affine).at[choice.expert * args.rows].x;
}

vec4 weighted_quad(uint token, bool counts) {
    const vec4 quad = counts ? quads[token] : vec4(0);
    squares[token] += dot(quad, quad);
    return quad * weightings[0];
}

uint neighbour(uint index) {
    return LANE - LANE % TILE_ROWS + index;
}

void multiply(uint round) {
    const bool counts = UNITS % SLICES == 0 || round * SLICES + THREAD / TILE_ROWS < UNITS;
    vec4 scales[ROW_TILES];
    UNROLL(i, ROW_TILES)
        scales[i] = group_scales(groups[i]);
#ifdef DOT
    UNROLL(i, ROW_TILES)
        if (ZERO > 0)
            scales[i].zw = float(ZERO) * scales[i].xy;
    UNROLL(token, TOKENS) {
        uint words[8];
        vec4 summary;
        if (PREPARED) {
            const uint first = (token_at(token) * PADDED_GROUPS + unit_at(round)) * INPUT_INT8;
            const uvec4 low = Vectors(args.x).at[first], high = Vectors(args.x).at[first + 1];
            UNROLL(i, 8)
                words[i] = i < 4 ? low[i % 4] : high[i % 4];
            summary = counts ? FloatQuads(args.x).at[first + 2] : vec4(0);
        } else {
            const uint own = quantize_quad(weighted_quad(token, counts), summary);
            UNROLL(i, 8)
                words[i] = subgroupShuffle(own, neighbour(i));
        }
        UNROLL(tile, ROW_TILES) {
            ivec2 dots = ivec2(0);
            UNROLL(i, 8)
                dots[HALF_GROUPS ? i / 4 : 0] +=
                    dotPacked4x8EXT(int(group_codes(groups[tile], i)), int(words[i]));
            sums[token * ROW_TILES + tile] =
                add_group(sums[token * ROW_TILES + tile], dots, scales[tile], summary,
                          HAS_OFFSET || ZERO > 0);
        }
    }
#else
    vec4 own[TOKENS];
    UNROLL(token, TOKENS)
        own[token] = weighted_quad(token, counts);
    UNROLL(i, 8) {
        vec4 weights[ROW_TILES];
        UNROLL(tile, ROW_TILES)
            weights[tile] = group_floats(groups[tile], scales[tile], i);
        UNROLL(token, TOKENS) {
            const vec4 quad = subgroupShuffle(own[token], neighbour(i));
            UNROLL(tile, ROW_TILES)
                sums[token * ROW_TILES + tile] += dot(weights[tile], quad);
        }
    }
#endif
}

void gather_sums() {
    UNROLL(i, TOKENS * ROW_TILES) {
        float sum = sums[i];
        UNROLL(bit, 4)
            if ((TILE_ROWS << bit) < SUBGROUP)
                sum += subgroupShuffleXor(sum, TILE_ROWS << bit);
        if (LANE < TILE_ROWS)
            partial[gl_SubgroupID * TOKENS * ROWS + i * TILE_ROWS + LANE] = sum;
    }
    if (NORMED)
        UNROLL(i, TOKENS)
            partial_squares[gl_SubgroupID * TOKENS + i] = subgroupAdd(squares[i]);
    barrier();
}

float finished_sum(uint token, uint row) {
    float sum = 0, all_squares = 0;
    UNROLL(i, SUBGROUPS)
        sum += partial[i * TOKENS * ROWS + THREAD];
    if (NORMED) {
        UNROLL(i, SUBGROUPS)
            all_squares += partial_squares[i * TOKENS + THREAD / ROWS];
        sum *= inversesqrt(all_squares / COLUMNS + args.epsilon);
    }
    if (PREPARED)
        sum *= Floats(args.factors).at[token];
    if (args.affine == 0)
        return sum;
    if (!SUMS_EXPERTS) {
        const vec2 affine = FloatPairs(args.affine).at[stacked * args.rows + row];
        return sum * affine.x + affine.y;
    }
    for (uint i = 0; i < USED; i++) {
        const expert_choice choice = Choices(args.choices).at[token * USED + i];
        sum += choice.weight * FloatPairs(args.affine).at[choice.expert * args.rows + row].y;
    }
    return sum;
}

void main() {
    const uint item = gl_WorkGroupID.z; // a head, or a place among the chosen experts
    first_token = gl_WorkGroupID.y * TOKENS;
    stacked = MODE == PRODUCT_HEADS ? item : 0;
    Floats logits = Floats(float_address(args.logits, first_token * args.item_stride));
    if (MODE == PRODUCT_EXPERTS_UP) {
        route(logits, args.choice_bias);
        stacked = chosen[item].expert;
    }
    fetch(0, 0);
    if (MODE == PRODUCT_EXPERTS_UP && args.choices != 0 &&
        gl_WorkGroupID.x + item + gl_SubgroupID == 0)
        write_choices(logits, args.choices, first_token, args.route_scale);
    load_levels();

    // Each of the first threads will finish one result.
    const uint token = first_token + THREAD / ROWS, row = gl_WorkGroupID.x * ROWS + THREAD % ROWS;
    const bool finishes = THREAD < TOKENS * ROWS && token < args.tokens && row < args.rows;
    const uint column = ACTIVATION == GATE_NONE ? row : row / 2;
    const float residual = finishes && args.residual != 0
                               ? Floats(args.residual).at[token * args.residual_stride + column]
                               : 0;

    UNROLL(i, TOKENS * ROW_TILES)
        sums[i] = 0;
    UNROLL(i, TOKENS)
        squares[i] = 0;
    for (uint round = 0; round + 1 < ROUNDS; round++) {
        if (PREFETCH)
            fetch(round + 1, 1);
        multiply(round);
        if (PREFETCH) {
            UNROLL(i, ROW_TILES)
                groups[i] = groups[ROW_TILES + i];
            UNROLL(i, TOKENS)
                quads[i] = quads[TOKENS + i];
            weightings[0] = weightings[1];
        } else {
            fetch(round + 1, 0);
        }
    }
    multiply(ROUNDS - 1);
    gather_sums();

    float result = finishes ? finished_sum(token, row) : 0;
    if (ACTIVATION != GATE_NONE) // gate and up rows alternate
        result = apply_gate(result, subgroupShuffleXor(result, 1), args.limit);
    if (finishes && (ACTIVATION == GATE_NONE || row % 2 == 0))
        OutFloats(args.result)
            .at[token * args.result_stride + item * args.result_item_stride + column] =
            result + residual;
}
