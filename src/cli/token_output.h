#ifndef RORQUAL_CLI_TOKEN_OUTPUT_H
#define RORQUAL_CLI_TOKEN_OUTPUT_H

#include "base/buffer.h"

#include <stdio.h>

/* One line: a JSON array, or the bare ids that `logits` reads. */
static inline void print_token_ids(const token_list *tokens, bool as_json)
{
    fputs(as_json ? "[" : "", stdout);
    for (size_t i = 0; i < tokens->count; i++)
        printf("%s%d", i == 0 ? "" : as_json ? ", " : " ", tokens->ids[i]);
    puts(as_json ? "]" : "");
    fflush(stdout);
}

#endif
