#include "tune/tune.h"

#include "base/util.h"
#include "bench/bench.h"
#include "check/check.h"
#include "engine/saved_tuning.h"

#include <math.h>

enum { BENCH_MARGIN = 256, DEEPEST = 4096 + BENCH_MARGIN, STREAMS = 8 };
enum { SHORT_TURN = 24, LONG_TURN = 128 }; /* tokens of a prompt that follows a cached one */

/* Baselines must reach the same depth, to be compared. */
static const check_pace baseline_pace = {.seconds = 60}, audit_pace = {.seconds = 2};

/* Sums of the logarithms of speeds: of prefill, and of decode alone, drafted and in a batch. */
typedef struct {
    double sums[2];
    int counts[2];
} speeds;

typedef struct {
    model *model;
    const tune_options *options;
    const tunable *table;
    buffer text;
    check_baseline audited; /* the last that passed an audit */
} tuner;

static int deepest_of(const tuner *t)
{
    int context = t->options->engine.context_tokens;
    return MIN_OF(MIN_OF(context ? context : DEEPEST, DEEPEST), t->model->max_context_tokens);
}

static engine_options options_for(tuner *t, const tuning *chosen)
{
    engine_options o = t->options->engine;
    tuning_format(t->table, chosen, &t->text);
    o.tuning = buffer_span(&t->text).data;
    o.hot_experts_folder = NULL;
    o.draft = "off";
    o.context_tokens = deepest_of(t);
    return o;
}

static bool find_fault(const check_audit *a, error *err)
{
    for (step_kind kind = STEP_PREFILL; kind <= STEP_DECODE; kind++) {
        if (*a->departures[kind])
            return error_set(err, ERR_DEVICE, "%s", a->departures[kind]);
        if (a->logits_differ[kind])
            return error_set(err, ERR_DEVICE, "its fused %s kernels give other logits",
                             step_kind_name(kind));
    }
    return true;
}

static bool has_same_logits(const check_baseline *a, const check_baseline *b, int n_vocab)
{
    bool same = a->depth == b->depth;
    for (int i = 0; i < CHECK_N_SPANS; i++)
        for (step_kind kind = STEP_PREFILL; same && kind <= STEP_DECODE; kind++)
            same = memcmp((const void *)a->spans[i].logits[kind],
                          (const void *)b->spans[i].logits[kind],
                          sizeof(float) * CHECK_SPAN * n_vocab) == 0;
    return same;
}

/* An audit is slow, and bits that have passed one need no other. */
static bool check(tuner *t, const tuning *chosen, error *err)
{
    engine_options o = options_for(t, chosen);
    o.all_logits = true;
    engine *e = NULL;
    check_baseline baseline = {0};
    check_audit audit;
    bool ok = engine_open(t->model, &o, &e, err) &&
              check_run_baseline(e, t->options->text, baseline_pace, &baseline, err);
    if (ok)
        engine_keep_mode(e, &o);
    engine_close(e);
    e = NULL;
    if (!ok || has_same_logits(&baseline, &t->audited, t->model->n_vocab)) {
        check_baseline_free(&baseline);
        return ok;
    }
    check_prepare_audit(t->model, &baseline, &o);
    ok = engine_open(t->model, &o, &e, err) &&
         check_run_audit(e, &baseline, o.n_threads, audit_pace, &audit, err) &&
         find_fault(&audit, err);
    engine_close(e);
    check_baseline_free(ok ? &t->audited : &baseline);
    if (ok)
        t->audited = baseline;
    /* The audit's plan keeps every value. */
    return model_keep_layers(t->model, TUNE_LAYERS, ok ? err : &(error){0}) && ok;
}

static void add_speed(speeds *s, bool decode, double speed)
{
    s->sums[decode] += log(speed);
    s->counts[decode]++;
}

static void add_result(void *context, const bench_result *r)
{
    add_speed(context, true, r->decode_tps);
    if (r->streams == 1) {
        add_speed(context, true, r->decode_tps / r->block_cost);
        add_speed(context, false, r->prefill_tps);
    }
}

/* Adds to `out`. */
static bool measure(tuner *t, const tuning *chosen, speeds *out, error *err)
{
    int deepest = deepest_of(t) - BENCH_MARGIN;
    int depths[] = {MIN_OF(SHORT_TURN, deepest), MIN_OF(SHORT_TURN + LONG_TURN, deepest), deepest};
    int streams[] = {1, STREAMS};
    bench_options o = {options_for(t, chosen),
                       depths,
                       streams,
                       COUNT_OF(depths),
                       COUNT_OF(streams),
                       .n_decode_steps = 64,
                       .skips_bandwidth = true,
                       .on_result = add_result,
                       .context = out};
    return bench_run(t->model, &o, err);
}

/* The geometric mean over the steps that the tunable affects. */
static double gain_of(const tunable *row, const speeds *s, const speeds *before)
{
    double sum = 0;
    bool counts[] = {row->in_prefill, row->in_decode};
    for (int i = 0; i < 2; i++)
        sum += counts[i] * (s->sums[i] / s->counts[i] - before->sums[i] / before->counts[i]);
    return exp(sum / MAX_OF(counts[0] + counts[1], 1));
}

/* Clocks drift as a device warms, so a gain must hold when both are timed again. */
static bool try_candidate(tuner *t, int index, int candidate, tuning *best, speeds *fastest,
                          error *err)
{
    const tunable *row = &t->table[index];
    double least = 1 + TUNE_LEAST_GAIN_PERCENT / 100.0;
    tuning tried = *best;
    tried.values[index] = candidate;
    tune_trial trial = {row->name, .value = candidate};
    speeds found = {0};
    error fault;
    if (check(t, &tried, &fault) && measure(t, &tried, &found, &fault))
        trial.gain = gain_of(row, &found, fastest);
    else
        trial.fault = fault.message;
    if (trial.gain >= least) {
        found = *fastest = (speeds){0};
        if (!measure(t, best, fastest, err) || !measure(t, &tried, &found, err))
            return false;
        trial.gain = gain_of(row, &found, fastest);
        trial.wins = trial.gain >= least;
    }
    if (trial.wins) {
        *best = tried;
        *fastest = found;
    }
    t->options->report(t->options->context, &trial);
    return true;
}

static bool search(tuner *t, buffer *out, error *err)
{
    tuning best = {0};
    speeds fastest = {0};
    if (!check(t, &best, err) || !measure(t, &best, &fastest, err))
        return false;
    t->options->report(t->options->context, &(tune_trial){.gain = 1});
    for (int i = 0; t->table[i].name; i++)
        for (int k = 1; k < MAX_CANDIDATES && t->table[i].candidates[k]; k++)
            if (!try_candidate(t, i, t->table[i].candidates[k], &best, &fastest, err))
                return false;
    tuning_format(t->table, &best, out);
    return !out->failed || error_no_memory(err);
}

bool tune_run(model *m, const tune_options *options, buffer *best, error *err)
{
    memory_plan memory;
    if (!model_keep_layers(m, TUNE_LAYERS, err) ||
        !engine_plan_memory(m, &options->engine, &memory, err))
        return false;
    if (!memory.tunables)
        return error_set(err, ERR_UNSUPPORTED, "the %s back end has nothing to tune",
                         memory.backend);
    tuner t = {m, options, .table = memory.tunables};
    bool ok = search(&t, best, err);
    buffer_free(&t.text);
    check_baseline_free(&t.audited);
    return ok;
}
