/* Strings that know which of their bytes are untrusted, and Python's operations on them. */
#include "text/jinja/value.h"

#include <utf8proc.h>

static uint8_t *marks_of(value string) {
    return string.store->untrusted + (string.data - string.store->bytes);
}

static void store_append(string_store *store, value piece) {
    memcpy(store->bytes + store->used, piece.data, piece.size);
    if (piece.store)
        memcpy(store->untrusted + store->used, marks_of(piece), piece.size);
    else if (piece.is_untrusted)
        memset(store->untrusted + store->used, 1, piece.size);
    store->used += piece.size;
}

static void append_copy(context *cx, value *out, value piece) {
    string_store *store = out->store;
    spend_steps(cx, 1 + piece.size / JINJA_BYTES_PER_STEP);
    if (!store || out->data + out->size != store->bytes + store->used ||
        store->capacity - store->used < piece.size) {
        /* What has outgrown a store is likely to grow on; the rest mostly gets a short suffix. */
        const size_t needed = (size_t)out->size + piece.size;
        const size_t capacity = needed + (out->store ? out->size : 0) + 48;
        spend_steps(cx, out->size / JINJA_BYTES_PER_STEP);
        store = jinja_alloc(cx, sizeof(*store) + 2 * capacity, 1);
        char *bytes = (char *)(store + 1);
        *store = (string_store){bytes, (uint8_t *)bytes + capacity, 0, capacity};
        store_append(store, *out);
        out->data = bytes;
        out->store = store;
    }
    store_append(store, piece);
    out->size += piece.size;
}

void string_append(context *cx, value *out, value piece) {
    piece.is_markup = false;
    if (out->size == 0)
        *out = piece;
    else if (piece.size > 0)
        append_copy(cx, out, piece);
}

void string_append_bytes(context *cx, value *out, slice bytes, bool untrusted) {
    if (bytes.size > JINJA_MAX_MEMORY)
        jinja_fail(cx, "a string has more than %d MiB", JINJA_MAX_MEMORY >> 20);
    value piece = value_of_text(bytes);
    piece.is_untrusted = untrusted;
    append_copy(cx, out, piece);
}

value string_part(value string, size_t begin, size_t end) {
    string.data += begin;
    string.size = (uint32_t)(end - begin);
    return string;
}

bool string_is_untrusted_at(value string, size_t offset) {
    return string.store ? marks_of(string)[offset] : string.is_untrusted;
}

size_t string_run_end(value string, size_t begin) {
    if (!string.store)
        return string.size;
    const uint8_t *marks = marks_of(string);
    const uint8_t *change = memchr(marks + begin, !marks[begin], string.size - begin);
    return change ? (size_t)(change - marks) : string.size;
}

void string_append_rewritten(context *cx, value *out, value string, run_rewriter *rewrite,
                             const void *option) {
    spend_steps(cx, string.size / 2);
    for (size_t begin = 0, end; begin < string.size; begin = end) {
        end = string_run_end(string, begin);
        buffer_truncate(&cx->scratch, 0);
        rewrite(&cx->scratch, slice_range(text_of(string), begin, end), option);
        if (cx->scratch.failed)
            jinja_fail_memory(cx);
        string_append_bytes(cx, out, buffer_slice(&cx->scratch),
                            string_is_untrusted_at(string, begin));
    }
}

static bool is_space(int32_t c) {
    return (c >= '\t' && c <= '\r') || (c >= 0x1c && c <= ' ') || c == 0x85 || c == 0xa0 ||
           c == 0x1680 || (c >= 0x2000 && c <= 0x200a) || c == 0x2028 || c == 0x2029 ||
           c == 0x202f || c == 0x205f || c == 0x3000;
}

/* The size of the first or last character if it is in `set`, or is white space without one. */
static size_t strippable(slice text, sides side, const slice *set) {
    size_t begin = 0;
    if (side == SIDE_RIGHT)
        for (begin = text.size - 1;
             begin > 0 && text.size - begin < 4 && (text.data[begin] & 0xc0) == 0x80;)
            begin--;
    int32_t codepoint;
    const size_t size = utf8_decode(slice_range(text, begin, text.size), &codepoint);
    if (side == SIDE_RIGHT && begin + size != text.size)
        return 0;
    const bool found = set ? slice_find(*set, slice_range(text, begin, begin + size)) != NOT_FOUND
                           : is_space(codepoint);
    return found ? size : 0;
}

static size_t strippable_run(slice text, sides side, const slice *set) {
    slice rest = text;
    for (size_t size; rest.size > 0 && (size = strippable(rest, side, set)) > 0;)
        rest = side == SIDE_LEFT ? slice_range(rest, size, rest.size)
                                 : slice_range(rest, 0, rest.size - size);
    return text.size - rest.size;
}

size_t leading_space(slice text) {
    return strippable_run(text, SIDE_LEFT, NULL);
}

size_t trailing_space(slice text) {
    return strippable_run(text, SIDE_RIGHT, NULL);
}

value string_strip(context *cx, value string, value characters, sides which) {
    const slice given = is_given(characters) ? text_of(expect_string(cx, characters)) : SLICE("");
    const slice *set = is_given(characters) ? &given : NULL;
    const size_t size = string.size;
    /* Each character is searched for in the set, so a long set is paid for in advance. */
    spend_steps(cx, size * (given.size / (8 * JINJA_BYTES_PER_STEP)));
    if (which & SIDE_LEFT)
        string = string_part(string, strippable_run(text_of(string), SIDE_LEFT, set), size);
    if (which & SIDE_RIGHT)
        string.size -= strippable_run(text_of(string), SIDE_RIGHT, set);
    spend_steps(cx, size - string.size);
    return string;
}

size_t string_length(context *cx, value string) {
    spend_steps(cx, string.size / JINJA_BYTES_PER_STEP);
    return utf8_length(text_of(string));
}

size_t string_offset(context *cx, value string, size_t index) {
    size_t at = 0;
    while (at < string.size && ((string.data[at] & 0xc0) == 0x80 || index-- > 0))
        at++;
    spend_steps(cx, at / 8);
    return at;
}

size_t string_find(context *cx, value string, size_t from, value needle) {
    const size_t found = slice_find(slice_range(text_of(string), from, string.size),
                                    text_of(expect_string(cx, needle)));
    spend_steps(cx, 1 + (MIN(found, string.size - from) + needle.size) / JINJA_BYTES_PER_STEP);
    return found == NOT_FOUND ? NOT_FOUND : from + found;
}

static void split_at_spaces(context *cx, value parts, value rest, int64_t limit) {
    spend_steps(cx, rest.size);
    while ((rest = string_strip(cx, rest, NONE, SIDE_LEFT)).size > 0) {
        size_t end = limit-- == 0 ? rest.size : 1;
        while (end < rest.size &&
               !strippable(slice_range(text_of(rest), end, rest.size), SIDE_LEFT, NULL))
            end++;
        list_push(cx, parts, string_part(rest, 0, end));
        rest = string_part(rest, end, rest.size);
    }
}

value string_split(context *cx, value string, value separator, int64_t limit) {
    const value parts = collection_new(cx, VALUE_LIST, 2);
    limit = MAX(limit, -1);
    if (!is_given(separator)) {
        split_at_spaces(cx, parts, string, limit);
        return parts;
    }
    if (expect_string(cx, separator).size == 0)
        jinja_fail(cx, "cannot split at an empty separator");
    size_t done = 0;
    for (size_t at; limit-- != 0 && (at = string_find(cx, string, done, separator)) != NOT_FOUND;) {
        list_push(cx, parts, string_part(string, done, at));
        done = at + separator.size;
    }
    list_push(cx, parts, string_part(string, done, string.size));
    return parts;
}

value string_lines(context *cx, value string, bool keep_ends) {
    const value lines = collection_new(cx, VALUE_LIST, 2);
    spend_steps(cx, string.size);
    size_t done = 0;
    for (size_t at = 0, size; at < string.size; at += size) {
        const slice rest = slice_range(text_of(string), at, string.size);
        int32_t c;
        size = utf8_decode(rest, &c) + slice_starts_with(rest, SLICE("\r\n"));
        if ((c >= '\n' && c <= '\r') || (c >= 0x1c && c <= 0x1e) || c == 0x85 || c == 0x2028 ||
            c == 0x2029) {
            list_push(cx, lines, string_part(string, done, keep_ends ? at + size : at));
            done = at + size;
        }
    }
    if (done < string.size)
        list_push(cx, lines, string_part(string, done, string.size));
    return lines;
}

value string_join(context *cx, value separator, const collection *items) {
    value out = TEXT("");
    for (size_t i = 0; i < items->count; i++) {
        spend_steps(cx, 1);
        if (i > 0)
            string_append(cx, &out, separator);
        string_append(cx, &out, value_to_string(cx, items->items[i]));
    }
    return out;
}

value string_replace(context *cx, value string, value old, value replacement, int64_t limit) {
    expect_string(cx, replacement);
    if (expect_string(cx, old).size > 0)
        return string_join(cx, replacement, string_split(cx, string, old, limit).list);
    const collection *characters = value_items(cx, string);
    value out = TEXT("");
    for (size_t i = 0; i <= characters->count; i++) {
        if (i < (uint64_t)limit)
            string_append(cx, &out, replacement);
        if (i < characters->count)
            string_append(cx, &out, characters->items[i]);
    }
    return out;
}

value string_recase(context *cx, value string, letter_case wanted) {
    value out = TEXT("");
    bool starts_word = true;
    for (size_t at = 0, size; at < string.size; at += size) {
        int32_t c;
        size = utf8_decode(slice_range(text_of(string), at, string.size), &c);
        if (c < 0)
            c = 0xfffd;
        const bool raise = wanted == CASE_UPPER || (wanted == CASE_CAPITAL && at == 0) ||
                           (wanted == CASE_TITLE && starts_word);
        starts_word = utf8proc_toupper(c) == c && utf8proc_tolower(c) == c;
        uint8_t bytes[4];
        const size_t count =
            utf8proc_encode_char(raise ? utf8proc_toupper(c) : utf8proc_tolower(c), bytes);
        string_append_bytes(cx, &out,
                            raise && c == 0xdf ? SLICE("SS") : (slice){(char *)bytes, count},
                            string_is_untrusted_at(string, at));
    }
    return out;
}

static void write_html(buffer *out, slice run, const void *option) {
    (void)option;
    static const char special[] = "&<>\"'";
    static const char *const entities[] = {"&amp;", "&lt;", "&gt;", "&#34;", "&#39;"};
    for (size_t i = 0; i < run.size; i++) {
        const char *found = memchr(special, run.data[i], COUNT_OF(entities));
        if (found)
            buffer_append_string(out, entities[found - special]);
        else
            buffer_append_char(out, run.data[i]);
    }
}

value string_escape_html(context *cx, value string) {
    if (string.is_markup)
        return string;
    value out = TEXT("");
    string_append_rewritten(cx, &out, string, write_html, NULL);
    out.is_markup = true;
    return out;
}
