#include "runtime/offload/host_tier.h"

#include "base/host.h"
#include "base/pages.h"
#include "base/pool.h"
#include "base/util.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    COPIERS = 8,
    PIECE_BYTES = 8 << 20,
    HOST_SHARE_LEFT_FREE = 8, /* the experts leave one in so many of the free bytes */
};

struct tier_mapping {
    uint8_t *start;
    size_t size_bytes;
};

typedef struct {
    const uint8_t *start, *end;
} page_range;

typedef enum { PINNED, REFUSED, READ_ONLY_FILE, NO_ROOM, FAILED } outcome;

typedef struct {
    host_tier *tier;
    backend *device;
    expert_layout *layout;
    const sources *files;
    progress report;
    error *err;
    int n_tensors;
    uint64_t left_free_bytes;
    bool made_copies;
} pinning;

static const tensor *tensor_at(const pinning *p, int index)
{
    return p->layout->banks[index / EXPERT_MATRICES].matrices[index % EXPERT_MATRICES];
}

static void set_place(const pinning *p, int index, const uint8_t *bytes)
{
    p->layout->banks[index / EXPERT_MATRICES].pinned[index % EXPERT_MATRICES] = bytes;
}

static page_range pages_of(const tensor *t)
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    size_t skip = (uintptr_t)t->data % page_bytes;
    return (page_range){t->data - skip,
                        t->data - skip + round_up(skip + t->size_bytes, page_bytes)};
}

static outcome advance(const pinning *p, int n_done, int n)
{
    if (progress_report(p->report, (uint64_t)n_done, (uint64_t)n))
        return PINNED;
    error_format(p->err, ERR_CANCELLED, "loading was cancelled");
    return FAILED;
}

static int by_start(const void *a, const void *b)
{
    uintptr_t first = (uintptr_t)((const page_range *)a)->start;
    uintptr_t second = (uintptr_t)((const page_range *)b)->start;
    return (first > second) - (first < second);
}

/* No page may be pinned twice, and a matrix must lie within one range. Returns how many. */
static int list_ranges(const pinning *p, page_range *ranges)
{
    for (int i = 0; i < p->n_tensors; i++)
        ranges[i] = pages_of(tensor_at(p, i));
    qsort(ranges, (size_t)p->n_tensors, sizeof *ranges, by_start);
    int n = 0;
    for (int i = 0; i < p->n_tensors; i++)
        if (n == 0 || (uintptr_t)ranges[i].start >= (uintptr_t)ranges[n - 1].end)
            ranges[n++] = ranges[i];
        else
            ranges[n - 1].end = MAX_OF(ranges[n - 1].end, ranges[i].end);
    return n;
}

static outcome pin_file_mapping(const pinning *p, page_range *ranges)
{
    int n = list_ranges(p, ranges);
    outcome result = PINNED;
    for (int i = 0; i < n && result == PINNED; i++)
        result = p->device->api->pin(p->device, ranges[i].start,
                                     (size_t)(ranges[i].end - ranges[i].start))
                     ? advance(p, i + 1, n)
                     : REFUSED;
    for (int i = 0; i < p->n_tensors; i++)
        set_place(p, i, tensor_at(p, i)->data);
    return result;
}

typedef struct {
    const sources *files;
    const tensor *source;
    uint8_t *out;
    atomic_bool *failed;
    error *err; /* belongs to whoever sets `failed` */
} copying;

/* Pieces end at the file's blocks, since a direct read writes whole ones. */
static void copy_piece(const void *context, int piece, int thread)
{
    (void)thread;
    const copying *c = context;
    size_t skip = c->source->file_offset % DISK_BLOCK, at = (size_t)piece * PIECE_BYTES;
    size_t first = MAX_OF(at, skip) - skip,
           end = MIN_OF(at + PIECE_BYTES - skip, c->source->size_bytes);
    error err;
    if (!*c->failed &&
        !sources_read(c->files, c->source, first, end - first, c->out + first, &err) &&
        !atomic_exchange(c->failed, true))
        *c->err = err;
}

static bool move_out_of_page_cache(copying c)
{
    thread_pool *pool;
    if (!pool_open(COPIERS, &pool, c.err))
        return false;
    size_t all_bytes = c.source->file_offset % DISK_BLOCK + c.source->size_bytes;
    pool_run(pool, (int)DIV_UP(all_bytes, PIECE_BYTES), copy_piece, &c);
    pool_close(pool);
    sources_evict(c.source);
    return !*c.failed;
}

/* For a device that pins only writable memory. Linux does not let a driver keep a disk file's pages
 * writable, and a private mapping would leave them in the page cache beside their copies. */
static outcome pin_writable(pinning *p, int index)
{
    const tensor *t = tensor_at(p, index);
    page_range pages = pages_of(t);
    size_t size_bytes = (size_t)(pages.end - pages.start);
    bool copies = t->fd < 0 || !sources_in_memory(p->files, t);
    /* Another program, or another rank, may have taken the room meanwhile. */
    if (copies && host_memory_bytes("") < size_bytes + p->left_free_bytes / 2)
        return NO_ROOM;
    uint8_t *start = copies ? pages_allocate(size_bytes) : sources_map_writable(t, size_bytes);
    if (!start)
        return copies ? NO_ROOM : READ_ONLY_FILE;
    p->tier->mappings[p->tier->n_mappings++] = (struct tier_mapping){start, size_bytes};
    p->made_copies |= copies;
    uint8_t *bytes = start + (t->data - pages.start);
    set_place(p, index, bytes);
    atomic_bool failed = false;
    if (copies && !move_out_of_page_cache((copying){p->files, t, bytes, &failed, p->err}))
        return FAILED;
    if (!p->device->api->pin(p->device, start, size_bytes))
        return REFUSED;
    if (!copies)
        mprotect(start, size_bytes, PROT_READ); /* no stray write may reach the user's file */
    return advance(p, index + 1, p->n_tensors);
}

static void unmap_all(host_tier *tier)
{
    for (; tier->n_mappings > 0; tier->n_mappings--) {
        const struct tier_mapping *last = &tier->mappings[tier->n_mappings - 1];
        munmap(last->start, last->size_bytes);
    }
}

static outcome pin_all(pinning *p, page_range *ranges)
{
    outcome result = pin_file_mapping(p, ranges);
    if (result == REFUSED) {
        p->device->api->pin(p->device, NULL, 0);
        result = PINNED;
        for (int i = 0; i < p->n_tensors && result == PINNED; i++)
            result = pin_writable(p, i);
    }
    if (result != PINNED) {
        p->device->api->pin(p->device, NULL, 0);
        unmap_all(p->tier);
        for (int i = 0; i < p->n_tensors; i++)
            set_place(p, i, NULL);
    }
    return result;
}

double host_tier_share(int fd, double expert_bytes)
{
    double room_bytes = (1 - 1.0 / HOST_SHARE_LEFT_FREE) * (double)host_memory_bytes("");
    return host_is_memory_file(fd) ? 1 : MIN_OF(room_bytes / expert_bytes, 1);
}

static bool has_room(pinning *p)
{
    uint64_t wanted_bytes = 0;
    for (int i = 0; i < p->n_tensors; i++)
        if (!sources_in_memory(p->files, tensor_at(p, i)))
            wanted_bytes += tensor_at(p, i)->size_bytes;
    uint64_t free_bytes = host_memory_bytes("");
    p->left_free_bytes = free_bytes / HOST_SHARE_LEFT_FREE;
    return wanted_bytes <= free_bytes - p->left_free_bytes;
}

static bool choose(host_tier *tier, read_route route, const char *description)
{
    tier->route = route;
    tier->description = description;
    return true;
}

#define STAGED "through the page cache and a buffer, because "

static bool choose_by(const pinning *p, outcome result)
{
    host_tier *tier = p->tier;
    switch (result) {
    case PINNED:
        return choose(tier, ROUTE_PINNED,
                      p->made_copies ? "from a pinned copy, because the driver cannot pin the file"
                                     : "from the file's pinned pages");
    case REFUSED:
        return choose(tier, ROUTE_STAGED, STAGED "the driver cannot pin so much");
    case READ_ONLY_FILE:
        return choose(tier, ROUTE_STAGED, STAGED "the driver pins only a file that you may write");
    case NO_ROOM:
        return choose(tier, ROUTE_SCARCE, STAGED "the host has no room for them all");
    default:
        return false;
    }
}

bool host_tier_open(host_tier *tier, backend *device, expert_layout *layout, const sources *files,
                    progress report, error *err)
{
    if (device->device.unified_memory)
        return choose(tier, ROUTE_DIRECT, "from the disk through a buffer, past the page cache");
    pinning p = {
        tier, device, layout, files, report, err, .n_tensors = layout->n_banks * EXPERT_MATRICES};
    if (!has_room(&p))
        return choose_by(&p, NO_ROOM);
    if (device->device.pins_little)
        return choose_by(&p, REFUSED);
    page_range *ranges = calloc((size_t)p.n_tensors + 1, sizeof *ranges);
    tier->mappings = calloc((size_t)p.n_tensors + 1, sizeof *tier->mappings);
    bool ok = ranges && tier->mappings ? choose_by(&p, pin_all(&p, ranges)) : error_no_memory(err);
    free(ranges);
    return ok;
}

void host_tier_close(host_tier *tier)
{
    unmap_all(tier);
    free(tier->mappings);
    *tier = (host_tier){0};
}
