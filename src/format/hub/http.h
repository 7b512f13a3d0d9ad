/* HTTP GET over one reused connection. */
#pragma once

#include "base/error.h"

typedef struct http_client http_client;

typedef struct http_request {
    const char *url;
    uint64_t offset; /* asks for the bytes from here on */
    /* Takes a successful reply's body. `at` is where `data` belongs, which starts at 0 again if the
     * server ignores the offset. */
    stoker_status (*receive)(void *user, uint64_t at, const void *data, size_t size,
                             stoker_error *error);
    /* Called often, also while nothing arrives. Returning false cancels. May be NULL. */
    bool (*proceed)(void *user);
    void *user;
} http_request;

/* `token` may be NULL. It goes only to the host, port and scheme of a request's own URL. */
stoker_status http_client_create(const char *token, long stall_seconds, http_client **client,
                                 stoker_error *error);
void http_client_free(http_client *client);

/* Follows redirects. `*code` is the reply's status, or 0 if there was none. */
stoker_status http_get(http_client *client, const http_request *request, long *code,
                       stoker_error *error);
/* Of the last reply, until the next request. NULL if absent. */
const char *http_header(http_client *client, const char *name);
