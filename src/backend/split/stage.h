/* A rank's share on its device. All ranks load together, and run each step together. */
#ifndef RORQUAL_BACKEND_SPLIT_STAGE_H
#define RORQUAL_BACKEND_SPLIT_STAGE_H

#include "backend/backend.h"
#include "backend/split/nccl.h"
#include "backend/split/share.h"

typedef struct {
    /* Set by whoever plans the memory. The stage owns the device and the share. */
    split_job *job;
    const plan *whole;
    division division;
    backend *device;
    share share;
    backend_limits limits; /* of the device; alike on all ranks but for the expert cache */
    int most_step_rows;    /* a longer step than the device takes runs in chunks */
    int chunk_cost_rows;   /* what one more chunk costs, as the time of so many rows */
    rank_set streaming;    /* the ranks that have an expert cache */
    bool has_own_cards;    /* every rank has an NVIDIA card to itself */

    card_link cards;
    uint8_t *staging; /* for each rank, a slice of an exchange */
    size_t slice_bytes;
    int32_t *outputs;                   /* of a chunk */
    double *own_seconds, *rank_seconds; /* by op of the share; by rank and op of the whole plan */
} stage;

bool stage_load(stage *s, progress report, error *err);
void stage_close(stage *s);

/* The ranks that a step of the whole plan needs, and the one that has its results. */
rank_set stage_ranks_of(const stage *s, const step *whole);
int stage_result_rank(const stage *s);

/* Runs the main pass or the drafter's. On rank 0 it returns when the results are there; the others
 * return when they have done their part. A failure breaks the job. */
bool stage_run(stage *s, const step *whole, error *err);

#endif
