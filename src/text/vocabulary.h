/* The inside of a tokenizer, shared by the files that load it and encode with it. */
#pragma once

#include "text/splits.h"
#include "text/tokenizer.h"

#include <stdatomic.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* SentencePiece's spelling of a space. */
#define SPACE_MARK SLICE("\u2581")

#define KEY(name) "tokenizer.ggml." name
/* Keys of our own, for what a tokenizer.json says and GGUF's keys cannot. */
#define KEY_WHOLE_WORDS "tokenizer.stoker.whole_words"
#define KEY_END_TOKENS "tokenizer.stoker.end_token_ids"
#define KEY_STRIPS_BEFORE "tokenizer.stoker.strips_before_token_ids"
#define KEY_STRIPS_AFTER "tokenizer.stoker.strips_after_token_ids"
#define KEY_SPACE_RULE "tokenizer.stoker.space_rule"

/* Which stretches of text between added tokens SentencePiece puts a space in front of. */
typedef enum space_rule {
    SPACE_BEFORE_EACH,
    SPACE_BEFORE_EACH_WITHOUT, /* unless it starts with one */
    SPACE_BEFORE_TEXT_WITHOUT, /* likewise, and only at the very start */
} space_rule;

enum {
    PACKED_TOKEN_BITS = 21,
    MAX_TOKENS = (1 << PACKED_TOKEN_BITS) - 1,
    KNOWN_WORD_PAIRS = 1 << 15,
};

/* The numbers are those of tokenizer.ggml.token_type. */
typedef enum token_type {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED,
    TOKEN_BYTE,
} token_type;

typedef struct token_entry {
    uint32_t offset, size; /* in `text` */
    uint32_t first_merge;  /* 1 + the rank of a merge that gives this token, or 0 */
    uint8_t type;
    bool is_marker, is_end;
    bool strips_before, strips_after; /* white space beside it is dropped */
    bool is_indexed;                  /* a normal token, and the first with its text */
} token_entry;

/* Merges are indexed by rank, and chained by the token that they give. */
typedef struct merge_entry {
    uint32_t left_size, next;
} merge_entry;

typedef struct word_slot {
    uint32_t check; /* the top of the hash, never 0 in a used slot */
    int32_t token;
} word_slot;

/* A token that is cut out of the text before the rest is split and merged. */
typedef struct added_token {
    slice text;
    int32_t token;
} added_token;

struct tokenizer {
    arena memory;
    tokenizer_info info;
    char *text;
    token_entry *tokens;
    size_t longest; /* of the normal tokens */

    word_slot *words; /* the normal tokens, by text */
    size_t word_mask;
    uint64_t seed;

    /* Recent words of up to three tokens, by hash, since each request repeats a conversation. An
     * entry is just the tokens, plus 1: they spell their own key, so threads need no lock. */
    _Atomic uint64_t (*known_words)[2];

    merge_entry *merges;   /* NULL if `score_ranks` orders the merges */
    uint32_t *score_ranks; /* by token */
    int32_t byte_tokens[256], unknown;

    added_token *added; /* sorted by text */
    size_t added_count;
    uint32_t added_by_first_byte[257];

    splitter *splitter; /* NULL if merging starts from characters rather than bytes */
    /* Without a splitter: whether any token has the second byte right after the first. */
    bool (*adjacent)[256];

    bool whole_words, adds_space, composes;
    space_rule space_rule; /* if `adds_space` */
};

static inline slice token_text(const tokenizer *self, int32_t token) {
    return (slice){self->text + self->tokens[token].offset, self->tokens[token].size};
}

static inline uint64_t word_hash(const tokenizer *self, slice word) {
    return XXH3_64bits_withSeed(word.data, word.size, self->seed);
}

static inline uint32_t word_check(uint64_t hash) {
    return (uint32_t)(hash >> 32) | 1;
}

/* The slot that holds `word`, or the free one where it would go. */
static inline word_slot *word_find_slot(const tokenizer *self, slice word, uint64_t hash) {
    for (size_t i = hash;; i++) {
        word_slot *slot = &self->words[i & self->word_mask];
        if (!slot->check ||
            (slot->check == word_check(hash) && slice_equal(token_text(self, slot->token), word)))
            return slot;
    }
}

/* A normal token, or -1. Merging can therefore never give a control token or a marker. */
static inline int32_t word_find(const tokenizer *self, slice word) {
    const word_slot *slot = word_find_slot(self, word, word_hash(self, word));
    return slot->check ? slot->token : -1;
}

/* The longest added token that `text` starts with, or NULL. Markers count only if they have at
 * most `trusted` bytes, and control tokens only with `controls`. */
const added_token *added_token_match(const tokenizer *self, slice text, size_t trusted,
                                     bool controls);

/* Orders added_token structures by text, for qsort. */
int compare_token_texts(const void *left, const void *right);

/* Writes `text` with spaces for its space marks, and returns the new size. */
size_t unmark_spaces(char *out, slice text);

/* The byte that a token such as <0x0A> stands for, or -1. */
int byte_token_value(slice spelling);
