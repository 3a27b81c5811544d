#include "runtime/offload/readers.h"

#include "base/clock.h"
#include "base/host.h"
#include "base/pages.h"
#include "base/thread.h"
#include "base/util.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    /* Matrices are so long that these keep a disk or a bus busy, while experts still arrive one
     * after another. Sixteen at once made a virtual disk up to a sixth slower. */
    READERS = 4,
    STAGED_READERS = MAX_FILLERS, /* each also copies, from the page cache */
    LEAST_GUESS_DEPTH = 2,
};

/* A matrix crosses PCIe in about the time that waking a thread takes, so with cores to spare the
 * threads stay awake from one layer to the next. */
static const double spin_seconds = 2e-3;

typedef struct {
    pthread_cond_t condition;
    atomic_uint count;
} event;

typedef struct {
    readers *all;
    pthread_t id;
    uint8_t *buffer; /* on the staged routes */
} reader;

struct readers {
    backend *device;
    const sources *files;
    read_route route;
    bool spins;
    uint8_t *buffers;
    size_t all_buffer_bytes;
    reader threads[MAX_FILLERS];
    int n_threads;

    pthread_mutex_t mutex; /* for the rest, and for the posted loads */
    event has_work, has_ended;
    expert_load queues[URGENCY_COUNT]; /* each heads a ring of loads with matrices to start */
    expert_load *ended;
    int n_reading, most_reading;
    int guess_depth; /* a guess starts only while fewer matrices are being read */
    int n_guessed;   /* matrices, since the last pacing */
    bool closing;
    error failure;
    uint64_t read_bytes;
    double read_seconds, reading_since;
};

static void lock(readers *r)
{
    for (int i = 0; r->spins && i < 1000; i++)
        if (pthread_mutex_trylock(&r->mutex) == 0)
            return;
    pthread_mutex_lock(&r->mutex);
}

static void unlock(readers *r)
{
    pthread_mutex_unlock(&r->mutex);
}

/* Under the lock. May return early. */
static void await(readers *r, event *e)
{
    unsigned seen = e->count;
    if (r->spins) {
        unlock(r);
        double start = clock_seconds();
        while (e->count == seen && clock_seconds() - start < spin_seconds)
            sched_yield();
        lock(r);
    }
    if (e->count == seen)
        pthread_cond_wait(&e->condition, &r->mutex);
}

static void wake(event *e, int n_threads)
{
    e->count++;
    for (int i = 0; i < n_threads; i++)
        pthread_cond_signal(&e->condition);
}

static bool is_queued(const expert_load *load)
{
    return load->n_started < load->n_wanted;
}

static void enqueue(readers *r, expert_load *load)
{
    load->next = &r->queues[load->urgency];
    load->previous = load->next->previous;
    load->previous->next = load->next->previous = load;
    wake(&r->has_work, MIN_OF(load->n_wanted - load->n_started, r->most_reading - r->n_reading));
}

static void dequeue(expert_load *load)
{
    load->previous->next = load->next;
    load->next->previous = load->previous;
}

static void end_if_done(readers *r, expert_load *load)
{
    if (load->n_ended < load->n_wanted)
        return;
    load->next = r->ended;
    r->ended = load;
    wake(&r->has_ended, 1);
}

static expert_load *next_load(readers *r)
{
    if (r->n_reading >= r->most_reading)
        return NULL;
    for (int i = 0; i < (r->n_reading < r->guess_depth ? URGENCY_COUNT : LOAD_GUESS); i++)
        if (r->queues[i].next != &r->queues[i])
            return r->queues[i].next;
    return NULL;
}

static bool bring(const reader *self, const expert_load *load, int matrix, error *err)
{
    const readers *r = self->all;
    const tensor *source = load->bank->matrices[matrix];
    const tensor *slots = &load->bank->slots[matrix];
    size_t size_bytes = matrix_bytes(source);
    size_t offset = (size_t)load->expert * size_bytes;
    if (r->route == ROUTE_IN_PLACE) {
        uint8_t *out = (uint8_t *)slots->data + load->slot * slot_bytes(slots);
        return slots->gap_bytes ? sources_read(r->files, source, offset, size_bytes, out, err)
                                : tensor_read(source, offset, size_bytes, out, err);
    }
    uint8_t *staged = NULL;
    if (r->route != ROUTE_PINNED) {
        staged = self->buffer + (source->file_offset + offset) % DISK_BLOCK;
        bool passes = r->route == ROUTE_DIRECT || (r->route == ROUTE_SCARCE && load->passing);
        if (!(passes ? sources_read(r->files, source, offset, size_bytes, staged, err)
                     : tensor_read(source, offset, size_bytes, staged, err)))
            return false;
    }
    const uint8_t *bytes = staged ? staged : load->bank->pinned[matrix] + offset;
    return r->device->api->fill(r->device, (int)(self - r->threads), slots, load->slot, bytes, err);
}

/* Under the lock, which it gives up meanwhile. */
static void read_matrix(const reader *self, expert_load *load)
{
    readers *r = self->all;
    int matrix = load->n_started++;
    if (!is_queued(load))
        dequeue(load);
    if (r->n_reading++ == 0)
        r->reading_since = clock_seconds();
    if (load->urgency == LOAD_GUESS && next_load(r))
        wake(&r->has_work, 1); /* it may have found no room for a guess before */
    unlock(r);
    error err;
    bool ok = bring(self, load, matrix, &err);
    lock(r);
    if (--r->n_reading == 0)
        r->read_seconds += clock_seconds() - r->reading_since;
    size_t size_bytes = ok ? matrix_bytes(load->bank->matrices[matrix]) : 0;
    load->arrived_bytes += size_bytes;
    r->read_bytes += size_bytes;
    r->n_guessed += load->urgency == LOAD_GUESS;
    if (!ok && load->urgency == LOAD_NOW) {
        load->failed = true;
        r->failure = err;
    }
    load->n_ended++;
    end_if_done(r, load);
}

static void *work(void *argument)
{
    const reader *self = argument;
    readers *r = self->all;
    lock(r);
    while (!r->closing) {
        expert_load *load = next_load(r);
        if (load)
            read_matrix(self, load);
        else
            await(r, &r->has_work);
    }
    unlock(r);
    return NULL;
}

static size_t buffer_bytes(const expert_layout *layout)
{
    size_t largest = 0;
    for (const slot_pool *pool = layout->pools; pool < layout->pools + layout->n_pools; pool++)
        for (int i = 0; i < EXPERT_MATRICES; i++)
            largest = MAX_OF(largest, matrix_bytes(&pool->matrices[i]));
    return round_up(largest + DISK_BLOCK, POOL_ALIGNMENT);
}

size_t readers_buffer_bytes(const expert_layout *layout)
{
    return STAGED_READERS * buffer_bytes(layout);
}

static bool start_threads(readers *r, int n_threads, size_t each_bytes, error *err)
{
    for (; r->n_threads < n_threads; r->n_threads++) {
        reader *next = &r->threads[r->n_threads];
        *next = (reader){r, .buffer = r->buffers ? r->buffers + r->n_threads * each_bytes : NULL};
        if (!thread_start(&next->id, work, next, err))
            return false;
    }
    return true;
}

bool readers_open(backend *device, const expert_layout *layout, const sources *files,
                  read_route route, readers **out, error *err)
{
    readers *r = *out = calloc(1, sizeof *r);
    if (!r)
        return error_no_memory(err);
    *r = (readers){.device = device,
                   .files = files,
                   .route = route,
                   .spins = route == ROUTE_PINNED && host_core_count("") >= CORES_TO_SPIN,
                   .most_reading = MAX_FILLERS,
                   .guess_depth = LEAST_GUESS_DEPTH};
    pthread_mutex_init(&r->mutex, NULL);
    pthread_cond_init(&r->has_work.condition, NULL);
    pthread_cond_init(&r->has_ended.condition, NULL);
    for (expert_load *head = r->queues; head < r->queues + URGENCY_COUNT; head++)
        head->previous = head->next = head;

    bool is_staged = route != ROUTE_IN_PLACE && route != ROUTE_PINNED;
    int n_threads = is_staged                  ? STAGED_READERS
                    : device->device.n_readers ? device->device.n_readers
                                               : READERS;
    size_t each_bytes = is_staged ? buffer_bytes(layout) : 0;
    r->all_buffer_bytes = (size_t)n_threads * each_bytes;
    if (each_bytes > 0 && !(r->buffers = pages_allocate(r->all_buffer_bytes)))
        return error_no_memory(err);
    if (is_staged)
        device->api->pin(device, r->buffers, r->all_buffer_bytes);
    return start_threads(r, n_threads, each_bytes, err);
}

void readers_stop(readers *r)
{
    if (!r)
        return;
    lock(r);
    r->closing = true;
    wake(&r->has_work, r->n_threads);
    unlock(r);
    for (; r->n_threads > 0; r->n_threads--)
        pthread_join(r->threads[r->n_threads - 1].id, NULL);
}

void readers_close(readers *r)
{
    if (!r)
        return;
    readers_stop(r);
    if (r->buffers)
        munmap(r->buffers, r->all_buffer_bytes);
    pthread_cond_destroy(&r->has_work.condition);
    pthread_cond_destroy(&r->has_ended.condition);
    pthread_mutex_destroy(&r->mutex);
    free(r);
}

void readers_post(readers *r, expert_load *load)
{
    *load = (expert_load){load->bank,    load->expert,  load->slot,
                          load->urgency, load->passing, .n_wanted = EXPERT_MATRICES};
    lock(r);
    enqueue(r, load);
    unlock(r);
}

double readers_share_done(readers *r, const expert_load *load)
{
    lock(r);
    double share = (load->n_started + load->n_ended) / (2.0 * EXPERT_MATRICES);
    unlock(r);
    return share;
}

size_t readers_hurry(readers *r, expert_load *load)
{
    lock(r);
    load->urgency = LOAD_NOW;
    if (is_queued(load)) {
        dequeue(load);
        enqueue(r, load);
    }
    size_t arrived_bytes = load->arrived_bytes;
    unlock(r);
    return arrived_bytes;
}

void readers_cancel(readers *r, expert_load *load)
{
    lock(r);
    load->urgency = LOAD_GUESS; /* nobody waits for it, so its failure is nobody's */
    load->failed = false;
    if (is_queued(load)) {
        dequeue(load);
        load->n_wanted = load->n_started;
        end_if_done(r, load);
    }
    unlock(r);
}

/* Wrong guesses that are under way delay the real choice. So only as many run at once as would
 * have ended by now, or half as many if some have not. */
void readers_pace(readers *r)
{
    lock(r);
    r->guess_depth = MAX_OF(r->n_reading ? r->n_guessed / 2 : r->n_guessed, LEAST_GUESS_DEPTH);
    r->n_guessed = 0;
    unlock(r);
}

/* A copy that preempts one of the CPU's threads holds them all up. A disk needs more readers than
 * there are spare cores, but those mostly sleep. */
void readers_leave_cores(readers *r, bool to_host)
{
    lock(r);
    int before = r->most_reading;
    r->most_reading = !to_host ? MAX_FILLERS : r->route == ROUTE_SCARCE ? READERS : HYBRID_READERS;
    if (r->most_reading > before)
        wake(&r->has_work, r->most_reading - before);
    unlock(r);
}

expert_load *readers_collect(readers *r, bool wait)
{
    lock(r);
    while (wait && !r->ended)
        await(r, &r->has_ended);
    expert_load *ended = r->ended;
    r->ended = NULL;
    unlock(r);
    return ended;
}

void readers_explain(readers *r, error *err)
{
    lock(r);
    *err = r->failure;
    unlock(r);
}

void readers_count(readers *r, expert_stats *sum)
{
    lock(r);
    sum->read_bytes += r->read_bytes;
    sum->read_seconds += r->read_seconds + (r->n_reading ? clock_seconds() - r->reading_since : 0);
    unlock(r);
}
