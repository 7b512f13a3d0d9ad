/* From logits to a token, in llama.cpp's order: biases, penalties, top-k, top-p, min-p and then
 * temperature. The choice depends only on the logits, the seed and the position. */
#pragma once

#include "engine/engine.h"
#include "graph/step.h"

/* Scratch memory, which all the jobs of one thread share. */
typedef struct sampler sampler;

typedef struct sampler_input {
    const stoker_sampling *settings; /* with a seed that is not negative */
    const token_guide *guide;
    const int32_t *history; /* every token before this one */
    int position;
    float *logits; /* the sampler changes them */
    /* Instead of logits, where sampler_top_k allows it. */
    const token_logit *top;
    int top_count;
    bool logprobs;
    int top_logprobs;
} sampler_input;

sampler *sampler_create(int vocabulary);
void sampler_free(sampler *self);

stoker_status sampling_check(const stoker_sampling *settings, int vocabulary, stoker_error *error);

/* How many of the best tokens would do instead of all the logits, or 0 if none would. */
int sampler_top_k(const sampler_input *input);

/* Writes the token, followed by the `top_logprobs` likeliest. Log probabilities are the model's
 * own, before biases and penalties. Fails with STOKER_DEVICE if a logit is not a number. */
stoker_status sampler_choose(sampler *self, const sampler_input *input, stoker_logprob *chosen,
                             stoker_error *error);

/* Only that last check. */
stoker_status sampler_check_logits(sampler *self, const float *logits, stoker_error *error);
