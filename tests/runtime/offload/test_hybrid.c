/* No bit depends on whether the CPU or a card computes an expert. The card is the CPU posing as
 * one, or the back end that the argument names. */
#include "backend/cpu/cpu.h"
#include "base/half.h"
#include "base/pages.h"
#include "engine/memory_plan.h"
#include "plan/build.h"
#include "runtime/offload/host_experts.h"
#include "support/streaming.h"
#include "support/watched_device.h"
#include "synth/random_tensor.h"

#include <math.h>
#include <sys/mman.h>

enum { N_USED = 6, WHOLE_CACHE = 1 << 30, SLOW_BUS_MICROSECONDS = 3000 };

static const char *backend_name;

static backend *open_card(watch_options posing)
{
    error err;
    backend *b;
    posing.own_memory = posing.pins_files = true;
    if (!backend_name)
        return open_watched_device(posing);
    assert_ok(backend_open(backend_name, &(backend_options){0}, &b, &err), &err);
    return b;
}

static int need_a_fitting_cpu(const cpu_kernels *sets[MAX_KERNEL_SETS])
{
    int n_sets = cpu_fast_kernels(sets);
    if (!sets[0]->rounding)
        skip();
    return n_sets;
}

typedef struct {
    tensor_type types[EXPERT_MATRICES];
    int width, n_hidden, n_experts, n_rows;
    float limit;
} experts_case;

static tensor random_experts(random_source *random, tensor_type type, int n_columns, int n_rows,
                             int n_experts)
{
    tensor t = tensor_shaped("experts", type, n_columns, n_rows, n_experts);
    void *data = pages_allocate(t.size_bytes);
    assert_non_null(t.data = data);
    random_tensor_fill(random, type, (random_spread){0, 0.2F}, data,
                       (size_t)n_columns * n_rows * n_experts);
    return t;
}

/* Takes over the device. Every third row has outliers, and one is all zeros. */
static buffer parts_on(backend *device, const plan *p, int n_rows, backend_limits limits,
                       expert_stats *stats)
{
    const op *o = &p->ops[p->n_ops - 1];
    size_t width = (size_t)o->ffn.gate->n_columns, n_choices = (size_t)n_rows * N_USED;
    float *x = calloc(n_rows * width, sizeof *x), *weights = calloc(n_choices, sizeof *weights);
    float *parts = calloc(n_choices * width, sizeof *parts);
    int32_t *ids = calloc(n_choices, sizeof *ids);
    step_row *rows = calloc((size_t)n_rows, sizeof *rows);
    if (!x || !weights || !parts || !ids || !rows)
        abort();
    random_source random = {7};
    for (size_t i = 0; i < n_rows * width; i++) {
        float size = i / width == 4 ? 0 : i / width % 3 == 0 && i % 331 == 5 ? 200 : 1;
        x[i] = half_to_float(float_to_half(size * random_normal(&random)));
    }
    for (size_t i = 0; i < n_choices; i++)
        weights[i] = random_normal(&random);
    random_expert_table(&random, (int)o->ffn.gate->n_matrices, N_USED, ids, (size_t)n_rows);

    error err;
    limits.n_rows = MAX_OF(n_rows, DECODE_ROWS);
    limits.n_outputs = DECODE_ROWS;
    limits.n_sequences = limits.n_pages = limits.max_tokens = 1;
    runner r = {device, p, .limits = limits};
    step s = {n_rows > DECODE_ROWS, n_rows, rows, .inputs = (const void *[]){x, ids, weights}};
    region all = {REGION_VALUE, o->out[0], 0, n_choices * width * sizeof *parts};
    assert_ok(runner_load(&r, (progress){0}, &err) &&
                  runner_submit(&r, (pass_part){.pass = PASS_MAIN}, &s, &err) &&
                  runner_wait(&r, &err) && runner_read(&r, all, parts, &err),
              &err);
    assert_string_equal(device->device.warning, "");
    assert_true(isfinite(parts[0]) && parts[0] != 0);
    expert_stats_add(stats, runner_expert_stats(&r));
    runner_close(&r);
    buffer results = {0};
    buffer_add(&results, parts, all.size_bytes);
    void *arrays[] = {x, weights, parts, ids, rows};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    return results;
}

static expert_stats assert_same_parts(experts_case c, uint64_t cache_bytes)
{
    const cpu_kernels *sets[MAX_KERNEL_SETS];
    int n_sets = need_a_fitting_cpu(sets);
    random_source random = {c.types[0]};
    tensor matrices[] = {random_experts(&random, c.types[0], c.width, c.n_hidden, c.n_experts),
                         random_experts(&random, c.types[1], c.width, c.n_hidden, c.n_experts),
                         random_experts(&random, c.types[2], c.n_hidden, c.width, c.n_experts)};
    error err;
    plan p = {0};
    value x = op_input(&p, c.width, false), ids = op_input(&p, N_USED, true);
    expert_choice choice = {ids, op_input(&p, N_USED, false)};
    ffn_op ffn = {&matrices[0], &matrices[1], &matrices[2], .limit = c.limit};
    plan_keep(&p, op_experts(&p, ffn, choice, x, NO_VALUE));
    assert_ok(plan_finish(&p, &err), &err);
    expert_stats stats = {0};
    for (int i = 0; i < (backend_name ? n_sets : 1) && sets[i]->rounding; i++) {
        if (i > 0 && sets[i]->rounding == sets[i - 1]->rounding)
            continue;
        backend *cpu;
        assert_ok(cpu_open_with(sets[i], 1, &cpu, &err), &err);
        buffer expected = parts_on(cpu, &p, c.n_rows, (backend_limits){0}, &stats);
        backend_limits hybrid = {.expert_cache_bytes = cache_bytes, .rounding = sets[i]->rounding};
        buffer actual = parts_on(open_card((watch_options){.fill_microseconds = 100}), &p, c.n_rows,
                                 hybrid, &stats);
        assert_same_results(&expected, &actual);
        buffer_free(&expected);
        buffer_free(&actual);
    }
    plan_free(&p);
    for (int i = 0; i < EXPERT_MATRICES; i++)
        munmap((void *)matrices[i].data, matrices[i].size_bytes);
    return stats;
}

static void the_card_has_the_bits_of_the_cpu_in_every_type(void **state)
{
    (void)state;
    int n_types = 0;
    for (tensor_type type = 0; type <= TYPE_MXFP4; type++)
        if (type_lookup(type) && type_lookup(type)->block_values > 1) {
            experts_case c = {{type, type, type},           512, 256, N_USED, 2,
                              n_types++ % 2 ? 10 : INFINITY};
            assert_int_equal(assert_same_parts(c, WHOLE_CACHE).host_bytes, 0);
        }
    assert_int_equal(n_types, 20);
}

static void and_in_long_steps_and_long_rows(void **state)
{
    (void)state;
    const experts_case cases[] = {
        {{TYPE_IQ2_XXS, TYPE_Q4_K, TYPE_Q2_K}, 256, 256, 7, 343, 10},
        {{TYPE_Q8_0, TYPE_IQ2_XXS, TYPE_Q3_K}, 2816, 256, N_USED, 1, INFINITY},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(assert_same_parts(cases[i], WHOLE_CACHE).host_bytes, 0);
}

static void both_sides_share_a_step(void **state)
{
    (void)state;
    experts_case c = {{TYPE_IQ2_XXS, TYPE_IQ2_XXS, TYPE_Q2_K}, 256, 256, 96, 17, 10};
    expert_stats stats = assert_same_parts(c, 1 << 20);
    assert_true(stats.host_bytes > 0 && stats.n_hits > 0);
}

static buffer results_of(const model *m, watch_options posing, uint64_t cache_bytes,
                         expert_stats *stats)
{
    backend_limits limits = {.expert_cache_bytes = cache_bytes,
                             .rounding = host_experts_rounding(&m->plan)};
    rig r = rig_open_with(open_card(posing), &m->plan, limits, NULL);
    assert_int_equal(*r.runner->device->device.warning != 0, posing.exact);
    run_all_steps(&r, 5);
    *stats = rig_stats(&r);
    buffer results = r.results;
    r.results = (buffer){0};
    rig_close(&r);
    return results;
}

static void assert_cache_and_bus_change_nothing(model *m)
{
    need_a_fitting_cpu((const cpu_kernels *[MAX_KERNEL_SETS]){0});
    expert_stats stats;
    buffer expected = results_of(m, (watch_options){0}, WHOLE_CACHE, &stats);
    assert_int_equal(stats.host_bytes, 0);
    for (int i = 0; i < (backend_name ? 1 : 4); i++) {
        watch_options posing = {.fill_microseconds = i / 2 * SLOW_BUS_MICROSECONDS};
        buffer actual = results_of(m, posing, i % 2 ? 2 << 20 : SMALLEST_CACHE, &stats);
        assert_same_results(&expected, &actual);
        assert_true(!posing.fill_microseconds || 2 * stats.host_bytes > stats.missed_bytes);
        buffer_free(&actual);
    }
    buffer_free(&expected);
    model_close(m);
}

static void deepseek_with_two_kinds_of_expert(void **state)
{
    (void)state;
    synth_options options = {.weights = SYNTH_Q2_Q4, .n_experts = 12};
    assert_cache_and_bus_change_nothing(open_synthetic("v4.gguf", options, !backend_name));
}

static void the_other_models_and_their_drafters(void **state)
{
    (void)state;
    const synth_shape shapes[] = {SYNTH_GLM_TINY, SYNTH_V41_TINY, SYNTH_GLM_FLASH_TINY};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        synth_options options = {.shape = shapes[i], .weights = SYNTH_Q2};
        assert_cache_and_bus_change_nothing(open_synthetic("other.gguf", options, true));
    }
}

static void a_card_that_rounds_differently_gets_no_help(void **state)
{
    (void)state;
    need_a_fitting_cpu((const cpu_kernels *[MAX_KERNEL_SETS]){0});
    model *m = open_synthetic("v4.gguf", (synth_options){.weights = SYNTH_Q2}, false);
    expert_stats stats;
    buffer results = results_of(m, (watch_options){.exact = true, .fill_microseconds = 500},
                                SMALLEST_CACHE, &stats);
    assert_true(stats.missed_bytes > 0 && stats.host_bytes == 0);
    buffer_free(&results);
    model_close(m);
}

static void a_driver_that_pins_less_changes_nothing(void **state)
{
    (void)state;
    need_a_fitting_cpu((const cpu_kernels *[MAX_KERNEL_SETS]){0});
    model *m =
        open_synthetic("v4.gguf", (synth_options){.weights = SYNTH_Q2, .n_experts = 96}, false);
    expert_stats stats;
    buffer expected = results_of(m, (watch_options){0}, WHOLE_CACHE, &stats);
    for (int n_refused = 1; n_refused <= 2; n_refused++) { /* the file, and then a copy too */
        watch_options posing = {.n_refused_pins = n_refused,
                                .fill_microseconds = SLOW_BUS_MICROSECONDS};
        buffer actual = results_of(m, posing, SMALLEST_CACHE, &stats);
        assert_same_results(&expected, &actual);
        assert_true(stats.host_bytes > 0);
        buffer_free(&actual);
    }
    buffer_free(&expected);
    model_close(m);
}

static void the_cache_learns_though_the_cpu_takes_every_miss(void **state)
{
    (void)state;
    need_a_fitting_cpu((const cpu_kernels *[MAX_KERNEL_SETS]){0});
    model *m =
        open_synthetic("v4.gguf", (synth_options){.weights = SYNTH_Q2, .n_experts = 64}, false);
    backend_limits limits = {.expert_cache_bytes = 4 << 20,
                             .rounding = host_experts_rounding(&m->plan)};
    watch_options posing = {.fill_microseconds = SLOW_BUS_MICROSECONDS};
    rig r = rig_open_with(open_card(posing), &m->plan, limits, NULL);
    expert_stats last = {0};
    for (int i = 0; i < 100000 && (i == 0 || last.missed_bytes > 0); i++) {
        expert_stats before = rig_stats(&r);
        r.lengths[0] = 0;
        run_step(&r, (rig_step){.n_tokens = {1}});
        last = expert_stats_since(rig_stats(&r), before);
        assert_true(i > 0 || last.host_bytes > 0);
    }
    assert_int_equal(last.missed_bytes, 0);
    rig_close(&r);
    model_close(m);
}

static void it_is_chosen_for_a_small_cache_on_a_card_of_its_own(void **state)
{
    (void)state;
    need_a_fitting_cpu((const cpu_kernels *[MAX_KERNEL_SETS]){0});
    model *m =
        open_synthetic("v4.gguf", (synth_options){.weights = SYNTH_Q2, .n_experts = 192}, false);
    static const struct {
        const char *hybrid;
        bool is_roomy, unified, expected;
    } cases[] = {{NULL, false, false, true},
                 {"off", false, false, false},
                 {"auto", true, false, false},
                 {"on", true, false, true},
                 {"on", false, true, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        backend *b = open_card((watch_options){.unified_memory = cases[i].unified});
        engine_options options = {.context_tokens = 256,
                                  .prefill_rows = 16,
                                  .stream_experts = true,
                                  .hybrid = cases[i].hybrid};
        memory_plan planned;
        error err;
        assert_ok(memory_plan_make(b, m, &options, &planned, &err), &err);
        options.memory_bytes =
            planned.total_bytes - (cases[i].is_roomy ? 0 : planned.cache_bytes / 2);
        assert_ok(memory_plan_make(b, m, &options, &planned, &err), &err);
        assert_int_equal(planned.limits.rounding != ROUNDS_OWN_WAY, cases[i].expected);
        assert_int_equal(planned.device.state_salt != b->device.state_salt, cases[i].expected);
        b->api->close(b);
    }
    model_close(m);
}

int main(int argc, char **argv)
{
    backend_name = argc > 1 ? argv[1] : NULL;
    const struct CMUnitTest on_any_card[] = {
        cmocka_unit_test(the_card_has_the_bits_of_the_cpu_in_every_type),
        cmocka_unit_test(and_in_long_steps_and_long_rows),
        cmocka_unit_test(both_sides_share_a_step),
        cmocka_unit_test(deepseek_with_two_kinds_of_expert),
        cmocka_unit_test(the_other_models_and_their_drafters),
    };
    const struct CMUnitTest posing[] = {
        cmocka_unit_test(a_card_that_rounds_differently_gets_no_help),
        cmocka_unit_test(a_driver_that_pins_less_changes_nothing),
        cmocka_unit_test(the_cache_learns_though_the_cpu_takes_every_miss),
        cmocka_unit_test(it_is_chosen_for_a_small_cache_on_a_card_of_its_own),
    };
    return cmocka_run_group_tests(on_any_card, NULL, NULL) +
           (backend_name ? 0 : cmocka_run_group_tests(posing, NULL, NULL));
}
