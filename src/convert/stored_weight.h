/* A checkpoint's weight with its scales, read as one of GGUF's types. FP4 becomes MXFP4 and FP8
 * becomes F32, both without loss. */
#ifndef RORQUAL_CONVERT_STORED_WEIGHT_H
#define RORQUAL_CONVERT_STORED_WEIGHT_H

#include "convert/safetensors.h"

typedef struct {
    const stored_tensor *values, *scales;
    tensor_type type;
    int64_t n_columns;
} stored_weight;

/* Whether it belongs to a weight, and is not one itself. */
bool stored_is_scale(const safetensors *s, const stored_tensor *t);

/* Finds the scales, and checks them against the values. */
bool stored_weight_open(const safetensors *s, const stored_tensor *values, stored_weight *out,
                        error *err);

/* Rows count through all its matrices. Integers must be below `limit`. Any thread. */
bool stored_weight_read(const stored_weight *w, int64_t first_row, int64_t n_rows, int64_t limit,
                        void *out, error *err);

#endif
