#include "backend/vulkan/gpu.h"

#include "base/machine.h"
#include "config.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_QUEUE_FAMILIES = 16, MAX_LISTED_SHAPES = 128 };

typedef struct features {
    VkPhysicalDeviceFeatures2 base;
    VkPhysicalDeviceVulkan11Features v11;
    VkPhysicalDeviceVulkan12Features v12;
    VkPhysicalDeviceVulkan13Features v13;
#ifdef HAVE_VULKAN_MATRIX
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix;
#endif
} features;

#define REQUIRED_FEATURES(X)                                                                       \
    X(base.features, shaderInt64)                                                                  \
    X(v11, storageBuffer16BitAccess)                                                               \
    X(v12, bufferDeviceAddress)                                                                    \
    X(v12, vulkanMemoryModel)                                                                      \
    X(v13, computeFullSubgroups) X(v13, maintenance4) X(v13, subgroupSizeControl)

static void link_features(features *chain, bool with_matrices) {
    *chain = (features){
        .base = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &chain->v11},
        .v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, &chain->v12},
        .v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, &chain->v13},
        .v13 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES},
    };
#ifdef HAVE_VULKAN_MATRIX
    chain->matrix.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR;
    chain->v13.pNext = with_matrices ? &chain->matrix : NULL;
#else
    (void)with_matrices;
#endif
}

static bool has_extension(VkPhysicalDevice handle, const char *name) {
    uint32_t count = 0;
    vk.EnumerateDeviceExtensionProperties(handle, NULL, &count, NULL);
    VkExtensionProperties *listed = calloc(count, sizeof *listed);
    bool found = false;
    if (listed && vk.EnumerateDeviceExtensionProperties(handle, NULL, &count, listed) >= 0)
        for (uint32_t i = 0; i < count; i++)
            found |= strcmp(listed[i].extensionName, name) == 0;
    free(listed);
    return found;
}

#ifdef HAVE_VULKAN_MATRIX
static void find_matrix_shapes(gpu_info *info) {
    const PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)vk.GetInstanceProcAddr(
            vk.instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    VkCooperativeMatrixPropertiesKHR listed[MAX_LISTED_SHAPES];
    uint32_t count = MAX_LISTED_SHAPES;
    for (uint32_t i = 0; i < count; i++)
        listed[i] = *VK_INFO(VkCooperativeMatrixPropertiesKHR, COOPERATIVE_MATRIX_PROPERTIES_KHR);
    if (!list || list(info->handle, &count, listed) < 0)
        return;
    for (const VkCooperativeMatrixPropertiesKHR *form = listed; form < listed + count; form++) {
        const bool half = form->AType == VK_COMPONENT_TYPE_FLOAT16_KHR &&
                          form->CType == VK_COMPONENT_TYPE_FLOAT32_KHR;
        const bool int8 = form->AType == VK_COMPONENT_TYPE_SINT8_KHR &&
                          form->CType == VK_COMPONENT_TYPE_SINT32_KHR;
        matrix_shapes *shapes = half ? &info->half_shapes : &info->int8_shapes;
        if ((half || int8) && form->BType == form->AType && form->ResultType == form->CType &&
            !form->saturatingAccumulation && form->scope == VK_SCOPE_SUBGROUP_KHR &&
            shapes->count < MAX_MATRIX_SHAPES)
            shapes->items[shapes->count++] =
                (matrix_shape){(int)form->MSize, (int)form->NSize, (int)form->KSize};
    }
}
#endif

static void read_features(gpu_info *info) {
    features found;
    const bool has_matrices = has_extension(info->handle, "VK_KHR_cooperative_matrix");
    link_features(&found, has_matrices);
    vk.GetPhysicalDeviceFeatures2(info->handle, &found.base);
#define REQUIRE(part, name)                                                                        \
    if (!found.part.name)                                                                          \
        info->lacks = #name;
    REQUIRED_FEATURES(REQUIRE)
#undef REQUIRE
#ifdef HAVE_VULKAN_DOT
    info->has_dot = found.v13.shaderIntegerDotProduct;
#endif
#ifdef HAVE_VULKAN_MATRIX
    if (found.matrix.cooperativeMatrix && found.v12.shaderFloat16 && found.v12.shaderInt8)
        find_matrix_shapes(info);
#else
    info->hides_matrices = has_matrices;
#endif
}

static void read_limits(gpu_info *info) {
    VkPhysicalDeviceVulkan13Properties v13 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
    VkPhysicalDeviceVulkan12Properties v12 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES, &v13};
    VkPhysicalDeviceVulkan11Properties v11 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, &v12};
    vk.GetPhysicalDeviceProperties2(
        info->handle,
        VK_INFO(VkPhysicalDeviceProperties2, PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &v11));
    snprintf(info->driver, sizeof info->driver, "%.40s %.80s", v12.driverName, v12.driverInfo);
    const VkPhysicalDeviceLimits *limits = &info->properties.limits;
    info->sets_subgroup = v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
    info->smallest_subgroup =
        (int)(info->sets_subgroup ? MAX(v13.minSubgroupSize, TILE_ROWS) : v11.subgroupSize);
    info->largest_subgroup = (int)(info->sets_subgroup ? v13.maxSubgroupSize : v11.subgroupSize);
    info->most_threads = (int)MIN(
        MIN(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]), 1024);
    info->most_subgroups = (int)MIN(v13.maxComputeWorkgroupSubgroups, 128);
    info->shared_bytes = (int)MIN(limits->maxComputeSharedMemorySize, 64 << 10);
    info->largest_buffer = MIN(v11.maxMemoryAllocationSize, v13.maxBufferSize);
    const VkSubgroupFeatureFlags needed =
        VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    if ((v11.subgroupSupportedOperations & needed) != needed ||
        info->largest_subgroup < TILE_ROWS || info->smallest_subgroup > 64)
        info->lacks = "subgroups of 8 to 64 lanes with sums and shuffles";
    if (info->shared_bytes < 32 << 10 || info->most_threads < 256)
        info->lacks = "workgroups of 256 threads with 32 KiB of shared memory";
}

static void read_memory(gpu_info *info) {
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 found = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
    found.pNext = has_extension(info->handle, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME) ? &budget : NULL;
    vk.GetPhysicalDeviceMemoryProperties2(info->handle, &found);
    info->memory = found.memoryProperties;
    for (uint32_t i = 0; i < info->memory.memoryHeapCount; i++) {
        const VkMemoryHeap *heap = &info->memory.memoryHeaps[i];
        if (!(heap->flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) || heap->size <= info->memory_total)
            continue;
        info->memory_total = heap->size;
        info->memory_free =
            found.pNext ? budget.heapBudget[i] - MIN(budget.heapUsage[i], budget.heapBudget[i])
                        : heap->size;
    }
    if (info->kind != DEVICE_DISCRETE_GPU)
        info->memory_free = MIN(info->memory_free, machine_memory_available());
}

/* A queue without graphics leaves the desktop its own. */
static void choose_queue(gpu_info *info) {
    VkQueueFamilyProperties families[MAX_QUEUE_FAMILIES];
    uint32_t count = MAX_QUEUE_FAMILIES;
    vk.GetPhysicalDeviceQueueFamilyProperties(info->handle, &count, families);
    int best = 0;
    for (uint32_t i = 0; i < count; i++) {
        const VkQueueFlags flags = families[i].queueFlags;
        const int rank = !(flags & VK_QUEUE_COMPUTE_BIT) ? 0
                         : flags & VK_QUEUE_GRAPHICS_BIT ? 1
                                                         : 2;
        if (rank > best) {
            best = rank;
            info->queue_family = i;
        }
    }
    if (!best)
        info->lacks = "a compute queue";
}

static void describe(VkPhysicalDevice handle, gpu_info *info) {
    VkPhysicalDeviceProperties2 found = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
    vk.GetPhysicalDeviceProperties2(handle, &found);
    const VkPhysicalDeviceType type = found.properties.deviceType;
    *info = (gpu_info){
        .handle = handle,
        .properties = found.properties,
        .kind = type == VK_PHYSICAL_DEVICE_TYPE_CPU            ? DEVICE_SOFTWARE
                : type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? DEVICE_DISCRETE_GPU
                                                               : DEVICE_INTEGRATED_GPU,
    };
    if (found.properties.apiVersion < VK_API_VERSION_1_3) {
        info->lacks = "Vulkan 1.3";
        return;
    }
    read_features(info);
    read_limits(info);
    read_memory(info);
    choose_queue(info);
}

stoker_status gpu_list(gpu_info found[MAX_GPUS], int *count, stoker_error *error) {
    VkPhysicalDevice handles[MAX_GPUS];
    uint32_t listed = MAX_GPUS;
    TRY(vulkan_open(error));
    const VkResult result = vk.EnumeratePhysicalDevices(vk.instance, &listed, handles);
    if (result == VK_ERROR_INITIALIZATION_FAILED || listed == 0)
        return FAIL(error, STOKER_DEVICE,
                    "no Vulkan driver found a GPU; check that you may open /dev/dri/renderD*");
    TRY(vulkan_status(result, "vkEnumeratePhysicalDevices", error));
    for (uint32_t i = 0; i < listed; i++)
        describe(handles[i], &found[i]);
    *count = (int)listed;
    return STOKER_OK;
}

stoker_status gpu_open(gpu *self, const gpu_info *info, stoker_error *error) {
    *self = (gpu){.info = *info};
    const bool matrices = info->half_shapes.count + info->int8_shapes.count > 0;
    features wanted;
    link_features(&wanted, matrices);
#define ENABLE(part, name) wanted.part.name = VK_TRUE;
    REQUIRED_FEATURES(ENABLE)
#undef ENABLE
    wanted.v13.shaderIntegerDotProduct = info->has_dot;
    wanted.v12.shaderFloat16 = wanted.v12.shaderInt8 = matrices;
#ifdef HAVE_VULKAN_MATRIX
    wanted.matrix.cooperativeMatrix = matrices;
#endif
    const VkDeviceQueueCreateInfo *queue = VK_INFO(
        VkDeviceQueueCreateInfo, DEVICE_QUEUE_CREATE_INFO, .queueFamilyIndex = info->queue_family,
        .queueCount = 1, .pQueuePriorities = &(float){0.5F});
    TRY(VK(CreateDevice, info->handle,
           VK_INFO(VkDeviceCreateInfo, DEVICE_CREATE_INFO, .pNext = &wanted,
                   .queueCreateInfoCount = 1, .pQueueCreateInfos = queue,
                   .enabledExtensionCount = matrices,
                   .ppEnabledExtensionNames = (const char *[]){"VK_KHR_cooperative_matrix"}),
           NULL, &self->device));
    vk.GetDeviceQueue(self->device, info->queue_family, 0, &self->queue);
    return VK(CreateCommandPool, self->device,
              VK_INFO(VkCommandPoolCreateInfo, COMMAND_POOL_CREATE_INFO,
                      .queueFamilyIndex = info->queue_family),
              NULL, &self->command_pool);
}

void gpu_close(gpu *self) {
    if (!self->device)
        return;
    vk.DestroyCommandPool(self->device, self->command_pool, NULL);
    vk.DestroyDevice(self->device, NULL);
    *self = (gpu){0};
}

static stoker_status allocate(const gpu *self, memory_use use, gpu_buffer *created,
                              stoker_error *error) {
    enum {
        LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
        MAPPED = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
        CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
    };
    /* Weights never spill into the host's memory, where they would be silently slow. */
    static const VkMemoryPropertyFlags choices[][2] = {
        [MEMORY_DEVICE] = {LOCAL, LOCAL},
        [MEMORY_INPUT] = {LOCAL | MAPPED, MAPPED},
        [MEMORY_HOST] = {MAPPED | CACHED, MAPPED},
    };
    VkMemoryRequirements needs;
    vk.GetBufferMemoryRequirements(self->device, created->handle, &needs);
    VkMemoryAllocateInfo *request =
        VK_INFO(VkMemoryAllocateInfo, MEMORY_ALLOCATE_INFO, .allocationSize = needs.size,
                .pNext = VK_INFO(VkMemoryAllocateFlagsInfo, MEMORY_ALLOCATE_FLAGS_INFO,
                                 .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT));
    VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
    for (int choice = 0; choice < 2 && result != VK_SUCCESS; choice++)
        for (uint32_t type = 0; type < self->info.memory.memoryTypeCount; type++) {
            const VkMemoryPropertyFlags wanted = choices[use][choice];
            if (needs.memoryTypeBits >> type & 1 &&
                (self->info.memory.memoryTypes[type].propertyFlags & wanted) == wanted) {
                request->memoryTypeIndex = type;
                result = vk.AllocateMemory(self->device, request, NULL, &created->memory);
                break;
            }
        }
    if (result != VK_SUCCESS)
        created->memory = VK_NULL_HANDLE;
    TRY(vulkan_status(result, "vkAllocateMemory", error));
    TRY(VK(BindBufferMemory, self->device, created->handle, created->memory, 0));
    created->start = vk.GetBufferDeviceAddress(
        self->device,
        VK_INFO(VkBufferDeviceAddressInfo, BUFFER_DEVICE_ADDRESS_INFO, .buffer = created->handle));
    return use == MEMORY_DEVICE ? STOKER_OK
                                : VK(MapMemory, self->device, created->memory, 0, VK_WHOLE_SIZE, 0,
                                     (void **)&created->mapped);
}

stoker_status gpu_buffer_create(const gpu *self, uint64_t size, memory_use use, gpu_buffer *created,
                                stoker_error *error) {
    *created = (gpu_buffer){.size = MAX(size, 16)};
    const VkBufferUsageFlags usage =
        VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
        VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    stoker_status status =
        VK(CreateBuffer, self->device,
           VK_INFO(VkBufferCreateInfo, BUFFER_CREATE_INFO, .size = created->size, .usage = usage),
           NULL, &created->handle);
    if (status == STOKER_OK && (status = allocate(self, use, created, error)) != STOKER_OK)
        gpu_buffer_free(self, created);
    if (status != STOKER_OK) {
        *created = (gpu_buffer){0};
        error_prefix(error, "allocating %s", size_text_of(size).text);
    }
    return status;
}

void gpu_buffer_free(const gpu *self, gpu_buffer *freed) {
    if (!freed->handle)
        return;
    vk.DestroyBuffer(self->device, freed->handle, NULL);
    vk.FreeMemory(self->device, freed->memory, NULL);
    *freed = (gpu_buffer){0};
}
