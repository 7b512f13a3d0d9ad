#include "chat/syntax.h"

#include "chat/pattern.h"

/* clang-format off */

#define COLON GAP ": "
#define COMMA GAP ", "

#define JSON_KEY "\"" NAME "\"" COLON
#define JSON_ARGUMENTS                                                                             \
    .notation = NOTATION_JSON, .first_key = GAP JSON_KEY, .next_key = COMMA JSON_KEY,              \
    .arguments_close = GAP "}"

/* The object {"name": ..., "arguments": {...}}, up to the first argument and from the last. */
#define OBJECT_NAME "{" GAP "\"" COMMIT "name\"" COLON "\"" NAME "\""
#define OBJECT_ARGUMENTS COMMA "\"" EITHER("arguments", "parameters") "\"" COLON "{"
#define OBJECT_OPEN OBJECT_NAME OBJECT_ARGUMENTS
#define OBJECT_CLOSE TOLERATE(COMMA "\"id\"" COLON "\"" ID "\"") GAP "}"

#define JSON_LIST(before, after)                                                                   \
    JSON_ARGUMENTS, .open = before GAP "[" GAP OBJECT_OPEN,                                        \
    .next = OBJECT_CLOSE COMMA OBJECT_OPEN, .close = OBJECT_CLOSE GAP "]" after

#define TAGGED(key, close)                                                                         \
    .notation = NOTATION_TAGGED, .first_key = key, .next_key = key, .value_close = close

/* Calls in one block of <invoke> elements whose tags start with `prefix`. */
#define INVOKE(prefix) "\n<" prefix "invoke name=\"" COMMIT NAME "\">"
#define INVOKE_BLOCK(block, prefix, attribute)                                                     \
    TAGGED("\n<" prefix "parameter name=\"" COMMIT NAME "\"" attribute ">",                        \
           "</" prefix "parameter>"),                                                              \
    .open = "<" block ">" INVOKE(prefix), .arguments_close = "\n</" prefix "invoke>",              \
    .next = INVOKE(prefix), .close = "\n</" block ">"

#define FENCED NAME "\n```json\n{"
#define DEEPSEEK_CALL "<｜tool▁call▁begin｜>"
#define R1_CALL DEEPSEEK_CALL COMMIT "function<｜tool▁sep｜>" FENCED
#define KIMI_CALL                                                                                  \
    "<|tool_call_begin|>" COMMIT "functions." NAME ":" ID "<|tool_call_argument_begin|>{"
#define COHERE_CALL                                                                                \
    "\n{\"" COMMIT "tool_call_id\": \"" ID "\", \"tool_name\": \"" NAME "\", \"parameters\": {"
#define HARMONY_FORMAT MAYBE(" " MAYBE("<|constrain|>") EITHER("json", "code")) GAP "<|message|>"
#define HARMONY_CHANNEL "<|channel|>" EITHER("commentary", "analysis")

const call_syntax call_syntaxes[] = {
    {
        .name = "minicpm",
        .clue = "<param name=",
        TAGGED(GAP "<param name=\"" COMMIT NAME "\">", "</param>"),
        .open = "<function name=\"" COMMIT NAME "\">",
        .shield_open = GAP "<![CDATA[",
        .shield_close = "]]>" GAP "</param>",
        .arguments_close = GAP "</function>",
        .close = "",
    },
    {
        .name = "seed",
        TAGGED("\n<parameter=" COMMIT NAME ">", "</parameter>"),
        .open = "<seed:tool_call>\n<" COMMIT "function=" NAME ">",
        .arguments_close = "\n</function>",
        .close = "\n</seed:tool_call>",
    },
    {
        /* Qwen3-Coder often leaves the outer tag out. */
        .name = "qwen-xml",
        .clue = "<parameter=",
        TAGGED("\n<parameter=" COMMIT NAME ">" MAYBE(NEWLINE), MAYBE(NEWLINE) "</parameter>"),
        .open = EITHER("<tool_call>\n<" COMMIT, "<") "function=" NAME ">",
        .arguments_close = "\n</function>",
        .close = MAYBE("\n</tool_call>"),
    },
    {
        .name = "arg-key",
        .clue = "<arg_key>",
        TAGGED("\n<arg_key>" COMMIT NAME "</arg_key>\n<arg_value>", "</arg_value>"),
        .open = "<tool_call>" TOLERATE(NEWLINE) COMMIT NAME GAP PEEK "<",
        .arguments_close = "\n</tool_call>",
        .close = "",
    },
    {
        .name = "hunyuan",
        .clue = "<tool_call>function_name",
        JSON_ARGUMENTS,
        .open = "<tool_calls>\n<tool_call>" COMMIT FENCED,
        .next = "\n```" GAP "</tool_call>\n<tool_call>" COMMIT FENCED,
        .close = "\n```" GAP "</tool_call>\n</tool_calls>",
    },
    {.name = "json-list", .clue = "<tool_calls>[", JSON_LIST("<tool_calls>", GAP "</tool_calls>")},
    {
        .name = "hermes",
        .clue = "<tool_call>",
        JSON_ARGUMENTS,
        .open = "<tool_call>\n" OBJECT_NAME MAYBE(OBJECT_ARGUMENTS),
        .close = MAYBE(OBJECT_CLOSE) "\n</tool_call>",
    },
    {.name = "mistral-list", JSON_LIST("[TOOL_CALLS]", "")},
    {
        .name = "mistral",
        .clue = "[ARGS]",
        JSON_ARGUMENTS,
        .open = "[TOOL_CALLS]" COMMIT NAME TOLERATE("[CALL_ID]" ID) "[ARGS]" GAP "{",
        .close = "",
    },
    {
        .name = "python",
        .clue = "List of tools: ",
        .notation = NOTATION_LITERAL,
        .open = "<|tool_call_start|>" GAP "[" GAP COMMIT NAME "(",
        .first_key = GAP NAME GAP "=" GAP,
        .next_key = COMMA NAME GAP "=" GAP,
        .arguments_close = GAP TOLERATE("," GAP) ")",
        .next = COMMA COMMIT NAME "(",
        .close = GAP "]" GAP "<|tool_call_end|>",
    },
    {
        /* The recipient stands before the channel in the template, and behind it in replies. */
        .name = "harmony",
        .clue = "<|channel|>",
        JSON_ARGUMENTS,
        .open = FRESH MAYBE(HARMONY_CHANNEL " ") "to=functions." COMMIT NAME
                TOLERATE(GAP HARMONY_CHANNEL) HARMONY_FORMAT GAP "{",
        .close = "",
        .turn_end = "<|call|>",
    },
    {
        .name = "gemma",
        .clue = "<|tool_call>",
        .notation = NOTATION_LITERAL,
        .open = "<|tool_call>" COMMIT "call:" NAME "{",
        .first_key = GAP NAME GAP ":" GAP,
        .next_key = GAP "," GAP NAME GAP ":" GAP,
        .quote = "<|\"|>",
        .arguments_close = GAP "}",
        .close = GAP "<tool_call|>",
        .turn_end = "<|tool_response>",
    },
    {
        .name = "deepseek-r1",
        .clue = "<｜tool▁sep｜>",
        JSON_ARGUMENTS,
        .open = MAYBE("<｜tool▁calls▁begin｜>" GAP) R1_CALL,
        .next = "\n```" GAP "<｜tool▁call▁end｜>\n" R1_CALL,
        .close = "\n```" GAP "<｜tool▁call▁end｜>" MAYBE(GAP "<｜tool▁calls▁end｜>"),
    },
    {
        .name = "deepseek-v3",
        JSON_ARGUMENTS,
        .open = "<｜tool▁calls▁begin｜>" DEEPSEEK_CALL COMMIT NAME "<｜tool▁sep｜>{",
        .next = "<｜tool▁call▁end｜>" GAP DEEPSEEK_CALL COMMIT NAME "<｜tool▁sep｜>{",
        .close = "<｜tool▁call▁end｜>" GAP "<｜tool▁calls▁end｜>",
    },
    {
        .name = "dsml",
        INVOKE_BLOCK("｜DSML｜" EITHER("tool", "function") "_calls", "｜DSML｜",
                     " string=\"" EITHER("true", "false") "\""),
    },
    {.name = "minimax", INVOKE_BLOCK("minimax:tool_call", "", "")},
    {
        .name = "kimi",
        JSON_ARGUMENTS,
        .open = "<|tool_calls_section_begin|>" GAP KIMI_CALL,
        .next = "<|tool_call_end|>" GAP KIMI_CALL,
        .close = "<|tool_call_end|>" GAP "<|tool_calls_section_end|>",
    },
    {
        .name = "cohere",
        JSON_ARGUMENTS,
        .open = "<|START_ACTION|>[" COHERE_CALL,
        .next = "}," COHERE_CALL,
        .close = "}\n]<|END_ACTION|>",
    },
    {.name = "nemotron", JSON_LIST("<TOOLCALL>", GAP "</TOOLCALL>")},
    {
        .name = "functionary",
        JSON_ARGUMENTS,
        .open = "<function=" COMMIT NAME ">" GAP "{",
        .close = GAP "</function>",
        .turn_end = "<|eom_id|>",
    },
    {
        .name = "llama",
        JSON_ARGUMENTS,
        .open = FRESH TOLERATE("<|python_tag|>") "{" GAP TOLERATE("\"type\": \"function\", ")
                "\"name\"" COLON "\"" NAME "\"" COMMA "\"" EITHER("parameters", "arguments") "\""
                COLON "{",
        .close = GAP "}" TOLERATE(";"),
        .turn_end = "<|eom_id|>",
        .unmarked = true,
    },
    {0},
};

/* Small models that have seen tools in training often put a list inside the tags. */
const call_syntax generic_call_syntax = {
    .name = "generic",
    JSON_ARGUMENTS,
    .open = "<tool_call>\n" TOLERATE("[" GAP) OBJECT_OPEN,
    .next = OBJECT_CLOSE "\n" EITHER("</tool_call>\n<tool_call>\n", "," GAP) OBJECT_OPEN,
    .close = OBJECT_CLOSE TOLERATE(GAP "]") "\n</tool_call>",
};

#define BLOCK(open_tag, close_tag) .opener = open_tag, .closer = close_tag, .open = FRESH open_tag

const reasoning_syntax reasoning_syntaxes[] = {
    {
        .clue = "<|channel|>",
        BLOCK("<|channel|>analysis<|message|>", "<|end|>"),
        .framing = EITHER("<|start|>assistant",
                   EITHER("<|end|>", "<|channel|>" EITHER("final", "commentary") HARMONY_FORMAT)),
        .resumer = "<|start|>assistant",
        .answer_opener = "<|channel|>final<|message|>",
    },
    {.clue = "<channel|>", BLOCK("<|channel>thought", "<channel|>")},
    {.clue = "[THINK]", BLOCK("[THINK]", "[/THINK]")},
    {.clue = "<seed:think>", BLOCK("<seed:think>", "</seed:think>")},
    {.clue = "<mm:think>", BLOCK("<mm:think>", "</mm:think>")},
    {
        .clue = "<|START_THINKING|>",
        BLOCK("<|START_THINKING|>", "<|END_THINKING|>"),
        .framing = "<|" EITHER("START", "END") "_" EITHER("RESPONSE", "TEXT") "|>",
    },
    {
        .clue = "<answer>",
        BLOCK("<think>", "</think>"),
        .framing = EITHER(FRESH "<answer>", TOLERATE(NEWLINE) "</answer>"),
    },
    {.clue = "think>", BLOCK("<think>", "</think>")},
    {0},
};

const reasoning_syntax generic_reasoning_syntax = {BLOCK("<think>", "</think>")};

/* clang-format on */

static bool any_mentions(const char *const *patterns, size_t count, slice spelling) {
    for (size_t i = 0; i < count; i++)
        if (patterns[i] && slice_find(slice_of(patterns[i]), spelling) != NOT_FOUND)
            return true;
    return false;
}

bool syntax_mentions(const call_syntax *calls, const reasoning_syntax *reasoning, slice spelling) {
    if (calls) {
        const char *const patterns[] = {
            calls->open,         calls->next_key, calls->value_close,     calls->shield_open,
            calls->shield_close, calls->quote,    calls->arguments_close, calls->next,
            calls->close,
        };
        if (any_mentions(patterns, COUNT_OF(patterns), spelling))
            return true;
    }
    if (!reasoning)
        return false;
    const char *const patterns[] = {reasoning->open, reasoning->closer, reasoning->framing};
    return any_mentions(patterns, COUNT_OF(patterns), spelling);
}
