#define _XOPEN_SOURCE 700 /* posix_openpt */
#define _DARWIN_C_SOURCE  /* TIOCSCTTY */
#define _DEFAULT_SOURCE   /* wait4 */
#include "support/program.h"

#include "gguf/gguf.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

enum { MAX_ARGUMENTS = 62, PATIENCE_SECONDS = 120 }; /* only a hang takes that long */

const char *scratch_model(const char *name, synth_options options)
{
    error err;
    assert_ok(synth_write_model(scratch_path(name), &options, &err), &err);
    return scratch_path(name);
}

/* The head is zero but for two opposite rows, so one of those two always has the best logit. */
const char *scratch_endless_model(const char *name, const char *two_bytes)
{
    buffer bytes = read_whole_file(
        scratch_model(name, (synth_options){.shape = SYNTH_SPECK, .weights = SYNTH_F32}));
    gguf *file;
    error err;
    assert_ok(gguf_open_memory(name, bytes.data, bytes.size, &file, &err), &err);
    const tensor *head = gguf_find_tensor(file, "output.weight");
    char *rows = bytes.data + head->file_offset;
    memset(rows, 0, head->size_bytes);
    for (int i = 0; two_bytes && i < 2; i++)
        memcpy(rows + (SYNTH_FIRST_BYTE_TOKEN + (uint8_t)two_bytes[i]) * head->row_bytes,
               &(float){i ? -1 : 1}, sizeof(float));
    scratch_write(name, buffer_span(&bytes));
    gguf_close(file);
    buffer_free(&bytes);
    return scratch_path(name);
}

static void become_program(const char *const *arguments)
{
    const char *all[MAX_ARGUMENTS + 2] = {BUILD_DIR "/rorqual"};
    for (int i = 0; i < MAX_ARGUMENTS && arguments[i]; i++)
        all[i + 1] = arguments[i];
    /* A sanitizer's report must not pass for the exit status of a clean failure. */
    setenv("ASAN_OPTIONS", "exitcode=99", 1);
    setenv("UBSAN_OPTIONS", "exitcode=99", 1);
    /* Never the user's own cache folder, but a test may have chosen another in its scratch. */
    const char *scratch = scratch_path(""), *cache = getenv("XDG_CACHE_HOME");
    if (!cache || strncmp(cache, scratch, strlen(scratch)) != 0)
        setenv("XDG_CACHE_HOME", scratch_path("cache"), 1);
    signal(SIGINT, SIG_DFL);
    alarm(PATIENCE_SECONDS);
    execv(all[0], (char *const *)all);
    _exit(127);
}

static int wait_for(pid_t pid, struct rusage *usage)
{
    int status = 0;
    assert_true(pid > 0 && wait4(pid, &status, 0, usage) == pid);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

program_result program_run(span input, const char *const *arguments)
{
    static buffer out, log;
    const char *paths[] = {scratch_write("stdin", input), scratch_path("stdout"),
                           scratch_path("stderr")};
    pid_t pid = fork();
    if (pid == 0) {
        for (int fd = 0; fd < 3; fd++)
            dup2(open(paths[fd], fd ? O_WRONLY | O_CREAT | O_TRUNC : O_RDONLY, 0600), fd);
        become_program(arguments);
    }
    struct rusage usage = {0};
    int status = wait_for(pid, &usage);
    uint64_t peak_bytes = (uint64_t)usage.ru_maxrss;
#ifndef __APPLE__
    peak_bytes *= 1024;
#endif
    buffer_free(&out);
    buffer_free(&log);
    out = read_whole_file(paths[1]);
    log = read_whole_file(paths[2]);
    return (program_result){status, buffer_span(&out), buffer_span(&log).data, peak_bytes};
}

terminal terminal_start(const char *const *arguments)
{
    terminal t = {.fd = posix_openpt(O_RDWR | O_NOCTTY)};
    assert_true(t.fd >= 0 && grantpt(t.fd) == 0 && unlockpt(t.fd) == 0);
    const char *home = scratch_path("home");
    /* Opened before the fork: while no one has this end, reading the other fails. */
    int user_end = open(ptsname(t.fd), O_RDWR | O_NOCTTY);
    ioctl(user_end, TIOCSWINSZ, &(struct winsize){.ws_row = 50, .ws_col = 400});
    t.pid = fork();
    if (t.pid == 0) {
        close(t.fd);
        setsid();
        ioctl(user_end, TIOCSCTTY, 0);
        for (int fd = 0; fd < 3; fd++)
            dup2(user_end, fd);
        setenv("HOME", home, 1);
        setenv("TERM", "xterm", 1);
        setenv("LC_ALL", "C", 1);
        unsetenv("XDG_STATE_HOME");
        unsetenv("NO_COLOR");
        become_program(arguments);
    }
    close(user_end);
    return t;
}

void terminal_type(const terminal *t, const char *keys)
{
    assert_int_equal(write(t->fd, keys, strlen(keys)), strlen(keys));
}

static bool read_screen(terminal *t)
{
    char block[4096];
    ssize_t size = read(t->fd, block, sizeof block);
    buffer_add(&t->screen, block, size > 0 ? (size_t)size : 0);
    return size > 0;
}

const char *terminal_await(terminal *t, const char *text)
{
    static buffer between;
    for (bool open = true;; open = read_screen(t)) {
        const char *unseen = buffer_span(&t->screen).data + t->n_seen,
                   *found = strstr(unseen, text);
        if (found) {
            buffer_clear(&between);
            buffer_add(&between, unseen, (size_t)(found - unseen));
            t->n_seen += between.size + strlen(text);
            return between.data;
        }
        if (!open) {
            fail_msg("\"%s\" never came after \"%s\"", text, unseen);
            abort();
        }
    }
}

void terminal_await_raw_mode(const terminal *t)
{
#ifdef RORQUAL_LIBEDIT
    struct termios mode;
    for (int waited_ms = 0; tcgetattr(t->fd, &mode) == 0 && (mode.c_lflag & ICANON); waited_ms++) {
        assert_true(waited_ms < 1000 * PATIENCE_SECONDS);
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
#else
    (void)t;
#endif
}

int terminal_finish(terminal *t)
{
    while (read_screen(t))
        continue;
    int status = wait_for(t->pid, NULL);
    close(t->fd);
    buffer_free(&t->screen);
    return status;
}
