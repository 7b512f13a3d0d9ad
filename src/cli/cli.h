/* The program's commands and what they share. A command is one file that defines a `command`, and
 * one line in main.c's list. */
#pragma once

#include "base/arena.h"
#include "cli/options.h"

enum { EXIT_USAGE = 2 }; /* beside EXIT_SUCCESS and EXIT_FAILURE */

/* The rows of a step for a command that never has to break off a prompt. */
enum { WHOLE_BATCH = 512 };

#define NO_MODEL_MESSAGE "name a model with -m PATH or -hf REPO"

/* The shared options that a command takes beside its own. */
enum {
    USES_SOURCE = 1, /* -m, -hf */
    USES_DEVICE = 2, /* --device, -c, -t, --memory and the rest of stoker_model_options */
    USES_REPLY = 4,  /* -n, --reasoning, --chat-template-file, --temp and the other samplers */
};

/* A checked command line. */
typedef struct invocation {
    const struct command *command;
    arguments arguments;
    arena memory; /* freed when the command returns */
    void *own;    /* the struct of the command's own options */
    bool verbose, quiet;

    const char *model_path, *repository; /* either or both may be NULL */
    stoker_model_options model;          /* ready to use, with an observer that prints */
    int max_tokens;                      /* these three as in stoker_request */
    stoker_reasoning reasoning;
    int reasoning_budget;
    bool no_preparing;

    /* Options that invocation_prepare turns into the above. */
    const char *template_file, *gpu_layers;
    int micro_batch;
    bool all_experts_on_cpu, no_disk_cache;
    string_list properties, vulkan_options, bias_texts;
    const stoker_logit_bias *biases;
} invocation;

typedef struct command {
    const char *name;
    const char *operands; /* for the usage line; NULL if it takes none */
    size_t min_operands, max_operands;
    const char *summary;  /* one line */
    const char *examples; /* whole lines */
    unsigned uses;
    const option *options; /* offsets are into a zeroed struct of `options_size` bytes */
    size_t options_size;
    bool takes_lists; /* it reads comma lists in the shared options itself */
    /* Returns the exit status. */
    int (*run)(invocation *call);
} command;

extern const command cache_command, run_command, chat_command, serve_command, agent_command,
    bench_command, tokenize_command, perplexity_command, pull_command, quantize_command,
    inspect_command, devices_command, doctor_command, manual_command, completions_command;

/* ---- main.c ---- */

extern const command *const commands[]; /* up to a NULL */

enum { MAX_TABLES = 6 };

typedef struct option_tables {
    const option *tables[MAX_TABLES + 1];
    const char *titles[MAX_TABLES];
    size_t count;
} option_tables;

/* Its own options first, and then the shared ones that it uses. */
option_tables tables_of(const command *chosen);

/* ---- foreign.c ---- */

/* What does the job of one of llama.cpp's options here, or NULL. */
const char *foreign_option_advice(const char *name);

/* ---- settings.c: the shared options ---- */

extern const option general_options[], source_options[], device_options[], reply_options[],
    sampling_options[];

/* Fills `call` from its arguments. Returns an exit status, having said what was wrong. */
int invocation_prepare(invocation *call);
/* Frees what that made, and leaves the arguments. */
void invocation_release(invocation *call);

/* The path that -m names, or that -hf downloads. Fails if there is neither. */
stoker_status invocation_model_path(invocation *call, const char **path, stoker_error *error);
/* Loads that model. Returns an exit status, having said what was wrong. */
int invocation_load(invocation *call, stoker_model **model);

/* The model's defaults under the command line's choices. Its biases live as long as `call`. Any
 * thread may call this. */
stoker_sampling invocation_sampling(const invocation *call, const stoker_model *model);

/* ---- input.c: the user's text ---- */

/* Appends a text file, or standard input for NULL or "-". It must be UTF-8. Drops a byte order mark
 * and one final newline, and reads CRLF as a newline. */
stoker_status read_text(const char *path, buffer *text, stoker_error *error);
/* Replaces \n, \r, \t, \xNN, and a quote or backslash after a backslash, as llama.cpp does. */
void expand_escapes(buffer *text);

/* ---- answer.c: a reply on the terminal ---- */

typedef struct answer {
    buffer text, reasoning;
    bool interrupted;
} answer;

/* A request with the command line's choices, and no input yet. */
stoker_request invocation_request(const invocation *call, const stoker_sampling *sampling);
/* Runs a request, with the answer on standard output and all else on standard error. */
stoker_status answer_request(const invocation *call, stoker_model *model,
                             const stoker_request *request, answer *given, stoker_error *error);
void answer_free(answer *given);

/* ---- ranks.c ---- */

/* Runs a command that loads a model. Under mpirun only rank 0 does, and the others work for it. */
int run_on_ranks(invocation *call);

/* ---- serve.c ---- */

/* What the server calls the model of -m or -hf. NULL if memory runs out. */
const char *served_model_name(invocation *call);

/* ---- terminal.c: messages on standard error, from any thread ---- */

/* Log lines from `level` up, and a progress bar if standard error is a terminal. */
stoker_observer terminal_observer(stoker_log_level level);

/* One line, in which control characters are made harmless. */
void print_line(const char *format, ...) PRINTF_LIKE(1, 2);
/* These return EXIT_FAILURE and EXIT_USAGE. */
int print_failure(const stoker_error *error);
int print_usage_error(const invocation *call, const char *format, ...) PRINTF_LIKE(2, 3);

/* Shows a task once it has taken a moment, until it is done or another line is printed. */
void progress_show(const char *task, uint64_t done, uint64_t total);
void progress_clear(void);

/* Writes to standard output. On a terminal, control characters other than tab and newline are
 * made harmless. Returns false once writing has failed. */
bool print_text(slice text);
/* Prints and frees a command's whole result. Returns the exit status. */
int print_whole(buffer *text);
/* Like print_text on standard error, where it is dim on a terminal. */
void print_aside(slice text);
