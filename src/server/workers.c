/* Turns bodies into prompts. Large requests are read one at a time by a worker of their own, so
 * that they neither add up in memory nor hold up the rest. */
#include "server/job.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

static void queue(server *s, job *j, bool is_large)
{
    pthread_mutex_lock(&s->lock);
    TAILQ_INSERT_TAIL(&s->unprepared[is_large], j, in_queue);
    pthread_cond_broadcast(&s->has_work);
    pthread_mutex_unlock(&s->lock);
}

void workers_add(server *s, job *j)
{
    queue(s, j, evbuffer_get_length(j->body) > s->budget.small_bytes / 4);
}

static bool prepare(job *j, bool is_large)
{
    server *s = j->server;
    api_request *r = &j->request;
    request_context context = {&s->model,
                               s->options.defaults,
                               s->options.messages_think,
                               s->responses,
                               s->budget.record_bytes / 4,
                               is_large ? s->budget.large_bytes : s->budget.small_bytes,
                               s->options.trace};
    size_t size = evbuffer_get_length(j->body);
    const char *body = size ? (const char *)evbuffer_pullup(j->body, -1) : "";
    bool ok =
        body ? request_start(r, context, (span){body, size}, &j->err) : error_no_memory(&j->err);
    if (is_large)
        evbuffer_drain(j->body, size);
    r->model_name = span_of(s->model_name);
    r->text.call_prefix = j->response.dialect->call_prefix;
    ok = ok && request_read(r, j->response.dialect->read, j->only_count, &j->err) &&
         (j->only_count || response_open(&j->response, &j->err));
    j->held_bytes = request_shed(r);
    for (int i = 0; ok && i < j->response.n_choices; i++)
        j->held_bytes += generation_memory_bytes(&j->response.choices[i].g);
    return ok;
}

static void work_on(server *s, job *j, bool is_large)
{
    bool ok = prepare(j, is_large);
    if (!ok && !is_large && j->request.is_too_large) {
        response_close(&j->response);
        request_free(&j->request);
        queue(s, j, true);
        return;
    }
    evbuffer_drain(j->body, evbuffer_get_length(j->body));
    j->phase = ok ? JOB_PREPARED : JOB_REFUSED; /* it may be freed now */
    server_wake(s);
#ifdef __GLIBC__
    if (is_large) /* glibc keeps what small blocks have freed */
        malloc_trim(0);
#endif
}

void *workers_run(void *server_pointer)
{
    server *s = server_pointer;
    pthread_mutex_lock(&s->lock);
    bool is_large = s->n_started_workers++ == 0;
    while (!s->workers_must_end) {
        job *j = TAILQ_FIRST(&s->unprepared[is_large]);
        if (!j) {
            pthread_cond_wait(&s->has_work, &s->lock);
            continue;
        }
        TAILQ_REMOVE(&s->unprepared[is_large], j, in_queue);
        pthread_mutex_unlock(&s->lock);
        work_on(s, j, is_large);
        pthread_mutex_lock(&s->lock);
    }
    pthread_mutex_unlock(&s->lock);
    return NULL;
}
