/* Flash attention over a row's own list of cache rows: its window, then its compressed rows.
 *
 * All heads read the same rows, so the heads are the M of the tensor cores. A warp takes 16 heads
 * and a slice of the width; the warps of one group of heads add their scores up through shared
 * memory. In prefill a block takes 64 heads and the whole list. In decode it takes 16 heads and a
 * split of the list, which depends on that list alone, and a second kernel merges the splits. */
#include "tiles.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = 32 * WARPS;
constexpr int TILE_ROWS = 32;
constexpr int ROW_STRIDE = HEAD_WIDTH * sizeof(half) + 16; /* padded against bank conflicts */
constexpr int TILE_BYTES = TILE_ROWS * ROW_STRIDE;
constexpr int N_CODES = HEAD_WIDTH - ROTARY_WIDTH;
constexpr float LOG2_E = 1.4426950408889634F;

struct RowList {
    DEVICE RowList(const attend_args &a, int index) : row(a.header.rows[index])
    {
        n_window = min(row.position, a.window.history) + 1;
        int n_visible = visible_rows(a.compressed, row.position);
        length = n_window + (a.selection ? min(n_visible, a.top_k) : n_visible);
        selection = a.selection ? a.selection + (size_t)index * a.top_k : nullptr;
    }

    /* A compressed row's index, or -1 minus a window row's age. Past the end, the last again. */
    DEVICE int entry(int i) const
    {
        i = min(i, length - 1) - n_window;
        return i >= 0 && selection ? selection[i] : i;
    }

    DEVICE int n_tiles() const
    {
        return DIV_UP(length, TILE_ROWS);
    }

    DEVICE int split_tiles() const
    {
        return DIV_UP(n_tiles(), ATTENTION_SPLITS);
    }

    device_row row;
    const int32_t *selection;
    int n_window, length;
};

/* Sixteen values of a packed row: piece 0 to 31. */
struct PackedPiece {
    DEVICE void load(const uint8_t *row, int piece)
    {
        is_rotary = 16 * piece >= N_CODES;
        first = at<uint4>(row + (is_rotary ? 32 * piece - N_CODES : 16 * piece));
        second = at<uint4>(row + (is_rotary ? 32 * piece - N_CODES + 16 : HEAD_WIDTH + ROTARY_WIDTH));
        block = 16 * piece / FP8_BLOCK;
    }

    /* Moved into a half float, an E4M3 code is 2^8 too small. */
    DEVICE void unpack(uint4 *to) const
    {
        uint32_t pairs[8];
        half2 scale = power_of_two(__byte_perm(second.x, second.y, block) & 255, 8);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint32_t high = __byte_perm(word_of(first, i / 2), 0, i % 2 ? 0x3424 : 0x1404);
            pairs[i] = as_bits(as_half2(and_or(high >> 1, 0x3f803f80, high & 0x80008000)) * scale);
        }
        to[0] = is_rotary ? first : uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
        to[1] = is_rotary ? second : uint4{pairs[4], pairs[5], pairs[6], pairs[7]};
    }

    uint4 first, second; /* codes and the row's scales, or rotary values */
    int block;
    bool is_rotary;
};

/* One warp's part of the attention of 16 heads. Lane 4g + t has heads g and g + 8, as halves 0
 * and 1, and of every 8 columns those from 2t on. */
template <int GROUPS>
class HeadSlice
{
  public:
    static constexpr int SLICES = WARPS / GROUPS;
    static constexpr int WIDTH = HEAD_WIDTH / SLICES;

    DEVICE HeadSlice(const attend_args &a, int row, int first_head)
        : a(a), row(row), slice(warp_id() / GROUPS), t(lane_id() % 4)
    {
        first_head += 16 * (warp_id() % GROUPS) + lane_id() / 4;
        n_heads = a.queries.width / HEAD_WIDTH;
        heads[0] = first_head;
        heads[1] = first_head + 8;
    }

    /* Where the pair of columns 8n + 2t of the slice is, in halves from the start of the values. */
    DEVICE size_t place(rows_format format, int half, int n) const
    {
        return (size_t)row * a.queries.width + min(heads[half], n_heads - 1) * HEAD_WIDTH +
               slice * WIDTH / 128 * 128 +
               column_place(format, slice * WIDTH % 128 + 8 * n + 2 * t);
    }

    DEVICE uint32_t &query(int half, int n)
    {
        return queries[n / 2][n % 2 * 2 + half];
    }

    DEVICE bool rotates(int n) const
    {
        return n >= (WIDTH - ROTARY_WIDTH) / 8 && slice == SLICES - 1;
    }

    /* All at once and by every warp: loads inside the branches would each be waited for. */
    DEVICE void load_rotations()
    {
#pragma unroll
        for (int i = 0; i < ROTARY_WIDTH / 8; i++)
            rotations[i] = a.rotations[row * (ROTARY_WIDTH / 2) + 4 * i + t];
    }

    DEVICE rotation rotation_of(int n) const
    {
        return rotations[n % (ROTARY_WIDTH / 8)];
    }

    /* Rotates the queries, and finds the factor that stands for their norm. Has a barrier. */
    DEVICE void prepare_queries()
    {
        __shared__ float slice_squares[WARPS][16];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float squares = 0;
#pragma unroll
            for (int n = 0; n < WIDTH / 8; n++) {
                float2 pair = to_floats(query(half, n));
                squares += pair.x * pair.x + pair.y * pair.y;
                if (rotates(n))
                    query(half, n) = to_halves(rotate(pair, rotation_of(n)));
            }
            squares = lanes_sum<4>(squares);
            if (t == 0)
                slice_squares[warp_id()][8 * half + lane_id() / 4] = squares;
        }
        __syncthreads();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float squares = 0;
#pragma unroll
            for (int i = 0; i < SLICES; i++)
                squares += slice_squares[i * GROUPS + warp_id() % GROUPS][8 * half + lane_id() / 4];
            factors[half] = LOG2_E * rsqrtf(squares + HEAD_WIDTH * a.eps);
        }
    }

    /* Takes in a tile of which `n_rows` count. Has a barrier, and needs one before the next call. */
    DEVICE void attend(uint32_t tile, int n_rows)
    {
        tile += slice * WIDTH * sizeof(half);
        float scores[TILE_ROWS / 8][4] = {};
        uint32_t keys = tile + lane_id() % 8 * ROW_STRIDE + lane_id() / 8 * 16;
#pragma unroll
        for (int k = 0; k < WIDTH / 32; k++)
#pragma unroll
            for (int n = 0; n < TILE_ROWS / 8; n++) {
                uint4 b = load_matrices(keys + 8 * n * ROW_STRIDE + 64 * k);
                mma(scores[n], queries[2 * k], b.x, b.y);
                mma(scores[n], queries[2 * k + 1], b.z, b.w);
            }
        add_slices(scores);
        uint32_t weights[TILE_ROWS / 16][4];
        softmax(scores, n_rows, weights);
        uint32_t values = tile + lane_id() % 16 * ROW_STRIDE + lane_id() / 16 * 16;
#pragma unroll
        for (int k = 0; k < TILE_ROWS / 16; k++)
#pragma unroll
            for (int n = 0; n < WIDTH / 16; n++) {
                uint4 b = load_matrices_transposed(values + 16 * k * ROW_STRIDE + 32 * n);
                mma(sums[2 * n], weights[k], b.x, b.y);
                mma(sums[2 * n + 1], weights[k], b.z, b.w);
            }
    }

    DEVICE float2 sum_pair(int half, int n, float factor) const
    {
        return {factor * sums[n][2 * half], factor * sums[n][2 * half + 1]};
    }

    const attend_args &a;
    int row, slice, t, n_heads, heads[2];
    uint32_t queries[WIDTH / 16][4];
    rotation rotations[ROTARY_WIDTH / 8];
    float sums[WIDTH / 8][4] = {};
    float factors[2], peaks[2] = {-INFINITY, -INFINITY}, totals[2] = {}; /* totals: of this lane */

  private:
    DEVICE void add_slices(float scores[TILE_ROWS / 8][4]) const
    {
        __shared__ float4 parts[WARPS][TILE_ROWS / 8][32];
#pragma unroll
        for (int n = 0; n < TILE_ROWS / 8; n++)
            parts[warp_id()][n][lane_id()] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
        __syncthreads();
#pragma unroll
        for (int n = 0; n < TILE_ROWS / 8; n++) {
            float4 sum = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
            if (SLICES == 2) {
                sum = sum + parts[warp_id() ^ GROUPS][n][lane_id()];
            } else {
                sum = {};
#pragma unroll
                for (int i = 0; i < SLICES; i++)
                    sum = sum + parts[i * GROUPS + warp_id() % GROUPS][n][lane_id()];
            }
            scores[n][0] = sum.x, scores[n][1] = sum.y, scores[n][2] = sum.z, scores[n][3] = sum.w;
        }
    }

    DEVICE void softmax(float scores[TILE_ROWS / 8][4], int n_rows, uint32_t weights[][4])
    {
        /* A peak may lag this far behind, in powers of two, which spares most rescaling. */
        constexpr float SLACK = 6;
        float kept[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float peak = -INFINITY;
#pragma unroll
            for (int i = 0; i < TILE_ROWS / 4; i++) {
                float &score = scores[i / 2][2 * half + i % 2];
                score = i / 2 * 8 + 2 * t + i % 2 < n_rows ? score * factors[half] : -INFINITY;
                peak = fmaxf(peak, score);
            }
            peak = lanes_max<4>(peak);
            peak = peak > peaks[half] + SLACK ? peak : peaks[half];
            kept[half] = exp2f(peaks[half] - peak);
            peaks[half] = peak;
            totals[half] *= kept[half];
#pragma unroll
            for (int n = 0; n < TILE_ROWS / 8; n++) {
                float2 pair = {exp2f(scores[n][2 * half] - peak), exp2f(scores[n][2 * half + 1] - peak)};
                totals[half] += pair.x + pair.y;
                weights[n / 2][n % 2 * 2 + half] = to_halves(pair);
            }
        }
        if (__any_sync(ALL_LANES, kept[0] != 1 || kept[1] != 1)) {
#pragma unroll
            for (int i = 0; i < WIDTH / 2; i++)
                sums[i / 4][i % 4] *= kept[i / 2 % 2];
        }
    }
};

static __global__ void __launch_bounds__(THREADS, 1) attend_prefill(KERNEL_ARGS(attend_args) a)
{
    extern __shared__ uint4 shared[];
    Turn turn(a.header);
    turn.begin();
    int row = blockIdx.x;
    if (row >= *a.header.count)
        return;
    RowList list(a, row);
    int n_tiles = list.n_tiles();
    int tile_row = threadIdx.x / 8, piece = threadIdx.x % 8;
    int entry = list.entry(tile_row);
    auto fetch = [&](int tile) {
        const uint16_t *from = entry < 0 ? a.unpacked_window + (a.window.history + row + 1 + entry) * HEAD_WIDTH
                                         : a.unpacked_compressed + (size_t)entry * HEAD_WIDTH;
        uint32_t to = shared_address(shared) + tile % 2 * TILE_BYTES + tile_row * ROW_STRIDE;
#pragma unroll
        for (int i = 0; i < 8; i++)
            copy16_async(to + 16 * piece + 128 * i, from + 8 * piece + 64 * i);
        copies_commit();
        entry = list.entry((tile + 1) * TILE_ROWS + tile_row);
    };
    fetch(0);

    /* In the order of the matrix kernels, pairs n, n + 4, n + 8 and n + 12 are neighbours. */
    HeadSlice<4> heads(a, row, 64 * blockIdx.y);
    heads.load_rotations();
#pragma unroll
    for (int i = 0; i < 16; i++) {
        int half = i % 2, n = i / 8 * 16 + i / 2 % 4;
        uint4 pairs = at<uint4>(&at<uint16_t>(a.queries.data, heads.place(ROWS_MATRIX, half, n)));
#pragma unroll
        for (int j = 0; j < 4; j++)
            heads.query(half, n + 4 * j) = word_of(pairs, j);
    }
    heads.prepare_queries();
    for (int tile = 0; tile < n_tiles; tile++) {
        copies_wait<0>();
        __syncthreads();
        if (tile + 1 < n_tiles)
            fetch(tile + 1);
        heads.attend(shared_address(shared) + tile % 2 * TILE_BYTES, list.length - tile * TILE_ROWS);
    }

    heads.load_rotations();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float sink = exp2f(LOG2_E * a.sinks[min(heads.heads[half], heads.n_heads - 1)] - heads.peaks[half]);
        float factor = 1 / (lanes_sum<4>(heads.totals[half]) + sink);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int first = i / 4 * 16 + i % 4;
            uint32_t pairs[4];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                int n = first + 4 * j;
                float2 pair = heads.sum_pair(half, n, factor);
                pairs[j] = to_halves(heads.rotates(n) ? rotate_back(pair, heads.rotation_of(n)) : pair);
            }
            if (heads.heads[half] < heads.n_heads)
                at<uint4>(&at<uint16_t>(a.out.data, heads.place(ROWS_MATRIX, half, first))) = {
                    pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }
}

static __global__ void __launch_bounds__(THREADS, 2) attend_decode(KERNEL_ARGS(attend_args) a)
{
    extern __shared__ uint4 shared[];
    Turn turn(a.header);
    int row = blockIdx.z, split = blockIdx.y;
    bool wanted = row < *a.header.count;
    RowList list(a, wanted ? row : 0);
    int first_tile = split * list.split_tiles();
    int end_tile = min(first_tile + list.split_tiles(), list.n_tiles());
    if (!wanted || first_tile >= end_tile)
        return;
    turn.begin();

    int tile_row = threadIdx.x / 8, piece = threadIdx.x % 8;
    PackedPiece pieces[4];
    auto fetch = [&](int tile) {
        int entry = list.entry(tile * TILE_ROWS + tile_row);
        const uint8_t *from = entry < 0 ? ring_row(list.row, a.window, list.row.position + 1 + entry)
                                        : paged_row(list.row, a.compressed, entry);
#pragma unroll
        for (int i = 0; i < 4; i++)
            pieces[i].load(from, piece + 8 * i);
    };
    HeadSlice<1> heads(a, row, 16 * blockIdx.x);
    heads.load_rotations();
#pragma unroll
    for (int i = 0; i < 16; i++)
        heads.query(i % 2, i / 2) =
            at<uint32_t>(&at<uint16_t>(a.queries.data, heads.place(ROWS_VECTOR, i % 2, i / 2)));
    fetch(first_tile);
    heads.prepare_queries();
    for (int tile = first_tile; tile < end_tile; tile++) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pieces[i].unpack(shared + tile_row * (ROW_STRIDE / 16) + 2 * (piece + 8 * i));
        __syncthreads();
        if (tile + 1 < end_tile)
            fetch(tile + 1);
        heads.attend(shared_address(shared), list.length - tile * TILE_ROWS);
        __syncthreads();
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        float total = lanes_sum<4>(heads.totals[half]);
        if (heads.heads[half] >= heads.n_heads)
            continue;
        int index = (row * heads.n_heads + heads.heads[half]) * ATTENTION_SPLITS + split;
        if (warp_id() == 0 && heads.t == 0)
            a.split_weights[index] = heads.peaks[half] + log2f(total);
        uint32_t pairs[8];
#pragma unroll
        for (int n = 0; n < 8; n++)
            pairs[n] = to_halves(heads.sum_pair(half, n, 1 / total));
        /* Each lane's pairs go out together; attend_merge() puts them in order. */
        uint4 *to = &at<uint4>(a.split_values + index * HEAD_WIDTH, 8 * warp_id() + heads.t);
        to[0] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        to[4] = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }
}

/* A block for each head, a thread for each pair of values. */
static __global__ void __launch_bounds__(HEAD_WIDTH / 2, 5) attend_merge(KERNEL_ARGS(attend_args) a)
{
    static_assert(ATTENTION_SPLITS <= 32, "a lane for each split");
    Turn turn(a.header);
    int head = blockIdx.x, row = blockIdx.y;
    if (row >= *a.header.count)
        return;
    RowList list(a, row);
    int n_splits = DIV_UP(list.n_tiles(), list.split_tiles());
    int column = threadIdx.x / 16 * 32 + threadIdx.x % 4 * 8 + threadIdx.x / 4 % 4 * 2;
    float sink = LOG2_E * a.sinks[head];
    turn.begin();
    int first = (row * gridDim.x + head) * ATTENTION_SPLITS;
    float weight = lane_id() < n_splits ? a.split_weights[first + lane_id()] : -INFINITY;
    rotation back = a.rotations[row * (ROTARY_WIDTH / 2) + max(column - N_CODES, 0) / 2];
    uint32_t pairs[ATTENTION_SPLITS];
#pragma unroll
    for (int i = 0; i < ATTENTION_SPLITS; i++)
        pairs[i] = i < n_splits ? at<uint32_t>(a.split_values + (first + i) * HEAD_WIDTH, threadIdx.x) : 0;
    float peak = lanes_max(weight);
    weight = exp2f(weight - peak);
    weight /= lanes_sum(weight) + exp2f(sink - peak);
    float2 sum = {};
#pragma unroll
    for (int i = 0; i < ATTENTION_SPLITS; i++) {
        float share = __shfl_sync(ALL_LANES, weight, i);
        float2 pair = to_floats(pairs[i]);
        sum = {fmaf(share, pair.x, sum.x), fmaf(share, pair.y, sum.y)};
    }
    store2(a.out, row, head * HEAD_WIDTH + column, column >= N_CODES ? rotate_back(sum, back) : sum);
}

/* A warp for each row. Window rows come out oldest first, from `history` before the step. */
static __global__ void unpack(KERNEL_ARGS(unpack_args) a)
{
    Turn turn(a.header);
    turn.begin();
    device_row row = a.header.rows[0];
    int n_step_rows = *a.header.count;
    int oldest = row.position - a.window.history;
    int first = a.compressed.ratio ? 0 : max(-oldest, 0);
    int end = a.compressed.ratio ? visible_rows(a.compressed, row.position + n_step_rows - 1)
                                 : a.window.history + (a.with_own_rows ? n_step_rows : 0);
    for (int i = first + blockIdx.x * WARPS + warp_id(); i < end; i += gridDim.x * WARPS) {
        PackedPiece piece;
        piece.load(a.compressed.ratio ? paged_row(row, a.compressed, i)
                                      : ring_row(row, a.window, oldest + i),
                   lane_id());
        piece.unpack(&at<uint4>(a.out + (size_t)i * HEAD_WIDTH, 2 * lane_id()));
    }
}

kernel_launch unpack_kernel(const gpu_traits *gpu)
{
    return launch_of(unpack, 4 * gpu->n_multiprocessors, THREADS);
}

kernel_launch attend_prefill_kernel(const attend_args *a, int max_rows)
{
    dim3 grid(max_rows, DIV_UP(a->queries.width / HEAD_WIDTH, 64));
    return launch_of(attend_prefill, grid, THREADS, 2 * TILE_BYTES);
}

kernel_launch attend_decode_kernel(const attend_args *a, int max_rows)
{
    int n_splits = a->compressed.ratio ? ATTENTION_SPLITS : a->window.history / TILE_ROWS + 1;
    dim3 grid(DIV_UP(a->queries.width / HEAD_WIDTH, 16), MIN_OF(n_splits, ATTENTION_SPLITS), max_rows);
    return launch_of(attend_decode, grid, THREADS, TILE_BYTES);
}

kernel_launch attend_merge_kernel(const attend_args *a, int max_rows)
{
    return launch_of(attend_merge, dim3(a->queries.width / HEAD_WIDTH, max_rows), HEAD_WIDTH / 2);
}
