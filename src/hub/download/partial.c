#include "hub/download/partial.h"

#include "base/user_folder.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each piece costs a request to the hub, which limits their rate. But the pieces in flight should
 * fit the page cache, where the digest reads them. */
enum { MIN_PIECE_BYTES = 256 << 10, MAX_PIECE_BYTES = 256 << 20, MAX_PIECES = 1 << 16 };

/* FILE.progress is this, and then a uint64_t for each piece. */
typedef struct {
    char magic[8], digest[SHA256_DIGITS];
    uint64_t size_bytes, piece_bytes;
} progress_header;

static progress_header header_of(const partial *p)
{
    progress_header header = {{'R', 'Q', 'P', 'U', 'L', 'L', '1', '\n'},
                              .size_bytes = p->file->size_bytes,
                              .piece_bytes = p->piece_bytes};
    memcpy(header.digest, p->file->digest.digits, strlen(p->file->digest.digits));
    return header;
}

static bool cannot_write(const buffer *path, error *err)
{
    return error_set(err, ERR_IO, "cannot write %s: %s", path->data, strerror(errno));
}

static bool write_at(int descriptor, span bytes, uint64_t offset)
{
    for (size_t done = 0; done < bytes.size;) {
        ssize_t n =
            pwrite(descriptor, bytes.data + done, bytes.size - done, (off_t)(offset + done));
        if (n < 0 && errno != EINTR)
            return false;
        done += n > 0 ? (size_t)n : 0;
    }
    return true;
}

static uint64_t piece_size(const partial *p, size_t piece)
{
    return MIN_OF(p->piece_bytes, p->file->size_bytes - piece * p->piece_bytes);
}

static bool cut_into_pieces(partial *p, uint64_t piece_bytes)
{
    p->piece_bytes = piece_bytes;
    p->n_pieces = DIV_UP(p->file->size_bytes, piece_bytes);
    free((void *)p->filled_bytes);
    free(p->saved_bytes);
    p->filled_bytes = calloc(p->n_pieces + 1, sizeof *p->filled_bytes);
    p->saved_bytes = calloc(p->n_pieces + 1, sizeof *p->saved_bytes);
    return p->filled_bytes && p->saved_bytes;
}

/* False if the record is absent or damaged, or is of other bytes, or the data file lacks some. */
static bool resume(partial *p)
{
    progress_header found;
    struct stat data;
    if (pread(p->progress, &found, sizeof found, 0) != sizeof found || fstat(p->data, &data) != 0 ||
        found.piece_bytes < MIN_PIECE_BYTES || found.piece_bytes > MAX_PIECE_BYTES ||
        p->file->size_bytes / found.piece_bytes > MAX_PIECES ||
        !cut_into_pieces(p, found.piece_bytes))
        return false;
    progress_header expected = header_of(p);
    size_t n_bytes = p->n_pieces * sizeof *p->saved_bytes;
    if (memcmp(&found, &expected, sizeof found) != 0 ||
        pread(p->progress, p->saved_bytes, n_bytes, sizeof found) != (ssize_t)n_bytes)
        return false;
    for (size_t i = 0; i < p->n_pieces; i++) {
        uint64_t saved = p->saved_bytes[i];
        if (saved > piece_size(p, i) ||
            (saved && i * p->piece_bytes + saved > (uint64_t)data.st_size))
            return false;
        p->filled_bytes[i] = saved;
    }
    return (uint64_t)data.st_size <= p->file->size_bytes;
}

static bool start_afresh(partial *p, int n_pieces, error *err)
{
    uint64_t share = DIV_UP(p->file->size_bytes, (uint64_t)n_pieces);
    if (!cut_into_pieces(p, MAX_OF(MIN_PIECE_BYTES, MIN_OF(share, MAX_PIECE_BYTES))))
        return error_no_memory(err);
    progress_header header = header_of(p);
    return (ftruncate(p->progress, 0) == 0 && ftruncate(p->data, 0) == 0 &&
            write_at(p->progress, (span){(const char *)&header, sizeof header}, 0)) ||
           cannot_write(&p->progress_path, err);
}

/* The lock is on the record. One that another process has just removed no longer counts. */
static bool lock(partial *p, error *err)
{
    struct stat status;
    if ((flock(p->progress, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
        (fstat(p->progress, &status) == 0 && status.st_nlink == 0))
        return error_set(err, ERR_BUSY, "another rorqual is downloading %s", p->path);
    return true;
}

bool partial_open(partial *p, const hub_file *file, const char *path, int n_pieces, error *err)
{
    *p = (partial){.file = file, .path = path, .data = -1, .progress = -1};
    buffer_format(&p->data_path, "%s.partial", path);
    buffer_format(&p->progress_path, "%s.progress", path);
    if (p->data_path.failed || p->progress_path.failed)
        return error_no_memory(err);
    if (!user_folder_make_parents(path, err))
        return false;
    if ((p->progress = open(p->progress_path.data, O_RDWR | O_CREAT, 0666)) < 0)
        return cannot_write(&p->progress_path, err);
    if (!lock(p, err))
        return false;
    if ((p->data = open(p->data_path.data, O_RDWR | O_CREAT, 0666)) < 0)
        return cannot_write(&p->data_path, err);
    return resume(p) || start_afresh(p, n_pieces, err);
}

void partial_close(partial *p)
{
    if (p->data >= 0 && p->filled_bytes && partial_filled_bytes(p) == 0)
        partial_discard(p);
    if (p->data >= 0)
        close(p->data);
    if (p->progress >= 0)
        close(p->progress);
    free((void *)p->filled_bytes);
    free(p->saved_bytes);
    buffer_free(&p->data_path);
    buffer_free(&p->progress_path);
}

static bool take(void *context, uint64_t offset, span bytes, error *err)
{
    partial *p = context;
    if (!write_at(p->data, bytes, offset))
        return cannot_write(&p->data_path, err);
    p->filled_bytes[offset / p->piece_bytes] += bytes.size;
    return true;
}

hub_range partial_missing(partial *p, size_t piece)
{
    uint64_t start = piece * p->piece_bytes;
    return (hub_range){start + p->filled_bytes[piece], start + piece_size(p, piece), take, p};
}

uint64_t partial_filled_bytes(const partial *p)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < p->n_pieces; i++)
        sum += p->filled_bytes[i];
    return sum;
}

uint64_t partial_leading_bytes(const partial *p)
{
    for (size_t i = 0; i < p->n_pieces; i++) {
        uint64_t filled = p->filled_bytes[i];
        if (filled < piece_size(p, i))
            return i * p->piece_bytes + filled;
    }
    return p->file->size_bytes;
}

bool partial_save(partial *p, error *err)
{
    for (size_t i = 0; i < p->n_pieces; i++)
        p->saved_bytes[i] = p->filled_bytes[i];
    span counts = {(const char *)p->saved_bytes, p->n_pieces * sizeof *p->saved_bytes};
    if (fsync(p->data) != 0)
        return cannot_write(&p->data_path, err);
    return write_at(p->progress, counts, sizeof(progress_header)) ||
           cannot_write(&p->progress_path, err);
}

bool partial_complete(partial *p, error *err)
{
    if (!partial_save(p, err))
        return false;
    if (rename(p->data_path.data, p->path) != 0)
        return error_set(err, ERR_IO, "cannot create %s: %s", p->path, strerror(errno));
    remove(p->progress_path.data);
    return true;
}

void partial_discard(partial *p)
{
    remove(p->data_path.data);
    remove(p->progress_path.data);
}
