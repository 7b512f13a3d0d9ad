#include "backend/vulkan/commands.h"

#include "base/thread.h"

#include <stdlib.h>

static const double part_seconds = 0.1;
/* A thread that sleeps can wake a tenth of a reply's step late, so it polls for the last part. */
static const double polling_seconds = 0.001;
static const uint64_t patience_ns = 120000000000;

enum { STAGES = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT };

void command_add(command_list *list, const command *added) {
    list->failed |= !ARRAY_PUSH(&list->commands, *added);
}

void command_copy(command_list *list, const gpu_buffer *source, uint64_t from,
                  const gpu_buffer *target, uint64_t to, uint64_t size) {
    command_add(list, &(command){.source = source ? source->handle : VK_NULL_HANDLE,
                                 .target = target->handle,
                                 .range = {from, to, size}});
}

stoker_status command_queue_open(command_queue *self, const gpu *owner, pipeline_set *pipelines,
                                 stoker_error *error) {
    *self = (command_queue){.owner = owner, .pipelines = pipelines};
    for (int side = 0; side < 2; side++)
        TRY(VK(CreateFence, owner->device, VK_INFO(VkFenceCreateInfo, FENCE_CREATE_INFO), NULL,
               &self->fences[side]));
    return gpu_buffer_create(owner, 2 * sizeof(uint32_t), MEMORY_HOST, &self->marks, error);
}

void command_queue_close(command_queue *self) {
    if (!self->owner)
        return;
    for (int side = 0; side < 2; side++)
        vk.DestroyFence(self->owner->device, self->fences[side], NULL);
    gpu_buffer_free(self->owner, &self->marks);
    *self = (command_queue){0};
}

static void barrier(VkCommandBuffer part, VkPipelineStageFlags before, VkPipelineStageFlags after) {
    vk.CmdPipelineBarrier(
        part, before, after, 0, 1,
        VK_INFO(VkMemoryBarrier, MEMORY_BARRIER,
                .srcAccessMask = before == VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
                                     ? VK_ACCESS_SHADER_WRITE_BIT
                                     : VK_ACCESS_MEMORY_WRITE_BIT,
                .dstAccessMask = after == VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
                                     ? VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT
                                     : VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT),
        0, NULL, 0, NULL);
}

static stoker_status record_command(const command_queue *queue, VkCommandBuffer part,
                                    const command *next, stoker_error *error) {
    if (next->source) {
        vk.CmdCopyBuffer(part, next->source, next->target, 1, &next->range);
    } else if (next->target) {
        vk.CmdFillBuffer(part, next->target, next->range.dstOffset, next->range.size, 0);
    } else {
        const pipeline *used = &queue->pipelines->pipelines.items[next->pipeline];
        if (used->result != VK_SUCCESS)
            return FAIL(error, STOKER_UNSUPPORTED,
                        "the GPU's driver could not compile the %s kernel (error %d)",
                        shader_name(used->key.shader), used->result);
        vk.CmdBindPipeline(part, VK_PIPELINE_BIND_POINT_COMPUTE, used->handle);
        vk.CmdPushConstants(part, queue->pipelines->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                            ARGUMENT_BYTES, next->arguments);
        vk.CmdDispatch(part, (uint32_t)next->groups.x, (uint32_t)MAX(next->groups.y, 1),
                       (uint32_t)MAX(next->groups.z, 1));
    }
    return STOKER_OK;
}

/* Records commands from `*done` on until the part is long enough. */
static stoker_status record_part(const command_queue *queue, const command_list *list, size_t *done,
                                 recording *work, stoker_error *error) {
    if (!ARRAY_RESERVE(&work->parts, work->parts.count + 1))
        return FAIL_MEMORY(error);
    VkCommandBuffer part;
    TRY(VK(AllocateCommandBuffers, queue->owner->device,
           VK_INFO(VkCommandBufferAllocateInfo, COMMAND_BUFFER_ALLOCATE_INFO,
                   .commandPool = queue->owner->command_pool, .commandBufferCount = 1),
           &part));
    const size_t side = work->parts.count % 2;
    work->parts.items[work->parts.count++] = part;
    TRY(VK(BeginCommandBuffer, part, VK_INFO(VkCommandBufferBeginInfo, COMMAND_BUFFER_BEGIN_INFO)));
    if (work->timestamps && *done == 0) {
        vk.CmdResetQueryPool(part, work->timestamps, 0, (uint32_t)list->commands.count + 1);
        vk.CmdWriteTimestamp(part, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, work->timestamps, 0);
    }
    double seconds = 0;
    for (const size_t first = *done; *done < list->commands.count; ++*done) {
        const command *next = &list->commands.items[*done];
        if (*done > first && seconds + next->seconds > part_seconds)
            break;
        if (*done > first && !next->overlaps) {
            const VkPipelineStageFlags stages =
                next->target || next[-1].target ? STAGES : VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
            barrier(part, stages, stages);
        }
        TRY(record_command(queue, part, next, error));
        /* A timestamp would keep commands from overlapping. */
        for (size_t i = *done;
             work->timestamps && (*done + 1 == list->commands.count || !next[1].overlaps); i--) {
            vk.CmdWriteTimestamp(part, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, work->timestamps,
                                 (uint32_t)i + 1);
            if (!list->commands.items[i].overlaps)
                break;
        }
        seconds += next->seconds;
    }

    barrier(part, STAGES, STAGES);
    vk.CmdFillBuffer(part, queue->marks.handle, side * sizeof(uint32_t), sizeof(uint32_t), 1);
    barrier(part, STAGES, VK_PIPELINE_STAGE_HOST_BIT);
    return VK(EndCommandBuffer, part);
}

stoker_status recording_create(command_queue *queue, command_list *list, bool profiled,
                               recording *created, stoker_error *error) {
    *created = (recording){0};
    stoker_status status = list->failed ? FAIL_MEMORY(error) : STOKER_OK;
    if (status == STOKER_OK && profiled)
        status = VK(CreateQueryPool, queue->owner->device,
                    VK_INFO(VkQueryPoolCreateInfo, QUERY_POOL_CREATE_INFO,
                            .queryType = VK_QUERY_TYPE_TIMESTAMP,
                            .queryCount = (uint32_t)list->commands.count + 1),
                    NULL, &created->timestamps);
    for (size_t done = 0; status == STOKER_OK && done < list->commands.count;)
        status = record_part(queue, list, &done, created, error);
    if (profiled)
        created->profiled = *list;
    else
        free(list->commands.items);
    *list = (command_list){0};
    if (status != STOKER_OK)
        recording_free(queue, created);
    return status;
}

void recording_free(const command_queue *queue, recording *freed) {
    if (freed->parts.count)
        vk.FreeCommandBuffers(queue->owner->device, queue->owner->command_pool,
                              (uint32_t)freed->parts.count, freed->parts.items);
    if (freed->timestamps)
        vk.DestroyQueryPool(queue->owner->device, freed->timestamps, NULL);
    free(freed->parts.items);
    free(freed->profiled.commands.items);
    *freed = (recording){0};
}

static volatile uint32_t *mark_of(const command_queue *self, size_t side) {
    return (volatile uint32_t *)self->marks.mapped + side;
}

static stoker_status wait_for(command_queue *self, size_t side, double expected,
                              stoker_error *error) {
    if (!self->pending[side])
        return STOKER_OK;
    self->pending[side] = false;
    const VkDevice logical = self->owner->device;
    VkResult result = VK_NOT_READY;
    if (expected > polling_seconds)
        result = vk.WaitForFences(logical, 1, &self->fences[side], VK_TRUE,
                                  (uint64_t)((expected - polling_seconds) * 1e9));
    for (const double end = clock_seconds() + 2 * polling_seconds;
         expected > 0 && result > VK_SUCCESS && clock_seconds() < end;)
        result = vk.GetFenceStatus(logical, self->fences[side]);
    if (result > VK_SUCCESS)
        result =
            vk.WaitForFences(logical, 1, &self->fences[side], VK_TRUE,
                             self->owner->info.kind == DEVICE_SOFTWARE ? UINT64_MAX : patience_ns);
    TRY(vulkan_status(result, "vkWaitForFences", error));
    if (result == VK_TIMEOUT)
        return FAIL(error, STOKER_DEVICE, "the GPU stopped answering");
    if (!*mark_of(self, side))
        return FAIL(error, STOKER_DEVICE, "the GPU's driver cancelled work before its end");
    return VK(ResetFences, logical, 1, &self->fences[side]);
}

/* After any failure, nothing is in use any more and nothing more can be trusted. */
static stoker_status settle(command_queue *self, stoker_status status, stoker_error *error) {
    if (status == STOKER_OK)
        return status;
    vk.DeviceWaitIdle(self->owner->device);
    if (error)
        error->status = STOKER_DEVICE;
    return STOKER_DEVICE;
}

stoker_status command_queue_submit(command_queue *self, const recording *work,
                                   stoker_error *error) {
    for (size_t i = 0; i < work->parts.count; i++) {
        const size_t side = i % 2;
        TRY(settle(self, wait_for(self, side, 0, error), error));
        *mark_of(self, side) = 0;
        TRY(settle(self,
                   VK(QueueSubmit, self->owner->queue, 1,
                      VK_INFO(VkSubmitInfo, SUBMIT_INFO, .commandBufferCount = 1,
                              .pCommandBuffers = &work->parts.items[i]),
                      self->fences[side]),
                   error));
        self->pending[side] = true;
    }
    return STOKER_OK;
}

stoker_status command_queue_finish(command_queue *self, double seconds, stoker_error *error) {
    /* An integrated GPU shares its power with the CPU. */
    const bool polls = seconds < part_seconds && self->owner->info.kind == DEVICE_DISCRETE_GPU;
    for (size_t side = 0; side < 2; side++)
        TRY(settle(self, wait_for(self, side, polls ? seconds : 0, error), error));
    return STOKER_OK;
}

stoker_status command_queue_run(command_queue *self, command_list *list, stoker_error *error) {
    recording work;
    TRY(recording_create(self, list, false, &work, error));
    stoker_status status = command_queue_submit(self, &work, error);
    if (status == STOKER_OK)
        status = command_queue_finish(self, polling_seconds, error);
    recording_free(self, &work);
    return status;
}
