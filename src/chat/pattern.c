/* A backtracking matcher. Patterns are ours and every repetition is bounded, so the work is too. */
#include "chat/pattern.h"

enum {
    OP_EITHER = '\1',
    OP_OR = '\2',
    OP_END = '\3',
    OP_TOLERATE = '\4',
    OP_NAME = '\5',
    OP_ID = '\6',
    OP_COMMIT = '\16',
    OP_PEEK = '\17',
    OP_FRESH = '\20',
    OP_NEWLINE = '\21',
    OP_GAP = '\22',
};

enum { MAX_NAME = 128, MAX_ID = 40 };

typedef struct attempt {
    slice text;
    const pattern_context *context;
    pattern_match match;
    size_t peek;
} attempt;

bool name_list_has(slice list, slice name) {
    for (size_t at = 0; at < list.size;) {
        const slice entry = slice_of(list.data + at);
        if (slice_equal(entry, name))
            return true;
        at += entry.size + 1;
    }
    return false;
}

/* The position behind the next `op` of the group that `pattern` is in. */
static const char *skip_past(const char *pattern, char op) {
    for (int depth = 0; depth > 0 || *pattern != op; pattern++)
        depth += (*pattern == OP_EITHER || *pattern == OP_TOLERATE) - (*pattern == OP_END);
    return pattern + 1;
}

static pattern_outcome ran_out(const attempt *self) {
    return self->context->final ? PATTERN_NO : PATTERN_PARTIAL;
}

static pattern_outcome match_from(attempt *self, const char *pattern, size_t at);

static pattern_outcome match_behind_name(attempt *self, const char *pattern, size_t at,
                                         size_t size) {
    const slice name = slice_range(self->text, at, at + size);
    if (name_list_has(self->context->taken, name))
        return PATTERN_NO;
    self->match.name = name;
    return match_from(self, pattern, at + size);
}

static pattern_outcome match_known_name(attempt *self, const char *pattern, size_t at) {
    const slice rest = slice_from(self->text, at);
    JSON_EACH (member, self->context->names) {
        pattern_outcome outcome = PATTERN_NO;
        if (slice_starts_with(rest, member->key))
            outcome = match_behind_name(self, pattern, at, member->key.size);
        else if (slice_starts_with(member->key, rest) &&
                 !name_list_has(self->context->taken, member->key))
            outcome = ran_out(self);
        if (outcome != PATTERN_NO) {
            self->match.member = member;
            return outcome;
        }
    }
    return PATTERN_NO;
}

static pattern_outcome match_any_name(attempt *self, const char *pattern, size_t at) {
    for (size_t size = 1; size <= MAX_NAME; size++) {
        if (at + size > self->text.size)
            return ran_out(self);
        const char byte = self->text.data[at + size - 1];
        if ((unsigned char)byte < ' ' || strchr("\"\\<>", byte))
            break;
        const pattern_outcome outcome = match_behind_name(self, pattern, at, size);
        if (outcome != PATTERN_NO)
            return outcome;
    }
    return PATTERN_NO;
}

/* Moves past at most `limit` bytes of a kind. False if more of them may still come. */
static bool skip_run(const attempt *self, bool (*belongs)(char), size_t limit, size_t *at) {
    const size_t end = *at + limit;
    while (*at < end && *at < self->text.size && belongs(self->text.data[*at]))
        ++*at;
    return *at < self->text.size || self->context->final;
}

static pattern_outcome match_from(attempt *self, const char *pattern, size_t at) {
    const slice text = self->text;
    while (*pattern) {
        const char op = *pattern++;
        switch (op) {
        case OP_EITHER:
        case OP_TOLERATE: {
            const pattern_outcome first = match_from(self, pattern, at);
            if (first != PATTERN_NO)
                return first;
            pattern = skip_past(pattern, OP_OR);
            break;
        }
        case OP_OR:
            pattern = skip_past(pattern, OP_END);
            break;
        case OP_END:
            break;
        case OP_NAME:
            return self->context->names ? match_known_name(self, pattern, at)
                                        : match_any_name(self, pattern, at);
        case OP_ID:
            if (!skip_run(self, is_word, MAX_ID, &at))
                return PATTERN_PARTIAL;
            break;
        case OP_COMMIT:
            self->match.committed |= at < text.size && is_word(text.data[at]);
            break;
        case OP_PEEK:
            self->peek = at;
            break;
        case OP_FRESH:
            if (!self->context->fresh)
                return PATTERN_NO;
            break;
        case OP_GAP:
        case ' ':
        case '\n':
            if (!skip_run(self, is_space, PATTERN_MAX_GAP, &at))
                return PATTERN_PARTIAL;
            break;
        default:
            if (at == text.size)
                return ran_out(self);
            if (text.data[at++] != (op == OP_NEWLINE ? '\n' : op))
                return PATTERN_NO;
        }
    }
    self->match.size = MIN(at, self->peek);
    return PATTERN_YES;
}

pattern_match pattern_try(const char *pattern, slice text, const pattern_context *context) {
    attempt self = {.text = text, .context = context, .peek = SIZE_MAX};
    if (pattern)
        self.match.outcome = match_from(&self, pattern, 0);
    return self.match;
}

void pattern_write(const char *pattern, buffer *before, buffer *after) {
    buffer *out = before;
    while (pattern && *pattern && *pattern != OP_PEEK) {
        const char op = *pattern++;
        if (op == OP_OR || op == OP_TOLERATE)
            pattern = skip_past(pattern, OP_END);
        else if (op == OP_NAME)
            out = after;
        else if (op == OP_ID)
            buffer_append_char(out, '0');
        else if (op == OP_NEWLINE || op == '\n')
            buffer_append_char(out, '\n');
        else if ((unsigned char)op >= ' ')
            buffer_append_char(out, op);
    }
}
