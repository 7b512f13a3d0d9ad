#include "backend/vulkan/api.h"

#include "base/machine.h"
#include "base/thread.h"

vulkan_api vk;

static mutex opening = PTHREAD_MUTEX_INITIALIZER;

stoker_status vulkan_status(VkResult result, const char *call, stoker_error *error) {
    switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY:
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
        return FAIL(error, STOKER_NO_MEMORY, "%s: the %s is out of memory", call,
                    result == VK_ERROR_OUT_OF_HOST_MEMORY ? "host" : "GPU");
    case VK_ERROR_DEVICE_LOST:
        return FAIL(error, STOKER_DEVICE, "%s: the GPU was lost", call);
    case VK_ERROR_INCOMPATIBLE_DRIVER:
        return FAIL(error, STOKER_DEVICE,
                    "there is no Vulkan driver; for Intel and AMD GPUs install Mesa's "
                    "(mesa-vulkan-drivers, vulkan-intel or vulkan-radeon)");
    default:
        return result >= 0 ? STOKER_OK
                           : FAIL(error, STOKER_DEVICE, "%s failed with error %d", call, result);
    }
}

static stoker_status create_instance(stoker_error *error) {
    const char *reason = "it has no entry point";
    void *loader = library_open("libvulkan.so.1", &reason);
    const PFN_vkGetInstanceProcAddr find =
        loader ? (PFN_vkGetInstanceProcAddr)library_function(loader, "vkGetInstanceProcAddr")
               : NULL;
    if (!find)
        return FAIL(error, STOKER_DEVICE,
                    "the Vulkan loader did not open (%s); install libvulkan1 or vulkan-icd-loader",
                    reason);
    const PFN_vkCreateInstance create = (PFN_vkCreateInstance)find(NULL, "vkCreateInstance");
    vulkan_api opened = {.GetInstanceProcAddr = find};
    const VkApplicationInfo *application =
        VK_INFO(VkApplicationInfo, APPLICATION_INFO, .pEngineName = "stoker",
                .apiVersion = VK_API_VERSION_1_3);
    TRY(vulkan_status(
        create(VK_INFO(VkInstanceCreateInfo, INSTANCE_CREATE_INFO, .pApplicationInfo = application),
               NULL, &opened.instance),
        "vkCreateInstance", error));
#define LOAD(name)                                                                                 \
    if (!(opened.name = (PFN_vk##name)find(opened.instance, "vk" #name)))                          \
        return FAIL(error, STOKER_DEVICE, "the Vulkan loader is too old: it lacks vk" #name);
    VULKAN_FUNCTIONS(LOAD)
#undef LOAD
    vk = opened;
    return STOKER_OK;
}

stoker_status vulkan_open(stoker_error *error) {
    mutex_lock(&opening);
    const stoker_status status = vk.instance ? STOKER_OK : create_instance(error);
    mutex_unlock(&opening);
    return status;
}
