/* Aho and Corasick's automaton. */
#include "chat/stops.h"

/* Each byte takes 24 in every reply that runs or waits. */
enum { MAX_STOP_BYTES = 64 << 10 };

/* Node 0 is the root, so 0 also stands for no child. */
typedef struct stop_node {
    uint32_t child, sibling;
    uint32_t fallback; /* the longest proper suffix that is a node */
    uint32_t depth, match;
    char byte;
} stop_node;

struct stop_set {
    stop_node *nodes;
    uint32_t count;
};

static uint32_t find_child(const stop_node *nodes, uint32_t parent, char byte) {
    uint32_t child = nodes[parent].child;
    while (child && nodes[child].byte != byte)
        child = nodes[child].sibling;
    return child;
}

static uint32_t advance(const stop_node *nodes, uint32_t from, char byte) {
    for (;; from = nodes[from].fallback) {
        const uint32_t child = find_child(nodes, from, byte);
        if (child || from == 0)
            return child;
    }
}

static void insert(stop_set *self, slice stop) {
    stop_node *nodes = self->nodes;
    uint32_t at = 0;
    for (size_t i = 0; i < stop.size; i++) {
        uint32_t child = find_child(nodes, at, stop.data[i]);
        if (!child) {
            child = self->count++;
            nodes[child] = (stop_node){
                .sibling = nodes[at].child, .depth = (uint32_t)i + 1, .byte = stop.data[i]};
            nodes[at].child = child;
        }
        at = child;
    }
    nodes[at].match = nodes[at].depth;
}

/* Breadth first, since a fallback is shallower than its node. `queue` starts zeroed. */
static void link_fallbacks(stop_node *nodes, uint32_t *queue) {
    for (size_t head = 0, tail = 1; head < tail; head++) {
        const uint32_t parent = queue[head];
        for (uint32_t child = nodes[parent].child; child; child = nodes[child].sibling) {
            stop_node *node = &nodes[child];
            node->fallback = parent ? advance(nodes, nodes[parent].fallback, node->byte) : 0;
            node->match = MAX(node->match, nodes[node->fallback].match);
            queue[tail++] = child;
        }
    }
}

stoker_status stop_set_create(arena *memory, const slice *stops, size_t count,
                              const stop_set **created, stoker_error *error) {
    *created = NULL;
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        if (ADD_OVERFLOWS(total, stops[i].size, &total) || total > MAX_STOP_BYTES)
            return FAIL(error, STOKER_INVALID, "the stop strings hold more than %d bytes",
                        MAX_STOP_BYTES);
        if (utf8_valid_size(stops[i]) != stops[i].size)
            return FAIL(error, STOKER_INVALID, "a stop string is not valid UTF-8");
    }
    if (total == 0)
        return STOKER_OK;
    stop_set *self = ARENA_NEW(memory, stop_set, 1);
    stop_node *nodes = ARENA_NEW(memory, stop_node, total + 1);
    uint32_t *queue = ARENA_NEW(memory, uint32_t, total + 1);
    if (!self || !nodes || !queue)
        return FAIL_MEMORY(error);
    *self = (stop_set){nodes, 1};
    for (size_t i = 0; i < count; i++)
        insert(self, stops[i]);
    link_fallbacks(nodes, queue);
    *created = self;
    return STOKER_OK;
}

size_t stop_set_step(const stop_set *self, uint32_t *position, char byte) {
    *position = advance(self->nodes, *position, byte);
    return self->nodes[*position].match;
}

bool stop_set_has(const stop_set *self, slice text) {
    uint32_t position = 0;
    size_t found = 0;
    for (size_t i = 0; i < text.size; i++)
        found = stop_set_step(self, &position, text.data[i]);
    return found > 0 && found == text.size;
}

size_t stop_set_pending(const stop_set *self, uint32_t position) {
    return self->nodes[position].depth;
}
