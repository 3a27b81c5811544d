/* From the tensor names of DeepSeek's checkpoint, or those of transformers, to GGUF's. */
#ifndef RORQUAL_CONVERT_V4_NAMES_H
#define RORQUAL_CONVERT_V4_NAMES_H

#include <stdbool.h>

enum { ALL_MATRICES = -1 };

typedef struct {
    char text[64];
    char second[64]; /* if set, the lower half of each matrix's rows is this tensor */
    int expert;      /* or ALL_MATRICES */
} v4_name;

/* False for a name that V4 does not have. */
bool v4_translate(const char *stored_name, v4_name *out);

/* Whether it belongs to the draft stages. */
bool v4_is_draft(const char *stored_name);

/* Name number `index` of those that the stage needs, in DSpark or in the older one-stage head.
 * False after the last. */
bool v4_draft_needs(bool is_dspark, int stage, int n_stages, int index, v4_name *out);

#endif
