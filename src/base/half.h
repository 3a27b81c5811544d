/* IEEE half floats and bfloat16, held as their bits. */
#ifndef RORQUAL_BASE_HALF_H
#define RORQUAL_BASE_HALF_H

#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

static inline uint32_t float_to_bits(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

/* Never computes with a subnormal float, which is slow on some processors. */
static inline float half_to_float(uint16_t half)
{
    uint32_t magnitude = half & 0x7fffU;
    uint32_t bits = (magnitude << 13) + (magnitude >= 0x7c00 ? 224U << 23 : 112U << 23);
    uint32_t subnormal = float_to_bits((float)(int32_t)magnitude * 0x1p-24F);
    bits ^= (bits ^ subnormal) & -(uint32_t)(magnitude < 0x400); /* no branch, so loops vectorise */
    return float_from_bits(bits | (uint32_t)(half & 0x8000U) << 16);
}

/* Rounds to nearest, ties to even. */
static inline uint16_t float_to_half(float x)
{
    uint32_t sign = float_to_bits(x) >> 16 & 0x8000U;
    uint32_t magnitude = float_to_bits(x) & 0x7fffffffU;
    if (magnitude >= 143U << 23)
        return (uint16_t)(sign | (magnitude > 255U << 23 ? 0x7e00U : 0x7c00U));
    if (magnitude < 113U << 23) /* the last bit of 0.5 is worth that of a subnormal half */
        return (uint16_t)(sign | (float_to_bits(float_from_bits(magnitude) + 0.5F) & 0x7ffU));
    return (uint16_t)(sign | (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

static inline float bfloat_to_float(uint16_t bfloat)
{
    return float_from_bits((uint32_t)bfloat << 16);
}

/* Rounds to nearest, ties to even. Not for NaN. */
static inline uint16_t float_to_bfloat(float x)
{
    uint32_t bits = float_to_bits(x);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Little-endian fields at any alignment. */
static inline uint16_t load_u16(const void *bytes)
{
    uint16_t x;
    memcpy(&x, bytes, sizeof x);
    return x;
}

static inline uint32_t load_u32(const void *bytes)
{
    uint32_t x;
    memcpy(&x, bytes, sizeof x);
    return x;
}

static inline float half_load(const void *bytes)
{
    return half_to_float(load_u16(bytes));
}

static inline void half_store(void *bytes, float x)
{
    uint16_t half = float_to_half(x);
    memcpy(bytes, &half, sizeof half);
}

/* 2^(byte - 127), the scale of an MXFP4 block or of a block of a cache row; 255 is infinite. */
static inline float scale_byte_to_float(uint8_t byte)
{
    return float_from_bits(byte ? (uint32_t)byte << 23 : 1U << 22);
}

/* A four-bit float: a sign above the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4, 6. */
static inline float e2m1_to_float(unsigned code)
{
    static const float values[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                     -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    return values[code & 15];
}

#endif
