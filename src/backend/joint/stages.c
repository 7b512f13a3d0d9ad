/* A step on the parts: stage after stage, or for a long one in pieces, with a thread for each stage
 * that takes a piece as soon as the stage before has left it. */
#include "backend/joint/runner.h"

/* Shorter pieces would slow the matrix products by more than the overlap gains. */
enum { SHORTEST_PIECE = 128, PIECES_PER_HANDOVER = 4 };

typedef struct pipeline {
    joint_runner *owner;
    const step *rows;
    step_result *result;
    int piece_rows;
    mutex lock;
    condition moved;
    stoker_error failure; /* the first */
} pipeline;

typedef struct pipeline_stage {
    pipeline *line;
    const graph_stage *nodes;
    thread worker;
    int rows_done;
} pipeline_stage;

step_piece step_cut_piece(const step *rows, int first_row, int end_row, step_sequence *sequences) {
    step_piece piece = {{.tokens = rows->tokens + first_row,
                         .row_count = end_row - first_row,
                         .sequences = sequences}};
    for (int i = 0; i < rows->sequence_count; i++) {
        step_sequence own = rows->sequences[i];
        const int own_end = own.first_row + own.row_count,
                  outputs_from = own_end - own.output_count;
        const int first = MAX(own.first_row, first_row), end = MIN(own_end, end_row);
        piece.first_output += CLAMP(first_row - outputs_from, 0, own.output_count);
        if (first >= end)
            continue;
        own.position += first - own.first_row;
        own.first_row = first - first_row;
        own.row_count = end - first;
        own.output_count = CLAMP(end - outputs_from, 0, own.row_count);
        piece.rows.output_count += own.output_count;
        sequences[piece.rows.sequence_count++] = own;
    }
    piece.is_result = end_row == rows->row_count && piece.first_output == 0;
    piece.rows.top_k = piece.is_result ? rows->top_k : 0;
    return piece;
}

void step_keep_result(const step_piece *piece, step_result own, int vocabulary, float *logits,
                      step_result *result) {
    *result = piece->is_result ? own : (step_result){.logits = logits};
    if (!piece->is_result && piece->rows.output_count > 0)
        memcpy(logits + (size_t)piece->first_output * (size_t)vocabulary, own.logits,
               sizeof *logits * (size_t)piece->rows.output_count * (size_t)vocabulary);
}

stoker_status member_outcome(const loaded_member *member, stoker_status status,
                             stoker_error *error) {
    if (status != STOKER_OK)
        error_prefix(error, "%s", member->plan->target.name);
    return status;
}

static stoker_status run_stage(joint_runner *self, const graph_stage *stage, const step *whole,
                               int first_row, int end_row, step_result *result,
                               stoker_error *error) {
    const graph_cut *cut = &self->layout->cut;
    const loaded_member *member = &self->members[stage->part];
    const bool is_last = stage == &cut->stages[cut->stage_count - 1];
    step_piece piece = step_cut_piece(whole, first_row, end_row, member->sequences);
    step *rows = &piece.rows;
    rows->relay = self->relay + (size_t)first_row * (size_t)cut->relay_width;
    rows->first_node = stage->first_node;
    rows->end_node = stage->end_node;
    rows->top_k = is_last ? rows->top_k : 0;
    for (step_sequence *own = member->sequences; own < rows->sequences + rows->sequence_count;
         own++) {
        for (page_pool pool = 0; pool < POOL_COUNT; pool++)
            own->pages[pool] = member->limits.pages[pool] ? own->pages[pool] : NULL;
        own->state = member->limits.states ? own->state : 0;
    }
    step_result own = {0};
    if (rows->output_count > 0 || !stage->output_rows_only)
        TRY(member_outcome(member, member->calls->run(member->loaded, rows, &own, error), error));
    if (is_last)
        step_keep_result(&piece, own, self->model->vocabulary, self->logits, result);
    return STOKER_OK;
}

/* Returns false once any stage has failed. */
static bool wait_for_rows(pipeline_stage *self, int end_row) {
    pipeline *line = self->line;
    const bool is_first = self == line->owner->stages;
    mutex_lock(&line->lock);
    while (line->failure.status == STOKER_OK && !is_first && self[-1].rows_done < end_row)
        condition_wait(&line->moved, &line->lock);
    const bool sound = line->failure.status == STOKER_OK;
    mutex_unlock(&line->lock);
    return sound;
}

static void announce(pipeline_stage *self, int rows_done, const stoker_error *outcome) {
    pipeline *line = self->line;
    mutex_lock(&line->lock);
    self->rows_done = rows_done;
    if (line->failure.status == STOKER_OK)
        line->failure = *outcome;
    condition_wake_all(&line->moved);
    mutex_unlock(&line->lock);
}

static void *run_pieces(void *argument) {
    pipeline_stage *self = argument;
    const pipeline *line = self->line;
    for (int first = 0, end; first < line->rows->row_count; first = end) {
        end = MIN(first + line->piece_rows, line->rows->row_count);
        if (!wait_for_rows(self, end))
            break;
        stoker_error outcome = {0};
        outcome.status =
            run_stage(line->owner, self->nodes, line->rows, first, end, line->result, &outcome);
        announce(self, end, &outcome);
    }
    return NULL;
}

static stoker_status run_pipeline(pipeline *line, stoker_error *error) {
    const graph_cut *cut = &line->owner->layout->cut;
    pipeline_stage *stages = line->owner->stages, *last = stages + cut->stage_count - 1;
    mutex_init(&line->lock);
    condition_init(&line->moved);
    for (int i = 0; i < cut->stage_count; i++)
        stages[i] = (pipeline_stage){line, &cut->stages[i]};
    pipeline_stage *next = stages;
    stoker_error refusal = {0};
    while (next < last && thread_start(&next->worker, run_pieces, next, &refusal) == STOKER_OK)
        next++;
    if (next == last)
        run_pieces(last);
    else
        announce(next, 0, &refusal);
    while (next > stages)
        thread_join((--next)->worker);
    condition_destroy(&line->moved);
    mutex_destroy(&line->lock);
    const stoker_error *failure = &line->failure;
    return failure->status == STOKER_OK ? STOKER_OK
                                        : FAIL(error, failure->status, "%s", failure->message);
}

/* Equal pieces, and so many that filling and draining the pipeline takes about a fifth of the
 * time. */
static int piece_rows(int rows, int stages) {
    const int pieces = MIN(rows / SHORTEST_PIECE, PIECES_PER_HANDOVER * (stages - 1));
    return pieces < 2 ? rows : MIN(ROUND_UP(DIV_UP(rows, pieces), PAGE_TOKENS), LONGEST_PIECE);
}

void stages_prepare(joint_runner *self) {
    const graph_cut *cut = &self->layout->cut;
    self->relay =
        ARENA_NEW(&self->memory, float, (size_t)self->limits.rows *(size_t)cut->relay_width);
    self->logits = ARENA_NEW(&self->memory, float,
                             (size_t)self->limits.outputs *(size_t)self->model->vocabulary);
    self->stages = ARENA_NEW(&self->memory, pipeline_stage, cut->stage_count);
}

stoker_status stages_run(joint_runner *self, const step *rows, step_result *result,
                         stoker_error *error) {
    const graph_cut *cut = &self->layout->cut;
    pipeline line = {self, rows, result, piece_rows(rows->row_count, cut->stage_count)};
    if (joint_pipelines(self->layout) && line.piece_rows < rows->row_count)
        return run_pipeline(&line, error);
    for (int i = 0; i < cut->stage_count; i++)
        TRY(run_stage(self, &cut->stages[i], rows, 0, rows->row_count, result, error));
    return STOKER_OK;
}
