/* Attention of a decode step, where latency counts. A block takes 16 heads and a split of one row's
 * list, or several in turn. The splits depend on that list alone; a second kernel merges them.
 *
 * A warp takes 64 columns, one block of the packed rows, from memory straight into fragments. Only
 * the scores pass through shared memory. */
#include "attention.cuh"

constexpr int HEADS = 16;
constexpr int SCORE_STRIDE = TILE_ROWS + 8; /* padded against bank conflicts */
static_assert(HEAD_WIDTH == WARPS * FP8_BLOCK && ROTARY_WIDTH * WARPS == HEAD_WIDTH,
              "a warp for each block");

struct Exchange {
    float scores[WARPS][HEADS][SCORE_STRIDE];
    float query_squares[WARPS][HEADS];
    half weights[HEADS][SCORE_STRIDE];
    float kept[HEADS], totals[HEADS];
};

template <bool LATENT>
DEVICE int split_tiles(const RowList<LATENT> &list)
{
    return DIV_UP(list.n_tiles(), ATTENTION_SPLITS);
}

template <bool LATENT>
DEVICE const uint8_t *entry_address(const attend_args &a, const RowList<LATENT> &list, int i)
{
    int entry = list.entry(i);
    return !LATENT && entry < 0 ? ring_row(list.row, a.window, list.row.position + 1 + entry)
                                : paged_row(list.row, a.compressed, entry);
}

/* Lane 4g + t gets columns 16t to 16t + 15 of the warp's, for heads g and g + 8. */
DEVICE void load_queries(const attend_args &a, int row, int first_head, uint4 queries[2][2])
{
    int last_head = a.queries.width / HEAD_WIDTH - 1;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int head = min(first_head + lane_id() / 4 + i / 2 * 8, last_head);
        int column = FP8_BLOCK * warp_id() + 16 * (lane_id() % 4) + i % 2 * 8;
        queries[i / 2][i % 2] =
            at<uint4>(&at<half>(a.queries.data, row * a.queries.width + head * HEAD_WIDTH +
                                                    column_place(ROWS_VECTOR, column)));
    }
}

DEVICE void prepare_queries(const uint4 loaded[2][2], const float4 rotations[4], bool is_rotary,
                            uint32_t queries[4][4], Exchange &shared)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint32_t &query = queries[i / 2][i % 2 * 2 + half];
            query = word_of(loaded[half][i / 4], i % 4);
            float2 pair = to_floats(query);
            squares += pair.x * pair.x + pair.y * pair.y;
            float4 r = rotations[i / 2];
            if (is_rotary)
                query = to_halves(rotate(pair, i % 2 ? rotation{r.z, r.w} : rotation{r.x, r.y}));
        }
        shared.query_squares[warp_id()][lane_id() / 4 + 8 * half] = lanes_sum<4>(squares);
    }
}

/* Sixteen threads for each head, two rows each. */
struct OnlineSoftmax {
    template <bool LATENT>
    DEVICE void add(const attend_args &a, Exchange &shared, int n_rows)
    {
        int head = threadIdx.x / 16, first = threadIdx.x % 16 * 2;
        float2 scores = {};
        float squares = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            float2 part = at<float2>(&shared.scores[warp][head][first]);
            scores = {scores.x + part.x, scores.y + part.y};
            squares += shared.query_squares[warp][head];
        }
        float factor = LATENT ? LOG2_E * a.scale : score_factor(a, squares);
        scores = {first < n_rows ? factor * scores.x : -INFINITY,
                  first + 1 < n_rows ? factor * scores.y : -INFINITY};
        float next_peak = fmaxf(peak, lanes_max<16>(fmaxf(scores.x, scores.y)));
        float2 weights = {power2(scores.x - next_peak), power2(scores.y - next_peak)};
        float kept = power2(peak - next_peak);
        peak = next_peak;
        total = total * kept + lanes_sum<16>(weights.x + weights.y);
        at<uint32_t>(&shared.weights[head][first]) = to_halves(weights);
        if (first == 0) {
            shared.kept[head] = kept;
            shared.totals[head] = total;
        }
    }

    float peak = -INFINITY, total = 0;
};

/* The first warps each take 16 of a latent row's rotary columns too; lane 4g + t has 4 of them. */
constexpr int ROTARY_WARPS = ROTARY_WIDTH / 16;

struct RotaryPart {
    uint32_t queries[4];
    uint2 keys[4];
};

DEVICE void score_tile(const uint32_t queries[4][4], const PackedPiece keys[4],
                       bool has_rotary_part, const RotaryPart &rotary, Exchange &shared)
{
#pragma unroll
    for (int n = 0; n < 4; n++) {
        float scores[4] = {};
#pragma unroll
        for (int k = 0; k < 4; k++)
            mma(scores, queries[k], keys[n].pair(2 * k), keys[n].pair(2 * k + 1));
        if (has_rotary_part)
            mma(scores, rotary.queries, rotary.keys[n].x, rotary.keys[n].y);
        float *to = &shared.scores[warp_id()][lane_id() / 4][8 * n + 2 * (lane_id() % 4)];
        at<float2>(to) = {scores[0], scores[1]};
        at<float2>(to + 8 * SCORE_STRIDE) = {scores[2], scores[3]};
    }
}

DEVICE void add_values(const PackedPiece values[4], const Exchange &shared, float sums[8][4])
{
    float kept[] = {shared.kept[lane_id() / 4], shared.kept[lane_id() / 4 + 8]};
#pragma unroll
    for (int i = 0; i < 32; i++)
        sums[i / 4][i % 4] *= kept[i / 2 % 2];
#pragma unroll
    for (int k = 0; k < 2; k++) {
        uint4 m = load_matrices(
            shared_address(&shared.weights[lane_id() % 16][16 * k + lane_id() / 16 * 8]));
        uint32_t weights[] = {m.x, m.y, m.z, m.w};
#pragma unroll
        for (int i = 0; i < 8; i++)
            mma(sums[i], weights, transpose(values[2 * k].pair(i)),
                transpose(values[2 * k + 1].pair(i)));
    }
}

/* Leaves the softmax and the sums ready for another split. */
DEVICE void write_split(const attend_args &a, int row, int first_head, int split,
                        const Exchange &shared, OnlineSoftmax &softmax, float sums[8][4])
{
    int n_heads = a.queries.width / HEAD_WIDTH, g = lane_id() / 4, t = lane_id() % 4;
    auto index_of = [&](int head) { return (row * n_heads + head) * ATTENTION_SPLITS + split; };
    if (threadIdx.x % 16 == 0 && first_head + threadIdx.x / 16 < n_heads)
        a.split_weights[index_of(first_head + threadIdx.x / 16)] =
            softmax.peak + __log2f(softmax.total);
    softmax = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float factor = __fdividef(1, shared.totals[g + 8 * half]);
        uint32_t pairs[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            pairs[i] = to_halves({factor * sums[i][2 * half], factor * sums[i][2 * half + 1]});
            sums[i][2 * half] = sums[i][2 * half + 1] = 0;
        }
        int head = first_head + g + 8 * half;
        uint4 *to = &at<uint4>(a.split_values + index_of(head) * HEAD_WIDTH, 8 * warp_id() + 2 * t);
        if (head < n_heads) {
            to[0] = {pairs[0], pairs[1], pairs[2], pairs[3]};
            to[1] = {pairs[4], pairs[5], pairs[6], pairs[7]};
        }
    }
}

/* With BLOCKS, the window is ROW_MXFP8 and the compressed rows are ROW_NVFP4. */
template <bool LATENT, bool BLOCKS = false>
static __global__ void __launch_bounds__(THREADS, 2) attend_decode(KERNEL_ARGS(attend_args) a)
{
    __shared__ __align__(16) Exchange shared;
    DependentLaunch launch(a.header);
    int first_head = HEADS * blockIdx.x, split = blockIdx.y, row = blockIdx.z;
    bool wanted = row < *a.header.count;
    RowList<LATENT> list(a, row);
    int n_tiles = list.n_tiles(), tile = split * split_tiles(list);
    if (!wanted || tile >= n_tiles)
        return;
    auto next_tile = [&] {
        bool ends_split = tile + 1 == (split + 1) * split_tiles(list);
        return ends_split ? (int)(split + gridDim.y) * split_tiles(list) : tile + 1;
    };
    if (list.selection)
        launch.begin();
    const uint8_t *address = entry_address(a, list, tile * TILE_ROWS + lane_id());
    if (!list.selection)
        launch.begin();

    int g = lane_id() / 4, t = lane_id() % 4;
    int warp = __shfl_sync(ALL_LANES, warp_id(), 0);
    bool is_rotary = !LATENT && warp == WARPS - 1;
    bool has_rotary_part = LATENT && warp < ROTARY_WARPS && a.compressed.row.n_rotary;
    uint4 loaded[2][2];
    load_queries(a, row, first_head, loaded);
    float4 rotations[4];
#pragma unroll
    for (int i = 0; i < 4 && is_rotary; i++)
        rotations[i] = at<float4>(a.rotations + row * ROTARY_PAIRS, 4 * t + i);
    PackedPiece pieces[4];
    RotaryPart rotary = {};
    auto load_tile = [&] {
#pragma unroll
        for (int n = 0; n < 4; n++) {
            auto key = (const uint8_t *)__shfl_sync(ALL_LANES, (uint64_t)address, 8 * n + g);
            if (LATENT)
                pieces[n].load_halves(key, 4 * warp + t);
            else if (BLOCKS)
                pieces[n].load_blocks(key, 4 * warp + t,
                                      min(tile * TILE_ROWS + 8 * n + g, list.length - 1) <
                                          list.n_window);
            else
                pieces[n].load(key, 4 * warp_id() + t, is_rotary);
            if (has_rotary_part)
                rotary.keys[n] = at<uint2>(key, HEAD_WIDTH / 4 + 4 * warp + t);
        }
        if (next_tile() < n_tiles)
            address = entry_address(a, list, next_tile() * TILE_ROWS + lane_id());
    };
    load_tile();
    uint32_t queries[4][4];
    prepare_queries(loaded, rotations, is_rotary, queries, shared);
#pragma unroll
    for (int i = 0; i < 4 && has_rotary_part; i++)
        rotary.queries[i] =
            rotary_query(a, row, first_head + g + i % 2 * 8, 8 * warp + 2 * t + i / 2);

    OnlineSoftmax softmax;
    float sums[8][4] = {};
    for (;;) {
#pragma unroll
        for (PackedPiece &piece : pieces)
            BLOCKS ? piece.unpack_blocks() : piece.unpack(LATENT || is_rotary);
        score_tile(queries, pieces, has_rotary_part, rotary, shared);
        __syncthreads();
        softmax.add<LATENT>(a, shared, list.length - tile * TILE_ROWS);
        __syncthreads();
        add_values(pieces, shared, sums);
        tile = next_tile();
        bool ends_split = tile >= min((split + 1) * split_tiles(list), n_tiles);
        int index = split;
        split += ends_split * gridDim.y;
        if (tile < n_tiles)
            load_tile();
        if (ends_split)
            write_split(a, row, first_head, index, shared, softmax, sums);
        if (tile >= n_tiles)
            break;
    }
}

constexpr int MERGE_THREADS = HEAD_WIDTH / 4;

/* A block for each head. */
template <bool LATENT>
static __global__ void __launch_bounds__(MERGE_THREADS, 8) attend_merge(KERNEL_ARGS(attend_args) a)
{
    static_assert(ATTENTION_SPLITS <= 32, "a lane for each split");
    DependentLaunch launch(a.header);
    int head = blockIdx.x, row = blockIdx.y, column = 4 * threadIdx.x;
    if (row >= *a.header.count)
        return;
    RowList<LATENT> list(a, row);
    int n_splits = DIV_UP(list.n_tiles(), split_tiles(list));
    float sink = LATENT ? -INFINITY : LOG2_E * a.sinks[head];
    launch.begin();
    float4 back = at<float4>(a.rotations + row * ROTARY_PAIRS, max(column - N_CODES, 0) / 4);
    int first = (row * gridDim.x + head) * ATTENTION_SPLITS;
    float weight = lane_id() < n_splits ? a.split_weights[first + lane_id()] : -INFINITY;
    const uint2 *values = &at<uint2>(a.split_values + first * HEAD_WIDTH, threadIdx.x);
    uint2 parts[ATTENTION_SPLITS];
#pragma unroll
    for (int i = 0; i < ATTENTION_SPLITS; i++)
        parts[i] = i < n_splits ? values[i * MERGE_THREADS] : uint2{};
    float peak = lanes_max(weight);
    weight = power2(weight - peak);
    weight *= __frcp_rn(lanes_sum(weight) + power2(sink - peak));
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < ATTENTION_SPLITS; i++) {
        float2 low = to_floats(parts[i].x), high = to_floats(parts[i].y);
        sum = sum + __shfl_sync(ALL_LANES, weight, i) * float4{low.x, low.y, high.x, high.y};
    }
    if (!LATENT && column >= N_CODES)
        sum = rotate4(sum, {back.x, -back.y}, {back.z, -back.w});
    store4(a.out, row, head * HEAD_WIDTH + column, sum);
}

kernel_launch attend_decode_kernel(const attend_args *a, int max_rows, const gpu_traits *gpu)
{
    int n_splits = a->compressed.ratio ? ATTENTION_SPLITS : a->window.history / TILE_ROWS + 1;
    int n_groups = DIV_UP(a->queries.width / HEAD_WIDTH, HEADS);
    /* Where the card cannot hold a block for each split, they take several in turn. */
    int room = MAX_OF(2 * gpu->n_multiprocessors / (n_groups * max_rows), 1);
    dim3 grid(n_groups, MIN_OF(MIN_OF(n_splits, ATTENTION_SPLITS), room), max_rows);
    if (a->window.row.format == ROW_MXFP8)
        return launch_of(attend_decode<false, true>, grid, THREADS);
    return launch_of(a->heads.data ? attend_decode<true> : attend_decode<false>, grid, THREADS);
}

kernel_launch attend_merge_kernel(const attend_args *a, int max_rows)
{
    return launch_of(a->heads.data ? attend_merge<true> : attend_merge<false>,
                     dim3(a->queries.width / HEAD_WIDTH, max_rows), MERGE_THREADS);
}
