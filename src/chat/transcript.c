#include "chat/transcript.h"

#include "chat/pattern.h"

#include <stdlib.h>

static void add_entry(transcript *self, stoker_event_type type, slice text) {
    if (text.size == 0)
        return;
    const size_t begin = self->entry_text.size, count = self->entries.count;
    buffer_append_slice(&self->entry_text, text);
    if (count && type != STOKER_EVENT_CALL && self->entries.items[count - 1].type == type)
        self->entries.items[count - 1].end = self->entry_text.size;
    else if (!ARRAY_PUSH(&self->entries, (transcript_entry){type, begin, self->entry_text.size}))
        self->failed = true;
}

/* ---- The answer ---- */

static void send_answer(transcript *self, size_t end) {
    if (end <= self->answer_sent)
        return;
    add_entry(self, STOKER_EVENT_TEXT,
              slice_range(buffer_slice(&self->answer), self->answer_sent, end));
    self->answer_sent = end;
}

/* White space waits while a marker may follow, since it would belong to that marker. */
static void send_settled_answer(transcript *self) {
    const parser_setup *parsing = &self->setup.parsing;
    const bool may_reason = parsing->reasoning && !parsing->in_answer && self->answer_solid == 0;
    size_t end = parsing->tools || may_reason ? self->answer_solid : self->answer.size;
    if (self->setup.stops)
        end =
            MIN(end, self->answer.size - stop_set_pending(self->setup.stops, self->stop_position));
    send_answer(self, end);
}

static void interrupt_answer(transcript *self) {
    send_answer(self, self->answer_solid);
    self->answer_sent = self->answer.size;
    self->stop_position = 0;
}

static void add_answer(transcript *self, slice text) {
    for (size_t i = 0; i < text.size && !self->over; i++) {
        buffer_append_char(&self->answer, text.data[i]);
        if (self->answer.failed)
            return;
        if (!is_space(text.data[i]))
            self->answer_solid = self->answer.size;
        const stop_set *stops = self->setup.stops;
        const size_t found = stops ? stop_set_step(stops, &self->stop_position, text.data[i]) : 0;
        if (found) {
            send_answer(self, self->answer.size - found);
            self->stop = slice_from(buffer_slice(&self->answer), self->answer.size - found);
            self->over = true;
        }
    }
}

/* ---- Reasoning ---- */

/* Without newlines at either end, which templates put there themselves. */
static void add_reasoning(transcript *self, slice text) {
    for (size_t i = 0; i < text.size && !self->setup.hides_reasoning; i++) {
        if (text.data[i] == '\n') {
            self->newlines_held += self->has_reasoning;
            continue;
        }
        for (; self->newlines_held; self->newlines_held--)
            add_entry(self, STOKER_EVENT_REASONING, SLICE("\n"));
        add_entry(self, STOKER_EVENT_REASONING, slice_range(text, i, i + 1));
        self->has_reasoning = true;
    }
}

static void restart_aside_parser(transcript *self) {
    const parser_setup *parsing = &self->setup.parsing;
    const parser start =
        parser_start(&(parser_setup){.calls = parsing->calls, .tools = parsing->tools});
    parser_copy(&self->aside_parser, &start);
}

static void release_aside(transcript *self) {
    add_reasoning(self, buffer_slice(&self->aside));
    buffer_truncate(&self->aside, 0);
    self->in_aside = false;
}

static void judge_aside(void *user, const piece *next) {
    transcript *self = user;
    if (next->kind == PIECE_CALL || next->kind == PIECE_CALL_END)
        self->aside_whole = next->kind == PIECE_CALL_END;
    else if (next->kind == PIECE_FAULT || (next->kind == PIECE_TEXT && slice_trim(next->text).size))
        self->aside_spoilt = true;
}

static void add_aside(transcript *self, slice text, bool final) {
    buffer_append_slice(&self->aside, text);
    parser_feed(&self->aside_parser, text, final, (piece_sink){judge_aside, self});
    if (self->aside_spoilt)
        release_aside(self);
}

/* ---- Pieces ---- */

static void take_piece(void *user, const piece *next) {
    transcript *self = user;
    if (self->over || next->repeated)
        return;
    switch (next->kind) {
    case PIECE_TEXT:
        if (slice_trim(next->text).size)
            release_aside(self);
        add_answer(self, next->text);
        break;
    case PIECE_REASONING:
        interrupt_answer(self);
        if (self->in_aside)
            add_aside(self, next->text, false);
        else
            add_reasoning(self, next->text);
        break;
    case PIECE_ASIDE:
        if (!self->in_aside) {
            restart_aside_parser(self);
            self->in_aside = true;
            self->aside_whole = self->aside_spoilt = false;
        }
        break;
    case PIECE_CALL:
        release_aside(self);
        interrupt_answer(self);
        add_entry(self, STOKER_EVENT_CALL, next->text);
        self->calls_begun++;
        break;
    case PIECE_ARGUMENTS:
    case PIECE_VALUE:
        add_entry(self, STOKER_EVENT_ARGUMENTS, next->text);
        break;
    case PIECE_CALL_END:
        self->calls_ended++;
        self->over = self->setup.single_call;
        break;
    default:
        break;
    }
}

static void feed_whole_characters(transcript *self, bool final) {
    const slice input = buffer_slice(&self->partial);
    const size_t whole = input.size - (final ? 0 : utf8_partial_tail(input));
    buffer_truncate(&self->clean, 0);
    buffer_append_utf8(&self->clean, slice_range(input, 0, whole));
    buffer_drop_front(&self->partial, whole);
    parser_feed(&self->main, buffer_slice(&self->clean), final, (piece_sink){take_piece, self});
}

void transcript_feed(transcript *self, slice bytes) {
    if (self->over)
        return;
    buffer_append_slice(&self->partial, bytes);
    feed_whole_characters(self, false);
    if (!self->over)
        send_settled_answer(self);
}

/* A turn that ends with whole calls in its reasoning meant them; otherwise its agent would stall.
 */
static void promote_aside(transcript *self) {
    buffer calls = self->aside;
    self->aside = (buffer){.failed = calls.failed};
    self->in_aside = false;
    restart_aside_parser(self);
    parser_feed(&self->aside_parser, buffer_slice(&calls), true, (piece_sink){take_piece, self});
    buffer_free(&calls);
}

void transcript_finish(transcript *self, bool whole) {
    if (self->over)
        return;
    feed_whole_characters(self, true);
    if (self->in_aside)
        add_aside(self, SLICE(""), true);
    if (self->in_aside && self->aside_whole && whole)
        promote_aside(self);
    release_aside(self);
    if (!self->over)
        send_answer(self, self->calls_begun ? self->answer_solid : self->answer.size);
}

transcript transcript_start(const transcript_setup *setup) {
    return (transcript){
        .setup = *setup,
        .main = parser_start(&setup->parsing),
    };
}

void transcript_clear(transcript *self) {
    self->entries.count = 0;
    buffer_truncate(&self->entry_text, 0);
}

bool transcript_failed(const transcript *self) {
    return self->failed || self->entry_text.failed || self->partial.failed || self->clean.failed ||
           self->answer.failed || self->aside.failed || parser_failed(&self->main) ||
           parser_failed(&self->aside_parser);
}

void transcript_free(transcript *self) {
    free(self->entries.items);
    buffer_free(&self->entry_text);
    buffer_free(&self->partial);
    buffer_free(&self->clean);
    buffer_free(&self->answer);
    buffer_free(&self->aside);
    parser_free(&self->main);
    parser_free(&self->aside_parser);
}
