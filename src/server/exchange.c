#include "server/exchange.h"

#include "base/socket.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_IGNORED_NAME = 48, MAX_IGNORED_SIZE = 400 };

const char *const outcome_names[OUTCOME_COUNT] = {
    [STOKER_FINISH_END] = "end",
    [STOKER_FINISH_STOP] = "stop_string",
    [STOKER_FINISH_TOOL_CALLS] = "tool_calls",
    [STOKER_FINISH_MAX_TOKENS] = "max_tokens",
    [STOKER_FINISH_CONTEXT] = "context_full",
    [OUTCOME_CANCELLED] = "cancelled",
    [OUTCOME_ERROR] = "error",
};

void exchange_clear(exchange *call) {
    if (call->hold == HOLDS_TEXT)
        catalog_release_text(call->service->models, call->entry);
    else if (call->hold != HOLDS_NOTHING)
        catalog_release(call->service->models, call->entry, call->hold == HOLDS_USE);
    free((void *)call->read.items);
    buffer_free(&call->ignored);
    buffer_free(&call->out);
    arena_free(&call->memory);
}

/* ---- Failing ---- */

void exchange_refuse(exchange *call, unsigned status, const char *format, ...) {
    if (exchange_failed(call))
        return;
    char message[sizeof call->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(&call->error, STOKER_INVALID, "%s", message);
    call->status = status;
}

void exchange_check(exchange *call, stoker_status status, const stoker_error *error) {
    if (status != STOKER_OK && call->error.status == STOKER_OK)
        error_set(&call->error, status, "%s", error->message);
}

void exchange_check_memory(exchange *call, bool allocated) {
    if (!allocated && call->error.status == STOKER_OK)
        error_set(&call->error, STOKER_NO_MEMORY, "out of memory");
}

bool exchange_failed(exchange *call) {
    exchange_check_memory(call, !call->memory.failed && !call->out.failed);
    return call->error.status != STOKER_OK;
}

bool exchange_is_abandoned(exchange *call) {
    if (call->service->phase == SERVICE_STOPPING)
        exchange_refuse(call, 503, "the server is shutting down");
    else if (!exchange_failed(call) && socket_peer_has_closed(call->socket))
        error_set(&call->error, STOKER_CANCELLED, "the client closed the connection");
    return exchange_failed(call);
}

unsigned exchange_status(const exchange *call) {
    if (call->status)
        return call->status;
    switch (call->error.status) {
    case STOKER_OK:
        return 200;
    case STOKER_INVALID:
    case STOKER_UNSUPPORTED:
    case STOKER_OVERFLOW:
        return 400;
    case STOKER_BUSY:
    case STOKER_CANCELLED:
        return 503;
    default:
        return 500;
    }
}

static const char *error_type(const exchange *call) {
    const bool anthropic = call->protocol == PROTOCOL_ANTHROPIC;
    if (call->error.status == STOKER_OVERFLOW && !anthropic)
        return "exceed_context_size_error";
    switch (exchange_status(call)) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 404:
        return "not_found_error";
    case 413:
        return anthropic ? "request_too_large" : "invalid_request_error";
    case 500:
        return anthropic ? "api_error" : "server_error";
    case 503:
        return anthropic ? "overloaded_error" : "unavailable_error";
    default:
        return "invalid_request_error";
    }
}

void exchange_write_error(exchange *call) {
    const bool overflow = call->error.status == STOKER_OVERFLOW;
    stoker_error error = call->error;
    switch (call->protocol) {
    case PROTOCOL_OPENAI:
        json_format(&call->out, "{'error':{'message':%s,'type':%s,'param':null,'code':%s}}",
                    error.message, error_type(call), overflow ? "context_length_exceeded" : NULL);
        break;
    case PROTOCOL_ANTHROPIC:
        if (overflow) /* the words on which that protocol's clients compact */
            error_prefix(&error, "prompt is too long");
        json_format(&call->out, "{'type':'error','error':{'type':%s,'message':%s}}",
                    error_type(call), error.message);
        break;
    case PROTOCOL_OLLAMA:
        json_format(&call->out, "{'error':%s}", error.message);
        break;
    case PROTOCOL_LLAMA:
        json_format(&call->out, "{'error':{'code':%d,'message':%s,'type':%s}}",
                    (int)exchange_status(call), error.message, error_type(call));
        break;
    }
}

/* ---- The model ---- */

bool exchange_find_model(exchange *call) {
    const char *name = field_string(call, call->body ? call->body : &call->query, "model");
    if (exchange_failed(call))
        return false;
    call->entry = catalog_find(call->service->models, name);
    if (call->entry)
        call->model_name = catalog_summarize(call->service->models, call->entry).name;
    else if (name && *name)
        exchange_refuse(call, 404, "model \"%.200s\" not found; /v1/models lists them", name);
    else
        REJECT(call, "\"model\" is required; /v1/models lists them");
    return call->entry != NULL;
}

static bool gives_up(void *call) {
    return exchange_is_abandoned(call);
}

bool exchange_open_model(exchange *call, bool weights) {
    if (!exchange_find_model(call))
        return false;
    catalog *models = call->service->models;
    stoker_error error;
    stoker_status status = STOKER_OK;
    if (weights) {
        status = catalog_acquire(models, call->entry, gives_up, call, &call->model, &error);
        call->hold = HOLDS_USE;
    } else if ((call->model = catalog_acquire_loaded(models, call->entry))) {
        call->hold = HOLDS_LOOK;
    } else {
        status = catalog_acquire_text(models, call->entry, &call->model, &error);
        call->hold = HOLDS_TEXT;
    }
    if (status != STOKER_OK)
        call->hold = HOLDS_NOTHING;
    exchange_check(call, status, &error);
    return !exchange_failed(call);
}

int expected_context(const exchange *call, int known, int trained) {
    const int asked = call->service->options->model.context;
    return known ? known : asked ? asked : trained;
}

/* ---- Fields ---- */

const json *field(exchange *call, const json *object, const char *key) {
    const json *value = json_get(object, key);
    if (value && (object == call->body || object == call->inner_settings))
        exchange_check_memory(call, ARRAY_PUSH(&call->read, value));
    return json_is_set(value) ? value : NULL;
}

const json *field_of_type(exchange *call, const json *object, const char *key, json_type type) {
    static const char *const type_names[] = {
        [JSON_BOOL] = "true or false",
        [JSON_STRING] = "a string",
        [JSON_ARRAY] = "an array",
        [JSON_OBJECT] = "an object",
    };
    const json *value = field(call, object, key);
    if (!value || value->type == type)
        return value;
    REJECT(call, "\"%s\" must be %s", key, type_names[type]);
    return NULL;
}

const json *field_required(exchange *call, const json *object, const char *key, json_type type) {
    const json *value = field_of_type(call, object, key, type);
    if (!value)
        REJECT(call, "\"%s\" is required", key);
    return value;
}

slice field_text(exchange *call, const json *object, const char *key) {
    return json_slice(field_of_type(call, object, key, JSON_STRING));
}

const char *field_string(exchange *call, const json *object, const char *key) {
    const slice text = field_text(call, object, key);
    if (text.data && strlen(text.data) < text.size)
        REJECT(call, "\"%s\" must not contain a NUL character", key);
    return text.data;
}

bool field_bool(exchange *call, const json *object, const char *key, bool fallback) {
    return json_bool(field_of_type(call, object, key, JSON_BOOL), fallback);
}

double field_number(exchange *call, const json *object, const char *key, double min, double max,
                    double fallback) {
    const json *value = field(call, object, key);
    const double number = json_number(value, NAN);
    if (number >= min && number <= max)
        return number;
    if (value)
        REJECT(call, "\"%s\" must be a number from %.10g to %.10g", key, min, max);
    return fallback;
}

int field_int(exchange *call, const json *object, const char *key, int min, int max, int fallback) {
    const json *value = field(call, object, key);
    const double number = json_number(value, NAN);
    /* Clients spell "no limit" with numbers of any size. */
    const bool unbounded = max == INT32_MAX;
    if (number == trunc(number) && number >= min && (number <= max || unbounded))
        return (int)MIN(number, max);
    if (value && unbounded)
        REJECT(call, "\"%s\" must be a whole number of at least %d", key, min);
    else if (value)
        REJECT(call, "\"%s\" must be a whole number from %d to %d", key, min, max);
    return fallback;
}

static bool has_item(const char *list, const char *name) {
    for (const char *at = list; (at = strstr(at, name)); at++)
        if ((at == list || at[-1] == ' ') && strchr(",", at[strlen(name)]))
            return true;
    return false;
}

void exchange_ignore(exchange *call, slice what) {
    char name[MAX_IGNORED_NAME + 1] = "_";
    /* It goes into a header. */
    for (size_t i = 0; i < MIN(what.size, MAX_IGNORED_NAME); i++)
        name[i] = isalnum((unsigned char)what.data[i]) ? what.data[i] : '_';
    const slice listed = buffer_slice(&call->ignored);
    const char *item = listed.size < MAX_IGNORED_SIZE ? name : "...";
    if (!has_item(listed.data, item))
        buffer_printf(&call->ignored, "%s%s", listed.size ? ", " : "", item);
}

static bool needs_report(const exchange *call, const json *member) {
    /* Bookkeeping of hosted services, which changes no answer. */
    static const char *const harmless[] = {
        "cache_control",
        "client_metadata",
        "id_slot",
        "include",
        "metadata",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    };
    for (size_t i = 0; i < call->read.count; i++)
        if (call->read.items[i] == member)
            return false;
    for (size_t i = 0; i < COUNT_OF(harmless); i++)
        if (slice_is(member->key, harmless[i]))
            return false;
    return json_is_set(member);
}

void exchange_report_unread(exchange *call) {
    const json *objects[] = {call->body, call->inner_settings};
    for (size_t i = 0; i < COUNT_OF(objects); i++)
        JSON_EACH (member, objects[i])
            if (needs_report(call, member))
                exchange_ignore(call, member->key);
}

/* ---- Memory ---- */

slice exchange_keep(exchange *call, buffer *bytes) {
    exchange_check_memory(call, !bytes->failed);
    const char *copy = arena_copy(&call->memory, bytes->data, bytes->size);
    const slice kept = {copy, copy ? bytes->size : 0};
    buffer_free(bytes);
    return kept;
}

slice exchange_keep_json(exchange *call, const json *value) {
    if (!value)
        return (slice){0};
    buffer text = {0};
    json_write(&text, value, NULL);
    return exchange_keep(call, &text);
}
