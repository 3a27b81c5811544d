/* Prompt tokens always run in prefill steps and reply tokens always in decode steps. With what
 * backend.h guarantees for each kind, a reply then depends neither on its neighbours, nor on its
 * drafts, nor on where the steps were cut. */
#include "engine/scheduler_private.h"

#include "base/clock.h"
#include "base/util.h"

/* With this, the logits can stay on the device. */
static token_mask ban_mask(const job *j)
{
    return j->hooks.edit_logits ? NULL : sampler_ban_mask(j->sampler);
}

token_draw job_next_draw(const job *j)
{
    const request_hooks *hooks = &j->hooks;
    token_mask allowed = hooks->allowed_tokens ? hooks->allowed_tokens(hooks->context) : NULL;
    return (token_draw){sampler_params(j->sampler, 0), allowed ? allowed : ban_mask(j)};
}

/* The step has drawn each row's token, but knew only the first row's mask, and no edits. */
static bool pick_token(scheduler *s, job *j, int output, const token_draw *first,
                       sampled_token *out, error *err)
{
    const request_hooks *hooks = &j->hooks;
    int n_vocab = engine_model(s->engine)->n_vocab;
    token_draw how = first ? *first : job_next_draw(j);
    bool only_bans = how.allowed && how.allowed == ban_mask(j);
    bool edits = hooks->edit_logits || (sampler_edits(j->sampler) && !only_bans);
    float *edited = edits ? s->logits + n_vocab : NULL;
    int32_t token;
    if (!engine_token(s->engine, output, &token, err) ||
        ((edits || sampler_reports(j->sampler)) &&
         !engine_logits(s->engine, output, s->logits, err)))
        return false;
    if (hooks->edit_logits)
        hooks->edit_logits(hooks->context, s->logits, n_vocab);
    if (edits)
        sampler_edit(j->sampler, s->logits, edited);
    if ((edits || (!first && how.allowed && !only_bans)) &&
        !(engine_redraw(s->engine, output, &how, edited, err) &&
          engine_token(s->engine, output, &token, err)))
        return false;
    *out = sampler_accept(j->sampler, token, s->logits);
    return true;
}

bool job_emit_token(scheduler *s, job *j, int output, const token_draw *first, error *err)
{
    sampled_token sampled;
    if (!pick_token(s, j, output, first, &sampled, err))
        return false;
    token_list_add(&j->tokens, &sampled.token, 1);
    if (j->tokens.failed)
        return error_no_memory(err);
    if (j->result.n_generated_tokens++ == 0) {
        j->first_token_at = clock_seconds();
        j->experts_before = s->stats.experts;
    }
    pthread_mutex_lock(&s->lock);
    s->stats.n_generated_tokens++;
    pthread_mutex_unlock(&s->lock);
    if (j->hooks.on_token && !j->hooks.on_token(j->hooks.context, &sampled))
        job_end(j, FINISH_STOPPED);
    else if (j->result.n_generated_tokens == j->max_tokens)
        job_end(j, FINISH_MAX_TOKENS);
    else if ((int)j->tokens.count == engine_context_tokens(s->engine))
        job_end(j, FINISH_CONTEXT);
    return true;
}

bool job_keep_at_checkpoints(scheduler *s, job *j, int start, error *err)
{
    for (int checkpoint = start;;) {
        checkpoint = prefix_cache_next_checkpoint(s->cache, &j->cursor, checkpoint);
        if (checkpoint > sequence_length(j->sequence))
            return true;
        if (!prefix_cache_keep(s->cache, &j->cursor, j->sequence, checkpoint, false, err))
            return false;
    }
}

void scheduler_count_step(scheduler *s, int n_prefilled, double seconds, double pass_seconds)
{
    scheduler_stats *n = &s->stats;
    bool streams = engine_memory(s->engine)->cache_bytes > 0;
    expert_stats experts = streams ? engine_expert_stats(s->engine) : (expert_stats){0};
    pthread_mutex_lock(&s->lock);
    n->experts = experts;
    *(n_prefilled ? &n->n_prefill_steps : &n->n_decode_steps) += 1;
    *(n_prefilled ? &n->prefill_seconds : &n->decode_seconds) += seconds;
    n->n_prefilled_tokens += (uint64_t)n_prefilled;
    n->drafter_seconds += pass_seconds;
    pthread_mutex_unlock(&s->lock);
}

bool scheduler_any_is_decoding(const scheduler *s)
{
    bool found = false;
    for (int i = 0; i < s->n_running; i++)
        found = found || job_is_decoding(s->running[i]);
    return found;
}

static bool is_cancelled(scheduler *s, const job *j)
{
    pthread_mutex_lock(&s->lock);
    bool cancelled = j->cancelled;
    pthread_mutex_unlock(&s->lock);
    return cancelled;
}

/* Emits a token for the job's first row and for each accepted draft, and forgets the other rows. */
static bool take_turn(scheduler *s, job *j, const draft_turn *turn, const token_draw *first,
                      error *err)
{
    int start = (int)j->tokens.count - 1, n_accepted = 0;
    do {
        if (!job_emit_token(s, j, turn->first_output + n_accepted, n_accepted ? NULL : first, err))
            return false;
        if (!draft_turn_accepts(turn, n_accepted))
            break;
        n_accepted++;
    } while (!j->ended && !is_cancelled(s, j));
    j->result.n_drafted_tokens += turn->n_drafts;
    j->result.n_accepted_tokens += n_accepted;
    pthread_mutex_lock(&s->lock);
    s->stats.n_drafted_tokens += (uint64_t)turn->n_drafts;
    s->stats.n_accepted_tokens += (uint64_t)n_accepted;
    pthread_mutex_unlock(&s->lock);
    return sequence_roll_back(j->sequence, (int)j->tokens.count - 1, err) &&
           job_keep_at_checkpoints(s, j, start, err);
}

/* Drafts go on to a new page only while there is one for every request. */
static draft_turn turn_of(const scheduler *s, job *j, bool has_spare_pages)
{
    int n_tokens = (int)j->tokens.count, context = engine_context_tokens(s->engine);
    int most_length = has_spare_pages ? context : DIV_UP(n_tokens, PAGE_TOKENS) * PAGE_TOKENS;
    int most_tokens = context - n_tokens;
    if (j->max_tokens > 0)
        most_tokens = MIN_OF(most_tokens, j->max_tokens - j->result.n_generated_tokens);
    return (draft_turn){.sequence = j->sequence,
                        .text = &j->tokens,
                        .state = &j->draft,
                        .most_tokens = most_tokens,
                        .most_length = MIN_OF(most_length, context)};
}

/* The masks are worked out while the device runs the step. */
static bool run_turns(scheduler *s, job *const *jobs, draft_turn *turns, int n, token_draw *draws,
                      error *err)
{
    segment segments[ENGINE_MAX_SEQUENCES];
    step_batch all = {.segments = segments, .n_segments = n};
    double start = clock_seconds();
    if (!drafting_propose(&s->drafting, turns, n, segments, err))
        return false;
    for (int i = 0; i < n; i++)
        segments[i].inputs = jobs[i]->inputs;
    double submitted_at = clock_seconds();
    if (!engine_submit(s->engine, &all, err))
        return false;
    for (int i = 0; i < n; i++)
        for (int row = 0; row <= turns[i].n_drafts; row++)
            draws[turns[i].first_output + row] =
                row ? (token_draw){sampler_params(jobs[i]->sampler, row), ban_mask(jobs[i])}
                    : job_next_draw(jobs[i]);
    if (!engine_collect(s->engine, draws, err))
        return false;
    double end = clock_seconds();
    drafting_observe(&s->drafting, &turns[n - 1], end - submitted_at);
    scheduler_count_step(s, 0, end - start, s->drafting.pass_seconds);
    s->decode_due_at = MIN_OF(s->decode_due_at, start) + (end - start) / s->decode_share;
    return true;
}

/* Returns whether a step ran. */
static bool decode(scheduler *s)
{
    job *jobs[ENGINE_MAX_SEQUENCES];
    draft_turn turns[ENGINE_MAX_SEQUENCES];
    bool has_spare_pages = scheduler_pages_left(s, ROLLBACK_ROWS) >= 0;
    int n = 0;
    error err;
    for (int i = 0; i < s->n_running; i++) {
        job *j = s->running[i];
        if (!job_is_decoding(j) || j->ended || j->in_paused_step)
            continue;
        if (!sequence_reserve(j->sequence, (int)j->tokens.count, &err)) {
            job_fail(s, j, &err);
            continue;
        }
        jobs[n] = j;
        turns[n++] = turn_of(s, j, has_spare_pages);
    }
    token_draw draws[DECODE_ROWS];
    bool ran = n > 0 && run_turns(s, jobs, turns, n, draws, &err);
    for (int i = 0; i < n; i++)
        if (!ran || !take_turn(s, jobs[i], &turns[i], &draws[turns[i].first_output], &err))
            job_fail(s, jobs[i], &err);
    return ran;
}

void scheduler_decode_while_due(void *context)
{
    scheduler *s = context;
    while (clock_seconds() >= s->decode_due_at && scheduler_pages_left(s, 0) >= 0 && decode(s))
        scheduler_finish_ended(s);
}

void scheduler_advance(scheduler *s)
{
    bool any_is_behind = scheduler_any_is_behind(s);
    if (!any_is_behind || !scheduler_any_is_decoding(s))
        s->decode_due_at = clock_seconds();
    decode(s);
    if (!any_is_behind)
        return;
    if (s->decode_share > 0)
        scheduler_decode_while_due(s);
    scheduler_catch_up(s);
}
