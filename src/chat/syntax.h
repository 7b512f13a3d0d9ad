/* How models write reasoning and tool calls, as rows of patterns (see pattern.h) for one parser. */
#pragma once

#include "base/slice.h"

typedef enum notation {
    NOTATION_JSON,    /* the arguments are one JSON object */
    NOTATION_LITERAL, /* each value is a literal, in the manner of Python or JavaScript */
    NOTATION_TAGGED,  /* each value stands bare between tags, and the schema gives its type */
} notation;

/* A call is `open`, the keys and their values, `arguments_close`, and then `close` or `next`. */
typedef struct call_syntax {
    const char *name;
    const char *clue; /* in the source of a template that shows no calls of its own */
    notation notation;
    const char *open;
    const char *first_key, *next_key;
    const char *value_close;                /* tagged values */
    const char *shield_open, *shield_close; /* a second form of them; it includes value_close */
    const char *quote; /* not a pattern: strings stand unescaped between two of these */
    const char *arguments_close;
    const char *next; /* like `open`, for another call in the same list */
    const char *close;
    const char *turn_end; /* a token that ends the turn once the calls are written */
    bool unmarked;        /* an ordinary answer can begin like a call */
} call_syntax;

typedef struct reasoning_syntax {
    const char *clue;            /* in the template's source */
    const char *opener, *closer; /* as we write them, and as we look for them in a prompt */
    const char *open;
    const char *framing;       /* markup around the answer, which is dropped */
    const char *resumer;       /* what must follow the closer, if anything */
    const char *answer_opener; /* what must stand before the answer, if anything */
} reasoning_syntax;

/* The lists end with a zeroed row. Where two rows would fit, the first is meant. */
extern const call_syntax call_syntaxes[];
extern const reasoning_syntax reasoning_syntaxes[];

/* For models that know no syntax of their own. */
extern const call_syntax generic_call_syntax;
extern const reasoning_syntax generic_reasoning_syntax;

/* Whether a token's spelling is part of some marker. Either syntax may be NULL. */
bool syntax_mentions(const call_syntax *calls, const reasoning_syntax *reasoning, slice spelling);
