// Writes one input of a product in the form that MODE names, padded with zeros. The norm's divisor
// goes into a factor that the product applies to its sums.
#version 460
#define ARGUMENTS prepare_arguments
#include "common.glsl"
#include "int8.glsl"
#include "tiles.glsl"

const uint QUADS = PADDED_GROUPS * 8, ROUNDS = DIV_UP(QUADS, THREADS);

shared vec2 partial[SUBGROUPS];

void main() {
    const uint item = gl_WorkGroupID.x, token = gl_WorkGroupID.y;
    const uint row = token * gl_NumWorkGroups.x + item;
    const address x = float_address(args.x, token * args.x_stride + item * args.item_stride);
    vec4 quads[ROUNDS];
    float squares = 0, peak = 0;
    UNROLL(i, ROUNDS)
        quads[i] = load_quad(x, 4 * (i * THREADS + THREAD), COLUMNS);
    UNROLL(i, ROUNDS) {
        squares += dot(quads[i], quads[i]);
        if (NORMED)
            quads[i] *= load_quad(args.norm_weight, 4 * (i * THREADS + THREAD), COLUMNS);
        peak = max(peak, largest_magnitude(quads[i]));
    }
    partial[gl_SubgroupID] = vec2(subgroupAdd(squares), subgroupMax(peak));
    barrier();
    squares = 0;
    for (uint i = 0; i < SUBGROUPS; i++) {
        squares += partial[i].x;
        peak = max(peak, partial[i].y);
    }

    // Halves get a power of two that keeps any row well inside their range.
    const int excess = MODE == INPUT_HALF ? max(int(floatBitsToUint(peak) >> 23) - 140, -100) : 0;
    if (THREAD == 0)
        OutFloats(args.factors).at[row] =
            ldexp(NORMED ? inversesqrt(squares / COLUMNS + args.epsilon) : 1, excess);
    const address prepared = args.prepared + uint64_t(row) * (PADDED_GROUPS * MODE * 16);
    UNROLL(i, ROUNDS) {
        const uint quad = i * THREADS + THREAD;
        vec4 summary;
        const uint bytes = MODE == INPUT_INT8 ? quantize_quad(quads[i], summary) : 0;
        if (quad >= QUADS)
            continue;
        if (MODE == INPUT_INT8) {
            OutWords(prepared).at[quad / 8 * 12 + quad % 8] = bytes;
            if (quad % 8 == 0)
                OutFloatQuads(prepared).at[quad / 8 * 3 + 2] = summary;
        } else if (MODE == INPUT_HALF) {
            const vec4 scaled = quads[i] * ldexp(1.0, -excess);
            OutWords(prepared).at[place_of_pair(2 * quad, 16)] = packHalf2x16(scaled.xz);
            OutWords(prepared).at[place_of_pair(2 * quad + 1, 16)] = packHalf2x16(scaled.yw);
        } else {
            OutFloatQuads(prepared).at[quad] = quads[i];
        }
    }
}
