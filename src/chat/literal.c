#include "chat/literal.h"

#include "chat/pattern.h"

enum {
    AT_VALUE,
    AT_VALUE_OR_CLOSE,
    AT_KEY,
    AT_KEY_OR_CLOSE,
    AT_COLON,
    AT_COMMA_OR_CLOSE,
    IN_BARE_KEY,
    IN_QUOTE,
    IN_STRING,
    IN_ESCAPE,
    IN_HEX,
    IN_WORD,
    IN_NUMBER,
    ENDED,
    BROKEN,
};

enum { MAX_DEPTH = 64, MAX_SPACES = 96 };

void literal_escape(buffer *out, slice text) {
    for (size_t at = 0; at < text.size; at++) {
        const unsigned char byte = (unsigned char)text.data[at];
        if (byte < ' ' || byte == '"' || byte == '\\')
            json_write_escaped(out, slice_range(text, at, at + 1), false);
        else
            buffer_append_char(out, (char)byte);
    }
}

bool literal_in_string(const literal *self) {
    return self->state == IN_STRING;
}

static bool is_one_of(char byte, const char *set) {
    return byte && strchr(set, byte);
}

static void end_value(literal *self) {
    self->state = self->in_key ? AT_COLON : self->depth ? AT_COMMA_OR_CLOSE : ENDED;
    self->in_key = false;
}

/* ---- Numbers ---- */

enum { START, MINUS, ZERO, WHOLE, POINT, FRACTION, E, E_SIGN, EXPONENT, NO_STEP };

static int number_step(int step, char byte) {
    const bool digit = byte >= '0' && byte <= '9';
    if (step == START && byte == '-')
        return MINUS;
    if (step == START || step == MINUS)
        return byte == '0' ? ZERO : digit ? WHOLE : NO_STEP;
    if (digit)
        return step == ZERO ? NO_STEP : step == WHOLE ? WHOLE : step < E ? FRACTION : EXPONENT;
    if (byte == '.' && (step == ZERO || step == WHOLE))
        return POINT;
    if ((byte == 'e' || byte == 'E') && (step == ZERO || step == WHOLE || step == FRACTION))
        return E;
    return step == E && (byte == '+' || byte == '-') ? E_SIGN : NO_STEP;
}

static void end_number(literal *self) {
    if (self->step == ZERO || self->step == WHOLE || self->step == FRACTION ||
        self->step == EXPONENT)
        end_value(self);
    else
        self->state = BROKEN;
}

/* ---- Strings ---- */

static bool begin_string(literal *self, char byte, buffer *out) {
    const bool own_quote = self->quote && byte == self->quote[0];
    if (!own_quote && byte != '"' && byte != '\'')
        return false;
    self->state = own_quote ? IN_QUOTE : IN_STRING;
    self->delimiter = byte;
    self->step = 1;
    buffer_append_char(out, '"');
    return true;
}

/* The size of the closing quote that `text` starts with: 0 if none, NOT_FOUND if too soon. */
static size_t closing_quote(const literal *self, slice text, bool final) {
    if (text.data[0] != self->delimiter)
        return 0;
    if (self->delimiter == '"')
        return 1;
    /* Some templates do not escape an apostrophe, and their models learn that. */
    if (self->delimiter == '\'')
        return text.size > 1 ? is_one_of(text.data[1], ",:)]}\n") : final ? 1 : NOT_FOUND;
    const slice quote = slice_of(self->quote);
    if (slice_starts_with(text, quote))
        return quote.size;
    return !final && slice_starts_with(quote, text) ? NOT_FOUND : 0;
}

static size_t read_string(literal *self, slice text, bool final, buffer *out) {
    const size_t closing = closing_quote(self, text, final);
    if (closing == NOT_FOUND)
        return 0;
    if (closing) {
        buffer_append_char(out, '"');
        end_value(self);
        return closing;
    }
    if (text.data[0] == '\\' && is_one_of(self->delimiter, "\"'")) {
        buffer_append_char(out, '\\');
        self->state = IN_ESCAPE;
    } else {
        literal_escape(out, slice_range(text, 0, 1));
    }
    return 1;
}

/* The backslash has been written. */
static size_t read_escape(literal *self, char byte, buffer *out) {
    self->state = IN_STRING;
    if (is_one_of(byte, "\"\\/bfnrt")) {
        buffer_append_char(out, byte);
    } else if (byte == '\'') {
        buffer_append_string(out, "u0027");
    } else if (byte == 'u' || (byte == 'x' && self->delimiter == '\'')) {
        buffer_append_string(out, byte == 'u' ? "u" : "u00");
        self->step = byte == 'u' ? 4 : 2;
        self->state = IN_HEX;
    } else {
        /* As in Python, an unknown escape keeps its backslash: patterns and paths survive. */
        buffer_append_char(out, '\\');
        return 0;
    }
    return 1;
}

/* ---- Structure ---- */

static size_t begin_value(literal *self, char byte, buffer *out) {
    static const char *const words[][2] = {
        {"true", "true"}, {"false", "false"}, {"null", "null"},
        {"True", "true"}, {"False", "false"}, {"None", "null"},
    };
    if (begin_string(self, byte, out))
        return 1;
    if ((byte == '{' || byte == '[') && self->depth < MAX_DEPTH) {
        self->objects = self->objects << 1 | (byte == '{');
        self->depth++;
        self->state = byte == '{' ? AT_KEY_OR_CLOSE : AT_VALUE_OR_CLOSE;
        buffer_append_char(out, byte);
        return 1;
    }
    self->step = 0;
    self->state = number_step(START, byte) == NO_STEP ? BROKEN : IN_NUMBER;
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (byte == words[i][0][0]) {
            self->word = words[i][0];
            self->json_word = words[i][1];
            self->state = IN_WORD;
        }
    }
    return 0;
}

static size_t read_structure(literal *self, char byte, buffer *out) {
    const int state = self->state;
    const bool in_object = self->objects & 1;
    if (is_space(byte)) {
        if (++self->spaces > MAX_SPACES)
            self->state = BROKEN;
        else if (!self->compact && self->depth)
            buffer_append_char(out, byte);
        return 1;
    }
    self->spaces = 0;
    if (byte == (in_object ? '}' : ']') &&
        (state == AT_VALUE_OR_CLOSE || state == AT_KEY_OR_CLOSE || state == AT_COMMA_OR_CLOSE)) {
        self->objects >>= 1;
        self->depth--;
        end_value(self);
    } else if (state == AT_VALUE || state == AT_VALUE_OR_CLOSE) {
        return begin_value(self, byte, out);
    } else if (state == AT_KEY || state == AT_KEY_OR_CLOSE) {
        self->in_key = true;
        if (begin_string(self, byte, out))
            return 1;
        self->state = self->quote && !is_one_of(byte, ":,{}[]") ? IN_BARE_KEY : BROKEN;
        buffer_append_string(out, self->state == BROKEN ? "" : "\"");
        return 0;
    } else if (byte == (state == AT_COLON ? ':' : ',')) {
        self->state = byte == ',' && in_object ? AT_KEY : AT_VALUE;
    } else {
        self->state = BROKEN;
        return 0;
    }
    buffer_append_char(out, byte);
    return 1;
}

/* Returns the bytes used. With none used and the state unchanged, it needs more text. */
static size_t read_step(literal *self, slice text, bool final, buffer *out) {
    const char byte = text.data[0];
    switch (self->state) {
    case IN_STRING:
        return read_string(self, text, final, out);
    case IN_ESCAPE:
        return read_escape(self, byte, out);
    case IN_QUOTE:
        if (byte != self->quote[self->step])
            break;
        if (!self->quote[++self->step])
            self->state = IN_STRING;
        return 1;
    case IN_HEX:
        if (!is_one_of(byte, "0123456789abcdefABCDEF"))
            break;
        buffer_append_char(out, byte);
        if (--self->step == 0)
            self->state = IN_STRING;
        return 1;
    case IN_BARE_KEY:
        if (byte == ':') {
            buffer_append_char(out, '"');
            end_value(self);
            return 0;
        }
        literal_escape(out, slice_range(text, 0, 1));
        return 1;
    case IN_WORD:
        if (byte != self->word[self->step])
            break;
        buffer_append_char(out, self->json_word[self->step]);
        if (!self->word[++self->step])
            end_value(self);
        return 1;
    case IN_NUMBER:
        if (number_step(self->step, byte) == NO_STEP) {
            end_number(self);
            return 0;
        }
        self->step = (uint8_t)number_step(self->step, byte);
        buffer_append_char(out, byte);
        return 1;
    default:
        return read_structure(self, byte, out);
    }
    self->state = BROKEN;
    return 0;
}

literal_status literal_read(literal *self, slice text, bool final, size_t *used, buffer *out) {
    *used = 0;
    while (*used < text.size && self->state < ENDED) {
        const int before = self->state;
        const size_t size = read_step(self, slice_from(text, *used), final, out);
        if (size == 0 && self->state == before)
            break;
        *used += size;
    }
    return self->state == ENDED    ? LITERAL_DONE
           : self->state == BROKEN ? LITERAL_BROKEN
                                   : LITERAL_MORE;
}
