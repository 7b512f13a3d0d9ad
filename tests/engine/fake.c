#include "fake.h"

#include "base/random.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { POISON = -1, PERIOD = 7, TRAINED_CONTEXT = 32768 };

const fake_kind fake_kinds[FAKE_KINDS] = {
    {"dense", true},
    {"windowed", true, false, 100},
    {"recurrent", true, true},
    {"window only", false, false, 64},
    {"windowed and recurrent", true, true, 9},
};

fake_controls fake;
static const fake_kind *current;
static bool weights_pageable;

typedef struct fake_runner {
    step_limits limits;
    int32_t *pages[POOL_COUNT];
    uint64_t *states;
    float *logits;
    token_logit *top;
} fake_runner;

/* cmocka's checks cannot run on the engine's thread. */
#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (fprintf(stderr, "a step breaks the rule %s\n", #condition), abort()))

static uint64_t fold(uint64_t hash, int32_t token) {
    return (hash ^ (uint64_t)token) * 0x100000001b3U + 1;
}

static int32_t choose(uint64_t hash, int32_t earlier) {
    return random_below(&hash, 8) ? earlier : (int32_t)random_below(&hash, FAKE_VOCABULARY);
}

static int first_seen(const fake_kind *kind, page_pool pool, int count) {
    if (pool == POOL_FULL)
        return kind->full ? 0 : count;
    return MAX(count - kind->window, 0);
}

int32_t fake_next_token(int kind, const int32_t *tokens, int count) {
    uint64_t hash = 0;
    for (int i = 0; i < count && fake_kinds[kind].recurrent; i++)
        hash = fold(hash, tokens[i]);
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        for (int i = first_seen(&fake_kinds[kind], pool, count); i < count; i++)
            hash = fold(hash, tokens[i]);
    return choose(hash, tokens[MAX(count - PERIOD, 0)]);
}

static int32_t *entry(fake_runner *self, const step_sequence *rows, page_pool pool, int position) {
    const int page = rows->pages[pool][position / PAGE_TOKENS];
    REQUIRE(page >= 0 && page < self->limits.pages[pool]);
    return &self->pages[pool][page * PAGE_TOKENS + position % PAGE_TOKENS];
}

/* As a real NaN does, poison spoils a row from anywhere in its last page. */
static bool meets_poison(fake_runner *self, const step_sequence *rows, int position) {
    const page_pool pool = current->full ? POOL_FULL : POOL_WINDOW;
    const int32_t *page = entry(self, rows, pool, position / PAGE_TOKENS * PAGE_TOKENS);
    for (int i = 0; i < PAGE_TOKENS; i++)
        if (page[i] == POISON)
            return true;
    return false;
}

static void write_output(fake_runner *self, const step *all, const step_sequence *rows, int count,
                         int output) {
    uint64_t hash = current->recurrent ? self->states[rows->state] : 0;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        for (int i = first_seen(current, pool, count); i < count; i++)
            hash = fold(hash, *entry(self, rows, pool, i));
    const page_pool pool = current->full ? POOL_FULL : POOL_WINDOW;
    const int32_t best = choose(hash, *entry(self, rows, pool, MAX(count - PERIOD, 0)));
    float *logits = self->logits + (size_t)output * FAKE_VOCABULARY;
    for (int rank = 0; rank < FAKE_VOCABULARY; rank++) {
        const token_logit next = {(best + rank) % FAKE_VOCABULARY, rank ? -0.1F * (float)rank : 4};
        logits[next.token] = next.logit;
        if (rank < all->top_k)
            self->top[(output + 1) * all->top_k - 1 - rank] = next;
    }
    if (meets_poison(self, rows, count - 1))
        logits[1] = self->top[(size_t)output * (size_t)all->top_k].logit = NAN;
}

static void run_sequence(fake_runner *self, const step *all, const step_sequence *rows,
                         int *output) {
    REQUIRE(rows->row_count > 0 && rows->position + rows->row_count <= self->limits.context);
    REQUIRE(!current->recurrent || (rows->state >= 0 && rows->state < self->limits.states));
    if (current->recurrent && rows->position == 0)
        self->states[rows->state] = 0;
    for (int row = 0; row < rows->row_count; row++) {
        const int position = rows->position + row;
        const int32_t token = all->tokens[rows->first_row + row];
        for (page_pool pool = 0; pool < POOL_COUNT; pool++)
            if (rows->pages[pool])
                *entry(self, rows, pool, position) = token;
        if (current->full)
            fake.highest_page =
                MAX(fake.highest_page, rows->pages[POOL_FULL][position / PAGE_TOKENS]);
        if (current->recurrent)
            self->states[rows->state] = fold(self->states[rows->state], token);
        if (row >= rows->row_count - rows->output_count)
            write_output(self, all, rows, position + 1, (*output)++);
    }
}

static stoker_status run(runner *loaded, const step *rows, step_result *result,
                         stoker_error *error) {
    fake_runner *self = loaded;
    REQUIRE(rows->row_count <= self->limits.rows && rows->output_count <= self->limits.outputs);
    REQUIRE(rows->sequence_count <= self->limits.sequences);
    const bool failing = ++fake.steps == fake.failing_step;
    while (fake.hold_steps)
        clock_sleep(0.002);
    fake.rows += rows->row_count;
    int output = 0;
    if (failing && fake.step_failure == STOKER_OK) {
        const step_sequence *first = rows->sequences;
        *entry(self, first, current->full ? POOL_FULL : POOL_WINDOW,
               first->position / PAGE_TOKENS * PAGE_TOKENS + PAGE_TOKENS - 1) = POISON;
    }
    for (int i = 0; i < rows->sequence_count; i++)
        run_sequence(self, rows, &rows->sequences[i], &output);
    REQUIRE(output == rows->output_count);
    if (failing && fake.step_failure != STOKER_OK)
        return FAIL(error, (stoker_status)fake.step_failure, "the fake device was lost");
    *result = rows->top_k && fake.steps % 2 ? (step_result){.top = self->top}
                                            : (step_result){self->logits};
    return STOKER_OK;
}

static stoker_status copy_page(runner *loaded, page_pool pool, int from, int to,
                               stoker_error *error) {
    fake_runner *self = loaded;
    REQUIRE(from != to && MIN(from, to) >= 0 && MAX(from, to) < self->limits.pages[pool]);
    memcpy(self->pages[pool] + (size_t)to * PAGE_TOKENS,
           self->pages[pool] + (size_t)from * PAGE_TOKENS, PAGE_TOKENS * sizeof(int32_t));
    return fake.fail_copies ? FAIL(error, STOKER_DEVICE, "the fake copy failed") : STOKER_OK;
}

static stoker_status copy_state(runner *loaded, int from, int to, stoker_error *error) {
    (void)error;
    fake_runner *self = loaded;
    REQUIRE(from != to && MIN(from, to) >= 0 && MAX(from, to) < self->limits.states);
    self->states[to] = self->states[from];
    return STOKER_OK;
}

static void *slot_at(fake_runner *self, slot_kind kind, int slot, size_t *size) {
    REQUIRE(slot >= 0 &&
            slot < (kind == SLOT_STATE ? self->limits.states : self->limits.pages[kind]));
    *size = kind == SLOT_STATE ? sizeof(uint64_t) : PAGE_TOKENS * sizeof(int32_t);
    return (char *)(kind == SLOT_STATE ? (void *)self->states : self->pages[kind]) +
           (size_t)slot * *size;
}

static stoker_status save(runner *loaded, slot_kind kind, int slot, void *bytes,
                          stoker_error *error) {
    (void)error;
    size_t size;
    const void *held = slot_at(loaded, kind, slot, &size);
    memcpy(bytes, held, size);
    fake.saves++;
    return STOKER_OK;
}

static stoker_status restore(runner *loaded, slot_kind kind, int slot, const void *bytes,
                             stoker_error *error) {
    (void)error;
    size_t size;
    void *held = slot_at(loaded, kind, slot, &size);
    memcpy(held, bytes, size);
    return STOKER_OK;
}

static stoker_status check(const device *target, const graph *model, const backend_options *options,
                           backend_footprint *footprint, stoker_error *error) {
    (void)target, (void)model, (void)options, (void)error;
    *footprint = (backend_footprint){
        .weights = 100 * FAKE_UNIT,
        .pageable_weights = weights_pageable ? 50 * FAKE_UNIT : 0,
        .scratch = FAKE_UNIT,
        .page = {current->full ? FAKE_UNIT : 0, current->window ? FAKE_UNIT : 0},
        .state = current->recurrent ? FAKE_UNIT : 0,
        .key_type = "tokens",
        .value_type = "tokens",
        .saved = {current->full ? PAGE_TOKENS * sizeof(int32_t) : 0,
                  current->window ? PAGE_TOKENS * sizeof(int32_t) : 0,
                  current->recurrent ? sizeof(uint64_t) : 0},
    };
    return STOKER_OK;
}

static stoker_status load(const device *target, const graph *model, const backend_options *options,
                          runner **loaded, stoker_error *error) {
    (void)target, (void)model;
    fake.loads++;
    if (fake.fail_loads)
        return FAIL(error, STOKER_DEVICE, "the fake device is gone");
    fake_runner *self = calloc(1, sizeof *self);
    REQUIRE(self);
    self->limits = options->limits;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        self->pages[pool] =
            calloc((size_t)self->limits.pages[pool] + 1, PAGE_TOKENS * sizeof(int32_t));
    self->states = calloc((size_t)self->limits.states + 1, sizeof *self->states);
    self->logits = calloc((size_t)self->limits.outputs, FAKE_VOCABULARY * sizeof *self->logits);
    self->top = calloc((size_t)self->limits.outputs, FAKE_VOCABULARY * sizeof *self->top);
    *loaded = self;
    return STOKER_OK;
}

static void free_runner(runner *loaded) {
    fake_runner *self = loaded;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        free(self->pages[pool]);
    free(self->states);
    free(self->logits);
    free(self->top);
    free(self);
}

stoker_status fake_plan(fake_model *model, int kind, stoker_model_options options, bool pageable,
                        stoker_error *error) {
    static const backend fake_backend = {
        .name = "fake",
        .check = check,
        .load = load,
        .run = run,
        .copy_page = copy_page,
        .copy_state = copy_state,
        .save = save,
        .restore = restore,
        .free = free_runner,
    };
    static const device target = {&fake_backend, "fake", .kind = DEVICE_DISCRETE_GPU,
                                  .memory_free = 16000 * FAKE_UNIT};
    current = &fake_kinds[kind];
    weights_pageable = pageable;
    fake = (fake_controls){0};
    *model = (fake_model){.options = options};
    graph *network = &model->network;
    network->caches.items = model->caches;
    network->caches.count = current->full;
    if (current->window)
        model->caches[network->caches.count++].window = network->window = current->window;
    network->state_floats = current->recurrent;
    network->vocabulary = FAKE_VOCABULARY;
    network->trained_context = TRAINED_CONTEXT;
    return plan_for_device(&(plan_request){network, &model->options, 1}, &target, &model->plan,
                           error);
}

void fill_random(int32_t *tokens, int count, uint64_t *seed) {
    for (int i = 0; i < count; i++)
        tokens[i] = (int32_t)random_below(seed, FAKE_VOCABULARY);
}

engine_request greedy_request(const int32_t *tokens, int count, int max_tokens) {
    return (engine_request){
        .tokens = tokens, .token_count = (size_t)count, .max_tokens = max_tokens};
}
