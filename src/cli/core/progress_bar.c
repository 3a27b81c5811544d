#include "cli/core/progress_bar.h"

#include "base/clock.h"
#include "base/size_text.h"

#include <stdio.h>
#include <unistd.h>

enum { CELLS = 30 };
static const double quiet_seconds = 0.3, redraw_seconds = 0.1, log_seconds = 15;

void progress_bar_update(progress_bar *bar, uint64_t done, uint64_t total)
{
    if (done >= total) {
        progress_bar_end(bar);
        return;
    }
    double now = clock_seconds();
    if (bar->started == 0 || done < bar->done_at_start) {
        bar->started = now;
        bar->done_at_start = done;
        bar->next_draw = now + (isatty(STDERR_FILENO) ? quiet_seconds : log_seconds);
    }
    if (now < bar->next_draw || done == bar->done_at_start)
        return;
    double share = (double)done / (double)total;
    long seconds_left =
        (long)((now - bar->started) * (double)(total - done) / (double)(done - bar->done_at_start));
    bar->on_screen = isatty(STDERR_FILENO);
    bar->next_draw = now + (bar->on_screen ? redraw_seconds : log_seconds);
    char cells[CELLS + 1] = "", amount[96] = "";
    int n_cells = bar->counts_bytes ? CELLS / 2 : CELLS; /* to stay within 80 columns */
    for (int i = 0; i < n_cells; i++)
        cells[i] = i < share * n_cells ? '#' : '.';
    if (bar->counts_bytes)
        snprintf(
            amount, sizeof amount, " of %s, %s/s", size_show(total).text,
            size_show((uint64_t)((double)(done - bar->done_at_start) / (now - bar->started))).text);
    fprintf(stderr, "%s%s [%s] %2d%%%s, %ld:%02ld left%s", bar->on_screen ? "\r" : "", bar->label,
            cells, (int)(100 * share), amount, seconds_left / 60, seconds_left % 60,
            bar->on_screen ? "\033[K" : "\n");
}

void progress_bar_end(progress_bar *bar)
{
    if (bar->on_screen)
        fputs("\r\033[K", stderr);
    *bar = (progress_bar){.label = bar->label, .counts_bytes = bar->counts_bytes};
}

static bool report(void *bar, uint64_t done, uint64_t total)
{
    progress_bar_update(bar, done, total);
    return true;
}

progress progress_bar_report(progress_bar *bar)
{
    return (progress){report, bar};
}
