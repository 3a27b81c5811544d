#include "cli/core/chart.h"
#include "cli/core/commands.h"
#include "cli/core/output_file.h"
#include "cli/core/progress_bar.h"
#include "cli/core/startup.h"

#include <inttypes.h>

typedef struct {
    const options *options;
    const model *model;
    char device[256];
    progress_bar bar;
    bench_result results[BENCH_MAX_POINTS * BENCH_MAX_POINTS]; /* their profiles have expired */
    int n_results;
} bench_report;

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
    printf("\n  A %s step of %d row%s takes %.3f ms with each op timed alone\n", phase, p->n_rows,
           p->n_rows == 1 ? "" : "s", total * 1e3);
    printf("  %-38s %5s %10s %7s %10s %8s\n", "op", "count", "ms", "share", "us each", "GB/s");
    for (const profile_line *line = p->lines; line < p->lines + p->n_lines; line++)
        printf("  %-38s %5d %10.3f %6.1f%% %10.1f %8.1f\n", line->name, line->n_ops,
               line->seconds * 1e3, 100 * line->seconds / total, line->seconds * 1e6 / line->n_ops,
               line_gb_per_second(line));
}

static void print_row(const bench_result *r, bool with_heading)
{
    if (with_heading)
        printf("%8s %8s %12s %11s %16s %11s %11s\n", "depth", "streams", "prefill_tps",
               "decode_tps", "bandwidth_share", "block_cost", "memory");
    char block_cost[16] = "-";
    if (r->block_cost > 0)
        snprintf(block_cost, sizeof block_cost, "%.2f", r->block_cost);
    printf("%8d %8d %12.1f %11.2f %15.1f%% %11s %11s\n", r->depth, r->streams, r->prefill_tps,
           r->decode_tps, 100 * r->bandwidth_share, block_cost, size_show(r->memory_bytes).text);
    print_profile("decode", r->decode_profile);
    print_profile("prefill", r->prefill_profile);
    if (r->decode_profile)
        putchar('\n');
}

/* Op names come from the model's code, so they need no escaping. */
static void print_json_profile(const char *key, const step_profile *p)
{
    if (!p)
        return;
    printf(", \"%s\": {\"rows\": %d, \"ops\": [", key, p->n_rows);
    for (const profile_line *line = p->lines; line < p->lines + p->n_lines; line++)
        printf("%s{\"op\": \"%s\", \"count\": %d, \"seconds\": %.6g, \"gb_per_second\": %.6g}",
               line > p->lines ? ", " : "", line->name, line->n_ops, line->seconds,
               line_gb_per_second(line));
    printf("]}");
}

static void print_json(const bench_result *r)
{
    printf("{\"depth\": %d, \"streams\": %d, \"prefill_tps\": %.6g, \"decode_tps\": %.6g, "
           "\"bandwidth_share\": %.6g, \"step_bytes\": %.0f, \"decode_steps\": %d, "
           "\"memory_bytes\": %" PRIu64,
           r->depth, r->streams, r->prefill_tps, r->decode_tps, r->bandwidth_share, r->step_bytes,
           r->n_decode_steps, r->memory_bytes);
    if (r->block_cost > 0)
        printf(", \"block_cost\": %.6g", r->block_cost);
    print_json_profile("decode_profile", r->decode_profile);
    print_json_profile("prefill_profile", r->prefill_profile);
    printf("}\n");
}

static void on_setup(void *context, const bench_setup *setup)
{
    bench_report *report = context;
    progress_bar_end(&report->bar);
    report->bar.label = "prefill";
    snprintf(report->device, sizeof report->device, "%s: %s", setup->backend, setup->device);
    fprintf(stderr, "%s (%s) on %s; loaded in %.1f s; memory reads at %.1f GB/s\n",
            report->model->name, size_show(report->model->file->size_bytes).text, report->device,
            setup->load_seconds, setup->bandwidth_bytes_per_second / 1e9);
}

static void on_result(void *context, const bench_result *result)
{
    bench_report *report = context;
    progress_bar_end(&report->bar);
    if (report->options->json)
        print_json(result);
    else
        print_row(result, report->n_results == 0 || report->options->profile);
    fflush(stdout);
    report->results[report->n_results++] = *result;
}

static bool measure(const options *o, const model *m, FILE *svg, error *err)
{
    bench_report report = {.options = o, .model = m, .bar.label = "loading"};
    bench_options settings = {
        .engine = startup_engine_options(o),
        .depths = o->depths.items,
        .n_depths = o->depths.count,
        .streams = o->streams.items,
        .n_streams = o->streams.count,
        .n_decode_steps = o->decode_steps,
        .profile = o->profile,
        .prefilling = progress_bar_report(&report.bar),
        .on_setup = on_setup,
        .on_result = on_result,
        .context = &report,
    };
    settings.engine.loading = settings.prefilling;
    bool ok = bench_run(m, &settings, err);
    progress_bar_end(&report.bar);
    if (ok && svg)
        chart_write(svg, m->name, report.device, report.results, report.n_results);
    return ok;
}

bool bench_command(const options *o, error *err)
{
    model *m;
    if (!model_open(o->model, &m, err))
        return false;
    output_file svg;
    bool ok = !o->svg ? measure(o, m, NULL, err)
                      : output_file_open(&svg, o->svg, o->model, err) &&
                            output_file_close(&svg, measure(o, m, svg.stream, err), err);
    model_close(m);
    return ok;
}
