#include "server/routes.h"

const route routes[] = {
    {"POST", "/v1/chat/completions", PROTOCOL_OPENAI, openai_chat},
    {"POST", "/chat/completions", PROTOCOL_OPENAI, openai_chat},
    {"POST", "/v1/completions", PROTOCOL_OPENAI, openai_completions},
    {"POST", "/v1/responses", PROTOCOL_OPENAI, responses_create},
    {"POST", "/responses", PROTOCOL_OPENAI, responses_create},
    {"GET", "/v1/models", PROTOCOL_OPENAI, status_models},

    {"POST", "/v1/messages", PROTOCOL_ANTHROPIC, anthropic_messages},
    {"POST", "/v1/messages/count_tokens", PROTOCOL_ANTHROPIC, anthropic_count_tokens},

    {"POST", "/api/chat", PROTOCOL_OLLAMA, ollama_chat},
    {"POST", "/api/generate", PROTOCOL_OLLAMA, ollama_generate},
    {"GET", "/api/tags", PROTOCOL_OLLAMA, ollama_tags},
    {"POST", "/api/show", PROTOCOL_OLLAMA, ollama_show},
    {"GET", "/api/ps", PROTOCOL_OLLAMA, ollama_ps},
    {"GET", "/api/version", PROTOCOL_OLLAMA, ollama_version},

    {"POST", "/completion", PROTOCOL_LLAMA, llama_completion},
    {"POST", "/completions", PROTOCOL_LLAMA, llama_completion},
    {"POST", "/infill", PROTOCOL_LLAMA, llama_infill},
    {"POST", "/tokenize", PROTOCOL_LLAMA, llama_tokenize},
    {"POST", "/detokenize", PROTOCOL_LLAMA, llama_detokenize},
    {"POST", "/apply-template", PROTOCOL_LLAMA, llama_apply_template},
    {"GET", "/health", PROTOCOL_LLAMA, status_health, .is_public = true},
    {"GET", "/v1/health", PROTOCOL_LLAMA, status_health, .is_public = true},
    {"GET", "/version", PROTOCOL_OPENAI, status_version},
    {"GET", "/props", PROTOCOL_LLAMA, status_props},
    {"GET", "/models", PROTOCOL_LLAMA, status_models},
    {"POST", "/models/load", PROTOCOL_LLAMA, status_load},
    {"POST", "/models/unload", PROTOCOL_LLAMA, status_unload},
    {"GET", "/metrics", PROTOCOL_LLAMA, metrics_show},

    {"GET", "/", PROTOCOL_LLAMA, page_show, .is_public = true},
    {"GET", "/page/*", PROTOCOL_LLAMA, page_show, .is_public = true},
    {"GET", "/stats", PROTOCOL_LLAMA, recent_show},
    {0},
};
