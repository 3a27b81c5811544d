/* Vectors of doubles, for references that share no arithmetic with the engine. All that these
 * functions return lasts until vec_free_all(). */
#ifndef RORQUAL_TESTS_REFERENCE_MATH_H
#define RORQUAL_TESTS_REFERENCE_MATH_H

#include "gguf/gguf.h"

typedef struct {
    int n;
    double *at;
} vec;

vec vec_zeros(int n);
vec vec_of(const float *values, int n);
vec vec_part(vec x, int first, int n); /* the same memory */
vec vec_join(vec a, vec b);
void vec_add(vec to, double factor, vec x);
double vec_dot(vec a, vec b);
vec vec_centred(vec x); /* less its mean */
vec vec_softmax(vec x);
void vec_free_all(void);

/* The indices of the k largest, the lower index first among equals. */
vec vec_top(vec x, int k);

/* The root mean square difference, over the standard deviation of `expected`. */
double vec_error(vec expected, vec actual);

/* The tensors whose names start with `prefix`. */
typedef struct {
    const gguf *file;
    char prefix[24];
} scope;

scope ref_scope_of(const gguf *file, const char *stem, int number); /* as "blk.3." */
double ref_key_of(const gguf *file, const char *key, size_t index);

/* ".weight" is added to a name, unless it ends in ".bias". */
const tensor *ref_tensor_of(scope s, const char *name);
vec ref_row_of(scope s, const char *name, int row);
vec ref_times(scope s, const char *name, vec x);
/* By the tensor's rows `index * n` to `index * n + n - 1`, counted across its matrices. */
vec ref_times_part(scope s, const char *name, int index, int n, vec x);

double ref_sigmoid(double x);
vec ref_rms(vec x, double eps);
vec ref_norm(scope s, const char *name, vec x, double eps);
/* Turns neighbouring pairs of x, in place. */
void ref_rope(vec x, int position, double base);
/* The shared expert, and those with the largest score + bias, weighted by their scores. */
vec ref_mixture(scope s, vec scores, int n_used, double scale, double limit, vec x);

#endif
