#include "backend/split/job.h"

#include "base/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_FACT_BYTES = 64 << 20, SHOWN_BYTES = 160, MOST_LISTED = 3 };

bool job_transfer(split_job *job, const parcel *parcels, int n, error *err)
{
    if (job->broken)
        return error_set(err, ERR_DEVICE, "the ranks are out of step after an earlier failure");
    job->broken = n > 0 && !job->transfer(job, parcels, n, err);
    return !job->broken;
}

bool job_send(split_job *job, rank_set to, const void *data, size_t size_bytes, error *err)
{
    parcel parcels[MAX_RANKS];
    int n = 0;
    for (int rank = 0; rank < job->n_ranks && size_bytes > 0; rank++)
        if (rank_is_in(to, rank))
            parcels[n++] = (parcel){rank, .sent = data, .size_bytes = size_bytes};
    return job_transfer(job, parcels, n, err);
}

bool job_receive(split_job *job, int from, void *out, size_t size_bytes, error *err)
{
    parcel wanted = {from, .received = out, .size_bytes = size_bytes};
    return job_transfer(job, &wanted, size_bytes > 0, err);
}

bool job_gather(split_job *job, void *all, size_t item_bytes, error *err)
{
    uint8_t *items = all;
    parcel parcels[2 * MAX_RANKS];
    int n = 0;
    for (int rank = 0; rank < job->n_ranks; rank++)
        if (rank != job->rank) {
            parcels[n++] = (parcel){rank, NULL, items + rank * item_bytes, item_bytes};
            parcels[n++] = (parcel){rank, items + job->rank * item_bytes, NULL, item_bytes};
        }
    return job_transfer(job, parcels, n, err);
}

/* As job_agree(), but errors that already name their rank stay as they are. */
static bool agree(split_job *job, bool ok, bool name_rank, error *err)
{
    error all[MAX_RANKS] = {0};
    if (job->broken && !ok)
        return false;
    if (!ok)
        error_format(&all[job->rank], err->code ? err->code : ERR_DEVICE, "%s", err->message);
    if (!job_gather(job, all, sizeof *all, err))
        return false;
    for (int rank = 0; rank < job->n_ranks; rank++) {
        const error *found = &all[rank];
        if (found->code && name_rank)
            return error_set(err, found->code, "rank %d on %s: %s", rank, job->hosts[rank],
                             found->message);
        if (found->code)
            return error_set(err, found->code, "%s", found->message);
    }
    return true;
}

bool job_agree(split_job *job, bool ok, error *err)
{
    return agree(job, ok, true, err);
}

typedef struct {
    span name, value;
} fact;

static bool next_fact(const char **cursor, fact *out)
{
    const char *line = *cursor, *end = strchr(line, '\n');
    const char *tab = end ? memchr(line, '\t', (size_t)(end - line)) : NULL;
    if (!tab)
        return false;
    *out = (fact){{line, (size_t)(tab - line)}, {tab + 1, (size_t)(end - tab - 1)}};
    *cursor = end + 1;
    return true;
}

/* Lists have much the same order, so the search goes on from the last match. */
static bool find_fact(const char *all, const char **cursor, span name, fact *out)
{
    const char *starts[] = {*cursor, all};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        for (const char *at = starts[i]; next_fact(&at, out);)
            if (span_equal(out->name, name)) {
                *cursor = at;
                return true;
            }
    return false;
}

#define SHOW(text) (int)MIN_OF((text).size, SHOWN_BYTES), (text).data

static bool match_facts(const split_job *job, const char *first, const char *own,
                        const char *remedy, error *err)
{
    char listed[640] = "";
    int n_different = 0;
    const char *own_cursor = own;
    for (fact theirs, mine; next_fact(&first, &theirs);) {
        if (!find_fact(own, &own_cursor, theirs.name, &mine) ||
            span_equal(mine.value, theirs.value) || n_different++ >= MOST_LISTED)
            continue;
        size_t used = strlen(listed);
        snprintf(listed + used, sizeof listed - used, "%.*s is %.*s, not %.*s; ", SHOW(mine.name),
                 SHOW(mine.value), SHOW(theirs.value));
    }
    char more[48] = "";
    if (n_different > MOST_LISTED)
        snprintf(more, sizeof more, "and %d more; ", n_different - MOST_LISTED);
    return n_different == 0 ||
           error_set(err, ERR_INPUT, "rank %d on %s differs from rank 0 on %s: %s%s%s", job->rank,
                     job->hosts[job->rank], job->hosts[0], listed, more, remedy);
}

bool job_compare(split_job *job, const buffer *facts, const char *remedy, error *err)
{
    span own = buffer_span(facts);
    uint64_t sizes[MAX_RANKS] = {0};
    sizes[job->rank] = own.size;
    if (!job_gather(job, sizes, sizeof *sizes, err))
        return false;
    char *first = sizes[0] <= MOST_FACT_BYTES ? calloc(sizes[0] + 1, 1) : NULL;
    bool ok = job_agree(job, (first && !facts->failed) || error_no_memory(err), err) && first;
    if (ok && job->rank == 0)
        ok = job_send(job, job_others(job), own.data, own.size, err) && agree(job, ok, false, err);
    else if (ok)
        ok = job_receive(job, 0, first, sizes[0], err) &&
             agree(job, match_facts(job, first, own.data, remedy, err), false, err);
    free(first);
    return ok;
}

/* Other builds must understand a greeting, so its layout never changes. */
typedef struct {
    char host[64], build[64];
} greeting;

bool job_greet(split_job *job, error *err)
{
    greeting all[MAX_RANKS] = {0}, *own = &all[job->rank];
    gethostname(own->host, sizeof own->host - 1);
    snprintf(own->build, sizeof own->build, "%s with sources %s", RORQUAL_VERSION,
             rorqual_source_hash);
    if (!job_gather(job, all, sizeof *all, err))
        return false;
    for (int rank = 0; rank < job->n_ranks; rank++) {
        snprintf(job->hosts[rank], sizeof job->hosts[rank], "%.63s", all[rank].host);
        if (memcmp(all[rank].build, all[0].build, sizeof own->build) != 0)
            return error_set(err, ERR_INPUT,
                             "rank %d on %s differs from rank 0 on %s: the build is %.63s, not "
                             "%.63s; install the same release on every machine",
                             rank, job->hosts[rank], job->hosts[0], all[rank].build, all[0].build);
    }
    return true;
}
