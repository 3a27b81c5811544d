/* Small kernels that work on whole rows, and the probes of the device. */
#include "norm.cuh"

constexpr int THREADS = 256;

template <bool ADDS>
static __global__ void __launch_bounds__(1024) norm_rows(KERNEL_ARGS(norm_args) a)
{
    DependentLaunch launch(a.header);
    int width = a.out.width, stride = 4 * blockDim.x;
    bool wanted = blockIdx.x < *a.header.count;
    float4 weight = load4(a.norm.weight + min(4 * threadIdx.x, width - 4));
    launch.begin();
    if (!wanted)
        return;
    size_t start = (size_t)blockIdx.x * width;
    float squares = 0;
    for (int column = 4 * threadIdx.x; column < width; column += stride) {
        float4 v = load4(a.in + start + column);
        if (ADDS) {
            v = v + load_branch(a.branch, blockIdx.x, width, column);
            at<float4>(a.sum + start + column) = v;
        }
        squares = add_dot(v, v, squares);
    }
    const float *in = (ADDS ? a.sum : a.in) + start;
    float factor = norm_factor(squares, width, a.norm.eps);
    for (int column = 4 * threadIdx.x; column < width; column += stride) {
        if (column >= stride)
            weight = load4(a.norm.weight + column);
        store4(a.out, blockIdx.x, column, factor * load4(in + column) * weight);
    }
}

static __global__ void rescale_rows(KERNEL_ARGS(rescale_args) a)
{
    __shared__ float warp_largest[THREADS / 32];
    DependentLaunch launch(a.header);
    bool wanted = blockIdx.x < *a.header.count * a.n_used;
    launch.begin();
    if (!wanted)
        return;
    const float *in = a.in + (size_t)blockIdx.x * a.out.width;
    float largest = 0;
    for (int column = 4 * threadIdx.x; column < a.out.width; column += 4 * THREADS)
        largest = fmaxf(largest, largest_size(load4(in + column)));
    largest = lanes_max(largest);
    if (lane_id() == 0)
        warp_largest[warp_id()] = largest;
    __syncthreads();
    largest = lanes_max(warp_largest[lane_id() % (THREADS / 32)]);
    float scale = half_range_scale(largest), inverse = 1 / scale;
    for (int column = 4 * threadIdx.x; column < a.out.width; column += 4 * THREADS)
        store4(a.out, blockIdx.x, column, inverse * load4(in + column));
    if (threadIdx.x == 0)
        a.scales[blockIdx.x] = a.weights ? scale * a.weights[blockIdx.x] : scale;
}

static __global__ void copy_rows(KERNEL_ARGS(copy_args) a)
{
    DependentLaunch launch(a.header);
    int column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    bool wanted = blockIdx.x < *a.header.count && column < a.out.width;
    int from = a.picks && wanted ? a.picks[blockIdx.x] : blockIdx.x;
    launch.begin();
    if (wanted && a.out.width % 4 == 0)
        store4(a.out, blockIdx.x, column, load_branch(a.branch, from, a.out.width, column));
    else if (wanted)
        for (int i = column; i < min(column + 4, a.out.width); i++) {
            float sum = a.branch.y[(size_t)from * a.out.width + i];
            for (int k = 0; k < a.branch.n_used; k++)
                sum += a.branch.choices[((size_t)from * a.branch.n_used + k) * a.out.width + i];
            store1(a.out, blockIdx.x, i, sum);
        }
}

DEVICE float load1(const device_rows &from, size_t row, int column)
{
    size_t index = row * from.width + column_place(from.format, column);
    return from.format == ROWS_F32 ? at<float>(from.data, index)
                                   : __half2float(at<half>(from.data, index));
}

static __global__ void concat_rows(KERNEL_ARGS(concat_args) a)
{
    DependentLaunch launch(a.header);
    int out_column = blockIdx.y * THREADS + threadIdx.x;
    bool wanted = blockIdx.x < *a.header.count && out_column < a.out.width;
    launch.begin();
    if (!wanted)
        return;
    int input = 0, column = out_column;
    for (; column >= a.in[input].width / a.n_runs; input++)
        column -= a.in[input].width / a.n_runs;
    float sum = load1(a.in[input], blockIdx.x, column);
    for (int run = 1; run < a.n_runs; run++)
        sum += load1(a.in[input], blockIdx.x, column + a.in[input].width / a.n_runs * run);
    store1(a.out, blockIdx.x, out_column, sum / a.n_runs);
}

static __global__ void state_load_or_store(KERNEL_ARGS(state_args) a)
{
    DependentLaunch launch(a.header);
    int column = blockIdx.y * THREADS + threadIdx.x;
    bool wanted = blockIdx.x < *a.header.count && column < a.ring.row.width;
    launch.begin();
    if (!wanted)
        return;
    device_row row = a.header.rows[blockIdx.x];
    if (a.out.data) {
        float earlier = row.position == 0 ? 0
                        : row.n_before    ? load1(a.in, blockIdx.x - 1, column)
                                       : at<float>(ring_row(row, a.ring, row.position - 1), column);
        store1(a.out, blockIdx.x, column, earlier);
    } else {
        RingPlaces(row, a.ring).store(column, load1(a.in, blockIdx.x, column));
    }
}

static __global__ void idle(KERNEL_ARGS(launch_header) header)
{
    DependentLaunch launch(header);
    launch.begin();
}

static __global__ void traits(traits_args a)
{
#ifdef HAS_SM90
    a.out->has_overlap = a.out->has_bulk_copies = true;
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

static __global__ void scatter(scatter_args a)
{
    constexpr int IN_FLIGHT = 4;
    auto piece = a.pieces[blockIdx.x];
    for (int first = threadIdx.x; first < piece.n_words; first += IN_FLIGHT * blockDim.x) {
        uint32_t words[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            words[i] = piece.from[min(first + i * (int)blockDim.x, piece.n_words - 1)];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * (int)blockDim.x < piece.n_words)
                piece.to[first + i * blockDim.x] = words[i];
    }
}

kernel_launch scatter_kernel(int n_pieces)
{
    return launch_of(scatter, n_pieces, 1024);
}

kernel_launch norm_kernel(const norm_args *a, int max_rows)
{
    return launch_of(a->sum ? norm_rows<true> : norm_rows<false>, max_rows,
                     a->out.width > 8 * NORM_THREADS ? 1024 : NORM_THREADS);
}

kernel_launch rescale_kernel(const rescale_args *a, int max_rows)
{
    return launch_of(rescale_rows, max_rows * a->n_used, THREADS);
}

kernel_launch concat_kernel(const concat_args *a, int max_rows)
{
    return launch_of(concat_rows, dim3(max_rows, DIV_UP(a->out.width, THREADS)), THREADS);
}

kernel_launch state_kernel(const state_args *a, int max_rows)
{
    return launch_of(state_load_or_store, dim3(max_rows, DIV_UP(a->ring.row.width, THREADS)),
                     THREADS);
}

kernel_launch copy_kernel(const copy_args *a, int max_rows)
{
    return launch_of(copy_rows, dim3(max_rows, DIV_UP(a->out.width, 4 * THREADS)), THREADS);
}

kernel_launch idle_kernel(void)
{
    return launch_of(idle, 1, 1);
}

kernel_launch traits_kernel(void)
{
    return launch_of(traits, 1, 1);
}

kernel_launch stream_kernel(const gpu_traits *gpu)
{
    return launch_of(stream_through, 32 * gpu->n_multiprocessors, THREADS);
}
