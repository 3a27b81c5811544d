/* The inner loops, which are all that the exact path and the fast paths do not share. Each runs on
 * one thread. No result depends on how many rows, inputs or heads a call is given. */
#ifndef RORQUAL_BACKEND_CPU_KERNELS_H
#define RORQUAL_BACKEND_CPU_KERNELS_H

#include "gguf/tensor.h"
#include "plan/rounding.h"
#include "plan/state.h"

enum {
    PANEL_ROWS = 32,        /* most weight rows in one product */
    FAST_COLUMNS = 256,     /* the fast kernels take rows that are a multiple of this */
    FAST_FLOATS = 32,       /* or of this, for weights that are floats */
    UNPACKED_BYTES = 448,   /* of FAST_COLUMNS unpacked weights, at most */
    QUANTISED_BYTES = 736,  /* of as many input values */
    FAST_INDEX_WIDTH = 128, /* the only indexer that they take */
    MIX_HEADS = 4,          /* they take attention heads in multiples of this */
    INDEX_HEADS = 16,       /* and indexer heads in multiples of this */
    PREFETCH_BYTES = 4096,  /* how far ahead they fetch weights; measured on Zen 5 */
};

/* iq2_xxs_grid with two bits for each magnitude: values 0, 1, 4, 5, and values 2, 3, 6, 7. */
typedef struct {
    _Alignas(64) uint8_t planes[2][256];
    uint64_t placed[4][256]; /* [r]: the two bytes as bytes r and 4 + r */
    /* [i]: 43 plus value i of two, by their magnitudes and, above those, their signs. */
    uint8_t pair_codes[2][64];
} packed_grid;

/* out[i * out_stride + r] = weight row r . input i. */
typedef struct {
    tensor_type type;
    const uint8_t *weights;
    size_t row_bytes;
    int n_rows, n_columns;
    int n_rows_after;      /* which the caller multiplies next, and which may be prefetched */
    const uint8_t *inputs; /* floats, or quantised if the kernels do that for this type */
    size_t input_bytes;    /* from one input to the next */
    const int32_t *picks;  /* input i is number picks[i]; NULL for number i */
    int n_inputs;
    float *out;
    size_t out_stride;
    const packed_grid *grid;
    void *scratch; /* product_scratch_bytes(), aligned to 64 */
} product;

/* The `least_steps` of quantise(). Normal values get about 30 steps, and SwiGLU's long tails about
 * 10. */
enum { DENSE_STEPS = 16 };

static inline size_t product_scratch_bytes(int n_columns)
{
    return ((size_t)n_columns / FAST_COLUMNS + 1) * PANEL_ROWS * UNPACKED_BYTES;
}

/* sums[h] += the sum over r of weights[h * PANEL_ROWS + r] * rows[r]. */
typedef struct {
    const float *weights, *rows;
    float *sums;
    size_t row_stride; /* also that of the sums */
    int n_heads, n_rows, width;
} row_mix;

/* The indexer's queries of one position. */
typedef struct {
    const float *heads, *head_weights;
    int n_heads;
    row_layout key;
    void *prepared; /* as large as `heads`, and aligned to 64 */
} index_queries;

typedef struct {
    const char *name;
    host_rounding rounding;
    /* Rounds `n` inputs to bytes, laid out for weights of a block type. NULL to use floats.
     * Where fewer than `least_steps` steps fit into the values' mean size, it adds a second byte.
     */
    void (*quantise)(tensor_type type, const float *x, int n, float least_steps, void *out);
    void (*multiply)(const product *p);
    void (*swiglu)(float *gates, const float *ups, int n, float limit); /* in place */
    void (*unpack_row)(const row_layout *layout, const uint8_t *row, float *values);
    /* x = exp(x - shift), where no x is above the shift. Returns the sum. */
    float (*exponentiate)(float *x, int n, float shift);
    void (*mix_rows)(const row_mix *mix);
    void (*prepare_queries)(const index_queries *queries); /* for ROW_FP4; may be NULL */
    void (*score_keys)(const index_queries *queries, const uint8_t *keys, int n, float *scores);
} cpu_kernels;

extern const cpu_kernels exact_kernels;

enum { MAX_KERNEL_SETS = 4 };

/* The fast kernels that this processor can run, best first. Returns how many: at least one. */
int cpu_fast_kernels(const cpu_kernels *sets[MAX_KERNEL_SETS]);

#endif
