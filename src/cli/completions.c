/* `stoker completions`: scripts for bash, zsh and fish, from the same tables as the help. */
#include "cli/cli.h"

/* What a value or operand can be, going by what the help calls it. */
typedef enum offer { OFFER_NOTHING, OFFER_FILES, OFFER_FOLDERS, OFFER_WORDS } offer;

static offer offer_of(const char *value) {
    if (!value)
        return OFFER_NOTHING;
    if (strchr(value, '|'))
        return OFFER_WORDS;
    if (strstr(value, "FOLDER"))
        return OFFER_FOLDERS;
    const bool files = strstr(value, "PATH") || strstr(value, "FILE") || strstr(value, "SOURCE");
    return files ? OFFER_FILES : OFFER_NOTHING;
}

static void write_joined(buffer *out, const char *words, const char *separator, char joint) {
    while (*words) {
        buffer_append_slice(out, next_word(&words, separator));
        if (*words)
            buffer_append_char(out, joint);
    }
}

/* For use between single quotes, with a backslash before each of `special`. */
static void write_quoted(buffer *out, const char *text, const char *special) {
    for (; *text; text++) {
        if (strchr(special, *text))
            buffer_append_char(out, '\\');
        if (*text == '\'')
            buffer_append_string(out, "'\\'");
        buffer_append_char(out, *text);
    }
}

typedef void option_writer(buffer *out, const command *owner, const option *row);

static void write_options(buffer *out, const command *owner, option_writer *write) {
    const option_tables found = tables_of(owner);
    for (size_t i = 0; i < found.count; i++)
        for (const option *row = found.tables[i]; row->names; row++)
            if (option_is_shown(found.tables, row))
                write(out, owner, row);
}

/* ---- bash ---- */

static void bash_offer(buffer *out, const char *value) {
    static const char *const actions[] = {
        [OFFER_NOTHING] = ":",
        [OFFER_FILES] = "compopt -o default",
        [OFFER_FOLDERS] = "compopt -o dirnames",
        [OFFER_WORDS] = "words='",
    };
    buffer_append_string(out, actions[offer_of(value)]);
    if (offer_of(value) == OFFER_WORDS) {
        write_joined(out, value, "|", ' ');
        buffer_append_char(out, '\'');
    }
    buffer_append_string(out, " ;;\n");
}

static void bash_value(buffer *out, const command *owner, const option *row) {
    (void)owner;
    if (!row->value)
        return;
    buffer_append_string(out, "        ");
    write_joined(out, row->names, " ", '|');
    buffer_append_string(out, ") ");
    bash_offer(out, row->value);
}

static void bash_names(buffer *out, const command *owner, const option *row) {
    (void)owner;
    buffer_printf(out, " %s", row->names);
}

static void write_bash(buffer *out) {
    buffer_append_string(out,
                         "_stoker() {\n    local words=\n    case $COMP_CWORD:${COMP_WORDS[1]} in\n"
                         "    1:* | 2:help) words='");
    for (const command *const *each = commands; *each; each++)
        buffer_printf(out, " %s", (*each)->name);
    buffer_append_string(out, "' ;;\n");
    for (const command *const *each = commands; *each; each++) {
        buffer_printf(out, "    *:%s)\n        case $3 in\n", (*each)->name);
        write_options(out, *each, bash_value);
        buffer_append_string(out, "        *) case $2 in\n            -*) words='");
        write_options(out, *each, bash_names);
        buffer_append_string(out, "' ;;\n            *) ");
        bash_offer(out, (*each)->operands);
        buffer_append_string(out, "            esac ;;\n        esac ;;\n");
    }
    buffer_append_string(out,
                         "    esac\n    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$2\")\n"
                         "}\ncomplete -F _stoker stoker\n");
}

/* ---- zsh ---- */

static void zsh_offer(buffer *out, const char *value) {
    static const char *const actions[] = {
        [OFFER_NOTHING] = ": ",
        [OFFER_FILES] = ":_files",
        [OFFER_FOLDERS] = ":_files -/",
        [OFFER_WORDS] = ":(",
    };
    buffer_append_char(out, ':');
    write_quoted(out, value, ":");
    buffer_append_string(out, actions[offer_of(value)]);
    if (offer_of(value) == OFFER_WORDS) {
        write_joined(out, value, "|", ' ');
        buffer_append_char(out, ')');
    }
}

static void zsh_option(buffer *out, const command *owner, const option *row) {
    (void)owner;
    for (const char *rest = row->names; *rest;) {
        const slice name = next_word(&rest, " ");
        buffer_printf(out, " \\\n        '*%.*s[", SLICE_ARGS(name));
        write_quoted(out, row->help, "[]\\");
        buffer_append_char(out, ']');
        if (row->value)
            zsh_offer(out, row->value);
        buffer_append_char(out, '\'');
    }
}

static void write_zsh(buffer *out) {
    buffer_append_string(out, "#compdef stoker\nlocal -a names=(\n");
    for (const command *const *each = commands; *each; each++) {
        buffer_printf(out, "    '%s:", (*each)->name);
        write_quoted(out, (*each)->summary, "");
        buffer_append_string(out, "'\n");
    }
    buffer_append_string(out, ")\nif ((CURRENT == 2)); then\n    _describe command names\n"
                              "    return\nfi\nshift words\n((CURRENT--))\ncase $words[1] in\n");
    for (const command *const *each = commands; *each; each++) {
        buffer_printf(out, "%s)\n    _arguments", (*each)->name);
        write_options(out, *each, zsh_option);
        if ((*each)->operands) {
            buffer_append_string(out, " \\\n        '*");
            zsh_offer(out, (*each)->operands);
            buffer_append_char(out, '\'');
        }
        buffer_append_string(out, " ;;\n");
    }
    buffer_append_string(out, "esac\n");
}

/* ---- fish ---- */

static void fish_start(buffer *out, const command *owner, const char *value) {
    buffer_printf(out, "complete -c stoker -n '__fish_seen_subcommand_from %s'", owner->name);
    static const char *const actions[] = {
        [OFFER_NOTHING] = " -f",
        [OFFER_FILES] = " -F",
        [OFFER_FOLDERS] = " -f -a '(__fish_complete_directories)'",
        [OFFER_WORDS] = " -f -a '",
    };
    buffer_append_string(out, actions[offer_of(value)]);
    if (offer_of(value) == OFFER_WORDS) {
        write_joined(out, value, "|", ' ');
        buffer_append_char(out, '\'');
    }
}

static void fish_option(buffer *out, const command *owner, const option *row) {
    fish_start(out, owner, row->value);
    for (const char *rest = row->names; *rest;) {
        const slice name = next_word(&rest, " ");
        const bool is_long = name.data[1] == '-';
        buffer_printf(out, " -%c %.*s", is_long ? 'l' : 'o',
                      SLICE_ARGS(slice_range(name, 1 + is_long, name.size)));
    }
    buffer_append_string(out, row->value ? " -r -d '" : " -d '");
    write_quoted(out, row->help, "\\");
    buffer_append_string(out, "'\n");
}

static void write_fish(buffer *out) {
    buffer_append_string(out, "complete -c stoker -f\n");
    for (const command *const *each = commands; *each; each++) {
        buffer_printf(out, "complete -c stoker -n __fish_use_subcommand -a %s -d '", (*each)->name);
        write_quoted(out, (*each)->summary, "\\");
        buffer_append_string(out, "'\n");
        if (offer_of((*each)->operands) != OFFER_NOTHING) {
            fish_start(out, *each, (*each)->operands);
            buffer_append_char(out, '\n');
        }
        write_options(out, *each, fish_option);
    }
}

static int run(invocation *call) {
    static void (*const writers[])(buffer *) = {write_bash, write_zsh, write_fish};
    const option shell = {"completions", call->command->operands, .type = OPTION_CHOICE};
    int chosen;
    stoker_error error;
    if (option_store(&shell, call->arguments.operands.items[0], &chosen, &error) != STOKER_OK)
        return print_usage_error(call, "%s", error.message);
    buffer out = {0};
    writers[chosen](&out);
    return print_whole(&out);
}

const command completions_command = {
    .name = "completions",
    .operands = "bash|zsh|fish",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Print a shell's completion script",
    .examples = "stoker completions bash > stoker.bash\n",
    .run = run,
};
