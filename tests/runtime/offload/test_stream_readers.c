/* Each route brings the right bytes from a cold file, and fills the page cache only if it should.
 */
#include "base/util.h"
#include "runtime/offload/arena.h"
#include "runtime/offload/readers.h"
#include "support/streaming.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { EXPERT = 3 };

static uint8_t *slot_at(const tensor *slots, int slot)
{
    return (uint8_t *)slots->data + slot * (matrix_bytes(slots) + slots->gap_bytes);
}

static bool is_cached(const tensor *t)
{
    const uint8_t *middle = t->data + EXPERT * matrix_bytes(t) + matrix_bytes(t) / 2;
    unsigned char state = 0;
    void *page = (void *)(middle - (uintptr_t)middle % (uintptr_t)sysconf(_SC_PAGESIZE));
    assert_int_equal(mincore(page, 1, (void *)&state), 0);
    return state & 1;
}

static void check_routes(synth_weights weights, bool has_whole_blocks)
{
    const struct {
        read_route route;
        bool passing, caches;
    } cases[] = {{ROUTE_STAGED, true, true},
                 {ROUTE_IN_PLACE, false, !has_whole_blocks},
                 {ROUTE_SCARCE, true, false},
                 {ROUTE_SCARCE, false, true}};
    model *m = open_synthetic("micro.gguf", (synth_options){.weights = weights}, false);
    /* The pool's pages stand for the card's memory. */
    backend device = {
        .api = &(backend_api){.fill = backend_fill_in_place, .pin = backend_pin_nothing}};
    expert_layout layout;
    weight_arena arena = {0};
    sources files = {0};
    error err;
    assert_ok(layout_make(&layout, &m->plan, 1, &device.device, &err) &&
                  sources_open(&files, &m->plan, &err) &&
                  arena_reserve(&arena, &m->plan, &layout, false, &err) &&
                  arena_load(&arena, &files, (progress){0}, &err),
              &err);
    for (int i = 0; i < (int)COUNT_OF(cases); i++) {
        expert_load load = {&layout.banks[i], EXPERT, i, LOAD_NOW, .passing = cases[i].passing};
        const tensor *const *matrices = load.bank->matrices;
        forget_pages(m->file);
        bool was_cached = is_cached(matrices[1]); /* as it stays in a file system in memory */
        readers *r;
        assert_ok(readers_open(&device, &layout, &files, cases[i].route, &r, &err), &err);
        readers_post(r, &load);
        assert_ptr_equal(readers_collect(r, true), &load);
        assert_int_equal(load.arrived_bytes, layout.pools[0].expert_bytes);
        assert_int_equal(is_cached(matrices[1]), was_cached || cases[i].caches);
        readers_close(r);
    }
    /* Only now, so that a read which spills into the slot before it shows too. */
    for (int i = 0; i < (int)COUNT_OF(cases); i++)
        for (int k = 0; k < EXPERT_MATRICES; k++) {
            const tensor *t = layout.banks[i].matrices[k];
            assert_memory_equal(slot_at(&layout.banks[i].slots[k], i),
                                t->data + EXPERT * matrix_bytes(t), matrix_bytes(t));
        }
    arena_free(&arena);
    sources_close(&files);
    layout_free(&layout);
    model_close(m);
}

static void only_the_host_tier_takes_page_cache(void **state)
{
    (void)state;
    check_routes(SYNTH_Q4, true);
}

static void matrices_of_odd_lengths_come_through_the_page_cache(void **state)
{
    (void)state;
    check_routes(SYNTH_Q2, false);
}

static void a_matrix_is_cached_only_with_all_its_pages(void **state)
{
    (void)state;
    model *m = open_synthetic("micro.gguf", (synth_options){.weights = SYNTH_Q4}, false);
    expert_layout layout;
    sources files = {0};
    error err;
    assert_ok(layout_make(&layout, &m->plan, 1, &(device_info){0}, &err) &&
                  sources_open(&files, &m->plan, &err),
              &err);
    const tensor *t = layout.banks[0].matrices[1];
    size_t size_bytes = matrix_bytes(t), offset = EXPERT * size_bytes;
    uint8_t *bytes = malloc(size_bytes);
    forget_pages(m->file);
    bool was_cached = is_cached(t);
#ifdef __linux__
    posix_fadvise(t->fd, 0, 0, POSIX_FADV_RANDOM); /* no readahead */
    assert_ok(tensor_read(t, offset + size_bytes / 2, 1, bytes, &err), &err);
#endif
    assert_int_equal(sources_seem_cached(&files, t, offset, size_bytes), was_cached);
    assert_ok(tensor_read(t, offset, size_bytes, bytes, &err), &err);
    assert_true(sources_seem_cached(&files, t, offset, size_bytes));
    free(bytes);
    sources_close(&files);
    layout_free(&layout);
    model_close(m);
}

static atomic_int n_filling;
static atomic_bool fills_may_end;

static bool fill_when_told(backend *b, int filler, const tensor *slots, int slot, const void *bytes,
                           error *err)
{
    (void)b, (void)filler, (void)slots, (void)slot, (void)bytes, (void)err;
    for (n_filling++; !fills_may_end;)
        usleep(1000);
    return true;
}

/* Waits for so many, and then gives others time to start. */
static int fills_after(int n)
{
    for (int i = 0; i < 30000 && n_filling < n; i++)
        usleep(1000);
    usleep(20000);
    return n_filling;
}

static void few_copy_at_once_while_the_cpu_computes(void **state)
{
    (void)state;
    model *m = open_synthetic("micro.gguf", (synth_options){.weights = SYNTH_Q4}, false);
    backend device = {.api = &(backend_api){.fill = fill_when_told, .pin = backend_pin_nothing}};
    expert_layout layout;
    readers *r = NULL;
    error err;
    assert_ok(layout_make(&layout, &m->plan, 1, &device.device, &err) &&
                  readers_open(&device, &layout, &(sources){0}, ROUTE_STAGED, &r, &err),
              &err);
    expert_load loads[] = {{.bank = layout.banks}, {.bank = layout.banks, .expert = 1}};
    readers_leave_cores(r, true);
    readers_post(r, &loads[0]);
    readers_post(r, &loads[1]);
    assert_int_equal(fills_after(HYBRID_READERS), HYBRID_READERS);
    readers_leave_cores(r, false);
    assert_int_equal(fills_after(2 * EXPERT_MATRICES), 2 * EXPERT_MATRICES);
    fills_may_end = true;
    readers_close(r);
    layout_free(&layout);
    model_close(m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_host_tier_takes_page_cache),
        cmocka_unit_test(matrices_of_odd_lengths_come_through_the_page_cache),
        cmocka_unit_test(a_matrix_is_cached_only_with_all_its_pages),
        cmocka_unit_test(few_copy_at_once_while_the_cpu_computes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
