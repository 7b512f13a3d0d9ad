/* A request's input as tokens, and the state in which they leave the reply. */
#pragma once

#include "chat/history.h"
#include "chat/transcript.h"

typedef struct prompt {
    jinja_output text; /* empty if the input was tokens or an infill */
    token_list tokens;
    size_t branch_points[LAST_QUESTIONS + 2];
    size_t branch_point_count;

    parser_setup parsing;
    bool reasoning_off;
    slice answer_start; /* of a message that is continued; borrowed from the request */
} prompt;

/* `form` may be NULL unless the request has messages. What `built->parsing` points to is put in
 * `memory`. Call prompt_free even if this fails. */
stoker_status prompt_build(const dialect *form, const tokenizer *vocabulary,
                           const stoker_request *request, const stoker_observer *observer,
                           arena *memory, prompt *built, stoker_error *error);
void prompt_free(prompt *self);

/* Between offsets in the text and counts of tokens. Both err towards the start. */
size_t prompt_tokens_before(const prompt *self, const tokenizer *vocabulary, size_t offset);
size_t prompt_offset_behind(const prompt *self, const tokenizer *vocabulary, size_t token_count);
