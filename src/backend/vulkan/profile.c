#include "backend/vulkan/profile.h"

#include <stdlib.h>

/* Dispatches of one kernel on one grid, with whatever ran beside them. */
typedef struct profile_line {
    const command *first;
    int count;
    double microseconds;
} profile_line;

static int slowest_first(const void *a, const void *b) {
    const double difference =
        ((const profile_line *)b)->microseconds - ((const profile_line *)a)->microseconds;
    return (difference > 0) - (difference < 0);
}

static void report_line(const command_queue *queue, const profile_line *line,
                        const stoker_observer *observer) {
    const command *first = line->first;
    const kernel *key =
        first->target ? &(kernel){0} : &queue->pipelines->pipelines.items[first->pipeline].key;
    report(observer, STOKER_LOG_INFO,
           "%9.1f us = %3d x %7.1f  %-18s grid %dx%dx%d, %u threads, tiles %ux%u, %u columns",
           line->microseconds, line->count, line->microseconds / line->count,
           first->target ? "copy" : shader_name(key->shader), first->groups.x,
           MAX(first->groups.y, 1), MAX(first->groups.z, 1), key->THREADS, key->ROW_TILES,
           key->TOKEN_TILES, key->COLUMNS);
}

void profile_report(const command_queue *queue, const recording *work, const step_shape *shape,
                    const stoker_observer *observer) {
    const size_t count = work->profiled.commands.count;
    const double tick = queue->owner->info.properties.limits.timestampPeriod / 1000;
    uint64_t *stamps = calloc(count + 1, sizeof *stamps);
    profile_line *lines = calloc(count + 1, sizeof *lines);
    if (stamps && lines &&
        vk.GetQueryPoolResults(queue->owner->device, work->timestamps, 0, (uint32_t)count + 1,
                               (count + 1) * sizeof *stamps, stamps, sizeof *stamps,
                               VK_QUERY_RESULT_64_BIT) == VK_SUCCESS) {
        size_t line_count = 0, last = 0;
        for (size_t i = 0; i < count; i = last + 1) {
            const command *next = &work->profiled.commands.items[i];
            for (last = i; last + 1 < count && work->profiled.commands.items[last + 1].overlaps;)
                last++;
            profile_line *line = lines;
            while (line->first && (line->first->pipeline != next->pipeline ||
                                   memcmp(&line->first->groups, &next->groups, sizeof(grid)) != 0))
                line++;
            line_count += !line->first;
            *line =
                (profile_line){next, line->count + 1,
                               line->microseconds + (double)(stamps[last + 1] - stamps[i]) * tick};
        }
        qsort(lines, line_count, sizeof *lines, slowest_first);
        report(observer, STOKER_LOG_INFO,
               "profile of a step of %d rows, up to position %d: %.1f us in %zu commands",
               shape->rows, MAX(shape->classes[0].depth, shape->classes[1].depth),
               (double)(stamps[count] - stamps[0]) * tick, count);
        for (size_t i = 0; i < line_count; i++)
            report_line(queue, &lines[i], observer);
    }
    free(stamps);
    free(lines);
}
