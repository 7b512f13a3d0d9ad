/* Finds the command, reads its options and runs it. */
#include "cli/cli.h"

#include <stdio.h>
#include <stdlib.h>

const command *const commands[] = {
    &run_command,      &chat_command,       &serve_command,       &agent_command,
    &bench_command,    &perplexity_command, &tokenize_command,    &pull_command,
    &quantize_command, &inspect_command,    &cache_command,       &devices_command,
    &doctor_command,   &manual_command,     &completions_command, NULL,
};

option_tables tables_of(const command *chosen) {
    const struct {
        const option *table;
        const char *title;
        bool used;
    } all[MAX_TABLES] = {
        {chosen->options, "Options", chosen->options != NULL},
        {source_options, "Model", chosen->uses & USES_SOURCE},
        {device_options, "Device and memory", chosen->uses & USES_DEVICE},
        {reply_options, "Replies", chosen->uses & USES_REPLY},
        {sampling_options, "Sampling (the model's own defaults, where its file has them)",
         chosen->uses & USES_REPLY},
        {general_options, "General", true},
    };
    option_tables found = {0};
    for (size_t i = 0; i < MAX_TABLES; i++) {
        if (all[i].used) {
            found.tables[found.count] = all[i].table;
            found.titles[found.count++] = all[i].title;
        }
    }
    return found;
}

static int print_overview(FILE *stream, int status) {
    fputs("stoker runs language models on this machine's CPU, GPU or NPU.\n\n"
          "Usage: stoker COMMAND [options]\n\nCommands:\n",
          stream);
    for (size_t i = 0; commands[i]; i++)
        fprintf(stream, "  %-13s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\n`stoker COMMAND --help` gives a command's options and examples.\n", stream);
    return status;
}

static int print_help(const command *chosen) {
    const option_tables found = tables_of(chosen);
    buffer help = {0};
    buffer_printf(&help, "%s\n\nUsage: stoker %s [options]%s%s\n", chosen->summary, chosen->name,
                  chosen->operands ? " " : "", chosen->operands ? chosen->operands : "");
    for (size_t i = 0; i < found.count; i++) {
        buffer_printf(&help, "\n%s:\n", found.titles[i]);
        options_describe(found.tables, i, &help);
    }
    buffer_append_string(&help, "\nExamples:\n");
    for (const char *line = chosen->examples; line && *line;) {
        line += strspn(line, " ");
        const int length = (int)strcspn(line, "\n");
        buffer_printf(&help, "  %.*s\n", length, line);
        line += length + (line[length] != '\0');
    }
    return print_whole(&help);
}

static const command *command_with(const char *name) {
    for (const command *const *each = commands; *each; each++)
        if (options_have(tables_of(*each).tables, slice_of(name)))
            return *each;
    return NULL;
}

static int refuse_arguments(invocation *call, const stoker_error *error) {
    const slice unknown = call->arguments.unknown;
    const char *name = unknown.size ? arena_copy(&call->memory, unknown.data, unknown.size) : NULL;
    if (name && foreign_option_advice(name))
        return print_usage_error(call, "%s is llama.cpp's; here, %s", name,
                                 foreign_option_advice(name));
    if (name && command_with(name))
        return print_usage_error(call, "%s is an option of `stoker %s`, not of this command", name,
                                 command_with(name)->name);
    return print_usage_error(call, "%s", error->message);
}

static int run_invocation(invocation *call, int count, char **words) {
    const command *chosen = call->command;
    const option_tables found = tables_of(chosen);
    stoker_error error;
    if (arguments_parse(found.tables, count, words, &call->arguments, &error) != STOKER_OK)
        return refuse_arguments(call, &error);
    if (arguments_have(&call->arguments, &general_options[0]))
        return print_help(chosen);
    const string_list *operands = &call->arguments.operands;
    if (operands->count > chosen->max_operands)
        return print_usage_error(call, "unexpected argument \"%s\"",
                                 operands->items[chosen->max_operands]);
    if (operands->count < chosen->min_operands)
        return print_usage_error(call, "%s needs %s", chosen->name, chosen->operands);
    if (chosen->options &&
        options_store(chosen->options, &call->arguments, call->own, &error) != STOKER_OK)
        return print_usage_error(call, "%s", error.message);
    const int status = chosen->takes_lists ? EXIT_SUCCESS : invocation_prepare(call);
    if (status != EXIT_SUCCESS)
        return status;
    return chosen->uses & USES_DEVICE ? run_on_ranks(call) : chosen->run(call);
}

static int run_command_line(const command *chosen, int count, char **words) {
    invocation call = {.command = chosen, .own = calloc(1, chosen->options_size + 1)};
    if (!call.own)
        return EXIT_FAILURE;
    const int status = run_invocation(&call, count, words);
    if (chosen->options)
        options_release(chosen->options, call.own);
    invocation_release(&call);
    arguments_free(&call.arguments);
    free(call.own);
    return status;
}

static bool is_either(const char *word, const char *first, const char *second) {
    return strcmp(word, first) == 0 || strcmp(word, second) == 0;
}

static int dispatch(int count, char **words) {
    if (count == 0)
        return print_overview(stderr, EXIT_USAGE);
    const bool help = is_either(words[0], "-h", "--help") || strcmp(words[0], "help") == 0;
    if (help && count == 1)
        return print_overview(stdout, EXIT_SUCCESS);
    if (is_either(words[0], "version", "--version")) {
        printf("stoker %s\n", stoker_version());
        return EXIT_SUCCESS;
    }
    if (strcmp(words[count - 1], "--list-devices") == 0)
        return run_command_line(&devices_command, 0, words);

    const char *name = strcmp(words[0], "--list-devices") == 0 ? "devices" : words[help];
    suggestion nearest = {0};
    for (size_t i = 0; commands[i]; i++) {
        if (strcmp(commands[i]->name, name) == 0)
            return help ? print_help(commands[i])
                        : run_command_line(commands[i], count - 1, words + 1);
        suggestion_consider(&nearest, slice_of(name), slice_of(commands[i]->name));
    }
    if (name[0] == '-')
        print_line("stoker: a command comes first, as in `stoker run %s ...`; see `stoker --help`",
                   name);
    else if (nearest.word.data)
        print_line("stoker: unknown command \"%s\" (did you mean %s?)", name, nearest.word.data);
    else
        print_line("stoker: unknown command \"%s\"; see `stoker --help`", name);
    return EXIT_USAGE;
}

int main(int count, char **words) {
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ); /* a line is one write, even beside other processes */
    const int status = dispatch(MAX(count - 1, 0), words + 1);
    progress_clear();
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == EXIT_SUCCESS) {
        print_line("stoker: cannot write to standard output");
        return EXIT_FAILURE;
    }
    return status;
}
