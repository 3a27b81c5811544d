/* The memory plan, and the promises that chunking, batching and rolling back change no logit. */
#include "base/util.h"
#include "bench/bench.h"
#include "engine/state.h"
#include "support/engines.h"

#include <math.h>

enum { N_VOCAB = 512, LONGEST = 600 };
typedef float logits_row[N_VOCAB];

static model *speck, *micro;
static int32_t tokens[LONGEST + 64];

static int open_models(void **state)
{
    (void)state;
    speck = open_model("speck.gguf", (synth_options){.shape = SYNTH_SPECK});
    micro = open_model("micro.gguf", (synth_options){.shape = SYNTH_MICRO});
    draw_tokens(1, tokens, COUNT_OF(tokens));
    return 0;
}

static int close_models(void **state)
{
    (void)state;
    model_close(speck);
    model_close(micro);
    return 0;
}

static bool keep_row(void *rows, int position, const float *logits)
{
    memcpy(((logits_row *)rows)[position], logits, sizeof(logits_row));
    return true;
}

/* Puts the logits of position p, if `rows` is set, into rows[p]. */
static void append(sequence *s, const int32_t *from, int n, int n_decoded, logits_row *rows)
{
    append_request request = {from, n, n_decoded, rows ? n : 0, keep_row, rows, {0}};
    error err;
    assert_ok(engine_append(s, &request, &err), &err);
}

static void run_alone(const model *m, engine_options options, int n, int n_decoded,
                      logits_row *rows)
{
    options.context_tokens = LONGEST;
    engine *e = open_engine(m, options);
    append(sequence_open(e), tokens, n, n_decoded, rows);
    engine_close(e);
}

static void chunks_change_no_logit(void **state)
{
    (void)state;
    static logits_row whole[LONGEST], cut[LONGEST];
    static const int chunks[] = {1, 3, 4, 5, 127, 128, 129, 255, 256, 257};
    engine_options options = {.prefill_rows = LONGEST, .all_logits = true};
    run_alone(speck, options, 520, 0, whole);
    for (size_t i = 0; i < COUNT_OF(chunks); i++) {
        options.prefill_rows = chunks[i];
        int n = MIN_OF(2 * chunks[i] + 260, 520);
        run_alone(speck, options, n, 0, cut);
        assert_memory_equal(whole, cut, n * sizeof(logits_row));
    }
    /* Without all_logits a step ends when its outputs are full. */
    options.prefill_rows = LONGEST;
    run_alone(micro, options, 133, 0, whole);
    run_alone(micro, (engine_options){.n_threads = 2}, 133, 0, cut);
    assert_memory_equal(whole, cut, 133 * sizeof(logits_row));
}

static void exact_decoding_equals_exact_prefill(void **state)
{
    (void)state;
    static logits_row prefilled[LONGEST], decoded[LONGEST];
    run_alone(speck, (engine_options){.exact = true, .all_logits = true}, 300, 0, prefilled);
    run_alone(speck, (engine_options){.exact = true}, 300, 300, decoded);
    assert_memory_equal(prefilled, decoded, 300 * sizeof(logits_row));
}

static void every_weight_type_runs(void **state)
{
    (void)state;
    for (synth_weights weights = SYNTH_Q2; weights <= SYNTH_BF16; weights++) {
        model *m = open_model("typed.gguf", (synth_options){SYNTH_SPECK, .weights = weights});
        logits_row exact[8], fast[8];
        run_alone(m, (engine_options){.exact = true}, 8, 4, exact);
        run_alone(m, (engine_options){0}, 8, 4, fast);
        double difference = 0, size = 0;
        for (int p = 0; p < 8; p++)
            for (int i = 0; i < N_VOCAB; i++) {
                difference += pow(exact[p][i] - fast[p][i], 2);
                size += pow(exact[p][i], 2);
            }
        assert_true(size > 0 && sqrt(difference / size) < 0.04);
        model_close(m);
    }
}

static void decode(engine *e, const segment *segments, int n_segments)
{
    error err;
    assert_ok(engine_step(e, false, segments, n_segments, &err), &err);
}

static void assert_output(engine *e, int output, const logits_row expected)
{
    logits_row row;
    int32_t best;
    error err;
    assert_ok(engine_logits(e, output, row, &err), &err);
    assert_ok(engine_token(e, output, &best, &err), &err);
    assert_memory_equal(row, expected, sizeof row);
    for (int i = 0; i < N_VOCAB; i++)
        assert_true(row[i] <= row[best]);
}

/* The decoded stretch crosses the ends of a group of 4, of 128, of the window and of a page. */
static void check_decoding(const model *m, int start)
{
    static logits_row alone[LONGEST];
    run_alone(m, (engine_options){0}, start + 12, 12, alone);
    engine *e = open_engine(m, (engine_options){.context_tokens = LONGEST, .n_sequences = 3});
    sequence *before = sequence_open(e), *s = sequence_open(e), *after = sequence_open(e);
    assert_null(sequence_open(e));
    append(s, tokens, start, 0, NULL);
    append(after, tokens + 9, 5, 0, NULL);
    error err;
    for (int at = start; at < start + 12; at += 3) {
        decode(e, &(segment){s, tokens + 40, DECODE_ROWS, 0, NULL},
               1); /* a draft, all of it wrong */
        assert_ok(sequence_roll_back(s, at, &err), &err);
        segment segments[] = {{before, tokens + 7, 2, 1, NULL},
                              {s, tokens + at, 3, 3, NULL},
                              {after, tokens, 1, 1, NULL}};
        decode(e, segments, 3);
        for (int i = 0; i < 3; i++)
            assert_output(e, 1 + i, alone[at + i]);
    }
    engine_close(e);
}

static void decoding_is_the_same_alone_in_a_batch_and_after_rolling_back(void **state)
{
    (void)state;
    check_decoding(speck, 0);
    check_decoding(speck, 250);
    check_decoding(speck, 505);
    check_decoding(micro, 122);
}

static void a_copy_goes_on_as_the_original(void **state)
{
    (void)state;
    static logits_row expected[LONGEST], actual[LONGEST];
    static const int lengths[] = {1, 3, 4, 127, 128, 131, 255, 256, 257, 389, 512};
    run_alone(speck, (engine_options){0}, 580, 0, expected);
    engine *e = open_engine(speck, (engine_options){.context_tokens = LONGEST, .n_sequences = 2});
    sequence *original = sequence_open(e);
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        int n = lengths[i], n_more = MIN_OF(130, 580 - n), length = sequence_length(original);
        append(original, tokens + length, n - length, 0, NULL);
        sequence *copy = sequence_open(e);
        error err;
        assert_ok(sequence_copy(copy, original, &err), &err);
        append(copy, tokens + n, n_more, 0, actual);
        assert_memory_equal(expected + n, actual + n, n_more * sizeof(logits_row));
        sequence_close(copy);
    }
    engine_close(e);
}

static bool cancel_at_once(void *context, uint64_t done, uint64_t total)
{
    (void)context, (void)done, (void)total;
    return false;
}

static void a_refusal_loses_nothing(void **state)
{
    (void)state;
    engine *e = open_engine(speck, (engine_options){.context_tokens = 100, .prefill_rows = 40});
    sequence *s = sequence_open(e);
    error err;
    append_request request = {.tokens = tokens, .n_tokens = 101, .report = {cancel_at_once, NULL}};
    assert_false(engine_append(s, &request, &err));
    assert_contains(err.message, "101 tokens do not fit the context of 100");
    assert_false(
        engine_append(s, &(append_request){.tokens = (int32_t[]){5, 512}, .n_tokens = 2}, &err));
    assert_contains(err.message, "token 512");
    assert_false(engine_step(e, false, &(segment){s, tokens, DECODE_ROWS + 1, 0, NULL}, 1, &err));
    assert_int_equal(sequence_length(s), 0);
    request.n_tokens = 100;
    assert_false(engine_append(s, &request, &err));
    assert_int_equal(err.code, ERR_CANCELLED);
    assert_int_equal(sequence_length(s), 40);
    assert_false(sequence_roll_back(s, 40 - DECODE_ROWS - 1, &err));
    assert_false(sequence_roll_back(s, 41, &err));
    assert_int_equal(sequence_length(s), 40);
    engine_close(e);
}

static void a_logit_that_is_not_finite_is_an_error(void **state)
{
    (void)state;
    model *m =
        open_model("nan.gguf", (synth_options){SYNTH_SPECK, .fault = FAULT_VALUE,
                                               .target = "output_hc_base.weight", .number = NAN});
    engine *e = open_engine(m, (engine_options){.context_tokens = 64});
    logits_row rows[4];
    error err;
    append_request request = {tokens, 4, 0, 1, keep_row, rows, {0}};
    assert_false(engine_append(sequence_open(e), &request, &err));
    assert_contains(err.message, "not a finite number at position 3");
    engine_close(e);
    model_close(m);
}

typedef struct {
    bench_result results[4];
    int n_results;
} bench_record;

static void check_result(void *context, const bench_result *r)
{
    bench_record *record = context;
    record->results[record->n_results++] = *r;
    assert_int_equal(r->n_decode_steps, 3);
    assert_true(r->prefill_tps > 0 && r->decode_tps > 0 && r->bandwidth_share > 0);
    assert_int_equal(r->block_cost > 0, r->streams == 1);
    const int rows[N_PROFILES] = {r->streams, BENCH_BLOCK_ROWS, 20, r->depth < 200 ? 0 : 200,
                                  r->depth};
    for (int kind = 0; kind < N_PROFILES; kind++)
        assert_int_equal(r->profiles[kind] ? r->profiles[kind]->n_rows : 0,
                         kind == PROFILE_DECODE || r->streams == 1 ? rows[kind] : 0);
    const step_profile *decode = r->profiles[PROFILE_DECODE];
    int n_ops = 0, n_named = 0;
    for (int i = 0; i < decode->n_lines; i++) {
        n_ops += decode->lines[i].n_stages;
        n_named += strcmp(decode->lines[i].name, "linear attn_q_b") == 0;
    }
    assert_int_equal(n_ops, speck->plan.n_ops - SAMPLE_INPUTS);
    assert_int_equal(n_named, 1);
}

static void bench_reports_each_depth_and_stream_count(void **state)
{
    (void)state;
    bench_record record = {0};
    bench_options options = {.engine = {.backend = "cpu", .n_threads = 1},
                             .depths = (int[]){300, 20, 300},
                             .n_depths = 3,
                             .streams = (int[]){1, 16},
                             .n_streams = 2,
                             .n_decode_steps = 3,
                             .profile = true,
                             .on_result = check_result,
                             .context = &record};
    error err;
    assert_ok(bench_run(speck, &options, &err), &err);
    const bench_result *r = record.results;
    assert_int_equal(record.n_results, 4);
    assert_true(r[0].depth == 20 && r[1].streams == 16 && r[2].depth == 300);
    assert_true(r[0].step_bytes < r[2].step_bytes && r[2].step_bytes < r[3].step_bytes);
    assert_int_equal(r[3].memory_bytes - r[2].memory_bytes, 15 * 2 * speck->plan.page_bytes);
    options.streams = (int[]){1, 17};
    assert_false(bench_run(speck, &options, &err));
    assert_contains(err.message, "from 1 to 16");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chunks_change_no_logit),
        cmocka_unit_test(exact_decoding_equals_exact_prefill),
        cmocka_unit_test(every_weight_type_runs),
        cmocka_unit_test(decoding_is_the_same_alone_in_a_batch_and_after_rolling_back),
        cmocka_unit_test(a_copy_goes_on_as_the_original),
        cmocka_unit_test(a_refusal_loses_nothing),
        cmocka_unit_test(a_logit_that_is_not_finite_is_an_error),
        cmocka_unit_test(bench_reports_each_depth_and_stream_count),
    };
    return cmocka_run_group_tests(tests, open_models, close_models);
}
