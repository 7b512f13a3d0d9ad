#include "engine/race.h"

#include "base/file.h"
#include "base/random.h"
#include "base/thread.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum {
    RACE_VERSION = 1,
    RACED_BYTES = 128 << 20, /* more than any processor's cache */
    PROMPT_ROWS = 2 * PAGE_TOKENS,
    REPLY_ROWS = 8,
    PAGES = 3,
    PROMPT_TOKENS_PER_REPLY_TOKEN = 8,
    PROMPT_OUTPUTS = 4,
    OUTPUTS = PROMPT_OUTPUTS + REPLY_ROWS,
};

/* Rounding to 8 bits costs a few hundredths, and a wrong kernel about 1. */
static const double tolerance = 0.25;

typedef struct race {
    arena memory;
    const plan_request *request;
    graph *front;
    int32_t tokens[PROMPT_ROWS + REPLY_ROWS];
    float *expected, *found; /* [OUTPUTS][the front's last width] */
    bool has_expected;
} race;

static uint64_t node_bytes(const node *each) {
    const matrix *matrices[MAX_NODE_MATRICES];
    uint64_t bytes = 0;
    for (int i = each->kind == OP_EMBED ? 0 : node_matrices(each, matrices); i--;)
        bytes += (uint64_t)matrices[i]->rows * (uint64_t)matrices[i]->count *
                 matrices[i]->source->row_bytes;
    return bytes;
}

/* Whole layers, as a graph of their own that borrows the model's vectors. */
static stoker_status copy_front(const graph *model, graph **front, stoker_error *error) {
    graph *copy = *front = graph_create();
    if (!copy)
        return FAIL_MEMORY(error);
    copy->state_floats = model->state_floats;
    uint64_t bytes = 0;
    for (const node *each = model->nodes.items; !each->output_rows_only;
         bytes += node_bytes(each++)) {
        if (bytes >= RACED_BYTES && each->layer != each[-1].layer)
            break;
        if (!ARRAY_PUSH(&copy->nodes, *each))
            return FAIL_MEMORY(error);
        copy->layer_count = each->layer + 1;
        while (each->kind == OP_ATTENTION && copy->caches.count <= (size_t)each->attention.cache &&
               !copy->error.status)
            graph_add_cache(copy, model->caches.items[copy->caches.count]);
    }
    copy->width = model->width;
    copy->trained_context = PAGES * PAGE_TOKENS;
    return graph_finish(copy, error);
}

/* Models of one shape and one mix of types run alike. */
static uint64_t shape_hash(const graph *front) {
    uint64_t hash = RACE_VERSION;
    for (const node *each = front->nodes.items; each < front->nodes.items + front->nodes.count;
         each++) {
        const uint64_t facts[] = {each->kind, (uint64_t)each->width, node_bytes(each)};
        hash = XXH3_64bits_withSeed(facts, sizeof facts, hash);
    }
    return hash;
}

static const char *record_path(race *self, const device *target) {
    const backend_options options = plan_device_options(self->request, target);
    buffer identity = {0};
    buffer_printf(&identity, "%s\n%s\n%s\n%s\n%s\n%d\n%s\n", stoker_version(), target->name,
                  target->description, target->driver, target->features, options.threads,
                  options.isa ? options.isa : "");
    for (const char *const *property = options.properties; property && *property; property++)
        buffer_printf(&identity, "%s\n", *property);
    const char *folder, *path = NULL;
    if (!identity.failed &&
        cache_folder_create(&self->memory, "speeds", &folder, NULL) == STOKER_OK)
        path = arena_printf(&self->memory, "%s/%016llx", folder,
                            (unsigned long long)XXH3_64bits_withSeed(identity.data, identity.size,
                                                                     shape_hash(self->front)));
    buffer_free(&identity);
    return path;
}

/* A record is a number of nanoseconds. */
static double recall(const char *path) {
    buffer text = {0};
    const long long nanoseconds = path && file_read(path, &text, NULL) == STOKER_OK
                                      ? strtoll(buffer_slice(&text).data, NULL, 10)
                                      : 0;
    buffer_free(&text);
    return (double)MAX(nanoseconds, 0) / 1e9;
}

/* A prompt and a reply. Gives the time of a turn from the prompt and the fastest token. */
static stoker_status run_turn(race *self, const backend *owner, runner *loaded, uint64_t id,
                              double *seconds, stoker_error *error) {
    static const int32_t pages[PAGES] = {0, 1, 2};
    const size_t width = (size_t)self->front->vocabulary;
    double prompt = 0, reply = INFINITY;
    float *kept = self->found;
    for (int position = 0; position < PROMPT_ROWS + REPLY_ROWS;) {
        const bool is_prompt = position == 0;
        const step_sequence part = {.id = id,
                                    .row_count = is_prompt ? PROMPT_ROWS : 1,
                                    .position = position,
                                    .output_count = is_prompt ? PROMPT_OUTPUTS : 1,
                                    .is_prompt = is_prompt,
                                    .pages = {pages, pages}};
        const step rows = {self->tokens + position, part.row_count, part.output_count, &part, 1};
        step_result result;
        const double start = clock_seconds();
        TRY(owner->run(loaded, &rows, &result, error));
        const double taken = clock_seconds() - start;
        prompt = is_prompt ? taken : prompt;
        reply = is_prompt ? reply : MIN(reply, taken);
        memcpy(kept, result.logits, (size_t)part.output_count * width * sizeof *kept);
        kept += (size_t)part.output_count * width;
        position += part.row_count;
    }
    *seconds = prompt / PROMPT_ROWS * PROMPT_TOKENS_PER_REPLY_TOKEN + reply;
    return STOKER_OK;
}

/* A near tie between experts may send some rows far off, so half must agree. */
static bool rows_agree(const race *self, int first, int count) {
    const size_t width = (size_t)self->front->vocabulary;
    int agreeing = 0;
    for (size_t row = (size_t)first; row < (size_t)first + (size_t)count; row++) {
        double errors = 0, squares = 0;
        for (size_t i = row * width; i < (row + 1) * width; i++) {
            errors += pow(self->found[i] - self->expected[i], 2);
            squares += pow(self->expected[i], 2);
        }
        agreeing += errors <= tolerance * tolerance * squares;
    }
    return 2 * agreeing >= count;
}

static stoker_status measure(race *self, const device *target, double *seconds,
                             stoker_error *error) {
    stoker_model_options small = *self->request->options;
    small.context = PAGES * PAGE_TOKENS;
    small.batch = PROMPT_ROWS;
    small.parallel = 1;
    small.observer = (stoker_observer){0};
    const plan_request request = {self->front, &small, self->request->fingerprint};
    engine_plan plan;
    runner *loaded;
    TRY(plan_for_device(&request, target, &plan, error));
    step_limits *limits = &plan.options.limits;
    for (page_pool pool = 0; pool < POOL_COUNT; pool++)
        limits->pages[pool] = limits->pages[pool] ? PAGES : 0;
    limits->states = MIN(limits->states, 1);
    TRY(target->backend->load(target, self->front, &plan.options, &loaded, error));
    /* The first turn may build kernels. */
    stoker_status status = STOKER_OK;
    for (uint64_t turn = 1; turn <= 2 && status == STOKER_OK; turn++)
        status = run_turn(self, target->backend, loaded, turn, seconds, error);
    target->backend->free(loaded);
    TRY(status);
    if (!self->has_expected)
        memcpy(self->expected, self->found,
               OUTPUTS * (size_t)self->front->vocabulary * sizeof *self->found);
    else if (!rows_agree(self, 0, PROMPT_OUTPUTS) || !rows_agree(self, PROMPT_OUTPUTS, REPLY_ROWS))
        return FAIL(error, STOKER_DEVICE, "its results differ from the CPU's");
    self->has_expected = true;
    return STOKER_OK;
}

/* A failure may pass, so only times are kept. */
static void enter(race *self, race_entry *entry) {
    stoker_error fault;
    report(&self->request->options->observer, STOKER_LOG_INFO, "timing %s on this model, once",
           entry->target.name);
    if (measure(self, &entry->target, &entry->seconds, &fault) != STOKER_OK) {
        entry->seconds = 0;
        snprintf(entry->fault, sizeof entry->fault, "%.159s", fault.message);
        return;
    }
    const char *path = record_path(self, &entry->target);
    const char *text = arena_printf(&self->memory, "%lld\n", (long long)ceil(entry->seconds * 1e9));
    if (path && text)
        file_write(path, FILE_REPLACE | FILE_PRIVATE, slice_of(text), NULL);
}

static stoker_status run_race(race *self, race_entry *entries, int count, stoker_error *error) {
    TRY(copy_front(self->request->model, &self->front, error));
    bool all_known = true;
    for (int i = 0; i < count; i++)
        all_known &= (entries[i].seconds = recall(record_path(self, &entries[i].target))) > 0;
    if (all_known)
        return STOKER_OK;
    self->expected = ARENA_NEW(&self->memory, float, OUTPUTS *(size_t)self->front->vocabulary);
    self->found = ARENA_NEW(&self->memory, float, OUTPUTS *(size_t)self->front->vocabulary);
    if (self->memory.failed)
        return FAIL_MEMORY(error);
    uint64_t random = 1;
    for (size_t i = 0; i < COUNT_OF(self->tokens); i++)
        self->tokens[i] =
            (int32_t)random_below(&random, (uint32_t)self->front->nodes.items[0].embed.table.rows);
    for (int i = 0; i < count; i++)
        if (i == 0 || entries[i].seconds == 0)
            enter(self, &entries[i]);
    return STOKER_OK;
}

stoker_status race_devices(const plan_request *request, race_entry *entries, int count,
                           stoker_error *error) {
    race self = {.request = request};
    const stoker_status status = run_race(&self, entries, count, error);
    graph_free(self.front);
    arena_free(&self.memory);
    return status;
}
