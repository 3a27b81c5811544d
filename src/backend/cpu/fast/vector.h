/* The few vector operations that the fast kernels need beyond the compiler's own operators. A
 * vector has LANES lanes of 32 bits, in sections of 16 bytes. Each instruction set defines:
 *
 *   v_fma(a, b, c)             a * b + c
 *   v_sum(x), v_max(a, b)      the sum of the lanes, in a fixed order; the larger of each lane
 *   v_sections(p, stride)      section s is the 16 bytes at p + s * stride
 *   v_from_halves(p)           LANES half floats
 *   v_from_u16(p)              LANES unsigned 16-bit integers
 *   v_from_u8(bytes)           the low LANES bytes of an integer
 *   v_shuffle(table, indexes)  byte lookup within each section; an index is below 128, and counts
 *                              modulo 16
 *   v_transpose(v)             four vectors, as a 4 x 4 matrix of lanes in each section
 *   v_deinterleave(a, b, ...)  the even and the odd lanes of each section, a's before b's
 *   v_dot(sum, a, b)           adds to each lane the four products of its bytes; b is signed,
 *                              and so is a if SIGNED_DOT
 *   v_grid_planes(...)         packed_grid's two bytes for each index byte
 *
 * With PAIRED_DOT, v_dot() takes two steps, v_pairs() and v_add_pairs(), and the 16-bit results
 * of the first may be added up before the second. */
#ifndef RORQUAL_BACKEND_CPU_FAST_VECTOR_H
#define RORQUAL_BACKEND_CPU_FAST_VECTOR_H

#include "backend/cpu/kernels.h"
#include "base/half.h"

#if defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

/* The kernels are templates: constant arguments pick the code, and arrays become registers. With
 * a sanitizer's checks in every copy they would take minutes to compile. */
#if defined(RORQUAL_SANITIZED)
#define INLINE static inline
#define UNROLLED
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* Stops the compiler from regrouping the sums of a tile, after which they no longer fit. */
#if defined(__x86_64__)
#define KEEP_IN_REGISTER(vector) __asm__("" : "+v"(vector))
#elif defined(__aarch64__)
#define KEEP_IN_REGISTER(vector) __asm__("" : "+w"(vector))
#else
#define KEEP_IN_REGISTER(vector) (void)(vector)
#endif

#define VECTOR_OF(type) type __attribute__((vector_size(4 * LANES)))
typedef VECTOR_OF(float) vfloat;
typedef VECTOR_OF(int32_t) vint;
typedef VECTOR_OF(uint32_t) vbits;
typedef VECTOR_OF(uint64_t) vlong;
typedef VECTOR_OF(int16_t) vshort;
typedef VECTOR_OF(uint16_t) vushort;
typedef VECTOR_OF(uint8_t) vbyte;

INLINE vfloat v_load(const void *p)
{
    vfloat x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE void v_store(void *p, vfloat x)
{
    memcpy(p, &x, sizeof x);
}

INLINE vfloat v_splat(float x)
{
    return x - (vfloat){0};
}

INLINE vbits v_splat_bits(uint32_t x)
{
    return x + (vbits){0};
}

INLINE vfloat v_to_floats(vbits integers)
{
    return __builtin_convertvector((vint)integers, vfloat);
}

#if LANES == 8
#include "backend/cpu/fast/vector_avx2.h"
#elif defined(__aarch64__)
#include "backend/cpu/fast/vector_neon.h"
#else
#include "backend/cpu/fast/vector_portable.h"
#endif

INLINE vbits v_bytes(uint8_t byte)
{
    return v_splat_bits(byte * 0x01010101U);
}

INLINE vbits add_bytes(vbits a, int byte)
{
    return (vbits)((vbyte)a + (uint8_t)byte);
}

/* The half float at p, in every lane. */
INLINE vfloat splat_half(const uint8_t *p)
{
    vshort halves = (vshort){0} + (int16_t)load_u16(p);
    return v_from_halves(&halves);
}

#endif
