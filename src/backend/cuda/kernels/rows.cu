/* Small kernels that work on whole rows, and the probes of the device. */
#include "device.cuh"

constexpr int THREADS = 256;

static __global__ void norm_rows(KERNEL_ARGS(norm_args) a)
{
    Turn turn(a.header);
    int width = a.out.width;
    bool wanted = blockIdx.x < *a.header.count;
    float4 weight = load4(a.norm.weight + min(4 * threadIdx.x, width - 4));
    turn.begin();
    if (!wanted)
        return;
    const float *in = a.in + (size_t)blockIdx.x * width;
    float squares = 0;
    for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS)
        squares += sum_of_squares(load4(in + column));
    float factor = rsqrtf(block_sum(squares) / width + a.norm.eps);
    for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS) {
        if (column >= 4 * THREADS)
            weight = load4(a.norm.weight + column);
        store4(a.out, blockIdx.x, column, factor * load4(in + column) * weight);
    }
}

static __global__ void copy_rows(KERNEL_ARGS(copy_args) a)
{
    Turn turn(a.header);
    int column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    bool wanted = blockIdx.x < *a.header.count && column < a.out.width;
    int from = a.picks && wanted ? a.picks[blockIdx.x] : blockIdx.x;
    turn.begin();
    if (wanted && a.out.width % 4 == 0)
        store4(a.out, blockIdx.x, column, load_branch(a.branch, from, a.out.width, column));
    else if (wanted) /* experts never have such a width */
        for (int i = column; i < min(column + 4, a.out.width); i++)
            store1(a.out, blockIdx.x, i, a.branch.y[(size_t)from * a.out.width + i]);
}

constexpr int ARGMAX_THREADS = 1024;
constexpr int IN_FLIGHT = 32;

static __global__ void __launch_bounds__(ARGMAX_THREADS) argmax(KERNEL_ARGS(argmax_args) a)
{
    __shared__ unsigned long long warp_best[32];
    Turn turn(a.header);
    bool wanted = blockIdx.x < *a.header.count;
    turn.begin();
    if (!wanted)
        return;
    const float *in = a.in + (size_t)blockIdx.x * a.width;
    float largest = -INFINITY, zero_if_finite = 0;
    int index = 0;
    for (int first = threadIdx.x; first < a.width; first += IN_FLIGHT * ARGMAX_THREADS) {
        float values[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            values[i] = in[min(first + i * ARGMAX_THREADS, a.width - 1)];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            zero_if_finite += 0 * values[i];
            index = values[i] > largest ? min(first + i * ARGMAX_THREADS, a.width - 1) : index;
            largest = fmaxf(values[i], largest);
        }
    }
    auto best = lanes_max((unsigned long long)sort_key(largest) << 32 | ~(unsigned)index);
    if (lane_id() == 0)
        warp_best[warp_id()] = best;
    bool broken = __syncthreads_or(zero_if_finite != 0);
    best = lanes_max(warp_best[lane_id()]);
    if (threadIdx.x == 0)
        a.out[blockIdx.x] = broken ? -1 : (int)~(unsigned)best;
}

static __global__ void traits(traits_args a)
{
#ifdef HAS_SM90
    a.out->has_overlap = true;
#endif
#ifdef HAS_WGMMA
    a.out->has_wgmma = true;
#endif
}

static __global__ void stream_through(stream_args a)
{
    uint32_t bits = 0;
    size_t stride = (size_t)gridDim.x * THREADS;
#pragma unroll 8
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < a.size_bytes / 16; i += stride) {
        uint4 v = __ldg(static_cast<const uint4 *>(a.data) + i);
        bits ^= v.x ^ v.y ^ v.z ^ v.w;
    }
    if (bits == 0x12345678) /* so that the loads stay */
        *a.sink = bits;
}

kernel_launch norm_kernel(int max_rows)
{
    return launch_of(norm_rows, max_rows, THREADS);
}

kernel_launch copy_kernel(const copy_args *a, int max_rows)
{
    return launch_of(copy_rows, dim3(max_rows, DIV_UP(a->out.width, 4 * THREADS)), THREADS);
}

kernel_launch argmax_kernel(int max_rows)
{
    return launch_of(argmax, max_rows, ARGMAX_THREADS);
}

kernel_launch traits_kernel(void)
{
    return launch_of(traits, 1, 1);
}

kernel_launch stream_kernel(const gpu_traits *gpu)
{
    return launch_of(stream_through, 32 * gpu->n_multiprocessors, THREADS);
}
