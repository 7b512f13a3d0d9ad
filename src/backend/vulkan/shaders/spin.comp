// Keeps one core's arithmetic busy, so that timing many workgroups against one counts the cores.
#version 460
#define ARGUMENTS spin_arguments
#include "common.glsl"

void main() {
    vec4 values = vec4(0, 1, 2, 3) + float(THREAD);
    for (uint round = 0; round < args.rounds; round++)
        UNROLL(i, 16)
            values = fma(values, values, vec4(args.addend));
    if (dot(values, vec4(1)) < -1) // never
        OutFloatQuads(args.nowhere).at[0] = values;
}
