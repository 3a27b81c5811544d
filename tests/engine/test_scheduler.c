/* Batching, cancelling and the prefix cache in memory. */
#include "base/util.h"
#include "engine/engine_private.h"
#include "support/engines.h"

#include <math.h>

static model *speck;
static int32_t tokens[8192];

typedef struct {
    engine *engine;
    scheduler *scheduler;
} fixture;

static fixture start(engine_options options, int max_waiting)
{
    engine *e = open_engine(speck, options);
    return (fixture){e, open_scheduler(e, (scheduler_options){.max_waiting = max_waiting})};
}

static void stop(fixture f)
{
    scheduler_close(f.scheduler);
    assert_int_equal(engine_pages_used(f.engine), 0);
    engine_close(f.engine);
}

/* A bias of -100 is a mask on the device, and one just above it an edit on the host. */
static void a_ban_gives_the_reply_of_the_same_bias(void **state)
{
    (void)state;
    static reply replies[3];
    token_bias biases[2];
    fixture f = start((engine_options){.context_tokens = 512, .fixed_drafts = 2}, 0);
    for (int i = 0; i < 3; i++) {
        generation_request r = request_for(tokens, 9, 24, &replies[i]);
        for (int k = 0; i > 0 && k < 2; k++)
            biases[k] = (token_bias){replies[0].tokens[k], i == 1 ? -100 : -99};
        r.sampling.biases = biases;
        r.sampling.n_biases = i ? 2 : 0;
        submit(f.scheduler, r);
        run_until_idle(f.scheduler);
    }
    assert_int_not_equal(replies[1].tokens[0], replies[0].tokens[0]);
    assert_same_reply(&replies[1], &replies[2]);
    stop(f);
}

static void a_reply_is_the_same_alone_and_among_15_others(void **state)
{
    (void)state;
    static reply replies[16];
    fixture f = start((engine_options){.context_tokens = 512, .n_sequences = 16}, 0);
    for (int i = 0; i < 16; i++) /* by fours they share a prefix */
        submit(f.scheduler, request_for(tokens + i / 4, 1 + i * 19, 200, &replies[i]));
    int most_running = 0;
    while (scheduler_step(f.scheduler))
        most_running = MAX_OF(most_running, scheduler_read_stats(f.scheduler).n_running);
    scheduler_stats stats = scheduler_read_stats(f.scheduler);
    assert_int_equal(most_running, 16);
    assert_int_equal(stats.n_generated_tokens, 16 * 200);
    assert_true(stats.n_decode_steps < 16 * 200 / 2);
    for (int i = 0; i < 16; i += 3) {
        reply alone = generate_afresh(speck, tokens + i / 4, 1 + i * 19, 200);
        assert_same_reply(&alone, &replies[i]);
    }
    stop(f);
}

static void a_long_prefill_freezes_no_one(void **state)
{
    (void)state;
    reply talking, reading, quick;
    fixture f =
        start((engine_options){.context_tokens = 2048, .n_sequences = 3, .prefill_rows = 128}, 0);
    submit(f.scheduler, request_for(tokens, 5, 600, &talking));
    scheduler_step(f.scheduler);
    request_id long_one = submit(f.scheduler, request_for(tokens + 1, 2000, 1, &reading));
    submit(f.scheduler, request_for(tokens + 2, 40, 2, &quick));
    bool was_prefill = false;
    while (quick.n_finishes == 0) {
        int n_before = talking.n_tokens;
        scheduler_step(f.scheduler);
        bool is_prefill = talking.n_tokens == n_before && talking.n_finishes == 0;
        assert_false(was_prefill && is_prefill);
        was_prefill = is_prefill;
    }
    assert_in_range(scheduler_read_stats(f.scheduler).n_prefilled_tokens, 5 + 40 + 32, 250);
    scheduler_cancel(f.scheduler, long_one);
    stop(f);
    assert_int_equal(reading.result.reason, FINISH_CANCELLED);
    assert_int_equal(talking.n_finishes, 1);
}

/* The second prompt starts 30 tokens before a page ends, so its first snapshot needs older rows. */
static void snapshots_do_not_shorten_a_prefill_step(void **state)
{
    (void)state;
    fixture f = start((engine_options){.context_tokens = 2048, .prefill_rows = 1024}, 0);
    generate(f.scheduler, tokens, 2 * PAGE_TOKENS - 29, 1);
    generate(f.scheduler, tokens, 1400, 1);
    assert_int_equal(scheduler_read_stats(f.scheduler).n_prefill_steps, 2);
    for (int n_pages = 2; n_pages <= 5; n_pages += 3) {
        reply resumed = generate(f.scheduler, tokens, n_pages * PAGE_TOKENS + 3, 4);
        reply afresh = generate_afresh(speck, tokens, n_pages * PAGE_TOKENS + 3, 4);
        assert_int_equal(tokens_computed(&resumed), 3);
        assert_same_reply(&afresh, &resumed);
    }
    stop(f);
}

static bool give_up_after_200(void *context, int n_done, int n_cached, int n_total)
{
    (void)context, (void)n_total;
    return n_done - n_cached < 200;
}

static void retries_of_a_cancelled_prefill_get_there(void **state)
{
    (void)state;
    fixture f = start((engine_options){.context_tokens = 1024, .prefill_rows = 100}, 0);
    reply r;
    request_id id = submit(f.scheduler, request_for(tokens, 900, 5, &r));
    scheduler_step(f.scheduler);
    scheduler_cancel(f.scheduler, id);
    scheduler_step(f.scheduler);
    assert_int_equal(r.result.reason, FINISH_CANCELLED);
    assert_int_equal(scheduler_read_stats(f.scheduler).n_prefilled_tokens, 100);
    for (int n_tries = 0; r.n_tokens == 0; n_tries++) {
        assert_true(n_tries < 6);
        generation_request request = request_for(tokens, 900, 5, &r);
        request.hooks.on_prefill = give_up_after_200;
        submit(f.scheduler, request);
        run_until_idle(f.scheduler);
    }
    assert_in_range(scheduler_read_stats(f.scheduler).n_prefilled_tokens, 900, 901);
    reply afresh = generate_afresh(speck, tokens, 900, 5);
    assert_same_reply(&afresh, &r);
    stop(f);
}

static void a_cached_prefix_changes_no_reply(void **state)
{
    (void)state;
    static const struct {
        int length, edit, n_cached;
    } cases[] = {
        {700, -1, 0},   {700, -1, 699}, {670, -1, 512}, {700, 300, 256}, {700, 255, 0},
        {512, -1, 256}, {512, -1, 511}, {513, -1, 512}, {760, -1, 699},  {1, -1, 0},
    };
    fixture f = start((engine_options){.context_tokens = 4096}, 0);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int32_t prompt[760];
        memcpy(prompt, tokens, sizeof prompt);
        if (cases[i].edit >= 0)
            prompt[cases[i].edit] = 2;
        reply cached = generate(f.scheduler, prompt, cases[i].length, 6);
        reply afresh = generate_afresh(speck, prompt, cases[i].length, 6);
        assert_int_equal(cached.result.n_cached_tokens, cases[i].n_cached);
        assert_same_reply(&afresh, &cached);
    }
    stop(f);
}

static void a_conversation_computes_only_what_is_new(void **state)
{
    (void)state;
    fixture f = start((engine_options){.context_tokens = 4096, .exact = true}, 0);
    int32_t history[1024];
    int n = 0;
    reply r;
    for (int turn = 0; turn < 5; turn++) {
        draw_tokens(turn, history + n, 33);
        r = generate(f.scheduler, history, n += 33, 100);
        assert_int_equal(tokens_computed(&r), turn ? 34 : 33); /* the last token was never fed */
        memcpy(history + n, r.tokens, 100 * sizeof *history);
        n += 100;
    }
    stop(f);
    /* On the exact path decoded and prefilled state are the same bits. */
    f = start((engine_options){.context_tokens = 4096, .exact = true}, 0);
    reply afresh = generate(f.scheduler, history, n - 100, 100);
    assert_same_reply(&afresh, &r);
    stop(f);
}

static void requests_that_arrive_together_prefill_their_prefix_once(void **state)
{
    (void)state;
    static reply replies[4];
    fixture f = start((engine_options){.context_tokens = 2048, .n_sequences = 4}, 0);
    for (int i = 0; i < 4; i++)
        submit(f.scheduler, request_for(tokens, 1500, 2, &replies[i]));
    run_until_idle(f.scheduler);
    assert_true(scheduler_read_stats(f.scheduler).n_prefilled_tokens < 2 * 1500);
    for (int i = 1; i < 4; i++)
        assert_same_reply(&replies[0], &replies[i]);
    stop(f);
}

/* Some pass a page end, where the cache wants a snapshot, and the second round resumes there. */
static void prompts_that_arrive_together_share_a_step(void **state)
{
    (void)state;
    static const synth_shape shapes[] = {SYNTH_SPECK, SYNTH_GLM_SPECK, SYNTH_GLM_FLASH_SPECK,
                                         SYNTH_V41_SPECK};
    static const int lengths[] = {260, 1, 17, 270, 40, 150};
    for (size_t k = 0; k < COUNT_OF(shapes); k++) {
        model *m = open_model("together.gguf", (synth_options){.shape = shapes[k]});
        engine *e = open_engine(
            m, (engine_options){.context_tokens = 4096, .n_sequences = 6, .prefill_rows = 4096});
        fixture f = {e, open_scheduler(e, (scheduler_options){0})};
        for (int round = 0; round < 2; round++) {
            static reply replies[COUNT_OF(lengths)];
            uint64_t n_before = scheduler_read_stats(f.scheduler).n_prefill_steps;
            for (size_t i = 0; i < COUNT_OF(lengths); i++)
                submit(f.scheduler, request_for(tokens + 300 * i,
                                                lengths[i] - round * (lengths[i] > 256 ? 2 : 0), 3,
                                                &replies[i]));
            run_until_idle(f.scheduler);
            assert_int_equal(scheduler_read_stats(f.scheduler).n_prefill_steps - n_before, 1);
            for (size_t i = 0; i < COUNT_OF(lengths); i++) {
                int n_prompt = replies[i].result.n_prompt_tokens;
                reply alone = generate_afresh(m, tokens + 300 * i, n_prompt, 3);
                assert_same_reply(&alone, &replies[i]);
                if (round == 1)
                    assert_int_equal(replies[i].result.n_cached_tokens,
                                     MIN_OF(n_prompt - 1, PAGE_TOKENS));
            }
        }
        stop(f);
        model_close(m);
    }
}

static void the_least_recently_used_prefix_goes_first(void **state)
{
    (void)state;
    fixture f = start((engine_options){.context_tokens = 512}, 0); /* 4 pages */
    static const struct {
        int chat, n_cached;
    } visits[] = {{0, 0}, {1, 0}, {2, 0}, {0, 256}, {3, 0}, {0, 256}, {2, 256}, {1, 0}};
    for (size_t i = 0; i < COUNT_OF(visits); i++) {
        reply r = generate(f.scheduler, tokens + visits[i].chat, 257, 1);
        assert_int_equal(r.result.n_cached_tokens, visits[i].n_cached);
    }
    stop(f);
}

static void replies_that_outgrow_the_pages_take_turns(void **state)
{
    (void)state;
    static reply replies[2];
    fixture f = start(
        with_least_memory(speck, (engine_options){.context_tokens = 1024, .n_sequences = 2}), 0);
    for (int i = 0; i < 2; i++)
        submit(f.scheduler, request_for(tokens + i, 250, 600, &replies[i]));
    bool stepped_back = false;
    while (scheduler_step(f.scheduler)) {
        scheduler_stats stats = scheduler_read_stats(f.scheduler);
        assert_true(stats.snapshot_bytes <= engine_memory(f.engine)->snapshot_bytes);
        stepped_back = stepped_back || (stats.n_waiting > 0 && replies[1].n_tokens > 0);
    }
    assert_true(stepped_back);
    for (int i = 0; i < 2; i++) {
        reply alone = generate_afresh(speck, tokens + i, 250, 600);
        assert_same_reply(&alone, &replies[i]);
    }
    stop(f);
}

static token_mask allow_32_to_63(void *context)
{
    (void)context;
    static const uint32_t mask[16] = {0, UINT32_MAX};
    return mask;
}

static void favour_40_and_7(void *context, float *logits, int n_vocab)
{
    (void)context, (void)n_vocab;
    logits[40] = 100;
    logits[7] = 200;
}

static void hooks_steer_and_limits_end_a_reply(void **state)
{
    (void)state;
    fixture f = start((engine_options){.context_tokens = 30}, 0);
    reply r, by_logits;
    generation_request request = request_for(tokens, 10, 0, &by_logits);
    request.sampling = (sampler_options){.logprobs = true};
    request.hooks.allowed_tokens = allow_32_to_63;
    submit(f.scheduler, request);
    request = request_for(tokens, 10, 0, &r);
    request.sampling = (sampler_options){0};
    request.hooks.allowed_tokens = allow_32_to_63;
    submit(f.scheduler, request);
    run_until_idle(f.scheduler);
    assert_int_equal(r.result.reason, FINISH_CONTEXT);
    assert_int_equal(r.n_tokens, 20);
    assert_memory_equal(r.tokens, by_logits.tokens, sizeof r.tokens);
    for (int i = 0; i < 20; i++)
        assert_in_range(r.tokens[i], 32, 63);

    r = (reply){.n_tokens = REPLY_MAX_TOKENS - 2};
    request.hooks.edit_logits = favour_40_and_7;
    submit(f.scheduler, request);
    run_until_idle(f.scheduler);
    assert_int_equal(r.result.reason, FINISH_STOPPED);
    assert_int_equal(r.result.n_generated_tokens, 2);
    assert_int_equal(r.tokens[REPLY_MAX_TOKENS - 1], 40);
    stop(f);
}

static void assert_refused(scheduler *s, generation_request request, error_code code)
{
    error err;
    assert_false(scheduler_submit(s, &request, NULL, &err));
    assert_int_equal(err.code, code);
}

static void refuses_at_once_and_carries_on(void **state)
{
    (void)state;
    fixture f = start((engine_options){.context_tokens = 30}, 1);
    reply refused, running, waiting;
    assert_refused(f.scheduler, request_for(tokens, 30, 1, &refused), ERR_CONTEXT);
    assert_refused(f.scheduler, request_for(tokens, 0, 1, &refused), ERR_INPUT);
    assert_refused(f.scheduler, request_for(tokens, 5, -1, &refused), ERR_INPUT);
    assert_refused(f.scheduler, request_for((int32_t[]){-1}, 1, 1, &refused), ERR_INPUT);
    submit(f.scheduler, request_for(tokens, 29, 1, &running));
    submit(f.scheduler, request_for(tokens, 5, 1, &waiting));
    assert_refused(f.scheduler, request_for(tokens, 5, 1, &refused), ERR_BUSY);
    run_until_idle(f.scheduler);
    assert_int_equal(refused.n_finishes, 0);
    assert_true(running.n_tokens == 1 && waiting.result.reason == FINISH_MAX_TOKENS);
    stop(f);
}

static void a_broken_state_fails_its_request_and_is_not_cached(void **state)
{
    (void)state;
    model *m =
        open_model("nan.gguf", (synth_options){SYNTH_SPECK, SYNTH_F32, .fault = FAULT_VALUE,
                                               .target = "token_embd.weight", .number = NAN});
    engine *e = open_engine(m, (engine_options){.context_tokens = 64, .n_sequences = 2});
    fixture f = {e, open_scheduler(e, (scheduler_options){0})};
    reply broken, sound;
    generation_request request = request_for(tokens, 9, 5, &sound);
    request.hooks.allowed_tokens = allow_32_to_63;
    submit(f.scheduler, request);
    for (int i = 0; i < 2; i++) {
        submit(f.scheduler, request_for((int32_t[]){5, 6, 7, 0}, 4, 5, &broken));
        run_until_idle(f.scheduler);
        assert_int_equal(broken.result.reason, FINISH_FAILED);
        assert_contains(broken.result.err.message, "not a finite number");
        assert_true(broken.n_tokens == 0 && broken.result.n_cached_tokens == 0);
    }
    assert_int_equal(sound.n_tokens, 5);
    stop(f);
    model_close(m);
}

static bool fall_off_the_bus(backend *b, const step *s, error *err)
{
    (void)b, (void)s;
    return error_set(err, ERR_DEVICE, "the device fell off the bus");
}

static void a_device_fault_fails_all_and_ends_the_run(void **state)
{
    (void)state;
    fixture f = start((engine_options){.context_tokens = 64}, 0);
    reply running, waiting;
    submit(f.scheduler, request_for(tokens, 9, 9, &running));
    submit(f.scheduler, request_for(tokens, 9, 9, &waiting));
    scheduler_step(f.scheduler);
    backend_api faulty = *f.engine->runner.device->api;
    faulty.submit = fall_off_the_bus;
    f.engine->runner.device->api = &faulty;
    error err;
    assert_false(scheduler_run(f.scheduler, &err));
    assert_contains(err.message, "off the bus");
    assert_true(running.result.reason == FINISH_FAILED && waiting.result.reason == FINISH_FAILED);
    assert_true(scheduler_read_stats(f.scheduler).device_failed);
    assert_refused(f.scheduler, request_for(tokens, 9, 9, &waiting), ERR_DEVICE);
    stop(f);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reply_is_the_same_alone_and_among_15_others),
        cmocka_unit_test(a_ban_gives_the_reply_of_the_same_bias),
        cmocka_unit_test(a_long_prefill_freezes_no_one),
        cmocka_unit_test(snapshots_do_not_shorten_a_prefill_step),
        cmocka_unit_test(retries_of_a_cancelled_prefill_get_there),
        cmocka_unit_test(a_cached_prefix_changes_no_reply),
        cmocka_unit_test(a_conversation_computes_only_what_is_new),
        cmocka_unit_test(requests_that_arrive_together_prefill_their_prefix_once),
        cmocka_unit_test(prompts_that_arrive_together_share_a_step),
        cmocka_unit_test(the_least_recently_used_prefix_goes_first),
        cmocka_unit_test(replies_that_outgrow_the_pages_take_turns),
        cmocka_unit_test(hooks_steer_and_limits_end_a_reply),
        cmocka_unit_test(refuses_at_once_and_carries_on),
        cmocka_unit_test(a_broken_state_fails_its_request_and_is_not_cached),
        cmocka_unit_test(a_device_fault_fails_all_and_ends_the_run),
    };
    speck = open_model("speck.gguf", (synth_options){.shape = SYNTH_SPECK});
    draw_tokens(1, tokens, COUNT_OF(tokens));
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    model_close(speck);
    return n_failed;
}
