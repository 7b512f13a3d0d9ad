/* A template as tokens and as a tree. */
#pragma once

#include "text/jinja.h"
#include "text/jinja/builtins.h"

typedef enum lexeme_kind {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_OUTPUT_BEGIN,
    LEXEME_TAG_BEGIN,
    LEXEME_CLOSE, /* of either */
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_CONSTANT,
} lexeme_kind;

typedef struct lexeme {
    lexeme_kind kind;
    int line;
    slice text;
    value constant;
    struct lexeme *next; /* the end points to itself */
} lexeme;

const lexeme *jinja_lex(context *cx, slice source);

typedef enum node_kind {
    NODE_CONSTANT,    /* constant */
    NODE_VARIABLE,    /* name */
    NODE_LIST,        /* [items] */
    NODE_TUPLE,       /* (items) */
    NODE_DICT,        /* {items}, keys and values in turn */
    NODE_ATTRIBUTE,   /* left.constant */
    NODE_ITEM,        /* left[right] */
    NODE_SLICE,       /* left[items], always three */
    NODE_CALL,        /* left(items) */
    NODE_KEYWORD,     /* constant=left, among arguments */
    NODE_FILTER,      /* left | builtin(items), or a test */
    NODE_NOT,         /* not left */
    NODE_AND,         /* left and right */
    NODE_OR,          /* left or right */
    NODE_OPERATION,   /* left operation right */
    NODE_COMPARISON,  /* left items, each of them `operation right` */
    NODE_CONDITIONAL, /* left if condition else right */
    NODE_CAPTURE,     /* the output of items, through the list of filters `left` */

    NODE_OUTPUT, /* {{ left }} */
    NODE_IF,     /* if condition: items, else: otherwise */
    NODE_FOR,    /* for left in right if condition: items, else: otherwise */
    NODE_SET,    /* set left = right */
    NODE_MACRO,  /* macro name(left): items; a parameter is a variable with the default `right` */
    NODE_SCOPE,  /* items, in a scope of their own */
    NODE_BREAK,
    NODE_CONTINUE,
} node_kind;

typedef struct node {
    node_kind kind;
    int line;
    uint32_t name; /* an index into the template's names */
    operator_kind operation;
    value constant; /* also the spelling of a name */
    const builtin *builtin;
    struct node *left, *right, *condition, *items, *otherwise;
    struct node *next; /* in a list */
} node;

enum { NAME_LOOP }; /* the index of "loop" */

struct jinja_template {
    arena memory;
    const node *body;
    const collection *names;
};

void jinja_parse(context *cx, const lexeme *first, jinja_template *compiled);

/* `variables` has the first value of each of the template's names. Returns the output. */
value jinja_run(context *cx, const jinja_template *compiled, value *variables);
