// OP_DELTA. Eight lanes keep one value channel's column of the state in registers through the whole
// step. The workgroup prepares DEPTH tokens at a time, side by side, and then takes them in turn.
#version 460
#define ARGUMENTS delta_arguments
#include "common.glsl"

const uint QUADS = DIV_UP(KEY_SIZE, 32); // for each lane
const uint CHANNELS = THREADS / 8;

shared vec4 queries[DEPTH * QUADS * 8], keys[DEPTH * QUADS * 8];
shared vec4 decays[CHANNEL_DECAY ? DEPTH * QUADS * 8 : DEPTH];
shared float values[DEPTH * CHANNELS], betas[DEPTH];

float decay_at(uint row, uint head, uint column) {
    const float rate = Floats(args.rate).at[head];
    const float x =
        Floats(args.decay).at[row * args.decay_stride + column] + Floats(args.bias).at[column];
    if (SIGMOID)
        return exp(args.decay_floor * sigmoid(rate * x));
    const float small = exp(-abs(x)); // the logarithm is too coarse near 1
    return exp(rate * (max(x, 0) +
                       (small < 0.02 ? small * (1 - small * (0.5 - small / 3)) : log(1 + small))));
}

void prepare_token(uint slot, uint row, uint head) {
    const uint part = LANE % 8, start = head % args.key_heads * KEY_SIZE;
    vec4 q[QUADS], k[QUADS];
    vec2 squares = vec2(0);
    UNROLL(i, QUADS) {
        q[i] = load_quad(float_address(args.q, row * args.q_stride + start), 32 * i + 4 * part,
                         KEY_SIZE);
        k[i] = load_quad(float_address(args.k, row * args.k_stride + start), 32 * i + 4 * part,
                         KEY_SIZE);
        squares += vec2(dot(q[i], q[i]), dot(k[i], k[i]));
    }
    const float q_scale = inversesqrt((cluster_sum(squares.x, 8) + args.epsilon) * KEY_SIZE);
    const float k_scale = inversesqrt(cluster_sum(squares.y, 8) + args.epsilon);
    UNROLL(i, QUADS) {
        const uint at = (slot * QUADS + i) * 8 + part;
        queries[at] = q[i] * q_scale;
        keys[at] = k[i] * k_scale;
        if (CHANNEL_DECAY)
            UNROLL(j, 4)
                decays[at][j] =
                    decay_at(row, head, head * KEY_SIZE + min(32 * i + 4 * part + j, KEY_SIZE - 1));
    }
    if (!CHANNEL_DECAY)
        decays[slot] = vec4(decay_at(row, head, head));
    betas[slot] = sigmoid(Floats(args.beta).at[row * args.beta_stride + head]);
    for (uint i = part; i < CHANNELS; i += 8)
        values[slot * CHANNELS + i] =
            Floats(args.v).at[row * args.v_stride + head * VALUE_SIZE +
                              min(gl_WorkGroupID.x * CHANNELS + i, VALUE_SIZE - 1)];
}

void main() {
    const uint head = gl_WorkGroupID.y, cluster = THREAD / 8, part = LANE % 8;
    const uint channel = gl_WorkGroupID.x * CHANNELS + cluster;
    const sequence_info info = Sequences(args.sequences).at[gl_WorkGroupID.z];
    const address stored =
        float_address(info.state, args.state_offset + head * KEY_SIZE * VALUE_SIZE + channel);
    vec4 state[QUADS];
    UNROLL(i, QUADS)
        UNROLL(j, 4) {
            const uint key = 32 * i + 4 * part + j;
            const bool known = key < KEY_SIZE && channel < VALUE_SIZE && info.position > 0;
            state[i][j] = known ? Floats(stored).at[key * VALUE_SIZE] : 0;
        }

    for (uint done = 0; done < info.row_count; done += DEPTH) {
        const uint count = min(info.row_count - done, DEPTH);
        barrier();
        if (cluster < count)
            prepare_token(cluster, info.first_row + done + cluster, head);
        barrier();
        for (uint slot = 0; slot < count; slot++) {
            const uint first = slot * QUADS * 8 + part;
            vec4 recalled = vec4(0), result = vec4(0);
            UNROLL(i, QUADS) {
                state[i] *= decays[CHANNEL_DECAY ? first + 8 * i : slot];
                recalled += state[i] * keys[first + 8 * i];
            }
            const float change = betas[slot] * (values[slot * CHANNELS + cluster] -
                                                cluster_sum(dot(recalled, vec4(1)), 8));
            UNROLL(i, QUADS) {
                state[i] += keys[first + 8 * i] * change;
                result += state[i] * queries[first + 8 * i];
            }
            const float sum = cluster_sum(dot(result, vec4(1)), 8);
            if (part == 0 && channel < VALUE_SIZE)
                OutFloats(args.result)
                    .at[((info.first_row + done + slot) * gl_NumWorkGroups.y + head) * VALUE_SIZE +
                        channel] = sum;
        }
    }
    UNROLL(i, QUADS)
        UNROLL(j, 4) {
            const uint key = 32 * i + 4 * part + j;
            if (key < KEY_SIZE && channel < VALUE_SIZE)
                OutFloats(stored).at[key * VALUE_SIZE] = state[i][j];
        }
}
