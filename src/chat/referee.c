#include "chat/referee.h"

#include "chat/pattern.h"

typedef struct hearing {
    referee *referee;
    standing *standing;
} hearing;

static bool text_is_valid(const hearing *self, slice text) {
    standing *now = self->standing;
    now->text_size += text.size;
    grammar_matcher *answer = self->referee->grammars.answer.matcher;
    if (self->referee->requires_call && now->calls_ended == 0)
        return !answer && leading_space(text) == text.size && now->text_size <= PATTERN_MAX_GAP;
    return !answer || grammar_accept_bytes(answer, text);
}

static void hear(void *user, const piece *next) {
    const hearing *self = user;
    standing *now = self->standing;
    switch (next->kind) {
    case PIECE_TEXT:
        now->broken |= !text_is_valid(self, next->text);
        break;
    case PIECE_CALL:
        now->parameters = next->schema;
        if (now == &self->referee->now && parameters_joint_rule(next->schema))
            report(self->referee->observer, STOKER_LOG_WARNING, "tool \"%.64s\": not enforced: %s",
                   next->text.data, parameters_joint_rule(next->schema));
        break;
    case PIECE_VALUE_BEGIN:
        now->value = matchers_begin_value(&self->referee->grammars, next->schema, now->parameters,
                                          self->referee->observer);
        break;
    case PIECE_VALUE:
        if (now->value && !grammar_accept_bytes(now->value, next->text)) {
            now->broken = true;
            now->value = NULL;
        }
        break;
    case PIECE_VALUE_END:
        now->broken |= now->value && !grammar_can_end(now->value);
        now->value = NULL;
        break;
    case PIECE_CALL_END:
        now->calls_ended++;
        break;
    case PIECE_FAULT:
    case PIECE_DEAD_END:
        now->broken = true;
        break;
    default:
        break;
    }
}

/* Bytes that the parser holds back have not reached the value's matcher. Either way of reading them
 * must lead on, or the model could walk into a corner. */
static bool undecided_string_leads_on(referee *self, grammar_matcher *value) {
    const slice held = parser_undecided_string(&self->trial);
    if (!value || held.size == 0 || grammar_accept_bytes(value, SLICE("\"")))
        return true;
    buffer_truncate(&self->scratch, 0);
    literal_escape(&self->scratch, held);
    return grammar_accept_bytes(value, buffer_slice(&self->scratch));
}

bool referee_allows(referee *self, slice bytes) {
    grammar_matcher *const moved[] = {self->grammars.answer.matcher, self->now.value};
    grammar_position before[COUNT_OF(moved)] = {0};
    for (size_t i = 0; i < COUNT_OF(moved); i++)
        if (moved[i])
            before[i] = grammar_tell(moved[i]);

    standing after = self->now;
    after.broken = false;
    parser_copy(&self->trial, &self->position);
    parser_feed(&self->trial, bytes, false, (piece_sink){hear, &(hearing){self, &after}});
    const bool allowed = !after.broken && undecided_string_leads_on(self, after.value);

    for (size_t i = 0; i < COUNT_OF(moved); i++)
        if (moved[i])
            grammar_seek(moved[i], before[i]);
    return allowed;
}

bool referee_allows_end(const referee *self) {
    const parser *position = &self->position;
    const grammar_matcher *answer = self->grammars.answer.matcher;
    if (parser_in_call(position) || (self->requires_call && self->now.calls_ended == 0))
        return false;
    if (!answer || position->state == PARSER_CALL_CLOSE)
        return true;
    return position->state == PARSER_TEXT && position->held.size == 0 &&
           (grammar_can_end(answer) || (self->now.calls_ended && position->fresh));
}

void referee_accept(referee *self, slice bytes) {
    parser_feed(&self->position, bytes, false, (piece_sink){hear, &(hearing){self, &self->now}});
}

grammar_matcher *referee_sole_matcher(const referee *self) {
    const bool answering = self->position.state == PARSER_TEXT && !self->position.fresh &&
                           !(self->requires_call && self->now.calls_ended == 0);
    return answering ? self->grammars.answer.matcher : NULL;
}

stoker_status referee_status(const referee *self, stoker_error *error) {
    if (parser_failed(&self->position) || parser_failed(&self->trial) || self->scratch.failed)
        return FAIL_MEMORY(error);
    const grammar_matcher *answer = self->grammars.answer.matcher;
    return answer ? grammar_matcher_status(answer, error) : STOKER_OK;
}

void referee_free(referee *self) {
    parser_free(&self->position);
    parser_free(&self->trial);
    matchers_free(&self->grammars);
    buffer_free(&self->scratch);
}
