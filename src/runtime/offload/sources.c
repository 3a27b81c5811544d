#define _GNU_SOURCE /* O_DIRECT */
#include "runtime/offload/sources.h"

#include "base/file_watch.h"
#include "base/host.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

struct source_file {
    int fd;        /* borrowed */
    int direct_fd; /* the same file past the page cache, or -1 */
    bool in_memory;
    bool shows_cache; /* mincore() tells the truth about it */
    int watch;
    struct stat at_start, last_seen;
    char path[PATH_MAX];
};

static bool same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

#ifdef __APPLE__
static void examine(source_file *f)
{
    struct stat status;
    f->shows_cache = true;
    if (fcntl(f->fd, F_GETPATH, f->path) != 0)
        return;
    int fd = open(f->path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && fstat(fd, &status) == 0 && same_file(&status, &f->at_start) &&
        fcntl(fd, F_NOCACHE, 1) == 0)
        f->direct_fd = fd;
    else if (fd >= 0)
        close(fd);
}

/* macOS has no device with its own memory. */
void *sources_map_writable(const tensor *t, size_t size_bytes)
{
    (void)t, (void)size_bytes;
    return NULL;
}

void sources_evict(const tensor *t)
{
    (void)t;
}
#else
static void examine(source_file *f)
{
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", f->fd);
    if (readlink(link, f->path, sizeof f->path - 1) < 0)
        f->path[0] = '\0';
    f->in_memory = host_is_memory_file(f->fd);
    /* To others, Linux reports every page as cached. */
    f->shows_cache = f->at_start.st_uid == geteuid() || access(link, W_OK) == 0;
    if (!f->in_memory)
        f->direct_fd = open(link, O_RDONLY | O_CLOEXEC | O_DIRECT);
}

/* Pinning for writing faults in the pages that are not mapped yet, and such a fault would set the
 * file's time. MAP_POPULATE maps them first, by reading. */
void *sources_map_writable(const tensor *t, size_t size_bytes)
{
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", t->fd);
    int fd = open(link, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    uint64_t start = t->file_offset - t->file_offset % (uint64_t)sysconf(_SC_PAGESIZE);
    void *pages =
        mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, (off_t)start);
    close(fd);
    return pages == MAP_FAILED ? NULL : pages;
}

/* Pages that are dirty, as after a download, or mapped would stay. So would the runs of pages that
 * the tensor shares with its neighbours. */
void sources_evict(const tensor *t)
{
    const uint64_t run_bytes = 2 << 20;
    if (t->fd < 0)
        return;
    size_t skip = (uintptr_t)t->data % (size_t)sysconf(_SC_PAGESIZE);
    uint64_t start = t->file_offset / run_bytes * run_bytes;
    uint64_t end = round_up(t->file_offset + t->size_bytes, run_bytes);
    fdatasync(t->fd);
    madvise((void *)(t->data - skip), skip + t->size_bytes, MADV_DONTNEED);
    posix_fadvise(t->fd, (off_t)start, (off_t)(end - start), POSIX_FADV_DONTNEED);
}
#endif

static const char *name_of(const source_file *f)
{
    return f->path[0] ? f->path : "the model file";
}

static const source_file *file_of(const sources *s, const tensor *t)
{
    for (int i = 0; i < s->n_files; i++)
        if (s->files[i].fd == t->fd)
            return &s->files[i];
    return NULL;
}

static bool add_file(sources *s, const tensor *t, error *err)
{
    source_file *files = realloc(s->files, ((size_t)s->n_files + 1) * sizeof *files);
    if (!files)
        return error_no_memory(err);
    s->files = files;
    source_file *f = &files[s->n_files++];
    *f = (source_file){.fd = t->fd, .direct_fd = -1, .watch = file_watch_open(t->fd)};
    if (fstat(f->fd, &f->at_start) != 0)
        return error_set(err, ERR_IO, "cannot examine the model file: %s", strerror(errno));
    f->last_seen = f->at_start;
    examine(f);
    return true;
}

static bool cut_short(const source_file *f, error *err)
{
    return error_set(err, ERR_BAD_MODEL,
                     "%s was cut short while in use; restore it and start rorqual again",
                     name_of(f));
}

bool sources_open(sources *s, const plan *p, error *err)
{
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++) {
        const tensor *tensors[OP_MAX_OUTPUTS];
        for (int i = op_tensors(o, tensors); i-- > 0;) {
            const tensor *t = tensors[i];
            if (t->fd >= 0 && !file_of(s, t) && !add_file(s, t, err))
                return false;
            const source_file *f = file_of(s, t);
            if (f && t->file_offset + t->size_bytes > (uint64_t)f->at_start.st_size)
                return cut_short(f, err);
        }
    }
    return true;
}

void sources_close(sources *s)
{
    for (int i = 0; i < s->n_files; i++) {
        if (s->files[i].direct_fd >= 0)
            close(s->files[i].direct_fd);
        if (s->files[i].watch >= 0)
            close(s->files[i].watch);
    }
    free(s->files);
    *s = (sources){0};
}

static bool same_time(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* A write sets the file's time before it changes a byte. So does `touch`, which only an event can
 * show; events are taken at any change of status, so that an old one excuses nothing. */
static bool was_written(source_file *f, const struct stat *now)
{
    bool has_new_time = !same_time(now->st_mtim, f->last_seen.st_mtim);
    unsigned events = has_new_time || !same_time(now->st_ctim, f->last_seen.st_ctim)
                          ? file_watch_read(f->watch)
                          : 0;
    f->last_seen = *now;
    return now->st_size != f->at_start.st_size || (events & FILE_WRITTEN) ||
           (has_new_time && events != FILE_TOUCHED);
}

/* Losing a name sets the status's time. */
static bool check_file(source_file *f, bool by_name, error *err)
{
    struct stat now;
    if (fstat(f->fd, &now) != 0)
        return error_set(err, ERR_IO, "lost %s while in use: %s; start rorqual again", name_of(f),
                         strerror(errno));
    if (now.st_size < f->at_start.st_size)
        return cut_short(f, err);
    if (was_written(f, &now))
        return error_set(err, ERR_BAD_MODEL, "%s was changed while in use; start rorqual again",
                         name_of(f));
    bool moved = now.st_nlink == 0 || !same_time(now.st_ctim, f->at_start.st_ctim);
    if (by_name && moved && stat(f->path, &now) == 0 && !same_file(&now, &f->at_start))
        return error_set(err, ERR_BAD_MODEL, "%s was replaced while in use; start rorqual again",
                         name_of(f));
    return true;
}

bool sources_check(sources *s, bool by_name, error *err)
{
    for (int i = 0; i < s->n_files && s->change.code == ERR_NONE; i++)
        check_file(&s->files[i], by_name, &s->change);
    if (s->change.code != ERR_NONE)
        *err = s->change;
    return s->change.code == ERR_NONE;
}

bool sources_in_memory(const sources *s, const tensor *t)
{
    const source_file *f = file_of(s, t);
    return !f || f->in_memory;
}

/* Every page, because the system evicts parts of a matrix, and a page fault on the disk is slow. */
static bool is_cached(const uint8_t *mapped, size_t size_bytes)
{
    unsigned char states[1024];
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), skip = (uintptr_t)mapped % page_bytes;
    size_t n_pages = DIV_UP(skip + size_bytes, page_bytes);
    bool found = true;
    for (size_t first = 0; found && first < n_pages; first += sizeof states) {
        size_t n = MIN_OF(n_pages - first, sizeof states);
        found = mincore((void *)(mapped - skip + first * page_bytes), n * page_bytes,
                        (void *)states) == 0;
        for (size_t i = 0; found && i < n; i++)
            found = states[i] & 1;
    }
    return found;
}

bool sources_seem_cached(const sources *s, const tensor *t, size_t offset, size_t size_bytes)
{
    const source_file *f = file_of(s, t);
    return !f || f->in_memory || (f->shows_cache && is_cached(t->data + offset, size_bytes));
}

/* The file may end within the last block. */
static bool read_blocks(const source_file *f, uint64_t at, size_t size_bytes, uint8_t *out)
{
    size_t skip = at % DISK_BLOCK;
    return (uintptr_t)out % DISK_BLOCK == skip &&
           pread(f->direct_fd, out - skip, round_up(skip + size_bytes, DISK_BLOCK),
                 (off_t)(at - skip)) >= (ssize_t)(skip + size_bytes);
}

/* What a direct read could not do is tried the usual way, which names the cause if it fails too. */
bool sources_read(const sources *s, const tensor *t, size_t offset, size_t size_bytes, uint8_t *out,
                  error *err)
{
    const source_file *f = file_of(s, t);
    bool direct = f && f->direct_fd >= 0 && !sources_seem_cached(s, t, offset, size_bytes);
    return (direct && read_blocks(f, t->file_offset + offset, size_bytes, out)) ||
           tensor_read(t, offset, size_bytes, out, err);
}
