#include "format/hub/http.h"

#include "config.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum { CONNECT_SECONDS = 20, MAX_REDIRECTS = 8, RECEIVE_BYTES = 512 << 10, PARTIAL_CONTENT = 206 };

struct http_client {
    CURL *curl;
    char reason[CURL_ERROR_SIZE];
    /* The transfer in progress. */
    const http_request *request;
    uint64_t received;
    stoker_status status;
    stoker_error *error;
};

static size_t on_body(char *data, size_t unit, size_t count, void *user) {
    http_client *self = user;
    long code = 0;
    curl_easy_getinfo(self->curl, CURLINFO_RESPONSE_CODE, &code);
    const uint64_t at = (code == PARTIAL_CONTENT ? self->request->offset : 0) + self->received;
    self->received += unit * count;
    self->status = self->request->receive(self->request->user, at, data, unit * count, self->error);
    return self->status == STOKER_OK ? unit * count : 0;
}

static int on_progress(void *user, curl_off_t total, curl_off_t done, curl_off_t upload_total,
                       curl_off_t uploaded) {
    (void)total, (void)done, (void)upload_total, (void)uploaded;
    const http_request *request = ((http_client *)user)->request;
    return request->proceed && !request->proceed(request->user);
}

stoker_status http_client_create(const char *token, long stall_seconds, http_client **client,
                                 stoker_error *error) {
    http_client *self = calloc(1, sizeof *self);
    CURL *curl = self ? self->curl = curl_easy_init() : NULL;
    if (!curl || curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https") ||
        curl_easy_setopt(curl, CURLOPT_USERAGENT, "stoker/" STOKER_VERSION) ||
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token)) {
        http_client_free(self);
        return FAIL_MEMORY(error);
    }
    /* Given this way, libcurl withholds the token when a redirect leaves the origin. */
    if (token)
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, stall_seconds);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BYTES);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, self->reason);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, self);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, self);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    *client = self;
    return STOKER_OK;
}

void http_client_free(http_client *client) {
    if (client)
        curl_easy_cleanup(client->curl);
    free(client);
}

stoker_status http_get(http_client *client, const http_request *request, long *code,
                       stoker_error *error) {
    CURL *curl = client->curl;
    const bool secure = strncasecmp(request->url, "https:", 6) == 0;
    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", request->offset);
    *code = 0;
    if (curl_easy_setopt(curl, CURLOPT_URL, request->url) ||
        curl_easy_setopt(curl, CURLOPT_RANGE, request->offset ? range : NULL) ||
        curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR, secure ? "https" : "http,https"))
        return FAIL_MEMORY(error);
    client->request = request;
    client->received = 0;
    client->status = STOKER_OK;
    client->error = error;

    const CURLcode result = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, code);
    if (result == CURLE_OK || client->status != STOKER_OK)
        return client->status;
    if (result == CURLE_ABORTED_BY_CALLBACK)
        return FAIL(error, STOKER_CANCELLED, "the download was cancelled");
    if (result == CURLE_HTTP_RETURNED_ERROR)
        return FAIL(error, STOKER_IO, "the server answered with status %ld", *code);
    return FAIL(error, STOKER_IO, "%s",
                client->reason[0] ? client->reason : curl_easy_strerror(result));
}

const char *http_header(http_client *client, const char *name) {
    struct curl_header *header = NULL;
    const CURLHcode result = curl_easy_header(client->curl, name, 0, CURLH_HEADER, -1, &header);
    return result == CURLHE_OK ? header->value : NULL;
}
