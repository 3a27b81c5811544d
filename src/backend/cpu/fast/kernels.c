/* The fast kernels. This file is compiled once for each instruction set; see backend.cmake. */
#include "backend/cpu/fast/cache_rows.h"
#include "backend/cpu/fast/float_products.h"
#ifdef __ARM_FEATURE_MATMUL_INT8
#include "backend/cpu/fast/matrix_tiles.h"
#else
#include "backend/cpu/fast/tiles.h"
#endif

/* A function for each type, so that registers are allocated for each alone. */
#define SPECIALISE(name, template, type)                                                           \
    static __attribute__((noinline)) void name(const product *p)                                   \
    {                                                                                              \
        const product copy = *p; /* which no store can alias */                                    \
        template(type, &copy);                                                                     \
    }

/* Once unpacked, many types are alike. */
SPECIALISE(tiles_of_bytes, multiply_tiles, TYPE_Q8_0)
SPECIALISE(tiles_in_pairs, multiply_tiles, TYPE_IQ2_XXS)
SPECIALISE(tiles_with_minimums, multiply_tiles, TYPE_Q2_K)
SPECIALISE(tiles_with_two_scales, multiply_tiles, EXPANDED)

INLINE void multiply_blocks(tensor_type type, const product *p)
{
    if (p->n_inputs == 1) {
        stream_rows(type, p, 1, 1);
    } else if (p->n_inputs <= STREAM_INPUTS) {
        stream_rows(type, p, p->n_inputs, STREAM_VECTORS);
    } else {
        unpack_panel(type, p, p->scratch);
        (has_minimums(type)     ? tiles_with_minimums
         : type == EXPANDED     ? tiles_with_two_scales
         : paired_run(type) > 1 ? tiles_in_pairs
                                : tiles_of_bytes)(p);
    }
}

SPECIALISE(multiply_f32, multiply_floats, TYPE_F32)
SPECIALISE(multiply_f16, multiply_floats, TYPE_F16)
SPECIALISE(multiply_bf16, multiply_floats, TYPE_BF16)
SPECIALISE(multiply_q8_0, multiply_blocks, TYPE_Q8_0)
SPECIALISE(multiply_q2_k, multiply_blocks, TYPE_Q2_K)
SPECIALISE(multiply_q4_k, multiply_blocks, TYPE_Q4_K)
SPECIALISE(multiply_q5_k, multiply_blocks, TYPE_Q5_K)
SPECIALISE(multiply_expanded, multiply_blocks, EXPANDED)
SPECIALISE(multiply_with_minimums, multiply_blocks, EXPANDED_MINIMUMS)
SPECIALISE(multiply_iq2_xxs, multiply_blocks, TYPE_IQ2_XXS)
SPECIALISE(multiply_mxfp4, multiply_blocks, TYPE_MXFP4)

/* Fills short rows up with blocks of zeros, as long as their inputs. */
static void multiply_padded(void (*kernel)(const product *), product p)
{
    enum { ROW_BYTES = FAST_COLUMNS / 32 * 34 }; /* of Q8_0, the widest */
    uint8_t rows[PANEL_ROWS][ROW_BYTES] = {{0}};
    for (int r = 0; r < p.n_rows; r++) {
        prefetch(&p, ahead_of(&p, r), p.row_bytes);
        memcpy(rows[r], p.weights + r * p.row_bytes, p.row_bytes);
    }
    p.n_rows_after = 0;
    p.weights = rows[0];
    p.row_bytes = ROW_BYTES;
    p.n_columns = FAST_COLUMNS;
    kernel(&p);
}

static void multiply(const product *p)
{
    static void (*const by_type[])(const product *) = {
        [TYPE_F32] = multiply_f32,
        [TYPE_F16] = multiply_f16,
        [TYPE_BF16] = multiply_bf16,
        [TYPE_Q8_0] = multiply_q8_0,
        [TYPE_Q2_K] = multiply_q2_k,
        [TYPE_Q4_K] = multiply_q4_k,
        [TYPE_IQ2_XXS] = multiply_iq2_xxs,
        [TYPE_MXFP4] = multiply_mxfp4,
        [TYPE_Q5_K] = multiply_q5_k,
        [TYPE_Q4_1] = multiply_with_minimums,
        [TYPE_Q5_1] = multiply_with_minimums,
    };
    void (*kernel)(const product *) = by_type[p->type] ? by_type[p->type] : multiply_expanded;
    if (p->n_columns < FAST_COLUMNS && type_lookup(p->type)->block_values > 1)
        multiply_padded(kernel, *p);
    else
        kernel(p);
}

/* In this order, v_max() lets NaN through. */
INLINE vfloat v_swiglu(vfloat gate, vfloat up, float limit)
{
    gate = -v_max(v_splat(-limit), -gate);
    up = -v_max(v_splat(-limit), -v_max(v_splat(-limit), up));
    return gate / (1 + v_exp(-v_max(v_splat(-87), gate))) * up;
}

static void swiglu(float *gates, const float *ups, int n, float limit)
{
    int i = 0;
    for (; i + LANES <= n; i += LANES)
        v_store(gates + i, v_swiglu(v_load(gates + i), v_load(ups + i), limit));
    if (i == n)
        return;
    vfloat last[2] = {{0}};
    memcpy(&last[0], gates + i, (n - i) * sizeof *gates);
    memcpy(&last[1], ups + i, (n - i) * sizeof *ups);
    last[0] = v_swiglu(last[0], last[1], limit);
    memcpy(gates + i, last, (n - i) * sizeof *gates);
}

static void score_half_keys(const index_queries *queries, const uint8_t *keys, int n, float *scores)
{
    float matches[INDEX_HEADS][PANEL_ROWS];
    product p = {.type = TYPE_F16,
                 .row_bytes = (size_t)queries->key.size_bytes,
                 .n_columns = queries->key.width,
                 .input_bytes = queries->key.width * sizeof(float),
                 .n_inputs = INDEX_HEADS,
                 .out = matches[0],
                 .out_stride = PANEL_ROWS};
    memset(scores, 0, n * sizeof *scores);
    for (int first = 0; first < n; first += PANEL_ROWS)
        for (int head = 0; head < queries->n_heads; head += INDEX_HEADS) {
            p.weights = keys + first * p.row_bytes;
            p.n_rows = MIN_OF(PANEL_ROWS, n - first);
            p.n_rows_after = n - first - p.n_rows;
            p.inputs = (const uint8_t *)queries->heads + head * p.input_bytes;
            multiply_f16(&p);
            for (int h = 0; h < INDEX_HEADS; h++)
                for (int c = 0; c < p.n_rows; c++)
                    scores[first + c] += queries->head_weights[head + h] * MAX_OF(matches[h][c], 0);
        }
}

static void score_keys(const index_queries *queries, const uint8_t *keys, int n, float *scores)
{
    (queries->key.format == ROW_F16 ? score_half_keys : score_fp4_keys)(queries, keys, n, scores);
}

const cpu_kernels KERNELS = {
    .name = INSTRUCTION_SET,
    .rounding = RUNS != 8    ? ROUNDS_OWN_WAY
                : PAIRED_DOT ? ROUNDS_AS_AVX2
                             : ROUNDS_AS_VNNI,
    .quantise = quantise,
    .multiply = multiply,
    .swiglu = swiglu,
    .unpack_row = unpack_row,
    .exponentiate = exponentiate,
    .mix_rows = mix_rows,
    .prepare_queries = prepare_queries,
    .score_keys = score_keys,
};
