/* Reads the keywords of JSON Schema (2020-12, and the older spellings). */
#include "chat/grammar/constraints.h"

#include <math.h>
#include <stdio.h>

enum { MAX_UNFOLDING = 64 };

/* Any other keyword is an annotation, as the specification says. */
static const struct {
    const char *name;
    unsigned types; /* that it speaks of */
    bool is_unsupported;
} keywords[] = {
    {"type"},
    {"enum"},
    {"const"},
    {"anyOf"},
    {"oneOf"},
    {"minimum", TYPE_NUMBER},
    {"maximum", TYPE_NUMBER},
    {"exclusiveMinimum", TYPE_NUMBER},
    {"exclusiveMaximum", TYPE_NUMBER},
    {"multipleOf", TYPE_NUMBER},
    {"minLength", TYPE_STRING},
    {"maxLength", TYPE_STRING},
    {"pattern", TYPE_STRING},
    {"format", TYPE_STRING},
    {"items", TYPE_ARRAY},
    {"prefixItems", TYPE_ARRAY},
    {"minItems", TYPE_ARRAY},
    {"maxItems", TYPE_ARRAY},
    {"uniqueItems", TYPE_ARRAY},
    {"properties", TYPE_OBJECT},
    {"required", TYPE_OBJECT},
    {"additionalProperties", TYPE_OBJECT},
    {"propertyNames", TYPE_OBJECT},
    {"minProperties", TYPE_OBJECT},
    {"maxProperties", TYPE_OBJECT},
    {"patternProperties", TYPE_OBJECT, true},
    {"dependencies", TYPE_OBJECT, true},
    {"dependentRequired", TYPE_OBJECT, true},
    {"dependentSchemas", TYPE_OBJECT, true},
    {"unevaluatedProperties", TYPE_OBJECT, true},
    {"unevaluatedItems", TYPE_ARRAY, true},
    {"contains", TYPE_ARRAY, true},
    {"not", 0, true},
    {"if", 0, true},
    {"$dynamicRef", 0, true},
    {"$recursiveRef", 0, true},
};

void schema_unsupported(schema_reader *reader, const char *keyword, const char *detail) {
    if (!reader->relaxed) {
        if (reader->status == STOKER_OK)
            reader->status = FAIL(reader->error, STOKER_UNSUPPORTED,
                                  "the JSON Schema keyword \"%s\" is not supported%s%s", keyword,
                                  *detail ? " " : "", detail);
    } else if (slice_find(buffer_slice(reader->relaxed), slice_of(keyword)) == NOT_FOUND) {
        buffer_printf(reader->relaxed, "%s%s", reader->relaxed->size ? ", " : "", keyword);
    }
}

bool schema_spend(schema_reader *reader, size_t work) {
    reader->work_left -= (int64_t)work;
    return reader->work_left >= 0 && reader->status == STOKER_OK;
}

static const json *find_member(schema_reader *reader, const json *object, slice key) {
    if (json_is(object, JSON_OBJECT) && schema_spend(reader, 1 + object->count))
        JSON_EACH (member, object)
            if (slice_equal(member->key, key))
                return member;
    return NULL;
}

/* Takes one step of a JSON pointer that stands in a URI. */
static const json *follow_step(schema_reader *reader, const json *from, slice step) {
    char key[1024];
    size_t size = 0, index = 0;
    while (step.size > 0 && size < sizeof(key)) {
        int32_t c = (uint8_t)step.data[0];
        step = slice_range(step, 1, step.size);
        if (c == '%') {
            c = take_hex_codepoint(&step, 2);
        } else if (c == '~' && step.size > 0) {
            c = step.data[0] == '1' ? '/' : '~';
            step = slice_range(step, 1, step.size);
        }
        key[size++] = (char)c;
        index = c >= '0' && c <= '9' && index < UINT32_MAX ? index * 10 + (c - '0') : SIZE_MAX;
    }
    return json_is(from, JSON_ARRAY) ? json_at(from, index)
                                     : find_member(reader, from, (slice){key, size});
}

static const json *resolve(schema_reader *reader, slice reference) {
    if (!slice_is(reference, "#") && !slice_starts_with(reference, SLICE("#/")))
        return NULL;
    const json *target = reader->document;
    for (size_t at = 1; target && at < reference.size;) {
        slice step = slice_range(reference, at + 1, reference.size);
        step.size = MIN(slice_find(step, SLICE("/")), step.size);
        target = follow_step(reader, target, step);
        at += step.size + 1;
    }
    return target;
}

static bool has_constraints(schema_reader *reader, const json *schema) {
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(keywords); i++) {
        const bool is_present = json_get(schema, keywords[i].name) != NULL;
        if (is_present && keywords[i].is_unsupported)
            schema_unsupported(reader, keywords[i].name, "");
        found |= is_present;
    }
    return found;
}

static void unfold(schema_reader *reader, constraints *self, const json *schema, int depth) {
    if (!schema || !schema_spend(reader, COUNT_OF(keywords) * (1 + json_count(schema))))
        return;
    if (schema->type != JSON_OBJECT) {
        if (schema->type != JSON_BOOL)
            schema_unsupported(reader, schema->key.data ? schema->key.data : "schema",
                               "with a value that is not a schema");
        self->is_false |= !json_bool(schema, true);
        return;
    }
    for (size_t i = 0; i < self->count; i++)
        if (self->parts[i] == schema)
            return;
    if (self->count == MAX_PARTS || depth == MAX_UNFOLDING) {
        schema_unsupported(reader, json_get(schema, "$ref") ? "$ref" : "allOf",
                           "in a circle, or with so many parts");
        return;
    }
    if (has_constraints(reader, schema))
        self->parts[self->count++] = schema;
    const json *reference = json_get(schema, "$ref");
    const json *target = reference ? resolve(reader, json_slice(reference)) : NULL;
    if (reference && !target) {
        char detail[160];
        snprintf(detail, sizeof(detail), "for '%.80s', which points at nothing in this schema",
                 json_string(reference, ""));
        schema_unsupported(reader, "$ref", detail);
    }
    unfold(reader, self, target, depth + 1);
    JSON_EACH (part, json_get(schema, "allOf"))
        unfold(reader, self, part, depth + 1);
}

void constraints_add(schema_reader *reader, constraints *self, const json *schema) {
    unfold(reader, self, schema, 0);
}

const json *constraints_find(const constraints *self, const char *keyword, size_t *count) {
    const json *first = NULL;
    size_t found = 0;
    for (size_t i = 0; i < self->count; i++) {
        const json *value = json_get(self->parts[i], keyword);
        first = first ? first : value;
        found += value != NULL;
    }
    if (count)
        *count = found;
    return first;
}

static unsigned named_types(schema_reader *reader, const json *name) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {
        {"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_WHOLE},
        {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
        {"object", TYPE_OBJECT},
    };
    unsigned types = 0;
    if (json_is(name, JSON_ARRAY) && schema_spend(reader, name->count)) {
        JSON_EACH (each, name)
            types |= named_types(reader, each);
        return types;
    }
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (slice_is(json_slice(name), names[i].name))
            return names[i].types;
    if (name)
        schema_unsupported(reader, "type", "with a name that is not one of JSON's types");
    return TYPE_ANY;
}

static unsigned allowed_types(schema_reader *reader, const constraints *self) {
    unsigned types = self->is_false ? 0 : TYPE_ANY;
    for (size_t i = 0; i < self->count; i++) {
        /* Tools that come from OpenAPI say "nullable". */
        const bool is_nullable =
            reader->relaxed && json_bool(json_get(self->parts[i], "nullable"), false);
        types &= named_types(reader, json_get(self->parts[i], "type")) | (is_nullable * TYPE_NULL);
    }
    return types;
}

unsigned constraints_types(schema_reader *reader, const constraints *self) {
    const unsigned allowed = allowed_types(reader, self);
    unsigned implied = 0;
    for (size_t i = 0; allowed == TYPE_ANY && !reader->relaxed && i < COUNT_OF(keywords); i++)
        if (constraints_find(self, keywords[i].name, NULL))
            implied |= keywords[i].types;
    return implied ? implied : allowed;
}

static uint32_t read_count(schema_reader *reader, const json *schema, const char *side,
                           const char *noun, uint32_t fallback) {
    char keyword[32];
    snprintf(keyword, sizeof(keyword), "%s%s", side, noun);
    const json *value = json_get(schema, keyword);
    const double count = json_number(value, -1);
    if (json_is_set(value) && count < 0)
        schema_unsupported(reader, keyword, "with a value that is not a count");
    return count < 0 ? fallback : count < UNBOUNDED ? (uint32_t)count : UNBOUNDED;
}

void constraints_counts(schema_reader *reader, const constraints *self, const char *noun,
                        uint32_t *least, uint32_t *most) {
    *least = 0;
    *most = UNBOUNDED;
    for (size_t i = 0; i < self->count; i++) {
        const uint32_t low = read_count(reader, self->parts[i], "min", noun, 0);
        const uint32_t high = read_count(reader, self->parts[i], "max", noun, UNBOUNDED);
        *least = MAX(*least, low);
        *most = MIN(*most, high);
    }
}

static long double exact_number(const json *number) {
    return number->type == JSON_INTEGER ? (long double)number->integer : number->real;
}

/* The least number that a part allows, of the numbers times `sign`. */
static long double read_bound(schema_reader *reader, const json *schema, int sign, bool is_whole) {
    const char *names[] = {sign > 0 ? "minimum" : "maximum",
                           sign > 0 ? "exclusiveMinimum" : "exclusiveMaximum"};
    long double least = -INFINITY;
    for (int i = 0; i < 2; i++) {
        const json *value = json_get(schema, names[i]);
        if (!json_is_number(value)) {
            if (json_is_set(value) && !json_is(value, JSON_BOOL))
                schema_unsupported(reader, names[i], "with a value that is not a number");
            continue;
        }
        long double bound = sign * exact_number(value);
        /* In draft 4 the exclusive keywords are switches. */
        if (i == 1 || json_bool(json_get(schema, names[1]), false))
            bound = is_whole ? floorl(bound) + 1 : nextafter((double)bound, INFINITY);
        least = fmaxl(least, bound);
    }
    return least;
}

number_range constraints_range(schema_reader *reader, const constraints *self, bool is_whole) {
    number_range range = {-INFINITY, INFINITY, is_whole};
    for (size_t i = 0; i < self->count; i++) {
        range.low = fmaxl(range.low, read_bound(reader, self->parts[i], 1, is_whole));
        range.high = fminl(range.high, -read_bound(reader, self->parts[i], -1, is_whole));
    }
    return range;
}

const json *constraints_values(const constraints *self, size_t *count) {
    const json *only = constraints_find(self, "const", NULL);
    const json *list = constraints_find(self, "enum", NULL);
    *count = only ? 1 : json_count(list);
    return only ? only : *count > 0 ? list->items : list;
}

static bool values_equal(schema_reader *reader, const json *a, const json *b) {
    if (!b || !schema_spend(reader, 1))
        return false;
    if (json_is_number(a) && json_is_number(b))
        return exact_number(a) == exact_number(b);
    if (a->type != b->type || json_count(a) != json_count(b))
        return false;
    for (size_t i = 0; i < json_count(a); i++) {
        const json *item = &a->items[i];
        if (!values_equal(reader, item,
                          a->type == JSON_ARRAY ? &b->items[i] : find_member(reader, b, item->key)))
            return false;
    }
    return json_bool(a, false) == json_bool(b, false) && slice_equal(json_slice(a), json_slice(b));
}

static bool lists_value(schema_reader *reader, const json *list, const json *value) {
    /* Most values are asked about because they come from this very list. */
    if (json_count(list) > 0 &&
        (uintptr_t)value - (uintptr_t)list->items < list->count * sizeof(json))
        return true;
    JSON_EACH (each, list)
        if (values_equal(reader, each, value))
            return true;
    return false;
}

static unsigned type_of(const json *value) {
    static const unsigned types[] = {
        [JSON_NULL] = TYPE_NULL,     [JSON_BOOL] = TYPE_BOOLEAN,  [JSON_INTEGER] = TYPE_WHOLE,
        [JSON_REAL] = TYPE_FRACTION, [JSON_STRING] = TYPE_STRING, [JSON_ARRAY] = TYPE_ARRAY,
        [JSON_OBJECT] = TYPE_OBJECT,
    };
    return value->type == JSON_REAL && value->real == floor(value->real) ? TYPE_WHOLE
                                                                         : types[value->type];
}

static bool has_undecided_choice(const constraints *self) {
    for (size_t i = 0; i < self->count; i++)
        if ((json_get(self->parts[i], "anyOf") && !(self->chosen[0] >> i & 1)) ||
            (json_get(self->parts[i], "oneOf") && !(self->chosen[1] >> i & 1)))
            return true;
    return false;
}

verdict constraints_admit(schema_reader *reader, const constraints *self, const json *value) {
    const unsigned type = type_of(value);
    if (!(allowed_types(reader, self) & type))
        return VERDICT_NO;
    for (size_t i = 0; i < self->count; i++) {
        const json *only = json_get(self->parts[i], "const");
        const json *list = json_get(self->parts[i], "enum");
        schema_spend(reader, 8 * self->parts[i]->count);
        if ((only && !values_equal(reader, only, value)) ||
            (list && !lists_value(reader, list, value)))
            return VERDICT_NO;
    }
    bool is_sure = !has_undecided_choice(self);
    if (type & TYPE_NUMBER) {
        const number_range range = constraints_range(reader, self, type == TYPE_WHOLE);
        if (exact_number(value) < range.low || exact_number(value) > range.high)
            return VERDICT_NO;
        is_sure &= !constraints_find(self, "multipleOf", NULL);
    } else if (type == TYPE_STRING) {
        uint32_t least, most;
        constraints_counts(reader, self, "Length", &least, &most);
        schema_spend(reader, value->string.size / 8);
        const size_t length = utf8_length(value->string);
        if (length < least || length > most)
            return VERDICT_NO;
        is_sure &= !constraints_find(self, "pattern", NULL);
    } else {
        for (size_t i = 0; i < COUNT_OF(keywords); i++)
            is_sure &=
                !(keywords[i].types & type) || !constraints_find(self, keywords[i].name, NULL);
    }
    return is_sure ? VERDICT_YES : VERDICT_UNSURE;
}

constraints constraints_of_member(schema_reader *reader, const constraints *self,
                                  const slice *key) {
    constraints member = {0};
    for (size_t i = 0; i < self->count && schema_spend(reader, 4 * self->parts[i]->count); i++) {
        const json *part = self->parts[i];
        const json *declared = key ? find_member(reader, json_get(part, "properties"), *key) : NULL;
        /* Where patterns have been dropped, it is unknown which members are additional. */
        if (declared || !json_get(part, "patternProperties"))
            constraints_add(reader, &member,
                            declared ? declared : json_get(part, "additionalProperties"));
    }
    return member;
}

/* Before 2020-12, a list in "items" was the prefix. */
static const json *prefix_of(const json *schema) {
    const json *items = json_get(schema, "items");
    return json_is(items, JSON_ARRAY) ? items : json_get(schema, "prefixItems");
}

constraints constraints_of_item(schema_reader *reader, const constraints *self, size_t index) {
    constraints item = {0};
    for (size_t i = 0; i < self->count && schema_spend(reader, 4 * self->parts[i]->count); i++) {
        const json *own = json_at(prefix_of(self->parts[i]), index);
        const json *rest = json_get(self->parts[i], "items");
        if (json_is(rest, JSON_ARRAY))
            rest = json_get(self->parts[i], "additionalItems");
        constraints_add(reader, &item, own ? own : rest);
    }
    return item;
}

size_t constraints_prefix_count(const constraints *self) {
    size_t count = 0;
    for (size_t i = 0; i < self->count; i++)
        count = MAX(count, json_count(prefix_of(self->parts[i])));
    return count;
}

bool constraints_require(schema_reader *reader, const constraints *self, slice key) {
    const json name = json_of_slice(key);
    for (size_t i = 0; i < self->count; i++)
        if (lists_value(reader, json_get(self->parts[i], "required"), &name))
            return true;
    return false;
}

bool constraints_are_open(const schema_reader *reader, const constraints *self) {
    return reader->relaxed || constraints_find(self, "additionalProperties", NULL) ||
           !constraints_find(self, "properties", NULL);
}

static bool declares(schema_reader *reader, const constraints *self, slice key) {
    for (size_t i = 0; i < self->count; i++)
        if (find_member(reader, json_get(self->parts[i], "properties"), key))
            return true;
    return constraints_require(reader, self, key);
}

/* Looks for a member that one side requires, and on which the two cannot agree. */
static bool member_excludes(schema_reader *reader, const constraints *written,
                            const constraints *other, const constraints *requiring, int depth) {
    for (size_t i = 0; i < requiring->count; i++) {
        JSON_EACH (name, json_get(requiring->parts[i], "required")) {
            const slice key = json_slice(name);
            if (!schema_spend(reader, 1))
                return false;
            if (!constraints_are_open(reader, written) && !declares(reader, written, key))
                return true;
            const constraints ours = constraints_of_member(reader, written, &key);
            const constraints theirs = constraints_of_member(reader, other, &key);
            if (constraints_exclude(reader, &ours, &theirs, depth + 1))
                return true;
        }
    }
    return false;
}

bool constraints_exclude(schema_reader *reader, const constraints *written,
                         const constraints *other, int depth) {
    for (size_t i = 0; i < written->count; i++)
        schema_spend(reader, COUNT_OF(keywords) * written->parts[i]->count);
    if (depth > 4 || !schema_spend(reader, 100))
        return false;
    size_t count;
    const json *values = constraints_values(written, &count);
    if (values) {
        for (size_t i = 0; i < count; i++)
            if (!schema_spend(reader, 1) ||
                constraints_admit(reader, other, &values[i]) != VERDICT_NO)
                return false;
        return true;
    }
    const unsigned types = allowed_types(reader, other) &
                           (has_undecided_choice(written) ? allowed_types(reader, written)
                                                          : constraints_types(reader, written));
    if (types && !(types & ~TYPE_NUMBER)) {
        const number_range a = constraints_range(reader, written, types == TYPE_WHOLE);
        const number_range b = constraints_range(reader, other, types == TYPE_WHOLE);
        return a.high < b.low || b.high < a.low;
    }
    if (types != TYPE_OBJECT || has_undecided_choice(written))
        return types == 0;
    return member_excludes(reader, written, other, other, depth) ||
           member_excludes(reader, written, other, written, depth);
}
