#include "format/quantize.h"

#include "base/machine.h"
#include "base/thread_pool.h"
#include "format/encode.h"
#include "format/gguf.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>

/* ---- Recipes ---- */

typedef enum mix {
    MIX_NONE,    /* every matrix alike */
    MIX_OUTPUT,  /* more bits for the output matrix */
    MIX_MEDIUM,  /* also for value and down projections in half of the layers */
    MIX_FOREIGN, /* we only know its name */
} mix;

typedef struct recipe {
    const char *name;
    uint32_t file_type; /* the value of general.file_type */
    tensor_type main;
    mix mix;
} recipe;

static const recipe recipes[] = {
    {"F32", 0, TYPE_F32, MIX_NONE},         {"F16", 1, TYPE_F16, MIX_NONE},
    {"BF16", 32, TYPE_BF16, MIX_NONE},      {"Q8_0", 7, TYPE_Q8_0, MIX_NONE},
    {"Q6_K", 18, TYPE_Q6_K, MIX_NONE},      {"Q5_K_M", 17, TYPE_Q5_K, MIX_MEDIUM},
    {"Q5_K_S", 16, TYPE_Q5_K, MIX_OUTPUT},  {"Q5_1", 9, TYPE_Q5_1, MIX_OUTPUT},
    {"Q5_0", 8, TYPE_Q5_0, MIX_OUTPUT},     {"Q4_K_M", 15, TYPE_Q4_K, MIX_MEDIUM},
    {"Q4_K_S", 14, TYPE_Q4_K, MIX_OUTPUT},  {"Q4_1", 3, TYPE_Q4_1, MIX_OUTPUT},
    {"Q4_0", 2, TYPE_Q4_0, MIX_OUTPUT},     {"Q3_K_S", 11, TYPE_Q3_K, MIX_OUTPUT},
    {"Q2_K_S", 21, TYPE_Q2_K, MIX_OUTPUT},  {"Q3_K_M", 12, TYPE_Q3_K, MIX_FOREIGN},
    {"Q3_K_L", 13, TYPE_Q3_K, MIX_FOREIGN}, {"IQ3_XS", 22, TYPE_IQ3_S, MIX_FOREIGN},
    {"IQ3_M", 27, TYPE_IQ3_S, MIX_FOREIGN}, {"IQ2_M", 29, TYPE_IQ2_S, MIX_FOREIGN},
};

/* A bare K-quant's name stands for its first recipe. */
static const recipe *find_recipe(const char *name) {
    for (const recipe *next = recipes; next < recipes + COUNT_OF(recipes); next++)
        if (next->mix != MIX_FOREIGN && (strcasecmp(next->name, name) == 0 ||
                                         strcasecmp(type_traits_of(next->main)->name, name) == 0))
            return next;
    return NULL;
}

stoker_status recipe_check(const char *name, stoker_error *error) {
    if (find_recipe(name))
        return STOKER_OK;
    buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(recipes); i++)
        if (recipes[i].mix != MIX_FOREIGN)
            buffer_printf(&names, "%s%s", i ? ", " : "", recipes[i].name);
    error_set(error, STOKER_INVALID, "cannot quantize to %s; choose one of %s", name,
              buffer_slice(&names).data);
    buffer_free(&names);
    return STOKER_INVALID;
}

/* The type of about the same precision for rows that 256 does not divide. */
static tensor_type small_block_type(tensor_type type) {
    return type == TYPE_Q6_K   ? TYPE_Q8_0
           : type == TYPE_Q5_K ? TYPE_Q5_1
           : type == TYPE_Q4_K ? TYPE_Q5_0
                               : TYPE_Q4_0;
}

static tensor_type fitting_type(tensor_type type, int64_t row_weights) {
    if (row_weights % type_traits_of(type)->block_weights == 0)
        return type;
    return row_weights % 32 == 0 ? small_block_type(type) : TYPE_F16;
}

/* The others are small, and either steer whole layers or are read as f32 by other engines. */
static bool is_matrix(const tensor *source) {
    static const char *const others[] = {"_norm.", "ffn_gate_inp", "conv1d", "shortconv.conv."};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (strstr(source->name, others[i]))
            return false;
    return tensor_row_count(source) > 1 &&
           slice_ends_with(slice_of(source->name), SLICE(".weight"));
}

static long layer_of(const tensor *source) {
    return strncmp(source->name, "blk.", 4) == 0 ? strtol(source->name + 4, NULL, 10) : -1;
}

static bool projects_values(const tensor *source) {
    return strstr(source->name, ".attn_v.weight") || strstr(source->name, ".attn_qkv.weight");
}

/* Published _M files favour the first and last eighth of the layers, and every third between. */
static bool is_favoured(const model_file *file, const tensor *source) {
    const char *role = layer_of(source) < 0 ? NULL : strchr(source->name + 4, '.');
    const bool is_value = projects_values(source);
    if (!role || !(is_value || strstr(role, ".ffn_down")))
        return false;
    size_t rank = 0, count = 0;
    for (size_t i = 0; i < file->tensors.count; i++) {
        const tensor *other = &file->tensors.items[i];
        if (is_value ? projects_values(other) : strstr(other->name, role) != NULL) {
            rank += layer_of(other) < layer_of(source);
            count++;
        }
    }
    return rank < count / 8 || rank >= 7 * count / 8 || (rank - count / 8) % 3 == 2;
}

static tensor_type choose_type(const model_file *file, const tensor *source, const recipe *rules) {
    if (!is_matrix(source))
        return TYPE_F32;
    /* Models in MXFP4 were trained in it, so any other block type would only add error. */
    if (source->type == TYPE_MXFP4 && type_traits_of(rules->main)->unpack)
        return source->type;
    const char *output =
        model_file_tensor(file, "output.weight") ? "output.weight" : "token_embd.weight";
    const bool is_output = strcmp(source->name, output) == 0;
    const bool is_sensitive = is_output || strstr(source->name, "per_layer_model_proj") ||
                              (rules->mix == MIX_MEDIUM && is_favoured(file, source));
    return fitting_type(rules->mix != MIX_NONE && is_sensitive ? TYPE_Q6_K : rules->main,
                        source->shape[0]);
}

/* ---- Converting ---- */

enum {
    PIECE_WEIGHTS = 4096,    /* decoded at once */
    TASK_WEIGHTS = 1 << 16,  /* claimed by a thread at once */
    BATCH_WEIGHTS = 1 << 23, /* written at once */
};

typedef struct batch {
    const tensor *source, *target;
    int64_t first_row, rows, task_rows;
    uint8_t *bytes;
    atomic_bool unfit;
} batch;

static bool convert_row(const batch *work, const uint8_t *from, uint8_t *to) {
    const tensor_type source = work->source->type, target = work->target->type;
    const size_t total = (size_t)work->source->shape[0];
    if (source == target) {
        memcpy(to, from, work->target->row_bytes);
        return true;
    }
    for (size_t done = 0; done < total; done += PIECE_WEIGHTS) {
        float weights[PIECE_WEIGHTS];
        const size_t count = MIN(total - done, PIECE_WEIGHTS);
        type_decode(source, from + type_size(source, done), weights, count);
        if (!type_encode(target, weights, to + type_size(target, done), count))
            return false;
    }
    return true;
}

static void convert_rows(void *context, size_t index, int worker) {
    (void)worker;
    batch *work = context;
    const int64_t first = (int64_t)index * work->task_rows;
    for (int64_t row = first; row < MIN(first + work->task_rows, work->rows); row++)
        if (!convert_row(work, tensor_row(work->source, work->first_row + row),
                         work->bytes + (size_t)row * work->target->row_bytes))
            work->unfit = true;
}

typedef struct conversion {
    thread_pool *pool;
    file_writer *writer;
    bool writable; /* file_writer_commit tells why not */
    buffer bytes;
    uint64_t done, total; /* bytes of the source */
    const stoker_observer *observer;
} conversion;

static stoker_status write_tensor(conversion *self, const tensor *source, const tensor *target,
                                  stoker_error *error) {
    static const uint8_t padding[GGUF_ALIGNMENT];
    const int64_t rows = tensor_row_count(source), width = source->shape[0];
    batch work = {.source = source, .target = target, .task_rows = DIV_UP(TASK_WEIGHTS, width)};
    for (; work.first_row < rows && self->writable; work.first_row += work.rows) {
        work.rows = MIN(rows - work.first_row, DIV_UP(BATCH_WEIGHTS, width));
        buffer_truncate(&self->bytes, 0);
        if (!(work.bytes = buffer_extend(&self->bytes, (size_t)work.rows * target->row_bytes)))
            return FAIL_MEMORY(error);
        thread_pool_for(self->pool, (size_t)DIV_UP(work.rows, work.task_rows), convert_rows, &work);
        if (work.unfit)
            return FAIL(error, STOKER_INVALID,
                        "tensor %s has weights that are not finite, or too large for %s",
                        source->name, type_traits_of(target->type)->name);
        self->writable = file_writer_append(self->writer, work.bytes, self->bytes.size);
        tensor_release_rows(source, work.first_row, work.rows);
        self->done += (size_t)work.rows * source->row_bytes;
        if (!report_progress(self->observer, "quantizing", self->done, self->total))
            return FAIL(error, STOKER_CANCELLED, "quantizing was cancelled");
    }
    file_writer_append(self->writer, padding, -tensor_bytes(target) % GGUF_ALIGNMENT);
    return STOKER_OK;
}

/* Fills `targets`, and says where the result is not what the recipe's name suggests. */
static void plan(const model_file *source, const recipe *rules, tensor *targets, conversion *self) {
    const int block_weights = type_traits_of(rules->main)->block_weights;
    size_t misfits = 0, requantized = 0, kept = 0;
    for (size_t i = 0; i < source->tensors.count; i++) {
        const tensor *from = &source->tensors.items[i];
        const tensor_type type = choose_type(source, from, rules);
        targets[i] = *from;
        targets[i].type = type;
        targets[i].row_bytes = type_size(type, (size_t)from->shape[0]);
        kept += type == TYPE_MXFP4;
        misfits += type != TYPE_MXFP4 && is_matrix(from) && from->shape[0] % block_weights;
        requantized += type != from->type && type_traits_of(from->type)->unpack &&
                       type_traits_of(type)->unpack;
        self->total += tensor_bytes(from);
    }
    if (kept)
        report(self->observer, STOKER_LOG_INFO, "%zu tensors stay in MXFP4", kept);
    if (misfits)
        report(self->observer, STOKER_LOG_INFO,
               "%zu tensors take a wider type, since their rows are not whole blocks of %d",
               misfits, block_weights);
    if (requantized)
        report(self->observer, STOKER_LOG_WARNING,
               "%zu tensors are quantized already; quantizing them again adds to their error",
               requantized);
}

static stoker_status write_model(conversion *self, model_file *source, const recipe *rules,
                                 stoker_error *error) {
    const size_t count = source->tensors.count;
    tensor *targets = ARENA_NEW(&source->memory, tensor, count);
    meta_set_u32(source, "general.file_type", rules->file_type);
    meta_set_u32(source, "general.quantization_version", 2);
    if (source->memory.failed)
        return FAIL_MEMORY(error);
    plan(source, rules, targets, self);
    gguf_write_header(source, targets, count, &self->bytes);
    if (self->bytes.failed)
        return FAIL_MEMORY(error);
    self->writable = file_writer_append(self->writer, self->bytes.data, self->bytes.size);
    for (size_t i = 0; i < count; i++)
        TRY(write_tensor(self, &source->tensors.items[i], &targets[i], error));
    return STOKER_OK;
}

stoker_status model_file_quantize(model_file *source, const char *target, const char *recipe_name,
                                  int threads, const stoker_observer *observer,
                                  stoker_error *error) {
    TRY(recipe_check(recipe_name, error));
    if (source->tensors.count == 0)
        return FAIL(error, STOKER_INVALID, "%s: the file holds no tensors", source->path);
    conversion self = {.observer = observer};
    TRY(file_writer_open(target, 0, &self.writer, error));
    stoker_status status = thread_pool_create(threads, &self.pool, error);
    if (status == STOKER_OK)
        status = write_model(&self, source, find_recipe(recipe_name), error);
    if (status == STOKER_OK)
        status = file_writer_commit(self.writer, error);
    else
        file_writer_discard(self.writer);
    thread_pool_free(self.pool);
    buffer_free(&self.bytes);
    return status;
}

/* The conversion goes through a nameless file, whose pages a back end can release like any other.
 */
stoker_status model_file_requantize(model_file **file, const char *recipe_name, int threads,
                                    const stoker_observer *observer, stoker_error *error) {
    arena *memory = &(*file)->memory;
    const char *folder = NULL;
    TRY(cache_folder_create(memory, "requantize", &folder, error));
    const char *path = arena_printf(memory, "%s/%016" PRIx64 ".gguf", folder, machine_entropy());
    if (!path)
        return FAIL_MEMORY(error);
    TRY(model_file_quantize(*file, path, recipe_name, threads, observer, error));
    model_file *converted = NULL;
    const stoker_status status = gguf_open(path, &converted, error);
    file_remove(path);
    TRY(status);
    converted->path = arena_string(&converted->memory, (*file)->path);
    if (!converted->path) {
        model_file_free(converted);
        return FAIL_MEMORY(error);
    }
    model_file_free(*file);
    *file = converted;
    return STOKER_OK;
}

/* ---- Describing ---- */

static uint64_t weight_count(const tensor *source) {
    return (uint64_t)(source->shape[0] * tensor_row_count(source));
}

uint64_t model_file_parameters(const model_file *file) {
    uint64_t total = 0;
    for (size_t i = 0; i < file->tensors.count; i++)
        total += weight_count(&file->tensors.items[i]);
    return total;
}

const char *model_file_weight_type(const model_file *file) {
    uint64_t weights[TYPE_LIMIT] = {0};
    tensor_type main = TYPE_F32;
    for (size_t i = 0; i < file->tensors.count; i++) {
        const tensor *next = &file->tensors.items[i];
        weights[next->type] += weight_count(next);
        main = weights[next->type] > weights[main] ? next->type : main;
    }
    const int64_t named = meta_integer(file, "general.file_type", -1);
    for (const recipe *next = recipes; next < recipes + COUNT_OF(recipes); next++) {
        const bool has_fallback = type_traits_of(next->main)->block_weights == 256;
        if (next->file_type == named &&
            (next->main == main || (has_fallback && small_block_type(next->main) == main)))
            return next->name;
    }
    return type_traits_of(main)->name;
}
