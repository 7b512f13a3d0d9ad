/* The states of a grammar, made as they are reached.
 *
 * A state is the set of Earley items that wait for a byte. Instead of a position in the text, an
 * item's origin is a frame: the set of calls that were waiting there. Equal sets are stored once,
 * so states recur, and their transitions can be kept in a table. Left recursion and ambiguity
 * cost what they cost an Earley parser, and a position is one number. */
#pragma once

#include "chat/grammar/automaton.h"

enum { STATE_UNKNOWN, STATE_DEAD };

typedef struct grammar_item {
    uint32_t node;
    uint32_t count;       /* of a repetition so far */
    uint32_t rule, frame; /* the call that this is inside */
} grammar_item;

/* A state or a frame. */
typedef struct item_set {
    uint32_t first, count; /* in `items` */
    uint32_t row;          /* of a state's transitions; row 0 is all unknown */
    uint32_t hash;
} item_set;

typedef ARRAY(grammar_item) item_list;

typedef struct visit_slot {
    uint32_t round, index;
} visit_slot;

typedef struct state_space {
    const grammar *rules;
    ARRAY(item_set) sets;
    item_list items;
    uint32_t *set_slots; /* a hash table of `sets` */
    size_t set_slot_count;
    ARRAY(uint32_t) rows; /* 256 states each */

    /* For working out one state. */
    item_list reached, selected;
    visit_slot *visits; /* a hash table of `reached` */
    size_t visit_count;
    uint32_t round;

    int64_t work_left;
    stoker_status status; /* after a failure, new transitions all lead to STATE_DEAD */
} state_space;

/* Starts a zeroed space, and returns its first state. */
uint32_t states_start(state_space *self, const grammar *rules);
void states_free(state_space *self);

/* Grants the work that one call of the matcher may do. */
void states_renew_work(state_space *self);

/* With `only_literals`, classes of characters do not match, and nothing is kept. */
uint32_t states_compute_step(state_space *self, uint32_t state, uint8_t byte, bool only_literals);

static inline uint32_t states_step(state_space *self, uint32_t state, uint8_t byte) {
    const uint32_t known = self->rows.items[self->sets.items[state].row * 256 + byte];
    return known != STATE_UNKNOWN ? known : states_compute_step(self, state, byte, false);
}

/* The return from the root sorts first. */
static inline bool states_can_end(const state_space *self, uint32_t state) {
    const item_set *set = &self->sets.items[state];
    return set->count > 0 && self->items.items[set->first].node == RETURN_NODE;
}
