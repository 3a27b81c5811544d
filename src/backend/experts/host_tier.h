/* Between the disk and a device with its own memory, the host's tier is the page cache itself, so
 * a file that is in memory already is not held twice. */
#ifndef RORQUAL_BACKEND_EXPERTS_HOST_TIER_H
#define RORQUAL_BACKEND_EXPERTS_HOST_TIER_H

#include "backend/experts/readers.h"

/* Chooses the route. If the host has room for all the experts and the device agrees, that pins
 * their pages in the file's mapping. Fails only if cancelled or out of memory. */
bool host_tier_pin(backend *device, const expert_layout *layout, const sources *files,
                   progress report, read_route *route, error *err);

#endif
