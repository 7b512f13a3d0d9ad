/* The parts of a request that the protocols spell alike. Errors go to the exchange. */
#pragma once

#include "server/generation.h"

#define JSON_MODE_SCHEMA "{\"type\":\"object\"}"

/* Samplers, seed, logit bias, stop strings and the output limit, under every name in use. */
void request_read_sampling(generation *run, const json *settings);
/* The thinking switch, effort and budget, and the template's arguments, likewise. */
void request_read_thinking(generation *run);
void request_read_effort(generation *run, const char *effort);
/* OpenAI's `response_format` in either of its layouts. */
void request_read_response_format(generation *run, const json *format);
/* llama-server's `json_schema`, `grammar`, `cache_prompt` and `return_progress`. */
void request_read_extensions(generation *run);
/* Asks for each token's log probability and the `top` likeliest. */
void request_want_logprobs(generation *run, int top);
/* The same if `logprobs` is true or `top_logprobs` is positive. */
void request_read_logprobs(generation *run);

/* A text, tokens, a mix of the two, or an array of several such prompts. */
void request_read_prompts(generation *run, const json *prompt);
/* An array of token ids. */
raw_prompt request_read_tokens(exchange *call, const json *tokens);
void request_set_prompt(generation *run, slice text);

/* Appends the text of a content part, on a new line. An image or other media is an error. */
void content_append(exchange *call, buffer *text, const json *content_part);
/* Ollama sends them beside the text. */
void content_refuse_images(exchange *call, const json *object);
/* The text of a string or an array of parts. */
slice content_flatten(exchange *call, const json *content);

void request_add_message(generation *run, stoker_message message);
/* NULL unless the last message is the assistant's. Valid until the next is added. */
stoker_message *request_last_assistant(generation *run);
/* Adds a call to the last message. `arguments` is JSON text or a JSON value. */
void request_add_call(generation *run, const char *id, const char *name, const json *arguments);
/* A last message of the assistant's, without calls, is the beginning of the reply. */
void request_continue_assistant(generation *run);

/* Appends one function to a JSON array of tools that has no brackets yet. */
void tools_append(buffer *tools, const char *name, const json *description, const json *schema);
/* Takes the tools over. */
void request_set_tools(generation *run, buffer *tools);
/* `tool_choice` and `parallel_tool_calls`, as OpenAI and Anthropic spell them. */
void request_read_tool_choice(generation *run);

/* Messages and tools in the form of Chat Completions, which Ollama's is close to. */
void request_read_chat(generation *run);
