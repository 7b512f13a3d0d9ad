/* Tokens and rows of weights repeat, so the CPU has little to compute however large the trial. */
#include "backend/vulkan/trials.h"

#include "base/random.h"
#include "base/thread.h"
#include "graph/interpreter.h"

#include <math.h>
#include <stdlib.h>

enum {
    TOKENS = 13,
    DISTINCT_ROWS = 251,
    PROMPT_ROWS = 128,
    CHECKED_POSITIONS = 2 * PROMPT_ROWS + 1, /* enough for a reply to be split */
    KV_HEADS = 2,
    MOST_PAGES = 1024,
};

/* Of a row's RMS error. int8 inputs cost about 0.006; a wrong index costs far more than this. */
static const double tolerance = 0.03;

struct kernel_trial {
    arena memory;
    trial_subject subject;
    graph *model;
    gpu_runner on_gpu;
    int columns, rows, context;
    const tensor *table, *weights;
    float *expected; /* [TOKENS or CHECKED_POSITIONS][expected_width] */
    int expected_width;
    int32_t tokens[CHECKED_POSITIONS], pages[MOST_PAGES];
    step_sequence sequence;
    bool is_warm;
};

static const tensor *random_tensor(kernel_trial *self, tensor_type type, int columns, int rows,
                                   float deviation) {
    tensor *made = ARENA_NEW(&self->memory, tensor, 1);
    uint8_t *data =
        ARENA_NEW(&self->memory, uint8_t, type_size(type, (size_t)columns * (size_t)rows));
    if (!made || !data)
        return NULL;
    type_fill_random(type, data, (size_t)columns * (size_t)rows, deviation, (uint64_t)rows);
    *made = (tensor){.name = "a trial",
                     .type = type,
                     .dims = 2,
                     .shape = {columns, rows, 1, 1},
                     .row_bytes = type_size(type, (size_t)columns),
                     .data = data};
    return made;
}

static void add_attention(const kernel_trial *self, graph *model, value x) {
    const trial_subject *form = &self->subject;
    const int pairs = form->head_size / 8 * 4, heads = KV_HEADS * form->group,
              keys = KV_HEADS * form->head_size;
    float *frequencies = ARENA_NEW(&model->memory, float, (size_t)pairs + 1);
    for (int i = 0; frequencies && i < pairs; i++)
        frequencies[i] = powf(10000, -(float)i / (float)pairs);
    graph_attention(
        model, (attention_op){
                   .k = graph_columns(model, x, 0, keys),
                   .v = form->latent ? (value){0}
                                     : graph_columns(model, x, keys, KV_HEADS * form->value_size),
                   .q = graph_columns(model, x, x.width - heads * form->head_size,
                                      heads * form->head_size),
                   .cache = graph_add_cache(model, (kv_cache){KV_HEADS, form->head_size,
                                                              form->value_size, form->latent}),
                   .heads = heads,
                   .rope = {.pairs = pairs, .frequencies = frequencies},
                   .scale = 3 / sqrtf((float)form->head_size)});
}

static stoker_status build_graph(const kernel_trial *self, int rows, graph **built,
                                 stoker_error *error) {
    graph *model = *built = graph_create();
    if (!model)
        return FAIL_MEMORY(error);
    const value x = graph_embed(model, (embed_op){.table = matrix_of(self->table)});
    if (self->subject.head_size) {
        add_attention(self, model, x);
    } else {
        const matrix repeated = {self->weights, rows, self->columns, 1, .run_rows = DISTINCT_ROWS};
        graph_project(model, (project_op){.x = x,
                                          .norm = {self->columns, 1e-6F},
                                          .parts = {repeated},
                                          .part_count = 1});
    }
    return graph_finish(model, error);
}

static step step_at(kernel_trial *self, int position, int rows, int outputs) {
    self->sequence = (step_sequence){
        .row_count = rows, .position = position, .output_count = outputs, .pages = {self->pages}};
    return (step){self->tokens + (position + rows <= CHECKED_POSITIONS ? position : 0), rows,
                  outputs, &self->sequence, 1};
}

static stoker_status run_interpreter(kernel_trial *self, int threads, stoker_error *error) {
    const int rows = self->subject.head_size ? CHECKED_POSITIONS : TOKENS;
    const step_limits limits = {rows, rows, 1, rows, {DIV_UP(rows, PAGE_TOKENS)}};
    graph *small;
    interpreter *oracle = NULL;
    stoker_status status = build_graph(self, DISTINCT_ROWS, &small, error);
    if (status == STOKER_OK)
        status = interpreter_create(small, &limits, threads, &oracle, error);
    if (status == STOKER_OK) {
        const step all = step_at(self, 0, rows, rows);
        self->expected_width = small->vocabulary;
        self->expected = arena_copy(&self->memory, interpreter_run(oracle, &all),
                                    (size_t)rows * (size_t)small->vocabulary * sizeof(float));
        status = self->expected ? STOKER_OK : FAIL_MEMORY(error);
    }
    interpreter_free(oracle);
    graph_free(small);
    return status;
}

static stoker_status prepare_trial(kernel_trial *self, gpu_session *session, bool timed,
                                   stoker_error *error) {
    const trial_subject *form = &self->subject;
    const device_kind kind = session->hardware.info.kind;
    /* Timed weights and caches are larger than the GPU's own cache. */
    const int bytes = !timed || kind == DEVICE_SOFTWARE ? 0
                      : kind == DEVICE_DISCRETE_GPU     ? 128 << 20
                                                        : 32 << 20;
    self->context = form->head_size ? MAX(bytes / 2048, 512) : PROMPT_ROWS;
    self->columns = form->head_size
                        ? KV_HEADS * ((form->group + 1) * form->head_size + form->value_size)
                    : bytes ? 4096
                            : 512;
    self->rows = form->head_size ? 0
                                 : CLAMP(bytes / (int)type_size(form->type, (size_t)self->columns),
                                         300, 1 << 16) /
                                       4 * 4;
    self->table = random_tensor(self, TYPE_F32, self->columns, TOKENS, 1);
    self->weights = form->head_size
                        ? NULL
                        : random_tensor(self, form->type, self->columns, DISTINCT_ROWS, 0.02F);
    if (self->memory.failed)
        return FAIL_MEMORY(error);
    for (int i = 0; i < CHECKED_POSITIONS; i++)
        self->tokens[i] = i % TOKENS;
    for (int i = 0; i < MOST_PAGES; i++)
        self->pages[i] = i;
    TRY(run_interpreter(self, thread_pool_size(session->pool), error));
    TRY(build_graph(self, self->rows, &self->model, error));
    const step_limits limits = {
        PROMPT_ROWS, PROMPT_ROWS, 1, self->context, {DIV_UP(self->context, PAGE_TOKENS)}};
    return gpu_runner_open(&self->on_gpu, session, self->model, &limits, NULL, error);
}

stoker_status kernel_trial_create(gpu_session *session, const trial_subject *subject, bool timed,
                                  kernel_trial **created, stoker_error *error) {
    kernel_trial *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->subject = *subject;
    const stoker_status status = prepare_trial(self, session, timed, error);
    if (status == STOKER_OK)
        *created = self;
    else
        kernel_trial_free(self);
    return status;
}

void kernel_trial_free(kernel_trial *self) {
    if (!self)
        return;
    gpu_runner_close(&self->on_gpu);
    graph_free(self->model);
    arena_free(&self->memory);
    free(self);
}

/* The steps that check a role, as position and rows; no rows end them. Replies read the cache that
 * the prompts wrote. */
static const int checked_steps[ROLE_COUNT][4][2] = {
    [ROLE_MATVEC] = {{0, 1}, {0, 4}},
    [ROLE_MATMUL] = {{0, PROMPT_ROWS}},
    [ROLE_FLOAT_MATMUL] = {{0, PROMPT_ROWS}},
    [ROLE_PROMPT_ATTENTION] = {{0, PROMPT_ROWS}, {PROMPT_ROWS, PROMPT_ROWS}},
    [ROLE_REPLY_ATTENTION] = {{0, PROMPT_ROWS}, {PROMPT_ROWS, PROMPT_ROWS}, {2 * PROMPT_ROWS, 1}},
};

void kernel_trial_foresee(kernel_trial *self, const kernel_choice *choice, kernel_role role) {
    gpu_runner_choose(&self->on_gpu, choice);
    for (const int(*at)[2] = checked_steps[role]; (*at)[1]; at++) {
        const step rows = step_at(self, (*at)[0], (*at)[1], (*at)[1]);
        gpu_runner_foresee(&self->on_gpu, &rows);
    }
}

static bool row_is_right(const kernel_trial *self, int position, const float *found) {
    const float *expected =
        self->expected +
        (size_t)(self->subject.head_size ? position : position % TOKENS) * self->expected_width;
    double errors = 0, squares = 0, worst = 0;
    for (int i = 0, at = 0; i < self->model->vocabulary;
         i++, at = at + 1 < self->expected_width ? at + 1 : 0) {
        const double difference = found[i] - expected[at];
        errors += difference * difference;
        squares += (double)expected[at] * expected[at];
        worst = MAX(worst, difference * difference);
    }
    const double allowed = tolerance * tolerance * squares;
    return errors <= allowed && worst <= 64 * allowed / self->model->vocabulary;
}

stoker_status kernel_trial_check(kernel_trial *self, const kernel_choice *choice, kernel_role role,
                                 bool *right, stoker_error *error) {
    gpu_runner *on_gpu = &self->on_gpu;
    gpu_runner_choose(on_gpu, choice);
    *right = true;
    for (const int(*at)[2] = checked_steps[role]; *right && (*at)[1]; at++) {
        /* What an earlier candidate left must not pass for this one's results. */
        for (scratch_kind kind = SCRATCH_VALUES; kind <= SCRATCH_LOGITS; kind++)
            command_copy(&on_gpu->pending, NULL, 0, &on_gpu->scratch[kind], 0,
                         on_gpu->scratch[kind].size);
        const step rows = step_at(self, (*at)[0], (*at)[1], (*at)[1]);
        step_result result;
        const stoker_status status = gpu_runner_run(on_gpu, &rows, &result, error);
        if (status != STOKER_OK && status != STOKER_UNSUPPORTED)
            return status;
        *right = status == STOKER_OK;
        for (int i = 0; *right && i < rows.row_count; i++)
            *right = row_is_right(self, (*at)[0] + i,
                                  result.logits + (size_t)i * self->model->vocabulary);
    }
    return STOKER_OK;
}

static stoker_status fastest_run(kernel_trial *self, step rows, double duration, double *seconds,
                                 stoker_error *error) {
    rows.top_k = TOP_K_NOTHING;
    *seconds = INFINITY;
    const double start = clock_seconds();
    for (int run = 0; run < 2 || clock_seconds() < start + duration; run++) {
        const double before = clock_seconds();
        TRY(gpu_runner_run(&self->on_gpu, &rows, &(step_result){0}, error));
        const double taken = clock_seconds() - before;
        *seconds = MIN(*seconds, taken);
    }
    return STOKER_OK;
}

stoker_status kernel_trial_time(kernel_trial *self, kernel_role role, double *rate,
                                stoker_error *error) {
    const bool reply = role == ROLE_MATVEC || role == ROLE_REPLY_ATTENTION;
    const int rows = reply ? 1 : PROMPT_ROWS;
    const int depth =
        self->subject.head_size ? MAX(self->context / (reply ? 1 : 4), 512) - rows : 0;
    double seconds, overhead = 0;
    /* A GPU slows its clock while kernels compile, and takes a while to raise it again. */
    TRY(fastest_run(self, step_at(self, depth, rows, rows), self->is_warm ? 0.03 : 0.25, &seconds,
                    error));
    self->is_warm = true;
    if (role == ROLE_MATVEC) /* with no outputs the product is skipped */
        TRY(fastest_run(self, step_at(self, 0, 1, 0), 0.005, &overhead, error));
    const trial_subject *form = &self->subject;
    const double work = role == ROLE_MATVEC ? (double)self->on_gpu.weights.size
                        : form->head_size   ? 2.0 * rows * depth * KV_HEADS * form->group *
                                                (form->head_size + form->value_size)
                                          : 2.0 * rows * self->rows * self->columns;
    *rate = work / MAX(seconds - overhead, seconds / 2);
    return STOKER_OK;
}

static stoker_status time_spin(planner *planning, gpu_session *session, int workgroups,
                               uint32_t rounds, double *fastest, stoker_error *error) {
    const kernel key = simple_kernel(planning, SHADER_SPIN, 1024);
    const struct spin_arguments arguments = {.rounds = rounds};
    LAUNCH(planning, key, ((grid){workgroups}), arguments, 0);
    stoker_status status = pipeline_set_compile(&session->pipelines, NULL, error);
    planning->list.failed |= status != STOKER_OK;
    const double start = clock_seconds();
    status = command_queue_run(&session->queue, &planning->list, error);
    *fastest = fmin(*fastest, clock_seconds() - start);
    return status;
}

stoker_status count_cores(gpu_session *session, kernel_choice *choice, stoker_error *error) {
    enum { WORKGROUPS = 512, ROUNDS = 1000 };
    planner planning = {
        .info = &session->hardware.info, .choice = choice, .pipelines = &session->pipelines};
    double idle = INFINITY, one = INFINITY, all = INFINITY;
    /* In turns, so that all three see the same clock. */
    const double start = clock_seconds();
    for (int turn = 0; turn < 2 || (turn < 20 && clock_seconds() < start + 0.2); turn++) {
        TRY(time_spin(&planning, session, WORKGROUPS, ROUNDS, &all, error));
        TRY(time_spin(&planning, session, 1, ROUNDS, &one, error));
        TRY(time_spin(&planning, session, 1, 0, &idle, error));
    }
    const double waves = round((all - idle) / fmax(one - idle, one / 2));
    choice->cores = (int)(WORKGROUPS / CLAMP(waves, 2, WORKGROUPS));
    return STOKER_OK;
}
