/* Connections, on libmicrohttpd. Each has a thread of its own, on which its handler may block. */
#include "server/access.h"
#include "server/generation.h"
#include "server/page.h"
#include "server/routes.h"

#include "base/socket.h"
#include "base/thread.h"

#include <fnmatch.h>
#include <microhttpd.h>
#include <stdlib.h>

enum {
    MAX_BODY_SIZE = 16 << 20,
    MAX_CONNECTIONS = 512,
    CONNECTION_MEMORY = 64 << 10, /* holds the headers */
    THREAD_STACK_SIZE = 8 << 20,  /* templates and schemas recurse */
    IDLE_SECONDS = 120,
    BODY_SECONDS = 120,
    LINGER_SECONDS = 2,
    STREAM_BLOCK_SIZE = 16 << 10,
};

struct server {
    service shared;
    int port;
    bool exposed; /* it listens beyond loopback */
    struct MHD_Daemon *daemon;
    mutex lock;
    condition changed;
    int active; /* requests */
};

typedef struct http_request {
    exchange call;
    struct MHD_Connection *connection;
    const route *route;
    buffer body;
    size_t received;
    double began;
    bool body_unread;
    size_t sent; /* of `call.out`, in a stream */
} http_request;

static const char *header(const http_request *request, const char *name) {
    return MHD_lookup_connection_value(request->connection, MHD_HEADER_KIND, name);
}

/* ---- Answers ---- */

static ssize_t read_stream(void *argument, uint64_t position, char *target, size_t room) {
    (void)position;
    http_request *request = argument;
    exchange *call = &request->call;
    if (request->sent == call->out.size) {
        buffer_truncate(&call->out, 0);
        request->sent = 0;
    }
    while (!call->out.size && !call->generation->done)
        generation_advance(call->generation);
    if (call->out.failed)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    if (!call->out.size)
        return MHD_CONTENT_READER_END_OF_STREAM;
    const size_t size = MIN(room, call->out.size - request->sent);
    memcpy(target, call->out.data + request->sent, size);
    request->sent += size;
    return (ssize_t)size;
}

static void add_header(struct MHD_Response *response, const char *name, const char *value) {
    if (value)
        MHD_add_response_header(response, name, value);
}

static void add_headers(const http_request *request, struct MHD_Response *response) {
    const exchange *call = &request->call;
    const unsigned status = exchange_status(call);
    add_header(response, "Content-Type", call->content_type);
    add_header(response, "Cache-Control", "no-store");
    add_header(response, "X-Content-Type-Options", "nosniff");
    add_header(response, "Content-Security-Policy", PAGE_POLICY);
    add_header(response, "X-Accel-Buffering", "no"); /* or nginx would hold a stream back */
    add_header(response, "Stoker-Ignored", call->ignored.data);
    add_header(response, "WWW-Authenticate", status == 401 ? "Bearer" : NULL);
    add_header(response, "Allow", status == 405 ? request->route->method : NULL);
    add_header(response, "Retry-After", status == 503 ? "1" : NULL);
    if (status == 403)
        return;
    add_header(response, "Access-Control-Allow-Origin", header(request, "Origin"));
    add_header(response, "Access-Control-Allow-Headers",
               header(request, "Access-Control-Request-Headers"));
}

static void write_refusal(exchange *call) {
    /* A generation that ran has had its line, and routers ask for the health all the time. */
    if (!(call->generation && call->generation->done) && !strstr(call->path, "/health")) {
        call->service->refusals++;
        report(&call->service->options->model.observer, STOKER_LOG_WARNING, "%.200s: %u %s",
               call->path, exchange_status(call), call->error.message);
    }
    buffer_free(&call->out);
    call->content_type = "application/json";
    exchange_write_error(call);
}

static enum MHD_Result answer(http_request *request) {
    exchange *call = &request->call;
    const bool streams = !exchange_failed(call) && call->generation && call->generation->stream;
    if (exchange_failed(call))
        write_refusal(call);
    struct MHD_Response *response =
        streams ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_SIZE,
                                                    read_stream, request, NULL)
                : MHD_create_response_from_buffer(call->out.size, call->out.data,
                                                  MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    add_headers(request, response);
    const enum MHD_Result result =
        MHD_queue_response(request->connection, exchange_status(call), response);
    MHD_destroy_response(response);
    return result;
}

/* ---- Requests ---- */

static void find_route(http_request *request) {
    exchange *call = &request->call;
    for (const route *row = routes; row->path; row++)
        if (fnmatch(row->path, call->path, 0) == 0)
            request->route = row;
    if (request->route)
        call->protocol = request->route->protocol;
    else if (slice_starts_with(slice_of(call->path), SLICE("/api/")))
        call->protocol = PROTOCOL_OLLAMA;
    else if (header(request, "anthropic-version"))
        call->protocol = PROTOCOL_ANTHROPIC;
}

static void check_body_size(exchange *call, uint64_t size) {
    if (size > MAX_BODY_SIZE)
        exchange_refuse(call, 413, "the request's body is larger than the limit of %d MiB",
                        MAX_BODY_SIZE >> 20);
}

/* Decides all that the headers can tell. */
static void admit(const server *self, http_request *request, const char *method) {
    exchange *call = &request->call;
    const credentials given = {
        .host = header(request, "Host"),
        .origin = header(request, "Origin"),
        .fetch_site = header(request, "Sec-Fetch-Site"),
        .authorization = header(request, "Authorization"),
        .api_key = header(request, "X-Api-Key"),
    };
    find_route(request);
    access_check_site(call, &given, self->exposed);
    if (strcmp(method, "OPTIONS") == 0) {
        request->route = NULL; /* a browser's preflight, which the headers alone answer */
        return;
    }
    access_check_key(call, &given);
    if (!call->authorized && !(request->route && request->route->is_public))
        exchange_refuse(call, 401, "the API key is missing or wrong");
    else if (!request->route)
        exchange_refuse(call, 404, "there is no such route");
    else if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, request->route->method) != 0)
        exchange_refuse(call, 405, "this route takes only %s", request->route->method);
    if (self->shared.phase >= SERVICE_DRAINING)
        exchange_refuse(call, 503, "the server is shutting down");
    const char *length = header(request, "Content-Length");
    check_body_size(call, length ? strtoull(length, NULL, 10) : 0);
    const char *encoding = header(request, "Content-Encoding");
    if (encoding && strcmp(encoding, "identity") != 0)
        exchange_refuse(call, 415, "the request's body must not be compressed");
}

static enum MHD_Result add_query(void *argument, enum MHD_ValueKind kind, const char *key,
                                 const char *value) {
    (void)kind;
    exchange *call = argument;
    json_set(&call->memory, &call->query, key, json_of_string(value));
    return MHD_YES;
}

static bool takes_body(const http_request *request) {
    return request->route && strcmp(request->route->method, "POST") == 0;
}

static void handle(http_request *request) {
    exchange *call = &request->call;
    exchange_check_memory(call, !request->body.failed);
    if (!request->route || exchange_failed(call))
        return;
    if (takes_body(request)) {
        stoker_error error;
        exchange_check(call,
                       json_parse(&call->memory, buffer_slice(&request->body), &call->body, &error),
                       &error);
        if (!json_is(call->body, JSON_OBJECT))
            REJECT(call, "the request's body must be a JSON object");
    } else {
        MHD_get_connection_values(request->connection, MHD_GET_ARGUMENT_KIND, add_query, call);
    }
    buffer_free(&request->body);
    /* The connection is not idle while its handler works. */
    MHD_set_connection_option(request->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    if (!exchange_failed(call))
        request->route->handle(call);
    MHD_set_connection_option(request->connection, MHD_CONNECTION_OPTION_TIMEOUT,
                              (unsigned)IDLE_SECONDS);
}

static void count_active(server *self, int change) {
    mutex_lock(&self->lock);
    self->active += change;
    condition_wake_all(&self->changed);
    mutex_unlock(&self->lock);
}

static http_request *begin_request(server *self, struct MHD_Connection *connection,
                                   const char *path) {
    http_request *request = calloc(1, sizeof *request);
    if (!request)
        return NULL;
    count_active(self, 1);
    request->connection = connection;
    request->began = clock_seconds();
    request->call = (exchange){
        .service = &self->shared,
        .socket =
            MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        .path = path,
        .query = {.type = JSON_OBJECT},
        .content_type = "application/json",
    };
    return request;
}

/* No answer can be queued in the middle of a body, so false cuts off one that does not end. */
static bool receive(http_request *request, slice piece) {
    exchange *call = &request->call;
    request->received += piece.size;
    check_body_size(call, request->received);
    /* The routes that need no key take no body, so only a caller with one can fill memory. */
    if (takes_body(request) && !exchange_failed(call))
        buffer_append_slice(&request->body, piece);
    if (request->received <= 16 * (size_t)MAX_BODY_SIZE &&
        clock_seconds() - request->began <= BODY_SECONDS)
        return true;
    call->service->refusals++;
    report(&call->service->options->model.observer, STOKER_LOG_WARNING,
           "%.200s: closed, since its body had not ended after %zu bytes and %.0f s", call->path,
           request->received, clock_seconds() - request->began);
    return false;
}

/* Called for the headers, for each piece of the body, and at its end. */
static enum MHD_Result on_request(void *argument, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *upload, size_t *upload_size, void **state) {
    (void)version;
    http_request *request = *state;
    if (!request) {
        *state = request = begin_request(argument, connection, path);
        if (!request)
            return MHD_NO;
        admit(argument, request, method);
        request->body_unread = exchange_failed(&request->call) && strcmp(method, "GET") != 0;
        return request->body_unread ? answer(request) : MHD_YES;
    }
    if (*upload_size) {
        const slice piece = {upload, *upload_size};
        *upload_size = 0;
        return receive(request, piece) ? MHD_YES : MHD_NO;
    }
    handle(request);
    return answer(request);
}

static void on_completed(void *argument, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode how) {
    (void)connection;
    http_request *request = *state;
    if (!request)
        return;
    *state = NULL;
    generation_free(request->call.generation);
    exchange_clear(&request->call);
    buffer_free(&request->body);
    count_active(argument, -1);
    if (request->body_unread && how == MHD_REQUEST_TERMINATED_COMPLETED_OK)
        socket_discard_input(request->call.socket, LINGER_SECONDS);
    free(request);
}

/* ---- Starting and stopping ---- */

const char *server_url(arena *owner, const char *host, int port) {
    if (strcmp(host, "0.0.0.0") == 0)
        host = "127.0.0.1";
    else if (strcmp(host, "::") == 0)
        host = "::1";
    return arena_printf(owner, strchr(host, ':') ? "http://[%s]:%d" : "http://%s:%d", host, port);
}

static stoker_status start_daemon(server *self, stoker_error *error) {
    const server_options *options = self->shared.options;
    listener bound;
    TRY(socket_bind(options->host, options->port, &bound, error));
    self->port = bound.port;
    self->exposed = !bound.is_loopback;
    const stoker_status status =
        self->exposed && !access_has_keys(options) && !options->no_api_key
            ? FAIL(error, STOKER_INVALID,
                   "other machines can reach %s: give --api-key, or --no-api-key to let them in",
                   options->host)
            : socket_listen(bound.socket, error);
    if (status != STOKER_OK) {
        socket_close(bound.socket);
        return status;
    }
    // clang-format off
    self->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC,
        0, NULL, NULL, on_request, self,
        MHD_OPTION_LISTEN_SOCKET, bound.socket,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, self,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)MAX_CONNECTIONS,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_MEMORY,
        MHD_OPTION_THREAD_STACK_SIZE, (size_t)THREAD_STACK_SIZE,
        MHD_OPTION_END);
    // clang-format on
    return self->daemon ? STOKER_OK : FAIL(error, STOKER_IO, "cannot start the HTTP server");
}

static stoker_status load_first_model(const service *shared, stoker_error *error) {
    if (!shared->options->model_path)
        return STOKER_OK;
    catalog_entry *entry = catalog_find(shared->models, shared->options->model_name);
    stoker_model *model = NULL;
    TRY(catalog_acquire(shared->models, entry, NULL, NULL, &model, error));
    catalog_release(shared->models, entry, true);
    return STOKER_OK;
}

stoker_status server_start(const server_options *options, server **started, stoker_error *error) {
    server *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->shared.options = options;
    mutex_init(&self->lock);
    mutex_init(&self->shared.recent.lock);
    condition_init(&self->changed);
    stoker_status status = catalog_create(options, &self->shared.models, error);
    if (status == STOKER_OK)
        status = start_daemon(self, error);
    if (status == STOKER_OK)
        status = load_first_model(&self->shared, error);
    if (status != STOKER_OK) {
        server_stop(self, 0);
        return status;
    }
    *started = self;
    return STOKER_OK;
}

void server_announce(server *self) {
    const server_options *options = self->shared.options;
    self->shared.phase = SERVICE_READY;
    arena scratch = {0};
    report(&options->model.observer, STOKER_LOG_INFO, "listening on %.*s%s",
           SLICE_ARGS(slice_of(server_url(&scratch, options->host, self->port))),
           self->exposed ? ", and open to other machines" : "");
    arena_free(&scratch);
}

static void enter_phase(server *self, service_phase phase, double longest_wait) {
    const double deadline = clock_seconds() + longest_wait;
    self->shared.phase = phase;
    mutex_lock(&self->lock);
    if (self->active && phase == SERVICE_DRAINING && longest_wait > 0)
        report(&self->shared.options->model.observer, STOKER_LOG_INFO,
               "stopping once the requests in progress (%d) have finished", self->active);
    while (self->active && condition_wait_until(&self->changed, &self->lock, deadline))
        ;
    mutex_unlock(&self->lock);
}

void server_stop(server *self, double grace_seconds) {
    enter_phase(self, SERVICE_DRAINING, grace_seconds);
    enter_phase(self, SERVICE_STOPPING, LINGER_SECONDS);
    if (self->daemon)
        MHD_stop_daemon(self->daemon);
    catalog_free(self->shared.models);
    condition_destroy(&self->changed);
    mutex_destroy(&self->shared.recent.lock);
    mutex_destroy(&self->lock);
    free(self);
}
