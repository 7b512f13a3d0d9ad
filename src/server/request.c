#include "server/request.h"

#include <math.h>
#include <stdlib.h>

static bool is_one_of(const char *word, const char *const *words) {
    for (; word && *words; words++)
        if (strcmp(word, *words) == 0)
            return true;
    return false;
}

#define IS_ONE_OF(word, ...) is_one_of(word, (const char *const[]){__VA_ARGS__, NULL})

/* ---- Tokens and raw prompts ---- */

typedef ARRAY(int32_t) token_array;

/* `piece` is a token id or a text. */
static void append_tokens(exchange *call, token_array *all, const json *piece, unsigned flags) {
    const int vocabulary = stoker_model_get_info(call->model)->vocabulary;
    if (json_is(piece, JSON_STRING)) {
        int32_t *tokens = NULL;
        size_t count = 0;
        stoker_error error;
        exchange_check(call,
                       stoker_tokenize(call->model, piece->string, flags, &tokens, &count, &error),
                       &error);
        for (size_t i = 0; i < count; i++)
            exchange_check_memory(call, ARRAY_PUSH(all, tokens[i]));
        stoker_free(tokens);
    } else if (json_integer(piece, -1) >= 0 && json_integer(piece, -1) < vocabulary) {
        exchange_check_memory(call, ARRAY_PUSH(all, (int32_t)json_integer(piece, 0)));
    } else {
        REJECT(call, "a token must be a text or a whole number from 0 to %d", vocabulary - 1);
    }
}

raw_prompt request_read_tokens(exchange *call, const json *tokens) {
    token_array all = {0};
    JSON_EACH (piece, tokens) {
        const unsigned first = piece == tokens->items ? STOKER_ADD_SPECIAL : 0;
        if (!exchange_failed(call))
            append_tokens(call, &all, piece, STOKER_PARSE_SPECIAL | first);
    }
    const int32_t *kept = arena_copy(&call->memory, all.items, all.count * sizeof *all.items);
    free(all.items);
    return (raw_prompt){.tokens = kept, .token_count = kept ? all.count : 0};
}

void request_set_prompt(generation *run, slice text) {
    run->prompts = ARENA_NEW(&run->call->memory, raw_prompt, 1);
    if (run->prompts)
        run->prompts->text = text.data ? text : SLICE("");
}

void request_read_prompts(generation *run, const json *prompt) {
    exchange *call = run->call;
    bool several = json_is(prompt, JSON_ARRAY) && prompt->count;
    JSON_EACH (item, prompt)
        several &= !json_is_number(item);
    const size_t count = several ? prompt->count : 1;
    if (!prompt || count > MAX_CHOICES) {
        REJECT(call, "\"prompt\" must hold from 1 to %d prompts", MAX_CHOICES);
        return;
    }
    run->prompts = ARENA_NEW(&call->memory, raw_prompt, count);
    run->prompt_count = (int)count;
    for (size_t i = 0; run->prompts && i < count; i++) {
        const json *one = several ? &prompt->items[i] : prompt;
        if (json_is(one, JSON_STRING))
            run->prompts[i].text = one->string;
        else if (json_is(one, JSON_ARRAY) && one->count)
            run->prompts[i] = request_read_tokens(call, one);
        else
            REJECT(call, "a prompt must be a text or an array of tokens");
    }
}

/* ---- Sampling ---- */

/* {"15": 2, "word": false} or [[15, 2], ["word", false]]; false forbids the tokens. */
static void read_biases(generation *run, const json *biases) {
    exchange *call = run->call;
    if (biases && !json_is(biases, JSON_OBJECT) && !json_is(biases, JSON_ARRAY))
        REJECT(call, "\"logit_bias\" must be an object or an array of pairs");
    const int vocabulary = stoker_model_get_info(call->model)->vocabulary;
    token_array tokens = {0};
    JSON_EACH (item, biases) {
        const bool is_pair = biases->type == JSON_ARRAY;
        json key = json_of_slice(item->key);
        if (item->key.size && strspn(item->key.data, "-0123456789") == item->key.size)
            key = (json){.type = JSON_INTEGER, .integer = strtoll(item->key.data, NULL, 10)};
        const json *amount = is_pair ? json_at(item, 1) : item;
        const double bias = json_bool(amount, true) ? json_number(amount, NAN) : -INFINITY;
        if (isnan(bias))
            REJECT(call, "each \"logit_bias\" must be a number or false");
        if (exchange_failed(call))
            break;
        tokens.count = 0;
        append_tokens(call, &tokens, is_pair ? json_at(item, 0) : &key, 0);
        /* Each is applied at every token, on the thread that all replies wait for. */
        if (run->biases.count + tokens.count > (size_t)vocabulary)
            REJECT(call, "\"logit_bias\" names more tokens than the vocabulary's %d", vocabulary);
        for (size_t i = 0; i < tokens.count && !exchange_failed(call); i++) {
            const stoker_logit_bias one = {tokens.items[i], (float)MIN(bias, 1e9)};
            exchange_check_memory(call, ARRAY_PUSH(&run->biases, one));
        }
    }
    free(tokens.items);
}

static void read_stops(generation *run, const json *stops) {
    if (!stops)
        return;
    const size_t count = json_is(stops, JSON_ARRAY) ? stops->count : 1;
    slice *kept = ARENA_NEW(&run->call->memory, slice, count);
    run->request.stops = kept;
    run->request.stop_count = 0;
    for (size_t i = 0; kept && i < count; i++) {
        const slice stop = json_slice(json_is(stops, JSON_ARRAY) ? &stops->items[i] : stops);
        if (!stop.data)
            REJECT(run->call, "\"%s\" must be a string or an array of strings", stops->key.data);
        if (stop.size)
            kept[run->request.stop_count++] = stop;
    }
}

static void read_seed(generation *run, const json *seed) {
    if (!seed)
        return;
    const double number = json_number(seed, NAN);
    if (number != trunc(number) || isinf(number)) {
        REJECT(run->call, "\"seed\" must be a whole number");
        return;
    }
    /* Half of all unsigned 64-bit seeds lie beyond int64_t. */
    const int64_t value = json_integer(seed, (int64_t)fmod(number, 0x1p63));
    /* llama-server's clients send either of these two for a random one. */
    run->sampling.seed = value == -1 || value == UINT32_MAX ? -1 : value & INT64_MAX;
}

void request_read_sampling(generation *run, const json *settings) {
    exchange *call = run->call;
    stoker_sampling *sampling = &run->sampling;
    const struct {
        const char *key;
        float *value;
        double min, max;
    } numbers[] = {
        {"temperature", &sampling->temperature, -1e3, 1e3},
        {"top_p", &sampling->top_p, 0, 1},
        {"min_p", &sampling->min_p, 0, 1},
        {"repeat_penalty", &sampling->repeat_penalty, 0, 100},
        {"repetition_penalty", &sampling->repeat_penalty, 0, 100},
        {"presence_penalty", &sampling->presence_penalty, -100, 100},
        {"frequency_penalty", &sampling->frequency_penalty, -100, 100},
    };
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        *numbers[i].value = (float)field_number(call, settings, numbers[i].key, numbers[i].min,
                                                numbers[i].max, *numbers[i].value);
    /* Other servers take these values for "off". */
    sampling->temperature = MAX(sampling->temperature, 0);
    sampling->repeat_penalty = sampling->repeat_penalty > 0 ? sampling->repeat_penalty : 1;
    const int top_k = field_int(call, settings, "top_k", -1, INT32_MAX, sampling->top_k);
    sampling->top_k = MAX(top_k, 0);
    sampling->penalty_window =
        field_int(call, settings, "repeat_last_n", -1, INT32_MAX, sampling->penalty_window);
    read_seed(run, field(call, settings, "seed"));
    read_biases(run, field(call, settings, "logit_bias"));
    read_stops(run, field(call, settings, "stop"));
    read_stops(run, field(call, settings, "stop_sequences"));
    run->request.ignore_eos = field_bool(call, settings, "ignore_eos", false);

    static const char *const limits[] = {"max_tokens", "max_completion_tokens", "max_output_tokens",
                                         "num_predict", "n_predict"};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        const int limit = field_int(call, settings, limits[i], -2, INT32_MAX, -1);
        if (limit >= 0)
            run->request.max_tokens = limit ? limit : -1; /* 0 only reads the prompt */
    }
}

void request_want_logprobs(generation *run, int top) {
    run->request.report_tokens = true;
    run->request.logprobs = true;
    run->request.top_logprobs = MIN(top, stoker_model_get_info(run->call->model)->vocabulary);
}

void request_read_logprobs(generation *run) {
    const int top = field_int(run->call, run->call->body, "top_logprobs", 0, INT32_MAX, 0);
    if (field_bool(run->call, run->call->body, "logprobs", false) || top)
        request_want_logprobs(run, top);
}

/* ---- Thinking ---- */

void request_read_effort(generation *run, const char *effort) {
    if (IS_ONE_OF(effort, "minimal", "low", "medium", "high", "xhigh", "max"))
        run->request.reasoning_effort = effort;
    else if (effort && !IS_ONE_OF(effort, "none"))
        REJECT(
            run->call,
            "the reasoning effort \"%.40s\" is not none, minimal, low, medium, high, xhigh or max",
            effort);
}

/* The state of the switch as a request's fields set it. Off wins over on. */
typedef struct thinking_votes {
    bool on, off;
} thinking_votes;

static void read_budget(generation *run, const json *object, const char *key,
                        thinking_votes *votes) {
    const int budget = field_int(run->call, object, key, -1, INT32_MAX, -2);
    votes->off |= budget == 0;
    if (budget != -2)
        run->request.reasoning_budget = MAX(budget, 0);
}

/* True or false, a word for either, an effort, or an object that holds such values. */
static void read_switch(generation *run, const json *value, thinking_votes *votes) {
    const char *word = json_string(value, NULL);
    if (!value || IS_ONE_OF(word, "auto", "default"))
        return;
    if (json_bool(value, false) || IS_ONE_OF(word, "on", "true", "enabled", "adaptive")) {
        votes->on = true;
    } else if (json_is(value, JSON_BOOL) || IS_ONE_OF(word, "off", "false", "disabled", "none")) {
        votes->off = true;
    } else if (word) {
        request_read_effort(run, word);
        votes->on = true;
    } else if (json_is(value, JSON_OBJECT)) {
        JSON_EACH (member, value) {
            if (IS_ONE_OF(member->key.data, "type", "enabled", "effort"))
                read_switch(run, json_is_set(member) ? member : NULL, votes);
            else if (IS_ONE_OF(member->key.data, "budget_tokens", "max_tokens"))
                read_budget(run, value, member->key.data, votes);
            else if (!IS_ONE_OF(member->key.data, "summary", "display"))
                exchange_ignore(run->call, member->key);
        }
    } else {
        REJECT(run->call, "\"%s\" must be true, false, an effort or an object", value->key.data);
    }
}

void request_read_thinking(generation *run) {
    static const char *const switches[] = {"reasoning_effort", "reasoning", "enable_thinking",
                                           "thinking", "think"};
    static const char *const budgets[] = {"thinking_budget", "thinking_budget_tokens",
                                          "thinking_token_budget", "reasoning_budget",
                                          "reasoning_budget_tokens"};
    exchange *call = run->call;
    const json *arguments = field_of_type(call, call->body, "chat_template_kwargs", JSON_OBJECT);
    if (arguments)
        run->request.template_arguments = exchange_keep_json(call, arguments).data;
    thinking_votes votes = {0};
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        read_switch(run, field(call, call->body, switches[i]), &votes);
        /* Other values among a template's arguments mean what that template says. */
        if (json_is(json_get(arguments, switches[i]), JSON_BOOL))
            read_switch(run, json_get(arguments, switches[i]), &votes);
    }
    for (size_t i = 0; i < COUNT_OF(budgets); i++) {
        read_budget(run, arguments, budgets[i], &votes);
        read_budget(run, call->body, budgets[i], &votes);
    }
    if (votes.on || votes.off)
        run->request.reasoning = votes.off ? STOKER_REASONING_OFF : STOKER_REASONING_ON;
}

/* ---- Constraints ---- */

void request_read_response_format(generation *run, const json *format) {
    exchange *call = run->call;
    const char *type = field_string(call, format, "type");
    const json *wrapper = field_of_type(call, format, "json_schema", JSON_OBJECT);
    const json *schema = field(call, wrapper ? wrapper : format, "schema");
    if (!format || IS_ONE_OF(type, "text"))
        return;
    if (!IS_ONE_OF(type, "json_object", "json_schema"))
        REJECT(call, "the response format's type must be text, json_object or json_schema");
    else if (!schema && IS_ONE_OF(type, "json_schema"))
        REJECT(call, "the response format json_schema needs a \"schema\"");
    run->request.schema = schema ? exchange_keep_json(call, schema).data : JSON_MODE_SCHEMA;
}

void request_read_extensions(generation *run) {
    exchange *call = run->call;
    const json *schema = field(call, call->body, "json_schema");
    if (schema)
        run->request.schema = exchange_keep_json(call, schema).data;
    const char *grammar = field_string(call, call->body, "grammar");
    run->request.grammar = grammar && *grammar ? grammar : NULL;
    run->request.reuse_limit = !field_bool(call, call->body, "cache_prompt", true);
    run->wants_progress = field_bool(call, call->body, "return_progress", false);
}

/* ---- Messages ---- */

static void refuse_media(exchange *call, const char *kind) {
    REJECT(call, "this server reads only text, and the request holds %.40s content", kind);
}

void content_refuse_images(exchange *call, const json *object) {
    if (json_count(field(call, object, "images")))
        refuse_media(call, "image");
}

void content_append(exchange *call, buffer *text, const json *content_part) {
    const char *type = field_string(call, content_part, "type");
    slice more = json_slice(content_part);
    if (!more.data)
        more = field_text(call, content_part, IS_ONE_OF(type, "refusal") ? "refusal" : "text");
    if (more.data) {
        if (text->size && more.size)
            buffer_append_char(text, '\n');
        buffer_append_slice(text, more);
    } else if (!type) {
        REJECT(call, "each part of a message's content needs a \"type\" or a \"text\"");
    } else if (strstr(type, "image") || strstr(type, "audio") || strstr(type, "video") ||
               strstr(type, "file") || strstr(type, "document")) {
        refuse_media(call, type);
    } else {
        exchange_ignore(call, slice_of(type));
    }
}

slice content_flatten(exchange *call, const json *content) {
    if (!json_is_set(content) || json_is(content, JSON_STRING))
        return json_slice(content);
    if (!json_is(content, JSON_ARRAY)) {
        REJECT(call, "\"%s\" must be a string or an array of parts", content->key.data);
        return (slice){0};
    }
    buffer text = {0};
    JSON_EACH (item, content)
        content_append(call, &text, item);
    return exchange_keep(call, &text);
}

void request_add_message(generation *run, stoker_message message) {
    if (IS_ONE_OF(message.role, "function")) /* the name that "tool" once had */
        message.role = "tool";
    if (!IS_ONE_OF(message.role, "system", "developer", "user", "assistant", "tool"))
        REJECT(run->call,
               "a message's \"role\" must be system, developer, user, assistant or tool");
    else
        exchange_check_memory(run->call, ARRAY_PUSH(&run->messages, message));
}

stoker_message *request_last_assistant(generation *run) {
    stoker_message *last =
        run->messages.count ? &run->messages.items[run->messages.count - 1] : NULL;
    return last && IS_ONE_OF(last->role, "assistant") ? last : NULL;
}

void request_add_call(generation *run, const char *id, const char *name, const json *arguments) {
    exchange *call = run->call;
    stoker_tool_call made = {.id = id, .name = name ? name : "", .arguments = SLICE("{}")};
    if (json_is_set(arguments))
        made.arguments = json_is(arguments, JSON_STRING) ? arguments->string
                                                         : exchange_keep_json(call, arguments);
    stoker_message *message = request_last_assistant(run);
    if (!message)
        REJECT(call, "only the assistant's messages can hold tool calls");
    else if (ARRAY_PUSH(&run->calls, made))
        message->call_count++;
    else
        exchange_check_memory(call, false);
}

void request_continue_assistant(generation *run) {
    const stoker_message *last = request_last_assistant(run);
    run->request.continue_last = last && !last->call_count;
}

static void read_chat_message(generation *run, const json *item) {
    exchange *call = run->call;
    stoker_message message = {
        .role = field_string(call, item, "role"),
        .content = content_flatten(call, field(call, item, "content")),
        .call_id = field_string(call, item, "tool_call_id"),
        .name = field_string(call, item, json_get(item, "tool_name") ? "tool_name" : "name"),
    };
    static const char *const thoughts[] = {"reasoning_content", "reasoning", "thinking"};
    for (size_t i = 0; i < COUNT_OF(thoughts) && !message.reasoning.size; i++)
        message.reasoning = json_slice(json_get(item, thoughts[i]));
    content_refuse_images(call, item);
    request_add_message(run, message);
    const json *calls = field_of_type(call, item, "tool_calls", JSON_ARRAY);
    JSON_EACH (one, calls) {
        const json *function = field_required(call, one, "function", JSON_OBJECT);
        request_add_call(run, field_string(call, one, "id"), field_string(call, function, "name"),
                         json_get(function, "arguments"));
    }
}

/* ---- Tools ---- */

void tools_append(buffer *tools, const char *name, const json *description, const json *schema) {
    json_format(tools, "%r{'type':'function','function':{'name':%s,'description':%s,'parameters':",
                tools->size ? SLICE(",") : SLICE("["), name, json_string(description, ""));
    json_format(tools, schema ? "%j}}" : "{'type':'object','properties':{}}}}", schema);
}

void request_set_tools(generation *run, buffer *tools) {
    if (!tools->size && !tools->failed)
        return;
    buffer_append_char(tools, ']');
    run->request.tools = exchange_keep(run->call, tools).data;
}

void request_read_tool_choice(generation *run) {
    exchange *call = run->call;
    stoker_request *request = &run->request;
    const json *choice_field = field(call, call->body, "tool_choice");
    const char *mode = json_string(choice_field, field_string(call, choice_field, "type"));
    request->single_tool_call = !field_bool(call, call->body, "parallel_tool_calls", true) ||
                                field_bool(call, choice_field, "disable_parallel_tool_use", false);
    if (IS_ONE_OF(mode, "none")) {
        request->tool_choice = STOKER_TOOLS_NONE;
    } else if (IS_ONE_OF(mode, "required", "any")) {
        request->tool_choice = STOKER_TOOLS_REQUIRED;
    } else if (IS_ONE_OF(mode, "function", "custom", "tool")) {
        const json *function = json_get(choice_field, "function");
        request->tool_choice = STOKER_TOOLS_REQUIRED;
        request->required_tool = json_string(
            field_required(call, function ? function : choice_field, "name", JSON_STRING), NULL);
    } else if (choice_field && !IS_ONE_OF(mode, "auto")) {
        REJECT(call, "\"tool_choice\" must be auto, none, required or one named tool");
    }
}

void request_read_chat(generation *run) {
    exchange *call = run->call;
    const json *messages = field_required(call, call->body, "messages", JSON_ARRAY);
    JSON_EACH (item, messages)
        read_chat_message(run, item);
    const json *opens_turn = field_of_type(call, call->body, "add_generation_prompt", JSON_BOOL);
    if (field_bool(call, call->body, "continue_final_message", !json_bool(opens_turn, false)))
        request_continue_assistant(run);
    if (!json_bool(opens_turn, true) && !run->request.continue_last)
        exchange_ignore(call, SLICE("add_generation_prompt"));
    const json *tools = field_of_type(call, call->body, "tools", JSON_ARRAY);
    if (json_count(tools))
        run->request.tools = exchange_keep_json(call, tools).data;
    request_read_tool_choice(run);
    request_read_thinking(run);
}
