/* Compiles GBNF, the grammar notation of llama.cpp. */
#include "chat/grammar/automaton.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { MAX_SOURCE = 4 << 20, MAX_NODES = 2 << 20, MAX_NESTING = 256 };

/* A part of a rule. The `next` of its last node is still to be set. */
typedef struct fragment {
    uint32_t first, last;
} fragment;

typedef struct mention {
    slice name;
    uint32_t node; /* the call, or the start of the rule */
    bool is_definition;
} mention;

/* After the first failure nothing more is read, and new nodes are all SPARE_NODE. */
typedef struct compiler {
    grammar *out;
    slice source, rest;
    ARRAY(mention) mentions;
    int nesting;
    stoker_status status;
    stoker_error *error;
} compiler;

enum { SPARE_NODE = 1 };

static void fail_at(compiler *self, const char *where, const char *problem, slice subject) {
    if (self->status != STOKER_OK)
        return;
    int line = 1;
    for (const char *at = self->source.data; at < where; at++)
        line += *at == '\n';
    self->status = FAIL(self->error, STOKER_INVALID, "grammar, line %d: %s '%.*s'", line, problem,
                        SLICE_ARGS(subject));
    self->rest.size = 0;
}

static void fail(compiler *self, const char *problem) {
    slice near = slice_range(self->rest, 0, MIN(self->rest.size, 20));
    near.size = MIN(utf8_valid_size(near), slice_find(near, SLICE("\n")));
    fail_at(self, self->rest.data, problem, slice_trim(near));
}

static void fail_memory(compiler *self) {
    if (self->status == STOKER_OK)
        self->status = FAIL_MEMORY(self->error);
    self->rest.size = 0;
}

static grammar_node *node_at(const compiler *self, uint32_t index) {
    return &self->out->nodes.items[index];
}

static fragment add(compiler *self, grammar_node node) {
    const uint32_t index = (uint32_t)self->out->nodes.count;
    if (index == MAX_NODES)
        fail(self, "the grammar grows too large at");
    else if (!ARRAY_PUSH(&self->out->nodes, node))
        fail_memory(self);
    return self->status == STOKER_OK ? (fragment){index, index}
                                     : (fragment){SPARE_NODE, SPARE_NODE};
}

static fragment add_empty(compiler *self) {
    return add(self, (grammar_node){GRAMMAR_JUMP});
}

static fragment follow(compiler *self, fragment before, fragment after) {
    node_at(self, before.last)->next = after.first;
    return (fragment){before.first, after.last};
}

/* A choice starts as `no_choice` and gains one option at a time. */
static fragment no_choice(compiler *self) {
    const uint32_t first = add(self, (grammar_node){GRAMMAR_FAIL}).first;
    return (fragment){first, add_empty(self).last};
}

static void add_option(compiler *self, fragment *choice, fragment option) {
    node_at(self, option.last)->next = choice->last;
    choice->first =
        node_at(self, choice->first)->op == GRAMMAR_FAIL
            ? option.first
            : add(self, (grammar_node){GRAMMAR_FORK, .next = option.first, .other = choice->first})
                  .first;
}

static void skip(compiler *self, size_t size) {
    self->rest = slice_range(self->rest, MIN(size, self->rest.size), self->rest.size);
}

static bool take(compiler *self, const char *text) {
    const bool found = slice_starts_with(self->rest, slice_of(text));
    skip(self, found ? strlen(text) : 0);
    return found;
}

static void skip_space(compiler *self) {
    for (bool in_comment = false; self->rest.size > 0; skip(self, 1)) {
        const char c = *self->rest.data;
        in_comment = c == '#' || (in_comment && c != '\n' && c != '\r');
        if (!in_comment && !isspace((uint8_t)c))
            return;
    }
}

static slice take_name(compiler *self) {
    const slice rest = self->rest;
    size_t size = 0;
    while (size < rest.size &&
           (isalnum((uint8_t)rest.data[size]) || rest.data[size] == '-' || rest.data[size] == '_'))
        size++;
    skip(self, size);
    skip_space(self);
    return slice_range(rest, 0, size);
}

static int32_t take_character(compiler *self) {
    if (take(self, "\r\n"))
        return '\n';
    const bool is_escaped = take(self, "\\");
    int32_t c = -1;
    if (self->rest.size > 0)
        skip(self, utf8_decode(self->rest, &c));
    if (!is_escaped || (c > 0 && c < 0x80 && ispunct(c)))
        return c;
    if (c == 'n' || c == 'r' || c == 't')
        return c == 'n' ? '\n' : c == 'r' ? '\r' : '\t';
    c = c == 'x' || c == 'u' || c == 'U' ? take_hex_codepoint(&self->rest, c == 'x'   ? 2
                                                                           : c == 'u' ? 4
                                                                                      : 8)
                                         : -1;
    if (c < 0)
        fail(self, "a broken escape comes before");
    return c;
}

/* The characters whose bytes lie between those of `first` and `last`, which have one size. */
static fragment add_bytes(compiler *self, int32_t first, int32_t last, bool is_literal) {
    uint8_t low[4] = {0}, high[4] = {0};
    const utf8proc_ssize_t size = utf8proc_encode_char(MAX(first, 0), low);
    utf8proc_encode_char(MAX(last, 0), high);
    fragment bytes = {0};
    for (int i = 0; i < size; i++) {
        const fragment byte =
            add(self, (grammar_node){GRAMMAR_BYTE, is_literal, .least = low[i], .most = high[i]});
        bytes = i == 0 ? byte : follow(self, bytes, byte);
    }
    return bytes;
}

/* Where to cut a range so that the bytes of each side vary independently, or -1. */
static int32_t range_cut(int32_t first, int32_t last) {
    static const int32_t size_ends[] = {0x7f, 0x7ff, 0xffff};
    for (size_t i = 0; i < COUNT_OF(size_ends); i++)
        if (first <= size_ends[i] && last > size_ends[i])
            return size_ends[i];
    for (int32_t low_bits = 0x3f; last > 0x7f && (first | low_bits) != (last | low_bits);
         low_bits = low_bits << 6 | 0x3f) {
        if (first & low_bits)
            return first | low_bits;
        if (~last & low_bits)
            return (last & ~low_bits) - 1;
    }
    return -1;
}

static void add_range(compiler *self, fragment *choice, int32_t first, int32_t last) {
    const int32_t cut = range_cut(first, last);
    if (cut < 0) {
        add_option(self, choice, add_bytes(self, first, last, false));
        return;
    }
    add_range(self, choice, first, cut);
    add_range(self, choice, cut + 1, last);
}

/* Frees the set. */
static fragment add_class(compiler *self, charset *set, bool complement) {
    charset_finish(set, complement);
    fragment choice = no_choice(self);
    for (size_t i = 0; i < set->ranges.count; i++)
        add_range(self, &choice, set->ranges.items[i].first, set->ranges.items[i].last);
    if (set->failed)
        fail_memory(self);
    free(set->ranges.items);
    return choice;
}

/* Whether more comes before `close`. */
static bool is_open(compiler *self, const char *opening, const char *close) {
    if (self->rest.size == 0)
        fail_at(self, opening, "nothing closes", (slice){opening, 1});
    return self->status == STOKER_OK && !take(self, close);
}

static fragment parse_class(compiler *self) {
    const char *opening = self->rest.data - 1;
    const bool complement = take(self, "^");
    charset set = {0};
    while (is_open(self, opening, "]")) {
        const int32_t first = take_character(self);
        const bool is_range = !slice_starts_with(self->rest, SLICE("-]")) && take(self, "-");
        const int32_t last = is_range ? take_character(self) : first;
        if (last < first)
            fail(self, "a range runs backward before");
        charset_add(&set, MAX(first, 0), last);
    }
    return add_class(self, &set, complement);
}

/* A token such as <think> is matched by its spelling, brackets included. */
static fragment parse_literal(compiler *self, bool is_token) {
    const char *opening = self->rest.data - 1;
    fragment text = is_token ? add_bytes(self, '<', '<', true) : add_empty(self);
    while (is_open(self, opening, is_token ? ">" : "\"")) {
        const int32_t c = take_character(self);
        text = follow(self, text, add_bytes(self, c, c, true));
    }
    return is_token ? follow(self, text, add_bytes(self, '>', '>', true)) : text;
}

static void add_mention(compiler *self, slice name, uint32_t node, bool is_definition) {
    if (!ARRAY_PUSH(&self->mentions, (mention){name, node, is_definition}))
        fail_memory(self);
}

static fragment parse_choice(compiler *self);

static fragment parse_atom(compiler *self) {
    if (slice_starts_with(self->rest, SLICE("<[")) || slice_starts_with(self->rest, SLICE("!<")))
        fail(self, "token ids and negated tokens are not supported, as in");
    if (take(self, "\""))
        return parse_literal(self, false);
    if (take(self, "<"))
        return parse_literal(self, true);
    if (take(self, "["))
        return parse_class(self);
    if (take(self, "."))
        return add_class(self, &(charset){0}, true);
    if (take(self, "(")) {
        const char *opening = self->rest.data - 1;
        if (++self->nesting > MAX_NESTING)
            fail(self, "parentheses nest too deep at");
        const fragment inner = parse_choice(self);
        self->nesting--;
        if (!take(self, ")"))
            fail_at(self, opening, "nothing closes", SLICE("("));
        return inner;
    }
    const slice name = take_name(self);
    if (name.size == 0)
        fail(self, "unexpected");
    const fragment call = add(self, (grammar_node){GRAMMAR_CALL});
    add_mention(self, name, call.first, false);
    return call;
}

static fragment repeat(compiler *self, fragment body, uint32_t least, uint32_t most) {
    if (least > most)
        fail(self, "a repetition runs backward before");
    if (least <= 1 && most == UNBOUNDED) {
        const fragment again = add(self, (grammar_node){GRAMMAR_FORK, .other = body.first});
        const fragment once_or_more = follow(self, body, again);
        return least == 0 ? again : once_or_more;
    }
    if (least <= 1 && most == 1) {
        fragment choice = no_choice(self);
        add_option(self, &choice, body);
        if (least == 0)
            add_option(self, &choice, add_empty(self));
        return choice;
    }
    /* The matcher counts, so a large bound costs nothing here. */
    node_at(self, body.last)->next = RETURN_NODE;
    return add(self,
               (grammar_node){GRAMMAR_REPEAT, .other = body.first, .least = least, .most = most});
}

static fragment parse_term(compiler *self) {
    fragment term = parse_atom(self);
    for (uint32_t least, most;;) {
        skip_space(self);
        if (take(self, "*"))
            term = repeat(self, term, 0, UNBOUNDED);
        else if (take(self, "+"))
            term = repeat(self, term, 1, UNBOUNDED);
        else if (take(self, "?"))
            term = repeat(self, term, 0, 1);
        else if (take_repeat_bounds(&self->rest, &least, &most))
            term = repeat(self, term, least, most);
        else
            return term;
    }
}

/* A rule runs up to the next definition, over as many lines as it likes. */
static bool sequence_ends(compiler *self) {
    skip_space(self);
    const slice rest = self->rest;
    const bool defines = take_name(self).size > 0 && take(self, "::=");
    self->rest = rest;
    return defines || rest.size == 0 || rest.data[0] == '|' || rest.data[0] == ')';
}

static fragment parse_choice(compiler *self) {
    fragment choice = no_choice(self);
    do {
        fragment sequence = add_empty(self);
        while (!sequence_ends(self))
            sequence = follow(self, sequence, parse_term(self));
        add_option(self, &choice, sequence);
    } while (take(self, "|"));
    return choice;
}

static void parse_rules(compiler *self) {
    take(self, "\xef\xbb\xbf");
    const size_t valid = utf8_valid_size(self->rest);
    if (valid < self->rest.size) {
        skip(self, valid);
        fail_at(self, self->rest.data, "the text is not", SLICE("UTF-8"));
    }
    for (skip_space(self); self->rest.size > 0;) {
        const slice name = take_name(self);
        if (name.size == 0 || !take(self, "::="))
            fail(self, "expected a name and ::=, found");
        const fragment body = parse_choice(self);
        node_at(self, body.last)->next = RETURN_NODE;
        add_mention(self, name, body.first, true);
    }
}

/* By name, and a definition before the calls. */
static int compare_mentions(const void *left, const void *right) {
    const mention *a = left, *b = right;
    const int order = slice_compare(a->name, b->name);
    if (order != 0)
        return order;
    return a->is_definition != b->is_definition ? b->is_definition - a->is_definition
                                                : (a->node > b->node) - (a->node < b->node);
}

static void link_rules(compiler *self) {
    if (self->mentions.count > 1)
        qsort(self->mentions.items, self->mentions.count, sizeof(mention), compare_mentions);
    mention rule = {0};
    for (size_t i = 0; i < self->mentions.count; i++) {
        const mention *use = &self->mentions.items[i];
        if (use->is_definition == slice_equal(use->name, rule.name))
            fail_at(self, use->name.data,
                    use->is_definition ? "a second definition of" : "no rule defines", use->name);
        if (use->is_definition)
            rule = *use;
        else
            node_at(self, use->node)->other = rule.node;
        if (slice_is(rule.name, "root"))
            self->out->root = rule.node;
    }
    if (!self->out->root && self->status == STOKER_OK)
        self->status = FAIL(self->error, STOKER_INVALID, "grammar: no rule defines 'root'");
}

/* Every cycle has a fork in it, so a chain of jumps ends. */
static uint32_t skip_jumps(grammar_node *nodes, uint32_t from) {
    uint32_t end = from;
    while (nodes[end].op == GRAMMAR_JUMP)
        end = nodes[end].next;
    for (uint32_t next; from != end; from = next) {
        next = nodes[from].next;
        nodes[from].next = end;
    }
    return end;
}

static bool *property(grammar_node *node, bool with_bytes) {
    return with_bytes ? &node->is_productive : &node->is_nullable;
}

static bool can_return(grammar_node *nodes, const grammar_node *node, bool with_bytes) {
    const bool next = *property(&nodes[node->next], with_bytes);
    const bool other = *property(&nodes[node->other], with_bytes);
    switch (node->op) {
    case GRAMMAR_FORK:
        return next || other;
    case GRAMMAR_BYTE:
        return next && with_bytes;
    case GRAMMAR_CALL:
        return next && other;
    case GRAMMAR_REPEAT:
        return next && (other || node->least == 0);
    default:
        return false;
    }
}

/* Finds the nullable and the productive nodes, working back along the edges from the return. */
static stoker_status analyze(grammar *self, stoker_error *error) {
    grammar_node *nodes = self->nodes.items;
    const size_t count = self->nodes.count;
    uint32_t *first_edge = calloc(4 * count, sizeof(uint32_t));
    if (!first_edge)
        return FAIL_MEMORY(error);
    uint32_t *next_edge = first_edge + count, *pending = next_edge + 2 * count;
    self->root = skip_jumps(nodes, self->root);
    for (uint32_t edge = 2; edge < 2 * count; edge++) {
        uint32_t *target = edge % 2 ? &nodes[edge / 2].other : &nodes[edge / 2].next;
        *target = skip_jumps(nodes, *target);
        next_edge[edge] = first_edge[*target];
        first_edge[*target] = edge;
    }
    for (int with_bytes = 0; with_bytes < 2; with_bytes++) {
        size_t waiting = 0;
        *property(&nodes[RETURN_NODE], with_bytes) = true;
        pending[waiting++] = RETURN_NODE;
        while (waiting > 0) {
            for (uint32_t edge = first_edge[pending[--waiting]]; edge; edge = next_edge[edge]) {
                grammar_node *node = &nodes[edge / 2];
                if (!*property(node, with_bytes) && can_return(nodes, node, with_bytes)) {
                    *property(node, with_bytes) = true;
                    pending[waiting++] = edge / 2;
                }
            }
        }
    }
    free(first_edge);
    return nodes[self->root].is_productive
               ? STOKER_OK
               : FAIL(error, STOKER_INVALID, "no text can satisfy the grammar or schema");
}

stoker_status grammar_compile(slice gbnf, grammar **compiled, stoker_error *error) {
    if (gbnf.size > MAX_SOURCE)
        return FAIL(error, STOKER_INVALID, "the grammar has %zu bytes, and the limit is %d",
                    gbnf.size, MAX_SOURCE);
    compiler self = {calloc(1, sizeof(grammar)), gbnf, gbnf, .error = error};
    if (!self.out)
        return FAIL_MEMORY(error);
    add(&self, (grammar_node){GRAMMAR_RETURN});
    add(&self, (grammar_node){GRAMMAR_FAIL});
    if (self.status == STOKER_OK)
        parse_rules(&self);
    if (self.status == STOKER_OK)
        link_rules(&self);
    if (self.status == STOKER_OK)
        self.status = analyze(self.out, error);
    free(self.mentions.items);
    if (self.status == STOKER_OK)
        *compiled = self.out;
    else
        grammar_free(self.out);
    return self.status;
}

void grammar_free(grammar *compiled) {
    if (compiled)
        free(compiled->nodes.items);
    free(compiled);
}
