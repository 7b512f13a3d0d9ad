/* The pieces of an answer that several protocols share. They go to the exchange's `out`. */
#pragma once

#include "server/generation.h"

/* A comma, unless an array or object has only just begun. */
void write_separator(buffer *out);

/* Begins a server-sent event and its object, which both name `type`. */
void write_event_start(generation *run, const char *type);
/* Ends an event's object, and the event. */
void write_event_end(generation *run);
/* The exchange's error as an event without a name. */
void write_error_event(generation *run);

/* Forgets the token that ended the turn, which is no part of the text. */
void choice_drop_end_token(choice *one);
/* Forgets the recorded tokens, once they are written. */
void choice_clear_tokens(choice *one);
/* JSON has no infinity, and this is what OpenAI sends instead. */
double logprob_for_json(float logprob);
void write_bytes(buffer *out, slice bytes);
/* An array of the recorded tokens with their likeliest alternatives. */
void write_logprobs(generation *run, const choice *one);

/* llama-server's members, each behind a comma. */
void write_timings(generation *run, stoker_usage usage);
void write_progress(generation *run, const choice *one);

/* llama-server's object of generation settings. */
void write_settings(buffer *out, const stoker_sampling *sampling, int max_tokens);

/* A JSON string in the form of RFC 3339. */
void write_time(buffer *out, int64_t seconds);
