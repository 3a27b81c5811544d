/* Judges what a device left against what it should have, and says where they part. */
#ifndef RORQUAL_SELFTEST_COMPARE_H
#define RORQUAL_SELFTEST_COMPARE_H

#include "selftest/trial.h"

typedef struct {
    int n_faults;
    double error, limit; /* of the value that came nearest to its limit */
    char faults[4096];   /* each on a new, indented line */
} verdict;

void verdict_add_fault(verdict *v, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The CPU rounds the inputs of products to bytes, the GPUs to half floats. */
void compare_with_exact(const trial *t, const outcome *got, const outcome *exact, bool is_cpu,
                        verdict *v);

/* The same rows, cut into other steps, must leave the same bits. */
void compare_cuts(const trial *t, const outcome *got, const outcome *recut, verdict *v);

#endif
