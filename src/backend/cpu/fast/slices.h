/* Every block type is multiplied in one form. A slice is RUNS runs of 32 values, with a run in
 * each lane: eight vectors of bytes, and a vector of scales. The integer products of a slice then
 * add up without crossing lanes, and one float multiplication scales all its runs. Inputs are
 * rounded to bytes in the same form, with a scale for each run. */
#ifndef RORQUAL_BACKEND_CPU_FAST_SLICES_H
#define RORQUAL_BACKEND_CPU_FAST_SLICES_H

#include "backend/cpu/fast/expand.h"

enum { SLICE_VALUES = 32 * RUNS, SLICES_PER_BLOCK = FAST_COLUMNS / SLICE_VALUES };

/* Weights: scale * (code - bias) - extra[0] in a run's first half, and extra[1] in its second.
 * Inputs: scale * code. Their extras are minus the sums of the two halves if the weights have
 * minimums, and else extra[0] is the integer -bias * (sum of the codes).
 * EXPANDED weights have no minimums. Their extra[0] is how much larger the scale of the first half
 * is, and that of an input, extra[1], is the integer bias * (sum of the second half's codes). */
typedef struct {
    vbits codes[8];
    vfloat scale;
    vfloat extra[2];
} slice; /* of each of a vector's rows */

typedef struct {
    vrow codes[8], scale, extra[2];
} input_term;

/* An outlier makes its run's step too coarse for the other values. A slice with one is `refined`:
 * a second term holds what rounding left over (residual quantisation), which gives 15 bits for a
 * second product. Otherwise that term is all zeros, so multiplying it changes nothing. */
typedef struct {
    int refined;
    input_term terms[2];
} input_slice;

_Static_assert(SLICES_PER_BLOCK * sizeof(slice) <= VECTOR_ROWS * UNPACKED_BYTES &&
                   SLICES_PER_BLOCK * sizeof(input_slice) == QUANTISED_BYTES,
               "the sizes in kernels.h");

/* The types that stand for all of those in expand.h, without and with minimums. Their inputs are
 * those of Q8_0 and of Q5_K. */
#define EXPANDED TYPE_Q6_K
#define EXPANDED_MINIMUMS TYPE_Q5_1

INLINE bool has_minimums(tensor_type type)
{
    return type == TYPE_Q2_K || type == TYPE_Q4_K || type == TYPE_Q5_K || type == EXPANDED_MINIMUMS;
}

/* x86 multiplies unsigned bytes by signed ones. */
INLINE int code_bias(tensor_type type)
{
    if (SIGNED_DOT || has_minimums(type))
        return 0;
    return type == TYPE_Q8_0 || type == EXPANDED ? 128 : type == TYPE_IQ2_XXS ? 43 : 12;
}

/* Of FAST_COLUMNS weights. */
INLINE size_t stored_bytes(tensor_type type, const product *p)
{
    if (type == EXPANDED || type == EXPANDED_MINIMUMS)
        return p->row_bytes / (size_t)(p->n_columns / FAST_COLUMNS);
    return type == TYPE_Q8_0    ? 8 * 34
           : type == TYPE_Q2_K  ? 84
           : type == TYPE_Q4_K  ? 144
           : type == TYPE_Q5_K  ? 176
           : type == TYPE_MXFP4 ? 8 * 17
                                : 66;
}

/* Lane i of a row of the four vectors gets the 16 bytes at p + i / sharing * stride. */
INLINE void load_runs(const uint8_t *p, size_t stride, size_t apart, int sharing, vbits v[4])
{
    UNROLLED
    for (int i = 0; i < 4; i++)
        v[i] = v_sections(p + i / sharing * stride, 4 / sharing * stride, apart);
    v_transpose(v);
}

/* Of each lane, within its row. */
INLINE vbits run_numbers(void)
{
    static const uint32_t numbers[8] = {0, 1, 2, 3, 4, 5, 6, 7};
    return v_repeat(numbers);
}

INLINE vbits splat_word(const uint8_t *p, size_t apart)
{
    return v_join((vbits[]){v_splat_bits(load_u32(p)), v_splat_bits(load_u32(p + apart))});
}

/* Twice the value of each E2M1 code, plus the bias. */
INLINE vbits e2m1_codes(vbits nibbles, int bias)
{
    static const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    vbits table = add_bytes(v_table(doubled), bias);
    return v_shuffle(table, nibbles & v_bytes(15));
}

#if VECTOR_ROWS == 1
INLINE vfloat v_q8_scales(const uint8_t *block, size_t apart)
{
    (void)apart;
    vshort scales = {0};
    UNROLLED
    for (int run = 0; run < RUNS; run++)
        scales[run] = (int16_t)load_u16(block + run * 34);
    return v_from_halves(&scales);
}
#endif

INLINE void unpack_q8_0(const uint8_t *block, size_t apart, int part, slice *s)
{
    block += part * RUNS * 34;
    load_runs(block + 2, 34, apart, 1, s->codes);
    load_runs(block + 18, 34, apart, 1, s->codes + 4);
    s->scale = v_q8_scales(block, apart);
    UNROLLED
    for (int j = 0; j < 8; j++)
        s->codes[j] ^= v_bytes((uint8_t)code_bias(TYPE_Q8_0));
}

#if VECTOR_ROWS == 1
/* Four runs share 32 bytes. Word j of those, with each run's two bits at the bottom of its bytes.
 */
INLINE vbits v_q2_word(const uint8_t *stored, size_t apart, int j)
{
    vbits bytes = v_splat_bits(0x03020100U + j % 4 * 0x04040404U);
    return v_shuffle(v_sections(stored + j / 4 * 16, 32, apart), bytes) >> (run_numbers() & 3) * 2;
}
#endif

/* The 4-bit scales, of which a run has two, are multiplied into the codes. */
INLINE void unpack_q2_k(const uint8_t *block, size_t apart, int part, slice *s)
{
    const uint8_t *factors = block + part * 2 * RUNS;
    vbits both = v_join((vbits[]){v_from_u16(factors), v_from_u16(factors + apart)});
    vbits first_twice = (run_numbers() & 3) * 0x04040404U + 0x02000200U; /* byte 2 is 0 */
    UNROLLED
    for (uint32_t half = 0; half < 2; half++) {
        vshort scales = (vshort)v_shuffle(both & v_bytes(15), first_twice + half * 0x10001U);
        UNROLLED
        for (int j = 4 * (int)half; j < 4 * (int)half + 4; j++)
            s->codes[j] =
                (vbits)((vshort)(v_q2_word(block + 16 + 32 * part, apart, j) & v_bytes(3)) *
                        scales);
        s->extra[half] =
            v_splat_half(block + 80, apart, 1) * v_to_floats(half ? both >> 12 : both >> 4 & 15);
    }
    s->scale = v_splat_half(block + 80, apart, 0);
}

/* Q5_K has a fifth bit for each code before the rest. */
INLINE void unpack_q4_k(const uint8_t *block, size_t apart, int part, bool has_fifth_bits, slice *s)
{
    const uint8_t *nibbles = block + (has_fifth_bits ? 48 : 16) + 64 * part;
    load_runs(nibbles, 32, apart, 2, s->codes);
    load_runs(nibbles + 16, 32, apart, 2, s->codes + 4);
    UNROLLED
    for (int j = 0; j < 8; j++) {
        s->codes[j] = s->codes[j] >> (run_numbers() & 1) * 4 & v_bytes(15);
        if (has_fifth_bits) {
            vbits fifth = splat_word(block + 16 + 4 * j, apart);
            s->codes[j] |= (fifth >> (run_numbers() + (uint32_t)part * RUNS) & v_bytes(1)) << 4;
        }
    }
    vfloat factors[2]; /* scales, then minimums */
    UNROLLED
    for (int i = 0; i < 2; i++) {
        uint64_t bytes[VECTOR_ROWS];
        UNROLLED
        for (int r = 0; r < VECTOR_ROWS; r++) {
            const uint8_t *row = block + r * apart;
            uint32_t first = load_u32(row + 4 + 4 * i);
            uint64_t last =
                (load_u32(row + 12) >> 4 * i & 0x0f0f0f0fU) | (first >> 2 & 0x30303030U);
            bytes[r] = ((first & 0x3f3f3f3fU) | last << 32) >> 32 * part;
        }
        factors[i] = v_splat_half(block, apart, i) * v_to_floats(v_from_u8(bytes));
    }
    s->scale = factors[0];
    s->extra[0] = s->extra[1] = factors[1];
}

#if VECTOR_ROWS == 1
/* A byte for each grid index: its seven stored signs, and their parity on top. */
INLINE vbits iq2_signs(vbits words)
{
    static const uint8_t parity[16] = {0,   128, 128, 0,   128, 0,   0,   128,
                                       128, 0,   0,   128, 0,   128, 128, 0};
    vbits pairs = (words & 0x3fff) | (words << 2 & 0x3fff0000);
    vbits signs = (pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00);
    return signs | v_shuffle(v_table(parity), (signs ^ signs >> 4) & v_bytes(15));
}

/* Returns each run's word of signs and scale. */
INLINE vbits v_iq2_codes(const packed_grid *grid, const uint8_t *runs, size_t apart, vbits codes[8])
{
    static const int8_t values[16] = {8, 25, 43, 0, -8, -25, -43};
    vbits indexes;
    vbits words;
    v_deinterleave(v_sections(runs, 32, apart), v_sections(runs + 16, 32, apart), &indexes, &words);
    vbits planes[2];
    v_grid_planes(grid, runs, indexes, planes);
    vbits signs = iq2_signs(words);
    vbits table = add_bytes(v_table(values), code_bias(TYPE_IQ2_XXS));
    UNROLLED
    for (int j = 0; j < 4; j++) {
        vbits both = (planes[j / 2] >> 2 * (j % 2) & v_bytes(0x33)) |
                     ((j < 2 ? signs << (2 - j) : signs >> (j - 2)) & v_bytes(0x44));
        codes[j] = v_shuffle(table, both);
        codes[j + 4] = v_shuffle(table, both >> 4);
    }
    return words;
}
#endif

/* Here vector j holds value j of each of a run's four grid entries, so that one shift finds its
 * magnitudes and another its signs. The inputs are ordered to match. */
INLINE void unpack_iq2_xxs(const uint8_t *block, size_t apart, int part, const packed_grid *grid,
                           slice *s)
{
    vbits words = v_iq2_codes(grid, block + 2 + part * 8 * RUNS, apart, s->codes);
    s->scale = v_splat_half(block, apart, 0) *
               v_fma(v_to_floats(words >> 28), v_splat(0.25F), v_splat(0.125F));
}

INLINE void unpack_mxfp4(const uint8_t *block, size_t apart, int part, slice *s)
{
    block += part * RUNS * 17;
    vbits stored[4];
    load_runs(block + 1, 17, apart, 1, stored);
    UNROLLED
    for (int j = 0; j < 8; j++)
        s->codes[j] = e2m1_codes(stored[j % 4] >> 4 * (j / 4), code_bias(TYPE_MXFP4));
    uint64_t exponents[VECTOR_ROWS];
    UNROLLED
    for (int r = 0; r < VECTOR_ROWS; r++, block += apart) {
        uint64_t bytes = 0;
        UNROLLED
        for (int run = 0; run < RUNS; run++)
            bytes |= (uint64_t)block[run * 17] << 8 * run;
        __asm__(
            ""
            : "+r"(bytes)); /* GCC would gather the rows' bytes in vectors, at thrice the cost */
        exponents[r] = bytes;
    }
    s->scale = (vfloat)(v_from_u8(exponents) << 23) * 0.5F;
}

/* A member of the first, and of the others. */
INLINE vfloat load_expanded(const vrow *floats)
{
    return (vfloat)v_sections((const uint8_t *)floats, 16, sizeof(expanded_runs));
}

INLINE void unpack_expanded(tensor_type type, const product *p, const uint8_t *block, size_t apart,
                            int part, slice *s)
{
    expanded_runs runs[VECTOR_ROWS];
    for (int r = 0; r < VECTOR_ROWS; r++)
        EXPAND(p->type, block + r * apart, part, &runs[r]);
    load_runs((const uint8_t *)runs, 32, sizeof *runs, 1, s->codes);
    load_runs((const uint8_t *)runs + 16, 32, sizeof *runs, 1, s->codes + 4);
    UNROLLED
    for (int j = 0; j < 8; j++)
        s->codes[j] ^= v_bytes((uint8_t)code_bias(type));
    s->scale = load_expanded(&runs->scales[1]);
    s->extra[0] = s->extra[1] = type == EXPANDED ? load_expanded(&runs->scales[0]) - s->scale
                                                 : -load_expanded(&runs->minimums);
}

/* Slice `part` of the FAST_COLUMNS weights at `block`. Extras that the type lacks are not set. */
INLINE void unpack(tensor_type type, const uint8_t *block, size_t apart, int part, const product *p,
                   slice *s)
{
    if (type == TYPE_Q8_0)
        unpack_q8_0(block, apart, part, s);
    else if (type == TYPE_Q2_K)
        unpack_q2_k(block, apart, part, s);
    else if (type == TYPE_Q4_K || type == TYPE_Q5_K)
        unpack_q4_k(block, apart, part, type == TYPE_Q5_K, s);
    else if (type == EXPANDED || type == EXPANDED_MINIMUMS)
        unpack_expanded(type, p, block, apart, part, s);
    else if (type == TYPE_IQ2_XXS)
        unpack_iq2_xxs(block, apart, part, p->grid, s);
    else
        unpack_mxfp4(block, apart, part, s);
}

#endif
