/* The primitives for AVX2, with or without AVX-VNNI. vector_generic.h says what each does. */
#pragma once

#include <immintrin.h>

enum { REGISTERS = 16 };
#define INTRINSIC(name) _mm256_##name
#ifdef __AVXVNNI__
#define VNNI_ENCODING "%{vex%} "
#endif
typedef __m256i native_int;

INLINE native_int repeat_16_bytes(const void *from) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}

#include "backend/cpu/kernels/vector_x86.h"

INLINE bool any_greater(vfloat a, vfloat b) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
}

INLINE vint look_up_shorts(const uint16_t *table, int size, vint indexes) {
    (void)size;
    const int *entries = (const void *)table;
    const native_int low = _mm256_i32gather_epi32(entries, (native_int)(indexes & 0xffff), 2);
    const native_int high = _mm256_i32gather_epi32(entries, (native_int)shift_down(indexes, 16), 2);
    return (vint)_mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xaa);
}

INLINE vint load_bytes(const uint8_t *from) {
    return (vint)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}

INLINE vfloat load_f16s(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE void store_f16s(void *to, vfloat numbers) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(numbers, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat load_f8s(const uint8_t *from) {
    const __m128i wide = _mm_cvtepi8_epi16(_mm_loadu_si64(from));
    return _mm256_cvtph_ps(_mm_slli_epi16(wide, 7) & ~_mm_set1_epi16(0x4000));
}

#ifndef VNNI_ENCODING
/* Without VNNI, kernels prefer the narrower steps below wherever their numbers allow. */
enum { HAS_BYTE_DOT = 0 };
#define HAS_BYTE_PAIRS 1

/* The sums of neighbouring products of unsigned and signed bytes, which must fit 16 bits. */
INLINE vint multiply_pairs(vint u, vint s) {
    vint products;
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(u), "v"(s));
    return products;
}

/* Adds them to 16-bit sums. */
INLINE vint dot_pairs(vint sums, vint u, vint s) {
    __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(multiply_pairs(u, s)));
    return sums;
}

INLINE vint multiply_shorts(vint a, vint b) {
    return (vint)_mm256_madd_epi16((native_int)a, (native_int)b);
}

INLINE vint dot_shorts(vint sum, vint a, vint b) {
    __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(multiply_shorts(a, b)));
    return sum;
}

/* Both are signed, and `b` is never -128. */
INLINE vint multiply_signed_pairs(vint a, vint b) {
    return multiply_pairs((vint)_mm256_abs_epi8((native_int)a),
                          (vint)_mm256_sign_epi8((native_int)b, (native_int)a));
}

INLINE vint dot_bytes(vint sum, vint u, vint s) {
    sum = dot_shorts(sum, u & 0x00ff00ff, (vint)((vshort)((vushort)s << 8) >> 8));
    return dot_shorts(sum, (vint)((vushort)u >> 8), (vint)((vshort)s >> 8));
}
#endif
