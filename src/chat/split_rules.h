/* How text is cut into pieces before merging. A GGUF file names its rules but does not hold them.
 */
#ifndef RORQUAL_CHAT_SPLIT_RULES_H
#define RORQUAL_CHAT_SPLIT_RULES_H

#include "gguf/gguf.h"

enum { MAX_SPLIT_PASSES = 3 };

/* PCRE2 patterns, then NULL. Each pass works inside the pieces of the one before, and every match
 * and every stretch between matches is a piece. NULL for an unknown tokenizer.ggml.pre. */
const char *const *split_rules_find(gguf_string name);

#endif
