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

    SIMD_ROWS = 4, /* matrix rows that one SIMD group multiplies by a vector */
    MAX_TOKEN_TILE = 4,
    MAX_SEGMENTS = 8,
    MAX_EXPERTS = 1024,
    MAX_EXPERTS_USED = 15,
    UP_ROWS = 16,     /* hidden values that one threadgroup makes when decoding */
    MATMUL_TILE = 64, /* matrix rows, and tokens */

    HC_SLICE = 128,  /* columns of each stream that one threadgroup mixes */
    HC_TOKENS = 8,   /* rows that it takes */
    HC_OUTPUTS = 24, /* rows of fn */
    HC_SUMS = 40,    /* those products, then the products of the streams with each other */

    MAX_ROW_JOBS = 4,
    MAX_ROW_WIDTH = 1024,

    ROW_TILE = 32,
    MAX_SPLITS = 32,
    VECTOR_HEADS = 8,  /* heads in a threadgroup of attend_vector */
    MATRIX_HEADS = 16, /* and of attend_matrix */
    MATRIX_MAX_WIDTH = 512,

    INDEX_WIDTH = 128,
    INDEX_MAX_HEADS = 64,
    SELECT_CHUNK = 8192, /* scores that one threadgroup ranks, when there are many */

    ARGMAX_CHUNK = 4096,
};

/* The constants buffer starts with the decoding tables; these are offsets in bytes. */
enum {
    TABLE_FP4 = 0,        /* 16 floats */
    TABLE_IQ2_SIGNS = 64, /* 128 words; for signs s with their parity bit, (s | s << 15) << 9 */
    TABLE_IQ2_GRID = 576, /* 256 times 8 half floats */
    TABLES_END = 4672,
};

/* Indices of the function constants, which are all uint. A `types` value has bit type % 32 set for
 * each weight type that the pipeline must handle. They are macros because a name in Metal's
 * function_constant attribute has another meaning. */
#define MATVEC_TYPES 0
#define MATVEC_TOKEN_TILE 1
#define MATMUL_TYPE 0
#define MATMUL_UP_TYPE 1
#define MATMUL_GATED 2
#define MATMUL_ROUTED 3
#define HC_HAS_POST 0
#define HC_HAS_PRE 1
#define HC_FN_TYPE 2
#define ATTEND_WIDTH 0
#define ATTEND_ROTARY 1
#define ATTEND_WINDOW_FORMAT 2
#define ATTEND_COMPRESSED_FORMAT 3
#define EMBED_TYPE 0
#define N_FUNCTION_CONSTANTS 4

typedef struct {
    int32_t slot;
    uint32_t position, token;
} row_args;

typedef struct {
    uint64_t offset, slot_bytes;
    uint32_t capacity, row_bytes;
} ring_args;

typedef struct {
    uint32_t offset, page_bytes, row_bytes;
    uint32_t ratio; /* 0 for no cache */
    uint32_t rows_per_page, pages_per_slot;
} paged_args;

typedef struct {
    uint32_t frequencies_at, n_pairs;
} rope_args;

typedef struct {
    uint32_t type, row_bytes;
    uint32_t n_rows; /* of one group, or one expert */
} matrix_args;

typedef struct {
    matrix_args weights;
    uint32_t out_at;
    uint32_t n_splits; /* SIMD groups that share each row: 1, 2 or 4 */
    uint32_t first_block, end_block;
} matvec_segment;

typedef struct {
    uint32_t n_tokens, n_columns, n_groups;
    matvec_segment segments[MAX_SEGMENTS];
} matvec_args;

typedef struct {
    matrix_args gate, up, down;
    float limit;
} swiglu_args;

/* A row's experts are numbered in slots: the shared one first, if there is one. */
typedef struct {
    uint32_t n_shared, n_routed, has_addend;
    uint32_t n_inputs, n_outputs, hidden_stride;
    swiglu_args shared, routed;
} experts_args;

typedef struct {
    matrix_args weights, up;
    uint32_t n_tokens, n_columns, n_groups;
    uint32_t choices_per_input; /* routed: choice c reads input row c / this */
    float limit;
} matmul_args;

/* Up to MATMUL_TILE choices of one expert. A choice is row * n_used + k. */
typedef struct {
    uint32_t expert, first, n_choices;
} expert_tile;

typedef struct {
    uint32_t n_choices, n_experts, n_tiles;
} grouping_args;

typedef struct {
    uint32_t width, n_used, has_addend;
} combine_args;

typedef struct {
    uint32_t n_experts, n_used, has_table, has_bias, bias_at;
    float scale;
} route_args;

typedef struct {
    uint32_t n_tokens, width;
    matrix_args fn;
    uint32_t scale_at, base_at, norm_at, n_rounds;
    float eps, hc_eps;
} hyper_args;

enum { JOB_NORM, JOB_KV_STORE, JOB_COMPRESS };

typedef struct {
    ring_args ring;
    paged_args pages;
    rope_args rope;
    uint32_t kind, width, format, overlap;
    uint32_t in_at, scores_at, out_at, norm_at, ape_at;
    float eps;
} row_job;

typedef struct {
    row_job jobs[MAX_ROW_JOBS];
    uint32_t n_rows;
    uint32_t makes_rows, saves_pending;
} rows_args;

typedef struct {
    ring_args from, to;
    uint32_t slot, first_position;
} ring_copy_args;

typedef struct {
    rope_args rope;
    uint32_t n_heads;
} index_query_args;

typedef struct {
    paged_args keys;
    uint32_t first_row, n_heads, top_k;
    uint32_t keys_per_group, score_stride, candidate_stride;
    uint32_t in_two_rounds;
} select_args;

typedef struct {
    ring_args window;
    paged_args compressed;
    rope_args rope;
    uint32_t first_row, n_heads, window_tokens;
    uint32_t top_k; /* 0 for no selection */
    uint32_t n_splits, sinks_at;
    float eps;
} attend_args;

typedef struct {
    uint32_t width, row_bytes, n_copies;
} embed_args;

#endif
