#include "backend/experts/host_tier.h"

#include "backend/cpu/host.h"
#include "base/util.h"

#include <stdlib.h>
#include <unistd.h>

enum { SHARE_LEFT_FREE = 8 };

typedef struct {
    const uint8_t *start, *end;
} page_range;

static int by_start(const void *a, const void *b)
{
    uintptr_t first = (uintptr_t)((const page_range *)a)->start;
    uintptr_t second = (uintptr_t)((const page_range *)b)->start;
    return (first > second) - (first < second);
}

static bool has_room(const expert_layout *layout, const sources *files)
{
    uint64_t wanted_bytes = 0;
    for (const expert_bank *bank = layout->banks; bank < layout->banks + layout->n_banks; bank++)
        for (int i = 0; i < EXPERT_MATRICES; i++)
            if (!sources_in_memory(files, bank->matrices[i]))
                wanted_bytes += bank->matrices[i]->size_bytes;
    uint64_t free_bytes = host_memory_bytes("");
    return wanted_bytes <= free_bytes - free_bytes / SHARE_LEFT_FREE;
}

/* No page may be pinned twice, and a matrix must lie within one range. Returns how many. */
static int list_ranges(const expert_layout *layout, page_range *ranges)
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    int n_tensors = layout->n_banks * EXPERT_MATRICES;
    for (int i = 0; i < n_tensors; i++) {
        const tensor *t = layout->banks[i / EXPERT_MATRICES].matrices[i % EXPERT_MATRICES];
        size_t skip = (uintptr_t)t->data % page_bytes;
        ranges[i].start = t->data - skip;
        ranges[i].end = ranges[i].start + round_up(skip + t->size_bytes, page_bytes);
    }
    qsort(ranges, (size_t)n_tensors, sizeof *ranges, by_start);
    int n = 0;
    for (int i = 0; i < n_tensors; i++)
        if (n == 0 || (uintptr_t)ranges[i].start >= (uintptr_t)ranges[n - 1].end)
            ranges[n++] = ranges[i];
        else
            ranges[n - 1].end = MAX_OF(ranges[n - 1].end, ranges[i].end);
    return n;
}

bool host_tier_pin(backend *device, const expert_layout *layout, const sources *files,
                   progress report, read_route *route, error *err)
{
    page_range *ranges = calloc((size_t)layout->n_banks * EXPERT_MATRICES + 1, sizeof *ranges);
    if (!ranges)
        return error_no_memory(err);
    int n = list_ranges(layout, ranges);
    bool fits = has_room(layout, files);
    bool pinned = fits && device->api->pin;
    bool going = true;
    for (int i = 0; i < n && pinned && going; i++) {
        pinned =
            device->api->pin(device, ranges[i].start, (size_t)(ranges[i].end - ranges[i].start));
        going = progress_report(report, (uint64_t)i + 1, (uint64_t)n);
    }
    free(ranges);
    *route = pinned ? ROUTE_PINNED : fits ? ROUTE_STAGED : ROUTE_SCARCE;
    return going || error_set(err, ERR_CANCELLED, "loading was cancelled");
}
