/* One request, from its body to its last byte. The network thread owns a job and alone frees it,
 * when no other thread has it: a worker has it while it is being prepared, and the scheduler while
 * it runs. A client that leaves only cancels. */
#include "server/service.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

/* Clients wait five minutes for headers. An unstreamed reply that takes this many heartbeats gets
 * its headers early, and then line feeds, which JSON allows. */
enum { PATIENCE_HEARTBEATS = 480 };

typedef enum { JOB_PREPARING, JOB_PREPARED, JOB_REFUSED, JOB_RUNNING, JOB_FINISHED } job_stage;

struct job {
    server *server;
    bool only_count;
    struct evbuffer *body;
    api_request request;
    error err;

    TAILQ_ENTRY(job) in_server;
    struct evhttp_request *http; /* NULL once the client has left */
    struct event *hang_up_event;
    request_id id;
    bool has_sent_headers;
    int n_quiet_heartbeats;

    /* Under the server's lock, as is the parser's reply. */
    TAILQ_ENTRY(job) in_queue;
    job_stage stage;
    bool has_news;
    response response;
};

/* With the lock held. The job may be freed from here on. */
static void hand_back(job *j, job_stage stage)
{
    server *s = j->server;
    j->stage = stage;
    j->has_news = true;
    pthread_mutex_unlock(&s->lock);
    server_wake(s);
}

static bool prepare(job *j)
{
    size_t size = evbuffer_get_length(j->body);
    const char *body = size ? (const char *)evbuffer_pullup(j->body, -1) : "";
    bool ok = body ? request_prepare(&j->request, &j->server->model, j->response.dialect->read,
                                     (span){body, size}, j->only_count, &j->err)
                   : error_no_memory(&j->err);
    evbuffer_drain(j->body, size);
    return ok;
}

void *jobs_prepare(void *server_pointer)
{
    server *s = server_pointer;
    for (;;) {
        pthread_mutex_lock(&s->lock);
        while (TAILQ_EMPTY(&s->unprepared) && !s->workers_must_end)
            pthread_cond_wait(&s->has_work, &s->lock);
        job *j = TAILQ_FIRST(&s->unprepared);
        if (j)
            TAILQ_REMOVE(&s->unprepared, j, in_queue);
        bool skips = s->workers_must_end;
        pthread_mutex_unlock(&s->lock);
        if (!j)
            return NULL;
        bool ok = skips || prepare(j);
        pthread_mutex_lock(&s->lock);
        hand_back(j, ok ? JOB_PREPARED : JOB_REFUSED);
    }
}

static bool on_prefill(void *context, int n_done, int n_cached, int n_total)
{
    job *j = context;
    if (j->request.stream && j->request.stream_progress) {
        pthread_mutex_lock(&j->server->lock);
        j->response.progress = (prompt_progress){n_done, n_cached, n_total, .is_news = true};
        hand_back(j, JOB_RUNNING);
    }
    return true;
}

static token_mask allowed_tokens(void *context)
{
    return reply_allowed_tokens(((job *)context)->request.parser);
}

static void note_logprob(job *j, const sampled_token *token)
{
    reply before = reply_read(j->request.parser);
    int symbol = token_symbol(j->server->model.chat, token->token);
    if ((!before.in_reasoning && !before.in_answer) || symbol == SYMBOL_END ||
        (symbol >= 0 && !j->request.reply.raw))
        return;
    logprob_list *list = &j->response.logprobs[before.in_answer ? PART_ANSWER : PART_REASONING];
    if (array_reserve(&list->items, &list->capacity, list->count + 1, sizeof *token))
        list->items[list->count++] = *token;
    else
        list->failed = true;
}

static bool on_token(void *context, const sampled_token *token)
{
    job *j = context;
    pthread_mutex_lock(&j->server->lock);
    if (j->request.sampling.logprobs)
        note_logprob(j, token);
    bool goes_on = reply_add(j->request.parser, token->token);
    if (j->request.stream)
        hand_back(j, JOB_RUNNING);
    else
        pthread_mutex_unlock(&j->server->lock);
    return goes_on;
}

static void on_finish(void *context, const request_result *result)
{
    job *j = context;
    pthread_mutex_lock(&j->server->lock);
    reply_cut(j->request.parser);
    j->response.result = *result;
    hand_back(j, JOB_FINISHED);
}

static void set_read_limit(struct evhttp_connection *connection, bool on)
{
    struct timeval limit = {.tv_sec = SERVER_IDLE_SECONDS};
    bufferevent_set_timeouts(evhttp_connection_get_bufferevent(connection), on ? &limit : NULL,
                             &limit);
}

static void on_close(struct evhttp_connection *connection, void *context)
{
    (void)connection;
    job *j = context;
    event_del(j->hang_up_event);
    /* libevent leaves an unanswered request to us when it has detached it, and else frees it. */
    if (!evhttp_request_get_connection(j->http))
        evhttp_request_free(j->http);
    j->http = NULL;
    j->server->n_disconnects++;
    if (j->id && j->server->scheduler)
        scheduler_cancel(j->server->scheduler, j->id);
}

/* libevent does not read while it waits for our answer, so it would miss a hang-up. */
static void on_readable(evutil_socket_t socket, short what, void *context)
{
    (void)what;
    job *j = context;
    char byte;
    ssize_t n_bytes = recv(socket, &byte, 1, MSG_PEEK);
    if (n_bytes > 0)
        return; /* the next request; a failed write will tell if this client leaves */
    if (n_bytes < 0 && (errno == EAGAIN || errno == EINTR))
        event_add(j->hang_up_event, NULL);
    else
        evhttp_connection_free(evhttp_request_get_connection(j->http));
}

static void job_free(job *j)
{
    if (j->hang_up_event)
        event_free(j->hang_up_event);
    if (j->body)
        evbuffer_free(j->body);
    response_free(&j->response);
    request_free(&j->request);
    free(j);
}

bool job_start(server *s, struct evhttp_request *http, const dialect *d, bool only_count,
               error *err)
{
    if (s->n_jobs >= s->max_jobs)
        return error_set(err, ERR_BUSY, "%d requests are open already; try again later", s->n_jobs);
    if (!s->scheduler)
        return error_set(err, ERR_CANCELLED, "the server is shutting down");
    job *j = calloc(1, sizeof *j);
    if (!j)
        return error_no_memory(err);
    struct evhttp_connection *connection = evhttp_request_get_connection(http);
    evutil_socket_t socket = bufferevent_getfd(evhttp_connection_get_bufferevent(connection));
    j->server = s;
    j->only_count = only_count;
    j->http = http;
    response_start(&j->response, d, &j->request);
    j->body = evbuffer_new();
    j->hang_up_event = event_new(s->events, socket, EV_READ, on_readable, j);
    if (!j->body || !j->hang_up_event || event_add(j->hang_up_event, NULL) != 0 ||
        evbuffer_add_buffer(j->body, evhttp_request_get_input_buffer(http)) != 0) {
        job_free(j);
        return error_no_memory(err);
    }
    evhttp_connection_set_closecb(connection, on_close, j);
    set_read_limit(connection, false);
    TAILQ_INSERT_TAIL(&s->jobs, j, in_server);
    s->n_jobs++;

    pthread_mutex_lock(&s->lock);
    TAILQ_INSERT_TAIL(&s->unprepared, j, in_queue);
    pthread_cond_signal(&s->has_work);
    pthread_mutex_unlock(&s->lock);
    return true;
}

/* Sends what the response has written, as a chunk. */
static void flush(job *j)
{
    buffer *out = &j->response.out;
    if (j->http && !j->has_sent_headers) {
        struct evkeyvalq *headers = evhttp_request_get_output_headers(j->http);
        evhttp_add_header(headers, "Content-Type",
                          j->request.stream ? "text/event-stream" : "application/json");
        evhttp_add_header(headers, "Cache-Control", "no-cache");
        evhttp_add_header(headers, "X-Accel-Buffering", "no");
        evhttp_send_reply_start(j->http, HTTP_OK, "OK");
        j->has_sent_headers = true;
    }
    if (j->http && (out->failed || evbuffer_add(j->body, out->data, out->size) != 0))
        evhttp_connection_free(evhttp_request_get_connection(j->http)); /* rather than a gap */
    if (j->http && out->size > 0) {
        evhttp_send_reply_chunk(j->http, j->body);
        j->n_quiet_heartbeats = 0;
    }
    buffer_clear(out);
}

static double per_second(int n_tokens, double seconds)
{
    return n_tokens > 0 && seconds > 0 ? n_tokens / seconds : 0;
}

static void log_outcome(const job *j, int status)
{
    static const char *const endings[ENDED_COUNT] = {
        [ENDED_TURN] = "end of turn",        [ENDED_CALLS] = "tool calls",
        [ENDED_STOP_STRING] = "stop string", [ENDED_LIMIT] = "token limit",
        [ENDED_REPETITION] = "repetition",
    };
    static const char *const cuts[] = {[CUT_NOT] = "",
                                       [CUT_BY_BUDGET] = ", thinking budget reached",
                                       [CUT_BY_LOOP] = ", repetition in reasoning"};
    const response *r = &j->response;
    const request_result *n = &r->result;
    const char *path = j->only_count ? r->dialect->count_path : r->dialect->path;
    const char *outcome = status == STATUS_GONE ? "client left"
                          : status != HTTP_OK   ? j->err.message
                                                : endings[response_ending(r)];
    char drafts[64] = "";
    if (n->n_drafted_tokens > 0)
        snprintf(drafts, sizeof drafts, ", %d of %d drafts accepted", n->n_accepted_tokens,
                 n->n_drafted_tokens);
    if (j->stage == JOB_FINISHED)
        server_log(j->server,
                   "%d %s prompt %d, cached %d (disk %d), wait %.2f s, prefill %.0f tok/s, "
                   "reply %d at %.1f tok/s%s: %s%s",
                   status, path, n->n_prompt_tokens, n->n_cached_tokens, n->n_disk_tokens,
                   n->wait_seconds,
                   status == HTTP_OK
                       ? per_second(n->n_prompt_tokens - n->n_cached_tokens, n->prefill_seconds)
                       : 0,
                   n->n_generated_tokens, per_second(n->n_generated_tokens - 1, n->decode_seconds),
                   drafts, outcome, cuts[r->reply.reasoning_cut]);
    else if (status == HTTP_OK)
        server_log(j->server, "%d %s prompt %zu", status, path, j->request.prompt.tokens.count);
    else
        server_log(j->server, "%d %s: %s", status, path, outcome);
}

/* Sends the last of the response, or with `ok` false the job's error, and frees the job. */
static void conclude(job *j, bool ok)
{
    server *s = j->server;
    response *r = &j->response;
    int status = ok ? HTTP_OK : status_of(&j->err);
    if (!ok)
        (j->has_sent_headers && j->request.stream ? r->dialect->fail
                                                  : r->dialect->write_error)(r, status, &j->err);
    if (j->has_sent_headers)
        flush(j);
    log_outcome(j, j->http ? status : STATUS_GONE);
    if (j->http) {
        struct evhttp_connection *connection = evhttp_request_get_connection(j->http);
        evhttp_connection_set_closecb(connection, NULL, NULL);
        event_del(j->hang_up_event);
        set_read_limit(connection, true);
    }
    if (j->http && !j->has_sent_headers)
        send_body(s, j->http, status, "application/json", &r->out);
    else
        s->n_responses[j->http ? status : STATUS_GONE]++;
    if (j->http && j->has_sent_headers)
        evhttp_send_reply_end(j->http);
    TAILQ_REMOVE(&s->jobs, j, in_server);
    s->n_jobs--;
    job_free(j);
}

static void trace(const job *j, const char *label, span text)
{
    if (!j->server->options.trace || text.size == 0)
        return;
    buffer quoted = {0};
    json_dump_string(text, &quoted);
    server_log(j->server, "%s %s %s", j->response.id, label, buffer_span(&quoted).data);
    buffer_free(&quoted);
}

static void update_stream(job *j, bool is_heartbeat)
{
    response *r = &j->response;
    pthread_mutex_lock(&j->server->lock);
    if (j->stage == JOB_RUNNING) {
        r->reply = reply_read(j->request.parser);
        response_update(r, false);
        if (is_heartbeat)
            response_heartbeat(r);
    }
    pthread_mutex_unlock(&j->server->lock);
    flush(j);
}

static bool submit(job *j)
{
    server *s = j->server;
    api_request *r = &j->request;
    generation_request request = {
        .prompt = r->prompt.tokens.ids,
        .n_prompt_tokens = (int)r->prompt.tokens.count,
        .n_shared_tokens = r->prompt.n_shared_tokens,
        .max_tokens = r->max_tokens,
        .sampling = r->sampling,
        .hooks = {.on_prefill = on_prefill,
                  .allowed_tokens = allowed_tokens,
                  .on_token = on_token,
                  .on_finish = on_finish,
                  .context = j},
    };
    trace(j, "prompt", buffer_span(&r->prompt.text));
    if (r->stream) { /* now, while the reply is still empty */
        j->response.reply = reply_read(r->parser);
        j->response.dialect->start(&j->response);
        response_update(&j->response, false);
    }
    j->stage = JOB_RUNNING;
    bool ok = s->options.submit ? s->options.submit(s->options.submit_context, s->model.chat,
                                                    s->scheduler, &request, &j->id, &j->err)
                                : scheduler_submit(s->scheduler, &request, &j->id, &j->err);
    if (!ok)
        buffer_clear(&j->response.out);
    else if (r->stream)
        flush(j);
    return ok;
}

static void begin(job *j)
{
    response *r = &j->response;
    if (!j->http || !j->server->scheduler) {
        conclude(j, error_set(&j->err, ERR_CANCELLED, "the server is shutting down"));
    } else if (j->only_count) {
        put(r, r->dialect->count_start);
        put(r, "%d}", (int)j->request.prompt.tokens.count);
        conclude(j, true);
    } else if (!submit(j)) {
        conclude(j, false);
    }
}

/* Before the client has the whole reply, so that its next request finds it. */
static void remember_reply(job *j)
{
    const response *r = &j->response;
    part parts[GRAMMAR_MAX_CALLS];
    chat_call calls[GRAMMAR_MAX_CALLS];
    chat_message message = {.role = ROLE_ASSISTANT,
                            .content = r->reply.answer,
                            .reasoning = r->reply.reasoning,
                            .calls = calls,
                            .sampled = r->reply.tokens};
    trace(j, "reasoning", message.reasoning);
    trace(j, "answer", message.content);
    for (int i = 0; message.n_calls < r->reply.n_calls; i++) {
        part *p = &parts[message.n_calls];
        *p = response_part(r, i);
        if (p->kind != PART_CALL)
            continue;
        span name = j->request.tools[r->reply.calls[p->number].tool].name;
        calls[message.n_calls++] = (chat_call){span_of(p->call_id), name, p->text};
        trace(j, name.data, p->text);
    }
    if (!j->request.reply.raw && !j->request.conversation.continue_last)
        replay_store(j->server->model.replays, &j->request.conversation, &message);
}

static bool find_failure(job *j)
{
    const response *r = &j->response;
    if (r->result.reason == FINISH_FAILED)
        j->err = r->result.err;
    else if (r->reply.status == REPLY_FAILED)
        j->err = *r->reply.err;
    else if (r->result.reason == FINISH_CANCELLED)
        error_format(&j->err, ERR_CANCELLED, "the server is shutting down");
    else if (r->logprobs[PART_ANSWER].failed || r->logprobs[PART_REASONING].failed)
        (void)error_no_memory(&j->err);
    else
        return false;
    return true;
}

static void finish(job *j)
{
    server *s = j->server;
    response *r = &j->response;
    r->reply = reply_read(j->request.parser);
    if (r->result.n_generated_tokens > 0) {
        s->n_first_tokens++;
        s->first_token_seconds += r->result.wait_seconds + r->result.prefill_seconds;
    }
    s->n_loops += r->reply.status == REPLY_REPETITION || r->reply.reasoning_cut == CUT_BY_LOOP;
    bool ok = !find_failure(j);
    if (ok)
        remember_reply(j);
    if (j->request.stream)
        response_update(r, ok);
    else if (ok)
        r->dialect->write_whole(r);
    conclude(j, ok);
}

static job_stage read_stage(job *j, bool *has_news)
{
    pthread_mutex_lock(&j->server->lock);
    job_stage stage = j->stage;
    if (has_news) {
        *has_news = j->has_news;
        j->has_news = false;
    }
    pthread_mutex_unlock(&j->server->lock);
    return stage;
}

void jobs_advance(server *s)
{
    for (job *j = TAILQ_FIRST(&s->jobs), *next; j; j = next) {
        next = TAILQ_NEXT(j, in_server);
        bool has_news;
        job_stage stage = read_stage(j, &has_news);
        if (stage == JOB_REFUSED)
            conclude(j, false);
        else if (stage == JOB_PREPARED)
            begin(j);
        else if (stage == JOB_FINISHED)
            finish(j);
        else if (has_news)
            update_stream(j, false);
    }
}

void jobs_heartbeat(server *s)
{
    for (job *j = TAILQ_FIRST(&s->jobs); j; j = TAILQ_NEXT(j, in_server)) {
        if (!j->http || read_stage(j, NULL) != JOB_RUNNING)
            continue;
        j->n_quiet_heartbeats++;
        if (j->request.stream && j->n_quiet_heartbeats > 1) {
            update_stream(j, true);
        } else if (!j->request.stream &&
                   (j->has_sent_headers || j->n_quiet_heartbeats > PATIENCE_HEARTBEATS)) {
            put(&j->response, "\n");
            flush(j);
        }
    }
}
