/* Random weights accept next to no drafts. To measure and to test, a script may write over what the
 * model's drafter proposed, or stand in for prompt lookup where there is none. */
#ifndef RORQUAL_ENGINE_DRAFT_SCRIPT_H
#define RORQUAL_ENGINE_DRAFT_SCRIPT_H

#include <stdint.h>

typedef struct {
    /* Sets the drafts for the text's positions from `position` on. NULL for no script. */
    void (*write)(void *context, int position, int32_t *tokens, int n_tokens);
    void *context;
} draft_script;

#endif
