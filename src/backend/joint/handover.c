/* Prompts on one device and replies on others. Both sides have every page and state; each slot is
 * converted when a step first needs it on the side that lacks its content. */
#include "backend/joint/runner.h"
#include "base/thread_pool.h"

/* A cache of one of the parts. */
typedef struct cache_link {
    int part, own, whole; /* the part, and the cache's number there and in the whole graph */
    slot_kind kind;
    bool is_copy; /* an earlier part has it too */
} cache_link;

struct handover {
    joint_runner *owner;
    const loaded_member *prefill;
    uint8_t *holders[SLOT_KINDS];
    cache_link *links;
    size_t link_count;
    thread_pool *pool;
    float *plain; /* one cache's page for each thread */
    size_t plain_floats;
    uint8_t **saved; /* one slot for each member */
    step_sequence *sequences;
    float *logits;
    /* The page in progress. */
    slot_kind kind;
    side to;
};

static void link_caches(handover *self) {
    const graph_cut *cut = &self->owner->layout->cut;
    const graph *whole = self->owner->model;
    self->links =
        ARENA_NEW(&self->owner->memory, cache_link, whole->caches.count * (size_t)cut->part_count);
    for (int part = 0; self->links && part < cut->part_count; part++)
        for (int own = 0; own < (int)cut->parts[part].model->caches.count; own++) {
            cache_link link = {part, own, cut->parts[part].source_caches[own]};
            const kv_cache *cache = &whole->caches.items[link.whole];
            link.kind = cache->window ? SLOT_WINDOW_PAGE : SLOT_FULL_PAGE;
            for (size_t i = 0; i < self->link_count; i++)
                link.is_copy |= self->links[i].whole == link.whole;
            self->links[self->link_count++] = link;
            self->plain_floats =
                MAX(self->plain_floats, (size_t)cache->kv_heads * PAGE_TOKENS *
                                            (size_t)(cache->key_size + cache->value_size));
        }
}

stoker_status handover_create(joint_runner *owner, int threads, stoker_error *error) {
    const joint_layout *layout = owner->layout;
    const step_limits *limits = &owner->limits;
    arena *memory = &owner->memory;
    handover *self = owner->handover = ARENA_NEW(memory, handover, 1);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (handover){owner, &owner->members[layout->cut.part_count]};
    TRY(thread_pool_create(threads, &self->pool, error));
    link_caches(self);
    self->plain = ARENA_NEW(memory, float, self->plain_floats *thread_pool_size(self->pool));
    for (slot_kind kind = 0; kind < SLOT_KINDS; kind++)
        self->holders[kind] =
            ARENA_NEW(memory, uint8_t, kind == SLOT_STATE ? limits->states : limits->pages[kind]);
    self->saved = ARENA_NEW(memory, uint8_t *, layout->member_count);
    for (int i = 0; self->saved && i < layout->member_count; i++) {
        const uint64_t *bytes = layout->members[i].footprint.saved;
        self->saved[i] =
            ARENA_NEW(memory, uint8_t,
                      MAX(MAX(bytes[SLOT_FULL_PAGE], bytes[SLOT_WINDOW_PAGE]), bytes[SLOT_STATE]));
    }
    self->sequences = ARENA_NEW(memory, step_sequence, limits->sequences);
    self->logits = ARENA_NEW(memory, float, (size_t)limits->outputs * owner->model->vocabulary);
    return memory->failed ? FAIL_MEMORY(error) : STOKER_OK;
}

void handover_free(handover *self) {
    if (self)
        thread_pool_free(self->pool);
}

uint8_t *handover_holders(handover *self, slot_kind kind, int slot) {
    return &self->holders[kind][slot];
}

/* ---- Moving one slot ---- */

static void convert_cache(void *context, size_t index, int worker) {
    const handover *self = context;
    const cache_link *link = &self->links[index];
    const loaded_member *part = &self->owner->members[link->part], *prefill = self->prefill;
    uint8_t *part_page = self->saved[link->part];
    uint8_t *prefill_page = self->saved[prefill - self->owner->members];
    float *plain = self->plain + (size_t)worker * self->plain_floats;
    if (link->kind != self->kind)
        return;
    if (self->to == SIDE_PARTS) {
        prefill->calls->unpack_cache(prefill->loaded, link->whole, prefill_page, plain);
        part->calls->pack_cache(part->loaded, link->own, plain, part_page);
    } else if (!link->is_copy) {
        part->calls->unpack_cache(part->loaded, link->own, part_page, plain);
        prefill->calls->pack_cache(prefill->loaded, link->whole, plain, prefill_page);
    }
}

/* Saves the slot on one side, or else restores it there. The state of a part is a range of the
 * whole state, so states need no conversion. */
static stoker_status move_side(handover *self, slot_kind kind, int slot, side which, bool saves,
                               stoker_error *error) {
    const graph_cut *cut = &self->owner->layout->cut;
    const int first = which == SIDE_PARTS ? 0 : cut->part_count;
    for (int i = first; i < cut->part_count + (which == SIDE_PREFILL); i++) {
        const loaded_member *member = &self->owner->members[i];
        uint8_t *bytes = self->saved[i];
        if (kind == SLOT_STATE && which == SIDE_PARTS)
            bytes = self->saved[cut->part_count] + sizeof(float) * cut->parts[i].state_origin;
        if (member->plan->footprint.saved[kind])
            TRY(member_outcome(
                member,
                saves ? member->calls->save(member->loaded, kind, slot, bytes, error)
                      : member->calls->restore(member->loaded, kind, slot, bytes, error),
                error));
    }
    return STOKER_OK;
}

stoker_status handover_bring(handover *self, slot_kind kind, int slot, side to,
                             stoker_error *error) {
    uint8_t *holders = &self->holders[kind][slot];
    if (!*holders || *holders & to)
        return STOKER_OK;
    TRY(move_side(self, kind, slot, (side)*holders, true, error));
    if (kind != SLOT_STATE) {
        /* Padding must not keep the bytes of an earlier slot of another kind. */
        for (int i = 0; i < self->owner->layout->member_count; i++)
            if ((&self->owner->members[i] == self->prefill) == (to == SIDE_PREFILL))
                memset(self->saved[i], 0, self->owner->members[i].plan->footprint.saved[kind]);
        self->kind = kind;
        self->to = to;
        thread_pool_for(self->pool, self->link_count, convert_cache, self);
    }
    TRY(move_side(self, kind, slot, to, false, error));
    *holders |= to;
    return STOKER_OK;
}

/* ---- Steps ---- */

/* Brings what the rows look back on, and takes what they write from the other side. */
static stoker_status claim_slots(handover *self, const step_sequence *rows, side own,
                                 stoker_error *error) {
    const int end = DIV_UP(rows->position + rows->row_count, PAGE_TOKENS);
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        for (int i = 0; rows->pages[pool] && i < end; i++) {
            const int page = rows->pages[pool][i];
            if (page >= 0 && i * PAGE_TOKENS < rows->position)
                TRY(handover_bring(self, (slot_kind)pool, page, own, error));
            if (page >= 0 && i >= rows->position / PAGE_TOKENS)
                self->holders[pool][page] = own;
        }
    if (self->owner->limits.states == 0)
        return STOKER_OK;
    if (rows->position > 0)
        TRY(handover_bring(self, SLOT_STATE, rows->state, own, error));
    self->holders[SLOT_STATE][rows->state] = own;
    return STOKER_OK;
}

stoker_status handover_run(handover *self, const step *rows, step_result *result,
                           stoker_error *error) {
    const loaded_member *prefill = self->prefill;
    const step_sequence *next = rows->sequences, *const end = next + rows->sequence_count;
    while (next < end) {
        const step_sequence *first = next;
        for (; next < end && next->is_prompt == first->is_prompt; next++)
            TRY(claim_slots(self, next, next->is_prompt ? SIDE_PREFILL : SIDE_PARTS, error));
        const step_piece piece =
            step_cut_piece(rows, first->first_row, next < end ? next->first_row : rows->row_count,
                           self->sequences);
        step_result own = {0};
        if (first->is_prompt)
            TRY(member_outcome(
                prefill, prefill->calls->run(prefill->loaded, &piece.rows, &own, error), error));
        else
            TRY(stages_run(self->owner, &piece.rows, &own, error));
        step_keep_result(&piece, own, self->owner->model->vocabulary, self->logits, result);
    }
    return STOKER_OK;
}
