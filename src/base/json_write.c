/* Writing JSON. Templates must print it byte for byte like Python, which no C library does. */
#include "base/json.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void write_escape(buffer *out, int32_t codepoint) {
    static const char special[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *found = codepoint > 0 && codepoint < 0x80 ? strchr(special, codepoint) : NULL;
    if (found)
        buffer_append(out, (char[]){'\\', letters[found - special]}, 2);
    else if (codepoint < 0x10000)
        buffer_printf(out, "\\u%04x", codepoint);
    else
        buffer_printf(out, "\\u%04x\\u%04x", 0xd7c0 + (codepoint >> 10),
                      0xdc00 + (codepoint & 0x3ff));
}

void json_write_escaped(buffer *out, slice text, bool ascii) {
    size_t plain = 0;
    for (size_t at = 0; at < text.size;) {
        int32_t codepoint = (unsigned char)text.data[at];
        if (codepoint >= ' ' && codepoint != '"' && codepoint != '\\' &&
            (codepoint < 0x7f || !ascii)) {
            at++;
            continue;
        }
        buffer_append_utf8(out, slice_range(text, plain, at));
        at += utf8_decode(slice_range(text, at, text.size), &codepoint);
        write_escape(out, codepoint < 0 ? 0xfffd : codepoint);
        plain = at;
    }
    buffer_append_utf8(out, slice_range(text, plain, text.size));
}

void json_write_string(buffer *out, slice text, bool ascii) {
    buffer_append_char(out, '"');
    json_write_escaped(out, text, ascii);
    buffer_append_char(out, '"');
}

void json_write_real(buffer *out, double value) {
    if (!isfinite(value)) {
        buffer_append_string(out, isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity");
        return;
    }
    char text[32];
    for (int precision = 0; precision <= 16; precision++) {
        snprintf(text, sizeof text, "%.*e", precision, fabs(value));
        if (strtod(text, NULL) == fabs(value))
            break;
    }
    /* Only the digits are taken, since the decimal point depends on the caller's locale. */
    char digits[] = "00000000000000000";
    int count = 0;
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9')
            digits[count++] = *at;
    const int exponent = (int)strtol(at + 1, NULL, 10);
    buffer_append_string(out, signbit(value) ? "-" : "");
    if (exponent < -4 || exponent >= 16)
        buffer_printf(out, "%c%s%.*s%s", digits[0], count > 1 ? "." : "", count - 1, digits + 1,
                      at);
    else if (exponent < 0)
        buffer_printf(out, "0.%.*s%.*s", -exponent - 1, "000", count, digits);
    else
        buffer_printf(out, "%.*s.%.*s", exponent + 1, digits, MAX(count - exponent - 1, 1),
                      digits + exponent + 1);
}

static void write_line_break(buffer *out, const json_style *style, int depth) {
    if (!style->indent)
        return;
    buffer_append_char(out, '\n');
    for (int level = 0; level < depth; level++)
        buffer_append_string(out, style->indent);
}

static void write_value(buffer *out, const json *value, const json_style *style, int depth) {
    switch (value ? value->type : JSON_NULL) {
    case JSON_NULL:
        buffer_append_string(out, "null");
        break;
    case JSON_BOOL:
        buffer_append_string(out, value->boolean ? "true" : "false");
        break;
    case JSON_INTEGER:
        buffer_printf(out, "%" PRId64, value->integer);
        break;
    case JSON_REAL:
        if (value->digits)
            buffer_append_string(out, value->digits);
        else
            json_write_real(out, value->real);
        break;
    case JSON_STRING:
        json_write_string(out, value->string, style->ascii);
        break;
    case JSON_ARRAY:
    case JSON_OBJECT:
        buffer_append_char(out, value->type == JSON_ARRAY ? '[' : '{');
        JSON_EACH (item, value) {
            if (item != value->items)
                buffer_append_string(out, style->item_separator);
            write_line_break(out, style, depth + 1);
            if (value->type == JSON_OBJECT) {
                json_write_string(out, item->key, style->ascii);
                buffer_append_string(out, style->key_separator);
            }
            write_value(out, item, style, depth + 1);
        }
        if (value->count)
            write_line_break(out, style, depth);
        buffer_append_char(out, value->type == JSON_ARRAY ? ']' : '}');
        break;
    }
}

void json_write(buffer *out, const json *value, const json_style *style) {
    static const json_style compact = {.item_separator = ",", .key_separator = ":"};
    write_value(out, value, style ? style : &compact, 0);
}

static json take_argument(char conversion, va_list *arguments) {
    switch (conversion) {
    case 's':
        return json_of_string(va_arg(*arguments, const char *));
    case 'S':
        return json_of_slice(va_arg(*arguments, slice));
    case 'd':
        return (json){.type = JSON_INTEGER, .integer = va_arg(*arguments, int)};
    case 'D':
        return (json){.type = JSON_INTEGER, .integer = va_arg(*arguments, int64_t)};
    case 'b':
        return (json){.type = JSON_BOOL, .boolean = va_arg(*arguments, int)};
    case 'f': {
        const double real = va_arg(*arguments, double);
        return (json){.type = isfinite(real) ? JSON_REAL : JSON_NULL, .real = real};
    }
    default: {
        assert(conversion == 'j');
        const json *value = va_arg(*arguments, const json *);
        return value ? *value : (json){.type = JSON_NULL};
    }
    }
}

void json_format(buffer *out, const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    for (const char *at = pattern; *at; at++) {
        if (*at != '%') {
            buffer_append_char(out, *at == '\'' ? '"' : *at);
        } else if (*++at == 'r') {
            buffer_append_slice(out, va_arg(arguments, slice));
        } else {
            const json value = take_argument(*at, &arguments);
            json_write(out, &value, NULL);
        }
    }
    va_end(arguments);
}
