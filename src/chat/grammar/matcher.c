/* Follows bytes and tokens through a grammar, and finds all the tokens that may come next. */
#include "chat/grammar/states.h"

#include <stdlib.h>

/* The nodes lie in depth-first order, so that a mask is one pass over an array. */
typedef struct trie_node {
    uint32_t after; /* the first node that is not below this one */
    int32_t token;  /* that ends here, or -1 */
    uint16_t depth; /* of the parent */
    uint8_t byte;
} trie_node;

struct token_trie {
    const tokenizer *vocabulary;
    ARRAY(trie_node) nodes;
    token_list special; /* control and end tokens, which are not in the trie */
};

struct grammar_matcher {
    state_space states;
    const token_trie *trie;
    uint32_t start, state;
};

typedef struct sorted_token {
    uint64_t head; /* the first bytes, which settle most comparisons */
    slice piece;
    int32_t token;
} sorted_token;

static bool is_special(const tokenizer *vocabulary, int32_t token) {
    return tokenizer_is_control(vocabulary, token) || tokenizer_is_end(vocabulary, token);
}

static int compare_tokens(const void *left, const void *right) {
    const sorted_token *a = left, *b = right;
    return a->head != b->head ? (a->head > b->head) - (a->head < b->head)
                              : slice_compare(a->piece, b->piece);
}

/* A second token with the same bytes gets a last node of its own, beside that of the first. */
static bool add_tokens(token_trie *trie, const sorted_token *tokens, size_t count) {
    uint32_t path[TOKEN_MAX_SIZE];
    slice previous = SLICE("");
    for (size_t i = 0; i <= count; i++) {
        const slice piece = i < count ? tokens[i].piece : SLICE("");
        size_t shared = 0;
        while (shared < previous.size && shared + 1 < piece.size &&
               previous.data[shared] == piece.data[shared])
            shared++;
        for (size_t depth = shared; depth < previous.size; depth++)
            trie->nodes.items[path[depth]].after = (uint32_t)trie->nodes.count;
        for (size_t depth = shared; depth < piece.size; depth++) {
            path[depth] = (uint32_t)trie->nodes.count;
            const int32_t token = depth + 1 == piece.size ? tokens[i].token : -1;
            if (!ARRAY_PUSH(&trie->nodes,
                            (trie_node){0, token, (uint16_t)depth, (uint8_t)piece.data[depth]}))
                return false;
        }
        previous = piece;
    }
    return true;
}

stoker_status token_trie_create(const tokenizer *vocabulary, token_trie **created,
                                stoker_error *error) {
    const int32_t size = tokenizer_get_info(vocabulary)->size;
    token_trie *trie = calloc(1, sizeof(*trie));
    sorted_token *tokens = calloc(size, sizeof(*tokens));
    bool built = trie && tokens;
    size_t count = 0;
    for (int32_t token = 0; built && token < size; token++) {
        sorted_token entry = {0, tokenizer_piece(vocabulary, token), token};
        for (size_t i = 0; i < sizeof(entry.head); i++)
            entry.head =
                entry.head << 8 | (i < entry.piece.size ? (uint8_t)entry.piece.data[i] : 0);
        if (is_special(vocabulary, token))
            built = ARRAY_PUSH(&trie->special, token);
        else if (entry.piece.size > 0)
            tokens[count++] = entry;
    }
    if (built) {
        qsort(tokens, count, sizeof(*tokens), compare_tokens);
        built = add_tokens(trie, tokens, count);
    }
    free(tokens);
    if (!built) {
        token_trie_free(trie);
        return FAIL_MEMORY(error);
    }
    trie->vocabulary = vocabulary;
    *created = trie;
    return STOKER_OK;
}

void token_trie_free(token_trie *trie) {
    if (!trie)
        return;
    free(trie->nodes.items);
    free(trie->special.items);
    free(trie);
}

stoker_status grammar_matcher_create(const grammar *compiled, const token_trie *trie,
                                     grammar_matcher **created, stoker_error *error) {
    grammar_matcher *self = calloc(1, sizeof(*self));
    if (!self)
        return FAIL_MEMORY(error);
    self->trie = trie;
    self->start = self->state = states_start(&self->states, compiled);
    const stoker_status status = grammar_matcher_status(self, error);
    if (status == STOKER_OK)
        *created = self;
    else
        grammar_matcher_free(self);
    return status;
}

void grammar_matcher_free(grammar_matcher *self) {
    if (self)
        states_free(&self->states);
    free(self);
}

stoker_status grammar_matcher_status(const grammar_matcher *self, stoker_error *error) {
    if (self->states.status == STOKER_INVALID)
        return FAIL(error, STOKER_INVALID, "the grammar is too ambiguous to follow");
    return self->states.status == STOKER_OK ? STOKER_OK : FAIL_MEMORY(error);
}

void grammar_matcher_reset(grammar_matcher *self) {
    self->state = self->start;
}

grammar_position grammar_tell(const grammar_matcher *self) {
    return self->state;
}

void grammar_seek(grammar_matcher *self, grammar_position position) {
    self->state = position;
}

static bool has_failed(const grammar_matcher *self) {
    return self->states.status != STOKER_OK;
}

bool grammar_can_end(const grammar_matcher *self) {
    return states_can_end(&self->states, self->state);
}

bool grammar_must_end(const grammar_matcher *self) {
    return grammar_can_end(self) && self->states.sets.items[self->state].count == 1;
}

static uint32_t after_bytes(grammar_matcher *self, slice bytes) {
    uint32_t state = self->state;
    for (size_t i = 0; i < bytes.size && state != STATE_DEAD; i++)
        state = states_step(&self->states, state, (uint8_t)bytes.data[i]);
    return has_failed(self) ? STATE_DEAD : state;
}

static uint32_t after_special(grammar_matcher *self, int32_t token) {
    const slice piece = tokenizer_piece(self->trie->vocabulary, token);
    const bool is_end = tokenizer_is_end(self->trie->vocabulary, token);
    uint32_t state = piece.size > 0 ? self->state : STATE_DEAD;
    for (size_t i = 0; i < piece.size && state != STATE_DEAD; i++) {
        const uint8_t byte = (uint8_t)piece.data[i];
        state = i == 0 && states_step(&self->states, state, byte) == STATE_DEAD
                    ? STATE_DEAD
                    : states_compute_step(&self->states, state, byte, true);
    }
    if (!is_end || states_can_end(&self->states, state))
        return state;
    return grammar_can_end(self) || has_failed(self) ? self->state : STATE_DEAD;
}

static uint32_t after_token(grammar_matcher *self, int32_t token) {
    states_renew_work(&self->states);
    if (is_special(self->trie->vocabulary, token))
        return after_special(self, token);
    const slice piece = tokenizer_piece(self->trie->vocabulary, token);
    return piece.size > 0 ? after_bytes(self, piece) : STATE_DEAD;
}

static bool move_to(grammar_matcher *self, uint32_t state) {
    if (state != STATE_DEAD)
        self->state = state;
    return state != STATE_DEAD;
}

bool grammar_allows(grammar_matcher *self, int32_t token) {
    return after_token(self, token) != STATE_DEAD;
}

bool grammar_accept(grammar_matcher *self, int32_t token) {
    return move_to(self, after_token(self, token));
}

bool grammar_accept_bytes(grammar_matcher *self, slice bytes) {
    /* A long text gets the work of as many tokens. */
    enum { PART_SIZE = 256 };
    const uint32_t before = self->state;
    for (size_t done = 0; done < bytes.size; done += PART_SIZE) {
        states_renew_work(&self->states);
        const slice part = slice_range(bytes, done, MIN(done + PART_SIZE, bytes.size));
        if (!move_to(self, after_bytes(self, part))) {
            self->state = before;
            return false;
        }
    }
    return true;
}

static void set_bit(uint64_t *bits, uint32_t index) {
    bits[index / 64] |= (uint64_t)1 << index % 64;
}

static void mask_special(grammar_matcher *self, uint64_t *allowed) {
    const token_list *special = &self->trie->special;
    for (size_t i = 0; i < special->count; i++)
        if (after_special(self, special->items[i]) != STATE_DEAD)
            set_bit(allowed, special->items[i]);
}

void grammar_mask(grammar_matcher *self, uint64_t *allowed) {
    const trie_node *nodes = self->trie->nodes.items;
    const size_t count = self->trie->nodes.count;
    uint32_t path[TOKEN_MAX_SIZE + 1];
    path[0] = self->state;
    states_renew_work(&self->states);
    for (size_t i = 0; i < count;) {
        const trie_node node = nodes[i];
        const uint32_t state = states_step(&self->states, path[node.depth], node.byte);
        if (state == STATE_DEAD) {
            i = node.after;
            continue;
        }
        path[node.depth + 1] = state;
        if (node.token >= 0)
            set_bit(allowed, node.token);
        i++;
    }
    mask_special(self, allowed);
    if (has_failed(self)) {
        const size_t size = tokenizer_get_info(self->trie->vocabulary)->size;
        memset(allowed, 0, DIV_UP(size, 64) * sizeof(*allowed));
        mask_special(self, allowed);
    }
}
