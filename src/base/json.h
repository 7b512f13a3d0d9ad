/* JSON values in an arena, and writing them the way that Python's json.dumps does. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "base/error.h"

enum { JSON_MAX_DEPTH = 128 };

typedef enum json_type {
    JSON_NULL,
    JSON_BOOL,
    JSON_INTEGER,
    JSON_REAL,
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT,
} json_type;

/* The members of an object keep their order. Strings and keys are followed by a NUL. */
typedef struct json {
    json_type type;
    slice key; /* inside an object */
    union {
        bool boolean;
        int64_t integer;
        struct {
            double real;
            const char *digits; /* of an integer beyond int64_t, which is written back whole */
        };
        slice string;
        struct {
            struct json *items;
            size_t count;
        };
    };
} json;

/* Accepts a leading byte order mark. An integer beyond int64_t becomes a real with `digits`. */
stoker_status json_parse(arena *owner, slice text, const json **value, stoker_error *error);
/* The message starts with the path. */
stoker_status json_parse_file(arena *owner, const char *path, const json **value,
                              stoker_error *error);

/* The readers take NULL and values of other types, and then give NULL, 0 or the fallback. */
const json *json_get(const json *object, const char *key);
const json *json_at(const json *container, size_t index);
size_t json_count(const json *container);
bool json_is(const json *value, json_type type);
bool json_is_number(const json *value);
bool json_is_set(const json *value); /* neither absent nor null */
slice json_slice(const json *value);
const char *json_string(const json *value, const char *fallback);
int64_t json_integer(const json *value, int64_t fallback); /* takes a whole real too */
double json_number(const json *value, double fallback);
bool json_bool(const json *value, bool fallback);

#define JSON_EACH(item, container)                                                                 \
    for (const json *item = json_at(container, 0),                                                 \
                    *item##_end = item ? item + json_count(container) : NULL;                      \
         item != item##_end; item++)

/* Builds an array or object that began as `{.type = ...}`. Keys and values are not copied deeply.
 * A failure shows in `owner->failed`. json_set replaces a member with the same key. */
void json_push(arena *owner, json *array, json item);
void json_set(arena *owner, json *object, const char *key, json value);

static inline json json_of_slice(slice text) {
    return (json){.type = JSON_STRING, .string = text};
}

static inline json json_of_string(const char *string) {
    return string ? json_of_slice(slice_of(string)) : (json){.type = JSON_NULL};
}

typedef struct json_style {
    const char *item_separator, *key_separator;
    const char *indent; /* NULL for one line */
    bool ascii;
} json_style;

/* A NULL `style` is compact. Bytes that are not UTF-8 are written as U+FFFD. */
void json_write(buffer *out, const json *value, const json_style *style);
void json_write_string(buffer *out, slice text, bool ascii);
/* Without the quotes, for a string that is written piece by piece. */
void json_write_escaped(buffer *out, slice text, bool ascii);
/* The shortest digits that read back the same, laid out like Python's repr. */
void json_write_real(buffer *out, double value);

/* Writes compact JSON from a pattern in which ' stands for ":
 *   %s a string or NULL   %S a slice   %d an int   %D an int64_t   %f a double (null if not finite)
 *   %b a bool   %j a json pointer or NULL   %r a slice that is JSON already
 * json_format(out, "{'name':%s,'size':%d}", name, size) */
void json_format(buffer *out, const char *pattern, ...);
