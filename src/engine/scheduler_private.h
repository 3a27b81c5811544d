/* Shared by scheduler.c (the queue), scheduler_steps.c (replies) and scheduler_prompts.c. */
#ifndef RORQUAL_ENGINE_SCHEDULER_PRIVATE_H
#define RORQUAL_ENGINE_SCHEDULER_PRIVATE_H

#include "engine/cache/prefix_cache.h"
#include "engine/draft/drafting.h"
#include "engine/scheduler.h"
#include "engine/state.h"

#include <pthread.h>

typedef struct job {
    struct job *next; /* while it waits */
    request_id id;
    bool cancelled; /* guarded by the lock; apart from the flags below, which may be read as one */
    request_hooks hooks;
    int max_tokens;
    sampler *sampler;
    sampler *scorer; /* for on_prompt_token(), which has had this many */
    int n_scored;
    float *inputs;
    token_list tokens; /* the prompt, then the reply */
    sequence *sequence;
    cache_cursor cursor;
    draft_state draft;
    int n_prefilled;
    bool ended;
    bool in_paused_step; /* so it cannot leave yet */
    double submitted_at, started_at, first_token_at;
    expert_stats experts_before; /* its first token */
    request_result result;
} job;

struct scheduler {
    engine *engine;
    prefix_cache *cache;
    int max_waiting;
    float *logits; /* two rows */
    drafting drafting;
    double decode_share, decode_due_at;   /* while a prompt is read */
    double rest_seconds_owed, rest_ratio; /* to a step's time */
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

static inline void job_end(job *j, finish_reason reason)
{
    j->ended = true;
    j->result.reason = reason;
}

static inline int job_tokens_behind(const job *j)
{
    return (int)j->tokens.count - sequence_length(j->sequence);
}

static inline bool job_is_decoding(const job *j)
{
    return j->result.n_generated_tokens > 0 && job_tokens_behind(j) == 1;
}

/* ---- scheduler.c ---- */

void job_fail(scheduler *s, job *j, const error *err);

/* If each running request grew by this much. A page that several share counts for each of them,
 * so the cache can always give up the rest. */
int scheduler_pages_left(const scheduler *s, int n_more_tokens);

/* Finishes the requests that have ended. Returns whether there were any. */
bool scheduler_finish_ended(scheduler *s);

/* ---- scheduler_steps.c ---- */

/* Runs a decode step for the requests that are ready, and lets the others catch up a little. */
void scheduler_advance(scheduler *s);
/* Between two steps or two layers of a prefill, so that replies keep streaming. */
void scheduler_decode_while_due(void *context);
bool scheduler_any_is_decoding(const scheduler *s);
void scheduler_count_step(scheduler *s, int n_prefilled, double seconds, double pass_seconds);

token_draw job_next_draw(const job *j);
/* `first` is how the step drew this output, if it knew the job's mask; otherwise NULL. */
bool job_emit_token(scheduler *s, job *j, int output, const token_draw *first, error *err);
/* After the job's sequence has grown from `start`. Accepted drafts may have passed a checkpoint,
 * and a prefill step those that it kept. */
bool job_keep_at_checkpoints(scheduler *s, job *j, int start, error *err);

/* ---- scheduler_prompts.c ---- */

bool scheduler_any_is_behind(const scheduler *s);
/* One step of prompts, or a piece of a cache read. */
void scheduler_catch_up(scheduler *s);

#endif
