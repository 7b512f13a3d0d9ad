/* A kernel is a shader with its constants set. */
#pragma once

#include "backend/vulkan/shaders/interface.h"

typedef enum shader {
    SHADER_APPEND,
    SHADER_ATTENTION,
    SHADER_ATTENTION_MATRIX,
    SHADER_CONVOLVE,
    SHADER_DELTA,
    SHADER_EMBED,
    SHADER_GROUP_EXPERTS,
    SHADER_MAP,
    SHADER_MATMUL,
    SHADER_MATMUL_DOT,
    SHADER_MATMUL_MATRIX,
    SHADER_MATMUL_MATRIX_INT8,
    SHADER_MATVEC,
    SHADER_MATVEC_DOT,
    SHADER_MERGE,
    SHADER_NORM,
    SHADER_PREPARE,
    SHADER_ROUTE,
    SHADER_SPIN,
    SHADER_TOP_K,
    SHADER_WARM,
    SHADER_COUNT,
} shader;

/* A flag is 0 or 1. */
typedef struct kernel {
    shader shader;
#define NUMBER(name) uint32_t name;
#define FLAG(name) uint32_t name;
#include "backend/vulkan/shaders/constants.h"
#undef NUMBER
#undef FLAG
} kernel;
