/* The vectors of the level being compiled. Ordinary arithmetic uses the compiler's operators; each
 * level supplies only what those cannot express. vector_generic.h specifies them. */
#pragma once

#include "base/common.h"
#include "base/half.h"

#define INLINE static inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__ /* a check on each unrolled access would take minutes to compile */
#define UNROLLED_FOR for
#else
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#endif
#define ROLLED_FOR _Pragma("GCC unroll 1") for

#define LEVEL_NAME_(name, level) name##_##level
#define LEVEL_NAME(name, level) LEVEL_NAME_(name, level)
/* A name that differs from level to level. */
#define LEVELED(name) LEVEL_NAME(name, LEVEL)

/* LANES comes from the build. */
enum { VECTOR_BYTES = 4 * LANES };
typedef float vfloat __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vint __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vuint __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vshort __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vushort __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vbyte __attribute__((vector_size(VECTOR_BYTES)));

/* The list f(0), f(1), ... for each lane. */
#define FOUR_LANES(f, i) f(i), f((i) + 1), f((i) + 2), f((i) + 3)
#if LANES == 4
#define LANE_LIST(f) FOUR_LANES(f, 0)
#elif LANES == 8
#define LANE_LIST(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4)
#else
#define LANE_LIST(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4), FOUR_LANES(f, 8), FOUR_LANES(f, 12)
#endif

INLINE vint load_int(const void *from) {
    vint loaded;
    memcpy(&loaded, from, sizeof loaded);
    return loaded;
}

INLINE vfloat load_float(const void *from) {
    return (vfloat)load_int(from);
}

INLINE void store_int(void *to, vint stored) {
    memcpy(to, &stored, sizeof stored);
}

INLINE void store_float(void *to, vfloat stored) {
    memcpy(to, &stored, sizeof stored);
}

#define THE_SCALAR(lane) scalar
INLINE vint splat_int(int32_t scalar) {
    return (vint){LANE_LIST(THE_SCALAR)};
}

INLINE vfloat splat(float scalar) {
    return (vfloat){LANE_LIST(THE_SCALAR)};
}

/* The four bytes at `from`, in every lane. */
INLINE vint splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return splat_int(word);
}

INLINE vfloat to_float(vint whole) {
    return __builtin_convertvector(whole, vfloat);
}

INLINE vint shift_down(vint bits, int count) {
    return (vint)((vuint)bits >> count);
}

INLINE vint shift_up(vint bits, int count) {
    return (vint)((vuint)bits << count);
}

INLINE vint add_bytes(vint bytes, int addend) {
    return (vint)((vbyte)bytes + (uint8_t)addend);
}

INLINE vint add_shorts(vint a, vint b) {
    return (vint)((vushort)a + (vushort)b);
}

/* `mask` is a comparison's result. */
INLINE vfloat choose(vint mask, vfloat yes, vfloat no) {
    return (vfloat)((mask & (vint)yes) | (~mask & (vint)no));
}

#if LANES == 16
#include "backend/cpu/kernels/vector_avx512.h"
#elif LANES == 8
#include "backend/cpu/kernels/vector_avx2.h"
#else
#include "backend/cpu/kernels/vector_generic.h"
#endif

#define LANE_NUMBER(lane) (lane)
#define LANE_XOR_1(lane) ((lane) ^ 1)
#define LANE_XOR_2(lane) ((lane) ^ 2)
#define LANE_XOR_4(lane) (((lane) ^ 4) % LANES)
#define LANE_XOR_8(lane) (((lane) ^ 8) % LANES)
#define SWAP_LANES(vector, distance)                                                               \
    __builtin_shufflevector(vector, vector, LANE_LIST(LANE_XOR_##distance))

/* Leaves the combination of all lanes in each. */
#define REDUCE(vector, combine)                                                                    \
    do {                                                                                           \
        if (LANES > 8)                                                                             \
            (vector) = combine(vector, SWAP_LANES(vector, 8));                                     \
        if (LANES > 4)                                                                             \
            (vector) = combine(vector, SWAP_LANES(vector, 4));                                     \
        (vector) = combine(vector, SWAP_LANES(vector, 2));                                         \
        (vector) = combine(vector, SWAP_LANES(vector, 1));                                         \
    } while (0)
#define PLUS(a, b) ((a) + (b))

INLINE float sum_of_lanes(vfloat lanes) {
    REDUCE(lanes, PLUS);
    return lanes[0];
}

INLINE vfloat max_of_lanes(vfloat lanes) {
    REDUCE(lanes, max_float);
    return lanes;
}

/* Magnitudes compare as integers, so that a NaN wins and is not lost. */
INLINE vint larger_magnitude(vint largest, vfloat next) {
    return max_int(largest, (vint)next & INT32_MAX);
}

INLINE float largest_magnitude(vint largest) {
    REDUCE(largest, max_int);
    return ((vfloat)largest)[0];
}

/* The first `count` floats, and zeros after them. */
INLINE vfloat load_some(const float *from, ptrdiff_t count) {
    if (__builtin_expect(count >= LANES, 1))
        return load_float(from);
    float some[LANES] = {0};
    memcpy(some, from, (size_t)MAX(count, 0) * sizeof(float));
    return load_float(some);
}

INLINE void store_some(float *to, vfloat stored, ptrdiff_t count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store_float(to, stored);
        return;
    }
    float some[LANES];
    store_float(some, stored);
    memcpy(to, some, (size_t)count * sizeof(float));
}

#define EVEN_LANE(lane) (2 * (lane))
#define ODD_LANE(lane) (2 * (lane) + 1)

INLINE vint even_lanes(vint a, vint b) {
    return __builtin_shufflevector(a, b, LANE_LIST(EVEN_LANE));
}

INLINE vint odd_lanes(vint a, vint b) {
    return __builtin_shufflevector(a, b, LANE_LIST(ODD_LANE));
}

#define ZIP_LOW(lane) ((lane) / 2 + (lane) % 2 * LANES)
#define ZIP_HIGH(lane) (ZIP_LOW(lane) + LANES / 2)
INLINE void transpose(vint square[LANES]) {
    UNROLLED_FOR (int round = 1; round < LANES; round *= 2) {
        vint zipped[LANES];
        UNROLLED_FOR (int i = 0; i < LANES / 2; i++) {
            const vint a = square[i], b = square[i + LANES / 2];
            zipped[2 * i] = __builtin_shufflevector(a, b, LANE_LIST(ZIP_LOW));
            zipped[2 * i + 1] = __builtin_shufflevector(a, b, LANE_LIST(ZIP_HIGH));
        }
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            square[i] = zipped[i];
    }
}

/* 2^x, to 1e-7 if `precise` and else to 1e-4. Exactly 0 far below -126; x must be below 128. */
INLINE vfloat power_of_two(vfloat x, bool precise) {
    static const float fine[] = {1.3276471979e-3F, 9.6755413342e-3F, 5.5507132735e-2F,
                                 2.4022119724e-1F, 6.9314696706e-1F, 1.0000000717F};
    static const float coarse[] = {5.5171669e-2F, 2.4261112e-1F, 6.9326099e-1F, 9.9992807e-1F};
    const float *terms = precise ? fine : coarse;
#if LANES == 16
    const vfloat whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT);
    const vfloat fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT);
#else
    /* Adding this leaves the biased exponent in the lowest bits. */
    const vfloat rounder = splat(0x1.8p23F + 127), bounded = max_float(splat(-127), x);
    const vfloat whole = bounded + rounder, fraction = bounded - (whole - rounder);
#endif
    vfloat sum = splat(terms[0]);
    const int count = precise ? 6 : 4;
    UNROLLED_FOR (int i = 1; i < count; i++)
        sum = multiply_add(sum, fraction, splat(terms[i]));
#if LANES == 16
    return _mm512_scalef_ps(sum, whole);
#else
    return sum * (vfloat)shift_up((vint)whole, 23);
#endif
}

INLINE void prefetch(const void *base, ptrdiff_t offset) {
    /* By integers, since the address may lie outside the object. */
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset), 0, 3);
}

/* To the second-level cache only. */
INLINE void prefetch_far(const void *base, ptrdiff_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset), 0, 2);
}
