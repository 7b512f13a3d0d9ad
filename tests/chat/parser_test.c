/* Replies in each syntax, cut at every byte, against what a client must get. */
#include "base/random.h"
#include "hearing.h"

static const char tools[] =
    "[{\"function\":{\"name\":\"f\",\"parameters\":{\"properties\":{"
    "\"s\":{\"type\":\"string\"},\"n\":{\"type\":\"integer\"},\"b\":{\"type\":\"boolean\"},"
    "\"list\":{\"$ref\":\"#/$defs/list\"},\"any\":{},\"opt\":{\"type\":[\"string\",\"null\"]}},"
    "\"$defs\":{\"list\":{\"type\":\"array\"}}}}},"
    "{\"function\":{\"name\":\"fg\"}},"
    "{\"function\":{\"name\":\"open\",\"parameters\":{\"type\":\"object\"}}}]";

typedef struct example {
    const char *syntax, *input, *expected;
} example;

static void check(const example *examples, size_t count, const char *reasoning_clue) {
    arena memory = {0};
    const reasoning_syntax *reasoning = reasoning_syntaxes;
    while (strcmp(reasoning->clue, reasoning_clue) != 0)
        reasoning++;
    transcript_setup setup = {
        .parsing = {.tools = callable_tools(&memory, tools), .reasoning = reasoning}};
    for (size_t i = 0; i < count; i++) {
        setup.parsing.calls = syntax_named(examples[i].syntax);
        expect_at_every_cut(&setup, examples[i].input, examples[i].expected);
    }
    arena_free(&memory);
}

#define CHECK(clue, ...)                                                                           \
    check((const example[]){__VA_ARGS__}, COUNT_OF(((const example[]){__VA_ARGS__})), clue)

#define HERMES(name, arguments)                                                                    \
    "<tool_call>\n{\"name\": \"" name "\", \"arguments\": " arguments "}\n</tool_call>"
#define QWEN(parameters) "<tool_call>\n<function=f>\n" parameters "</function>\n</tool_call>"
#define PARAMETER(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define NESTED                                                                                     \
    "{ \"s\":\"a}\\\"</tool_call>\\u00e9😀\",\n \"list\" : [1.50, {\"k\": [null]}, -2E+3] }"

static void json_arguments_keep_their_bytes(void **state) {
    (void)state;
    CHECK("think>",
          {"hermes", "Look.\n\n" HERMES("f", NESTED) "\n" HERMES("fg", "{}") "\n",
           "«text»Look.«call»f«with»" NESTED "«call»fg«with»{}"},
          {"hermes", "<tool_call>{\"name\":\"fg\"}</tool_call>Done", "«call»fg«with»{}«text»Done"},
          {"generic",
           "<tool_call>[{\"name\": \"fg\", \"arguments\": {}}, "
           "{\"name\": \"f\", \"arguments\": {\"n\": 1}}]</tool_call>",
           "«call»fg«with»{}«call»f«with»{\"n\": 1}"},
          {"llama", "{\"name\": \"f\", \"parameters\": " NESTED "}", "«call»f«with»" NESTED},
          {"llama",
           "<|python_tag|>{\"type\": \"function\", \"name\": \"fg\", \"parameters\": {}}; "
           "{\"name\": \"fg\", \"parameters\": {}}",
           "«call»fg«with»{}«call»fg«with»{}"},
          {"mistral", "Hm[TOOL_CALLS]f[ARGS]" NESTED "[TOOL_CALLS]fg[CALL_ID]a1[ARGS]{}",
           "«text»Hm«call»f«with»" NESTED "«call»fg«with»{}"},
          {"mistral-list", "[TOOL_CALLS] [{\"name\": \"f\", \"arguments\": " NESTED "}]",
           "«call»f«with»" NESTED},
          {"json-list", "<tool_calls>[{\"name\": \"f\", \"arguments\": " NESTED "}]</tool_calls>",
           "«call»f«with»" NESTED},
          {"hunyuan", "<tool_calls><tool_call>f\n```json\n" NESTED "\n```</tool_call></tool_calls>",
           "«call»f«with»" NESTED},
          {"deepseek-r1",
           "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n" NESTED
           "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
           "«call»f«with»" NESTED});
}

static void loose_json_becomes_json(void **state) {
    (void)state;
    CHECK(
        "think>",
        {"hermes", HERMES("f", "{\"s\": \"a\nb\\d\", \"list\": ['x', True, None]}"),
         "«call»f«with»{\"s\": \"a\\nb\\\\d\", \"list\": [\"x\", true, null]}"},
        {"hermes", HERMES("f", "{\"n\": 1, \"n\": 2, \"b\": true}"),
         "«call»f«with»{\"n\": 1, \"b\": true}"},
        {"python",
         "<|tool_call_start|>[f(s='it's \\'\\x41\"', b=False, list=[1, {'k': None}]), "
         "open(x_1=\"y\",), fg()]<|tool_call_end|>Wait.",
         "«call»f«with»{\"s\":\"it's \\u0027\\u0041\\\"\",\"b\":false,\"list\":[1, {\"k\": null}]}"
         "«call»open«with»{\"x_1\":\"y\"}«call»fg«with»{}«text»Wait."});
    CHECK("<channel|>",
          {"gemma",
           "<|channel>thought\nHm\n<channel|><|tool_call>call:f{list:[{a b:<|\"|><|\"|>},2],n:-3,"
           "s:<|\"|>\"a\\n<|,}\n<|\"|>}<tool_call|>",
           "«think»Hm«call»f«with»{\"list\":[{\"a "
           "b\":\"\"},2],\"n\":-3,\"s\":\"\\\"a\\\\n<|,}\\n\"}"});
}

static void tagged_values_follow_the_schema(void **state) {
    (void)state;
    CHECK(
        "think>",
        {"qwen-xml",
         QWEN(PARAMETER("s", "{\"a\":1}") PARAMETER("n", "80") PARAMETER("n", "81")
                  PARAMETER("b", "True") PARAMETER("list", "[\"</parameter>\"]")),
         "«call»f«with»{\"s\":\"{\\\"a\\\":1}\",\"n\":80,\"b\":true,\"list\":[\"</parameter>\"]}"},
        {"qwen-xml", QWEN(PARAMETER("s", "\n  a\n</parameter>\nb\t\n")),
         "«call»f«with»{\"s\":\"\\n  a\\n</parameter>\\nb\\t\\n\"}"},
        {"qwen-xml", QWEN(PARAMETER("s", "") PARAMETER("opt", "None") PARAMETER("any", "[1, 2]")),
         "«call»f«with»{\"s\":\"\",\"opt\":null,\"any\":[1, 2]}"},
        {"qwen-xml", QWEN(PARAMETER("opt", "12") PARAMETER("any", "1.2.3") PARAMETER("s", "null")),
         "«call»f«with»{\"opt\":\"12\",\"any\":\"1.2.3\",\"s\":\"null\"}"},
        {"qwen-xml", QWEN(PARAMETER("opt", "nullable") PARAMETER("any", "[a")),
         "«call»f«with»{\"opt\":\"nullable\",\"any\":\"[a\"}"},
        {"qwen-xml", "<function=fg>\n</function>\n</tool_call>", "«call»fg«with»{}"},
        {"minicpm",
         "<function name=\"f\"><param name=\"s\"><![CDATA[a < b &\n]]></param>c]]></param>"
         "<param name=\"list\">[True, {'a': 'b'}]</param><param name=\"opt\"> x </param>"
         "</function>\n<function name=\"fg\"></function>",
         "«call»f«with»{\"s\":\"a < b &\\n]]></param>c\",\"list\":[true, {\"a\": \"b\"}],"
         "\"opt\":\" x \"}«call»fg«with»{}"},
        {"arg-key",
         "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>007</arg_value><arg_key>n</arg_key>"
         "<arg_value>7</arg_value>\n</tool_call>\n<tool_call>fg</tool_call>",
         "«call»f«with»{\"s\":\"007\",\"n\":7}«call»fg«with»{}"});
}

static void prose_is_no_call(void **state) {
    (void)state;
    CHECK("think>", {"hermes", "Use <tool_call> tags. <tool", "«text»Use <tool_call> tags. <tool"},
          {"hermes", " a <think> b </think>\n", "«text» a <think> b </think>\n"},
          {"llama", "{\"name\": \"Ann\", \"age\": 3}", "«text»{\"name\": \"Ann\", \"age\": 3}"},
          {"llama", "Try {\"name\": \"fg\", \"parameters\": {}}",
           "«text»Try {\"name\": \"fg\", \"parameters\": {}}"},
          {"hermes", HERMES("other", "{}"), "«text»" HERMES("other", "{}")});
}

static void a_cut_call_is_not_completed(void **state) {
    (void)state;
    CHECK("think>",
          {"hermes", "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"ab",
           "«call»f«with»{\"s\": \"ab"},
          {"qwen-xml", "<tool_call><function=f>" PARAMETER("n", "1") "<param",
           "«call»f«with»{\"n\":1"},
          {"qwen-xml", "<tool_call><function=fg></function></tool_call>", "«call»fg«with»{}"},
          {"hermes", "<tool_call>{\"name\": \"fg\", \"arguments\": {}}</tool", "«call»fg«with»{}"});
}

#define CALL QWEN(PARAMETER("n", "1"))

static void a_call_in_reasoning_counts_only_as_the_last_word(void **state) {
    (void)state;
    CHECK("think>",
          {"qwen-xml", "\n<think>\nNo <tool_call> needed.\n\nNo.\n</think>\n\nTwo.",
           "«think»No <tool_call> needed.\n\nNo.«text»Two."},
          {"qwen-xml", "<think>So\n" CALL "\n</think>\n\n", "«think»So«call»f«with»{\"n\":1}"},
          {"qwen-xml", "<think>So\n" CALL "\n" CALL,
           "«think»So«call»f«with»{\"n\":1}«call»f«with»{\"n\":1}"},
          {"qwen-xml", "<think>" CALL " or not</think>", "«think»" CALL " or not"},
          {"qwen-xml", "<think>" CALL "</think>No.", "«think»" CALL "«text»No."},
          {"qwen-xml", "<think>" CALL " no: " CALL, "«think»" CALL " no: «call»f«with»{\"n\":1}"},
          {"qwen-xml", "<think>" CALL "</think>" CALL, "«think»" CALL "«call»f«with»{\"n\":1}"},
          {"qwen-xml", "<think><function=f><parameter=n>1", "«think»<function=f><parameter=n>1"});
}

#define ANALYSIS "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

static void channels_and_frames_are_dropped(void **state) {
    (void)state;
    CHECK(
        "<|channel|>",
        {"harmony", ANALYSIS "<|channel|>final<|message|>Say to=functions.f.",
         "«think»Hm.«text»Say to=functions.f."},
        {"harmony",
         ANALYSIS "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
                  "<|channel|>commentary to=functions.f <|constrain|>json<|message|>" NESTED,
         "«think»Hm.«text»Looking.«call»f«with»" NESTED},
        {"harmony", " to=functions.fg<|channel|>commentary json<|message|>{}", "«call»fg«with»{}"});
    CHECK("<answer>",
          {"json-list", "<think>\nHm\n</think>\n<answer>\nYes\n</answer>", "«think»Hm«text»Yes"});
    CHECK("[THINK]", {"mistral", "[THINK]Hm[/THINK]Yes", "«think»Hm«text»Yes"});
}

static void the_prompt_can_open_the_reasoning(void **state) {
    (void)state;
    const transcript_setup setup = {
        .parsing = {.reasoning = &generic_reasoning_syntax, .in_reasoning = true}};
    expect_at_every_cut(&setup, "a <think></think> b", "«think»a <think>«text»b");
    expect_at_every_cut(&setup, "\n<think>\na</think>b", "«think»a«text»b");
}

static void text_is_whole_utf8(void **state) {
    (void)state;
    const transcript_setup raw = {0};
    expect_at_every_cut(&raw, " a😀\n", "«text» a😀\n");
    expect_at_every_cut(&raw, "a\xffz", "«text»a\ufffdz");
    expect_at_every_cut(&raw, "a\xf0\x9f", "«text»a\ufffd");
}

static void stop_strings_leave_reasoning_and_calls_alone(void **state) {
    (void)state;
    arena memory = {0};
    stoker_error error;
    transcript_setup setup = {.parsing = {.calls = syntax_named("hermes"),
                                          .tools = callable_tools(&memory, tools),
                                          .reasoning = &generic_reasoning_syntax}};
    assert_ok(stop_set_create(&memory, (slice[]){SLICE("END"), SLICE(""), SLICE("\n\n")}, 3,
                              &setup.stops, &error));
    expect_at_every_cut(&setup, "<think>END</think>\n\nan EN END no",
                        "«think»END«text»an EN «stop»END");
    expect_at_every_cut(&setup, "a\nb \n\nc", "«text»a\nb «stop»\n\n");
    expect_at_every_cut(&setup, "EN" HERMES("f", "{\"s\": \"END\"}") "D",
                        "«text»EN«call»f«with»{\"s\": \"END\"}«text»D");
    assert_fails(stop_set_create(&memory, &SLICE("\xf0"), 1, &setup.stops, &error), STOKER_INVALID,
                 "UTF-8");
    arena_free(&memory);
}

static slice random_word(arena *memory, uint64_t *seed, size_t size) {
    char *word = ARENA_NEW(memory, char, size + 1);
    for (size_t i = 0; i < size; i++)
        word[i] = "abc"[random_below(seed, 3)];
    return (slice){word, size};
}

static void stop_strings_agree_with_a_plain_search(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 300; round++) {
        arena memory = {0};
        stoker_error error;
        slice stops[5];
        for (size_t i = 0; i < COUNT_OF(stops); i++)
            stops[i] = random_word(&memory, &seed, 2 + random_below(&seed, 5));
        const stop_set *set;
        assert_ok(stop_set_create(&memory, stops, COUNT_OF(stops), &set, &error));
        const slice text = random_word(&memory, &seed, 60);
        uint32_t position = 0;
        for (size_t end = 1; end <= text.size; end++) {
            size_t longest = 0, pending = 0;
            for (size_t i = 0; i < COUNT_OF(stops); i++)
                for (size_t size = 1; size <= stops[i].size; size++)
                    if (slice_ends_with(slice_range(text, 0, end),
                                        slice_range(stops[i], 0, size))) {
                        pending = MAX(pending, size);
                        longest = size == stops[i].size ? MAX(longest, size) : longest;
                    }
            assert_int_equal(stop_set_step(set, &position, text.data[end - 1]), longest);
            assert_int_equal(stop_set_pending(set, position), pending);
        }
        arena_free(&memory);
    }
}

/* Markup thrown together at random, so mostly broken. */
static void any_reply_is_the_same_however_it_is_cut(void **state) {
    (void)state;
    static const char *const fragments[] = {
        "<think>",
        "</think>",
        "<tool_call>\n",
        "</tool_call>",
        "<function=f>",
        "</function>",
        "<parameter=s>",
        "<parameter=any>",
        "<parameter=n>",
        "</parameter>",
        "\n",
        " ",
        "12",
        "x",
        "{\"name\": \"f\", \"arguments\": {",
        "\"s\": ",
        "\"",
        "}",
        ",",
        "[",
        "]",
        "'",
        "\\",
        "é",
        "\xf0\x9f",
        "<",
        "null",
        "<function name=\"f\">",
        "<param name=\"s\">",
        "<![CDATA[",
        "]]>",
        "</param>",
        "                    ",
    };
    static const char *const syntaxes[] = {"hermes", "qwen-xml", "minicpm", "llama"};
    uint64_t seed = 2;
    for (int round = 0; round < 4000; round++) {
        arena memory = {0};
        const transcript_setup setup = {.parsing = {.calls = syntax_named(syntaxes[round % 4]),
                                                    .tools = callable_tools(&memory, tools),
                                                    .reasoning = &generic_reasoning_syntax}};
        buffer reply = {0};
        for (int i = 0; i < 30; i++)
            buffer_append_string(&reply, fragments[random_below(&seed, COUNT_OF(fragments))]);
        const slice text = buffer_slice(&reply);
        assert_string_equal(hear(&memory, &setup, text, 0, 1 + random_below(&seed, 4)),
                            hear(&memory, &setup, text, text.size, 1));
        buffer_free(&reply);
        arena_free(&memory);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(json_arguments_keep_their_bytes),
        cmocka_unit_test(loose_json_becomes_json),
        cmocka_unit_test(tagged_values_follow_the_schema),
        cmocka_unit_test(prose_is_no_call),
        cmocka_unit_test(a_cut_call_is_not_completed),
        cmocka_unit_test(a_call_in_reasoning_counts_only_as_the_last_word),
        cmocka_unit_test(channels_and_frames_are_dropped),
        cmocka_unit_test(the_prompt_can_open_the_reasoning),
        cmocka_unit_test(text_is_whole_utf8),
        cmocka_unit_test(stop_strings_leave_reasoning_and_calls_alone),
        cmocka_unit_test(stop_strings_agree_with_a_plain_search),
        cmocka_unit_test(any_reply_is_the_same_however_it_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
