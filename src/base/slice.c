#include "base/slice.h"

#include <utf8proc.h>

size_t slice_find(slice text, slice needle) {
    if (needle.size == 0)
        return 0;
    if (needle.size > text.size)
        return NOT_FOUND;
    const char *match = memmem(text.data, text.size, needle.data, needle.size);
    return match ? (size_t)(match - text.data) : NOT_FOUND;
}

static bool is_space(char byte) {
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

slice slice_trim(slice text) {
    size_t begin = 0, end = text.size;
    while (begin < end && is_space(text.data[begin]))
        begin++;
    while (begin < end && is_space(text.data[end - 1]))
        end--;
    return slice_range(text, begin, end);
}

size_t utf8_decode(slice text, int32_t *codepoint) {
    const utf8proc_ssize_t size = utf8proc_iterate((const utf8proc_uint8_t *)text.data,
                                                   (utf8proc_ssize_t)text.size, codepoint);
    return size > 0 ? (size_t)size : 1;
}

size_t utf8_valid_size(slice text) {
    size_t at = 0;
    while (at < text.size) {
        int32_t codepoint = (unsigned char)text.data[at];
        const size_t size =
            codepoint < 0x80 ? 1 : utf8_decode(slice_range(text, at, text.size), &codepoint);
        if (codepoint < 0)
            break;
        at += size;
    }
    return at;
}

size_t utf8_partial_tail(slice text) {
    for (size_t size = 1; size <= MIN(text.size, 3); size++) {
        const uint8_t lead = (uint8_t)text.data[text.size - size];
        if ((lead & 0xc0) == 0x80)
            continue;
        /* A lead byte allows a range of second bytes that reaches one end or the other. */
        char lowest[] = "\x80\x80\x80\x80", highest[] = "\xbf\xbf\xbf\xbf";
        memcpy(lowest, text.data + text.size - size, size);
        memcpy(highest, text.data + text.size - size, size);
        int32_t codepoint;
        const bool completes = utf8_decode((slice){lowest, 4}, &codepoint) > size ||
                               utf8_decode((slice){highest, 4}, &codepoint) > size;
        return completes ? size : 0;
    }
    return 0;
}
