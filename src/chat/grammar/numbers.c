/* Ranges of numbers as GBNF, digit by digit. */
#include "chat/grammar/scalars.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { WHOLE_DIGITS = 20, FRACTION_DIGITS = 20, ALL_DIGITS = WHOLE_DIGITS + FRACTION_DIGITS };

#define LARGEST 2e19L

/* With zeros on both sides, so that the order of the strings is that of the numbers. */
typedef struct decimal {
    char digits[ALL_DIGITS + 1];
} decimal;

typedef struct digit_writer {
    buffer *out;
    decimal low, high;
    int end; /* of the digits that may be written */
} digit_writer;

/* The shortest digits that read back as `bound`, or else the nearest on the side of `inward`. */
static decimal to_decimal(long double bound, int inward) {
    char text[2 * ALL_DIGITS];
    for (int precision = 0;; precision++) {
        const bool is_last = precision == FRACTION_DIGITS;
        snprintf(text, sizeof(text), "%.*Lf", precision,
                 is_last ? fmaxl(bound + inward * 1e-20L, 0) : bound);
        if (is_last || strtod(text, NULL) == (double)bound)
            break;
    }
    decimal result = {0};
    memset(result.digits, '0', ALL_DIGITS);
    char *digit = result.digits + WHOLE_DIGITS - strspn(text, "0123456789");
    for (const char *at = text; *at; at++)
        if (isdigit((uint8_t)*at))
            *digit++ = *at;
    return result;
}

/* Any digits from `at` on, where a digit has just been written. */
static void write_free_digits(const digit_writer *self, int at) {
    if (at < WHOLE_DIGITS)
        buffer_printf(self->out, "[0-9]{%d} ", WHOLE_DIGITS - at);
    if (at > WHOLE_DIGITS)
        buffer_printf(self->out, "[0-9]{0,%d} ", self->end - at);
    else if (self->end > WHOLE_DIGITS)
        buffer_printf(self->out, "(\".\" [0-9]{1,%d})? ", FRACTION_DIGITS);
}

/* The digits from `at` on, when those so far equal the low bound's, the high one's, or both. */
static void write_digits(const digit_writer *self, int at, bool on_low, bool on_high) {
    const char *low = self->low.digits + at;
    const bool low_is_met = !on_low || strspn(low, "0") >= (size_t)(self->end - at);
    if (at == self->end)
        return;
    if (low_is_met && !on_high) {
        write_free_digits(self, at);
        return;
    }
    char first = on_low ? *low : '0', last = on_high ? self->high.digits[at] : '9';
    buffer_append_string(self->out, at == WHOLE_DIGITS ? "(\".\" (" : "((");
    if (on_low) {
        buffer_printf(self->out, "[%c] ", first);
        write_digits(self, at + 1, true, on_high && first == last);
        buffer_append_string(self->out, first++ < last ? "| " : "");
    }
    if (on_high && first <= last) {
        buffer_printf(self->out, "[%c] ", last);
        write_digits(self, at + 1, false, true);
        buffer_append_string(self->out, first < last-- ? "| " : "");
    }
    if (first <= last) {
        buffer_printf(self->out, "[%c-%c] ", first, last);
        write_free_digits(self, at + 1);
    }
    buffer_append_string(self->out, at >= WHOLE_DIGITS && low_is_met ? "))? " : ")) ");
}

static int first_digit(const decimal *number) {
    return (int)MIN(strspn(number->digits, "0"), WHOLE_DIGITS - 1);
}

/* Writes " | option" for each count of digits before the point. */
static void write_magnitudes(buffer *out, const char *sign, number_range range) {
    if (range.low > range.high || range.low > LARGEST)
        return;
    const decimal low = to_decimal(fabsl(range.low), 1);
    const decimal high = to_decimal(fminl(fabsl(range.high), LARGEST), -1);
    if (strcmp(low.digits, high.digits) > 0)
        return;
    for (int at = first_digit(&low); at >= first_digit(&high); at--) {
        digit_writer self = {out, low, high, range.is_whole ? WHOLE_DIGITS : ALL_DIGITS};
        if (at < first_digit(&low)) {
            memset(self.low.digits, '0', ALL_DIGITS);
            self.low.digits[at] = '1';
        }
        buffer_printf(out, "| \"%s\" ", sign);
        write_digits(&self, at, true, at == first_digit(&high));
    }
}

void write_number_range(buffer *out, number_range range) {
    const long double low = range.is_whole ? ceill(range.low) : range.low;
    const long double high = range.is_whole ? floorl(range.high) : range.high;
    buffer_append_string(out, "([] ");
    write_magnitudes(out, "", (number_range){fmaxl(low, 0), high, range.is_whole});
    if (low < 0)
        write_magnitudes(out, "-",
                         (number_range){fmaxl(-high, range.is_whole), -low, range.is_whole});
    buffer_append_string(out, ") ");
}
