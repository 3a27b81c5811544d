#include "hub/download/transfer.h"

#include "base/clock.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { READ_BYTES = 1 << 20, STRIDE_BYTES = 64 << 20 /* checked between two reports */ };
static const double longest_save_seconds = 2;

typedef struct {
    int descriptor;
    digest *digest;
    char *block;
    uint64_t done_bytes;
} checker;

static bool checker_open(checker *c, const hub_file *file, int descriptor)
{
    *c = (checker){.descriptor = descriptor,
                   .digest = digest_open(strlen(file->digest.digits), file->size_bytes),
                   .block = malloc(READ_BYTES)};
    return c->digest && c->block;
}

/* Goes one stride at most. */
static bool checker_advance(checker *c, uint64_t end)
{
    end = MIN_OF(end, c->done_bytes + STRIDE_BYTES);
    while (c->done_bytes < end) {
        errno = EIO; /* for a file that has shrunk */
        ssize_t n = pread(c->descriptor, c->block, MIN_OF(READ_BYTES, end - c->done_bytes),
                          (off_t)c->done_bytes);
        if (n <= 0)
            return false;
        digest_add(c->digest, c->block, (size_t)n);
        c->done_bytes += (uint64_t)n;
    }
    return true;
}

/* Returns whether the digest is the file's. */
static bool checker_close(checker *c, const hub_file *file)
{
    free(c->block);
    digest_text found = digest_close(c->digest);
    return strcmp(found.digits, file->digest.digits) == 0;
}

bool transfer_is_needless(const hub_file *file, const char *path, const transfer_options *options)
{
    int descriptor = open(path, O_RDONLY);
    if (descriptor < 0)
        return false;
    struct stat status;
    checker c;
    bool ok = checker_open(&c, file, descriptor) && fstat(descriptor, &status) == 0 &&
              (uint64_t)status.st_size == file->size_bytes;
    while (ok && c.done_bytes < file->size_bytes) {
        ok = checker_advance(&c, file->size_bytes) && !options->client->stop;
        options->report(options->context, file->size_bytes, c.done_bytes);
    }
    close(descriptor);
    return checker_close(&c, file) && ok;
}

typedef struct {
    partial *partial;
    hub_client *client;
    atomic_size_t next_piece;
    error *err; /* set by whoever stops the client */
} transfer;

typedef struct {
    transfer *transfer;
    hub_connection *connection;
    pthread_t thread;
} worker;

static void fail(transfer *t, const error *err)
{
    if (!atomic_exchange(&t->client->stop, true))
        *t->err = *err;
}

static void *fetch_pieces(void *context)
{
    const worker *w = context;
    transfer *t = w->transfer;
    error err;
    for (size_t piece; !t->client->stop && (piece = t->next_piece++) < t->partial->n_pieces;)
        if (!hub_fetch(w->connection, t->partial->file, partial_missing(t->partial, piece), &err))
            fail(t, &err);
    return NULL;
}

static bool start_worker(transfer *t, worker *w, error *err)
{
    *w = (worker){.transfer = t};
    if (!hub_connect(t->client, &w->connection, err))
        return false;
    int fault = pthread_create(&w->thread, NULL, fetch_pieces, w);
    if (fault)
        hub_disconnect(w->connection);
    return !fault || error_set(err, ERR_MEMORY, "cannot start a thread: %s", strerror(fault));
}

/* Until all is checked, or the client is stopped. */
static bool follow_workers(partial *p, checker *c, const transfer_options *o, error *err)
{
    double started = clock_seconds(), next_save = started;
    uint64_t saved_bytes = partial_filled_bytes(p);
    while (c->done_bytes < p->file->size_bytes && !o->client->stop) {
        uint64_t leading_bytes = partial_leading_bytes(p);
        if (leading_bytes == c->done_bytes)
            nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
        if (!checker_advance(c, leading_bytes))
            return error_set(err, ERR_IO, "cannot read %s: %s", p->data_path.data, strerror(errno));
        uint64_t filled_bytes = partial_filled_bytes(p);
        o->report(o->context, filled_bytes, c->done_bytes);
        if (filled_bytes == saved_bytes || clock_seconds() < next_save)
            continue;
        if (!partial_save(p, err))
            return false;
        /* A crash costs an eighth of the time spent, at most, and a long run seldom syncs. */
        double now = clock_seconds();
        next_save = now + MIN_OF((now - started) / 8, longest_save_seconds);
        saved_bytes = filled_bytes;
    }
    return true;
}

bool transfer_run(partial *p, const transfer_options *options, error *err)
{
    transfer t = {.partial = p, .client = options->client, .err = err};
    error_format(err, ERR_CANCELLED, "stopped");
    worker workers[TRANSFER_MAX_CONNECTIONS];
    size_t n_workers = 0, n_wanted = MIN_OF((size_t)options->n_connections, p->n_pieces);
    checker c;
    error own;
    bool ok = checker_open(&c, p->file, p->data) || error_no_memory(&own);
    options->report(options->context, partial_filled_bytes(p), 0);
    while (ok && n_workers < MIN_OF(n_wanted, COUNT_OF(workers))) {
        ok = start_worker(&t, &workers[n_workers], &own);
        n_workers += ok;
    }
    if (!ok || !follow_workers(p, &c, options, &own))
        fail(&t, &own);
    for (size_t i = 0; i < n_workers; i++) {
        pthread_join(workers[i].thread, NULL);
        hub_disconnect(workers[i].connection);
    }
    bool is_right = checker_close(&c, p->file);
    if (options->client->stop) {
        partial_save(p, &own);
        return false;
    }
    if (is_right)
        return partial_complete(p, err);
    partial_discard(p);
    return error_set(
        err, ERR_BAD_MODEL,
        "%s was damaged on its way: its %s is not the hub's. It was deleted; pull it again",
        p->file->source.file, strlen(p->file->digest.digits) == SHA1_DIGITS ? "SHA-1" : "SHA-256");
}
