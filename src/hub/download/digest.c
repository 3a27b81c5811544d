#include "hub/download/digest.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef __APPLE__
#include <CommonCrypto/CommonDigest.h>

struct digest {
    size_t n_digits;
    CC_SHA1_CTX sha1;
    CC_SHA256_CTX sha256;
};

static bool start(digest *d)
{
    return CC_SHA1_Init(&d->sha1) && CC_SHA256_Init(&d->sha256);
}

void digest_add(digest *d, const void *data, size_t size)
{
    if (d->n_digits == SHA1_DIGITS)
        CC_SHA1_Update(&d->sha1, data, (CC_LONG)size);
    else
        CC_SHA256_Update(&d->sha256, data, (CC_LONG)size);
}

static void finish(digest *d, unsigned char *bytes)
{
    if (d->n_digits == SHA1_DIGITS)
        CC_SHA1_Final(bytes, &d->sha1);
    else
        CC_SHA256_Final(bytes, &d->sha256);
}
#else
#include <openssl/evp.h>

struct digest {
    size_t n_digits;
    EVP_MD_CTX *state;
};

static bool start(digest *d)
{
    d->state = EVP_MD_CTX_new();
    if (d->state &&
        EVP_DigestInit(d->state, d->n_digits == SHA1_DIGITS ? EVP_sha1() : EVP_sha256()))
        return true;
    EVP_MD_CTX_free(d->state);
    return false;
}

void digest_add(digest *d, const void *data, size_t size)
{
    EVP_DigestUpdate(d->state, data, size);
}

static void finish(digest *d, unsigned char *bytes)
{
    EVP_DigestFinal(d->state, bytes, NULL);
    EVP_MD_CTX_free(d->state);
}
#endif

digest *digest_open(size_t n_digits, uint64_t file_bytes)
{
    digest *d = calloc(1, sizeof *d);
    if (d)
        d->n_digits = n_digits;
    if (!d || !start(d)) {
        free(d);
        return NULL;
    }
    char header[32];
    if (n_digits == SHA1_DIGITS) /* the NUL counts */
        digest_add(d, header,
                   (size_t)snprintf(header, sizeof header, "blob %" PRIu64, file_bytes) + 1);
    return d;
}

digest_text digest_close(digest *d)
{
    digest_text text = {""};
    unsigned char bytes[SHA256_DIGITS / 2] = {0};
    if (!d)
        return text;
    finish(d, bytes);
    for (size_t i = 0; i < d->n_digits / 2; i++)
        snprintf(text.digits + 2 * i, 3, "%02x", bytes[i]);
    free(d);
    return text;
}
