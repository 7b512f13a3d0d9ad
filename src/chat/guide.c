#include "chat/guide.h"

#include "chat/referee.h"

#include <limits.h>
#include <stdlib.h>

/* A model that opens its reasoning again is closed more firmly, and then may not open it. */
enum { CLOSINGS = 2 };

/* Tokens that reasoning may run over its budget in order to finish a character. */
enum { BUDGET_GRACE = 3 };

struct guide {
    guide_setup setup;
    referee judge;
    transcript heard; /* only to find stop strings */

    int reasoning_budget, reasoning_tokens;
    buffer last_bytes;
    token_list closings[CLOSINGS];
    int closings_done;
    size_t closing_at; /* tokens of the closing in progress */

    bool unguided; /* the next token may be any */
};

bool token_list_has(const token_list *tokens, int32_t token) {
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->items[i] == token)
            return true;
    return false;
}

slice reply_bytes(const guide_setup *setup, const parser *position, int32_t token) {
    const slice bytes = tokenizer_piece(setup->vocabulary, token);
    if (token_list_has(setup->end_tokens, token))
        return SLICE("");
    if (!tokenizer_is_control(setup->vocabulary, token))
        return bytes;
    const stop_set *stops = setup->hearing.stops;
    if (stops && position->state == PARSER_TEXT && stop_set_has(stops, bytes))
        return bytes;
    const parser_setup *parsing = &position->setup;
    const bool in_prose = position->state == PARSER_REASONING ||
                          (position->state == PARSER_TEXT && !parsing->constrained);
    const bool hidden = in_prose && position->held.size == 0 &&
                        !syntax_mentions(parsing->calls, parsing->reasoning, bytes);
    return hidden ? SLICE("") : bytes;
}

/* ---- Closing the reasoning ---- */

static const token_list *closing_due(const guide *self) {
    const token_list *closing = &self->closings[MIN(self->closings_done, CLOSINGS - 1)];
    if (self->closing_at)
        return closing;
    if (self->judge.position.state != PARSER_REASONING ||
        self->reasoning_tokens < self->reasoning_budget || closing->count == 0)
        return NULL;
    const bool may_wait = self->reasoning_tokens - self->reasoning_budget < BUDGET_GRACE;
    return may_wait && utf8_partial_tail(buffer_slice(&self->last_bytes)) ? NULL : closing;
}

static int32_t forced(void *user) {
    const guide *self = user;
    const token_list *closing = closing_due(self);
    return closing ? closing->items[self->closing_at] : -1;
}

static void count_reasoning(guide *self, slice bytes) {
    const token_list *closing = closing_due(self);
    if (closing && ++self->closing_at == closing->count) {
        self->closing_at = 0;
        self->judge.position.setup.bans_reasoning = ++self->closings_done >= CLOSINGS;
    }
    self->reasoning_tokens += self->judge.position.state == PARSER_REASONING;
    buffer_append_slice(&self->last_bytes, bytes);
    buffer_drop_front(&self->last_bytes, self->last_bytes.size - MIN(self->last_bytes.size, 4));
}

static stoker_status prepare_closings(guide *self, stoker_error *error) {
    const parser_setup *parsing = &self->setup.hearing.parsing;
    const reasoning_syntax *syntax = parsing->reasoning;
    stoker_status status = STOKER_OK;
    for (int i = 0; i < CLOSINGS && status == STOKER_OK; i++) {
        /* A call cannot follow the answer's opener. */
        const bool may_call = parsing->tools && !parsing->bans_calls;
        const bool opens_answer = !may_call || (i > 0 && !self->judge.requires_call);
        buffer text = {0};
        buffer_append_string(&text, syntax->closer);
        buffer_append_slice(&text, slice_of(syntax->resumer));
        buffer_append_slice(&text, slice_of(opens_answer ? syntax->answer_opener : NULL));
        status = text.failed
                     ? FAIL_MEMORY(error)
                     : tokenizer_encode(self->setup.vocabulary, buffer_slice(&text),
                                        STOKER_PARSE_SPECIAL, NULL, 0, &self->closings[i], error);
        buffer_free(&text);
    }
    return status;
}

/* ---- What may come next ---- */

static bool allows(void *user, int32_t token) {
    guide *self = user;
    if (self->unguided)
        return true;
    if (token_list_has(self->setup.end_tokens, token))
        return referee_allows_end(&self->judge);
    grammar_matcher *answer = referee_sole_matcher(&self->judge);
    if (answer)
        return !tokenizer_is_end(self->setup.vocabulary, token) && grammar_allows(answer, token);
    /* A token without bytes gets a reply no nearer to a point where it may end. */
    const slice bytes = reply_bytes(&self->setup, &self->judge.position, token);
    return bytes.size ? referee_allows(&self->judge, bytes) : referee_allows_end(&self->judge);
}

static void set_bit(uint64_t *words, int32_t index, bool value) {
    const uint64_t bit = (uint64_t)1 << (index % 64);
    words[index / 64] = value ? words[index / 64] | bit : words[index / 64] & ~bit;
}

enum { UNTRIED, VIABLE, REFUSED };

/* Where a token was refused, most tokens are, and their first two bytes show it. */
static void mask_by_trial(guide *self, int32_t size, uint64_t *allowed) {
    uint8_t firsts[1 << 8] = {0}, pairs[1 << 16] = {0};
    for (int32_t token = 0; token < size; token++) {
        const slice bytes = reply_bytes(&self->setup, &self->judge.position, token);
        const uint8_t *data = (const uint8_t *)bytes.data;
        bool viable = true;
        for (size_t depth = 1; depth <= 2 && depth < bytes.size && viable; depth++) {
            uint8_t *known = depth == 1 ? &firsts[data[0]] : &pairs[data[0] << 8 | data[1]];
            if (*known == UNTRIED)
                *known =
                    referee_allows(&self->judge, slice_range(bytes, 0, depth)) ? VIABLE : REFUSED;
            viable = *known == VIABLE;
        }
        set_bit(allowed, token, viable && allows(self, token));
    }
}

static void mask(void *user, uint64_t *allowed) {
    guide *self = user;
    const tokenizer_info *info = tokenizer_get_info(self->setup.vocabulary);
    const token_list *ends = self->setup.end_tokens;
    grammar_matcher *answer = referee_sole_matcher(&self->judge);
    if (answer) {
        grammar_mask(answer, allowed);
        for (size_t i = 0; i < info->end_token_count; i++)
            set_bit(allowed, info->end_tokens[i], false);
        for (size_t i = 0; i < ends->count; i++)
            set_bit(allowed, ends->items[i], referee_allows_end(&self->judge));
        return;
    }
    mask_by_trial(self, info->size, allowed);
    for (int32_t word = 0; word < DIV_UP(info->size, 64); word++)
        if (allowed[word])
            return;
    /* A schema can contradict itself. Its tool then gets to say what is wrong. */
    report(self->setup.observer, STOKER_LOG_WARNING,
           "no token fits the tool's schema, so the rest of this argument is not enforced");
    self->unguided = true;
    for (int32_t token = 0; token < info->size; token++)
        set_bit(allowed, token, true);
}

static bool accept(void *user, int32_t token) {
    guide *self = user;
    const transcript_setup *hearing = &self->setup.hearing;
    const slice bytes = reply_bytes(&self->setup, &self->judge.position, token);
    self->unguided = false;
    count_reasoning(self, bytes);
    referee_accept(&self->judge, bytes);
    if (hearing->stops) {
        transcript_feed(&self->heard, reply_bytes(&self->setup, &self->heard.main, token));
        transcript_clear(&self->heard);
    }
    return !self->heard.over && !(hearing->single_call && self->judge.now.calls_ended);
}

/* ---- The guide ---- */

static stoker_status prepare(guide *self, const stoker_request *request, slice answer_start,
                             stoker_error *error) {
    const transcript_setup *hearing = &self->setup.hearing;
    if (hearing->parsing.reasoning && (hearing->hides_reasoning || request->reasoning_budget > 0)) {
        self->reasoning_budget = hearing->hides_reasoning ? 0 : request->reasoning_budget;
        TRY(prepare_closings(self, error));
    }
    if (!hearing->parsing.constrained)
        return STOKER_OK;
    TRY(matchers_set_answer(&self->judge.grammars, request, self->setup.trie, error));
    if (answer_start.size &&
        !grammar_accept_bytes(self->judge.grammars.answer.matcher, answer_start))
        return FAIL(error, STOKER_INVALID, "the message to continue does not fit the %s",
                    request->schema ? "schema" : "grammar");
    return STOKER_OK;
}

stoker_status guide_create(const guide_setup *setup, const stoker_request *request,
                           slice answer_start, guide **created, stoker_error *error) {
    guide *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    parser_setup parsing = setup->hearing.parsing;
    parsing.compact = true;
    *self = (guide){
        .setup = *setup,
        .judge = {.position = parser_start(&parsing),
                  .requires_call = parsing.tools && request->tool_choice == STOKER_TOOLS_REQUIRED,
                  .observer = setup->observer},
        .heard = transcript_start(&setup->hearing),
        .reasoning_budget = INT_MAX,
    };
    const stoker_status status = prepare(self, request, answer_start, error);
    if (status == STOKER_OK)
        *created = self;
    else
        guide_free(self);
    return status;
}

void guide_free(guide *self) {
    if (!self)
        return;
    referee_free(&self->judge);
    transcript_free(&self->heard);
    buffer_free(&self->last_bytes);
    for (int i = 0; i < CLOSINGS; i++)
        free(self->closings[i].items);
    free(self);
}

token_guide guide_functions(guide *self) {
    const transcript_setup *hearing = &self->setup.hearing;
    const bool closes = self->reasoning_budget != INT_MAX;
    const bool restricts = hearing->parsing.tools || hearing->parsing.constrained || closes;
    return (token_guide){
        .self = self,
        .forced = closes ? forced : NULL,
        .allows = restricts ? allows : NULL,
        .mask = restricts ? mask : NULL,
        .accept = restricts || hearing->stops ? accept : NULL,
    };
}

stoker_status guide_status(const guide *self, stoker_error *error) {
    return transcript_failed(&self->heard) ? FAIL_MEMORY(error)
                                           : referee_status(&self->judge, error);
}
