// Keeps the best k of each slice of the candidates, in their order, so that the lower token wins a
// tie. The host repeats it until one slice is left. Candidates are logits, or with PREPARED the
// pairs of token and logit that an earlier round kept.
#version 460
#define ARGUMENTS top_k_arguments
#include "common.glsl"

TARGET(OutWordPairs, uvec2, 8);

shared uint counts[32];
shared uvec2 partial[SUBGROUPS];

void main() {
    const uint row = gl_WorkGroupID.y, first = (gl_WorkGroupID.x * THREADS + THREAD) * TOP_K_ITEMS;
    uint tokens[TOP_K_ITEMS], keys[TOP_K_ITEMS];
    UNROLL(i, TOP_K_ITEMS) {
        const uint at = row * args.count + min(first + i, args.count - 1);
        const uvec2 pair = PREPARED ? WordPairs(args.candidates).at[at]
                                    : uvec2(first + i, Words(args.candidates).at[at]);
        tokens[i] = min(pair.x, PREPARED ? ~0u : args.count - 1);
        keys[i] = first + i < args.count ? key_of(uintBitsToFloat(pair.y)) : 0;
    }
    for (uint i = THREAD; i < 32; i += THREADS)
        counts[i] = 0;
    barrier();

    // The highest threshold that at least k keys reach, bit by bit.
    uint threshold = 0;
    for (int bit = 31; bit >= 0; bit--) {
        const uint tried = threshold | 1u << bit;
        uint count = 0;
        UNROLL(i, TOP_K_ITEMS)
            count += uint(keys[i] >= tried);
        count = subgroupAdd(count);
        if (LANE == 0)
            atomicAdd(counts[bit], count, gl_ScopeWorkgroup, 0, 0);
        barrier();
        threshold = counts[bit] >= args.k ? tried : threshold;
        if (counts[bit] == args.k)
            break;
    }

    uvec2 own = uvec2(0); // keys above the threshold, and on it
    UNROLL(i, TOP_K_ITEMS)
        own += uvec2(keys[i] > threshold, keys[i] == threshold);
    uvec2 before = subgroupExclusiveAdd(own), all = uvec2(0);
    partial[gl_SubgroupID] = subgroupAdd(own);
    barrier();
    for (uint i = 0; i < SUBGROUPS; i++) {
        before += i < gl_SubgroupID ? partial[i] : uvec2(0);
        all += partial[i];
    }
    const uint ties = args.k - all.x,
               start = (row * gl_NumWorkGroups.x + gl_WorkGroupID.x) * args.k;
    UNROLL(i, TOP_K_ITEMS) {
        if (keys[i] > threshold || (keys[i] == threshold && before.y < ties))
            OutWordPairs(args.result).at[start + before.x + min(before.y, ties)] =
                uvec2(tokens[i], floatBitsToUint(value_of(keys[i])));
        before += uvec2(keys[i] > threshold, keys[i] == threshold);
    }
}
