/* Splits a reply into reasoning, text and tool calls as its bytes arrive. Arguments come out as
 * JSON, whatever the model's notation. How the input is cut changes only how the pieces are cut.
 *
 * It also says where a call leaves the syntax or the tool's parameters, and it is cheap to copy. So
 * the guide finds out whether a token may come next by feeding it to a copy. */
#pragma once

#include "chat/literal.h"
#include "chat/syntax.h"
#include "chat/tools.h"

typedef enum piece_kind {
    PIECE_TEXT,
    PIECE_REASONING, /* an empty one opens the block */
    PIECE_ASIDE,     /* the reasoning that comes next begins like a call */
    PIECE_CALL,      /* the text is the name, and the schema the tool's parameters */
    PIECE_ARGUMENTS, /* JSON between the values */
    PIECE_VALUE_BEGIN,
    PIECE_VALUE, /* JSON */
    PIECE_VALUE_END,
    PIECE_CALL_END,
    PIECE_FAULT,    /* the reply broke a rule; the parser goes on as well as it can */
    PIECE_DEAD_END, /* what is held back can only become markup that would break one */
} piece_kind;

typedef struct piece {
    piece_kind kind;
    slice text;
    const json *schema; /* of the call or the value that begins; may be NULL */
    bool repeated;      /* it belongs to a key that the call has had already */
} piece;

typedef struct piece_sink {
    void (*take)(void *user, const piece *next);
    void *user;
} piece_sink;

typedef enum parser_state {
    PARSER_TEXT,
    PARSER_REASONING,
    PARSER_KEY,
    PARSER_VALUE_START,
    PARSER_VALUE_BARE,
    PARSER_VALUE_UNSURE, /* a tagged value that is a string unless all of it is a literal */
    PARSER_VALUE_LITERAL,
    PARSER_VALUE_CLOSE,
    PARSER_CALL_CLOSE,
} parser_state;

/* Zeroed, everything is text. */
typedef struct parser_setup {
    const call_syntax *calls;
    const json *tools; /* tool_set.callable; NULL if no call is looked for */
    const reasoning_syntax *reasoning;
    bool in_reasoning;  /* the prompt has opened the block */
    bool behind_marker; /* it has closed one, so white space comes before the answer */
    bool in_answer;     /* it ends in the middle of the answer */
    bool constrained;   /* the answer follows a grammar, so it holds no markers */
    bool exact_spaces;  /* that grammar may start with a space */
    bool bans_calls, bans_reasoning;
    bool compact; /* values come without white space */
} parser_setup;

typedef struct parser {
    parser_setup setup;
    parser_state state;
    bool fresh;          /* no text has come since the start or the last marker */
    unsigned spaces_due; /* bytes of white space that may still be dropped behind a marker */

    const json *parameters, *schema; /* of the call and the value in progress */
    unsigned types;
    bool shielded, repeated, has_repeated;
    literal value;
    size_t scanned; /* bytes of an unsure value that `value` has seen */

    buffer held; /* input that cannot be decided yet */
    buffer keys; /* of this call so far, each with a NUL */
    buffer scratch;
} parser;

parser parser_start(const parser_setup *setup);
void parser_free(parser *self);
/* `target` is zeroed, or a parser whose memory is used again. */
void parser_copy(parser *target, const parser *source);
bool parser_failed(const parser *self);

/* `final` says that nothing follows. A call that is cut short stays as it is, without an end. */
void parser_feed(parser *self, slice bytes, bool final, piece_sink sink);

/* Whether a turn that ended now would leave a call unfinished. */
bool parser_in_call(const parser *self);
/* Held bytes that will either end the open string value or turn out to be part of it. */
slice parser_undecided_string(const parser *self);
