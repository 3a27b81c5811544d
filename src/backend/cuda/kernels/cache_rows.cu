/* Makes the packed rows of the caches, and the indexer's queries, which are rounded alike. Each
 * thread holds four neighbouring values of a row. */
#include "row_formats.cuh"

DEVICE rotation rotation_at(const rope_table &table, int pair, int position)
{
    rotation r;
    sincosf(position * table.frequency[pair], &r.sin, &r.cos);
    return r;
}

DEVICE float4 normalise(float4 v, float4 weight, float eps)
{
    return rsqrtf(block_sum(sum_of_squares(v)) / (4 * blockDim.x) + eps) * v * weight;
}

static __global__ void rotations(KERNEL_ARGS(rotations_args) a)
{
    DependentLaunch launch(a.header);
    launch.begin();
    int row = blockIdx.x;
    if (row < *a.header.count && warp_id() < a.n_tables)
        a.out[(warp_id() * a.table_rows + row) * PAIRS + lane_id()] =
            rotation_at(a.tables[warp_id()], lane_id(), a.header.rows[row].position);
}

static __global__ void kv_store(KERNEL_ARGS(kv_store_args) a)
{
    DependentLaunch launch(a.header);
    int index = blockIdx.x;
    bool wanted = index < *a.header.count;
    device_row row = a.header.rows[index];
    float4 weight = load4(a.norm.weight + 4 * threadIdx.x);
    /* Decode's attention reads the window next, and would wait for DRAM. */
    for (int offset = PREFETCH_BYTES * threadIdx.x;
         wanted && !a.unpacked && row.n_before == 0 &&
         offset < a.window.capacity * a.window.row.size_bytes;
         offset += PREFETCH_BYTES * blockDim.x)
        prefetch_to_l2(ring_row(row, a.window, 0) + offset);
    launch.begin();
    if (!wanted)
        return;
    int pair = rotary_pair(threadIdx.x, HEAD_WIDTH);
    const rotation *turns = a.rotations + index * PAIRS + max(pair, 0);
    rotation first = turns[0], second = turns[1];
    float4 v = normalise(load4(a.in + index * HEAD_WIDTH + 4 * threadIdx.x), weight, a.norm.eps);
    if (pair >= 0)
        v = rotate4(v, first, second);
    RingPlaces places(row, a.window);
    auto pack = [&](uint8_t *to) {
        return a.window.row.format == ROW_MXFP8 ? pack_mxfp8(v, to) : pack_fp8(v, to);
    };
    if (places.checkpointed)
        pack(places.checkpointed);
    v = pack(places.kept);
    if (a.unpacked)
        at<uint2>(a.unpacked + unpacked_window_row(row, a.window, index) * HEAD_WIDTH,
                  threadIdx.x) = {to_halves({v.x, v.y}), to_halves({v.z, v.w})};
}

static __global__ void row_store(KERNEL_ARGS(row_store_args) a)
{
    DependentLaunch launch(a.header);
    int index = blockIdx.x, column = 4 * threadIdx.x, width = a.rows.row.width;
    bool wanted = index < *a.header.count, is_normed = column < a.n_normed;
    device_row row = a.header.rows[index];
    launch.begin();
    if (!wanted || (row.position + 1) & (a.rows.ratio - 1))
        return;
    float4 v = load4(a.in + (size_t)index * width + min(column, width - 4));
    if (a.bias) {
        float mean = block_sum(is_normed ? v.x + v.y + v.z + v.w : 0) / a.n_normed;
        v = v + (is_normed ? -mean : 0) * float4{1, 1, 1, 1};
        __syncthreads();
    }
    float factor = rsqrtf(block_sum(is_normed ? sum_of_squares(v) : 0) / a.n_normed + a.norm.eps);
    if (is_normed)
        v = factor * v * load4(a.norm.weight + column) +
            (a.bias ? load4(a.bias + column) : float4{});
    int pair = (column - a.first_rotary) / 2;
    int start = row.position + 1 - a.rows.ratio;
    if (pair >= 0 && pair < PAIRS && a.rows.ratio > 1)
        v = rotate4(v, rotation_at(*a.rope, pair, start), rotation_at(*a.rope, pair + 1, start));
    else if (pair >= 0 && pair < PAIRS)
        v = rotate4(v, a.rotations[index * PAIRS + pair], a.rotations[index * PAIRS + pair + 1]);
    __syncwarp();
    uint8_t *packed = paged_row(row, a.rows, visible_rows(a.rows, row.position) - 1);
    if (a.rows.row.format == ROW_NVFP4)
        pack_nvfp4(v, packed, width);
    else if (a.rows.row.format == ROW_FP4)
        pack_fp4(v, packed);
    else if (column < width)
        at<uint2>(packed, threadIdx.x) = {to_halves({v.x, v.y}), to_halves({v.z, v.w})};
}

struct PoolEntry {
    float4 value, score;
};

/* The entry `distance` positions before a row's own: from this step, or from the ring. */
DEVICE PoolEntry pool_entry(const compress_args &a, const device_row &row, int distance, int column)
{
    int width = a.pending.row.width / 2;
    int position = row.position - distance;
    size_t index = (size_t)(blockIdx.x - distance) * width + column;
    bool is_stored = distance > row.n_before; /* without a branch, so that loads overlap */
    const float *stored = &at<float>(ring_row(row, a.pending, position), column);
    assume_global(stored);
    float4 ape = load4(a.ape + (position & (a.rows.ratio - 1)) * width + column);
    return {load4(is_stored ? stored : a.values + index),
            load4(is_stored ? stored + width : a.scores + index) + (is_stored ? float4{} : ape)};
}

/* One channel's online softmax. */
struct Pool {
    float peak = -INFINITY, total = 0, sum = 0;

    DEVICE void add(float value, float score)
    {
        float next_peak = fmaxf(peak, score);
        float kept = __expf(peak - next_peak), weight = __expf(score - next_peak);
        peak = next_peak;
        total = total * kept + weight;
        sum = sum * kept + weight * value;
    }
};

DEVICE float4 pool_group(const compress_args &a, const device_row &row)
{
    constexpr int IN_FLIGHT = 8;
    int ratio = a.rows.ratio;
    int n_entries = min(a.overlap ? 2 * ratio : ratio, row.position + 1);
    Pool x, y, z, w;
    for (int first = 0; first < n_entries; first += IN_FLIGHT) {
        PoolEntry entries[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            int distance = min(first + i, n_entries - 1);
            int half = a.overlap && distance < ratio;
            entries[i] = pool_entry(a, row, distance, half * a.rows.row.width + 4 * threadIdx.x);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i < n_entries) {
                x.add(entries[i].value.x, entries[i].score.x);
                y.add(entries[i].value.y, entries[i].score.y);
                z.add(entries[i].value.z, entries[i].score.z);
                w.add(entries[i].value.w, entries[i].score.w);
            }
    }
    return {x.sum / x.total, y.sum / y.total, z.sum / z.total, w.sum / w.total};
}

static __global__ void compress(KERNEL_ARGS(compress_args) a)
{
    DependentLaunch launch(a.header);
    bool wanted = blockIdx.x < *a.header.count;
    device_row row = a.header.rows[blockIdx.x];
    float4 weight = load4(a.norm.weight + 4 * threadIdx.x);
    launch.begin();
    if (!wanted)
        return;
    if (a.keeps && blockIdx.y == gridDim.y - 1) {
        RingPlaces places(row, a.pending);
        if (!places.kept && !places.checkpointed)
            return;
        int width = a.pending.row.width / 2;
        for (int column = 4 * threadIdx.x; column < width; column += 4 * blockDim.x) {
            PoolEntry entry = pool_entry(a, row, 0, column);
            places.store(column / 4, entry.value);
            places.store((width + column) / 4, entry.score);
        }
        return;
    }
    if ((row.position + 1) & (a.rows.ratio - 1))
        return;
    uint8_t *packed = paged_row(row, a.rows, visible_rows(a.rows, row.position) - 1);
    float4 v = normalise(pool_group(a, row), weight, a.norm.eps);
    int pair = rotary_pair(threadIdx.x, a.rows.row.width);
    int start = row.position + 1 - a.rows.ratio;
    if (pair >= 0)
        v = rotate4(v, rotation_at(*a.rope, pair, start), rotation_at(*a.rope, pair + 1, start));
    __syncwarp();
    if (a.rows.row.format == ROW_FP4)
        pack_fp4(hadamard(v), packed);
    else
        pack_fp8(v, packed);
}

/* A warp for each head. */
static __global__ void index_query(KERNEL_ARGS(index_query_args) a)
{
    DependentLaunch launch(a.header);
    size_t row = blockIdx.x;
    bool wanted = row < *a.header.count;
    launch.begin();
    if (!wanted)
        return;
    IndexQuery query(a.source, row);
    int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x), stride = 4 * gridDim.y * blockDim.x;
    auto load = [&](int from) {
        return load4(a.source.heads + row * a.out.width + min(from, a.out.width - 4));
    };
    for (float4 next = load(column); column < a.out.width; column += stride) {
        float4 v = next;
        next = load(column + stride);
        store4(a.out, row, column, query.of(v));
    }
}

kernel_launch rotations_kernel(int max_rows)
{
    return launch_of(rotations, max_rows, PLAN_MAX_ROPES * PAIRS);
}

kernel_launch kv_store_kernel(int max_rows)
{
    return launch_of(kv_store, max_rows, HEAD_WIDTH / 4);
}

kernel_launch row_store_kernel(const row_store_args *a, int max_rows)
{
    return launch_of(row_store, max_rows, 32 * DIV_UP(a->rows.row.width, 128));
}

kernel_launch compress_kernel(const compress_args *a, int max_rows)
{
    return launch_of(compress, dim3(max_rows, a->pools + a->keeps), a->rows.row.width / 4);
}

kernel_launch index_query_kernel(const index_query_args *a, int max_rows)
{
    int n_parts = max_rows > 256 ? 1 : DIV_UP(a->out.width, 4 * 256);
    return launch_of(index_query, dim3(max_rows, n_parts), 256);
}
