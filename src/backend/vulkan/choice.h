/* Which kernels a GPU runs, and in what shapes. */
#pragma once

#include "backend/vulkan/gpu.h"

typedef enum tier { TIER_PLAIN, TIER_DOT, TIER_MATRIX, TIER_MATRIX_INT8, TIER_COUNT } tier;

/* The largest shape of a kernel; plans shrink it to fit the work. See tiles.glsl. */
typedef struct tiling {
    int tier;
    int subgroup, subgroups;
    int m, n, k, shares, direct;
    int row_tiles, token_tiles;
    int depth, buffers, prefetch;
    int waves; /* workgroups for each core that attention aims at */
} tiling;

typedef enum kernel_role {
    ROLE_MATVEC,
    ROLE_MATMUL,
    ROLE_FLOAT_MATMUL,
    ROLE_PROMPT_ATTENTION,
    ROLE_REPLY_ATTENTION, /* it reads the same cache, so it has the prompt's tier and tile */
    ROLE_COUNT,
} kernel_role;

typedef struct kernel_choice {
    tiling roles[ROLE_COUNT];
    int cores; /* workgroups that it takes to occupy the GPU */

    int gflops, gigabytes; /* each second, to size submissions by */
} kernel_choice;

/* What --vulkan-option asks for. */
typedef struct vulkan_settings {
    int tier;          /* -1 for any */
    matrix_shape tile; /* zero for the device's own */
    int subgroup, tune, profile;
    const char *const *options;
} vulkan_settings;

stoker_status settings_read(const char *const *options, const gpu_info *info,
                            vulkan_settings *settings, stoker_error *error);
/* Applies the options that name a field of the choice. */
void settings_apply(const vulkan_settings *settings, kernel_choice *choice);

/* The choice as options, one to a line, and back. */
void choice_write(const kernel_choice *choice, buffer *out);
bool choice_read(const char *text, kernel_choice *choice);
/* Whether the shaders and the device can take every tiling. */
stoker_status choice_check(const kernel_choice *choice, const gpu_info *info, stoker_error *error);
const char *role_name(kernel_role role);
void tiling_describe(const tiling *form, buffer *out);
void choice_describe(const kernel_choice *choice, buffer *out);

enum { MAX_CANDIDATES = 20 };

/* Lists the tilings worth trying for a role, the likeliest first. Those for replies follow the
 * prompt's tiling in `so_far`. */
int list_candidates(const gpu_info *info, const vulkan_settings *settings,
                    const kernel_choice *so_far, kernel_role role, tiling found[MAX_CANDIDATES]);
