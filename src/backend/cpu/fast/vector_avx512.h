/* vector.h for x86-64 with AVX-512 (VNNI, VBMI) and GFNI. Each half of a vector is a row. */
#ifndef RORQUAL_BACKEND_CPU_FAST_VECTOR_AVX512_H
#define RORQUAL_BACKEND_CPU_FAST_VECTOR_AVX512_H

#include <immintrin.h>

#define INSTRUCTION_SET "AVX-512 VNNI"
#define SIGNED_DOT 0
#define PAIRED_DOT 0
#define N_REGISTERS 32

// NOLINTBEGIN(portability-simd-intrinsics)
INLINE vfloat v_fma(vfloat a, vfloat b, vfloat c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE vfloat v_max(vfloat a, vfloat b)
{
    return _mm512_max_ps(a, b);
}

INLINE vfloat v_fold_rows(const vfloat *x)
{
    return _mm512_shuffle_f32x4(x[0], x[1], 0x44) + _mm512_shuffle_f32x4(x[0], x[1], 0xee);
}

INLINE vfloat v_row_sums(const vfloat x[RUNS])
{
    vfloat fours[4];
    vfloat twos[2];
    UNROLLED
    for (int i = 0; i < 4; i++)
        fours[i] = _mm512_shuffle_f32x4(x[2 * i], x[2 * i + 1], 0x88) +
                   _mm512_shuffle_f32x4(x[2 * i], x[2 * i + 1], 0xdd);
    UNROLLED
    for (int i = 0; i < 2; i++)
        twos[i] = _mm512_shuffle_ps(fours[2 * i], fours[2 * i + 1], 0x44) +
                  _mm512_shuffle_ps(fours[2 * i], fours[2 * i + 1], 0xee);
    vfloat sums =
        _mm512_shuffle_ps(twos[0], twos[1], 0x88) + _mm512_shuffle_ps(twos[0], twos[1], 0xdd);
    vbits order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return _mm512_permutexvar_ps((__m512i)order, sums);
}

INLINE float v_row_sum(vfloat x, int row)
{
    __m256 eight = row ? _mm512_extractf32x8_ps(x, 1) : _mm512_castps512_ps256(x);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE vbits v_repeat(const void *p)
{
    return (vbits)_mm512_broadcast_i64x4(_mm256_loadu_si256(p));
}

INLINE vbits v_join(const vbits *rows)
{
    return (vbits)_mm512_inserti64x4((__m512i)rows[0], _mm512_castsi512_si256((__m512i)rows[1]), 1);
}

INLINE __m512i insert_section(__m512i x, __mmask16 lanes, const uint8_t *p)
{
    return _mm512_mask_broadcast_i32x4(x, lanes, _mm_loadu_si128((const void *)p));
}

INLINE vbits v_sections(const uint8_t *p, size_t stride, size_t apart)
{
    if (stride == 16)
        return (vbits)_mm512_inserti64x4(
            _mm512_castsi256_si512(_mm256_loadu_si256((const void *)p)),
            _mm256_loadu_si256((const void *)(p + apart)), 1);
    __m512i x = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)p));
    if (stride == 0)
        return (vbits)insert_section(x, 0xff00, p + apart);
    x = insert_section(insert_section(x, 0x00f0, p + stride), 0x0f00, p + apart);
    return (vbits)insert_section(x, 0xf000, p + apart + stride);
}

INLINE vbits v_table(const void *p)
{
    return (vbits)_mm512_broadcast_i32x4(_mm_loadu_si128(p));
}

INLINE vfloat v_from_halves(const void *p)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(p));
}

INLINE vbits v_from_u16(const void *p)
{
    return (vbits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p));
}

INLINE vbits v_from_u8(const uint64_t *bytes)
{
    return (vbits)_mm512_cvtepu8_epi32(_mm_set_epi64x((long long)bytes[1], (long long)bytes[0]));
}

INLINE vfloat v_splat_half(const uint8_t *p, size_t apart, int which)
{
    __m128 four = _mm_cvtph_ps(_mm_setr_epi32((int)load_u32(p), (int)load_u32(p + apart), 0, 0));
    vint firsts = {0, 0, 0, 0, 0, 0, 0, 0, 2, 2, 2, 2, 2, 2, 2, 2};
    return _mm512_permutexvar_ps((__m512i)(firsts + which), _mm512_castps128_ps512(four));
}

INLINE vbits v_shuffle(vbits table, vbits indexes)
{
    return (vbits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indexes);
}

INLINE void v_transpose(vbits v[4])
{
    __m512i low_01 = _mm512_unpacklo_epi32((__m512i)v[0], (__m512i)v[1]);
    __m512i high_01 = _mm512_unpackhi_epi32((__m512i)v[0], (__m512i)v[1]);
    __m512i low_23 = _mm512_unpacklo_epi32((__m512i)v[2], (__m512i)v[3]);
    __m512i high_23 = _mm512_unpackhi_epi32((__m512i)v[2], (__m512i)v[3]);
    v[0] = (vbits)_mm512_unpacklo_epi64(low_01, low_23);
    v[1] = (vbits)_mm512_unpackhi_epi64(low_01, low_23);
    v[2] = (vbits)_mm512_unpacklo_epi64(high_01, high_23);
    v[3] = (vbits)_mm512_unpackhi_epi64(high_01, high_23);
}

INLINE vbits v_dot(vbits sum, vbits a, vbits b)
{
    return (vbits)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

/* They are 34 bytes apart, so each 64 bytes have two, in words that the others leave free. */
INLINE vfloat v_q8_scales(const uint8_t *block, size_t apart)
{
    __m512i rows[2];
    UNROLLED
    for (int r = 0; r < 2; r++, block += apart) {
        rows[r] = _mm512_loadu_si512(block);
        UNROLLED
        for (int i = 1; i < 4; i++)
            rows[r] =
                _mm512_mask_blend_epi32(0x0101 << i, rows[r], _mm512_loadu_si512(block + 64 * i));
    }
    vshort places = {0, 17, 2, 19, 4, 21, 6, 23, 32, 49, 34, 51, 36, 53, 38, 55};
    return _mm512_cvtph_ps(
        _mm512_castsi512_si256(_mm512_permutex2var_epi16(rows[0], (__m512i)places, rows[1])));
}

/* A multishift picks a word and shifts it at once. */
INLINE vbits v_q2_word(const uint8_t *stored, size_t apart, int j)
{
    vlong eights = {0, 0, 4, 4, 8, 8, 12, 12};
    vbits shifts = {0, 2, 4, 6, 0, 2, 4, 6, 0, 2, 4, 6, 0, 2, 4, 6};
    __m512i words = _mm512_permutex2var_epi64(_mm512_loadu_si512(stored), (__m512i)(eights + j / 2),
                                              _mm512_loadu_si512(stored + apart));
    vbits first_bits = (shifts + j % 2 * 32) * 0x01010101 + 0x18100800;
    return (vbits)_mm512_multishift_epi64_epi8((__m512i)first_bits, words);
}

INLINE vbits permute_bytes(vbits indexes, const uint8_t *table)
{
    return (vbits)_mm512_permutexvar_epi8((__m512i)indexes, _mm512_loadu_si512(table));
}

/* A permute of two registers looks up half of the table. */
INLINE vbits look_up_bytes(vbits indexes, const uint8_t table[256])
{
    __m512i halves[2];
    UNROLLED
    for (int half = 0; half < 2; half++, table += 128)
        halves[half] = _mm512_permutex2var_epi8(_mm512_loadu_si512(table), (__m512i)indexes,
                                                _mm512_loadu_si512(table + 64));
    return (vbits)_mm512_mask_blend_epi8(_mm512_movepi8_mask((__m512i)indexes), halves[0],
                                         halves[1]);
}

/* Six bits, two magnitudes and their signs, index the codes of two vectors. */
INLINE vbits v_iq2_codes(const packed_grid *grid, const uint8_t *runs, size_t apart, vbits codes[8])
{
    const uint64_t with_parity = 0x010204081020407f; /* a bit matrix; its last row is the sum */
    vbits even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    __m512i first = _mm512_loadu_si512(runs);
    __m512i second = _mm512_loadu_si512(runs + apart);
    vbits indexes = (vbits)_mm512_permutex2var_epi32(first, (__m512i)even, second);
    __m512i words = _mm512_permutex2var_epi32(first, (__m512i)(even + 1), second);
    __m512i sevens = _mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x352e2720150e0700), words);
    vbits signs = (vbits)_mm512_gf2p8affine_epi64_epi8(sevens, _mm512_set1_epi64(with_parity), 0);
    UNROLLED
    for (int plane = 0; plane < 2; plane++) {
        vbits sizes = look_up_bytes(indexes, grid->planes[plane]);
        UNROLLED
        for (int j = 2 * plane; j < 8; j += 4, sizes >>= 4) {
            vbits moved = j < 4 ? signs << (4 - j) : signs >> (j - 4);
            vbits six = (vbits)_mm512_ternarylogic_epi32((__m512i)sizes, (__m512i)moved,
                                                         _mm512_set1_epi8(15), 0xe4);
            codes[j] = permute_bytes(six, grid->pair_codes[0]);
            codes[j + 1] = permute_bytes(six, grid->pair_codes[1]);
        }
    }
    return (vbits)words;
}
// NOLINTEND(portability-simd-intrinsics)

#endif
