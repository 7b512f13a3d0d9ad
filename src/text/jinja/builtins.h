/* Filters, tests, methods and functions. */
#pragma once

#include "text/jinja/value.h"

typedef struct call {
    const struct builtin *callee;
    value self; /* what is filtered or tested, or the receiver of a method */
    const value *positional;
    size_t count;
    value keywords; /* a dict, or undefined if there are none */
} call;

typedef struct builtin {
    const char *name;
    value (*run)(context *cx, const call *in);
    int variant;        /* for functions that serve several names */
    unsigned receivers; /* of a method: a bit for each kind of value that has it */
} builtin;

/* These give NULL for an unknown name. */
const builtin *builtin_find(const builtin *table, size_t count, slice name);
const builtin *filter_find(slice name);
const builtin *test_find(slice name);
const builtin *method_find(slice name);
const builtin *function_find(slice name);

/* The argument at `index` or, if `name` is not NULL, with that keyword. */
value call_argument(context *cx, const call *in, size_t index, const char *name, value fallback);

/* `subject.key` prefers `method`, the result of method_find(key); `subject[key]` an item. */
value lookup_attribute(context *cx, value subject, value key, const builtin *method);
value lookup_item(context *cx, value subject, value key);

/* Python's `pattern % arguments`. */
value format_percent(context *cx, value pattern, value arguments);
/* Python's `pattern.format(...)`. */
value format_braces(context *cx, const call *in);
