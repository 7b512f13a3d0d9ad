#include "chat/prompt.h"

#include "chat/pattern.h"
#include "chat/turns.h"

#include <stdlib.h>

/* ---- The template's variables ---- */

static stoker_status read_template_arguments(arena *memory, const char *text, json *variables,
                                             stoker_error *error) {
    const json *sent = NULL;
    const stoker_status status =
        text ? json_parse(memory, slice_of(text), &sent, error) : STOKER_OK;
    if (status != STOKER_OK) {
        error_prefix(error, "template arguments");
        return status;
    }
    if (json_is_set(sent) && !json_is(sent, JSON_OBJECT))
        return FAIL(error, STOKER_INVALID, "template arguments must be an object");
    *variables = (json){.type = JSON_OBJECT};
    JSON_EACH (member, sent) {
        if (name_list_has(SLICE("messages\0tools\0bos_token\0eos_token\0"), member->key))
            return FAIL(error, STOKER_INVALID, "a template argument may not be named \"%s\"",
                        member->key.data);
        json_push(memory, variables, *member);
    }
    return STOKER_OK;
}

/* The request's own fields win over template arguments. */
static stoker_reasoning choose_reasoning(const stoker_request *request, const json *variables,
                                         const char *effort) {
    if (request->reasoning != STOKER_REASONING_AUTO)
        return request->reasoning;
    const json *wanted = json_get(variables, "enable_thinking");
    wanted = json_is(wanted, JSON_BOOL) ? wanted : json_get(variables, "thinking");
    if (slice_is(slice_of(effort), "none") || !json_bool(wanted, true))
        return STOKER_REASONING_OFF;
    return effort || json_bool(wanted, false) ? STOKER_REASONING_ON : STOKER_REASONING_AUTO;
}

/* Harmony models were trained on three levels, and cannot stop reasoning altogether. */
static const char *effort_for(const dialect *form, const char *effort, bool off) {
    if (!form->reasoning->answer_opener)
        return off ? NULL : effort;
    if (off || slice_is(slice_of(effort), "minimal"))
        return "low";
    return name_list_has(SLICE("xhigh\0max\0"), slice_of(effort)) ? "high" : effort;
}

/* Returns whether reasoning is off. */
static bool set_reasoning_variables(const dialect *form, const stoker_request *request,
                                    arena *memory, json *variables) {
    const char *effort = request->reasoning_effort;
    effort = effort ? effort : json_string(json_get(variables, "reasoning_effort"), NULL);
    const stoker_reasoning mode = choose_reasoning(request, variables, effort);
    if (mode == STOKER_REASONING_AUTO)
        return false;
    const json on = {.type = JSON_BOOL, .boolean = mode == STOKER_REASONING_ON};
    json_set(memory, variables, "enable_thinking", on);
    json_set(memory, variables, "thinking", on);
    effort = effort_for(form, effort, !on.boolean);
    if (effort)
        json_set(memory, variables, "reasoning_effort", json_of_string(effort));
    return !on.boolean;
}

/* If no repair helps, the error is the one about the conversation as it was sent. */
static stoker_status render_repairing(const dialect *form, const conversation *talk,
                                      const stoker_observer *observer, rendering *shown,
                                      stoker_error *error) {
    stoker_error refusal = {0};
    const stoker_status status = history_render(form, talk, HISTORY_AS_SENT, shown, &refusal);
    if (status == STOKER_OK)
        return STOKER_OK;
    for (int repair = HISTORY_ORDERLY; repair <= HISTORY_PLAIN && status != STOKER_NO_MEMORY;
         repair++) {
        jinja_output_free(&shown->output);
        *shown = (rendering){0};
        if (history_render(form, talk, repair, shown, NULL) != STOKER_OK)
            continue;
        report(observer, STOKER_LOG_INFO, "the chat template refused a conversation (%s), so %s",
               refusal.message,
               repair == HISTORY_PLAIN ? "its tools are shown as plain text"
                                       : "it was put in strict order");
        return STOKER_OK;
    }
    return FAIL(error, status, "%s", refusal.message);
}

/* ---- The start of the reply ---- */

static size_t find_last(slice text, const char *word) {
    size_t last = NOT_FOUND;
    for (size_t at = 0, found;
         (found = slice_find(slice_from(text, at), slice_of(word))) != NOT_FOUND; at = last + 1)
        last = at + found;
    return last;
}

/* Reads the template's own text behind the last message. Returns the offset at which the new
 * turn's reasoning opens, or 0. */
static size_t read_generation_prompt(const reasoning_syntax *syntax, prompt *self) {
    const size_t count = self->text.untrusted.count;
    const size_t begin = count ? self->text.untrusted.items[count - 1].end : 0;
    const slice tail = slice_from(buffer_slice(&self->text.text), begin);
    const size_t open = find_last(tail, syntax->opener), close = find_last(tail, syntax->closer);
    self->parsing.in_reasoning = open != NOT_FOUND && (close == NOT_FOUND || close < open);
    self->parsing.behind_marker = close != NOT_FOUND;
    return open == NOT_FOUND ? 0 : begin + open;
}

static void append_trusted(prompt *self, const char *text) {
    buffer_append_slice(&self->text.text, slice_of(text));
}

static void append_untrusted(prompt *self, slice text) {
    const size_t begin = self->text.text.size;
    buffer_append_slice(&self->text.text, text);
    if (text.size && !ARRAY_PUSH(&self->text.untrusted, (text_range){begin, begin + text.size}))
        self->text.text.failed = true;
}

/* Templates that put a newline behind the opener put newlines round the closer too. */
static void close_reasoning(const reasoning_syntax *syntax, bool padded, prompt *self) {
    append_trusted(self, padded ? "\n" : "");
    append_trusted(self, syntax->closer);
    append_trusted(self, padded ? "\n\n" : syntax->resumer);
    self->parsing.in_reasoning = false;
    self->parsing.behind_marker = true;
}

/* Templates differ in how they end a last message, so we write it behind the generation prompt. */
static void start_reply(const reasoning_syntax *syntax, const stoker_message *continued,
                        prompt *self) {
    bool unclosed = false;
    const stoker_message start =
        continued ? separate_reasoning(syntax, *continued, &unclosed) : (stoker_message){0};
    parser_setup *parsing = &self->parsing;
    const bool padded =
        slice_ends_with(buffer_slice(&self->text.text), SLICE("\n")) && parsing->in_reasoning;
    if ((start.reasoning.size || unclosed) && !parsing->in_reasoning) {
        append_trusted(self, syntax->opener);
        parsing->in_reasoning = true;
    }
    append_untrusted(self, start.reasoning);
    const bool answers = continued && continued->content.size && !unclosed;
    if (parsing->in_reasoning && (answers || self->reasoning_off))
        close_reasoning(syntax, padded, self);
    if (start.content.size) {
        append_trusted(self, syntax->answer_opener);
        append_untrusted(self, start.content);
        self->answer_start = start.content;
        parsing->in_answer = true;
    }
}

/* ---- Branch points ---- */

static size_t count_solid(slice text) {
    size_t count = 0;
    for (size_t i = 0; i < text.size; i++)
        count += !is_space(text.data[i]);
    return count;
}

/* Tokenizers add and drop white space, so it is not counted; and counting from the end errs early
 * where they compose characters. */
size_t prompt_tokens_before(const prompt *self, const tokenizer *vocabulary, size_t offset) {
    const size_t in_text = count_solid(slice_from(buffer_slice(&self->text.text), offset));
    size_t token = self->tokens.count;
    for (size_t in_tokens = 0; in_tokens < in_text && token > 0;)
        in_tokens += count_solid(tokenizer_piece(vocabulary, self->tokens.items[--token]));
    return token;
}

size_t prompt_offset_behind(const prompt *self, const tokenizer *vocabulary, size_t token_count) {
    size_t in_tokens = 0, offset = self->text.text.size;
    for (size_t i = token_count; i < self->tokens.count; i++)
        in_tokens += count_solid(tokenizer_piece(vocabulary, self->tokens.items[i]));
    while (in_tokens > 0 && offset > 0)
        in_tokens -= !is_space(self->text.text.data[--offset]);
    return offset;
}

/* `points` are offsets, or 0 where one is not known. */
static void set_branch_points(const tokenizer *vocabulary, size_t *points, size_t count,
                              prompt *self) {
    for (size_t i = 0; i < count; i++) {
        const bool known = points[i] > 0 && points[i] <= self->text.text.size;
        points[i] = known ? prompt_tokens_before(self, vocabulary, points[i]) : 0;
    }
    /* The token before the first question may merge with the start of another question. */
    points[0] -= points[0] > 0;
    for (size_t i = 0, last = 0; i < count; i++)
        if (points[i] > last && points[i] < self->tokens.count)
            last = self->branch_points[self->branch_point_count++] = points[i];
}

/* Where a later prompt that has dropped this turn's reasoning departs from this one. */
static size_t behind_question(const dialect *form, slice text, size_t end) {
    const slice header = buffer_slice(&form->after_user);
    return end && slice_starts_with(slice_from(text, end), header) ? end + header.size : end;
}

/* ---- The kinds of input ---- */

static stoker_status encode_chat(const tokenizer *vocabulary, prompt *self, stoker_error *error) {
    const tokenizer_info *info = tokenizer_get_info(vocabulary);
    if (self->text.text.failed)
        return FAIL_MEMORY(error);
    TRY(tokenizer_encode(vocabulary, buffer_slice(&self->text.text),
                         STOKER_ADD_SPECIAL | STOKER_PARSE_SPECIAL, self->text.untrusted.items,
                         self->text.untrusted.count, &self->tokens, error));
    /* The reply goes on from here. */
    if (info->adds_eos && self->tokens.count &&
        self->tokens.items[self->tokens.count - 1] == info->eos)
        self->tokens.count--;
    return STOKER_OK;
}

/* With tool_choice "none" the tools stay in the prompt, which keeps it cached, and calls are
 * banned instead. That takes a marker which no answer would use. */
static stoker_status choose_tools(const dialect *form, const stoker_request *request, arena *memory,
                                  conversation *talk, parser_setup *parsing, stoker_error *error) {
    tool_set *tools = ARENA_NEW(memory, tool_set, 1);
    if (!tools)
        return FAIL_MEMORY(error);
    TRY(tool_set_read(memory, request, tools, error));
    parsing->bans_calls = request->tool_choice == STOKER_TOOLS_NONE;
    if (tools->list && !(parsing->bans_calls && (form->calls->unmarked || !form->shows_tools))) {
        talk->tools = tools->list;
        parsing->tools = &tools->callable;
    }
    return STOKER_OK;
}

static stoker_status build_chat(const dialect *form, const tokenizer *vocabulary,
                                const stoker_request *request, const stoker_observer *observer,
                                arena *memory, prompt *self, stoker_error *error) {
    const stoker_message *last = &request->messages[request->message_count - 1];
    const stoker_message *continued = request->continue_last ? last : NULL;
    if (continued && (!slice_is(slice_of(last->role), "assistant") || last->call_count))
        return FAIL(error, STOKER_INVALID,
                    "only an assistant's message without tool calls can be continued");
    json variables;
    conversation talk = {request->messages, request->message_count - (continued != NULL),
                         .variables = &variables};
    self->parsing = (parser_setup){.calls = form->calls, .reasoning = form->reasoning};
    TRY(choose_tools(form, request, memory, &talk, &self->parsing, error));
    TRY(read_template_arguments(memory, request->template_arguments, &variables, error));
    self->reasoning_off = set_reasoning_variables(form, request, memory, &variables);
    if (memory->failed)
        return FAIL_MEMORY(error);

    rendering shown = {0};
    const stoker_status status = render_repairing(form, &talk, observer, &shown, error);
    self->text = shown.output;
    TRY(status);
    if (!self->text.untrusted.count && !continued && slice_trim(last->content).size)
        return FAIL(error, STOKER_INVALID, "the chat template shows none of the messages");
    size_t points[COUNT_OF(self->branch_points)] = {shown.first_question};
    for (size_t i = 0; i < LAST_QUESTIONS; i++)
        points[1 + i] =
            behind_question(form, buffer_slice(&self->text.text), shown.question_ends[i]);
    points[1 + LAST_QUESTIONS] = read_generation_prompt(form->reasoning, self);
    start_reply(form->reasoning, continued, self);
    TRY(encode_chat(vocabulary, self, error));
    set_branch_points(vocabulary, points, COUNT_OF(points), self);
    return STOKER_OK;
}

static stoker_status build_infill(const tokenizer *vocabulary, const stoker_request *request,
                                  token_list *tokens, stoker_error *error) {
    const tokenizer_info *info = tokenizer_get_info(vocabulary);
    if (info->fim_prefix < 0 || info->fim_suffix < 0 || info->fim_middle < 0)
        return FAIL(error, STOKER_UNSUPPORTED,
                    "this model has no tokens for filling in the middle");
    if ((info->adds_bos && info->bos >= 0 && !ARRAY_PUSH(tokens, info->bos)) ||
        !ARRAY_PUSH(tokens, info->fim_prefix))
        return FAIL_MEMORY(error);
    const slice parts[] = {request->prompt, request->suffix};
    const int32_t behind[] = {info->fim_suffix, info->fim_middle};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        const text_range whole = {0, parts[i].size};
        TRY(tokenizer_encode(vocabulary, parts[i], 0, &whole, 1, tokens, error));
        if (!ARRAY_PUSH(tokens, behind[i]))
            return FAIL_MEMORY(error);
    }
    return STOKER_OK;
}

static stoker_status copy_tokens(const tokenizer *vocabulary, const stoker_request *request,
                                 token_list *tokens, stoker_error *error) {
    const int32_t size = tokenizer_get_info(vocabulary)->size;
    for (size_t i = 0; i < request->token_count; i++) {
        if (request->tokens[i] < 0 || request->tokens[i] >= size)
            return FAIL(error, STOKER_INVALID, "token %d is outside the vocabulary of %d",
                        request->tokens[i], size);
        if (!ARRAY_PUSH(tokens, request->tokens[i]))
            return FAIL_MEMORY(error);
    }
    return STOKER_OK;
}

stoker_status prompt_build(const dialect *form, const tokenizer *vocabulary,
                           const stoker_request *request, const stoker_observer *observer,
                           arena *memory, prompt *built, stoker_error *error) {
    *built = (prompt){0};
    const int inputs =
        (request->message_count > 0) + (request->prompt.data != NULL) + (request->token_count > 0);
    if (inputs != 1)
        return FAIL(error, STOKER_INVALID, "a request needs %sone of messages, a prompt or tokens",
                    inputs ? "only " : "");
    if (request->message_count)
        return build_chat(form, vocabulary, request, observer, memory, built, error);
    if (request->tools)
        return FAIL(error, STOKER_INVALID, "tools need messages, not a raw prompt");
    if (request->token_count && request->suffix.data)
        return FAIL(error, STOKER_INVALID, "a suffix needs a prompt of text, not of tokens");
    if (request->token_count)
        return copy_tokens(vocabulary, request, &built->tokens, error);
    if (request->suffix.data)
        return build_infill(vocabulary, request, &built->tokens, error);
    buffer_append_slice(&built->text.text, request->prompt);
    if (built->text.text.failed)
        return FAIL_MEMORY(error);
    return tokenizer_encode(vocabulary, request->prompt, STOKER_ADD_SPECIAL | STOKER_PARSE_SPECIAL,
                            NULL, 0, &built->tokens, error);
}

void prompt_free(prompt *self) {
    jinja_output_free(&self->text);
    free(self->tokens.items);
}
