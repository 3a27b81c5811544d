/* A DeepSeek V4 checkpoint in safetensors, as a source for model_write(). */
#ifndef RORQUAL_CONVERT_CHECKPOINT_H
#define RORQUAL_CONVERT_CHECKPOINT_H

#include "convert/model_writer.h"

typedef struct checkpoint checkpoint;

typedef struct {
    const char *folder;
    span name;
    bool draft_stages; /* in place of the main model */
} checkpoint_options;

/* Reads the headers only. Every tensor of the chosen part must be one that V4 has. */
bool checkpoint_open(const checkpoint_options *options, checkpoint **out, error *err);
void checkpoint_close(checkpoint *c); /* takes NULL */

weight_source *checkpoint_source(checkpoint *c);

/* The one that keeps all the experts' bits. */
const recipe *checkpoint_default_recipe(const checkpoint *c);

#endif
