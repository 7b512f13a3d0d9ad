/* Attention: the shape of its kernel for a head size, and the splits of the context. */
#include "backend/vulkan/plan.h"

enum { TUNED_HEAD_SIZE = 128, UNSPLIT_POSITIONS = 256, MOST_SPLITS = 256 };

typedef struct attention_job {
    const attention_op *op;
    const kv_cache *cache;
    const sequence_class *sequences;
    int positions; /* that a query may see */
    bool shallow;  /* there is so little work that only its latency counts */
    int group;     /* query heads for each KV head */
    struct attention_arguments arguments;
} attention_job;

static int padded(int size) {
    return ROUND_UP(size, HEAD_PADDING);
}

uint64_t cache_bytes(const kv_cache *cache) {
    return (uint64_t)cache->kv_heads * PAGE_TOKENS *
           (uint64_t)(padded(cache->key_size) + padded(cache->value_size)) * sizeof(uint16_t);
}

uint64_t cache_offset(const graph *model, int cache) {
    const kv_cache *caches = model->caches.items;
    uint64_t offset = 0;
    for (int i = 0; i < cache; i++)
        offset += !caches[i].window == !caches[cache].window ? cache_bytes(&caches[i]) : 0;
    return offset;
}

static int block_keys(const tiling *form) {
    return form->subgroups * form->row_tiles * form->n;
}

static int value_tiles(const tiling *form, int value_size) {
    return DIV_UP(padded(value_size), form->subgroups * form->n);
}

/* As attention.comp declares it. */
static bool attention_fits(const planner *self, const tiling *form, const kv_cache *cache) {
    const int numbers = form->tier == TIER_MATRIX ? 8 : 4, queries = form->token_tiles * form->m;
    const int staged =
        queries * ((padded(cache->key_size) / numbers | 1) + (block_keys(form) / numbers | 1));
    const int operands =
        form->tier == TIER_MATRIX && !form->direct ? form->subgroups * form->n * 2 : 0;
    return 16 * (staged + operands) + 24 * queries + 4 * form->subgroups * form->subgroup + 1280 <=
           self->info->shared_bytes;
}

/* Larger heads keep the tuned number of sums in each lane: by more subgroups, then fewer queries.
 */
static tiling shape_attention(const planner *self, const attention_job *job) {
    const int queries = job->sequences->most_rows * job->group;
    const tiling *reply = &self->choice->roles[ROLE_REPLY_ATTENTION];
    const tiling *tuned = queries <= reply->token_tiles * reply->m
                              ? reply
                              : &self->choice->roles[ROLE_PROMPT_ATTENTION];
    const int tuned_tiles = value_tiles(tuned, TUNED_HEAD_SIZE), size = job->cache->value_size;
    tiling form = *tuned;
    const int most_threads = MIN(job->shallow ? 512 : 256, self->info->most_threads);
    while ((job->shallow || value_tiles(&form, size) > tuned_tiles) && form.row_tiles > 1 &&
           form.subgroups * 2 * form.subgroup <= most_threads) {
        form.subgroups *= 2;
        form.row_tiles /= 2;
    }
    form.prefetch &=
        form.row_tiles * padded(job->cache->key_size) <= tuned->row_tiles * TUNED_HEAD_SIZE &&
        value_tiles(&form, size) <= tuned_tiles;
    while (form.token_tiles > 1 &&
           (form.token_tiles / 2 * form.m >= queries || !attention_fits(self, &form, job->cache) ||
            form.token_tiles * (form.row_tiles + value_tiles(&form, size)) >
                tuned->token_tiles * (tuned->row_tiles + tuned_tiles)))
        form.token_tiles /= 2;

    while (!attention_fits(self, &form, job->cache) && block_keys(&form) > PAGE_TOKENS)
        *(form.row_tiles > 1 ? &form.row_tiles : &form.subgroups) /= 2;
    return form;
}

static void describe_heads(const attention_job *job, kernel *key) {
    const attention_op *op = job->op;
    key->KEY_SIZE = (uint32_t)job->cache->key_size;
    key->VALUE_SIZE = (uint32_t)job->cache->value_size;
    key->KV_HEADS = (uint32_t)job->cache->kv_heads;
    key->HEAD_GROUP = (uint32_t)job->group;
    key->LATENT = job->cache->latent;
    key->Q_NORM = (uint32_t)op->q_norm.width;
    key->K_NORM = (uint32_t)op->k_norm.width;
    key->V_NORM = (uint32_t)op->v_norm.width;
    key->NORM_AFTER_ROPE = op->norm_after_rope;
    key->ROPE_PAIRS = (uint32_t)op->rope.pairs;
    key->ROPE_OFFSET = (uint32_t)op->rope.offset;
    key->ROPE_ADJACENT = op->rope.adjacent;
    const struct attention_arguments *at = &job->arguments;
    key->ALIGNED = (at->q | at->k | at->v) % 16 == 0 &&
                   (at->q_stride | at->k_stride | at->v_stride | key->KEY_SIZE | key->VALUE_SIZE |
                    key->ROPE_PAIRS | key->ROPE_OFFSET) %
                           4 ==
                       0;
}

static void plan_append(planner *self, const attention_job *job) {
    kernel key = simple_kernel(self, SHADER_APPEND, 128);
    describe_heads(job, &key);
    key.SHARES = (uint32_t)self->choice->roles[ROLE_PROMPT_ATTENTION].shares;
    key.CLUSTER = key.SUBGROUP;
    const int tokens = (int)(key.THREADS / key.CLUSTER);
    LAUNCH(self, key,
           ((grid){DIV_UP(job->sequences->most_rows, tokens), 2 * job->cache->kv_heads,
                   job->sequences->count}),
           job->arguments, 0);
}

static void plan_merge(planner *self, const attention_job *job) {
    const int splits = (int)job->arguments.splits;
    kernel key = simple_kernel(self, SHADER_MERGE, 256);
    describe_heads(job, &key);
    key.ALIGNED = job->cache->value_size % 4 == 0;
    key.CLUSTER = splits <= 8 ? 8 : key.THREADS;
    for (key.DEPTH = 1; (int)(key.DEPTH * key.CLUSTER / 8) < splits;)
        key.DEPTH *= 2;
    const int pieces = job->op->heads * padded(job->cache->value_size) / 32;
    LAUNCH(self, key,
           ((grid){DIV_UP(pieces, (int)(key.THREADS / key.CLUSTER)), job->sequences->most_rows,
                   job->sequences->count}),
           job->arguments, 0);
}

static int count_splits(const planner *self, const attention_job *job, const tiling *form,
                        int workgroups) {
    const uint64_t split_bytes = (uint64_t)job->sequences->count *
                                 (uint64_t)job->sequences->most_rows * (uint64_t)job->op->heads *
                                 (uint64_t)(padded(job->cache->value_size) + 4) * sizeof(float);
    const int room = (int)MIN(self->memory->scratch[SCRATCH_PARTIALS] / split_bytes,
                              65535 / (uint64_t)job->sequences->count);
    /* A split must be worth the pass that joins them, which costs more the more rows there are. */
    const int least_keys = MAX(block_keys(form), 2 * job->sequences->most_rows);
    const int wanted =
        MIN(self->choice->cores * form->waves / workgroups, job->positions / least_keys);
    return job->positions <= UNSPLIT_POSITIONS ? 1 : CLAMP(MIN(wanted, room), 1, MOST_SPLITS);
}

static void plan_class(planner *self, attention_job *job) {
    const sequence_class *sequences = job->sequences;
    const int window = job->cache->window;
    job->positions =
        window ? MIN(sequences->depth, window + sequences->most_rows) : sequences->depth;
    job->shallow = job->positions <= UNSPLIT_POSITIONS && self->shape.rows <= MAX_MATVEC_TOKENS &&
                   sequences->most_rows == 1;
    const tiling form = shape_attention(self, job);
    const int queries = sequences->most_rows * job->group, tile_queries = form.token_tiles * form.m;
    kernel key =
        tiled_kernel(form.tier == TIER_MATRIX ? SHADER_ATTENTION_MATRIX : SHADER_ATTENTION, &form);
    describe_heads(job, &key);
    key.SHALLOW = job->shallow;
    key.APPENDS = job->op->k.width && sequences->most_rows == 1;
    for (key.CLUSTER = key.SUBGROUP;
         key.CLUSTER > 8 && (int)(key.THREADS / key.CLUSTER) <
                                (key.APPENDS ? MIN(queries, tile_queries) : tile_queries);)
        key.CLUSTER /= 2;
    if (job->op->k.width && !key.APPENDS)
        plan_append(self, job);

    const int positions = job->positions;
    grid groups = {job->cache->kv_heads, DIV_UP(queries, tile_queries), sequences->count};
    const int splits = count_splits(self, job, &form, groups.x * groups.y * groups.z);
    job->arguments.splits = (uint32_t)splits;
    groups.z *= splits;
    /* It reaches about half the speed of a product. */
    const double bytes =
        (double)cache_bytes(job->cache) / PAGE_TOKENS * positions * sequences->count;
    LAUNCH(self, key, groups, job->arguments,
           1e-9 * bytes * (2.0 * queries / self->choice->gflops + 1.0 / self->choice->gigabytes));
    if (splits > 1)
        plan_merge(self, job);
    else if (key.SHALLOW)
        plan_warming(self);
}

void plan_attention(planner *self, const node *current, const node_weights *weights) {
    const attention_op *op = &current->attention;
    const kv_cache *cache = &self->model->caches.items[op->cache];
    const input_layout *inputs = &self->memory->inputs;
    const operand q = operand_of(self, op->q), k = operand_of(self, op->k),
                  v = operand_of(self, op->v);
    attention_job job = {.op = op, .cache = cache, .group = op->heads / cache->kv_heads};
    job.arguments = (struct attention_arguments){
        .sequences = self->inputs->start + inputs->sequences,
        .pages = self->inputs->start + inputs->tables[cache->window ? POOL_WINDOW : POOL_FULL],
        .parameters = weights->vectors[0]->start,
        .q = q.start,
        .k = k.start,
        .v = v.start,
        .result = result_of(self, current).start,
        .partials = scratch_start(self, SCRATCH_PARTIALS),
        .q_stride = q.stride,
        .k_stride = k.stride,
        .v_stride = v.stride,
        .cache_offset = (uint32_t)cache_offset(self->model, op->cache),
        .table_stride = (uint32_t)inputs->table_stride,
        .window = (uint32_t)cache->window,
        .growth_period = (uint32_t)MAX(op->query_growth_period, 0),
        .scale = op->scale,
        .magnitude = op->rope.magnitude,
        .growth = op->query_growth,
        .q_epsilon = op->q_norm.epsilon,
        .k_epsilon = op->k_norm.epsilon,
        .v_epsilon = op->v_norm.epsilon,
    };
    for (job.sequences = self->shape.classes; job.sequences < self->shape.classes + 2;
         job.sequences++) {
        const size_t count = (size_t)job.sequences->count;
        job.arguments.most_rows = (uint32_t)job.sequences->most_rows;
        if (count > 0)
            plan_class(self, &job);
        job.arguments.sequences += count * sizeof(struct sequence_info);
        job.arguments.pages += count * (size_t)inputs->table_stride * sizeof(struct page_place);
    }
}
