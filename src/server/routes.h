/* Every route. A handler writes its answer to the exchange's `out`, starts a streamed generation,
 * or fails the exchange. */
#pragma once

#include "server/exchange.h"

typedef void route_handler(exchange *call);

typedef struct route {
    const char *method, *path; /* a path may end in a star */
    protocol protocol;
    route_handler *handle;
    bool is_public; /* needs no API key */
} route;

/* Ends with a zeroed row. */
extern const route routes[];

route_handler openai_chat, openai_completions;
route_handler responses_create;
route_handler anthropic_messages, anthropic_count_tokens;
route_handler ollama_chat, ollama_generate, ollama_tags, ollama_show, ollama_ps, ollama_version;
route_handler llama_completion, llama_infill, llama_tokenize, llama_detokenize,
    llama_apply_template;
route_handler status_health, status_version, status_props, status_models, status_load,
    status_unload;
route_handler metrics_show, recent_show, page_show;
