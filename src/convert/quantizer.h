/* Rounds floats to the storage types: the inverse of type_decode(). Any thread. */
#ifndef RORQUAL_CONVERT_QUANTIZER_H
#define RORQUAL_CONVERT_QUANTIZER_H

#include "gguf/tensor.h"

enum { LARGEST_WEIGHT = 65504, LONG_BLOCK = 256 };

/* Q2_K, Q4_K and IQ2_XXS minimise the sum of importance * sqrt(variance + x * x) * error^2, with
 * the variance of the value's block, and then scale the block so that it has not shrunk. */
bool type_takes_importance(tensor_type type);

/* Encodes whole blocks as F32, F16, Q8_0, MXFP4 or one of those three. Values are finite, and no
 * larger than LARGEST_WEIGHT unless the type is F32. Each has an importance in (0, 1]. */
void type_encode(tensor_type type, const float *x, const float *importance, size_t n, void *blocks);

/* One LONG_BLOCK each, minimising the sum of cost * error^2. */
void encode_q2_k(const float *x, const float *costs, uint8_t *block);
void encode_q4_k(const float *x, const float *costs, uint8_t *block);
void encode_iq2_xxs(const float *x, const float *costs, uint8_t *block);

#endif
