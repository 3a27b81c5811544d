/* How text is cut into pieces before merging. A GGUF file names its rules but does not hold them.
 */
#ifndef RORQUAL_CHAT_SPLIT_RULES_H
#define RORQUAL_CHAT_SPLIT_RULES_H

#include "gguf/gguf.h"

enum { MAX_SPLIT_PASSES = 3 };

typedef struct {
    const char *name; /* tokenizer.ggml.pre */
    /* PCRE2 patterns, then NULL. Each pass works inside the pieces of the one before, and every
     * match and every stretch between matches is a piece. */
    const char *const *passes;
    bool
        keeps_whole_pieces; /* a piece that is a token becomes it, whatever the merges would give */
} split_rules;

/* NULL for an unknown name. */
const split_rules *split_rules_find(gguf_string name);

#endif
