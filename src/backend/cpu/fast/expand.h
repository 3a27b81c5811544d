/* The rarer block types share one kernel. Each is first expanded to signed bytes in their natural
 * order, with a scale for every 16. gguf/types.c describes the blocks. */
#ifndef RORQUAL_BACKEND_CPU_FAST_EXPAND_H
#define RORQUAL_BACKEND_CPU_FAST_EXPAND_H

#include "backend/cpu/fast/vector.h"

enum { VECTOR_BYTES = 4 * LANES };

/* Values `at` to `at + VECTOR_BYTES` of a run of 32, and the run's two scales in the block's unit.
 */
typedef struct {
    vbits codes;
    int scales[2];
} run_piece;

INLINE vbits load_bytes(const uint8_t *p)
{
    return (vbits)v_load(p);
}

INLINE run_piece expand_q3_k(const uint8_t *block, int run, int at)
{
    vbits low = load_bytes(block + 32 + 32 * (run / 4) + at) >> 2 * (run % 4) & v_bytes(3);
    vbits high = (load_bytes(block + at) >> run & v_bytes(1)) << 2;
    run_piece piece = {add_bytes(low | high, -4), {0}};
    UNROLLED
    for (int half = 0, i = 2 * run; half < 2; half++, i++)
        piece.scales[half] = ((block[96 + i % 8] >> 4 * (i / 8) & 15) |
                              (block[104 + i % 4] >> 2 * (i / 4) & 3) << 4) -
                             32;
    return piece;
}

INLINE run_piece expand_q6_k(const uint8_t *block, int run, int at)
{
    vbits low = load_bytes(block + 64 * (run / 4) + 32 * (run % 2) + at) >> 2 * (run & 2);
    vbits high = load_bytes(block + 128 + 32 * (run / 4) + at) >> 2 * (run % 4);
    return (run_piece){add_bytes((low & v_bytes(15)) | (high & v_bytes(3)) << 4, -32),
                       {(int8_t)block[192 + 2 * run], (int8_t)block[193 + 2 * run]}};
}

/* `signs` has a bit for each value of the run. */
INLINE vbits with_signs(vbits sizes, uint32_t signs, int at)
{
    static const uint8_t byte_of[32] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1,
                                        2, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3};
    vbits bits = (vbits)(0x8040201008040201U + (vlong){0});
    vbits spread = v_shuffle(v_splat_bits(signs), load_bytes(byte_of + at));
    vbyte negative = (vbyte)((vbyte)(spread & bits) == (vbyte)bits);
    return (vbits)(((vbyte)sizes ^ negative) - negative);
}

/* Each byte's top bit, which is 0, becomes the parity of the others. */
INLINE uint32_t with_parities(uint32_t sevens)
{
    uint32_t parities = sevens ^ sevens << 4;
    parities ^= parities << 2;
    return sevens | ((parities ^ parities << 1) & 0x80808080U);
}

INLINE run_piece expand_iq2(tensor_type type, const uint8_t *block, int run, int at)
{
    bool is_xs = type == TYPE_IQ2_XS;
    vlong sizes;
    UNROLLED
    for (int i = 0, j = at / 8; i < LANES / 2; i++, j++) {
        const uint8_t *entry =
            is_xs ? iq2_xs_grid[load_u16(block + 2 + 8 * run + 2 * j) & 511]
                  : iq2_s_grid[block[2 + 4 * run + j] | (block[66 + run] >> 2 * j & 3) << 8];
        sizes[i] = load_u32(entry) | (uint64_t)load_u32(entry + 4) << 32;
    }
    const uint8_t *tops = block + 3 + 8 * run;
    uint32_t signs =
        is_xs ? with_parities((tops[0] | tops[2] << 8 | tops[4] << 16 | (uint32_t)tops[6] << 24) >>
                                  1 &
                              0x7f7f7f7fU)
              : load_u32(block + 34 + 4 * run);
    int both = block[(is_xs ? 66 : 74) + run];
    return (run_piece){with_signs((vbits)sizes, signs, at), {2 * (both & 15) + 1, both >> 3 | 1}};
}

INLINE run_piece expand_iq3(tensor_type type, const uint8_t *block, int run, int at)
{
    bool is_xxs = type == TYPE_IQ3_XXS;
    vbits sizes;
    UNROLLED
    for (int i = 0, j = at / 4; i < LANES; i++, j++) {
        int low = block[2 + 8 * run + j];
        sizes[i] = load_u32(is_xxs ? iq3_xxs_grid[low]
                                   : iq3_s_grid[low | (block[66 + run] >> j & 1) << 8]);
    }
    uint32_t word = load_u32(block + (is_xxs ? 66 : 74) + 4 * run);
    uint32_t pairs = (word & 0x3fff) | (word << 2 & 0x3fff0000);
    uint32_t signs =
        is_xxs ? with_parities((pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00)) : word;
    int scale = 2 * (is_xxs ? (int)(word >> 28) : block[106 + run / 2] >> 4 * (run % 2) & 15) + 1;
    return (run_piece){with_signs(sizes, signs, at), {scale, scale}};
}

INLINE run_piece expand_iq4_xs(const uint8_t *block, int run, int at)
{
    static const uint32_t shifts[8] = {0, 0, 0, 0, 4, 4, 4, 4};
    vbits nibbles = v_sections(block + 8 + 16 * run, 0) >> (vbits)v_load(shifts + at / 4);
    int scale =
        ((block[4 + run / 2] >> 4 * (run % 2) & 15) | (load_u16(block + 2) >> 2 * run & 3) << 4) -
        32;
    vbits levels = v_sections((const uint8_t *)iq4_levels, 0);
    return (run_piece){v_shuffle(levels, nibbles & v_bytes(15)), {scale, scale}};
}

/* LANES runs. */
typedef struct {
    vbits codes[8];
    vfloat scales[2];
} expanded_runs;

INLINE void expand_as(tensor_type type, const uint8_t *block, int part, expanded_runs *out)
{
    vint scales[2];
    UNROLLED
    for (int i = 0; i < 8; i++) {
        int lane = i * VECTOR_BYTES / 32, run = part * LANES + lane, at = i * VECTOR_BYTES % 32;
        run_piece piece = type == TYPE_Q3_K     ? expand_q3_k(block, run, at)
                          : type == TYPE_Q6_K   ? expand_q6_k(block, run, at)
                          : type == TYPE_IQ4_XS ? expand_iq4_xs(block, run, at)
                          : type == TYPE_IQ2_XS || type == TYPE_IQ2_S
                              ? expand_iq2(type, block, run, at)
                              : expand_iq3(type, block, run, at);
        out->codes[i] = piece.codes;
        scales[0][lane] = piece.scales[0];
        scales[1][lane] = piece.scales[1];
    }
    vfloat unit = splat_half(block + (type == TYPE_Q3_K ? 108 : type == TYPE_Q6_K ? 208 : 0));
    unit *= type == TYPE_IQ2_XS || type == TYPE_IQ2_S ? 0.125F : type == TYPE_IQ3_XXS ? 0.25F : 1;
    for (int half = 0; half < 2; half++)
        out->scales[half] = unit * v_to_floats((vbits)scales[half]);
}

/* A Q8_0 row that is shorter than FAST_COLUMNS, filled up with zeros. */
INLINE void expand_short_row(const uint8_t *row, size_t row_bytes, int part, expanded_runs *out)
{
    vshort scales = {0};
    UNROLLED
    for (int i = 0; i < 8; i++) {
        int lane = i * VECTOR_BYTES / 32;
        size_t offset = (size_t)(part * LANES + lane) * 34;
        bool exists = offset < row_bytes;
        out->codes[i] = exists ? load_bytes(row + offset + 2 + i * VECTOR_BYTES % 32) : (vbits){0};
        scales[lane] = (int16_t)(exists ? load_u16(row + offset) : 0);
    }
    out->scales[0] = out->scales[1] = v_from_halves(&scales);
}

static __attribute__((noinline)) void expand(const product *p, const uint8_t *block, int part,
                                             expanded_runs *out)
{
    part = LANES == 8 ? 0 : part;
    switch (p->type) {
    case TYPE_Q3_K:
        expand_as(TYPE_Q3_K, block, part, out);
        break;
    case TYPE_Q6_K:
        expand_as(TYPE_Q6_K, block, part, out);
        break;
    case TYPE_IQ2_XS:
        expand_as(TYPE_IQ2_XS, block, part, out);
        break;
    case TYPE_IQ2_S:
        expand_as(TYPE_IQ2_S, block, part, out);
        break;
    case TYPE_IQ3_XXS:
        expand_as(TYPE_IQ3_XXS, block, part, out);
        break;
    case TYPE_IQ3_S:
        expand_as(TYPE_IQ3_S, block, part, out);
        break;
    case TYPE_IQ4_XS:
        expand_as(TYPE_IQ4_XS, block, part, out);
        break;
    default:
        expand_short_row(block, p->row_bytes, part, out);
    }
}

#endif
