/* Drives the grammar engine: {"vocabulary": path}; {"gbnf": text} or {"schema": value}; then
 * {"match": [bytes]}, {"mask": bytes} or {"walk": seed}. */
#include "../text/tool.h"

#include "base/random.h"
#include "base/thread.h"
#include "chat/grammar/grammar.h"

typedef struct session {
    model_file *file;
    tokenizer *vocabulary;
    token_trie *trie;
    grammar *compiled;
    grammar_matcher *matcher;
} session;

static void drop_grammar(session *self) {
    grammar_matcher_free(self->matcher);
    grammar_free(self->compiled);
    self->matcher = NULL;
    self->compiled = NULL;
}

static void close_session(session *self) {
    drop_grammar(self);
    token_trie_free(self->trie);
    tokenizer_free(self->vocabulary);
    model_file_free(self->file);
    *self = (session){0};
}

static stoker_status open_vocabulary(session *self, const char *path, stoker_error *error) {
    close_session(self);
    TRY(gguf_open(path, &self->file, error));
    TRY(tokenizer_create(self->file, &self->vocabulary, error));
    return token_trie_create(self->vocabulary, &self->trie, error);
}

static stoker_status compile(session *self, const json *request, buffer *answer,
                             stoker_error *error) {
    drop_grammar(self);
    grammar_writer writer = {0};
    buffer_append_slice(&writer.text, json_slice(json_get(request, "gbnf")));
    const schema_options options = {json_bool(json_get(request, "relaxed"), false)};
    const json *schema = json_get(request, "schema");
    stoker_status status = STOKER_OK;
    if (schema)
        status = grammar_write_schema(&writer, json_string(json_get(request, "name"), "root"),
                                      schema, &options, error);
    if (status == STOKER_OK)
        status = grammar_compile(buffer_slice(&writer.text), &self->compiled, error);
    json_format(answer, "'relaxed':%S,", buffer_slice(&writer.relaxed));
    grammar_writer_free(&writer);
    TRY(status);
    return grammar_matcher_create(self->compiled, self->trie, &self->matcher, error);
}

static bool start_with(session *self, const json *text) {
    buffer bytes = {0};
    read_latin1(&bytes, text);
    grammar_matcher_reset(self->matcher);
    const bool accepted = grammar_accept_bytes(self->matcher, buffer_slice(&bytes));
    buffer_free(&bytes);
    return accepted;
}

static void match(session *self, const json *texts, buffer *answer) {
    json_format(answer, "'matches':[");
    JSON_EACH (text, texts)
        json_format(answer, text == texts->items ? "%s" : ",%s",
                    !start_with(self, text)           ? "refused"
                    : grammar_must_end(self->matcher) ? "finished"
                    : grammar_can_end(self->matcher)  ? "whole"
                                                      : "begun");
    json_format(answer, "],");
}

/* Lists the tokens of the mask, which must be those that grammar_allows if `checks`. */
static stoker_status list_allowed(session *self, bool checks, token_list *allowed,
                                  stoker_error *error) {
    const int32_t size = tokenizer_get_info(self->vocabulary)->size;
    uint64_t *mask = calloc(DIV_UP(size, 64), sizeof(*mask));
    if (!mask)
        return FAIL_MEMORY(error);
    grammar_mask(self->matcher, mask);
    bool agrees = true;
    allowed->count = 0;
    for (int32_t token = 0; token < size; token++) {
        const bool is_set = mask[token / 64] >> token % 64 & 1;
        agrees &= (!is_set || ARRAY_PUSH(allowed, token)) &&
                  (!checks || is_set == grammar_allows(self->matcher, token));
    }
    free(mask);
    return agrees ? STOKER_OK : FAIL(error, STOKER_INVALID, "the mask differs from grammar_allows");
}

/* Often picks a token that closes something, so that walks end. */
static int32_t pick(const session *self, const token_list *allowed, uint64_t *random) {
    const uint32_t count = (uint32_t)allowed->count, first = random_below(random, count);
    const bool closes = random_below(random, 5) == 0;
    for (uint32_t i = 0; closes && i < count; i++) {
        const int32_t token = allowed->items[(first + i) % count];
        const char byte = tokenizer_piece(self->vocabulary, token).data[0];
        if (byte == '"' || byte == ']' || byte == '}' || tokenizer_is_end(self->vocabulary, token))
            return token;
    }
    return allowed->items[first];
}

static stoker_status walk(session *self, uint64_t random, buffer *answer, stoker_error *error) {
    enum { MAX_STEPS = 2000 };
    token_list allowed = {0};
    buffer text = {0};
    bool ended = false;
    stoker_status status = STOKER_OK;
    grammar_matcher_reset(self->matcher);
    for (int step = 0; step < MAX_STEPS && !ended; step++) {
        status = list_allowed(self, step % 8 == 0, &allowed, error);
        const int32_t token = allowed.count ? pick(self, &allowed, &random) : -1;
        if (status == STOKER_OK && !grammar_accept(self->matcher, token))
            status = FAIL(error, STOKER_INVALID, "a dead end after %s", buffer_slice(&text).data);
        ended = status != STOKER_OK || tokenizer_is_end(self->vocabulary, token);
        if (!ended)
            buffer_append_slice(&text, tokenizer_piece(self->vocabulary, token));
    }
    json_format(answer, "'ended':%b,'text':", ended);
    write_latin1(answer, buffer_slice(&text));
    buffer_append_char(answer, ',');
    buffer_free(&text);
    free(allowed.items);
    return status;
}

static stoker_status mask(session *self, const json *text, buffer *answer, stoker_error *error) {
    if (!start_with(self, text))
        return FAIL(error, STOKER_INVALID, "the text is refused");
    token_list allowed = {0};
    const stoker_status status = list_allowed(self, true, &allowed, error);
    json_format(answer, "'allowed':");
    write_tokens(answer, allowed.items, allowed.count);
    buffer_append_char(answer, ',');
    free(allowed.items);
    return status;
}

static stoker_status handle(void *state, const json *request, buffer *answer, stoker_error *error) {
    session *self = state;
    const double start = clock_seconds();
    buffer_append_char(answer, '{');
    if (json_get(request, "vocabulary"))
        TRY(open_vocabulary(self, json_string(json_get(request, "vocabulary"), ""), error));
    else if (json_get(request, "match"))
        match(self, json_get(request, "match"), answer);
    else if (json_get(request, "mask"))
        TRY(mask(self, json_get(request, "mask"), answer, error));
    else if (json_get(request, "walk"))
        TRY(walk(self, json_integer(json_get(request, "walk"), 0), answer, error));
    else
        TRY(compile(self, request, answer, error));
    json_format(answer, "'seconds':%f}", clock_seconds() - start);
    return self->matcher ? grammar_matcher_status(self->matcher, error) : STOKER_OK;
}

int main(void) {
    session self = {0};
    const int status = serve_lines(handle, &self);
    close_session(&self);
    return status;
}
