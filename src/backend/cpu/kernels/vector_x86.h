/* The primitives that AVX2 and AVX-512 spell alike. vector_generic.h says what each does.
 *
 * Dot products are volatile assembly: it keeps them in the order written, where compilers would
 * otherwise reorder the sums and then spill them. */
#pragma once

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat addend) {
    return INTRINSIC(fmadd_ps)(a, b, addend);
}

INLINE vfloat max_float(vfloat a, vfloat b) {
    return INTRINSIC(max_ps)(a, b);
}

INLINE vfloat min_float(vfloat a, vfloat b) {
    return INTRINSIC(min_ps)(a, b);
}

INLINE vint max_int(vint a, vint b) {
    return (vint)INTRINSIC(max_epi32)((native_int)a, (native_int)b);
}

INLINE vint round_to_int(vfloat real) {
    return (vint)INTRINSIC(cvtps_epi32)(real);
}

INLINE vint look_up_bytes(const int8_t table[16], vint indexes) {
    return (vint)INTRINSIC(shuffle_epi8)(repeat_16_bytes(table), (native_int)indexes);
}

INLINE vint reorder_bytes(vint bytes, const int8_t order[16]) {
    return (vint)INTRINSIC(shuffle_epi8)((native_int)bytes, repeat_16_bytes(order));
}

/* Packing works within each 16 bytes, so its results need putting in order. */
#define AFTER_PACKING_TWO(i) ((i) % (LANES / 2) / 2 * 4 + (i) / (LANES / 2) * 2 + (i) % 2)
INLINE vint narrow_to_shorts(vint a, vint b) {
    const vint packed = (vint)INTRINSIC(packs_epi32)((native_int)a, (native_int)b);
    return __builtin_shufflevector(packed, packed, LANE_LIST(AFTER_PACKING_TWO));
}

#define AFTER_PACKING_FOUR(i) ((i) % (LANES / 4) * 4 + (i) / (LANES / 4))
INLINE vint narrow_to_bytes(const vint four[4], bool is_signed) {
    const native_int low = INTRINSIC(packs_epi32)((native_int)four[0], (native_int)four[1]);
    const native_int high = INTRINSIC(packs_epi32)((native_int)four[2], (native_int)four[3]);
    const vint packed =
        (vint)(is_signed ? INTRINSIC(packs_epi16)(low, high) : INTRINSIC(packus_epi16)(low, high));
    return __builtin_shufflevector(packed, packed, LANE_LIST(AFTER_PACKING_FOUR));
}

INLINE unsigned flush_subnormals(void) {
    const unsigned before = _mm_getcsr();
    _mm_setcsr(before | _MM_FLUSH_ZERO_ON);
    return before;
}

INLINE void restore_subnormals(unsigned before) {
    _mm_setcsr(before);
}

#ifdef VNNI_ENCODING
enum { HAS_BYTE_DOT = 1 };

INLINE vint dot_shorts(vint sum, vint a, vint b) {
    __asm__ volatile(VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE vint dot_bytes(vint sum, vint u, vint s) {
    __asm__ volatile(VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u), "v"(s));
    return sum;
}
#endif
