/* Shared by engine.c (loading), step.c, sequence.c (pages and snapshots), drafting and the
 * benchmark. */
#ifndef RORQUAL_ENGINE_ENGINE_PRIVATE_H
#define RORQUAL_ENGINE_ENGINE_PRIVATE_H

#include "engine/draft/setup.h"
#include "engine/state.h"
#include "runtime/runner.h"

struct sequence {
    engine *engine; /* NULL while the sequence is free */
    int sequence_id;
    int length;
    int shortest;   /* that it can roll back to */
    int whole_from; /* below this length, the rings of the plan's tail are not right yet */
    int *pages;
    int n_pages;
};

/* A step in the runner's form. */
typedef struct {
    const step_batch *source;
    step step;
    step_row *rows;
    int32_t *outputs;
    void *inputs[PLAN_MAX_INPUTS];
} flat_batch;

struct engine {
    const model *model;
    runner runner;
    memory_plan memory;
    draft_mode draft;
    int fixed_drafts;
    sequence sequences[ENGINE_MAX_SEQUENCES];

    int *page_tables; /* behind each sequence's `pages` */
    int *page_users;
    int *free_pages; /* a stack, so that a page is used again before a new one takes memory */
    int n_free_pages;
    page_reclaimer reclaimer;

    struct checkpoint {
        const sequence *owner; /* NULL if it is free */
        int length;
    } checkpoints[ENGINE_MAX_CHECKPOINTS];

    flat_batch batches[2]; /* by `prefill` */
    flat_batch *last;
    int n_outputs;
    sample_params *params; /* by output */
    uint32_t *masks;
    int32_t *tokens;
    float *logits; /* one row */
};

/* The sequence of the checkpoint at the end of that position's page, or 0. */
int sequence_checkpoint_at(const sequence *s, int position);

/* The device of this process alone. */
bool engine_open_device(const model *m, const engine_options *options, int device_number,
                        backend **out, error *err);

#endif
