/* The experts between the disk and a device with its own memory. The host never holds them twice:
 * they are in the page cache, pinned or not, or else in a pinned copy and not in the page cache. */
#ifndef RORQUAL_RUNTIME_OFFLOAD_HOST_TIER_H
#define RORQUAL_RUNTIME_OFFLOAD_HOST_TIER_H

#include "runtime/offload/readers.h"

/* Starts zeroed, which is ROUTE_IN_PLACE. */
typedef struct {
    read_route route;
    const char *description; /* of the route and its reason, to follow "experts come" */
    struct tier_mapping *mappings;
    int n_mappings;
} host_tier;

/* The share of that many bytes of experts that the host has room for. Their file may be -1. */
double host_tier_share(int fd, double expert_bytes);

/* Chooses the route. For ROUTE_PINNED it sets the banks' `pinned`. Fails only if cancelled, out of
 * memory, or the file cannot be read. */
bool host_tier_open(host_tier *tier, backend *device, expert_layout *layout, const sources *files,
                    progress report, error *err);
/* After the device has dropped its pins. */
void host_tier_close(host_tier *tier);

#endif
