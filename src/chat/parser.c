#include "chat/parser.h"

#include "chat/pattern.h"

/* One call of parser_feed. Each step reads from `rest`, and returns false if it needs more. */
typedef struct pass {
    parser *parser;
    const call_syntax *calls;
    slice rest;
    bool final;
    piece_sink sink;
} pass;

/* This much of a banned marker is taken for the marker, so that no stump of it is left as text. */
enum { BANNED_PREFIX = 6 };

static void emit(const pass *run, piece_kind kind, slice text) {
    const parser *self = run->parser;
    const piece next = {
        .kind = kind,
        .text = text,
        .schema = kind == PIECE_CALL ? self->parameters : self->schema,
        .repeated = self->repeated,
    };
    run->sink.take(run->sink.user, &next);
}

static void signal_piece(const pass *run, piece_kind kind) {
    emit(run, kind, SLICE(""));
}

static slice consume(pass *run, size_t size) {
    const slice taken = slice_range(run->rest, 0, size);
    run->rest = slice_from(run->rest, size);
    return taken;
}

static void emit_scratch(const pass *run, piece_kind kind) {
    buffer *scratch = &run->parser->scratch;
    if (scratch->size)
        emit(run, kind, buffer_slice(scratch));
    buffer_truncate(scratch, 0);
}

static pattern_match try_marker(const pass *run, const char *pattern, slice text) {
    const pattern_context context = {
        .final = run->final,
        .fresh = run->parser->fresh,
        .names = run->parser->setup.tools,
    };
    return pattern_try(pattern, text, &context);
}

static void return_to_text(parser *self) {
    self->state = PARSER_TEXT;
    self->fresh = true;
    self->spaces_due = PATTERN_MAX_GAP;
}

/* At the end of the input, a mismatch is only a marker that was cut short. */
static bool abandon_call(pass *run) {
    signal_piece(run, PIECE_FAULT);
    if (run->final)
        consume(run, run->rest.size);
    run->parser->repeated = false;
    return_to_text(run->parser);
    return true;
}

/* ---- Text and reasoning ---- */

static void begin_call(pass *run, const pattern_match *match) {
    parser *self = run->parser;
    consume(run, match->size);
    self->state = PARSER_KEY;
    self->parameters = match->member;
    self->has_repeated = false;
    buffer_truncate(&self->keys, 0);
    emit(run, PIECE_CALL, match->member->key);
    emit(run, PIECE_ARGUMENTS, SLICE("{"));
}

enum { OPEN_CALL, OPEN_REASONING, STRAY_CLOSE, FRAMING, TEXT_MARKERS };

static void list_text_markers(const parser *self, const char *patterns[TEXT_MARKERS]) {
    const parser_setup *setup = &self->setup;
    if (setup->constrained && !self->fresh)
        return;
    if (setup->tools)
        patterns[OPEN_CALL] = setup->calls->open;
    if (setup->reasoning) {
        patterns[OPEN_REASONING] = setup->reasoning->open;
        patterns[FRAMING] = setup->reasoning->framing;
        if (self->fresh && !setup->constrained)
            patterns[STRAY_CLOSE] = setup->reasoning->closer;
    }
}

static bool is_banned(const parser *self, int marker) {
    return (marker == OPEN_CALL && self->setup.bans_calls) ||
           (marker == OPEN_REASONING && self->setup.bans_reasoning);
}

static void follow_text_marker(pass *run, int marker, const pattern_match *match) {
    parser *self = run->parser;
    if (is_banned(self, marker))
        signal_piece(run, PIECE_FAULT);
    if (marker == OPEN_CALL && self->setup.bans_calls) {
        emit(run, PIECE_TEXT, consume(run, match->size));
    } else if (marker == OPEN_CALL) {
        begin_call(run, match);
    } else if (marker == OPEN_REASONING) {
        consume(run, match->size);
        self->state = PARSER_REASONING;
        self->fresh = false;
        signal_piece(run, PIECE_REASONING);
    } else {
        consume(run, match->size);
        return_to_text(self);
    }
}

static bool step_text(pass *run) {
    parser *self = run->parser;
    const char byte = run->rest.data[0];
    if (self->spaces_due && (self->setup.exact_spaces ? byte == '\n' : is_space(byte))) {
        self->spaces_due--;
        consume(run, 1);
        return true;
    }
    self->spaces_due = 0;

    const char *patterns[TEXT_MARKERS] = {0};
    list_text_markers(self, patterns);
    bool partial = false, permitted = false, broken = false;
    for (int marker = 0; marker < TEXT_MARKERS; marker++) {
        const pattern_match match = try_marker(run, patterns[marker], run->rest);
        if (match.outcome == PATTERN_YES && !partial) {
            follow_text_marker(run, marker, &match);
            return true;
        }
        partial |= match.outcome != PATTERN_NO;
        permitted |= match.outcome != PATTERN_NO && !is_banned(self, marker);
        broken |= match.outcome == PATTERN_NO && match.committed;
    }
    if (partial) {
        if (!permitted && run->rest.size >= BANNED_PREFIX)
            signal_piece(run, PIECE_DEAD_END);
        return false;
    }
    if (broken)
        signal_piece(run, PIECE_FAULT);
    self->fresh &= is_space(byte) && !self->setup.constrained;
    emit(run, PIECE_TEXT, consume(run, 1));
    return true;
}

static bool step_reasoning(pass *run) {
    const parser_setup *setup = &run->parser->setup;
    const pattern_match close = try_marker(run, setup->reasoning->closer, run->rest);
    if (close.outcome == PATTERN_YES) {
        consume(run, close.size);
        return_to_text(run->parser);
        return true;
    }
    /* Models repeat an opener that the prompt has written for them. */
    const pattern_match open = try_marker(run, setup->reasoning->open, run->rest);
    if (open.outcome == PATTERN_YES) {
        consume(run, open.size);
        run->parser->fresh = false;
        return true;
    }
    const bool may_call = setup->tools && !setup->bans_calls;
    const pattern_match call = try_marker(run, may_call ? run->calls->open : NULL, run->rest);
    if (close.outcome == PATTERN_PARTIAL || open.outcome == PATTERN_PARTIAL ||
        call.outcome == PATTERN_PARTIAL)
        return false;
    if (call.outcome == PATTERN_YES)
        signal_piece(run, PIECE_ASIDE);
    run->parser->fresh &= is_space(run->rest.data[0]);
    emit(run, PIECE_REASONING, consume(run, 1));
    return true;
}

/* ---- Keys ---- */

static bool lacks_required_key(const parser *self) {
    const json *known = parameters_known(self->parameters);
    JSON_EACH (key, json_get(self->parameters, "required"))
        if (json_is(key, JSON_STRING) && !name_list_has(buffer_slice(&self->keys), key->string) &&
            (!known || json_get(known, key->string.data)))
            return true;
    return false;
}

static bool has_key_left(const parser *self) {
    const json *known = parameters_known(self->parameters);
    JSON_EACH (key, known)
        if (!self->has_repeated || !name_list_has(buffer_slice(&self->keys), key->key))
            return true;
    return !known;
}

/* What may stand between two values. */
typedef struct boundary {
    pattern_match key, close;
} boundary;

/* Models do repeat a key. One repeat is dropped without a fault; more would let a model loop. */
static boundary try_boundary(const pass *run, slice text) {
    const parser *self = run->parser;
    const pattern_context context = {
        .final = run->final,
        .names = parameters_known(self->parameters),
        .taken = self->has_repeated ? buffer_slice(&self->keys) : SLICE(""),
    };
    const char *key = self->keys.size ? run->calls->next_key : run->calls->first_key;
    const boundary found = {
        .key = pattern_try(key, text, &context),
        .close = pattern_try(run->calls->arguments_close, text, &context),
    };
    const bool key_open = found.key.outcome == PATTERN_PARTIAL;
    const bool close_open = found.close.outcome == PATTERN_PARTIAL;
    if ((key_open || close_open) && found.key.outcome != PATTERN_YES &&
        found.close.outcome != PATTERN_YES && !(key_open && has_key_left(self)) &&
        !(close_open && !lacks_required_key(self)))
        signal_piece(run, PIECE_DEAD_END);
    return found;
}

static void begin_argument(pass *run, const pattern_match *match) {
    parser *self = run->parser;
    const slice markup = consume(run, match->size);
    self->repeated = name_list_has(buffer_slice(&self->keys), match->name);
    self->has_repeated |= self->repeated;
    if (run->calls->notation == NOTATION_JSON) {
        buffer_append_slice(&self->scratch, markup);
    } else {
        buffer_append_string(&self->scratch, self->keys.size ? ",\"" : "\"");
        literal_escape(&self->scratch, match->name);
        buffer_append_string(&self->scratch, "\":");
    }
    emit_scratch(run, PIECE_ARGUMENTS);
    buffer_append_slice(&self->keys, match->name);
    buffer_append_char(&self->keys, '\0');

    self->schema = parameters_schema(self->parameters, match->name);
    self->value = (literal){.quote = run->calls->quote, .compact = self->setup.compact};
    self->scanned = 0;
    self->shielded = false;
    self->state = PARSER_VALUE_START;
}

static bool step_key(pass *run) {
    parser *self = run->parser;
    self->repeated = false;
    const boundary next = try_boundary(run, run->rest);
    if (next.close.outcome == PATTERN_YES) {
        const slice markup = consume(run, next.close.size);
        if (lacks_required_key(self))
            signal_piece(run, PIECE_FAULT);
        emit(run, PIECE_ARGUMENTS, run->calls->notation == NOTATION_JSON ? markup : SLICE("}"));
        signal_piece(run, PIECE_CALL_END);
        self->state = PARSER_CALL_CLOSE;
        return true;
    }
    if (next.close.outcome == PATTERN_PARTIAL || next.key.outcome == PATTERN_PARTIAL)
        return false;
    if (next.key.outcome == PATTERN_NO)
        return abandon_call(run);
    begin_argument(run, &next.key);
    return true;
}

static bool step_call_close(pass *run) {
    const pattern_match next = try_marker(run, run->calls->next, run->rest);
    if (next.outcome == PATTERN_YES) {
        begin_call(run, &next);
        return true;
    }
    const pattern_match close = try_marker(run, run->calls->close, run->rest);
    if (next.outcome == PATTERN_PARTIAL || close.outcome == PATTERN_PARTIAL)
        return false;
    if (next.committed)
        return abandon_call(run);
    /* The call is whole, so a turn may end inside its last marker. */
    if (close.outcome == PATTERN_NO && !run->final)
        return abandon_call(run);
    consume(run, close.outcome == PATTERN_YES ? close.size : run->rest.size);
    return_to_text(run->parser);
    return true;
}

/* ---- Values ---- */

static const char *value_closer(const pass *run) {
    return run->parser->shielded ? run->calls->shield_close : run->calls->value_close;
}

/* A closing tag counts only if the call goes on behind it, so a value may quote that tag. */
static pattern_match try_value_close(const pass *run, slice text) {
    pattern_match close = try_marker(run, value_closer(run), text);
    if (close.outcome != PATTERN_YES)
        return close;
    const slice behind = slice_from(text, close.size);
    const boundary next = try_boundary(run, behind);
    if (!next.key.committed && !(run->final && leading_space(behind) == behind.size))
        close.outcome = MAX(next.key.outcome, next.close.outcome);
    return close;
}

static bool end_value(pass *run, size_t size, parser_state next) {
    consume(run, size);
    signal_piece(run, PIECE_VALUE_END);
    run->parser->state = next;
    return true;
}

static bool begin_bare_value(pass *run) {
    emit(run, PIECE_VALUE, SLICE("\""));
    run->parser->state = PARSER_VALUE_BARE;
    return true;
}

static bool step_value_start(pass *run) {
    parser *self = run->parser;
    const pattern_match shield = try_marker(run, run->calls->shield_open, run->rest);
    if (shield.outcome == PATTERN_PARTIAL)
        return false;
    self->shielded = shield.outcome == PATTERN_YES;
    consume(run, self->shielded ? shield.size : 0);

    const unsigned string = 1U << JSON_STRING, null = 1U << JSON_NULL;
    const bool tagged = run->calls->notation == NOTATION_TAGGED;
    self->types = tagged ? schema_types(self->schema, self->parameters) : 0;
    /* An unsure value is held back to its end, when it is too late to steer it. */
    if ((self->types & string) && (self->types & ~(string | null)))
        self->schema = NULL;
    signal_piece(run, PIECE_VALUE_BEGIN);
    if (self->types == string)
        return begin_bare_value(run);
    self->state = self->types & string ? PARSER_VALUE_UNSURE : PARSER_VALUE_LITERAL;
    return true;
}

static bool step_value_bare(pass *run) {
    const pattern_match close = try_value_close(run, run->rest);
    if (close.outcome == PATTERN_PARTIAL)
        return false;
    if (close.outcome == PATTERN_YES) {
        emit(run, PIECE_VALUE, SLICE("\""));
        return end_value(run, close.size, PARSER_KEY);
    }
    literal_escape(&run->parser->scratch, consume(run, 1));
    emit_scratch(run, PIECE_VALUE);
    return true;
}

static unsigned types_starting_with(char byte) {
    if (byte == '-' || (byte >= '0' && byte <= '9'))
        return 1U << JSON_INTEGER | 1U << JSON_REAL;
    if (byte == '{' || byte == '[')
        return 1U << (byte == '{' ? JSON_OBJECT : JSON_ARRAY);
    if (byte == 'n' || byte == 'N')
        return 1U << JSON_NULL;
    return (byte | 32) == 't' || (byte | 32) == 'f' ? 1U << JSON_BOOL : 0;
}

static bool step_value_unsure(pass *run) {
    parser *self = run->parser;
    if (!(self->types & types_starting_with(run->rest.data[0])))
        return begin_bare_value(run);
    size_t used;
    const literal_status status = literal_read(&self->value, slice_from(run->rest, self->scanned),
                                               run->final, &used, &self->scratch);
    buffer_truncate(&self->scratch, 0);
    self->scanned += used;
    pattern_match close = {.outcome = status == LITERAL_MORE && !run->final ? PATTERN_PARTIAL
                                                                            : PATTERN_NO};
    if (status == LITERAL_DONE)
        close = try_value_close(run, slice_from(run->rest, self->scanned));
    if (close.outcome != PATTERN_YES)
        return close.outcome == PATTERN_NO && begin_bare_value(run);
    self->value = (literal){.compact = self->setup.compact};
    self->state = PARSER_VALUE_LITERAL;
    return true;
}

static bool step_value_literal(pass *run) {
    parser *self = run->parser;
    size_t used;
    const literal_status status =
        literal_read(&self->value, run->rest, run->final, &used, &self->scratch);
    consume(run, used);
    emit_scratch(run, PIECE_VALUE);
    if (status != LITERAL_DONE)
        return status == LITERAL_BROKEN && abandon_call(run);
    return end_value(run, 0, run->calls->value_close ? PARSER_VALUE_CLOSE : PARSER_KEY);
}

static bool step_value_close(pass *run) {
    const size_t spaces = MIN(leading_space(run->rest), PATTERN_MAX_GAP);
    const pattern_match close = try_marker(run, value_closer(run), slice_from(run->rest, spaces));
    if (close.outcome != PATTERN_YES)
        return close.outcome == PATTERN_NO && abandon_call(run);
    consume(run, spaces + close.size);
    run->parser->state = PARSER_KEY;
    return true;
}

/* ---- The parser ---- */

parser parser_start(const parser_setup *setup) {
    return (parser){
        .setup = *setup,
        .state = setup->in_reasoning ? PARSER_REASONING : PARSER_TEXT,
        .fresh = !setup->in_answer,
        .spaces_due = setup->behind_marker && !setup->in_answer ? PATTERN_MAX_GAP : 0,
    };
}

void parser_free(parser *self) {
    buffer_free(&self->held);
    buffer_free(&self->keys);
    buffer_free(&self->scratch);
}

static buffer refill(buffer target, const buffer *source) {
    buffer_truncate(&target, 0);
    buffer_append_slice(&target, buffer_slice(source));
    return target;
}

void parser_copy(parser *target, const parser *source) {
    const parser old = *target;
    *target = *source;
    target->held = refill(old.held, &source->held);
    target->keys = refill(old.keys, &source->keys);
    target->scratch = old.scratch;
}

bool parser_failed(const parser *self) {
    return self->held.failed || self->keys.failed || self->scratch.failed;
}

void parser_feed(parser *self, slice bytes, bool final, piece_sink sink) {
    static bool (*const steps[])(pass *) = {
        [PARSER_TEXT] = step_text,
        [PARSER_REASONING] = step_reasoning,
        [PARSER_KEY] = step_key,
        [PARSER_VALUE_START] = step_value_start,
        [PARSER_VALUE_BARE] = step_value_bare,
        [PARSER_VALUE_UNSURE] = step_value_unsure,
        [PARSER_VALUE_LITERAL] = step_value_literal,
        [PARSER_VALUE_CLOSE] = step_value_close,
        [PARSER_CALL_CLOSE] = step_call_close,
    };
    buffer_append_slice(&self->held, bytes);
    if (parser_failed(self))
        return;
    pass run = {self, self->setup.calls, buffer_slice(&self->held), final, sink};
    while (run.rest.size && steps[self->state](&run))
        continue;
    buffer_drop_front(&self->held, self->held.size - run.rest.size);
}

bool parser_in_call(const parser *self) {
    if (self->state == PARSER_REASONING)
        return false;
    if (self->state != PARSER_TEXT && self->state != PARSER_CALL_CLOSE)
        return true;
    if (!self->setup.tools)
        return false;
    const call_syntax *calls = self->setup.calls;
    const pattern_context context = {.fresh = self->fresh, .names = self->setup.tools};
    const char *opening = self->state == PARSER_TEXT ? calls->open : calls->next;
    return pattern_try(opening, buffer_slice(&self->held), &context).committed;
}

slice parser_undecided_string(const parser *self) {
    const bool in_string = self->state == PARSER_VALUE_BARE ||
                           (self->state == PARSER_VALUE_LITERAL && literal_in_string(&self->value));
    return in_string ? buffer_slice(&self->held) : SLICE("");
}
