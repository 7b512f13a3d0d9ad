/* Each call of the back end is one request and its answer. Both ends are the same build, on the
 * same kind of processor, so structs travel as they are. */
#include "backend/joint/remote.h"

#include "backend/joint/joint.h"
#include "config.h"

#include <stdio.h>
#include <stdlib.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

enum { FIELD_ALIGNMENT = 8 };

typedef enum request_kind {
    REQUEST_OPEN,
    REQUEST_CHECK,
    REQUEST_LOAD,
    REQUEST_RUN, /* a step follows */
    REQUEST_COPY,
    REQUEST_SAVE,
    REQUEST_RESTORE, /* the bytes follow */
    REQUEST_FREE,
} request_kind;

typedef struct request {
    char version[16];
    request_kind kind;
    union {
        struct {
            int context;
            uint64_t model_hash;
        } open;
        struct {
            int first_layer, last_layer;
            step_limits limits;
            uint64_t memory;
        } part;
        struct {
            slot_kind kind;
            int number, copy;
        } slot;
    };
} request;

typedef struct check_answer {
    backend_footprint footprint;
    char key_type[16], value_type[16];
} check_answer;

/* A message, with the place up to which it has been read. An answer starts with its status; after
 * a failure the error follows. */
typedef struct message {
    buffer bytes;
    size_t read;
} message;

/* Returns room for a field, or NULL if memory has run out. */
static void *add_field(message *self, size_t size) {
    uint8_t *field = buffer_extend(&self->bytes, ROUND_UP(size, FIELD_ALIGNMENT));
    if (field)
        memset(field + size, 0, ROUND_UP(size, FIELD_ALIGNMENT) - size);
    return field;
}

static void put(message *self, const void *data, size_t size) {
    void *field = add_field(self, size);
    if (field)
        memcpy(field, data, size);
}

static stoker_status take(message *self, size_t size, void *field_address, stoker_error *error) {
    if (ROUND_UP(size, FIELD_ALIGNMENT) > self->bytes.size - self->read)
        return FAIL(error, STOKER_DEVICE, "a message between the ranks is cut short");
    const void *field = self->bytes.data + self->read;
    memcpy(field_address, (const void *)&field, sizeof field);
    self->read += ROUND_UP(size, FIELD_ALIGNMENT);
    return STOKER_OK;
}

static size_t table_bytes(const step_sequence *sequence) {
    return sizeof(int32_t) * (size_t)DIV_UP(sequence->position + sequence->row_count, PAGE_TOKENS);
}

static void put_relay(message *self, const graph *part, const step *rows, op_kind kind) {
    float *field = add_field(self, sizeof(float) * relay_pack(part, rows, kind, NULL));
    relay_pack(part, rows, kind, field);
}

static stoker_status take_relay(message *self, const graph *part, const step *rows, op_kind kind,
                                stoker_error *error) {
    const float *field;
    TRY(take(self, sizeof(float) * relay_unpack(part, rows, kind, NULL), &field, error));
    relay_unpack(part, rows, kind, field);
    return STOKER_OK;
}

/* Of the shapes, and of a row of each matrix, which tells other weights of the same shape apart. */
static uint64_t hash_model(const graph *model) {
    uint64_t hash = 0;
    for (const node *each = model->nodes.items; each < model->nodes.items + model->nodes.count;
         each++) {
        const int shape[] = {(int)each->kind, each->layer, each->width, model->window};
        hash = XXH3_64bits_withSeed(shape, sizeof shape, hash);
        const matrix *matrices[MAX_NODE_MATRICES];
        for (int i = node_matrices(each, matrices); i--;) {
            const tensor *source = matrices[i]->source;
            hash = XXH3_64bits_withSeed(matrix_row(matrices[i], 0), source->row_bytes, hash);
            tensor_release_rows(source, matrices[i]->first_row, 1);
        }
    }
    return hash;
}

/* ---- Rank 0 ---- */

typedef struct remote_runner {
    remote_rank *peer;
    const graph *part;
    uint64_t saved[SLOT_KINDS];
    message letter; /* the request, and then its answer */
} remote_runner;

static void begin(remote_runner *self, request asked) {
    snprintf(asked.version, sizeof asked.version, "%s", STOKER_VERSION);
    buffer_truncate(&self->letter.bytes, 0);
    put(&self->letter, &asked, sizeof asked);
}

static stoker_status exchange(remote_runner *self, stoker_error *error) {
    message *letter = &self->letter;
    TRY(ranks_send(self->peer->rank, &letter->bytes, error));
    TRY(ranks_receive(self->peer->rank, &letter->bytes, error));
    letter->read = 0;
    const stoker_status *status;
    TRY(take(letter, sizeof *status, &status, error));
    if (*status == STOKER_OK)
        return STOKER_OK;
    const stoker_error *failure;
    TRY(take(letter, sizeof *failure, &failure, error));
    return FAIL(error, *status, "%.*s", (int)sizeof failure->message - 1, failure->message);
}

static stoker_status ask(remote_runner *self, request asked, void *answer, size_t size,
                         stoker_error *error) {
    const void *field;
    begin(self, asked);
    TRY(exchange(self, error));
    TRY(take(&self->letter, size, &field, error));
    if (size > 0)
        memcpy(answer, field, size);
    return STOKER_OK;
}

stoker_status remote_open(stoker_ranks *job, int rank, const graph *model, int context,
                          device *found, stoker_error *error) {
    remote_runner self = {&job->peers[rank]};
    const request asked = {.kind = REQUEST_OPEN, .open = {context, hash_model(model)}};
    device own;
    const stoker_status status = ask(&self, asked, &own, sizeof own, error);
    buffer_free(&self.letter.bytes);
    if (status != STOKER_OK) {
        error_prefix(error, "rank %d", rank);
        return status;
    }
    *found = own;
    found->backend = &remote_backend;
    found->context = self.peer;
    snprintf(found->name, sizeof found->name, "%.14s@%d", own.name, rank);
    return STOKER_OK;
}

static request part_request(request_kind kind, const graph *part, const backend_options *options) {
    const node *nodes = part->nodes.items;
    return (request){.kind = kind,
                     .part = {nodes[0].layer, nodes[part->nodes.count - 1].layer, options->limits,
                              options->memory}};
}

static stoker_status check(const device *target, const graph *model, const backend_options *options,
                           backend_footprint *footprint, stoker_error *error) {
    remote_runner self = {target->context};
    check_answer answer;
    const stoker_status status =
        ask(&self, part_request(REQUEST_CHECK, model, options), &answer, sizeof answer, error);
    buffer_free(&self.letter.bytes);
    TRY(status);
    *footprint = answer.footprint;
    footprint->key_type = memcpy(self.peer->key_type, answer.key_type, sizeof answer.key_type);
    footprint->value_type =
        memcpy(self.peer->value_type, answer.value_type, sizeof answer.value_type);
    return STOKER_OK;
}

static void free_runner(runner *loaded) {
    remote_runner *self = loaded;
    if (!self)
        return;
    ask(self, (request){.kind = REQUEST_FREE}, NULL, 0, NULL);
    buffer_free(&self->letter.bytes);
    free(self);
}

static stoker_status load(const device *target, const graph *model, const backend_options *options,
                          runner **loaded, stoker_error *error) {
    remote_runner *self = malloc(sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    *self = (remote_runner){target->context, model};
    const stoker_status status = ask(self, part_request(REQUEST_LOAD, model, options), self->saved,
                                     sizeof self->saved, error);
    if (status == STOKER_OK)
        *loaded = self;
    else
        free_runner(self);
    return status;
}

static stoker_status run(runner *loaded, const step *rows, step_result *result,
                         stoker_error *error) {
    remote_runner *self = loaded;
    message *letter = &self->letter;
    begin(self, (request){.kind = REQUEST_RUN});
    put(letter, rows, sizeof *rows);
    put(letter, rows->tokens, sizeof *rows->tokens * (size_t)rows->row_count);
    put(letter, rows->sequences, sizeof *rows->sequences * (size_t)rows->sequence_count);
    for (int i = 0; i < rows->sequence_count; i++)
        for (page_pool pool = 0; pool < POOL_COUNT; pool++)
            if (rows->sequences[i].pages[pool])
                put(letter, rows->sequences[i].pages[pool], table_bytes(&rows->sequences[i]));
    put_relay(letter, self->part, rows, OP_RECEIVE);
    TRY(exchange(self, error));
    *result = (step_result){0};
    return take_relay(letter, self->part, rows, OP_SEND, error);
}

static stoker_status copy_page(runner *loaded, page_pool pool, int from, int to,
                               stoker_error *error) {
    return ask(loaded, (request){.kind = REQUEST_COPY, .slot = {(slot_kind)pool, from, to}}, NULL,
               0, error);
}

static stoker_status copy_state(runner *loaded, int from, int to, stoker_error *error) {
    return ask(loaded, (request){.kind = REQUEST_COPY, .slot = {SLOT_STATE, from, to}}, NULL, 0,
               error);
}

static stoker_status save(runner *loaded, slot_kind kind, int slot, void *bytes,
                          stoker_error *error) {
    remote_runner *self = loaded;
    return ask(self, (request){.kind = REQUEST_SAVE, .slot = {kind, slot}}, bytes,
               self->saved[kind], error);
}

static stoker_status restore(runner *loaded, slot_kind kind, int slot, const void *bytes,
                             stoker_error *error) {
    remote_runner *self = loaded;
    begin(self, (request){.kind = REQUEST_RESTORE, .slot = {kind, slot}});
    put(&self->letter, bytes, self->saved[kind]);
    return exchange(self, error);
}

const backend remote_backend = {
    .name = "remote",
    .check = check,
    .load = load,
    .run = run,
    .copy_page = copy_page,
    .copy_state = copy_state,
    .save = save,
    .restore = restore,
    .free = free_runner,
};

/* ---- The other ranks ---- */

typedef struct worker {
    remote_opener *open;
    void *user;
    remote_offer offer;
    graph_cut cut;
    const graph *part;
    backend_footprint footprint;
    runner *loaded;
    ARRAY(float) relay;
    message in, out;
} worker;

static void unload(worker *self) {
    if (self->loaded)
        self->offer.target.backend->free(self->loaded);
    self->loaded = NULL;
    graph_cut_free(&self->cut);
}

static stoker_status answer_open(worker *self, const request *asked, stoker_error *error) {
    TRY(self->open(self->user, asked->open.context, &self->offer, error));
    if (hash_model(self->offer.model) != asked->open.model_hash)
        return FAIL(error, STOKER_INVALID, "its model is not the one that rank 0 has");
    put(&self->out, &self->offer.target, sizeof self->offer.target);
    return STOKER_OK;
}

/* Whatever rank 0 does with the other layers, these receive and send the same in the same order. */
static stoker_status cut_own_part(worker *self, const request *asked, stoker_error *error) {
    const graph *model = self->offer.model;
    const int output = graph_output_start(model), own = asked->part.first_layer > 0;
    int *part_of_node = calloc(model->nodes.count, sizeof *part_of_node);
    if (!part_of_node)
        return FAIL_MEMORY(error);
    for (int i = 0; i < (int)model->nodes.count; i++) {
        const int layer = model->nodes.items[i].layer;
        part_of_node[i] = i >= output || layer > asked->part.last_layer ? own + 1
                          : layer >= asked->part.first_layer            ? own
                                                                        : 0;
    }
    const stoker_status status = graph_cut_make(&self->cut, model, part_of_node, error);
    free(part_of_node);
    if (status == STOKER_OK)
        self->part = self->cut.parts[own].model;
    return status;
}

static stoker_status answer_part(worker *self, const request *asked, stoker_error *error) {
    const device *target = &self->offer.target;
    backend_options options = self->offer.options;
    TRY(cut_own_part(self, asked, error));
    options.limits = asked->part.limits;
    options.memory = asked->part.memory;
    options.model_fingerprint = part_fingerprint(options.model_fingerprint, self->part);
    TRY(target->backend->check(target, self->part, &options, &self->footprint, error));
    if (asked->kind == REQUEST_CHECK) {
        check_answer answer = {self->footprint};
        snprintf(answer.key_type, sizeof answer.key_type, "%s", self->footprint.key_type);
        snprintf(answer.value_type, sizeof answer.value_type, "%s", self->footprint.value_type);
        put(&self->out, &answer, sizeof answer);
        return STOKER_OK;
    }
    if (!ARRAY_RESERVE(&self->relay, (size_t)options.limits.rows * self->part->relay_width))
        return FAIL_MEMORY(error);
    runner *loaded = NULL;
    TRY(target->backend->load(target, self->part, &options, &loaded, error));
    self->loaded = loaded;
    put(&self->out, self->footprint.saved, sizeof self->footprint.saved);
    return STOKER_OK;
}

static stoker_status answer_run(worker *self, stoker_error *error) {
    step *rows;
    step_sequence *sequences;
    TRY(take(&self->in, sizeof *rows, &rows, error));
    TRY(take(&self->in, sizeof *rows->tokens * (size_t)rows->row_count, &rows->tokens, error));
    TRY(take(&self->in, sizeof *sequences * (size_t)rows->sequence_count, &sequences, error));
    for (step_sequence *each = sequences; each < sequences + rows->sequence_count; each++)
        for (page_pool pool = 0; pool < POOL_COUNT; pool++)
            if (each->pages[pool])
                TRY(take(&self->in, table_bytes(each), &each->pages[pool], error));
    rows->sequences = sequences;
    rows->relay = self->relay.items;
    TRY(take_relay(&self->in, self->part, rows, OP_RECEIVE, error));
    TRY(self->offer.target.backend->run(self->loaded, rows, &(step_result){0}, error));
    put_relay(&self->out, self->part, rows, OP_SEND);
    return STOKER_OK;
}

static stoker_status answer_slot(worker *self, const request *asked, stoker_error *error) {
    const backend *calls = self->offer.target.backend;
    const slot_kind kind = asked->slot.kind;
    const int slot = asked->slot.number;
    void *bytes;
    if (asked->kind == REQUEST_COPY)
        return kind == SLOT_STATE
                   ? calls->copy_state(self->loaded, slot, asked->slot.copy, error)
                   : calls->copy_page(self->loaded, (page_pool)kind, slot, asked->slot.copy, error);
    if (asked->kind == REQUEST_SAVE) {
        bytes = add_field(&self->out, self->footprint.saved[kind]);
        return bytes ? calls->save(self->loaded, kind, slot, bytes, error) : FAIL_MEMORY(error);
    }
    TRY(take(&self->in, self->footprint.saved[kind], &bytes, error));
    return calls->restore(self->loaded, kind, slot, bytes, error);
}

static stoker_status answer(worker *self, stoker_error *error) {
    const request *asked;
    if (strncmp(self->in.bytes.data, STOKER_VERSION, sizeof asked->version) != 0)
        return FAIL(error, STOKER_UNSUPPORTED, "it runs stoker %s, and rank 0 another version",
                    STOKER_VERSION);
    TRY(take(&self->in, sizeof *asked, &asked, error));
    switch (asked->kind) {
    case REQUEST_OPEN:
        if (self->loaded)
            return FAIL(error, STOKER_BUSY, "it holds a model already");
        unload(self);
        return answer_open(self, asked, error);
    case REQUEST_CHECK:
    case REQUEST_LOAD:
        unload(self);
        return answer_part(self, asked, error);
    case REQUEST_RUN:
        return answer_run(self, error);
    case REQUEST_FREE:
        unload(self);
        return STOKER_OK;
    default:
        return answer_slot(self, asked, error);
    }
}

static stoker_status answer_all(worker *self, stoker_error *error) {
    for (;;) {
        TRY(ranks_receive(0, &self->in.bytes, error));
        if (self->in.bytes.size == 0)
            return STOKER_OK;
        self->in.read = 0;
        stoker_error outcome = {0};
        buffer_truncate(&self->out.bytes, 0);
        put(&self->out, &outcome.status, sizeof outcome.status);
        outcome.status = answer(self, &outcome);
        if (outcome.status != STOKER_OK) {
            buffer_truncate(&self->out.bytes, 0);
            put(&self->out, &outcome.status, sizeof outcome.status);
            put(&self->out, &outcome, sizeof outcome);
        }
        TRY(ranks_send(0, &self->out.bytes, error));
    }
}

stoker_status remote_work(stoker_ranks *job, remote_opener *open, void *user, stoker_error *error) {
    worker self = {open, user};
    const stoker_status status = answer_all(&self, error);
    job->dismissed = status == STOKER_OK;
    unload(&self);
    free(self.relay.items);
    buffer_free(&self.in.bytes);
    buffer_free(&self.out.bytes);
    return status;
}
