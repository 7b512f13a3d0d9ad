/* What a JSON Schema demands of one value, gathered from all the subschemas that apply to it. */
#pragma once

#include "chat/grammar/scalars.h"

enum { MAX_PARTS = 24 };

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_WHOLE = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_NUMBER = TYPE_WHOLE | TYPE_FRACTION,
    TYPE_ANY = 127,
};

/* Schema objects that all hold, with "$ref" and "allOf" unfolded. Zeroed allows any value. */
typedef struct constraints {
    const json *parts[MAX_PARTS];
    uint32_t chosen[2]; /* a bit for each part whose "anyOf", and "oneOf", has been decided */
    uint32_t count;
    bool is_false;
} constraints;

typedef struct schema_reader {
    const json *document;
    buffer *relaxed; /* NULL if what cannot be enforced is an error */
    int64_t work_left;
    stoker_status status;
    stoker_error *error;
} schema_reader;

/* Fails, or notes the keyword. `detail` goes after it in the message. */
void schema_unsupported(schema_reader *reader, const char *keyword, const char *detail);
/* Returns false once the schema has taken too much work, or failed. */
bool schema_spend(schema_reader *reader, size_t work);

/* `schema` may be NULL. */
void constraints_add(schema_reader *reader, constraints *self, const json *schema);

/* The first part's value for a keyword, or NULL, and how many parts have it. */
const json *constraints_find(const constraints *self, const char *keyword, size_t *count);

/* The types to write: in a strict schema without a "type", those that other keywords speak of. */
unsigned constraints_types(schema_reader *reader, const constraints *self);
/* The tightest of keywords such as minItems and maxItems, where `noun` is "Items". */
void constraints_counts(schema_reader *reader, const constraints *self, const char *noun,
                        uint32_t *least, uint32_t *most);
number_range constraints_range(schema_reader *reader, const constraints *self, bool is_whole);

/* The values of the first "const" or "enum". NULL if there is neither. */
const json *constraints_values(const constraints *self, size_t *count);

typedef enum verdict { VERDICT_NO, VERDICT_UNSURE, VERDICT_YES } verdict;
verdict constraints_admit(schema_reader *reader, const constraints *self, const json *value);

/* For the member `key`, or for undeclared members if `key` is NULL. */
constraints constraints_of_member(schema_reader *reader, const constraints *self, const slice *key);
constraints constraints_of_item(schema_reader *reader, const constraints *self, size_t index);
/* How many items of an array have a schema of their own. */
size_t constraints_prefix_count(const constraints *self);
bool constraints_require(schema_reader *reader, const constraints *self, slice key);
/* Whether objects are written with members that the schema does not name. */
bool constraints_are_open(const schema_reader *reader, const constraints *self);

/* Whether it is certain that nothing written for `written` satisfies `other`. */
bool constraints_exclude(schema_reader *reader, const constraints *written,
                         const constraints *other, int depth);
