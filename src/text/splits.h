/* Pre-tokenizers: how byte-level BPE cuts a text into words before it merges. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

enum { SPLIT_MAX_PATTERNS = 6 };

/* Each pattern cuts further what the ones before it left: matches and gaps both go on. */
typedef struct split_rule {
    const char *name; /* the value of tokenizer.ggml.pre */
    const char *patterns[SPLIT_MAX_PATTERNS];
    bool whole_words; /* a word that is in the vocabulary skips the merges */
    bool adds_bos;    /* where the file does not say */
} split_rule;

/* What tokenizer.json means by a ByteLevel step with `use_regex`. */
extern const char split_gpt2_pattern[];

/* NULL if the name is unknown. */
const split_rule *split_rule_find(const char *name);

/* The known rule that cuts text the way `wanted` does, however its patterns are spelled. */
stoker_status split_rule_identify(const split_rule *wanted, const split_rule **found,
                                  stoker_error *error);

typedef struct splitter splitter;
typedef void word_visitor(void *user, slice word);

stoker_status splitter_create(const split_rule *rule, splitter **created, stoker_error *error);
void splitter_free(splitter *self);

/* Any thread may call. A byte that is not UTF-8 is a word of its own. */
stoker_status splitter_run(const splitter *self, slice text, word_visitor *visit, void *user,
                           stoker_error *error);
