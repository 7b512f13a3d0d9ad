/* The notation in which syntax.c spells markers, matched against text that is still arriving.
 *
 * A pattern is a string. A space or newline in it matches any short run of white space, or none,
 * and is written as it stands. Other bytes match themselves, apart from these. */
#pragma once

#include "base/json.h"

#define EITHER(first, second) "\1" first "\2" second "\3" /* the first is written */
#define MAYBE(part) EITHER(part, "")
#define TOLERATE(part) "\4" part "\2\3" /* optional, and not written */
#define NAME "\5"                       /* of a tool or a parameter */
#define ID "\6"                         /* letters and digits that mean nothing to us */
#define COMMIT "\16"                    /* if a word follows, this is markup and not prose */
#define PEEK "\17"                      /* the rest must follow, but is not part of the match */
#define FRESH "\20"                     /* only where no text has come since the last marker */
#define NEWLINE "\21"                   /* exactly one */
#define GAP "\22"                       /* white space that is not written */

enum { PATTERN_MAX_GAP = 24 };

typedef struct pattern_context {
    bool final; /* no more text will come */
    bool fresh;
    const json *names; /* NAME is a key of this object, or anything if it is NULL */
    slice taken;       /* but none of these, each of which ends in a NUL */
} pattern_context;

typedef enum pattern_outcome { PATTERN_NO, PATTERN_PARTIAL, PATTERN_YES } pattern_outcome;

/* More text never changes a NO or a YES. */
typedef struct pattern_match {
    pattern_outcome outcome;
    bool committed; /* whatever the outcome */
    size_t size;
    slice name;
    const json *member; /* of `names` */
} pattern_match;

/* Matches at the start of `text`. A NULL pattern matches nothing. */
pattern_match pattern_try(const char *pattern, slice text, const pattern_context *context);

/* Spells a pattern out: what comes before its NAME, and what comes after. */
void pattern_write(const char *pattern, buffer *before, buffer *after);

bool name_list_has(slice list, slice name);

static inline bool is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

static inline bool is_word(char byte) {
    return (byte >= '0' && byte <= '9') || ((byte | 32) >= 'a' && (byte | 32) <= 'z') ||
           byte == '_';
}

static inline size_t leading_space(slice text) {
    size_t size = 0;
    while (size < text.size && is_space(text.data[size]))
        size++;
    return size;
}

static inline slice slice_from(slice text, size_t begin) {
    return slice_range(text, begin, text.size);
}
