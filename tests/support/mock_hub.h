/* The hub on loopback, as its documentation describes it. /REPO/resolve/REVISION/FILE gives the
 * commit, the size and the SHA-256 in headers, and redirects to a store on another port, which has
 * an ETag of its own and refuses a GET without a range. */
#ifndef RORQUAL_TESTS_MOCK_HUB_H
#define RORQUAL_TESTS_MOCK_HUB_H

#include "support/testing.h"

#include <stdatomic.h>

typedef struct {
    const char *repository, *name; /* the name as it stands in a URL */
    span bytes;
    uint64_t claimed_bytes; /* instead of its size */
    const char *git_digest; /* then it is a small file, which the hub serves itself */
} mock_file;

/* Tests may change these between two runs of the program. */
typedef struct {
    mock_file files[4];
    const char *token;    /* without which the hub answers 401 */
    const char *old_name; /* of the first file's repository, which redirects to the new one */
    const char *redirect; /* where every request goes instead */
    bool hides_digest, ignores_ranges, shifts_ranges;
    const char *wait_header;  /* of a 429 */
    atomic_int n_limits;      /* so many requests get a 429 */
    atomic_int n_expiries;    /* so many get a 403 from the store */
    atomic_int n_flips;       /* so many bodies have a wrong byte */
    size_t drop_after_bytes;  /* each body breaks off there */
    size_t stall_after_bytes; /* or stays silent from there until the client leaves */

    atomic_int n_hub_requests, n_tokens_at_store, n_unranged, n_unpinned, n_stalled;
    atomic_size_t n_sent_bytes;
} mock_hub;

/* Starts it on first use, and clears its state. Points HF_ENDPOINT at it, and empties the
 * cache folder. */
mock_hub *mock_hub_reset(void);

#endif
