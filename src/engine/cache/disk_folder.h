/* A size-limited folder of cache files, which other processes may share. A file's modification time
 * is its last use, so the folder needs no index and no lock. Only files with names of ours are ever
 * counted or removed. Apart from disk_folder_path(), one thread at a time uses it. */
#ifndef RORQUAL_ENGINE_CACHE_DISK_FOLDER_H
#define RORQUAL_ENGINE_CACHE_DISK_FOLDER_H

#include "engine/cache/disk_file.h"

enum { DISK_MAX_FOLDER_BYTES = 900 }; /* in its path */

typedef struct {
    char text[1024];
} disk_path;

typedef struct {
    char path[DISK_MAX_FOLDER_BYTES + 1];
    uint64_t fingerprint;
    uint64_t limit_bytes;
    uint64_t used_bytes;      /* at the last scan, and what this process changed since */
    uint64_t unscanned_bytes; /* written since the last scan */
    int n_foreign;            /* at the last scan: files of other weights or formats */
    int n_unfinished;         /* removed so far: files whose writer died */
} disk_folder;

/* Makes the folder if it is absent, and trims it to the limit. */
bool disk_folder_open(disk_folder *f, const char *path, uint64_t fingerprint, uint64_t limit_bytes,
                      error *err);

disk_path disk_folder_path(const disk_folder *f, entry_kind kind, disk_key key);

/* Times are nanoseconds since 1970. The file appears whole or not at all, and only files that were
 * used before it make room for it. */
bool disk_folder_write(disk_folder *f, const disk_header *header, const uint8_t *state,
                       int64_t used_at, error *err);
void disk_folder_touch(const disk_folder *f, entry_kind kind, disk_key key, int64_t used_at);
void disk_folder_remove(disk_folder *f, entry_kind kind, disk_key key);

#endif
