// Joins the splits of attention. Eight lanes take 32 channels of DEPTH splits of one query. Where
// those are not all its splits, a whole workgroup shares the query.
#version 460
#define ARGUMENTS attention_arguments
#include "common.glsl"
#include "tiles.glsl"
#include "heads.glsl"

const bool SHARED_QUERY = CLUSTER > 8;
const uint PIECES = VALUE_PADDED / 32;

shared vec4 partial_sums[SUBGROUPS * 8];
shared vec2 partial_tails[SUBGROUPS];

void main() {
    const uint sequence = gl_WorkGroupID.z, token = gl_WorkGroupID.y;
    const uint piece = (gl_WorkGroupID.x * THREADS + THREAD) / CLUSTER,
               head = min(piece / PIECES, HEADS - 1);
    const uint channel = piece % PIECES * 32 + LANE % 8 * 4;
    const sequence_info info = Sequences(args.sequences).at[sequence];
    const float sink = sink_of(head);
    vec4 quads[DEPTH], sum = vec4(0);
    vec2 tails[DEPTH]; // a split's reference and total
    float reference = sink, total = 0;
    UNROLL(i, DEPTH) {
        const uint split = i * (CLUSTER / 8) + THREAD % CLUSTER / 8;
        const address partial = float_address(
            args.partials, partial_start(sequence, token, head, min(split, args.splits - 1)));
        quads[i] = FloatQuads(partial).at[channel / 4];
        tails[i] = FloatPairs(partial).at[VALUE_PADDED / 2];
        tails[i].x = split < args.splits ? tails[i].x : LOWEST;
        reference = max(reference, tails[i].x);
    }
    if (SHARED_QUERY)
        reference = subgroupMax(reference);
    UNROLL(i, DEPTH) {
        const float factor = exp2(tails[i].x - reference);
        sum += quads[i] * factor;
        total += tails[i].y * factor;
    }
    if (SHARED_QUERY) {
        UNROLL(bit, 4)
            if ((8u << bit) < SUBGROUP) {
                sum += subgroupShuffleXor(sum, 8u << bit);
                total += subgroupShuffleXor(total, 8u << bit);
            }
        if (LANE < 8)
            partial_sums[gl_SubgroupID * 8 + LANE] = sum;
        partial_tails[gl_SubgroupID] = vec2(reference, total);
        barrier();
        if (THREAD >= 8)
            return;
        sum = vec4(total = 0);
        UNROLL(i, SUBGROUPS)
            reference = max(reference, partial_tails[i].x);
        UNROLL(i, SUBGROUPS) {
            const float factor = exp2(partial_tails[i].x - reference);
            sum += partial_sums[i * 8 + THREAD] * factor;
            total += partial_tails[i].y * factor;
        }
    }
    if (token < info.row_count && piece < HEADS * PIECES)
        store_quad(
            float_address(args.result, ((info.first_row + token) * HEADS + head) * VALUE_SIZE),
            channel, VALUE_SIZE, sum / (total + exp2(sink - reference)));
}
