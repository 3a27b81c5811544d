/* The host code under the rules of real set-ups, played by the emulator: unified memory, drivers
 * that pin only writable pages, WSL, and a display watchdog. */
#include "engine/draft/setup.h"
#include "engine/memory_plan.h"
#include "support/made_up_system.h"
#include "support/streaming.h"

#include "../../../tools/cuda-emulator/include/cuda_runtime_api.h"
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define MIB(n) ((uint64_t)(n) << 20)

static const synth_options mostly_experts = {.weights = SYNTH_MXFP4, .n_experts = 192};
static model *opened;
static const char *system_root;

static int reset(void **state)
{
    (void)state;
    mock_card = (mock_rules){0};
    model_close(opened);
    opened = NULL;
    system_root = NULL;
    return 0;
}

static backend *open_card(void)
{
    error err;
    backend *b;
    assert_ok(backend_open("cuda", &(backend_options){.system_root = system_root}, &b, &err), &err);
    return b;
}

/* Leaves the file in the page cache, dirty, as a download does. */
static void write_model(void)
{
    model_close(opened);
    opened = open_synthetic("model.gguf", mostly_experts, false);
}

static double cached_share(void)
{
    return (double)cached_bytes(opened->file->fd) / (double)opened->file->size_bytes;
}

static void need_a_disk(void)
{
    write_model();
    forget_pages(opened->file);
    if (cached_share() > 0.5) /* the file system keeps its files in memory */
        skip();
    write_model();
}

static buffer logits_of_a_step(rig *r)
{
    run_step(r, (rig_step){.n_tokens = {1}});
    buffer results = r->results;
    r->results = (buffer){0};
    return results;
}

/* Returns how many bytes of the host's were pinned. */
static size_t assert_streams(const char *route)
{
    rig r = rig_open(open_card(), &opened->plan, SMALLEST_CACHE, NULL);
    assert_contains(r.runner->device->device.expert_route, route);
    size_t pinned_bytes = mock_registered_bytes();
    buffer actual = logits_of_a_step(&r);
    rig_close(&r);
    assert_int_equal(mock_registered_bytes(), 0);
    static buffer expected;
    if (!expected.data) {
        model *twin = open_synthetic("twin.gguf", mostly_experts, false);
        r = rig_open(open_card(), &twin->plan, RESIDENT, NULL);
        expected = logits_of_a_step(&r);
        rig_close(&r);
        model_close(twin);
    }
    assert_same_results(&expected, &actual);
    buffer_free(&actual);
    return pinned_bytes;
}

static uint64_t peak_at_start;

static uint64_t freed_by_pressure(void)
{
    return peak_resident_bytes() - peak_at_start;
}

static void cuda_starts_though_other_files_fill_the_page_cache(void **state)
{
    (void)state;
    system_root = scratch_path("full");
    system_put_memory(system_root, 0, MIB(1024 + 512));
    peak_at_start = peak_resident_bytes();
    mock_card = (mock_rules){.is_integrated = true, .free_host_bytes = freed_by_pressure};
    backend *b = open_card();
    assert_true(b->device.unified_memory);
    b->api->close(b);
}

static uint64_t pool_bytes;

static uint64_t pool_less_the_file(void)
{
    return pool_bytes - cached_bytes(opened->file->fd);
}

static void a_model_loads_straight_after_its_download(void **state)
{
    (void)state;
    need_a_disk();
    uint64_t file_bytes = opened->file->size_bytes;
    pool_bytes = MIB(256 + 8) + file_bytes * 3 / 2; /* with the context, and the upload's buffer */
    mock_card = (mock_rules){.is_integrated = true, .free_host_bytes = pool_less_the_file};
    assert_true(cached_share() > 0.9);
    backend *b = open_card();
    backend_limits limits = {DECODE_ROWS, DECODE_ROWS, .n_sequences = 1, .n_pages = 1,
                             .max_tokens = 1};
    error err;
    assert_ok(b->api->load(b, &opened->plan, &limits, (progress){0}, &err), &err);
    assert_true(cached_share() < 0.25);

    pool_bytes -= file_bytes;
    assert_false(b->api->load(b, &opened->plan, &limits, (progress){0}, &err));
    assert_contains(err.message, "drop_caches");
    b->api->close(b);
}

static void unified_memory_has_no_host_tier(void **state)
{
    (void)state;
    need_a_disk();
    mock_card.is_integrated = true;
    assert_true(assert_streams("past the page cache") < opened->file->size_bytes / 4);
    assert_true(cached_share() < 0.25);
}

static void the_log_names_the_route(void **state)
{
    (void)state;
    write_model();
    assert_true(assert_streams("the file's pinned pages") > opened->file->size_bytes / 2);
    assert_true(cached_share() > 0.9);
    engine *e;
    error err;
    engine_options options = {.backend = "cuda",
                              .context_tokens = 256,
                              .memory_bytes = MIB(2048),
                              .stream_experts = true};
    assert_ok(engine_open(opened, &options, &e, &err), &err);
    char line[256];
    assert_contains(memory_plan_show_streaming(engine_memory(e), line, sizeof line),
                    "%); they come from the file's pinned pages");
    engine_close(e);
}

static void a_disk_file_moves_into_a_pinned_copy(void **state)
{
    (void)state;
    need_a_disk();
    mock_card.pins_only_writable = true;
    for (int is_cold = 0; is_cold < 2; is_cold++) {
        size_t pinned_bytes = assert_streams("a pinned copy");
        uint64_t file_bytes = opened->file->size_bytes;
        assert_true(pinned_bytes > file_bytes / 2);
        assert_true(pinned_bytes + cached_bytes(opened->file->fd) < file_bytes + file_bytes / 16);
        forget_pages(opened->file);
    }
}

static void a_file_in_memory_is_pinned_where_it_lies(void **state)
{
    (void)state;
    char path[] = "/dev/shm/rorqual-test-XXXXXX";
    int fd = mkstemp(path);
    if (fd < 0)
        skip();
    write_model();
    bool has_room = write(fd, opened->file->bytes, opened->file->size_bytes) ==
                    (ssize_t)opened->file->size_bytes;
    model_close(opened);
    error err;
    bool ok = model_open(path, &opened, &err);
    unlink(path);
    if (!has_room)
        skip();
    assert_ok(ok, &err);
    struct stat file;
    assert_int_equal(futimens(fd, (struct timespec[]){{1, 0}, {1, 0}}), 0);
    mock_card.pins_only_writable = true;
    assert_true(assert_streams("the file's pinned pages") > opened->file->size_bytes / 2);
    assert_true(fstat(fd, &file) == 0 && file.st_mtime == 1);
    close(fd);
}

static void a_pin_that_fails_half_way_is_undone(void **state)
{
    (void)state;
    write_model();
    mock_card.most_registered_bytes = opened->file->size_bytes / 2;
    size_t pinned_bytes = assert_streams("cannot pin so much");
    assert_in_range(pinned_bytes, 1, opened->file->size_bytes / 4); /* the buffers */
    assert_true(mock_card.n_refused_registrations > 0);
}

static void assert_step_fails(cudaError_t status, const char *words)
{
    rig r = rig_open(open_card(), &opened->plan, RESIDENT, NULL);
    error err;
    mock_card.stream_status = status;
    assert_false(try_step(&r, (rig_step){.n_tokens = {1}}, &err));
    mock_card.stream_status = cudaSuccess;
    assert_contains(err.message, words);
    assert_contains(err.message, "--chunk");
    rig_close(&r);
}

static void wsl_never_meets_its_pinning_limit(void **state)
{
    (void)state;
    write_model();
    system_root = scratch_path("wsl");
    system_put(system_root, "dev/dxg", "");
    mock_card.most_registered_bytes = opened->file->size_bytes / 2;
    assert_streams("cannot pin so much");
    assert_int_equal(mock_card.n_refused_registrations, 0);
    assert_step_fails(cudaErrorUnknown, "display watchdog (TDR)");
}

static void the_watchdog_is_named(void **state)
{
    (void)state;
    write_model();
    assert_step_fails(cudaErrorLaunchTimeout, "the display watchdog stopped the GPU");
}

static void a_draft_model_is_taken_while_most_experts_stay_cached(void **state)
{
    (void)state;
    write_model();
    synth_options support = mostly_experts;
    support.dspark = true;
    const char *path = scratch_path("dspark.gguf");
    error err;
    assert_ok(synth_write_model(path, &support, &err), &err);
    engine_options options = {.backend = "cuda",
                              .context_tokens = 256,
                              .prefill_rows = 16,
                              .stream_experts = true,
                              .hybrid = "off",
                              .draft_found = path};
    memory_plan whole;
    assert_ok(engine_plan_memory(opened, &options, &whole, &err), &err);
    for (int is_small = 0; is_small < 2; is_small++) {
        draft_note note;
        options.memory_bytes = whole.total_bytes - is_small * whole.cache_bytes / 2;
        assert_ok(model_drop_drafter(opened, &err) && draft_setup(opened, &options, &note, &err),
                  &err);
        assert_contains(note.text, is_small ? "the expert cache needs" : "with DSpark");
    }
}

#define TEST(name) cmocka_unit_test_teardown(name, reset)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(cuda_starts_though_other_files_fill_the_page_cache), /* first: it goes by the peak */
        TEST(a_model_loads_straight_after_its_download),
        TEST(unified_memory_has_no_host_tier),
        TEST(the_log_names_the_route),
        TEST(a_draft_model_is_taken_while_most_experts_stay_cached),
        TEST(a_disk_file_moves_into_a_pinned_copy),
        TEST(a_file_in_memory_is_pinned_where_it_lies),
        TEST(a_pin_that_fails_half_way_is_undone),
        TEST(wsl_never_meets_its_pinning_limit),
        TEST(the_watchdog_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
