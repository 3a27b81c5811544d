/* A sequence's state as data: pages that can be shared, and snapshots of the rest. */
#ifndef RORQUAL_ENGINE_STATE_H
#define RORQUAL_ENGINE_STATE_H

#include "engine/engine.h"

/* The prefix cache keeps a snapshot this often. At V4 Flash's shape that adds 4 MB to each 7 MB of
 * pages. They are rarer where they are large, or where each makes prefill run the plan's tail. */
int snapshot_interval(const plan *p);

/* False shortly after a step that left out the plan's tail: no snapshot may be taken there. */
bool sequence_is_whole(const sequence *s, int length);

/* A snapshot holds the ring rows and recurrent states that are needed to go on at `length`, in the
 * plan's order and oldest first, and then the last page if that is not full. */
size_t snapshot_bytes(const plan *p, int length);

/* Whether the pages are all that the model needs to go on at a page end. Rings that only its
 * drafter reads may then be restored from no snapshot, as zeros. */
bool pages_suffice(const plan *p);

/* Of segment.inputs. */
size_t segment_input_bytes(const plan *p);

/* Has the next prefill step, which must pass it, keep the state at this page end too. It lasts
 * until the sequence rolls back, or engine_free_checkpoints(), which returns how many may then be
 * added. */
bool sequence_add_checkpoint(sequence *s, int length, error *err);
int engine_free_checkpoints(engine *e);

/* `length` is checkpointed, or one that the sequence could roll back to. */
bool sequence_save(sequence *s, int length, uint8_t *snapshot, error *err);

/* Restoring needs at least the full pages before `length`: the sequence's own, or pages that were
 * added to it while it was empty. */
bool sequence_add_shared_page(sequence *s, int page, error *err);
bool sequence_add_stored_page(sequence *s, const uint8_t *bytes, error *err);
bool sequence_restore(sequence *s, int length, const uint8_t *snapshot, error *err);

bool sequence_read_page(sequence *s, int index, uint8_t *bytes, error *err);

/* Makes an empty sequence a copy of another, with pages of its own. */
bool sequence_copy(sequence *to, sequence *from, error *err);

/* Maps the pages for `length` tokens now, so that a step shared with others cannot lack them. */
bool sequence_reserve(sequence *s, int length, error *err);

/* Returns the sequence's full page `index`, which from now on is immutable and stays until
 * engine_release_page(). */
int sequence_share_page(sequence *s, int index);
void engine_release_page(engine *e, int page);
bool engine_page_is_shared(const engine *e, int page);
int engine_pages_used(const engine *e);

/* Called while no page is free, until it returns false. It should release some. */
typedef struct {
    bool (*release)(void *context);
    void *context;
} page_reclaimer;

void engine_set_reclaimer(engine *e, page_reclaimer reclaimer);

#endif
