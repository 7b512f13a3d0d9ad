/* The one request type and the one event stream that every protocol translates.
 *
 * A handler creates a generation, fills its request (request.h) and starts it. The generation
 * records each reply as a row of parts, and its format writes them to the exchange's `out`: as they
 * grow if the client wants a stream, and otherwise at the end. */
#pragma once

#include "server/exchange.h"

enum { MAX_CHOICES = 64 }; /* prompts times `n` */

typedef enum part_type { PART_TEXT, PART_REASONING, PART_CALL } part_type;

typedef struct part {
    part_type type;
    buffer text; /* of a call: its arguments */
    const char *call_id, *name;
    int call_index;
} part;

typedef struct sampled_token {
    stoker_logprob chosen;
    size_t top_begin, top_count; /* in the choice's `tops` */
} sampled_token;

typedef struct choice {
    int index;
    stoker_reply *reply; /* NULL before it is submitted and after it was stopped */
    bool reading, ended;
    ARRAY(part) parts;
    /* Kept only if the request asks for tokens, and until they are written. */
    ARRAY(sampled_token) tokens;
    ARRAY(stoker_logprob) tops;
    int64_t written_characters; /* of the tokens before these */
    stoker_finish finish;
    slice stop;
    stoker_usage usage;
} choice;

typedef struct generation generation;

/* Only `whole`, `delta` and `fail` are required. A part is the last of its choice. */
typedef struct reply_format {
    const char *id_prefix;
    const char *stream_type; /* NULL for server-sent events */
    void (*whole)(generation *run);

    void (*begin)(generation *run);
    void (*progress)(generation *run, choice *one);
    void (*ping)(generation *run); /* NULL for a comment */
    void (*open)(generation *run, choice *one, const part *opened);
    void (*delta)(generation *run, choice *one, const part *grown, slice text);
    void (*close)(generation *run, choice *one, const part *closed);
    void (*finish)(generation *run, choice *one);
    void (*end)(generation *run);
    void (*fail)(generation *run);
} reply_format;

typedef struct raw_prompt {
    slice text;
    const int32_t *tokens;
    size_t token_count;
} raw_prompt;

struct generation {
    exchange *call;
    const reply_format *format;
    const char *id;
    int64_t created; /* seconds since 1970 */
    double began, load_seconds, last_written;

    /* What to run: the messages, or else each of the prompts; each `copies` times. */
    stoker_request request;
    stoker_sampling sampling;
    ARRAY(stoker_message) messages;
    ARRAY(stoker_tool_call) calls; /* of all messages, in their order */
    ARRAY(stoker_logit_bias) biases;
    raw_prompt *prompts;
    int prompt_count, copies;
    bool stream, wants_progress;
    void *state; /* the format's own */

    choice *choices;
    int choice_count;
    bool begun, done;
};

/* Opens the model, with its weights unless `format` is NULL, and sets the server's defaults. The
 * generation belongs to the exchange. Returns NULL once that has failed. */
generation *generation_create(exchange *call, const reply_format *format);
/* Stops the work that is still going on. */
void generation_free(generation *run);

/* Submits the request, unless the exchange has failed. Without `stream` it also waits for the
 * reply and writes it. */
void generation_start(generation *run);
/* Waits briefly for events and writes what they add. Sets `done` after the last. */
void generation_advance(generation *run);

/* Instead of starting: the prompt, whose text lives as long as the exchange, and its size. */
slice generation_render(generation *run, int *token_count);

/* Each prompt counted once, and all replies. */
stoker_usage generation_usage(const generation *run);

/* Tokens a second, or 0 if no time has passed. */
double usage_prompt_speed(const stoker_usage *usage);
double usage_reply_speed(const stoker_usage *usage);

/* The parts of one type, joined. Lives as long as the exchange. */
slice choice_text(generation *run, const choice *one, part_type type);
bool choice_was_cut(const choice *one);
/* A call's arguments if they are a whole object, and otherwise NULL. */
const json *part_arguments(generation *run, const part *call_part);
