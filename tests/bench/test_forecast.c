#include "base/host.h"
#include "base/util.h"
#include "bench/forecast.h"
#include "engine/memory_plan.h"
#include "support/streaming.h"
#include "support/watched_device.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

static const token_work flash = {43, 7.73e9, 1.83e9, .cached_share = 1, .share_in_ram = 1};

static device_info card(double bytes_per_second)
{
    return (device_info){.bytes_per_second = bytes_per_second,
                         .bus_bytes_per_second = 50e9,
                         .layer_seconds = 40e-6,
                         .own_memory = true};
}

/* Those of docs/performance.md and docs/memory.md. */
static void it_is_near_what_was_measured(void **state)
{
    (void)state;
    const struct {
        double bandwidth;
        token_work work;
        double measured;
    } cases[] = {{4600e9, flash, 260},
                 {4600e9, {61, 27.6e9, 6.8e9, .cached_share = 1}, 81.4},
                 {4600e9, {78, 19e9, 5.9e9, .cached_share = 1}, 89.9},
                 {3200e9, {43, 7.73e9, 1.83e9, 0.9, .share_in_ram = 1}, 116},
                 {3200e9, {43, 7.73e9, 1.83e9, 0.14, .share_in_ram = 1}, 30.9},
                 {3200e9, {43, 7.73e9, 1.83e9, 0.15, 1, true}, 54.8}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        device_info device = card(cases[i].bandwidth);
        double speed =
            forecast_speed("cuda", &device, (host_rates){130e9, 110e9, 0}, cases[i].work);
        assert_true(fabs(speed / cases[i].measured - 1) < 0.25);
    }
}

/* A slow host, with the file cut to 6 layers. */
static void it_knows_that_staged_experts_are_slower(void **state)
{
    (void)state;
    const double measured[] = {229, 122};
    for (int is_staged = 0; is_staged < 2; is_staged++) {
        device_info device = card(4600e9);
        device.pins_little = is_staged;
        token_work work = {6, 1.56e9, 0.255e9, 0.09, 1, true};
        double speed = forecast_speed("cuda", &device, (host_rates){70e9, 50e9, 0}, work);
        assert_true(fabs(speed / measured[is_staged] - 1) < 0.25);
    }
}

static void more_memory_never_slows_a_model(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int i = 0; i < 1000; i++) {
        device_info device = card(1e9 * (double)(100 + test_random(&seed, 4000)));
        device.own_memory = i % 3 > 0;
        const char *name = device.own_memory ? "cuda" : "cpu";
        host_rates rates = {60e9, 1e9 * (double)(1 + test_random(&seed, 100)), 3e9};
        token_work work = flash;
        work.is_hybrid = i % 3 == 2;
        work.cached_share = (double)test_random(&seed, 90) / 100;
        work.share_in_ram = (double)test_random(&seed, 90) / 100;
        token_work more = work;
        *(i % 2 ? &more.cached_share : &more.share_in_ram) += 0.1;
        double speed = forecast_speed(name, &device, rates, work);
        assert_true(speed > 0 && speed <= forecast_speed(name, &device, rates, more));
        assert_true(speed < forecast_speed(name, &device, rates, flash));
    }
}

static memory_plan plan_within(const model *m, uint64_t free_bytes)
{
    backend *b = open_watched_device((watch_options){.memory_bytes = free_bytes});
    memory_plan planned;
    error err;
    engine_options options = {.context_tokens = 256, .prefill_rows = 16};
    assert_ok(memory_plan_make(b, m, &options, &planned, &err), &err);
    b->api->close(b);
    planned.backend = "cpu";
    return planned;
}

/* And one in tmpfs takes no more memory when it is mapped. */
static void a_file_that_does_not_fit_is_timed_on_its_disk(void **state)
{
    (void)state;
    synth_options options = {.weights = SYNTH_MXFP4, .n_experts = 192};
    model *on_disk = open_synthetic("model.gguf", options, false), *in_memory;
    char path[64];
    snprintf(path, sizeof path, "/dev/shm/rorqual-test-%d.gguf", (int)getpid());
    error err;
    bool has_both = !host_is_memory_file(on_disk->file->fd) &&
                    synth_write_model(path, &options, &err) && model_open(path, &in_memory, &err);
    unlink(path);
    if (!has_both) {
        model_close(on_disk);
        skip();
        return;
    }
    memory_plan whole = plan_within(on_disk, 0);
    uint64_t too_little = 2 * whole.total_bytes - whole.weight_bytes;
    memory_plan streamed = plan_within(on_disk, too_little);
    assert_true(streamed.cache_bytes > 0);
    assert_int_equal(plan_within(in_memory, too_little).cache_bytes, 0);
    double speed = 0;
    assert_ok(forecast_model(on_disk, &streamed, 1, &speed, &err), &err);
    assert_true(speed > 0 && isfinite(speed));
    model_close(on_disk);
    model_close(in_memory);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_is_near_what_was_measured),
        cmocka_unit_test(it_knows_that_staged_experts_are_slower),
        cmocka_unit_test(more_memory_never_slows_a_model),
        cmocka_unit_test(a_file_that_does_not_fit_is_timed_on_its_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
