/* Regular expressions as GBNF for the inside of a JSON string. */
#include "chat/grammar/scalars.h"

#include <ctype.h>
#include <stdlib.h>

enum { MAX_PATTERN = 1 << 14, MAX_NESTING = 64 };

#define DAY_OF_YEAR                                                                                \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define LEAP_YEAR "([1-9]\\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
#define DATE "([1-9]\\d{3}-" DAY_OF_YEAR "|" LEAP_YEAR "-02-29)"
#define HOUR_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_MINUTE ")"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
#define HEX(count) "[0-9a-fA-F]{" #count "}"

const char *format_pattern(slice name) {
    static const char *const formats[][2] = {
        {"date", "^" DATE "$"},
        {"time", "^" TIME "$"},
        {"date-time", "^" DATE "T" TIME "$"},
        {"uuid", "^" HEX(8) "(-" HEX(4) "){3}-" HEX(12) "$"},
        {"ipv4", "^" OCTET "(\\." OCTET "){3}$"},
        {"hostname", "^" LABEL "(\\." LABEL ")*$"},
        {"email", "^[\\w%+-]+(\\.[\\w%+-]+)*@" LABEL "(\\." LABEL ")+$"},
        {"uri", "^[a-z][a-z0-9+.-]*:([\\w.~:/?#@!$&'()*+,;=-]|%" HEX(2) ")+$"},
    };
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (slice_is(name, formats[i][0]))
            return formats[i][1];
    return NULL;
}

void write_string_character(buffer *out, const charset *set) {
    buffer_append_string(out, "([");
    for (size_t i = 0; i < set->ranges.count; i++) {
        static const char_range plain[] = {{' ', '!'}, {'#', '['}, {']', LAST_CODEPOINT}};
        for (size_t part = 0; part < COUNT_OF(plain); part++) {
            const int32_t first = MAX(set->ranges.items[i].first, plain[part].first);
            const int32_t last = MIN(set->ranges.items[i].last, plain[part].last);
            if (first <= last)
                buffer_printf(out, "\\U%08x-\\U%08x", first, last);
        }
    }
    buffer_append_char(out, ']');
    for (size_t i = 0; i < set->ranges.count; i++) {
        for (int32_t c = set->ranges.items[i].first; c <= MIN(set->ranges.items[i].last, '\\');
             c++) {
            if (c >= ' ' && c != '"' && c != '\\')
                continue;
            buffer escape = {0};
            json_write_escaped(&escape, (slice){&(char){(char)c}, 1}, false);
            buffer_append_string(out, " | ");
            grammar_write_literal(out, buffer_slice(&escape));
            out->failed |= escape.failed;
            buffer_free(&escape);
        }
    }
    buffer_append_string(out, ") ");
    out->failed |= set->failed;
}

/* How many characters something matches. UNBOUNDED absorbs everything larger. */
typedef struct extent {
    uint64_t least, most;
} extent;

typedef struct translator {
    buffer *out;
    slice rest;
    int nesting;
    bool unsupported;
} translator;

/* An atom with its repetition, whose bounds are written at `bounds_at` up to `bounds_end`. */
typedef struct term {
    extent atom;
    uint32_t least, most;
    size_t bounds_at, bounds_end;
} term;

static bool peek(const translator *self, const char *text) {
    return slice_starts_with(self->rest, slice_of(text));
}

static bool take(translator *self, const char *text) {
    if (!peek(self, text))
        return false;
    self->rest = slice_range(self->rest, strlen(text), self->rest.size);
    return true;
}

static void give_up(translator *self) {
    self->unsupported = true;
    self->rest.size = 0;
}

static int32_t take_codepoint(translator *self) {
    int32_t c = -1;
    if (self->rest.size > 0)
        self->rest = slice_range(self->rest, utf8_decode(self->rest, &c), self->rest.size);
    if (c < 0)
        give_up(self);
    return MAX(c, 0);
}

/* \d, \w, \s and their complements. */
static void add_named_class(charset *set, int32_t letter) {
    static const char_range digits[] = {{'0', '9'}, {0}};
    static const char_range word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}, {0}};
    static const char_range spaces[] = {
        {'\t', '\r'},
        {' ', ' '},
        {0xa0, 0xa0},
        {0x1680, 0x1680},
        {0x2000, 0x200a},
        {0x2028, 0x2029},
        {0x202f, 0x202f},
        {0x205f, 0x205f},
        {0x3000, 0x3000},
        {0xfeff, 0xfeff},
        {0},
    };
    const char_range *range = tolower(letter) == 'd'   ? digits
                              : tolower(letter) == 'w' ? word
                                                       : spaces;
    int32_t next = 0;
    for (; range->last; next = range++->last + 1) {
        if (islower(letter))
            charset_add(set, range->first, range->last);
        else
            charset_add(set, next, range->first - 1);
    }
    if (isupper(letter))
        charset_add(set, next, LAST_CODEPOINT);
}

/* Returns one character, or adds a whole class to `set` and returns -1. */
static int32_t take_member(translator *self, charset *set) {
    if (!take(self, "\\"))
        return take_codepoint(self);
    static const char letters[] = "tnvfr0", meanings[] = "\t\n\v\f\r";
    int32_t c = take_codepoint(self);
    if (c >= 0x80 || !isalnum(c))
        return c;
    if (strchr("dDwWsS", c)) {
        add_named_class(set, c);
        return -1;
    }
    if (strchr(letters, c))
        return meanings[strchr(letters, c) - letters];
    c = c == 'x' || c == 'u' ? take_hex_codepoint(&self->rest, c == 'x' ? 2 : 4) : -1;
    if (c < 0 || (c >= 0xd800 && c <= 0xdfff))
        give_up(self);
    return c;
}

static void read_class(translator *self, charset *set) {
    while (!self->unsupported && !take(self, "]")) {
        const int32_t first = take_member(self, set);
        const bool is_range = first >= 0 && !peek(self, "-]") && take(self, "-");
        const int32_t last = is_range ? take_member(self, set) : first;
        if (last < first)
            give_up(self);
        else if (first >= 0)
            charset_add(set, first, last);
    }
}

static void translate_character(translator *self) {
    charset set = {0};
    bool complement = false;
    if (take(self, "[")) {
        complement = take(self, "^");
        read_class(self, &set);
    } else if ((complement = take(self, "."))) {
        charset_add(&set, '\n', '\n');
        charset_add(&set, '\r', '\r');
        charset_add(&set, 0x2028, 0x2029);
    } else if (self->rest.size == 0 || (*self->rest.data && strchr("^$*+?", *self->rest.data))) {
        give_up(self);
    } else {
        const int32_t c = take_member(self, &set);
        charset_add(&set, MAX(c, 0), c);
    }
    charset_finish(&set, complement);
    write_string_character(self->out, &set);
    free(set.ranges.items);
}

static extent extend(extent before, term added) {
    return (extent){MIN(before.least + added.atom.least * added.least, UNBOUNDED),
                    MIN(before.most + added.atom.most * added.most, UNBOUNDED)};
}

static term translate_term(translator *self);

static bool sequence_ends(const translator *self) {
    return self->rest.size == 0 || peek(self, "|") || peek(self, ")");
}

/* After the opening parenthesis. Look-arounds and flags fail at their question mark. */
static extent translate_group(translator *self) {
    if (++self->nesting > MAX_NESTING)
        give_up(self);
    if (!take(self, "?:") && !peek(self, "?<=") && !peek(self, "?<!") && take(self, "?<"))
        while (!self->unsupported && !take(self, ">"))
            take_codepoint(self);
    extent all = {UNBOUNDED, 0};
    const char *separator = "(";
    do {
        buffer_append_string(self->out, separator);
        separator = "| ";
        extent option = {0, 0};
        while (!sequence_ends(self))
            option = extend(option, translate_term(self));
        all = (extent){MIN(all.least, option.least), MAX(all.most, option.most)};
    } while (take(self, "|"));
    if (!take(self, ")"))
        give_up(self);
    buffer_append_string(self->out, ") ");
    self->nesting--;
    return all;
}

static term finish_term(translator *self, extent atom, uint32_t least, uint32_t most) {
    term finished = {atom, least, most, self->out->size};
    if (least > most)
        give_up(self);
    else if (least != 1 || most != 1)
        write_repeat_bounds(self->out, least, most);
    finished.bounds_end = self->out->size;
    return finished;
}

static term translate_term(translator *self) {
    extent atom = {1, 1};
    if (take(self, "("))
        atom = translate_group(self);
    else
        translate_character(self);
    uint32_t least = 0, most = UNBOUNDED;
    if (take(self, "+"))
        least = 1;
    else if (take(self, "?"))
        most = 1;
    else if (!take(self, "*") && !take_repeat_bounds(&self->rest, &least, &most))
        least = most = 1;
    /* A lazy repetition matches the same strings. */
    take(self, "?");
    return finish_term(self, atom, least, most);
}

static term translate_anything(translator *self) {
    buffer_append_string(self->out, "json-char ");
    return finish_term(self, (extent){1, 1}, 0, UNBOUNDED);
}

/* Narrows the one repetition that decides the length, so that all of `whole` lies in `wanted`. */
static void fit_length(translator *self, term varying, extent whole, extent wanted) {
    const uint64_t width = varying.atom.least;
    const uint64_t fixed = whole.least - width * varying.least;
    if (width == 0 || width != varying.atom.most || wanted.most < whole.least) {
        give_up(self);
        return;
    }
    const uint64_t least = DIV_UP(MAX(wanted.least, whole.least) - fixed, width);
    const uint64_t most = wanted.most == UNBOUNDED ? UNBOUNDED : (wanted.most - fixed) / width;
    buffer tail = {0};
    buffer_append_slice(&tail,
                        slice_range(buffer_slice(self->out), varying.bounds_end, self->out->size));
    buffer_truncate(self->out, varying.bounds_at);
    finish_term(self, varying.atom, (uint32_t)least, (uint32_t)MIN(most, varying.most));
    buffer_append_slice(self->out, buffer_slice(&tail));
    self->out->failed |= tail.failed;
    buffer_free(&tail);
}

/* One option of the whole pattern, where alone anchors are understood. */
static void translate_option(translator *self, extent wanted) {
    extent whole = {0, 0};
    term varying = {0};
    int varying_count = 0;
    bool is_open_before = !take(self, "^");
    for (bool is_last = false; !is_last;) {
        if (!is_open_before && take(self, "$")) {
            if (!sequence_ends(self))
                give_up(self);
            break;
        }
        is_last = !is_open_before && sequence_ends(self);
        const term next =
            is_open_before || is_last ? translate_anything(self) : translate_term(self);
        is_open_before = false;
        whole = extend(whole, next);
        if (next.least != next.most || next.atom.least != next.atom.most) {
            varying = next;
            varying_count++;
        }
    }
    if (whole.least >= wanted.least && whole.most <= wanted.most)
        return;
    if (varying_count == 1 && !self->out->failed)
        fit_length(self, varying, whole, wanted);
    else
        give_up(self);
}

bool write_pattern(buffer *out, slice pattern, uint32_t least, uint32_t most) {
    if (pattern.size > MAX_PATTERN)
        return false;
    const size_t start = out->size;
    translator self = {out, pattern};
    const char *separator = "(";
    do {
        buffer_append_string(out, separator);
        separator = "| ";
        translate_option(&self, (extent){least, most});
    } while (take(&self, "|"));
    buffer_append_string(out, ") ");
    if (!self.unsupported && self.rest.size == 0)
        return true;
    buffer_truncate(out, start);
    return false;
}
