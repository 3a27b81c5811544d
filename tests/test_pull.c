/* `rorqual pull`, as the real program, against a hub on loopback. */
#include "base/util.h"
#include "hub/download/digest.h"
#include "hub/store.h"
#include "support/mock_hub.h"
#include "support/program.h"

#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#define RUN(...) program_run(span_of(""), ARGUMENTS(__VA_ARGS__))
#define NAME "some/repo:big.bin"
#define FLASH "antirez/deepseek-v4-gguf"

enum { FILE_BYTES = (1 << 20) + 12345 };
static char noise[FILE_BYTES];
static const span whole = {noise, FILE_BYTES};
static buffer model_bytes, path;
static mock_hub *hub;

static int set_up_group(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof noise; i++)
        noise[i] = (char)test_random(&seed, 256);
    model_bytes =
        read_whole_file(scratch_model("model.gguf", (synth_options){.shape = SYNTH_SPECK}));
    return 0;
}

static int set_up(void **state)
{
    (void)state;
    hub = mock_hub_reset();
    hub->files[0] = (mock_file){.repository = "some/repo", .name = "big.bin", .bytes = whole};
    return 0;
}

/* Lasts until the next call. */
static const char *stored(const char *name, const char *suffix)
{
    hub_source source;
    error err;
    assert_ok(hub_source_parse(name, &source, &err) && store_path(&source, &path, &err), &err);
    buffer_add_string(&path, suffix);
    return path.data;
}

static void assert_holds(const char *file, span expected)
{
    buffer found = read_whole_file(file);
    assert_true(span_equal(buffer_span(&found), expected));
    buffer_free(&found);
}

static int count_files(const char *pattern)
{
    glob_t found;
    int count = glob(pattern, 0, NULL, &found) == 0 ? (int)found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static void assert_pulled(program_result r, const char *name, span expected)
{
    if (r.status != 0)
        fail_msg("status %d: %s", r.status, r.log);
    assert_string_equal(r.out.data, stored(name, "\n"));
    assert_holds(stored(name, ""), expected);
    assert_int_equal(count_files(stored(name, "*")), 1);
    assert_int_equal(hub->n_unranged + hub->n_unpinned + hub->n_tokens_at_store, 0);
}

static void assert_fails(program_result r, const char *cause)
{
    if (r.status != 1 || !strstr(r.log, cause))
        fail_msg("expected status 1 and '%s', got %d: %s", cause, r.status, r.log);
    assert_int_equal(r.out.size, 0);
    assert_int_equal(count_files(stored(NAME, "")), 0);
    assert_null(strstr(r.log, "secret"));
    assert_null(strchr(r.log, '\033'));
}

/* The mock takes its digests from the same code. */
static void the_digest_is_sha256(void **state)
{
    (void)state;
    digest *d = digest_open(SHA256_DIGITS, 3);
    digest_add(d, "abc", 3);
    digest_text text = digest_close(d);
    assert_string_equal(text.digits,
                        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

static void fetches_once_and_mends_what_has_changed(void **state)
{
    (void)state;
    assert_pulled(RUN("pull", NAME), NAME, whole);
    assert_pulled(RUN("pull", NAME), NAME, whole);
    assert_int_equal(hub->n_sent_bytes, FILE_BYTES);

    FILE *file = fopen(stored(NAME, ""), "r+");
    assert_true(file && fputc(~noise[0], file) != EOF && fclose(file) == 0);
    assert_pulled(RUN("pull", NAME), NAME, whole);

    hub->files[0].bytes = (span){noise + 1, 1000};
    hub->n_flips = 1;
    assert_int_equal(RUN("pull", NAME).status, 1);
    assert_holds(stored(NAME, ""), whole);
    assert_pulled(RUN("pull", NAME), NAME, hub->files[0].bytes);
}

static void small_files_are_checked_by_their_git_digest(void **state)
{
    (void)state;
    const char *name = "some/repo:a folder/é?.txt";
    hub->files[1] = (mock_file){"some/repo", "a%20folder/%C3%A9%3F.txt", span_of("hello\n"),
                                .git_digest = "ce013625030ba8dba906f756967f9e9ca394464a"};
    hub->files[2] = (mock_file){"some/repo", "empty", span_of(""),
                                .git_digest = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"};
    hub->n_flips = 1;
    assert_fails(RUN("pull", name), "SHA-1");
    assert_pulled(RUN("pull", name), name, span_of("hello\n"));
    assert_pulled(RUN("pull", "some/repo:empty"), "some/repo:empty", span_of(""));
}

static void the_token_stays_with_the_hub(void **state)
{
    (void)state;
    hub->token = "hf_secret";
    hub->old_name = "old/name";
    assert_fails(RUN("pull", NAME), "needs HF_TOKEN");
    setenv("HF_TOKEN", "hf_secret_but_wrong", 1);
    assert_fails(RUN("pull", NAME), "401");
    setenv("HF_TOKEN", "hf_secret\r\nX-More: 1", 1);
    assert_fails(RUN("pull", NAME), "HF_TOKEN holds");
    assert_int_equal(hub->n_hub_requests, 2);
    setenv("HF_TOKEN", "hf_secret\r\n", 1);
    assert_pulled(RUN("pull", "old/name:big.bin"), "old/name:big.bin", whole);
}

static void refusals_name_their_cause(void **state)
{
    (void)state;
    assert_fails(RUN("pull", "some/repo:other.bin"), "no such file");
    assert_fails(RUN("pull", "other/repo:big.bin"), "no such repository");
    assert_int_equal(hub->n_hub_requests, 2);
    hub->hides_digest = true;
    assert_fails(RUN("pull", NAME), "no digest");
    hub->hides_digest = false;
    hub->ignores_ranges = true;
    assert_fails(RUN("pull", NAME), "does not serve ranges");
    hub->ignores_ranges = false;
    hub->shifts_ranges = true;
    assert_fails(RUN("pull", NAME), "when asked for");
    hub->redirect = "/again";
    assert_fails(RUN("pull", NAME), "redirects more than");
    hub->redirect = "file:///dev/null";
    assert_fails(RUN("pull", NAME), "not HTTP");
    assert_int_equal(count_files(stored(NAME, "*")), 0);
    setenv("HF_ENDPOINT", "127.0.0.1", 1);
    assert_fails(RUN("pull", NAME), "HF_ENDPOINT");
}

static void bad_names_cause_no_request(void **state)
{
    (void)state;
    static const char *const names[] = {
        "q3",           "",
        "repo:file",    "a/b/c:file",
        "../b:file",    "a/..:file",
        "a/b:",         "a/b:../x",
        "a/b:/etc",     "a/b:x/",
        "a/b:x\ny",     "a b/c:x",
        "a/b:x/./../y", "a/b:m-00001-of-00000.gguf",
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        assert_fails(RUN("pull", names[i]), "rorqual: ");
    assert_int_equal(RUN("pull", NAME, "--memory", "1G").status, 2);
    assert_int_equal(hub->n_hub_requests, 0);
}

static void waits_out_a_rate_limit(void **state)
{
    (void)state;
    hub->n_limits = 1000;
    assert_fails(RUN("pull", NAME), "too many requests");
    assert_int_equal(hub->n_hub_requests, 8);
    hub->wait_header = "Retry-After: 86400\r\n";
    assert_fails(RUN("pull", NAME), "too many requests");
    assert_int_equal(hub->n_hub_requests, 9);
    hub->wait_header = "RateLimit: \"resolvers\";r=0;t=1\r\n";
    hub->n_limits = 1;
    hub->n_expiries = 1;
    program_result r = RUN("pull", NAME);
    assert_contains(r.log, "trying again in 1 s");
    assert_pulled(r, NAME, whole);
}

static void dropped_connections_cost_no_byte_twice(void **state)
{
    uint64_t seed = 7;
    for (int i = 0; i < 8; i++) {
        set_up(state);
        span bytes = {noise, 1 + test_random(&seed, FILE_BYTES)};
        char n_connections[] = {(char)('1' + test_random(&seed, 6)), 0};
        hub->files[0].bytes = bytes;
        hub->drop_after_bytes = 20000 + test_random(&seed, 100000);
        assert_pulled(RUN("pull", NAME, "--connections", n_connections), NAME, bytes);
        assert_int_equal(hub->n_sent_bytes, bytes.size);
    }
}

static void a_flipped_byte_is_never_taken_for_complete(void **state)
{
    (void)state;
    hub->n_flips = 1;
    assert_fails(RUN("pull", NAME), "SHA-256");
    assert_int_equal(count_files(stored(NAME, "*")), 0);
    assert_pulled(RUN("pull", NAME), NAME, whole);
}

enum { STALLED_BYTES = 100000, N_STALLED = 4 };

static bool has_saved_all(void)
{
    buffer record = read_whole_file(stored(NAME, ".progress"));
    uint64_t counts[N_STALLED] = {0}, sum = 0;
    if (record.size > sizeof counts)
        memcpy(counts, record.data + record.size - sizeof counts, sizeof counts);
    buffer_free(&record);
    for (int i = 0; i < N_STALLED; i++)
        sum += counts[i];
    return sum == (uint64_t)N_STALLED * STALLED_BYTES;
}

/* Returns once four connections are open at once, and what they brought is recorded. */
static terminal start_stalled_pull(void)
{
    hub->stall_after_bytes = STALLED_BYTES;
    terminal t = terminal_start(ARGUMENTS("pull", NAME, "--connections", "4"));
    terminal_await(&t, "of 1.0 MiB, "); /* the bar */
    while (hub->n_stalled < N_STALLED || !has_saved_all())
        usleep(1000);
    return t;
}

static void end_stalled_pull(terminal *t, int signal_number)
{
    kill(t->pid, signal_number);
    assert_int_equal(terminal_finish(t), 128 + signal_number);
    hub->stall_after_bytes = 0;
    assert_int_equal(count_files(stored(NAME, "")), 0);
}

static void resumes_after_a_signal(void **state)
{
    static const int signals[] = {SIGINT, SIGKILL};
    for (size_t i = 0; i < COUNT_OF(signals); i++) {
        set_up(state);
        terminal t = start_stalled_pull();
        assert_fails(RUN("pull", NAME), "another rorqual");
        end_stalled_pull(&t, signals[i]);
        program_result r = RUN("pull", NAME, "--connections", "2");
        assert_contains(r.log, "resuming at 390.6 KiB");
        assert_pulled(r, NAME, whole);
        assert_int_equal(hub->n_sent_bytes, FILE_BYTES);
    }
}

/* The system stops the file at half its size, as a full disk would. */
static void pull_half(void)
{
    struct rlimit before, half;
    getrlimit(RLIMIT_FSIZE, &before);
    half = (struct rlimit){FILE_BYTES / 2, before.rlim_max};
    setrlimit(RLIMIT_FSIZE, &half);
    program_result r = RUN("pull", NAME, "--connections", "1");
    setrlimit(RLIMIT_FSIZE, &before);
    assert_fails(r, "cannot write");
    assert_int_equal(count_files(stored(NAME, ".p*")), 2);
}

static void resumes_only_what_it_can_trust(void **state)
{
    pull_half();
    program_result r = RUN("pull", NAME);
    assert_contains(r.log, "resuming");
    assert_pulled(r, NAME, whole);
    for (int damage = 0; damage < 4; damage++) {
        set_up(state);
        pull_half();
        if (damage == 0)
            noise[0] ^= 1; /* a new release of the same size */
        else if (damage == 1)
            assert_int_equal(truncate(stored(NAME, ".partial"), 10), 0);
        else if (damage == 2)
            assert_int_equal(truncate(stored(NAME, ".progress"), 90), 0);
        else
            assert_int_equal(truncate(stored(NAME, ".partial"), FILE_BYTES + 1), 0);
        r = RUN("pull", NAME);
        assert_contains(r.log, "downloading");
        assert_pulled(r, NAME, whole);
    }
}

static void checks_the_space_first(void **state)
{
    (void)state;
    hub->files[0].claimed_bytes = store_free_bytes(stored(NAME, "")) + ((uint64_t)100 << 30);
    assert_fails(RUN("pull", NAME),
                 hub->files[0].claimed_bytes >> 42 ? "the limit is" : "not enough space");
    assert_int_equal(hub->n_hub_requests, 1);
    assert_int_equal(count_files(stored(NAME, "*")), 0);
}

static void the_first_shard_stands_for_all(void **state)
{
    (void)state;
    static const char *const names[] = {"q/m-00001-of-00003.gguf", "q/m-00002-of-00003.gguf",
                                        "q/m-00003-of-00003.gguf"};
    const char *name = "some/repo:q/m-00002-of-00003.gguf";
    for (int i = 0; i < 3; i++)
        hub->files[i] = (mock_file){"some/repo", names[i], .bytes = {noise + i, 300000}};
    hub->files[2].name = "absent";
    assert_fails(RUN("pull", name), "m-00003-of-00003.gguf: there is no such file");
    assert_int_equal(hub->n_sent_bytes, 0);

    hub->files[2].name = names[2];
    hub->files[2].claimed_bytes = 299999;
    assert_fails(RUN("pull", name), "when asked for");
    assert_int_equal(count_files(stored(name, "")), 0);
    assert_holds(stored("some/repo:q/m", "-00002-of-00003.gguf"), hub->files[1].bytes);

    hub->files[2].claimed_bytes = 0;
    program_result r = RUN("pull", name);
    assert_contains(r.log, "resuming at 293.0 KiB of 878.9 KiB");
    assert_pulled(r, name, hub->files[0].bytes);
    assert_holds(stored("some/repo:q/m", "-00003-of-00003.gguf"), hub->files[2].bytes);
}

static void offer(int index, const char *short_name, span bytes)
{
    for (const catalogue_entry *e = catalogue; e->name; e++)
        if (strcmp(e->name, short_name) == 0)
            hub->files[index] = (mock_file){FLASH, strchr(e->source, ':') + 1, .bytes = bytes};
}

#define ASK(...) RUN("--backend", "cpu", "--threads", "1", "-n", "1", __VA_ARGS__)

static void the_last_model_pulled_is_the_default(void **state)
{
    (void)state;
    offer(1, "q2", buffer_span(&model_bytes));
    offer(2, "dspark", whole);
    hub->files[3] = (mock_file){"some/repo", "preview.gguf", .bytes = buffer_span(&model_bytes)};
    assert_int_equal(ASK("Hi").status, 2);
    assert_fails(ASK("-m", "q2", "Hi"), "`rorqual pull q2`");
    assert_int_equal(RUN("pull", "q2").status, 0);
    assert_int_equal(RUN("pull", "dspark").status, 0);
    assert_contains(RUN("pull", NAME).log, "not a model");
    program_result r = ASK("Hi");
    assert_int_equal(r.status, 0);
    assert_contains(r.log, "prompt format 0731");

    assert_int_equal(RUN("pull", "some/repo:preview.gguf").status, 0);
    assert_contains(ASK("Hi").log, "prompt format preview");
    assert_contains(ASK("-m", "q2", "Hi").log, "prompt format 0731");
    assert_int_equal(RUN("inspect", "--backend", "cpu").status, 0);
    remove(stored("some/repo:preview.gguf", ""));
    assert_contains(ASK("Hi").log, "`rorqual pull some/repo:preview.gguf`");
    scratch_write("cache/rorqual/models/default", span_of("q2 \r\n"));
    assert_int_equal(ASK("Hi").status, 0);
}

static void the_drafter_is_found_for_its_own_models(void **state)
{
    (void)state;
    buffer found = {0};
    offer(1, "dspark", whole);
    assert_false(store_find_drafter(stored("q2", ""), &found));
    assert_int_equal(RUN("pull", "dspark").status, 0);
    for (const catalogue_entry *e = catalogue; e->name; e++)
        if (e->dense_bytes)
            assert_int_equal(store_find_drafter(stored(e->name, ""), &found),
                             strstr(e->description, "Flash") != NULL);
    assert_false(store_find_drafter("DeepSeek-V4-Flash-chat-v2.gguf", &found));

    const char *own_copy = scratch_write("DeepSeek-V4-Flash-0731.gguf", span_of(""));
    assert_int_equal(symlink(own_copy, scratch_path("link.gguf")), 0);
    assert_true(store_find_drafter(scratch_path("link.gguf"), &found));
    assert_string_equal(found.data, stored("dspark", ""));
    scratch_write(hub->files[1].name, span_of(""));
    assert_true(store_find_drafter(own_copy, &found));
    assert_string_equal(found.data, scratch_path(hub->files[1].name));
    buffer_free(&found);
}

static void a_pulled_drafter_drafts(void **state)
{
    (void)state;
    buffer drafter = read_whole_file(
        scratch_model("drafter.gguf", (synth_options){.shape = SYNTH_SPECK, .dspark = true}));
    const char *other = scratch_path("model.gguf");
    offer(1, "q2", buffer_span(&model_bytes));
    offer(2, "dspark", buffer_span(&drafter));
    assert_int_equal(RUN("pull", "q2").status, 0);
    assert_null(strstr(ASK("Hi").log, "DSpark-support"));
    assert_fails(ASK("--draft", "dspark", "Hi"), "`rorqual pull dspark`");
    assert_int_equal(RUN("pull", "dspark").status, 0);
    assert_contains(ASK("Hi").log, stored("dspark", ""));
    assert_null(strstr(ASK("-m", other, "Hi").log, "DSpark-support"));
    assert_contains(ASK("-m", other, "--draft", "dspark", "Hi").log, stored("dspark", ""));

    terminal server =
        terminal_start(ARGUMENTS("serve", "--backend", "cpu", "--threads", "1", "--port", "0"));
    assert_contains(terminal_await(&server, "listening on"), stored("dspark", ""));
    terminal_type(&server, "\3");
    assert_int_equal(terminal_finish(&server), 0);
    buffer_free(&drafter);
}

static void the_list_marks_what_fits(void **state)
{
    (void)state;
    offer(1, "q2", buffer_span(&model_bytes));
    assert_int_equal(RUN("pull", "q2").status, 0);
    hub->n_hub_requests = 0;
    const char *list = RUN("pull", "--backend", "cpu", "--memory", "128G").out.data;
    assert_contains(list, "\nq2          80.8 GiB  fits       default ");
    assert_contains(list, "\nq4         153.3 GiB  streams ");
    list = RUN("pull", "--backend", "cpu", "--memory", "16G").out.data;
    assert_contains(list, "\nq2          80.8 GiB  streams ");
    assert_contains(list, "\nglm-q2     244.0 GiB  too large ");
    assert_int_equal(hub->n_hub_requests, 0);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup(name, set_up)
    const struct CMUnitTest tests[] = {
        TEST(the_digest_is_sha256),
        TEST(fetches_once_and_mends_what_has_changed),
        TEST(small_files_are_checked_by_their_git_digest),
        TEST(the_token_stays_with_the_hub),
        TEST(refusals_name_their_cause),
        TEST(bad_names_cause_no_request),
        TEST(waits_out_a_rate_limit),
        TEST(dropped_connections_cost_no_byte_twice),
        TEST(a_flipped_byte_is_never_taken_for_complete),
        TEST(resumes_after_a_signal),
        TEST(resumes_only_what_it_can_trust),
        TEST(checks_the_space_first),
        TEST(the_first_shard_stands_for_all),
        TEST(the_last_model_pulled_is_the_default),
        TEST(the_drafter_is_found_for_its_own_models),
        TEST(a_pulled_drafter_drafts),
        TEST(the_list_marks_what_fits),
    };
    return cmocka_run_group_tests(tests, set_up_group, NULL);
}
