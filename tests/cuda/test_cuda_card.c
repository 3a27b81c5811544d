/* A GPU that shares the host's memory, played by the emulator. */
#include "backend/cpu/host.h"
#include "engine/engine.h"
#include "support/testing.h"
#include "synth/model_file.h"

#include "../../tools/cuda-emulator/include/cuda_runtime_api.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static double cached_share(int fd)
{
    size_t size_bytes = (size_t)lseek(fd, 0, SEEK_END);
    size_t n_pages = size_bytes / (size_t)sysconf(_SC_PAGESIZE);
    void *mapping = mmap(NULL, size_bytes, PROT_NONE, MAP_SHARED, fd, 0);
    unsigned char *states = malloc(n_pages + 1);
    assert_int_equal(mincore(mapping, size_bytes, states), 0);
    size_t n_cached = 0;
    for (size_t i = 0; i < n_pages; i++)
        n_cached += states[i] & 1;
    free(states);
    munmap(mapping, size_bytes);
    return (double)n_cached / (double)n_pages;
}

static double cached_after_load(const char *path, int fd, bool is_integrated)
{
    error err;
    model *m;
    engine *e;
    mock_is_integrated = is_integrated;
    assert_ok(model_open(path, &m, &err), &err);
    assert_ok(engine_open(m, &(engine_options){.backend = "cuda", .context_tokens = 256}, &e, &err),
              &err);
    double share = cached_share(fd);
    engine_close(e);
    model_close(m);
    return share;
}

static void loading_leaves_no_second_copy(void **state)
{
    (void)state;
    error err;
    const char *path = scratch_path("tiny.gguf");
    assert_ok(synth_write_model(path, &(synth_options){.shape = SYNTH_TINY}, &err), &err);
    int fd = open(path, O_RDONLY);
    fsync(fd);
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    if (cached_share(fd) > 0.5) /* the file system keeps its files in memory */
        skip();
    assert_true(cached_after_load(path, fd, false) > 0.9);
    double share = cached_after_load(path, fd, true);
    print_message("%.0f%% of the file stays cached\n", 100 * share);
    assert_true(share < 0.25);
    close(fd);
}

static void it_leaves_the_system_some_memory(void **state)
{
    (void)state;
    error err;
    backend *b;
    size_t free_bytes;
    size_t total_bytes;
    mock_is_integrated = true;
    assert_ok(backend_open("cuda", &(backend_options){0}, &b, &err), &err);
    cudaMemGetInfo(&free_bytes, &total_bytes);
    uint64_t there_is = total_bytes < host_memory_bytes("") ? total_bytes : host_memory_bytes("");
    assert_in_range(b->device.memory_bytes, there_is / 2, there_is / 8 * 7);
    b->api->close(b);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(loading_leaves_no_second_copy),
                                       cmocka_unit_test(it_leaves_the_system_some_memory)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
