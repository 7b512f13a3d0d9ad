/* What the client gets of a reply: the parser's pieces as whole UTF-8, without the white space that
 * belongs to markup, cut at a stop string, and with calls that the model left in its reasoning. */
#pragma once

#include "chat/parser.h"
#include "chat/stops.h"

typedef struct transcript_setup {
    parser_setup parsing;
    const stop_set *stops; /* looked for in the answer only; may be NULL */
    bool hides_reasoning, single_call;
} transcript_setup;

typedef struct transcript_entry {
    stoker_event_type type; /* TEXT, REASONING, CALL or ARGUMENTS */
    size_t begin, end;      /* in `entry_text` */
} transcript_entry;

typedef struct transcript {
    /* The output. Clear it with transcript_clear. */
    ARRAY(transcript_entry) entries;
    buffer entry_text;
    int calls_begun, calls_ended;
    bool over;  /* by a stop string or the single call; further input is ignored */
    slice stop; /* the string that was found */

    transcript_setup setup;
    parser main;
    buffer partial, clean; /* the start of a character; scratch */

    buffer answer; /* all of it */
    size_t answer_sent;
    size_t answer_solid; /* its size without white space at the end */
    uint32_t stop_position;

    bool has_reasoning;
    size_t newlines_held; /* at the end of the reasoning */

    /* Reasoning that is held back because so far it is nothing but calls. */
    buffer aside;
    parser aside_parser;
    bool in_aside, aside_whole, aside_spoilt;
    bool failed;
} transcript;

transcript transcript_start(const transcript_setup *setup);
void transcript_free(transcript *self);

void transcript_feed(transcript *self, slice bytes);
/* `whole` says that the model ended its turn, and was not cut short. */
void transcript_finish(transcript *self, bool whole);

void transcript_clear(transcript *self);
bool transcript_failed(const transcript *self);
