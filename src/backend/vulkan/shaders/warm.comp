// Draws weights into the GPU's cache, beside a kernel that leaves memory idle.
#version 460
#define ARGUMENTS warm_arguments
#include "common.glsl"

void main() {
    uint bits = 0;
    for (uint line = gl_WorkGroupID.x * THREADS + THREAD; line < args.lines;
         line += gl_NumWorkGroups.x * THREADS)
        bits |= Words(args.start).at[line * (WARMED_BYTES / 4)];
    if ((bits & args.zero) != 0) // never
        OutWords(args.start).at[0] = bits;
}
