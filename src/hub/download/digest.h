/* A file's digest as the hub gives it, in hex: SHA-256, or for a small file that git itself holds,
 * git's SHA-1 of the blob. */
#ifndef RORQUAL_HUB_DOWNLOAD_DIGEST_H
#define RORQUAL_HUB_DOWNLOAD_DIGEST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

typedef struct {
    char digits[SHA256_DIGITS + 1];
} digest_text;

typedef struct digest digest;

/* `n_digits` chooses the kind. NULL if memory ran out. */
digest *digest_open(size_t n_digits, uint64_t file_bytes);
void digest_add(digest *d, const void *data, size_t size);

/* Frees `d`. Takes NULL. */
digest_text digest_close(digest *d);

#endif
