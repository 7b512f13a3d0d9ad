/* The joint back end's entry points: each goes to every member that it concerns. */
#include "backend/joint/runner.h"

#include <stdio.h>
#include <stdlib.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

void joint_layout_free(joint_layout *self) {
    graph_cut_free(&self->cut);
    arena_free(&self->memory);
    *self = (joint_layout){0};
}

void footprint_add(backend_footprint *total, const backend_footprint *own) {
    total->weights += own->weights;
    total->pageable_weights += own->pageable_weights;
    total->scratch += own->scratch;
    total->state += own->state;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        total->page[pool] += own->page[pool];
    total->commits_lazily &= own->commits_lazily;
    total->threads = MAX(total->threads, own->threads);
    total->chunk_rows = MAX(total->chunk_rows, own->chunk_rows);
    if (own->default_context &&
        (!total->default_context || own->default_context < total->default_context))
        total->default_context = own->default_context;
}

static backend_options member_options(const joint_layout *layout, const joint_member *member,
                                      const step_limits *whole) {
    backend_options options = member->options;
    step_limits *limits = &options.limits;
    *limits = (step_limits){whole->rows, whole->outputs, whole->sequences, whole->context};
    if (member != layout->prefill && joint_pipelines(layout))
        limits->rows = MIN(limits->rows, LONGEST_PIECE);
    limits->outputs = MIN(limits->outputs, limits->rows);
    limits->states = member->model->state_floats ? whole->states : 0;
    for (size_t i = 0; i < member->model->caches.count; i++) {
        const page_pool pool = member->model->caches.items[i].window ? POOL_WINDOW : POOL_FULL;
        limits->pages[pool] = whole->pages[pool];
    }
    return options;
}

/* ---- Checking ---- */

void joint_list_add(char *list, size_t size, const char *separator, const char *item) {
    const size_t used = strlen(list);
    snprintf(list + used, size - used, "%s%s", used ? separator : "", item);
}

static void note_part(joint_layout *layout, const joint_member *member, backend_footprint *total) {
    const backend_footprint *own = &member->footprint;
    const graph *part = member->model;
    for (slot_kind kind = 0; kind < SLOT_KINDS; kind++)
        total->saved[kind] += own->saved[kind];
    if (part->caches.count > 0 && !strstr(layout->key_types, own->key_type))
        joint_list_add(layout->key_types, sizeof layout->key_types, "/", own->key_type);
    if (part->caches.count > 0 && !strstr(layout->value_types, own->value_type))
        joint_list_add(layout->value_types, sizeof layout->value_types, "/", own->value_type);
    char form[512];
    snprintf(form, sizeof form, "%s %s %s %s %d %zu %llx", member->target.name,
             member->target.features, own->key_type, own->value_type, part->nodes.items[0].layer,
             part->nodes.count, (unsigned long long)own->saved_form);
    total->saved_form = XXH3_64bits_withSeed(form, strlen(form), total->saved_form);
}

static stoker_status check(const device *target, const graph *model, const backend_options *options,
                           backend_footprint *footprint, stoker_error *error) {
    (void)model;
    joint_layout *layout = target->context;
    *footprint = (backend_footprint){
        .commits_lazily = true, .key_type = layout->key_types, .value_type = layout->value_types};
    layout->key_types[0] = layout->value_types[0] = '\0';
    for (int i = 0; i < layout->member_count; i++) {
        joint_member *member = &layout->members[i];
        const backend *calls = member->target.backend;
        const backend_options own = member_options(layout, member, &options->limits);
        if (!calls->save || (layout->prefill && !calls->pack_cache))
            return FAIL(error, STOKER_UNSUPPORTED, "%s cannot share a cache with other devices",
                        member->target.name);
        const stoker_status status =
            calls->check(&member->target, member->model, &own, &member->footprint, error);
        if (status != STOKER_OK) {
            error_prefix(error, "%s", member->target.name);
            return status;
        }
        footprint_add(footprint, &member->footprint);
        if (member != layout->prefill)
            note_part(layout, member, footprint);
    }
    return STOKER_OK;
}

/* ---- Loading ---- */

static void free_runner(runner *loaded) {
    joint_runner *self = loaded;
    if (!self)
        return;
    handover_free(self->handover);
    for (int i = 0; self->members && i < self->layout->member_count; i++)
        if (self->members[i].loaded)
            self->members[i].calls->free(self->members[i].loaded);
    arena_free(&self->memory);
    free(self);
}

static stoker_status load_member(joint_runner *self, int index, stoker_error *error) {
    const joint_member *plan = &self->layout->members[index];
    const backend_options options = member_options(self->layout, plan, &self->limits);
    loaded_member *member = &self->members[index];
    *member = (loaded_member){plan, plan->target.backend, .limits = options.limits};
    member->sequences = ARENA_NEW(&self->memory, step_sequence, self->limits.sequences);
    runner *loaded = NULL;
    TRY(member_outcome(
        member, member->calls->load(&plan->target, plan->model, &options, &loaded, error), error));
    member->loaded = loaded;
    return STOKER_OK;
}

static stoker_status start(joint_runner *self, int threads, stoker_error *error) {
    self->members = ARENA_NEW(&self->memory, loaded_member, self->layout->member_count);
    if (!self->members)
        return FAIL_MEMORY(error);
    for (int i = 0; i < self->layout->member_count; i++)
        TRY(load_member(self, i, error));
    stages_prepare(self);
    if (self->layout->prefill)
        TRY(handover_create(self, threads, error));
    return self->memory.failed ? FAIL_MEMORY(error) : STOKER_OK;
}

static stoker_status load(const device *target, const graph *model, const backend_options *options,
                          runner **loaded, stoker_error *error) {
    joint_runner *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (joint_runner){.layout = target->context, .model = model, .limits = options->limits};
    const stoker_status status = start(self, options->threads, error);
    if (status == STOKER_OK)
        *loaded = self;
    else
        free_runner(self);
    return status;
}

static stoker_status run(runner *loaded, const step *rows, step_result *result,
                         stoker_error *error) {
    joint_runner *self = loaded;
    return self->handover ? handover_run(self->handover, rows, result, error)
                          : stages_run(self, rows, result, error);
}

/* ---- Slots ---- */

static size_t saved_bytes(const loaded_member *member, slot_kind kind) {
    return member->plan->footprint.saved[kind];
}

static stoker_status copy_slot(joint_runner *self, slot_kind kind, int from, int to,
                               stoker_error *error) {
    int holders = SIDE_PARTS;
    if (self->handover)
        holders = *handover_holders(self->handover, kind, to) =
            *handover_holders(self->handover, kind, from);
    for (int i = 0; i < self->layout->member_count; i++) {
        const loaded_member *member = &self->members[i];
        const side own = member->plan == self->layout->prefill ? SIDE_PREFILL : SIDE_PARTS;
        if (!(holders & own) || !saved_bytes(member, kind))
            continue;
        const stoker_status status =
            kind == SLOT_STATE
                ? member->calls->copy_state(member->loaded, from, to, error)
                : member->calls->copy_page(member->loaded, (page_pool)kind, from, to, error);
        TRY(member_outcome(member, status, error));
    }
    return STOKER_OK;
}

static stoker_status copy_page(runner *loaded, page_pool pool, int from, int to,
                               stoker_error *error) {
    return copy_slot(loaded, (slot_kind)pool, from, to, error);
}

static stoker_status copy_state(runner *loaded, int from, int to, stoker_error *error) {
    return copy_slot(loaded, SLOT_STATE, from, to, error);
}

/* A saved slot is those of the parts, one after another. */
static stoker_status save(runner *loaded, slot_kind kind, int slot, void *bytes,
                          stoker_error *error) {
    joint_runner *self = loaded;
    if (self->handover)
        TRY(handover_bring(self->handover, kind, slot, SIDE_PARTS, error));
    uint8_t *next = bytes;
    const loaded_member *end = self->members + self->layout->cut.part_count;
    for (const loaded_member *part = self->members; part < end; next += saved_bytes(part++, kind))
        if (saved_bytes(part, kind))
            TRY(member_outcome(part, part->calls->save(part->loaded, kind, slot, next, error),
                               error));
    return STOKER_OK;
}

static stoker_status restore(runner *loaded, slot_kind kind, int slot, const void *bytes,
                             stoker_error *error) {
    joint_runner *self = loaded;
    if (self->handover)
        *handover_holders(self->handover, kind, slot) = SIDE_PARTS;
    const uint8_t *next = bytes;
    const loaded_member *end = self->members + self->layout->cut.part_count;
    for (const loaded_member *part = self->members; part < end; next += saved_bytes(part++, kind))
        if (saved_bytes(part, kind))
            TRY(member_outcome(part, part->calls->restore(part->loaded, kind, slot, next, error),
                               error));
    return STOKER_OK;
}

const backend joint_backend = {
    .name = "joint",
    .check = check,
    .load = load,
    .run = run,
    .copy_page = copy_page,
    .copy_state = copy_state,
    .save = save,
    .restore = restore,
    .free = free_runner,
};
