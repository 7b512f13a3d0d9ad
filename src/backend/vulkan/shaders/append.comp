// Writes new keys and values to the cache, for sequences with more than one row in the step.
#version 460
#define ARGUMENTS attention_arguments
#include "common.glsl"
#include "tiles.glsl"
#include "heads.glsl"

void main() {
    const uint sequence = gl_WorkGroupID.z, head = gl_WorkGroupID.y / 2;
    const uint token = (gl_WorkGroupID.x * THREADS + THREAD) / CLUSTER;
    const sequence_info info = Sequences(args.sequences).at[sequence];
    if (token >= info.row_count)
        return;
    if (gl_WorkGroupID.y % 2 == 0)
        append_key(sequence, info.first_row + token, head, info.position + token);
    else
        append_value(sequence, info.first_row + token, head, info.position + token);
}
