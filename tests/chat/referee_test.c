/* What the referee lets a model write. */
#include "base/random.h"
#include "chat/referee.h"
#include "hearing.h"

static const char tools[] =
    "[{\"function\":{\"name\":\"set\",\"parameters\":{\"properties\":{"
    "\"mode\":{\"enum\":[\"on\",\"one\",\"a<b\"]},"
    "\"level\":{\"type\":\"integer\",\"minimum\":1,\"maximum\":20},"
    "\"flags\":{\"type\":\"array\",\"items\":{\"type\":\"boolean\"},\"maxItems\":2},"
    "\"unit\":{\"enum\":[\"nm\",null]},"
    "\"at\":{\"$ref\":\"#/$defs/at\"}},\"required\":[\"level\",\"mode\"],"
    "\"$defs\":{\"at\":{\"type\":\"object\",\"properties\":{\"x\":{\"const\":1},\"y\":{\"const\":"
    "\"z\"}},\"required\":[\"x\"],\"additionalProperties\":false}}}}},"
    "{\"function\":{\"name\":\"stop\"}}]";

static const char writing_tools[] =
    "[{\"function\":{\"name\":\"write\",\"parameters\":{\"properties\":{\"text\":{\"type\":"
    "\"string\",\"maxLength\":65536,\"pattern\":\"\\\\S\"},\"path\":{\"type\":\"string\"}},"
    "\"required\":[\"path\",\"text\"]}}}]";

/* `reply` has a ¦ before what must be refused, be it the end; or else it must be whole. */
static void expect_verdict(parser_setup setup, const stoker_request *request, const char *reply) {
    stoker_error error;
    arena memory = {0};
    setup.tools = request->tools ? callable_tools(&memory, request->tools) : NULL;
    setup.constrained = request->schema != NULL;
    referee judge = {.position = parser_start(&setup),
                     .requires_call = request->tool_choice == STOKER_TOOLS_REQUIRED};
    if (request->schema)
        assert_ok(matchers_set_answer(&judge.grammars, request, NULL, &error));
    const char *refused = strstr(reply, "¦");
    const size_t allowed = refused ? (size_t)(refused - reply) : strlen(reply);
    for (size_t at = 0; at < allowed; at++) {
        if (!referee_allows(&judge, (slice){reply + at, allowed - at}) ||
            !referee_allows(&judge, (slice){reply + at, 1}))
            fail_msg("refused at byte %zu: %s", at, reply);
        referee_accept(&judge, (slice){reply + at, 1});
    }
    const char *next = refused ? refused + strlen("¦") : NULL;
    if (next && (*next ? referee_allows(&judge, slice_of(next)) : referee_allows_end(&judge)))
        fail_msg("allowed: %s", reply);
    if (!next && !referee_allows_end(&judge))
        fail_msg("may not end: %s", reply);
    referee_free(&judge);
    arena_free(&memory);
}

static void expect_verdicts(const char *syntax, const stoker_request *request,
                            const char *const *replies) {
    const parser_setup setup = {.calls = syntax_named(syntax),
                                .reasoning = &generic_reasoning_syntax,
                                .bans_calls = request->tool_choice == STOKER_TOOLS_NONE,
                                .compact = true};
    for (; *replies; replies++)
        expect_verdict(setup, request, *replies);
}

#define EXPECT(syntax, request, ...)                                                               \
    expect_verdicts(syntax, request, (const char *const[]){__VA_ARGS__, NULL})

#define SET "<tool_call>\n{\"name\": \"set\", \"arguments\": {"
#define WRITE "<tool_call>\n<function=write>\n<parameter=text>\n"

static void a_call_must_fit_its_tool(void **state) {
    (void)state;
    const stoker_request request = {.tools = tools};
    EXPECT("hermes", &request, "Plain <tool_call> prose.",
           SET "\"at\": {\"y\": \"z\", \"x\": 1}, \"level\": 20, \"mode\": \"on\"}}\n</tool_call>",
           "<tool_call>\n{\"name\": \"s¦x", "<tool_call>\n{\"name\": \"s¦", "<tool_call>{\"¦arg",
           SET "\"¦x", SET "\"level\": 2¦1", SET "\"level\": ¦\"", SET "\"level\": 2¦}",
           SET "\"level\": 2¦", SET "\"mode\": \"o¦\"", SET "\"level\": 2, \"level\": 2, \"¦l");
    EXPECT("python", &request, "<|tool_call_start|>[set(mode='one', level=3, flags=[True])]",
           "<|tool_call_start|>[set(flags=[¦N");
    EXPECT("gemma", &request, "<|tool_call>call:set{at:{x:1},level:3,mode:<|\"|>a<b<|\"|>}",
           "<|tool_call>call:set{level:¦<", "<|tool_call>call:set{mode:<|\"|>o¦<");
    EXPECT("minicpm", &request,
           "<function name=\"set\"><param name=\"mode\"><![CDATA[a<b]]></param>"
           "<param name=\"level\">3</param><param name=\"unit\">None</param></function>",
           "<function name=\"set\"><param name=\"mode\">o¦<");
    EXPECT("qwen-xml", &(stoker_request){.tools = writing_tools},
           WRITE "a </parameter> b\n</parameter>\n<parameter=path>\np\n</parameter>\n</function>",
           WRITE "a\n</parameter>\n<¦/", WRITE "a\n</parameter>\n<parameter=¦x", WRITE "a¦");
}

static void parameters_can_be_indirect(void **state) {
    (void)state;
    const stoker_request referred = {
        .tools = "[{\"function\":{\"name\":\"set\",\"parameters\":{\"$ref\":\"#/$defs/"
                 "p\",\"$defs\":{\"n\":{\"type\":\"integer\"},\"p\":{\"properties\":{\"a\":{\"$"
                 "ref\":\"#/$defs/n\"}}}}}}}]"};
    EXPECT("hermes", &referred, SET "\"a\": 1}", SET "\"a\": ¦t", SET "\"¦b");
    const stoker_request joint = {
        .tools = "[{\"function\":{\"name\":\"set\",\"parameters\":{\"properties\":{\"a\":{}},"
                 "\"oneOf\":[{\"properties\":{\"b\":{}}}]}}}]"};
    EXPECT("hermes", &joint, SET "\"b\": 1}");
}

static void tool_choice_is_kept(void **state) {
    (void)state;
    EXPECT("mistral", (&(stoker_request){.tools = tools, .tool_choice = STOKER_TOOLS_REQUIRED}),
           "<think>Free.</think>\n[TOOL_CALLS]stop[ARGS]{}", "¦Hello", "¦", "<think>Hm¦",
           "<think></think>¦Hello");
    EXPECT("hermes", (&(stoker_request){.tools = tools, .tool_choice = STOKER_TOOLS_NONE}),
           "A <table> or <too>.", "¦<tool_call>", "<tool¦_");
}

static void a_schema_binds_only_the_answer(void **state) {
    (void)state;
    const stoker_request request = {
        .tools = tools,
        .schema = "{\"type\":\"object\",\"properties\":{\"a\":{\"type\":\"string\"}},"
                  "\"required\":[\"a\"]}"};
    EXPECT("hermes", &request, "<think>Free.</think>\n\n{\"a\": \"<tool_call>\"}", "{\"a\":\"\"}",
           "<tool_call>{\"name\": \"stop\"}</tool_call>", "¦Hello", "<think>Hm¦", "{¦}",
           "<think>Hm</think>¦", "{\"a\":\"\"}¦<tool_call>");
}

static void expect_valid_call(arena *memory, slice name, slice text) {
    stoker_error error;
    const json *arguments;
    assert_ok(json_parse(memory, text, &arguments, &error));
    if (slice_is(name, "stop")) {
        assert_int_equal(json_count(arguments), 0);
        return;
    }
    assert_true(slice_is(name, "set"));
    assert_in_range(json_integer(json_get(arguments, "level"), 0), 1, 20);
    assert_non_null(strstr("|on|one|a<b|", json_string(json_get(arguments, "mode"), "?")));
    assert_string_equal(json_string(json_get(arguments, "unit"), "nm"), "nm");
    JSON_EACH (flag, json_get(arguments, "flags"))
        assert_true(json_is(flag, JSON_BOOL));
    if (json_get(arguments, "at"))
        assert_int_equal(json_integer(json_get(json_get(arguments, "at"), "x"), 0), 1);
}

static void walk(const call_syntax *syntax, uint64_t *seed) {
    arena memory = {0};
    const parser_setup setup = {.calls = syntax, .tools = callable_tools(&memory, tools)};
    referee judge = {.position = parser_start(&setup), .requires_call = true};
    judge.position.setup.compact = true;
    transcript heard = transcript_start(&(transcript_setup){.parsing = setup});
    buffer reply = {0};
    while (judge.now.calls_ended == 0) {
        /* An odd stride visits every byte. */
        const uint32_t start = random_below(seed, 256), stride = random_below(seed, 128) * 2 + 1;
        char byte = 0;
        bool found = false;
        for (uint32_t i = 0; i < 256 && !found; i++) {
            byte = (char)(start + i * stride);
            found = referee_allows(&judge, (slice){&byte, 1});
        }
        if (!found || reply.size > 20000)
            fail_msg("%s leads nowhere after: %s", syntax->name, buffer_slice(&reply).data);
        buffer_append_char(&reply, byte);
        referee_accept(&judge, (slice){&byte, 1});
    }
    transcript_feed(&heard, buffer_slice(&reply));
    const transcript_entry *entries = heard.entries.items + heard.entries.count - 2;
    const slice text = buffer_slice(&heard.entry_text);
    assert_int_equal(heard.calls_ended, 1);
    expect_valid_call(&memory, slice_range(text, entries[0].begin, entries[0].end),
                      slice_range(text, entries[1].begin, entries[1].end));
    buffer_free(&reply);
    transcript_free(&heard);
    referee_free(&judge);
    arena_free(&memory);
}

/* A model that picks any allowed byte must never be cornered, and must arrive at a valid call. */
static void every_allowed_path_gives_a_valid_call(void **state) {
    (void)state;
    uint64_t seed = 3;
    for (int round = 0; round < 4; round++) {
        for (const call_syntax *syntax = call_syntaxes; syntax->name; syntax++)
            walk(syntax, &seed);
        walk(&generic_call_syntax, &seed);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_call_must_fit_its_tool),
        cmocka_unit_test(parameters_can_be_indirect),
        cmocka_unit_test(tool_choice_is_kept),
        cmocka_unit_test(a_schema_binds_only_the_answer),
        cmocka_unit_test(every_allowed_path_gives_a_valid_call),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
