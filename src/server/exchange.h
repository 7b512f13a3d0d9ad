/* One request and its answer, apart from HTTP. It belongs to its connection's thread.
 *
 * Its first error sticks, and becomes the answer. A handler therefore reads every field in turn and
 * checks once, before it acts. */
#pragma once

#include "base/json.h"
#include "server/catalog.h"
#include "server/recent.h"

#include <stdatomic.h>

typedef enum protocol {
    PROTOCOL_OPENAI,
    PROTOCOL_ANTHROPIC,
    PROTOCOL_OLLAMA,
    PROTOCOL_LLAMA,
} protocol;

/* The ways in which a reply ends, beyond those of stoker_finish. */
enum { OUTCOME_CANCELLED = STOKER_FINISH_CONTEXT + 1, OUTCOME_ERROR, OUTCOME_COUNT };
extern const char *const outcome_names[OUTCOME_COUNT];

typedef enum service_phase {
    SERVICE_STARTING,
    SERVICE_READY,
    SERVICE_DRAINING, /* no new requests */
    SERVICE_STOPPING, /* running ones end with an error */
} service_phase;

/* What all exchanges share. */
typedef struct service {
    const server_options *options;
    catalog *models;
    _Atomic service_phase phase;
    _Atomic int64_t outcomes[OUTCOME_COUNT];
    _Atomic int64_t refusals;
    recent_replies recent;
} service;

typedef struct exchange {
    service *service;
    arena memory;
    int socket;
    protocol protocol;
    const char *path;
    json query;              /* an object of strings */
    const json *body;        /* an object, or NULL for a GET */
    const char *cache_scope; /* stands for the API key */
    bool authorized;

    /* Settings that no handler reads are reported: see exchange_report_unread. */
    const json *inner_settings;
    ARRAY(const json *) read;
    buffer ignored;

    catalog_entry *entry;
    stoker_model *model;
    const char *model_name;
    enum { HOLDS_NOTHING, HOLDS_LOOK, HOLDS_USE, HOLDS_TEXT } hold;

    stoker_error error;
    unsigned status; /* of HTTP; 0 to go by the error */
    const char *content_type;
    buffer out;
    struct generation *generation;
} exchange;

/* Free its generation first. */
void exchange_clear(exchange *call);

/* ---- Failing ---- */

void exchange_refuse(exchange *call, unsigned status, const char *format, ...) PRINTF_LIKE(3, 4);
#define REJECT(call, ...) exchange_refuse(call, 400, __VA_ARGS__)
/* Keeps `error` unless `status` is STOKER_OK or an earlier error stands. */
void exchange_check(exchange *call, stoker_status status, const stoker_error *error);
/* Call with false when an allocation has failed. */
void exchange_check_memory(exchange *call, bool allocated);
bool exchange_failed(exchange *call);
/* Fails the exchange if the client has left or the server is stopping. */
bool exchange_is_abandoned(exchange *call);

unsigned exchange_status(const exchange *call);
/* Appends the error in its protocol's shape. */
void exchange_write_error(exchange *call);

/* ---- The model that the request names ---- */

/* These return false once the exchange has failed. */
bool exchange_find_model(exchange *call);
/* Without `weights`, a model that is not loaded stays so, and only its text parts are read. */
bool exchange_open_model(exchange *call, bool weights);
/* `known` is 0 before a model's first load; then this is the most that its context will be. */
int expected_context(const exchange *call, int known, int trained);

/* ---- Fields: null counts as absent, and a wrong type or range is an error ---- */

const json *field(exchange *call, const json *object, const char *key);
const json *field_of_type(exchange *call, const json *object, const char *key, json_type type);
const char *field_string(exchange *call, const json *object, const char *key);
slice field_text(exchange *call, const json *object, const char *key);
bool field_bool(exchange *call, const json *object, const char *key, bool fallback);
double field_number(exchange *call, const json *object, const char *key, double min, double max,
                    double fallback);
int field_int(exchange *call, const json *object, const char *key, int min, int max, int fallback);
/* The same as field_of_type, but absence is an error too. */
const json *field_required(exchange *call, const json *object, const char *key, json_type type);

/* Notes, for the log and a header of the answer, that something had no effect. */
void exchange_ignore(exchange *call, slice what);
/* Does so for each member of `body` and `inner_settings` that was never read. */
void exchange_report_unread(exchange *call);

/* ---- Memory that lives as long as the exchange ---- */

/* Moves the bytes there, and frees the buffer. */
slice exchange_keep(exchange *call, buffer *bytes);
/* Compact JSON text; absent for NULL. */
slice exchange_keep_json(exchange *call, const json *value);
