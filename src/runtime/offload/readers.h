/* Threads that bring experts into slots, one matrix at a time. One other thread posts the loads
 * and collects them. */
#ifndef RORQUAL_RUNTIME_OFFLOAD_READERS_H
#define RORQUAL_RUNTIME_OFFLOAD_READERS_H

#include "runtime/offload/layout.h"
#include "runtime/offload/sources.h"
#include "runtime/offload/stats.h"

enum { CORES_TO_SPIN = 8 }; /* with so many, the readers of pinned experts stay awake */

typedef enum {
    LOAD_NOW,   /* the step is waiting for it */
    LOAD_SOON,  /* it will be needed */
    LOAD_GUESS, /* only while little else is being read, so that a wrong one delays little */
    URGENCY_COUNT,
} load_urgency;

/* The readers own it from its posting until it is collected. */
typedef struct expert_load {
    const expert_bank *bank;
    int expert; /* within the bank */
    int slot;
    load_urgency urgency;
    bool passing; /* it says nothing about what decoding will miss */

    int n_wanted, n_started, n_ended; /* matrices */
    size_t arrived_bytes;
    bool failed; /* while it was LOAD_NOW */
    struct expert_load *previous, *next;
} expert_load;

typedef enum {
    ROUTE_IN_PLACE, /* from the file into the pools */
    ROUTE_PINNED,   /* from pinned memory that holds them all to the device */
    ROUTE_STAGED,   /* through the page cache and a pinned buffer to the device */
    ROUTE_SCARCE,   /* the same, but passing loads do not enter the page cache: it is too small */
    ROUTE_DIRECT,   /* no load enters the page cache, which would take the device's own memory */
} read_route;

typedef struct readers readers;

/* The memory that a staged route takes. */
size_t readers_buffer_bytes(const expert_layout *layout);

/* The arguments must outlive the readers. */
bool readers_open(backend *device, const expert_layout *layout, const sources *files,
                  read_route route, readers **out, error *err);
/* Takes NULL. Ends the threads; the device may still have the buffers pinned. */
void readers_stop(readers *r);
void readers_close(readers *r); /* takes NULL */

void readers_post(readers *r, expert_load *load);
/* From 0 before it has started, to 1. A matrix that is under way counts half. */
double readers_share_done(readers *r, const expert_load *load);
/* Makes it LOAD_NOW. Returns how many of its bytes have arrived. */
size_t readers_hurry(readers *r, expert_load *load);
/* No more of its matrices are started. It must still be collected. */
void readers_cancel(readers *r, expert_load *load);
/* Call this when the guesses so far are due. */
void readers_pace(readers *r);
/* Whether the CPU computes experts too, so that few matrices may be read at once. */
void readers_leave_cores(readers *r, bool to_host);

/* The loads that have ended, whole or not, linked by `next`. With `wait`, at least one. */
expert_load *readers_collect(readers *r, bool wait);
/* Why the last load that `failed` did. */
void readers_explain(readers *r, error *err);

/* Adds read_bytes and read_seconds. */
void readers_count(readers *r, expert_stats *sum);

#endif
