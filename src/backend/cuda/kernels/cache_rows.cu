/* Makes the packed rows of the caches, and the indexer's queries, which are rounded alike. Each
 * thread holds four neighbouring values of a row. */
#include "device.cuh"

constexpr int PAIRS = ROTARY_WIDTH / 2;

DEVICE rotation rotation_at(const rope_table &table, int pair, int position)
{
    rotation r;
    sincosf(position * table.frequency[pair], &r.sin, &r.cos);
    return r;
}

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

DEVICE float4 normalise(float4 v, float4 weight, float eps)
{
    return rsqrtf(block_sum(sum_of_squares(v)) / (4 * blockDim.x) + eps) * v * weight;
}

/* The first of this thread's two rotary pairs, or a negative number. */
DEVICE int rotary_pair(int thread, int width)
{
    return 2 * thread - (width - ROTARY_WIDTH) / 2;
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
    int pair = a.plain ? 2 * lane_id() : rotary_pair(lane_id(), INDEX_WIDTH);
    bool rotates = pair >= 0 && pair < PAIRS;
    const rotation *turns = a.rotations + row * PAIRS + (rotates ? pair : 0);
    rotation first = turns[0], second = turns[1];
    int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x), stride = 4 * gridDim.y * blockDim.x;
    auto load = [&](int from) {
        return load4(a.in + row * a.out.width + min(from, a.out.width - 4));
    };
    for (float4 next = load(column); column < a.out.width; column += stride) {
        float4 v = rotates ? rotate4(next, first, second) : next;
        next = load(column + stride);
        store4(a.out, row, column, a.plain ? v : pack_fp4(a.unmixed ? v : hadamard(v), nullptr));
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
