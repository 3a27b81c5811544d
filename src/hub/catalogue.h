/* The published files that have short names, and how any file on the hub is named. */
#ifndef RORQUAL_HUB_CATALOGUE_H
#define RORQUAL_HUB_CATALOGUE_H

#include "base/buffer.h"
#include "base/error.h"

typedef struct {
    const char *name, *source; /* "q2" and "owner/repo:file" */
    uint64_t size_bytes;       /* of all shards */
    uint64_t dense_bytes;      /* all but the routed experts; 0 for a drafter */
    const char *description;
} catalogue_entry;

/* Ends with an entry that has no name. */
extern const catalogue_entry catalogue[];

/* The short name of the drafter that was trained for the model of this file name, or NULL. */
const char *catalogue_drafter(const char *file_name);

enum { HUB_MAX_REPOSITORY_BYTES = 200, HUB_MAX_FILE_BYTES = 500, HUB_MAX_SHARDS = 1024 };

typedef struct {
    char repository[HUB_MAX_REPOSITORY_BYTES + 1];
    char file[HUB_MAX_FILE_BYTES + 1]; /* never leads out of the repository's folder */
    int n_shards;                      /* 1 for a whole file */
    const catalogue_entry *entry;      /* NULL if it has no short name */
} hub_source;

/* `name` is a short name or "owner/repo:file". Any shard stands for the first. */
bool hub_source_parse(const char *name, hub_source *out, error *err);

/* Counted from 0. */
hub_source hub_source_shard(const hub_source *source, int index);

#endif
