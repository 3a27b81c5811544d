/* Turns a random GGUF model back into a safetensors checkpoint. Q8_0 matrices become random FP8,
 * MXFP4 becomes FP4, I32 becomes I64, and the other types stay. */
#ifndef RORQUAL_TESTS_CHECKPOINTS_H
#define RORQUAL_TESTS_CHECKPOINTS_H

#include "gguf/gguf.h"
#include "support/testing.h"

typedef enum {
    STYLE_DEEPSEEK,     /* a shard for each layer, and an index */
    STYLE_TRANSFORMERS, /* one file, its own names and config, and stacked experts */
} checkpoint_style;

/* Adds the stages of `draft`, which may be NULL. Returns the folder, scratch_path(name). */
const char *scratch_checkpoint(const char *name, const gguf *model, const gguf *draft,
                               checkpoint_style style);

/* What the checkpoint holds in place of a Q8_0 tensor. */
float checkpoint_fp8_value(const tensor *t, int64_t row, int64_t column);

#endif
