/* Notices a reply that goes round in an exact cycle of tokens. */
#ifndef RORQUAL_CHAT_REPETITION_H
#define RORQUAL_CHAT_REPETITION_H

#include <stdbool.h>
#include <stdint.h>

enum { REPETITION_MAX_PERIOD = 1024, REPETITION_MIN_ROUNDS = 5 };

/* Starts as {0}. */
typedef struct {
    int32_t recent[REPETITION_MAX_PERIOD]; /* newest first */
    int32_t run[REPETITION_MAX_PERIOD];    /* [i]: tokens in a row that equal the one i + 1 back */
    int n_recent;
} repetition_guard;

/* Whether the last `min_tokens` or more are now one cycle, gone round REPETITION_MIN_ROUNDS times
 * or more. Rows of a table that differ in a single token are no cycle. */
bool repetition_add(repetition_guard *guard, int32_t token, int min_tokens);

#endif
