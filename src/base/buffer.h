/* Growing byte buffers and arrays. */
#pragma once

#include "base/slice.h"

#include <stdarg.h>

/* A zeroed buffer is empty and ready. Once memory has run out, `failed` stays set and further
 * writes do nothing, so check it once at the end. Non-NULL `data` has a NUL after `size` bytes. */
typedef struct buffer {
    char *data;
    size_t size, capacity;
    bool failed;
} buffer;

/* Adds `size` bytes for the caller to fill. Returns NULL on failure. */
void *buffer_extend(buffer *out, size_t size);
void buffer_append(buffer *out, const void *data, size_t size);
void buffer_append_slice(buffer *out, slice text);
void buffer_append_string(buffer *out, const char *string);
void buffer_append_char(buffer *out, char byte);
void buffer_append_codepoint(buffer *out, int32_t codepoint);
/* Two lower-case digits a byte. */
void buffer_append_hex(buffer *out, const void *data, size_t size);
/* Writes U+FFFD for whatever is not UTF-8. */
void buffer_append_utf8(buffer *out, slice text);
void buffer_printf(buffer *out, const char *format, ...) PRINTF_LIKE(2, 3);
void buffer_vprintf(buffer *out, const char *format, va_list arguments) PRINTF_LIKE(2, 0);
void buffer_truncate(buffer *out, size_t size);
void buffer_drop_front(buffer *out, size_t size);
void buffer_free(buffer *out);

/* Hands over the bytes, to be freed with free(), and empties the buffer. NULL if it failed. */
char *buffer_take(buffer *out);

static inline slice buffer_slice(const buffer *in) {
    return (slice){in->data ? in->data : "", in->size};
}

/* A size for people, such as "1.25 GiB": `printf("%s", size_text_of(bytes).text)`. */
typedef struct size_text {
    char text[24];
} size_text;
size_text size_text_of(uint64_t bytes);

/* A growing array: `typedef ARRAY(int32_t) token_list;`. Zeroed is empty; free() the items. */
#define ARRAY(type)                                                                                \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }

/* These return false, and leave the array as it was, when memory runs out. */
#define ARRAY_RESERVE(array, total)                                                                \
    array_reserve((void *)&(array)->items, &(array)->capacity, total, sizeof(*(array)->items))
#define ARRAY_PUSH(array, ...)                                                                     \
    (ARRAY_RESERVE(array, (array)->count + 1) &&                                                   \
     ((array)->items[(array)->count] = (__VA_ARGS__), (array)->count++, true))

bool array_reserve(void *items_address, size_t *capacity, size_t total, size_t item_size);
