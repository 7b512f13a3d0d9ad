/* The primitives for AVX-512 with VNNI. vector_generic.h says what each does. */
#pragma once

#include <immintrin.h>

enum { REGISTERS = 32 };
#define INTRINSIC(name) _mm512_##name
#define VNNI_ENCODING ""
typedef __m512i native_int;

INLINE native_int repeat_16_bytes(const void *from) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128(from));
}

#include "backend/cpu/kernels/vector_x86.h"

INLINE bool any_greater(vfloat a, vfloat b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
}

/* Permutations of 64 entries each, and a tree of choices among them, beat a gather. */
INLINE vint look_up_shorts(const uint16_t *table, int size, vint indexes) {
    const native_int at = (native_int)indexes;
    native_int pending[6];
    UNROLLED_FOR (int part = 0; part < size / 64; part++) {
        native_int found = _mm512_permutex2var_epi16(_mm512_loadu_si512(table + 64 * part), at,
                                                     _mm512_loadu_si512(table + 64 * part + 32));
        const int depth = __builtin_ctz(~(unsigned)part);
        UNROLLED_FOR (int bit = 0; bit < depth; bit++)
            found = _mm512_mask_blend_epi16(
                _mm512_test_epi16_mask(at, _mm512_set1_epi16((short)(64 << bit))), pending[bit],
                found);
        pending[depth] = found;
    }
    return (vint)pending[__builtin_ctz((unsigned)size / 64)];
}

INLINE vint load_bytes(const uint8_t *from) {
    return (vint)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}

INLINE vfloat load_f16s(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE void store_f16s(void *to, vfloat numbers) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(numbers, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat load_f8s(const uint8_t *from) {
    const __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)from));
    return _mm512_cvtph_ps(_mm256_slli_epi16(wide, 7) & ~_mm256_set1_epi16(0x4000));
}

/* Only for CPUs with AVX512-BF16. */
#define HAS_BF16_DOT 1
INLINE vfloat dot_bf16s(vfloat sum, vint a, vint b) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
