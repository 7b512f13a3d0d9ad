/* Text that the user gives in files and arguments. */
#include "base/file.h"
#include "cli/cli.h"

#include <ctype.h>
#include <stdlib.h>

static stoker_status append_clean(buffer *text, slice raw, const char *name, stoker_error *error) {
    const size_t valid = utf8_valid_size(raw);
    const char *zero = memchr(raw.data, '\0', valid);
    if (zero || valid < raw.size)
        return FAIL(error, STOKER_INVALID, "%s is not UTF-8 text at byte %zu; save it as UTF-8",
                    name, zero ? (size_t)(zero - raw.data) : valid);
    if (slice_starts_with(raw, SLICE("\xef\xbb\xbf")))
        raw = slice_range(raw, 3, raw.size);
    const size_t start = text->size;
    for (size_t at; (at = slice_find(raw, SLICE("\r\n"))) != NOT_FOUND;) {
        buffer_append(text, raw.data, at);
        raw = slice_range(raw, at + 1, raw.size);
    }
    buffer_append_slice(text, raw);
    if (text->size > start && text->data[text->size - 1] == '\n')
        buffer_truncate(text, text->size - 1);
    return text->failed ? FAIL_MEMORY(error) : STOKER_OK;
}

stoker_status read_text(const char *path, buffer *text, stoker_error *error) {
    if (path && strcmp(path, "-") == 0)
        path = NULL;
    buffer raw = {0};
    stoker_status status = file_read(path, &raw, error);
    if (status == STOKER_OK)
        status = append_clean(text, buffer_slice(&raw), path ? path : "standard input", error);
    buffer_free(&raw);
    return status;
}

void expand_escapes(buffer *text) {
    static const char names[] = "nrt'\"\\", bytes[] = "\n\r\t'\"\\";
    char *data = text->data; /* ends in a NUL, which stops each look ahead */
    size_t size = 0;
    for (size_t i = 0; i < text->size; i++) {
        const char *named = data[i] == '\\' && data[i + 1] ? strchr(names, data[i + 1]) : NULL;
        if (named) {
            data[size++] = bytes[named - names];
            i++;
        } else if (data[i] == '\\' && data[i + 1] == 'x' && isxdigit((unsigned char)data[i + 2]) &&
                   isxdigit((unsigned char)data[i + 3])) {
            const char byte = (char)strtol((char[]){data[i + 2], data[i + 3], '\0'}, NULL, 16);
            data[size++] = byte;
            i += 3;
        } else {
            data[size++] = data[i];
        }
    }
    buffer_truncate(text, size);
}
