/* Chunked prefill. A step has a piece of one request's prompt, and the other prompts that end
 * within it. */
#include "engine/scheduler_private.h"

#include "base/clock.h"
#include "base/util.h"

#include <string.h>

enum {
    /* While other requests run, prefill steps are this much shorter, but not below the next. */
    SHARED_PREFILL_DIVISOR = 4,
    FEWEST_SHARED_ROWS = 32,
};

typedef struct {
    step_batch batch;
    segment pieces[ENGINE_MAX_SEQUENCES];
    job *jobs[ENGINE_MAX_SEQUENCES];
    int n_rows, all_lengths, n_spare_checkpoints;
} prompt_step;

/* Returns false if the job was cancelled. */
static bool report_prefill(job *j)
{
    const request_result *r = &j->result;
    if (j->hooks.on_prefill && r->n_generated_tokens == 0 &&
        !j->hooks.on_prefill(j->hooks.context, sequence_length(j->sequence), r->n_cached_tokens,
                             r->n_prompt_tokens))
        job_end(j, FINISH_CANCELLED);
    return !j->ended;
}

static bool is_behind(const job *j)
{
    return !job_is_decoding(j) && !j->ended;
}

bool scheduler_any_is_behind(const scheduler *s)
{
    bool found = false;
    for (int i = 0; i < s->n_running; i++)
        found = found || is_behind(s->running[i]);
    return found;
}

static bool is_scored(const job *j)
{
    return j->scorer && j->n_scored < j->result.n_prompt_tokens - 1;
}

/* Takes what the cache has. Returns whether the job now needs a step. */
static bool resume(scheduler *s, job *j)
{
    bool more = false;
    error err;
    if (!is_scored(j) && !prefix_cache_resume(s->cache, &j->cursor, j->sequence, &more, &err)) {
        job_fail(s, j, &err);
        return false;
    }
    request_result *r = &j->result;
    if (r->n_generated_tokens == 0) {
        r->n_cached_tokens =
            MAX_OF(r->n_cached_tokens, sequence_length(j->sequence) - j->n_prefilled);
        r->n_disk_tokens = MIN_OF(j->cursor.n_disk_tokens, r->n_cached_tokens);
    }
    return !more && !job_is_decoding(j);
}

static int prefill_rows(const scheduler *s)
{
    int rows = engine_memory(s->engine)->prefill_rows;
    int shared = MAX_OF(rows / SHARED_PREFILL_DIVISOR, FEWEST_SHARED_ROWS);
    return s->n_running > 1 ? MIN_OF(rows, shared) : rows;
}

static int tokens_to_checkpoint(const scheduler *s, const job *j)
{
    int length = sequence_length(j->sequence);
    return prefix_cache_next_checkpoint(s->cache, &j->cursor, length) - length;
}

/* A piece that ended at each of the cache's checkpoints would be short, and short steps are slow.
 * So it goes on past as many as the step can keep. Returns NULL if the job has ended. */
static segment *add_piece(scheduler *s, prompt_step *p, job *j, int n_tokens)
{
    if (!report_prefill(j))
        return NULL;
    int length = sequence_length(j->sequence), checkpoint = length + tokens_to_checkpoint(s, j);
    error err;
    for (; checkpoint < MIN_OF(length + n_tokens, j->result.n_prompt_tokens) &&
           p->n_spare_checkpoints > 0;
         p->n_spare_checkpoints--) {
        if (!sequence_add_checkpoint(j->sequence, checkpoint, &err)) {
            job_fail(s, j, &err);
            return NULL;
        }
        checkpoint = prefix_cache_next_checkpoint(s->cache, &j->cursor, checkpoint);
    }
    n_tokens = MIN_OF(n_tokens, checkpoint - length);
    p->n_rows += n_tokens;
    p->all_lengths += length + n_tokens;
    p->jobs[p->batch.n_segments] = j;
    segment *piece = &p->pieces[p->batch.n_segments++];
    *piece = (segment){j->sequence, j->tokens.ids + length, n_tokens, 1, j->inputs};
    return piece;
}

/* A piece of the prompt, or of the reply of a request that had to step back. Returns whether other
 * prompts may join it. */
static bool add_first(scheduler *s, prompt_step *p, job *j)
{
    bool prefill = p->batch.prefill = sequence_length(j->sequence) < j->result.n_prompt_tokens;
    int n_tokens = MIN_OF(job_tokens_behind(j), prefill ? prefill_rows(s) : ROLLBACK_ROWS);
    if (is_scored(j))
        n_tokens = MIN_OF(n_tokens, DECODE_ROWS);
    int n_ahead = tokens_to_checkpoint(s, j);
    int n_skippable = prefill && !is_scored(j) ? engine_skippable(s->engine, n_ahead) : 0;
    segment *piece = add_piece(s, p, j, n_skippable ? MIN_OF(n_tokens, n_skippable) : n_tokens);
    if (!piece)
        return false;
    piece->n_outputs = is_scored(j) ? piece->n_tokens : !n_skippable;
    p->batch.n_following = n_ahead - piece->n_tokens;
    return prefill && !is_scored(j) && !n_skippable;
}

/* Whether a prompt in the step is about to cache this one's next page, or all of it. */
static bool gains_by_waiting(const prompt_step *p, const job *j)
{
    int length = sequence_length(j->sequence);
    int end = MIN_OF((length / PAGE_TOKENS + 1) * PAGE_TOKENS, j->result.n_prompt_tokens - 1);
    for (int i = 0; end > length && i < p->batch.n_segments; i++) {
        const job *other = p->jobs[i];
        bool is_kept_there = end % PAGE_TOKENS == 0 || other->result.n_prompt_tokens == end + 1;
        if (is_kept_there && other->result.n_prompt_tokens >= end &&
            memcmp(other->tokens.ids, j->tokens.ids, (size_t)end * sizeof *j->tokens.ids) == 0)
            return true;
    }
    return false;
}

/* Part of a long prompt would only delay the first tokens of the others. */
static void add_others(scheduler *s, prompt_step *p)
{
    int most_rows = MIN_OF(prefill_rows(s), engine_most_shared_rows(s->engine));
    for (int i = 0; i < s->n_running && p->n_rows < most_rows; i++) {
        job *j = s->running[i];
        if (j == p->jobs[0] || !is_behind(j) || is_scored(j) || !resume(s, j))
            continue;
        int n_prompt = j->result.n_prompt_tokens, left = n_prompt - sequence_length(j->sequence);
        if (left > 0 && p->n_rows + left <= most_rows &&
            p->all_lengths + n_prompt <= engine_context_tokens(s->engine) &&
            !gains_by_waiting(p, j))
            add_piece(s, p, j, left);
    }
}

/* Only a piece that is alone has other than one output. */
static int last_output(const prompt_step *p, int index)
{
    return index + MAX_OF(p->pieces[index].n_outputs - 1, 0);
}

static bool run_step(scheduler *s, prompt_step *p, token_draw *draws, error *err)
{
    step_batch *b = &p->batch;
    b->segments = p->pieces;
    b->pause =
        s->decode_share > 0 && scheduler_any_is_decoding(s) ? scheduler_decode_while_due : NULL;
    b->context = s;
    double start = clock_seconds() - s->stats.decode_seconds;
    for (int i = 0; i < b->n_segments; i++)
        p->jobs[i]->in_paused_step = true;
    bool ok = engine_submit(s->engine, b, err);
    for (int i = 0; i < b->n_segments; i++) {
        job *j = p->jobs[i];
        j->in_paused_step = false;
        j->n_prefilled += b->prefill ? p->pieces[i].n_tokens : 0;
        if (ok && p->pieces[i].n_tokens == job_tokens_behind(j))
            draws[last_output(p, i)] = job_next_draw(j);
    }
    if (!ok || !engine_collect(s->engine, draws, err))
        return false;
    scheduler_count_step(s, b->prefill ? p->n_rows : 0,
                         clock_seconds() - s->stats.decode_seconds - start, 0);
    return true;
}

/* After a step that gave logits for each token from `start` on. */
static bool score_prompt(scheduler *s, job *j, int start, error *err)
{
    int end = MIN_OF(sequence_length(j->sequence), j->result.n_prompt_tokens - 1);
    for (; j->n_scored < end; j->n_scored++) {
        if (!engine_logits(s->engine, j->n_scored - start, s->logits, err))
            return false;
        sampled_token scored = sampler_accept(j->scorer, j->tokens.ids[j->n_scored + 1], s->logits);
        j->hooks.on_prompt_token(j->hooks.context, &scored);
    }
    return true;
}

static bool finish_piece(scheduler *s, const prompt_step *p, int index, const token_draw *draws,
                         error *err)
{
    job *j = p->jobs[index];
    const segment *piece = &p->pieces[index];
    int start = sequence_length(j->sequence) - piece->n_tokens, last = last_output(p, index);
    int32_t token; /* is read because a broken state must not be cached */
    return (piece->n_outputs == 0 || engine_token(s->engine, index, &token, err)) &&
           (!is_scored(j) || score_prompt(s, j, start, err)) &&
           (job_tokens_behind(j) > 0 || j->ended || !report_prefill(j) ||
            job_emit_token(s, j, last, &draws[last], err));
}

/* By turns the oldest, so that none starves, and the one with the least left, so that a short
 * prompt does not wait for a long one. One that has not looked in the cache yet may be short. */
static job *next_to_catch_up(const scheduler *s)
{
    job *chosen = NULL;
    int least = 0;
    for (int i = 0; i < s->n_running; i++) {
        job *j = s->running[i];
        int left = j->cursor.started ? job_tokens_behind(j) : 0;
        if (is_behind(j) && (!chosen || (!s->oldest_is_next && left < least))) {
            chosen = j;
            least = left;
        }
    }
    return chosen;
}

void scheduler_catch_up(scheduler *s)
{
    job *first = next_to_catch_up(s);
    s->oldest_is_next = !s->oldest_is_next;
    if (!first || !resume(s, first))
        return;
    prompt_step p = {.n_spare_checkpoints = engine_free_checkpoints(s->engine)};
    if (add_first(s, &p, first))
        add_others(s, &p);
    token_draw draws[DECODE_ROWS] = {0};
    int n = p.batch.n_segments;
    error err;
    bool ran = n > 0 && run_step(s, &p, draws, &err);
    for (int i = 0; i < n; i++)
        if (!ran || !finish_piece(s, &p, i, draws, &err))
            job_fail(s, p.jobs[i], &err);
    /* Snapshots take milliseconds, so the first tokens have gone out already. */
    for (int i = 0; i < n; i++) {
        job *j = p.jobs[i];
        int start = sequence_length(j->sequence) - p.pieces[i].n_tokens;
        if (j->result.reason != FINISH_FAILED && !job_keep_at_checkpoints(s, j, start, &err))
            job_fail(s, j, &err);
    }
}
