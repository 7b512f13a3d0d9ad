/* A request in, events out: the template, the model's syntax for reasoning and tools, grammars and
 * stop strings. This layer defines stoker_reply, stoker_reply_next and stoker_reply_free. */
#pragma once

#include "engine/engine.h"
#include "text/tokenizer.h"

/* What is known about one model's conversations. Any thread may use it. */
typedef struct chat chat;

typedef struct chat_info {
    const char *template_source; /* NULL if there is none; then only raw prompts work */
    const char *syntax_name;
    bool has_reasoning, has_tool_syntax;
} chat_info;

/* `template_source` overrides the file's if it is not NULL. The other arguments outlive it. */
stoker_status chat_create(const model_file *file, const tokenizer *vocabulary,
                          const char *template_source, const stoker_observer *observer,
                          chat **created, stoker_error *error);
void chat_free(chat *self);
const chat_info *chat_get_info(const chat *self);

/* The prompt that a request would run. */
stoker_status chat_render(chat *self, const stoker_request *request, buffer *text,
                          token_list *tokens, stoker_error *error);

/* `request->sampling` is not NULL. */
stoker_status chat_submit(chat *self, engine *runner, const stoker_request *request,
                          stoker_reply **reply, stoker_error *error);
