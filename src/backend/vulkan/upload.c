/* Uploads the weights: all threads pack one half of a small staging buffer while the GPU copies the
 * other, and the file's pages are let go behind them, so one copy stays resident. */
#include "backend/vulkan/formats.h"
#include "backend/vulkan/weights.h"

#include <stdlib.h>

enum { BATCH_BYTES = 32 << 20, PIECE_BYTES = 128 << 10 };

/* Whole tiles of a matrix, or bytes of a vector. */
typedef struct piece {
    const region *place;
    uint64_t offset, size, staged_at;
    float bound;
} piece;

typedef struct upload {
    command_queue *queue;
    thread_pool *pool;
    gpu_buffer staging;
    uint64_t batch_bytes, filled;
    size_t batch_count;
    ARRAY(piece) pieces;
    recording copying;
    uint8_t *tiles; /* one for each worker, since the staging buffer may be uncached */
    size_t largest_tile;
} upload;

static stoker_status allocate_buffers(gpu_weights *self, const gpu *owner, stoker_error *error) {
    region **regions = self->regions.items;
    if (!(self->buffers = ARENA_NEW(&self->memory, gpu_buffer, self->regions.count)))
        return FAIL_MEMORY(error);
    for (size_t first = 0, end; first < self->regions.count; first = end) {
        const uint64_t base = regions[first]->offset;
        for (end = first + 1;
             end < self->regions.count &&
             regions[end]->offset + regions[end]->size - base <= self->largest_buffer;)
            end++;
        gpu_buffer *shared = &self->buffers[self->buffer_count++];
        TRY(gpu_buffer_create(owner, regions[end - 1]->offset + regions[end - 1]->size - base,
                              MEMORY_DEVICE, shared, error));
        for (size_t i = first; i < end; i++) {
            regions[i]->buffer = shared;
            regions[i]->offset -= base;
            regions[i]->start = shared->start + regions[i]->offset;
        }
    }
    return STOKER_OK;
}

static void pack_task(void *context, size_t index, int worker) {
    const upload *self = context;
    piece *next = &self->pieces.items[index];
    uint8_t *staged = self->staging.mapped + next->staged_at;
    const gpu_matrix *weights = next->place->matrix;
    if (!weights) {
        memcpy(staged, (const uint8_t *)next->place->data + next->offset, next->size);
        return;
    }
    const size_t size = tile_bytes(weights->type, weights->columns);
    const uint64_t stack_tiles = (uint64_t)DIV_UP(weights->rows, TILE_ROWS);
    uint8_t *tile = self->tiles + (size_t)worker * self->largest_tile;
    float bound = 0;
    for (uint64_t done = 0; done < next->size; done += size) {
        const uint64_t number = (next->offset + done) / size;
        const int stacked = (int)(number / stack_tiles),
                  first = (int)(number % stack_tiles) * TILE_ROWS;
        memset(tile, 0, size);
        for (int row = 0; stacked < weights->count && row < MIN(TILE_ROWS, weights->rows - first);
             row++) {
            int64_t source_row;
            const matrix *part = gpu_matrix_source(weights, stacked, first + row, &source_row);
            const float own = format_pack_row(weights->type, weights->columns,
                                              matrix_row(part, source_row), row, tile);
            bound = MAX(bound, own);
        }
        memcpy(staged + done, tile, size);
    }
    next->bound = bound;
}

static void release_source(const gpu_matrix *weights) {
    for (const matrix *part = weights->parts; part < weights->parts + weights->part_count; part++) {
        const int64_t last = matrix_source_row(part, (int64_t)part->rows * part->count - 1);
        tensor_release_rows(part->source, part->first_row, last + 1 - part->first_row);
    }
}

static stoker_status finish_copying(upload *self, stoker_error *error) {
    const stoker_status status = command_queue_finish(self->queue, 0, error);
    recording_free(self->queue, &self->copying);
    return status;
}

static stoker_status send_batch(upload *self, stoker_error *error) {
    thread_pool_for(self->pool, self->pieces.count, pack_task, self);
    TRY(finish_copying(self, error));
    command_list copies = {0};
    const piece *pieces = self->pieces.items;
    for (size_t first = 0, end = 0; first < self->pieces.count; first = end) {
        const region *place = pieces[first].place;
        uint64_t size = 0;
        for (; end < self->pieces.count && pieces[end].place == place; end++) {
            size += pieces[end].size;
            if (place->matrix)
                place->matrix->bound = MAX(place->matrix->bound, pieces[end].bound);
        }
        command_copy(&copies, &self->staging, pieces[first].staged_at, place->buffer,
                     place->offset + pieces[first].offset, size);
        if (place->matrix && pieces[first].offset + size == place->size)
            release_source(place->matrix);
    }
    self->pieces.count = 0;
    self->filled = 0;
    self->batch_count++;
    TRY(recording_create(self->queue, &copies, false, &self->copying, error));
    return command_queue_submit(self->queue, &self->copying, error);
}

static stoker_status send_region(upload *self, const region *place, stoker_error *error) {
    const uint64_t unit =
        place->matrix ? tile_bytes(place->matrix->type, place->matrix->columns) : 4;
    const uint64_t most = MAX(PIECE_BYTES / unit, 1) * unit;
    for (uint64_t offset = 0; offset < place->size; offset += most) {
        const uint64_t size = MIN(most, place->size - offset);
        if (self->filled + size > self->batch_bytes)
            TRY(send_batch(self, error));
        if (!ARRAY_PUSH(&self->pieces,
                        (piece){place, offset, size,
                                self->batch_count % 2 * self->batch_bytes + self->filled}))
            return FAIL_MEMORY(error);
        self->filled += size;
    }
    return STOKER_OK;
}

static stoker_status send_all(upload *self, const gpu_weights *weights,
                              const stoker_observer *observer, stoker_error *error) {
    for (size_t i = 0; i < weights->regions.count; i++) {
        const gpu_matrix *each = weights->regions.items[i]->matrix;
        self->largest_tile =
            MAX(self->largest_tile, each ? tile_bytes(each->type, each->columns) : 1);
    }
    self->batch_bytes = MAX(MIN(weights->size, BATCH_BYTES), self->largest_tile);
    if (!(self->tiles = calloc((size_t)thread_pool_size(self->pool), self->largest_tile)))
        return FAIL_MEMORY(error);
    TRY(gpu_buffer_create(self->queue->owner, 2 * self->batch_bytes, MEMORY_HOST, &self->staging,
                          error));
    uint64_t sent = 0;
    for (size_t i = 0; i < weights->regions.count; sent += weights->regions.items[i++]->size) {
        if (!report_progress(observer, "loading", sent, weights->size))
            return FAIL(error, STOKER_CANCELLED, "loading was cancelled");
        TRY(send_region(self, weights->regions.items[i], error));
    }
    TRY(send_batch(self, error));
    report_progress(observer, "loading", weights->size, weights->size);
    return STOKER_OK;
}

stoker_status gpu_weights_upload(gpu_weights *self, command_queue *queue, thread_pool *pool,
                                 const stoker_observer *observer, stoker_error *error) {
    TRY(allocate_buffers(self, queue->owner, error));
    upload sending = {.queue = queue, .pool = pool};
    const stoker_status status = send_all(&sending, self, observer, error);
    const stoker_status finished = finish_copying(&sending, status == STOKER_OK ? error : NULL);
    gpu_buffer_free(queue->owner, &sending.staging);
    free(sending.pieces.items);
    free(sending.tiles);
    return status == STOKER_OK ? finished : status;
}
