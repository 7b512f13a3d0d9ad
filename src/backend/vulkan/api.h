/* The Vulkan loader, opened at run time so that the program starts without it. */
#pragma once

#include "base/error.h"

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

/* clang-format off */
#define VULKAN_FUNCTIONS(X) \
    X(AllocateCommandBuffers) X(AllocateMemory) X(BeginCommandBuffer) X(BindBufferMemory) \
    X(CmdBindPipeline) X(CmdCopyBuffer) X(CmdDispatch) X(CmdFillBuffer) X(CmdPipelineBarrier) \
    X(CmdPushConstants) X(CmdResetQueryPool) X(CmdWriteTimestamp) X(CreateBuffer) \
    X(CreateCommandPool) X(CreateComputePipelines) X(CreateDevice) X(CreateFence) \
    X(CreatePipelineCache) X(CreatePipelineLayout) X(CreateQueryPool) X(CreateShaderModule) \
    X(DestroyBuffer) X(DestroyCommandPool) X(DestroyDevice) X(DestroyFence) X(DestroyPipeline) \
    X(DestroyPipelineCache) X(DestroyPipelineLayout) X(DestroyQueryPool) X(DestroyShaderModule) \
    X(DeviceWaitIdle) X(EndCommandBuffer) X(EnumerateDeviceExtensionProperties) \
    X(EnumeratePhysicalDevices) X(FreeCommandBuffers) X(FreeMemory) X(GetBufferDeviceAddress) \
    X(GetBufferMemoryRequirements) X(GetDeviceQueue) X(GetFenceStatus) \
    X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties2) \
    X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceQueueFamilyProperties) \
    X(GetPipelineCacheData) X(GetQueryPoolResults) X(MapMemory) X(QueueSubmit) X(ResetFences) \
    X(WaitForFences)
/* clang-format on */

typedef struct vulkan_api {
    VkInstance instance;
    PFN_vkGetInstanceProcAddr GetInstanceProcAddr;
#define DECLARE(name) PFN_vk##name name;
    VULKAN_FUNCTIONS(DECLARE)
#undef DECLARE
} vulkan_api;

/* Valid after vulkan_open has succeeded. */
extern vulkan_api vk;

/* Any thread may call. The instance lasts as long as the process, since making one is slow. */
stoker_status vulkan_open(stoker_error *error);

stoker_status vulkan_status(VkResult result, const char *call, stoker_error *error);

/* `TRY(VK(CreateFence, ...))`, with `error` in scope. */
#define VK(name, ...) vulkan_status(vk.name(__VA_ARGS__), "vk" #name, error)

/* The address of a structure with its type set: `VK_INFO(VkFenceCreateInfo, FENCE_CREATE_INFO)`. */
#define VK_INFO(type, tag, ...) (&(type){.sType = VK_STRUCTURE_TYPE_##tag, __VA_ARGS__})
