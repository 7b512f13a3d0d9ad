/* Who may use the server. A web page can make a browser call loopback, directly or by rebinding its
 * own name, so loopback alone is no protection. */
#pragma once

#include "server/exchange.h"

/* The request's headers; each is NULL if it is absent. */
typedef struct credentials {
    const char *host, *origin, *fetch_site, *authorization, *api_key;
} credentials;

/* Whether the options name any key. */
bool access_has_keys(const server_options *options);

/* Fails the exchange for a foreign Host or Origin. `exposed`: it listens beyond loopback. */
void access_check_site(exchange *call, const credentials *given, bool exposed);
/* Sets `authorized` and `cache_scope`. */
void access_check_key(exchange *call, const credentials *given);
