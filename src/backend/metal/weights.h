/* A plan's weights as the GPU sees them. Matrices stay in the file's mapping, behind a few views.
 * Norms, biases and the like are a few megabytes in all; they are decoded to float32 into the
 * constants buffer, after the decoding tables and the rotary frequencies. */
#ifndef RORQUAL_BACKEND_METAL_WEIGHTS_H
#define RORQUAL_BACKEND_METAL_WEIGHTS_H

#include "backend/metal/gpu.h"
#include "base/progress.h"
#include "plan/plan.h"

typedef struct {
    const tensor *first;
    const uint8_t *start, *end;
    bool is_copy; /* of `first`, which is not in a file or not aligned for wide loads */
    obj buffer;
} weight_view;

typedef struct {
    const tensor *tensor;
    uint32_t at;
} weight_vector;

/* Starts zeroed. */
typedef struct {
    weight_view *views;
    weight_vector *vectors; /* by the tensor's address */
    size_t n_views, n_vectors;
    uint64_t view_bytes, constant_bytes;
    obj constants;
} weight_map;

/* Decides where everything goes, without touching the device. */
bool weights_arrange(weight_map *w, const plan *p, uint64_t max_buffer_bytes, error *err);
bool weights_load(weight_map *w, gpu *g, const plan *p, progress report, error *err);
void weights_free(weight_map *w, const gpu *g);

/* Whether kernels read this tensor of the op in its storage type. */
bool weights_is_matrix(const op *o, const tensor *t);

binding weights_matrix(const weight_map *w, const tensor *t);
uint32_t weights_vector(const weight_map *w, const tensor *t);
rope_args weights_rope(const plan *p, int rope);

#endif
