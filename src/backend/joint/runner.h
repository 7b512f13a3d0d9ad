/* A joint layout that has been loaded, as the files of this back end share it. */
#pragma once

#include "backend/joint/joint.h"
#include "base/thread.h"

/* A part of a pipeline takes at most this many rows at once. */
enum { LONGEST_PIECE = 512 };

typedef struct handover handover;

typedef struct loaded_member {
    const joint_member *plan;
    const backend *calls;
    runner *loaded;
    step_limits limits;
    step_sequence *sequences; /* of the piece that it is running */
} loaded_member;

typedef struct joint_runner {
    arena memory;
    const joint_layout *layout;
    const graph *model;
    step_limits limits;
    loaded_member *members;
    float *relay, *logits;
    struct pipeline_stage *stages;
    handover *handover; /* if there is a prefill device */
} joint_runner;

/* ---- stages.c ---- */

/* Some consecutive rows of a step, as a step. */
typedef struct step_piece {
    step rows;
    int first_output;
    bool is_result; /* its result is the whole step's */
} step_piece;

/* `sequences` has room for all those of the step. */
step_piece step_cut_piece(const step *rows, int first_row, int end_row, step_sequence *sequences);
/* Makes `result` of a piece's, or else of `logits`, where it gathers them. */
void step_keep_result(const step_piece *piece, step_result own, int vocabulary, float *logits,
                      step_result *result);

/* Says in `error` which member has failed. */
stoker_status member_outcome(const loaded_member *member, stoker_status status,
                             stoker_error *error);

/* Takes its memory from the runner's arena. */
void stages_prepare(joint_runner *self);
/* Runs a step on the parts. */
stoker_status stages_run(joint_runner *self, const step *rows, step_result *result,
                         stoker_error *error);

/* ---- handover.c ---- */

/* The two places where the content of a slot can be. */
typedef enum side { SIDE_PARTS = 1, SIDE_PREFILL = 2 } side;

/* handover_free may follow a failure too. */
stoker_status handover_create(joint_runner *owner, int threads, stoker_error *error);
void handover_free(handover *self);

/* The sides that hold the slot's latest content; none if nothing has been written to it. */
uint8_t *handover_holders(handover *self, slot_kind kind, int slot);
stoker_status handover_bring(handover *self, slot_kind kind, int slot, side to,
                             stoker_error *error);
/* Runs a step's prompts on the prefill device, and its replies on the parts. */
stoker_status handover_run(handover *self, const step *rows, step_result *result,
                           stoker_error *error);
