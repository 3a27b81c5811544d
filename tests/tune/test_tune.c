/* `rorqual tune` takes a faster variant only if it is right, and later engines use it. */
#include "base/util.h"
#include "bench/energy.h"
#include "cli/core/commands.h"
#include "cli/core/startup.h"
#include "engine/saved_tuning.h"
#include "support/engines.h"
#include "support/faulty_device.h"
#include "support/program.h"
#include "tune/tune.h"

#include "base/output_file.h"

#include <stdlib.h>
#include <time.h>

enum { SLOW = 1, WRONG, FAST };

static const tunable table[] = {{"variant", {SLOW, WRONG, FAST}, true, true, true, 0}, {0}};
static backend_api inner, outer;

static void make_norm_large(op *o)
{
    float *values = (void *)replace_weight(&o->norm.weight);
    for (int i = 0; i < o->norm.weight->n_columns; i++)
        values[i] *= 1.1F;
}

/* The slow variant takes four times as long, whatever the machine's load. */
static bool submit_slowly(backend *b, const step *s, error *err)
{
    bool ok = true;
    for (int i = 0; ok && i < (b->tuning.values[0] == SLOW ? 4 : 1); i++)
        ok = inner.submit(b, s, err) && inner.wait(b, err);
    return ok;
}

/* These take the place of the library's. */
bool backend_is_unproven(const char *name)
{
    (void)name;
    return false;
}

bool backend_open(const char *name, const backend_options *wanted, backend **out, error *err)
{
    (void)name;
    kernel_fault fault = {OP_RMS_NORM, 1, ALWAYS,
                          wanted->tuning.values[0] == WRONG ? make_norm_large : NULL};
    if (!open_faulty_device(fault, wanted, out, err))
        return false;
    outer = inner = *(*out)->api;
    outer.tunables = table;
    outer.submit = submit_slowly;
    backend_init(*out, &outer, &wanted->tuning);
    return true;
}

static uint64_t salt_of(const char *path, const char *tuning_text)
{
    model *m;
    memory_plan memory;
    error err;
    engine_options o = startup_engine_options(&(options){.tuning = tuning_text, .n_threads = 1});
    assert_ok(model_open(path, &m, &err) && engine_plan_memory(m, &o, &memory, &err), &err);
    model_close(m);
    return memory.device.state_salt;
}

static void the_fast_and_right_variant_is_saved_for_that_model(void **state)
{
    (void)state;
    assert_int_equal(setenv("XDG_CACHE_HOME", scratch_path("cache"), 1), 0);
    const char *other = SOURCE_DIR "/models/demo.gguf";
    const char *path = write_model(
        "speck.gguf", (synth_options){.shape = SYNTH_SPECK, .n_layers = TUNE_LAYERS + 2});
    uint64_t untuned = salt_of(path, NULL), fast = salt_of(path, "variant=3");
    assert_true(fast != untuned && fast != salt_of(path, "variant=2"));
    error err;
    assert_ok(tune_command(&(options){.model = path, .n_threads = 1, .context_tokens = 512}, &err),
              &err);
    assert_int_equal(salt_of(path, NULL), fast);
    assert_int_equal(salt_of(path, ""), untuned);
    assert_int_equal(salt_of(other, NULL), salt_of(other, ""));
}

static void every_model_can_be_cut_to_its_first_layers(void **state)
{
    (void)state;
    const synth_shape shapes[] = {SYNTH_SPECK, SYNTH_V41_SPECK, SYNTH_GLM_SPECK,
                                  SYNTH_GLM_FLASH_SPECK};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        model *m = open_model("whole.gguf", (synth_options){.shape = shapes[i]});
        error err;
        assert_true(m->n_layers > 1);
        for (int n_layers = m->n_layers - 1; n_layers > 0; n_layers--) {
            assert_ok(model_keep_layers(m, n_layers, &err), &err);
            int last = 0;
            for (const op *o = m->plan.ops; o < m->plan.ops + m->plan.n_ops; o++)
                last = MAX_OF(last, o->layer);
            assert_int_equal(last, n_layers - 1);
            assert_true(m->plan.tail_layer < n_layers);
            engine *e =
                open_engine(m, (engine_options){.context_tokens = 256, .tuning = "variant=3"});
            segment rows = {sequence_open(e), (int32_t[]){5, 6, 7}, 3, 1, NULL};
            assert_ok(engine_step(e, true, &rows, 1, &err) &&
                          engine_token(e, 0, &(int32_t){0}, &err),
                      &err);
            engine_close(e);
        }
        model_close(m);
    }
}

static void a_choice_outside_the_table_is_refused(void **state)
{
    (void)state;
    tuning t;
    error err;
    assert_ok(tuning_parse(table, " variant=2 ,, variant=3\r\n", &t, &err), &err);
    assert_int_equal(t.values[0], FAST);
    const char *const bad[] = {"variant=4", "variant", "varian=3", "variant=3x", "variant=0"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_false(tuning_parse(table, bad[i], &t, &err));
        assert_contains(err.message, bad[i]);
    }
    const char *demo = SOURCE_DIR "/models/demo.gguf";
    program_result r = program_run((span){0}, ARGUMENTS("tune", "--backend", "cpu", "-m", demo));
    assert_int_equal(r.status, 1);
    assert_contains(r.log, "nothing to tune");
}

static void an_amd_cards_power_is_integrated(void **state)
{
    (void)state;
    error err;
    energy_meter meter;
    memory_plan card = {"rocm", .device.card_id = "0000:03:00"};
    const char *root = scratch_path("root");
    assert_false(energy_meter_open(&meter, &card, root));
    assert_ok(output_file_write(scratch_path("root/sys/bus/pci/drivers/amdgpu/0000:03:00.0/hwmon/"
                                             "hwmon2/power1_average"),
                                span_of("250000000\n"), &err),
              &err);
    assert_true(energy_meter_open(&meter, &card, root));
    double start = meter.read_at;
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    double joules = energy_meter_read(&meter);
    assert_float_equal(joules / (meter.read_at - start), 250, 1e-3);
    energy_meter_close(&meter);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fast_and_right_variant_is_saved_for_that_model),
        cmocka_unit_test(every_model_can_be_cut_to_its_first_layers),
        cmocka_unit_test(a_choice_outside_the_table_is_refused),
        cmocka_unit_test(an_amd_cards_power_is_integrated),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
