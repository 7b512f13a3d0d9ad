/* Loads a vocabulary from a file's keys, and answers questions about its tokens. */
#include "text/vocabulary.h"

#include "base/thread.h"

#include <ctype.h>
#include <stdlib.h>

/* Files name one end token at most, and often not the one that ends a turn. */
static const char *const end_spellings[] = {
    "<|im_end|>", "<|eot_id|>",   "<|eom_id|>",       "<|end_of_text|>",       "<|endoftext|>",
    "<|end|>",    "<|return|>",   "<|call|>",         "<end_of_turn>",         "<turn|>",
    "<eos>",      "<|role_end|>", "<|tool_response>", "<｜end▁of▁sentence｜>",
};

static const char *const fim_spellings[][3] = {
    {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"},
    {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"},
    {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"},
    {"<|fim_pre|>", "<|fim_suf|>", "<|fim_mid|>"},
    {" <PRE>", " <SUF>", " <MID>"},
};

size_t unmark_spaces(char *out, slice text) {
    size_t size = 0;
    for (size_t i = 0; i < text.size; i++) {
        const bool marked = slice_starts_with(slice_range(text, i, text.size), SPACE_MARK);
        out[size++] = marked ? ' ' : text.data[i];
        i += marked ? SPACE_MARK.size - 1 : 0;
    }
    return size;
}

/* Byte-level vocabularies spell the 68 bytes that do not print as U+0100 onwards. */
static size_t unspell_bytes(char *out, slice text) {
    const uint8_t *in = (const uint8_t *)text.data;
    size_t size = 0;
    for (size_t i = 0; i < text.size; i++) {
        unsigned value = in[i];
        if (value >= 0xc2 && value <= 0xc5 && i + 1 < text.size) {
            value = (value & 0x1f) << 6 | (in[++i] & 0x3f);
            if (value >= 0x100)
                value = value <= 0x120 ? value - 0x100 : value == 0x143 ? 0xad : value - 0xa2;
        }
        out[size++] = (char)value;
    }
    return size;
}

static size_t unspell(const tokenizer *self, char *out, slice text) {
    return self->splitter ? unspell_bytes(out, text) : unmark_spaces(out, text);
}

int byte_token_value(slice spelling) {
    if (spelling.size != 6 || !slice_starts_with(spelling, SLICE("<0x")) ||
        spelling.data[5] != '>' || !isxdigit((uint8_t)spelling.data[3]) ||
        !isxdigit((uint8_t)spelling.data[4]))
        return -1;
    return (int)strtol(spelling.data + 3, NULL, 16);
}

static bool is_listed(slice text, const char *const *list, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (slice_is(text, list[i]))
            return true;
    return false;
}

/* A user-defined token is either structure, like <tool_call>, or ordinary text that got a token of
 * its own: runs of white space, letters, and in Gemma's vocabulary the common HTML tags. */
static bool looks_like_marker(slice text) {
    static const char *const html[] = {
        "a",      "b",   "bbox",  "blockquote", "body",  "caption", "code", "div",  "em",
        "footer", "h1",  "h2",    "h3",         "h4",    "h5",      "h6",   "html", "i",
        "iframe", "img", "li",    "s",          "span",  "strong",  "sub",  "sup",  "table",
        "tbody",  "td",  "tfoot", "th",         "thead", "tr",      "u",    "ul",
    };
    if (text.size > 2 && text.data[0] == '<' && text.data[text.size - 1] == '>') {
        const size_t begin = text.data[1] == '/' ? 2 : 1;
        return !is_listed(slice_range(text, begin, text.size - 1), html, COUNT_OF(html));
    }
    for (size_t i = 0; text.size > 1 && i < text.size; i++)
        if (ispunct((uint8_t)text.data[i]))
            return true;
    return slice_find(text, SLICE("｜")) != NOT_FOUND;
}

static stoker_status find_strings(const model_file *file, const char *key, const meta_entry **entry,
                                  stoker_error *error) {
    *entry = meta_find(file, key);
    if (!*entry || (*entry)->type != META_STRING || !(*entry)->is_array)
        return FAIL(error, STOKER_INVALID, "%s is missing or not a list of strings", key);
    if ((*entry)->count > MAX_TOKENS)
        return FAIL(error, STOKER_INVALID, "%s has more than %d entries", key, MAX_TOKENS);
    return STOKER_OK;
}

static bool has_architecture(const model_file *file, const char *name) {
    return strcmp(meta_string(file, "general.architecture", ""), name) == 0;
}

static stoker_status choose_model(tokenizer *self, const model_file *file, bool *has_merges,
                                  stoker_error *error) {
    const char *model = meta_string(file, KEY("model"), NULL);
    if (!model)
        return FAIL(error, STOKER_INVALID, "there is no tokenizer: " KEY("model") " is missing");
    const bool sentencepiece = strcmp(model, "llama") == 0;
    bool adds_bos = true;
    if (strcmp(model, "gpt2") == 0) {
        const char *name = meta_string(file, KEY("pre"), NULL);
        if (!name)
            return FAIL(error, STOKER_INVALID,
                        KEY("pre") " is missing, so the pre-tokenizer is unknown; convert the "
                                   "model again with a newer converter");
        const split_rule *rule = split_rule_find(name);
        if (!rule)
            return FAIL(error, STOKER_UNSUPPORTED, "unknown pre-tokenizer '%s'", name);
        TRY(splitter_create(rule, &self->splitter, error));
        self->whole_words = meta_integer(file, KEY_WHOLE_WORDS, rule->whole_words);
        adds_bos = rule->adds_bos;
    } else if (!sentencepiece && strcmp(model, "gemma4") != 0) {
        return FAIL(error, STOKER_UNSUPPORTED, "unknown tokenizer '%s'", model);
    }
    if (meta_integer(file, KEY("normalizer.lowercase"), false) ||
        meta_integer(file, KEY("normalizer.strip_accents"), false))
        return FAIL(error, STOKER_UNSUPPORTED,
                    "tokenizers that fold case or accents are not supported");

    *has_merges = !sentencepiece;
    self->adds_space = sentencepiece && meta_integer(file, KEY("add_space_prefix"), true);
    self->composes = meta_integer(file, KEY("normalizer.nfc"), false);
    self->space_rule = (space_rule)CLAMP(meta_integer(file, KEY_SPACE_RULE, SPACE_BEFORE_EACH),
                                         SPACE_BEFORE_EACH, SPACE_BEFORE_TEXT_WITHOUT);
    /* Early Gemma 4 files deny the BOS that the model needs. */
    self->info.adds_bos =
        has_architecture(file, "gemma4") || meta_integer(file, KEY("add_bos_token"), adds_bos);
    self->info.adds_eos = meta_integer(file, KEY("add_eos_token"), false);
    return STOKER_OK;
}

/* Stores each token as the bytes that it stands for. */
static void read_token(tokenizer *self, int32_t id, slice spelling, int64_t type, uint32_t offset) {
    char *text = self->text + offset;
    size_t size = 0;
    if (type < TOKEN_NORMAL || type > TOKEN_BYTE ||
        (type == TOKEN_BYTE && byte_token_value(spelling) < 0))
        type = TOKEN_NORMAL;
    if (spelling.size == 0)
        type = TOKEN_UNUSED;
    else if (spelling.data[0] == '<' && is_listed(spelling, end_spellings, COUNT_OF(end_spellings)))
        type = TOKEN_CONTROL;

    if (type == TOKEN_BYTE) {
        text[size++] = (char)byte_token_value(spelling);
        if (self->byte_tokens[(uint8_t)text[0]] < 0)
            self->byte_tokens[(uint8_t)text[0]] = id;
    } else if (type == TOKEN_NORMAL) {
        size = unspell(self, text, spelling);
        self->longest = MAX(self->longest, size);
    } else if (type != TOKEN_UNUSED) {
        size = spelling.size;
        memcpy(text, spelling.data, size);
        self->added_count++;
        if (type == TOKEN_UNKNOWN && self->unknown < 0)
            self->unknown = id;
    }
    token_entry *token = &self->tokens[id];
    token->offset = offset;
    token->size = (uint32_t)size;
    token->type = (uint8_t)type;
    token->is_marker = type == TOKEN_USER_DEFINED ? looks_like_marker(spelling)
                                                  : type == TOKEN_CONTROL || type == TOKEN_UNKNOWN;
}

static stoker_status read_tokens(tokenizer *self, const model_file *file, stoker_error *error) {
    const meta_entry *list, *types = meta_find(file, KEY("token_type"));
    TRY(find_strings(file, KEY("tokens"), &list, error));
    if (list->count == 0)
        return FAIL(error, STOKER_INVALID, KEY("tokens") " is empty");
    if (types && types->count != list->count)
        return FAIL(error, STOKER_INVALID, KEY("token_type") " has %zu entries for %zu tokens",
                    types->count, list->count);
    const slice *spellings = list->data;
    uint64_t total = 0;
    for (size_t i = 0; i < list->count; i++) {
        total += spellings[i].size + 1;
        if (spellings[i].size > TOKEN_MAX_SIZE || total > INT32_MAX)
            return FAIL(error, STOKER_INVALID, "token %zu is too long", i);
    }
    self->info.size = (int32_t)list->count;
    self->text = ARENA_NEW(&self->memory, char, total);
    self->tokens = ARENA_NEW(&self->memory, token_entry, list->count);
    if (self->memory.failed)
        return FAIL_MEMORY(error);

    self->unknown = -1;
    memset(self->byte_tokens, -1, sizeof(self->byte_tokens));
    uint32_t offset = 0;
    for (int32_t id = 0; id < self->info.size; id++) {
        int64_t type = TOKEN_NORMAL;
        meta_integer_at(types, id, &type);
        read_token(self, id, spellings[id], type, offset);
        offset += self->tokens[id].size + 1;
    }
    return STOKER_OK;
}

int compare_token_texts(const void *left, const void *right) {
    return slice_compare(((const added_token *)left)->text, ((const added_token *)right)->text);
}

static stoker_status index_tokens(tokenizer *self, stoker_error *error) {
    size_t slots = 16;
    while (slots < (size_t)self->info.size * 3 / 2)
        slots *= 2;
    self->word_mask = slots - 1;
    /* No file or text can be made to collide under a seed that it cannot know. */
    self->seed = (uint64_t)(clock_seconds() * 1e9) ^ (uintptr_t)self;
    self->words = ARENA_NEW(&self->memory, word_slot, slots);
    self->known_words = arena_alloc(&self->memory, KNOWN_WORD_PAIRS, sizeof(*self->known_words));
    self->added = ARENA_NEW(&self->memory, added_token, self->added_count + 1);
    if (!self->splitter)
        self->adjacent = arena_alloc(&self->memory, 256, sizeof(*self->adjacent));
    if (self->memory.failed)
        return FAIL_MEMORY(error);

    enum { PREFETCH_DISTANCE = 16 };
    size_t added = 0;
    for (int32_t id = 0; id < self->info.size; id++) {
        if (id + PREFETCH_DISTANCE < self->info.size) {
            const uint64_t later = word_hash(self, token_text(self, id + PREFETCH_DISTANCE));
            __builtin_prefetch(&self->words[later & self->word_mask]);
        }
        const slice text = token_text(self, id);
        const token_type type = self->tokens[id].type;
        if (type == TOKEN_NORMAL) {
            const uint64_t hash = word_hash(self, text);
            word_slot *slot = word_find_slot(self, text, hash);
            self->tokens[id].is_indexed = !slot->check;
            if (!slot->check)
                *slot = (word_slot){word_check(hash), id};
            for (size_t i = 1; self->adjacent && i < text.size; i++)
                self->adjacent[(uint8_t)text.data[i - 1]][(uint8_t)text.data[i]] = true;
        } else if (type != TOKEN_BYTE && type != TOKEN_UNUSED) {
            self->added[added++] = (added_token){text, id};
            self->added_by_first_byte[(uint8_t)text.data[0] + 1]++;
        }
    }
    qsort(self->added, added, sizeof(*self->added), compare_token_texts);
    for (size_t i = 1; i < COUNT_OF(self->added_by_first_byte); i++)
        self->added_by_first_byte[i] += self->added_by_first_byte[i - 1];
    return STOKER_OK;
}

/* Merges mostly come in the order of the tokens that they give, which saves the look-up. */
static int32_t find_near(const tokenizer *self, slice word, int32_t previous) {
    for (int32_t id = MAX(previous, 0); id <= previous + 1 && id < self->info.size; id++)
        if (self->tokens[id].is_indexed && slice_equal(token_text(self, id), word))
            return id;
    return word_find(self, word);
}

static stoker_status read_merges(tokenizer *self, const model_file *file, stoker_error *error) {
    const meta_entry *list;
    TRY(find_strings(file, KEY("merges"), &list, error));
    self->merges = ARENA_NEW(&self->memory, merge_entry, list->count + 1);
    if (!self->merges)
        return FAIL_MEMORY(error);
    const slice *merges = list->data;
    int32_t token = -1;
    for (uint32_t rank = 0; rank < list->count; rank++) {
        const slice merge = merges[rank];
        char joined[TOKEN_MAX_SIZE + 1];
        size_t space = 1;
        while (space < merge.size && merge.data[space] != ' ')
            space++;
        if (space >= merge.size || merge.size > sizeof(joined))
            continue;
        const size_t left = unspell(self, joined, slice_range(merge, 0, space));
        const size_t right =
            unspell(self, joined + left, slice_range(merge, space + 1, merge.size));
        token = find_near(self, (slice){joined, left + right}, token);
        if (token < 0)
            continue;
        uint32_t *link = &self->tokens[token].first_merge;
        while (*link && self->merges[*link - 1].left_size != left)
            link = &self->merges[*link - 1].next;
        if (!*link) {
            *link = rank + 1;
            self->merges[rank].left_size = (uint32_t)left;
        }
    }
    return STOKER_OK;
}

static stoker_status read_scores(tokenizer *self, const model_file *file, stoker_error *error) {
    const meta_entry *scores = meta_find(file, KEY("scores"));
    if (scores && scores->count < (size_t)self->info.size)
        return FAIL(error, STOKER_INVALID, KEY("scores") " has %zu entries for %d tokens",
                    scores->count, self->info.size);
    self->score_ranks = ARENA_NEW(&self->memory, uint32_t, self->info.size);
    if (!self->score_ranks)
        return FAIL_MEMORY(error);
    for (int32_t id = 0; id < self->info.size; id++) {
        double score = 0;
        meta_number_at(scores, id, &score);
        /* The bits of a float, changed so that a higher score is a lower integer. */
        const float value = (float)score + 0.0F;
        uint32_t bits;
        memcpy(&bits, &value, sizeof(bits));
        self->score_ranks[id] = bits >> 31 ? bits : 0x7fffffff - bits;
    }
    return STOKER_OK;
}

static int32_t checked_token(const tokenizer *self, int64_t token) {
    return token >= 0 && token < self->info.size ? (int32_t)token : -1;
}

static int32_t token_of_key(const tokenizer *self, const model_file *file, const char *key,
                            int32_t fallback) {
    return checked_token(self, meta_integer(file, key, fallback));
}

static void mark_end(tokenizer *self, int32_t token) {
    if (token >= 0 && !self->tokens[token].is_end) {
        self->tokens[token].is_end = self->tokens[token].is_marker = true;
        self->info.end_token_count++;
    }
}

static stoker_status find_roles(tokenizer *self, const model_file *file, stoker_error *error) {
    tokenizer_info *info = &self->info;
    info->bos = token_of_key(self, file, KEY("bos_token_id"), self->merges ? -1 : 1);
    info->eos = token_of_key(self, file, KEY("eos_token_id"), self->merges ? -1 : 2);
    info->adds_bos &= info->bos >= 0;
    info->adds_eos &= info->eos >= 0;

    int32_t fim[3] = {-1, -1, -1};
    for (size_t i = 0; i < COUNT_OF(fim_spellings) && fim[0] < 0; i++)
        for (size_t part = 0; part < 3; part++)
            fim[part] = tokenizer_find(self, slice_of(fim_spellings[i][part]));
    info->fim_prefix = token_of_key(self, file, KEY("fim_pre_token_id"), fim[0]);
    info->fim_suffix = token_of_key(self, file, KEY("fim_suf_token_id"), fim[1]);
    info->fim_middle = token_of_key(self, file, KEY("fim_mid_token_id"), fim[2]);

    /* In gpt-oss <|end|> closes one message of a turn that goes on. */
    const bool is_harmony = tokenizer_find(self, SLICE("<|return|>")) >= 0;
    for (size_t i = 0; i < COUNT_OF(end_spellings); i++)
        if (!is_harmony || strcmp(end_spellings[i], "<|end|>") != 0)
            mark_end(self, tokenizer_find(self, slice_of(end_spellings[i])));
    const int32_t classic_end = tokenizer_find(self, SLICE("</s>"));
    if (tokenizer_is_control(self, classic_end))
        mark_end(self, classic_end);
    mark_end(self, info->eos);
    mark_end(self, token_of_key(self, file, KEY("eot_token_id"), -1));
    mark_end(self, token_of_key(self, file, KEY("eom_token_id"), -1));
    const meta_entry *listed = meta_find(file, KEY_END_TOKENS);
    int64_t token;
    for (size_t i = 0; meta_integer_at(listed, i, &token); i++)
        mark_end(self, checked_token(self, token));

    int32_t *ends = ARENA_NEW(&self->memory, int32_t, info->end_token_count + 1);
    if (!ends)
        return FAIL_MEMORY(error);
    info->end_tokens = ends;
    for (int32_t id = 0; id < info->size; id++)
        if (self->tokens[id].is_end)
            *ends++ = id;
    return STOKER_OK;
}

static void find_stripping_tokens(tokenizer *self, const model_file *file) {
    const meta_entry *before = meta_find(file, KEY_STRIPS_BEFORE);
    const meta_entry *after = meta_find(file, KEY_STRIPS_AFTER);
    int64_t token;
    for (size_t i = 0; meta_integer_at(before, i, &token); i++)
        if (checked_token(self, token) >= 0)
            self->tokens[token].strips_before = true;
    for (size_t i = 0; meta_integer_at(after, i, &token); i++)
        if (checked_token(self, token) >= 0)
            self->tokens[token].strips_after = true;
    /* Phi-3's markers strip, and other converters have no key for that. */
    if (after || self->merges || !has_architecture(file, "phi3"))
        return;
    for (int32_t id = 0; id < self->info.size; id++)
        self->tokens[id].strips_after =
            self->tokens[id].is_marker && id != self->info.bos && id != self->info.eos;
}

static stoker_status load(tokenizer *self, const model_file *file, stoker_error *error) {
    bool has_merges;
    TRY(choose_model(self, file, &has_merges, error));
    TRY(read_tokens(self, file, error));
    TRY(index_tokens(self, error));
    TRY(has_merges ? read_merges(self, file, error) : read_scores(self, file, error));
    TRY(find_roles(self, file, error));
    find_stripping_tokens(self, file);
    return STOKER_OK;
}

stoker_status tokenizer_create(const model_file *file, tokenizer **created, stoker_error *error) {
    tokenizer *self = calloc(1, sizeof(*self));
    if (!self)
        return FAIL_MEMORY(error);
    const stoker_status status = load(self, file, error);
    if (status != STOKER_OK) {
        error_prefix(error, "%s", file->path);
        tokenizer_free(self);
        return status;
    }
    *created = self;
    return STOKER_OK;
}

void tokenizer_free(tokenizer *self) {
    if (!self)
        return;
    splitter_free(self->splitter);
    arena_free(&self->memory);
    free(self);
}

const tokenizer_info *tokenizer_get_info(const tokenizer *self) {
    return &self->info;
}

/* The first of `begin` up to `end` whose byte at `depth` is at least `byte`. */
static size_t added_lower_bound(const added_token *added, size_t begin, size_t end, size_t depth,
                                int byte) {
    while (begin < end) {
        const size_t middle = (begin + end) / 2;
        if ((uint8_t)added[middle].text.data[depth] < byte)
            begin = middle + 1;
        else
            end = middle;
    }
    return begin;
}

const added_token *added_token_match(const tokenizer *self, slice text, size_t trusted,
                                     bool controls) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    size_t begin = self->added_by_first_byte[bytes[0]];
    size_t end = self->added_by_first_byte[bytes[0] + 1];
    const added_token *longest = NULL;
    for (size_t depth = 1; begin < end; depth++) {
        for (; begin < end && self->added[begin].text.size == depth; begin++) {
            const added_token *added = &self->added[begin];
            const token_entry *token = &self->tokens[added->token];
            if ((controls || token->type == TOKEN_USER_DEFINED) &&
                (!token->is_marker || depth <= trusted) &&
                (!longest || longest->text.size < depth || added->token < longest->token))
                longest = added;
        }
        if (depth == text.size)
            break;
        begin = added_lower_bound(self->added, begin, end, depth, bytes[depth]);
        end = added_lower_bound(self->added, begin, end, depth, bytes[depth] + 1);
    }
    return longest;
}

int32_t tokenizer_find(const tokenizer *self, slice piece) {
    if (piece.size == 0)
        return -1;
    const added_token *added = added_token_match(self, piece, piece.size, true);
    if (added && added->text.size == piece.size)
        return added->token;
    const int32_t token = word_find(self, piece);
    return token < 0 && piece.size == 1 ? self->byte_tokens[(uint8_t)piece.data[0]] : token;
}

slice tokenizer_piece(const tokenizer *self, int32_t token) {
    return checked_token(self, token) < 0 ? (slice){0} : token_text(self, token);
}

bool tokenizer_is_control(const tokenizer *self, int32_t token) {
    return checked_token(self, token) >= 0 &&
           (self->tokens[token].type == TOKEN_CONTROL || self->tokens[token].type == TOKEN_UNKNOWN);
}

bool tokenizer_is_end(const tokenizer *self, int32_t token) {
    return checked_token(self, token) >= 0 && self->tokens[token].is_end;
}

void tokenizer_decode(const tokenizer *self, const int32_t *tokens, size_t count, buffer *text) {
    bool starts_stretch = true;
    for (size_t i = 0; i < count; i++) {
        slice piece = tokenizer_piece(self, tokens[i]);
        if (piece.size == 0)
            continue;
        const token_type type = self->tokens[tokens[i]].type;
        const bool is_added = type != TOKEN_NORMAL && type != TOKEN_BYTE;
        if (self->adds_space && starts_stretch && !is_added && piece.data[0] == ' ')
            piece = slice_range(piece, 1, piece.size);
        starts_stretch = is_added && (i == 0 || self->space_rule != SPACE_BEFORE_TEXT_WITHOUT);
        buffer_append_slice(text, piece);
    }
}
