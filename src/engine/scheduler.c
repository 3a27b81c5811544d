/* Prompt tokens always run in prefill steps and reply tokens always in decode steps. With what
 * backend.h guarantees for each kind, a reply then depends neither on its neighbours nor on where
 * the steps were cut. */
#include "engine/scheduler.h"

#include "base/clock.h"
#include "base/util.h"
#include "engine/cache/prefix_cache.h"
#include "engine/state.h"

#include <pthread.h>
#include <stdlib.h>

enum {
    /* While other requests run, prefill steps are this much shorter, but not below the next. */
    SHARED_PREFILL_DIVISOR = 4,
    FEWEST_SHARED_ROWS = 32,
    DECODE_STEPS_A_PREFILL = 4, /* after such a step; fewer after a shorter one */
};

typedef struct job {
    struct job *next; /* while it waits */
    request_id id;
    request_hooks hooks;
    int max_tokens;
    sampler *sampler;
    token_list tokens; /* the prompt, then the reply */
    sequence *sequence;
    cache_cursor cursor;
    int n_prefilled;
    bool cancelled; /* guarded by the lock */
    bool ended;
    double submitted_at, started_at, first_token_at;
    request_result result;
    request_result *result_out; /* for scheduler_generate() */
} job;

struct scheduler {
    engine *engine;
    prefix_cache *cache;
    int max_waiting;
    float *logits;
    int decode_steps_owed;
    bool oldest_is_next;

    /* Guards the rest. Only the stepping thread changes `running`, so it reads that freely. */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    job *waiting;
    job *running[ENGINE_MAX_SEQUENCES]; /* oldest first */
    int n_running;
    request_id last_id;
    bool stopping;
    error device_error;
    scheduler_stats stats;
};

static void add_count(scheduler *s, uint64_t *counter, int n)
{
    pthread_mutex_lock(&s->lock);
    *counter += (uint64_t)n;
    pthread_mutex_unlock(&s->lock);
}

static void free_job(job *j)
{
    sampler_close(j->sampler);
    token_list_free(&j->tokens);
    cache_cursor_reset(&j->cursor);
    free(j);
}

static void end_job(job *j, finish_reason reason)
{
    j->ended = true;
    j->result.reason = reason;
}

static void fail_job(scheduler *s, job *j, const error *err)
{
    end_job(j, FINISH_FAILED);
    j->result.err = *err;
    if (err->code != ERR_DEVICE)
        return;
    pthread_mutex_lock(&s->lock);
    s->device_error = *err;
    s->stats.device_failed = true;
    pthread_mutex_unlock(&s->lock);
}

/* Caches what the job has computed, and gives up its sequence. */
static void stop_running(scheduler *s, int index)
{
    job *j = s->running[index];
    error err;
    if (j->result.reason != FINISH_FAILED &&
        !prefix_cache_keep(s->cache, &j->cursor, j->sequence, true, &err))
        fail_job(s, j, &err);
    sequence_close(j->sequence);
    j->sequence = NULL;
    cache_cursor_reset(&j->cursor);
    pthread_mutex_lock(&s->lock);
    for (s->n_running--; index < s->n_running; index++)
        s->running[index] = s->running[index + 1];
    j->next = s->waiting;
    s->waiting = j;
    s->stats.n_waiting++;
    pthread_mutex_unlock(&s->lock);
}

static void finish(scheduler *s, job *j)
{
    request_result *r = &j->result;
    double now = clock_seconds();
    double started_at = j->started_at > 0 ? j->started_at : now;
    double first_token_at = j->first_token_at > 0 ? j->first_token_at : now;
    r->wait_seconds = started_at - j->submitted_at;
    r->prefill_seconds = first_token_at - started_at;
    r->decode_seconds = now - first_token_at;
    pthread_mutex_lock(&s->lock);
    s->stats.n_finished++;
    s->stats.n_cancelled += r->reason == FINISH_CANCELLED;
    s->stats.n_failed += r->reason == FINISH_FAILED;
    s->stats.n_cached_tokens += (uint64_t)r->n_cached_tokens;
    s->stats.n_disk_tokens += (uint64_t)r->n_disk_tokens;
    pthread_mutex_unlock(&s->lock);
    if (j->result_out)
        *j->result_out = *r;
    if (j->hooks.on_finish)
        j->hooks.on_finish(j->hooks.context, r);
    free_job(j);
}

/* With the lock held. */
static void notice_end(const scheduler *s, job *j)
{
    if (!j->ended && s->stats.device_failed) {
        end_job(j, FINISH_FAILED);
        j->result.err = s->device_error;
    }
    if (!j->ended && j->cancelled)
        end_job(j, FINISH_CANCELLED);
}

static job *take_ended(scheduler *s)
{
    pthread_mutex_lock(&s->lock);
    s->stats.n_pages_used = engine_pages_used(s->engine);
    s->stats.snapshot_bytes = prefix_cache_snapshot_bytes(s->cache);
    job **link = &s->waiting;
    for (; *link; link = &(*link)->next) {
        notice_end(s, *link);
        if ((*link)->ended)
            break;
    }
    job *j = *link;
    if (j) {
        *link = j->next;
        s->stats.n_waiting--;
    }
    pthread_mutex_unlock(&s->lock);
    return j;
}

static bool finish_ended(scheduler *s)
{
    pthread_mutex_lock(&s->lock);
    for (int i = 0; i < s->n_running; i++)
        notice_end(s, s->running[i]);
    pthread_mutex_unlock(&s->lock);
    for (int i = s->n_running; i-- > 0;)
        if (s->running[i]->ended)
            stop_running(s, i);
    bool any = false;
    for (job *j; (j = take_ended(s)) != NULL; any = true)
        finish(s, j);
    return any;
}

static int pages_for(const scheduler *s, const job *j, int n_more_tokens)
{
    int n_tokens = (int)j->tokens.count + n_more_tokens;
    return DIV_UP(MIN_OF(n_tokens, engine_context_tokens(s->engine)), PAGE_TOKENS);
}

/* If each running request grew by this much. A page that several share counts for each of them,
 * so the cache can always give up the rest. */
static int pages_left(const scheduler *s, int n_more_tokens)
{
    int n_pages = engine_memory(s->engine)->limits.n_pages;
    for (int i = 0; i < s->n_running; i++)
        n_pages -= pages_for(s, s->running[i], n_more_tokens);
    return n_pages;
}

/* When the replies outgrow the pages, the newest request steps back into the queue. */
static void admit(scheduler *s)
{
    while (pages_left(s, 0) < 0)
        stop_running(s, s->n_running - 1);
    pthread_mutex_lock(&s->lock);
    for (job *j; (j = s->waiting) != NULL && !j->ended;) {
        bool has_room = pages_left(s, PAGE_TOKENS) >= pages_for(s, j, PAGE_TOKENS);
        j->sequence = has_room ? sequence_open(s->engine) : NULL;
        if (!j->sequence)
            break;
        s->waiting = j->next;
        s->stats.n_waiting--;
        s->running[s->n_running++] = j;
        if (j->started_at == 0)
            j->started_at = clock_seconds();
    }
    pthread_mutex_unlock(&s->lock);
}

static bool pick_token(scheduler *s, job *j, int output, sampled_token *out, error *err)
{
    const request_hooks *hooks = &j->hooks;
    *out = (sampled_token){0};
    if (!engine_best_token(s->engine, output, &out->token, err))
        return false;
    token_mask allowed = hooks->allowed_tokens ? hooks->allowed_tokens(hooks->context) : NULL;
    bool best_is_allowed = !allowed || (allowed[out->token / 32] >> out->token % 32 & 1);
    if (best_is_allowed && !hooks->edit_logits && sampler_is_greedy(j->sampler))
        return true;
    if (!engine_logits(s->engine, output, s->logits, err))
        return false;
    if (hooks->edit_logits)
        hooks->edit_logits(hooks->context, s->logits, engine_model(s->engine)->n_vocab);
    return sampler_pick(j->sampler, s->logits, allowed, out, err);
}

static bool emit_token(scheduler *s, job *j, int output, error *err)
{
    sampled_token sampled;
    if (!pick_token(s, j, output, &sampled, err))
        return false;
    token_list_add(&j->tokens, &sampled.token, 1);
    if (j->tokens.failed)
        return error_no_memory(err);
    if (j->result.n_generated_tokens++ == 0)
        j->first_token_at = clock_seconds();
    add_count(s, &s->stats.n_generated_tokens, 1);
    if (j->hooks.on_token && !j->hooks.on_token(j->hooks.context, &sampled))
        end_job(j, FINISH_STOPPED);
    else if (j->result.n_generated_tokens == j->max_tokens)
        end_job(j, FINISH_MAX_TOKENS);
    else if ((int)j->tokens.count == engine_context_tokens(s->engine))
        end_job(j, FINISH_CONTEXT);
    return true;
}

/* Returns false if the job was cancelled. */
static bool report_prefill(job *j)
{
    const request_result *r = &j->result;
    if (j->hooks.on_prefill && r->n_generated_tokens == 0 &&
        !j->hooks.on_prefill(j->hooks.context, sequence_length(j->sequence), r->n_cached_tokens,
                             r->n_prompt_tokens))
        end_job(j, FINISH_CANCELLED);
    return !j->ended;
}

/* After a step that began at `start` and gave the job this output. */
static bool follow_step(scheduler *s, job *j, int start, int output, error *err)
{
    int length = sequence_length(j->sequence);
    int32_t best;
    if (!engine_best_token(s->engine, output, &best, err)) /* a broken state must not be cached */
        return false;
    if (length == prefix_cache_next_stop(&j->cursor, start) &&
        !prefix_cache_keep(s->cache, &j->cursor, j->sequence, false, err))
        return false;
    return length < (int)j->tokens.count || !report_prefill(j) || emit_token(s, j, output, err);
}

static bool run_step(scheduler *s, bool prefill, const feed *feeds, int n_feeds, error *err)
{
    double start = clock_seconds();
    if (!engine_step(s->engine, prefill, feeds, n_feeds, err))
        return false;
    double seconds = clock_seconds() - start;
    pthread_mutex_lock(&s->lock);
    *(prefill ? &s->stats.n_prefill_steps : &s->stats.n_decode_steps) += 1;
    *(prefill ? &s->stats.prefill_seconds : &s->stats.decode_seconds) += seconds;
    s->stats.n_prefilled_tokens += prefill ? (uint64_t)feeds[0].n_tokens : 0;
    pthread_mutex_unlock(&s->lock);
    return true;
}

static int tokens_behind(const job *j)
{
    return (int)j->tokens.count - sequence_length(j->sequence);
}

static bool is_decoding(const job *j)
{
    return j->result.n_generated_tokens > 0 && tokens_behind(j) == 1;
}

static void decode(scheduler *s)
{
    job *jobs[ENGINE_MAX_SEQUENCES];
    feed feeds[ENGINE_MAX_SEQUENCES];
    int n = 0;
    error err;
    for (int i = 0; i < s->n_running; i++) {
        job *j = s->running[i];
        if (!is_decoding(j))
            continue;
        if (!sequence_reserve(j->sequence, (int)j->tokens.count, &err)) {
            fail_job(s, j, &err);
            continue;
        }
        jobs[n] = j;
        feeds[n++] = (feed){j->sequence, j->tokens.ids + j->tokens.count - 1, 1, 1};
    }
    bool ran = n > 0 && run_step(s, false, feeds, n, &err);
    for (int i = 0; i < n; i++)
        if (!ran || !follow_step(s, jobs[i], (int)jobs[i]->tokens.count - 1, i, &err))
            fail_job(s, jobs[i], &err);
}

static int prefill_rows(const scheduler *s)
{
    int rows = engine_memory(s->engine)->prefill_rows;
    int shared = MAX_OF(rows / SHARED_PREFILL_DIVISOR, FEWEST_SHARED_ROWS);
    return s->n_running > 1 ? MIN_OF(rows, shared) : rows;
}

/* One piece of the prompt, or of the reply of a request that had to step back. */
static bool catch_up(scheduler *s, job *j, error *err)
{
    bool more;
    if (!prefix_cache_resume(s->cache, &j->cursor, j->sequence, &more, err))
        return false;
    int length = sequence_length(j->sequence);
    request_result *r = &j->result;
    if (r->n_generated_tokens == 0) {
        r->n_cached_tokens = MAX_OF(r->n_cached_tokens, length - j->n_prefilled);
        r->n_disk_tokens = MIN_OF(j->cursor.n_disk_tokens, r->n_cached_tokens);
    }
    if (more || is_decoding(j) || !report_prefill(j))
        return true;
    bool prefill = length < r->n_prompt_tokens;
    int n_tokens = MIN_OF(prefix_cache_next_stop(&j->cursor, length) - length, tokens_behind(j));
    n_tokens = MIN_OF(n_tokens, prefill ? prefill_rows(s) : DECODE_ROWS);
    feed piece = {j->sequence, j->tokens.ids + length, n_tokens, 1};
    if (prefill) {
        j->n_prefilled += n_tokens;
        s->decode_steps_owed = DIV_UP(DECODE_STEPS_A_PREFILL * n_tokens, prefill_rows(s));
    }
    return run_step(s, prefill, &piece, 1, err) && follow_step(s, j, length, 0, err);
}

/* By turns the oldest, so that none starves, and the one with the least left, so that a short
 * prompt does not wait for a long one. One that has not looked in the cache yet may be short. */
static job *next_to_catch_up(const scheduler *s)
{
    job *chosen = NULL;
    int least = 0;
    for (int i = 0; i < s->n_running; i++) {
        job *j = s->running[i];
        int left = j->cursor.started ? tokens_behind(j) : 0;
        if (!is_decoding(j) && (!chosen || (!s->oldest_is_next && left < least))) {
            chosen = j;
            least = left;
        }
    }
    return chosen;
}

bool scheduler_step(scheduler *s)
{
    bool finished = finish_ended(s);
    admit(s);
    if (s->n_running == 0)
        return finished;
    bool any_decoding = false;
    for (int i = 0; i < s->n_running; i++)
        any_decoding = any_decoding || is_decoding(s->running[i]);
    job *behind = next_to_catch_up(s);
    if (!behind || (any_decoding && s->decode_steps_owed > 0)) {
        decode(s);
        s->decode_steps_owed -= s->decode_steps_owed > 0;
    } else {
        error err;
        s->decode_steps_owed = 1;
        if (!catch_up(s, behind, &err))
            fail_job(s, behind, &err);
        s->oldest_is_next = !s->oldest_is_next;
    }
    finish_ended(s);
    return true;
}

static bool check_request(const scheduler *s, const generation_request *r, error *err)
{
    int context = engine_context_tokens(s->engine);
    if (r->n_prompt_tokens < 1)
        return error_set(err, ERR_INPUT, "the prompt is empty");
    if (r->n_prompt_tokens >= context)
        return error_set(err, ERR_CONTEXT,
                         "the prompt has %d tokens, which leaves no room for a reply in the "
                         "context of %d; shorten it, or use a larger --ctx",
                         r->n_prompt_tokens, context);
    if (r->max_tokens < 0)
        return error_set(err, ERR_INPUT, "max_tokens is %d; it cannot be negative", r->max_tokens);
    return engine_check_tokens(s->engine, r->prompt, r->n_prompt_tokens, err);
}

static bool enqueue(scheduler *s, job *j, request_id *id, error *err)
{
    pthread_mutex_lock(&s->lock);
    int n_free = engine_memory(s->engine)->limits.n_slots - s->n_running;
    bool ok = !s->stats.device_failed && s->stats.n_waiting - n_free < s->max_waiting;
    if (ok) {
        j->id = ++s->last_id;
        if (id)
            *id = j->id;
        job **link = &s->waiting;
        while (*link)
            link = &(*link)->next;
        *link = j;
        s->stats.n_waiting++;
        pthread_cond_signal(&s->wake);
    } else if (s->stats.device_failed) {
        *err = s->device_error;
    } else {
        error_format(err, ERR_BUSY, "the queue is full, with %d requests waiting; try again later",
                     s->max_waiting);
    }
    pthread_mutex_unlock(&s->lock);
    return ok;
}

static bool submit(scheduler *s, const generation_request *request, request_result *result_out,
                   request_id *id, error *err)
{
    if (!check_request(s, request, err))
        return false;
    job *j = calloc(1, sizeof *j);
    if (!j)
        return error_no_memory(err);
    j->hooks = request->hooks;
    j->max_tokens = request->max_tokens;
    j->cursor = (cache_cursor){.tokens = &j->tokens,
                               .n_prompt_tokens = request->n_prompt_tokens,
                               .n_shared_tokens = request->n_shared_tokens};
    j->submitted_at = clock_seconds();
    j->result.n_prompt_tokens = request->n_prompt_tokens;
    j->result_out = result_out;
    token_list_add(&j->tokens, request->prompt, (size_t)request->n_prompt_tokens);
    bool ok =
        (!j->tokens.failed || error_no_memory(err)) &&
        sampler_open(&request->sampling, engine_model(s->engine)->n_vocab, &j->sampler, err) &&
        enqueue(s, j, id, err);
    if (!ok)
        free_job(j);
    return ok;
}

bool scheduler_submit(scheduler *s, const generation_request *request, request_id *id, error *err)
{
    return submit(s, request, NULL, id, err);
}

/* Cancels every request if `id` is 0. */
static void mark_cancelled(scheduler *s, request_id id)
{
    pthread_mutex_lock(&s->lock);
    for (job *j = s->waiting; j; j = j->next)
        j->cancelled |= id == 0 || j->id == id;
    for (int i = 0; i < s->n_running; i++)
        s->running[i]->cancelled |= id == 0 || s->running[i]->id == id;
    pthread_mutex_unlock(&s->lock);
}

void scheduler_cancel(scheduler *s, request_id id)
{
    if (id != 0)
        mark_cancelled(s, id);
}

bool scheduler_run(scheduler *s, error *err)
{
    for (;;) {
        pthread_mutex_lock(&s->lock);
        while (!s->stopping && !s->stats.device_failed && !s->waiting && s->n_running == 0)
            pthread_cond_wait(&s->wake, &s->lock);
        bool stopping = s->stopping, failed = s->stats.device_failed;
        s->stopping = false;
        if (failed)
            *err = s->device_error;
        pthread_mutex_unlock(&s->lock);
        if (failed)
            finish_ended(s);
        if (stopping || failed)
            return !failed;
        scheduler_step(s);
    }
}

void scheduler_stop(scheduler *s)
{
    pthread_mutex_lock(&s->lock);
    s->stopping = true;
    pthread_cond_signal(&s->wake);
    pthread_mutex_unlock(&s->lock);
}

bool scheduler_generate(scheduler *s, const generation_request *request, request_result *result,
                        error *err)
{
    *result = (request_result){0};
    if (!submit(s, request, result, NULL, err))
        return false;
    while (result->n_prompt_tokens == 0)
        scheduler_step(s);
    if (result->reason == FINISH_FAILED)
        *err = result->err;
    return result->reason != FINISH_FAILED;
}

scheduler_stats scheduler_read_stats(scheduler *s)
{
    pthread_mutex_lock(&s->lock);
    scheduler_stats stats = s->stats;
    stats.n_running = s->n_running;
    pthread_mutex_unlock(&s->lock);
    prefix_cache_read_stats(s->cache, &stats);
    return stats;
}

bool scheduler_open(engine *e, const scheduler_options *options, scheduler **out, error *err)
{
    *out = NULL;
    scheduler_options chosen = options ? *options : (scheduler_options){0};
    scheduler *s = calloc(1, sizeof *s);
    float *logits = calloc((size_t)engine_model(e)->n_vocab, sizeof *logits);
    if (!((s && logits) || error_no_memory(err)) ||
        !prefix_cache_open(e, &chosen, &s->cache, err)) {
        free(s);
        free(logits);
        return false;
    }
    s->engine = e;
    s->logits = logits;
    s->max_waiting = chosen.max_waiting > 0 ? chosen.max_waiting : SCHEDULER_DEFAULT_MAX_WAITING;
    s->stats.n_pages = engine_memory(e)->limits.n_pages;
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->wake, NULL);
    *out = s;
    return true;
}

void scheduler_close(scheduler *s)
{
    if (!s)
        return;
    do
        mark_cancelled(s, 0);
    while (finish_ended(s));
    prefix_cache_close(s->cache);
    pthread_cond_destroy(&s->wake);
    pthread_mutex_destroy(&s->lock);
    free(s->logits);
    free(s);
}
