/* Cuts a template into lexemes, with Jinja's `trim_blocks` and `lstrip_blocks` on. */
#include "text/jinja/syntax.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

typedef struct lexer {
    context *cx;
    const char *begin, *at, *end; /* a NUL follows the end */
    lexeme **tail;
} lexer;

static slice rest_of(const lexer *self) {
    return (slice){self->at, (size_t)(self->end - self->at)};
}

static void advance(lexer *self, size_t size) {
    for (; size > 0; size--)
        self->cx->line += *self->at++ == '\n';
}

static bool take(lexer *self, const char *text) {
    if (!slice_starts_with(rest_of(self), slice_of(text)))
        return false;
    advance(self, strlen(text));
    return true;
}

static void skip_space(lexer *self) {
    advance(self, leading_space(rest_of(self)));
}

static lexeme *add(lexer *self, lexeme_kind kind, slice text) {
    lexeme *added = jinja_alloc(self->cx, 1, sizeof(*added));
    *added = (lexeme){kind, self->cx->line, text, value_of_text(text), added};
    *self->tail = added;
    self->tail = &added->next;
    return added;
}

/* Adds the text up to `tag`, less the white space that the tag takes, and moves into the tag. */
static void add_text_before(lexer *self, const char *tag) {
    slice text = {self->at, (size_t)(tag - self->at)};
    const char sign = tag < self->end ? tag[2] : '+';
    const char *space = tag - trailing_space(text);
    if (sign == '-') {
        text.size = (size_t)(space - text.data);
    } else if (sign != '+' && tag[1] != '{') {
        const char *line = tag;
        while (line > space && line[-1] != '\n')
            line--;
        if (line == self->begin || line[-1] == '\n')
            text.size = (size_t)(line - text.data);
    }
    if (text.size > 0)
        add(self, LEXEME_TEXT, text);
    advance(self, (size_t)(tag - self->at));
    if (tag < self->end)
        advance(self, sign == '-' || sign == '+' ? 3 : 2);
}

/* Takes `mark` and a brace, with a sign before them and the white space that goes with them. */
static bool take_close(lexer *self, char mark) {
    const char sign = *self->at == '-' || (*self->at == '+' && mark != '}') ? *self->at : 0;
    const char *close = self->at + (sign != 0);
    if (close[0] != mark || close[1] != '}')
        return false;
    self->at = close + 2;
    if (sign == '-')
        skip_space(self);
    else if (!sign && mark != '}')
        take(self, "\n");
    return true;
}

static int32_t read_digits(lexer *self, int base, int least, int most) {
    char digits[9] = {0};
    int count = 0;
    for (; count < most &&
           (base == 16 ? isxdigit((uint8_t)*self->at) : *self->at >= '0' && *self->at <= '7');
         count++)
        digits[count] = *self->at++;
    const long long codepoint = strtoll(digits, NULL, base);
    if (count < least || codepoint > 0x10ffff)
        jinja_fail(self->cx, "a string has a broken escape");
    return (int32_t)codepoint;
}

/* Reads what follows a backslash. One that starts no escape stands for itself. */
static int32_t read_escape(lexer *self) {
    static const char letters[] = "abfnrtv\\'\"", meanings[] = "\a\b\f\n\r\t\v\\'\"";
    const char *found = memchr(letters, *self->at, sizeof(letters) - 1);
    if (found) {
        self->at++;
        return meanings[found - letters];
    }
    const int digits = take(self, "x") ? 2 : take(self, "u") ? 4 : take(self, "U") ? 8 : 0;
    if (digits)
        return read_digits(self, 16, digits, digits);
    return *self->at >= '0' && *self->at <= '7' ? read_digits(self, 8, 1, 3) : '\\';
}

static void read_string(lexer *self) {
    const char *begin = self->at, *end = begin + 1;
    while (end < self->end && *end != *begin)
        end += *end == '\\' && end + 1 < self->end ? 2 : 1;
    if (end == self->end)
        jinja_fail(self->cx, "a string does not end");
    char *bytes = jinja_alloc(self->cx, (size_t)(end - begin), 1);
    size_t size = 0;
    for (self->at++; self->at < end;) {
        if (!take(self, "\\")) {
            bytes[size++] = *self->at;
            advance(self, 1);
        } else if (!take(self, "\n")) {
            size += utf8proc_encode_char(read_escape(self), (uint8_t *)bytes + size);
        }
    }
    self->at++;
    add(self, LEXEME_CONSTANT, (slice){begin, (size_t)(self->at - begin)})->constant =
        value_of_text((slice){bytes, size});
}

static const char *skip_digits(const char *at) {
    return at + strspn(at, "0123456789");
}

static void read_number(lexer *self) {
    const char *end = skip_digits(self->at);
    /* In `pair.0.1` each number is an index. */
    if (self->at[-1] != '.' && end[0] == '.' && isdigit((uint8_t)end[1]))
        end = skip_digits(end + 1);
    if (*end == 'e' || *end == 'E') {
        const char *exponent = end + 1 + (end[1] == '-' || end[1] == '+');
        end = isdigit((uint8_t)*exponent) ? skip_digits(exponent) : end;
    }
    const slice text = {self->at, (size_t)(end - self->at)};
    const json *number;
    stoker_error error;
    if (json_parse(&self->cx->memory, text, &number, &error) != STOKER_OK)
        jinja_fail(self->cx, "'%.*s' is not a number", SLICE_ARGS(text));
    add(self, LEXEME_CONSTANT, text)->constant = value_of_json(self->cx, number, false);
    self->at = end;
}

static bool is_name_byte(char byte) {
    return isalnum((uint8_t)byte) || byte == '_' || (uint8_t)byte >= 0x80;
}

/* Reads the inside of a tag or an output, and its end. */
static void read_code(lexer *self, char mark) {
    int open_brackets = 0;
    for (skip_space(self); open_brackets > 0 || !take_close(self, mark); skip_space(self)) {
        const char *begin = self->at, first = *begin;
        if (begin == self->end) {
            jinja_fail(self->cx, "'%c}' is missing", mark);
        } else if (first == '"' || first == '\'') {
            read_string(self);
        } else if (isdigit((uint8_t)first)) {
            read_number(self);
        } else if (is_name_byte(first)) {
            while (is_name_byte(*self->at) && leading_space(rest_of(self)) == 0)
                self->at++;
            add(self, LEXEME_NAME, (slice){begin, (size_t)(self->at - begin)});
        } else {
            const bool is_pair = first && ((strchr("=!<>", first) && begin[1] == '=') ||
                                           (strchr("/*", first) && begin[1] == first));
            open_brackets += (first == '(' || first == '[' || first == '{') -
                             (first == ')' || first == ']' || first == '}');
            self->at += is_pair ? 2 : 1;
            add(self, LEXEME_SYMBOL, (slice){begin, (size_t)(self->at - begin)});
        }
    }
    add(self, LEXEME_CLOSE, mark == '}' ? SLICE("}}") : SLICE("%}"));
}

/* The next "{{", "{%" or "{#", or the end. */
static const char *find_tag(const lexer *self, const char *at) {
    while (at < self->end && (at[0] != '{' || (at[1] != '{' && at[1] != '%' && at[1] != '#')))
        at++;
    return at;
}

/* Whether a tag whose inside starts at `at` holds just `word`. */
static bool tag_is(const char *at, const char *word) {
    at += strspn(at, " \t\n");
    if (strncmp(at, word, strlen(word)) != 0)
        return false;
    at += strlen(word);
    at += strspn(at, " \t\n");
    return strncmp(at + (*at == '-' || *at == '+'), "%}", 2) == 0;
}

static void skip_to_close(lexer *self, char mark) {
    while (!take_close(self, mark)) {
        if (self->at == self->end)
            jinja_fail(self->cx, "'%c}' is missing", mark);
        advance(self, 1);
    }
}

static void read_raw(lexer *self) {
    skip_to_close(self, '%');
    /* The newline after this one tag stays. */
    if (self->at[-1] == '\n' && self->at[-2] == '}' && self->at[-4] != '-') {
        self->at--;
        self->cx->line--;
    }
    const char *tag = find_tag(self, self->at);
    while (tag < self->end &&
           (tag[1] != '%' || !tag_is(tag + 2 + (tag[2] == '-' || tag[2] == '+'), "endraw")))
        tag = find_tag(self, tag + 1);
    if (tag == self->end)
        jinja_fail(self->cx, "'endraw' is missing");
    add_text_before(self, tag);
    skip_to_close(self, '%');
}

/* A copy without a byte order mark or a last newline, in which every line ends with LF. */
static slice normalize(context *cx, slice source) {
    if (slice_starts_with(source, SLICE("\xef\xbb\xbf")))
        source = slice_range(source, 3, source.size);
    char *text = jinja_alloc(cx, source.size + 4, 1);
    size_t size = 0;
    for (size_t i = 0; i < source.size; i++)
        if (source.data[i] != '\n' || i == 0 || source.data[i - 1] != '\r')
            text[size++] = source.data[i] == '\r' ? '\n' : source.data[i];
    if (size > 0 && text[size - 1] == '\n')
        text[--size] = 0;
    return (slice){text, size};
}

const lexeme *jinja_lex(context *cx, slice source) {
    source = normalize(cx, source);
    lexeme *first = NULL;
    lexer self = {cx, source.data, source.data, source.data + source.size, &first};
    const size_t valid = utf8_valid_size(source);
    if (valid < source.size) {
        advance(&self, valid);
        jinja_fail(cx, "the text is not UTF-8");
    }
    while (self.at < self.end) {
        const char *tag = find_tag(&self, self.at);
        add_text_before(&self, tag);
        if (tag == self.end)
            break;
        if (tag[1] == '#') {
            skip_to_close(&self, '#');
        } else if (tag[1] == '%' && tag_is(self.at, "raw")) {
            read_raw(&self);
        } else {
            add(&self, tag[1] == '%' ? LEXEME_TAG_BEGIN : LEXEME_OUTPUT_BEGIN, (slice){tag, 2});
            read_code(&self, tag[1] == '%' ? '%' : '}');
        }
    }
    add(&self, LEXEME_END, SLICE("the end"));
    return first;
}
