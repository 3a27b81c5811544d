/* Progress on standard error. Short work shows nothing; a log file gets a line now and then. */
#ifndef RORQUAL_CLI_CORE_PROGRESS_BAR_H
#define RORQUAL_CLI_CORE_PROGRESS_BAR_H

#include "base/progress.h"

/* Starts with a label and zeros. It erases itself when the work is done, and can be used again. */
typedef struct {
    const char *label;
    bool counts_bytes; /* then it shows the amount and the speed too */
    double started, next_draw;
    uint64_t done_at_start;
    bool on_screen;
} progress_bar;

void progress_bar_update(progress_bar *bar, uint64_t done, uint64_t total);
void progress_bar_end(progress_bar *bar);

/* A report that updates the bar. */
progress progress_bar_report(progress_bar *bar);

#endif
