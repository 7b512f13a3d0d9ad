#include "base/buffer.h"

#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

bool array_reserve(void *items_address, size_t *capacity, size_t total, size_t item_size) {
    if (total <= *capacity)
        return true;
    const size_t grown = MAX(total, *capacity + *capacity / 2 + 16);
    void *items;
    memcpy(&items, items_address, sizeof items);
    items = reallocarray(items, grown, item_size);
    if (!items)
        return false;
    memcpy(items_address, &items, sizeof items);
    *capacity = grown;
    return true;
}

void *buffer_extend(buffer *out, size_t size) {
    if (out->failed || size > SIZE_MAX / 4 ||
        !array_reserve((void *)&out->data, &out->capacity, out->size + size + 1, 1)) {
        out->failed = true;
        return NULL;
    }
    out->size += size;
    out->data[out->size] = '\0';
    return out->data + out->size - size;
}

void buffer_append(buffer *out, const void *data, size_t size) {
    void *room = buffer_extend(out, size);
    if (room && size)
        memcpy(room, data, size);
}

void buffer_append_slice(buffer *out, slice text) {
    buffer_append(out, text.data, text.size);
}

void buffer_append_string(buffer *out, const char *string) {
    buffer_append_slice(out, slice_of(string));
}

void buffer_append_char(buffer *out, char byte) {
    buffer_append(out, &byte, 1);
}

void buffer_append_codepoint(buffer *out, int32_t codepoint) {
    utf8proc_uint8_t bytes[4];
    const int32_t valid = utf8proc_codepoint_valid(codepoint) ? codepoint : 0xfffd;
    buffer_append(out, bytes, (size_t)utf8proc_encode_char(valid, bytes));
}

void buffer_append_utf8(buffer *out, slice text) {
    while (text.size) {
        size_t used = utf8_valid_size(text);
        buffer_append(out, text.data, used);
        if (used < text.size) {
            buffer_append_codepoint(out, 0xfffd);
            /* A character that was cut short counts once, as Unicode recommends. */
            size_t cut = MIN(text.size - used, 3);
            while (cut > 1 && utf8_partial_tail(slice_range(text, used, used + cut)) != cut)
                cut--;
            used += cut;
        }
        text = slice_range(text, used, text.size);
    }
}

void buffer_vprintf(buffer *out, const char *format, va_list arguments) {
    char *text = NULL;
    const int size = vasprintf(&text, format, arguments);
    if (size < 0) {
        out->failed = true;
        return;
    }
    buffer_append(out, text, (size_t)size);
    free(text);
}

void buffer_printf(buffer *out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(out, format, arguments);
    va_end(arguments);
}

void buffer_append_hex(buffer *out, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++)
        buffer_printf(out, "%02x", ((const unsigned char *)data)[i]);
}

void buffer_truncate(buffer *out, size_t size) {
    if (size < out->size) {
        out->size = size;
        out->data[size] = '\0';
    }
}

void buffer_drop_front(buffer *out, size_t size) {
    size = MIN(size, out->size);
    if (size) {
        memmove(out->data, out->data + size, out->size - size);
        buffer_truncate(out, out->size - size);
    }
}

void buffer_free(buffer *out) {
    free(out->data);
    *out = (buffer){0};
}

char *buffer_take(buffer *out) {
    char *data = NULL;
    if (buffer_extend(out, 0)) {
        data = out->data;
        out->data = NULL;
    }
    buffer_free(out);
    return data;
}

size_text size_text_of(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        amount /= 1024;
    size_text made;
    const int decimals = unit == 0 || amount >= 100 ? 0 : amount >= 10 ? 1 : 2;
    snprintf(made.text, sizeof made.text, "%.*f %s", decimals, amount, units[unit]);
    return made;
}
