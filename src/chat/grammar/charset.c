/* Sets of characters, and the bits of syntax that GBNF shares with regular expressions. */
#include "chat/grammar/charset.h"

#include <ctype.h>
#include <stdlib.h>

void charset_add(charset *set, int32_t first, int32_t last) {
    if (first <= last && !ARRAY_PUSH(&set->ranges, (char_range){first, last}))
        set->failed = true;
}

static int compare_ranges(const void *a, const void *b) {
    return ((const char_range *)a)->first - ((const char_range *)b)->first;
}

static void invert(charset *set) {
    charset gaps = {.failed = set->failed};
    if (set->ranges.count > 1)
        qsort(set->ranges.items, set->ranges.count, sizeof(char_range), compare_ranges);
    int32_t next = 0;
    for (size_t i = 0; i < set->ranges.count; i++) {
        charset_add(&gaps, next, set->ranges.items[i].first - 1);
        next = MAX(next, set->ranges.items[i].last + 1);
    }
    charset_add(&gaps, next, LAST_CODEPOINT);
    free(set->ranges.items);
    *set = gaps;
}

void charset_finish(charset *set, bool complement) {
    if (!complement)
        invert(set);
    charset_add(set, 0xd800, 0xdfff);
    invert(set);
}

int32_t take_hex_codepoint(slice *text, size_t count) {
    char digits[9] = {0};
    for (size_t i = 0; i < count; i++) {
        if (i == text->size || !isxdigit((uint8_t)text->data[i]))
            return -1;
        digits[i] = text->data[i];
    }
    *text = slice_range(*text, count, text->size);
    const long long codepoint = strtoll(digits, NULL, 16);
    return codepoint <= LAST_CODEPOINT ? (int32_t)codepoint : -1;
}

/* No text is long enough to tell a count of a billion from a larger one. */
static bool read_count(slice text, uint32_t *count) {
    text = slice_trim(text);
    *count = 0;
    for (size_t i = 0; i < text.size; i++) {
        if (!isdigit((uint8_t)text.data[i]))
            return false;
        *count = (uint32_t)MIN(*count * 10ULL + (text.data[i] - '0'), 1000000000);
    }
    return text.size > 0;
}

bool take_repeat_bounds(slice *text, uint32_t *least, uint32_t *most) {
    const size_t close = slice_find(slice_range(*text, 0, MIN(text->size, 64)), SLICE("}"));
    if (close == NOT_FOUND || text->data[0] != '{')
        return false;
    const slice inside = slice_range(*text, 1, close);
    const size_t comma = slice_find(inside, SLICE(","));
    if (!read_count(slice_range(inside, 0, MIN(comma, inside.size)), least))
        return false;
    const slice upper = comma == NOT_FOUND ? inside : slice_range(inside, comma + 1, inside.size);
    if (slice_trim(upper).size == 0)
        *most = UNBOUNDED;
    else if (!read_count(upper, most))
        return false;
    *text = slice_range(*text, close + 1, text->size);
    return true;
}

void write_repeat_bounds(buffer *out, uint32_t least, uint32_t most) {
    if (most == UNBOUNDED)
        buffer_printf(out, "{%u,} ", least);
    else
        buffer_printf(out, "{%u,%u} ", least, most);
}
