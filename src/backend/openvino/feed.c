#include "backend/openvino/feed.h"

#include "base/half.h"
#include "base/machine.h"
#include "graph/formulas.h"

enum { INPUT_ALIGNMENT = 4096 };

/* The lowest f16, and not minus infinity, which gives NaN in a tile that is masked whole. */
enum { MASKED = 0xfbff };

static int padded_rows(const piece *rows) {
    return rows->program->options.rows ? rows->program->options.rows : rows->count;
}

static page_pool pool_of(const graph *model, const port *source) {
    return cache_pool(cache_of(model, source->owner));
}

/* A program always computes logits; without a use for them, those of the last row. */
static dims shape_of(const graph *model, const port *input, const piece *rows) {
    dims shape = input->shape;
    if (input->kind == PORT_OUTPUT_ROWS || input->kind == PORT_BEAM)
        shape.at[0] = input->kind == PORT_BEAM ? 1 : MAX(rows->output_count, 1);
    if (input->kind == PORT_RELAY && input->owner->output_rows_only)
        shape.at[1] = MAX(rows->output_count, 1);
    if (input->kind == PORT_MASK)
        shape.at[3] =
            (int64_t)rows->lane->positions[pool_of(model, input)].count + padded_rows(rows);
    for (int i = 0; i < shape.rank; i++)
        if (shape.at[i] == ANY_SIZE)
            shape.at[i] = rows->count;
    return shape;
}

static void fill_embedding(const embed_op *op, const piece *rows, float *out) {
    const matrix *table = &op->table;
    const float scale = op->scale * (table->scales ? table->scales[0] : 1);
    for (int row = 0; row < rows->count; row++, out += table->columns) {
        type_decode(table->source->type, matrix_row(table, rows->tokens[row]), out,
                    (size_t)table->columns);
        for (int i = 0; i < table->columns; i++)
            out[i] *= scale;
    }
}

/* Between the relay and a dense tensor, in the node's direction. */
static void copy_relay(const graph *model, const node *owner, const piece *rows, float *dense) {
    const bool sends = owner->kind == OP_SEND, tail = owner->output_rows_only;
    const size_t width = (size_t)(sends ? owner->relay.x.width : owner->width);
    float *relayed = rows->relay + owner->relay.column +
                     (size_t)(tail ? rows->first_output : rows->first_row) * model->relay_width;
    if (!sends && tail && rows->output_count == 0)
        memset(dense, 0, width * sizeof *dense);
    for (int left = tail ? rows->output_count : rows->count; left--;) {
        memcpy(sends ? relayed : dense, sends ? dense : relayed, width * sizeof *dense);
        relayed += model->relay_width;
        dense += width;
    }
}

static void fill_angles(const rope *turn, double (*function)(double), const piece *rows,
                        float *out) {
    for (int row = 0; row < rows->count; row++, out += 2 * turn->pairs)
        for (int i = 0; i < turn->pairs; i++)
            out[i] = out[i + turn->pairs] =
                turn->magnitude *
                (float)function((double)(rows->position + row) * turn->frequencies[i]);
}

static void fill_mask(const kv_cache *cache, const piece *rows, uint16_t *out) {
    const int32_t *held = rows->lane->positions[cache_pool(cache)].items;
    const int slots = (int)rows->lane->positions[cache_pool(cache)].count;
    const int count = padded_rows(rows);
    for (int row = 0; row < count; row++) {
        const int position = rows->position + row;
        const int first = cache->window ? position - cache->window + 1 : 0;
        for (int slot = 0; slot < slots; slot++)
            *out++ = ((held[slot] >= first) & (held[slot] < rows->position)) ? 0 : MASKED;
        for (int other = 0; other < count; other++)
            *out++ = ((rows->position + other >= first) & (other <= row)) ? 0 : MASKED;
    }
}

/* In place, from the end. */
static void widen_halves(void *data, size_t count) {
    for (uint8_t *bytes = data; count--;) {
        uint16_t half;
        memcpy(&half, bytes + count * sizeof half, sizeof half);
        memcpy(bytes + count * sizeof(float), &(float){f16_to_float(half)}, sizeof(float));
    }
}

/* Rows of padding are zero. */
static void fill_input(const graph *model, const port *input, const piece *rows, void *data) {
    const attention_op *attention = &input->owner->attention;
    float *floats = data;
    int32_t *integers = data;
    switch (input->kind) {
    case PORT_EMBEDDING:
        fill_embedding(&input->owner->embed, rows, floats);
        break;
    case PORT_RELAY:
        copy_relay(model, input->owner, rows, floats);
        break;
    case PORT_COSINES:
    case PORT_SINES:
        fill_angles(&attention->rope, input->kind == PORT_SINES ? sin : cos, rows, floats);
        break;
    case PORT_QUERY_SCALES:
        for (int row = 0; row < rows->count; row++)
            floats[row] = attention_scale(attention, rows->position + row) / attention->scale;
        break;
    case PORT_MASK:
        fill_mask(cache_of(model, input->owner), rows, data);
        if (input->type == ELEMENT_F32)
            widen_halves(data, (size_t)shape_of(model, input, rows).at[3] * padded_rows(rows));
        break;
    case PORT_OUTPUT_ROWS:
        for (int row = rows->count - MAX(rows->output_count, 1); row < rows->count; row++)
            *integers++ = row;
        break;
    case PORT_ROW_WEIGHTS:
        for (int row = 0; row < rows->count; row++)
            floats[row] = 1;
        break;
    default:
        *integers = input->kind == PORT_ROW_COUNT ? rows->count : 0;
    }
}

static size_t state_offset(const node *owner) {
    return owner->kind == OP_DELTA ? owner->delta.state_offset : owner->convolve.state_offset;
}

static stoker_status bind_states(host_cache *cache, const piece *rows, stoker_error *error) {
    float *before = cache->states[rows->sequence->state];
    if (rows->position == 0)
        memset(before, 0, cache->model->state_floats * sizeof *before);
    for (int is_output = 0; is_output < 2; is_output++) {
        const port_list *ports = is_output ? &rows->program->outputs : &rows->program->inputs;
        float *state = is_output ? cache->spare_state : before;
        for (size_t i = 0; i < ports->count; i++)
            if (ports->items[i].kind == PORT_STATE)
                TRY(request_bind(rows->request, is_output, i, ELEMENT_F32, ports->items[i].shape,
                                 state + state_offset(ports->items[i].owner), error));
    }
    return STOKER_OK;
}

static size_t input_bytes(const graph *model, const port *input, const piece *rows) {
    return input->kind < PORT_KEYS ? tensor_byte_size(input->type, shape_of(model, input, rows))
                                   : 0;
}

stoker_status feed_inputs(feeder *self, host_cache *cache, const piece *rows, stoker_error *error) {
    const graph *model = cache->model;
    const port_list *inputs = &rows->program->inputs;
    size_t total = 0;
    for (size_t i = 0; i < inputs->count; i++)
        total += ROUND_UP(input_bytes(model, &inputs->items[i], rows), INPUT_ALIGNMENT);
    if (total > self->capacity) {
        feeder_free(self);
        if (!(self->memory = pages_alloc(2 * total, false)))
            return FAIL_MEMORY(error);
        self->capacity = 2 * total;
    }
    uint8_t *next = self->memory;
    for (size_t i = 0; i < inputs->count; i++) {
        const port *input = &inputs->items[i];
        const size_t size = input_bytes(model, input, rows);
        if (size == 0)
            continue;
        if (padded_rows(rows) > rows->count)
            memset(next, 0, size);
        fill_input(model, input, rows, next);
        TRY(request_bind(rows->request, false, i, input->type, shape_of(model, input, rows), next,
                         error));
        next += ROUND_UP(size, INPUT_ALIGNMENT);
    }
    return model->state_floats > 0 ? bind_states(cache, rows, error) : STOKER_OK;
}

/* The data is the request's, and lasts until its next run. */
static stoker_status output_data(const piece *rows, size_t index, size_t size, void **data,
                                 stoker_error *error) {
    ov_tensor *output;
    TRY(runtime_check(ov.infer_request_get_output_tensor_by_index(rows->request, index, &output),
                      "give a result", error));
    size_t found = 0;
    const int result = ov.tensor_get_byte_size(output, &found) || ov.tensor_data(output, data);
    ov.tensor_free(output);
    TRY(runtime_check(result, "give a result", error));
    if (found != size)
        return FAIL(error, STOKER_DEVICE, "OpenVINO gave a result of %zu bytes where %zu were due",
                    found, size);
    return STOKER_OK;
}

static stoker_status take_logits(const graph *model, const piece *rows, size_t index,
                                 stoker_error *error) {
    const size_t row_bytes = sizeof(float) * model->vocabulary;
    void *data;
    TRY(output_data(rows, index, row_bytes * MAX(rows->output_count, 1), &data, error));
    memcpy(rows->logits, data, row_bytes * rows->output_count);
    /* An overflow on the way reaches every logit, so one tells. */
    if (!isfinite(*(const float *)data))
        return FAIL(error, STOKER_DEVICE,
                    "the logits are not numbers; if the model overflows f16, try "
                    "--openvino-property INFERENCE_PRECISION_HINT=f32");
    return STOKER_OK;
}

stoker_status take_outputs(host_cache *cache, const piece *rows, stoker_error *error) {
    const port_list *outputs = &rows->program->outputs;
    for (size_t i = 0; i < outputs->count; i++) {
        const port *output = &outputs->items[i];
        if (output->kind == PORT_LOGITS) {
            TRY(take_logits(cache->model, rows, i, error));
        } else if (output->kind == PORT_RELAY) {
            const dims shape = shape_of(cache->model, output, rows);
            void *data;
            TRY(output_data(rows, i, tensor_byte_size(ELEMENT_F32, shape), &data, error));
            copy_relay(cache->model, output->owner, rows, data);
        } else if (output->kind != PORT_STATE) {
            const int slots = padded_rows(rows);
            void *data;
            TRY(output_data(rows, i, dense_rows_bytes(cache, output, slots), &data, error));
            host_cache_write(cache, rows->sequence, rows->position, rows->position + rows->count,
                             (dense_rows){output, data, slots, rows->position});
        }
    }
    if (cache->model->state_floats > 0) {
        float *after = cache->spare_state;
        cache->spare_state = cache->states[rows->sequence->state];
        cache->states[rows->sequence->state] = after;
    }
    return STOKER_OK;
}

void feeder_free(feeder *self) {
    if (self->memory)
        pages_free(self->memory, self->capacity);
    *self = (feeder){0};
}
