/* Works out the state that follows a byte. */
#include "chat/grammar/states.h"

#include "base/random.h"

#include <stdlib.h>

enum {
    MAX_REACHED = 1 << 18,     /* items in one step */
    MAX_STORED = 1 << 22,      /* items in all sets */
    MAX_WORK = 1 << 23,        /* items looked at in one call */
    MAX_ROWS = 1 << 13,        /* then the table starts over */
    FRAME_ROOT = STATE_DEAD,   /* nothing called the root */
    FRAME_HERE = STATE_UNKNOWN /* the calls of this very set */
};

static bool fail(state_space *self, stoker_status status) {
    if (self->status == STOKER_OK)
        self->status = status;
    return false;
}

static bool spend(state_space *self, size_t work) {
    return (self->work_left -= (int64_t)work) >= 0 || fail(self, STOKER_INVALID);
}

void states_renew_work(state_space *self) {
    self->work_left = MAX_WORK;
}

static uint64_t hash_item(grammar_item item, uint64_t seed) {
    seed ^= (uint64_t)item.node << 32 | item.count;
    seed = random_next(&seed) ^ ((uint64_t)item.rule << 32 | item.frame);
    return random_next(&seed);
}

static visit_slot *find_visit(const state_space *self, grammar_item item) {
    for (size_t i = hash_item(item, 0);; i++) {
        visit_slot *slot = &self->visits[i & (self->visit_count - 1)];
        if (slot->round != self->round ||
            memcmp(&self->reached.items[slot->index], &item, sizeof(item)) == 0)
            return slot;
    }
}

static bool grow_visits(state_space *self) {
    if (self->reached.count >= MAX_REACHED)
        return fail(self, STOKER_INVALID);
    const size_t count = MAX(2 * self->visit_count, 128);
    visit_slot *visits = calloc(count, sizeof(*visits));
    if (!visits || !ARRAY_RESERVE(&self->reached, count / 2)) {
        free(visits);
        return fail(self, STOKER_NO_MEMORY);
    }
    free(self->visits);
    self->visits = visits;
    self->visit_count = count;
    for (uint32_t i = 0; i < self->reached.count; i++)
        *find_visit(self, self->reached.items[i]) = (visit_slot){self->round, i};
    return true;
}

/* Leaves out what can never end, so that every text that is allowed can be completed. */
static void reach(state_space *self, uint32_t node, uint32_t count, grammar_item inside) {
    if (!self->rules->nodes.items[node].is_productive || !spend(self, 1) ||
        (2 * self->reached.count == self->visit_count && !grow_visits(self)))
        return;
    const grammar_item item = {node, count, inside.rule, inside.frame};
    visit_slot *slot = find_visit(self, item);
    if (slot->round != self->round) {
        *slot = (visit_slot){self->round, (uint32_t)self->reached.count};
        self->reached.items[self->reached.count++] = item;
    }
}

/* A call in last place is a jump, so that right recursion does not pile up frames. */
static bool is_waiting(const grammar_node *node, uint32_t count) {
    return node->op == GRAMMAR_REPEAT ? count < node->most
                                      : node->op == GRAMMAR_CALL && node->next != RETURN_NODE;
}

static void resume_callers(state_space *self, grammar_item done) {
    const item_set frame = self->sets.items[done.frame];
    spend(self, frame.count / 4);
    for (uint32_t i = 0; i < frame.count; i++) {
        grammar_item caller = self->items.items[frame.first + i];
        const grammar_node *node = &self->rules->nodes.items[caller.node];
        if (node->other != done.rule)
            continue;
        if (caller.frame == FRAME_HERE)
            caller.frame = done.frame;
        if (node->op == GRAMMAR_CALL)
            reach(self, node->next, 0, caller);
        else
            reach(self, caller.node,
                  MIN(caller.count + 1, node->most == UNBOUNDED ? node->least : node->most),
                  caller);
    }
}

/* A rule that can be empty is also stepped over when it is called, so a return to FRAME_HERE has
 * nothing left to do. */
static void expand(state_space *self, grammar_item item) {
    const grammar_node *nodes = self->rules->nodes.items, *node = &nodes[item.node];
    if (is_waiting(node, item.count))
        reach(self, node->other, 0, (grammar_item){.rule = node->other, .frame = FRAME_HERE});
    else if (node->op == GRAMMAR_FORK || node->op == GRAMMAR_CALL)
        reach(self, node->other, 0, item);

    if (node->op == GRAMMAR_RETURN)
        resume_callers(self, item);
    else if (node->op != GRAMMAR_BYTE &&
             (node->op == GRAMMAR_FORK || nodes[node->other].is_nullable ||
              (node->op == GRAMMAR_REPEAT && item.count >= node->least)))
        reach(self, node->next, 0, item);
}

static int compare_items(const void *left, const void *right) {
    const grammar_item *a = left, *b = right;
    return a->node != b->node ? (a->node > b->node) - (a->node < b->node)
                              : memcmp(a, b, sizeof(*a));
}

static bool grow_set_slots(state_space *self) {
    const size_t count = MAX(2 * self->set_slot_count, 64);
    uint32_t *slots = calloc(count, sizeof(*slots));
    if (!slots)
        return fail(self, STOKER_NO_MEMORY);
    for (uint32_t id = STATE_DEAD + 1; id < self->sets.count; id++) {
        size_t i = self->sets.items[id].hash;
        while (slots[i & (count - 1)])
            i++;
        slots[i & (count - 1)] = id;
    }
    free(self->set_slots);
    self->set_slots = slots;
    self->set_slot_count = count;
    return true;
}

/* The number of the set that holds the selected items. */
static uint32_t intern_selected(state_space *self) {
    grammar_item *items = self->selected.items;
    if (self->selected.count == 0 || !spend(self, 4 * self->selected.count) ||
        (2 * self->sets.count >= self->set_slot_count && !grow_set_slots(self)))
        return STATE_DEAD;
    qsort(items, self->selected.count, sizeof(*items), compare_items);
    item_set added = {(uint32_t)self->items.count};
    for (size_t i = 0; i < self->selected.count; i++) {
        if (i == 0 || compare_items(&items[i], &items[added.count - 1]) != 0) {
            items[added.count++] = items[i];
            added.hash = (uint32_t)hash_item(items[i], added.hash);
        }
    }
    const size_t size = added.count * sizeof(*items), mask = self->set_slot_count - 1;
    size_t at = added.hash & mask;
    for (; self->set_slots[at]; at = (at + 1) & mask) {
        const item_set *set = &self->sets.items[self->set_slots[at]];
        if (set->hash == added.hash && set->count == added.count &&
            memcmp(&self->items.items[set->first], items, size) == 0)
            return self->set_slots[at];
    }
    if (self->items.count + added.count > MAX_STORED)
        fail(self, STOKER_INVALID);
    else if (!ARRAY_RESERVE(&self->items, self->items.count + added.count) ||
             !ARRAY_PUSH(&self->sets, added))
        fail(self, STOKER_NO_MEMORY);
    if (self->status != STOKER_OK)
        return STATE_DEAD;
    memcpy(&self->items.items[added.first], items, size);
    self->items.count += added.count;
    return self->set_slots[at] = (uint32_t)self->sets.count - 1;
}

static void begin_state(state_space *self) {
    self->reached.count = 0;
    self->round++;
}

static uint32_t finish_state(state_space *self) {
    const grammar_node *nodes = self->rules->nodes.items;
    for (size_t i = 0; i < self->reached.count && self->status == STOKER_OK; i++)
        expand(self, self->reached.items[i]);
    if (!ARRAY_RESERVE(&self->selected, self->reached.count + 1))
        fail(self, STOKER_NO_MEMORY);
    if (self->status != STOKER_OK)
        return STATE_DEAD;

    item_list *selected = &self->selected;
    selected->count = 0;
    for (size_t i = 0; i < self->reached.count; i++) {
        const grammar_item item = self->reached.items[i];
        if (is_waiting(&nodes[item.node], item.count))
            selected->items[selected->count++] = item;
    }
    const uint32_t frame = intern_selected(self);

    selected->count = 0;
    for (size_t i = 0; i < self->reached.count; i++) {
        grammar_item item = self->reached.items[i];
        if (nodes[item.node].op != GRAMMAR_BYTE &&
            (item.node != RETURN_NODE || item.frame != FRAME_ROOT))
            continue;
        item.frame = item.frame == FRAME_HERE ? frame : item.frame;
        selected->items[selected->count++] = item;
    }
    return self->status == STOKER_OK ? intern_selected(self) : STATE_DEAD;
}

static uint32_t *add_row(state_space *self) {
    if (self->rows.count == MAX_ROWS * 256) {
        for (size_t i = 0; i < self->sets.count; i++)
            self->sets.items[i].row = 0;
        self->rows.count = 256;
    }
    if (!ARRAY_RESERVE(&self->rows, self->rows.count + 256)) {
        fail(self, STOKER_NO_MEMORY);
        return NULL;
    }
    self->rows.count += 256;
    return memset(&self->rows.items[self->rows.count - 256], 0, 256 * sizeof(uint32_t));
}

uint32_t states_compute_step(state_space *self, uint32_t state, uint8_t byte, bool only_literals) {
    const item_set set = self->sets.items[state];
    if (self->status != STOKER_OK || !spend(self, 1 + set.count / 4))
        return STATE_DEAD;
    /* The bytes around `byte` that the same items match have the same result. */
    uint32_t low = 0, high = 255;
    begin_state(self);
    for (uint32_t i = 0; i < set.count; i++) {
        const grammar_item item = self->items.items[set.first + i];
        const grammar_node *node = &self->rules->nodes.items[item.node];
        if (node->op != GRAMMAR_BYTE || (only_literals && !node->is_literal))
            continue;
        if (byte < node->least) {
            high = MIN(high, node->least - 1);
        } else if (byte > node->most) {
            low = MAX(low, node->most + 1);
        } else {
            low = MAX(low, node->least);
            high = MIN(high, node->most);
            reach(self, node->next, 0, item);
        }
    }
    const uint32_t next = finish_state(self);
    if (only_literals)
        return next;
    if (!set.row) {
        if (!add_row(self))
            return STATE_DEAD;
        self->sets.items[state].row = (uint32_t)(self->rows.count / 256 - 1);
    }
    for (uint32_t i = low; i <= high; i++)
        self->rows.items[self->sets.items[state].row * 256 + i] = next;
    return next;
}

uint32_t states_start(state_space *self, const grammar *rules) {
    self->rules = rules;
    if (!ARRAY_PUSH(&self->sets, (item_set){0}) || !ARRAY_PUSH(&self->sets, (item_set){0}) ||
        !add_row(self)) {
        fail(self, STOKER_NO_MEMORY);
        return STATE_DEAD;
    }
    states_renew_work(self);
    begin_state(self);
    reach(self, rules->root, 0, (grammar_item){.frame = FRAME_ROOT});
    return finish_state(self);
}

void states_free(state_space *self) {
    free(self->sets.items);
    free(self->items.items);
    free(self->set_slots);
    free(self->rows.items);
    free(self->reached.items);
    free(self->selected.items);
    free(self->visits);
}
