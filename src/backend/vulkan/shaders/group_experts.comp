// Orders the choices of all tokens by expert, and cuts that order into batches for matmul.comp.
// The order within an expert varies, and no result depends on it.
#version 460
#define ARGUMENTS route_arguments
#include "common.glsl"

TARGET(OutBatches, expert_batch, 16);

shared uint counts[EXPERTS], next_places[EXPERTS], batches_made;

void main() {
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS)
        counts[expert] = 0;
    barrier();
    for (uint i = THREAD; i < args.choice_count; i += THREADS)
        atomicAdd(counts[Choices(args.choices).at[i].expert], 1, gl_ScopeWorkgroup, 0, 0);
    barrier();
    if (gl_SubgroupID == 0) {
        uvec2 before = uvec2(0); // choices and batches
        for (uint expert = LANE; expert < ROUND_UP(EXPERTS, SUBGROUP); expert += SUBGROUP) {
            const uint count = expert < EXPERTS ? counts[expert] : 0;
            const uvec2 own = uvec2(count, DIV_UP(count, args.batch_size));
            const uvec2 first = before + subgroupExclusiveAdd(own);
            before += subgroupAdd(own);
            if (expert < EXPERTS)
                next_places[expert] = first.x;
            for (uint i = 0, done = 0; i < own.y; i++, done += args.batch_size)
                OutBatches(args.batches).at[first.y + i] =
                    expert_batch(expert, first.x + done, min(count - done, args.batch_size), 0);
        }
        batches_made = before.y;
    }
    barrier();
    for (uint i = batches_made + THREAD; i < args.batch_count; i += THREADS)
        OutBatches(args.batches).at[i] = expert_batch(0, 0, 0, 0);
    for (uint i = THREAD; i < args.choice_count; i += THREADS) {
        const uint expert = Choices(args.choices).at[i].expert;
        OutWords(args.order).at[atomicAdd(next_places[expert], 1, gl_ScopeWorkgroup, 0, 0)] = i;
    }
}
