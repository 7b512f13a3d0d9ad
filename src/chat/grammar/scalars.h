/* GBNF expressions for JSON strings and numbers. They use the shared rule json-char. */
#pragma once

#include "chat/grammar/charset.h"
#include "chat/grammar/grammar.h"

/* One character of a JSON string that is in a finished set, escaped where JSON requires it. */
void write_string_character(buffer *out, const charset *set);

/* The inside of the JSON strings of `least` to `most` characters in which the ECMAScript regular
 * expression `pattern` finds a match. Writes nothing, and returns false, if that cannot be done. */
bool write_pattern(buffer *out, slice pattern, uint32_t least, uint32_t most);

/* The pattern of a schema's "format", or NULL. */
const char *format_pattern(slice name);

/* Both ends belong to it, and may be infinite. The type holds every 64-bit integer. */
typedef struct number_range {
    long double low, high;
    bool is_whole;
} number_range;

/* The numbers of a range, in plain decimal notation with up to 20 digits on each side. */
void write_number_range(buffer *out, number_range range);
