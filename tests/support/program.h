/* Runs the real build/rorqual, as a user would. */
#ifndef RORQUAL_TESTS_PROGRAM_H
#define RORQUAL_TESTS_PROGRAM_H

#include "support/testing.h"
#include "synth/model_file.h"

#include <sys/types.h>

#define ARGUMENTS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Writes a random model, and returns scratch_path(name). */
const char *scratch_model(const char *name, synth_options options);

/* A model that, greedy, writes only these two bytes and never ends its reply. With NULL it repeats
 * token 0. */
const char *scratch_endless_model(const char *name, const char *two_bytes);

/* The texts last until the next run. */
typedef struct {
    int status; /* the exit status, or 128 + the signal */
    span out;
    const char *log; /* standard error */
    uint64_t peak_resident_bytes;
} program_result;

program_result program_run(span input, const char *const *arguments);

/* The program on a pseudo-terminal, with its home in the scratch folder. */
typedef struct {
    pid_t pid;
    int fd;
    buffer screen; /* all that it has written */
    size_t n_seen;
} terminal;

terminal terminal_start(const char *const *arguments);
void terminal_type(const terminal *t, const char *keys);

/* Waits until the text appears after the last one awaited. Returns a copy of what came between,
 * which lasts until the next call. */
const char *terminal_await(terminal *t, const char *text);

/* libedit shows its prompt before it takes over the keys. */
void terminal_await_raw_mode(const terminal *t);

/* Waits for the program to end, and returns its status. */
int terminal_finish(terminal *t);

#endif
