/* What a GPU offers, and an open GPU with its queue and memory. */
#pragma once

#include "backend/backend.h"
#include "backend/vulkan/api.h"
#include "backend/vulkan/shaders/interface.h"

enum { MAX_GPUS = 16, MAX_MATRIX_SHAPES = 8 };

typedef struct matrix_shape {
    int m, n, k;
} matrix_shape;

typedef struct matrix_shapes {
    matrix_shape items[MAX_MATRIX_SHAPES];
    int count;
} matrix_shapes;

typedef struct gpu_info {
    VkPhysicalDevice handle;
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    char driver[128];
    const char *lacks; /* NULL if the shaders can run on it */
    device_kind kind;
    uint32_t queue_family;
    int smallest_subgroup, largest_subgroup, most_threads, most_subgroups, shared_bytes;
    bool sets_subgroup;
    bool hides_matrices; /* it has matrix units, and this build has no shaders for them */
    bool has_dot;        /* in both the device and this build */
    matrix_shapes half_shapes, int8_shapes; /* likewise */
    uint64_t largest_buffer, memory_total, memory_free;
} gpu_info;

stoker_status gpu_list(gpu_info found[MAX_GPUS], int *count, stoker_error *error);

typedef struct gpu {
    gpu_info info;
    VkDevice device;
    VkQueue queue;
    VkCommandPool command_pool;
} gpu;

/* gpu_close may follow a failure too. */
stoker_status gpu_open(gpu *self, const gpu_info *info, stoker_error *error);
void gpu_close(gpu *self);

typedef enum memory_use {
    MEMORY_DEVICE,
    MEMORY_INPUT, /* the host writes a little, and shaders read it often */
    MEMORY_HOST,  /* uploads and results */
} memory_use;

/* A zeroed buffer can be freed. */
typedef struct gpu_buffer {
    VkBuffer handle;
    VkDeviceMemory memory;
    uint64_t size;
    address start;
    uint8_t *mapped; /* unless it is MEMORY_DEVICE */
} gpu_buffer;

stoker_status gpu_buffer_create(const gpu *self, uint64_t size, memory_use use, gpu_buffer *created,
                                stoker_error *error);
void gpu_buffer_free(const gpu *self, gpu_buffer *freed);
