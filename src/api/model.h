/* What a stoker_model is made of. */
#pragma once

#include "api/drafting.h"
#include "chat/chat.h"

struct stoker_model {
    arena memory;
    stoker_model_options options; /* with its own copies of the strings */
    stoker_model_info info;
    model_file *file;
    tokenizer *vocabulary;
    chat *conversations;
    /* These are absent from a model that was loaded for its text only. */
    graph *network;
    engine_plan plan;
    drafting drafts;
    engine *runner;
};
