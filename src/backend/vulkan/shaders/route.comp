// The experts of each token of a prompt.
#version 460
#define ARGUMENTS route_arguments
#include "common.glsl"
#include "routing.glsl"

void main() {
    const uint token = gl_WorkGroupID.x;
    Floats logits = Floats(float_address(args.logits, token * args.logits_stride));
    route(logits, args.choice_bias);
    if (gl_SubgroupID == 0)
        write_choices(logits, args.choices, token, args.scale);
}
