#include "chat/matchers.h"

#include <stdlib.h>

static stoker_status compile(slice gbnf, const token_trie *trie, compiled_matcher *made,
                             stoker_error *error) {
    TRY(grammar_compile(gbnf, &made->compiled, error));
    return grammar_matcher_create(made->compiled, trie, &made->matcher, error);
}

static stoker_status compile_schema(const json *schema, const schema_options *options,
                                    const token_trie *trie, grammar_writer *writer,
                                    compiled_matcher *made, stoker_error *error) {
    TRY(grammar_write_schema(writer, "root", schema, options, error));
    return writer->text.failed ? FAIL_MEMORY(error)
                               : compile(buffer_slice(&writer->text), trie, made, error);
}

stoker_status matchers_set_answer(matchers *self, const stoker_request *request,
                                  const token_trie *trie, stoker_error *error) {
    if (request->schema && request->grammar)
        return FAIL(error, STOKER_INVALID, "a request may have a schema or a grammar, not both");
    if (request->grammar)
        return compile(slice_of(request->grammar), trie, &self->answer, error);
    arena memory = {0};
    grammar_writer writer = {0};
    const json *schema;
    stoker_status status = json_parse(&memory, slice_of(request->schema), &schema, error);
    if (status == STOKER_OK)
        status = compile_schema(schema, &(schema_options){0}, trie, &writer, &self->answer, error);
    else
        error_prefix(error, "schema");
    grammar_writer_free(&writer);
    arena_free(&memory);
    return status;
}

static void free_matcher(compiled_matcher *made) {
    grammar_matcher_free(made->matcher);
    grammar_free(made->compiled);
}

grammar_matcher *matchers_begin_value(matchers *self, const json *schema, const json *parameters,
                                      const stoker_observer *observer) {
    if (!schema)
        return NULL;
    for (size_t i = 0; i < self->values.count; i++) {
        if (self->values.items[i].schema != schema)
            continue;
        if (self->values.items[i].matcher)
            grammar_matcher_reset(self->values.items[i].matcher);
        return self->values.items[i].matcher;
    }
    compiled_matcher made = {.schema = schema};
    grammar_writer writer = {0};
    stoker_error error;
    const schema_options options = {.relaxed = true, .document = parameters};
    const bool compiled =
        compile_schema(schema, &options, NULL, &writer, &made, &error) == STOKER_OK;
    if (!compiled || writer.relaxed.size)
        report(observer, STOKER_LOG_WARNING, "tool \"%.64s\", argument \"%.64s\": not enforced: %s",
               parameters->key.data, schema->key.data,
               compiled ? writer.relaxed.data : error.message);
    grammar_writer_free(&writer);
    if (ARRAY_PUSH(&self->values, made))
        return made.matcher;
    free_matcher(&made);
    return NULL;
}

void matchers_free(matchers *self) {
    free_matcher(&self->answer);
    for (size_t i = 0; i < self->values.count; i++)
        free_matcher(&self->values.items[i]);
    free(self->values.items);
}
