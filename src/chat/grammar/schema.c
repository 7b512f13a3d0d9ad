/* Writes the GBNF rules of a JSON Schema. Each distinct set of constraints gets one rule, which is
 * how recursive schemas end. */
#include "chat/grammar/constraints.h"

#include <math.h>
#include <stdlib.h>

enum {
    MAX_RULES = 10000,
    MAX_TEXT = 3 << 20,
    MAX_WORK = 30 * 1000 * 1000,
    MAX_MULTIPLES = 1000,
    MAX_UNORDERED_REQUIRED = 6, /* each subset of them is a rule */
    MAX_KEY_DEPTH = 200,
};

/* White space is bounded, so that a model cannot stall in it. */
static const char shared_rules[] =
    "json-space ::= | \" \" | \"\\n\" [ \\t]{0,40}\n"
    "json-comma ::= \",\" json-space\n"
    "json-colon ::= \" \"? \":\" json-space\n"
    "json-hex ::= [0-9a-fA-F]\n"
    "json-char ::= [^\"\\\\\\x00-\\x1f] | \"\\\\\" ([\"\\\\/bfnrt] | \"u\" (\n"
    "  [0-9a-cefA-CEF] json-hex{3} | [dD] [0-7] json-hex{2} |\n"
    "  [dD] [89abAB] json-hex{2} \"\\\\u\" [dD] [c-fC-F] json-hex{2}))\n"
    "json-rest ::= json-char* \"\\\"\"\n"
    "json-string ::= \"\\\"\" json-rest\n"
    "json-integer ::= \"-\"? (\"0\" | [1-9] [0-9]{0,19})\n"
    "json-number ::= json-integer (\".\" [0-9]{1,20})? ([eE] [-+]? [0-9]{1,3})?\n"
    "json-member ::= json-string json-colon json-0\n"
    "json-0 ::= \"null\" | \"true\" | \"false\" | json-number | json-string |\n"
    "  \"[\" json-space (json-0 (json-comma json-0)* json-space)? \"]\" |\n"
    "  \"{\" json-space (json-member (json-comma json-member)* json-space)? \"}\"\n";

typedef struct member {
    slice key;
    unsigned rule;
    bool is_required;
} member;

typedef struct schema_writer {
    schema_reader reader;
    buffer *out;
    buffer helpers; /* rules that the one being written needs */
    ARRAY(constraints) queue;
    unsigned first_rule, rule; /* the number of the queue's first, and of the one being written */
    ARRAY(member) members;
} schema_writer;

void grammar_writer_free(grammar_writer *writer) {
    buffer_free(&writer->text);
    buffer_free(&writer->relaxed);
    *writer = (grammar_writer){0};
}

void grammar_write_literal(buffer *out, slice text) {
    buffer_append_char(out, '"');
    for (size_t i = 0; i < text.size; i++) {
        const uint8_t byte = (uint8_t)text.data[i];
        if (byte < ' ' || byte == '"' || byte == '\\')
            buffer_printf(out, byte < ' ' ? "\\x%02x" : "\\%c", byte);
        else
            buffer_append_char(out, (char)byte);
    }
    buffer_append_char(out, '"');
}

static void write_json_literal(buffer *out, const json *value) {
    buffer text = {0};
    json_write(&text, value, NULL);
    grammar_write_literal(out, buffer_slice(&text));
    out->failed |= text.failed;
    buffer_free(&text);
}

static bool same_constraints(const constraints *a, const constraints *b) {
    return a->parts[0] == b->parts[0] && a->count == b->count && a->is_false == b->is_false &&
           memcmp(a->chosen, b->chosen, sizeof(a->chosen)) == 0 &&
           memcmp((const void *)a->parts, (const void *)b->parts, sizeof(a->parts)) == 0;
}

/* The number of the rule for `wanted`, which is written later if it is new. */
static unsigned rule_for(schema_writer *self, const constraints *wanted) {
    if ((wanted->count == 0 && !wanted->is_false) ||
        !schema_spend(&self->reader, self->queue.count / 4))
        return 0;
    size_t index = 0;
    while (index < self->queue.count && !same_constraints(&self->queue.items[index], wanted))
        index++;
    if (index == MAX_RULES)
        self->reader.work_left = -1;
    else if (index == self->queue.count && !ARRAY_PUSH(&self->queue, *wanted))
        self->out->failed = true;
    return self->first_rule + (unsigned)index;
}

/* Each of the next functions writes options of a rule, with a bar before each. */

static void write_choice(schema_writer *self, constraints decided, size_t part, bool is_exclusive) {
    schema_reader *reader = &self->reader;
    const json *options = json_get(decided.parts[part], is_exclusive ? "oneOf" : "anyOf");
    decided.chosen[is_exclusive] |= 1U << part;
    JSON_EACH (option, options) {
        constraints branch = decided;
        constraints_add(reader, &branch, option);
        buffer_printf(self->out, " | json-%u", rule_for(self, &branch));
        JSON_EACH (rival, is_exclusive && !reader->relaxed ? options : NULL) {
            if (rival == option)
                continue;
            constraints other = {0};
            constraints_add(reader, &other, rival);
            const bool is_apart = constraints_exclude(reader, &branch, &other, 0);
            if (!schema_spend(reader, 0))
                return;
            if (!is_apart)
                schema_unsupported(reader, "oneOf",
                                   "where one value may fit two options; use anyOf");
        }
    }
}

static void write_values(schema_writer *self, const constraints *wanted, const json *values,
                         size_t count) {
    for (size_t i = 0; i < count && schema_spend(&self->reader, 1); i++) {
        const verdict admitted = constraints_admit(&self->reader, wanted, &values[i]);
        if (admitted == VERDICT_UNSURE && !self->reader.relaxed)
            schema_unsupported(&self->reader, "enum",
                               "beside a pattern, multipleOf, or keywords for items or properties");
        if (admitted != VERDICT_NO) {
            buffer_append_string(self->out, " | ");
            write_json_literal(self->out, &values[i]);
        }
    }
    if (self->reader.relaxed && json_bool(constraints_find(wanted, "nullable", NULL), false))
        buffer_append_string(self->out, " | \"null\"");
}

static void write_number(schema_writer *self, const constraints *wanted, bool is_whole) {
    size_t divisor_count;
    const json *divisor = constraints_find(wanted, "multipleOf", &divisor_count);
    const int64_t step = divisor_count == 1 ? json_integer(divisor, 0) : 0;
    const number_range range = constraints_range(&self->reader, wanted, is_whole || step > 0);
    if (step > 1 && !self->reader.relaxed && fabsl(range.low) < 1e18L &&
        (range.high - range.low) / step <= MAX_MULTIPLES) {
        for (long double i = ceill(range.low / step); i * step <= range.high; i++)
            buffer_printf(self->out, " | \"%.0Lf\"", i * step + 0);
        return;
    }
    if (divisor && step != 1)
        schema_unsupported(
            &self->reader, "multipleOf",
            "except for a whole number with up to 1000 multiples between two bounds");
    buffer_append_string(self->out, " | ");
    if (range.low == -INFINITY && range.high == INFINITY)
        buffer_append_string(self->out, range.is_whole ? "json-integer" : "json-number");
    else
        write_number_range(self->out, range);
}

static void write_string(schema_writer *self, const constraints *wanted) {
    uint32_t least, most;
    constraints_counts(&self->reader, wanted, "Length", &least, &most);
    if (least > most)
        return;
    size_t pattern_count;
    const json *pattern = constraints_find(wanted, "pattern", &pattern_count);
    /* Our formats are narrower than their standards, which must not change a tool's argument. */
    const char *format = pattern || self->reader.relaxed
                             ? NULL
                             : format_pattern(json_slice(constraints_find(wanted, "format", NULL)));
    if (pattern_count > 1)
        schema_unsupported(&self->reader, "pattern", "twice for one string");
    buffer_append_string(self->out, " | \"\\\"\" ");
    if ((!pattern && !format) ||
        !write_pattern(self->out, pattern ? json_slice(pattern) : slice_of(format), least, most)) {
        if (pattern)
            schema_unsupported(&self->reader, "pattern",
                               "with look-arounds, back-references, \\b, \\p, inner anchors or "
                               "limits on the length that bear on several repetitions");
        else if (format)
            schema_unsupported(&self->reader, "format", "with these limits on the length");
        buffer_append_string(self->out, "json-char");
        write_repeat_bounds(self->out, least, most);
    }
    buffer_append_string(self->out, "\"\\\"\"");
}

/* The rule json-N-item-I is the items from I on, of which there is at least one. */
static void write_array(schema_writer *self, const constraints *wanted) {
    uint32_t least, most;
    constraints_counts(&self->reader, wanted, "Items", &least, &most);
    for (size_t i = 0; most > 1 && i < wanted->count; i++)
        if (json_bool(json_get(wanted->parts[i], "uniqueItems"), false))
            schema_unsupported(&self->reader, "uniqueItems", "");
    if (least == 0)
        buffer_append_string(self->out, " | \"[\" json-space \"]\"");
    if (most == 0 || least > most)
        return;
    buffer_printf(self->out, " | \"[\" json-space json-%u-item-0 json-space \"]\"", self->rule);
    const size_t prefix = constraints_prefix_count(wanted);
    for (uint32_t i = 0; i <= prefix && i < most && schema_spend(&self->reader, 100); i++) {
        const constraints item = constraints_of_item(&self->reader, wanted, i);
        const unsigned rule = rule_for(self, &item);
        buffer_printf(&self->helpers, "json-%u-item-%u ::= json-%u ", self->rule, i, rule);
        if (i == prefix) {
            buffer_printf(&self->helpers, "(json-comma json-%u)", rule);
            write_repeat_bounds(&self->helpers, MAX(least, i + 1) - (i + 1),
                                most == UNBOUNDED ? most : most - (i + 1));
        } else if (i + 1 < most) {
            buffer_printf(&self->helpers, "(json-comma json-%u-item-%u)%s", self->rule, i + 1,
                          i + 1 < least ? "" : "?");
        }
        buffer_append_char(&self->helpers, '\n');
    }
}

static void add_member(schema_writer *self, const constraints *wanted, slice key) {
    if (!schema_spend(&self->reader, self->members.count))
        return;
    for (size_t i = 0; i < self->members.count; i++)
        if (slice_equal(self->members.items[i].key, key))
            return;
    const constraints value = constraints_of_member(&self->reader, wanted, &key);
    const member added = {key, rule_for(self, &value),
                          constraints_require(&self->reader, wanted, key)};
    if (!ARRAY_PUSH(&self->members, added)) {
        self->out->failed = true;
        return;
    }
    buffer_printf(&self->helpers, "json-%u-member-%zu ::= ", self->rule, self->members.count - 1);
    const json name = json_of_slice(key);
    write_json_literal(&self->helpers, &name);
    buffer_printf(&self->helpers, " json-colon json-%u\n", added.rule);
}

static int compare_members(const void *a, const void *b) {
    return slice_compare(((const member *)a)->key, ((const member *)b)->key);
}

/* The rest of a string that is none of the sorted keys, which share their first `at` bytes. */
static void write_other_key(buffer *out, const member *keys, size_t count, size_t at) {
    const bool is_key = count > 0 && keys[0].key.size == at;
    charset taken = {0};
    buffer_append_string(out, is_key ? "([] " : "(\"\\\"\" ");
    for (size_t begin = is_key, end; begin < count; begin = end) {
        int32_t c;
        const slice key = keys[begin].key;
        const size_t next = at + utf8_decode(slice_range(key, at, key.size), &c);
        for (end = begin + 1;
             end < count && slice_starts_with(keys[end].key, slice_range(key, 0, next));)
            end++;
        charset_add(&taken, MAX(c, 0), c);
        if (at >= MAX_KEY_DEPTH || c < ' ' || c == '"' || c == '\\')
            continue;
        buffer_append_string(out, "| ");
        grammar_write_literal(out, slice_range(key, at, next));
        write_other_key(out, keys + begin, end - begin, next);
    }
    /* An escape could spell a key in another way, so none may be where a string leaves them. */
    buffer_append_string(out, "| [^\"\\\\\\x00-\\x1f");
    for (size_t i = 0; i < taken.ranges.count; i++)
        buffer_printf(out, "\\U%08x", taken.ranges.items[i].first);
    buffer_append_string(out, "] json-rest) ");
    out->failed |= taken.failed;
    free(taken.ranges.items);
}

/* Defines json-N-extra, a member that the schema does not name. False if there can be none. */
static bool write_extra_member(schema_writer *self, const constraints *wanted) {
    schema_reader *reader = &self->reader;
    const size_t count = self->members.count;
    const constraints value = constraints_of_member(reader, wanted, NULL);
    const bool is_open = constraints_are_open(reader, wanted) && !value.is_false;
    static const json string_type = {JSON_STRING, {"type", 4}, .string = {"string", 6}};
    static const json any_string = {JSON_OBJECT, .items = (json *)&string_type, .count = 1};
    constraints name = {0};
    for (size_t i = 0; i < wanted->count; i++)
        constraints_add(reader, &name, json_get(wanted->parts[i], "propertyNames"));
    if (count > 0 && (name.count > 0 || name.is_false))
        schema_unsupported(reader, "propertyNames", "beside named properties");
    constraints_add(reader, &name, &any_string);

    buffer_printf(&self->helpers, "json-%u-extra ::= ", self->rule);
    member *sorted = is_open && count > 0 ? malloc(count * sizeof(member)) : NULL;
    if (sorted) {
        qsort(memcpy(sorted, self->members.items, count * sizeof(member)), count, sizeof(member),
              compare_members);
        buffer_append_string(&self->helpers, "\"\\\"\" ");
        write_other_key(&self->helpers, sorted, count, 0);
        free(sorted);
    } else if (is_open) {
        self->out->failed |= count > 0;
        buffer_printf(&self->helpers, "json-%u ", rule_for(self, &name));
    }
    if (is_open)
        buffer_printf(&self->helpers, "json-colon json-%u\n", rule_for(self, &value));
    else
        buffer_append_string(&self->helpers, "[]\n");
    return is_open;
}

/* json-N-first-I is the members from I on with at least one written; json-N-rest-I follows one. */
static void write_ordered_members(schema_writer *self, uint32_t most_extra) {
    const unsigned rule = self->rule;
    const size_t count = self->members.count;
    buffer *out = &self->helpers;
    for (size_t i = 0; i < count; i++) {
        const bool is_required = self->members.items[i].is_required;
        buffer_printf(out,
                      "json-%u-rest-%zu ::= (json-comma json-%u-member-%zu)%s json-%u-rest-%zu\n",
                      rule, i, rule, i, is_required ? "" : "?", rule, i + 1);
        buffer_printf(out, "json-%u-first-%zu ::= json-%u-member-%zu json-%u-rest-%zu", rule, i,
                      rule, i, rule, i + 1);
        buffer_printf(out, is_required ? "\n" : " | json-%u-first-%zu\n", rule, i + 1);
    }
    buffer_printf(out, "json-%u-rest-%zu ::= (json-comma json-%u-extra)", rule, count, rule);
    write_repeat_bounds(out, 0, most_extra);
    buffer_printf(out, "\njson-%u-first-%zu ::= ", rule, count);
    if (most_extra == 0) {
        buffer_append_string(out, "[]\n");
        return;
    }
    buffer_printf(out, "json-%u-extra (json-comma json-%u-extra)", rule, rule);
    write_repeat_bounds(out, 0, most_extra == UNBOUNDED ? most_extra : most_extra - 1);
    buffer_append_char(out, '\n');
}

/* The same two rules for any order. Here I has a bit for each required member already written. */
static void write_unordered_members(schema_writer *self) {
    const unsigned rule = self->rule;
    buffer *out = &self->helpers;
    size_t required[MAX_UNORDERED_REQUIRED], count = 0;
    buffer_printf(out, "json-%u-optional ::= json-%u-extra", rule, rule);
    for (size_t i = 0; i < self->members.count; i++) {
        const bool is_required = self->members.items[i].is_required;
        if (is_required && count < COUNT_OF(required)) {
            required[count++] = i;
            continue;
        }
        if (is_required)
            schema_unsupported(&self->reader, "required", "");
        buffer_printf(out, " | json-%u-member-%zu", rule, i);
    }
    for (unsigned seen = 0, all = (1U << count) - 1; seen <= all; seen++) {
        buffer_printf(out, "\njson-%u-rest-%u ::= (json-comma json-%u-first-%u)%s\n", rule, seen,
                      rule, seen, seen == all ? "?" : "");
        buffer_printf(out, "json-%u-first-%u ::= json-%u-optional json-%u-rest-%u", rule, seen,
                      rule, rule, seen);
        for (size_t i = 0; i < count; i++)
            if (!(seen >> i & 1))
                buffer_printf(out, " | json-%u-member-%zu json-%u-rest-%u", rule, required[i], rule,
                              seen | 1U << i);
    }
    buffer_append_char(out, '\n');
}

static void write_object(schema_writer *self, const constraints *wanted) {
    schema_reader *reader = &self->reader;
    self->members.count = 0;
    for (size_t i = 0; i < wanted->count; i++)
        JSON_EACH (property, json_get(wanted->parts[i], "properties"))
            add_member(self, wanted, property->key);
    for (size_t i = 0; i < wanted->count; i++)
        JSON_EACH (name, json_get(wanted->parts[i], "required"))
            add_member(self, wanted, json_slice(name));
    const size_t count = self->members.count;
    size_t required = 0;
    for (size_t i = 0; i < count; i++)
        required += self->members.items[i].is_required;
    const bool is_open = write_extra_member(self, wanted);

    uint32_t least, most;
    constraints_counts(reader, wanted, "Properties", &least, &most);
    if (least > MAX(required, 1))
        schema_unsupported(reader, "minProperties", "above 1 and the number of required ones");
    if (most < count || (most != UNBOUNDED && reader->relaxed))
        schema_unsupported(reader, "maxProperties", "below the number of named ones");
    if (reader->relaxed)
        write_unordered_members(self);
    else
        write_ordered_members(self, !is_open ? 0 : most == UNBOUNDED ? most : most - count);
    buffer_printf(self->out, " | \"{\" json-space (json-%u-first-0 json-space)%s \"}\"", self->rule,
                  required > 0 || least > 0 ? "" : "?");
}

static void write_options(schema_writer *self, const constraints *wanted) {
    if (wanted->is_false)
        return;
    for (size_t i = 0; i < wanted->count; i++) {
        schema_spend(&self->reader, 100 * wanted->parts[i]->count);
        for (int kind = 0; kind < 2; kind++) {
            if (json_get(wanted->parts[i], kind ? "oneOf" : "anyOf") &&
                !(wanted->chosen[kind] >> i & 1)) {
                write_choice(self, *wanted, i, kind);
                return;
            }
        }
    }
    size_t count;
    const json *values = constraints_values(wanted, &count);
    if (values) {
        write_values(self, wanted, values, count);
        return;
    }
    const unsigned types = constraints_types(&self->reader, wanted);
    if (types & TYPE_NULL)
        buffer_append_string(self->out, " | \"null\"");
    if (types & TYPE_BOOLEAN)
        buffer_append_string(self->out, " | \"true\" | \"false\"");
    if (types & TYPE_NUMBER)
        write_number(self, wanted, !(types & TYPE_FRACTION));
    if (types & TYPE_STRING)
        write_string(self, wanted);
    if (types & TYPE_ARRAY)
        write_array(self, wanted);
    if (types & TYPE_OBJECT)
        write_object(self, wanted);
}

/* Returns false if the schema is too large. */
static bool write_rules(schema_writer *self, const char *name, const json *schema) {
    constraints whole = {0};
    constraints_add(&self->reader, &whole, schema);
    buffer_printf(self->out, "%s ::= json-%u\n", name, rule_for(self, &whole));
    for (size_t i = 0; i < self->queue.count && schema_spend(&self->reader, 1); i++) {
        const constraints wanted = self->queue.items[i];
        self->rule = self->first_rule + (unsigned)i;
        buffer_truncate(&self->helpers, 0);
        buffer_printf(self->out, "json-%u ::= []", self->rule);
        write_options(self, &wanted);
        buffer_append_char(self->out, '\n');
        buffer_append_slice(self->out, buffer_slice(&self->helpers));
        if (self->out->size > MAX_TEXT)
            return false;
    }
    return self->reader.work_left >= 0;
}

/* A schema that no value satisfies gives rules that do not compile. */
static bool is_satisfiable(const grammar_writer *writer, size_t start, const char *name) {
    buffer text = {0};
    buffer_append_string(&text, shared_rules);
    buffer_append_slice(&text, slice_range(buffer_slice(&writer->text), start, writer->text.size));
    if (strcmp(name, "root") != 0)
        buffer_printf(&text, "root ::= %s\n", name);
    grammar *compiled = NULL;
    stoker_error ignored;
    const bool compiles = grammar_compile(buffer_slice(&text), &compiled, &ignored) == STOKER_OK;
    grammar_free(compiled);
    buffer_free(&text);
    return compiles;
}

stoker_status grammar_write_schema(grammar_writer *writer, const char *name, const json *schema,
                                   const schema_options *options, stoker_error *error) {
    if (writer->rule_count == 0) {
        buffer_append_string(&writer->text, shared_rules);
        writer->rule_count = 1;
    }
    const size_t start = writer->text.size;
    const bool relaxed = options && options->relaxed;
    schema_writer self = {
        .reader = {options && options->document ? options->document : schema,
                   relaxed ? &writer->relaxed : NULL, MAX_WORK, .error = error},
        .out = &writer->text,
        .first_rule = writer->rule_count,
    };
    const bool fits = write_rules(&self, name, schema);
    writer->rule_count += (unsigned)self.queue.count;
    if (relaxed && !(fits && is_satisfiable(writer, start, name))) {
        buffer_truncate(&writer->text, start);
        buffer_printf(&writer->text, "%s ::= json-0\n", name);
        schema_unsupported(&self.reader, "a whole schema that is too large or allows no value", "");
    } else if (!fits && self.reader.status == STOKER_OK) {
        self.reader.status = FAIL(error, STOKER_INVALID, "the JSON Schema is too large");
    }
    if (writer->text.failed || writer->relaxed.failed || self.helpers.failed)
        self.reader.status = FAIL_MEMORY(error);
    buffer_free(&self.helpers);
    free(self.queue.items);
    free(self.members.items);
    return self.reader.status;
}
