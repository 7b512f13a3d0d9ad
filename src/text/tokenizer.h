/* Text to tokens and back. Any thread may use a tokenizer. */
#pragma once

#include "format/model_file.h"

enum { TOKEN_MAX_SIZE = 4096 };

typedef struct tokenizer tokenizer;
typedef ARRAY(int32_t) token_list;

/* Bytes `begin` up to `end` of a text. */
typedef struct text_range {
    size_t begin, end;
} text_range;

typedef struct tokenizer_info {
    int32_t size;
    int32_t bos, eos;                           /* -1 where the model has none */
    int32_t fim_prefix, fim_suffix, fim_middle; /* likewise */
    bool adds_bos, adds_eos;
    const int32_t *end_tokens; /* each of them ends a turn */
    size_t end_token_count;
} tokenizer_info;

/* From the `tokenizer.ggml.*` keys. `file` must outlive it. */
stoker_status tokenizer_create(const model_file *file, tokenizer **created, stoker_error *error);
void tokenizer_free(tokenizer *self);
const tokenizer_info *tokenizer_get_info(const tokenizer *self);

/* Appends to `tokens`. `flags` are STOKER_ADD_SPECIAL, which never doubles a BOS that the text
 * spells, and STOKER_PARSE_SPECIAL. No control token, and no user-defined marker such as
 * <tool_call>, is formed from bytes that touch one of the sorted `untrusted` ranges; apart from
 * that, ranges do not change the result. */
stoker_status tokenizer_encode(const tokenizer *self, slice text, unsigned flags,
                               const text_range *untrusted, size_t untrusted_count,
                               token_list *tokens, stoker_error *error);

/* The inverse, with control tokens spelled out, less the space that the tokenizer put in front. */
void tokenizer_decode(const tokenizer *self, const int32_t *tokens, size_t count, buffer *text);

/* The bytes that a token stands for, or a control token's spelling. Absent if out of range. */
slice tokenizer_piece(const tokenizer *self, int32_t token);
/* The first token whose piece is exactly `piece`, a special one before others, or -1. */
int32_t tokenizer_find(const tokenizer *self, slice piece);
bool tokenizer_is_control(const tokenizer *self, int32_t token);
bool tokenizer_is_end(const tokenizer *self, int32_t token);

/* Sets the `tokenizer.*` keys, chat template included, from a Hugging Face folder's tokenizer.json
 * and its companions. Pads the vocabulary to `vocabulary` tokens, unless that is 0. */
stoker_status tokenizer_import(const char *folder, int64_t vocabulary, model_file *file,
                               stoker_error *error);
