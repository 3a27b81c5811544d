/* An unfinished download: FILE.partial, which fills piece by piece, and FILE.progress, which says
 * how much of each piece is safely on the disk. One process at a time has them. */
#ifndef RORQUAL_HUB_DOWNLOAD_PARTIAL_H
#define RORQUAL_HUB_DOWNLOAD_PARTIAL_H

#include "hub/download/client.h"

typedef struct {
    const hub_file *file;
    const char *path;
    buffer data_path, progress_path;
    int data, progress; /* descriptors */
    uint64_t piece_bytes;
    size_t n_pieces;
    _Atomic uint64_t *filled_bytes; /* of each piece, from its start */
    uint64_t *saved_bytes;
} partial;

/* Takes up an earlier download of the same bytes, or starts one with at least `n_pieces`, if the
 * file is large enough. Close it after a failure too. */
bool partial_open(partial *p, const hub_file *file, const char *path, int n_pieces, error *err);
void partial_close(partial *p);

/* What a piece still lacks. One thread for each piece may fetch that. */
hub_range partial_missing(partial *p, size_t piece);

uint64_t partial_filled_bytes(const partial *p);
uint64_t partial_leading_bytes(const partial *p); /* up to the first gap */

/* After this, what has been filled outlasts a power cut. */
bool partial_save(partial *p, error *err);

/* Gives the file its name, in place of any older one. */
bool partial_complete(partial *p, error *err);
void partial_discard(partial *p);

#endif
