/* Lists of work for the GPU, recorded once as command buffers and run many times. */
#pragma once

#include "backend/vulkan/pipelines.h"

typedef struct grid {
    int x, y, z;
} grid;

/* A dispatch, or if `target` is set a copy; a copy with no `source` writes zeros. */
typedef struct command {
    int pipeline;
    grid groups;
    uint8_t arguments[ARGUMENT_BYTES];
    VkBuffer source, target;
    VkBufferCopy range;
    bool overlaps;  /* it may run beside the command before it */
    double seconds; /* an estimate */
} command;

typedef struct command_list {
    ARRAY(command) commands;
    bool failed; /* memory ran out */
} command_list;

void command_add(command_list *list, const command *added);
void command_copy(command_list *list, const gpu_buffer *source, uint64_t from,
                  const gpu_buffer *target, uint64_t to, uint64_t size);

/* A list, cut into submissions short enough for the desktop and the kernel's watchdog. A zeroed
 * recording can be freed. */
typedef struct recording {
    ARRAY(VkCommandBuffer) parts;
    /* If it is profiled: a timestamp before the first command and after each. */
    VkQueryPool timestamps;
    command_list profiled;
} recording;

typedef struct command_queue {
    const gpu *owner;
    pipeline_set *pipelines;
    VkFence fences[2];
    gpu_buffer marks; /* some kernels cancel a job in silence, so each part writes that it ended */
    bool pending[2];
} command_queue;

/* command_queue_close may follow a failure too. */
stoker_status command_queue_open(command_queue *self, const gpu *owner, pipeline_set *pipelines,
                                 stoker_error *error);
void command_queue_close(command_queue *self);

/* The list's pipelines must be compiled. Empties the list, also on failure. */
stoker_status recording_create(command_queue *queue, command_list *list, bool profiled,
                               recording *created, stoker_error *error);
void recording_free(const command_queue *queue, recording *freed);

/* Returns with the last parts still running. */
stoker_status command_queue_submit(command_queue *self, const recording *work, stoker_error *error);
/* `seconds` is how long the caller expects to wait, or 0. */
stoker_status command_queue_finish(command_queue *self, double seconds, stoker_error *error);
/* Records, runs and empties the list. */
stoker_status command_queue_run(command_queue *self, command_list *list, stoker_error *error);
