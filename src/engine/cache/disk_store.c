#include "engine/cache/disk_store.h"

#include "base/pages.h"
#include "base/thread.h"
#include "engine/cache/disk_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef enum { CHORE_WRITE, CHORE_TOUCH, CHORE_REMOVE } chore_kind;

typedef struct chore {
    struct chore *next;
    chore_kind kind;
    int64_t used_at;
    disk_header header; /* of the file to write or remove */
    void *data;         /* the state to write, or the keys to touch */
    int n_keys;
} chore;

struct disk_store {
    void (*warn)(void *context, const char *message);
    void *warn_context;
    uint64_t queue_limit;
    int64_t used_at; /* of the latest disk_use() */
    bool fell_behind;

    pthread_t writer; /* owns these two */
    disk_folder folder;
    bool failing;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t wake;
    chore *first, *last; /* the first stays in the queue until it is done */
    uint64_t queued_bytes;
    uint64_t used_bytes, written_bytes, n_faults;
    bool closing;
};

static void warn(disk_store *d, const error *what)
{
    if (d->warn)
        d->warn(d->warn_context, what->message);
}

static void count_fault(disk_store *d)
{
    pthread_mutex_lock(&d->lock);
    d->n_faults++;
    pthread_mutex_unlock(&d->lock);
}

/* Later parts of a prefix count as older, so that a trim takes leaves before what they stand on. */
static int64_t time_of(int64_t used_at, entry_kind kind, uint64_t index)
{
    return used_at - 2 * (int64_t)index - (kind == ENTRY_RINGS);
}

static bool write_file(disk_store *d, const chore *c)
{
    error err;
    disk_header header = c->header;
    header.checksum = disk_checksum(&header, c->data);
    int64_t used_at = time_of(c->used_at, (entry_kind)header.kind, header.index);
    bool ok = disk_folder_write(&d->folder, &header, c->data, used_at, &err);
    if (!ok)
        count_fault(d);
    if (!ok && !d->failing) /* once for each run of failures */
        warn(d, &err);
    d->failing = !ok;
    return ok;
}

/* Returns the bytes written. */
static uint64_t do_chore(disk_store *d, const chore *c)
{
    if (c->kind == CHORE_WRITE)
        return write_file(d, c) ? sizeof c->header + c->header.size_bytes : 0;
    if (c->kind == CHORE_REMOVE)
        disk_folder_remove(&d->folder, (entry_kind)c->header.kind, c->header.key);
    const disk_key *keys = c->data;
    for (int i = 0; i < c->n_keys; i++)
        for (entry_kind kind = ENTRY_PAGE; kind <= ENTRY_RINGS; kind++)
            disk_folder_touch(&d->folder, kind, keys[i], time_of(c->used_at, kind, (uint64_t)i));
    return 0;
}

static uint64_t memory_of(const chore *c)
{
    return sizeof *c + c->header.size_bytes + (uint64_t)c->n_keys * sizeof(disk_key);
}

static void *run_writer(void *store)
{
    disk_store *d = store;
    pthread_mutex_lock(&d->lock);
    while (d->first || !d->closing) {
        chore *c = d->first;
        if (!c) {
            pthread_cond_wait(&d->wake, &d->lock);
            continue;
        }
        pthread_mutex_unlock(&d->lock);
        uint64_t written = do_chore(d, c);
        free(c->data);
        pthread_mutex_lock(&d->lock);
        d->first = c->next;
        d->queued_bytes -= memory_of(c);
        d->written_bytes += written;
        d->used_bytes = d->folder.used_bytes;
        free(c);
    }
    pthread_mutex_unlock(&d->lock);
    return NULL;
}

static void enqueue(disk_store *d, const chore *wanted)
{
    chore *c = malloc(sizeof *c);
    if (!c) {
        free(wanted->data);
        return;
    }
    *c = *wanted;
    c->used_at = d->used_at;
    pthread_mutex_lock(&d->lock);
    *(d->first ? &d->last->next : &d->first) = c;
    d->last = c;
    d->queued_bytes += memory_of(c);
    pthread_cond_signal(&d->wake);
    pthread_mutex_unlock(&d->lock);
}

static void report_findings(disk_store *d)
{
    error note;
    if (d->folder.n_unfinished > 0) {
        error_format(&note, ERR_IO,
                     "removed %d unfinished cache files from %s; a process died while writing them",
                     d->folder.n_unfinished, d->folder.path);
        warn(d, &note);
    }
    if (d->folder.n_foreign > 0) {
        error_format(&note, ERR_IO,
                     "%d cache files in %s will miss: they were made with other weights, another "
                     "back end, another release's rounding or another format version",
                     d->folder.n_foreign, d->folder.path);
        warn(d, &note);
    }
}

bool disk_open(const engine *e, const cache_options *options, uint64_t queue_bytes,
               disk_store **out, error *err)
{
    disk_store *d = calloc(1, sizeof *d);
    if (!d)
        return error_no_memory(err);
    d->warn = options->warn;
    d->warn_context = options->warn_context;
    d->queue_limit = queue_bytes;
    uint64_t fingerprint, limit = options->disk_bytes;
    limit = limit ? limit : (uint64_t)CACHE_DEFAULT_DISK_MB << 20;
    if (!disk_fingerprint(e, &fingerprint, err) ||
        !disk_folder_open(&d->folder, options->disk_dir, fingerprint, limit, err)) {
        free(d);
        return false;
    }
    report_findings(d);
    d->used_bytes = d->folder.used_bytes;
    pthread_mutex_init(&d->lock, NULL);
    pthread_cond_init(&d->wake, NULL);
    if (!thread_start(&d->writer, run_writer, d, err)) {
        free(d);
        return false;
    }
    *out = d;
    return true;
}

void disk_close(disk_store *d)
{
    if (!d)
        return;
    pthread_mutex_lock(&d->lock);
    d->closing = true;
    pthread_cond_signal(&d->wake);
    pthread_mutex_unlock(&d->lock);
    pthread_join(d->writer, NULL);
    pthread_cond_destroy(&d->wake);
    pthread_mutex_destroy(&d->lock);
    free(d);
}

void disk_read_stats(disk_store *d, disk_stats *stats)
{
    pthread_mutex_lock(&d->lock);
    stats->size_bytes = d->used_bytes;
    stats->written_bytes = d->written_bytes;
    stats->n_faults = d->n_faults;
    pthread_mutex_unlock(&d->lock);
}

bool disk_has(disk_store *d, entry_kind kind, disk_key key)
{
    return access(disk_folder_path(&d->folder, kind, key).text, F_OK) == 0;
}

bool disk_will_have(disk_store *d, entry_kind kind, disk_key key)
{
    chore_kind latest = CHORE_TOUCH;
    pthread_mutex_lock(&d->lock);
    for (const chore *c = d->first; c; c = c->next)
        if (c->kind != CHORE_TOUCH && c->header.kind == kind && c->header.key.low == key.low &&
            c->header.key.high == key.high)
            latest = c->kind;
    pthread_mutex_unlock(&d->lock);
    return latest == CHORE_TOUCH ? disk_has(d, kind, key) : latest == CHORE_WRITE;
}

uint8_t *disk_read(disk_store *d, const disk_entry *entry)
{
    uint8_t *state = pages_malloc(entry->size_bytes + 1);
    if (!state)
        return NULL;
    disk_path path = disk_folder_path(&d->folder, entry->kind, entry->key);
    disk_header expected = disk_header_of(d->folder.fingerprint, entry);
    int fd = open(path.text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    bool may_be_sound = fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM);
    const char *problem = fd < 0 ? strerror(errno) : disk_file_read(fd, &expected, state);
    if (fd >= 0)
        close(fd);
    if (!problem)
        return state;
    error note;
    error_format(&note, ERR_IO, "cache miss at %s: %s; computing that part again", path.text,
                 problem);
    if (!may_be_sound)
        unlink(path.text);
    count_fault(d);
    warn(d, &note);
    free(state);
    return NULL;
}

static bool has_room(disk_store *d, uint64_t size_bytes)
{
    pthread_mutex_lock(&d->lock);
    bool is_idle = !d->first;
    bool fits = is_idle || d->queued_bytes + size_bytes <= d->queue_limit;
    pthread_mutex_unlock(&d->lock);
    if (!fits && !d->fell_behind) {
        error note;
        error_format(&note, ERR_IO, "the disk under %s is behind; some cache files are put off",
                     d->folder.path);
        warn(d, &note);
    }
    d->fell_behind = !fits || (d->fell_behind && !is_idle);
    return fits;
}

void disk_use(disk_store *d, const disk_key *keys, int n_keys)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    d->used_at = (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    size_t size = (size_t)n_keys * sizeof *keys;
    void *copy = has_room(d, size) ? malloc(size) : NULL;
    if (copy)
        enqueue(d,
                &(chore){.kind = CHORE_TOUCH, .data = memcpy(copy, keys, size), .n_keys = n_keys});
}

uint8_t *disk_reserve(disk_store *d, const disk_entry *entry)
{
    return has_room(d, entry->size_bytes) ? pages_malloc(entry->size_bytes + 1) : NULL;
}

void disk_write(disk_store *d, const disk_entry *entry, uint8_t *reserved)
{
    disk_header header = disk_header_of(d->folder.fingerprint, entry);
    enqueue(d, &(chore){.kind = CHORE_WRITE, .header = header, .data = reserved});
}

void disk_remove(disk_store *d, entry_kind kind, disk_key key)
{
    enqueue(d, &(chore){.kind = CHORE_REMOVE, .header = {.kind = kind, .key = key}});
}
