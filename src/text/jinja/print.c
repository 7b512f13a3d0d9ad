/* Values as text, the way Python writes them: str, repr, json.dumps and formatting. */
#include "text/jinja/builtins.h"

#include <ctype.h>
#include <inttypes.h>
#include <utf8proc.h>

static void append_number(context *cx, value *out, value number) {
    buffer_truncate(&cx->scratch, 0);
    if (number.kind == VALUE_REAL) {
        spend_steps(cx, 200);
        json_write_real(&cx->scratch, number.real);
    } else {
        spend_steps(cx, 8);
        buffer_printf(&cx->scratch, "%" PRId64, number.integer);
    }
    if (cx->scratch.failed)
        jinja_fail_memory(cx);
    string_append_bytes(cx, out, buffer_slice(&cx->scratch), false);
}

static bool is_printable(int32_t codepoint) {
    if (codepoint < 0x7f)
        return codepoint >= ' ';
    const char group = utf8proc_category_string(codepoint)[0];
    return group != 'C' && group != 'Z';
}

static void write_repr(buffer *out, slice run, const void *quote) {
    for (size_t at = 0, size; at < run.size; at += size) {
        int32_t c;
        size = utf8_decode(slice_range(run, at, run.size), &c);
        if (c == '\\' || c == *(const char *)quote)
            buffer_printf(out, "\\%c", c);
        else if (c == '\n' || c == '\r' || c == '\t')
            buffer_append_string(out, c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t");
        else if (c < 0 || is_printable(c))
            buffer_append(out, run.data + at, size);
        else
            buffer_printf(out, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", c);
    }
}

static void append_collection_repr(context *cx, value *out, value subject) {
    const bool is_dict = subject.kind == VALUE_DICT;
    const value brackets = is_dict ? TEXT("{}") : subject.is_tuple ? TEXT("()") : TEXT("[]");
    descend(cx);
    string_append(cx, out, string_part(brackets, 0, 1));
    for (size_t i = 0; i < subject.list->count; i++) {
        if (i > 0)
            string_append(cx, out, is_dict && i % 2 ? TEXT(": ") : TEXT(", "));
        append_repr(cx, out, subject.list->items[i]);
    }
    if (subject.is_tuple && subject.list->count == 1)
        string_append(cx, out, TEXT(","));
    string_append(cx, out, string_part(brackets, 1, 2));
    ascend(cx);
}

void append_repr(context *cx, value *out, value subject) {
    switch (subject.kind) {
    case VALUE_UNDEFINED:
        string_append(cx, out, TEXT("Undefined"));
        break;
    case VALUE_NONE:
        string_append(cx, out, TEXT("None"));
        break;
    case VALUE_BOOL:
        string_append(cx, out, subject.integer ? TEXT("True") : TEXT("False"));
        break;
    case VALUE_INTEGER:
    case VALUE_REAL:
        append_number(cx, out, subject);
        break;
    case VALUE_STRING: {
        const bool needs_double =
            memchr(subject.data, '\'', subject.size) && !memchr(subject.data, '"', subject.size);
        const value quote = needs_double ? TEXT("\"") : TEXT("'");
        string_append(cx, out, quote);
        string_append_rewritten(cx, out, subject, write_repr, quote.data);
        string_append(cx, out, quote);
        break;
    }
    case VALUE_LIST:
    case VALUE_DICT:
        append_collection_repr(cx, out, subject);
        break;
    default:
        /* Python would print an address here. */
        string_append(cx, out, TEXT("<object>"));
    }
}

value value_to_string(context *cx, value subject) {
    if (subject.kind == VALUE_STRING)
        return subject;
    value out = TEXT("");
    if (subject.kind != VALUE_UNDEFINED)
        append_repr(cx, &out, subject);
    return out;
}

static void write_json_string(buffer *out, slice run, const void *ascii) {
    json_write_escaped(out, run, *(const bool *)ascii);
}

static void append_line_break(context *cx, value *out, const dump_style *style, int level) {
    if (!is_given(style->indent))
        return;
    string_append(cx, out, TEXT("\n"));
    spend_steps(cx, level);
    while (level-- > 0)
        string_append(cx, out, style->indent);
}

static void append_json_key(context *cx, value *out, value key, const dump_style *style) {
    if (key.kind != VALUE_STRING) {
        const value spelled = key;
        key = TEXT("");
        append_json(cx, &key, spelled, style, 0);
    }
    append_json(cx, out, key, style, 0);
    string_append(cx, out, style->key_separator);
}

static void append_json_collection(context *cx, value *out, value subject, const dump_style *style,
                                   int level) {
    const bool is_dict = subject.kind == VALUE_DICT;
    collection *items = is_dict ? dict_pairs(cx, subject).list : subject.list;
    if (is_dict && style->sort_keys)
        sort_by_keys(cx, items, items, false);
    descend(cx);
    string_append(cx, out, is_dict ? TEXT("{") : TEXT("["));
    for (size_t i = 0; i < items->count; i++) {
        const value item = items->items[i];
        if (i > 0)
            string_append(cx, out, style->item_separator);
        append_line_break(cx, out, style, level + 1);
        if (is_dict)
            append_json_key(cx, out, item.list->items[0], style);
        append_json(cx, out, is_dict ? item.list->items[1] : item, style, level + 1);
    }
    if (items->count > 0)
        append_line_break(cx, out, style, level);
    string_append(cx, out, is_dict ? TEXT("}") : TEXT("]"));
    ascend(cx);
}

void append_json(context *cx, value *out, value subject, const dump_style *style, int level) {
    switch (subject.kind) {
    case VALUE_NONE:
        string_append(cx, out, TEXT("null"));
        break;
    case VALUE_BOOL:
        string_append(cx, out, subject.integer ? TEXT("true") : TEXT("false"));
        break;
    case VALUE_INTEGER:
    case VALUE_REAL:
        append_number(cx, out, subject);
        break;
    case VALUE_STRING:
        string_append(cx, out, TEXT("\""));
        string_append_rewritten(cx, out, subject, write_json_string, &style->ascii);
        string_append(cx, out, TEXT("\""));
        break;
    case VALUE_LIST:
    case VALUE_DICT:
        append_json_collection(cx, out, subject, style, level);
        break;
    default:
        jinja_fail_kind(cx, "write JSON for", subject);
    }
}

value format_percent(context *cx, value pattern, value arguments) {
    const value *items = arguments.is_tuple ? arguments.list->items : &arguments;
    const size_t count = arguments.is_tuple ? arguments.list->count : 1;
    value out = TEXT("");
    size_t done = 0, used = 0;
    for (size_t at; (at = string_find(cx, pattern, done, TEXT("%"))) != NOT_FOUND; done = at + 2) {
        const char conversion = at + 1 < pattern.size ? pattern.data[at + 1] : ' ';
        string_append(cx, &out, string_part(pattern, done, at + (conversion == '%')));
        if (conversion == '%')
            continue;
        if (used == count)
            jinja_fail(cx, "too few values for the format");
        const value item = items[used++];
        if (conversion == 's')
            string_append(cx, &out, value_to_string(cx, item));
        else if (conversion == 'r')
            append_repr(cx, &out, item);
        else if (conversion == 'd')
            append_number(cx, &out, value_of_integer(expect_integer(cx, item)));
        else
            jinja_fail(cx, "the format '%%%c' is not supported", conversion);
    }
    if (used < count)
        jinja_fail(cx, "too many values for the format");
    string_append(cx, &out, string_part(pattern, done, pattern.size));
    return out;
}

static value format_field(context *cx, const call *in, value field, size_t *next_index) {
    const value *found = NULL;
    if (field.size == 0 || (field.size == 1 && isdigit((uint8_t)field.data[0]))) {
        const size_t index = field.size ? (size_t)(field.data[0] - '0') : (*next_index)++;
        found = index < in->count ? &in->positional[index] : NULL;
    } else if (is_given(in->keywords)) {
        found = dict_find(cx, in->keywords, field);
    }
    if (!found)
        jinja_fail(cx, "cannot fill the format field '{%.*s}'", SLICE_ARGS(text_of(field)));
    return value_to_string(cx, *found);
}

value format_braces(context *cx, const call *in) {
    const value pattern = in->self;
    value out = TEXT("");
    size_t done = 0, next_index = 0;
    spend_steps(cx, pattern.size);
    for (size_t at = 0; at < pattern.size; at++) {
        const char c = pattern.data[at];
        if (c != '{' && c != '}')
            continue;
        const bool is_doubled = at + 1 < pattern.size && pattern.data[at + 1] == c;
        const size_t end = is_doubled ? at + 1 : string_find(cx, pattern, at, TEXT("}"));
        if (end == NOT_FOUND || end == at)
            jinja_fail(cx, "a format has a single '%c'", c);
        string_append(cx, &out, string_part(pattern, done, at + is_doubled));
        if (!is_doubled)
            string_append(cx, &out,
                          format_field(cx, in, string_part(pattern, at + 1, end), &next_index));
        at = end;
        done = end + 1;
    }
    string_append(cx, &out, string_part(pattern, done, pattern.size));
    return out;
}
