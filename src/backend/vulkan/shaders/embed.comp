// A row of the table for each token; a thread decodes one group.
#version 460
#define ARGUMENTS embed_arguments
#include "common.glsl"
#include "weights.glsl"

void main() {
    load_levels();
    const uint token = gl_WorkGroupID.y, index = gl_WorkGroupID.x * THREADS + THREAD;
    const uint row = Words(args.tokens).at[token] - args.first_token;
    if (index >= GROUPS || row >= args.token_count)
        return;
    const Group group = fetch_group(tile_address(row / TILE_ROWS), row % TILE_ROWS, index);
    const vec4 scales = group_scales(group);
    UNROLL(i, 8)
        store_quad(float_address(args.result, token * COLUMNS), index * GROUP_WEIGHTS + 4 * i,
                   COLUMNS, group_floats(group, scales, i) * args.scale);
}
