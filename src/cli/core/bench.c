#include "cli/core/chart.h"
#include "cli/core/commands.h"
#include "cli/core/output_file.h"
#include "cli/core/progress_bar.h"
#include "cli/core/startup.h"
#include "engine/draft/setup.h"
#include "engine/memory_plan.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    const options *options;
    const model *model;
    char device[256];
    progress_bar bar;
    count_list acceptances;
    /* Drafting is timed first, in a run of its own, and the plain run then fills in the rest. */
    bench_result results[BENCH_MAX_POINTS * BENCH_MAX_POINTS]; /* their profiles have expired */
    int n_results;
} bench_report;

static const char *const profile_names[N_PROFILES] = {[PROFILE_DECODE] = "decode",
                                                      [PROFILE_BLOCK] = "block",
                                                      [PROFILE_SHORT_TURN] = "short_turn",
                                                      [PROFILE_TURN] = "turn",
                                                      [PROFILE_PREFILL] = "prefill"};

static double line_gb_per_second(const profile_line *line)
{
    return line->seconds > 0 ? line->bytes / line->seconds / 1e9 : 0;
}

static void print_profile(const char *phase, const step_profile *p)
{
    if (!p)
        return;
    double total = 0;
    for (int i = 0; i < p->n_lines; i++)
        total += p->lines[i].seconds;
    printf("\n  A %s step of %d row%s takes %.3f ms\n", phase, p->n_rows, p->n_rows == 1 ? "" : "s",
           total * 1e3);
    printf("  %-44s %5s %10s %7s %8s %10s\n", "stage", "count", "ms", "share", "GB/s", "us each");
    for (const profile_line *line = p->lines; line < p->lines + p->n_lines; line++) {
        printf("  %-44s %5d %10.3f %6.1f%% %8.1f %10.1f", line->name, line->n_stages,
               line->seconds * 1e3, 100 * line->seconds / total, line_gb_per_second(line),
               line->seconds * 1e6 / line->n_stages);
        for (int i = 0; line->n_kernels > 1 && i < line->n_kernels; i++)
            printf(" %c %.1f", i ? '+' : '=', line->kernel_seconds[i] * 1e6 / line->n_stages);
        printf("\n");
    }
}

static void print_experts(const char *phase, const expert_stats *s)
{
    char text[128];
    if (s->n_needed > 0)
        printf("  %s %s\n", phase, expert_stats_show(s, text, sizeof text));
}

static double trial_tps(const draft_bench_result *t)
{
    return t->n_tokens / t->seconds;
}

static void print_drafting(const bench_result *r, const count_list *acceptances)
{
    for (int i = 0; i < acceptances->count; i++) {
        const draft_bench_result *t = &r->drafting[i];
        printf("  drafts scripted at %d%%: %.2f tokens/s, %.2f times plain; %d of %d accepted in "
               "%d steps",
               acceptances->items[i], trial_tps(t), trial_tps(t) / r->decode_tps, t->n_accepted,
               t->n_drafted, t->n_steps);
        if (t->n_passes > 0)
            printf("; the drafter ran before %d, for %.3g ms each", t->n_passes,
                   1e3 * t->pass_seconds / t->n_passes);
        putchar('\n');
    }
}

static void print_row(const bench_result *r, const count_list *acceptances, bool with_heading)
{
    if (with_heading)
        printf("%8s %8s %12s %11s %16s %11s %11s\n", "depth", "streams", "prefill_tps",
               "decode_tps", "bandwidth_share", "block_cost", "memory");
    char block_cost[16] = "-";
    if (r->block_cost > 0)
        snprintf(block_cost, sizeof block_cost, "%.2f", r->block_cost);
    printf("%8d %8d %12.1f %11.2f %15.1f%% %11s %11s\n", r->depth, r->streams, r->prefill_tps,
           r->decode_tps, 100 * r->bandwidth_share, block_cost, size_show(r->memory_bytes).text);
    if (r->joules_per_token > 0)
        printf("  the GPU uses %.3g joules a decoded token\n", r->joules_per_token);
    print_experts("prefill", &r->prefill_experts);
    print_experts("decode", &r->decode_experts);
    print_drafting(r, acceptances);
    for (int kind = 0; kind < N_PROFILES; kind++)
        print_profile(profile_is_prefill(kind) ? "prefill" : profile_names[kind],
                      r->profiles[kind]);
    if (r->profiles[PROFILE_DECODE])
        putchar('\n');
}

/* Op names come from the model's code, so they need no escaping. */
static void print_json_profile(const char *key, const step_profile *p)
{
    if (!p)
        return;
    printf(", \"%s_profile\": {\"rows\": %d, \"ops\": [", key, p->n_rows);
    for (const profile_line *line = p->lines; line < p->lines + p->n_lines; line++)
        printf("%s{\"op\": \"%s\", \"count\": %d, \"seconds\": %.6g, \"gb_per_second\": %.6g}",
               line > p->lines ? ", " : "", line->name, line->n_stages, line->seconds,
               line_gb_per_second(line));
    printf("]}");
}

static void print_json_experts(const char *key, const expert_stats *s)
{
    if (s->n_needed > 0)
        printf(", \"%s\": {\"needed\": %" PRIu64 ", \"cached\": %" PRIu64
               ", \"missed_bytes\": %" PRIu64 ", \"read_ahead_bytes\": %" PRIu64
               ", \"read_bytes\": %" PRIu64 ", \"read_seconds\": %.6g, \"wait_seconds\": %.6g"
               ", \"cpu_bytes\": %" PRIu64 ", \"cpu_seconds\": %.6g}",
               key, s->n_needed, s->n_hits, s->missed_bytes, s->hidden_bytes, s->read_bytes,
               s->read_seconds, s->wait_seconds, s->host_bytes, s->host_seconds);
}

static void print_json_drafting(const bench_result *r, const count_list *acceptances)
{
    for (int i = 0; i < acceptances->count; i++) {
        const draft_bench_result *t = &r->drafting[i];
        printf("%s{\"scripted_acceptance\": %.6g, \"decode_tps\": %.6g, \"gain\": %.6g, "
               "\"tokens\": %d, \"steps\": %d, \"drafted\": %d, \"accepted\": %d, "
               "\"drafter_runs\": %d, \"drafter_seconds\": %.6g}%s",
               i == 0 ? ", \"drafting\": [" : ", ", acceptances->items[i] / 100.0, trial_tps(t),
               trial_tps(t) / r->decode_tps, t->n_tokens, t->n_steps, t->n_drafted, t->n_accepted,
               t->n_passes, t->pass_seconds, i == acceptances->count - 1 ? "]" : "");
    }
}

static void print_json(const bench_result *r, const count_list *acceptances)
{
    printf("{\"depth\": %d, \"streams\": %d, \"prefill_tps\": %.6g, \"decode_tps\": %.6g, "
           "\"bandwidth_share\": %.6g, \"step_bytes\": %.0f, \"decode_steps\": %d, "
           "\"memory_bytes\": %" PRIu64,
           r->depth, r->streams, r->prefill_tps, r->decode_tps, r->bandwidth_share, r->step_bytes,
           r->n_decode_steps, r->memory_bytes);
    if (r->block_cost > 0)
        printf(", \"block_cost\": %.6g", r->block_cost);
    if (r->joules_per_token > 0)
        printf(", \"joules_per_token\": %.6g", r->joules_per_token);
    print_json_experts("prefill_experts", &r->prefill_experts);
    print_json_experts("decode_experts", &r->decode_experts);
    print_json_drafting(r, acceptances);
    for (int kind = 0; kind < N_PROFILES; kind++)
        print_json_profile(profile_names[kind], r->profiles[kind]);
    printf("}\n");
}

static void on_setup(void *context, const bench_setup *setup)
{
    bench_report *report = context;
    progress_bar_end(&report->bar);
    report->bar.label = "prefill";
    if (setup->bandwidth_bytes_per_second == 0)
        return;
    snprintf(report->device, sizeof report->device, "%s: %s", setup->backend, setup->device);
    fprintf(stderr, "%s (%s) on %s; loaded in %.1f s; memory reads at %.1f GB/s\n",
            report->model->name, size_show(report->model->file->size_bytes).text, report->device,
            setup->load_seconds, setup->bandwidth_bytes_per_second / 1e9);
    char line[256];
    if (setup->memory->cache_bytes > 0)
        fprintf(stderr, "%s\n", memory_plan_show_streaming(setup->memory, line, sizeof line));
}

static void keep_trials(void *context, const bench_result *result)
{
    bench_report *report = context;
    report->results[report->n_results++] = *result;
}

static void on_result(void *context, const bench_result *plain)
{
    bench_report *report = context;
    bench_result *kept = &report->results[report->n_results++], whole = *plain;
    memcpy(whole.drafting, kept->drafting, sizeof whole.drafting);
    *kept = whole;
    progress_bar_end(&report->bar);
    if (report->options->json)
        print_json(kept, &report->acceptances);
    else
        print_row(kept, &report->acceptances, report->n_results == 1 || report->options->profile);
    fflush(stdout);
}

/* Naming a drafter asks for it to be timed. */
static bool choose_acceptances(const options *o, draft_mode mode, count_list *out, error *err)
{
    bool is_asked = o->acceptances.count > 0 || o->fixed_drafts > 0;
    if (is_asked && mode == DRAFT_OFF)
        return error_set(err, ERR_INPUT, "--acceptance and --drafts do not go with --draft off");
    if (is_asked || mode == DRAFT_LOOKUP || mode == DRAFT_FILE)
        *out = o->acceptances.count > 0 ? o->acceptances : (count_list){{0, 70}, 2};
    return true;
}

/* The plain run then has no drafter at all, for even an idle one adds to each step. */
static bool measure_drafting(bench_report *report, model *m, bench_options settings, error *err)
{
    settings.acceptances = report->acceptances.items;
    settings.n_acceptances = report->acceptances.count;
    settings.engine.fixed_drafts = report->options->fixed_drafts;
    settings.profile = false;
    settings.on_result = keep_trials;
    bool ok = startup_add_drafter(m, &settings.engine, err);
    if (ok && !m->plan.drafter.name)
        fprintf(stderr, "no draft model runs, so the scripted drafts cost nothing to make\n");
    ok = ok && bench_run(m, &settings, err) && model_drop_drafter(m, err);
    report->n_results = 0;
    report->bar.label = "loading";
    return ok;
}

static bool measure(const options *o, model *m, FILE *svg, error *err)
{
    bench_report *report = calloc(1, sizeof *report);
    if (!report)
        return error_no_memory(err);
    report->options = o;
    report->model = m;
    report->bar.label = "loading";
    bench_options settings = {
        .engine = startup_engine_options(o),
        .depths = o->depths.items,
        .n_depths = o->depths.count,
        .streams = o->streams.items,
        .n_streams = o->streams.count,
        .n_decode_steps = o->decode_steps,
        .profile = o->profile,
        .measures_energy = !o->group,
        .prefilling = progress_bar_report(&report->bar),
        .on_setup = on_setup,
        .on_result = on_result,
        .context = report,
    };
    settings.engine.loading = settings.prefilling;
    bool ok = startup_check_device(m, &settings.engine, err) &&
              choose_acceptances(o, draft_mode_of(&settings.engine), &report->acceptances, err) &&
              (report->acceptances.count == 0 || measure_drafting(report, m, settings, err)) &&
              bench_run(m, &settings, err);
    progress_bar_end(&report->bar);
    if (ok && svg)
        chart_write(svg, m->name, report->device, report->results, report->n_results);
    free(report);
    return ok;
}

bool bench_command(const options *o, error *err)
{
    model *m;
    if (!startup_open_model(o, &m, err))
        return false;
    output_file svg;
    bool ok = !o->svg ? measure(o, m, NULL, err)
                      : output_file_open(&svg, o->svg, o->model, err) &&
                            output_file_close(&svg, measure(o, m, svg.stream, err), err);
    model_close(m);
    return ok;
}
