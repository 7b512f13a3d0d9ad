/* IEEE half precision and bfloat16, in plain C. Narrowing rounds to nearest even. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits) {
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

static inline uint32_t float_to_bits(float number) {
    uint32_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

static inline float f16_to_float(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    const uint32_t magnitude = half & 0x7fff;
    if (magnitude < 0x400)
        return float_from_bits(sign | float_to_bits((float)magnitude * 0x1p-24F));
    const uint32_t rebias = magnitude >= 0x7c00 ? 0x70000000 : 0x38000000;
    return float_from_bits(sign | ((magnitude << 13) + rebias));
}

static inline uint16_t f16_from_float(float number) {
    const uint32_t sign = (float_to_bits(number) >> 16) & 0x8000;
    const uint32_t magnitude = float_to_bits(number) & 0x7fffffff;
    if (magnitude >= 0x47800000)
        return (uint16_t)(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (magnitude < 0x38800000) /* adding 0.5 lets the hardware round to a subnormal's step */
        return (uint16_t)(sign | (float_to_bits(float_from_bits(magnitude) + 0.5F) - 0x3f000000));
    return (uint16_t)(sign | ((magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13));
}

static inline float bf16_to_float(uint16_t half) {
    return float_from_bits((uint32_t)half << 16);
}

static inline uint16_t bf16_from_float(float number) {
    const uint32_t bits = float_to_bits(number);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return (uint16_t)((bits >> 16) | 0x40);
    return (uint16_t)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}
