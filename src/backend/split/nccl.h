/* Messages from card to card, which never stop in the host's memory. */
#ifndef RORQUAL_BACKEND_SPLIT_NCCL_H
#define RORQUAL_BACKEND_SPLIT_NCCL_H

#include "backend/backend.h"
#include "backend/split/job.h"
#include "backend/split/libraries.h"

enum { NCCL_OWN_BYTES = 512 << 20 }; /* an allowance for what it takes of a card */

typedef struct {
    nccl_library library;
    nccl_group group; /* NULL until it is open */
    plan trial_plan;  /* the caller frees it once the card has dropped it */
} card_link;

/* All ranks call this, each with a card of its own that has nothing loaded yet. They try the link
 * by passing a message round; a single rank sends it to itself. */
bool card_link_open(split_job *job, backend *card, card_link *out, error *err);
/* As job_transfer(), with addresses on the card. It only puts the work on the stream. */
bool card_link_transfer(const card_link *link, const parcel *parcels, int n, void *stream,
                        error *err);
void card_link_close(card_link *link, bool broken);

#endif
