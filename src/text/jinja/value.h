/* The values of a template, which behave like Python's, and the context that owns them.
 *
 * Everything lives in one arena, so a failure needs no unwinding: jinja_fail jumps straight back
 * to jinja_compile or jinja_render, and no function here returns an error. */
#pragma once

#include "base/json.h"

#include <setjmp.h>

enum {
    JINJA_MAX_SOURCE = 1 << 20,
    JINJA_MAX_DEPTH = 1000,
    JINJA_MAX_MEMORY = 512 << 20,
    JINJA_MAX_STEPS = 100 * 1000 * 1000,
    JINJA_BYTES_PER_STEP = 32, /* of copying, comparing and searching */
};

typedef struct context {
    arena memory;
    buffer scratch;
    int64_t steps_left, now;
    int depth, line;
    stoker_error *error;
    stoker_status status;
    jmp_buf escape;
} context;

typedef enum value_kind {
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN,
} value_kind;

/* Room that strings share. A string that ends where the used part does can grow in place, which
 * keeps `ns.out = ns.out + more` linear. */
typedef struct string_store {
    char *bytes;
    uint8_t *untrusted; /* 0 or 1 for each byte */
    size_t used, capacity;
} string_store;

typedef struct value value;

/* The items of a list; or keys and values in turn, of a dict or namespace. */
typedef struct collection {
    value *items;
    size_t count, capacity;
    size_t position; /* of a loop */
} collection;

struct value {
    uint8_t kind;
    bool is_untrusted; /* all of a string that has no store */
    bool is_markup;    /* a string that went through `safe` */
    bool is_tuple : 1, is_generator : 1;
    uint32_t size; /* of `data` */
    union {
        int64_t integer; /* a bool too */
        double real;
        const char *data; /* of a string, or the name of what is undefined */
        collection *list;
        const struct node *macro;
        const struct builtin *builtin;
    };
    union {
        string_store *store;
        struct scope *closure; /* of a macro */
        const value *receiver; /* of a method */
    };
};

#define UNDEFINED ((value){VALUE_UNDEFINED})
#define NONE ((value){VALUE_NONE})
#define TEXT(literal) value_of_text(SLICE(literal))

/* ---- value.c ---- */

_Noreturn void jinja_fail(context *cx, const char *format, ...) PRINTF_LIKE(2, 3);
_Noreturn void jinja_fail_memory(context *cx);
/* Says that `action` cannot be done to this kind of value, or that it is undefined. */
_Noreturn void jinja_fail_kind(context *cx, const char *action, value subject);
void *jinja_alloc(context *cx, size_t count, size_t size);

static inline void spend_steps(context *cx, size_t steps) {
    if ((cx->steps_left -= (int64_t)steps) < 0)
        jinja_fail(cx, "it takes more than %d steps", JINJA_MAX_STEPS);
}

static inline void descend(context *cx) {
    spend_steps(cx, 1);
    if (++cx->depth > JINJA_MAX_DEPTH)
        jinja_fail(cx, "it nests more than %d levels deep", JINJA_MAX_DEPTH);
}

static inline void ascend(context *cx) {
    cx->depth--;
}

static inline value value_of_bool(bool truth) {
    return (value){VALUE_BOOL, .integer = truth};
}

static inline value value_of_integer(int64_t integer) {
    return (value){VALUE_INTEGER, .integer = integer};
}

static inline value value_of_real(double real) {
    return (value){VALUE_REAL, .real = real};
}

/* Trusted, and not copied. */
static inline value value_of_text(slice text) {
    return (value){VALUE_STRING, .size = (uint32_t)text.size, .data = text.data ? text.data : ""};
}

static inline slice text_of(value string) {
    return (slice){string.data, string.size};
}

static inline bool is_integer(value subject) {
    return subject.kind == VALUE_BOOL || subject.kind == VALUE_INTEGER;
}

static inline bool is_number(value subject) {
    return is_integer(subject) || subject.kind == VALUE_REAL;
}

/* Neither undefined nor none. */
static inline bool is_given(value subject) {
    return subject.kind > VALUE_NONE;
}

static inline double real_of(value number) {
    return number.kind == VALUE_REAL ? number.real : (double)number.integer;
}

value value_of_json(context *cx, const json *source, bool untrusted);
bool value_is_true(value subject);
bool value_equal(context *cx, value a, value b);
/* Less than, equal to or greater than 0. */
int value_compare(context *cx, value a, value b);
int64_t expect_integer(context *cx, value subject);
value expect_string(context *cx, value subject);

value collection_new(context *cx, value_kind kind, size_t capacity);
void list_push(context *cx, value list, value item);
value pair_new(context *cx, value first, value second);
/* The value under a key of a dict or namespace, or NULL. */
value *dict_find(context *cx, value dict, value key);
void dict_set(context *cx, value dict, value key, value item);
/* A list of (key, value). */
value dict_pairs(context *cx, value dict);
/* What a loop over `subject` visits. A list gives its own collection. */
const collection *value_items(context *cx, value subject);
size_t value_length(context *cx, value subject);

/* ---- strings.c: all of these keep each byte's trust ---- */

void string_append(context *cx, value *out, value piece);
/* Copies the bytes. */
void string_append_bytes(context *cx, value *out, slice bytes, bool untrusted);
value string_part(value string, size_t begin, size_t end);
bool string_is_untrusted_at(value string, size_t offset);
/* Where the trust of the bytes from `begin` on first changes. */
size_t string_run_end(value string, size_t begin);
/* Passes each run of one trust through `rewrite`, which appends to a buffer. */
typedef void run_rewriter(buffer *out, slice run, const void *option);
void string_append_rewritten(context *cx, value *out, value string, run_rewriter *rewrite,
                             const void *option);

/* The size of the white space, as Python knows it, that `text` starts or ends with. */
size_t leading_space(slice text);
size_t trailing_space(slice text);
size_t string_length(context *cx, value string);
/* The offset of character `index`, or the size if there are fewer. */
size_t string_offset(context *cx, value string, size_t index);
size_t string_find(context *cx, value string, size_t from, value needle);

typedef enum sides { SIDE_LEFT = 1, SIDE_RIGHT = 2, SIDE_BOTH = 3 } sides;
typedef enum letter_case { CASE_LOWER, CASE_UPPER, CASE_CAPITAL, CASE_TITLE } letter_case;

/* `characters` and `separator` may be none, for white space. A negative `limit` is no limit. */
value string_strip(context *cx, value string, value characters, sides which);
value string_split(context *cx, value string, value separator, int64_t limit);
value string_lines(context *cx, value string, bool keep_ends);
value string_replace(context *cx, value string, value old, value replacement, int64_t limit);
value string_recase(context *cx, value string, letter_case wanted);
value string_join(context *cx, value separator, const collection *items);
value string_escape_html(context *cx, value string);

/* ---- print.c ---- */

/* Python's str() and repr(). */
value value_to_string(context *cx, value subject);
void append_repr(context *cx, value *out, value subject);

typedef struct dump_style {
    value item_separator, key_separator;
    value indent; /* none for one line */
    bool ascii, sort_keys;
} dump_style;

/* Python's json.dumps. */
void append_json(context *cx, value *out, value subject, const dump_style *style, int level);

/* ---- operators.c ---- */

typedef enum operator_kind {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
    OPERATOR_JOIN,
    OPERATOR_EQUAL,
    OPERATOR_UNEQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_EQUAL,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
} operator_kind;

value value_operate(context *cx, operator_kind operation, value a, value b);
/* `subject[key]`, without Jinja's fallback to methods. */
value value_item(context *cx, value subject, value key);
value value_slice(context *cx, value subject, value start, value stop, value step);
/* Sorts `items` by `keys`, stably; they may be the same collection. */
void sort_by_keys(context *cx, collection *items, const collection *keys, bool reverse);
