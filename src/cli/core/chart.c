#include "cli/core/chart.h"

#include "base/util.h"

#include <math.h>

enum { WIDTH = 920, HEIGHT = 420, PLOT_WIDTH = 360, PLOT_TOP = 108, PLOT_HEIGHT = 250, INSET = 26 };

/* Told apart with the common kinds of colour blindness. */
static const char *const colours[] = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"};

typedef struct {
    FILE *out;
    const bench_result *results;
    int n_results;
    bool prefill;
    double left, top_speed;
} panel;

static double speed_of(const panel *p, const bench_result *r)
{
    return p->prefill ? r->prefill_tps : r->decode_tps;
}

static double x_of(const panel *p, int depth)
{
    double low = log(p->results[0].depth), high = log(p->results[p->n_results - 1].depth);
    double share = high > low ? (log(depth) - low) / (high - low) : 0.5;
    return p->left + INSET + share * (PLOT_WIDTH - 2 * INSET);
}

static double y_of(const panel *p, double speed)
{
    return PLOT_TOP + PLOT_HEIGHT * (1 - speed / p->top_speed);
}

static void open_text(FILE *out, double x, double y, const char *attributes)
{
    fprintf(out, "<text x=\"%.1f\" y=\"%.1f\" %s>", x, y, attributes);
}

static void write_text(FILE *out, double x, double y, const char *attributes, const char *text)
{
    open_text(out, x, y, attributes);
    for (; *text; text++) {
        if (*text == '<' || *text == '&' || *text == '>')
            fprintf(out, "&#%d;", *text);
        else
            fputc(*text >= ' ' && *text <= '~' ? *text : '?', out);
    }
    fputs("</text>\n", out);
}

static void draw_speed_axis(panel *p)
{
    double fastest = 1e-3;
    for (int i = 0; i < p->n_results; i++)
        fastest = fmax(fastest, speed_of(p, &p->results[i]));
    double rough = fastest * 1.08 / 5, unit = pow(10, floor(log10(rough)));
    double tick = unit * (rough <= 2 * unit ? 2 : rough <= 5 * unit ? 5 : 10);
    int n_ticks = (int)ceil(fastest * 1.08 / tick);
    p->top_speed = n_ticks * tick;
    for (int i = 0; i <= n_ticks; i++) {
        fprintf(p->out, "<path d=\"M%.1f %.1fh%d\" stroke=\"%s\"/>\n", p->left, y_of(p, i * tick),
                PLOT_WIDTH, i ? "#e4e7eb" : "#8c959f");
        open_text(p->out, p->left - 8, y_of(p, i * tick) + 4, "text-anchor=\"end\"");
        fprintf(p->out, "%g</text>\n", i * tick);
    }
}

static void draw_depth_axis(const panel *p)
{
    double free_from = 0;
    for (int i = 0; i < p->n_results; i++) {
        int depth = p->results[i].depth;
        if (x_of(p, depth) < free_from)
            continue;
        free_from = x_of(p, depth) + 32;
        int shift = depth % (1 << 20) == 0 ? 20 : depth % 1024 == 0 ? 10 : 0;
        open_text(p->out, x_of(p, depth), PLOT_TOP + PLOT_HEIGHT + 18, "text-anchor=\"middle\"");
        fprintf(p->out, "%d%s</text>\n", depth >> shift, shift == 20 ? "M" : shift ? "k" : "");
    }
    write_text(p->out, p->left + 0.5 * PLOT_WIDTH, PLOT_TOP + PLOT_HEIGHT + 42,
               "text-anchor=\"middle\"", "tokens in the context");
}

static void draw_series(const panel *p, int streams, const char *colour)
{
    fprintf(p->out,
            "<g fill=\"%s\"><polyline fill=\"none\" stroke=\"%s\" stroke-width=\"2\" points=\"",
            colour, colour);
    for (const bench_result *r = p->results; r < p->results + p->n_results; r++)
        if (r->streams == streams)
            fprintf(p->out, "%.1f,%.1f ", x_of(p, r->depth), y_of(p, speed_of(p, r)));
    fputs("\"/>\n", p->out);
    for (const bench_result *r = p->results; r < p->results + p->n_results; r++) {
        if (r->streams != streams)
            continue;
        double speed = speed_of(p, r), x = x_of(p, r->depth), y = y_of(p, speed);
        fprintf(p->out, "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3.5\"/>", x, y);
        open_text(p->out, x, y - 9, "text-anchor=\"middle\"");
        fprintf(p->out, "%.*f</text>\n", speed < 100, speed);
    }
    fputs("</g>\n", p->out);
}

static void draw_panel(panel p)
{
    write_text(p.out, p.left, PLOT_TOP - 18,
               "font-size=\"14\" font-weight=\"600\" fill=\"#1f2328\"",
               p.prefill ? "Prefill, tokens/s" : "Decode, tokens/s");
    draw_speed_axis(&p);
    draw_depth_axis(&p);
    /* The first depth holds each stream count once. Prefill is of one stream. */
    int n_series = 1;
    while (!p.prefill && n_series < p.n_results && p.results[n_series].depth == p.results[0].depth)
        n_series++;
    for (int i = 0; i < n_series; i++)
        draw_series(&p, p.results[i].streams, colours[i % COUNT_OF(colours)]);
    if (p.prefill || (n_series == 1 && p.results[0].streams == 1))
        return;
    open_text(p.out, p.left + PLOT_WIDTH, PLOT_TOP - 18, "text-anchor=\"end\"");
    fputs("streams:", p.out);
    for (int i = 0; i < n_series; i++)
        fprintf(p.out, "<tspan dx=\"8\" fill=\"%s\">&#9679; %d</tspan>",
                colours[i % COUNT_OF(colours)], p.results[i].streams);
    fputs("</text>\n", p.out);
}

void chart_write(FILE *out, const char *title, const char *subtitle, const bench_result *results,
                 int n_results)
{
    fprintf(out,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
            "viewBox=\"0 0 %d %d\" font-family=\"Helvetica, Arial, sans-serif\" font-size=\"12\" "
            "fill=\"#57606a\">\n<rect width=\"100%%\" height=\"100%%\" rx=\"8\" fill=\"#fff\"/>\n",
            WIDTH, HEIGHT, WIDTH, HEIGHT);
    write_text(out, 24, 34, "font-size=\"18\" font-weight=\"600\" fill=\"#1f2328\"", title);
    write_text(out, 24, 54, "", subtitle);
    draw_panel((panel){out, results, n_results, .prefill = false, .left = 72});
    draw_panel((panel){out, results, n_results, .prefill = true, .left = 528});
    fputs("</svg>\n", out);
}
