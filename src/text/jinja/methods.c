/* The methods of strings, lists and dicts, and the global functions. */
#include "text/jinja/builtins.h"

#include <ctype.h>
#include <time.h>

enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */

const builtin *builtin_find(const builtin *table, size_t count, slice name) {
    for (size_t i = 0; name.size > 0 && i < count; i++)
        if (table[i].name[0] == name.data[0] && slice_is(name, table[i].name))
            return &table[i];
    return NULL;
}

value call_argument(context *cx, const call *in, size_t index, const char *name, value fallback) {
    if (index < in->count)
        return in->positional[index];
    const value *found = name && is_given(in->keywords)
                             ? dict_find(cx, in->keywords, value_of_text(slice_of(name)))
                             : NULL;
    return found ? *found : fallback;
}

static value positional(const call *in, size_t index) {
    return index < in->count ? in->positional[index] : NONE;
}

static bool has_method(value subject, const builtin *method) {
    return method && (method->receivers >> subject.kind & 1);
}

static value bind_method(context *cx, value subject, const builtin *method) {
    value *receiver = jinja_alloc(cx, 1, sizeof(value));
    *receiver = subject;
    return (value){VALUE_BUILTIN, .builtin = method, .receiver = receiver};
}

value lookup_attribute(context *cx, value subject, value key, const builtin *method) {
    return has_method(subject, method) ? bind_method(cx, subject, method)
                                       : value_item(cx, subject, key);
}

value lookup_item(context *cx, value subject, value key) {
    const value item = value_item(cx, subject, key);
    if (item.kind != VALUE_UNDEFINED || key.kind != VALUE_STRING)
        return item;
    const builtin *method = method_find(text_of(key));
    return has_method(subject, method) ? bind_method(cx, subject, method) : item;
}

static value method_strip(context *cx, const call *in) {
    return string_strip(cx, in->self, positional(in, 0), in->callee->variant);
}

static value method_recase(context *cx, const call *in) {
    return string_recase(cx, in->self, in->callee->variant);
}

static value method_split(context *cx, const call *in) {
    const value separator = call_argument(cx, in, 0, "sep", NONE);
    const int64_t limit =
        expect_integer(cx, call_argument(cx, in, 1, "maxsplit", value_of_integer(-1)));
    if (in->callee->variant == SIDE_LEFT || limit < 0)
        return string_split(cx, in->self, separator, limit);
    const value parts = string_split(cx, in->self, separator, -1);
    collection *list = parts.list;
    if (list->count > (uint64_t)limit + 1) {
        const size_t joined = list->count - limit - 1;
        const value last = list->items[joined];
        list->items[joined] = string_part(in->self, 0, last.data + last.size - in->self.data);
        *list = (collection){list->items + joined, limit + 1, limit + 1};
    }
    return parts;
}

static value method_splitlines(context *cx, const call *in) {
    return string_lines(cx, in->self, value_is_true(call_argument(cx, in, 0, "keepends", NONE)));
}

static bool has_affix(context *cx, value string, value affix, sides side) {
    spend_steps(cx, 1 + expect_string(cx, affix).size / JINJA_BYTES_PER_STEP);
    return (side == SIDE_LEFT ? slice_starts_with : slice_ends_with)(text_of(string),
                                                                     text_of(affix));
}

static value method_has_affix(context *cx, const call *in) {
    const value affix = positional(in, 0);
    const value string = in->count > 1
                             ? value_slice(cx, in->self, positional(in, 1), positional(in, 2), NONE)
                             : in->self;
    if (affix.kind != VALUE_LIST)
        return value_of_bool(has_affix(cx, string, affix, in->callee->variant));
    for (size_t i = 0; i < affix.list->count; i++)
        if (has_affix(cx, string, affix.list->items[i], in->callee->variant))
            return value_of_bool(true);
    return value_of_bool(false);
}

static value method_remove_affix(context *cx, const call *in) {
    const value string = in->self, affix = positional(in, 0);
    if (!has_affix(cx, string, affix, in->callee->variant))
        return string;
    return in->callee->variant == SIDE_LEFT ? string_part(string, affix.size, string.size)
                                            : string_part(string, 0, string.size - affix.size);
}

static value method_replace(context *cx, const call *in) {
    return string_replace(cx, in->self, positional(in, 0), positional(in, 1),
                          expect_integer(cx, call_argument(cx, in, 2, NULL, value_of_integer(-1))));
}

static value method_join(context *cx, const call *in) {
    return string_join(cx, in->self, value_items(cx, positional(in, 0)));
}

static value method_find_text(context *cx, const call *in) {
    const value part = value_slice(cx, in->self, positional(in, 1), positional(in, 2), NONE);
    size_t found = string_find(cx, part, 0, positional(in, 0));
    for (size_t later; in->callee->variant == SIDE_RIGHT && found < part.size &&
                       (later = string_find(cx, part, found + 1, positional(in, 0))) != NOT_FOUND;)
        found = later;
    if (found == NOT_FOUND)
        return value_of_integer(-1);
    const value before = string_part(in->self, 0, part.data + found - in->self.data);
    return value_of_integer((int64_t)string_length(cx, before));
}

static value method_partition(context *cx, const call *in) {
    const value string = in->self, separator = positional(in, 0);
    const size_t found = string_find(cx, string, 0, separator);
    const size_t begin = MIN(found, string.size), end = MIN(begin + separator.size, string.size);
    const value parts =
        pair_new(cx, string_part(string, 0, begin), string_part(string, begin, end));
    list_push(cx, parts, string_part(string, end, string.size));
    return parts;
}

static value method_isdigit(context *cx, const call *in) {
    spend_steps(cx, in->self.size);
    bool all = in->self.size > 0;
    for (size_t i = 0; all && i < in->self.size; i++)
        all = isdigit((uint8_t)in->self.data[i]);
    return value_of_bool(all);
}

static value method_isspace(context *cx, const call *in) {
    return value_of_bool(in->self.size > 0 &&
                         string_strip(cx, in->self, NONE, SIDE_LEFT).size == 0);
}

static value method_count(context *cx, const call *in) {
    if (in->self.kind == VALUE_STRING) {
        const value parts = string_split(cx, in->self, expect_string(cx, positional(in, 0)), -1);
        return value_of_integer((int64_t)parts.list->count - 1);
    }
    int64_t count = 0;
    for (size_t i = 0; i < in->self.list->count; i++)
        count += value_equal(cx, in->self.list->items[i], positional(in, 0));
    return value_of_integer(count);
}

static value method_index(context *cx, const call *in) {
    if (in->self.kind == VALUE_STRING) {
        const value found = method_find_text(cx, in);
        if (found.integer >= 0)
            return found;
    }
    for (size_t i = 0; in->self.kind == VALUE_LIST && i < in->self.list->count; i++)
        if (value_equal(cx, in->self.list->items[i], positional(in, 0)))
            return value_of_integer((int64_t)i);
    jinja_fail(cx, "index() found nothing");
}

static value method_append(context *cx, const call *in) {
    list_push(cx, in->self, positional(in, 0));
    return NONE;
}

static value method_extend(context *cx, const call *in) {
    const collection more = *value_items(cx, positional(in, 0));
    for (size_t i = 0; i < more.count; i++)
        list_push(cx, in->self, more.items[i]);
    return NONE;
}

static value method_pop(context *cx, const call *in) {
    const value index = call_argument(cx, in, 0, NULL, value_of_integer(-1));
    collection *list = in->self.list;
    const int64_t at = expect_integer(cx, index) + (index.integer < 0 ? (int64_t)list->count : 0);
    if (at < 0 || (size_t)at >= list->count)
        jinja_fail(cx, "pop() found nothing");
    const value item = list->items[at];
    spend_steps(cx, --list->count - at);
    memmove(list->items + at, list->items + at + 1, (list->count - at) * sizeof(value));
    return item;
}

static value method_items(context *cx, const call *in) {
    return dict_pairs(cx, in->self);
}

/* The variant is 0 for the keys and 1 for the values. */
static value method_column(context *cx, const call *in) {
    const value column = collection_new(cx, VALUE_LIST, in->self.list->count / 2);
    for (size_t i = in->callee->variant; i < in->self.list->count; i += 2)
        list_push(cx, column, in->self.list->items[i]);
    return column;
}

static value method_get(context *cx, const call *in) {
    const value *found = dict_find(cx, in->self, positional(in, 0));
    return found ? *found : positional(in, 1);
}

static value method_cycle(context *cx, const call *in) {
    if (in->count == 0)
        jinja_fail(cx, "cycle() needs values");
    return in->positional[in->self.list->position % in->count];
}

static void update_dict(context *cx, value dict, value source) {
    const collection *pairs =
        value_items(cx, source.kind == VALUE_DICT ? dict_pairs(cx, source) : source);
    for (size_t i = 0; i < pairs->count; i++) {
        const collection *pair = value_items(cx, pairs->items[i]);
        if (pair->count != 2)
            jinja_fail(cx, "a dict is made of pairs, not of %zu values", pair->count);
        dict_set(cx, dict, pair->items[0], pair->items[1]);
    }
}

/* The variant is the kind to make. */
static value function_dict(context *cx, const call *in) {
    const value dict = collection_new(cx, in->callee->variant, 0);
    update_dict(cx, dict, call_argument(cx, in, 0, NULL, UNDEFINED));
    update_dict(cx, dict, in->keywords);
    return dict;
}

static value function_range(context *cx, const call *in) {
    int64_t at = in->count > 1 ? expect_integer(cx, positional(in, 0)) : 0;
    const int64_t end = expect_integer(cx, positional(in, in->count > 1));
    const int64_t step = in->count > 2 ? expect_integer(cx, positional(in, 2)) : 1;
    const double count = step ? ((double)end - (double)at) / (double)step : MAX_RANGE + 1;
    if (count > MAX_RANGE)
        jinja_fail(cx, "a range has more than %d numbers", MAX_RANGE);
    const value numbers = collection_new(cx, VALUE_LIST, count > 0 ? (size_t)count + 1 : 0);
    while (step > 0 ? at < end : at > end) {
        list_push(cx, numbers, value_of_integer(at));
        if (ADD_OVERFLOWS(at, step, &at))
            break;
    }
    return numbers;
}

static value function_raise(context *cx, const call *in) {
    const value message = value_to_string(cx, call_argument(cx, in, 0, "message", UNDEFINED));
    cx->status = FAIL(cx->error, STOKER_INVALID, "the chat template refuses: %.*s",
                      SLICE_ARGS(text_of(message)));
    longjmp(cx->escape, 1);
}

static void write_time(buffer *out, slice run, const void *moment) {
    char format[128] = {0}, text[512];
    memcpy(format, run.data, MIN(run.size, sizeof(format) - 1));
    buffer_append(out, text, strftime(text, sizeof(text), format, moment));
}

static value function_strftime_now(context *cx, const call *in) {
    const value format = expect_string(cx, call_argument(cx, in, 0, "format", UNDEFINED));
    const time_t now = (time_t)cx->now;
    struct tm moment;
    if (format.size >= 128 || !localtime_r(&now, &moment))
        jinja_fail(cx, "cannot format the time");
    spend_steps(cx, 100);
    value out = TEXT("");
    string_append_rewritten(cx, &out, format, write_time, &moment);
    return out;
}

const builtin *method_find(slice name) {
    enum {
        STRING = 1 << VALUE_STRING,
        LIST = 1 << VALUE_LIST,
        DICT = 1 << VALUE_DICT,
        LOOP = 1 << VALUE_LOOP,
    };
    static const builtin methods[] = {
        {"append", method_append, 0, LIST},
        {"capitalize", method_recase, CASE_CAPITAL, STRING},
        {"count", method_count, 0, STRING | LIST},
        {"cycle", method_cycle, 0, LOOP},
        {"endswith", method_has_affix, SIDE_RIGHT, STRING},
        {"extend", method_extend, 0, LIST},
        {"find", method_find_text, SIDE_LEFT, STRING},
        {"format", format_braces, 0, STRING},
        {"get", method_get, 0, DICT},
        {"index", method_index, SIDE_LEFT, STRING | LIST},
        {"isdigit", method_isdigit, 0, STRING},
        {"isspace", method_isspace, 0, STRING},
        {"items", method_items, 0, DICT},
        {"join", method_join, 0, STRING},
        {"keys", method_column, 0, DICT},
        {"lower", method_recase, CASE_LOWER, STRING},
        {"lstrip", method_strip, SIDE_LEFT, STRING},
        {"partition", method_partition, 0, STRING},
        {"pop", method_pop, 0, LIST},
        {"removeprefix", method_remove_affix, SIDE_LEFT, STRING},
        {"removesuffix", method_remove_affix, SIDE_RIGHT, STRING},
        {"replace", method_replace, 0, STRING},
        {"rfind", method_find_text, SIDE_RIGHT, STRING},
        {"rsplit", method_split, SIDE_RIGHT, STRING},
        {"rstrip", method_strip, SIDE_RIGHT, STRING},
        {"split", method_split, SIDE_LEFT, STRING},
        {"splitlines", method_splitlines, 0, STRING},
        {"startswith", method_has_affix, SIDE_LEFT, STRING},
        {"strip", method_strip, SIDE_BOTH, STRING},
        {"title", method_recase, CASE_TITLE, STRING},
        {"upper", method_recase, CASE_UPPER, STRING},
        {"values", method_column, 1, DICT},
    };
    return builtin_find(methods, COUNT_OF(methods), name);
}

const builtin *function_find(slice name) {
    static const builtin functions[] = {
        {"dict", function_dict, VALUE_DICT},     {"namespace", function_dict, VALUE_NAMESPACE},
        {"raise_exception", function_raise},     {"range", function_range},
        {"strftime_now", function_strftime_now},
    };
    return builtin_find(functions, COUNT_OF(functions), name);
}
