/* Several ranks as one back end. Rank 0 runs the engine on it, with the whole plan and the state in
 * the layout of one device, and the other ranks follow its orders. */
#ifndef RORQUAL_BACKEND_SPLIT_SPLIT_H
#define RORQUAL_BACKEND_SPLIT_SPLIT_H

#include "backend/split/stage.h"

/* Both take over the stage, even on failure.
 *
 * The back end loads once, with the whole plan and the limits that the ranks have agreed on, and
 * has no measure(): each rank has planned its own memory. A step is the main pass or the drafter's,
 * and its outputs lie within one chunk of its end. */
bool split_lead(stage *s, const device_info *all, backend **out, error *err);
/* Returns when rank 0 closes its back end. A failure breaks the job. */
bool split_follow(stage *s, error *err);

#endif
