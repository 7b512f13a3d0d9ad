// The operations in which each result depends on one column: gates, sums and copies.
#version 460
#define ARGUMENTS map_arguments
#include "common.glsl"

// The built-in function may overflow.
float safe_tanh(float x) {
    return abs(x) < 0.05 ? x - x * x * x / 3 : 2 * sigmoid(2 * x) - 1;
}

void main() {
    const uint token = gl_WorkGroupID.y, column = gl_WorkGroupID.x * THREADS + THREAD;
    if (column >= args.width)
        return;
    const uint run = column / args.run, offset = column % args.run;
    const float b = args.b != 0 ? Floats(args.b).at[token * args.b_stride + column] : 0;
    float result = 0;
    if (MODE == MAP_GATE) {
        result = apply_gate(Floats(args.a).at[token * args.a_stride + run], b, args.limit);
    } else if (MODE == MAP_SUM_EXPERTS) {
        for (uint i = token * args.used; i < (token + 1) * args.used; i++)
            result +=
                Choices(args.choices).at[i].weight * Floats(args.a).at[i * args.a_stride + column];
    } else {
        const uint row = MODE == MAP_SELECT ? Words(args.row_numbers).at[token] : token;
        result = Floats(args.a).at[row * args.a_stride + run * args.a_run_stride + offset] *
                     args.a_scale +
                 b * args.b_scale;
        if (args.limit > 0)
            result = args.limit * safe_tanh(result / args.limit);
    }
    if (args.residual != 0)
        result += Floats(args.residual).at[token * args.residual_stride + column];
    OutFloats(args.result).at[token * args.result_stride + run * args.result_run_stride + offset] =
        result;
}
