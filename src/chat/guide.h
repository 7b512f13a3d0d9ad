/* Steers a reply on the engine's thread: it keeps calls and constrained answers valid, closes
 * reasoning that is off or over its budget, and ends the job on the token that completes a stop. */
#pragma once

#include "chat/grammar/grammar.h"
#include "chat/transcript.h"
#include "engine/engine.h"

typedef struct guide guide;

/* What it points to outlives the guide. */
typedef struct guide_setup {
    const tokenizer *vocabulary;
    const token_list *end_tokens;
    const token_trie *trie; /* if the answer is constrained */
    const stoker_observer *observer;
    transcript_setup hearing;
} guide_setup;

/* `answer_start` is the part of the answer that the prompt holds. */
stoker_status guide_create(const guide_setup *setup, const stoker_request *request,
                           slice answer_start, guide **created, stoker_error *error);
void guide_free(guide *self);

/* Only the functions that this reply needs. */
token_guide guide_functions(guide *self);

/* Once the job has ended: whether all that was asked for could be enforced. */
stoker_status guide_status(const guide *self, stoker_error *error);

bool token_list_has(const token_list *tokens, int32_t token);

/* The bytes that a token adds for a parser at `position`. An end token adds none, nor does a
 * control token in plain text, unless it is a marker or a stop string. */
slice reply_bytes(const guide_setup *setup, const parser *position, int32_t token);
