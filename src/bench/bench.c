#include "bench/bench.h"

#include "base/clock.h"
#include "base/random.h"
#include "base/util.h"
#include "bench/energy.h"
#include "engine/engine_private.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    DEFAULT_STEPS = 128,
    FEWEST_STEPS = 4,
    WARM_UP_STEPS = 2,
    WARM_UP_TOKENS = 32,
    BLOCK_STEPS = 32,
    PROFILED_STEPS = 8,
    MOST_PROFILED_ROWS = 4096,
    SHORT_TURN_ROWS = 20,
    TURN_ROWS = 200,
    /* For each decode step that would be timed. Chance makes a run's speed vary. */
    DRAFTED_TOKENS = 8,
    DRAFTED_WARM_UP_TOKENS = 2,
};

/* A slow device stops a measurement after this long. */
static const double patience_seconds = 5;
static const double energy_seconds = 1.5;

typedef struct {
    const bench_options *options;
    engine *engine;
    sequence *trunk; /* the first stream; the others are copies of it */
    uint8_t *snapshot;
    int32_t *tokens; /* room for one prefill step */
    random_source random;
    step_profile profiles[N_PROFILES];
    drafting drafting;
    error *err;
} bench;

/* Random, so that rows route to different experts, as those of different requests do. */
static const int32_t *draw_tokens(bench *b, int n)
{
    for (int i = 0; i < n; i++)
        b->tokens[i] = random_below(&b->random, b->engine->model->n_vocab);
    return b->tokens;
}

static bool greedy_step(bench *b, bool prefill, sequence *const *streams, int n_streams, int n_rows)
{
    const int32_t *tokens = draw_tokens(b, n_streams * n_rows);
    int n_outputs = prefill ? 1 : n_rows;
    segment segments[ENGINE_MAX_SEQUENCES];
    for (int i = 0; i < n_streams; i++)
        segments[i] = (segment){streams[i], tokens + i * n_rows, n_rows, n_outputs, NULL};
    bool ok = engine_step(b->engine, prefill, segments, n_streams, b->err);
    int32_t best;
    for (int i = 0; ok && i < n_streams * n_outputs; i++)
        ok = engine_token(b->engine, i, &best, b->err);
    return ok;
}

static bool skipping_step(bench *b, sequence *s, int n_rows, int n_following)
{
    segment rows = {s, draw_tokens(b, n_rows), n_rows, 0, NULL};
    step_batch batch = {true, &rows, 1, .n_following = n_following};
    return engine_submit(b->engine, &batch, b->err) && engine_collect(b->engine, NULL, b->err);
}

static bool prefill_to(bench *b, sequence *s, int depth, progress report)
{
    for (int start = s->length; s->length < depth;) {
        int n_left = depth - s->length, n_skippable = engine_skippable(b->engine, n_left);
        int n = MIN_OF(n_skippable ? n_skippable : n_left, b->engine->memory.prefill_rows);
        if (!(n_skippable ? skipping_step(b, s, n, n_left - n) : greedy_step(b, true, &s, 1, n)))
            return false;
        if (!progress_report(report, (uint64_t)(s->length - start), (uint64_t)(depth - start)))
            return error_set(b->err, ERR_CANCELLED, "cancelled");
    }
    return true;
}

/* A fast device also runs a step of each length that will be timed, to build its kernels. */
static bool warm_up(bench *b, const int *depths, int n_depths)
{
    int rows = b->engine->memory.prefill_rows;
    double seconds = 0;
    for (int i = 0; i < 2 && seconds < patience_seconds; i++) {
        double start = clock_seconds();
        if (!prefill_to(b, b->trunk, MIN_OF(WARM_UP_TOKENS, depths[0]), (progress){0}) ||
            !sequence_roll_back(b->trunk, 0, b->err))
            return false;
        seconds = clock_seconds() - start;
    }
    for (int i = 0; i < n_depths && seconds < patience_seconds / 10; i++) {
        int stretch = depths[i] - (i ? depths[i - 1] : 0);
        int n_tokens = MIN_OF(stretch, rows + stretch % rows);
        if (!prefill_to(b, b->trunk, n_tokens, (progress){0}) ||
            !sequence_roll_back(b->trunk, 0, b->err))
            return false;
    }
    return true;
}

static double op_bytes(const plan *p, const op *o, int n_rows, int n_streams, int length)
{
    return op_weight_bytes(p, o, n_rows) + n_streams * op_state_bytes(p, o, length);
}

static int slowest_first(const void *a, const void *b)
{
    double x = ((const profile_line *)a)->seconds, y = ((const profile_line *)b)->seconds;
    return (x < y) - (x > y);
}

static bool profile(bench *b, int kind, sequence *const *streams, int n_rows, bench_result *result)
{
    runner *r = &b->engine->runner;
    step_profile *out = &b->profiles[kind];
    result->profiles[kind] = out;
    if (!runner_start_profile(r, b->err))
        return false;
    double start = clock_seconds();
    int n_steps = 0, length = streams[0]->length;
    bool ok, prefill = profile_is_prefill(kind);
    do
        ok = greedy_step(b, prefill, streams, prefill ? 1 : result->streams, n_rows) &&
             (kind != PROFILE_BLOCK || sequence_roll_back(streams[0], length, b->err));
    while (++n_steps < PROFILED_STEPS && ok && !prefill && clock_seconds() - start < 1);
    ok = ok && runner_end_profile(r, out, b->err);
    for (profile_line *line = out->lines; line < out->lines + out->n_lines; line++) {
        line->n_stages = DIV_UP(line->n_stages, n_steps);
        line->seconds /= n_steps;
        line->bytes /= n_steps;
        for (int i = 0; i < line->n_kernels; i++)
            line->kernel_seconds[i] /= n_steps;
    }
    qsort(out->lines, (size_t)out->n_lines, sizeof *out->lines, slowest_first);
    return ok;
}

static int steps_wanted(const bench_options *options)
{
    return options->n_decode_steps ? options->n_decode_steps : DEFAULT_STEPS;
}

static bool time_decoding(bench *b, sequence *const *streams, bench_result *r)
{
    for (int i = 0; i < WARM_UP_STEPS; i++)
        if (!greedy_step(b, false, streams, r->streams, 1))
            return false;
    expert_stats before = engine_expert_stats(b->engine);
    double start = clock_seconds(), seconds = 0;
    while (r->n_decode_steps < steps_wanted(b->options) &&
           (b->options->n_decode_steps || r->n_decode_steps < FEWEST_STEPS ||
            seconds < patience_seconds)) {
        if (!greedy_step(b, false, streams, r->streams, 1))
            return false;
        r->n_decode_steps++;
        seconds = clock_seconds() - start;
    }
    r->decode_experts = expert_stats_since(engine_expert_stats(b->engine), before);
    const plan *p = &b->engine->model->plan;
    const memory_plan *m = &b->engine->memory;
    for (int i = 0; i < p->passes[PASS_MAIN].end_op; i++)
        r->step_bytes += op_bytes(p, &p->ops[i], r->streams, r->streams, r->depth);
    r->decode_tps = r->streams * r->n_decode_steps / seconds;
    r->bandwidth_share = r->step_bytes * r->n_decode_steps / seconds / m->device.bytes_per_second;
    r->memory_bytes = m->weight_bytes + m->cache_bytes + m->scratch_bytes + m->ring_bytes +
                      (uint64_t)engine_pages_used(b->engine) * p->page_bytes;
    return true;
}

/* A card's count moves in jumps of up to 0.1 s, so this runs from one jump to another. It also
 * reads slowly, so not after every step. */
static bool measure_energy(bench *b, sequence *const *streams, bench_result *r)
{
    energy_meter meter;
    bool ok = true, tells = energy_meter_open(&meter, &b->engine->memory, "");
    double start = clock_seconds(), last = tells ? energy_meter_read(&meter) : 0, first = -1;
    int length = streams[0]->length;
    for (int n_steps = 0; ok && tells && clock_seconds() < start + energy_seconds; n_steps++) {
        ok = greedy_step(b, false, streams, r->streams, 1);
        for (int i = 0; ok && i < r->streams; i++)
            ok = sequence_roll_back(streams[i], length, b->err);
        double joules = n_steps % 4 ? last : energy_meter_read(&meter);
        if (joules > last && first < 0) {
            first = joules;
            n_steps = 0;
        } else if (joules > last) {
            r->joules_per_token = (joules - first) / n_steps / r->streams;
        }
        last = joules;
    }
    energy_meter_close(&meter);
    return ok;
}

static bool time_blocks(bench *b, bench_result *r)
{
    int length = b->trunk->length, n_steps = -1; /* the first one warms up */
    double start = 0, seconds = 0;
    while (n_steps < BLOCK_STEPS && seconds < patience_seconds / 2) {
        if (!greedy_step(b, false, &b->trunk, 1, BENCH_BLOCK_ROWS) ||
            !sequence_roll_back(b->trunk, length, b->err))
            return false;
        if (++n_steps == 0)
            start = clock_seconds();
        seconds = clock_seconds() - start;
    }
    r->block_cost = seconds / n_steps * r->decode_tps;
    return true;
}

static bool time_steps(bench *b, sequence *const *streams, bench_result *r)
{
    if (!time_decoding(b, streams, r) || (r->streams == 1 && !time_blocks(b, r)) ||
        (b->options->measures_energy && !measure_energy(b, streams, r)))
        return false;
    return !b->options->profile ||
           ((r->streams > 1 || profile(b, PROFILE_BLOCK, streams, BENCH_BLOCK_ROWS, r)) &&
            profile(b, PROFILE_DECODE, streams, 1, r));
}

/* A first request builds the graphs and times the steps, as a server's first requests do. */
static bool time_drafting(bench *b, sequence *const *streams, int index, bench_result *r)
{
    const bench_options *o = b->options;
    draft_bench_options run = {o->acceptances[index], DRAFTED_WARM_UP_TOKENS * steps_wanted(o),
                               o->n_decode_steps ? 0 : 2 * patience_seconds};
    if (!draft_bench(&b->drafting, streams, r->streams, run, &r->drafting[index], b->err))
        return false;
    run.n_tokens = DRAFTED_TOKENS * steps_wanted(o);
    return draft_bench(&b->drafting, streams, r->streams, run, &r->drafting[index], b->err);
}

/* Times plain steps, or drafting at the acceptance with this index. Leaves the trunk as it was. */
static bool measure_streams(bench *b, int index, bench_result *r)
{
    sequence *streams[ENGINE_MAX_SEQUENCES] = {b->trunk};
    bool ok = true;
    for (int i = 1; ok && i < r->streams; i++) {
        streams[i] = sequence_open(b->engine);
        ok = sequence_copy(streams[i], b->trunk, b->err);
    }
    ok = ok && (b->options->n_acceptances ? time_drafting(b, streams, index, r)
                                          : time_steps(b, streams, r));
    for (int i = 1; i < r->streams; i++)
        sequence_close(streams[i]);
    return ok && sequence_restore(b->trunk, r->depth, b->snapshot, b->err);
}

/* Leaves the trunk as it was. */
static bool profile_prefills(bench *b, bench_result *r)
{
    int most = MIN_OF(MIN_OF(b->engine->memory.prefill_rows, MOST_PROFILED_ROWS), r->depth);
    const int rows[N_PROFILES] = {[PROFILE_SHORT_TURN] = SHORT_TURN_ROWS,
                                  [PROFILE_TURN] = TURN_ROWS,
                                  [PROFILE_PREFILL] = most};
    bool ok = true;
    for (int kind = PROFILE_SHORT_TURN; ok && kind < N_PROFILES; kind++)
        ok = rows[kind] > most || (profile(b, kind, &b->trunk, rows[kind], r) &&
                                   sequence_restore(b->trunk, r->depth, b->snapshot, b->err));
    return ok;
}

static bool measure_depth(bench *b, int depth)
{
    const bench_options *o = b->options;
    int stretch = depth - b->trunk->length;
    expert_stats before = engine_expert_stats(b->engine);
    double start = clock_seconds();
    if (!prefill_to(b, b->trunk, depth, o->prefilling))
        return false;
    double prefill_tps = stretch / (clock_seconds() - start);
    expert_stats experts = expert_stats_since(engine_expert_stats(b->engine), before);

    free(b->snapshot);
    b->snapshot = malloc(snapshot_bytes(&b->engine->model->plan, depth) + 1);
    if (!b->snapshot)
        return error_no_memory(b->err);
    if (!sequence_save(b->trunk, depth, b->snapshot, b->err))
        return false;
    for (int i = 0; i < o->n_streams; i++) {
        bench_result r = {.depth = depth, .streams = o->streams[i], .prefill_tps = prefill_tps};
        r.prefill_experts = experts;
        if (o->profile && i == 0 && !profile_prefills(b, &r))
            return false;
        for (int k = 0; k < MAX_OF(o->n_acceptances, 1); k++)
            if (!measure_streams(b, k, &r))
                return false;
        o->on_result(o->context, &r);
    }
    return true;
}

static bool measure(bench *b, const int *depths, int n_depths, double load_seconds)
{
    engine *e = b->engine;
    b->trunk = sequence_open(e);
    drafting_init(&b->drafting, e);
    b->tokens = calloc((size_t)e->memory.limits.n_rows, sizeof *b->tokens);
    if (!b->tokens)
        return error_no_memory(b->err);
    bench_setup setup = {e->memory.backend, e->memory.device.description, load_seconds,
                         e->memory.device.bytes_per_second, &e->memory};
    if (b->options->on_setup)
        b->options->on_setup(b->options->context, &setup);
    bool ok = warm_up(b, depths, n_depths);
    for (int i = 0; ok && i < n_depths; i++)
        ok = measure_depth(b, depths[i]);
    return ok;
}

static int rising(const void *a, const void *b)
{
    return *(const int *)a - *(const int *)b;
}

static bool check_list(const char *name, const int *list, int n, int most, error *err)
{
    if (n < 1 || n > BENCH_MAX_POINTS)
        return error_set(err, ERR_INPUT, "give 1 to %d values for %s", BENCH_MAX_POINTS, name);
    for (int i = 0; i < n; i++)
        if (list[i] < 1 || list[i] > most)
            return error_set(err, ERR_INPUT, "%s is %d; here it must be from 1 to %d", name,
                             list[i], most);
    return true;
}

bool bench_run(const model *m, const bench_options *options, error *err)
{
    engine_options wanted = options->engine;
    wanted.probe_bytes = options->n_acceptances == 0 && !options->skips_bandwidth ? UINT64_MAX : 0;
    wanted.hot_experts_folder = NULL; /* random tokens must neither use nor replace the user's */
    int context = wanted.context_tokens ? wanted.context_tokens : m->max_context_tokens;
    if (options->n_decode_steps < 0 || options->n_decode_steps > context)
        return error_set(err, ERR_INPUT, "%d decode steps do not fit a context of %d tokens",
                         options->n_decode_steps, context);
    int margin = WARM_UP_STEPS + steps_wanted(options) + BENCH_BLOCK_ROWS + PROFILED_STEPS;
    if (options->n_acceptances > 0)
        margin = (DRAFTED_WARM_UP_TOKENS + DRAFTED_TOKENS) * steps_wanted(options) + DECODE_ROWS;
    if (!check_list("the depth", options->depths, options->n_depths, context - margin, err) ||
        !check_list("the stream count", options->streams, options->n_streams, ENGINE_MAX_SEQUENCES,
                    err))
        return false;

    int depths[BENCH_MAX_POINTS], n_depths = 1;
    memcpy(depths, options->depths, (size_t)options->n_depths * sizeof *depths);
    qsort(depths, (size_t)options->n_depths, sizeof *depths, rising);
    for (int i = 1; i < options->n_depths; i++)
        if (depths[i] != depths[n_depths - 1])
            depths[n_depths++] = depths[i];
    int deepest = depths[n_depths - 1];
    if (options->profile)
        margin = MAX_OF(margin, MIN_OF(MOST_PROFILED_ROWS, deepest));
    if (!wanted.context_tokens)
        wanted.context_tokens = MIN_OF(deepest + margin, context);
    wanted.n_sequences = 1;
    for (int i = 0; i < options->n_streams; i++)
        wanted.n_sequences = MAX_OF(wanted.n_sequences, options->streams[i]);

    bench b = {.options = options, .random = {1}, .err = err};
    double start = clock_seconds();
    bool ok = engine_open(m, &wanted, &b.engine, err) &&
              measure(&b, depths, n_depths, clock_seconds() - start);
    engine_close(b.engine);
    free(b.snapshot);
    free(b.tokens);
    return ok;
}
