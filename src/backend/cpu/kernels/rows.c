/* Kernels that work along a row. */
#include "backend/cpu/kernels/parts.h"

#include <math.h>

#define EACH_VECTOR(at, left, count)                                                               \
    for (ptrdiff_t at = 0, left = (ptrdiff_t)(count); left > 0; at += LANES, left -= LANES)

float LEVELED(norm_factor)(const norm *form, const float *x) {
    vfloat sums[4] = {0};
    int at = 0;
    for (; at + 4 * LANES <= form->width; at += 4 * LANES)
        UNROLLED_FOR (int i = 0; i < 4; i++)
            sums[i] = multiply_add(load_float(x + at + i * LANES), load_float(x + at + i * LANES),
                                   sums[i]);
    for (; at < form->width; at += LANES) {
        const vfloat some = load_some(x + at, form->width - at);
        sums[0] = multiply_add(some, some, sums[0]);
    }
    const float squares = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    return 1 / sqrtf(squares / (float)form->width + form->epsilon);
}

static void apply_norm(const norm *form, const float *x, float *y) {
    const float factor = LEVELED(norm_factor)(form, x);
    EACH_VECTOR (at, left, form->width) {
        const vfloat normed = load_some(x + at, left) * factor;
        store_some(y + at, form->weight ? normed * load_some(form->weight + at, left) : normed,
                   left);
    }
}

/* numerator * sigmoid(x) */
INLINE vfloat times_sigmoid(vfloat numerator, vfloat x) {
    return numerator /
           (1 +
            power_of_two(min_float(splat(100), max_float(splat(-100), x * -(float)M_LOG2E)), true));
}

INLINE vfloat activate_vector(activation_kind kind, vfloat gate) {
    switch (kind) {
    case ACTIVATION_SILU:
        return times_sigmoid(gate, gate);
    case ACTIVATION_GELU: /* (1 + tanh(z)) / 2 is sigmoid(2 z) */
        return times_sigmoid(gate, 1.5957691216F * (gate + 0.044715F * gate * gate * gate));
    case ACTIVATION_SIGMOID:
        return times_sigmoid(splat(1), gate);
    case ACTIVATION_SWISH_PLUS_ONE:
        return times_sigmoid(gate, 1.702F * gate);
    default:
        return gate;
    }
}

static void activate(activation form, const float *gate, const float *up, float *y, size_t count) {
    const float limit = form.limit > 0 ? form.limit : INFINITY;
    const vfloat before = splat(form.limit_after ? INFINITY : limit);
    const vfloat after = splat(form.limit_after ? limit : INFINITY);
    const float addend = form.kind == ACTIVATION_SWISH_PLUS_ONE ? 1 : 0;
    EACH_VECTOR (at, left, count) {
        const vfloat opened =
            activate_vector(form.kind, min_float(before, load_some(gate + at, left)));
        const vfloat held =
            max_float(splat(-limit), min_float(splat(limit), load_some(up + at, left)));
        store_some(y + at, min_float(after, opened) * (held + addend), left);
    }
}

static void combine(const float *a, float a_scale, const float *b, float b_scale, float *y,
                    size_t count) {
    EACH_VECTOR (at, left, count) {
        const vfloat first = load_some(a + at, left) * a_scale;
        store_some(y + at, b ? first + load_some(b + at, left) * b_scale : first, left);
    }
}

static void soft_cap(float cap, float *y, size_t count) {
    EACH_VECTOR (at, left, count) {
        const vfloat x = load_some(y + at, left), z = x * (1 / cap), square = z * z;
        /* Near 0 the series keeps the digits that the subtraction would cancel. */
        const vfloat near = x * (1 + square * (-1.0F / 3 + square * (2.0F / 15)));
        const vfloat far = times_sigmoid(splat(2 * cap), 2 * z) - cap;
        store_some(y + at, choose(square < 0.01F, near, far), left);
    }
}

static void bounded_decay(float floor, float *y, size_t count) {
    EACH_VECTOR (at, left, count) {
        const vfloat exponent =
            times_sigmoid(splat(floor * (float)M_LOG2E), load_some(y + at, left));
        store_some(y + at, power_of_two(exponent, true), left);
    }
}

static void emit(const float *sums, int tokens, int count, const float *residual,
                 size_t residual_stride, float *y, size_t y_stride) {
    /* The rows are far apart, where the hardware does not look ahead. */
    enum { ROWS_AHEAD = 8 };
    for (int t = 0; t < tokens; t++, sums += PANEL_ROWS, y += y_stride) {
        const float *addend = residual ? residual + t * residual_stride : NULL;
        for (int at = 0; t + ROWS_AHEAD < tokens && at < count; at += 16) {
            prefetch(y + ROWS_AHEAD * y_stride + at, 0);
            if (addend)
                prefetch(addend + ROWS_AHEAD * residual_stride + at, 0);
        }
        EACH_VECTOR (at, left, count) {
            const vfloat sum = load_float(sums + at);
            store_some(y + at, addend ? sum + load_some(addend + at, left) : sum, left);
        }
    }
}

static void convolve(const float *const *rows, const float *weights, size_t stride, int taps,
                     bool silu, float *y, size_t count) {
    EACH_VECTOR (at, left, count) {
        vfloat sum = {0};
        for (int tap = 0; tap < taps; tap++)
            sum = multiply_add(load_some(rows[tap] + at, left),
                               load_some(weights + tap * stride + at, left), sum);
        store_some(y + at, silu ? times_sigmoid(sum, sum) : sum, left);
    }
}

void LEVELED(fill_rows)(cpu_kernels *kernels) {
    kernels->norm = apply_norm;
    kernels->activate = activate;
    kernels->combine = combine;
    kernels->soft_cap = soft_cap;
    kernels->bounded_decay = bounded_decay;
    kernels->emit = emit;
    kernels->convolve = convolve;
}
