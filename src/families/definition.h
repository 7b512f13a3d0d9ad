/* What a family's file provides. */
#pragma once

#include "families/blocks.h"
#include "families/importer.h"

typedef struct family {
    const char *name; /* GGUF's general.architecture */
    void (*build)(builder *b);
    void (*build_predictor)(builder *b); /* may be NULL */
    checkpoint_format checkpoint;
} family;

extern const family llama_family, minicpm_family, mistral3_family, qwen2_family, qwen3_family,
    qwen3moe_family, qwen35_family, qwen35moe_family, hunyuan_dense_family, phi3_family,
    lfm2_family, gpt_oss_family, gemma3_family, gemma4_family, bailingmoe3_family;

/* All of them, up to a NULL. */
extern const family *const families[];
