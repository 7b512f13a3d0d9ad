/* The HTTP server: OpenAI's, Anthropic's, Ollama's and llama-server's routes over libstoker. */
#pragma once

#include "base/arena.h"
#include "base/error.h"

#define SERVER_DEFAULT_HOST "127.0.0.1"
#define SERVER_DEFAULT_PORT "9931"

typedef struct server server;

/* Everything that it points to outlives the server. A list ends with a NULL, or is NULL. */
typedef struct server_options {
    const char *host;
    int port; /* 0 takes a free one */
    const char *const *api_keys;
    bool no_api_key;                /* serve other machines without one */
    const char *const *origins;     /* web pages that may call; "*" for all */
    const char *const *other_hosts; /* further names of this server */
    double ping_seconds;            /* the longest silence in a stream */

    const char *model_path, *model_name; /* loaded at the start; may be NULL */
    const char *models_folder;           /* loaded by name; may be NULL */
    int models_max;                      /* loaded at once; 0 for no limit */
    double sleep_seconds;       /* a model idle for this long is unloaded; never if not positive */
    stoker_model_options model; /* its observer takes the server's log too */

    /* What a request gets where it is silent. */
    stoker_request request;
    stoker_sampling (*sampling)(const void *user, const stoker_model *model);
    const void *user;
} server_options;

/* Returns once the first model has loaded. Requests that come sooner wait for it. */
stoker_status server_start(const server_options *options, server **started, stoker_error *error);
/* Turns /health to "ok", and logs the address. */
void server_announce(server *self);
/* Refuses new requests, gives the running ones `grace_seconds` to finish, and frees the server. */
void server_stop(server *self, double grace_seconds);

/* What clients call the model at `path`: its file's or folder's name, less shard and extension. */
const char *server_model_name(arena *owner, const char *path);
/* "http://host:port" as a client on this machine reaches it. */
const char *server_url(arena *owner, const char *host, int port);
