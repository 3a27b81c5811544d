/* Instructions of one lane that CUDA C++ does not reach, each with a portable twin. */
#pragma once

#ifdef HAS_PTX
#include <cuda_fp8.h>
#endif

/* (a & mask) | bits in one instruction; the compiler takes two if both are constants. */
DEVICE uint32_t and_or(uint32_t a, uint32_t mask, uint32_t bits)
{
#ifdef HAS_PTX
    uint32_t out;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(out) : "r"(a), "r"(mask), "r"(bits));
    return out;
#else
    return (a & mask) | bits;
#endif
}

DEVICE uint32_t and_xor(uint32_t a, uint32_t mask, uint32_t bits)
{
#ifdef HAS_PTX
    uint32_t out;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(out) : "r"(a), "r"(mask), "r"(bits));
    return out;
#else
    return (a & mask) ^ bits;
#endif
}

/* __byte_perm() for selectors below 8, which it would spend an instruction on masking. */
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors)
{
#ifdef HAS_PTX
    uint32_t out;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selectors));
    return out;
#else
    return __byte_perm(low, high, selectors);
#endif
}

/* The same for bytes below 128, where a selector from 8 up gives zero. */
DEVICE uint32_t pick_or_zero(uint32_t low, uint32_t high, uint32_t selectors)
{
#ifdef HAS_PTX
    return pick_bytes(low, high, selectors);
#else
    return __byte_perm(low, high, selectors) & __byte_perm(~0U, 0, selectors >> 1 & 0x4444);
#endif
}

/* threadIdx.z is zero, but a plain constant would be loaded anew for each use. */
DEVICE uint32_t in_register(uint32_t constant)
{
    return constant + threadIdx.z;
}

/* The larger size in each half, where NaN is the largest. */
DEVICE half2 larger_sizes(half2 a, half2 b)
{
#ifdef HAS_PTX
    return __hmax2_nan(a, b);
#else
    return as_half2(max(as_bits(a) & 0xffff, as_bits(b) & 0xffff) |
                    (max(as_bits(a), as_bits(b)) & 0xffff0000));
#endif
}

DEVICE float power2(float x)
{
#ifdef HAS_PTX
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return exp2f(x);
#endif
}

DEVICE float reciprocal(float x)
{
#ifdef HAS_PTX
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return __fdividef(1.0F, x);
#endif
}

/* Four E4M3 codes, rounded to nearest even and held within 448. */
#ifdef HAS_PTX
using Fp8Codes = __nv_fp8x4_e4m3;
#else
struct Fp8Codes {
    DEVICE explicit Fp8Codes(float4 v)
        : __x(code(v.x) | code(v.y) << 8 | code(v.z) << 16 | code(v.w) << 24)
    {
    }

    DEVICE explicit operator float4() const
    {
        return {number(__x), number(__x >> 8), number(__x >> 16), number(__x >> 24)};
    }

    static DEVICE uint32_t code(float x)
    {
        float size = fminf(fabsf(x), 448);
        uint32_t bits = __float_as_uint(size);
        bits = size < 0x1p-6F ? (uint32_t)rintf(512 * size)
                              : (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
        return x == x ? bits | __float_as_uint(x) >> 31 << 7 : 127;
    }

    /* Moved into a half float, a code is 2^8 too small. */
    static DEVICE float number(uint32_t code)
    {
        float small = __low2float(as_half2((code & 127) << 7 | (code & 128) << 8));
        return (code & 127) == 127 ? NAN : 256 * small;
    }

    uint32_t __x;
};
#endif

/* A load that stays where it is written, ahead of its use. */
DEVICE uint4 load_here(const uint4 *address)
{
#ifdef HAS_PTX
    uint4 v;
    asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
    return v;
#else
    return *address;
#endif
}

/* The compiler moves no use of `x` across this. */
DEVICE void pin_register([[maybe_unused]] float &x)
{
#ifdef HAS_PTX
    asm volatile("" : "+f"(x)::"memory");
#endif
}

/* L2 fetches two sectors at a time. */
constexpr int PREFETCH_BYTES = 64;

DEVICE void prefetch_to_l2([[maybe_unused]] const void *address)
{
#ifdef HAS_PTX
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

/* word >> 16, on the multipliers: the two-bit decoders keep the integer unit busy. */
DEVICE uint32_t upper_half(uint32_t word)
{
#ifdef HAS_PTX
    return __dp2a_lo(word, 0x100U, 0U);
#else
    return word >> 16;
#endif
}

/* For a pointer that came from memory or from another lane, whose loads would be generic. */
DEVICE void assume_global(const void *pointer)
{
#ifdef HAS_PTX
    __builtin_assume(__isGlobal(pointer));
#endif
}

/* The shared memory that the launch asked for. */
DEVICE uint4 *dynamic_shared()
{
#ifdef RORQUAL_CUDA_EMULATED
    return reinterpret_cast<uint4 *>(emu_here.shared);
#else
    extern __shared__ uint4 shared[];
    return shared;
#endif
}

DEVICE uint32_t shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}
