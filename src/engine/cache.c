/* The prefix tree, its snapshots, and eviction. */
#include "engine/cache.h"

#include "engine/slots.h"

#include <limits.h>
#include <string.h>

/* Superseded snapshots only serve edits of earlier turns, and each can be 150 MB. */
enum { MAX_SUPERSEDED = 4 };

/* Its place in `cache.pages` is its number in the full pool. Only whole pages have children.
 * Siblings may start with the same tokens, since a fork inside a page copies it. */
typedef struct cache_page {
    struct cache_page *parent, *child, *sibling; /* a free page has no parent */
    char *scope;                                 /* of a first page */
    uint64_t last_used;
    int start, count; /* the positions that it holds */
    int users;        /* open sequences */
    int window_page;  /* its number in the window pool, or -1 */
    int window_users; /* open sequences and snapshots whose window it is in */
    bool hidden;
    int32_t tokens[PAGE_TOKENS];
} cache_page;

typedef struct snapshot {
    cache_page *page; /* holds the token before `position`; NULL if the snapshot is free */
    int position;
    int state; /* -1 for none */
    uint64_t last_used;
    bool shared;     /* as in its mark */
    bool superseded; /* its conversation has moved on, and is not expected to come back to it */
} snapshot;

struct cache {
    cache_shape shape;
    cache_mover mover;
    cache_page root, *pages;
    snapshot *snapshots;
    slots page_slots, window_slots, state_slots;
    int active_pages;
    uint64_t clock; /* orders uses, and numbers sequences */
};

static int page_number(const cache *self, const cache_page *page) {
    return (int)(page - self->pages);
}

static cache_page *page_at(const cache *self, const sequence *owner, int index) {
    return &self->pages[owner->pages[POOL_FULL][index]];
}

/* ---- Windows ---- */

int cache_window_start(const cache *self, int position) {
    return MAX(position - self->shape.window + 1, 0) / PAGE_TOKENS;
}

static bool in_window(const cache *self, const cache_page *page, int position) {
    return self->shape.window && page != &self->root &&
           page->start / PAGE_TOKENS >= cache_window_start(self, position);
}

static bool window_survives(const cache *self, const cache_page *last, int position) {
    for (const cache_page *page = last; in_window(self, page, position); page = page->parent)
        if (page->window_page < 0)
            return false;
    return true;
}

static void hold_window(const cache *self, cache_page *last, int position) {
    for (cache_page *page = last; in_window(self, page, position); page = page->parent)
        page->window_users++;
}

static void release_window_page(cache *self, cache_page *page) {
    if (--page->window_users == 0) {
        slots_release(&self->window_slots, page->window_page);
        page->window_page = -1;
    }
}

static void release_window(cache *self, cache_page *last, int position) {
    for (cache_page *page = last; in_window(self, page, position); page = page->parent)
        release_window_page(self, page);
}

/* ---- Snapshots ---- */

static void drop_snapshot(cache *self, snapshot *dropped) {
    release_window(self, dropped->page, dropped->position);
    if (dropped->state >= 0)
        slots_release(&self->state_slots, dropped->state);
    dropped->page = NULL;
}

static bool matters_less(const snapshot *a, const snapshot *b) {
    return a->superseded != b->superseded ? a->superseded : a->last_used < b->last_used;
}

static bool evict_snapshot(cache *self, const snapshot *spared) {
    snapshot *victim = NULL;
    for (snapshot *each = self->snapshots; each < self->snapshots + self->shape.snapshots; each++)
        if (each->page && each != spared && (!victim || matters_less(each, victim)))
            victim = each;
    if (victim)
        drop_snapshot(self, victim);
    return victim != NULL;
}

/* From a pool that snapshots hold part of. Returns -1 if sequences hold all of it. */
static int take_slot(cache *self, slots *pool, const snapshot *spared) {
    while (slots_full(pool))
        if (!evict_snapshot(self, spared))
            return -1;
    return slots_take(pool);
}

static snapshot *snapshot_on(const cache *self, const cache_page *page, int position) {
    for (snapshot *each = self->snapshots; each < self->snapshots + self->shape.snapshots; each++)
        if (each->page == page && (!page || each->position == position))
            return each;
    return NULL;
}

static void refresh_snapshot(cache *self, snapshot *used) {
    used->last_used = used->page->last_used = ++self->clock;
    used->superseded = false;
}

/* A sequence that is closing gives its state away, which spares a copy. */
static void take_snapshot(cache *self, sequence *owner, mark at, bool closing) {
    if (!self->shape.snapshots || owner->transient || at.position == 0)
        return;
    cache_page *page = page_at(self, owner, (at.position - 1) / PAGE_TOKENS);
    snapshot *taken = snapshot_on(self, page, at.position);
    if (!taken) {
        int state = owner->state;
        if (closing) {
            owner->state = -1;
        } else if (self->shape.states) {
            state = take_slot(self, &self->state_slots, NULL);
            if (state < 0)
                return;
            self->mover.copy_state(self->mover.self, owner->state, state);
        }
        while (!(taken = snapshot_on(self, NULL, 0)))
            evict_snapshot(self, NULL);
        *taken = (snapshot){page, at.position, state};
        hold_window(self, page, at.position);
    }
    taken->shared |= at.shared;
    refresh_snapshot(self, taken);
}

static bool is_marked(const sequence *owner, int position) {
    for (int i = 0; i < owner->mark_count; i++)
        if (owner->marks[i].position == position)
            return true;
    return false;
}

/* Of the snapshots that lie behind a sequence, those at its marks stay fresh however long a tool
 * loop runs. The others go first, so that a side request takes none that matters. */
static void review_snapshots(cache *self, const sequence *owner) {
    int superseded = 0;
    for (snapshot *each = self->snapshots; each < self->snapshots + self->shape.snapshots; each++) {
        if (!each->page)
            continue;
        if (each->position <= owner->position) {
            const cache_page *own = page_at(self, owner, each->page->start / PAGE_TOKENS);
            const int inside = each->position - own->start;
            if (own->parent == each->page->parent &&
                common_prefix(own->tokens, each->page->tokens, inside) == inside) {
                if (is_marked(owner, each->position) ||
                    (each->shared && each->position == owner->position))
                    refresh_snapshot(self, each);
                else
                    each->superseded = !each->shared;
            }
        }
        superseded += each->superseded;
    }
    for (; superseded > MAX_SUPERSEDED; superseded--)
        evict_snapshot(self, NULL);
}

/* ---- Pages ---- */

static bool visible(const cache_page *page, const char *scope) {
    return !page->hidden && (page->start > 0 || strcmp(page->scope, scope) == 0);
}

/* A snapshot outlives its page if a fork of that page has the same tokens up to it. */
static void rehome_snapshot(cache *self, snapshot *moved) {
    cache_page *old = moved->page;
    const int inside = moved->position - old->start;
    for (cache_page *fork = old->parent->child; fork; fork = fork->sibling) {
        if (fork != old && visible(fork, old->scope) && fork->count >= inside &&
            common_prefix(fork->tokens, old->tokens, inside) == inside &&
            window_survives(self, fork, moved->position)) {
            hold_window(self, fork, moved->position);
            release_window(self, old, moved->position);
            moved->page = fork;
            return;
        }
    }
    drop_snapshot(self, moved);
}

/* `page` has neither children nor users. */
static void remove_page(cache *self, cache_page *page) {
    for (snapshot *each = self->snapshots; each < self->snapshots + self->shape.snapshots; each++)
        if (each->page == page)
            rehome_snapshot(self, each);
    cache_page **link = &page->parent->child;
    while (*link != page)
        link = &(*link)->sibling;
    *link = page->sibling;
    free(page->scope);
    page->scope = NULL;
    page->parent = NULL;
    slots_release(&self->page_slots, page_number(self, page));
}

/* Removes the descendants of `top`, none of which has users. */
static void remove_below(cache *self, cache_page *top) {
    for (cache_page *page = top; page != top || top->child;) {
        cache_page *next = page->child ? page->child : page->parent;
        if (!page->child)
            remove_page(self, page);
        page = next;
    }
}

/* Takes the last page of the branch that was used longest ago, so a conversation shrinks from its
 * end, and only by as much as is needed. */
static bool evict_page(cache *self) {
    cache_page *victim = NULL;
    for (cache_page *page = self->pages; page < self->pages + self->page_slots.high; page++)
        if (page->parent && !page->child && !page->users &&
            (!victim || page->last_used < victim->last_used))
            victim = page;
    if (victim)
        remove_page(self, victim);
    return victim != NULL;
}

static void use_page(cache *self, cache_page *page) {
    self->active_pages += page->users++ == 0;
}

static void leave_page(cache *self, cache_page *page) {
    self->active_pages -= --page->users == 0;
    page->last_used = self->clock;
}

static bool append_page(cache *self, sequence *owner) {
    const int index = owner->page_count;
    if (slots_full(&self->page_slots) && !evict_page(self))
        return false;
    char *scope = index == 0 ? strdup(owner->scope) : NULL;
    if (index == 0 && !scope)
        return false;
    const int window_page = self->shape.window ? take_slot(self, &self->window_slots, NULL) : -1;
    if (self->shape.window && window_page < 0) {
        free(scope);
        return false;
    }
    cache_page *parent = index ? page_at(self, owner, index - 1) : &self->root;
    cache_page *page = &self->pages[slots_take(&self->page_slots)];
    *page = (cache_page){.parent = parent,
                         .sibling = parent->child,
                         .scope = scope,
                         .start = index * PAGE_TOKENS,
                         .window_page = window_page,
                         .window_users = window_page >= 0,
                         .hidden = owner->transient};
    parent->child = page;
    use_page(self, page);
    owner->pages[POOL_FULL][index] = page_number(self, page);
    owner->pages[POOL_WINDOW][index] = window_page;
    owner->page_count++;
    return true;
}

/* Lets go of a sequence's last pages. Those that nobody could use again leave the tree. */
static void shorten(cache *self, sequence *owner, int page_count) {
    while (owner->page_count > page_count) {
        const int index = --owner->page_count;
        cache_page *page = page_at(self, owner, index);
        if (owner->pages[POOL_WINDOW][index] >= 0)
            release_window_page(self, page);
        owner->pages[POOL_FULL][index] = owner->pages[POOL_WINDOW][index] = -1;
        leave_page(self, page);
        if (page->hidden || page->count == 0)
            remove_page(self, page);
    }
}

/* ---- Finding and opening ---- */

static bool can_extend(const cache_page *page, int position) {
    return position == page->start + page->count && !page->users;
}

/* Improves `best` with the deepest resumable position in `page`, up to `end`. */
static void consider(const cache *self, cache_page *page, int end, cache_match *best) {
    best->common = MAX(best->common, end);
    if (self->shape.states) {
        for (snapshot *at = self->snapshots; at < self->snapshots + self->shape.snapshots; at++)
            if (at->page == page && at->position <= end && at->position > best->position)
                *best = (cache_match){at->position, best->common, .page = page, .snapshot = at};
    } else if (end > best->position || (end == best->position && can_extend(page, end))) {
        if (window_survives(self, page, end))
            *best = (cache_match){end, best->common, .page = page};
    }
}

cache_match cache_find(cache *self, const char *scope, const int32_t *tokens, int count) {
    cache_match best = {.page = &self->root};
    for (cache_page *page = self->root.child; page;) {
        const int limit = visible(page, scope) ? MIN(page->count, count - page->start) : 0;
        const int common = common_prefix(page->tokens, tokens + page->start, limit);
        if (common > 0)
            consider(self, page, page->start + common, &best);
        if (common == PAGE_TOKENS && page->child) {
            page = page->child;
            continue;
        }
        while (!page->sibling && page->parent)
            page = page->parent;
        page = page->sibling;
    }
    for (const cache_page *page = best.page; page != &self->root; page = page->parent)
        best.active_pages += page->users && page->start + PAGE_TOKENS <= best.position;
    return best;
}

int cache_match_slot(const cache *self, const cache_match *match, slot_kind kind, int index) {
    if (kind == SLOT_STATE)
        return match->snapshot->state;
    const cache_page *page = match->page;
    while (page->start > index * PAGE_TOKENS)
        page = page->parent;
    return kind == SLOT_FULL_PAGE ? page_number(self, page) : page->window_page;
}

void sequence_mark(sequence *owner, int position, bool shared) {
    for (int i = 0; i < owner->mark_count; i++) {
        if (owner->marks[i].position == position) {
            owner->marks[i].shared |= shared;
            return;
        }
    }
    if (owner->mark_count < MAX_MARKS)
        owner->marks[owner->mark_count++] = (mark){position, shared};
}

/* Replaces a sequence's last page, which holds other tokens too, with a copy of its own. */
static bool fork_last_page(cache *self, sequence *owner) {
    const int index = --owner->page_count;
    cache_page *source = page_at(self, owner, index);
    const bool forked = append_page(self, owner);
    if (forked) {
        cache_page *copy = page_at(self, owner, index);
        copy->count = owner->position - copy->start;
        memcpy(copy->tokens, source->tokens, (size_t)copy->count * sizeof(int32_t));
        self->mover.copy_page(self->mover.self, POOL_FULL, page_number(self, source),
                              page_number(self, copy));
        if (self->shape.window)
            self->mover.copy_page(self->mover.self, POOL_WINDOW, source->window_page,
                                  copy->window_page);
    }
    if (self->shape.window)
        release_window_page(self, source);
    leave_page(self, source);
    return forked;
}

bool cache_open(cache *self, sequence *owner, const cache_match *match) {
    const int position = match->position;
    const bool must_fork = position % PAGE_TOKENS && (owner->transient || owner->restoring ||
                                                      !can_extend(match->page, position));
    owner->id = ++self->clock;
    owner->position = position;
    owner->page_count = DIV_UP(position, PAGE_TOKENS);
    owner->first_window_page = cache_window_start(self, position);
    owner->state = owner->saved_state = -1;
    hold_window(self, match->page, position);
    for (cache_page *page = match->page; page != &self->root; page = page->parent) {
        const int index = page->start / PAGE_TOKENS;
        use_page(self, page);
        owner->pages[POOL_FULL][index] = page_number(self, page);
        owner->pages[POOL_WINDOW][index] = in_window(self, page, position) ? page->window_page : -1;
    }
    if (self->shape.states)
        owner->state = take_slot(self, &self->state_slots, match->snapshot);
    bool opened = !self->shape.states || owner->state >= 0;
    if (opened && match->snapshot)
        self->mover.copy_state(self->mover.self, match->snapshot->state, owner->state);
    if (!owner->transient && !owner->restoring)
        review_snapshots(self, owner);
    opened = opened && (!must_fork || fork_last_page(self, owner));
    if (!opened)
        cache_close(self, owner, false);
    return opened;
}

/* ---- Running ---- */

int cache_step_limit(const cache *self, const sequence *owner) {
    int limit = INT_MAX;
    for (int i = 0; i < owner->mark_count && self->shape.states && !owner->transient; i++)
        if (owner->marks[i].position > owner->position)
            limit = MIN(limit, owner->marks[i].position - owner->position);
    return limit;
}

bool cache_reserve(cache *self, sequence *owner, int rows) {
    while (owner->page_count * PAGE_TOKENS < owner->position + rows) {
        if (!append_page(self, owner)) {
            shorten(self, owner, DIV_UP(owner->position, PAGE_TOKENS));
            return false;
        }
    }
    return true;
}

bool cache_save_state(cache *self, sequence *owner) {
    if (!self->shape.states)
        return true;
    owner->saved_state = take_slot(self, &self->state_slots, NULL);
    if (owner->saved_state >= 0)
        self->mover.copy_state(self->mover.self, owner->state, owner->saved_state);
    return owner->saved_state >= 0;
}

static void release_state(cache *self, int *state) {
    if (*state >= 0)
        slots_release(&self->state_slots, *state);
    *state = -1;
}

void cache_commit(cache *self, sequence *owner, const int32_t *tokens, int rows, int kept) {
    if (kept < rows && owner->saved_state >= 0) {
        self->mover.copy_state(self->mover.self, owner->saved_state, owner->state);
        kept = 0;
    }
    release_state(self, &owner->saved_state);

    const int before = owner->position;
    owner->position += kept;
    for (int position = before; position < owner->position; position++) {
        cache_page *page = page_at(self, owner, position / PAGE_TOKENS);
        page->tokens[page->count++] = tokens[position];
    }
    shorten(self, owner, DIV_UP(owner->position, PAGE_TOKENS));
    for (int i = 0; i < owner->mark_count; i++)
        if (owner->marks[i].position > before && owner->marks[i].position <= owner->position)
            take_snapshot(self, owner, owner->marks[i], false);
    while (self->shape.window &&
           owner->first_window_page < cache_window_start(self, owner->position)) {
        const int index = owner->first_window_page++;
        release_window_page(self, page_at(self, owner, index));
        owner->pages[POOL_WINDOW][index] = -1;
    }
}

void cache_close(cache *self, sequence *owner, bool intact) {
    self->clock++;
    if (intact)
        take_snapshot(self, owner, (mark){owner->position}, true);
    release_state(self, &owner->state);
    release_state(self, &owner->saved_state);
    shorten(self, owner, 0);
    owner->position = 0;
}

void cache_close_spoilt(cache *self, sequence *owner) {
    int shared = 0;
    while (shared < owner->page_count && page_at(self, owner, shared)->users > 1)
        shared++;
    cache_page *first_own = shared < owner->page_count ? page_at(self, owner, shared) : NULL;
    cache_close(self, owner, false);
    if (first_own && first_own->parent) {
        remove_below(self, first_own);
        remove_page(self, first_own);
    }
    const slots *const pools[SLOT_KINDS] = {&self->page_slots, &self->window_slots,
                                            &self->state_slots};
    for (slot_kind kind = 0; kind < SLOT_KINDS; kind++)
        for (int slot = 0; slot < pools[kind]->high; slot++)
            if (!slots_is_taken(pools[kind], slot))
                self->mover.wipe(self->mover.self, kind, slot);
}

/* ---- The whole ---- */

stoker_status cache_create(const cache_shape *shape, cache_mover mover, cache **created,
                           stoker_error *error) {
    cache *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->shape = *shape;
    self->mover = mover;
    self->pages = calloc((size_t)shape->pages, sizeof *self->pages);
    self->snapshots = calloc((size_t)shape->snapshots + 1, sizeof *self->snapshots);
    if (!self->pages || !self->snapshots || !slots_init(&self->page_slots, shape->pages) ||
        !slots_init(&self->window_slots, shape->window_pages) ||
        !slots_init(&self->state_slots, shape->states)) {
        cache_free(self);
        return FAIL_MEMORY(error);
    }
    *created = self;
    return STOKER_OK;
}

void cache_clear(cache *self) {
    remove_below(self, &self->root);
}

void cache_free(cache *self) {
    if (!self)
        return;
    cache_clear(self);
    free(self->page_slots.taken);
    free(self->window_slots.taken);
    free(self->state_slots.taken);
    free(self->snapshots);
    free(self->pages);
    free(self);
}

int cache_spare_pages(const cache *self) {
    return self->shape.pages - self->active_pages;
}

cache_usage cache_get_usage(const cache *self) {
    cache_usage usage = {self->page_slots.used, self->active_pages, self->window_slots.used,
                         self->state_slots.used};
    for (int i = 0; i < self->shape.snapshots; i++)
        usage.snapshots += self->snapshots[i].page != NULL;
    return usage;
}
