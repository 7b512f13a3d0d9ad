/* The entry points, which own a context and catch its failures. */
#include "text/jinja/syntax.h"

#include <stdlib.h>

typedef struct render_job {
    const jinja_template *compiled;
    const json *trusted, *untrusted;
    jinja_output *output;
} render_job;

typedef struct compile_job {
    slice source;
    jinja_template *compiled;
} compile_job;

/* The context belongs to the caller, so the jump leaves its contents defined. */
static stoker_status run_guarded(context *cx, void (*work)(context *, const void *),
                                 const void *job) {
    cx->steps_left = JINJA_MAX_STEPS;
    cx->line = 1;
    if (setjmp(cx->escape) == 0)
        work(cx, job);
    buffer_free(&cx->scratch);
    return cx->status;
}

static void compile(context *cx, const void *argument) {
    const compile_job *job = argument;
    jinja_parse(cx, jinja_lex(cx, job->source), job->compiled);
}

stoker_status jinja_compile(slice source, jinja_template **compiled, stoker_error *error) {
    if (source.size > JINJA_MAX_SOURCE)
        return FAIL(error, STOKER_INVALID, "the chat template has %zu bytes, and the limit is %d",
                    source.size, JINJA_MAX_SOURCE);
    jinja_template *self = calloc(1, sizeof(*self));
    if (!self)
        return FAIL_MEMORY(error);
    context cx = {.error = error};
    const stoker_status status = run_guarded(&cx, compile, &(compile_job){source, self});
    self->memory = cx.memory;
    if (status == STOKER_OK)
        *compiled = self;
    else
        jinja_free(self);
    return status;
}

void jinja_free(jinja_template *compiled) {
    if (!compiled)
        return;
    arena_free(&compiled->memory);
    free(compiled);
}

static const json *find_member(context *cx, const json *variables, slice name) {
    spend_steps(cx, json_count(variables));
    JSON_EACH (member, variables)
        if (slice_equal(member->key, name))
            return member;
    return NULL;
}

static value first_value(context *cx, const render_job *job, value name) {
    const json *trusted = find_member(cx, job->trusted, text_of(name));
    const json *given = trusted ? trusted : find_member(cx, job->untrusted, text_of(name));
    if (given)
        return value_of_json(cx, given, !trusted);
    const builtin *function = function_find(text_of(name));
    return function ? (value){VALUE_BUILTIN, .builtin = function}
                    : (value){VALUE_UNDEFINED, .size = name.size, .data = name.data};
}

static void render(context *cx, const void *argument) {
    const render_job *job = argument;
    const collection *names = job->compiled->names;
    value *variables = jinja_alloc(cx, names->count, sizeof(value));
    for (size_t i = 0; i < names->count; i++)
        variables[i] = first_value(cx, job, names->items[i]);
    const value text = jinja_run(cx, job->compiled, variables);

    jinja_output *output = job->output;
    const size_t base = output->text.size;
    buffer_append_slice(&output->text, text_of(text));
    if (output->text.failed)
        jinja_fail_memory(cx);
    for (size_t begin = 0, end; begin < text.size; begin = end) {
        end = string_run_end(text, begin);
        if (string_is_untrusted_at(text, begin) &&
            !ARRAY_PUSH(&output->untrusted, (text_range){base + begin, base + end}))
            jinja_fail_memory(cx);
    }
}

stoker_status jinja_render(const jinja_template *compiled, const json *trusted,
                           const json *untrusted, int64_t now, jinja_output *output,
                           stoker_error *error) {
    context cx = {.now = now, .error = error};
    const stoker_status status =
        run_guarded(&cx, render, &(render_job){compiled, trusted, untrusted, output});
    arena_free(&cx.memory);
    return status;
}

void jinja_output_free(jinja_output *output) {
    buffer_free(&output->text);
    free(output->untrusted.items);
    *output = (jinja_output){0};
}
