/* The CPU behind a back end that checks how the expert cache uses it, and that can pose as a card
 * with memory of its own. Closing it fails the test if the contract was broken. */
#ifndef RORQUAL_TESTS_WATCHED_DEVICE_H
#define RORQUAL_TESTS_WATCHED_DEVICE_H

#include "backend/backend.h"

typedef struct {
    bool own_memory;
    bool unified_memory;
    bool pins_files;    /* and all else; with neither of these two, it pins only buffers */
    bool pins_writable; /* of any size */
    int n_refused_pins; /* at first */
    /* After a stop, no fill ends until another piece has run. A cache that waited for its reads
     * before computing anything would so break the contract. */
    bool fills_late;
    int fill_microseconds; /* that each takes at least */
    bool exact;
    uint64_t memory_bytes, largest_tensor_bytes; /* 0 for the CPU's */
    /* May be NULL. `p` is the plan that the device was given. */
    void (*after_piece)(void *context, const plan *p, const step *piece);
    void *context;
} watch_options;

backend *open_watched_device(watch_options options);

#endif
