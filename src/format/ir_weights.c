#include "format/ir_weights.h"

#include "base/half.h"
#include "format/tensor_view.h"

enum { BLOCK = 32 };

static const ir_node *before_conversion(const ir_node *source) {
    return ir_is(source, "Convert") ? source->inputs[0] : source;
}

static const ir_node *constant_at(const ir_node *source) {
    source = before_conversion(source);
    return ir_is(source, "Const") && source->element ? source : NULL;
}

ir_weights ir_weights_at(const ir_node *source) {
    ir_weights found = {.codes = constant_at(source)};
    if (found.codes)
        return found;
    source = before_conversion(source);
    found.regrouped = ir_is(source, "Reshape");
    source = found.regrouped ? source->inputs[0] : source;
    if (!ir_is(source, "Multiply") || !(found.scales = constant_at(source->inputs[1])))
        return (ir_weights){0};
    source = source->inputs[0];
    if (ir_is(source, "Subtract")) {
        found.zeros = constant_at(source->inputs[1]);
        source = found.zeros ? source->inputs[0] : NULL;
    }
    found.codes = constant_at(source);
    return found;
}

/* ---- The numbers of a constant ---- */

typedef struct element_kind {
    const char *name;
    int bits;
    bool is_signed;
    tensor_type float_type; /* if it has more than 8 bits */
} element_kind;

static const element_kind element_kinds[] = {
    {"f32", 32, true, TYPE_F32},
    {"f16", 16, true, TYPE_F16},
    {"bf16", 16, true, TYPE_BF16},
    {"i8", 8, true},
    {"u8", 8},
    {"i4", 4, true},
    {"u4", 4},
};

typedef struct numbers {
    const element_kind *kind;
    const uint8_t *data;
    int64_t count;
} numbers;

static stoker_status locate(const ir_node *constant, file_map bin, numbers *found,
                            stoker_error *error) {
    *found = (numbers){.count = 1};
    for (size_t i = 0; i < COUNT_OF(element_kinds); i++)
        if (strcmp(constant->element, element_kinds[i].name) == 0)
            found->kind = &element_kinds[i];
    if (!found->kind)
        return FAIL(error, STOKER_UNSUPPORTED,
                    "weights in %.20s are not supported; export in fp16, int8 or int4",
                    constant->element);
    bool overflows = false;
    int64_t bits;
    for (int i = 0; i < constant->rank; i++)
        overflows |= MUL_OVERFLOWS(found->count, constant->shape[i], &found->count);
    overflows |= MUL_OVERFLOWS(found->count, found->kind->bits, &bits);
    if (overflows || bits == 0 || (bits - 1) / 8 + 1 != constant->size)
        return FAIL(error, STOKER_INVALID, "its size does not suit its shape");
    if ((uint64_t)constant->offset + (uint64_t)constant->size > bin.size)
        return FAIL(error, STOKER_INVALID,
                    "it lies past the end of openvino_model.bin, which has %zu bytes; is the file "
                    "cut short?",
                    bin.size);
    found->data = bin.data + constant->offset;
    return STOKER_OK;
}

static int integer_at(const numbers *source, int64_t index) {
    const int bits = source->kind->bits;
    const int code =
        bits == 8 ? source->data[index] : source->data[index / 2] >> index % 2 * 4 & 15;
    return source->kind->is_signed && code >> (bits - 1) ? code - (1 << bits) : code;
}

/* A constant with one number stands for any count of them. */
static float number_at(const numbers *source, int64_t index) {
    float number = 0;
    index = source->count == 1 ? 0 : index;
    if (source->kind && source->kind->bits <= 8)
        number = (float)integer_at(source, index);
    else if (source->kind)
        type_decode(source->kind->float_type, source->data + index * source->kind->bits / 8,
                    &number, 1);
    return number;
}

/* ---- Rows in GGUF's types ---- */

typedef struct compressed {
    numbers codes, zeros, scales;
    int64_t columns, group;
    tensor_type type;
} compressed;

static uint8_t *put_half(uint8_t *bytes, float number) {
    const uint16_t half = f16_from_float(number);
    memcpy(bytes, &half, sizeof half);
    return bytes + sizeof half;
}

static uint8_t *put_block(const compressed *source, int64_t first, float scale, float zero,
                          uint8_t *bytes) {
    bytes = put_half(bytes, scale);
    if (source->type == TYPE_Q8_0)
        return (uint8_t *)memcpy(bytes, source->codes.data + first, BLOCK) + BLOCK;
    if (source->type == TYPE_Q4_1)
        bytes = put_half(bytes, -zero * scale);
    const int shift = source->codes.kind->is_signed ? 8 : 0;
    for (int i = 0; i < BLOCK / 2; i++)
        *bytes++ = (uint8_t)((integer_at(&source->codes, first + i) + shift) |
                             (integer_at(&source->codes, first + i + BLOCK / 2) + shift) << 4);
    return bytes;
}

static void write_row(const void *context, int64_t row, uint8_t *bytes) {
    const compressed *source = context;
    const int step = source->type == TYPE_F16 ? 1 : BLOCK;
    for (int64_t first = row * source->columns; first < (row + 1) * source->columns;
         first += source->group) {
        const float scale = number_at(&source->scales, first / source->group);
        const float zero = number_at(&source->zeros, first / source->group);
        for (int64_t at = first; at < first + source->group; at += step)
            bytes = step == 1
                        ? put_half(bytes, ((float)integer_at(&source->codes, at) - zero) * scale)
                        : put_block(source, at, scale, zero, bytes);
    }
}

static tensor_type type_for(const compressed *source) {
    const element_kind *kind = source->codes.kind;
    if (source->group % BLOCK != 0)
        return TYPE_F16;
    if (kind->is_signed)
        return source->zeros.kind ? TYPE_F16 : kind->bits == 4 ? TYPE_Q4_0 : TYPE_Q8_0;
    if (kind->bits == 8)
        return TYPE_F16;
    return source->zeros.count == 1 && number_at(&source->zeros, 0) == 8 ? TYPE_Q4_0 : TYPE_Q4_1;
}

static stoker_status set_shape(ir_weights stored, tensor *made, stoker_error *error) {
    const ir_node *codes = stored.codes;
    for (int i = codes->rank - 1; i >= 0; i--) {
        if (stored.regrouped && i == codes->rank - 2)
            made->shape[0] *= codes->shape[i];
        else if (made->dims == TENSOR_MAX_DIMS)
            return FAIL(error, STOKER_INVALID, "it has too many dimensions");
        else if (codes->shape[i] > 1 || made->dims == 0)
            made->shape[made->dims++] = codes->shape[i];
    }
    for (int i = made->dims; i < TENSOR_MAX_DIMS; i++)
        made->shape[i] = 1;
    made->dims = MAX(made->dims, 1);
    return STOKER_OK;
}

/* Whether there is one number for all, or one for each run along the last axis of the codes. */
static bool follows_groups(const ir_node *constant, const numbers *held, const ir_node *codes) {
    return !constant || held->count == 1 ||
           (constant->rank == codes->rank && constant->shape[codes->rank - 1] == 1 &&
            memcmp(constant->shape, codes->shape, (codes->rank - 1) * sizeof *codes->shape) == 0);
}

stoker_status ir_weights_tensor(arena *owner, ir_weights stored, file_map bin, tensor *made,
                                stoker_error *error) {
    compressed source = {0};
    *made = (tensor){0};
    TRY(locate(stored.codes, bin, &source.codes, error));
    TRY(set_shape(stored, made, error));
    const bool is_float = source.codes.kind->bits > 8;
    if (is_float && !stored.scales) {
        made->type = source.codes.kind->float_type;
        made->row_bytes = type_size(made->type, (size_t)made->shape[0]);
        made->data = source.codes.data;
        made->mapped = true;
        return STOKER_OK;
    }
    if (stored.scales)
        TRY(locate(stored.scales, bin, &source.scales, error));
    if (stored.zeros)
        TRY(locate(stored.zeros, bin, &source.zeros, error));
    if (is_float || !stored.scales || stored.codes->rank < 2 ||
        !follows_groups(stored.scales, &source.scales, stored.codes) ||
        !follows_groups(stored.zeros, &source.zeros, stored.codes))
        return FAIL(error, STOKER_UNSUPPORTED, "it is compressed in a way that is not supported");
    source.columns = made->shape[0];
    source.group = stored.codes->shape[stored.codes->rank - 1];
    made->type = source.type = type_for(&source);
    tensor_compute_rows(owner, made, write_row, arena_copy(owner, &source, sizeof source));
    return owner->failed ? FAIL_MEMORY(error) : STOKER_OK;
}
