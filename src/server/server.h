/* The HTTP server. Three kinds of thread share the work, so that sockets never wait on the model:
 * one runs libevent and does all reading and writing, two turn bodies into prompts, and the one
 * that calls server_run() runs the scheduler and the reply parsers.
 *
 * The process must ignore SIGPIPE. */
#ifndef RORQUAL_SERVER_SERVER_H
#define RORQUAL_SERVER_SERVER_H

#include "chat/format.h"
#include "engine/scheduler.h"

enum { SERVER_MAX_BODY_BYTES = 32 << 20, SERVER_MAX_HEADER_BYTES = 64 << 10 };

/* For what a request leaves unsaid. */
typedef struct {
    bool no_thinking;
    chat_effort effort;
    bool usual_effort; /* the chat format's takes its place */
    float temperature;
    int max_tokens, thinking_budget; /* 0 chooses */
    bool allow_loops, unmasked_calls;
} reply_defaults;

typedef struct {
    int socket;
    int port;
    bool is_loopback;
} server_socket;

/* Stands in for scheduler_submit(), and may wrap the request's hooks. */
typedef bool server_submit(void *context, const chat_template *chat, scheduler *s,
                           const generation_request *request, request_id *id, error *err);

/* Strings must outlive the server. Zero chooses, or turns off. */
typedef struct {
    const char *api_key;
    const char *cors_origins;  /* with commas between, or "*" */
    const char *allowed_hosts; /* names beside loopback's own, with commas between */
    reply_defaults defaults;
    scheduler_options scheduling; /* a 64th of its disk space goes to the replay map */
    int heartbeat_ms;
    bool trace;                                   /* log prompts and replies too */
    void (*log)(void *context, const char *line); /* on the network thread */
    void *log_context;
    server_submit *submit;
    void *submit_context;
} server_options;

typedef struct server server;

/* Apart from server_open(), so that a port in use shows before the model is loaded. Port 0 takes
 * any that is free. */
bool server_listen(const char *host, int port, server_socket *out, error *err);

/* Takes over the socket, on failure too. Borrows the engine and the template. */
bool server_open(server_socket socket, engine *e, const chat_template *chat,
                 const server_options *options, server **out, error *err);
void server_close(server *s); /* takes NULL */

/* Serves until server_stop() (true) or until the device fails (false). Open requests then get an
 * error. A server runs once. */
bool server_run(server *s, error *err);

/* Any thread, or a signal handler. */
void server_stop(server *s);

#endif
