/* Every set of fast kernels that this processor runs, and the selftest that judges them. */
#include "backend/cpu/cpu.h"
#include "base/half.h"
#include "selftest/compare.h"
#include "selftest/inputs.h"
#include "selftest/selftest.h"
#include "support/testing.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct {
    selftest_totals totals;
    char failures[8192];
} report;

static void keep_failure(void *context, const selftest_result *result)
{
    report *r = context;
    size_t used = strlen(r->failures);
    if (!result->passed)
        snprintf(r->failures + used, sizeof r->failures - used, "%s\n", result->text);
}

static backend *open_cpu(const cpu_kernels *kernels, int n_threads)
{
    backend *device;
    error err;
    assert_ok(cpu_open_with(kernels, n_threads, &device, &err), &err);
    return device;
}

static report run_selftest(backend *device, const char *filter, bool tiny_only)
{
    report r = {0};
    error err;
    selftest_options options = {filter, tiny_only, .report = keep_failure, &r};
    assert_ok(selftest_run(device, &options, &r.totals, &err), &err);
    device->api->close(device);
    return r;
}

/* The later sets share all but their inner loops with the first. */
static void every_set_passes_the_selftest(void **state)
{
    (void)state;
    const cpu_kernels *sets[MAX_KERNEL_SETS];
    int n_sets = cpu_fast_kernels(sets);
    for (int i = 0; i < n_sets; i++) {
        const char *filter = i == 0 ? NULL : "linear/,ffn/,index_select/,attend/4/tiny,harsh";
        report r = run_selftest(open_cpu(sets[i], 2), filter, true);
        if (r.totals.n_failed > 0)
            fail_msg("%s:\n%s", sets[i]->name, r.failures);
    }
}

static void long_runs_and_wide_rows_pass_too(void **state)
{
    (void)state;
    const cpu_kernels *sets[MAX_KERNEL_SETS];
    cpu_fast_kernels(sets);
    const char *filter =
        "/small/,few-heads,linear/q4_k/pro,hc_pre/f16/pro/decode,index_select/2k/flash/decode";
    assert_string_equal(run_selftest(open_cpu(sets[0], 2), filter, false).failures, "");
}

static void multiply_without_last_block(const product *p)
{
    product shorter = *p;
    shorter.n_columns -= 32;
    exact_kernels.multiply(&shorter);
}

static void multiply_by_company(const product *p)
{
    exact_kernels.multiply(p);
    if (p->n_inputs > 8)
        p->out[0] = nextafterf(p->out[0], 0);
}

static bool refuse_decode(backend *b, const step *s, error *err)
{
    return s->prefill ? cpu_backend.submit(b, s, err) : error_set(err, ERR_DEVICE, "it broke");
}

static bool shift_positions(backend *b, const step *s, error *err)
{
    static step_row rows[MAX_TRIAL_ROWS];
    static step shifted;
    for (int i = 0; i < s->n_rows; i++)
        rows[i] = (step_row){s->rows[i].sequence_id, s->rows[i].position + 1, 0, 0};
    shifted = *s;
    shifted.rows = rows;
    return cpu_backend.submit(b, &shifted, err);
}

static void the_selftest_finds_and_places_faults(void **state)
{
    (void)state;
    cpu_kernels faulty = exact_kernels;
    faulty.multiply = multiply_without_last_block;
    report r = run_selftest(open_cpu(&faulty, 1), "linear/q8_0/tiny", true);
    assert_int_equal(r.totals.n_passed, 0);
    assert_contains(r.failures,
                    "differ from the exact path, first row 0 of a step of 1 (sequence 2");

    faulty.multiply = multiply_by_company;
    r = run_selftest(open_cpu(&faulty, 1), "linear/q8_0/tiny", true);
    assert_null(strstr(r.failures, "the exact path"));
    assert_contains(r.failures, "run alone, first row 0 of a step of 9");
    assert_contains(r.failures, "in other chunks");

    backend_api api = cpu_backend;
    api.submit = shift_positions;
    backend *device = open_cpu(&exact_kernels, 1);
    device->api = &api;
    r = run_selftest(device, "kv_store/tiny/decode", true);
    assert_contains(r.failures, "window ring: ");
    assert_contains(r.failures, "(never written)");

    api.submit = refuse_decode;
    device = open_cpu(&exact_kernels, 1);
    device->api = &api;
    r = run_selftest(device, "argmax/tiny", true);
    assert_true(r.totals.n_failed == 1 && r.totals.n_passed == 1);
    assert_contains(r.failures, "it broke");
}

/* Runs a case on the exact path and on each fast set, alone and on more threads than cores. */
static void check_case(const test_case *test, void (*judge)(const trial *t, const outcome *o))
{
    const cpu_kernels *sets[1 + MAX_KERNEL_SETS] = {&exact_kernels};
    int n_sets = 1 + cpu_fast_kernels(sets + 1);
    outcome outcomes[2 * COUNT_OF(sets)];
    fixture f;
    trial t;
    error err;
    verdict v = {0};
    assert_ok(fixture_build(&f, test, &err) && trial_prepare(&t, &f, false, &err), &err);
    for (int i = 0; i < 2 * n_sets; i++) {
        backend *device = open_cpu(sets[i / 2], i % 2 ? 19 : 1);
        assert_ok(trial_load(&t, device, &err), &err);
        assert_ok(trial_run(&t, &t.cuts, device, &outcomes[i], &err), &err);
        device->api->close(device);
        if (judge)
            judge(&t, &outcomes[i]);
        else if (i % 2)
            compare_cuts(&t, &outcomes[i], &outcomes[i - 1], &v);
        else
            compare_with_exact(&t, &outcomes[i], &outcomes[0], true, &v);
    }
    assert_string_equal(v.faults, "");
    for (int i = 0; i < 2 * n_sets; i++)
        outcome_free(&outcomes[i]);
    trial_free(&t);
    fixture_free(&f);
}

static void the_thread_count_changes_no_bit(void **state)
{
    (void)state;
    const char *names[] = {"linear/many", "compress+attend/4", "experts/repeated", "gather+head"};
    size_t n_found = 0;
    for (const test_case *test = test_cases; test < test_cases + n_test_cases; test++)
        for (size_t i = 0; i < COUNT_OF(names); i++)
            if (test->shape == &tiny_shape && strcmp(test->name, names[i]) == 0) {
                check_case(test, NULL);
                n_found++;
            }
    assert_int_equal(n_found, COUNT_OF(names));
}

static void make_one_sign(input_row *row, void *out)
{
    for (int i = 0; i < row->width; i++)
        ((float *)out)[i] = (row->position % 2 ? 1 : -1) * (1 + 0.2F * random_normal(&row->random));
}

static void make_one_broken(input_row *row, void *out)
{
    make_normal(row, out);
    ((float *)out)[random_below(&row->random, row->width)] = row->position % 2 ? NAN : INFINITY;
}

/* The largest code of the type, everywhere. */
static void set_largest_codes(tensor *weight)
{
    int fullest = 0;
    int most = 0;
    for (int entry = 0; entry < 256; entry++) {
        int sum = 0;
        for (int i = 0; i < 8; i++)
            sum += iq2_xxs_grid[entry][i];
        fullest = sum > most ? entry : fullest;
        most = MAX_OF(most, sum);
    }
    tensor_type type = weight->type;
    size_t size = (size_t)type_lookup(type)->block_bytes;
    for (uint8_t *b = (uint8_t *)weight->data; b < weight->data + weight->size_bytes; b += size) {
        memset(b, type == TYPE_Q8_0 ? 127 : type == TYPE_MXFP4 ? 0x77 : 255, size);
        for (size_t i = 2; type == TYPE_IQ2_XXS && i < size; i++)
            b[i] = (i - 2) % 8 < 4 ? (uint8_t)fullest : 0;
        if (type != TYPE_MXFP4)
            half_store(b + (type == TYPE_Q2_K ? 80 : 0), 1);
        if (type == TYPE_Q2_K || type == TYPE_Q4_K || type == TYPE_Q5_K || type == TYPE_Q5_1)
            half_store(b + (type == TYPE_Q2_K ? 82 : 2), 0.25F);
    }
}

/* The variant is the number of columns. */
static tensor *build_product(fixture *f, input_maker *maker)
{
    tensor *weight =
        fixture_tensor(f, f->test->type, f->test->variant, 5, 1, (random_spread){0, 1});
    value x = fixture_input(f, f->test->variant, false, maker);
    fixture_check(f, "out", op_linear(&f->plan, weight, x), MATCH_CHAIN);
    return weight;
}

static void build_extreme(fixture *f)
{
    set_largest_codes(build_product(f, make_one_sign));
}

static void build_broken(fixture *f)
{
    build_product(f, make_one_broken);
}

static void build_normal(fixture *f)
{
    build_product(f, make_normal);
}

static void assert_none_finite(const trial *t, const outcome *o)
{
    for (int i = 0; i < 5 * t->n_rows; i++)
        assert_false(isfinite(float_from_bits(load_u32(o->values[0] + 4 * i))));
}

static void sums_do_not_overflow_and_faults_are_not_rounded_away(void **state)
{
    (void)state;
    const tensor_type types[] = {TYPE_Q8_0,    TYPE_Q2_K,   TYPE_Q4_K,  TYPE_Q5_K,
                                 TYPE_IQ2_XXS, TYPE_IQ4_XS, TYPE_MXFP4, TYPE_Q5_1};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        check_case(&(test_case){"extreme", build_extreme, &tiny_shape, types[i], 512, 0, 0}, NULL);
        check_case(&(test_case){"broken", build_broken, &tiny_shape, types[i], 512, 0, 0},
                   assert_none_finite);
    }
}

static void rows_that_no_fast_kernel_takes_still_run(void **state)
{
    (void)state;
    check_case(&(test_case){"odd", build_normal, &tiny_shape, TYPE_Q8_0, 288, 0, 0}, NULL);
    check_case(&(test_case){"odd", build_normal, &tiny_shape, TYPE_F16, 37, 0, 0}, NULL);
}

enum { MOST_COLUMNS = 11 * FAST_COLUMNS, MOST_INPUTS = 20, N_RESULTS = MOST_INPUTS * PANEL_ROWS };

/* In calls of `n_together` inputs. */
static void multiply_in_calls(const cpu_kernels *kernels, product p, const float *x, int n_together,
                              float out[N_RESULTS])
{
    p.input_bytes = (size_t)p.n_columns / FAST_COLUMNS * QUANTISED_BYTES;
    uint8_t *quantised = aligned_alloc(64, round_up(p.n_inputs * p.input_bytes, 64));
    p.scratch = aligned_alloc(64, product_scratch_bytes(p.n_columns));
    p.out_stride = PANEL_ROWS;
    assert_true(quantised && p.scratch);
    memset(out, 0, N_RESULTS * sizeof *out);
    for (size_t i = 0, n_inputs = (size_t)p.n_inputs; i < n_inputs; i += p.n_inputs) {
        p.n_inputs = MIN_OF(n_together, (int)(n_inputs - i));
        p.inputs = quantised;
        p.out = out + i * PANEL_ROWS;
        kernels->quantise(p.type, x + i * p.n_columns, p.n_inputs * p.n_columns, EXPERT_STEPS,
                          quantised);
        kernels->multiply(&p);
    }
    free(quantised);
    free(p.scratch);
}

/* A GPU relies on this when it shares a step's experts with the host. */
static void block_products_depend_only_on_the_rounding(void **state)
{
    (void)state;
    const tensor_type types[] = {TYPE_Q8_0, TYPE_Q2_K,  TYPE_Q4_K, TYPE_Q5_K,
                                 TYPE_Q6_K, TYPE_MXFP4, TYPE_Q5_1, TYPE_IQ2_XXS};
    static float x[MOST_INPUTS * MOST_COLUMNS];
    static uint8_t weights[PANEL_ROWS * MOST_COLUMNS * 34 / 32];
    const cpu_kernels *sets[MAX_KERNEL_SETS];
    int n_sets = cpu_fast_kernels(sets);
    backend *device = open_cpu(sets[0], 1);
    uint64_t seed = 1;
    for (size_t round = 0; round < 6 * COUNT_OF(types); round++) {
        product p = {.type = types[round % COUNT_OF(types)],
                     .weights = weights,
                     .grid = &((cpu_device *)device)->grid};
        p.n_rows = 1 + (int)test_random(&seed, PANEL_ROWS);
        p.n_columns = FAST_COLUMNS * (1 + (int)test_random(&seed, MOST_COLUMNS / FAST_COLUMNS));
        p.n_inputs = 2 + (int)test_random(&seed, MOST_INPUTS - 1);
        p.row_bytes = (size_t)(p.n_columns / type_lookup(p.type)->block_values) *
                      type_lookup(p.type)->block_bytes;
        for (size_t i = 0; i < p.n_rows * p.row_bytes; i++) /* so that every scale is finite */
            weights[i] = (uint8_t)(test_random(&seed, 256) & (p.type == TYPE_MXFP4 ? 0x7f : 0xbf));
        for (int i = 0; i < p.n_inputs * p.n_columns; i++)
            x[i] =
                ((float)test_random(&seed, 2001) - 1000) * (test_random(&seed, 700) ? 1e-3F : 0.1F);
        float alone[MAX_KERNEL_SETS][N_RESULTS], together[N_RESULTS];
        for (int i = 0; i < n_sets; i++) {
            multiply_in_calls(sets[i], p, x, 1, alone[i]);
            multiply_in_calls(sets[i], p, x, MOST_INPUTS, together);
            assert_true(isfinite(together[0]) && together[0] != 0);
            assert_memory_equal(alone[i], together, sizeof together);
            if (i > 0 && sets[i]->rounding != ROUNDS_OWN_WAY &&
                sets[i]->rounding == sets[i - 1]->rounding)
                assert_memory_equal(alone[i], alone[i - 1], sizeof together);
        }
    }
    device->api->close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_set_passes_the_selftest),
        cmocka_unit_test(long_runs_and_wide_rows_pass_too),
        cmocka_unit_test(the_selftest_finds_and_places_faults),
        cmocka_unit_test(the_thread_count_changes_no_bit),
        cmocka_unit_test(sums_do_not_overflow_and_faults_are_not_rounded_away),
        cmocka_unit_test(rows_that_no_fast_kernel_takes_still_run),
        cmocka_unit_test(block_products_depend_only_on_the_rounding),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
