/* Borrowed bytes, and UTF-8. */
#pragma once

#include "base/common.h"
#include "stoker.h"

#include <string.h>

typedef stoker_text slice;

#define SLICE(literal) ((slice){"" literal, sizeof(literal) - 1})
/* The arguments for "%.*s". */
#define SLICE_ARGS(text) (int)(text).size, (text).data ? (text).data : ""
#define NOT_FOUND SIZE_MAX

static inline slice slice_of(const char *string) {
    return (slice){string, string ? strlen(string) : 0};
}

/* Bytes `begin` up to `end`, which must lie inside. */
static inline slice slice_range(slice text, size_t begin, size_t end) {
    return (slice){text.data ? text.data + begin : NULL, end - begin};
}

static inline bool slice_equal(slice a, slice b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

/* Orders by bytes, like memcmp; a prefix comes first. */
static inline int slice_compare(slice a, slice b) {
    const int order = a.size && b.size ? memcmp(a.data, b.data, MIN(a.size, b.size)) : 0;
    return order != 0 ? order : (a.size > b.size) - (a.size < b.size);
}

static inline bool slice_is(slice text, const char *string) {
    return slice_equal(text, slice_of(string));
}

static inline bool slice_starts_with(slice text, slice prefix) {
    return text.size >= prefix.size && slice_equal(slice_range(text, 0, prefix.size), prefix);
}

static inline bool slice_ends_with(slice text, slice suffix) {
    return text.size >= suffix.size &&
           slice_equal(slice_range(text, text.size - suffix.size, text.size), suffix);
}

/* The offset of the first match, or NOT_FOUND. */
size_t slice_find(slice text, slice needle);

/* Without ASCII white space at either end. */
slice slice_trim(slice text);

/* Reads the first character of a non-empty text and returns its size in bytes. A byte that starts
 * no whole, valid character has size 1 and gives -1. */
size_t utf8_decode(slice text, int32_t *codepoint);

/* The number of characters of a valid text. */
static inline size_t utf8_length(slice text) {
    size_t length = 0;
    for (size_t i = 0; i < text.size; i++)
        length += (text.data[i] & 0xc0) != 0x80;
    return length;
}

/* The size of the longest valid prefix. */
size_t utf8_valid_size(slice text);

/* How many bytes at the end begin a character that more bytes could complete: 0 to 3. */
size_t utf8_partial_tail(slice text);
