/* The packing that block formats share: a run of bytes holds several runs of weights, one in each
 * bit field. With constant arguments these loops unroll and vectorise. */
#pragma once

#include "base/half.h"

#define BLOCK_INLINE static inline __attribute__((always_inline))

BLOCK_INLINE uint16_t load_u16(const uint8_t *bytes) {
    uint16_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

BLOCK_INLINE uint32_t load_u32(const uint8_t *bytes) {
    uint32_t value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

BLOCK_INLINE float load_f16(const uint8_t *bytes) {
    return f16_to_float(load_u16(bytes));
}

BLOCK_INLINE void store_u16(uint8_t *bytes, uint16_t value) {
    memcpy(bytes, &value, sizeof value);
}

/* Reads `count` values of `bits` bits. Field f of byte i of a run is value f * run + i. */
BLOCK_INLINE void fields_read(const uint8_t *restrict bytes, int bits, int run, int count,
                              uint8_t *restrict values) {
    const int fields = 8 / bits;
    for (int first = 0; first < count; first += fields * run, bytes += run) {
#pragma GCC unroll 8
        for (int field = 0; field < fields; field++)
#pragma GCC unroll 1
            for (int i = 0; i < run; i++)
                values[first + field * run + i] = (bytes[i] >> (field * bits)) & ((1 << bits) - 1);
    }
}

/* The inverse, for the `bits` bits of each value from bit `shift` up. */
BLOCK_INLINE void fields_write(const uint8_t *restrict values, int shift, int bits, int run,
                               int count, uint8_t *restrict bytes) {
    const int fields = 8 / bits;
    for (int first = 0; first < count; first += fields * run, bytes += run)
        for (int i = 0; i < run; i++) {
            uint8_t packed = 0;
            for (int field = 0; field < fields; field++)
                packed |= ((values[first + field * run + i] >> shift) & ((1 << bits) - 1))
                          << (field * bits);
            bytes[i] = packed;
        }
}

/* Byte i of the result is bit i of `bits`. */
BLOCK_INLINE uint64_t bits_to_bytes(uint8_t bits) {
    const uint64_t own_bit = (bits * 0x0101010101010101U) & 0x8040201008040201U;
    return ((own_bit + 0x7f7f7f7f7f7f7f7fU) >> 7) & 0x0101010101010101U;
}

/* What fields_read does with one bit and runs of one byte, eight values at a time. */
BLOCK_INLINE void bits_read(const uint8_t *restrict bytes, int count, uint8_t *restrict values) {
    for (int i = 0; i < count / 8; i++) {
        const uint64_t spread = bits_to_bytes(bytes[i]);
        memcpy(values + 8 * i, &spread, sizeof spread);
    }
}
