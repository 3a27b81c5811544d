/* Joins a plan's ops into stages that share their dispatches, and places its values. */
#ifndef RORQUAL_BACKEND_METAL_SCHEDULE_H
#define RORQUAL_BACKEND_METAL_SCHEDULE_H

#include "backend/backend.h"
#include "backend/metal/arguments.h"

/* One op, or one of these:
 *   hc_post, and the hc_pre that reads it
 *   projections of one input
 *   norms, kv_stores and compressors that do not read each other
 *   the shared expert, and the routed experts that add to it */
typedef struct {
    const op *ops[MAX_ROW_JOBS];
    int n_ops;
} stage;

/* Starts zeroed. */
typedef struct {
    stage *stages;
    int n_stages;
    /* For each op. The indexer's queries are of no use until a position sees more keys than are
     * chosen, so a step whose positions are all below this leaves the op out. */
    int *first_needed_position;
    size_t *value_offsets;
    size_t value_bytes;
} schedule;

bool schedule_make(schedule *s, const plan *p, const backend_limits *limits, error *err);
void schedule_free(schedule *s);

#endif
