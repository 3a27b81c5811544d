#include "server/server.h"

#include <errno.h>
#include <event2/util.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

static bool bind_to(const struct addrinfo *address, server_socket *out)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } bound = {.v6 = {0}};
    socklen_t size = sizeof bound;
    int on = 1, s = socket(address->ai_family, SOCK_STREAM, 0);
    if (s < 0)
        return false;
    /* Connections inherit this. Without it a token would wait for the last one's acknowledgement.
     */
    setsockopt(s, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (evutil_make_listen_socket_reuseable(s) != 0 || evutil_make_socket_nonblocking(s) != 0 ||
        evutil_make_socket_closeonexec(s) != 0 ||
        bind(s, address->ai_addr, address->ai_addrlen) != 0 || listen(s, SOMAXCONN) != 0 ||
        getsockname(s, &bound.any, &size) != 0) {
        int cause = errno;
        close(s);
        errno = cause;
        return false;
    }
    bool is_v4 = address->ai_family == AF_INET;
    *out = (server_socket){
        .socket = s,
        .port = ntohs(is_v4 ? bound.v4.sin_port : bound.v6.sin6_port),
        .is_loopback = is_v4 ? ntohl(bound.v4.sin_addr.s_addr) >> 24 == 127
                             : IN6_IS_ADDR_LOOPBACK(&bound.v6.sin6_addr),
    };
    return true;
}

bool server_listen(const char *host, int port, server_socket *out, error *err)
{
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *addresses;
    int fault = getaddrinfo(host, service, &hints, &addresses);
    if (fault || !addresses)
        return error_set(err, ERR_INPUT, "cannot listen on %s: %s", host, gai_strerror(fault));
    const struct addrinfo *chosen = addresses; /* IPv4 if the name has both: all clients try it */
    while (chosen && chosen->ai_family != AF_INET)
        chosen = chosen->ai_next;
    bool ok = bind_to(chosen ? chosen : addresses, out) ||
              error_set(err, ERR_IO, "cannot listen on %s port %d: %s; see --host and --port", host,
                        port, strerror(errno));
    freeaddrinfo(addresses);
    return ok;
}
