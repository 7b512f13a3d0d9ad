/* Arithmetic, comparisons, indexing, slicing and sorting, by Python's rules. */
#include "text/jinja/builtins.h"

#include <math.h>

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent > 0; exponent /= 2)
        if ((exponent % 2 && MUL_OVERFLOWS(*result, base, result)) ||
            (exponent > 1 && MUL_OVERFLOWS(base, base, &base)))
            return true;
    return false;
}

static value operate_on_integers(context *cx, operator_kind operation, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflows;
    if (operation == OPERATOR_ADD) {
        overflows = ADD_OVERFLOWS(a, b, &result);
    } else if (operation == OPERATOR_SUBTRACT) {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (operation == OPERATOR_MULTIPLY) {
        overflows = MUL_OVERFLOWS(a, b, &result);
    } else if (operation == OPERATOR_POWER) {
        overflows = power_overflows(a, b, &result);
    } else if (!(overflows = a == INT64_MIN && b == -1)) {
        const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
        result = operation == OPERATOR_MODULO ? a % b + (rounds_down ? b : 0) : a / b - rounds_down;
    }
    if (overflows)
        jinja_fail(cx, "an integer does not fit 64 bits");
    return value_of_integer(result);
}

static value operate_on_numbers(context *cx, operator_kind operation, value left, value right) {
    const double a = real_of(left), b = real_of(right);
    if (b == 0 && operation >= OPERATOR_DIVIDE && operation <= OPERATOR_MODULO)
        jinja_fail(cx, "division by zero");
    if (is_integer(left) && is_integer(right) && operation != OPERATOR_DIVIDE &&
        (operation != OPERATOR_POWER || b >= 0))
        return operate_on_integers(cx, operation, left.integer, right.integer);
    switch (operation) {
    case OPERATOR_ADD:
        return value_of_real(a + b);
    case OPERATOR_SUBTRACT:
        return value_of_real(a - b);
    case OPERATOR_MULTIPLY:
        return value_of_real(a * b);
    case OPERATOR_DIVIDE:
        return value_of_real(a / b);
    case OPERATOR_FLOOR_DIVIDE:
        return value_of_real(floor(a / b));
    case OPERATOR_MODULO:
        return value_of_real(a - b * floor(a / b));
    default:
        return value_of_real(pow(a, b));
    }
}

static void extend(context *cx, value *out, value more) {
    if (more.kind == VALUE_STRING)
        string_append(cx, out, more);
    else
        for (size_t i = 0; i < more.list->count; i++)
            list_push(cx, *out, more.list->items[i]);
}

static value empty_like(context *cx, value sequence, size_t capacity) {
    if (sequence.kind == VALUE_STRING)
        return TEXT("");
    value list = collection_new(cx, VALUE_LIST, capacity);
    list.is_tuple = sequence.is_tuple;
    return list;
}

static bool is_sequence(value subject) {
    return subject.kind == VALUE_STRING || subject.kind == VALUE_LIST;
}

static value add_sequences(context *cx, value a, value b) {
    /* Even with autoescaping off, Jinja escapes what is added to a string marked as safe. */
    const bool is_markup = a.is_markup || b.is_markup;
    value sum = empty_like(cx, a, a.kind == VALUE_LIST ? a.list->count + b.list->count : 0);
    extend(cx, &sum, is_markup ? string_escape_html(cx, a) : a);
    extend(cx, &sum, is_markup ? string_escape_html(cx, b) : b);
    sum.is_markup = is_markup;
    return sum;
}

static value repeat(context *cx, value sequence, int64_t times) {
    value out = empty_like(cx, sequence, 0);
    for (; times > 0; times--) {
        spend_steps(cx, 1);
        extend(cx, &out, sequence);
    }
    return out;
}

static value operate_arithmetic(context *cx, operator_kind operation, value a, value b) {
    if (is_number(a) && is_number(b))
        return operate_on_numbers(cx, operation, a, b);
    if (operation == OPERATOR_ADD && is_sequence(a) && a.kind == b.kind)
        return add_sequences(cx, a, b);
    if (operation == OPERATOR_MULTIPLY && is_sequence(a) && is_integer(b))
        return repeat(cx, a, b.integer);
    if (operation == OPERATOR_MULTIPLY && is_sequence(b) && is_integer(a))
        return repeat(cx, b, a.integer);
    if (operation == OPERATOR_MODULO && a.kind == VALUE_STRING)
        return format_percent(cx, a, b);
    jinja_fail_kind(cx, operation == OPERATOR_ADD ? "add this value and" : "calculate with",
                    is_number(a) || a.kind == VALUE_STRING || b.kind == VALUE_UNDEFINED ? b : a);
}

static bool contains(context *cx, value container, value item) {
    if (container.kind == VALUE_STRING)
        return string_find(cx, container, 0, item) != NOT_FOUND;
    if (container.kind == VALUE_DICT)
        return dict_find(cx, container, item) != NULL;
    const collection *items = value_items(cx, container);
    for (size_t i = 0; i < items->count; i++)
        if (value_equal(cx, items->items[i], item))
            return true;
    return false;
}

value value_operate(context *cx, operator_kind operation, value a, value b) {
    switch (operation) {
    case OPERATOR_JOIN: {
        value joined = TEXT("");
        string_append(cx, &joined, value_to_string(cx, a));
        string_append(cx, &joined, value_to_string(cx, b));
        return joined;
    }
    case OPERATOR_EQUAL:
    case OPERATOR_UNEQUAL:
        return value_of_bool(value_equal(cx, a, b) == (operation == OPERATOR_EQUAL));
    case OPERATOR_LESS:
        return value_of_bool(value_compare(cx, a, b) < 0);
    case OPERATOR_LESS_EQUAL:
        return value_of_bool(value_compare(cx, a, b) <= 0);
    case OPERATOR_GREATER:
        return value_of_bool(value_compare(cx, a, b) > 0);
    case OPERATOR_GREATER_EQUAL:
        return value_of_bool(value_compare(cx, a, b) >= 0);
    case OPERATOR_IN:
    case OPERATOR_NOT_IN:
        return value_of_bool(contains(cx, b, a) == (operation == OPERATOR_IN));
    default:
        return operate_arithmetic(cx, operation, a, b);
    }
}

static value loop_attribute(const collection *loop, slice name) {
    const int64_t at = (int64_t)loop->position, count = (int64_t)loop->count;
    if (slice_is(name, "index0") || slice_is(name, "index"))
        return value_of_integer(at + slice_is(name, "index"));
    if (slice_is(name, "first") || slice_is(name, "last"))
        return value_of_bool(at == (slice_is(name, "first") ? 0 : count - 1));
    if (slice_is(name, "revindex0") || slice_is(name, "revindex"))
        return value_of_integer(count - at - slice_is(name, "revindex0"));
    if (slice_is(name, "length"))
        return value_of_integer(count);
    if (slice_is(name, "depth0") || slice_is(name, "depth"))
        return value_of_integer(slice_is(name, "depth"));
    if (slice_is(name, "previtem") && at > 0)
        return loop->items[at - 1];
    if (slice_is(name, "nextitem") && at + 1 < count)
        return loop->items[at + 1];
    return UNDEFINED;
}

value value_item(context *cx, value subject, value key) {
    if (subject.kind == VALUE_UNDEFINED)
        jinja_fail_kind(cx, "look inside", subject);
    if (subject.kind == VALUE_DICT || subject.kind == VALUE_NAMESPACE) {
        const value *found = dict_find(cx, subject, key);
        if (found)
            return *found;
    } else if (subject.kind == VALUE_LOOP && key.kind == VALUE_STRING) {
        return loop_attribute(subject.list, text_of(key));
    } else if (is_sequence(subject) && is_integer(key)) {
        const int64_t length = (int64_t)value_length(cx, subject);
        const int64_t index = key.integer < 0 ? key.integer + length : key.integer;
        if (index >= 0 && index < length)
            return subject.kind == VALUE_LIST
                       ? subject.list->items[index]
                       : string_part(subject, string_offset(cx, subject, index),
                                     string_offset(cx, subject, index + 1));
    }
    return key.kind == VALUE_STRING ? (value){VALUE_UNDEFINED, .size = key.size, .data = key.data}
                                    : UNDEFINED;
}

static int64_t slice_bound(context *cx, value bound, int64_t length, bool backward, bool is_start) {
    if (bound.kind == VALUE_NONE)
        return is_start == backward ? length - backward : -(int64_t)backward;
    const int64_t index = expect_integer(cx, bound);
    return CLAMP(index < 0 ? index + length : index, -(int64_t)backward, length - backward);
}

value value_slice(context *cx, value subject, value start, value stop, value step) {
    if (!is_sequence(subject))
        jinja_fail_kind(cx, "slice", subject);
    const int64_t wanted = step.kind == VALUE_NONE ? 1 : expect_integer(cx, step);
    if (wanted == 0)
        jinja_fail(cx, "a slice's step is zero");
    const int64_t stride = CLAMP(wanted, INT32_MIN, INT32_MAX);
    const collection *items =
        subject.kind == VALUE_STRING && stride == 1 ? NULL : value_items(cx, subject);
    const int64_t length = (int64_t)(items ? items->count : string_length(cx, subject));
    const int64_t begin = slice_bound(cx, start, length, stride < 0, true);
    const int64_t end = slice_bound(cx, stop, length, stride < 0, false);
    if (!items)
        return string_part(subject, string_offset(cx, subject, begin),
                           string_offset(cx, subject, MAX(begin, end)));
    value out = empty_like(cx, subject, MAX((end - begin) / stride, 0) + 1);
    for (int64_t i = begin; stride > 0 ? i < end : i > end; i += stride) {
        if (out.kind == VALUE_STRING)
            string_append(cx, &out, items->items[i]);
        else
            list_push(cx, out, items->items[i]);
    }
    return out;
}

/* A merge sort of our own, since a failing comparison jumps out, which qsort does not allow. */
void sort_by_keys(context *cx, collection *items, const collection *keys, bool reverse) {
    typedef struct keyed {
        value key, item;
    } keyed;
    const size_t count = items->count;
    keyed *from = jinja_alloc(cx, 2 * count, sizeof(keyed)), *to = from + count;
    for (size_t i = 0; i < count; i++)
        from[i] = (keyed){keys->items[i], items->items[i]};
    for (size_t width = 1; width < count; width *= 2) {
        for (size_t begin = 0; begin < count; begin += 2 * width) {
            const size_t middle = MIN(begin + width, count), end = MIN(middle + width, count);
            for (size_t i = begin, left = begin, right = middle; i < end; i++) {
                const bool takes_right =
                    left == middle ||
                    (right < end && value_compare(cx, from[reverse ? left : right].key,
                                                  from[reverse ? right : left].key) < 0);
                to[i] = from[takes_right ? right++ : left++];
            }
        }
        keyed *sorted = to;
        to = from;
        from = sorted;
    }
    for (size_t i = 0; i < count; i++)
        items->items[i] = from[i].item;
}
