/* Small macros and checked arithmetic that every layer uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(x, low, high) MIN(MAX(x, low), high)
#define DIV_UP(n, unit) (((n) + (unit) - 1) / (unit))
#define ROUND_UP(n, unit) (DIV_UP(n, unit) * (unit))
#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

/* These return true when the result does not fit `*result`. */
#define ADD_OVERFLOWS(a, b, result) __builtin_add_overflow(a, b, result)
#define MUL_OVERFLOWS(a, b, result) __builtin_mul_overflow(a, b, result)
