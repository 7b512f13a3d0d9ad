/* What an HTTP library leaves to its user: the listening socket, and watching a peer. */
#pragma once

#include "base/error.h"

typedef struct listener {
    int socket, port;
    bool is_loopback;
} listener;

/* Binds to the first address of `host`, without listening yet. Port 0 takes a free one. */
stoker_status socket_bind(const char *host, int port, listener *bound, stoker_error *error);
stoker_status socket_listen(int socket, stoker_error *error);
void socket_close(int socket);

bool socket_peer_has_closed(int socket);
/* Reads until the peer closes or the time is up. Closing with unread input resets the connection,
 * and a peer that is still sending would never see the answer. */
void socket_discard_input(int socket, double seconds);

typedef enum address_kind { ADDRESS_NAME, ADDRESS_LOOPBACK, ADDRESS_OTHER } address_kind;

/* Tells numeric IPv4 and IPv6 addresses from names, without looking anything up. */
address_kind address_classify(const char *host);
