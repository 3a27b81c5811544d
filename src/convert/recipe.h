/* Which type each weight gets. The recipes are those of the published files. */
#ifndef RORQUAL_CONVERT_RECIPE_H
#define RORQUAL_CONVERT_RECIPE_H

#include "gguf/tensor.h"

typedef struct {
    const char *name;
    int file_type; /* GGUF's general.file_type */
    tensor_type gate_and_up, down, dense, delicate;
    bool last_layers_in_q4;
} recipe;

/* NULL for an unknown name. */
const recipe *recipe_find(const char *name);

/* Fills `out` with the same tensors in their new types. */
bool recipe_apply(const recipe *r, const tensor *tensors, int n_tensors, tensor *out, error *err);

bool tensor_is_routed(const tensor *t);

#endif
