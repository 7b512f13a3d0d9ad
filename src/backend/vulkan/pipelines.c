#include "backend/vulkan/pipelines.h"

#include "base/file.h"
#include "config.h"

#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

typedef struct shader_code {
    const char *name;
    const uint32_t *words;
    size_t size;
} shader_code;

/* The build writes this. A shader that its compiler could not make has no words. */
#include "embedded_shaders.h"

static const VkSpecializationMapEntry constant_entries[] = {
    {0, offsetof(kernel, THREADS), sizeof(uint32_t)}, /* the size of a workgroup */
#define NUMBER(name) {__LINE__, offsetof(kernel, name), sizeof(uint32_t)},
#define FLAG NUMBER
#include "backend/vulkan/shaders/constants.h"
};

/* Drivers trust the data of a cache, so the file starts with a hash of the rest, seeded by this. */
enum { CACHE_VERSION = 1 };

const char *shader_name(shader which) {
    return embedded_shaders[which].name;
}

uint64_t shaders_fingerprint(void) {
    uint64_t hash = 0;
    for (shader which = 0; which < SHADER_COUNT; which++)
        hash =
            XXH3_64bits_withSeed(embedded_shaders[which].words, embedded_shaders[which].size, hash);
    return hash;
}

static slice checked_cache_data(const file_map *file) {
    uint64_t stored;
    if (file->size <= sizeof stored)
        return (slice){0};
    memcpy(&stored, file->data, sizeof stored);
    const slice data = {(const char *)file->data + sizeof stored, file->size - sizeof stored};
    return stored == XXH3_64bits_withSeed(data.data, data.size, CACHE_VERSION) ? data : (slice){0};
}

/* Without the file, the next start is only slower. */
static void save_cache(pipeline_set *self) {
    size_t size = 0;
    const VkDevice logical = self->owner->device;
    if (!self->cache_path ||
        vk.GetPipelineCacheData(logical, self->cache, &size, NULL) != VK_SUCCESS ||
        size == self->saved_size)
        return;
    uint64_t *file = malloc(sizeof *file + size);
    if (file && vk.GetPipelineCacheData(logical, self->cache, &size, file + 1) == VK_SUCCESS) {
        file[0] = XXH3_64bits_withSeed(file + 1, size, CACHE_VERSION);
        file_write(self->cache_path, FILE_REPLACE | FILE_PRIVATE,
                   (slice){(const char *)file, sizeof *file + size}, NULL);
        self->saved_size = size;
    }
    free(file);
}

stoker_status pipeline_set_open(pipeline_set *self, const gpu *owner, const char *cache_path,
                                stoker_error *error) {
    *self = (pipeline_set){.owner = owner, .cache_path = cache_path};
    TRY(VK(CreatePipelineLayout, owner->device,
           VK_INFO(VkPipelineLayoutCreateInfo, PIPELINE_LAYOUT_CREATE_INFO,
                   .pushConstantRangeCount = 1,
                   .pPushConstantRanges =
                       &(VkPushConstantRange){VK_SHADER_STAGE_COMPUTE_BIT, 0, ARGUMENT_BYTES}),
           NULL, &self->layout));
    file_map file = {0};
    const bool stored = cache_path && file_map_open(cache_path, &file, NULL) == STOKER_OK;
    const slice data = checked_cache_data(&file);
    self->saved_size = data.size;
    const stoker_status status =
        VK(CreatePipelineCache, owner->device,
           VK_INFO(VkPipelineCacheCreateInfo, PIPELINE_CACHE_CREATE_INFO,
                   .initialDataSize = data.size, .pInitialData = data.data),
           NULL, &self->cache);
    if (stored)
        file_map_close(&file);
    return status;
}

void pipeline_set_close(pipeline_set *self) {
    if (!self->owner)
        return;
    const VkDevice logical = self->owner->device;
    for (size_t i = 0; i < self->compiled; i++)
        vk.DestroyPipeline(logical, self->pipelines.items[i].handle, NULL);
    for (shader which = 0; which < SHADER_COUNT; which++)
        vk.DestroyShaderModule(logical, self->modules[which], NULL);
    vk.DestroyPipelineCache(logical, self->cache, NULL);
    vk.DestroyPipelineLayout(logical, self->layout, NULL);
    free(self->pipelines.items);
    *self = (pipeline_set){0};
}

int pipeline_set_add(pipeline_set *self, const kernel *key) {
    for (size_t i = 0; i < self->pipelines.count; i++)
        if (memcmp(&self->pipelines.items[i].key, key, sizeof *key) == 0)
            return (int)i;
    return ARRAY_PUSH(&self->pipelines, (pipeline){*key}) ? (int)self->pipelines.count - 1 : -1;
}

static void compile_task(void *context, size_t index, int worker) {
    (void)worker;
    const pipeline_set *self = context;
    pipeline *made = &self->pipelines.items[self->compiled + index];
    const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroup = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
        .requiredSubgroupSize = made->key.SUBGROUP,
    };
    const VkPipelineShaderStageCreateInfo stage = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
        .pNext = self->owner->info.sets_subgroup ? &subgroup : NULL,
        .flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
        .stage = VK_SHADER_STAGE_COMPUTE_BIT,
        .module = self->modules[made->key.shader],
        .pName = "main",
        .pSpecializationInfo = &(VkSpecializationInfo){COUNT_OF(constant_entries), constant_entries,
                                                       sizeof made->key, &made->key},
    };
    made->result =
        vk.CreateComputePipelines(self->owner->device, self->cache, 1,
                                  VK_INFO(VkComputePipelineCreateInfo, COMPUTE_PIPELINE_CREATE_INFO,
                                          .stage = stage, .layout = self->layout),
                                  NULL, &made->handle);
}

stoker_status pipeline_set_compile(pipeline_set *self, thread_pool *pool, stoker_error *error) {
    if (self->compiled == self->pipelines.count)
        return STOKER_OK;
    for (size_t i = self->compiled; i < self->pipelines.count; i++) {
        const shader which = self->pipelines.items[i].key.shader;
        if (!self->modules[which])
            TRY(VK(CreateShaderModule, self->owner->device,
                   VK_INFO(VkShaderModuleCreateInfo, SHADER_MODULE_CREATE_INFO,
                           .codeSize = embedded_shaders[which].size,
                           .pCode = embedded_shaders[which].words),
                   NULL, &self->modules[which]));
    }
    thread_pool_for(pool, self->pipelines.count - self->compiled, compile_task, self);
    self->compiled = self->pipelines.count;
    save_cache(self);
    return STOKER_OK;
}
