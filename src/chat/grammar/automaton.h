/* A compiled grammar: a graph of nodes over bytes, in which a rule is the node that starts it. */
#pragma once

#include "chat/grammar/charset.h"
#include "chat/grammar/grammar.h"

typedef enum grammar_op {
    GRAMMAR_RETURN, /* ends the rule; only node 0 */
    GRAMMAR_FAIL,
    GRAMMAR_JUMP,   /* to `next` */
    GRAMMAR_FORK,   /* to `next` and to `other` */
    GRAMMAR_BYTE,   /* one of `least` to `most`, then `next` */
    GRAMMAR_CALL,   /* the rule `other`, then `next` */
    GRAMMAR_REPEAT, /* the rule `other`, `least` to `most` times, then `next` */
} grammar_op;

enum { RETURN_NODE };

typedef struct grammar_node {
    uint8_t op;
    bool is_literal;
    bool is_nullable;   /* the rule can end from here without another byte */
    bool is_productive; /* the rule can end from here at all */
    uint32_t next, other, least, most;
} grammar_node;

struct grammar {
    ARRAY(grammar_node) nodes;
    uint32_t root;
};
