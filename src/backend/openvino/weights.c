#include "backend/openvino/weights.h"

#include "base/half.h"
#include "base/thread_pool.h"

#include <math.h>
#include <stdlib.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

enum { BLOB_ALIGNMENT = 64, ROWS_PER_TASK = 32, SAMPLED_ROWS = 16 };

int element_bits(element type) {
    switch (type) {
    case ELEMENT_I4:
    case ELEMENT_U4:
        return 4;
    case ELEMENT_F16:
    case ELEMENT_BF16:
        return 16;
    case ELEMENT_F32:
    case ELEMENT_I32:
        return 32;
    default:
        return 8;
    }
}

/* The GPU plugin merges products of one input whose codes have the same type, and fails if their
 * groups differ. So groups of 32 have signed codes, and groups of 16 unsigned ones. Types with
 * a table of 16 levels take 8 bits: the plugins expand 4-bit floats in experts to f32. */
weight_format weight_format_exact(tensor_type type) {
    const type_traits *traits = type_traits_of(type);
    if (!traits->unpack)
        return (weight_format){type == TYPE_F32    ? ELEMENT_F32
                               : type == TYPE_BF16 ? ELEMENT_BF16
                                                   : ELEMENT_F16};
    weight_format format = {.group = traits->group_weights, .has_offset = traits->has_offset};
    const bool narrow = traits->q_max - traits->q_min < 16;
    if (format.group == 32) {
        format.codes = narrow ? ELEMENT_I4 : ELEMENT_I8;
    } else {
        format.codes = narrow ? ELEMENT_U4 : ELEMENT_U8;
        format.zero = narrow ? 8 : 128;
    }
    return format;
}

weight_format weight_format_rounded(element codes, int group, int columns) {
    if (columns % group != 0)
        group = columns % (group / 2) == 0 ? group / 2 : columns;
    return (weight_format){codes, group, .requantized = true};
}

/* ---- Planning ---- */

static size_t reserve(weight_blob *self, size_t size) {
    const size_t offset = self->size;
    self->size += ROUND_UP(size, BLOB_ALIGNMENT);
    return offset;
}

size_t blob_add_constant(weight_blob *self, const void *data, size_t size) {
    const uint64_t hash = XXH3_64bits(data, size);
    for (size_t i = 0; i < self->constants.count; i++) {
        const blob_constant *known = &self->constants.items[i];
        if (known->hash == hash && known->size == size && memcmp(known->data, data, size) == 0)
            return known->offset;
    }
    self->hash = XXH3_64bits_withSeed(&hash, sizeof hash, self->hash);
    const blob_constant added = {arena_copy(&self->memory, data, size), size, reserve(self, size),
                                 hash};
    if (!added.data || !ARRAY_PUSH(&self->constants, added))
        self->memory.failed = true;
    return added.offset;
}

static size_t row_count(const matrix *source) {
    return (size_t)source->count * source->rows;
}

static size_t code_bytes(const packed_matrix *packed) {
    return (size_t)packed->source->columns * element_bits(packed->format.codes) / 8;
}

packed_matrix blob_add_matrix(weight_blob *self, const matrix *source, weight_format format,
                              const int *row_order) {
    for (size_t i = 0; i < self->matrices.count; i++)
        if (self->matrices.items[i].source == source)
            return self->matrices.items[i];
    const size_t rows = row_count(source), start = self->size;
    const size_t groups = format.group ? rows * (source->columns / format.group) : 0;
    packed_matrix packed = {source, NULL, format};
    if (row_order)
        packed.row_order = arena_copy(&self->memory, row_order, rows * sizeof *row_order);
    packed.codes = reserve(self, rows * code_bytes(&packed));
    packed.scales = reserve(self, groups * sizeof(uint16_t));
    packed.offsets = reserve(self, format.has_offset ? groups * sizeof(uint16_t) : 0);
    self->matrix_bytes += self->size - start;
    self->matrix_weights += rows * source->columns;
    if (!ARRAY_PUSH(&self->matrices, packed))
        self->memory.failed = true;
    return packed;
}

void blob_free(weight_blob *self) {
    arena_free(&self->memory);
    free(self->matrices.items);
    free(self->constants.items);
    *self = (weight_blob){0};
}

/* ---- Filling ---- */

/* Scratch for one row. */
typedef struct row_scratch {
    float *weights;
    int8_t *codes;
} row_scratch;

static row_scratch *scratch_create(arena *owner, const weight_blob *blob, int count) {
    size_t columns = 0;
    for (size_t i = 0; i < blob->matrices.count; i++)
        columns = MAX(columns, (size_t)blob->matrices.items[i].source->columns);
    row_scratch *scratch = ARENA_NEW(owner, row_scratch, count);
    for (int i = 0; scratch && i < count; i++)
        scratch[i] =
            (row_scratch){ARENA_NEW(owner, float, columns), ARENA_NEW(owner, int8_t, columns)};
    return owner->failed ? NULL : scratch;
}

/* Codes with an offset are centred on 0. The product with the offsets then stays small, and the
 * rounding of activations is not multiplied by it. */
static void unpack_row(const packed_matrix *packed, const uint8_t *bytes, int8_t *codes,
                       uint16_t *scales, uint16_t *offsets) {
    const type_traits *traits = type_traits_of(packed->source->source->type);
    const weight_format format = packed->format;
    const int centre = format.has_offset ? (traits->q_max + 1) / 2 : 0;
    const int weights = traits->block_weights, shift = format.zero - centre;
    integer_block block;
    for (int first = 0; first < packed->source->columns; first += weights) {
        traits->unpack(bytes, &block);
        bytes += traits->block_bytes;
        for (int i = 0; i < weights; i++)
            codes[first + i] = (int8_t)(block.q[i] + shift);
        for (int group = 0; group < weights / format.group; group++) {
            const float scale = block.scale * (float)block.group_scale[group];
            *scales++ = f16_from_float(scale);
            if (format.has_offset)
                *offsets++ = f16_from_float((float)centre * scale -
                                            block.offset * (float)block.group_offset[group]);
        }
    }
}

/* Returns the squared error. */
static float round_with(const float *weights, int count, float scale, float limit, int8_t *codes) {
    const float inverse = scale != 0 ? 1 / scale : 0;
    float squares = 0;
    for (int i = 0; i < count; i++) {
        const float raised = weights[i] * inverse + limit + 0.5F;
        codes[i] = (int8_t)((int)MIN(raised > 0 ? raised : 0, 2 * limit - 1) - (int)limit);
        const float error = weights[i] - scale * (float)codes[i];
        squares += error * error;
    }
    return squares;
}

/* Tries scales that map the largest weight to the lowest code or somewhat past it: clipping a few
 * weights makes the step finer for all the others. Returns the squared error. */
static float round_group(const float *weights, weight_format format, int8_t *codes,
                         uint16_t *scale) {
    static const float stretches[] = {1, 1.1F, 1.2F, 1.35F, 1.6F, 2};
    const float limit = format.codes == ELEMENT_I4 ? 8 : 128;
    float peak = 0, best = INFINITY;
    for (int i = 0; i < format.group; i++)
        peak = fabsf(weights[i]) > fabsf(peak) ? weights[i] : peak;
    *scale = 0;
    for (size_t i = 0; i < COUNT_OF(stretches); i++) {
        const uint16_t tried = f16_from_float(peak / (-limit * stretches[i]));
        const float squares = round_with(weights, format.group, f16_to_float(tried), limit, codes);
        if (!(squares < best))
            break;
        best = squares;
        *scale = tried;
    }
    return round_with(weights, format.group, f16_to_float(*scale), limit, codes);
}

static void pack_row(const packed_matrix *packed, size_t row, row_scratch scratch, uint8_t *blob) {
    const matrix *source = packed->source;
    const weight_format format = packed->format;
    const tensor_type type = source->source->type;
    const size_t columns = (size_t)source->columns, size = code_bytes(packed);
    const uint8_t *bytes =
        matrix_row(source, packed->row_order ? packed->row_order[row] : (int64_t)row);
    uint8_t *out = blob + packed->codes + row * size;
    if (!format.group && size == source->source->row_bytes) {
        memcpy(out, bytes, size);
        return;
    }
    if (!format.group || format.requantized)
        type_decode(type, bytes, scratch.weights, columns);
    if (!format.group) {
        for (size_t i = 0; i < columns; i++)
            ((uint16_t *)out)[i] = f16_from_float(scratch.weights[i]);
        return;
    }
    const size_t groups = columns / format.group;
    uint16_t *scales = (uint16_t *)(blob + packed->scales) + row * groups;
    int8_t *codes = size == columns ? (int8_t *)out : scratch.codes;
    if (format.requantized)
        for (size_t first = 0; first < columns; first += format.group)
            round_group(scratch.weights + first, format, codes + first, scales++);
    else
        unpack_row(packed, bytes, codes, scales,
                   format.has_offset ? (uint16_t *)(blob + packed->offsets) + row * groups : NULL);
    for (size_t i = 0; size < columns && i < size; i++)
        out[i] = (uint8_t)((codes[2 * i] & 15) | (codes[2 * i + 1] & 15) << 4);
}

typedef struct fill_job {
    const packed_matrix *packed;
    const row_scratch *scratch;
    uint8_t *blob;
} fill_job;

static void fill_task(void *context, size_t task, int worker) {
    const fill_job *job = context;
    const size_t end = MIN((task + 1) * ROWS_PER_TASK, row_count(job->packed->source));
    for (size_t row = task * ROWS_PER_TASK; row < end; row++)
        pack_row(job->packed, row, job->scratch[worker], job->blob);
}

stoker_status blob_fill(const weight_blob *self, uint8_t *bytes, int threads,
                        const stoker_observer *observer, stoker_error *error) {
    for (size_t i = 0; i < self->constants.count; i++) {
        const blob_constant *constant = &self->constants.items[i];
        memcpy(bytes + constant->offset, constant->data, constant->size);
    }
    thread_pool *pool;
    TRY(thread_pool_create(threads, &pool, error));
    arena memory = {0};
    fill_job job = {.scratch = scratch_create(&memory, self, thread_pool_size(pool)),
                    .blob = bytes};
    stoker_status status = job.scratch ? STOKER_OK : FAIL_MEMORY(error);
    for (size_t i = 0; i < self->matrices.count && status == STOKER_OK; i++) {
        job.packed = &self->matrices.items[i];
        const matrix *source = job.packed->source;
        thread_pool_for(pool, DIV_UP(row_count(source), ROWS_PER_TASK), fill_task, &job);
        tensor_release_rows(source->source, 0, tensor_row_count(source->source));
        if (!report_progress(observer, "packing weights", i + 1, self->matrices.count))
            status = FAIL(error, STOKER_CANCELLED, "loading was cancelled");
    }
    arena_free(&memory);
    thread_pool_free(pool);
    return status;
}

stoker_status blob_measure_loss(const weight_blob *self, double *loss, stoker_error *error) {
    arena memory = {0};
    const row_scratch *scratch = scratch_create(&memory, self, 1);
    double errors = 0, squares = 0;
    for (size_t i = 0; scratch && i < self->matrices.count; i++) {
        const packed_matrix *packed = &self->matrices.items[i];
        const size_t rows = row_count(packed->source), stride = DIV_UP(rows, SAMPLED_ROWS);
        const int columns = packed->source->columns;
        const bool counts = packed->format.requantized && packed->format.codes == ELEMENT_I4;
        for (size_t row = 0; counts && row < rows; row += stride) {
            type_decode(packed->source->source->type, matrix_row(packed->source, (int64_t)row),
                        scratch->weights, (size_t)columns);
            uint16_t scale;
            for (int first = 0; first < columns; first += packed->format.group)
                errors += (double)stride * round_group(scratch->weights + first, packed->format,
                                                       scratch->codes, &scale);
            for (int column = 0; column < columns; column++)
                squares += (double)stride * scratch->weights[column] * scratch->weights[column];
        }
    }
    arena_free(&memory);
    *loss = squares > 0 ? sqrt(errors / squares) : 0;
    return scratch ? STOKER_OK : FAIL_MEMORY(error);
}
