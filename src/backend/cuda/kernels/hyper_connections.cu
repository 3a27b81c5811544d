/* Hyper-connections. One kernel updates the streams and, while they are in registers, multiplies
 * them by the next `fn`. From those sums a second mixes the streams, and a third runs Sinkhorn. */
#include "device.cuh"

constexpr int UPDATE_WARPS = 8;
constexpr int UPDATE_ROWS = 8;
constexpr int STAGED_ROW_FLOATS = HC_STREAMS * HC_CHUNK_COLUMNS + 16; /* against bank conflicts */
constexpr int FN_ROWS = HC_STREAMS + HC_MIX_WIDTH;

/* The dot products of the streams give the norm of any mix of them, so mixing needs no second pass.
 * These are the two streams of each: first the squares. */
constexpr int DOTS = 10;
static_assert(FN_ROWS + DOTS <= HC_SUM_WIDTH);

DEVICE int left_stream(int i)
{
    return "0123000112"[i] - '0';
}

DEVICE int right_stream(int i)
{
    return "0123123233"[i] - '0';
}

DEVICE void update_streams(const hc_update_args &a, size_t row, int column, float4 x[HC_STREAMS])
{
    size_t index = row * HC_STREAMS * a.width + column;
#pragma unroll
    for (int i = 0; i < HC_STREAMS; i++)
        x[i] = load4(a.streams + index + i * a.width);
    if (!a.mix)
        return;
    const float *mix = a.mix + row * HC_MIX_WIDTH;
    float4 factors[1 + HC_STREAMS];
#pragma unroll
    for (int i = 0; i <= HC_STREAMS; i++)
        factors[i] = load4(mix + 4 * i);
    float4 y = load_branch(a.branch, row, a.width, column);
    float4 next[] = {factors[0].x * y, factors[0].y * y, factors[0].z * y, factors[0].w * y};
#pragma unroll
    for (int i = 0; i < HC_STREAMS; i++) {
        next[0] = next[0] + factors[1 + i].x * x[i];
        next[1] = next[1] + factors[1 + i].y * x[i];
        next[2] = next[2] + factors[1 + i].z * x[i];
        next[3] = next[3] + factors[1 + i].w * x[i];
    }
#pragma unroll
    for (int j = 0; j < HC_STREAMS; j++)
        at<float4>(a.updated + index + j * a.width) = x[j] = next[j];
}

/* A block keeps a chunk of fn's columns in registers, and takes up to 8 rows at a time. A warp
 * updates one row, so that its accesses coalesce; in the product, lane 4g + t takes row g. */
static __global__ void __launch_bounds__(32 * UPDATE_WARPS, 2)
    hc_update(KERNEL_ARGS(hc_update_args) a)
{
    __shared__ __align__(8) float warp_sums[UPDATE_WARPS][UPDATE_ROWS][HC_SUM_WIDTH];
    DependentLaunch launch(a.header);
    float *staged = &at<float>(dynamic_shared());
    int g = lane_id() / 4, t = lane_id() % 4;
    int count = *a.header.count, stride = gridDim.y * a.block_rows;
    int column = blockIdx.x * HC_CHUNK_COLUMNS + 16 * warp_id() + 4 * t;
    uint2 weights[HC_STREAMS][FN_ROWS / 8];
    if (a.fn) {
#pragma unroll
        for (int i = 0; i < HC_STREAMS * FN_ROWS / 8; i++) {
            int fn_row = min(i / HC_STREAMS * 8 + g, a.n_fn_rows - 1);
            weights[i % HC_STREAMS][i / HC_STREAMS] =
                at<uint2>(a.fn + (fn_row * HC_STREAMS + i % HC_STREAMS) * a.width + column);
        }
    }
    launch.begin();

#pragma unroll 1
    for (int first_row = blockIdx.y * a.block_rows; first_row < count; first_row += stride) {
        int n_rows = min(count - first_row, a.block_rows);
        float4 x[HC_STREAMS] = {};
        if (warp_id() < n_rows)
            update_streams(a, first_row + warp_id(), blockIdx.x * HC_CHUNK_COLUMNS + 4 * lane_id(),
                           x);
        if (!a.fn)
            continue;
#pragma unroll
        for (int i = 0; i < HC_STREAMS && warp_id() < n_rows; i++)
            at<float4>(staged + warp_id() * STAGED_ROW_FLOATS + i * HC_CHUNK_COLUMNS, lane_id()) =
                x[i];
        __syncthreads();
#pragma unroll
        for (int i = 0; i < HC_STREAMS; i++)
            x[i] =
                at<float4>(staged + min(g, n_rows - 1) * STAGED_ROW_FLOATS + i * HC_CHUNK_COLUMNS,
                           4 * warp_id() + t);
        /* TF32 and not half floats, because the streams are not normalised and may be large. */
        float sums[FN_ROWS / 8][4] = {};
#pragma unroll
        for (int i = 0; i < HC_STREAMS; i++)
#pragma unroll
            for (int n = 0; n < FN_ROWS / 8; n++) {
                mma_tf32(sums[n], {x[i].x, x[i].y}, to_floats(weights[i][n].x));
                mma_tf32(sums[n], {x[i].z, x[i].w}, to_floats(weights[i][n].y));
            }
#pragma unroll
        for (int n = 0; n < FN_ROWS / 8; n++)
            at<float2>(warp_sums[warp_id()][g], 4 * n + t) = {sums[n][0], sums[n][1]};
#pragma unroll
        for (int i = 0; i < DOTS; i++) {
            float sum = lanes_sum<4>(dot(x[left_stream(i)], x[right_stream(i)]));
            if (t == 0)
                warp_sums[warp_id()][g][FN_ROWS + i] = sum;
        }
        __syncthreads();
        for (int i = threadIdx.x; i < n_rows * (FN_ROWS + DOTS); i += 32 * UPDATE_WARPS) {
            int row = i / (FN_ROWS + DOTS), index = i % (FN_ROWS + DOTS);
            float sum = 0;
#pragma unroll
            for (int warp = 0; warp < UPDATE_WARPS; warp++)
                sum += warp_sums[warp][row][index];
            a.sums[((size_t)(first_row + row) * gridDim.x + blockIdx.x) * HC_SUM_WIDTH + index] =
                sum;
        }
    }
}

constexpr int MIX_THREADS = 128;
constexpr int SINKHORN_ROWS = 4; /* in a block: a warp for each of its schedulers */

/* The rounds are one long dependent chain, which is shortest with all 16 values in each lane. */
static __global__ void sinkhorn(KERNEL_ARGS(hc_mix_args) a)
{
    DependentLaunch launch(a.header);
    int row = blockIdx.x * SINKHORN_ROWS + warp_id();
    int index = min(lane_id(), FN_ROWS - 1);
    float scale = a.scale[index < 2 * HC_STREAMS ? 1 : 2], base = a.base[index];
    bool wanted = row < *a.header.count;
    launch.begin();
    if (!wanted)
        return;
    const float *sums = a.sums + (size_t)row * a.n_chunks * HC_SUM_WIDTH + lane_id();
    float sum = 0;
    for (int first = 0; first < a.n_chunks; first += 32) {
        float terms[32];
#pragma unroll
        for (int i = 0; i < 32; i++)
            terms[i] = first + i < a.n_chunks ? sums[(first + i) * HC_SUM_WIDTH] : 0;
#pragma unroll
        for (int i = 0; i < 32; i++)
            sum += terms[i];
    }
    float squares = __shfl_sync(ALL_LANES, lanes_sum<HC_STREAMS>(sum), FN_ROWS);
    float m = sum * rsqrtf(squares / (HC_STREAMS * a.out.width) + a.norm.eps) * scale + base;
    float *mix = a.mix + (size_t)row * HC_MIX_WIDTH;
    if (lane_id() / HC_STREAMS == 1)
        mix[lane_id() - HC_STREAMS] = 2 * sigmoid(m);

    float power = __expf(m - lanes_max<HC_STREAMS>(m));
    float start = power * reciprocal(lanes_sum<HC_STREAMS>(power)) + a.hc_eps;
    float c[HC_STREAMS][HC_STREAMS];
#pragma unroll
    for (int i = 0; i < HC_STREAMS * HC_STREAMS; i++)
        c[i / 4][i % 4] = __shfl_sync(ALL_LANES, start, 2 * HC_STREAMS + i);
    /* The matrix is row_factors[i] c[i][j] column_factors[j]. */
    float row_factors[] = {1, 1, 1, 1}, column_factors[] = {1, 1, 1, 1};
    for (int round = 1;; round++) {
#pragma unroll
        for (int j = 0; j < HC_STREAMS; j++) {
            float total = c[0][j] * row_factors[0] + c[1][j] * row_factors[1] +
                          c[2][j] * row_factors[2] + c[3][j] * row_factors[3];
            column_factors[j] *= reciprocal(column_factors[j] * total + a.hc_eps);
        }
        if (round >= a.n_rounds)
            break;
#pragma unroll
        for (int i = 0; i < HC_STREAMS; i++) {
            float total = c[i][0] * column_factors[0] + c[i][1] * column_factors[1] +
                          c[i][2] * column_factors[2] + c[i][3] * column_factors[3];
            row_factors[i] *= reciprocal(row_factors[i] * total + a.hc_eps);
        }
    }
    if (lane_id() == 0) {
#pragma unroll
        for (int i = 0; i < HC_STREAMS; i++)
            at<float4>(mix, 1 + i) = row_factors[i] * float4{c[i][0], c[i][1], c[i][2], c[i][3]} *
                                     at<float4>(column_factors);
    }
}

/* What each stream is multiplied by, the norm's factor included. Every warp finds it for itself,
 * which saves a barrier. */
DEVICE float4 stream_weights(const hc_mix_args &a, int row, float scale, float4 base)
{
    float4 parts[4] = {};
    for (int chunk = lane_id(); chunk < a.n_chunks; chunk += 32) {
        const float *sums = a.sums + ((size_t)row * a.n_chunks + chunk) * HC_SUM_WIDTH;
#pragma unroll
        for (int i = 0; i < 4; i++)
            parts[i] = parts[i] + load4(sums + (i ? FN_ROWS + 4 * (i - 1) : 0));
    }
    float dots[] = {parts[1].x, parts[1].y, parts[1].z, parts[1].w, parts[2].x,
                    parts[2].y, parts[2].z, parts[2].w, parts[3].x, parts[3].y};
    float squares = lanes_sum(dots[0] + dots[1] + dots[2] + dots[3]);
    float4 m = {lanes_sum(parts[0].x), lanes_sum(parts[0].y), lanes_sum(parts[0].z),
                lanes_sum(parts[0].w)};
    m = scale * rsqrtf(squares / (HC_STREAMS * a.out.width) + a.norm.eps) * m + base;
    float pre[] = {sigmoid(m.x) + a.hc_eps, sigmoid(m.y) + a.hc_eps, sigmoid(m.z) + a.hc_eps,
                   sigmoid(m.w) + a.hc_eps};
    if (a.next_pre && (threadIdx.x | blockIdx.y) == 0)
        at<float4>(a.next_pre, row) = {pre[0], pre[1], pre[2], pre[3]};
#pragma unroll
    for (int i = 0; i < HC_STREAMS && a.shifted; i++)
        pre[i] = a.earlier_pre ? a.earlier_pre[HC_STREAMS * row + i] : i == 0;
    float mixed_squares = 0;
#pragma unroll
    for (int i = 0; i < DOTS; i++)
        mixed_squares +=
            (i < HC_STREAMS ? 1 : 2) * pre[left_stream(i)] * pre[right_stream(i)] * dots[i];
    float factor = rsqrtf(fabsf(lanes_sum(mixed_squares)) / a.out.width + a.norm.eps);
    return (a.norm.weight ? factor : 1) * float4{pre[0], pre[1], pre[2], pre[3]};
}

template <int SWEEPS>
static __global__ void __launch_bounds__(MIX_THREADS) hc_mix(KERNEL_ARGS(hc_mix_args) a)
{
    DependentLaunch launch(a.header);
    size_t row = blockIdx.x;
    int width = a.out.width;
    int columns[SWEEPS];
    float4 norm_weights[SWEEPS];
#pragma unroll
    for (int i = 0; i < SWEEPS; i++) {
        columns[i] = 4 * (threadIdx.x + (blockIdx.y * SWEEPS + i) * MIX_THREADS);
        norm_weights[i] =
            a.norm.weight ? load4(a.norm.weight + min(columns[i], width - 4)) : float4{1, 1, 1, 1};
    }
    float scale = a.scale[0];
    float4 base = load4(a.base);
    bool wanted = row < *a.header.count;
    launch.begin();
    if (!wanted)
        return;

    float4 x[SWEEPS][HC_STREAMS];
#pragma unroll
    for (int i = 0; i < SWEEPS * HC_STREAMS; i++)
        x[i / 4][i % 4] =
            load4(a.streams + (row * 4 + i % 4) * width + min(columns[i / 4], width - 4));
    float4 w = stream_weights(a, row, scale, base);
#pragma unroll
    for (int i = 0; i < SWEEPS; i++)
        if (columns[i] < width)
            store4(a.out, row, columns[i],
                   (w.x * x[i][0] + w.y * x[i][1] + w.z * x[i][2] + w.w * x[i][3]) *
                       norm_weights[i]);
}

kernel_launch hc_update_kernel(hc_update_args *a, int max_rows, const gpu_traits *gpu)
{
    int n_chunks = a->width / HC_CHUNK_COLUMNS;
    int n_down = MAX_OF(2 * gpu->n_multiprocessors / n_chunks, 1);
    a->block_rows = max_rows > 2 * DECODE_ROWS ? UPDATE_ROWS : UPDATE_ROWS / 2;
    return launch_of(hc_update, dim3(n_chunks, MIN_OF(DIV_UP(max_rows, a->block_rows), n_down)),
                     32 * UPDATE_WARPS,
                     MIN_OF(max_rows, a->block_rows) * STAGED_ROW_FLOATS * sizeof(float));
}

kernel_launch hc_mix_kernel(const hc_mix_args *a, int max_rows)
{
    int sweeps = max_rows > DECODE_ROWS ? 2 : 1;
    dim3 grid(max_rows, DIV_UP(a->out.width, 4 * MIX_THREADS * sweeps));
    return launch_of(sweeps == 2 ? hc_mix<2> : hc_mix<1>, grid, MIX_THREADS);
}

kernel_launch sinkhorn_kernel(int max_rows)
{
    return launch_of(sinkhorn, DIV_UP(max_rows, SINKHORN_ROWS), 32 * SINKHORN_ROWS);
}
