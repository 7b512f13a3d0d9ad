/* Jinja's filters and tests, and the `tojson` that transformers puts in place of Jinja's. */
#include "text/jinja/builtins.h"

#include <math.h>

static bool flag(context *cx, const call *in, size_t index, const char *name) {
    return value_is_true(call_argument(cx, in, index, name, NONE));
}

static value generator_new(context *cx) {
    value list = collection_new(cx, VALUE_LIST, 0);
    list.is_generator = true;
    return list;
}

static value list_copy(context *cx, value subject) {
    const collection *items = value_items(cx, subject);
    const value list = collection_new(cx, VALUE_LIST, items->count);
    for (size_t i = 0; i < items->count; i++)
        list_push(cx, list, items->items[i]);
    return list;
}

/* The number that a string spells as JSON does, or none. */
static value parse_number(context *cx, value string) {
    slice text = slice_trim(text_of(string));
    while (text.size > 1 && (text.data[0] == '+' || (text.data[0] == '0' && text.data[1] != '.')))
        text = slice_range(text, 1, text.size);
    spend_steps(cx, 100 + string.size);
    const json *parsed;
    stoker_error ignored;
    if (text.size > 64 || json_parse(&cx->memory, text, &parsed, &ignored) != STOKER_OK ||
        !json_is_number(parsed))
        return NONE;
    return value_of_json(cx, parsed, false);
}

/* Follows a path such as "function.name" or "0", if one is given. */
static value follow_path(context *cx, value item, value path) {
    if (path.kind != VALUE_STRING)
        return is_given(path) ? lookup_item(cx, item, path) : item;
    for (size_t begin = 0, end; begin <= path.size; begin = end + 1) {
        end = string_find(cx, path, begin, TEXT("."));
        end = MIN(end, path.size);
        const value key = string_part(path, begin, end);
        const bool is_index = key.size > 0 && key.data[0] >= '0' && key.data[0] <= '9';
        item = lookup_item(cx, item, is_index ? parse_number(cx, key) : key);
    }
    return item;
}

static collection *keys_of(context *cx, const collection *items, value path, bool keep_case) {
    const value keys = collection_new(cx, VALUE_LIST, items->count);
    for (size_t i = 0; i < items->count; i++) {
        const value key = follow_path(cx, items->items[i], path);
        list_push(cx, keys,
                  key.kind == VALUE_STRING && !keep_case ? string_recase(cx, key, CASE_LOWER)
                                                         : key);
    }
    return keys.list;
}

/* ---- Text ---- */

static value filter_string(context *cx, const call *in) {
    return value_to_string(cx, in->self);
}

static value filter_safe(context *cx, const call *in) {
    value string = value_to_string(cx, in->self);
    string.is_markup = true;
    return string;
}

static value filter_escape(context *cx, const call *in) {
    return string_escape_html(cx, value_to_string(cx, in->self));
}

static value filter_trim(context *cx, const call *in) {
    return string_strip(cx, value_to_string(cx, in->self), call_argument(cx, in, 0, "chars", NONE),
                        SIDE_BOTH);
}

static value filter_recase(context *cx, const call *in) {
    return string_recase(cx, value_to_string(cx, in->self), in->callee->variant);
}

/* Unlike the method, the filter starts a word only after white space, a dash or a bracket. */
static value filter_title(context *cx, const call *in) {
    const value string = value_to_string(cx, in->self);
    value out = TEXT("");
    for (size_t begin = 0, end; begin < string.size; begin = end) {
        for (end = begin + 1; end < string.size; end++)
            if (strchr("-({[< \t\n\r\f\v", string.data[end - 1]))
                break;
        string_append(cx, &out, string_recase(cx, string_part(string, begin, end), CASE_CAPITAL));
    }
    return out;
}

static value filter_replace(context *cx, const call *in) {
    const value limit = call_argument(cx, in, 2, "count", NONE);
    return string_replace(cx, value_to_string(cx, in->self),
                          value_to_string(cx, call_argument(cx, in, 0, "old", UNDEFINED)),
                          value_to_string(cx, call_argument(cx, in, 1, "new", UNDEFINED)),
                          is_given(limit) ? expect_integer(cx, limit) : -1);
}

static value filter_format(context *cx, const call *in) {
    collection arguments = {(value *)in->positional, in->count};
    return format_percent(cx, value_to_string(cx, in->self),
                          (value){VALUE_LIST, .is_tuple = true, .list = &arguments});
}

/* An indent is given as a string or as a number of spaces. */
static value indent_text(context *cx, value width) {
    return is_integer(width) ? value_operate(cx, OPERATOR_MULTIPLY, TEXT(" "), width)
                             : expect_string(cx, width);
}

static value filter_indent(context *cx, const call *in) {
    const value indent = indent_text(cx, call_argument(cx, in, 0, "width", value_of_integer(4)));
    const bool first = flag(cx, in, 1, "first"), blank = flag(cx, in, 2, "blank");
    value ended = expect_string(cx, in->self), out = TEXT("");
    string_append(cx, &ended, TEXT("\n"));
    const collection *lines = string_lines(cx, ended, false).list;
    for (size_t i = 0; i < lines->count; i++) {
        if (i > 0)
            string_append(cx, &out, TEXT("\n"));
        if (i == 0 ? first : blank || lines->items[i].size > 0)
            string_append(cx, &out, indent);
        string_append(cx, &out, lines->items[i]);
    }
    return out;
}

static value filter_tojson(context *cx, const call *in) {
    const value indent = call_argument(cx, in, 1, "indent", NONE);
    const value separators = call_argument(cx, in, 2, "separators", NONE);
    dump_style style = {
        .item_separator = is_given(indent) ? TEXT(",") : TEXT(", "),
        .key_separator = TEXT(": "),
        .indent = is_given(indent) ? indent_text(cx, indent) : NONE,
        .ascii = flag(cx, in, 0, "ensure_ascii"),
        .sort_keys = flag(cx, in, 3, "sort_keys"),
    };
    if (is_given(separators)) {
        style.item_separator = expect_string(cx, value_item(cx, separators, value_of_integer(0)));
        style.key_separator = expect_string(cx, value_item(cx, separators, value_of_integer(1)));
    }
    value out = TEXT("");
    append_json(cx, &out, in->self, &style, 0);
    return out;
}

static value filter_from_json(context *cx, const call *in) {
    const value text = expect_string(cx, in->self);
    spend_steps(cx, 100 + 16 * (size_t)text.size);
    const json *parsed;
    stoker_error error;
    if (json_parse(&cx->memory, text_of(text), &parsed, &error) != STOKER_OK)
        jinja_fail(cx, "from_json: %s", error.message);
    return value_of_json(cx, parsed,
                         string_is_untrusted_at(text, 0) || string_run_end(text, 0) < text.size);
}

/* ---- Numbers ---- */

static value number_of(context *cx, value subject) {
    if (subject.kind == VALUE_UNDEFINED)
        jinja_fail_kind(cx, "take a number from", subject);
    return subject.kind == VALUE_STRING ? parse_number(cx, subject) : subject;
}

static value filter_int(context *cx, const call *in) {
    const value number = number_of(cx, in->self);
    if (is_integer(number))
        return value_of_integer(number.integer);
    if (number.kind == VALUE_REAL && fabs(number.real) < 0x1p63)
        return value_of_integer((int64_t)number.real);
    return call_argument(cx, in, 0, "default", value_of_integer(0));
}

static value filter_float(context *cx, const call *in) {
    const value number = number_of(cx, in->self);
    return is_number(number) ? value_of_real(real_of(number))
                             : call_argument(cx, in, 0, "default", value_of_real(0));
}

static value filter_abs(context *cx, const call *in) {
    const bool is_negative = value_compare(cx, in->self, value_of_integer(0)) < 0;
    return value_operate(cx, OPERATOR_MULTIPLY, in->self, value_of_integer(is_negative ? -1 : 1));
}

static value filter_round(context *cx, const call *in) {
    if (!is_number(in->self))
        jinja_fail_kind(cx, "round", in->self);
    const value digits = call_argument(cx, in, 0, "precision", value_of_integer(0));
    const slice method = text_of(expect_string(cx, call_argument(cx, in, 1, "method", TEXT(""))));
    const bool up = slice_is(method, "ceil"), down = slice_is(method, "floor");
    if (is_integer(in->self) && !up && !down)
        return in->self;
    const double scale = pow(10, (double)expect_integer(cx, digits));
    return value_of_real((up ? ceil : down ? floor : nearbyint)(real_of(in->self) * scale) / scale);
}

/* ---- Collections ---- */

static value filter_default(context *cx, const call *in) {
    const bool is_missing = in->self.kind == VALUE_UNDEFINED ||
                            (flag(cx, in, 1, "boolean") && !value_is_true(in->self));
    return is_missing ? call_argument(cx, in, 0, "default_value", TEXT("")) : in->self;
}

static value filter_length(context *cx, const call *in) {
    return value_of_integer((int64_t)value_length(cx, in->self));
}

static value filter_list(context *cx, const call *in) {
    return list_copy(cx, in->self);
}

static value filter_items(context *cx, const call *in) {
    value pairs = in->self.kind == VALUE_UNDEFINED ? generator_new(cx) : dict_pairs(cx, in->self);
    pairs.is_generator = true;
    return pairs;
}

static value filter_end(context *cx, const call *in) {
    const collection *items = value_items(cx, in->self);
    if (items->count == 0)
        return UNDEFINED;
    return items->items[in->callee->variant == SIDE_LEFT ? 0 : items->count - 1];
}

static value filter_reverse(context *cx, const call *in) {
    const value subject = in->self.kind == VALUE_STRING ? in->self : list_copy(cx, in->self);
    return value_slice(cx, subject, NONE, NONE, value_of_integer(-1));
}

static value filter_join(context *cx, const call *in) {
    const value path = call_argument(cx, in, 1, "attribute", NONE);
    return string_join(cx, value_to_string(cx, call_argument(cx, in, 0, "d", UNDEFINED)),
                       keys_of(cx, value_items(cx, in->self), path, true));
}

static value filter_sum(context *cx, const call *in) {
    const value path = call_argument(cx, in, 0, "attribute", NONE);
    const collection *terms = keys_of(cx, value_items(cx, in->self), path, true);
    value sum = call_argument(cx, in, 1, "start", value_of_integer(0));
    for (size_t i = 0; i < terms->count; i++)
        sum = value_operate(cx, OPERATOR_ADD, sum, terms->items[i]);
    return sum;
}

static value filter_sort(context *cx, const call *in) {
    const value sorted = list_copy(cx, in->self),
                path = call_argument(cx, in, 2, "attribute", NONE);
    sort_by_keys(cx, sorted.list, keys_of(cx, sorted.list, path, flag(cx, in, 1, "case_sensitive")),
                 flag(cx, in, 0, "reverse"));
    return sorted;
}

static value filter_dictsort(context *cx, const call *in) {
    const value pairs = dict_pairs(cx, in->self);
    const bool by_value = value_equal(cx, call_argument(cx, in, 1, "by", NONE), TEXT("value"));
    const collection *keys =
        keys_of(cx, pairs.list, value_of_integer(by_value), flag(cx, in, 0, "case_sensitive"));
    sort_by_keys(cx, pairs.list, keys, flag(cx, in, 2, "reverse"));
    return pairs;
}

/* For the filters whose arguments are (case_sensitive, attribute). */
static const collection *comparison_keys(context *cx, const call *in, const collection *items) {
    return keys_of(cx, items, call_argument(cx, in, 1, "attribute", NONE),
                   flag(cx, in, 0, "case_sensitive"));
}

/* The variant is the comparison that a better item passes. */
static value filter_extreme(context *cx, const call *in) {
    const collection *items = value_items(cx, in->self), *keys = comparison_keys(cx, in, items);
    size_t best = 0;
    for (size_t i = 1; i < keys->count; i++)
        if (value_operate(cx, in->callee->variant, keys->items[i], keys->items[best]).integer)
            best = i;
    return items->count > 0 ? items->items[best] : UNDEFINED;
}

static value filter_unique(context *cx, const call *in) {
    const collection *items = value_items(cx, in->self), *keys = comparison_keys(cx, in, items);
    const value unique = generator_new(cx), seen = collection_new(cx, VALUE_LIST, 0);
    for (size_t i = 0; i < keys->count; i++) {
        if (value_operate(cx, OPERATOR_NOT_IN, keys->items[i], seen).integer) {
            list_push(cx, seen, keys->items[i]);
            list_push(cx, unique, items->items[i]);
        }
    }
    return unique;
}

/* Runs the filter or test that argument `index` names on `item`, with the arguments after it. */
static value run_named(context *cx, const call *in, size_t index, bool is_test, value item) {
    const slice name = text_of(expect_string(cx, call_argument(cx, in, index, NULL, UNDEFINED)));
    const builtin *callee = is_test ? test_find(name) : filter_find(name);
    if (!callee)
        jinja_fail(cx, "unknown filter or test '%.*s'", SLICE_ARGS(name));
    descend(cx);
    const value result = callee->run(
        cx, &(call){callee, item, in->positional + index + 1, in->count - index - 1, in->keywords});
    ascend(cx);
    return result;
}

static const collection *items_if_true(context *cx, value subject) {
    return value_items(cx, value_is_true(subject) ? subject : UNDEFINED);
}

static value filter_map(context *cx, const call *in) {
    const collection *items = items_if_true(cx, in->self);
    const value mapped = generator_new(cx);
    for (size_t i = 0; i < items->count; i++) {
        value item = items->items[i];
        if (in->count > 0) {
            item = run_named(cx, in, 0, false, item);
        } else {
            item = follow_path(cx, item, call_argument(cx, in, 0, "attribute", NONE));
            const value fallback = call_argument(cx, in, 0, "default", NONE);
            if (item.kind == VALUE_UNDEFINED && is_given(fallback))
                item = fallback;
        }
        list_push(cx, mapped, item);
    }
    return mapped;
}

enum { KEEP_MATCHES = 1, BY_ATTRIBUTE = 2 };

static value filter_select(context *cx, const call *in) {
    const size_t test_index = (in->callee->variant & BY_ATTRIBUTE) != 0;
    const value path = test_index ? call_argument(cx, in, 0, NULL, NONE) : NONE;
    const collection *items = items_if_true(cx, in->self);
    const value kept = generator_new(cx);
    spend_steps(cx, items->count);
    for (size_t i = 0; i < items->count; i++) {
        value verdict = follow_path(cx, items->items[i], path);
        if (in->count > test_index)
            verdict = run_named(cx, in, test_index, true, verdict);
        if (value_is_true(verdict) == (in->callee->variant & KEEP_MATCHES))
            list_push(cx, kept, items->items[i]);
    }
    return kept;
}

const builtin *filter_find(slice name) {
    static const builtin filters[] = {
        {"abs", filter_abs},
        {"capitalize", filter_recase, CASE_CAPITAL},
        {"count", filter_length},
        {"d", filter_default},
        {"default", filter_default},
        {"dictsort", filter_dictsort},
        {"e", filter_escape},
        {"escape", filter_escape},
        {"first", filter_end, SIDE_LEFT},
        {"float", filter_float},
        {"format", filter_format},
        {"from_json", filter_from_json},
        {"indent", filter_indent},
        {"int", filter_int},
        {"items", filter_items},
        {"join", filter_join},
        {"last", filter_end, SIDE_RIGHT},
        {"length", filter_length},
        {"list", filter_list},
        {"lower", filter_recase, CASE_LOWER},
        {"map", filter_map},
        {"max", filter_extreme, OPERATOR_GREATER},
        {"min", filter_extreme, OPERATOR_LESS},
        {"reject", filter_select, 0},
        {"rejectattr", filter_select, BY_ATTRIBUTE},
        {"replace", filter_replace},
        {"reverse", filter_reverse},
        {"round", filter_round},
        {"safe", filter_safe},
        {"select", filter_select, KEEP_MATCHES},
        {"selectattr", filter_select, KEEP_MATCHES | BY_ATTRIBUTE},
        {"sort", filter_sort},
        {"string", filter_string},
        {"sum", filter_sum},
        {"title", filter_title},
        {"tojson", filter_tojson},
        {"trim", filter_trim},
        {"unique", filter_unique},
        {"upper", filter_recase, CASE_UPPER},
    };
    return builtin_find(filters, COUNT_OF(filters), name);
}

/* ---- Tests ---- */

#define KIND(name) (1 << VALUE_##name)

/* The variant has a bit for each kind that passes. */
static value test_kind(context *cx, const call *in) {
    (void)cx;
    return value_of_bool(in->callee->variant >> in->self.kind & 1);
}

static value test_bool(context *cx, const call *in) {
    (void)cx;
    return value_of_bool(in->self.kind == VALUE_BOOL && in->self.integer == in->callee->variant);
}

static value test_operation(context *cx, const call *in) {
    return value_operate(cx, in->callee->variant, in->self, call_argument(cx, in, 0, NULL, NONE));
}

static value test_sameas(context *cx, const call *in) {
    const value a = in->self, b = call_argument(cx, in, 0, NULL, NONE);
    const bool is_collection = a.kind == VALUE_LIST || a.kind == VALUE_DICT;
    return value_of_bool(a.kind == b.kind &&
                         (is_collection ? a.list == b.list : value_equal(cx, a, b)));
}

/* The variant is the remainder that passes. */
static value test_remainder(context *cx, const call *in) {
    const value divisor = call_argument(cx, in, 0, NULL, value_of_integer(2));
    return value_of_bool(value_equal(cx, value_operate(cx, OPERATOR_MODULO, in->self, divisor),
                                     value_of_integer(in->callee->variant)));
}

static value test_case(context *cx, const call *in) {
    const value string = value_to_string(cx, in->self);
    const letter_case wanted = in->callee->variant;
    const value other = string_recase(cx, string, wanted == CASE_LOWER ? CASE_UPPER : CASE_LOWER);
    return value_of_bool(value_equal(cx, string, string_recase(cx, string, wanted)) &&
                         !value_equal(cx, string, other));
}

const builtin *test_find(slice name) {
    enum { SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(DICT) };
    static const builtin tests[] = {
        {"boolean", test_kind, KIND(BOOL)},
        {"callable", test_kind, KIND(UNDEFINED) | KIND(MACRO) | KIND(BUILTIN)},
        {"defined", test_kind, 0xffff - KIND(UNDEFINED)},
        {"float", test_kind, KIND(REAL)},
        {"integer", test_kind, KIND(INTEGER)},
        {"iterable", test_kind, SEQUENCES | KIND(LOOP)},
        {"mapping", test_kind, KIND(DICT)},
        {"none", test_kind, KIND(NONE)},
        {"number", test_kind, KIND(BOOL) | KIND(INTEGER) | KIND(REAL)},
        {"sequence", test_kind, SEQUENCES},
        {"string", test_kind, KIND(STRING)},
        {"undefined", test_kind, KIND(UNDEFINED)},
        {"false", test_bool, false},
        {"true", test_bool, true},
        {"sameas", test_sameas},
        {"divisibleby", test_remainder, 0},
        {"even", test_remainder, 0},
        {"odd", test_remainder, 1},
        {"lower", test_case, CASE_LOWER},
        {"upper", test_case, CASE_UPPER},
        {"in", test_operation, OPERATOR_IN},
        {"==", test_operation, OPERATOR_EQUAL},
        {"eq", test_operation, OPERATOR_EQUAL},
        {"equalto", test_operation, OPERATOR_EQUAL},
        {"!=", test_operation, OPERATOR_UNEQUAL},
        {"ne", test_operation, OPERATOR_UNEQUAL},
        {"<", test_operation, OPERATOR_LESS},
        {"lt", test_operation, OPERATOR_LESS},
        {"lessthan", test_operation, OPERATOR_LESS},
        {"<=", test_operation, OPERATOR_LESS_EQUAL},
        {"le", test_operation, OPERATOR_LESS_EQUAL},
        {">", test_operation, OPERATOR_GREATER},
        {"gt", test_operation, OPERATOR_GREATER},
        {"greaterthan", test_operation, OPERATOR_GREATER},
        {">=", test_operation, OPERATOR_GREATER_EQUAL},
        {"ge", test_operation, OPERATOR_GREATER_EQUAL},
    };
    return builtin_find(tests, COUNT_OF(tests), name);
}
