// OP_CONVOLVE. A thread takes one column of CONVOLVE_ROWS rows. Only the first rows look back into
// the state, so their thread can replace it.
#version 460
#define ARGUMENTS convolve_arguments
#include "common.glsl"

layout(buffer_reference, std430, buffer_reference_align = 4) buffer State {
    float at[];
};

const uint PAST = TAPS - 1;

sequence_info info;
uint column;

// Row `index - PAST` of this step.
float input_at(uint index) {
    if (index >= PAST)
        return Floats(args.x).at[(info.first_row + index - PAST) * args.x_stride + column];
    return info.position > 0 ? State(info.state).at[args.state_offset + index * args.width + column]
                             : 0;
}

void main() {
    const uint first = gl_WorkGroupID.y * CONVOLVE_ROWS;
    column = gl_WorkGroupID.x * THREADS + THREAD;
    info = Sequences(args.sequences).at[gl_WorkGroupID.z];
    if (column >= args.width || first >= info.row_count)
        return;
    float weights[TAPS], window[TAPS];
    UNROLL(i, TAPS)
        weights[i] = Floats(args.weights).at[column * TAPS + i];
    UNROLL(i, PAST)
        window[i + 1] = input_at(first + i);
    for (uint row = first; row < min(first + CONVOLVE_ROWS, info.row_count); row++) {
        UNROLL(i, PAST)
            window[i] = window[i + 1];
        window[PAST] = input_at(row + PAST);
        float sum = 0;
        UNROLL(i, TAPS)
            sum += weights[i] * window[i];
        OutFloats(args.result).at[(info.first_row + row) * args.width + column] =
            ACTIVATION == GATE_SILU ? sum * sigmoid(sum) : sum;
    }
    if (first > 0)
        return;
    UNROLL(i, PAST)
        window[i] = input_at(info.row_count + i);
    UNROLL(i, PAST)
        State(info.state).at[args.state_offset + i * args.width + column] = window[i];
}
