/* Measures a model's speed on made-up tokens. docs/performance.md gives the method. */
#ifndef RORQUAL_BENCH_BENCH_H
#define RORQUAL_BENCH_BENCH_H

#include "bench/draft_bench.h"
#include "runtime/profile.h"

enum { BENCH_MAX_POINTS = 16, BENCH_BLOCK_ROWS = 6 };

/* The steps that are profiled. A turn is a short prefill, as after an agent's tool has run. */
enum {
    PROFILE_DECODE,
    PROFILE_BLOCK,
    PROFILE_SHORT_TURN,
    PROFILE_TURN,
    PROFILE_PREFILL,
    N_PROFILES
};

static inline bool profile_is_prefill(int kind)
{
    return kind != PROFILE_DECODE && kind != PROFILE_BLOCK;
}

typedef struct {
    const char *backend;
    const char *device;
    double load_seconds;
    double bandwidth_bytes_per_second; /* 0 where only drafting is timed */
    const memory_plan *memory;
} bench_setup;

typedef struct {
    int depth, streams;
    double prefill_tps;      /* of one stream, from the previous depth to this one */
    double decode_tps;       /* of all streams together */
    double bandwidth_share;  /* step_bytes x steps a second / the measured bandwidth */
    double step_bytes;       /* that one decode step must read */
    double joules_per_token; /* of decoding, by the GPU alone; 0 if it does not tell */
    int n_decode_steps;      /* that were timed */
    double block_cost; /* a step of BENCH_BLOCK_ROWS rows of one sequence, in one-row steps; set
                        * only where streams is 1 */
    uint64_t
        memory_bytes; /* by the memory plan: weights, expert cache, scratch, rings, pages in use */
    const step_profile *profiles[N_PROFILES];      /* or NULL; their lines come slowest first */
    draft_bench_result drafting[BENCH_MAX_POINTS]; /* for each acceptance */
    expert_stats prefill_experts, decode_experts;  /* in the timed stretches, if they stream */
} bench_result;

typedef struct {
    engine_options engine;   /* n_sequences is set here, and so is context_tokens if it is 0 */
    const int *depths;       /* 1 or more tokens each, in any order */
    const int *streams;      /* 1 to ENGINE_MAX_SEQUENCES each */
    int n_depths, n_streams; /* 1 to BENCH_MAX_POINTS */
    int n_decode_steps;      /* 0: 128, or as many as a slow device does in a few seconds */
    bool profile, measures_energy, skips_bandwidth;
    progress prefilling;
    /* Their arguments last for the call. The first may be NULL. */
    void (*on_setup)(void *context, const bench_setup *setup);
    void (*on_result)(void *context, const bench_result *result);
    void *context;
    /* If any are given, only drafting is timed, with each of these percentages of right drafts. */
    const int *acceptances;
    int n_acceptances; /* up to BENCH_MAX_POINTS */
} bench_options;

/* Opens its own engine. Reports each depth, rising, with each stream count. */
bool bench_run(const model *m, const bench_options *options, error *err);

#endif
