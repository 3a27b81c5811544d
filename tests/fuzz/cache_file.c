/* The reader of cache files must accept the file that was written, and nothing else. */
#include "engine/cache/disk_file.h"
#include "support/fuzz.h"
#include "support/testing.h"

#include <fcntl.h>
#include <unistd.h>

enum { STATE_BYTES = 600 };

typedef struct {
    disk_header header;
    uint8_t state[STATE_BYTES];
} cache_file;

static disk_header expected_header(void)
{
    static const int32_t tokens[PAGE_TOKENS] = {5, 6, 7};
    disk_key key = disk_key_after((disk_key){0}, tokens);
    return disk_header_of(42, &(disk_entry){ENTRY_PAGE, 0, key, tokens, STATE_BYTES});
}

static cache_file written_file(void)
{
    cache_file file = {expected_header(), "some state"};
    file.header.checksum = disk_checksum(&file.header, file.state);
    return file;
}

void fuzz_seeds(void (*add)(const void *data, size_t size))
{
    cache_file file = written_file();
    add(&file, sizeof file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    cache_file written = written_file();
    disk_header expected = expected_header();
    span input = {(const char *)data, size};
    uint8_t state[STATE_BYTES];
    int fd = open(scratch_write("input.page", input), O_RDONLY);
    bool accepted = disk_file_read(fd, &expected, state) == NULL;
    close(fd);
    if (accepted != span_equal(input, (span){(const char *)&written, sizeof written}) ||
        (accepted && memcmp(state, written.state, sizeof state) != 0))
        abort();
    return 0;
}
