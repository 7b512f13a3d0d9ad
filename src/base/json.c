/* Reading and building JSON values. json-c parses, and no other file knows it. */
#include "base/json.h"

#include "base/stand_in.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>

/* json-c has types of these two names. */
#define json_bool json_c_bool
#define json_type json_c_type
#include <json-c/json.h>
#undef json_bool
#undef json_type

/* json-c spends up to 800 bytes on a value, so a few megabytes of "{}," would take gigabytes. Files
 * are exempt: a tokenizer's has millions. */
enum { MAX_VALUES = 1 << 19 };

/* json-c clamps integers and cuts keys at a NUL, so these stand in while it parses: an exponent
 * makes it keep a number's text, and the two bytes are no UTF-8. */
#define LONG_INTEGER_MARK "e+000"
#define KEY_NUL "\xc0\x80"

static json convert(arena *owner, struct json_object *parsed);

static slice convert_key(arena *owner, const char *key) {
    char *copy = arena_string(owner, key);
    size_t size = 0;
    for (; copy && *key; size++) {
        const bool is_nul = strncmp(key, KEY_NUL, strlen(KEY_NUL)) == 0;
        copy[size] = is_nul ? '\0' : *key;
        key += is_nul ? strlen(KEY_NUL) : 1;
    }
    if (copy)
        copy[size] = '\0';
    return (slice){copy, size};
}

static json convert_real(arena *owner, struct json_object *parsed) {
    json result = {.type = JSON_REAL, .real = json_object_get_double(parsed)};
    const char *text = json_object_get_userdata(parsed);
    const size_t size = text ? strspn(text, "-0123456789") : 0;
    if (size && strcmp(text + size, LONG_INTEGER_MARK) == 0)
        result.digits = arena_copy(owner, text, size);
    return result;
}

static json convert_container(arena *owner, struct json_object *parsed, json_type type) {
    const size_t count = type == JSON_ARRAY ? json_object_array_length(parsed)
                                            : (size_t)json_object_object_length(parsed);
    json result = {.type = type, .items = count ? ARENA_NEW(owner, json, count) : NULL};
    if (!result.items)
        return result;
    if (type == JSON_ARRAY) {
        for (; result.count < count; result.count++)
            result.items[result.count] =
                convert(owner, json_object_array_get_idx(parsed, result.count));
        return result;
    }
    json_object_object_foreach(parsed, key, member) {
        result.items[result.count] = convert(owner, member);
        result.items[result.count++].key = convert_key(owner, key);
    }
    return result;
}

static json convert(arena *owner, struct json_object *parsed) {
    switch (json_object_get_type(parsed)) {
    case json_type_boolean:
        return (json){.type = JSON_BOOL, .boolean = json_object_get_boolean(parsed)};
    case json_type_int:
        return (json){.type = JSON_INTEGER, .integer = json_object_get_int64(parsed)};
    case json_type_double:
        return convert_real(owner, parsed);
    case json_type_string: {
        const size_t size = (size_t)json_object_get_string_len(parsed);
        const char *copy = arena_copy(owner, json_object_get_string(parsed), size);
        return json_of_slice((slice){copy, copy ? size : 0});
    }
    case json_type_array:
        return convert_container(owner, parsed, JSON_ARRAY);
    case json_type_object:
        return convert_container(owner, parsed, JSON_OBJECT);
    default:
        return (json){.type = JSON_NULL};
    }
}

static stoker_status parse_marked(arena *owner, slice text, const json **value,
                                  stoker_error *error) {
    if (text.size >= INT_MAX)
        return FAIL(error, STOKER_INVALID, "%zu bytes of JSON are too many", text.size);
    struct json_tokener *tokener = json_tokener_new_ex(JSON_MAX_DEPTH + 1);
    if (!tokener)
        return FAIL_MEMORY(error);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    struct json_object *parsed =
        json_tokener_parse_ex(tokener, text.data ? text.data : "", (int)text.size);
    const size_t end = json_tokener_get_parse_end(tokener);
    /* Only a NUL tells it that a number or literal at the very end is whole. */
    if (json_tokener_get_error(tokener) == json_tokener_continue)
        parsed = json_tokener_parse_ex(tokener, "", 1);
    enum json_tokener_error fault = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    if (fault == json_tokener_success && end < text.size)
        fault = json_tokener_error_parse_unexpected;

    json *root = fault == json_tokener_success ? ARENA_NEW(owner, json, 1) : NULL;
    if (root)
        *root = convert(owner, parsed);
    json_object_put(parsed);
    if (fault == json_tokener_error_depth)
        return FAIL(error, STOKER_INVALID, "JSON is nested more than %d deep", JSON_MAX_DEPTH);
    if (fault != json_tokener_success)
        return FAIL(error, STOKER_INVALID, "invalid JSON at byte %zu: %s", end,
                    json_tokener_error_desc(fault));
    if (owner->failed)
        return FAIL_MEMORY(error);
    *value = root;
    return STOKER_OK;
}

static bool is_long_integer(slice number) {
    const bool is_negative = number.data[0] == '-';
    const slice digits = slice_range(number, is_negative, number.size);
    const slice largest = is_negative ? SLICE("9223372036854775808") : SLICE("9223372036854775807");
    for (size_t i = 0; i < digits.size; i++)
        if (!isdigit((unsigned char)digits.data[i]))
            return false;
    return digits.size > largest.size ||
           (digits.size == largest.size && slice_compare(digits, largest) > 0);
}

/* The end of the string or number that starts at `at`, or else of that one byte. */
static size_t token_end(slice text, size_t at) {
    if (text.data[at] == '"') {
        for (at++; at < text.size && text.data[at] != '"'; at++)
            at += text.data[at] == '\\';
        return MIN(at + 1, text.size);
    }
    size_t end = at;
    while (end < text.size && text.data[end] && strchr("0123456789+-.eE", text.data[end]))
        end++;
    return MAX(end, at + 1);
}

/* Leaves `marked` empty if the text needs no marks. */
static void mark(slice text, buffer *marked) {
    size_t copied = 0;
    slice string = {0};
    for (size_t at = 0, end; at < text.size; at = end) {
        end = token_end(text, at);
        if (text.data[at] == '"') {
            string = slice_range(text, at, end);
        } else if (is_long_integer(slice_range(text, at, end))) {
            buffer_append_slice(marked, slice_range(text, copied, end));
            buffer_append_string(marked, LONG_INTEGER_MARK);
            copied = end;
            string = (slice){0};
        }
        for (; text.data[at] == ':' && string.size; string = slice_range(string, 1, string.size)) {
            const size_t offset = (size_t)(string.data - text.data);
            if (slice_starts_with(string, SLICE("\\u0000"))) {
                buffer_append_slice(marked, slice_range(text, copied, offset));
                buffer_append_string(marked, KEY_NUL);
                copied = offset + strlen("\\u0000");
            } else if (string.data[0] == '\\' && string.size > 1) {
                string = slice_range(string, 1, string.size);
            }
        }
    }
    if (copied)
        buffer_append_slice(marked, slice_range(text, copied, text.size));
}

static stoker_status parse(arena *owner, slice text, const json **value, stoker_error *error) {
    if (slice_starts_with(text, SLICE("\xef\xbb\xbf")))
        text = slice_range(text, 3, text.size);
    buffer marked = {0};
    mark(text, &marked);
    const stoker_status status =
        marked.failed
            ? FAIL_MEMORY(error)
            : parse_marked(owner, marked.size ? buffer_slice(&marked) : text, value, error);
    buffer_free(&marked);
    return status;
}

/* Each value but the outermost follows a comma or a bracket. An empty container counts twice. */
static size_t count_values(slice text) {
    size_t count = 1;
    char quote = 0; /* json-c takes single quotes round a key */
    for (size_t i = 0; i < text.size; i++) {
        const char byte = text.data[i];
        if (quote && byte == '\\')
            i++;
        else if (quote && byte == quote)
            quote = 0;
        else if (!quote && (byte == '"' || byte == '\''))
            quote = byte;
        else if (!quote)
            count += byte == ',' || byte == '[' || byte == '{';
    }
    return count;
}

stoker_status json_parse(arena *owner, slice text, const json **value, stoker_error *error) {
    if (text.size > MAX_VALUES && count_values(text) > MAX_VALUES)
        return FAIL(error, STOKER_INVALID, "JSON holds more than %d values", MAX_VALUES);
    return parse(owner, text, value, error);
}

stoker_status json_parse_file(arena *owner, const char *path, const json **value,
                              stoker_error *error) {
    file_map map;
    TRY(file_map_open(path, &map, error));
    const stoker_status status =
        parse(owner, (slice){(const char *)map.data, map.size}, value, error);
    if (status != STOKER_OK) {
        refuse_stand_in(map, error); /* which may have a better message */
        error_prefix(error, "%s", path);
    }
    file_map_close(&map);
    return status;
}

bool json_is(const json *value, json_type type) {
    return value && value->type == type;
}

bool json_is_number(const json *value) {
    return json_is(value, JSON_INTEGER) || json_is(value, JSON_REAL);
}

bool json_is_set(const json *value) {
    return value && value->type != JSON_NULL;
}

size_t json_count(const json *container) {
    return json_is(container, JSON_ARRAY) || json_is(container, JSON_OBJECT) ? container->count : 0;
}

const json *json_at(const json *container, size_t index) {
    return index < json_count(container) ? &container->items[index] : NULL;
}

const json *json_get(const json *object, const char *key) {
    if (!json_is(object, JSON_OBJECT))
        return NULL;
    const slice wanted = slice_of(key);
    JSON_EACH (member, object)
        if (slice_equal(member->key, wanted))
            return member;
    return NULL;
}

slice json_slice(const json *value) {
    return json_is(value, JSON_STRING) ? value->string : (slice){0};
}

const char *json_string(const json *value, const char *fallback) {
    return json_is(value, JSON_STRING) ? value->string.data : fallback;
}

int64_t json_integer(const json *value, int64_t fallback) {
    if (json_is(value, JSON_REAL) && fabs(value->real) < 0x1p63 &&
        value->real == trunc(value->real))
        return (int64_t)value->real;
    return json_is(value, JSON_INTEGER) ? value->integer : fallback;
}

double json_number(const json *value, double fallback) {
    if (json_is(value, JSON_INTEGER))
        return (double)value->integer;
    return json_is(value, JSON_REAL) ? value->real : fallback;
}

bool json_bool(const json *value, bool fallback) {
    return json_is(value, JSON_BOOL) ? value->boolean : fallback;
}

void json_push(arena *owner, json *array, json item) {
    /* The items move at each power of two, so the capacity need not be stored. */
    if ((array->count & (array->count - 1)) == 0) {
        json *items = ARENA_NEW(owner, json, MAX(2 * array->count, 1));
        if (!items)
            return;
        if (array->count)
            memcpy(items, array->items, array->count * sizeof *items);
        array->items = items;
    }
    array->items[array->count++] = item;
}

void json_set(arena *owner, json *object, const char *key, json value) {
    value.key = slice_of(key);
    const json *old = json_get(object, key);
    if (old)
        object->items[old - object->items] = value;
    else
        json_push(owner, object, value);
}
