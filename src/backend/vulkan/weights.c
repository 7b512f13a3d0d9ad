/* Lays out the weights. */
#include "backend/vulkan/weights.h"

#include "backend/vulkan/formats.h"

#include <math.h>
#include <stdlib.h>

enum { REGION_ALIGNMENT = 256 };

static region *add_region(gpu_weights *self, region added) {
    region *kept = ARENA_NEW(&self->memory, region, 1);
    if (!kept || !ARRAY_PUSH(&self->regions, kept)) {
        self->memory.failed = true;
        return NULL;
    }
    *kept = added;
    kept->offset = self->size;
    self->size += ROUND_UP(added.size, REGION_ALIGNMENT);
    return kept;
}

static const region *add_floats(gpu_weights *self, const float *floats, size_t count) {
    return floats ? add_region(self, (region){.size = count * sizeof *floats, .data = floats})
                  : NULL;
}

static void write_norm(const norm *form, float *out) {
    for (int i = 0; i < form->width; i++)
        out[i] = form->weight ? form->weight[i] : 1;
}

static const region *add_norm(gpu_weights *self, const norm *form) {
    float *weights = form->width ? ARENA_NEW(&self->memory, float, (size_t)form->width) : NULL;
    if (weights)
        write_norm(form, weights);
    return add_floats(self, weights, (size_t)form->width);
}

static void write_frequencies(const rope *turn, uint32_t *low, uint32_t *high) {
    for (int i = 0; i < 2 * turn->pairs; i++) {
        const bool first = turn->adjacent ? i % 2 == 0 : i < turn->pairs;
        const double turns =
            turn->frequencies[turn->adjacent ? i / 2 : i % turn->pairs] / (2 * M_PI);
        const uint64_t fraction =
            isfinite(turns) ? (uint64_t)ldexp(turns - floor(turns), 63) << 1 : 0;
        const uint64_t directed = first ? -fraction : fraction;
        low[turn->offset + i] = (uint32_t)directed;
        high[turn->offset + i] = (uint32_t)(directed >> 32);
    }
}

/* As attention_arguments describes them. */
static const region *add_attention_parameters(gpu_weights *self, const attention_op *op,
                                              const kv_cache *cache) {
    const size_t key = ROUND_UP((size_t)cache->key_size, HEAD_PADDING);
    const size_t sinks = 4 * key + ROUND_UP((size_t)cache->value_size, HEAD_PADDING);
    float *parameters = ARENA_NEW(&self->memory, float, sinks + op->heads);
    if (!parameters)
        return NULL;
    write_frequencies(&op->rope, (uint32_t *)parameters, (uint32_t *)parameters + key);
    write_norm(&op->q_norm, parameters + 2 * key);
    write_norm(&op->k_norm, parameters + 3 * key);
    write_norm(&op->v_norm, parameters + 4 * key);
    for (int i = 0; i < op->heads; i++)
        parameters[sinks + i] = op->sinks ? MAX(op->sinks[i], -1e29F) : -1e29F;
    return add_floats(self, parameters, sinks + op->heads);
}

static const region *add_codebook(gpu_weights *self, tensor_type type) {
    const size_t size = codebook_bytes(type);
    uint8_t *table =
        size && !self->codebooks[type] ? ARENA_NEW(&self->memory, uint8_t, size) : NULL;
    if (table) {
        codebook_write(type, table);
        self->codebooks[type] = add_region(self, (region){.size = size, .data = table});
    }
    return self->codebooks[type];
}

const matrix *gpu_matrix_source(const gpu_matrix *self, int stacked, int row, int64_t *source_row) {
    const matrix *part = self->parts;
    row += self->first_row;
    if (self->gated) {
        part += row % 2;
        row /= 2;
    }
    while (row >= part->rows)
        row -= part++->rows;
    *source_row = (int64_t)stacked * part->rows + row;
    return part;
}

static const region *add_affine(gpu_weights *self, const gpu_matrix *weights) {
    bool needed = false;
    for (int i = 0; i < weights->part_count; i++)
        needed |= weights->parts[i].scales || weights->parts[i].bias;
    const size_t count = 2 * (size_t)weights->count * (size_t)weights->rows;
    float *pairs = needed ? ARENA_NEW(&self->memory, float, count) : NULL, *next = pairs;
    for (int stacked = 0; pairs && stacked < weights->count; stacked++)
        for (int row = 0; row < weights->rows; row++) {
            int64_t source_row;
            const matrix *part = gpu_matrix_source(weights, stacked, row, &source_row);
            *next++ = part->scales ? part->scales[stacked] : 1;
            *next++ = part->bias ? part->bias[source_row] : 0;
        }
    return add_floats(self, pairs, count);
}

static bool same_rows(const gpu_matrix *a, const gpu_matrix *b) {
    const matrix *x = a->parts, *y = b->parts;
    return a->part_count == 1 && b->part_count == 1 && a->first_row == b->first_row &&
           a->rows == b->rows && a->count == b->count && x->source == y->source &&
           x->first_row == y->first_row && x->run_rows == y->run_rows &&
           x->run_stride == y->run_stride;
}

static uint64_t stored_bytes(const gpu_matrix *weights) {
    return ((uint64_t)DIV_UP(weights->rows, TILE_ROWS) * (uint64_t)weights->count +
            MAX_MATVEC_TILES - 1) *
           tile_bytes(weights->type, weights->columns);
}

/* A tied embedding and output share their tiles. */
static const region *add_tiles(gpu_weights *self, gpu_matrix *weights) {
    for (size_t i = 0; i < self->regions.count; i++)
        if (self->regions.items[i]->matrix && same_rows(self->regions.items[i]->matrix, weights))
            return self->regions.items[i];
    return add_region(self, (region){.size = stored_bytes(weights), .matrix = weights});
}

/* Adds `whole`, in pieces if it is a single matrix and too large for a buffer. */
static void add_matrix(gpu_weights *self, gpu_product *product, gpu_matrix whole) {
    const uint64_t pieces =
        whole.count > 1 ? 1 : DIV_UP(stored_bytes(&whole), self->largest_buffer / 8 * 7);
    const int piece_rows =
        ROUND_UP(DIV_UP(whole.rows, (int)MIN(pieces, (uint64_t)whole.rows)), TILE_ROWS);
    gpu_matrix **listed = ARENA_NEW(&self->memory, gpu_matrix *, (size_t)product->count + pieces);
    if (!listed)
        return;
    for (int i = 0; i < product->count; i++)
        listed[i] = product->matrices[i];
    product->matrices = listed;
    for (int first = 0; first < whole.rows; first += piece_rows) {
        gpu_matrix *piece = ARENA_NEW(&self->memory, gpu_matrix, 1);
        if (!piece)
            return;
        *piece = whole;
        piece->first_row = first;
        piece->rows = MIN(piece_rows, whole.rows - first);
        piece->first_result = product->rows;
        piece->codebook = add_codebook(self, whole.type);
        piece->affine = add_affine(self, piece);
        piece->tiles = add_tiles(self, piece);
        product->matrices[product->count++] = piece;
        product->rows += piece->rows;
    }
}

static gpu_product add_product(gpu_weights *self, const matrix *parts, int part_count, bool gated) {
    gpu_product product = {0};
    for (int first = 0, end = 0; first < part_count; first = end) {
        gpu_matrix whole = {.parts = parts + first,
                            .type = parts[first].source->type,
                            .columns = parts[first].columns,
                            .count = parts[first].count};
        while (end < part_count && parts[end].source->type == whole.type)
            whole.rows += parts[end++].rows;
        whole.part_count = end - first;
        whole.gated = gated && whole.part_count == 2;
        add_matrix(self, &product, whole);
    }
    return product;
}

static node_weights add_experts(gpu_weights *self, const experts_op *op) {
    const matrix *gate_and_up =
        arena_copy(&self->memory, (matrix[]){op->gate, op->up}, 2 * sizeof(matrix));
    node_weights added = {.norm = add_norm(self, &op->norm)};
    added.vectors[0] = add_floats(self, op->routing.choice_bias, (size_t)op->logits.width);
    added.product = add_product(self, gate_and_up, gate_and_up ? 2 : 0, true);
    added.down = add_product(self, &op->down, 1, false);
    return added;
}

static node_weights add_node(gpu_weights *self, const graph *model, const node *current) {
    node_weights added = {0};
    switch (current->kind) {
    case OP_EMBED:
        added.product = add_product(self, &current->embed.table, 1, false);
        break;
    case OP_NORM:
        added.norm = add_norm(self, &current->norm.norm);
        break;
    case OP_PROJECT:
        added.norm = add_norm(self, &current->project.norm);
        added.product = add_product(self, current->project.parts, current->project.part_count,
                                    current->project.activation.kind != ACTIVATION_NONE);
        break;
    case OP_HEAD_PROJECT:
        added.product = add_product(self, &current->head_project.weights, 1, false);
        break;
    case OP_ATTENTION:
        added.vectors[0] = add_attention_parameters(self, &current->attention,
                                                    &model->caches.items[current->attention.cache]);
        break;
    case OP_EXPERTS:
        return add_experts(self, &current->experts);
    case OP_CONVOLVE:
        added.vectors[0] = add_floats(self, current->convolve.weights,
                                      (size_t)current->width * (size_t)current->convolve.taps);
        break;
    case OP_DELTA:
        added.vectors[0] =
            add_floats(self, current->delta.decay_rate, (size_t)current->delta.value_heads);
        added.vectors[1] =
            add_floats(self, current->delta.decay_bias, (size_t)current->delta.decay.width);
        break;
    default:
        break;
    }
    return added;
}

stoker_status gpu_weights_lay_out(gpu_weights *self, const graph *model, uint64_t largest_buffer,
                                  stoker_error *error) {
    /* Some drivers are slow or wrong above 1 GB, so only a stack of experts may need more. */
    *self = (gpu_weights){.largest_buffer = MIN(largest_buffer, 1000000000)};
    self->nodes = ARENA_NEW(&self->memory, node_weights, model->nodes.count);
    for (size_t i = 0; i < model->nodes.count && !self->memory.failed; i++)
        self->nodes[i] = add_node(self, model, &model->nodes.items[i]);
    if (self->memory.failed)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < self->regions.count; i++) {
        const region *place = self->regions.items[i];
        if (place->size > largest_buffer)
            return FAIL(error, STOKER_UNSUPPORTED,
                        "%s needs a buffer of %s, and the GPU's largest is %s",
                        place->matrix ? place->matrix->parts->source->name : "a vector",
                        size_text_of(place->size).text, size_text_of(largest_buffer).text);
    }
    return STOKER_OK;
}

void gpu_weights_free(gpu_weights *self, const gpu *owner) {
    for (size_t i = 0; i < self->buffer_count; i++)
        gpu_buffer_free(owner, &self->buffers[i]);
    free(self->regions.items);
    arena_free(&self->memory);
    *self = (gpu_weights){0};
}
