#include "chat/reply.h"

#include "base/machine.h"
#include "base/thread.h"

#include <math.h>
#include <stdlib.h>

static stoker_event next_entry(stoker_reply *self) {
    const transcript_entry *entry = &self->heard.entries.items[self->entries_sent++];
    stoker_event event = {
        .type = entry->type,
        .text = slice_range(buffer_slice(&self->heard.entry_text), entry->begin, entry->end),
        .usage = self->usage,
    };
    recall_hear(&self->asked, &event);
    if (entry->type == STOKER_EVENT_CALL) {
        call_id_write(self->form, machine_entropy(), self->call_id);
        self->calls_sent++;
    }
    if (entry->type == STOKER_EVENT_CALL || entry->type == STOKER_EVENT_ARGUMENTS) {
        event.call_index = self->calls_sent - 1;
        event.call_id = self->call_id;
    }
    return event;
}

static void take_token(stoker_reply *self, int32_t token) {
    const parser *position = &self->heard.main;
    const bool was_reasoning = position->state == PARSER_REASONING;
    transcript_feed(&self->heard, reply_bytes(&self->setup, position, token));
    if (!self->heard.setup.hides_reasoning)
        self->usage.reasoning_tokens += was_reasoning || position->state == PARSER_REASONING;
}

static void take_end(stoker_reply *self, stoker_finish finish) {
    const transcript *heard = &self->heard;
    transcript_finish(&self->heard, finish == STOKER_FINISH_END);
    if (heard->stop.data)
        finish = STOKER_FINISH_STOP;
    else if (heard->over || (finish == STOKER_FINISH_END && heard->calls_begun))
        finish = STOKER_FINISH_TOOL_CALLS;
    self->finish = finish;
    self->ended = true;
}

static int milliseconds_until(double deadline) {
    return (int)ceil(fmax(deadline - clock_seconds(), 0) * 1000);
}

stoker_status stoker_reply_next(stoker_reply *reply, int timeout_ms, stoker_event *event,
                                stoker_error *error) {
    const double deadline = clock_seconds() + timeout_ms / 1000.0;
    for (;;) {
        if (transcript_failed(&reply->heard))
            return FAIL_MEMORY(error);
        if (reply->entries_sent < reply->heard.entries.count) {
            *event = next_entry(reply);
            return STOKER_OK;
        }
        if (reply->ended) {
            *event = (stoker_event){.type = STOKER_EVENT_END,
                                    .text = reply->heard.stop,
                                    .finish = reply->finish,
                                    .usage = reply->usage};
            return guide_status(reply->steering, error);
        }
        transcript_clear(&reply->heard);
        reply->entries_sent = 0;

        const int wait_ms = timeout_ms < 0 ? -1 : milliseconds_until(deadline);
        TRY(engine_job_next(reply->job, wait_ms, event, error));
        event->usage.reasoning_tokens = reply->usage.reasoning_tokens;
        recall_place_miss(&reply->asked, &event->usage.miss);
        reply->usage = event->usage;
        if (event->type == STOKER_EVENT_END) {
            take_end(reply, event->finish);
            continue;
        }
        if (event->type == STOKER_EVENT_TOKEN)
            take_token(reply, event->token.token);
        event->usage = reply->usage;
        if (event->type != STOKER_EVENT_TOKEN || reply->reports_tokens)
            return STOKER_OK;
    }
}

void stoker_reply_free(stoker_reply *reply) {
    if (!reply)
        return;
    /* The engine's thread uses the guide until its job is freed. */
    if (reply->job)
        engine_job_free(reply->job);
    if (reply->ended && reply->entries_sent == reply->heard.entries.count && !reply->calls_sent)
        recall_prepare_next_turn(&reply->asked);
    recall_free(&reply->asked);
    guide_free(reply->steering);
    transcript_free(&reply->heard);
    arena_free(&reply->memory);
    free(reply);
}
