/* Text to tokens: cut out the added tokens, normalize, split into words, merge each word. */
#include "text/vocabulary.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

#define NO_MERGE UINT32_MAX

enum { MAX_TEXT_SIZE = 1 << 30 };

/* A part of a word, stored at the index of its first byte. */
typedef struct symbol {
    uint32_t previous, next;
    uint32_t rank; /* of merging with the next */
} symbol;

typedef struct encoder {
    const tokenizer *vocabulary;
    token_list *out;
    ARRAY(symbol) symbols;
    ARRAY(uint64_t) heap; /* rank, then position: the leftmost of the best merges comes first */
    buffer composed, spaced;
    bool failed;
} encoder;

static void emit(encoder *self, int32_t token) {
    token_list *out = self->out;
    if (out->count < out->capacity || ARRAY_RESERVE(out, out->count + 1))
        out->items[out->count++] = token;
    else
        self->failed = true;
}

static void heap_push(encoder *self, uint64_t key) {
    uint64_t *heap = self->heap.items;
    size_t at = self->heap.count++;
    for (; at > 0 && heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = key;
}

static uint64_t heap_pop(encoder *self) {
    uint64_t *heap = self->heap.items;
    const size_t count = --self->heap.count;
    const uint64_t top = heap[0], key = heap[count];
    size_t at = 0;
    for (size_t child = 1; child < count; child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= key)
            break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = key;
    return top;
}

static uint32_t merge_rank(const tokenizer *vocabulary, slice joined, size_t left_size) {
    const int32_t token = joined.size <= vocabulary->longest ? word_find(vocabulary, joined) : -1;
    if (token < 0)
        return NO_MERGE;
    if (!vocabulary->merges)
        return vocabulary->score_ranks[token];
    uint32_t link = vocabulary->tokens[token].first_merge;
    while (link && vocabulary->merges[link - 1].left_size != left_size)
        link = vocabulary->merges[link - 1].next;
    return link ? link - 1 : NO_MERGE;
}

static void offer_merge(encoder *self, slice word, uint32_t at) {
    symbol *left = &self->symbols.items[at];
    left->rank = NO_MERGE;
    if (left->next == word.size)
        return;
    const slice joined = slice_range(word, at, self->symbols.items[left->next].next);
    left->rank = merge_rank(self->vocabulary, joined, left->next - at);
    if (left->rank != NO_MERGE)
        heap_push(self, (uint64_t)left->rank << 32 | at);
}

/* A byte that a vocabulary cannot spell at all is left out, as its own tokenizer does. */
static void emit_symbol(encoder *self, slice text) {
    const tokenizer *vocabulary = self->vocabulary;
    const int32_t token = word_find(vocabulary, text);
    if (token >= 0) {
        emit(self, token);
        return;
    }
    for (size_t i = 0; i < text.size; i++) {
        const int32_t byte = vocabulary->byte_tokens[(uint8_t)text.data[i]];
        if (byte >= 0)
            emit(self, byte);
        else if (i == 0 && !vocabulary->splitter && vocabulary->unknown >= 0)
            emit(self, vocabulary->unknown);
    }
}

static void merge_word(encoder *self, slice word) {
    /* Each merge takes one candidate from the heap and adds at most two. */
    if (!ARRAY_RESERVE(&self->symbols, word.size + 1) ||
        !ARRAY_RESERVE(&self->heap, 2 * word.size)) {
        self->failed = true;
        return;
    }
    symbol *symbols = self->symbols.items;
    for (uint32_t at = 0, previous = 0; at < word.size; previous = at, at = symbols[at].next) {
        int32_t codepoint;
        const size_t size = self->vocabulary->splitter
                                ? 1
                                : utf8_decode(slice_range(word, at, word.size), &codepoint);
        symbols[at] = (symbol){previous, at + (uint32_t)size, NO_MERGE};
    }
    for (uint32_t at = 0; at < word.size; at = symbols[at].next)
        offer_merge(self, word, at);

    while (self->heap.count > 0) {
        const uint64_t key = heap_pop(self);
        const uint32_t at = (uint32_t)key;
        symbol *left = &symbols[at];
        if (left->rank != key >> 32)
            continue;
        symbols[left->next].rank = NO_MERGE;
        left->next = symbols[left->next].next;
        symbols[left->next].previous = at;
        offer_merge(self, word, at);
        if (at > 0)
            offer_merge(self, word, left->previous);
    }
    for (uint32_t at = 0; at < word.size; at = symbols[at].next)
        emit_symbol(self, slice_range(word, at, symbols[at].next));
}

static int32_t first_packed(uint64_t packed) {
    return (int32_t)(packed & ((1 << PACKED_TOKEN_BITS) - 1)) - 1;
}

static bool spells(const tokenizer *vocabulary, uint64_t packed, slice word) {
    size_t at = 0;
    for (; packed; packed >>= PACKED_TOKEN_BITS) {
        const slice piece = token_text(vocabulary, first_packed(packed));
        if (piece.size > word.size - at)
            return false;
        for (size_t i = 0; i < piece.size; i++)
            if (piece.data[i] != word.data[at++])
                return false;
    }
    return at == word.size;
}

static void encode_word(void *user, slice word) {
    encoder *self = user;
    const tokenizer *vocabulary = self->vocabulary;
    const uint64_t hash = word_hash(vocabulary, word);
    _Atomic uint64_t *known = vocabulary->known_words[hash % KNOWN_WORD_PAIRS];
    for (int way = 0; way < 2; way++) {
        uint64_t packed = atomic_load_explicit(&known[way], memory_order_relaxed);
        if (spells(vocabulary, packed, word)) {
            for (; packed; packed >>= PACKED_TOKEN_BITS)
                emit(self, first_packed(packed));
            return;
        }
    }
    const size_t first = self->out->count;
    const int32_t whole = vocabulary->whole_words ? word_find(vocabulary, word) : -1;
    if (whole >= 0)
        emit(self, whole);
    else
        merge_word(self, word);

    if (self->out->count - first > 64 / PACKED_TOKEN_BITS)
        return;
    uint64_t packed = 0;
    for (size_t i = self->out->count; i-- > first;)
        packed = packed << PACKED_TOKEN_BITS | (uint64_t)(self->out->items[i] + 1);
    if (spells(vocabulary, packed, word))
        atomic_store_explicit(&known[1],
                              atomic_exchange_explicit(&known[0], packed, memory_order_relaxed),
                              memory_order_relaxed);
}

static bool needs_space(const tokenizer *vocabulary, slice text, bool is_first) {
    if (!vocabulary->adds_space || vocabulary->space_rule == SPACE_BEFORE_EACH)
        return vocabulary->adds_space;
    return text.data[0] != ' ' && !slice_starts_with(text, SPACE_MARK) &&
           (is_first || vocabulary->space_rule == SPACE_BEFORE_EACH_WITHOUT);
}

/* SentencePiece has no words. But no merge crosses between two bytes that no token holds side by
 * side, so cutting there changes nothing, and gives short pieces that repeat. */
static void encode_characters(encoder *self, slice text, bool is_first) {
    buffer *spaced = &self->spaced;
    buffer_truncate(spaced, 0);
    char *bytes = buffer_extend(spaced, text.size + 1);
    if (!bytes) {
        self->failed = true;
        return;
    }
    size_t size = 0, begin = 0;
    if (needs_space(self->vocabulary, text, is_first))
        bytes[size++] = ' ';
    size += unmark_spaces(bytes + size, text);
    for (size_t i = 1; i <= size; i++) {
        const uint8_t before = bytes[i - 1], after = i < size ? bytes[i] : 0;
        if (i == size || ((after & 0xc0) != 0x80 && !self->vocabulary->adjacent[before][after])) {
            encode_word(self, (slice){bytes + begin, i - begin});
            begin = i;
        }
    }
}

/* NFC. An ASCII character never joins what precedes it, so only the rest needs the library. */
static void compose(buffer *out, slice text) {
    size_t done = 0;
    for (size_t at = 0; at < text.size;) {
        size_t end = at;
        int32_t codepoint = 0;
        while (end < text.size && (uint8_t)text.data[end] >= 0x80) {
            const size_t size = utf8_decode(slice_range(text, end, text.size), &codepoint);
            if (codepoint < 0)
                break;
            end += size;
        }
        if (end == at) {
            at++;
            continue;
        }
        const size_t begin = at > done && (uint8_t)text.data[at - 1] < 0x80 ? at - 1 : at;
        /* Putting marks in order takes quadratic time, so a huge run goes in parts. */
        if (end - at > 1024)
            for (end = at + 1024; (text.data[end] & 0xc0) == 0x80;)
                end--;
        uint8_t *composed = NULL;
        const utf8proc_ssize_t size =
            utf8proc_map((const uint8_t *)text.data + begin, (utf8proc_ssize_t)(end - begin),
                         &composed, UTF8PROC_STABLE | UTF8PROC_COMPOSE);
        out->failed |= size < 0;
        buffer_append_slice(out, slice_range(text, done, begin));
        buffer_append(out, composed, MAX(size, 0));
        free(composed);
        done = at = end;
    }
    buffer_append_slice(out, slice_range(text, done, text.size));
}

static stoker_status encode_plain(encoder *self, slice text, bool is_first, stoker_error *error) {
    if (text.size == 0)
        return STOKER_OK;
    if (self->vocabulary->composes) {
        buffer_truncate(&self->composed, 0);
        compose(&self->composed, text);
        if (self->composed.failed)
            return FAIL_MEMORY(error);
        text = buffer_slice(&self->composed);
    }
    if (self->vocabulary->splitter)
        return splitter_run(self->vocabulary->splitter, text, encode_word, self, error);
    encode_characters(self, text, is_first);
    return STOKER_OK;
}

static stoker_status encode_text(encoder *self, slice text, bool controls,
                                 const text_range *untrusted, size_t untrusted_count,
                                 stoker_error *error) {
    const tokenizer *vocabulary = self->vocabulary;
    size_t done = 0, range = 0;
    for (size_t at = 0; at < text.size;) {
        const uint32_t *bucket = &vocabulary->added_by_first_byte[(uint8_t)text.data[at]];
        if (bucket[0] == bucket[1]) {
            at++;
            continue;
        }
        while (range < untrusted_count &&
               (untrusted[range].end <= at || untrusted[range].end == untrusted[range].begin))
            range++;
        const size_t trusted_end =
            range < untrusted_count ? MAX(untrusted[range].begin, at) : text.size;
        const added_token *added = added_token_match(vocabulary, slice_range(text, at, text.size),
                                                     trusted_end - at, controls);
        if (!added) {
            at++;
            continue;
        }
        const token_entry *token = &vocabulary->tokens[added->token];
        size_t end = at;
        while (token->strips_before && end > done && isspace((uint8_t)text.data[end - 1]))
            end--;
        TRY(encode_plain(self, slice_range(text, done, end), done == 0, error));
        emit(self, added->token);
        at += added->text.size;
        while (token->strips_after && at < text.size && isspace((uint8_t)text.data[at]))
            at++;
        done = at;
    }
    return encode_plain(self, slice_range(text, done, text.size), done == 0, error);
}

stoker_status tokenizer_encode(const tokenizer *self, slice text, unsigned flags,
                               const text_range *untrusted, size_t untrusted_count,
                               token_list *tokens, stoker_error *error) {
    if (text.size > MAX_TEXT_SIZE)
        return FAIL(error, STOKER_INVALID, "the text has %zu bytes, and the limit is %d", text.size,
                    MAX_TEXT_SIZE);
    encoder state = {self, tokens};
    const size_t first = tokens->count;
    const bool adds_bos = (flags & STOKER_ADD_SPECIAL) && self->info.adds_bos;
    if (adds_bos)
        emit(&state, self->info.bos);
    stoker_status status =
        encode_text(&state, text, flags & STOKER_PARSE_SPECIAL, untrusted, untrusted_count, error);
    if (adds_bos && tokens->count > first + 1 && tokens->items[first + 1] == self->info.bos) {
        tokens->count--;
        memmove(tokens->items + first, tokens->items + first + 1,
                (tokens->count - first) * sizeof(*tokens->items));
    }
    if ((flags & STOKER_ADD_SPECIAL) && self->info.adds_eos)
        emit(&state, self->info.eos);

    if (status == STOKER_OK && state.failed)
        status = FAIL_MEMORY(error);
    if (status != STOKER_OK)
        tokens->count = first;
    free(state.symbols.items);
    free(state.heap.items);
    buffer_free(&state.composed);
    buffer_free(&state.spaced);
    return status;
}
