#include "driver.h"

#include "base/random.h"
#include "unit.h"

#include <stdlib.h>

typedef struct tracked_sequence {
    uint64_t id;
    int length;
    int32_t *pages[POOL_COUNT];
} tracked_sequence;

struct driver {
    arena memory;
    const backend *backend;
    const graph *model;
    runner *runner;
    step_limits limits;
    int table_size;
    int *users[POOL_COUNT]; /* of each page; NULL for a pool that the graph does not use */
    tracked_sequence *sequences;
    step_sequence *step_sequences;
    int32_t *step_tokens;
    int marked_sequence, marked_length;
    uint64_t last_id, random;
};

/* The mark has slot 0, so that no sequence's slot equals its place in a step. */
static int state_of(const driver *self, int sequence) {
    return self->limits.sequences - sequence;
}

static int32_t take_page(driver *self, page_pool pool) {
    const int total = self->limits.pages[pool];
    int page = (int)random_below(&self->random, total);
    while (self->users[pool][page] > 0)
        page = (page + 1) % total;
    self->users[pool][page] = 1;
    return page;
}

static void release_pages(driver *self, tracked_sequence *sequence, page_pool pool, int first,
                          int end) {
    for (int i = first; self->users[pool] && i < end; i++) {
        if (sequence->pages[pool][i] >= 0)
            self->users[pool][sequence->pages[pool][i]]--;
        sequence->pages[pool][i] = -1;
    }
}

static void own_page(driver *self, page_pool pool, int32_t *entry) {
    stoker_error error;
    const int32_t shared = *entry;
    if (shared >= 0 && self->users[pool][shared] == 1)
        return;
    *entry = take_page(self, pool);
    if (shared >= 0) {
        assert_ok(self->backend->copy_page(self->runner, pool, shared, *entry, &error));
        self->users[pool][shared]--;
    }
}

static void copy_state(driver *self, int from, int to) {
    stoker_error error;
    if (self->model->state_floats > 0)
        assert_ok(self->backend->copy_state(self->runner, from, to, &error));
}

static void allocate_tables(driver *self) {
    step_limits *limits = &self->limits;
    self->table_size = DIV_UP(limits->context, PAGE_TOKENS);
    self->sequences = ARENA_NEW(&self->memory, tracked_sequence, limits->sequences);
    self->step_sequences = ARENA_NEW(&self->memory, step_sequence, limits->sequences);
    self->step_tokens = ARENA_NEW(&self->memory, int32_t, limits->rows);
    assert_false(self->memory.failed);
    limits->states = self->model->state_floats > 0 ? limits->sequences + 1 : 0;
    for (size_t i = 0; i < self->model->caches.count; i++) {
        const page_pool pool = self->model->caches.items[i].window ? POOL_WINDOW : POOL_FULL;
        if (self->users[pool])
            continue;
        limits->pages[pool] = limits->sequences * self->table_size;
        self->users[pool] = ARENA_NEW(&self->memory, int, limits->pages[pool]);
        for (int s = 0; s < limits->sequences; s++) {
            int32_t *table = ARENA_NEW(&self->memory, int32_t, self->table_size);
            assert_false(self->memory.failed);
            self->sequences[s].pages[pool] = memset(table, -1, self->table_size * sizeof *table);
        }
    }
}

stoker_status driver_create(const device *target, const graph *model, backend_options options,
                            driver **created, stoker_error *error) {
    driver *self = malloc(sizeof *self);
    assert_non_null(self);
    *self = (driver){.backend = target->backend, .model = model, .limits = options.limits};
    allocate_tables(self);
    for (int i = 0; i < self->limits.sequences; i++)
        driver_restart(self, i);
    options.limits = self->limits;
    backend_footprint footprint = {0};
    stoker_status status = self->backend->check(target, model, &options, &footprint, error);
    if (status == STOKER_OK)
        status = self->backend->load(target, model, &options, &self->runner, error);
    if (status == STOKER_OK)
        *created = self;
    else
        driver_free(self);
    return status;
}

void driver_free(driver *self) {
    if (!self)
        return;
    if (self->runner)
        self->backend->free(self->runner);
    arena_free(&self->memory);
    free(self);
}

static void prepare_pages(driver *self, tracked_sequence *sequence, int count) {
    const int oldest_seen = MAX(sequence->length - self->model->window + 1, 0);
    release_pages(self, sequence, POOL_WINDOW, 0, oldest_seen / PAGE_TOKENS);
    const int end = DIV_UP(sequence->length + count, PAGE_TOKENS);
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        for (int i = sequence->length / PAGE_TOKENS; self->users[pool] && i < end; i++)
            own_page(self, pool, &sequence->pages[pool][i]);
}

step_result driver_step(driver *self, const driver_rows *parts, int part_count, int top_k) {
    step rows = {.tokens = self->step_tokens,
                 .sequences = self->step_sequences,
                 .sequence_count = part_count,
                 .top_k = top_k};
    for (int i = 0; i < part_count; i++) {
        const driver_rows *part = &parts[i];
        tracked_sequence *sequence = &self->sequences[part->sequence];
        assert_true(rows.row_count + part->count <= self->limits.rows);
        assert_true(rows.output_count + part->outputs <= self->limits.outputs);
        assert_true(sequence->length + part->count <= self->limits.context);
        prepare_pages(self, sequence, part->count);
        memcpy(self->step_tokens + rows.row_count, part->tokens, part->count * sizeof(int32_t));
        self->step_sequences[i] = (step_sequence){
            .id = sequence->id,
            .first_row = rows.row_count,
            .row_count = part->count,
            .position = sequence->length,
            .output_count = part->outputs,
            .is_prompt = part->is_prompt,
            .pages = {sequence->pages[POOL_FULL], sequence->pages[POOL_WINDOW]},
            .state = self->limits.states > 0 ? state_of(self, part->sequence) : 0,
        };
        rows.row_count += part->count;
        rows.output_count += part->outputs;
        sequence->length += part->count;
    }
    stoker_error error;
    step_result result = {0};
    assert_ok(self->backend->run(self->runner, &rows, &result, &error));
    return result;
}

int driver_length(const driver *self, int sequence) {
    return self->sequences[sequence].length;
}

void driver_mark(driver *self, int sequence) {
    self->marked_sequence = sequence;
    self->marked_length = self->sequences[sequence].length;
    copy_state(self, state_of(self, sequence), 0);
}

static void shorten(driver *self, tracked_sequence *sequence, int length) {
    sequence->length = length;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        release_pages(self, sequence, pool, DIV_UP(length, PAGE_TOKENS), self->table_size);
}

void driver_roll_back(driver *self, int sequence, int length) {
    assert_true(self->model->state_floats == 0 ||
                (sequence == self->marked_sequence && length == self->marked_length));
    copy_state(self, 0, state_of(self, sequence));
    shorten(self, &self->sequences[sequence], length);
}

void driver_fork(driver *self, int from, int to) {
    driver_restart(self, to);
    const tracked_sequence *source = &self->sequences[from];
    tracked_sequence *copy = &self->sequences[to];
    copy->length = source->length;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++) {
        for (int i = 0; self->users[pool] && i < self->table_size; i++) {
            copy->pages[pool][i] = source->pages[pool][i];
            if (copy->pages[pool][i] >= 0)
                self->users[pool][copy->pages[pool][i]]++;
        }
        if (self->users[pool] && copy->length % PAGE_TOKENS != 0)
            own_page(self, pool, &copy->pages[pool][copy->length / PAGE_TOKENS]);
    }
    copy_state(self, state_of(self, from), state_of(self, to));
}

void driver_restart(driver *self, int sequence) {
    shorten(self, &self->sequences[sequence], 0);
    self->sequences[sequence].id = ++self->last_id;
}
