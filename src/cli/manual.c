/* `stoker manual`: the man page, from the same tables as the help. */
#include "cli/cli.h"

static const char opening[] =
    ".SH NAME\nstoker \\- run and serve language models on a CPU, GPU or NPU\n"
    ".SH SYNOPSIS\n.B stoker\n.I command\n.RI [ options ]\n"
    ".SH DESCRIPTION\n"
    "stoker runs a GGUF file, a safetensors folder or an OpenVINO export as it is.\n"
    "Where a command does the job of a llama.cpp tool, it takes that tool's flags.\n"
    "Results go to standard output, and everything else to standard error.\n";

static const char closing[] =
    ".SH ENVIRONMENT\n"
    ".TP\n.BR HF_HOME \", \" HF_TOKEN \", \" HF_ENDPOINT\nAs for Hugging Face's own tools.\n"
    ".TP\n.B XDG_CACHE_HOME\nWhere the folders below are, instead of ~/.cache.\n"
    ".SH FILES\n"
    ".TP\n.I ~/.cache/huggingface/hub\nDownloaded models.\n"
    ".TP\n.I ~/.cache/stoker\nstoker's own caches, which are safe to delete.\n"
    ".SH EXIT STATUS\n0 for success, 1 for a failure, and 2 for a wrong call.\n";

/* Safe at the start of a line, too. */
static void write_roff(buffer *out, slice text) {
    static const char special[] = "\\-'`~";
    static const char *const escapes[] = {"\\e", "\\-", "\\(aq", "\\(ga", "\\(ti"};
    if (slice_starts_with(text, SLICE(".")))
        buffer_append_string(out, "\\&");
    for (size_t i = 0; i < text.size; i++) {
        const char *found = strchr(special, text.data[i]);
        if (found)
            buffer_append_string(out, escapes[found - special]);
        else
            buffer_append_char(out, text.data[i]);
    }
}

static void write_line(buffer *out, const char *before, const char *text, const char *after) {
    buffer_append_string(out, before);
    write_roff(out, slice_of(text));
    buffer_append_string(out, after);
}

static void write_options(buffer *out, const option *table) {
    for (const option *row = table; row && row->names; row++) {
        if (!row->help)
            continue;
        buffer_append_string(out, ".TP\n");
        for (const char *rest = row->names; *rest;) {
            buffer_append_string(out, "\\fB");
            write_roff(out, next_word(&rest, " "));
            buffer_append_string(out, *rest ? "\\fR, " : "\\fR");
        }
        if (row->value)
            write_line(out, " \\fI", row->value, "\\fR");
        write_line(out, "\n", row->help, "");
        if (row->fallback)
            write_line(out, " (default: ", row->fallback, ")");
        buffer_append_string(out, ".\n");
    }
}

static void write_command(buffer *out, const command *shown) {
    write_line(out, ".SS stoker ", shown->name, " [options]");
    if (shown->operands)
        write_line(out, " ", shown->operands, "");
    write_line(out, "\n", shown->summary, ".\n");
    const option_tables found = tables_of(shown);
    buffer_append_string(out, "It takes these groups of shared options:");
    for (size_t i = shown->options != NULL; i < found.count; i++) {
        const char *title = found.titles[i];
        const slice name = slice_trim(next_word(&title, "("));
        buffer_printf(out, "\n%.*s%s", SLICE_ARGS(name), i + 1 < found.count ? "," : ".\n");
    }
    write_options(out, shown->options);
    buffer_append_string(out, ".PP\n.RS\n.EX\n");
    for (const char *rest = shown->examples; *rest;) {
        write_roff(out, slice_trim(next_word(&rest, "\n")));
        buffer_append_char(out, '\n');
    }
    buffer_append_string(out, ".EE\n.RE\n");
}

static int run(invocation *call) {
    (void)call;
    buffer out = {0};
    buffer_printf(&out, ".TH STOKER 1 \"\" \"stoker %s\"\n%s.SH COMMANDS\n", stoker_version(),
                  opening);
    for (const command *const *each = commands; *each; each++)
        write_command(&out, *each);
    buffer_append_string(&out, ".SH SHARED OPTIONS\n");
    const option_tables shared = tables_of(&(command){.uses = ~0U});
    for (size_t i = 0; i < shared.count; i++) {
        write_line(&out, ".SS ", shared.titles[i], "\n");
        write_options(&out, shared.tables[i]);
    }
    buffer_append_string(&out, closing);
    return print_whole(&out);
}

const command manual_command = {
    .name = "manual",
    .summary = "Print the man page",
    .examples = "stoker manual > stoker.1\n",
    .run = run,
};
