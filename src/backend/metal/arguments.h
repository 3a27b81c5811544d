/* What the host and the kernels must agree on. This file is both C and Metal.
 *
 * A kernel takes its arguments at buffer 0 and its other buffers in the order of its parameters.
 * A field named *_at counts floats from the start of the scratch or the constants buffer. */
#ifndef RORQUAL_BACKEND_METAL_ARGUMENTS_H
#define RORQUAL_BACKEND_METAL_ARGUMENTS_H

#ifndef __METAL_VERSION__
#include <stdint.h>
#endif

/* No kernel takes more than 256 threads: a pipeline that needs many registers allows as few as
 * 384. */
enum {
    SIMD_LANES = 32,
    NARROW_GROUP = 128,
    WIDE_GROUP = 256,
    PIECE = 16, /* weights and cache rows are decoded this many values at a time */

    SIMD_ROWS = 4,  /* matrix rows that a team of lanes multiplies by a vector */
    LEAST_TEAM = 4, /* lanes that share them, where they are short */
    MAX_TOKEN_TILE = 6,
    MAX_SEGMENTS = 8,
    MAX_EXPERTS = 1024,
    MAX_EXPERTS_USED = 15,
    UP_ROWS = 16,            /* hidden values that one threadgroup makes when decoding */
    MATMUL_TILE = 64,        /* matrix rows, and tokens */
    DENSE_TENSOR_TILE = 128, /* tokens */

    HC_SLICE = 128,  /* columns of each stream that one threadgroup mixes */
    HC_TOKENS = 8,   /* rows that it takes */
    HC_OUTPUTS = 24, /* rows of fn */
    HC_SUMS = 40,    /* those products, then the products of the streams with each other */

    MAX_ROW_TASKS = 4,
    MAX_ROW_WIDTH = 1024,

    ROW_TILE = 32,
    MAX_SPLITS = 16,
    MATRIX_HEADS = 16, /* in a threadgroup of attend_matrix */
    MATRIX_MAX_WIDTH = 512,
    MAX_KEY_WIDTH = 64, /* of the rotary key after a latent */

    INDEX_WIDTH = 128,
    INDEX_MAX_HEADS = 64,
    TENSOR_KEYS = 64, /* that tensor ops score at a time */
};

/* The constants buffer starts with the decoding tables; these are offsets in bytes. */
enum {
    TABLE_FP4 = 0,     /* 16 floats */
    TABLE_IQ4 = 64,    /* 16 floats */
    TABLE_SIGNS = 128, /* 128 words: SPREAD_SIGNS of seven signs and their parity bit */
    TABLE_GRIDS = 640,
};

/* MXFP4's number is too large, so it takes one that GGUF has retired. */
#define TYPE_BIT(type) (1U << ((type) == TYPE_MXFP4 ? 4 : (type)))
/* Shifted left by 6 - 2 i, the word has signs 2 i and 2 i + 1 where two half floats keep theirs. */
#define SPREAD_SIGNS(signs) (((signs) | (signs) << 15) << 9)

/* The grids of a set of types lie in the order of their bits. They hold half floats, but for the
 * two largest: those keep bits 4 to 11 of the half float GRID_BYTE_UNIT times smaller. */
#define OWN_GRID_BYTES(types)                                                                      \
    (((types) >> TYPE_IQ2_XXS & 1) * 4096 + ((types) >> TYPE_IQ2_XS & 1) * 4096 +                  \
     ((types) >> TYPE_IQ3_XXS & 1) * 2048 + ((types) >> TYPE_IQ3_S & 1) * 4096 +                   \
     ((types) >> TYPE_IQ2_S & 1) * 8192)
#define GRID_AT(types, type) (TABLE_GRIDS + OWN_GRID_BYTES((types) & (TYPE_BIT(type) - 1)))
/* The grid that IQ1_S and IQ1_M share comes last. An entry has a byte for its even values and one
 * for its odd values, first value on top, each as the top two bits of a half float twice as large.
 */
#define IQ1_GRID_AT(types) (TABLE_GRIDS + OWN_GRID_BYTES(types))
#define IQ1_GRID_BYTES(types) ((((types) >> TYPE_IQ1_S | (types) >> TYPE_IQ1_M) & 1) * 4096)
#define GRID_BYTES(types) (OWN_GRID_BYTES(types) + IQ1_GRID_BYTES(types))
#define GRID_BYTE_UNIT 131072.0F
#define ALL_TYPES 0xffffffffU

/* Indices of the function constants, which are all uint. A `types` value has the TYPE_BIT of
 * each weight type that the pipeline must handle. They are macros because a name in Metal's
 * function_constant attribute has another meaning. */
#define MATVEC_TYPES 0
#define MATVEC_TOKEN_TILE 1
#define MATVEC_NORMS 2
#define MATVEC_ROUTES 3
#define MATMUL_TYPE 0
#define MATMUL_UP_TYPE 1
#define MATMUL_GATED 2
#define MATMUL_ROUTED 3
#define MATMUL_BAND 4
#define HC_HAS_POST 0
#define HC_HAS_PRE 1
#define HC_FN_TYPE 2
#define ATTEND_WIDTH 0
#define ATTEND_ROTARY 1
#define ATTEND_WINDOW_FORMAT 2
#define ATTEND_COMPRESSED_FORMAT 3
#define ATTEND_LATENT 4
#define ATTEND_HEADS 5
#define INDEX_KEY_FORMAT 0
#define INDEX_HEADS 1
#define EMBED_TYPE 0
#define N_FUNCTION_CONSTANTS 6

#define TOKENS_A_PAGE 256

typedef struct {
    int32_t sequence_id;
    uint32_t position, token, checkpoint_sequence;
    uint32_t n_after;            /* rows of its sequence in the step */
    uint32_t n_sequences_before; /* in the step */
} row_args;

typedef struct {
    uint64_t offset, sequence_bytes;
    uint32_t capacity, row_bytes;
    uint32_t first_checkpointed; /* the place in a page from which rows go to a checkpoint too */
    uint32_t gap; /* not 0 in a long window: the rows before each sequence's own, for its history */
} ring_args;

typedef struct {
    uint32_t offset, page_bytes, row_bytes;
    uint32_t ratio; /* 0 for no cache */
    uint32_t rows_per_page, pages_per_sequence;
} paged_args;

typedef struct {
    uint32_t frequencies_at, n_pairs;
} rope_args;

typedef struct {
    uint32_t type, row_bytes;
    uint32_t n_rows;    /* of one group, or one expert */
    uint32_t gap_bytes; /* after each expert */
} matrix_args;

typedef struct {
    matrix_args weights;
    uint32_t out_at;
    uint32_t team_bits; /* 2^this lanes share each row: from LEAST_TEAM to NARROW_GROUP */
    uint32_t first_block, end_block;
} matvec_segment;

typedef struct {
    uint32_t n_tokens, n_columns, n_groups;
    uint32_t run_width; /* of a group's input */
    uint32_t norm_at;   /* of an RMSNorm that comes first, with MATVEC_NORMS */
    float eps;
    matvec_segment segments[MAX_SEGMENTS];
} matvec_args;

typedef struct {
    matrix_args gate, up, down;
    float limit;
} swiglu_args;

typedef struct {
    uint32_t n_experts, n_used, has_table, has_bias, bias_at, by_sigmoid;
    float scale;
} route_args;

/* The experts that an op's tensors hold. */
typedef struct {
    uint32_t first, n_matrices;
    uint32_t makes_parts; /* it has no addend */
} held_experts;

/* Each row chooses `n_shared` (0 or 1) and `n_routed` experts. Choices are numbered through the
 * step: first all of the shared expert, then the others row by row. */
typedef struct {
    held_experts held;
    uint32_t n_tokens, n_shared, n_routed;
    uint32_t n_inputs, n_outputs, hidden_stride;
    swiglu_args shared, routed;
    route_args route; /* with MATVEC_ROUTES */
} experts_args;

typedef struct {
    matrix_args weights, up;
    uint32_t n_tokens, n_columns, n_groups, run_width;
    float limit;
} matmul_args;

typedef struct {
    uint32_t width;
    uint32_t is_sorted;         /* row i is for choices[i], or for none */
    uint32_t choices_per_input; /* if not 0, it comes from input row choices[i] / this */
} narrow_args;

#define NO_SORTED_CHOICE 0xffffffffU

/* Up to MATMUL_TILE choices of one expert, or of those that the tensors lack. A choice is
 * row * n_used + k. */
typedef struct {
    int32_t matrix;
    uint32_t first, n_choices;
} expert_tile;

typedef struct {
    held_experts held;
    uint32_t n_choices, n_tiles;
} grouping_args;

typedef struct {
    uint32_t width, n_runs, has_base, out_stride;
    float factor;
} sum_args;

typedef struct {
    uint32_t n_tokens, width;
    matrix_args fn;
    uint32_t scale_at, base_at, n_rounds;
    uint32_t norm_at; /* 0 for none */
    float eps, hc_eps;
    uint32_t is_shifted, has_earlier_pre;
} hyper_args;

enum { TASK_NORM, TASK_KV_STORE, TASK_COMPRESS, TASK_ROW_STORE };

typedef struct {
    ring_args ring, long_window;
    paged_args pages;
    rope_args rope;
    uint32_t kind, width, format, in_at, norm_at;
    float eps;
    uint32_t out_at, n_addends, addends_at, sum_at; /* a norm, and the addition before it */
    uint32_t overlap, scores_at, ape_at;            /* a compressor */
    uint32_t n_normed, first_rotary, bias_at;       /* any cache row; a bias of 0 is none */
} row_task;

typedef struct {
    row_task tasks[MAX_ROW_TASKS];
    uint32_t makes_rows, saves_pending;
} rows_args;

typedef struct {
    ring_args stored, long_window;
} history_args;

typedef struct {
    ring_args ring;
    uint32_t width, unused;
} state_args;

typedef struct {
    rope_args rope;
    uint32_t n_heads, is_plain, is_unmixed;
} index_query_args;

typedef struct {
    paged_args keys;
    uint32_t first_row, n_heads, top_k;
    uint32_t keys_per_group, score_stride, candidate_stride;
    uint32_t chunk_keys; /* that one threadgroup ranks in the first round; 0 for one round */
    uint32_t block, most_blocks, selects_blocks; /* see index_select_op */
} select_args;

typedef struct {
    ring_args window;
    paged_args compressed;
    rope_args rope;
    uint32_t first_row, n_heads, window_tokens;
    uint32_t top_k;                 /* 0 for no selection */
    uint32_t n_splits, split_tiles; /* a list has a split for so many tiles, up to n_splits */
    uint32_t leaves_partials, sinks_at;
    uint32_t sees_ahead;    /* a window runs on to its sequence's last row in the step */
    uint32_t rotary_stride; /* the width of a head whose end is a latent query's rotary part */
    float eps, scale;
    uint32_t raw_queries, block; /* the second is 1 where single rows are selected */
} attend_args;

typedef struct {
    ring_args recent, memory;
    uint32_t in_at[6], taps_at[3], decay_bias_at, rates_at, norm_at, out_at;
    uint32_t n_heads, rates_are_logs, is_prefill;
    float decay_bound, eps;
} delta_rule_args;

typedef struct {
    ring_args values, scores;
    uint32_t width, group, values_at, scores_at, out_at;
    uint32_t ape_at, norm_at, bias_at; /* 0 for none */
    float eps;
    uint32_t unused;
} pool_args;

typedef struct {
    uint32_t width, weights_at[2]; /* the second is 0 for none */
    float eps;
} stream_gate_args;

typedef struct {
    uint32_t width, row_bytes, n_copies, takes_earlier;
} embed_args;

typedef struct {
    uint32_t n_vocab;
    uint32_t mask_words; /* 0 if there is neither a mask nor parameters */
} sample_args;

/* As sample_params. */
typedef struct {
    float temperature, top_p, min_p;
    uint32_t top_k, key0, key1, is_masked, unused;
} draw_args;

#endif
