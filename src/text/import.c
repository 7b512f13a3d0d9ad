/* Turns a Hugging Face folder's tokenizer files into GGUF's keys. */
#include "text/vocabulary.h"

#include "base/json.h"

#include <stdlib.h>

typedef struct importer {
    arena scratch;
    model_file *file;
    const char *folder;
    const json *tokenizer, *config, *special_tokens, *generation, *model_config;

    split_rule split;
    size_t pattern_count;
    bool byte_level, marks_spaces, adds_space, composes;
    space_rule space_rule;

    slice *tokens;
    int32_t *types;
    size_t count;
} importer;

/* Leaves `*value` NULL if there is no such file. */
static stoker_status read_json(importer *self, const char *name, const json **value,
                               stoker_error *error) {
    const char *path = arena_printf(&self->scratch, "%s/%s", self->folder, name);
    if (!path)
        return FAIL_MEMORY(error);
    return file_stat(path).exists ? json_parse_file(&self->scratch, path, value, error) : STOKER_OK;
}

static bool member_is(const json *object, const char *key, const char *text) {
    return slice_is(json_slice(json_get(object, key)), text);
}

static const char *type_of(const json *step) {
    return json_string(json_get(step, "type"), "");
}

static stoker_status read_normalizer(importer *self, const json *step, stoker_error *error) {
    if (member_is(step, "type", "Sequence")) {
        JSON_EACH (inner, json_get(step, "normalizers"))
            TRY(read_normalizer(self, inner, error));
    } else if (member_is(step, "type", "NFC")) {
        self->composes = true;
    } else if (member_is(step, "type", "Prepend") && member_is(step, "prepend", SPACE_MARK.data)) {
        self->adds_space = true;
    } else if (member_is(step, "type", "Replace") && member_is(step, "content", SPACE_MARK.data) &&
               member_is(json_get(step, "pattern"), "String", " ")) {
        self->marks_spaces = true;
    } else if (json_is_set(step)) {
        return FAIL(error, STOKER_UNSUPPORTED, "unknown normalizer '%s'", type_of(step));
    }
    return STOKER_OK;
}

static stoker_status read_pre_tokenizer(importer *self, const json *step, stoker_error *error) {
    const char *regex = json_string(json_get(json_get(step, "pattern"), "Regex"), NULL);
    const char *pattern = NULL;
    if (member_is(step, "type", "Sequence")) {
        JSON_EACH (inner, json_get(step, "pretokenizers"))
            TRY(read_pre_tokenizer(self, inner, error));
    } else if (member_is(step, "type", "ByteLevel")) {
        if (json_bool(json_get(step, "add_prefix_space"), false))
            return FAIL(error, STOKER_UNSUPPORTED,
                        "add_prefix_space is not supported in ByteLevel");
        self->byte_level = true;
        pattern = json_bool(json_get(step, "use_regex"), true) ? split_gpt2_pattern : NULL;
    } else if (member_is(step, "type", "Digits")) {
        pattern = json_bool(json_get(step, "individual_digits"), false) ? "\\p{N}" : "\\p{N}+";
    } else if (member_is(step, "type", "Metaspace")) {
        self->marks_spaces = true;
        if (!self->adds_space && !member_is(step, "prepend_scheme", "never") &&
            json_bool(json_get(step, "add_prefix_space"), true)) {
            self->adds_space = true;
            self->space_rule = member_is(step, "prepend_scheme", "first")
                                   ? SPACE_BEFORE_TEXT_WITHOUT
                                   : SPACE_BEFORE_EACH_WITHOUT;
        }
    } else if (member_is(step, "type", "Split") && regex &&
               (member_is(step, "behavior", "Isolated") ||
                (member_is(step, "behavior", "Removed") &&
                 json_bool(json_get(step, "invert"), false)))) {
        pattern = regex;
    } else if (member_is(step, "type", "Split") && self->marks_spaces &&
               member_is(json_get(step, "pattern"), "String", " ")) {
        /* Gemma splits at spaces after its normalizer has replaced them all. */
    } else if (json_is_set(step)) {
        return FAIL(error, STOKER_UNSUPPORTED, "unknown pre-tokenizer '%s'", type_of(step));
    }
    if (pattern && self->pattern_count == SPLIT_MAX_PATTERNS)
        return FAIL(error, STOKER_UNSUPPORTED, "unknown pre-tokenizer of more than %d splits",
                    SPLIT_MAX_PATTERNS);
    if (pattern)
        self->split.patterns[self->pattern_count++] = pattern;
    return STOKER_OK;
}

static slice keep(importer *self, slice text) {
    return (slice){arena_copy(&self->file->memory, text.data, text.size), text.size};
}

static stoker_status read_tokens(importer *self, int64_t vocabulary, stoker_error *error) {
    const json *model = json_get(self->tokenizer, "model");
    const json *words = json_get(model, "vocab");
    const json *added = json_get(self->tokenizer, "added_tokens");
    if (!json_is(words, JSON_OBJECT) || json_count(words) == 0)
        return FAIL(error, STOKER_INVALID, "model.vocab is missing or empty");
    if (vocabulary <= 0) {
        JSON_EACH (word, words)
            vocabulary = MAX(vocabulary, MIN(json_integer(word, 0), MAX_TOKENS) + 1);
        JSON_EACH (token, added)
            vocabulary =
                MAX(vocabulary, MIN(json_integer(json_get(token, "id"), 0), MAX_TOKENS) + 1);
    }
    if (vocabulary <= 0 || vocabulary > MAX_TOKENS)
        return FAIL(error, STOKER_INVALID, "a vocabulary must have 1 to %d tokens", MAX_TOKENS);
    arena *memory = &self->file->memory;
    self->count = (size_t)vocabulary;
    self->tokens = ARENA_NEW(memory, slice, self->count);
    self->types = ARENA_NEW(memory, int32_t, self->count);
    if (memory->failed)
        return FAIL_MEMORY(error);

    JSON_EACH (word, words) {
        const int64_t id = json_integer(word, -1);
        if (id < 0 || id >= vocabulary)
            return FAIL(error, STOKER_INVALID,
                        "token '%s' has id %lld, but the model has %zu tokens", word->key.data,
                        (long long)id, self->count);
        self->tokens[id] = keep(self, word->key);
        self->types[id] =
            !self->byte_level && byte_token_value(word->key) >= 0 ? TOKEN_BYTE : TOKEN_NORMAL;
    }
    JSON_EACH (token, added) {
        /* Tokenizers list markers for images that their text-only models have no row for. */
        const int64_t id = json_integer(json_get(token, "id"), -1);
        if (id < 0 || id >= vocabulary)
            continue;
        const slice content = json_slice(json_get(token, "content"));
        /* A run of marked spaces can only arise from merging, since the text has plain ones. */
        if (self->marks_spaces && self->types[id] && slice_starts_with(content, SPACE_MARK))
            continue;
        self->tokens[id] = keep(self, content);
        self->types[id] = slice_equal(content, json_slice(json_get(model, "unk_token")))
                              ? TOKEN_UNKNOWN
                          : json_bool(json_get(token, "special"), false) ? TOKEN_CONTROL
                                                                         : TOKEN_USER_DEFINED;
    }
    for (size_t id = 0; id < self->count; id++) {
        if (!self->types[id]) {
            self->tokens[id] = slice_of(arena_printf(memory, "[PAD%zu]", id));
            self->types[id] = TOKEN_UNUSED;
        }
    }
    meta_set_array(self->file, KEY("tokens"), META_STRING, self->tokens, self->count);
    meta_set_array(self->file, KEY("token_type"), META_I32, self->types, self->count);
    return memory->failed ? FAIL_MEMORY(error) : STOKER_OK;
}

/* Lists the added tokens that have the option `flag`, if there are any. */
static void write_flagged(importer *self, const char *flag, const char *key) {
    const json *added = json_get(self->tokenizer, "added_tokens");
    int32_t *ids = ARENA_NEW(&self->file->memory, int32_t, json_count(added));
    size_t count = 0;
    JSON_EACH (token, ids ? added : NULL) {
        const int64_t id = json_integer(json_get(token, "id"), -1);
        if (id >= 0 && (size_t)id < self->count && json_bool(json_get(token, flag), false))
            ids[count++] = (int32_t)id;
    }
    if (count > 0)
        meta_set_array(self->file, key, META_I32, ids, count);
}

/* A merge is "left right" in older files and ["left", "right"] in newer ones. */
static slice join_merge(arena *owner, const json *merge, slice separator) {
    slice left = json_slice(json_at(merge, 0)), right = json_slice(json_at(merge, 1));
    const slice text = json_slice(merge);
    const size_t space = slice_find(text, SLICE(" "));
    if (space != NOT_FOUND) {
        left = slice_range(text, 0, space);
        right = slice_range(text, space + 1, text.size);
    }
    const size_t size = left.size + separator.size + right.size;
    char *joined = left.size && right.size ? ARENA_NEW(owner, char, size + 1) : NULL;
    if (!joined)
        return SLICE("");
    memcpy(joined, left.data, left.size);
    memcpy(joined + left.size, separator.data, separator.size);
    memcpy(joined + left.size + separator.size, right.data, right.size);
    return (slice){joined, size};
}

static void write_merges(importer *self, const json *list) {
    slice *merges = ARENA_NEW(&self->file->memory, slice, json_count(list) + 1);
    if (!merges)
        return;
    for (size_t i = 0; i < json_count(list); i++)
        merges[i] = join_merge(&self->file->memory, json_at(list, i), SLICE(" "));
    meta_set_array(self->file, KEY("merges"), META_STRING, merges, json_count(list));
}

/* The merges of such a file were made from SentencePiece's scores, best first; this undoes that. */
static void write_scores(importer *self, const json *list) {
    float *scores = ARENA_NEW(&self->file->memory, float, self->count);
    added_token *sorted = ARENA_NEW(&self->scratch, added_token, self->count);
    if (!scores || !sorted)
        return;
    for (size_t id = 0; id < self->count; id++) {
        sorted[id] = (added_token){self->tokens[id], (int32_t)id};
        scores[id] = -1e9F;
    }
    qsort(sorted, self->count, sizeof(*sorted), compare_token_texts);
    for (size_t rank = json_count(list); rank-- > 0;) {
        const added_token key = {join_merge(&self->scratch, json_at(list, rank), SLICE(""))};
        const added_token *found =
            bsearch(&key, sorted, self->count, sizeof(*sorted), compare_token_texts);
        if (found)
            scores[found->token] = -(float)rank;
    }
    meta_set_array(self->file, KEY("scores"), META_F32, scores, self->count);
}

static stoker_status read_model(importer *self, int64_t vocabulary, stoker_error *error) {
    const json *model = json_get(self->tokenizer, "model"), *merges = json_get(model, "merges");
    if (!member_is(model, "type", "BPE") && !merges)
        return FAIL(error, STOKER_UNSUPPORTED, "unknown tokenizer '%s'", type_of(model));
    TRY(read_normalizer(self, json_get(self->tokenizer, "normalizer"), error));
    TRY(read_pre_tokenizer(self, json_get(self->tokenizer, "pre_tokenizer"), error));
    if (self->byte_level == self->marks_spaces || (self->marks_spaces && self->pattern_count > 0))
        return FAIL(error, STOKER_UNSUPPORTED,
                    "the tokenizer is neither byte-level BPE nor SentencePiece");
    TRY(read_tokens(self, vocabulary, error));
    write_flagged(self, "lstrip", KEY_STRIPS_BEFORE);
    write_flagged(self, "rstrip", KEY_STRIPS_AFTER);

    const char *kind = self->byte_level ? "gpt2" : self->adds_space ? "llama" : "gemma4";
    meta_set_string(self->file, KEY("model"), slice_of(kind));
    if (self->byte_level) {
        const split_rule *rule;
        self->split.whole_words = json_bool(json_get(model, "ignore_merges"), false);
        TRY(split_rule_identify(&self->split, &rule, error));
        meta_set_string(self->file, KEY("pre"), slice_of(rule->name));
        if (rule->whole_words != self->split.whole_words)
            meta_set_bool(self->file, KEY_WHOLE_WORDS, self->split.whole_words);
    } else {
        meta_set_bool(self->file, KEY("add_space_prefix"), self->adds_space);
        if (self->space_rule != SPACE_BEFORE_EACH)
            meta_set_u32(self->file, KEY_SPACE_RULE, self->space_rule);
    }
    if (self->adds_space && !self->byte_level)
        write_scores(self, merges);
    else
        write_merges(self, merges);
    if (self->composes)
        meta_set_bool(self->file, KEY("normalizer.nfc"), true);
    return STOKER_OK;
}

static int64_t find_token(const importer *self, slice text) {
    for (size_t id = 0; text.size > 0 && id < self->count; id++)
        if (slice_equal(self->tokens[id], text))
            return (int64_t)id;
    return -1;
}

/* A member such as eos_token_id holds one id or a list. */
static int64_t listed_token(const importer *self, const json *ids, size_t index) {
    const json *item = json_is(ids, JSON_ARRAY) ? json_at(ids, index) : index == 0 ? ids : NULL;
    const int64_t id = json_integer(item, -1);
    return id >= 0 && (size_t)id < self->count ? id : -1;
}

static const json *model_setting(const importer *self, const char *key) {
    const json *value = json_get(self->generation, key);
    if (!json_is_set(value))
        value = json_get(self->model_config, key);
    return json_is_set(value) ? value : json_get(json_get(self->model_config, "text_config"), key);
}

static int64_t find_role(const importer *self, const char *name, const char *id_name) {
    const json *token = json_get(self->config, name);
    if (!json_is_set(token))
        token = json_get(self->special_tokens, name);
    const int64_t id = find_token(
        self, json_slice(json_is(token, JSON_OBJECT) ? json_get(token, "content") : token));
    return id >= 0 ? id : listed_token(self, model_setting(self, id_name), 0);
}

static void write_token(importer *self, const char *key, int64_t id) {
    if (id >= 0)
        meta_set_u32(self->file, key, (uint32_t)id);
}

/* The steps that the post-processor puts around a single text, or NULL. */
static const json *find_frame(const json *processor) {
    JSON_EACH (inner, json_get(processor, "processors"))
        if (find_frame(inner))
            return find_frame(inner);
    return json_get(processor, "single");
}

static int64_t frame_token(const importer *self, const json *step) {
    return find_token(self, json_slice(json_get(json_get(step, "SpecialToken"), "id")));
}

static void write_roles(importer *self) {
    const json *frame = find_frame(json_get(self->tokenizer, "post_processor"));
    const int64_t first = frame_token(self, json_at(frame, 0));
    const int64_t last = frame_token(self, json_at(frame, json_count(frame) - 1));
    const int64_t eos = find_role(self, "eos_token", "eos_token_id");
    write_token(self, KEY("bos_token_id"),
                first >= 0 ? first : find_role(self, "bos_token", "bos_token_id"));
    write_token(self, KEY("eos_token_id"), eos);
    write_token(self, KEY("unknown_token_id"), find_role(self, "unk_token", "unk_token_id"));
    write_token(self, KEY("padding_token_id"), find_role(self, "pad_token", "pad_token_id"));
    meta_set_bool(self->file, KEY("add_bos_token"),
                  first >= 0 || json_bool(json_get(self->config, "add_bos_token"), false));
    meta_set_bool(self->file, KEY("add_eos_token"),
                  last >= 0 || json_bool(json_get(self->config, "add_eos_token"), false));

    const json *listed = model_setting(self, "eos_token_id");
    const size_t limit = MAX(json_count(listed), 1);
    int32_t *ends = ARENA_NEW(&self->file->memory, int32_t, limit);
    size_t count = 0;
    for (size_t i = 0; ends && i < limit; i++) {
        const int64_t id = listed_token(self, listed, i);
        if (id >= 0 && id != eos)
            ends[count++] = (int32_t)id;
    }
    write_token(self, KEY("eot_token_id"), count > 0 ? ends[0] : -1);
    write_token(self, KEY("eom_token_id"), count > 1 ? ends[1] : -1);
    if (count > 2)
        meta_set_array(self->file, KEY_END_TOKENS, META_I32, ends, count);
}

static stoker_status write_templates(importer *self, stoker_error *error) {
    static const char key[] = "tokenizer.chat_template";
    const json *separate = NULL;
    TRY(read_json(self, "chat_template.json", &separate, error));
    const json *templates = json_get(self->config, "chat_template");
    if (!json_is_set(templates))
        templates = json_get(separate, "chat_template");
    if (json_is(templates, JSON_STRING))
        meta_set_string(self->file, key, templates->string);
    JSON_EACH (named, templates) {
        const slice source = json_slice(json_get(named, "template"));
        if (source.data && member_is(named, "name", "default"))
            meta_set_string(self->file, key, source);
        else if (source.data && member_is(named, "name", "tool_use"))
            meta_set_string(self->file, "tokenizer.chat_template.tool_use", source);
    }

    const char *path = arena_printf(&self->scratch, "%s/chat_template.jinja", self->folder);
    if (!path || !file_stat(path).exists)
        return STOKER_OK;
    buffer source = {0};
    const stoker_status status = file_read(path, &source, error);
    if (status == STOKER_OK)
        meta_set_string(self->file, key, buffer_slice(&source));
    buffer_free(&source);
    return status;
}

static stoker_status import(importer *self, int64_t vocabulary, stoker_error *error) {
    TRY(read_json(self, "tokenizer.json", &self->tokenizer, error));
    if (!self->tokenizer)
        return FAIL(error, STOKER_INVALID, "%s: there is no tokenizer.json", self->folder);
    TRY(read_json(self, "tokenizer_config.json", &self->config, error));
    TRY(read_json(self, "special_tokens_map.json", &self->special_tokens, error));
    TRY(read_json(self, "generation_config.json", &self->generation, error));
    TRY(read_json(self, "config.json", &self->model_config, error));
    const stoker_status status = read_model(self, vocabulary, error);
    if (status != STOKER_OK) {
        error_prefix(error, "%s/tokenizer.json", self->folder);
        return status;
    }
    write_roles(self);
    TRY(write_templates(self, error));
    return self->scratch.failed || self->file->memory.failed ? FAIL_MEMORY(error) : STOKER_OK;
}

stoker_status tokenizer_import(const char *folder, int64_t vocabulary, model_file *file,
                               stoker_error *error) {
    importer self = {.file = file, .folder = folder};
    const stoker_status status = import(&self, vocabulary, error);
    arena_free(&self.scratch);
    return status;
}
