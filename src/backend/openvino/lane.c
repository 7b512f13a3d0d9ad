#include "backend/openvino/lane.h"

#include "base/machine.h"

#include <stdlib.h>

enum { TENSOR_ALIGNMENT = 4096, TOLERATED_SLOTS = 512 };

stoker_status request_bind(ov_request *request, bool is_output, size_t index, element type,
                           dims shape, void *data, stoker_error *error) {
    ov_tensor *bound;
    TRY(runtime_check(
        ov.tensor_create_from_host_ptr(type, (ov_shape){shape.rank, shape.at}, data, &bound),
        "make a tensor", error));
    const int result = is_output
                           ? ov.infer_request_set_output_tensor_by_index(request, index, bound)
                           : ov.infer_request_set_input_tensor_by_index(request, index, bound);
    ov.tensor_free(bound);
    return runtime_check(result, "take a tensor", error);
}

static bool is_stateful(const lane *self) {
    return self->rung->many_rows.options.rows == 0;
}

static int first_seen(const graph *model, page_pool pool, int position) {
    return pool == POOL_WINDOW ? MAX(position - model->window + 1, 0) : 0;
}

static bool is_past(const port *input) {
    return input->kind == PORT_KEYS || input->kind == PORT_VALUES;
}

/* Steps through the tensors of a lane's past, in the order of a program's inputs. */
typedef struct past_cursor {
    size_t index, end; /* of the input, and of its bytes in `past` */
    page_pool pool;
    dense_rows rows;
} past_cursor;

static bool next_past(const lane *self, const host_cache *pages, const program *reader,
                      past_cursor *at) {
    at->index += at->rows.source != NULL;
    while (at->index < reader->inputs.count && !is_past(&reader->inputs.items[at->index]))
        at->index++;
    if (at->index == reader->inputs.count)
        return false;
    const port *input = &reader->inputs.items[at->index];
    at->pool = cache_pool(cache_of(pages->model, input->owner));
    const int slots = (int)self->positions[at->pool].count;
    const int base = is_stateful(self) && slots > 0 ? self->positions[at->pool].items[0] : 0;
    at->rows = (dense_rows){input, self->past ? self->past + at->end : NULL, slots, base};
    at->end += ROUND_UP(dense_rows_bytes(pages, input, slots), TENSOR_ALIGNMENT);
    return true;
}

/* A lane without a past binds empty tensors. */
static stoker_status bind_past(const lane *self, const host_cache *pages, const program *reader,
                               ov_request *request, stoker_error *error) {
    static max_align_t nothing;
    for (past_cursor at = {0}; next_past(self, pages, reader, &at);) {
        dims shape = at.rows.source->shape;
        shape.at[2] = self->past ? at.rows.slots : 0;
        TRY(request_bind(request, false, at.index, at.rows.source->type, shape,
                         self->past ? (void *)at.rows.data : &nothing, error));
    }
    return STOKER_OK;
}

static stoker_status create_request(lane *self, const host_cache *pages, const program *reader,
                                    ov_request **request, stoker_error *error) {
    ov_request *created;
    TRY(runtime_check(ov.compiled_model_create_infer_request(reader->compiled, &created),
                      "make a request", error));
    *request = created;
    return bind_past(self, pages, reader, created, error);
}

/* Notes which slots the positions from `first` up to `end` get. */
static bool assign_slots(lane *self, page_pool pool, int first, int end) {
    if (!is_stateful(self)) {
        for (int position = first; position < end; position++)
            self->positions[pool].items[position % self->positions[pool].count] = position;
        return true;
    }
    if (!ARRAY_RESERVE(&self->positions[pool], self->positions[pool].count + (end - first)))
        return false;
    for (int position = first; position < end; position++)
        self->positions[pool].items[self->positions[pool].count++] = position;
    return true;
}

static stoker_status restart(lane *self, const rung *needed, const host_cache *pages,
                             const step_sequence *sequence, int position, stoker_error *error) {
    lane_release(self);
    self->rung = needed;
    self->sequence = sequence->id;
    const program *reader = &needed->many_rows;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++) {
        if (!pages->page_bytes[pool])
            continue;
        for (int slot = 0; slot < reader->options.slots[pool]; slot++)
            if (!ARRAY_PUSH(&self->positions[pool], NO_POSITION))
                return FAIL_MEMORY(error);
        if (!assign_slots(self, pool, first_seen(pages->model, pool, position), position))
            return FAIL_MEMORY(error);
    }
    past_cursor all = {0};
    while (next_past(self, pages, reader, &all))
        self->past_bytes = all.end;
    if (self->past_bytes > 0 && !(self->past = pages_alloc(self->past_bytes, true)))
        return FAIL_MEMORY(error);
    for (past_cursor at = {0}; next_past(self, pages, reader, &at);)
        host_cache_read(pages, sequence, first_seen(pages->model, at.pool, position), position,
                        at.rows);
    TRY(create_request(self, pages, reader, &self->many_rows, error));
    return is_stateful(self) ? STOKER_OK
                             : create_request(self, pages, &needed->one_row, &self->one_row, error);
}

/* Forgets the positions from `position` on, and says whether the lane is still worth keeping. */
static bool rewind_to(lane *self, const host_cache *pages, int position) {
    for (page_pool pool = 0; pool < POOL_COUNT; pool++) {
        const int first = first_seen(pages->model, pool, position);
        const int slots = (int)self->positions[pool].count;
        int32_t *held = self->positions[pool].items;
        int seen = 0;
        for (int slot = 0; slot < slots; slot++) {
            seen += held[slot] >= first && held[slot] < position;
            held[slot] = held[slot] < position ? held[slot] : NO_POSITION;
        }
        if (pages->page_bytes[pool] && seen != position - first)
            return false;
        /* Starting again costs time in proportion to the position, so the allowance grows too. */
        if (is_stateful(self) && slots - seen > MAX(TOLERATED_SLOTS, position / 8))
            return false;
    }
    return true;
}

stoker_status lane_prepare(lane *self, const rung *needed, const host_cache *pages,
                           const step_sequence *sequence, int position, stoker_error *error) {
    if (self->rung == needed && self->sequence == sequence->id && rewind_to(self, pages, position))
        return STOKER_OK;
    return restart(self, needed, pages, sequence, position, error);
}

static void free_past(lane *self) {
    if (self->past)
        pages_free(self->past, self->past_bytes);
    self->past = NULL;
}

stoker_status lane_advance(lane *self, const host_cache *pages, const step_sequence *sequence,
                           int first, int end, stoker_error *error) {
    const program *reader = &self->rung->many_rows;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        if (pages->page_bytes[pool] && !assign_slots(self, pool, first, end))
            return FAIL_MEMORY(error);
    if (!is_stateful(self)) {
        for (past_cursor at = {0}; next_past(self, pages, reader, &at);)
            host_cache_read(pages, sequence, first, end, at.rows);
    } else if (self->past) {
        free_past(self);
        return bind_past(self, pages, reader, self->many_rows, error);
    }
    return STOKER_OK;
}

void lane_release(lane *self) {
    if (self->many_rows)
        ov.infer_request_free(self->many_rows);
    if (self->one_row)
        ov.infer_request_free(self->one_row);
    free_past(self);
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        free(self->positions[pool].items);
    *self = (lane){0};
}
