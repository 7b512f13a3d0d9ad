/* The primitives in plain C, for any CPU. The other levels give the same results, except that they
 * round a multiply_add once. */
#pragma once

enum { REGISTERS = 16, HAS_BYTE_DOT = 1 };

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat addend) {
    return a * b + addend;
}

/* These two give `b` if either is NaN. */
INLINE vfloat max_float(vfloat a, vfloat b) {
    return choose(a > b, a, b);
}

INLINE vfloat min_float(vfloat a, vfloat b) {
    return choose(a < b, a, b);
}

INLINE vint max_int(vint a, vint b) {
    return (vint)choose(a > b, (vfloat)a, (vfloat)b);
}

INLINE bool any_greater(vfloat a, vfloat b) {
    const vint greater = a > b;
    return greater[0] | greater[1] | greater[2] | greater[3];
}

/* To nearest even, for magnitudes below 2^22. */
INLINE vint round_to_int(vfloat real) {
    return (vint)((vuint)(real + 0x1.8p23F) - 0x4b400000);
}

INLINE vint low_short(vint pairs) {
    return shift_up(pairs, 16) >> 16;
}

/* Adds to each lane the products of its two signed 16-bit numbers. */
INLINE vint dot_shorts(vint sum, vint a, vint b) {
    return (vint)((vuint)sum + (vuint)(low_short(a) * low_short(b)) +
                  (vuint)((a >> 16) * (b >> 16)));
}

/* Adds to each lane the products of its four unsigned bytes `u` and signed bytes `s`. */
INLINE vint dot_bytes(vint sum, vint u, vint s) {
    const vint even = (vint)(((vshort)u & 255) * ((vshort)((vushort)s << 8) >> 8));
    const vint odd = (vint)((vshort)((vushort)u >> 8) * ((vshort)s >> 8));
    return sum + low_short(even) + (even >> 16) + low_short(odd) + (odd >> 16);
}

/* Replaces each byte, which is below 16, by that entry of the table. */
INLINE vint look_up_bytes(const int8_t table[16], vint indexes) {
    vbyte bytes = (vbyte)indexes;
    for (int i = 0; i < VECTOR_BYTES; i++)
        bytes[i] = (uint8_t)table[bytes[i]];
    return (vint)bytes;
}

/* Replaces each 16-bit number by that entry of the table. May read one entry past its end. */
INLINE vint look_up_shorts(const uint16_t *table, int size, vint indexes) {
    (void)size;
    vushort shorts = (vushort)indexes;
    for (int i = 0; i < 2 * LANES; i++)
        shorts[i] = table[shorts[i]];
    return (vint)shorts;
}

/* Byte i of each run of 16 becomes its byte order[i]. */
INLINE vint reorder_bytes(vint bytes, const int8_t order[16]) {
    return look_up_bytes((const int8_t *)&bytes, load_int(order));
}

/* These three load one number for each lane. */
INLINE vint load_bytes(const uint8_t *from) {
    return (vint){from[0], from[1], from[2], from[3]};
}

INLINE vfloat load_f16s(const void *from) {
    uint16_t halves[LANES];
    memcpy(halves, from, sizeof halves);
    return (vfloat){f16_to_float(halves[0]), f16_to_float(halves[1]), f16_to_float(halves[2]),
                    f16_to_float(halves[3])};
}

/* FP8 (E4M3) numbers, divided by 256, which makes their bits those of an f16. */
INLINE vfloat load_f8s(const uint8_t *from) {
    uint16_t halves[LANES];
    for (int i = 0; i < LANES; i++)
        halves[i] = (uint16_t)((from[i] & 0x80) << 8 | (from[i] & 0x7f) << 7);
    return load_f16s(halves);
}

INLINE void store_f16s(void *to, vfloat numbers) {
    uint16_t halves[LANES];
    for (int i = 0; i < LANES; i++)
        halves[i] = f16_from_float(numbers[i]);
    memcpy(to, halves, sizeof halves);
}

/* The lanes of the arguments, in order, as narrower numbers that they already fit. */
INLINE vint narrow_to_shorts(vint a, vint b) {
    return (vint)__builtin_shufflevector((vshort)a, (vshort)b, 0, 2, 4, 6, 8, 10, 12, 14);
}

INLINE vint narrow_to_bytes(const vint four[4], bool is_signed) {
    (void)is_signed;
    vbyte bytes = {0};
    for (int i = 0; i < VECTOR_BYTES; i++)
        bytes[i] = (uint8_t)four[i / LANES][i % LANES];
    return (vint)bytes;
}

/* Between these, results too small to be normal may become 0, which some CPUs compute faster. */
INLINE unsigned flush_subnormals(void) {
    return 0;
}

INLINE void restore_subnormals(unsigned before) {
    (void)before;
}
