/* Builds the tree of a template from its lexemes, with Jinja's order of operators. */
#include "text/jinja/syntax.h"

typedef struct parser {
    context *cx;
    const lexeme *at;
    value names;
    int open_loops;
} parser;

static node *parse_expression(parser *self);
static node *parse_body(parser *self);

static const lexeme *advance(parser *self) {
    const lexeme *taken = self->at;
    self->cx->line = taken->line;
    self->at = taken->next;
    return taken;
}

static bool lexeme_is(const lexeme *subject, const char *text) {
    return (subject->kind == LEXEME_NAME || subject->kind == LEXEME_SYMBOL) &&
           slice_is(subject->text, text);
}

static bool take(parser *self, const char *text) {
    return lexeme_is(self->at, text) && advance(self);
}

static _Noreturn void fail_expecting(parser *self, const char *expected) {
    const slice found = advance(self)->text;
    jinja_fail(self->cx, "expected %s, found '%.*s'", expected, (int)MIN(found.size, 40),
               found.data);
}

static void expect(parser *self, const char *text) {
    if (!take(self, text))
        fail_expecting(self, text);
}

static void expect_close(parser *self) {
    if (self->at->kind != LEXEME_CLOSE)
        fail_expecting(self, "the end of the tag");
    advance(self);
}

static value expect_name(parser *self) {
    if (self->at->kind != LEXEME_NAME)
        fail_expecting(self, "a name");
    return advance(self)->constant;
}

static node *make(parser *self, node_kind kind, node *left, node *right) {
    node *made = jinja_alloc(self->cx, 1, sizeof(*made));
    *made = (node){kind, self->cx->line, .left = left, .right = right};
    return made;
}

static node *make_constant(parser *self, value constant) {
    node *made = make(self, NODE_CONSTANT, NULL, NULL);
    made->constant = constant;
    return made;
}

static node **append(node **tail, node *item) {
    *tail = item;
    return &item->next;
}

static node *parse_variable(parser *self) {
    const value spelling = expect_name(self);
    node *variable = make(self, NODE_VARIABLE, NULL, NULL);
    const collection *names = self->names.list;
    while (variable->name < names->count &&
           !value_equal(self->cx, names->items[variable->name], spelling))
        variable->name++;
    if (variable->name == names->count)
        list_push(self->cx, self->names, spelling);
    variable->constant = spelling;
    return variable;
}

/* ---- Expressions ---- */

/* Whether another item comes before `close`. A comma may follow the last. */
static bool has_next_item(parser *self, const char *close, bool is_first) {
    if (!is_first && !lexeme_is(self->at, close))
        expect(self, ",");
    return !take(self, close);
}

static node *parse_tuple(parser *self, node *(*parse_item)(parser *)) {
    node *first = parse_item(self);
    if (!lexeme_is(self->at, ","))
        return first;
    node *tuple = make(self, NODE_TUPLE, NULL, NULL), **tail = append(&tuple->items, first);
    while (take(self, ",") && self->at->kind != LEXEME_CLOSE && !lexeme_is(self->at, ")"))
        tail = append(tail, parse_item(self));
    return tuple;
}

static node *parse_display(parser *self, node_kind kind, const char *close) {
    node *display = make(self, kind, NULL, NULL);
    for (node **tail = &display->items; has_next_item(self, close, !display->items);) {
        tail = append(tail, parse_expression(self));
        if (kind == NODE_DICT) {
            expect(self, ":");
            tail = append(tail, parse_expression(self));
        }
    }
    return display;
}

static bool at_string(const parser *self) {
    return self->at->kind == LEXEME_CONSTANT && self->at->constant.kind == VALUE_STRING;
}

static node *parse_primary(parser *self) {
    if (at_string(self)) {
        value joined = TEXT("");
        while (at_string(self))
            string_append(self->cx, &joined, advance(self)->constant);
        /* Without its store, no render can grow a constant that all threads share. */
        return make_constant(self, value_of_text(text_of(joined)));
    }
    if (self->at->kind == LEXEME_CONSTANT)
        return make_constant(self, advance(self)->constant);
    if (take(self, "true") || take(self, "True"))
        return make_constant(self, value_of_bool(true));
    if (take(self, "false") || take(self, "False"))
        return make_constant(self, value_of_bool(false));
    if (take(self, "none") || take(self, "None"))
        return make_constant(self, NONE);
    if (take(self, "["))
        return parse_display(self, NODE_LIST, "]");
    if (take(self, "{"))
        return parse_display(self, NODE_DICT, "}");
    if (take(self, "(")) {
        node *inner = lexeme_is(self->at, ")") ? make(self, NODE_TUPLE, NULL, NULL)
                                               : parse_tuple(self, parse_expression);
        expect(self, ")");
        return inner;
    }
    if (self->at->kind != LEXEME_NAME)
        fail_expecting(self, "an expression");
    return parse_variable(self);
}

/* After the opening parenthesis. */
static node *parse_arguments(parser *self) {
    node *first = NULL;
    for (node **tail = &first; has_next_item(self, ")", !first);) {
        if (self->at->kind != LEXEME_NAME || !lexeme_is(self->at->next, "=")) {
            tail = append(tail, parse_expression(self));
            continue;
        }
        const value name = expect_name(self);
        advance(self);
        node *keyword = make(self, NODE_KEYWORD, parse_expression(self), NULL);
        keyword->constant = name;
        tail = append(tail, keyword);
    }
    return first;
}

static node *parse_slice_bound(parser *self) {
    const bool is_absent = lexeme_is(self->at, ":") || lexeme_is(self->at, "]");
    return is_absent ? make_constant(self, NONE) : parse_expression(self);
}

static node *parse_subscript(parser *self, node *subject) {
    node *first = lexeme_is(self->at, ":") ? make_constant(self, NONE) : parse_expression(self);
    if (take(self, "]"))
        return make(self, NODE_ITEM, subject, first);
    node *range = make(self, NODE_SLICE, subject, NULL);
    expect(self, ":");
    node **tail = append(append(&range->items, first), parse_slice_bound(self));
    append(tail, take(self, ":") ? parse_slice_bound(self) : make_constant(self, NONE));
    expect(self, "]");
    return range;
}

static node *parse_attribute(parser *self, node *subject) {
    if (self->at->kind == LEXEME_CONSTANT && !at_string(self))
        return make(self, NODE_ITEM, subject, parse_primary(self));
    node *attribute = make(self, NODE_ATTRIBUTE, subject, NULL);
    attribute->constant = expect_name(self);
    attribute->builtin = method_find(text_of(attribute->constant));
    return attribute;
}

static node *parse_postfix(parser *self, node *subject) {
    for (;;) {
        if (take(self, ".")) {
            subject = parse_attribute(self, subject);
        } else if (take(self, "[")) {
            subject = parse_subscript(self, subject);
        } else if (take(self, "(")) {
            subject = make(self, NODE_CALL, subject, NULL);
            subject->items = parse_arguments(self);
        } else {
            return subject;
        }
    }
}

/* An unknown name is an error only when it is run, as it is inside Jinja's `if`. */
static node *parse_filter(parser *self, node *subject, const builtin *(*find)(slice)) {
    node *filter = make(self, NODE_FILTER, subject, NULL);
    filter->constant = expect_name(self);
    filter->builtin = find(text_of(filter->constant));
    if (take(self, "("))
        filter->items = parse_arguments(self);
    return filter;
}

static node *parse_test(parser *self, node *subject) {
    const bool is_negated = take(self, "not");
    const bool has_parentheses = lexeme_is(self->at->next, "(");
    node *test = parse_filter(self, subject, test_find);
    const lexeme *next = self->at;
    const bool is_operand = next->kind == LEXEME_NAME && !lexeme_is(next, "else") &&
                            !lexeme_is(next, "or") && !lexeme_is(next, "and") &&
                            !lexeme_is(next, "if");
    if (!has_parentheses && (is_operand || next->kind == LEXEME_CONSTANT || lexeme_is(next, "[") ||
                             lexeme_is(next, "{")))
        test->items = parse_postfix(self, parse_primary(self));
    return is_negated ? make(self, NODE_NOT, test, NULL) : test;
}

static node *make_operation(parser *self, operator_kind operation, node *left, node *right) {
    node *made = make(self, NODE_OPERATION, left, right);
    made->operation = operation;
    return made;
}

static node *parse_signed(parser *self) {
    const bool is_negative = lexeme_is(self->at, "-");
    if (!take(self, "-") && !take(self, "+"))
        return parse_postfix(self, parse_primary(self));
    descend(self->cx);
    node *operand = parse_signed(self);
    ascend(self->cx);
    return make_operation(self, is_negative ? OPERATOR_SUBTRACT : OPERATOR_ADD,
                          make_constant(self, value_of_integer(0)), operand);
}

static node *parse_filtered(parser *self) {
    node *subject = parse_signed(self);
    for (;;) {
        if (take(self, "|"))
            subject = parse_filter(self, subject, filter_find);
        else if (take(self, "is"))
            subject = parse_test(self, subject);
        else
            return subject;
    }
}

enum { LEVEL_COMPARISON, LEVEL_SUM, LEVEL_JOIN, LEVEL_PRODUCT, LEVEL_POWER, LEVEL_COUNT };

static bool take_operator(parser *self, int level, operator_kind *operation) {
    static const struct {
        const char *text;
        int level;
    } operators[] = {
        [OPERATOR_ADD] = {"+", LEVEL_SUM},
        [OPERATOR_SUBTRACT] = {"-", LEVEL_SUM},
        [OPERATOR_MULTIPLY] = {"*", LEVEL_PRODUCT},
        [OPERATOR_DIVIDE] = {"/", LEVEL_PRODUCT},
        [OPERATOR_FLOOR_DIVIDE] = {"//", LEVEL_PRODUCT},
        [OPERATOR_MODULO] = {"%", LEVEL_PRODUCT},
        [OPERATOR_POWER] = {"**", LEVEL_POWER},
        [OPERATOR_JOIN] = {"~", LEVEL_JOIN},
        [OPERATOR_EQUAL] = {"==", LEVEL_COMPARISON},
        [OPERATOR_UNEQUAL] = {"!=", LEVEL_COMPARISON},
        [OPERATOR_LESS] = {"<", LEVEL_COMPARISON},
        [OPERATOR_LESS_EQUAL] = {"<=", LEVEL_COMPARISON},
        [OPERATOR_GREATER] = {">", LEVEL_COMPARISON},
        [OPERATOR_GREATER_EQUAL] = {">=", LEVEL_COMPARISON},
        [OPERATOR_IN] = {"in", LEVEL_COMPARISON},
        [OPERATOR_NOT_IN] = {"not", LEVEL_COMPARISON},
    };
    for (*operation = 0; *operation < COUNT_OF(operators); ++*operation) {
        if (operators[*operation].level == level && take(self, operators[*operation].text)) {
            if (*operation == OPERATOR_NOT_IN)
                expect(self, "in");
            return true;
        }
    }
    return false;
}

static node *parse_arithmetic(parser *self, int level) {
    if (level == LEVEL_COUNT)
        return parse_filtered(self);
    node *left = parse_arithmetic(self, level + 1);
    for (operator_kind operation; take_operator(self, level, &operation);)
        left = make_operation(self, operation, left, parse_arithmetic(self, level + 1));
    return left;
}

static node *parse_comparison(parser *self) {
    node *left = parse_arithmetic(self, LEVEL_SUM), *links = NULL, **tail = &links;
    for (operator_kind operation; take_operator(self, LEVEL_COMPARISON, &operation);)
        tail =
            append(tail, make_operation(self, operation, NULL, parse_arithmetic(self, LEVEL_SUM)));
    if (!links)
        return left;
    node *comparison = make(self, NODE_COMPARISON, left, NULL);
    comparison->items = links;
    return comparison;
}

/* A level of brackets takes a dozen frames of the parser, so it counts as several. */
static node *parse_not(parser *self) {
    enum { FRAMES = 8 };
    self->cx->depth += FRAMES - 1;
    descend(self->cx);
    node *result =
        take(self, "not") ? make(self, NODE_NOT, parse_not(self), NULL) : parse_comparison(self);
    self->cx->depth -= FRAMES;
    return result;
}

static node *parse_and(parser *self) {
    node *left = parse_not(self);
    while (take(self, "and"))
        left = make(self, NODE_AND, left, parse_not(self));
    return left;
}

static node *parse_or(parser *self) {
    node *left = parse_and(self);
    while (take(self, "or"))
        left = make(self, NODE_OR, left, parse_and(self));
    return left;
}

static node *parse_expression(parser *self) {
    descend(self->cx);
    node *result = parse_or(self);
    while (take(self, "if")) {
        result = make(self, NODE_CONDITIONAL, result, NULL);
        result->condition = parse_or(self);
        result->right =
            take(self, "else") ? parse_expression(self) : make_constant(self, UNDEFINED);
    }
    ascend(self->cx);
    return result;
}

/* ---- Statements; each function starts after the tag's name and ends before the last "%}" ---- */

static node *parse_target(parser *self) {
    if (!take(self, "(")) {
        node *variable = parse_variable(self);
        return take(self, ".") ? parse_attribute(self, variable) : variable;
    }
    descend(self->cx);
    node *tuple = parse_tuple(self, parse_target);
    ascend(self->cx);
    expect(self, ")");
    return tuple;
}

/* A body that no `break` may leave. */
static node *parse_closed_body(parser *self, const char *end) {
    const int open_loops = self->open_loops;
    self->open_loops = 0;
    node *body = parse_body(self);
    self->open_loops = open_loops;
    expect(self, end);
    return body;
}

static node *parse_if(parser *self) {
    node *first = NULL, **branch = &first;
    do {
        *branch = make(self, NODE_IF, NULL, NULL);
        (*branch)->condition = parse_tuple(self, parse_expression);
        (*branch)->items = parse_body(self);
        branch = &(*branch)->otherwise;
    } while (take(self, "elif"));
    if (take(self, "else"))
        *branch = parse_body(self);
    expect(self, "endif");
    return first;
}

static node *parse_for(parser *self) {
    node *loop = make(self, NODE_FOR, parse_tuple(self, parse_target), NULL);
    expect(self, "in");
    loop->right = parse_tuple(self, parse_or);
    if (take(self, "if"))
        loop->condition = parse_expression(self);
    self->open_loops++;
    loop->items = parse_body(self);
    self->open_loops--;
    if (take(self, "else"))
        loop->otherwise = parse_body(self);
    expect(self, "endfor");
    return loop;
}

static node *parse_capture(parser *self, bool has_filter, const char *end) {
    node *capture = make(self, NODE_CAPTURE, NULL, NULL);
    for (node **tail = &capture->left; has_filter || take(self, "|"); has_filter = false)
        tail = append(tail, parse_filter(self, NULL, filter_find));
    capture->items = parse_closed_body(self, end);
    return capture;
}

static node *parse_set(parser *self) {
    node *set = make(self, NODE_SET, parse_tuple(self, parse_target), NULL);
    set->right = take(self, "=") ? parse_tuple(self, parse_expression)
                                 : parse_capture(self, false, "endset");
    return set;
}

static node *parse_macro(parser *self) {
    node *macro = parse_variable(self);
    macro->kind = NODE_MACRO;
    expect(self, "(");
    for (node **tail = &macro->left; has_next_item(self, ")", !macro->left);) {
        node *parameter = parse_variable(self);
        parameter->right = take(self, "=") ? parse_expression(self) : NULL;
        tail = append(tail, parameter);
    }
    macro->items = parse_closed_body(self, "endmacro");
    return macro;
}

/* `with`, and transformers' `generation`, which only marks text for training. */
static node *parse_scope(parser *self, const char *end) {
    node *block = make(self, NODE_SCOPE, NULL, NULL), **tail = &block->items;
    while (self->at->kind != LEXEME_CLOSE) {
        if (block->items)
            expect(self, ",");
        node *target = parse_target(self);
        expect(self, "=");
        tail = append(tail, make(self, NODE_SET, target, parse_expression(self)));
    }
    *tail = parse_body(self);
    expect(self, end);
    return block;
}

static node *parse_statement(parser *self) {
    if (take(self, "if"))
        return parse_if(self);
    if (take(self, "for"))
        return parse_for(self);
    if (take(self, "set"))
        return parse_set(self);
    if (take(self, "macro"))
        return parse_macro(self);
    if (take(self, "filter"))
        return make(self, NODE_OUTPUT, parse_capture(self, true, "endfilter"), NULL);
    if (take(self, "with"))
        return parse_scope(self, "endwith");
    if (take(self, "generation"))
        return parse_scope(self, "endgeneration");
    const value name = expect_name(self);
    const bool is_break = slice_is(text_of(name), "break");
    if (!is_break && !slice_is(text_of(name), "continue"))
        jinja_fail(self->cx, "the tag '%.*s' is not supported", SLICE_ARGS(text_of(name)));
    if (self->open_loops == 0)
        jinja_fail(self->cx, "'%.*s' is outside a loop", SLICE_ARGS(text_of(name)));
    return make(self, is_break ? NODE_BREAK : NODE_CONTINUE, NULL, NULL);
}

/* Stops at the end, or at the name of a tag that ends a body. */
static node *parse_statements(parser *self) {
    node *first = NULL;
    for (node **tail = &first; self->at->kind != LEXEME_END;) {
        const lexeme *opening = advance(self);
        if (opening->kind == LEXEME_TEXT) {
            tail =
                append(tail, make(self, NODE_OUTPUT, make_constant(self, opening->constant), NULL));
            continue;
        }
        if (opening->kind == LEXEME_OUTPUT_BEGIN)
            tail = append(tail, make(self, NODE_OUTPUT, parse_tuple(self, parse_expression), NULL));
        else if (slice_starts_with(self->at->text, SLICE("end")) || lexeme_is(self->at, "else") ||
                 lexeme_is(self->at, "elif"))
            break;
        else
            tail = append(tail, parse_statement(self));
        expect_close(self);
    }
    return first;
}

/* Starts at the end of the opening tag. */
static node *parse_body(parser *self) {
    take(self, ":");
    expect_close(self);
    descend(self->cx);
    node *body = parse_statements(self);
    ascend(self->cx);
    return body;
}

void jinja_parse(context *cx, const lexeme *first, jinja_template *compiled) {
    parser self = {cx, first, collection_new(cx, VALUE_LIST, 16)};
    list_push(cx, self.names, TEXT("loop"));
    compiled->body = parse_statements(&self);
    compiled->names = self.names.list;
    if (self.at->kind != LEXEME_END)
        fail_expecting(&self, "a tag that opens something");
}
