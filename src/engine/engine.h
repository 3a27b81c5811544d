/* A model loaded on a device, and the sequences that run on it. One thread at a time uses an
 * engine. To generate text, use scheduler.h, which is built on this. */
#ifndef RORQUAL_ENGINE_ENGINE_H
#define RORQUAL_ENGINE_ENGINE_H

#include "backend/backend.h"
#include "model/model.h"
#include "runtime/offload/stats.h"

enum { ENGINE_MAX_SEQUENCES = 16, ENGINE_MAX_CHECKPOINTS = 8, ENGINE_MAX_PREFILL_ROWS = 16384 };

/* Zero chooses, in every field. */
typedef struct {
    const char *backend; /* as backend_open() takes it */
    int n_threads;
    bool exact;
    int context_tokens;       /* of one sequence; by default the largest that fits */
    uint64_t memory_bytes;    /* the whole budget; by default what the device has free */
    uint64_t front_end_bytes; /* of the host's memory, which the caller will take as it runs */
    int n_sequences;          /* at once; by default 1 */
    int prefill_rows;         /* the longest prefill step */
    bool all_logits;          /* engine_append() will be asked for the logits of many rows */
    progress loading;
    const char *draft;       /* auto, off, lookup, or a support file: see draft/setup.h */
    const char *draft_found; /* a support file that auto may use */
    int fixed_drafts;        /* verify up to this many for a request, whether or not it pays */
    bool stream_experts;     /* even if they fit */
    const char *hybrid;      /* auto, on or off: whether the CPU computes experts for a card */
    const char *hot_experts_folder; /* where streaming remembers them; NULL for nowhere */
    const char *tuning_folder;      /* where `rorqual tune` saves; a split does not use it */
    const char *tuning;             /* in place of what is saved: see saved_tuning.h */
    const char *as_card;            /* see backend_options */
    struct rank_group *group;       /* of several ranks: see ranks.h */
    uint64_t probe_bytes;           /* see backend_options */
    bool lists_ranks;               /* engine_plan_memory() also logs each rank's share */
} engine_options;

/* Everything is counted before anything is allocated. */
typedef struct {
    const char *backend;
    const fusion_rule *rules;
    const tunable *tunables;
    bool exact;
    device_info device;
    backend_limits limits; /* max_tokens is the context */
    int prefill_rows;
    uint64_t budget_bytes;
    uint64_t weight_bytes, scratch_bytes, load_bytes;
    uint64_t ring_bytes;     /* of all sequences */
    uint64_t page_bytes;     /* of all pages, which are committed as they fill */
    uint64_t snapshot_bytes; /* what the prefix cache may hold, always in the host's memory */
    uint64_t host_bytes;     /* the program, its vocabulary and its buffers */
    uint64_t total_bytes;    /* the peak that counts against the budget */
    /* The expert cache, and the experts behind it. Both are 0 if the experts are resident. */
    uint64_t cache_bytes, streamed_bytes;
    bool fits_if_raised; /* they would be resident after device.raise_command */
} memory_plan;

typedef struct engine engine;
typedef struct sequence sequence;

/* Loads nothing. If the model does not fit, this fails with ERR_MEMORY and leaves the smallest
 * plan in `out`. */
bool engine_plan_memory(const model *m, const engine_options *options, memory_plan *out,
                        error *err);

/* The model must outlive the engine. */
bool engine_open(const model *m, const engine_options *options, engine **out, error *err);
void engine_close(engine *e); /* takes NULL; ends its sequences */

const model *engine_model(const engine *e);
const memory_plan *engine_memory(const engine *e);
/* Has another engine stream its experts, and round them, as this one does. */
void engine_keep_mode(const engine *e, engine_options *options);
int engine_context_tokens(const engine *e);
int engine_most_sequences(const engine *e);
int engine_most_shared_rows(const engine *e); /* of a prefill step with several sequences */
expert_stats engine_expert_stats(engine *e);  /* since it was opened */
/* Refuses a token that is not in the vocabulary. Any thread. */
bool engine_check_tokens(const engine *e, const int32_t *tokens, int n_tokens, error *err);

/* An empty sequence, or NULL if all n_sequences are in use. */
sequence *sequence_open(engine *e);
void sequence_close(sequence *s); /* takes NULL */
int sequence_length(const sequence *s);

/* Forgets the tokens from `length` on. Fails, changing nothing, if that is neither 0 nor within
 * ROLLBACK_ROWS of the longest that the sequence has been, or reaches into cached state, or with a
 * recurrent state, before the last decode step. */
bool sequence_roll_back(sequence *s, int length, error *err);

typedef struct {
    const int32_t *tokens;
    int n_tokens;
    int n_decoded; /* feed this many of the last tokens one at a time, in decode steps */
    int n_logits;  /* how many of the last tokens need logits */
    /* Gets each of those rows, in order; `logits` lasts for the call. Returning false cancels. */
    bool (*on_logits)(void *context, int position, const float *logits);
    void *context;
    progress report; /* in tokens, after each step */
} append_request;

/* Runs the tokens in as many steps as they need. A token outside the vocabulary or a full context
 * is refused before the first. After a later failure the sequence must be emptied. */
bool engine_append(sequence *s, const append_request *request, error *err);

/* One sequence's part of a step. */
typedef struct {
    sequence *sequence;
    const int32_t *tokens;
    int n_tokens;
    int n_outputs; /* how many of the last tokens need logits */
    /* If the main pass has inputs: one row of each, end to end, for all of these tokens. */
    const float *inputs;
} segment;

/* One step, as backend.h defines it, with segments of different sequences. A prefill step has up to
 * limits.n_rows tokens. A decode step has ROLLBACK_ROWS at most in each segment, and
 * DECODE_ROWS in all. Outputs are numbered across the segments, and last until the next step. */
typedef struct {
    bool prefill;
    const segment *segments;
    int n_segments;
    /* If set, a prefill step on one device pauses between its layers and calls this, which may run
     * decode steps of other sequences. */
    void (*pause)(void *context);
    void *context;
    /* No logits and no snapshot will be asked for until this many more tokens have followed. */
    int n_following;
} step_batch;

/* How many of the next `n_tokens` of a prompt can leave out the plan's tail, if nothing is asked
 * for before their end. */
int engine_skippable(const engine *e, int n_tokens);

/* Token t is allowed if bit t % 32 of word t / 32 is set. NULL allows all. */
typedef const uint32_t *token_mask;

/* How an output's token is chosen. All zeros takes the largest logit. */
typedef struct {
    sample_params params;
    token_mask allowed;
} token_draw;

/* The device works from the first of these to the second, and the batch must last as long. `draws`
 * has one for each output, up to DECODE_ROWS, or is NULL. On failure no sequence has grown, and a
 * prefill step that failed while it ran has emptied its sequences. */
bool engine_submit(engine *e, const step_batch *b, error *err);
bool engine_collect(engine *e, const token_draw *draws, error *err);
/* Both at once. */
bool engine_step(engine *e, bool prefill, const segment *segments, int n_segments, error *err);
/* Chooses one output's token anew, from `logits` if that is not NULL. */
bool engine_redraw(engine *e, int output, const token_draw *how, const float *logits, error *err);

/* Both fail if a logit of that output is not finite, or no token is allowed. The first copies no
 * logits from the device. `out` of the second has room for the model's n_vocab. */
bool engine_token(const engine *e, int output, int32_t *out, error *err);
bool engine_logits(engine *e, int output, float *out, error *err);

/* The first rows of a kept value of the last step. */
bool engine_read_value(engine *e, value v, int n_rows, void *out, error *err);

typedef struct {
    sequence *sequence;
    int32_t token; /* the one that was just chosen, or that the pass before proposed */
    int n_ahead;   /* the passes before this one in a chain */
} draft_segment;

/* One pass of the plan's drafter, with plan.drafter.n_rows rows for each segment and DECODE_ROWS at
 * most in all. No sequence grows. Read the results with engine_read_value(). */
bool engine_draft(engine *e, const draft_segment *segments, int n_segments, error *err);

#endif
