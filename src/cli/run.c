/* `stoker run`, and `stoker chat`, which does the same when its input is not a terminal. */
#include "base/console.h"
#include "cli/cli.h"
#include "cli/conversation.h"

#include <stdlib.h>

typedef struct run_settings {
    const char *prompt, *file, *system, *system_file;
    const char *schema, *grammar, *grammar_file;
    string_list stops;
    bool raw, escape, ignore_eos;
} run_settings;

#define AT(field) offsetof(run_settings, field)

/* chat takes the rows from FIRST_CHAT_OPTION on. */
enum { FIRST_CHAT_OPTION = 7 };

static const option run_options[] = {
    {"-no-cnv --no-conversation --raw", NULL, "Continue the text, without the chat template",
     OPTION_FLAG, AT(raw)},
    {"-r --reverse-prompt --stop", "TEXT", "End the answer before this text; repeatable",
     OPTION_LIST, AT(stops)},
    {"-j --json-schema", "SCHEMA", "Hold the answer to a JSON Schema", OPTION_STRING, AT(schema)},
    {"--grammar", "GBNF", "Hold the answer to a grammar", OPTION_STRING, AT(grammar)},
    {"--grammar-file", "PATH", "The same from a file", OPTION_STRING, AT(grammar_file)},
    {"--ignore-eos", NULL, "Go on past the end of the model's turn", OPTION_FLAG, AT(ignore_eos)},
    {"-st --single-turn --no-display-prompt", NULL, NULL, OPTION_IGNORED},
    [FIRST_CHAT_OPTION] = {"-p --prompt", "TEXT", "The first message", OPTION_STRING, AT(prompt)},
    {"-f --file", "PATH", "The same from a file, or - for standard input; it follows -p",
     OPTION_STRING, AT(file)},
    {"-sys --system-prompt", "TEXT", "Instructions for the model", OPTION_STRING, AT(system)},
    {"-sysf --system-prompt-file", "PATH", "The same from a file", OPTION_STRING, AT(system_file)},
    {"-e --escape", NULL, "Read \\n, \\t and the like in -p and -sys as escapes", OPTION_FLAG,
     AT(escape)},
    {"--no-escape --no-warmup", NULL, NULL, OPTION_IGNORED},
    {0},
};

typedef struct run_input {
    buffer prompt, system, grammar;
} run_input;

/* The argument, then the file, with a blank line between them. */
static stoker_status join_text(const char *argument, bool escape, const char *path, buffer *text,
                               stoker_error *error) {
    if (argument)
        buffer_append_string(text, argument);
    if (escape)
        expand_escapes(text);
    if (utf8_valid_size(buffer_slice(text)) < text->size)
        return FAIL(error, STOKER_INVALID, "the text on the command line is not UTF-8");
    if (argument && path)
        buffer_append_string(text, "\n\n");
    if (path)
        TRY(read_text(path, text, error));
    return text->failed ? FAIL_MEMORY(error) : STOKER_OK;
}

static stoker_status read_input(const run_settings *own, bool piped, run_input *input,
                                stoker_error *error) {
    const char *file = own->file || own->prompt || !piped ? own->file : "-";
    TRY(join_text(own->prompt, own->escape, file, &input->prompt, error));
    TRY(join_text(own->system, own->escape, own->system_file, &input->system, error));
    return join_text(own->grammar, false, own->grammar_file, &input->grammar, error);
}

static int answer_once(invocation *call, stoker_model *model, const run_input *input) {
    const run_settings *own = call->own;
    const stoker_sampling sampling = invocation_sampling(call, model);
    const stoker_message messages[] = {{"system", buffer_slice(&input->system)},
                                       {"user", buffer_slice(&input->prompt)}};
    stoker_request request = invocation_request(call, &sampling);
    if (own->raw) {
        request.prompt = buffer_slice(&input->prompt);
    } else {
        request.message_count = input->system.size ? 2 : 1;
        request.messages = messages + 2 - request.message_count;
    }
    stoker_text *stops = ARENA_NEW(&call->memory, stoker_text, own->stops.count);
    for (size_t i = 0; stops && i < own->stops.count; i++)
        stops[i] = slice_of(own->stops.items[i]);
    request.stops = stops;
    request.stop_count = own->stops.count;
    request.schema = own->schema;
    request.grammar = own->grammar || own->grammar_file ? buffer_slice(&input->grammar).data : NULL;
    request.ignore_eos = own->ignore_eos;
    request.transient = !call->model.disk_cache;

    stoker_error error;
    answer given = {0};
    const stoker_status status =
        stops ? answer_request(call, model, &request, &given, &error) : FAIL_MEMORY(&error);
    answer_free(&given);
    return status == STOKER_OK ? EXIT_SUCCESS : print_failure(&error);
}

static int load_and_answer(invocation *call, bool converse, const run_input *input) {
    const run_settings *own = call->own;
    if (!converse && !own->raw && !slice_trim(buffer_slice(&input->prompt)).size)
        return print_usage_error(call, "the prompt is empty");
    call->model.parallel = 1;
    call->no_preparing |= !converse;
    /* Ctrl-C ends the process here, so nothing has to wait for a long step. */
    if (!converse && !call->model.batch)
        call->model.batch = WHOLE_BATCH;
    stoker_model *model;
    int status = invocation_load(call, &model);
    if (status == EXIT_SUCCESS)
        status = converse ? hold_conversation(call, model, buffer_slice(&input->system),
                                              buffer_slice(&input->prompt))
                          : answer_once(call, model, input);
    stoker_model_free(model);
    return status;
}

static int run(invocation *call) {
    const run_settings *own = call->own;
    const bool piped = !console_is_terminal(stdin);
    const bool converse = call->command == &chat_command && !piped;
    if (!call->model_path && !call->repository)
        return print_usage_error(call, NO_MODEL_MESSAGE);
    if (!converse && !piped && !own->prompt && !own->file)
        return print_usage_error(call, "give a prompt with -p TEXT, -f PATH or a pipe");
    if (own->raw && (own->system || own->system_file))
        return print_usage_error(call, "a system prompt needs the chat template, so not --raw");
    run_input input = {0};
    stoker_error error;
    const int status = read_input(own, piped, &input, &error) == STOKER_OK
                           ? load_and_answer(call, converse, &input)
                           : print_failure(&error);
    buffer_free(&input.prompt);
    buffer_free(&input.system);
    buffer_free(&input.grammar);
    return status;
}

const command run_command = {
    .name = "run",
    .summary = "Answer one prompt",
    .examples = "stoker run -hf HuggingFaceTB/SmolLM2-360M-Instruct -p 'Why is the sky blue?'\n"
                "git diff | stoker run -m model.gguf -p 'Review this change.' -f -\n"
                "stoker run -m model.gguf --raw -p 'Once upon a time' -n 64 --temp 0\n",
    .uses = USES_SOURCE | USES_DEVICE | USES_REPLY,
    .options = run_options,
    .options_size = sizeof(run_settings),
    .run = run,
};

const command chat_command = {
    .name = "chat",
    .summary = "Hold a conversation in the terminal",
    .examples = "stoker chat -m model.gguf\n"
                "stoker chat -m model.gguf -sys 'Answer in French.' --reasoning off\n",
    .uses = USES_SOURCE | USES_DEVICE | USES_REPLY,
    .options = run_options + FIRST_CHAT_OPTION,
    .options_size = sizeof(run_settings),
    .run = run,
};
