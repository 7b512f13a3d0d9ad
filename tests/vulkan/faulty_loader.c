/* Stands in for the Vulkan loader at REAL_LOADER, and adds the fault named in the file FAULT_FILE
 * for as long as it is named there. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

static VkInstance known_instance;

static bool has_fault(const char *name) {
    char named[64] = "";
    FILE *file = fopen(getenv("FAULT_FILE"), "r");
    const bool found = file && fgets(named, sizeof named, file) && strcmp(named, name) == 0;
    if (file)
        fclose(file);
    return found;
}

static PFN_vkVoidFunction real_function(VkInstance instance, const char *name) {
    void *loader = dlopen(getenv("REAL_LOADER"), RTLD_NOW);
    return ((PFN_vkGetInstanceProcAddr)dlsym(loader, "vkGetInstanceProcAddr"))(instance, name);
}

#define REAL(name) ((PFN_##name)real_function(known_instance, #name))

/* A cancelled job signals its fence and does nothing, as under Linux's i915 driver. */
static VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo *work, VkFence fence) {
    return has_fault("lost")
               ? VK_ERROR_DEVICE_LOST
               : REAL(vkQueueSubmit)(queue, has_fault("cancelled") ? 0 : count, work, fence);
}

static VkResult allocate(VkDevice device, const VkMemoryAllocateInfo *request,
                         const VkAllocationCallbacks *callbacks, VkDeviceMemory *memory) {
    return has_fault("taken") ? VK_ERROR_OUT_OF_DEVICE_MEMORY
                              : REAL(vkAllocateMemory)(device, request, callbacks, memory);
}

static void read_memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2 *found) {
    REAL(vkGetPhysicalDeviceMemoryProperties2)(device, found);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT *budget = found->pNext;
    if (budget && has_fault("full"))
        budget->heapBudget[0] = budget->heapUsage[0] + (1 << 20);
}

static void read_properties(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *found) {
    REAL(vkGetPhysicalDeviceProperties2)(device, found);
    for (VkBaseOutStructure *more = found->pNext; more; more = more->pNext)
        if (more->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES &&
            has_fault("small buffers"))
            ((VkPhysicalDeviceVulkan13Properties *)more)->maxBufferSize = 16 << 20;
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *pName) {
    static const struct {
        const char *name;
        PFN_vkVoidFunction function;
    } replaced[] = {
        {"vkQueueSubmit", (PFN_vkVoidFunction)submit},
        {"vkAllocateMemory", (PFN_vkVoidFunction)allocate},
        {"vkGetPhysicalDeviceMemoryProperties2", (PFN_vkVoidFunction)read_memory},
        {"vkGetPhysicalDeviceProperties2", (PFN_vkVoidFunction)read_properties},
    };
    known_instance = instance;
    for (size_t i = 0; i < sizeof replaced / sizeof *replaced; i++)
        if (strcmp(pName, replaced[i].name) == 0)
            return replaced[i].function;
    return real_function(instance, pName);
}
