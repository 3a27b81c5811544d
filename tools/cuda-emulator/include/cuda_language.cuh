/* CUDA's keywords, types and built-in functions for the host's C++ compiler, as far as the kernels
 * use them. The build includes this before each kernel file, as nvcc does its own. */
#pragma once

#include "emulator.h"

#include <immintrin.h>
#include <math.h>
#include <string.h>
#include <type_traits>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(n) __attribute__((aligned(n)))

#define threadIdx emu_here.thread
#define blockIdx emu_here.block
#define blockDim emu_here.block_size
#define gridDim emu_here.grid

struct dim3 {
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    unsigned x, y, z;
};

/* Aligned as on a card, so that a misaligned access faults or is seen by the sanitizer. */
template <typename T>
struct alignas(2 * sizeof(T)) Two {
    T x, y;
};

template <typename T>
struct alignas(4 * sizeof(T)) Four {
    T x, y, z, w;
};

using int2 = Two<int>;
using uint2 = Two<unsigned>;
using float2 = Two<float>;
using int4 = Four<int>;
using uint4 = Four<unsigned>;
using float4 = Four<float>;

template <typename Args>
const void *emu_kernel_of(void (*kernel)(Args))
{
    auto call = [](void (*function)(), const void *args) {
        ((void (*)(Args))function)(*static_cast<const Args *>(args));
    };
    return emu_register({strchr(__PRETTY_FUNCTION__, '['), (void (*)())kernel, call, sizeof(Args)});
}

/* ---- Arithmetic ---- */

template <typename A, typename B>
__forceinline__ std::common_type_t<A, B> min(A a, B b)
{
    if constexpr (std::is_floating_point_v<A>)
        return fminf(a, b);
    return a < b ? a : b;
}

template <typename A, typename B>
__forceinline__ std::common_type_t<A, B> max(A a, B b)
{
    if constexpr (std::is_floating_point_v<A>)
        return fmaxf(a, b);
    return a > b ? a : b;
}

#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __expf expf
#define __log2f log2f
#define __fadd_rn(a, b) ((float)(a) + (b))
#define __fdividef(a, b) ((float)(a) / (b))
#define __frcp_rn(x) (1.0F / (x))
#define rsqrtf(x) (1.0F / sqrtf(x))
#define __ffs __builtin_ffs
#define __popc __builtin_popcount
#define __umulhi(a, b) (unsigned)((uint64_t)(unsigned)(a) * (b) >> 32)

__forceinline__ unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors)
{
    unsigned spread = (selectors & 0x77) | (selectors & 0x7700) << 8;
    __m128i picks = _mm_cvtsi32_si128((spread | spread << 4) & 0x07070707);
    return _mm_cvtsi128_si32(
        _mm_shuffle_epi8(_mm_cvtsi64_si128((uint64_t)high << 32 | low), picks));
}

template <typename T>
__forceinline__ T __dp4a(T a, T b, T sum)
{
    using Byte = std::conditional_t<std::is_signed_v<T>, int8_t, uint8_t>;
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8)
        sum += (Byte)(a >> shift) * (Byte)(b >> shift);
    return sum;
}

/* ---- Memory ---- */

#define __ldg(address) (*(address))
#define __ldcg(address) (*(address))
#define __threadfence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define __threadfence_system() __threadfence()
#define atomicAdd(address, x) __atomic_fetch_add(address, x, __ATOMIC_RELAXED)
#define atomicCAS(address, old, x) __sync_val_compare_and_swap(address, old, x)
#define atomicOr(address, x) __atomic_fetch_or(address, x, __ATOMIC_RELAXED)
#define atomicExch(address, x) __atomic_exchange_n(address, x, __ATOMIC_RELAXED)

/* Shared memory is either the launch's or static. The first is not aligned beyond 16 bytes. */
constexpr uint32_t EMU_DYNAMIC_START = 784, EMU_STATIC_START = 0xc0000000;

__forceinline__ size_t __cvta_generic_to_shared(const void *pointer)
{
    size_t offset = (uintptr_t)pointer - (uintptr_t)emu_here.shared;
    return offset <= emu_here.shared_bytes
               ? EMU_DYNAMIC_START + offset
               : EMU_STATIC_START + ((uintptr_t)pointer - ((uintptr_t)&emu_here & ~1023UL));
}

__forceinline__ void *__cvta_shared_to_generic(uint32_t address)
{
    if (address >> 31)
        return (void *)(((uintptr_t)&emu_here & ~1023UL) + (int32_t)(address - EMU_STATIC_START));
    if (address - EMU_DYNAMIC_START >= emu_here.shared_bytes)
        emu_fail("byte %d of %zu of shared memory", (int)(address - EMU_DYNAMIC_START),
                 emu_here.shared_bytes);
    return emu_here.shared + (address - EMU_DYNAMIC_START);
}

/* ---- Between threads ---- */

/* Offers `mine` to Offer::combine(), which gets those of all lanes. */
template <typename Offer>
__forceinline__ Offer emu_exchange(Offer mine, unsigned mask = ~0U)
{
    if (mask != ~0U)
        emu_fail("only whole warps are emulated, not the mask %x", mask);
    emu_meet([](void *const lanes[]) { Offer::combine((Offer *const *)lanes); }, &mine);
    return mine;
}

/* What a lane that has left would have given is all ones. */
template <typename T>
struct Shared {
    static void combine(Shared *const lanes[])
    {
        for (int i = 0; i < EMU_LANES; i++)
            if (lanes[i])
                all[i] = lanes[i]->x;
            else
                memset(&all[i], 0xff, sizeof(T));
    }

    static inline T all[EMU_LANES];
    T x;
};

/* Valid until the lane next waits. */
template <typename T>
__forceinline__ const T *emu_all_lanes(T x, unsigned mask = ~0U)
{
    emu_exchange(Shared<T>{x}, mask);
    return Shared<T>::all;
}

template <typename T>
__forceinline__ T __shfl_sync(unsigned mask, T x, unsigned lane)
{
    return emu_all_lanes(x, mask)[lane % EMU_LANES];
}

#define EMU_LANE (threadIdx.x % EMU_LANES)
#define __shfl_xor_sync(mask, x, distance) __shfl_sync(mask, x, EMU_LANE ^ (distance))
#define __shfl_up_sync(mask, x, n) __shfl_sync(mask, x, EMU_LANE - (EMU_LANE >= (n) ? (n) : 0))
#define __shfl_down_sync(mask, x, n)                                                               \
    __shfl_sync(mask, x, EMU_LANE + (EMU_LANE + (n) < 32 ? (n) : 0))

template <typename T, char HOW>
struct Reduce {
    static void combine(Reduce *const lanes[])
    {
        T all = {};
        for (int i = 0, n = 0; i < EMU_LANES; i++)
            if (lanes[i])
                all = n++ == 0     ? lanes[i]->x
                      : HOW == '+' ? all + lanes[i]->x
                      : HOW == '<' ? min(all, lanes[i]->x)
                                   : max(all, lanes[i]->x);
        for (int i = 0; i < EMU_LANES; i++)
            if (lanes[i])
                lanes[i]->x = all;
    }

    T x;
};

#define EMU_REDUCE(how, mask, v) emu_exchange(Reduce<decltype(+(v)), how>{v}, mask).x
#define __reduce_add_sync(mask, v) EMU_REDUCE('+', mask, v)
#define __reduce_min_sync(mask, v) EMU_REDUCE('<', mask, v)
#define __reduce_max_sync(mask, v) EMU_REDUCE('>', mask, v)
#define __ballot_sync(mask, is_set) __reduce_add_sync(mask, (unsigned)(bool)(is_set) << EMU_LANE)
#define __any_sync(mask, is_set) (__ballot_sync(mask, is_set) != 0)
#define __syncthreads() emu_barrier(0, 0)

inline void __syncwarp()
{
    emu_meet([](void *const[]) {}, nullptr);
}

inline bool __syncthreads_or(bool is_set)
{
    static bool any;
    any |= is_set;
    __syncthreads();
    is_set = any;
    __syncthreads();
    any = false;
    __syncthreads();
    return is_set;
}
