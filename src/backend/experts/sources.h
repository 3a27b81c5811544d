/* The files that a plan's weights come from: reads them, and notices when one has changed. */
#ifndef RORQUAL_BACKEND_EXPERTS_SOURCES_H
#define RORQUAL_BACKEND_EXPERTS_SOURCES_H

#include "plan/plan.h"

enum { DISK_BLOCK = 4096 };

typedef struct source_file source_file;

/* Starts zeroed. */
typedef struct {
    source_file *files;
    int n_files;
    error change; /* the first that was seen */
} sources;

bool sources_open(sources *s, const plan *p, error *err);
void sources_close(sources *s);

/* Fails from when a file was written to or cut short, and with `by_name` also from when another
 * file took its name. Whatever was read before a check that passes is what was there at the start.
 */
bool sources_check(sources *s, bool by_name, error *err);

/* Whether the tensor's file takes memory even when nothing uses it, as in /dev/shm. */
bool sources_in_memory(const sources *s, const tensor *t);

/* Whole aligned blocks, of one thread. It may be empty if `out` is aligned as the file is. */
typedef struct {
    uint8_t *data;
    size_t size_bytes;
} bounce_buffer;

/* As tensor_read(), for bytes that the caller will keep itself: what the page cache lacks is read
 * past it. That was 2 to 4 times as fast on a virtual disk, and pushes nothing out of memory. */
bool sources_read(const sources *s, const tensor *t, size_t offset, size_t size_bytes, void *out,
                  bounce_buffer bounce, error *err);

#endif
