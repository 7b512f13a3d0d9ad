#include "chat/chat.h"

#include "base/thread.h"
#include "chat/pattern.h"
#include "chat/prompt.h"
#include "chat/reply.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MAX_MARKER_SIZE = 64 };

struct chat {
    arena memory;
    chat_info info;
    const tokenizer *vocabulary;
    stoker_observer observer;

    dialect form;
    stoker_error template_fault;     /* why messages cannot be rendered, if they cannot */
    token_list turn_ends, text_ends; /* the tokens that end a reply to messages, and to a prompt */

    atomic_bool effort_unheard; /* the template reads none, and we have not said so yet */

    mutex trie_lock;
    token_trie *trie; /* built when the first answer is constrained */
};

/* ---- A model's conversations ---- */

static bool add_end(token_list *ends, int32_t token) {
    return token < 0 || token_list_has(ends, token) || ARRAY_PUSH(ends, token);
}

/* The control token that the template puts behind an answer. Files often fail to mark it. */
static int32_t template_turn_end(const chat *self) {
    const slice text = slice_trim(buffer_slice(&self->form.after_answer));
    for (size_t size = MIN(text.size, MAX_MARKER_SIZE); size > 0; size--) {
        const int32_t token = tokenizer_find(self->vocabulary, slice_range(text, 0, size));
        if (token >= 0 && tokenizer_is_control(self->vocabulary, token))
            return token;
    }
    return -1;
}

/* A marker that ends one model's turn, such as <|end|>, only ends a block of another's. */
static bool add_turn_end(chat *self, int32_t token) {
    const slice spelling = tokenizer_piece(self->vocabulary, token);
    return (spelling.size && syntax_mentions(self->form.calls, self->form.reasoning, spelling)) ||
           add_end(&self->turn_ends, token);
}

static bool list_end_tokens(chat *self) {
    const tokenizer_info *info = tokenizer_get_info(self->vocabulary);
    for (size_t i = 0; i < info->end_token_count; i++)
        if (!add_end(&self->text_ends, info->end_tokens[i]) ||
            !add_turn_end(self, info->end_tokens[i]))
            return false;
    const char *behind_calls = self->form.calls ? self->form.calls->turn_end : NULL;
    return add_turn_end(self, template_turn_end(self)) &&
           (!behind_calls ||
            add_end(&self->turn_ends, tokenizer_find(self->vocabulary, slice_of(behind_calls))));
}

static slice spelling_of(const chat *self, int32_t token) {
    return token < 0 ? SLICE("") : tokenizer_piece(self->vocabulary, token);
}

/* A file whose own template is broken still serves raw prompts. */
static stoker_status learn_template(chat *self, const model_file *file, const char *override,
                                    stoker_error *error) {
    const char *source = meta_string(file, "tokenizer.chat_template", NULL);
    source = override ? override : source;
    if (!source) {
        error_set(&self->template_fault, STOKER_UNSUPPORTED,
                  "this model has no chat template; give it one with --chat-template-file, or send "
                  "a raw prompt");
        return STOKER_OK;
    }
    if (!(self->info.template_source = arena_string(&self->memory, source)))
        return FAIL_MEMORY(error);
    const tokenizer_info *info = tokenizer_get_info(self->vocabulary);
    const stoker_status status =
        dialect_learn(slice_of(self->info.template_source), spelling_of(self, info->bos),
                      spelling_of(self, info->eos), &self->form, &self->template_fault);
    if (status != STOKER_OK && (override || status == STOKER_NO_MEMORY))
        return FAIL(error, status, "%s", self->template_fault.message);
    if (status != STOKER_OK)
        report(&self->observer, STOKER_LOG_WARNING, "only raw prompts will work: %s",
               self->template_fault.message);
    self->effort_unheard = !strstr(source, "reasoning_effort");
    self->info.syntax_name = self->form.calls->name;
    self->info.has_reasoning = self->form.has_reasoning;
    self->info.has_tool_syntax = self->form.calls != &generic_call_syntax;
    return STOKER_OK;
}

stoker_status chat_create(const model_file *file, const tokenizer *vocabulary,
                          const char *template_source, const stoker_observer *observer,
                          chat **created, stoker_error *error) {
    chat *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->vocabulary = vocabulary;
    self->observer = observer ? *observer : (stoker_observer){0};
    self->info.syntax_name = "none";
    mutex_init(&self->trie_lock);
    stoker_status status = learn_template(self, file, template_source, error);
    if (status == STOKER_OK && !list_end_tokens(self))
        status = FAIL_MEMORY(error);
    if (status == STOKER_OK)
        *created = self;
    else
        chat_free(self);
    return status;
}

void chat_free(chat *self) {
    if (!self)
        return;
    token_trie_free(self->trie);
    mutex_destroy(&self->trie_lock);
    free(self->turn_ends.items);
    free(self->text_ends.items);
    dialect_free(&self->form);
    arena_free(&self->memory);
    free(self);
}

const chat_info *chat_get_info(const chat *self) {
    return &self->info;
}

/* ---- Requests ---- */

static stoker_status build_prompt(const chat *self, const stoker_request *request, arena *memory,
                                  prompt *built, stoker_error *error) {
    if (request->message_count && self->template_fault.status != STOKER_OK)
        return FAIL(error, self->template_fault.status, "%s", self->template_fault.message);
    return prompt_build(&self->form, self->vocabulary, request, &self->observer, memory, built,
                        error);
}

stoker_status chat_render(chat *self, const stoker_request *request, buffer *text,
                          token_list *tokens, stoker_error *error) {
    arena memory = {0};
    prompt built = {0};
    stoker_status status = build_prompt(self, request, &memory, &built, error);
    if (status == STOKER_OK && text) {
        if (built.text.text.data)
            buffer_append_slice(text, buffer_slice(&built.text.text));
        else
            tokenizer_decode(self->vocabulary, built.tokens.items, built.tokens.count, text);
        status = text->failed ? FAIL_MEMORY(error) : STOKER_OK;
    }
    for (size_t i = 0; i < built.tokens.count && tokens && status == STOKER_OK; i++)
        status = ARRAY_PUSH(tokens, built.tokens.items[i]) ? STOKER_OK : FAIL_MEMORY(error);
    prompt_free(&built);
    arena_free(&memory);
    return status;
}

static stoker_status share_trie(chat *self, const token_trie **trie, stoker_error *error) {
    mutex_lock(&self->trie_lock);
    const stoker_status status =
        self->trie ? STOKER_OK : token_trie_create(self->vocabulary, &self->trie, error);
    *trie = self->trie;
    mutex_unlock(&self->trie_lock);
    return status;
}

static parser_setup parsing_for(const chat *self, const stoker_request *request,
                                const prompt *built) {
    parser_setup parsing = built->parsing;
    parsing.constrained = request->schema || request->grammar;
    parsing.exact_spaces = request->grammar != NULL;
    /* Where the reply must have a certain form, reasoning is a way out of it. So it is open only to
     * models that are known to reason. Harmony's markers frame the answer too. */
    const bool bound = parsing.constrained || request->tool_choice == STOKER_TOOLS_REQUIRED;
    if (bound && parsing.reasoning && !parsing.in_reasoning && !parsing.reasoning->framing &&
        (built->reasoning_off || parsing.behind_marker || !self->form.has_reasoning))
        parsing.reasoning = NULL;
    parsing.in_answer |= !parsing.reasoning && !parsing.tools && !parsing.behind_marker;
    return parsing;
}

/* As in llama.cpp, ignoring the end means never choosing it. */
static stoker_status ban_ends(const token_list *ends, arena *memory, stoker_sampling *sampling,
                              stoker_error *error) {
    const size_t count = sampling->bias_count;
    stoker_logit_bias *biases = ARENA_NEW(memory, stoker_logit_bias, count + ends->count + 1);
    if (!biases)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++)
        biases[i] = sampling->biases[i];
    for (size_t i = 0; i < ends->count; i++)
        biases[count + i] = (stoker_logit_bias){ends->items[i], -INFINITY};
    sampling->biases = biases;
    sampling->bias_count += ends->count;
    return STOKER_OK;
}

static stoker_status start_job(chat *self, engine *runner, const stoker_request *request,
                               const prompt *built, stoker_reply *reply, stoker_error *error) {
    guide_setup *setup = &reply->setup;
    *setup = (guide_setup){
        .vocabulary = self->vocabulary,
        .end_tokens = request->message_count ? &self->turn_ends : &self->text_ends,
        .observer = &self->observer,
        .hearing = {.parsing = parsing_for(self, request, built),
                    .hides_reasoning = built->reasoning_off,
                    .single_call = request->single_tool_call},
    };
    const bool constrained = setup->hearing.parsing.constrained;
    TRY(stop_set_create(&reply->memory, request->stops, request->stop_count, &setup->hearing.stops,
                        error));
    if (constrained)
        TRY(share_trie(self, &setup->trie, error));
    TRY(guide_create(setup, request, built->answer_start, &reply->steering, error));
    reply->form = &self->form;
    reply->heard = transcript_start(&setup->hearing);
    reply->reports_tokens = request->report_tokens || request->logprobs;

    engine_request job = {
        .tokens = built->tokens.items,
        .token_count = built->tokens.count,
        .branch_points = built->branch_points,
        .branch_point_count = built->branch_point_count,
        .end_tokens = setup->end_tokens->items,
        .end_token_count = setup->end_tokens->count,
        .sampling = *request->sampling,
        .guide = guide_functions(reply->steering),
        .max_tokens = request->max_tokens,
        .logprobs = request->logprobs,
        .top_logprobs = request->top_logprobs,
        .reuse_limit = request->reuse_limit,
        .transient = request->transient,
        .cache_scope = request->cache_scope,
    };
    /* A grammar that is complete leaves nothing else to choose. */
    if (request->ignore_eos && !constrained)
        TRY(ban_ends(setup->end_tokens, &reply->memory, &job.sampling, error));
    return engine_submit(runner, &job, &reply->job, error);
}

stoker_status chat_submit(chat *self, engine *runner, const stoker_request *request,
                          stoker_reply **reply, stoker_error *error) {
    if (request->reasoning_effort && strcmp(request->reasoning_effort, "none") != 0 &&
        atomic_exchange(&self->effort_unheard, false))
        report(&self->observer, STOKER_LOG_WARNING,
               "this model has no levels of reasoning effort; a reasoning budget can limit its "
               "thinking");
    stoker_reply *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_MEMORY(error);
    recall *asked = &made->asked;
    *asked = (recall){&self->form, self->vocabulary, runner};
    stoker_status status = build_prompt(self, request, &made->memory, &asked->built, error);
    if (status == STOKER_OK)
        status = start_job(self, runner, request, &asked->built, made, error);
    if (status == STOKER_OK)
        status = recall_keep(asked, request, error);
    if (status == STOKER_OK)
        *reply = made;
    else
        stoker_reply_free(made);
    return status;
}
