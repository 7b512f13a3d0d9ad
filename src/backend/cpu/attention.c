/* Attention: appending to the cache, and cutting the rest into tasks.
 *
 * A tile is some rows of one sequence with all the query heads of one KV head, so that a page is
 * read once for all of them. A tile attends to each segment apart and merges the parts in order.
 * When tiles are too few for the threads, as in decoding, their segments become tasks. */
#include "backend/cpu/kernels/page.h"
#include "backend/cpu/runner.h"
#include "graph/formulas.h"

enum { TILE_QUERIES = 96, SPLIT_BYTES = 8 << 20, TILES_PER_THREAD = 8 };

head_layout head_layout_of(const kv_cache *cache, int key_bits, int value_bits) {
    head_layout head = {
        .key_size = cache->key_size,
        .value_size = cache->value_size,
        .key_bits = cache->latent ? 16 : key_bits,
        .value_bits = cache->latent ? 16 : value_bits,
        .latent = cache->latent,
        .padded_values = ROUND_UP(cache->value_size, VALUE_PADDING),
    };
    head.key_steps = DIV_UP(head.key_size * head.key_bits, 32);
    head.values_at = sizeof(page_head) + (size_t)head.key_steps * PAGE_TOKENS * sizeof(int32_t);
    const size_t value_words = (size_t)head.padded_values * value_steps(head.value_bits);
    head.bytes = head.values_at + (head.latent ? 0 : value_words * sizeof(int32_t));
    return head;
}

static bool turns_alike(const rope *a, const rope *b) {
    return a->pairs == b->pairs && a->magnitude == b->magnitude &&
           (!a->pairs || memcmp((const void *)a->frequencies, (const void *)b->frequencies,
                                (size_t)a->pairs * sizeof(float)) == 0);
}

static int find_turn_table(cpu_runner *self, const rope *form) {
    int table = 0;
    while (table < self->turn_table_count && !turns_alike(self->turn_tables[table].form, form))
        table++;
    if (table == self->turn_table_count)
        self->turn_tables[self->turn_table_count++].form = form;
    return table;
}

void cpu_plan_caches(cpu_runner *self, int key_bits, int value_bits) {
    const graph *model = self->model;
    for (size_t i = 0; i < model->nodes.count; i++) {
        const attention_op *op = &model->nodes.items[i].attention;
        if (model->nodes.items[i].kind != OP_ATTENTION)
            continue;
        self->nodes[i].turns = find_turn_table(self, &op->rope);
        if (!op->k.width)
            continue;
        const kv_cache *cache = &model->caches.items[op->cache];
        const int own_bits = key_bits ? key_bits : cpu_keys_fit_8_bits(model, op) ? 8 : 16;
        cache_plan *plan = &self->caches[op->cache];
        plan->filler = op;
        plan->head = head_layout_of(cache, own_bits, value_bits);
        plan->pool = cache->window ? POOL_WINDOW : POOL_FULL;
        plan->offset = self->page_bytes[plan->pool];
        self->page_bytes[plan->pool] += (size_t)cache->kv_heads * plan->head.bytes;
    }
}

static void fill_turns(void *context, size_t first, size_t end, int worker) {
    (void)worker;
    const cpu_runner *self = context;
    for (int table = 0; table < self->turn_table_count; table++) {
        const rope *form = self->turn_tables[table].form;
        for (size_t row = first; row < end; row++) {
            float *turns = self->turn_tables[table].rows + row * 2 * form->pairs;
            for (int i = 0; i < form->pairs; i++) {
                const double angle = (double)self->places[row].position * form->frequencies[i];
                turns[i] = (float)cos(angle) * form->magnitude;
                turns[form->pairs + i] = (float)sin(angle) * form->magnitude;
            }
        }
    }
}

void cpu_fill_turn_tables(cpu_runner *self) {
    cpu_for_ranges(self, (size_t)self->rows->row_count, 8, fill_turns, self);
}

typedef struct query_tile {
    const step_sequence *sequence;
    int first_row, rows, kv_head;
    int first_page, end_page;
    int first_task; /* when split: one task for each segment */
    uint8_t *parts; /* when split: [segment][query] */
} query_tile;

typedef struct attention_job {
    const node_run *run;
    const attention_op *op;
    const kv_cache *cache;
    const cache_plan *plan;
    int group, tile_rows;
    query_tile *tiles;
    int tile_count;
    uint8_t *split_parts;
} attention_job;

typedef struct tile_space {
    uint8_t *queries, *results, *parts;
    void *scratch;
} tile_space;

static attention_job carve_job(const node_run *run, carver *area) {
    const attention_op *op = &run->node->attention;
    attention_job job = {run, op, &run->runner->model->caches.items[op->cache],
                         &run->runner->caches[op->cache]};
    job.group = op->heads / job.cache->kv_heads;
    job.tile_rows = MAX(TILE_QUERIES / job.group, 1);
    job.tiles = CARVE(area, query_tile, (size_t)run->rows * job.cache->kv_heads);
    job.split_parts = carve(area, SPLIT_BYTES);
    return job;
}

static tile_space carve_space(const attention_job *job, carver area, size_t *used) {
    const head_layout *head = &job->plan->head;
    const int queries = job->tile_rows * job->group;
    tile_space space;
    space.queries = carve(&area, queries * query_bytes(head));
    space.results = carve(&area, queries * partial_bytes(head));
    space.parts = carve(&area, queries * partial_bytes(head));
    space.scratch = carve(&area, attend_scratch_bytes(head, queries));
    if (used)
        *used = area.used;
    return space;
}

static uint8_t *head_in_page_zero(const attention_job *job, int kv_head) {
    return job->run->runner->pages[job->plan->pool] + job->plan->offset +
           kv_head * job->plan->head.bytes;
}

/* A key, or else query `head`, as it is about to be rounded. */
static void prepare_head(const attention_job *job, bool is_key, int row, int head, float *out) {
    const cpu_runner *self = job->run->runner;
    const attention_op *op = job->op;
    const norm *head_norm = is_key ? &op->k_norm : &op->q_norm;
    const float *turns =
        self->turn_tables[job->run->plan->turns].rows + (size_t)row * 2 * op->rope.pairs;
    const int size = job->cache->key_size;
    memcpy(out, view_row(view_of(self, is_key ? op->k : op->q), (size_t)row) + head * size,
           (size_t)size * sizeof *out);
    if (head_norm->width && !op->norm_after_rope)
        self->kernels.norm(head_norm, out, out);
    self->kernels.rotate(&op->rope, turns, out);
    if (head_norm->width && op->norm_after_rope)
        self->kernels.norm(head_norm, out, out);
    if (job->plan->factors)
        self->kernels.spread(job->plan->factors +
                                 (is_key ? 2 * head : 2 * (head / job->group) + 1) * size,
                             size, out);
}

/* Neighbouring positions share words, so one task takes all that a step adds to a head's page. */
static void append_pages(void *context, size_t first, size_t end, int worker) {
    (void)worker;
    const attention_job *job = context;
    const cpu_runner *self = job->run->runner;
    const head_layout *head = &job->plan->head;
    float numbers[MAX_HEAD_SIZE];
    for (size_t item = first; item < end; item++) {
        const int kv_head = (int)(item / job->run->rows);
        int row = (int)(item % job->run->rows), position = self->places[row].position;
        const step_sequence *sequence = self->places[row].sequence;
        if (row != sequence->first_row && position % PAGE_TOKENS != 0)
            continue;
        uint8_t *page = head_in_page_zero(job, kv_head) +
                        sequence->pages[job->plan->pool][position / PAGE_TOKENS] *
                            self->page_bytes[job->plan->pool];
        const int end_row = sequence->first_row + sequence->row_count;
        for (int slot = position % PAGE_TOKENS; slot < PAGE_TOKENS && row < end_row;
             slot++, row++) {
            prepare_head(job, true, row, kv_head, numbers);
            self->kernels.store_key(head, numbers, page, slot);
            if (head->latent)
                continue;
            memcpy(numbers,
                   view_row(view_of(self, job->op->v), (size_t)row) + kv_head * head->value_size,
                   (size_t)head->value_size * sizeof *numbers);
            if (job->op->v_norm.width)
                self->kernels.norm(&job->op->v_norm, numbers, numbers);
            self->kernels.store_value(head, numbers, page, slot);
        }
    }
}

static int first_visible(const kv_cache *cache, int position) {
    return cache->window ? MAX(position + 1 - cache->window, 0) : 0;
}

static int segment_count(const query_tile *tile) {
    return (tile->end_page - 1) / SEGMENT_PAGES + 1 - tile->first_page / SEGMENT_PAGES;
}

static size_t parts_bytes(const attention_job *job, const query_tile *tile) {
    return (size_t)tile->rows * job->group * partial_bytes(&job->plan->head);
}

static void pack_queries(const attention_job *job, const query_tile *tile, uint8_t *queries) {
    const cpu_runner *self = job->run->runner;
    float numbers[MAX_HEAD_SIZE];
    for (int row = tile->first_row; row < tile->first_row + tile->rows; row++) {
        const int position = self->places[row].position;
        const float scale = attention_scale(job->op, position);
        for (int i = 0; i < job->group; i++, queries += query_bytes(&job->plan->head)) {
            packed_query *query = (packed_query *)queries;
            prepare_head(job, false, row, tile->kv_head * job->group + i, numbers);
            self->kernels.pack_query(&job->plan->head, numbers, scale, query);
            query->first = first_visible(job->cache, position);
            query->last = position;
        }
    }
}

static void attend_segment(const attention_job *job, const query_tile *tile, int index,
                           const tile_space *space, uint8_t *parts) {
    const int first_page = (tile->first_page / SEGMENT_PAGES + index) * SEGMENT_PAGES;
    job->run->kernels->attend(&(attend_call){
        .head = &job->plan->head,
        .queries = space->queries,
        .query_count = tile->rows * job->group,
        .head_in_page_zero = head_in_page_zero(job, tile->kv_head),
        .page_bytes = job->run->runner->page_bytes[job->plan->pool],
        .pages = tile->sequence->pages[job->plan->pool],
        .first_page = MAX(first_page, tile->first_page),
        .end_page = MIN(first_page + SEGMENT_PAGES, tile->end_page),
        .last_page = tile->end_page - 1,
        .partials = parts,
        .scratch = space->scratch,
    });
}

static void merge_parts(const attention_job *job, const query_tile *tile, uint8_t *results,
                        const uint8_t *parts) {
    const head_layout *head = &job->plan->head;
    for (size_t at = 0; at < parts_bytes(job, tile); at += partial_bytes(head))
        job->run->kernels->merge(head, (partial_result *)(results + at),
                                 (const partial_result *)(parts + at));
}

static void write_results(const attention_job *job, const query_tile *tile,
                          const uint8_t *results) {
    const head_layout *head = &job->plan->head;
    for (int i = 0; i < tile->rows * job->group; i++, results += partial_bytes(head)) {
        const partial_result *result = (const partial_result *)results;
        const int query_head = tile->kv_head * job->group + i % job->group;
        const float sink =
            job->op->sinks ? exp2f(job->op->sinks[query_head] * (float)M_LOG2E - result->shift) : 0;
        float *y = job->run->y +
                   (size_t)(tile->first_row + i / job->group) * job->run->node->width +
                   query_head * head->value_size;
        job->run->kernels->combine(result->sum, 1 / (result->total + sink), NULL, 0, y,
                                   (size_t)head->value_size);
    }
}

/* Later rows see more, so they go first. */
static void attend_tile(void *context, size_t index, int worker) {
    const attention_job *job = context;
    const query_tile *tile = &job->tiles[job->tile_count - 1 - index];
    const tile_space space = carve_space(job, private_area(job->run->runner, worker), NULL);
    pack_queries(job, tile, space.queries);
    attend_segment(job, tile, 0, &space, space.results);
    for (int segment = 1; segment < segment_count(tile); segment++) {
        attend_segment(job, tile, segment, &space, space.parts);
        merge_parts(job, tile, space.results, space.parts);
    }
    write_results(job, tile, space.results);
}

static void attend_segments(void *context, size_t first, size_t end, int worker) {
    const attention_job *job = context;
    const tile_space space = carve_space(job, private_area(job->run->runner, worker), NULL);
    for (const query_tile *tile = job->tiles; first < end; tile++) {
        const size_t tile_end = MIN((size_t)(tile->first_task + segment_count(tile)), end);
        if (first < tile_end)
            pack_queries(job, tile, space.queries);
        for (; first < tile_end; first++) {
            const int segment = (int)first - tile->first_task;
            attend_segment(job, tile, segment, &space,
                           tile->parts + segment * parts_bytes(job, tile));
        }
    }
}

static void merge_tile(void *context, size_t index, int worker) {
    (void)worker;
    const attention_job *job = context;
    const query_tile *tile = &job->tiles[index];
    for (int segment = 1; segment < segment_count(tile); segment++)
        merge_parts(job, tile, tile->parts, tile->parts + segment * parts_bytes(job, tile));
    write_results(job, tile, tile->parts);
}

static void add_tiles(attention_job *job, const step_sequence *sequence) {
    /* After the last attention that fills a cache, only the rows that need logits are read. */
    const int skipped =
        job->run->plan->only_outputs ? sequence->row_count - sequence->output_count : 0;
    for (int kv_head = 0; kv_head < job->cache->kv_heads; kv_head++)
        for (int first = skipped; first < sequence->row_count; first += job->tile_rows) {
            const int rows = MIN(sequence->row_count - first, job->tile_rows);
            const int position = sequence->position + first;
            job->tiles[job->tile_count++] = (query_tile){
                .sequence = sequence,
                .first_row = sequence->first_row + first,
                .rows = rows,
                .kv_head = kv_head,
                .first_page = first_visible(job->cache, position) / PAGE_TOKENS,
                .end_page = DIV_UP(position + rows, PAGE_TOKENS),
            };
        }
}

/* Returns the number of tasks, or 0 if the tiles are better left whole. */
static int split_tiles(attention_job *job) {
    if (job->tile_count >= TILES_PER_THREAD * job->run->runner->threads)
        return 0;
    int tasks = 0;
    size_t bytes = 0;
    for (query_tile *tile = job->tiles; tile < job->tiles + job->tile_count; tile++) {
        tile->first_task = tasks;
        tile->parts = job->split_parts + bytes;
        tasks += segment_count(tile);
        bytes += segment_count(tile) * parts_bytes(job, tile);
        if (bytes > SPLIT_BYTES)
            return 0;
    }
    return tasks > job->tile_count ? tasks : 0;
}

static void measure_attention(const node_run *run, carver *shared, carver *private) {
    const attention_job job = carve_job(run, shared);
    carve_space(&job, *private, &private->used);
}

static void run_attention(const node_run *run) {
    const cpu_runner *self = run->runner;
    attention_job job = carve_job(run, &(carver){self->shared});
    if (job.op->k.width)
        cpu_for_ranges(self, (size_t)run->rows * job.cache->kv_heads, 2, append_pages, &job);
    for (int i = 0; i < self->rows->sequence_count; i++)
        add_tiles(&job, &self->rows->sequences[i]);
    const int tasks = split_tiles(&job);
    if (tasks)
        cpu_for_ranges(self, (size_t)tasks, 1, attend_segments, &job);
    thread_pool_for(self->pool, (size_t)job.tile_count, tasks ? merge_tile : attend_tile, &job);
}

const node_kind cpu_attention = {measure_attention, run_attention};
