/* Primitives that every kernel uses. */
#pragma once

#include "backend/cuda/kernels.h"
#include "base/clock.h"

/* The kernels are built in three ways: with PTX for NVIDIA's cards, with portable twins of its
 * instructions for AMD's, and for the emulator, which has instructions of its own. */
#ifdef __HIP__
#include "backend/cuda/hip.h"
#else
#include <cuda_fp16.h>
#endif

#ifdef RORQUAL_PORTABLE_KERNELS
constexpr bool PORTABLE = true; /* a block has 64 KiB of shared memory, and copies are not async */
#else
constexpr bool PORTABLE = false;
#ifndef RORQUAL_CUDA_EMULATED
#define HAS_PTX
#endif
#if __CUDA_ARCH__ >= 900
#define HAS_SM90
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WGMMA
#endif
#endif

#ifdef __HIP__
/* rocm.cmake has everything inlined. Forced, it would be before it is simplified, which is slow. */
#define DEVICE __device__ inline
#else
#define DEVICE __device__ __forceinline__
#endif
#define KERNEL_ARGS(type) const __grid_constant__ type

constexpr unsigned ALL_LANES = 0xffffffffU;

DEVICE uint64_t nanoseconds()
{
#if defined(RORQUAL_CUDA_EMULATED)
    return (uint64_t)(1e9 * clock_seconds());
#elif defined(__HIP__)
    return 10 * __builtin_amdgcn_s_sendmsg_rtnl(0x83); /* RDNA 3's counter of 100 MHz */
#else
    uint64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
#endif
}

/* Programmatic dependent launch. A decode step is a chain of short kernels, so each starts before
 * those that it depends on have ended. It may fetch weights then, but begin() waits for their end,
 * and only then lets the next kernels start. At least one block must call it.
 *
 * A short kernel that `yields` lets the next start at once, so that the next long one fetches
 * weights while several short ones run. */
class DependentLaunch
{
  public:
    DEVICE explicit DependentLaunch(const launch_header &header) : header(header)
    {
#ifdef HAS_SM90
        if (header.yields)
            asm volatile("griddepcontrol.launch_dependents;");
#endif
    }

    DEVICE void begin() const
    {
#ifdef HAS_SM90
        asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
        if (header.stamp && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0)
            *header.stamp = nanoseconds();
    }

  private:
    const launch_header &header;
};

template <typename Kernel>
static kernel_launch launch_of(Kernel *kernel, dim3 grid, int n_threads, int shared_bytes = 0)
{
#ifdef RORQUAL_CUDA_EMULATED
    const void *function = emu_kernel_of(kernel);
#else
    const void *function = (const void *)kernel;
#endif
    return {function, {(int)grid.x, (int)grid.y, (int)grid.z}, n_threads, shared_bytes};
}

DEVICE int lane_id()
{
    return threadIdx.x & 31;
}

DEVICE int warp_id()
{
    return threadIdx.x >> 5;
}

/* ---- Arithmetic ---- */

DEVICE float4 operator+(float4 a, float4 b)
{
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

DEVICE float4 operator*(float4 a, float4 b)
{
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

DEVICE float4 operator*(float a, float4 b)
{
    return {a * b.x, a * b.y, a * b.z, a * b.w};
}

DEVICE float dot(float4 a, float4 b)
{
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

/* Spelled out, so that it rounds alike wherever it is inlined. */
DEVICE float add_dot(float4 a, float4 b, float sum)
{
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

DEVICE float sum_of_squares(float4 v)
{
    return dot(v, v);
}

DEVICE float largest_size(float4 v)
{
    return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

/* The power of two that makes the largest of some values 64 to 128, the size of a clamped SwiGLU.
 */
DEVICE float half_range_scale(float largest)
{
    return __uint_as_float(__float_as_uint(fmaxf(largest, 0x1p-100F) / 64) & 0x7f800000U);
}

DEVICE float sigmoid(float x)
{
    return __fdividef(1.0F, 1.0F + __expf(-x));
}

/* Comparisons, because fminf() would hide a NaN. */
DEVICE float swiglu(float gate, float up, float limit)
{
    gate = gate > limit ? limit : gate;
    up = fabsf(up) > limit ? copysignf(limit, up) : up;
    return gate * sigmoid(gate) * up;
}

DEVICE float2 rotate(float2 v, rotation r)
{
    return {v.x * r.cos - v.y * r.sin, v.x * r.sin + v.y * r.cos};
}

DEVICE float2 rotate_back(float2 v, rotation r)
{
    return rotate(v, {r.cos, -r.sin});
}

DEVICE float4 rotate4(float4 v, rotation first, rotation second)
{
    float2 low = rotate({v.x, v.y}, first), high = rotate({v.z, v.w}, second);
    return {low.x, low.y, high.x, high.y};
}

DEVICE half2 as_half2(uint32_t bits)
{
    return *reinterpret_cast<half2 *>(&bits);
}

DEVICE uint32_t as_bits(half2 pair)
{
    return *reinterpret_cast<uint32_t *>(&pair);
}

DEVICE uint32_t to_halves(float2 v)
{
    return as_bits(__float22half2_rn(v));
}

DEVICE float2 to_floats(uint32_t halves)
{
    return __half22float2(as_half2(halves));
}

DEVICE uint32_t word_of(const uint4 &v, int i)
{
    return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

/* ---- Memory ---- */

template <typename T>
DEVICE T &at(const void *address, size_t index = 0)
{
    return const_cast<T *>(static_cast<const T *>(address))[index];
}

DEVICE float4 load4(const float *address)
{
    return at<float4>(address);
}

DEVICE void store_at(const device_rows &to, size_t index, float v)
{
    if (to.format == ROWS_F32)
        at<float>(to.data, index) = v;
    else
        at<half>(to.data, index) = __float2half(v);
}

DEVICE void store1(const device_rows &to, size_t row, int column, float v)
{
    store_at(to, row * to.width + column_place(to.format, column), v);
}

DEVICE void store2(const device_rows &to, size_t row, int column, float2 v)
{
    size_t index = (row * to.width + column_place(to.format, column)) / 2;
    if (to.format == ROWS_F32)
        at<float2>(to.data, index) = v;
    else
        at<uint32_t>(to.data, index) = to_halves(v);
}

DEVICE void store4(const device_rows &to, size_t row, int column, float4 v)
{
    if (to.format == ROWS_F32) {
        at<float4>(to.data, (row * to.width + column) / 4) = v;
    } else {
        store2(to, row, column, {v.x, v.y});
        store2(to, row, column + 2, {v.z, v.w});
    }
}

DEVICE float4 load_branch(const branch_output &b, size_t row, int width, int column)
{
    float4 sum = b.y ? load4(b.y + row * width + column) : float4{};
    const float *choices = b.choices + row * b.n_used * width + column;
    for (int first = 0; first < b.n_used; first += 6) { /* six loads in flight */
        float4 terms[6];
#pragma unroll
        for (int k = 0; k < 6; k++)
            terms[k] = first + k < b.n_used ? load4(choices + (first + k) * width) : float4{};
#pragma unroll
        for (int k = 0; k < 6; k++)
            sum = sum + terms[k];
    }
    return sum;
}

DEVICE uint8_t *ring_row(const device_row &row, const state_info &ring, int position)
{
    return row.rings + ring.offset + (unsigned)position % ring.capacity * ring.row.size_bytes;
}

/* Where the row's own entry goes: into its sequence's ring, and into a checkpoint's. Either may be
 * NULL.
 */
struct RingPlaces {
    DEVICE RingPlaces(const device_row &row, const state_info &ring)
    {
        uint8_t *own = ring_row(row, ring, row.position);
        bool is_checkpointed =
            row.checkpoint_distance && row.position % PAGE_TOKENS + ring.history >= PAGE_TOKENS;
        kept = row.n_after < ring.capacity ? own : nullptr;
        checkpointed =
            is_checkpointed ? own + (int64_t)row.checkpoint_distance * ROW_ALIGNMENT : nullptr;
    }

    template <typename T>
    DEVICE void store(size_t index, T value) const
    {
        if (kept)
            at<T>(kept, index) = value;
        if (checkpointed)
            at<T>(checkpointed, index) = value;
    }

    uint8_t *kept, *checkpointed;
};

/* Ratios divide PAGE_TOKENS, so they are powers of two. */
DEVICE int visible_rows(const state_info &cache, int position)
{
    return cache.ratio ? (position + 1) >> (__ffs(cache.ratio) - 1) : 0;
}

DEVICE uint8_t *paged_row(const device_row &row, const state_info &cache, int index)
{
    unsigned position = index * cache.ratio;
    int in_page = position % PAGE_TOKENS >> (__ffs(cache.ratio) - 1);
    return row.pages[position / PAGE_TOKENS] + cache.offset + in_page * cache.row.size_bytes;
}

/* Prefill unpacks the caches of the step's sequences one after another. In the window, each has its
 * history and then its own rows; `index` is the row's in the step. */
DEVICE int unpacked_window_row(const device_row &row, const state_info &window, int index)
{
    return index + window.history * (row.n_sequences_before + 1);
}

DEVICE int first_unpacked_row(const device_row &row, const state_info &cache)
{
    return visible_rows(cache, row.n_tokens_before - 1);
}

/* ---- Instructions ---- */

#include "instructions.cuh"

#if defined(HAS_PTX)
#include "warp_ptx.cuh"
#elif defined(RORQUAL_PORTABLE_KERNELS)
#include "warp_portable.cuh"
#else
#include <warp_emulated.cuh>
#endif

/* ---- Reductions, each in a fixed order ---- */

template <int LANES = 32>
DEVICE float lanes_sum(float x)
{
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

template <int LANES = 32, typename T>
DEVICE T lanes_max(T x)
{
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
        x = max(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

/* Lane 4g + t returns the sum of x[t] over those four lanes. */
DEVICE float quad_sums(const float x[4])
{
    bool odd = lane_id() & 1, upper = lane_id() & 2;
    float low = (odd ? x[1] : x[0]) + __shfl_xor_sync(ALL_LANES, odd ? x[0] : x[1], 1);
    float high = (odd ? x[3] : x[2]) + __shfl_xor_sync(ALL_LANES, odd ? x[2] : x[3], 1);
    return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, 2);
}

/* Once in a kernel. */
DEVICE float block_sum(float x)
{
    __shared__ float sums[32];
    x = lanes_sum(x);
    if (lane_id() == 0)
        sums[warp_id()] = x;
    __syncthreads();
    return lanes_sum(lane_id() < blockDim.x / 32 ? sums[lane_id()] : 0.0F);
}

/* The sum over the threads before this one. A barrier must come between two calls. */
DEVICE int block_prefix(int x)
{
    __shared__ int sums[32];
    int through = x;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        int below = __shfl_up_sync(ALL_LANES, through, distance);
        through += lane_id() >= distance ? below : 0;
    }
    if (lane_id() == 31)
        sums[warp_id()] = through;
    __syncthreads();
    return through - x + __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? sums[lane_id()] : 0);
}

/* Unsigned, in the order of the floats, with -0 equal to 0. */
DEVICE uint32_t sort_key(float x)
{
    uint32_t bits = __float_as_uint(x + 0.0F);
    return bits ^ (bits >> 31 ? 0xffffffffU : 0x80000000U);
}
