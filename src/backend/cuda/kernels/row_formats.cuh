/* Rounds rows as the caches keep them. Each thread holds four neighbouring values. */
#pragma once

#include "device.cuh"

constexpr int PAIRS = ROTARY_WIDTH / 2;

/* The exponent byte of the least power of two by which the block's values fit under `top`. It is
 * that of infinity if one is not finite, so that the fault reaches the logits. */
template <int LANES>
DEVICE uint32_t scale_byte(float4 v, float least, float top)
{
    uint4 bits = {__float_as_uint(v.x), __float_as_uint(v.y), __float_as_uint(v.z),
                  __float_as_uint(v.w)};
    uint32_t largest = max(max(bits.x << 1, bits.y << 1), max(bits.z << 1, bits.w << 1)) >> 1;
    largest = max(lanes_max<LANES>(largest), __float_as_uint(least));
    if (largest >= 255U << 23)
        return 255;
    return (largest + (127U << 23) + 0x7fffff - __float_as_uint(top)) >> 23;
}

DEVICE float inverse_scale(uint32_t byte)
{
    return __uint_as_float((254 - byte) << 23);
}

/* By a block of HEAD_WIDTH / 4 threads; `row` may be NULL. Returns the rounded values. */
DEVICE float4 pack_fp8(float4 v, uint8_t *row)
{
    constexpr int N_CODES = HEAD_WIDTH - ROTARY_WIDTH;
    int column = 4 * threadIdx.x;
    uint32_t byte = scale_byte<FP8_BLOCK / 4>(v, 1e-4F, 448);
    if (column >= N_CODES) {
        if (row)
            at<uint2>(row + 2 * column - N_CODES) = {to_halves({v.x, v.y}), to_halves({v.z, v.w})};
        return v;
    }
    Fp8Codes codes(inverse_scale(byte) * v);
    if (row)
        at<uint32_t>(row + column) = codes.__x;
    if (row && column % FP8_BLOCK == 0)
        row[HEAD_WIDTH + ROTARY_WIDTH + column / FP8_BLOCK] = byte;
    return __uint_as_float(byte << 23) * (float4)codes;
}

/* As pack_fp8(). */
DEVICE float4 pack_mxfp8(float4 v, uint8_t *row)
{
    uint32_t byte = scale_byte<MXFP8_BLOCK / 4>(v, 1e-4F, 448);
    Fp8Codes codes(inverse_scale(byte) * v);
    if (row)
        at<uint32_t>(row, threadIdx.x) = codes.__x;
    if (row && threadIdx.x % (MXFP8_BLOCK / 4) == 0)
        row[HEAD_WIDTH + threadIdx.x / (MXFP8_BLOCK / 4)] = byte;
    return __uint_as_float(byte << 23) * (float4)codes;
}

/* By a warp. */
DEVICE float4 hadamard(float4 v)
{
    v = {v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w};
    v = {v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w};
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        float4 other = {
            __shfl_xor_sync(ALL_LANES, v.x, distance), __shfl_xor_sync(ALL_LANES, v.y, distance),
            __shfl_xor_sync(ALL_LANES, v.z, distance), __shfl_xor_sync(ALL_LANES, v.w, distance)};
        v = other + (lane_id() & distance ? -1.0F : 1.0F) * v;
    }
    return 0.08838834764831845F * v; /* 1 / sqrt(INDEX_WIDTH) */
}

/* Rounds `x` in place and returns its code. */
DEVICE uint32_t round_e2m1(float &x)
{
    float size = fabsf(x);
    int octave = (size >= 2) + (size >= 4);
    float steps = rintf(size * (2.0F / (1 << octave)));
    x = copysignf(steps * (0.5F * (1 << octave)), x);
    return (2 * octave + (int)steps) & 7 | __float_as_uint(x) >> 31 << 3;
}

/* By a warp; `row` may be NULL. Returns the rounded values. */
DEVICE float4 pack_fp4(float4 v, uint8_t *row)
{
    uint32_t byte = scale_byte<FP4_BLOCK / 4>(v, 6 * 0x1p-126F, 6);
    v = inverse_scale(byte) * v;
    uint32_t codes =
        round_e2m1(v.x) | round_e2m1(v.y) << 4 | round_e2m1(v.z) << 8 | round_e2m1(v.w) << 12;
    if (row)
        at<uint16_t>(row, lane_id()) = codes;
    if (row && lane_id() % 8 == 0)
        row[INDEX_WIDTH / 2 + lane_id() / 8] = byte;
    return __uint_as_float(byte << 23) * v;
}

/* A product with the scale's inverse would round some values the other way. */
DEVICE void pack_nvfp4(float4 v, uint8_t *row, int width)
{
    float values[] = {v.x, v.y, v.z, v.w}, largest = 6 * 0x1p-9F;
    for (float x : values)
        largest = fmaxf(largest, fabsf(x));
    Fp8Codes scale(float4{fminf(lanes_max<NVFP4_BLOCK / 4>(largest) / 6, 448), 0, 0, 0});
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float x = copysignf(fminf(fabsf(values[i]) / ((float4)scale).x, 6), values[i]);
        codes |= round_e2m1(x) << 4 * i;
    }
    if (4 * threadIdx.x < width)
        at<uint16_t>(row, threadIdx.x) = codes;
    if (4 * threadIdx.x < width && threadIdx.x % (NVFP4_BLOCK / 4) == 0)
        row[width / 2 + threadIdx.x / (NVFP4_BLOCK / 4)] = scale.__x;
}

/* The first of this thread's two rotary pairs, or a negative number. */
DEVICE int rotary_pair(int thread, int width)
{
    return 2 * thread - (width - ROTARY_WIDTH) / 2;
}

/* A warp turns a head of a row's projection into the indexer's query. */
struct IndexQuery {
    DEVICE IndexQuery(const query_source &source, size_t row) : source(source)
    {
        int pair = source.plain ? 2 * lane_id() : rotary_pair(lane_id(), INDEX_WIDTH);
        rotates = pair >= 0 && pair < PAIRS;
        const rotation *turns = source.rotations + row * PAIRS + (rotates ? pair : 0);
        first = turns[0];
        second = turns[1];
    }

    DEVICE float4 of(float4 head) const
    {
        float4 v = rotates ? rotate4(head, first, second) : head;
        return source.plain ? v : pack_fp4(source.unmixed ? v : hadamard(v), nullptr);
    }

    query_source source;
    rotation first, second;
    bool rotates;
};
