// What every shader starts with, after it has defined ARGUMENTS.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int32 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#ifdef DOT
#extension GL_EXT_integer_dot_product : require
#endif
#ifdef MATRIX
#extension GL_KHR_cooperative_matrix : require
#ifdef INT8
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#else
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif
#endif
#pragma use_vulkan_memory_model

#define NUMBER(name) layout(constant_id = __LINE__) const uint name = 32;
#define FLAG(name) layout(constant_id = __LINE__) const bool name = false;
#include "constants.h"
#include "interface.h"

layout(local_size_x_id = 0) in;
layout(push_constant) uniform Arguments {
    ARGUMENTS args;
};

// Unlike the built-in functions, these keep specialization constants constant.
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIV_UP(n, unit) (((n) + (unit) - 1) / (unit))
#define ROUND_UP(n, unit) (DIV_UP(n, unit) * (unit))
#define UNROLL(i, count) [[unroll]] for (uint i = 0; i < (count); i++)

#define SOURCE(Name, type, alignment)                                                              \
    layout(buffer_reference, std430,                                                               \
           buffer_reference_align = alignment) restrict readonly buffer Name {                     \
        type at[];                                                                                 \
    }
#define TARGET(Name, type, alignment)                                                              \
    layout(buffer_reference, std430,                                                               \
           buffer_reference_align = alignment) restrict writeonly buffer Name {                    \
        type at[];                                                                                 \
    }

SOURCE(Floats, float, 4);
SOURCE(FloatPairs, vec2, 8);
SOURCE(FloatQuads, vec4, 16);
SOURCE(Shorts, uint16_t, 2);
SOURCE(Words, uint, 4);
SOURCE(WordPairs, uvec2, 8);
SOURCE(Vectors, uvec4, 16);
SOURCE(Sequences, sequence_info, 8);
SOURCE(Choices, expert_choice, 8);
TARGET(OutFloats, float, 4);
TARGET(OutFloatPairs, vec2, 8);
TARGET(OutFloatQuads, vec4, 16);
TARGET(OutWords, uint, 4);
TARGET(OutChoices, expert_choice, 8);

const uint SUBGROUPS = MAX(THREADS / SUBGROUP, 1);
const float LOWEST = -1e30;

// Subgroups are full and of the size asked for, so these number the threads.
#define LANE (gl_SubgroupInvocationID % SUBGROUP)
#define THREAD (gl_SubgroupID % SUBGROUPS * SUBGROUP + LANE)

address float_address(address base, uint index) {
    return base + 4 * uint64_t(index);
}

// Columns from `width` on read as zero. `column` is a multiple of 4.
vec4 load_quad(address row, uint column, uint width) {
    if (ALIGNED)
        return column < width ? FloatQuads(row).at[column / 4] : vec4(0);
    vec4 quad;
    UNROLL(i, 4)
        quad[i] = column + i < width ? Floats(row).at[column + i] : 0;
    return quad;
}

void store_quad(address row, uint column, uint width, vec4 quad) {
    if (!ALIGNED) {
        UNROLL(i, 4)
            if (column + i < width)
                OutFloats(row).at[column + i] = quad[i];
    } else if (column < width) {
        OutFloatQuads(row).at[column / 4] = quad;
    }
}

// Over each run of `lanes` lanes.
float cluster_sum(float value, uint lanes) {
    UNROLL(bit, 7)
        if ((1u << bit) < lanes)
            value += subgroupShuffleXor(value, 1u << bit);
    return value;
}

float largest_magnitude(vec4 quad) {
    return max(max(abs(quad.x), abs(quad.y)), max(abs(quad.z), abs(quad.w)));
}

// Keys compare as their floats do, and give NaNs a place too.
uint key_of(float value) {
    const uint bits = floatBitsToUint(value);
    return bits ^ (uint(int(bits) >> 31) | 0x80000000u);
}

float value_of(uint key) {
    return uintBitsToFloat(key ^ (uint(int(~key) >> 31) | 0x80000000u));
}

float sigmoid(float x) {
    return 1 / (1 + exp(-max(x, -80)));
}

float apply_gate(float gate, float up, float limit) {
    if (limit > 0) {
        up = clamp(up, -limit, limit);
        gate = LIMIT_AFTER ? gate : min(gate, limit);
    }
    if (ACTIVATION == GATE_SILU) {
        gate *= sigmoid(gate);
    } else if (ACTIVATION == GATE_GELU) {
        gate *= sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate));
    } else if (ACTIVATION == GATE_SIGMOID) {
        gate = sigmoid(gate);
    } else if (ACTIVATION == GATE_SWISH_PLUS_ONE) {
        gate *= sigmoid(1.702 * gate);
        up += 1;
    }
    return (limit > 0 && LIMIT_AFTER ? min(gate, limit) : gate) * up;
}
