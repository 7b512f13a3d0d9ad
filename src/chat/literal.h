/* Turns one value, written as JSON, as Python or with a model's own quotes, into JSON while it
 * arrives. What was JSON already is not changed. Output is as early as it can be, so that a schema
 * can refuse the first wrong byte. */
#pragma once

#include "base/buffer.h"

/* Set the first two members and zero the rest. It owns nothing, so it may be copied. */
typedef struct literal {
    const char *quote; /* if not NULL, keys may be bare and strings may stand between these */
    bool compact;      /* leave white space out */

    uint64_t objects; /* a bit for each open container, innermost lowest: 1 if it is an object */
    uint8_t depth, state, step, spaces;
    char delimiter; /* the first byte of the open string's quote */
    bool in_key;
    const char *word, *json_word;
} literal;

typedef enum literal_status { LITERAL_MORE, LITERAL_DONE, LITERAL_BROKEN } literal_status;

/* Reads `*used` bytes of `text`; pass the others again, with what follows them. */
literal_status literal_read(literal *self, slice text, bool final, size_t *used, buffer *out);

bool literal_in_string(const literal *self);

/* Appends bytes as they stand in a JSON string. Unlike json_write_escaped, it leaves the parts of a
 * character alone. */
void literal_escape(buffer *out, slice text);
