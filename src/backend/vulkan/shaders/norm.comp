// OP_NORM, with a workgroup for each run of columns.
#version 460
#define ARGUMENTS norm_arguments
#include "common.glsl"

shared float partial[SUBGROUPS];

void main() {
    const uint token = gl_WorkGroupID.y, start = gl_WorkGroupID.x * args.width;
    const address x = float_address(args.x, token * args.x_stride + start);
    float squares = 0;
    for (uint column = 4 * THREAD; column < args.width; column += 4 * THREADS) {
        const vec4 quad = load_quad(x, column, args.width);
        squares += dot(quad, quad);
    }
    partial[gl_SubgroupID] = subgroupAdd(squares);
    barrier();
    squares = 0;
    UNROLL(i, SUBGROUPS)
        squares += partial[i];
    const float divisor = inversesqrt(squares / args.width + args.epsilon);
    for (uint column = 4 * THREAD; column < args.width; column += 4 * THREADS) {
        vec4 quad =
            load_quad(x, column, args.width) * divisor * load_quad(args.weight, column, args.width);
        if (args.residual != 0)
            quad += load_quad(float_address(args.residual, token * args.residual_stride + start),
                              column, args.width);
        store_quad(float_address(args.result, token * args.result_stride + start), column,
                   args.width, quad * args.scale);
    }
}
