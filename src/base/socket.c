#include "base/socket.h"

#include "base/thread.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool bind_to(const struct addrinfo *address, listener *bound) {
    const int on = 1;
    struct sockaddr_storage local;
    socklen_t size = sizeof local;
    char host[NI_MAXHOST];
    char port[NI_MAXSERV];
    bound->socket = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (bound->socket < 0 || setsockopt(bound->socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ||
        setsockopt(bound->socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) ||
        bind(bound->socket, address->ai_addr, address->ai_addrlen) ||
        getsockname(bound->socket, (struct sockaddr *)&local, &size) ||
        getnameinfo((struct sockaddr *)&local, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return false;
    bound->port = (int)strtol(port, NULL, 10);
    bound->is_loopback = address_classify(host) == ADDRESS_LOOPBACK;
    return true;
}

stoker_status socket_bind(const char *host, int port, listener *bound, stoker_error *error) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *addresses = NULL;
    const int fault = getaddrinfo(host, service, &hints, &addresses);
    if (fault)
        return FAIL(error, STOKER_IO, "cannot listen on %s: %s", host, gai_strerror(fault));
    stoker_status status = STOKER_OK;
    if (!bind_to(addresses, bound)) {
        status =
            FAIL(error, STOKER_IO, "cannot listen on %s port %d: %s", host, port, strerror(errno));
        socket_close(bound->socket);
    }
    freeaddrinfo(addresses);
    return status;
}

stoker_status socket_listen(int socket, stoker_error *error) {
    if (listen(socket, SOMAXCONN))
        return FAIL(error, STOKER_IO, "cannot listen: %s", strerror(errno));
    return STOKER_OK;
}

void socket_close(int socket) {
    if (socket >= 0)
        close(socket);
}

bool socket_peer_has_closed(int socket) {
    struct pollfd watched = {.fd = socket, .events = POLLRDHUP};
    return poll(&watched, 1, 0) > 0;
}

void socket_discard_input(int socket, double seconds) {
    const double deadline = clock_seconds() + seconds;
    struct pollfd watched = {.fd = socket, .events = POLLIN};
    char discarded[1 << 16];
    while (seconds > 0 && poll(&watched, 1, (int)(seconds * 1000)) > 0 &&
           recv(socket, discarded, sizeof discarded, MSG_DONTWAIT) > 0)
        seconds = deadline - clock_seconds();
}

address_kind address_classify(const char *host) {
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, host, &v4) == 1)
        return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET ? ADDRESS_LOOPBACK : ADDRESS_OTHER;
    if (inet_pton(AF_INET6, host, &v6) == 1)
        return IN6_IS_ADDR_LOOPBACK(&v6) ? ADDRESS_LOOPBACK : ADDRESS_OTHER;
    return ADDRESS_NAME;
}
