/* The table of known splits, and running them with PCRE2. The patterns are those of the models'
 * tokenizer.json files, and the names those that llama.cpp writes. */
#include "text/splits.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

#define SUFFIX "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define TRIPLE "\\p{N}{1,3}"
#define DIGIT "\\p{N}"

#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define GPT4(number) SUFFIX "|" LEAD "\\p{L}+|" number "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*" SPACES
#define CASED(suffix, number)                                                                      \
    LEAD UPPER "*" LOWER "+" suffix "|" LEAD UPPER "+" LOWER "*" suffix "|" number                 \
               "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*" SPACES
#define QWEN35 SUFFIX "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES

#define DEEPSEEK_HAN "[\\x{4e00}-\\x{9fa5}\\x{800}-\\x{4e00}\\x{ac00}-\\x{d7ff}]+"
#define DEEPSEEK_HAN_KANA "[\\x{4e00}-\\x{9fa5}\\x{3040}-\\x{30ff}]+"
#define DEEPSEEK_WORDS                                                                             \
    ("[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"                       \
     "| ?[\\p{P}\\p{S}]+[\\r\\n]*" SPACES)
#define DEEPSEEK_SIGNS                                                                             \
    ("\\s?[!-/:-~\\x{ff01}-\\x{ff0f}\\x{ff1a}-\\x{ff5e}\\x{2018}-\\x{201f}\\x{3000}-\\x{3002}]+")

const char split_gpt2_pattern[] = GPT2;

static const split_rule rules[] = {
    {"gpt-2", {GPT2}},
    {"phi-2", {GPT2}},
    {"olmo", {GPT2}},
    {"smollm", {DIGIT, GPT2}},
    {"starcoder", {DIGIT, GPT2}},
    {"refact", {DIGIT, GPT2}},
    {"command-r", {DIGIT, GPT2}},
    {"exaone", {DIGIT, GPT2}},
    {"llama-bpe", {GPT4(TRIPLE)}, .whole_words = true, .adds_bos = true},
    {"llama3", {GPT4(TRIPLE)}, .whole_words = true, .adds_bos = true},
    {"llama-v3", {GPT4(TRIPLE)}, .whole_words = true, .adds_bos = true},
    {"falcon3", {GPT4(TRIPLE)}, .whole_words = true, .adds_bos = true},
    {"lfm2", {GPT4(TRIPLE)}, .whole_words = true, .adds_bos = true},
    {"glm4", {GPT4(TRIPLE)}, .whole_words = true},
    {"dbrx", {GPT4(TRIPLE)}},
    {"smaug-bpe", {GPT4(TRIPLE)}},
    {"minicpm5", {TRIPLE, GPT4("\\p{N}+")}, .whole_words = true},
    {"qwen2", {GPT4(DIGIT)}},
    {"deepseek-r1-qwen", {GPT4(DIGIT)}},
    {"hunyuan", {GPT4(DIGIT)}},
    {"megrez", {GPT4(DIGIT)}},
    {"stablelm2", {GPT4(DIGIT)}},
    {"bailingmoe", {GPT4(DIGIT)}},
    {"bailingmoe2", {GPT4(DIGIT)}},
    {"qwen35", {QWEN35}},
    {"tekken", {CASED("", DIGIT)}, .whole_words = true, .adds_bos = true},
    {"pixtral", {CASED("", DIGIT)}, .whole_words = true, .adds_bos = true},
    {"gpt-4o", {CASED(SUFFIX "?", TRIPLE)}},
    {"llama4", {CASED(SUFFIX "?", TRIPLE)}},
    {"hunyuan-dense", {TRIPLE, DEEPSEEK_HAN_KANA, DEEPSEEK_WORDS}},
    {"deepseek-v3", {TRIPLE, DEEPSEEK_HAN_KANA, DEEPSEEK_WORDS}},
    /* The original lists the cased letters one by one, and its `\s+$` takes quadratic time. */
    {"deepseek-llm",
     {"[\\r\\n]", "\\s?\\p{L&}+", DEEPSEEK_SIGNS, "(?<!\\s)\\s++\\z", DEEPSEEK_HAN, "\\p{N}+"}},
    {"deepseek-coder", {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_HAN, DIGIT}},
    {"default", {"[\\p{P}$+<=>^~|]+", GPT2, "\\p{N}+", "[0-9]{3}"}},
};

struct splitter {
    pcre2_code *patterns[SPLIT_MAX_PATTERNS];
    bool compiled_to_machine_code[SPLIT_MAX_PATTERNS];
    size_t count;
    pcre2_match_context *limits;
};

const split_rule *split_rule_find(const char *name) {
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (strcmp(rules[i].name, name) == 0)
            return &rules[i];
    return NULL;
}

/* PCRE2's \s also matches U+180E, which the tokenizers that define these patterns do not. */
static void spell_out_white_space(buffer *out, const char *pattern) {
    static const char white_space[] = "\\t-\\r \\x{85}\\x{a0}\\x{1680}\\x{2000}-\\x{200a}"
                                      "\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}";
    bool in_class = false;
    for (const char *at = pattern; *at; at++) {
        if (*at != '\\' || !at[1]) {
            in_class = *at == '[' || (in_class && *at != ']');
            buffer_append_char(out, *at);
        } else if (*++at == 's') {
            buffer_printf(out, in_class ? "%s" : "[%s]", white_space);
        } else if (*at == 'S' && !in_class) {
            buffer_printf(out, "[^%s]", white_space);
        } else {
            buffer_append(out, at - 1, 2);
        }
    }
}

static stoker_status add_pattern(splitter *self, const char *pattern, stoker_error *error) {
    buffer spelled = {0};
    spell_out_white_space(&spelled, pattern);
    if (spelled.failed) {
        buffer_free(&spelled);
        return FAIL_MEMORY(error);
    }
    int code;
    PCRE2_SIZE offset;
    pcre2_code *compiled = pcre2_compile((PCRE2_SPTR)buffer_slice(&spelled).data, spelled.size,
                                         PCRE2_UTF | PCRE2_UCP, &code, &offset, NULL);
    buffer_free(&spelled);
    if (!compiled)
        return FAIL(error, STOKER_UNSUPPORTED, "cannot compile the pre-tokenizer pattern %s",
                    pattern);
    self->patterns[self->count++] = compiled;
    return STOKER_OK;
}

/* Without the machine code and the lifted limit that only our own patterns get. */
static stoker_status compile_rule(const split_rule *rule, splitter **created, stoker_error *error) {
    splitter *self = calloc(1, sizeof(*self));
    if (!self)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < SPLIT_MAX_PATTERNS && rule->patterns[i]; i++) {
        stoker_status status = add_pattern(self, rule->patterns[i], error);
        if (status != STOKER_OK) {
            splitter_free(self);
            return status;
        }
    }
    *created = self;
    return STOKER_OK;
}

stoker_status splitter_create(const split_rule *rule, splitter **created, stoker_error *error) {
    splitter *self;
    TRY(compile_rule(rule, &self, error));
    self->limits = pcre2_match_context_create(NULL);
    if (!self->limits) {
        splitter_free(self);
        return FAIL_MEMORY(error);
    }
    /* Our patterns take linear time, so a long run of one letter must not count as a runaway. */
    pcre2_set_match_limit(self->limits, UINT32_MAX);
    for (size_t i = 0; i < self->count; i++)
        self->compiled_to_machine_code[i] =
            pcre2_jit_compile(self->patterns[i], PCRE2_JIT_COMPLETE) == 0;
    *created = self;
    return STOKER_OK;
}

void splitter_free(splitter *self) {
    if (!self)
        return;
    for (size_t i = 0; i < self->count; i++)
        pcre2_code_free(self->patterns[i]);
    pcre2_match_context_free(self->limits);
    free(self);
}

typedef struct split_run {
    const splitter *splitter;
    pcre2_match_data *match;
    const PCRE2_SIZE *bounds;
    word_visitor *visit;
    void *user;
} split_run;

static bool cut(const split_run *run, size_t level, slice text) {
    const splitter *self = run->splitter;
    if (text.size == 0)
        return true;
    if (level == self->count || text.size == 1) {
        run->visit(run->user, text);
        return true;
    }
    size_t done = 0;
    while (done < text.size) {
        int result = (self->compiled_to_machine_code[level] ? pcre2_jit_match : pcre2_match)(
            self->patterns[level], (PCRE2_SPTR)text.data, text.size, done,
            PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, run->match, self->limits);
        if (result == PCRE2_ERROR_NOMATCH)
            break;
        const size_t begin = run->bounds[0], end = run->bounds[1];
        if (result < 0 || begin < done || end <= begin ||
            !cut(run, level + 1, slice_range(text, done, begin)) ||
            !cut(run, level + 1, slice_range(text, begin, end)))
            return false;
        done = end;
    }
    return cut(run, level + 1, slice_range(text, done, text.size));
}

stoker_status splitter_run(const splitter *self, slice text, word_visitor *visit, void *user,
                           stoker_error *error) {
    split_run run = {self, pcre2_match_data_create(1, NULL), NULL, visit, user};
    if (!run.match)
        return FAIL_MEMORY(error);
    run.bounds = pcre2_get_ovector_pointer(run.match);
    bool matched = true;
    while (matched && text.size > 0) {
        const size_t size = MAX(utf8_valid_size(text), 1);
        matched = cut(&run, 0, slice_range(text, 0, size));
        text = slice_range(text, size, text.size);
    }
    pcre2_match_data_free(run.match);
    return matched ? STOKER_OK
                   : FAIL(error, STOKER_INVALID, "the pre-tokenizer cannot cut the text");
}

static void note_word(void *user, slice word) {
    buffer_append_slice(user, word);
    buffer_append_char(user, '\0');
}

/* The words of a text that holds a case of everything in which splits are known to differ. */
static stoker_status cut_sample(const split_rule *rule, buffer *words, stoker_error *error) {
    static const char sample[] =
        "It's I'LL we'Ve they'd 'tis HTTPServer camelCase snake_case x1 1234567 a  12   3.14159"
        " -5 \n\n  \n x\r\n\r\n\ty \t z;\n\n//\n/a(b).c <|d|> $$ ?! \"e\" ,\n  f   \n"
        "\u00c9cole\u00c9t\u00e9 e\u0301a \u0301 \u041f\u0440\u0438\u0412\u0435\u0442 "
        "a\u4e2d\u6587b\u3002\u3053\u30ab\uff0c\ud55c\uae00 \u0939\u093f\u0928\u094d\u0926\u0940 "
        "\u0663\u0664\u0665\u0666 \u00bd\u00b2 \U0001f600\u200dg\u00a0h\u3000\x01i \x02  ";
    splitter *compiled;
    TRY(compile_rule(rule, &compiled, error));
    buffer_truncate(words, 0);
    stoker_status status = splitter_run(compiled, slice_of(sample), note_word, words, error);
    splitter_free(compiled);
    return words->failed ? FAIL_MEMORY(error) : status;
}

stoker_status split_rule_identify(const split_rule *wanted, const split_rule **found,
                                  stoker_error *error) {
    buffer expected = {0}, words = {0};
    *found = NULL;
    stoker_status status = cut_sample(wanted, &expected, error);
    for (size_t i = 0; status == STOKER_OK && i < COUNT_OF(rules); i++) {
        if (*found && rules[i].whole_words != wanted->whole_words)
            continue;
        status = cut_sample(&rules[i], &words, error);
        if (status != STOKER_OK || !slice_equal(buffer_slice(&words), buffer_slice(&expected)))
            continue;
        *found = &rules[i];
        if (rules[i].whole_words == wanted->whole_words)
            break;
    }
    buffer_free(&expected);
    buffer_free(&words);
    if (status == STOKER_OK && !*found)
        return FAIL(error, STOKER_UNSUPPORTED, "unknown pre-tokenizer, which starts with: %s",
                    wanted->patterns[0] ? wanted->patterns[0] : "no split");
    return status;
}
