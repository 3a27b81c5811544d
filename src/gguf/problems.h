/* What is wrong with a model's files, gathered for one message. Starts as {0}. */
#ifndef RORQUAL_GGUF_PROBLEMS_H
#define RORQUAL_GGUF_PROBLEMS_H

#include "base/error.h"

#include <stdarg.h>

typedef struct {
    int n_listed, n_unlisted;
    char text[704]; /* each on an indented line */
} problem_list;

/* A problem that is listed already is dropped, and one that does not fit is only counted. */
void problems_add(problem_list *list, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void problems_add_list(problem_list *list, const char *format, va_list arguments)
    __attribute__((format(printf, 2, 0)));

static inline bool problems_exist(const problem_list *list)
{
    return list->n_listed + list->n_unlisted > 0;
}

/* Puts the list after the message in `err`. Returns false. */
bool problems_append(const problem_list *list, error *err);

#endif
