/* What the driver makes of kernels, and its cache on disk. */
#pragma once

#include "backend/vulkan/gpu.h"
#include "backend/vulkan/kernel.h"
#include "base/thread_pool.h"

enum { ARGUMENT_BYTES = 128 }; /* all that Vulkan promises */

typedef struct pipeline {
    kernel key;
    VkPipeline handle;
    VkResult result;
} pipeline;

typedef struct pipeline_set {
    const gpu *owner;
    VkPipelineLayout layout;
    VkShaderModule modules[SHADER_COUNT];
    VkPipelineCache cache;
    const char *cache_path;
    size_t saved_size;
    ARRAY(pipeline) pipelines;
    size_t compiled; /* the first so many have handles */
} pipeline_set;

const char *shader_name(shader which);
/* Changes with any shader of this build. */
uint64_t shaders_fingerprint(void);

/* `cache_path` may be NULL, and outlives the set. pipeline_set_close may follow a failure too. */
stoker_status pipeline_set_open(pipeline_set *self, const gpu *owner, const char *cache_path,
                                stoker_error *error);
void pipeline_set_close(pipeline_set *self);

/* Gives the kernel's index in `pipelines`, or -1 when memory runs out. It has a handle after the
 * next pipeline_set_compile, which also updates the cache on disk. */
int pipeline_set_add(pipeline_set *self, const kernel *key);
stoker_status pipeline_set_compile(pipeline_set *self, thread_pool *pool, stoker_error *error);
