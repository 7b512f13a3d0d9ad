/* Several devices as one. The parts of a cut graph run on a device each, and one more device may
 * read the prompts. All of them use the engine's page and state numbers, so the engine sees no
 * difference. */
#pragma once

#include "backend/backend.h"
#include "graph/cut.h"

typedef struct joint_member {
    device target;
    const graph *model;
    backend_options options;     /* but for the limits, which follow from the joint ones */
    backend_footprint footprint; /* from the latest `check` */
} joint_member;

/* The `context` of a device of joint_backend. A zeroed layout can be freed. */
typedef struct joint_layout {
    arena memory;
    graph_cut cut;
    joint_member *members; /* one for each part, and then `prefill` */
    int member_count;
    joint_member *prefill; /* has the whole graph; may be NULL */
    char key_types[32], value_types[32];
} joint_layout;

extern const backend joint_backend;

void joint_layout_free(joint_layout *self);

/* Whether pieces of a long step pass through the parts one behind the other. */
static inline bool joint_pipelines(const joint_layout *self) {
    return self->cut.part_count > 1 && self->cut.stage_count == self->cut.part_count;
}

/* Parts of the same shape must not share what a back end caches on disk. */
static inline uint64_t part_fingerprint(uint64_t whole, const graph *part) {
    const uint64_t own = (uint64_t)part->nodes.items[0].layer << 32 | part->nodes.count << 1;
    return whole && part->relay_width ? whole ^ own : whole;
}

/* Appends to a string in `size` bytes, as far as there is room. */
void joint_list_add(char *list, size_t size, const char *separator, const char *item);

/* Adds one member's costs to those of others, which start as {.commits_lazily = true}. */
void footprint_add(backend_footprint *total, const backend_footprint *own);
