/* libevent 2.1 answers a request over the size limit by itself, in HTML, with no callback, and
 * closes while the client is still sending, so the client sees only a broken pipe. This watches for
 * that answer, sends one in JSON ahead of it, and lets the client finish. */
#include "server/service.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

static void discard_input(evutil_socket_t socket, short what, void *events)
{
    char bytes[16384];
    if (what & EV_TIMEOUT || (what & EV_READ && recv(socket, bytes, sizeof bytes, 0) <= 0) ||
        event_base_once(events, socket, EV_READ, discard_input, events,
                        &(struct timeval){.tv_sec = 2}) != 0)
        close(socket);
}

static bool starts_with_refusal(struct evbuffer *output)
{
    static const char version[] = "HTTP/1.1", status[] = " 413 ";
    struct evbuffer_iovec first;
    return evbuffer_peek(output, -1, NULL, &first, 1) >= 1 &&
           first.iov_len >= strlen(version) + strlen(status) &&
           memcmp(first.iov_base, version, strlen(version) - 1) == 0 &&
           memcmp((char *)first.iov_base + strlen(version), status, strlen(status)) == 0;
}

static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change, void *context)
{
    if (change->orig_size > 0 || !starts_with_refusal(output))
        return;
    /* The path is not known here, so the body has the members of both families of API. */
    char body[256], answer[512];
    int n_body =
        snprintf(body, sizeof body,
                 "{\"type\":\"error\",\"error\":{\"type\":\"request_too_large\",\"message\":"
                 "\"the request is too large: the limit is %d MiB\","
                 "\"param\":null,\"code\":\"request_too_large\"}}",
                 SERVER_MAX_BODY_BYTES >> 20);
    int n_answer = snprintf(answer, sizeof answer,
                            "HTTP/1.1 413 Content Too Large\r\nContent-Type: application/json\r\n"
                            "Content-Length: %d\r\nConnection: close\r\n\r\n%s",
                            n_body, body);
    int socket = fcntl(bufferevent_getfd(context), F_DUPFD_CLOEXEC, 0);
    if (socket < 0)
        return;
    send(socket, answer, n_answer, 0);
    shutdown(socket, SHUT_WR); /* libevent's own write now fails, and it drops the connection */
    discard_input(socket, 0, bufferevent_get_base(context));
}

struct bufferevent *oversize_watch(struct event_base *events, void *unused)
{
    (void)unused;
    struct bufferevent *connection = bufferevent_socket_new(events, -1, 0);
    if (connection)
        evbuffer_add_cb(bufferevent_get_output(connection), on_output, connection);
    return connection;
}
