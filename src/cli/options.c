#include "cli/options.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

enum { HELP_COLUMN = 34, HELP_WIDTH = 100, MAX_NAME = 48 };

slice next_word(const char **rest, const char *separator) {
    const slice word = {*rest, strcspn(*rest, separator)};
    *rest += word.size + (word.data[word.size] != '\0');
    return word;
}

/* The place of `word` among the words, or -1. */
static int word_index(const char *words, const char *separator, slice word) {
    for (int index = 0; *words; index++)
        if (slice_equal(next_word(&words, separator), word))
            return index;
    return -1;
}

static option_use find_option(const option *const *tables, slice name) {
    for (; *tables; tables++)
        for (const option *row = *tables; row->names; row++)
            if (word_index(row->names, " ", name) >= 0)
                return (option_use){*tables, row};
    return (option_use){0};
}

bool options_have(const option *const *tables, slice name) {
    return find_option(tables, name).row != NULL;
}

bool option_is_shown(const option *const *tables, const option *row) {
    const char *names = row->names;
    return row->help && find_option(tables, next_word(&names, " ")).row == row;
}

/* The long spelling comes last. */
static const char *long_name(const option *row) {
    const char *space = strrchr(row->names, ' ');
    return space ? space + 1 : row->names;
}

static size_t edit_distance(slice a, slice b) {
    if (a.size >= MAX_NAME || b.size >= MAX_NAME)
        return MAX_NAME;
    size_t costs[MAX_NAME];
    for (size_t j = 0; j <= b.size; j++)
        costs[j] = j;
    for (size_t i = 0; i < a.size; i++) {
        size_t diagonal = costs[0]++;
        for (size_t j = 0; j < b.size; j++) {
            const size_t replace = diagonal + (a.data[i] != b.data[j]);
            diagonal = costs[j + 1];
            costs[j + 1] = MIN(replace, MIN(costs[j], diagonal) + 1);
        }
    }
    return costs[b.size];
}

void suggestion_consider(suggestion *best, slice typed, slice known) {
    const size_t distance = edit_distance(typed, known);
    if (distance <= (typed.size + 1) / 3 && (!best->word.data || distance < best->distance))
        *best = (suggestion){known, distance};
}

static stoker_status unknown_option(const option *const *tables, slice name, stoker_error *error) {
    suggestion best = {0};
    for (; *tables && name.size > 3; tables++)
        for (const option *row = *tables; row->names; row++)
            for (const char *rest = row->names; *rest;)
                suggestion_consider(&best, name, next_word(&rest, " "));
    return FAIL(error, STOKER_INVALID, "unknown option %.*s%s%.*s%s", SLICE_ARGS(name),
                best.word.data ? " (did you mean " : "", SLICE_ARGS(best.word),
                best.word.data ? "?)" : "");
}

stoker_status arguments_parse(const option *const *tables, int count, char **words,
                              arguments *parsed, stoker_error *error) {
    bool only_operands = false;
    for (int i = 0; i < count; i++) {
        const char *word = words[i];
        if (only_operands || word[0] != '-' || word[1] == '\0') {
            if (!ARRAY_PUSH(&parsed->operands, word))
                return FAIL_MEMORY(error);
            continue;
        }
        if (strcmp(word, "--") == 0) {
            only_operands = true;
            continue;
        }
        const slice name = {word, strcspn(word, "=")};
        option_use use = find_option(tables, name);
        if (!use.row) {
            parsed->unknown = name;
            return unknown_option(tables, name, error);
        }
        if (word[name.size] == '=' && !use.row->value)
            return FAIL(error, STOKER_INVALID, "%.*s takes no value", SLICE_ARGS(name));
        if (word[name.size] == '=')
            use.text = word + name.size + 1;
        else if (use.row->value && i + 1 == count)
            return FAIL(error, STOKER_INVALID, "%s needs a value: %s", word, use.row->value);
        else if (use.row->value)
            use.text = words[++i];
        if (!ARRAY_PUSH(&parsed->uses, use))
            return FAIL_MEMORY(error);
    }
    return STOKER_OK;
}

void arguments_free(arguments *parsed) {
    free(parsed->uses.items);
    free(parsed->operands.items);
    *parsed = (arguments){0};
}

/* ---- Values ---- */

static stoker_status store_number(const option *row, const char *text, void *field,
                                  stoker_error *error) {
    char *end;
    errno = 0;
    const long long whole = row->type == OPTION_FLOAT ? 0 : strtoll(text, &end, 10);
    const double number = row->type == OPTION_FLOAT ? strtod(text, &end) : (double)whole;
    if (end == text || *end || errno || !(number >= row->min && number <= row->max))
        return FAIL(error, STOKER_INVALID, "%s takes a %snumber from %.19g to %.19g, not \"%s\"",
                    long_name(row), row->type == OPTION_FLOAT ? "" : "whole ", row->min, row->max,
                    text);
    if (row->type == OPTION_FLOAT)
        *(float *)field = (float)number;
    else if (row->type == OPTION_INT64)
        *(int64_t *)field = whole;
    else
        *(int *)field = (int)whole;
    return STOKER_OK;
}

static stoker_status store_size(const option *row, const char *text, uint64_t *field,
                                stoker_error *error) {
    static const char *const units[] = {"|b", "k|kb|kib", "m|mb|mib", "g|gb|gib", "t|tb|tib"};
    char *end;
    const double number = strtod(text, &end);
    char unit[8] = "";
    for (size_t i = 0; end[i] && i + 1 < sizeof unit; i++)
        unit[i] = (char)(end[i] | 0x20);
    for (int power = 0; power < (int)COUNT_OF(units); power++) {
        const double bytes = ldexp(number, 10 * power);
        if (word_index(units[power], "|", slice_of(unit)) >= 0 && bytes >= 1 && bytes < 0x1p62) {
            *field = (uint64_t)bytes;
            return STOKER_OK;
        }
    }
    return FAIL(error, STOKER_INVALID, "%s takes a size such as 512M or 8G, not \"%s\"",
                long_name(row), text);
}

stoker_status option_store(const option *row, const char *text, void *target, stoker_error *error) {
    void *field = (char *)target + row->offset;
    switch (row->type) {
    case OPTION_FLAG:
        *(bool *)field = true;
        break;
    case OPTION_INT:
    case OPTION_INT64:
    case OPTION_FLOAT:
        return store_number(row, text, field, error);
    case OPTION_SIZE:
        return store_size(row, text, field, error);
    case OPTION_STRING:
        *(const char **)field = text;
        break;
    case OPTION_CHOICE:
        *(int *)field = word_index(row->value, "|", slice_of(text));
        if (*(int *)field < 0)
            return FAIL(error, STOKER_INVALID, "%s takes %s, not \"%s\"", long_name(row),
                        row->value, text);
        break;
    case OPTION_LIST: {
        string_list *list = field;
        if (!ARRAY_RESERVE(list, list->count + 2))
            return FAIL_MEMORY(error);
        list->items[list->count++] = text;
        list->items[list->count] = NULL;
        break;
    }
    case OPTION_IGNORED:
        break;
    }
    return STOKER_OK;
}

bool arguments_have(const arguments *parsed, const option *row) {
    for (size_t i = 0; i < parsed->uses.count; i++)
        if (parsed->uses.items[i].row == row)
            return true;
    return false;
}

stoker_status options_store(const option *table, const arguments *parsed, void *target,
                            stoker_error *error) {
    for (const option *row = table; row->names; row++)
        if (row->fallback && !arguments_have(parsed, row))
            TRY(option_store(row, row->fallback, target, error));
    for (size_t i = 0; i < parsed->uses.count; i++) {
        const option_use *use = &parsed->uses.items[i];
        if (use->table == table)
            TRY(option_store(use->row, use->text, target, error));
    }
    return STOKER_OK;
}

void options_release(const option *table, void *target) {
    for (const option *row = table; row->names; row++) {
        if (row->type == OPTION_LIST) {
            string_list *list = (string_list *)((char *)target + row->offset);
            free(list->items);
            *list = (string_list){0};
        }
    }
}

/* ---- Help ---- */

static void describe(const option *row, buffer *out) {
    size_t line = out->size;
    buffer_append_string(out, "  ");
    for (const char *rest = row->names; *rest;) {
        buffer_append_slice(out, next_word(&rest, " "));
        buffer_append_string(out, *rest ? ", " : "");
    }
    if (row->value)
        buffer_printf(out, " %s", row->value);

    buffer help = {0};
    buffer_append_string(&help, row->help);
    if (row->fallback)
        buffer_printf(&help, " (default: %s)", row->fallback);
    bool first = true;
    for (const char *rest = buffer_slice(&help).data; *rest; first = false) {
        const slice word = next_word(&rest, " ");
        const size_t used = out->size - line;
        if (first ? used + 2 > HELP_COLUMN : used + 1 + word.size > HELP_WIDTH) {
            buffer_append_char(out, '\n');
            line = out->size;
        }
        buffer_printf(out, "%*s%.*s", MAX(HELP_COLUMN - (int)(out->size - line), 1), "",
                      SLICE_ARGS(word));
    }
    buffer_append_char(out, '\n');
    buffer_free(&help);
}

void options_describe(const option *const *tables, size_t index, buffer *out) {
    for (const option *row = tables[index]; row->names; row++)
        if (option_is_shown(tables, row))
            describe(row, out);
}
