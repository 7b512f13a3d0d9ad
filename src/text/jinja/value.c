/* Failing and allocating; making, comparing and collecting values. */
#include "text/jinja/value.h"

#include <stdio.h>

void jinja_fail(context *cx, const char *format, ...) {
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    cx->status = FAIL(cx->error, STOKER_INVALID, "chat template, line %d: %s", cx->line, message);
    longjmp(cx->escape, 1);
}

void jinja_fail_memory(context *cx) {
    cx->status = FAIL_MEMORY(cx->error);
    longjmp(cx->escape, 1);
}

void jinja_fail_kind(context *cx, const char *action, value subject) {
    static const char *const names[] = {
        "an undefined value",
        "none",
        "a boolean",
        "an integer",
        "a float",
        "a string",
        "a list",
        "a dict",
        "a namespace",
        "a loop",
        "a macro",
        "a function",
    };
    if (subject.kind == VALUE_UNDEFINED && subject.size > 0)
        jinja_fail(cx, "'%.*s' is undefined", SLICE_ARGS(text_of(subject)));
    jinja_fail(cx, "cannot %s %s", action, names[subject.kind]);
}

void *jinja_alloc(context *cx, size_t count, size_t size) {
    if (count > JINJA_MAX_MEMORY / size || cx->memory.size + count * size > JINJA_MAX_MEMORY)
        jinja_fail(cx, "it needs more than %d MiB of memory", JINJA_MAX_MEMORY >> 20);
    void *allocated = arena_alloc(&cx->memory, count, size);
    if (!allocated)
        jinja_fail_memory(cx);
    return allocated;
}

static value text_of_json(context *cx, slice text, bool untrusted) {
    if (text.size > JINJA_MAX_MEMORY)
        jinja_fail(cx, "a string has more than %d MiB", JINJA_MAX_MEMORY >> 20);
    value string = value_of_text(text);
    string.is_untrusted = untrusted;
    return string;
}

static bool is_plain_role(const json *member) {
    if (member->type != JSON_STRING || !slice_is(member->key, "role"))
        return false;
    for (size_t i = 0; i < member->string.size; i++)
        if (member->string.data[i] < 'a' || member->string.data[i] > 'z')
            return false;
    return true;
}

value value_of_json(context *cx, const json *source, bool untrusted) {
    switch (source->type) {
    case JSON_NULL:
        return NONE;
    case JSON_BOOL:
        return value_of_bool(source->boolean);
    case JSON_INTEGER:
        return value_of_integer(source->integer);
    case JSON_REAL:
        return value_of_real(source->real);
    case JSON_STRING:
        return text_of_json(cx, source->string, untrusted);
    default:
        break;
    }
    const bool is_dict = source->type == JSON_OBJECT;
    const value result = is_dict ? collection_new(cx, VALUE_DICT, 2 * source->count)
                                 : collection_new(cx, VALUE_LIST, source->count);
    descend(cx);
    JSON_EACH (item, source) {
        if (is_dict)
            list_push(cx, result, text_of_json(cx, item->key, untrusted));
        list_push(cx, result,
                  value_of_json(cx, item, untrusted && !(is_dict && is_plain_role(item))));
    }
    ascend(cx);
    return result;
}

bool value_is_true(value subject) {
    switch (subject.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return false;
    case VALUE_BOOL:
    case VALUE_INTEGER:
        return subject.integer != 0;
    case VALUE_REAL:
        return subject.real != 0;
    case VALUE_STRING:
        return subject.size > 0;
    case VALUE_LIST:
    case VALUE_DICT:
        return subject.list->count > 0 || subject.is_generator;
    default:
        return true;
    }
}

static bool collections_equal(context *cx, value a, value b) {
    bool equal = a.list->count == b.list->count && a.is_tuple == b.is_tuple;
    descend(cx);
    for (size_t i = 0; equal && i < a.list->count; i++) {
        const value *other =
            a.kind == VALUE_DICT ? dict_find(cx, b, a.list->items[i++]) : &b.list->items[i];
        equal = other && value_equal(cx, a.list->items[i], *other);
    }
    ascend(cx);
    return equal;
}

bool value_equal(context *cx, value a, value b) {
    spend_steps(cx, 1);
    if (is_number(a) && is_number(b))
        return is_integer(a) && is_integer(b) ? a.integer == b.integer : real_of(a) == real_of(b);
    if (a.kind != b.kind)
        return false;
    if (a.kind == VALUE_STRING) {
        spend_steps(cx, a.size == b.size ? a.size / JINJA_BYTES_PER_STEP : 0);
        return slice_equal(text_of(a), text_of(b));
    }
    if (a.kind == VALUE_LIST || a.kind == VALUE_DICT)
        return a.list == b.list || collections_equal(cx, a, b);
    return !is_given(a) || a.list == b.list;
}

int value_compare(context *cx, value a, value b) {
    spend_steps(cx, 1);
    if (is_integer(a) && is_integer(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (is_number(a) && is_number(b))
        return (real_of(a) > real_of(b)) - (real_of(a) < real_of(b));
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        spend_steps(cx, MIN(a.size, b.size) / JINJA_BYTES_PER_STEP);
        return slice_compare(text_of(a), text_of(b));
    }
    if (a.kind != VALUE_LIST || b.kind != VALUE_LIST)
        jinja_fail_kind(cx, "order this value and", is_given(a) ? b : a);
    const collection *left = a.list, *right = b.list;
    int order = 0;
    descend(cx);
    for (size_t i = 0; order == 0 && i < MIN(left->count, right->count); i++)
        if (!value_equal(cx, left->items[i], right->items[i]))
            order = value_compare(cx, left->items[i], right->items[i]);
    ascend(cx);
    return order != 0 ? order : (left->count > right->count) - (left->count < right->count);
}

int64_t expect_integer(context *cx, value subject) {
    if (!is_integer(subject))
        jinja_fail_kind(cx, "take an integer from", subject);
    return subject.integer;
}

value expect_string(context *cx, value subject) {
    if (subject.kind != VALUE_STRING)
        jinja_fail_kind(cx, "take a string from", subject);
    return subject;
}

value collection_new(context *cx, value_kind kind, size_t capacity) {
    collection *list = jinja_alloc(cx, 1, sizeof(*list));
    list->items = jinja_alloc(cx, capacity, sizeof(value));
    list->capacity = capacity;
    return (value){kind, .list = list};
}

void list_push(context *cx, value list, value item) {
    collection *self = list.list;
    spend_steps(cx, 1);
    if (self->count == self->capacity) {
        const size_t capacity = MAX(2 * self->capacity, 4);
        value *items = jinja_alloc(cx, capacity, sizeof(value));
        self->items = memcpy(items, self->items, self->count * sizeof(value));
        self->capacity = capacity;
    }
    self->items[self->count++] = item;
}

value pair_new(context *cx, value first, value second) {
    value pair = collection_new(cx, VALUE_LIST, 2);
    pair.is_tuple = true;
    list_push(cx, pair, first);
    list_push(cx, pair, second);
    return pair;
}

value *dict_find(context *cx, value dict, value key) {
    value *items = dict.list->items;
    spend_steps(cx, dict.list->count / 8);
    for (size_t i = 0; i < dict.list->count; i += 2)
        if (items[i].size == key.size && value_equal(cx, items[i], key))
            return &items[i + 1];
    return NULL;
}

void dict_set(context *cx, value dict, value key, value item) {
    value *found = dict_find(cx, dict, key);
    if (found) {
        *found = item;
        return;
    }
    list_push(cx, dict, key);
    list_push(cx, dict, item);
}

value dict_pairs(context *cx, value dict) {
    if (dict.kind != VALUE_DICT)
        jinja_fail_kind(cx, "take keys and values from", dict);
    const value pairs = collection_new(cx, VALUE_LIST, dict.list->count / 2);
    for (size_t i = 0; i < dict.list->count; i += 2)
        list_push(cx, pairs, pair_new(cx, dict.list->items[i], dict.list->items[i + 1]));
    return pairs;
}

const collection *value_items(context *cx, value subject) {
    if (subject.kind == VALUE_LIST)
        return subject.list;
    const value items = collection_new(cx, VALUE_LIST, 0);
    if (subject.kind == VALUE_DICT) {
        for (size_t i = 0; i < subject.list->count; i += 2)
            list_push(cx, items, subject.list->items[i]);
    } else if (subject.kind == VALUE_STRING) {
        for (size_t at = 0, size; at < subject.size; at += size) {
            int32_t codepoint;
            size = utf8_decode(slice_range(text_of(subject), at, subject.size), &codepoint);
            list_push(cx, items, string_part(subject, at, at + size));
        }
    } else if (subject.kind != VALUE_UNDEFINED) {
        jinja_fail_kind(cx, "loop over", subject);
    }
    return items.list;
}

size_t value_length(context *cx, value subject) {
    switch (subject.kind) {
    case VALUE_UNDEFINED:
        return 0;
    case VALUE_STRING:
        return string_length(cx, subject);
    case VALUE_LIST:
    case VALUE_LOOP:
        return subject.list->count;
    case VALUE_DICT:
        return subject.list->count / 2;
    default:
        jinja_fail_kind(cx, "take the length of", subject);
    }
}
