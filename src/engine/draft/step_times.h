/* What decode steps and draft passes of each size take on this device, learnt as they run. */
#ifndef RORQUAL_ENGINE_DRAFT_STEP_TIMES_H
#define RORQUAL_ENGINE_DRAFT_STEP_TIMES_H

#include "plan/plan.h"

typedef struct {
    double bytes; /* of weights that it reads, from which a time is guessed until one is known */
    double seconds;
    int n_timings;
    uint64_t timed_at; /* in steps */
} timing;

typedef struct {
    timing steps[DECODE_ROWS + 1];  /* by rows */
    timing passes[DECODE_ROWS + 1]; /* by sequences */
    uint64_t n_steps;
    int last_rows;
} step_times;

void step_times_init(step_times *t, const plan *p);
void step_times_add_step(step_times *t, int n_rows, double seconds);
void step_times_add_pass(step_times *t, int n_sequences, double seconds);

/* Whether a step without drafts must be timed next, since all else is judged against it. */
bool step_times_lack_plain(const step_times *t, int n_plain_rows);

/* In seconds. For a size that has not been timed they err on the low side, so that it is tried. */
double step_times_of_step(const step_times *t, int n_rows, int n_plain_rows);
double step_times_of_pass(const step_times *t, int n_sequences, int n_plain_rows);

#endif
