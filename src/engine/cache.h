/* What every page and state holds: pure bookkeeping, with no model and no thread.
 *
 * Pages form a prefix tree, and a sequence is a path in it from its first token on, so whatever has
 * been computed can be found at once, even while its sequence still runs. Recurrent state and
 * windows cannot rewind; for those models a snapshot makes one position a place to resume from. */
#pragma once

#include "backend/backend.h"

typedef struct cache cache;

typedef struct cache_shape {
    int pages;        /* the size of the tree, whether or not the model has a full pool */
    int window;       /* 0 for none */
    int window_pages; /* enough for every open sequence; snapshots use the rest */
    int states;       /* 0 for none, or else more than the sequences open at once */
    int snapshots;    /* 0 if the model can resume anywhere */
} cache_shape;

/* How the cache moves what it accounts for. */
typedef struct cache_mover {
    void *self;
    void (*copy_page)(void *self, page_pool pool, int from, int to);
    void (*copy_state)(void *self, int from, int to);
    void (*wipe)(void *self, slot_kind kind, int slot);
} cache_mover;

typedef struct cache_usage {
    int pages, active_pages; /* active ones belong to an open sequence */
    int window_pages, states, snapshots;
} cache_usage;

enum { MAX_MARKS = 8 };

/* A position that deserves a snapshot. */
typedef struct mark {
    int position;
    bool shared; /* two different prompts were seen to part here */
} mark;

typedef struct sequence {
    /* Set by the owner. */
    const char *scope;
    bool transient;             /* nobody else finds its work, and none of it is kept */
    bool restoring;             /* its owner fills its pages, and only its end is a valid place */
    int32_t *pages[POOL_COUNT]; /* each with room for the whole context */
    /* The rest is the cache's. */
    mark marks[MAX_MARKS];
    int mark_count;
    uint64_t id;
    int position; /* tokens computed */
    int page_count, first_window_page;
    int state, saved_state; /* -1 for none */
} sequence;

/* Valid until the cache next changes. */
typedef struct cache_match {
    int position;     /* the deepest point from which every layer can resume */
    int common;       /* tokens that some earlier sequence had too; at least `position` */
    int active_pages; /* whole pages before `position` that are active already */
    struct cache_page *page;
    struct snapshot *snapshot;
} cache_match;

stoker_status cache_create(const cache_shape *shape, cache_mover mover, cache **created,
                           stoker_error *error);
void cache_free(cache *self);
/* Forgets everything. No sequence may be open. */
void cache_clear(cache *self);
cache_usage cache_get_usage(const cache *self);
/* Pages that are free or can be evicted. */
int cache_spare_pages(const cache *self);

cache_match cache_find(cache *self, const char *scope, const int32_t *tokens, int count);
/* The slot of a match's state, or of its page number `index`. */
int cache_match_slot(const cache *self, const cache_match *match, slot_kind kind, int index);
/* The index of the first page that a row at `position` reads or writes in a window. */
int cache_window_start(const cache *self, int position);

/* Marks beyond MAX_MARKS are dropped. */
void sequence_mark(sequence *owner, int position, bool shared);

/* Starts a sequence at a match. Its marks tell which earlier snapshots still matter. Returns false
 * if there is no room, and leaves it closed. */
bool cache_open(cache *self, sequence *owner, const cache_match *match);
/* The most rows that the next step may have without passing a mark that needs the state. */
int cache_step_limit(const cache *self, const sequence *owner);
/* Provides pages for the next `rows` positions, evicting if it must. False if there is no room. */
bool cache_reserve(cache *self, sequence *owner, int rows);
/* Call it before a step whose last rows may be rejected. False if there is no room. */
bool cache_save_state(cache *self, sequence *owner);
/* Records that the first `kept` of a step's `rows` stand. `tokens` starts at position 0. Recurrent
 * state cannot stop halfway, so there the position stays unless all of them stand. */
void cache_commit(cache *self, sequence *owner, const int32_t *tokens, int rows, int kept);
/* `intact` is false after a failed step, which leaves the state unknown. */
void cache_close(cache *self, sequence *owner, bool intact);
/* Closes a sequence that may have left numbers behind that are not finite. What no other open
 * sequence shares with it goes, and every free slot is wiped. */
void cache_close_spoilt(cache *self, sequence *owner);

static inline int common_prefix(const int32_t *a, const int32_t *b, int limit) {
    int count = 0;
    while (count + PAGE_TOKENS <= limit &&
           memcmp(a + count, b + count, PAGE_TOKENS * sizeof *a) == 0)
        count += PAGE_TOKENS;
    while (count < limit && a[count] == b[count])
        count++;
    return count;
}
