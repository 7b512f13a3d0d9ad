/* `stoker tokenize`, with the flags and output of llama-tokenize. */
#include "base/console.h"
#include "base/file.h"
#include "cli/cli.h"

#include <stdlib.h>

typedef struct tokenize_settings {
    const char *prompt, *file;
    bool standard_input, ids, no_bos, no_escape, no_parse_special, show_count;
} tokenize_settings;

#define AT(field) offsetof(tokenize_settings, field)

static const option tokenize_options[] = {
    {"-p --prompt", "TEXT", "The text", OPTION_STRING, AT(prompt)},
    {"-f --file", "PATH", "The same from a file, byte for byte", OPTION_STRING, AT(file)},
    {"--stdin", NULL, "The same from standard input", OPTION_FLAG, AT(standard_input)},
    {"--ids", NULL, "Print only the numbers, as a list", OPTION_FLAG, AT(ids)},
    {"--no-bos", NULL, "Add no BOS, even if the model asks for one", OPTION_FLAG, AT(no_bos)},
    {"--no-escape", NULL, "Do not read \\n, \\t and the like as escapes", OPTION_FLAG,
     AT(no_escape)},
    {"--no-parse-special", NULL, "Treat spelled-out control tokens as plain text", OPTION_FLAG,
     AT(no_parse_special)},
    {"--show-count", NULL, "Print the number of tokens too", OPTION_FLAG, AT(show_count)},
    {0},
};

static stoker_status print_tokens(const tokenize_settings *own, const stoker_model *model,
                                  const int32_t *tokens, size_t count, stoker_error *error) {
    buffer out = {0};
    buffer_append_string(&out, own->ids ? "[" : "");
    for (size_t i = 0; i < count; i++) {
        if (own->ids) {
            buffer_printf(&out, "%s%d", i ? ", " : "", tokens[i]);
        } else {
            buffer_printf(&out, "%6d -> '", tokens[i]);
            buffer_append_slice(&out, stoker_token_text(model, tokens[i]));
            buffer_append_string(&out, "'\n");
        }
    }
    buffer_append_string(&out, own->ids ? "]\n" : "");
    if (own->show_count)
        buffer_printf(&out, "Total number of tokens: %zu\n", count);
    const bool failed = out.failed;
    if (!failed)
        print_text(buffer_slice(&out));
    buffer_free(&out);
    return failed ? FAIL_MEMORY(error) : STOKER_OK;
}

static stoker_status tokenize_input(const tokenize_settings *own, const stoker_model *model,
                                    buffer *text, stoker_error *error) {
    if (own->prompt)
        buffer_append_string(text, own->prompt);
    else
        TRY(file_read(own->file, text, error));
    if (text->failed)
        return FAIL_MEMORY(error);
    if (!own->no_escape)
        expand_escapes(text);
    const unsigned flags =
        (own->no_bos ? 0 : STOKER_ADD_SPECIAL) | (own->no_parse_special ? 0 : STOKER_PARSE_SPECIAL);
    int32_t *tokens;
    size_t count;
    TRY(stoker_tokenize(model, buffer_slice(text), flags, &tokens, &count, error));
    const stoker_status status = print_tokens(own, model, tokens, count, error);
    stoker_free(tokens);
    return status;
}

static int run(invocation *call) {
    const tokenize_settings *own = call->own;
    const int inputs = (own->prompt != NULL) + (own->file != NULL) + own->standard_input;
    if (inputs > 1 || (inputs == 0 && console_is_terminal(stdin)))
        return print_usage_error(call, "give the text with one of -p TEXT, -f PATH and --stdin");
    call->model.text_only = true;
    stoker_model *model;
    int status = invocation_load(call, &model);
    buffer text = {0};
    stoker_error error;
    if (status == EXIT_SUCCESS && tokenize_input(own, model, &text, &error) != STOKER_OK)
        status = print_failure(&error);
    buffer_free(&text);
    stoker_model_free(model);
    return status;
}

const command tokenize_command = {
    .name = "tokenize",
    .summary = "Show the tokens of a text",
    .examples = "stoker tokenize -m model.gguf -p 'Hello, world'\n"
                "stoker tokenize -m model.gguf -f main.c --no-escape --ids --show-count\n",
    .uses = USES_SOURCE,
    .options = tokenize_options,
    .options_size = sizeof(tokenize_settings),
    .run = run,
};
