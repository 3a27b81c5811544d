/* A seeded mutation fuzzer that needs no particular compiler.
 *
 *   fuzz_NAME [--runs N] [--seed N] [--write-seeds FOLDER] */
#include "base/buffer.h"
#include "base/util.h"
#include "support/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SEEDS = 256 };
static buffer seeds[MAX_SEEDS];
static size_t n_seeds;
static uint64_t random_state = 1;

static size_t random_below(size_t limit)
{
    uint64_t z = random_state += 0x9e3779b97f4a7c15U; /* splitmix64 */
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
    return limit ? (z ^ (z >> 31)) % limit : 0;
}

/* Half of all picks favour the start, where a file keeps its header. */
static size_t random_offset(size_t size)
{
    size_t reach = random_below(2) ? size : (size_t)64 << random_below(12);
    return random_below(MIN_OF(size, reach));
}

static void add_seed(const void *data, size_t size)
{
    if (n_seeds == MAX_SEEDS)
        abort();
    buffer_add(&seeds[n_seeds++], data, size);
}

static void replace(buffer *input, size_t at, size_t n_removed, const void *added, size_t n_added)
{
    n_removed = MIN_OF(n_removed, input->size - at);
    if (n_removed == n_added) {
        memmove(input->data + at, added, n_added);
        return;
    }
    buffer result = {0};
    buffer_add(&result, input->data, at);
    buffer_add(&result, added, n_added);
    buffer_add(&result, input->data + at + n_removed, input->size - at - n_removed);
    buffer_free(input);
    *input = result;
}

static void mutate(buffer *input)
{
    static const uint64_t edges[] = {0,     1,         127,        128,       255,
                                     65536, INT32_MAX, UINT32_MAX, INT64_MAX, UINT64_MAX};
    size_t at = random_offset(input->size), width = (size_t)1 << random_below(4);
    const buffer *other = &seeds[random_below(n_seeds)];
    size_t from = random_offset(other->size), length = 1 + random_below(48);
    uint8_t byte = (uint8_t)random_below(256);
    switch (random_below(8)) {
    case 0:
    case 1:
        byte = (uint8_t)(input->data[at] ^ 1 << random_below(8));
        replace(input, at, 1, &byte, 1);
        break;
    case 2:
        replace(input, at, random_below(2), &byte, 1);
        break;
    case 3:
        replace(input, at, width, &edges[random_below(COUNT_OF(edges))], width);
        break;
    case 4:
        replace(input, at, length, "", 0);
        break;
    case 5:
    case 6:
        length = MIN_OF(length, other->size - from);
        replace(input, at, random_below(2) * length, other->data + from, length);
        break;
    default:
        input->size = at;
    }
}

/* From a block of the exact size, so that a sanitizer sees any read past the end. */
static void run(const buffer *input)
{
    uint8_t *exact = malloc(MAX_OF(input->size, 1));
    if (!exact || input->failed)
        abort();
    memcpy(exact, input->data, input->size);
    LLVMFuzzerTestOneInput(exact, input->size);
    free(exact);
}

static int write_seeds(const char *folder)
{
    for (size_t i = 0; i < n_seeds; i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/seed-%zu", folder, i);
        FILE *file = fopen(path, "wb");
        bool written = file && fwrite(seeds[i].data, 1, seeds[i].size, file) == seeds[i].size;
        if (!file || fclose(file) != 0 || !written) {
            perror(path);
            return 1;
        }
    }
    return 0;
}

int main(int argc, char **argv)
{
    unsigned long n_runs = 2000;
    fuzz_seeds(add_seed);
    if (n_seeds == 0)
        abort();
    for (int i = 1; i < argc; i += 2) {
        const char *value = argv[i + 1];
        if (value && strcmp(argv[i], "--runs") == 0) {
            n_runs = strtoul(value, NULL, 10);
        } else if (value && strcmp(argv[i], "--seed") == 0) {
            random_state = strtoull(value, NULL, 10);
        } else if (value && strcmp(argv[i], "--write-seeds") == 0) {
            return write_seeds(value);
        } else {
            fprintf(stderr, "usage: %s [--runs N] [--seed N] [--write-seeds FOLDER]\n", argv[0]);
            return 2;
        }
    }
    for (size_t i = 0; i < n_seeds + n_runs; i++) {
        const buffer *seed = &seeds[i < n_seeds ? i : random_below(n_seeds)];
        buffer input = {0};
        buffer_add(&input, seed->data, seed->size);
        for (size_t n = i < n_seeds ? 0 : 1 + random_below(4); n > 0; n--)
            mutate(&input);
        run(&input);
        buffer_free(&input);
    }
    printf("%zu seeds and %lu mutations passed\n", n_seeds, n_runs);
    return 0;
}
