/* A job whose ranks are threads, so that splits are tested without MPI. A message is never
 * buffered: its sender waits for the receiver, which shows any order of messages that can hang. */
#ifndef RORQUAL_TESTS_THREAD_JOB_H
#define RORQUAL_TESTS_THREAD_JOB_H

#include "engine/ranks.h"

typedef struct {
    const char *model_path; /* NULL for that of rank 0 */
    engine_options options;
} rank_setup;

typedef struct thread_job thread_job;

/* Starts the ranks from 1 on, on one thread of the CPU each. The caller is rank 0, and has only to
 * set its model's path in `setups`. */
thread_job *thread_job_start(split_kind kind, int n_ranks, const rank_setup *setups);
split_job *thread_job_leader(thread_job *t);

/* Of all ranks, since the start. */
typedef struct {
    size_t n_messages, n_bytes;
} traffic;

traffic thread_job_traffic(thread_job *t);
/* The lines that rank 0 has logged. */
const char *thread_job_log(void);

/* From now on, messages fail as they do when mpirun ends a job. */
void thread_job_cut(thread_job *t);
/* Returns whether every rank left in good order. */
bool thread_job_finish(thread_job *t);

#endif
