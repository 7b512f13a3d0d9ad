/* Awkward histories and round trips through real chat templates, which are kept beside the
 * checkout. */
#include "chat/pattern.h"
#include "chat/prompt.h"
#include "hearing.h"

typedef struct corpus {
    arena memory;
    model_file *file;
    tokenizer *vocabulary;
    const char **names;
    dialect *forms;
    size_t count;
} corpus;

/* A token for each byte, and some control tokens. */
static model_file *byte_vocabulary(void) {
    static const char *const controls[] = {"<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"};
    enum { SIZE = COUNT_OF(controls) + 256, CONTROL = 3, BYTE = 6 };
    static slice texts[SIZE];
    static int32_t types[SIZE];
    static float scores[SIZE];
    stoker_error error;
    model_file *file;
    assert_ok(model_file_create("bytes", "test", &file, &error));
    for (size_t i = 0; i < SIZE; i++) {
        types[i] = i < COUNT_OF(controls) ? CONTROL : BYTE;
        texts[i] = slice_of(types[i] == CONTROL
                                ? controls[i]
                                : arena_printf(&file->memory, "<0x%02zX>", i - COUNT_OF(controls)));
    }
    meta_set_string(file, "tokenizer.ggml.model", SLICE("llama"));
    meta_set_array(file, "tokenizer.ggml.tokens", META_STRING, texts, SIZE);
    meta_set_array(file, "tokenizer.ggml.token_type", META_I32, types, SIZE);
    meta_set_array(file, "tokenizer.ggml.scores", META_F32, scores, SIZE);
    meta_set_bool(file, "tokenizer.ggml.add_space_prefix", false);
    return file;
}

static int load_corpus(void **state) {
    static corpus all;
    stoker_error error;
    *state = &all;
    if (!file_stat(OUTSIDE_DATA).exists)
        return 0;
    all.file = byte_vocabulary();
    assert_ok(tokenizer_create(all.file, &all.vocabulary, &error));
    assert_ok(folder_list(&all.memory, OUTSIDE_DATA "/templates", &all.names, &all.count, &error));
    all.forms = ARENA_NEW(&all.memory, dialect, all.count);
    for (size_t i = 0; i < all.count; i++) {
        buffer source = {0};
        const char *path = arena_printf(&all.memory, OUTSIDE_DATA "/templates/%s", all.names[i]);
        assert_ok(file_read(path, &source, &error));
        const slice kept = slice_of(arena_string(&all.memory, source.data));
        assert_ok(dialect_learn(kept, SLICE("<s>"), SLICE("</s>"), &all.forms[i], &error));
        buffer_free(&source);
    }
    return 0;
}

static int free_corpus(void **state) {
    corpus *all = *state;
    for (size_t i = 0; i < all->count; i++)
        dialect_free(&all->forms[i]);
    if (all->file) {
        tokenizer_free(all->vocabulary);
        model_file_free(all->file);
    }
    arena_free(&all->memory);
    return 0;
}

static corpus *corpus_or_skip(void **state) {
    if (((corpus *)*state)->count == 0) {
        print_message("no outside test data in " OUTSIDE_DATA "\n");
        skip();
    }
    return *state;
}

static const dialect *form_named(const corpus *all, const char *part) {
    for (size_t i = 0; i < all->count; i++)
        if (strstr(all->names[i], part))
            return &all->forms[i];
    fail_msg("no template is named %s", part);
    return NULL;
}

/* These want variables or content parts of their own, and no plain conversation has them. */
static bool is_special_purpose(const char *name) {
    return strstr(name, "translategemma") || strstr(name, "firefunction");
}

static const char tools[] =
    "[{\"type\":\"function\",\"function\":{\"name\":\"edit\",\"description\":\"Edits\","
    "\"parameters\":{\"type\":\"object\",\"properties\":{"
    "\"count\":{\"type\":\"integer\",\"description\":\"d\"},"
    "\"items\":{\"type\":\"array\",\"description\":\"d\",\"items\":{\"type\":\"object\"}},"
    "\"sure\":{\"type\":\"boolean\",\"description\":\"d\"},"
    "\"text\":{\"type\":\"string\",\"description\":\"d\"}},\"required\":[\"text\"]}}}]";

#define TEXT(literal) {literal, sizeof(literal) - 1}
#define SAY(role_name, text) {.role = role_name, .content = TEXT(text)}
#define CALLS(...)                                                                                 \
    .role = "assistant", .calls = (const stoker_tool_call[]){__VA_ARGS__},                         \
    .call_count = COUNT_OF(((const stoker_tool_call[]){__VA_ARGS__}))
#define RESULT(id, text) {.role = "tool", .call_id = id, .content = TEXT(text)}
#define MESSAGES(...)                                                                              \
    .messages = (const stoker_message[]){__VA_ARGS__},                                             \
    .message_count = COUNT_OF(((const stoker_message[]){__VA_ARGS__}))

static prompt build(corpus *all, const dialect *form, const stoker_request *request) {
    stoker_error error;
    prompt built;
    if (prompt_build(form, all->vocabulary, request, NULL, &all->memory, &built, &error))
        fail_msg("%s: %s", all->names[form - all->forms], error.message);
    return built;
}

static void each_family_is_recognised(void **state) {
    const corpus *all = corpus_or_skip(state);
    static const char *const expected[][3] = {
        {"MiniCPM5", "minicpm", "<think>"},
        {"ling-3.0", "arg-key", "<think>"},
        {"Llama-3.1-8B-Instruct", "llama"},
        {"Llama-3.2", "llama"},
        {"R1-Distill-Llama", "deepseek-r1", "<think>"},
        {"Qwen2.5", "hermes"},
        {"Qwen3-0.6B", "hermes", "<think>"},
        {"Qwen3-Coder", "qwen-xml"},
        {"Qwen3.5", "qwen-xml", "<think>"},
        {"Mistral-Nemo", "mistral-list"},
        {"Ministral", "mistral", "[THINK]"},
        {"Phi-3.5", "generic"},
        {"LFM2.5-Instruct", "python", "<think>"},
        {"LFM2.5-8B", "python", "<think>"},
        {"gpt-oss", "harmony", "<|channel|>analysis<|message|>"},
        {"gemma-2", "generic"},
        {"Hermes-3", "hermes"},
        {"GLM-4.6", "arg-key", "<think>"},
        {"Devstral", "mistral"},
        {"Seed", "seed", "<seed:think>"},
        {"DeepSeek-V3.1", "deepseek-v3", "<think>"},
        {"DeepSeek-V4.", "dsml", "<think>"},
        {"MiniMax-M2", "minimax", "<think>"},
        {"Kimi-K2-Instruct", "kimi"},
        {"command-r7b", "cohere", "<|START_THINKING|>"},
        {"Nemotron-Nano-v2", "nemotron", "<think>"},
        {"functionary-medium-v3.1", "functionary"},
        {"gemma-4-31B-it.", "gemma", "<|channel>thought"},
    };
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        const dialect *form = form_named(all, expected[i][0]);
        assert_string_equal(form->calls->name, expected[i][1]);
        assert_string_equal(form->has_reasoning ? form->reasoning->opener : "",
                            expected[i][2] ? expected[i][2] : "");
    }
}

/* Words that start with Keep must reach the prompt. */
static void expect_words_kept(const char *template, slice text, slice sent) {
    if (slice_starts_with(sent, SLICE("Keep")) && slice_find(text, sent) == NOT_FOUND)
        fail_msg("%s lost \"%.*s\":\n%.*s", template, SLICE_ARGS(sent), SLICE_ARGS(text));
}

static void any_history_gets_a_prompt(void **state) {
    corpus *all = corpus_or_skip(state);
    const stoker_request requests[] = {
        {MESSAGES(SAY("system", "KeepA"), SAY("developer", "KeepB"), SAY("user", "KeepC"),
                  SAY("user", "KeepD"), SAY("assistant", "KeepE"), SAY("assistant", "KeepF"),
                  SAY("system", "KeepG"), SAY("user", "KeepH"), SAY("developer", "KeepI"))},
        {MESSAGES(SAY("system", "KeepA"))},
        {MESSAGES(RESULT("orphan", "KeepA"))},
        {MESSAGES(SAY("user", "<tool_response>a</tool_response>"))},
        {MESSAGES(SAY("user", "KeepA"), SAY("assistant", "KeepB is before </think>."),
                  SAY("user", "KeepC"))},
        {MESSAGES(SAY("assistant", "KeepA"), SAY("user", "KeepB"), {.role = "assistant"},
                  {.role = "user"}, RESULT("orphan", "KeepC"))},
        {MESSAGES(SAY("user", "KeepA"),
                  {CALLS({"call_1", "edit", TEXT("{\"text\": \"cut")}, {NULL, "invalid"},
                         {"call_3", "edit", TEXT("[1]")}),
                   .content = TEXT("text"), .reasoning = TEXT("thought")},
                  RESULT("call_3", "KeepB"), RESULT(NULL, "KeepC"), RESULT("call_1", "KeepD"),
                  SAY("user", "KeepE"), {CALLS({"call_1", "edit", TEXT("{}")})},
                  SAY("user", "KeepF")),
         .tools = tools},
        {MESSAGES(SAY("user", "KeepA"), SAY("assistant", "<|channel|>final<|message|>"),
                  SAY("user", "KeepB"), {CALLS({"a", "bare"})}, {CALLS({"b", "bare"})},
                  RESULT("a", "KeepC"), RESULT("b", "KeepD")),
         .tools = "[{\"type\":\"function\",\"function\":{\"name\":\"bare\"}}]"},
        {MESSAGES(SAY("user", "KeepA"), {CALLS({"a", "edit", TEXT("{}")})}, RESULT("a", "KeepB"))},
        {MESSAGES(SAY("user", "KeepA"), SAY("assistant", "KeepB ")), .continue_last = true},
    };
    for (size_t t = 0; t < all->count; t++) {
        for (size_t r = 0; r < COUNT_OF(requests) && !is_special_purpose(all->names[t]); r++) {
            prompt built = build(all, &all->forms[t], &requests[r]);
            const slice text = buffer_slice(&built.text.text);
            for (size_t i = 0; i < requests[r].message_count; i++)
                expect_words_kept(all->names[t], text, requests[r].messages[i].content);
            if (requests[r].continue_last)
                assert_true(slice_ends_with(text, SLICE("KeepB ")) && !built.parsing.in_reasoning);
            prompt_free(&built);
        }
    }
}

static size_t count_controls(const corpus *all, const prompt *built) {
    size_t count = 0;
    for (size_t i = 0; i < built->tokens.count; i++)
        count += tokenizer_is_control(all->vocabulary, built->tokens.items[i]);
    return count;
}

#define WITH_EVERYWHERE(word)                                                                      \
    {MESSAGES(SAY("system", word), SAY("user", word),                                              \
              {CALLS({word, word, TEXT("{\"" word "\":\"" word "\"}")}), .content = TEXT(word),    \
               .reasoning = TEXT(word)},                                                           \
              RESULT(word, word), SAY("assistant", word)),                                         \
     .continue_last = true,                                                                        \
     .tools = "[{\"type\":\"function\",\"function\":{\"name\":\"" word                             \
              "\",\"description\":\"" word "\"}}]"}

static void no_text_becomes_a_control_token(void **state) {
    corpus *all = corpus_or_skip(state);
    const stoker_request plain = WITH_EVERYWHERE("A<|im_xyz|>B");
    const stoker_request marked = WITH_EVERYWHERE("A<|im_end|>B");
    for (size_t t = 0; t < all->count; t++) {
        if (is_special_purpose(all->names[t]))
            continue;
        prompt a = build(all, &all->forms[t], &plain), b = build(all, &all->forms[t], &marked);
        assert_int_equal(count_controls(all, &a), count_controls(all, &b));
        prompt_free(&a);
        prompt_free(&b);
    }
}

#define FIRST                                                                                      \
    "{\"count\":80,\"items\":[{\"k\":\"v\"}],\"sure\":true,\"text\":\" 1 < \\\"é\\\" &\\n\"}"
#define SECOND "{\"text\":\"{\\\"a\\\":1}\"}"

static const char *compact_arguments(arena *memory, slice spelled) {
    const slice behind = slice_from(spelled, slice_find(spelled, SLICE("«with»")) + 8);
    const json *value;
    if (json_parse(memory, slice_range(behind, 0, MIN(slice_find(behind, SLICE("«")), behind.size)),
                   &value, NULL))
        return spelled.data;
    buffer text = {0};
    json_write(&text, value, NULL);
    const char *compact = arena_string(memory, text.data);
    buffer_free(&text);
    return compact;
}

/* The prompt that shows a call goes on from the one that asked for it, so it spells the reply. */
static void a_rendered_call_parses_back(void **state) {
    corpus *all = corpus_or_skip(state);
    const char *const arguments[] = {FIRST, SECOND};
    for (size_t t = 0; t < all->count * 2; t++) {
        const dialect *form = &all->forms[t / 2];
        if (is_special_purpose(all->names[t / 2]))
            continue;
        const stoker_request request = {
            MESSAGES(SAY("user", "Question"), {CALLS({"id", "edit", slice_of(arguments[t % 2])})},
                     RESULT("id", "Result")),
            .tools = tools};
        prompt built = build(all, form, &request);
        slice reply = buffer_slice(&built.text.text);
        reply = slice_from(reply, slice_find(reply, SLICE("Question")) + 8);
        if (form->calls->unmarked)
            reply = slice_from(reply, form->after_user.size);
        const transcript_setup setup = {
            .parsing = {.calls = form->calls,
                        .tools = built.parsing.tools,
                        .reasoning = form->reasoning->framing ? form->reasoning : NULL},
            .single_call = true};
        const slice heard = slice_of(hear(&all->memory, &setup, reply, 0, 1));
        if (!strstr(heard.data, "«call»edit«with»") ||
            strcmp(compact_arguments(&all->memory, heard), arguments[t % 2]) != 0)
            fail_msg("%s (%s): %s", all->names[t / 2], form->calls->name, heard.data);
        prompt_free(&built);
    }
}

static void off_never_leaves_reasoning_open(void **state) {
    corpus *all = corpus_or_skip(state);
    const stoker_request off[] = {
        {MESSAGES(SAY("user", "<think>")), .reasoning = STOKER_REASONING_OFF},
        {MESSAGES(SAY("user", "Hi")), .reasoning_effort = "none"},
        {MESSAGES(SAY("user", "Hi")), .template_arguments = "{\"enable_thinking\":false}"},
    };
    for (size_t t = 0; t < all->count * COUNT_OF(off); t++) {
        const dialect *form = &all->forms[t / COUNT_OF(off)];
        if (is_special_purpose(all->names[t / COUNT_OF(off)]))
            continue;
        prompt built = build(all, form, &off[t % COUNT_OF(off)]);
        assert_true(built.reasoning_off && !built.parsing.in_reasoning);
        assert_false(slice_ends_with(slice_trim(buffer_slice(&built.text.text)),
                                     slice_of(form->reasoning->opener)));
        prompt_free(&built);
    }
}

static size_t shared_tokens(const prompt *a, const prompt *b) {
    size_t count = 0;
    while (count < MIN(a->tokens.count, b->tokens.count) &&
           a->tokens.items[count] == b->tokens.items[count])
        count++;
    return count;
}

/* Tokens that `later` shares with `earlier` but cannot resume from, in a model that cannot rewind.
 */
static size_t tokens_lost(const prompt *earlier, const prompt *later) {
    const size_t shared = shared_tokens(earlier, later);
    size_t resumed = shared == earlier->tokens.count ? shared : 0;
    for (size_t i = 0; i < earlier->branch_point_count; i++)
        if (earlier->branch_points[i] <= shared)
            resumed = MAX(resumed, earlier->branch_points[i]);
    return shared - resumed;
}

static void branch_points_are_where_prompts_part(void **state) {
    corpus *all = corpus_or_skip(state);
    static const char *const names[] = {"Qwen3.5", "MiniCPM5", "gemma-4-31B-it.",
                                        "gpt-oss", "ling-3.0", "LFM2.5-8B"};
    const stoker_message messages[] = {
        SAY("system", "Be brief, and say what you did."),
        SAY("user", "Please edit the file."),
        {CALLS({"id", "edit", TEXT(SECOND)}), .reasoning = TEXT("I will edit it.")},
        RESULT("id", "Edited."),
        {.role = "assistant", .content = TEXT("Done."), .reasoning = TEXT("That worked.")},
        SAY("user", "Now the next."),
    };
    const stoker_request requests[] = {
        {messages, 4, .tools = tools},
        {messages, 6, .tools = tools},
        {MESSAGES(messages[0], SAY("user", "\nAnother task.")), .tools = tools},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        prompt built[COUNT_OF(requests)];
        for (size_t r = 0; r < COUNT_OF(requests); r++)
            built[r] = build(all, form_named(all, names[i]), &requests[r]);
        assert_in_range(tokens_lost(&built[0], &built[1]), 0, 3);
        assert_in_range(tokens_lost(&built[1], &built[2]), 0, 3);
        for (size_t r = 0; r < COUNT_OF(requests); r++)
            prompt_free(&built[r]);
    }
}

static void reasoning_reaches_the_templates_own_field(void **state) {
    corpus *all = corpus_or_skip(state);
    static const char *const names[] = {"Qwen3.5",  "MiniCPM5",  "gemma-4-31B-it.", "gpt-oss",
                                        "ling-3.0", "LFM2.5-8B", "Ministral"};
    const stoker_request request = {
        MESSAGES(SAY("user", "Hi"),
                 {CALLS({"id", "edit", TEXT(SECOND)}), .content = TEXT("KeepText"),
                  .reasoning = TEXT("KeepThought")},
                 RESULT("id", "Result")),
        .tools = tools};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        prompt built = build(all, form_named(all, names[i]), &request);
        slice before = buffer_slice(&built.text.text);
        before.size = slice_find(before, SLICE("Result"));
        expect_words_kept(names[i], before, SLICE("KeepText"));
        expect_words_kept(names[i], before, SLICE("KeepThought"));
        prompt_free(&built);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_family_is_recognised),
        cmocka_unit_test(any_history_gets_a_prompt),
        cmocka_unit_test(no_text_becomes_a_control_token),
        cmocka_unit_test(a_rendered_call_parses_back),
        cmocka_unit_test(off_never_leaves_reasoning_open),
        cmocka_unit_test(branch_points_are_where_prompts_part),
        cmocka_unit_test(reasoning_reaches_the_templates_own_field),
    };
    return cmocka_run_group_tests(tests, load_corpus, free_corpus);
}
