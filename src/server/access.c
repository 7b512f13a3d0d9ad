#include "server/access.h"

#include "base/socket.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

static bool is_listed(const char *const *list, const char *name) {
    for (; list && *list; list++)
        if (strcasecmp(*list, name) == 0 || strcmp(*list, "*") == 0)
            return true;
    return false;
}

bool access_has_keys(const server_options *options) {
    return options->api_keys && options->api_keys[0];
}

static bool is_own_host(exchange *call, const char *header, bool exposed) {
    const server_options *options = call->service->options;
    const bool bracketed = header[0] == '[';
    const char *name = arena_copy(&call->memory, header + bracketed,
                                  strcspn(header + bracketed, bracketed ? "]" : ":"));
    if (!name)
        return false;
    const address_kind kind = address_classify(name);
    if (kind == ADDRESS_LOOPBACK || strcasecmp(name, "localhost") == 0 ||
        strcasecmp(name, options->host) == 0 || is_listed(options->other_hosts, name))
        return true;
    /* Only a name can be rebound, and a page that does so still lacks the key. */
    return exposed && (kind == ADDRESS_OTHER || access_has_keys(options));
}

static bool is_same_origin(const credentials *given) {
    const char *authority = strstr(given->origin, "://");
    return authority && given->host && strcasecmp(authority + 3, given->host) == 0;
}

void access_check_site(exchange *call, const credentials *given, bool exposed) {
    if (given->host && !is_own_host(call, given->host, exposed))
        exchange_refuse(call, 403, "Host %.200s is not this server; --allow-host adds a name",
                        given->host);
    if (given->origin && !is_same_origin(given) &&
        !is_listed(call->service->options->origins, given->origin))
        exchange_refuse(call, 403, "pages from %.200s may not use this server; --cors allows them",
                        given->origin);
    /* A browser names no origin when a page embeds a URL. A link to the front page is fine. */
    if (!given->origin && given->fetch_site && strcmp(call->path, "/") != 0 &&
        strcmp(given->fetch_site, "none") != 0 && strcmp(given->fetch_site, "same-origin") != 0)
        exchange_refuse(call, 403, "other sites' pages may not use this server");
}

/* Digests are compared, so that the time tells neither a key's length nor its place. */
static void try_key(exchange *call, const char *offered) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    unsigned char known[SHA256_DIGEST_LENGTH];
    bool matched = false;
    if (!SHA256((const unsigned char *)offered, strlen(offered), digest))
        return;
    for (const char *const *key = call->service->options->api_keys; *key; key++)
        matched |= SHA256((const unsigned char *)*key, strlen(*key), known) &&
                   CRYPTO_memcmp(digest, known, sizeof digest) == 0;
    if (!matched)
        return;
    buffer scope = {0};
    buffer_append_hex(&scope, digest, sizeof digest);
    call->cache_scope = exchange_keep(call, &scope).data;
    call->authorized = true;
}

void access_check_key(exchange *call, const credentials *given) {
    static const char scheme[] = "Bearer ";
    if (!access_has_keys(call->service->options)) {
        call->authorized = true;
        return;
    }
    if (given->api_key)
        try_key(call, given->api_key);
    if (given->authorization && strncasecmp(given->authorization, scheme, strlen(scheme)) == 0)
        try_key(call, given->authorization + strlen(scheme));
}
