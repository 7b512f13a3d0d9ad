/* Options as rows of a table, which drives parsing, range checks and help. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

typedef ARRAY(const char *) string_list;

/* What an option stores at its offset. */
typedef enum option_type {
    OPTION_FLAG,    /* bool; takes no value */
    OPTION_INT,     /* int, from `min` to `max` */
    OPTION_INT64,   /* int64_t, likewise */
    OPTION_FLOAT,   /* float, likewise */
    OPTION_SIZE,    /* uint64_t bytes, written like 512M or 1.5GiB */
    OPTION_STRING,  /* const char * */
    OPTION_CHOICE,  /* int: the index of the word in `value`, which lists them as "auto|on|off" */
    OPTION_LIST,    /* string_list, with one item for each use and a NULL after the last */
    OPTION_IGNORED, /* nothing; takes a value if it has `value` */
} option_type;

/* A table ends with a zeroed row. */
typedef struct option {
    const char *names; /* every spelling, between spaces: "-c --ctx-size" */
    const char *value; /* what the help calls its value */
    const char *help;  /* NULL leaves it out of the help */
    option_type type;
    size_t offset;
    double min, max;
    const char *fallback; /* the default, as a user would type it; NULL for zero */
} option;

/* An option as it stood on the command line. */
typedef struct option_use {
    const option *table, *row;
    const char *text;
} option_use;

typedef struct arguments {
    ARRAY(option_use) uses;
    string_list operands;
    slice unknown; /* the name at which parsing failed, if no table has it */
} arguments;

/* Sorts words into uses of the tables, listed up to a NULL, and operands. The first table that has
 * a name wins. `--name=value` works too, and `--` ends the options. */
stoker_status arguments_parse(const option *const *tables, int count, char **words,
                              arguments *parsed, stoker_error *error);
void arguments_free(arguments *parsed);
bool arguments_have(const arguments *parsed, const option *row);

/* Checks one value and stores it in the struct that the row's table describes. */
stoker_status option_store(const option *row, const char *text, void *target, stoker_error *error);
/* Stores a table's defaults and then its uses. Fields that have neither keep their values. */
stoker_status options_store(const option *table, const arguments *parsed, void *target,
                            stoker_error *error);
/* Frees the lists in `target`. */
void options_release(const option *table, void *target);

bool options_have(const option *const *tables, slice name);
/* Whether the row has help, and no earlier table hides it. */
bool option_is_shown(const option *const *tables, const option *row);
/* Takes the next word off a text of words between separators. */
slice next_word(const char **rest, const char *separator);

/* Appends the help of `tables[index]`, less the rows that an earlier table hides. */
void options_describe(const option *const *tables, size_t index, buffer *out);

/* The known word that a mistyped one is nearest to, if any is near. Zeroed is none. */
typedef struct suggestion {
    slice word;
    size_t distance;
} suggestion;

void suggestion_consider(suggestion *best, slice typed, slice known);
