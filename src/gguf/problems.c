#include "gguf/problems.h"

#include <stdio.h>
#include <string.h>

void problems_add_list(problem_list *list, const char *format, va_list arguments)
{
    char problem[400];
    vsnprintf(problem, sizeof problem, format, arguments);
    if (strstr(list->text, problem)) /* a per-layer key would repeat it for each layer */
        return;
    size_t used = strlen(list->text), room = sizeof list->text - used;
    if ((size_t)snprintf(list->text + used, room, "\n  %s", problem) < room) {
        list->n_listed++;
    } else {
        list->text[used] = '\0';
        list->n_unlisted++;
    }
}

void problems_add(problem_list *list, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    problems_add_list(list, format, arguments);
    va_end(arguments);
}

bool problems_append(const problem_list *list, error *err)
{
    char more[32] = "";
    if (list->n_unlisted > 0)
        snprintf(more, sizeof more, "\n  and %d more", list->n_unlisted);
    size_t used = strlen(err->message);
    snprintf(err->message + used, sizeof err->message - used, "%s%s", list->text, more);
    return false;
}
