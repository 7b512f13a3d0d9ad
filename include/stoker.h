/* libstoker: load a language model, submit requests, read replies as events.
 *
 * A function that can fail returns a status and, if `error` is not NULL, a message that names the
 * cause. The library never prints and never exits. Strings are UTF-8. Arguments are only borrowed
 * for the call. Any thread may use a model, several at once; a reply belongs to one thread at a
 * time. A zeroed options struct asks for the defaults. */
#ifndef STOKER_H
#define STOKER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum stoker_status {
    STOKER_OK,
    STOKER_INVALID,     /* a wrong argument, request or file */
    STOKER_UNSUPPORTED, /* well formed, but not something that stoker or this device does */
    STOKER_NO_MEMORY,
    STOKER_IO,       /* a file or the network */
    STOKER_DEVICE,   /* a device is missing or failed */
    STOKER_OVERFLOW, /* the prompt does not fit the context */
    STOKER_BUSY,     /* the queue is full */
    STOKER_CANCELLED,
} stoker_status;

typedef struct stoker_error {
    stoker_status status;
    char message[1024];
} stoker_error;

/* Bytes that may hold NUL and need not end in one. NULL `data` means absent. */
typedef struct stoker_text {
    const char *data;
    size_t size;
} stoker_text;

typedef enum stoker_log_level {
    STOKER_LOG_DEBUG,
    STOKER_LOG_INFO,
    STOKER_LOG_WARNING,
} stoker_log_level;

/* Where the library's lines and progress go. Either function may be NULL; any thread may call. */
typedef struct stoker_observer {
    void (*log)(void *user, stoker_log_level level, const char *line);
    /* Returning false cancels the task. */
    bool (*progress)(void *user, const char *task, uint64_t done, uint64_t total);
    void *user;
} stoker_observer;

const char *stoker_version(void);

/* Frees a string or array that the library handed over. */
void stoker_free(void *memory);

/* ---- Files and devices ---- */

/* Downloads `repository` ("owner/name[:quant]") to the Hugging Face cache, unless it is there
 * already, and hands over a path to load. `refresh` looks for a newer revision first. */
stoker_status stoker_pull(const char *repository, bool refresh, const stoker_observer *observer,
                          char **path, stoker_error *error);

/* Writes `source` as a GGUF in a recipe such as "Q4_K_M". Never overwrites `target`. */
stoker_status stoker_quantize(const char *source, const char *target, const char *recipe,
                              int threads, const stoker_observer *observer, stoker_error *error);

/* Hands over a JSON object: what a model file holds, and what running it needs. */
stoker_status stoker_inspect(const char *path, char **json, stoker_error *error);

/* Hands over a JSON array of the devices found. A back end that finds none says why, in an entry
 * whose "available" is false. */
stoker_status stoker_devices(char **json_text, stoker_error *error);

/* Hands over the folder where models keep prompts, and gives the bytes that it holds. With `clear`
 * they are deleted. */
stoker_status stoker_disk_cache(bool clear, char **folder, uint64_t *bytes, stoker_error *error);

/* ---- Models ---- */

typedef struct stoker_model stoker_model;
typedef struct stoker_ranks stoker_ranks;

typedef struct stoker_model_options {
    const char *device;        /* "auto", "cpu", "vulkan[:N]", "openvino:cpu|gpu[.N]|npu" */
    const char *isa;           /* caps the CPU kernels: "generic", "avx2", "avx-vnni", "avx512" */
    const char *key_type;      /* of the KV cache, such as "f16" */
    const char *value_type;    /* likewise */
    const char *requantize;    /* the only way that weights change at load */
    const char *chat_template; /* Jinja source to use instead of the model's own */
    const char *draft_model;   /* a small model with the same vocabulary, to guess tokens ahead */
    const char *draft_device;  /* where that runs; NULL for the model's device */
    const char *const *openvino_properties; /* "KEY=VALUE", up to a NULL */
    const char *const *vulkan_options;      /* likewise */
    int threads;
    int context;         /* most tokens in one conversation */
    int batch;           /* most tokens in one step; if 0, steps are also kept under a second */
    int parallel;        /* most replies in progress at once */
    uint64_t memory;     /* bytes for weights and caches together */
    uint64_t disk_cache; /* most bytes of prompts that all models keep on disk; 0 keeps none */
    bool accelerator;    /* "auto" must not choose the CPU while an accelerator can serve */
    bool no_drafts;      /* never guess tokens ahead; replies are the same either way */
    bool text_only;      /* load the tokenizer and template, and no weights */
    /* `device` may be a list, "vulkan:0,vulkan:1,cpu", whose members each take some layers. */
    const char *shares;         /* their proportions, "3,1"; by default by free memory */
    const char *prefill_device; /* reads the prompts, with its own copy of the weights */
    int device_layers;     /* if not 0, only the last so many leave the CPU; the output is one */
    int cpu_expert_layers; /* the experts of the first so many layers stay on the CPU */
    stoker_ranks *ranks;   /* each takes some layers; they hold one model at a time */
    stoker_observer observer;
} stoker_model_options;

typedef struct stoker_logit_bias {
    int32_t token;
    float bias;
} stoker_logit_bias;

/* Start from `stoker_model_info.sampling`, which holds the model's own defaults. */
typedef struct stoker_sampling {
    float temperature; /* 0 takes the likeliest token */
    int top_k;         /* 0 is off */
    float top_p;       /* 1 is off */
    float min_p;       /* 0 is off */
    float repeat_penalty, presence_penalty, frequency_penalty;
    int penalty_window; /* tokens that the penalties look back on; -1 for all */
    int64_t seed;       /* negative for a random one */
    const stoker_logit_bias *biases;
    size_t bias_count;
} stoker_sampling;

typedef struct stoker_model_info {
    const char *name, *architecture;
    const char *weight_type; /* the recipe or main type, such as "Q4_K_M" */
    const char *device, *device_description;
    const char *key_type, *value_type;
    const char *chat_template; /* NULL if the model has none */
    uint64_t parameters, file_size;
    int vocabulary, width, layers, trained_context;
    int context, batch, parallel, threads; /* the values in effect */
    int32_t bos, eos;                      /* -1 if there is none */
    bool has_reasoning, has_infill;
    bool has_tool_syntax; /* false: tools work through a generic form */
    stoker_sampling sampling;
} stoker_model_info;

typedef struct stoker_model_stats {
    bool healthy; /* false from a device fault until the device works again */
    int running, waiting;
    uint64_t cache_capacity, cache_active, cache_kept; /* tokens */
    uint64_t weight_bytes, cache_bytes;
    uint64_t prompt_tokens, cached_tokens, generated_tokens; /* totals since loading */
    double prompt_seconds, generation_seconds;
} stoker_model_stats;

/* `path` is a GGUF file or its first shard, a safetensors folder or an OpenVINO export. */
stoker_status stoker_model_load(const char *path, const stoker_model_options *options,
                                stoker_model **model, stoker_error *error);
/* Free its replies first. */
void stoker_model_free(stoker_model *model);
/* Lives as long as the model. */
const stoker_model_info *stoker_model_get_info(const stoker_model *model);
stoker_model_stats stoker_model_get_stats(stoker_model *model);

typedef struct stoker_fit {
    char device[128], reason[256]; /* where it would run, and why */
    int context, largest_context;  /* what it would get, and the most that could be asked for */
    uint64_t weight_bytes, memory; /* `memory` is the budget */
    bool pages_weights;            /* some would be read from the file as needed */
} stoker_fit;

/* Plans loading the file of `model`, which is best `text_only`, with other options. Reads no
 * weights, and fails as loading would if they or the context do not fit. */
stoker_status stoker_model_fit(const stoker_model *model, const stoker_model_options *options,
                               stoker_fit *fit, stoker_error *error);

/* Runs a tiny built-in model on the one device that `options` names. `*difference` is the relative
 * error of its logits; more than rounding explains is STOKER_DEVICE. */
stoker_status stoker_self_test(const stoker_model_options *options, double *difference,
                               stoker_error *error);

enum {
    STOKER_ADD_SPECIAL = 1,   /* add BOS and EOS where the model asks for them */
    STOKER_PARSE_SPECIAL = 2, /* spelled-out control tokens become control tokens */
};

/* Hands over `*tokens`. */
stoker_status stoker_tokenize(const stoker_model *model, stoker_text text, unsigned flags,
                              int32_t **tokens, size_t *count, stoker_error *error);
/* Hands over `*text`, which ends in a NUL after `*size` bytes. */
stoker_status stoker_detokenize(const stoker_model *model, const int32_t *tokens, size_t count,
                                char **text, size_t *size, stoker_error *error);
/* A token's bytes, which may be part of a character. Absent if there is no such token. */
stoker_text stoker_token_text(const stoker_model *model, int32_t token);

/* Runs `tokens` from an empty context and blocks until `visit` has seen the logits that follow each
 * token from index `first` on. `visit` may run on another thread; returning false cancels. */
typedef bool stoker_logits_visitor(void *user, size_t index, const float *logits);
stoker_status stoker_evaluate(stoker_model *model, const int32_t *tokens, size_t count,
                              size_t first, stoker_logits_visitor *visit, void *user,
                              stoker_error *error);

/* ---- One model on several machines ---- */

/* Joins the other processes that Open MPI's mpirun has started. Without any, `*ranks` is NULL and
 * `*rank` 0. Rank 0 loads the model, and the others call stoker_ranks_work. If one of them stops
 * answering, the others tell `observer` and have MPI end all the processes. */
stoker_status stoker_ranks_join(const stoker_observer *observer, stoker_ranks **ranks, int *rank,
                                stoker_error *error);
/* Runs the layers that rank 0 assigns, from this rank's own copy of the model, until it leaves. */
stoker_status stoker_ranks_work(stoker_ranks *ranks, const char *path,
                                const stoker_model_options *options, stoker_error *error);
/* Free the model first. A rank that leaves before rank 0 fails the job when its process ends. */
void stoker_ranks_leave(stoker_ranks *ranks);

/* ---- Requests ---- */

typedef struct stoker_tool_call {
    const char *id, *name;
    stoker_text arguments; /* JSON as the client sent it, even if broken */
} stoker_tool_call;

typedef struct stoker_message {
    const char *role; /* "system", "developer", "user", "assistant" or "tool" */
    stoker_text content, reasoning;
    const stoker_tool_call *calls;
    size_t call_count;
    const char *call_id, *name; /* of the call that a tool message answers */
} stoker_message;

typedef enum stoker_reasoning {
    STOKER_REASONING_AUTO,
    STOKER_REASONING_ON,
    STOKER_REASONING_OFF,
} stoker_reasoning;

typedef enum stoker_tool_choice {
    STOKER_TOOLS_AUTO,
    STOKER_TOOLS_NONE,
    STOKER_TOOLS_REQUIRED,
} stoker_tool_choice;

typedef struct stoker_request {
    /* The input is one of: messages for the chat template, a raw prompt, or tokens. */
    const stoker_message *messages;
    size_t message_count;
    stoker_text prompt;
    stoker_text suffix; /* with `prompt`: fill in the middle */
    const int32_t *tokens;
    size_t token_count;

    bool continue_last;             /* go on with a final assistant message */
    const char *template_arguments; /* a JSON object of further template variables */
    const char *tools;              /* a JSON array in the form of OpenAI's Chat Completions */
    stoker_tool_choice tool_choice;
    const char *required_tool; /* with STOKER_TOOLS_REQUIRED: this one */
    bool single_tool_call;
    stoker_reasoning reasoning;
    const char *reasoning_effort;
    int reasoning_budget; /* tokens; 0 for no limit */
    const char *schema;   /* a JSON Schema for the answer; {"type":"object"} is JSON mode */
    const char *grammar;  /* GBNF for the answer */

    const stoker_sampling *sampling; /* NULL for the model's defaults */
    int max_tokens;                  /* 0: until the context is full; negative: only read */
    const stoker_text *stops;
    size_t stop_count;
    bool ignore_eos;
    bool report_tokens;      /* send a STOKER_EVENT_TOKEN for each token */
    bool logprobs;           /* with its log probability */
    int top_logprobs;        /* and this many of the likeliest tokens */
    size_t reuse_limit;      /* if not 0, take fewer than this many tokens from the cache */
    bool transient;          /* keep nothing of it in the cache */
    const char *cache_scope; /* requests share cached prompts only within a scope */
    /* Once the reply has ended and is freed, use idle time to read the conversation in the form
     * that its next turn will have. Never on battery. */
    bool prepares_next_turn;
} stoker_request;

typedef enum stoker_finish {
    STOKER_FINISH_END,        /* the model ended its turn */
    STOKER_FINISH_STOP,       /* a stop string, which is the event's text */
    STOKER_FINISH_TOOL_CALLS, /* the model ended its turn with calls */
    STOKER_FINISH_MAX_TOKENS,
    STOKER_FINISH_CONTEXT, /* the context is full */
} stoker_finish;

typedef enum stoker_miss_cause {
    STOKER_MISS_NONE,
    STOKER_MISS_CHANGED, /* the prompt departs from an earlier one, which the rest of it repeats */
    STOKER_MISS_EVICTED, /* the cache has no place to resume from where it could have */
} stoker_miss_cause;

/* Why tokens that the model had read before were read again. */
typedef struct stoker_cache_miss {
    stoker_miss_cause cause;
    int position; /* of the first token that changed, or that was no longer kept */
    int tokens;
    double seconds;
    char place[96]; /* such as "in message 3 (assistant)"; empty for a raw prompt */
} stoker_cache_miss;

typedef struct stoker_usage {
    int prompt_tokens; /* cached ones included */
    int cached_tokens;
    int restored_tokens; /* cached ones that came from disk */
    int read_tokens;     /* prompt tokens so far, cached ones included */
    int generated_tokens, reasoning_tokens;
    int drafted_tokens, accepted_tokens; /* guessed ahead, and guessed right */
    /* Reading the prompt ends with the first token. Generation runs from there to the last. */
    double queue_seconds, prompt_seconds, generation_seconds;
    stoker_cache_miss miss;
} stoker_usage;

typedef struct stoker_logprob {
    int32_t token;
    float logprob;
} stoker_logprob;

typedef enum stoker_event_type {
    STOKER_EVENT_NONE,     /* the wait timed out */
    STOKER_EVENT_PROGRESS, /* more of the prompt was read */
    STOKER_EVENT_TOKEN,    /* comes before the text that it completes */
    STOKER_EVENT_TEXT,
    STOKER_EVENT_REASONING,
    STOKER_EVENT_CALL,      /* a tool call begins; the text is its name */
    STOKER_EVENT_ARGUMENTS, /* more of that call's arguments, as JSON */
    STOKER_EVENT_END,
} stoker_event_type;

/* What it points to lives until the next call on its reply. Text is whole, valid UTF-8. */
typedef struct stoker_event {
    stoker_event_type type;
    stoker_text text;
    int call_index;
    const char *call_id;
    stoker_logprob token;
    const stoker_logprob *top;
    size_t top_count;
    stoker_finish finish;
    stoker_usage usage; /* so far */
} stoker_event;

typedef struct stoker_reply stoker_reply;

/* Hands over the prompt that a request would run, as text and as tokens. Either may be NULL. */
stoker_status stoker_render(const stoker_model *model, const stoker_request *request, char **text,
                            size_t *size, int32_t **tokens, size_t *count, stoker_error *error);

/* Checks a request and queues it. Everything that is wrong with it shows here, not later. */
stoker_status stoker_submit(stoker_model *model, const stoker_request *request,
                            stoker_reply **reply, stoker_error *error);
/* Waits for the next event, for ever if `timeout_ms` is negative. A failure ends the reply. */
stoker_status stoker_reply_next(stoker_reply *reply, int timeout_ms, stoker_event *event,
                                stoker_error *error);
/* Stops the work if it is still going on. What was computed stays cached. */
void stoker_reply_free(stoker_reply *reply);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
