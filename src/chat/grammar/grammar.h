/* Constrained output: GBNF grammars, JSON Schema written as GBNF, and matching bytes or tokens. */
#pragma once

#include "base/json.h"
#include "text/tokenizer.h"

/* ---- Writing GBNF ---- */

/* Collects rules; add your own to `text`. Zeroed is empty. Running out of memory shows in
 * `text.failed`. Names that start with "json-" belong to the writer. */
typedef struct grammar_writer {
    buffer text;
    buffer relaxed; /* keywords that relaxed schemas lost, separated by ", " */
    unsigned rule_count;
} grammar_writer;

void grammar_writer_free(grammar_writer *writer);

/* Appends `text` as a quoted GBNF literal. */
void grammar_write_literal(buffer *out, slice text);

/* Zeroed is strict, plain JSON. */
typedef struct schema_options {
    /* What cannot be enforced is dropped and noted in `relaxed`, so only memory can run out.
     * Otherwise it is an error that names the keyword. */
    bool relaxed;
    const json *document; /* what "$ref" points into, if that is not the schema itself */
} schema_options;

/* Defines the rule `name`: one value that conforms to `schema` (NULL for any value), with no white
 * space around it. Properties come in the schema's order, or if `relaxed` in any order. */
stoker_status grammar_write_schema(grammar_writer *writer, const char *name, const json *schema,
                                   const schema_options *options, stoker_error *error);

/* ---- Matching ---- */

/* Once compiled it is only read, by any thread. */
typedef struct grammar grammar;

/* The start rule is "root". Messages give the line. */
stoker_status grammar_compile(slice gbnf, grammar **compiled, stoker_error *error);
void grammar_free(grammar *compiled);

/* A vocabulary as a trie. Build it once for a model, when the first grammar is needed: it takes
 * some tens of milliseconds. Then it is only read, by any thread. `vocabulary` must outlive it. */
typedef struct token_trie token_trie;

stoker_status token_trie_create(const tokenizer *vocabulary, token_trie **created,
                                stoker_error *error);
void token_trie_free(token_trie *trie);

/* A position in a grammar, used by one thread at a time. A token matches by its bytes, except that
 * a control or end token matches only what the grammar spells in literals, and that an end token
 * is also allowed wherever the text may end. */
typedef struct grammar_matcher grammar_matcher;

/* Both arguments outlive it. `trie` may be NULL if only bytes are matched. */
stoker_status grammar_matcher_create(const grammar *compiled, const token_trie *trie,
                                     grammar_matcher **created, stoker_error *error);
void grammar_matcher_free(grammar_matcher *self);
/* Goes back to the start. */
void grammar_matcher_reset(grammar_matcher *self);

/* For trying bytes and going back. A position is valid as long as its matcher. */
typedef uint32_t grammar_position;
grammar_position grammar_tell(const grammar_matcher *self);
void grammar_seek(grammar_matcher *self, grammar_position position);

/* Costs about one table look-up for each byte of the token. */
bool grammar_allows(grammar_matcher *self, int32_t token);
/* Sets bit `t % 64` of word `t / 64` for each token of the vocabulary that grammar_allows. */
void grammar_mask(grammar_matcher *self, uint64_t *allowed);

/* These return false, and do not move, if the grammar refuses. */
bool grammar_accept(grammar_matcher *self, int32_t token);
bool grammar_accept_bytes(grammar_matcher *self, slice bytes);

/* Whether the text so far is whole, and whether it is whole and nothing can follow. */
bool grammar_can_end(const grammar_matcher *self);
bool grammar_must_end(const grammar_matcher *self);

/* A matcher that runs out of memory, or meets more ambiguity than it may hold, refuses everything
 * but end tokens from then on. Ask here before calling the reply whole. */
stoker_status grammar_matcher_status(const grammar_matcher *self, stoker_error *error);
