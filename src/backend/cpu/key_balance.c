/* Making keys fit 8 bits. A score is unchanged if each channel of the key is multiplied by some
 * factor and that of the query divided by it, and if both are then turned alike. Factors that make
 * the two equally large take out outlier channels; a Hadamard turn then spreads what is left.
 *
 * The sizes of the channels are estimated from the weights, so they need no text and are the same
 * in every run. */
#include "backend/cpu/runner.h"
#include "base/random.h"

#include <math.h>

enum { SAMPLED_COLUMNS = 2 * BLOCK_COLUMNS };

/* The mean square of one output of a projection, for inputs of mean square 1. */
static float output_energy(const project_op *op, int column, bool with_weights) {
    const matrix *part = op->parts;
    for (; column >= part->rows; part++)
        column -= part->rows;
    const float bias = part->bias ? part->bias[column] : 0;
    if (!with_weights)
        return bias * bias;
    const int count = MIN(part->columns, SAMPLED_COLUMNS);
    float weights[SAMPLED_COLUMNS], sums[8] = {0}, total = 0;
    type_decode(part->source->type, matrix_row(part, column), weights, (size_t)count);
    for (int i = 0; op->norm.weight && i < count; i++)
        weights[i] *= op->norm.weight[i];
    for (int i = 0; i + 8 <= count; i += 8)
        for (int lane = 0; lane < 8; lane++)
            sums[lane] += weights[i + lane] * weights[i + lane];
    for (int lane = 0; lane < 8; lane++)
        total += sums[lane];
    const float scale = part->scales ? part->scales[0] : 1;
    return total * scale * scale * (float)part->columns / (float)count + bias * bias;
}

static void mix_pairs(const rope *form, float *energy) {
    for (int i = 0; i < form->pairs; i++) {
        float *a = energy + form->offset + (form->adjacent ? 2 * i : i);
        float *b = a + (form->adjacent ? 1 : form->pairs);
        *a = *b = (*a + *b) / 2;
    }
}

/* The channels of a query or key head as it is rounded. Without weights, only what biases and the
 * head's norm tell. */
static void head_energy(const graph *model, const attention_op *op, bool is_key, int head,
                        bool with_weights, float *energy) {
    const value input = is_key ? op->k : op->q;
    const norm *head_norm = is_key ? &op->k_norm : &op->q_norm;
    const node *source = &model->nodes.items[input.node];
    const int size = model->caches.items[op->cache].key_size;
    const bool is_known = source->kind == OP_PROJECT &&
                          source->project.activation.kind == ACTIVATION_NONE &&
                          (with_weights || !head_norm->width);
    float mean = 0;
    for (int i = 0; i < size; i++) {
        energy[i] =
            is_known ? output_energy(&source->project, input.offset + head * size + i, with_weights)
                     : 1;
        mean += i < head_norm->width ? energy[i] / (float)head_norm->width : 0;
    }
    if (op->norm_after_rope)
        mix_pairs(&op->rope, energy);
    for (int i = 0; i < head_norm->width; i++) {
        const float weight = head_norm->weight ? head_norm->weight[i] : 1;
        energy[i] *= weight * weight / (mean + head_norm->epsilon);
    }
    if (!op->norm_after_rope)
        mix_pairs(&op->rope, energy);
}

/* Of a KV head's key, and of its queries on average. */
static void group_energy(const graph *model, const attention_op *op, int kv_head, bool with_weights,
                         float *key, float *query) {
    const kv_cache *cache = &model->caches.items[op->cache];
    const int group = op->heads / cache->kv_heads;
    head_energy(model, op, true, kv_head, with_weights, key);
    memset(query, 0, (size_t)cache->key_size * sizeof *query);
    for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
        float one[MAX_HEAD_SIZE];
        head_energy(model, op, false, head, with_weights, one);
        for (int i = 0; i < cache->key_size; i++)
            query[i] += one[i] / (float)group;
    }
}

bool cpu_keys_fit_8_bits(const graph *model, const attention_op *op) {
    /* Rounding both sides moves a score by about this share of |q| |k| / sqrt(size). */
    const float rounding = 0.009F, most_noise = 0.05F;
    const kv_cache *cache = &model->caches.items[op->cache];
    for (int kv_head = 0; kv_head < cache->kv_heads; kv_head++) {
        float key[MAX_HEAD_SIZE], query[MAX_HEAD_SIZE], balanced_lengths = 0;
        group_energy(model, op, kv_head, false, key, query);
        for (int i = 0; i < cache->key_size; i++)
            balanced_lengths += sqrtf(key[i] * query[i]);
        if (rounding * op->scale * balanced_lengths / sqrtf((float)cache->key_size) > most_noise)
            return false;
    }
    return true;
}

static void balance_cache(void *context, size_t index, int worker) {
    (void)worker;
    const cpu_runner *self = context;
    const cache_plan *plan = &self->caches[index];
    const kv_cache *cache = &self->model->caches.items[index];
    const int size = cache->key_size, spread = spread_size(size);
    uint64_t seed = 0;
    for (int kv_head = 0; plan->factors && kv_head < cache->kv_heads; kv_head++) {
        float key[MAX_HEAD_SIZE], query[MAX_HEAD_SIZE];
        group_energy(self->model, plan->filler, kv_head, true, key, query);
        float *factors = plan->factors + 2 * kv_head * size;
        for (int i = 0; i < size; i++) {
            const float ratio = sqrtf(sqrtf(query[i] / key[i]));
            const float sign = random_next(&seed) & 1 ? 1 : -1;
            factors[i] = sign * (isnormal(ratio) ? CLAMP(ratio, 0x1p-10F, 0x1p10F) : 1);
            factors[size + i] = 1 / (factors[i] * (float)spread);
        }
    }
}

void cpu_balance_keys(cpu_runner *self) {
    for (size_t i = 0; i < self->model->caches.count; i++) {
        const kv_cache *cache = &self->model->caches.items[i];
        if (self->caches[i].head.key_bits == 8 && self->caches[i].filler)
            self->caches[i].factors =
                ARENA_NEW(&self->memory, float, 2 * (size_t)cache->kv_heads * cache->key_size);
    }
    thread_pool_for(self->pool, self->model->caches.count, balance_cache, self);
}
