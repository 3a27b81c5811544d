/* How other publishers' DeepSeek V4 files differ from the published layout. */
#ifndef RORQUAL_SYNTH_DIALECT_H
#define RORQUAL_SYNTH_DIALECT_H

#include "base/buffer.h"
#include "synth/model_file.h"

bool dialect_omits_key(synth_dialect dialect, const char *key);

/* Appends the dialect's name for the tensor. */
void dialect_tensor_name(synth_dialect dialect, const char *published, buffer *out);

#endif
