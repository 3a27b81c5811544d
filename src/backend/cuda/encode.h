/* What the files that turn stages into kernel launches share. */
#ifndef RORQUAL_BACKEND_CUDA_ENCODE_H
#define RORQUAL_BACKEND_CUDA_ENCODE_H

#include "backend/cuda/launch.h"

typedef struct encoder {
    const gpu_traits *traits;
    const struct loaded *loaded;
    const plan *plan;
    step_memory *memory;
    bool rehearses; /* nothing is launched, and buffers grow to what is asked for */
    launcher launcher;
    graph_shape shape;

    /* Of the stage in hand. */
    int index, after; /* the second: what its next kernel waits for */
    size_t work_bytes;
    launch_header header;
    int max_rows;
    bool many_rows; /* the matrix kernels run it */

    unsigned ways; /* of its next kernel */

    int shared_stage; /* the stages that may run beside this one start with its last kernel */
    value aside;      /* a kernel that runs aside is still writing it */
} encoder;

static inline device_rows rows_of(const encoder *e, value v)
{
    return value_rows(e->memory, v);
}

static inline void *data_of(const encoder *e, value v)
{
    return rows_of(e, v).data;
}

static inline int width_of(const encoder *e, value v)
{
    return e->plan->values[v].width;
}

static inline const void *weight(const encoder *e, const tensor *t, weight_form form)
{
    return e->rehearses ? t : weights_find(&e->loaded->weights, t, form);
}

static inline device_norm norm_of(const encoder *e, rms_norm_op norm)
{
    return (device_norm){weight(e, norm.weight, FORM_FLOATS), norm.eps};
}

static inline const rotation *rotations_of(const encoder *e, int rope)
{
    return e->memory->rotations + (size_t)rope * (size_t)e->memory->n_rows * (ROTARY_WIDTH / 2);
}

/* Lasts until the end of the stage. A larger step must never ask for less. */
void *take_work(encoder *e, size_t n_rows, size_t row_bytes);
/* Room after a value's rows, which lasts as long as they do. */
void *take_tail(encoder *e, value v, size_t size_bytes);

/* A stage's kernels run one after another, unless `ways` is set for the next. */
void launch(encoder *e, kernel_launch kernel, launch_header *args);

typedef void stage_encoder(encoder *e, const stage *s);

/* encode_matmul.c */
stage_encoder encode_linear, encode_normed_linear, encode_router, encode_ffn, encode_experts;
/* encode_attention.c */
stage_encoder encode_kv_store, encode_compress, encode_index_query, encode_index_select,
    encode_attend, encode_row_store, encode_latent_attend, encode_state;
stage_encoder encode_delta_rule, encode_pool, encode_stream_gate; /* encode_memories.c */
/* encode_rows.c */
stage_encoder encode_embed, encode_residual, encode_gather, encode_sample, encode_concat;

/* After the sort. */
void encode_hybrid(encoder *e, const op *o, expert_lists lists, device_rows parts);

/* Does the stage's ops from `first` on. The one before made `sum`, but left the adding to them. */
void encode_sum(encoder *e, const stage *s, int first, branch_output sum);

static inline bool gate_fuses(const ffn_op *ffn)
{
    return tiled_type(ffn->gate->type) == tiled_type(ffn->up->type);
}

#endif
