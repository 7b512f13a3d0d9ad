/* Runs the tree of a template. */
#include "text/jinja/syntax.h"

typedef struct binding {
    uint32_t name;
    value bound;
    struct binding *next;
} binding;

/* The variables of one turn of a loop, one call of a macro or one block. NULL is the top level. */
typedef struct scope {
    struct scope *parent;
    binding *bindings;
    bool is_captured; /* by a macro, which may outlive it */
} scope;

typedef struct interpreter {
    context *cx;
    value *globals; /* by name */
    scope *current;
    value out;
    /* Closed scopes are used again, so that long loops take no memory. */
    scope *spare_scopes;
    binding *spare_bindings;
} interpreter;

typedef enum flow { FLOW_NEXT, FLOW_BREAK, FLOW_CONTINUE } flow;

static value evaluate(interpreter *self, const node *expression);
static flow run_body(interpreter *self, const node *body);

/* Returns the scope to go back to. */
static scope *open_scope(interpreter *self, scope *parent) {
    scope *outer = self->current, *opened = self->spare_scopes;
    if (opened)
        self->spare_scopes = opened->parent;
    else
        opened = jinja_alloc(self->cx, 1, sizeof(*opened));
    *opened = (scope){parent};
    self->current = opened;
    return outer;
}

static void close_scope(interpreter *self, scope *outer) {
    scope *closed = self->current;
    self->current = outer;
    if (closed->is_captured)
        return;
    while (closed->bindings) {
        binding *spare = closed->bindings;
        closed->bindings = spare->next;
        spare->next = self->spare_bindings;
        self->spare_bindings = spare;
    }
    closed->parent = self->spare_scopes;
    self->spare_scopes = closed;
}

static value *find_in_scope(interpreter *self, const scope *where, uint32_t name) {
    size_t passed = 0;
    binding *found = where->bindings;
    for (; found && found->name != name; passed++)
        found = found->next;
    spend_steps(self->cx, 1 + passed / 8);
    return found ? &found->bound : NULL;
}

static value read_variable(interpreter *self, uint32_t name) {
    for (const scope *where = self->current; where; where = where->parent) {
        const value *found = find_in_scope(self, where, name);
        if (found)
            return *found;
    }
    return self->globals[name];
}

static void bind_name(interpreter *self, uint32_t name, value bound) {
    value *place = self->current ? find_in_scope(self, self->current, name) : &self->globals[name];
    if (place) {
        *place = bound;
        return;
    }
    binding *added = self->spare_bindings;
    if (added)
        self->spare_bindings = added->next;
    else
        added = jinja_alloc(self->cx, 1, sizeof(*added));
    *added = (binding){name, bound, self->current->bindings};
    self->current->bindings = added;
}

static size_t count_nodes(const node *list) {
    size_t count = 0;
    for (; list; list = list->next)
        count++;
    return count;
}

static void assign(interpreter *self, const node *target, value assigned) {
    context *cx = self->cx;
    if (target->kind == NODE_VARIABLE) {
        bind_name(self, target->name, assigned);
    } else if (target->kind == NODE_TUPLE) {
        const collection *items = value_items(cx, assigned);
        if (items->count != count_nodes(target->items))
            jinja_fail(cx, "cannot unpack %zu values into %zu", items->count,
                       count_nodes(target->items));
        const value *item = items->items;
        spend_steps(cx, items->count);
        for (const node *part = target->items; part; part = part->next)
            assign(self, part, *item++);
    } else {
        const value owner = evaluate(self, target->left);
        if (owner.kind != VALUE_NAMESPACE || target->kind != NODE_ATTRIBUTE)
            jinja_fail_kind(cx, "set an attribute of", owner);
        dict_set(cx, owner, target->constant, assigned);
    }
}

/* Returns what `body` prints. */
static value capture(interpreter *self, const node *body) {
    const value outer = self->out;
    self->out = TEXT("");
    run_body(self, body);
    const value captured = self->out;
    self->out = outer;
    return captured;
}

static value call_macro(interpreter *self, value macro, const call *in) {
    context *cx = self->cx;
    scope *outer = open_scope(self, macro.closure);
    size_t index = 0, keywords_used = 0;
    for (const node *parameter = macro.macro->left; parameter; parameter = parameter->next) {
        const value *given = index < in->count ? &in->positional[index++] : NULL;
        if (!given && is_given(in->keywords))
            keywords_used += (given = dict_find(cx, in->keywords, parameter->constant)) != NULL;
        bind_name(self, parameter->name,
                  given              ? *given
                  : parameter->right ? evaluate(self, parameter->right)
                                     : UNDEFINED);
    }
    if (index < in->count || keywords_used < value_length(cx, in->keywords))
        jinja_fail(cx, "the macro '%.*s' does not take these arguments",
                   SLICE_ARGS(text_of(macro.macro->constant)));
    const value result = capture(self, macro.macro->items);
    close_scope(self, outer);
    return result;
}

/* Calls `callee` with the arguments of `site`. */
static value call_value(interpreter *self, const node *site, value callee, value subject) {
    context *cx = self->cx;
    value few[4];
    const size_t count = count_nodes(site->items);
    value *positional = count <= COUNT_OF(few) ? few : jinja_alloc(cx, count, sizeof(value));
    call in = {.self = subject, .positional = positional};
    for (const node *argument = site->items; argument; argument = argument->next) {
        if (argument->kind != NODE_KEYWORD) {
            positional[in.count++] = evaluate(self, argument);
            continue;
        }
        if (!is_given(in.keywords))
            in.keywords = collection_new(cx, VALUE_DICT, 2 * count);
        dict_set(cx, in.keywords, argument->constant, evaluate(self, argument->left));
    }
    cx->line = site->line;
    if (callee.kind == VALUE_MACRO)
        return call_macro(self, callee, &in);
    if (callee.kind != VALUE_BUILTIN)
        jinja_fail_kind(cx, "call", callee);
    in.callee = callee.builtin;
    return in.callee->run(cx, &in);
}

static value apply_filter(interpreter *self, const node *filter, value subject) {
    if (!filter->builtin)
        jinja_fail(self->cx, "unknown filter or test '%.*s'",
                   SLICE_ARGS(text_of(filter->constant)));
    return call_value(self, filter, (value){VALUE_BUILTIN, .builtin = filter->builtin}, subject);
}

static value evaluate_call(interpreter *self, const node *site) {
    const value callee = evaluate(self, site->left);
    const bool is_method = callee.kind == VALUE_BUILTIN && callee.receiver;
    return call_value(self, site, callee, is_method ? *callee.receiver : UNDEFINED);
}

static value evaluate_display(interpreter *self, const node *display) {
    const bool is_dict = display->kind == NODE_DICT;
    value result =
        collection_new(self->cx, is_dict ? VALUE_DICT : VALUE_LIST, count_nodes(display->items));
    result.is_tuple = display->kind == NODE_TUPLE;
    for (const node *item = display->items; item; item = item->next) {
        const value first = evaluate(self, item);
        if (is_dict)
            dict_set(self->cx, result, first, evaluate(self, item = item->next));
        else
            list_push(self->cx, result, first);
    }
    return result;
}

static value evaluate_comparison(interpreter *self, const node *comparison) {
    value left = evaluate(self, comparison->left);
    for (const node *link = comparison->items; link; link = link->next) {
        const value right = evaluate(self, link->right);
        if (!value_operate(self->cx, link->operation, left, right).integer)
            return value_of_bool(false);
        left = right;
    }
    return value_of_bool(true);
}

static value evaluate_slice(interpreter *self, const node *range) {
    const value subject = evaluate(self, range->left), start = evaluate(self, range->items);
    const value stop = evaluate(self, range->items->next);
    return value_slice(self->cx, subject, start, stop, evaluate(self, range->items->next->next));
}

static value evaluate_capture(interpreter *self, const node *block) {
    scope *outer = open_scope(self, self->current);
    value result = capture(self, block->items);
    close_scope(self, outer);
    for (const node *filter = block->left; filter; filter = filter->next) {
        spend_steps(self->cx, 1);
        result = apply_filter(self, filter, result);
    }
    return result;
}

/* For the nodes that start with their left side. */
static value evaluate_from_left(interpreter *self, const node *expression) {
    const value left = evaluate(self, expression->left);
    switch (expression->kind) {
    case NODE_ATTRIBUTE:
        return lookup_attribute(self->cx, left, expression->constant, expression->builtin);
    case NODE_ITEM:
        return lookup_item(self->cx, left, evaluate(self, expression->right));
    case NODE_FILTER:
        return apply_filter(self, expression, left);
    case NODE_NOT:
        return value_of_bool(!value_is_true(left));
    case NODE_AND:
        return value_is_true(left) ? evaluate(self, expression->right) : left;
    case NODE_OR:
        return value_is_true(left) ? left : evaluate(self, expression->right);
    default:
        return value_operate(self->cx, expression->operation, left,
                             evaluate(self, expression->right));
    }
}

static value evaluate_compound(interpreter *self, const node *expression) {
    switch (expression->kind) {
    case NODE_LIST:
    case NODE_TUPLE:
    case NODE_DICT:
        return evaluate_display(self, expression);
    case NODE_SLICE:
        return evaluate_slice(self, expression);
    case NODE_CALL:
        return evaluate_call(self, expression);
    case NODE_COMPARISON:
        return evaluate_comparison(self, expression);
    case NODE_CONDITIONAL:
        return evaluate(self, value_is_true(evaluate(self, expression->condition))
                                  ? expression->left
                                  : expression->right);
    case NODE_CAPTURE:
        return evaluate_capture(self, expression);
    default:
        return evaluate_from_left(self, expression);
    }
}

static value evaluate(interpreter *self, const node *expression) {
    self->cx->line = expression->line;
    descend(self->cx);
    const value result = expression->kind == NODE_CONSTANT   ? expression->constant
                         : expression->kind == NODE_VARIABLE ? read_variable(self, expression->name)
                                                             : evaluate_compound(self, expression);
    ascend(self->cx);
    return result;
}

static flow run_scoped(interpreter *self, const node *body) {
    scope *outer = open_scope(self, self->current);
    const flow result = run_body(self, body);
    close_scope(self, outer);
    return result;
}

static const collection *filter_loop_items(interpreter *self, const node *loop, collection items) {
    const value kept = collection_new(self->cx, VALUE_LIST, 0);
    for (size_t i = 0; i < items.count; i++) {
        scope *outer = open_scope(self, self->current);
        assign(self, loop->left, items.items[i]);
        if (value_is_true(evaluate(self, loop->condition)))
            list_push(self->cx, kept, items.items[i]);
        close_scope(self, outer);
    }
    return kept.list;
}

static flow run_for(interpreter *self, const node *loop) {
    const collection *items = value_items(self->cx, evaluate(self, loop->right));
    if (loop->condition)
        items = filter_loop_items(self, loop, *items);
    if (items->count == 0)
        return run_scoped(self, loop->otherwise);
    collection *state = jinja_alloc(self->cx, 1, sizeof(*state));
    *state = *items;
    flow result = FLOW_NEXT;
    for (size_t i = 0; i < state->count && result != FLOW_BREAK; i++) {
        state->position = i;
        scope *outer = open_scope(self, self->current);
        bind_name(self, NAME_LOOP, (value){VALUE_LOOP, .list = state});
        assign(self, loop->left, state->items[i]);
        result = run_body(self, loop->items);
        close_scope(self, outer);
    }
    return FLOW_NEXT;
}

static flow run_if(interpreter *self, const node *branch) {
    while (!value_is_true(evaluate(self, branch->condition))) {
        const node *otherwise = branch->otherwise;
        if (!otherwise || otherwise->kind != NODE_IF || otherwise->next)
            return run_body(self, otherwise);
        branch = otherwise;
    }
    return run_body(self, branch->items);
}

static void define_macro(interpreter *self, const node *macro) {
    for (scope *where = self->current; where && !where->is_captured; where = where->parent)
        where->is_captured = true;
    bind_name(self, macro->name, (value){VALUE_MACRO, .macro = macro, .closure = self->current});
}

static flow run_statement(interpreter *self, const node *statement) {
    switch (statement->kind) {
    case NODE_OUTPUT: {
        const value text = value_to_string(self->cx, evaluate(self, statement->left));
        string_append(self->cx, &self->out, text);
        return FLOW_NEXT;
    }
    case NODE_SET:
        assign(self, statement->left, evaluate(self, statement->right));
        return FLOW_NEXT;
    case NODE_MACRO:
        define_macro(self, statement);
        return FLOW_NEXT;
    case NODE_IF:
        return run_if(self, statement);
    case NODE_FOR:
        return run_for(self, statement);
    case NODE_SCOPE:
        return run_scoped(self, statement->items);
    default:
        return statement->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static flow run_body(interpreter *self, const node *body) {
    flow result = FLOW_NEXT;
    for (; body && result == FLOW_NEXT; body = body->next) {
        descend(self->cx);
        result = run_statement(self, body);
        ascend(self->cx);
    }
    return result;
}

value jinja_run(context *cx, const jinja_template *compiled, value *variables) {
    interpreter self = {cx, variables};
    return capture(&self, compiled->body);
}
