/* Tensors whose rows come from other tensors. */
#include "format/tensor_view.h"

#include "base/thread.h"

#include <stdatomic.h>
#include <string.h>

typedef struct view {
    tensor source;
    selection kept;
} view;

static const view *make_view(arena *owner, const tensor *source, selection kept) {
    return arena_copy(owner, &(view){*source, kept}, sizeof(view));
}

static int64_t selected_index(const selection *kept, int64_t index) {
    const int64_t unit = index / kept->unit;
    return (unit / kept->count * kept->period + kept->order[unit % kept->count]) * kept->unit +
           index % kept->unit;
}

static const uint8_t *locate_selected_row(const tensor *self, int64_t row) {
    const view *from = self->origin;
    return tensor_row(&from->source, selected_index(&from->kept, row));
}

void tensor_select_rows(arena *owner, tensor *changed, selection kept) {
    changed->origin = make_view(owner, changed, kept);
    changed->locate_row = locate_selected_row;
    changed->data = NULL;
    changed->shape[1] = changed->shape[1] / kept.period * kept.count;
}

static const uint8_t *locate_stacked_row(const tensor *self, int64_t row) {
    const tensor *parts = self->origin;
    return tensor_row(&parts[row / parts->shape[1]], row % parts->shape[1]);
}

tensor tensor_stack(const tensor *parts, int64_t count) {
    tensor stack = parts[0];
    stack.dims = 3;
    stack.shape[2] = count;
    stack.data = NULL;
    stack.locate_row = locate_stacked_row;
    stack.origin = parts;
    for (int64_t i = 0; i < count; i++)
        stack.mapped &= parts[i].mapped;
    return stack;
}

enum { ROW_ABSENT, ROW_BEING_WRITTEN, ROW_READY };

typedef struct computed_rows {
    row_writer *write;
    const void *context;
    uint8_t *bytes; /* fresh pages, which cost nothing until they are written */
    atomic_uchar *states;
} computed_rows;

static const uint8_t *locate_computed_row(const tensor *self, int64_t row) {
    const computed_rows *rows = self->origin;
    uint8_t *bytes = rows->bytes + (size_t)row * self->row_bytes;
    atomic_uchar *state = &rows->states[row];
    unsigned char seen = atomic_load(state);
    if (seen == ROW_ABSENT && atomic_compare_exchange_strong(state, &seen, ROW_BEING_WRITTEN)) {
        rows->write(rows->context, row, bytes);
        atomic_store(state, ROW_READY);
    }
    while (atomic_load(state) != ROW_READY)
        thread_yield();
    return bytes;
}

void tensor_compute_rows(arena *owner, tensor *changed, row_writer *write, const void *context) {
    const size_t count = (size_t)tensor_row_count(changed);
    changed->row_bytes = type_size(changed->type, (size_t)changed->shape[0]);
    const computed_rows rows = {write, context, arena_alloc(owner, count, changed->row_bytes),
                                ARENA_NEW(owner, atomic_uchar, count)};
    changed->origin = arena_copy(owner, &rows, sizeof rows);
    changed->locate_row = locate_computed_row;
    changed->data = NULL;
    changed->mapped = false;
}

static void write_f32_row(const void *context, int64_t row, uint8_t *bytes) {
    const tensor *source = &((const view *)context)->source;
    type_decode(source->type, tensor_row(source, row), (float *)bytes, (size_t)source->shape[0]);
}

void tensor_widen_to_f32(arena *owner, tensor *changed) {
    if (changed->type == TYPE_F32)
        return;
    const view *from = make_view(owner, changed, (selection){0});
    changed->type = TYPE_F32;
    tensor_compute_rows(owner, changed, write_f32_row, from);
}

/* Weights can move only in whole blocks. Widening loses nothing. */
static void make_movable(arena *owner, tensor *changed, int64_t unit) {
    if (unit % type_traits_of(changed->type)->block_weights != 0)
        tensor_widen_to_f32(owner, changed);
}

static void write_selected_columns(const void *context, int64_t row, uint8_t *bytes) {
    const view *from = context;
    const selection *kept = &from->kept;
    const uint8_t *source = tensor_row(&from->source, row);
    const size_t size = type_size(from->source.type, (size_t)kept->unit);
    for (int64_t period = 0; period < from->source.shape[0] / kept->unit; period += kept->period)
        for (int64_t i = 0; i < kept->count; i++, bytes += size)
            memcpy(bytes, source + (size_t)(period + kept->order[i]) * size, size);
}

void tensor_select_columns(arena *owner, tensor *changed, selection kept) {
    make_movable(owner, changed, kept.unit);
    const view *from = make_view(owner, changed, kept);
    changed->shape[0] = changed->shape[0] / kept.period * kept.count;
    tensor_compute_rows(owner, changed, write_selected_columns, from);
}

static void write_transposed_row(const void *context, int64_t row, uint8_t *bytes) {
    const tensor *source = &((const view *)context)->source;
    const size_t size = type_size(source->type, 1);
    const size_t offset = (size_t)(row % source->shape[0]) * size;
    const int64_t first = row / source->shape[0] * source->shape[1];
    for (int64_t i = 0; i < source->shape[1]; i++, bytes += size)
        memcpy(bytes, tensor_row(source, first + i) + offset, size);
}

void tensor_transpose(arena *owner, tensor *changed) {
    make_movable(owner, changed, 1);
    const view *from = make_view(owner, changed, (selection){0});
    const int64_t columns = changed->shape[0];
    changed->dims = MAX(changed->dims, 2);
    changed->shape[0] = changed->shape[1];
    changed->shape[1] = columns;
    tensor_compute_rows(owner, changed, write_transposed_row, from);
}
