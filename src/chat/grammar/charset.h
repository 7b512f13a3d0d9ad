/* Sets of characters, for the classes of GBNF and of regular expressions. */
#pragma once

#include "base/buffer.h"

enum { LAST_CODEPOINT = 0x10ffff };

typedef struct char_range {
    int32_t first, last;
} char_range;

/* Zeroed is empty; free() the items. */
typedef struct charset {
    ARRAY(char_range) ranges;
    bool failed;
} charset;

void charset_add(charset *set, int32_t first, int32_t last);

/* Takes the complement if asked to, and leaves the ranges sorted, apart and free of surrogates. */
void charset_finish(charset *set, bool complement);

/* Takes `count` hexadecimal digits from `*text`. Gives -1 if they are missing or no character. */
int32_t take_hex_codepoint(slice *text, size_t count);

/* Takes "{m}", "{m,}" or "{m,n}" from `*text`, or nothing. */
#define UNBOUNDED UINT32_MAX
bool take_repeat_bounds(slice *text, uint32_t *least, uint32_t *most);
void write_repeat_bounds(buffer *out, uint32_t least, uint32_t most);
