/* What the host and the kernels share. Each kernel takes one struct of arguments, and a function
 * beside it chooses the variant and the grid. `max_rows` is the bucket that a graph is built for:
 * the true count is in device memory, and blocks past it leave at once. */
#ifndef RORQUAL_BACKEND_CUDA_KERNELS_H
#define RORQUAL_BACKEND_CUDA_KERNELS_H

#ifdef __cplusplus
extern "C" {
#endif

#include "base/util.h"
#include "compile/tuning.h"
#include "plan/plan.h"

enum {
    /* Weights are repacked into tiles of STRIP_ROWS by TILE_COLUMNS; tiles.cuh has the layout. */
    STRIP_ROWS = 16,
    TILE_COLUMNS = 256,
    SLAB_COLUMNS = 128,
    PAIR_ROWS = 2 * STRIP_ROWS, /* a warp multiplies two strips at once */

    HEAD_WIDTH = 512,
    ROTARY_WIDTH = 64,
    INDEX_WIDTH = 128,
    MAX_INDEX_HEADS = 64,
    MAX_EXPERTS = 512,
    MAX_EXPERTS_USED = 16,
    MAX_ROW_WIDTH = 8192, /* of what is normalised */

    VECTOR_BATCH_ROWS = 2,   /* rows that share one pass over an expert in a decode step */
    SKINNY_ROWS = 16,        /* in a prefill step that gives an expert few */
    MATRIX_BATCH_ROWS = 160, /* at most, in a prefill step */
    ATTENTION_SPLITS = 20,   /* blocks that may share one decode row's list of cache rows */
    SCORE_GROUP = 16,        /* the indexer keeps the largest of each so many scores */
    HC_CHUNK_COLUMNS = 128,
    HC_SUM_WIDTH = 36,
};

/* As the table in cuda.c. */
enum {
    TUNE_MATVEC_WARPS,
    TUNE_EXPERT_WARPS,
    TUNE_EXPERT_STAGES,
    TUNE_SHARED_PERCENT,
    TUNE_COPIES,
    TUNE_OVERLAP,
    TUNE_SKINNY_ROWS,
    TUNE_SKINNY_EXPERT_ROWS,
    TUNE_PREFETCH_TILES,
};
enum { COPY_IN_BULK = 1, COPY_BY_LANES };
enum { OVERLAP_AS_ABLE = 1, OVERLAP_BRANCHES, OVERLAP_NONE };

typedef struct {
    tuning tuned;
    int n_multiprocessors;
    int block_shared_bytes; /* the most that a block should take */
    bool has_overlap;       /* programmatic dependent launch: compiled for sm_90 or later */
    bool has_bulk_copies;   /* the same */
    bool has_wgmma;         /* compiled for sm_90a */
} gpu_traits;

typedef struct {
    const void *function;
    int grid[3];
    int n_threads;
    int shared_bytes;
} kernel_launch;

typedef struct {
    int32_t position, token;
    int16_t n_before, n_after;   /* rows of the same sequence in this step */
    int32_t checkpoint_distance; /* in ROW_ALIGNMENT bytes, from `rings` to a checkpoint's; 0 for
                                    none */
    int32_t n_sequences_before, n_tokens_before; /* in the step, and their lengths after it */
    uint8_t *rings;
    uint8_t *const *pages;
} device_row;

/* The first member of every kernel's arguments. device.cuh explains `yields`. */
typedef struct {
    const int32_t *count; /* of the step's rows, or of its outputs */
    const device_row *rows;
    uint64_t *stamp; /* if set, gets the time in nanoseconds at which its turn came */
    bool yields;
} launch_header;

/* Inputs of products are half floats, shuffled within each slab into the order in which the
 * vector or the matrix kernels read them. */
typedef enum { ROWS_F32, ROWS_VECTOR, ROWS_MATRIX } rows_format;

typedef struct {
    void *data;
    int width;
    rows_format format;
} device_rows;

#if defined(__CUDACC__) || defined(__HIP__)
__host__ __device__
#endif
    static inline int
    column_place(rows_format format, int column)
{
    int slab = column & ~127;
    int block = column >> 5 & 3;
    int quarter = column >> 3 & 3;
    if (format == ROWS_VECTOR)
        return slab + 32 * quarter + 8 * block + (column & 7);
    if (format == ROWS_MATRIX)
        return slab + 32 * quarter + 4 * (column & 6) + 2 * block + (column & 1);
    return column;
}

typedef struct __attribute__((aligned(8))) {
    float cos, sin;
} rotation;

typedef struct {
    const float *weight;
    float eps;
} device_norm;

/* ---- Weights: repack.cu, embed.cu ---- */

/* The type that `type` has on the device, where wider floats are halves. */
tensor_type tiled_type(tensor_type type);

typedef struct {
    const uint8_t *source;
    uint8_t *tiles;
    tensor_type type;
    size_t row_bytes;
    /* The last row is repeated up to a multiple of PAIR_ROWS, and zeros fill the last tile. */
    int n_rows, n_columns;
} repack_args;
kernel_launch repack_kernel(const repack_args *a);

typedef struct {
    launch_header header;
    const uint8_t *table; /* as in the file */
    tensor_type type;
    size_t row_bytes;
    int n_columns, n_copies;
    device_rows out;
    const int32_t *earlier_tokens; /* if set, a row that follows another takes that one's */
} embed_args;
kernel_launch embed_kernel(const embed_args *a, int max_rows);

/* ---- Products: matvec.cu, expert_matvec.cu, matmul.cu, skinny_matmul.cu ---- */

/* A choice is row * n_used + k. A batch is some choices of the same expert; those of batch i start
 * at choices[i * batch_rows]. */
typedef struct {
    int32_t expert, n_choices;
} expert_batch;

typedef struct {
    int32_t *n_batches;
    expert_batch *batches;
    int32_t *choices;
    int n_used, most_batches, batch_rows;
} expert_lists;

/* As route_op. */
typedef struct {
    const float *scores, *bias;
    const int32_t *table;
    int32_t *ids;
    float *weights;
    float scale;
    int n_experts, n_used;
    bool sigmoid;
} routing;

typedef struct {
    const uint8_t *tiles;
    const uint8_t *up_tiles; /* if set, `tiles` is the gate and the output is their SwiGLU */
    tensor_type type;
    device_rows out;
    int first_unit, group_units, group_rows; /* set by the kernel's chooser */
} matmul_part;

/* Several matrices times the same input. */
typedef struct {
    launch_header header;
    device_rows in;
    int n_groups;
    int n_parts;
    matmul_part parts[OP_MAX_OUTPUTS];
    /* Where gate and up differ in type, the gate's product is made first, and the part is up. */
    const float *gate_product;
    float limit;
    /* Experts, if `lists.batches` is set; the output has a row for each choice. So has the input
     * if `row_scales` is set. */
    expert_lists lists;
    routing router;          /* if it has scores, a step's only row finds its experts here */
    const float *row_scales; /* of the output; may be NULL */
    /* If set, a few rows of this are normalised on the way in, and `in` gets the result. */
    const float *unnormed;
    device_norm norm;
    size_t expert_bytes;
    bool lists_settled; /* they may be read before the kernel's turn */
    /* Set by the kernel's chooser. */
    int n_units, n_tiles, n_splits, n_stages, ring_bytes, pass_rows;
    bool copies_in_bulk;
    uint32_t used_inverse; /* 2^31 / n_used */
} matmul_args;

/* Matrices with fewer rows than this in all give the same bits in one launch as in several. */
enum { MATVEC_FULLY_SPLIT_ROWS = 8192 };
/* Every block normalises the input for itself, which pays only for so little. */
enum { MATVEC_NORMED_ROWS = 2, MATVEC_NORMED_WIDTH = 2048 };

/* The parts have one type, except where this says that the first one's kernel takes another. */
bool matvec_mixes(tensor_type first, tensor_type second);
bool matvec_norms(tensor_type type); /* takes `unnormed` */
kernel_launch matvec_kernel(matmul_args *a, int max_rows, const gpu_traits *gpu);
bool expert_matvec_takes_floats(tensor_type type); /* an unbounded input as it is */
kernel_launch expert_matvec_kernel(matmul_args *a, int max_rows, const gpu_traits *gpu);
kernel_launch matmul_kernel(matmul_args *a, int max_rows, const gpu_traits *gpu);
kernel_launch skinny_matmul_kernel(matmul_args *a, int max_rows, const gpu_traits *gpu);
int matmul_batch_rows(tensor_type type, int n_choices, int n_experts, const gpu_traits *gpu);

/* ---- Experts with the CPU's arithmetic: hybrid_round.cu, hybrid_matmul.cu ---- */

/* 32 inputs. A row is all runs of its first term, and then of its second. */
typedef struct __attribute__((aligned(16))) {
    uint32_t codes[8];
    float scale, negated_sums[2]; /* of each half */
    int32_t has_next;             /* its tile's second term is not all zeros */
} rounded_run;

typedef struct {
    launch_header header;
    /* With `ids`, a row for each choice: the gate's products, and then up's. */
    device_rows in;
    const int32_t *ids;
    int n_used, n_slots, n_columns;
    float limit;
    rounded_run *out;
    /* Set by the kernel's chooser. */
    int paired_run;
    float paired_factor;
    bool is_transposed;
} hybrid_round_args;
kernel_launch hybrid_round_kernel(hybrid_round_args *a, tensor_type type, host_rounding rounding,
                                  int max_rows);

typedef struct {
    launch_header header;
    const uint8_t *weights; /* as in the file */
    tensor_type type;
    int row_bytes, n_rows, n_tiles;
    const rounded_run *in;
    expert_lists lists;
    const float *row_scales; /* as in matmul_args */
    float *out;
    int out_width;
    int tile_bytes, staged_tiles, pitch; /* set by the kernel's chooser */
} hybrid_matmul_args;
kernel_launch hybrid_matmul_kernel(hybrid_matmul_args *a);
int hybrid_batch_rows(int n_choices);

/* ---- Routing: route.cu ---- */

typedef struct {
    launch_header header;
    routing router; /* with no scores, the ids are only sorted */
    /* With no batch_rows, it does not sort. Choosing and sorting at once takes DECODE_ROWS at most.
     */
    expert_lists lists;
    int first_expert; /* when only sorting: ids outside the `n_experts` from here on are left out */
} route_args;
kernel_launch route_kernel(const route_args *a, int max_rows);

/* Zeroes the products of the choices that were left out. */
typedef struct {
    launch_header header;
    const int32_t *ids;
    int n_used, first_expert, n_experts, width;
    bool spares_later; /* but not those of EXPERT_LATER */
    float *products;
} absent_args;
kernel_launch clear_absent_kernel(const absent_args *a, int max_rows);

/* ---- Hyper-connections: hyper_connections.cu ---- */

/* y, plus the products of the chosen experts where those were not added up yet. */
typedef struct {
    const float *y, *choices;
    int n_used;
} branch_output;

/* Updates the streams if `mix` is set, and multiplies the result by `fn` if that is. */
typedef struct {
    launch_header header;
    const float *streams, *mix;
    branch_output branch;
    float *updated;
    const uint16_t *fn;
    float *sums; /* [row][chunk][HC_SUM_WIDTH]: fn's rows, then the streams' dot products */
    int width, n_fn_rows;
    int block_rows; /* set by the kernel's chooser */
} hc_update_args;
kernel_launch hc_update_kernel(hc_update_args *a, int max_rows, const gpu_traits *gpu);

typedef struct {
    launch_header header;
    const float *streams, *sums, *scale, *base;
    device_norm norm;
    device_rows out;
    float *mix;
    int n_chunks, n_rounds;
    float hc_eps;
    bool shifted;
    const float *earlier_pre;
    float *next_pre;
} hc_mix_args;
kernel_launch hc_mix_kernel(const hc_mix_args *a, int max_rows); /* writes `out` */
kernel_launch sinkhorn_kernel(int max_rows);                     /* writes `mix` */

/* ---- Cache rows: cache_rows.cu ---- */

typedef struct {
    launch_header header;
    const rope_table *tables;
    int n_tables, table_rows;
    rotation *out; /* [table][row][pair] */
} rotations_args;
kernel_launch rotations_kernel(int max_rows);

typedef struct {
    launch_header header;
    const float *in;
    device_norm norm;
    const rotation *rotations;
    state_info window;
    uint16_t *unpacked; /* prefill: also gets each row, at unpacked_window_row() */
} kv_store_args;
kernel_launch kv_store_kernel(int max_rows);

typedef struct {
    launch_header header;
    const float *values, *scores, *ape;
    device_norm norm;
    const rope_table *rope;
    bool overlap;
    bool pools, keeps; /* both at once only in a decode step, which cannot lap the ring */
    state_info pending;
    state_info rows;
} compress_args;
kernel_launch compress_kernel(const compress_args *a, int max_rows);

typedef struct {
    launch_header header;
    const float *in;
    const rotation *rotations;
    device_rows out;
    bool plain, unmixed;
} index_query_args;
kernel_launch index_query_kernel(const index_query_args *a, int max_rows);

typedef struct {
    launch_header header;
    const float *in, *bias;
    device_norm norm;
    const rotation *rotations;
    const rope_table *rope;
    int n_normed, first_rotary;
    state_info rows;
} row_store_args;
kernel_launch row_store_kernel(const row_store_args *a, int max_rows);

/* ---- The indexer: indexer.cu ---- */

/* Both kernels work on the rows from `first_row` on, as many as the scores have room for. */
typedef struct {
    launch_header header;
    device_rows queries;
    const float *head_weights;
    state_info keys;
    uint32_t *scores;
    int32_t *selection;
    int top_k, most_keys, first_row, n_rows;
    int shared_rows; /* neighbouring rows that read the same keys */
    int block;       /* if not 0, the scores are those of blocks of so many keys */
} indexer_args;
kernel_launch index_score_kernel(const indexer_args *a, const gpu_traits *gpu);
kernel_launch index_select_kernel(const indexer_args *a);

/* candidates.cu, between those two. With `blocks`, it strikes out the keys of other blocks in
 * place. Otherwise it gives the scores of the blocks to `chosen`. */
typedef struct {
    indexer_args scored, chosen;
    const int32_t *blocks;
    int block, most_blocks;
} candidates_args;
kernel_launch candidates_kernel(const candidates_args *a, const gpu_traits *gpu);

/* ---- Attention: attend_prefill.cu, attend_decode.cu ---- */

/* Prefill reads every cache row many times, so it unpacks them to half floats first. */
typedef struct {
    launch_header header;
    const int32_t *first_rows; /* as in device_step */
    state_info window;
    state_info compressed; /* if it has a ratio, this is unpacked and not the window */
    uint16_t *out;
} unpack_args;
kernel_launch unpack_kernel(const gpu_traits *gpu);

typedef struct {
    launch_header header;
    device_rows queries, out;
    const int32_t *selection;
    int top_k;
    const float *sinks;
    float eps;
    const rotation *rotations;
    state_info window;
    state_info compressed;
    const uint16_t *unpacked_window, *unpacked_compressed; /* prefill */
    uint16_t *split_values; /* decode: [row][head][split][HEAD_WIDTH] */
    float *split_weights;   /* decode: [row][head][split], as base-2 logarithms */
    bool sees_ahead;
    /* Latent attention has these and no window, sinks or eps; `compressed` holds half floats. */
    device_rows heads;
    float scale; /* with a window, 0 for queries that are to be normed */
    int block;   /* as latent_attend_op's */
} attend_args;
kernel_launch attend_prefill_kernel(const attend_args *a, int max_rows, const gpu_traits *gpu);
kernel_launch attend_decode_kernel(const attend_args *a, int max_rows, const gpu_traits *gpu);
kernel_launch attend_merge_kernel(const attend_args *a, int max_rows);

/* ---- delta_rule.cu, pool.cu, stream_gate.cu ---- */

typedef struct {
    launch_header header;
    const int32_t *first_rows; /* as in device_step */
    const float *in[OP_MAX_INPUTS], *taps[3], *decay_bias, *rates;
    device_norm norm;
    device_rows out;
    state_info recent, memory;
    float decay_bound;
    bool rates_are_logs, prefill;
} delta_rule_args;
kernel_launch delta_rule_kernel(const delta_rule_args *a, int max_rows);

typedef struct {
    launch_header header;
    const float *values, *scores, *ape, *bias;
    device_norm norm;
    device_rows out;
    state_info value_ring, score_ring;
} pool_args;
kernel_launch pool_kernel(const pool_args *a, int max_rows);

typedef struct {
    launch_header header;
    const float *streams, *keys, *weights[2];
    device_rows out;
    float eps;
} stream_gate_args;
kernel_launch stream_gate_kernel(int max_rows);

/* ---- The rest: rows.cu ---- */

typedef struct {
    launch_header header;
    const float *in;
    device_norm norm;
    device_rows out;
    branch_output branch; /* with `sum`: this is added to the input first, and the result kept */
    float *sum;
} norm_args;
kernel_launch norm_kernel(const norm_args *a, int max_rows);

/* Dynamic per-row scaling, for an unbounded input: each row is divided by a power of two that
 * brings it into the range of half floats, and `scales` gets that times the row's weight. */
typedef struct {
    launch_header header;
    const float *in, *weights; /* the weights may be NULL */
    device_rows out;
    float *scales;
    int n_used; /* rows for each of the step's */
} rescale_args;
kernel_launch rescale_kernel(const rescale_args *a, int max_rows);

/* out[i] = the branch's row picks[i], or its row i. */
typedef struct {
    launch_header header;
    branch_output branch;
    const int32_t *picks;
    device_rows out;
} copy_args;
kernel_launch copy_kernel(const copy_args *a, int max_rows);

typedef struct {
    launch_header header;
    device_rows in[OP_MAX_INPUTS], out;
    int n_runs;
} concat_args;
kernel_launch concat_kernel(const concat_args *a, int max_rows);

/* Recalls if `out` has data, and otherwise remembers. */
typedef struct {
    launch_header header;
    device_rows in, out;
    state_info ring;
} state_args;
kernel_launch state_kernel(const state_args *a, int max_rows);

enum { SCATTER_PIECES = 64 };

/* From pinned memory. */
typedef struct {
    struct scatter_piece {
        const uint32_t *from;
        uint32_t *to;
        int n_words;
    } pieces[SCATTER_PIECES];
} scatter_args;
kernel_launch scatter_kernel(int n_pieces);

/* Does nothing, so that a profile has an end. */
kernel_launch idle_kernel(void);

/* ---- sample.cu ---- */

typedef struct {
    launch_header header;
    const float *logits;
    const sample_params *params; /* may be NULL */
    const uint32_t *masks;
    int n_vocab;
    int32_t *out;
} sample_args;
kernel_launch sample_kernel(int max_rows);

/* ---- Probes: rows.cu ---- */

/* Reports what the code that the driver loaded was compiled for. */
typedef struct {
    gpu_traits *out;
} traits_args;
kernel_launch traits_kernel(void);

typedef struct {
    const void *data;
    size_t size_bytes;
    uint32_t *sink;
} stream_args;
kernel_launch stream_kernel(const gpu_traits *gpu);

#ifdef __cplusplus
}
#endif

#endif
