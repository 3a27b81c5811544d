/* Attention of a prefill step. A block takes one row and 64 of its heads, and reads cache rows
 * that were unpacked to half floats. A warp takes 16 heads and half the width; the two warps of
 * those heads add their scores up through shared memory. */
#include "attention.cuh"
#include "panels.cuh"

#include <type_traits>

template <bool LATENT>
constexpr int ROW_WIDTH = HEAD_WIDTH + (LATENT ? ROTARY_WIDTH : 0);
template <bool LATENT>
constexpr int TILE_BYTES = TILE_ROWS *ROW_WIDTH<LATENT> * sizeof(half);
using Tile = Panel<TILE_ROWS>; /* with more than two halves */

/* So many tiles are on their way. With wgmma, the values of one are still being read as the next
 * is scored. */
template <bool WGMMA>
constexpr int AHEAD = WGMMA ? 2 : 1;
template <bool WGMMA>
constexpr int BUFFERS = PORTABLE ? 1 : 2 * AHEAD<WGMMA>;
template <bool WGMMA>
using Products = std::conditional_t<WGMMA, WarpgroupProducts<TILE_ROWS>, WarpProducts<TILE_ROWS>>;

/* One warp's part. Lane 4g + t has heads g and g + 8, as halves 0 and 1, and of every 8 columns
 * those from 2t on. Each slice also scores half of a latent row's rotary columns. */
template <bool LATENT, bool WGMMA>
class HeadSlice
{
  public:
    static constexpr int SLICES = 2;
    static constexpr int GROUPS = WARPS / SLICES;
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
    DEVICE size_t place(int half, int n) const
    {
        return (size_t)row * a.queries.width + min(heads[half], n_heads - 1) * HEAD_WIDTH +
               slice * WIDTH + column_place(ROWS_MATRIX, 8 * n + 2 * t);
    }

    DEVICE uint32_t &query(int half, int n)
    {
        return queries[n / 2][n % 2 * 2 + half];
    }

    DEVICE bool rotates(int n) const
    {
        return !LATENT && n >= (WIDTH - ROTARY_WIDTH) / 8 && slice == SLICES - 1;
    }

    /* All at once and by every warp: loads inside the branches would each be waited for. */
    DEVICE void load_rotations()
    {
#pragma unroll
        for (int i = 0; i < ROTARY_WIDTH / 8; i++)
            rotations[i] = a.rotations[row * ROTARY_PAIRS + 4 * i + t];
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
            factors[half] = score_factor(a, squares);
        }
    }

    DEVICE void prepare_latent_queries()
    {
        factors[0] = factors[1] = LOG2_E * a.scale;
#pragma unroll
        for (int i = 0; i < 8; i++)
            rotary_queries[i / 4][i % 4] =
                rotary_query(a, row, heads[i % 2], 16 * slice + i / 2 * 4 + t);
    }

    /* Takes in a tile of which `n_rows` count. Has a barrier, and needs one before the next call.
     */
    template <typename Meanwhile>
    DEVICE void attend(uint32_t tile, int n_rows, Meanwhile meanwhile)
    {
        PanelSums<TILE_ROWS> scores = {};
        uint32_t own = tile + Tile::offset(0, slice * WIDTH / 8);
        if constexpr (WGMMA)
            Products<WGMMA>::settle(scores);
        Products<WGMMA>::begin();
#pragma unroll
        for (int k = 0; k < WIDTH / 32; k++)
            add_scores(scores.values, queries + 2 * k, own, 4 * k);
        if (LATENT && a.compressed.row.n_rotary)
            add_scores(scores.values, rotary_queries, tile, HEAD_WIDTH / 8 + 4 * slice);
        Products<WGMMA>::commit();
        meanwhile();
        Products<WGMMA>::template wait<0>();
        if constexpr (WGMMA)
            Products<WGMMA>::settle(scores);
        settle();
        auto *quads = reinterpret_cast<float(*)[4]>(scores.values);
        add_slices(quads);
        uint32_t weights[TILE_ROWS / 16][4];
        softmax(quads, n_rows, weights);
        settle();
        Products<WGMMA>::begin();
#pragma unroll
        for (int k = 0; k < TILE_ROWS / 16; k++)
            add_values(weights[k], own + 16 * 128 * k);
        Products<WGMMA>::commit();
    }

    /* Keeps the compiler from moving uses of the sums across wgmma's waits. */
    DEVICE void settle()
    {
#pragma unroll
        for (int i = 0; WGMMA && i < WIDTH / 2; i++)
            pin_register(sums[i / 4][i % 4]);
    }

    DEVICE float2 sum_pair(int half, int n, float factor) const
    {
        return {factor * sums[n][2 * half], factor * sums[n][2 * half + 1]};
    }

    const attend_args &a;
    int row, slice, t, n_heads, heads[2];
    uint32_t queries[WIDTH / 16][4], rotary_queries[ROTARY_WIDTH / SLICES / 16][4];
    rotation rotations[ROTARY_WIDTH / 8];
    float sums[WIDTH / 8][4] = {};
    float factors[2], peaks[2] = {-INFINITY, -INFINITY}, totals[2] = {}; /* totals: of this lane */

  private:
    /* For 32 columns, from that piece on. */
    DEVICE void add_scores(float *scores, const uint32_t part[2][4], uint32_t tile, int piece) const
    {
#pragma unroll
        for (int i = 0; i < (WGMMA ? 2 : TILE_ROWS / 8); i++)
            if constexpr (WGMMA) {
                wgmma<TILE_ROWS>(scores, part[i], tile, Tile::offset(0, piece + 2 * i));
            } else {
                uint4 b = load_matrices(tile + 8 * 128 * i +
                                        Tile::offset(lane_id() % 8, piece % 8 + lane_id() / 8) +
                                        Tile::offset(0, piece & ~7));
                mma(scores + 4 * i, part[0], b.x, b.y);
                mma(scores + 4 * i, part[1], b.z, b.w);
            }
    }

    /* For 16 rows. */
    DEVICE void add_values(const uint32_t weights[4], uint32_t rows)
    {
#pragma unroll
        for (int n = 0; n < WIDTH / 16; n += WGMMA ? 8 : 1)
            if constexpr (WGMMA) {
                wgmma<128, Tile::BYTES / 2>(sums[2 * n], weights, rows, Tile::offset(0, 2 * n));
            } else {
                uint4 b = load_matrices_transposed(
                    rows + Tile::offset(lane_id() % 16, 2 * n % 8 + lane_id() / 16) +
                    Tile::offset(0, 2 * n & ~7));
                mma(sums[2 * n], weights, b.x, b.y);
                mma(sums[2 * n + 1], weights, b.z, b.w);
            }
    }

    DEVICE void add_slices(float scores[TILE_ROWS / 8][4]) const
    {
        __shared__ float4 parts[WARPS][TILE_ROWS / 8][32];
#pragma unroll
        for (int n = 0; n < TILE_ROWS / 8; n++)
            parts[warp_id()][n][lane_id()] = {scores[n][0], scores[n][1], scores[n][2],
                                              scores[n][3]};
        __syncthreads();
#pragma unroll
        for (int n = 0; n < TILE_ROWS / 8; n++) {
            float4 other = parts[warp_id() ^ GROUPS][n][lane_id()];
            scores[n][0] += other.x;
            scores[n][1] += other.y;
            scores[n][2] += other.z;
            scores[n][3] += other.w;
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
            kept[half] = power2(peaks[half] - peak);
            peaks[half] = peak;
            totals[half] *= kept[half];
#pragma unroll
            for (int n = 0; n < TILE_ROWS / 8; n++) {
                float2 pair = {power2(scores[n][2 * half] - peak),
                               power2(scores[n][2 * half + 1] - peak)};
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

template <bool LATENT, bool WGMMA>
DEVICE void attend_row(const attend_args &a)
{
    uint32_t shared = shared_address(align_panels(dynamic_shared()));
    auto buffer_of = [&](unsigned tile) {
        return shared + tile % BUFFERS<WGMMA> * TILE_BYTES<LATENT>;
    };
    DependentLaunch launch(a.header);
    launch.begin();
    int row = blockIdx.x;
    if (row >= *a.header.count)
        return;
    RowList<LATENT> list(a, row);
    int n_tiles = list.n_tiles();
    int tile_row = threadIdx.x / 8, piece = threadIdx.x % 8;
    int entry = list.entry(tile_row);
    int window_end = unpacked_window_row(list.row, a.window, row) + 1;
    int first_compressed = first_unpacked_row(list.row, a.compressed);
    auto fetch = [&](int tile) {
        const uint16_t *from =
            LATENT      ? &at<uint16_t>(paged_row(list.row, a.compressed, entry))
            : entry < 0 ? a.unpacked_window + (window_end + entry) * HEAD_WIDTH
                        : a.unpacked_compressed + (size_t)(first_compressed + entry) * HEAD_WIDTH;
        uint32_t to = buffer_of(tile) + Tile::offset(tile_row, piece);
#pragma unroll
        for (int i = 0; i < ROW_WIDTH<LATENT> / 64; i++)
            if (tile < n_tiles && (i < HEAD_WIDTH / 64 || a.compressed.row.n_rotary))
                copy16_async(to + Tile::offset(0, 8 * i), from + 8 * piece + 64 * i);
        copies_commit();
        entry = list.entry((tile + 1) * TILE_ROWS + tile_row);
    };
#pragma unroll
    for (int tile = 0; tile < AHEAD<WGMMA>; tile++)
        fetch(tile);

    /* In the order of the matrix kernels, pairs n, n + 4, n + 8 and n + 12 are neighbours. */
    HeadSlice<LATENT, WGMMA> heads(a, row, 64 * blockIdx.y);
    if (!LATENT)
        heads.load_rotations();
#pragma unroll
    for (int i = 0; i < 16; i++) {
        int half = i % 2, n = i / 8 * 16 + i / 2 % 4;
        uint4 pairs = at<uint4>(&at<uint16_t>(a.queries.data, heads.place(half, n)));
#pragma unroll
        for (int j = 0; j < 4; j++)
            heads.query(half, n + 4 * j) = word_of(pairs, j);
    }
    if (LATENT)
        heads.prepare_latent_queries();
    else
        heads.prepare_queries();
    for (int tile = 0; tile < n_tiles; tile++) {
        copies_wait<AHEAD<WGMMA> - 1>();
        Products<WGMMA>::publish();
        __syncthreads();
        if (!PORTABLE && !WGMMA)
            fetch(tile + 1);
        heads.attend(buffer_of(tile), list.length - tile * TILE_ROWS, [&] {
            if (WGMMA)
                fetch(tile + AHEAD<WGMMA>);
        });
        if (PORTABLE) {
            __syncthreads();
            fetch(tile + 1);
        }
    }
    Products<WGMMA>::template wait<0>();
    heads.settle();

    if (!LATENT)
        heads.load_rotations();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float sink = LATENT ? 0
                            : power2(LOG2_E * a.sinks[min(heads.heads[half], heads.n_heads - 1)] -
                                     heads.peaks[half]);
        float factor = 1 / (lanes_sum<4>(heads.totals[half]) + sink);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int first = i / 4 * 16 + i % 4;
            uint32_t pairs[4];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                int n = first + 4 * j;
                float2 pair = heads.sum_pair(half, n, factor);
                pairs[j] =
                    to_halves(heads.rotates(n) ? rotate_back(pair, heads.rotation_of(n)) : pair);
            }
            if (heads.heads[half] < heads.n_heads)
                at<uint4>(&at<uint16_t>(a.out.data, heads.place(half, first))) = {
                    pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }
}

template <bool LATENT, bool WGMMA>
static __global__ void __launch_bounds__(THREADS, 1) attend_prefill(KERNEL_ARGS(attend_args) a)
{
    if constexpr (Products<WGMMA>::IS_COMPILED)
        attend_row<LATENT, WGMMA>(a);
}

/* A warp for each row. Window rows come out oldest first, from `history` before the step. */
DEVICE void unpack_sequence(const unpack_args &a, int first_row)
{
    device_row row = a.header.rows[first_row];
    int oldest = row.position - a.window.history;
    int first = a.compressed.ratio ? 0 : max(-oldest, 0);
    int end = a.compressed.ratio ? visible_rows(a.compressed, row.position + row.n_after)
                                 : a.window.history;
    size_t start = a.compressed.ratio ? first_unpacked_row(row, a.compressed)
                                      : unpacked_window_row(row, a.window, first_row) - end;
    bool is_rotary = 16 * lane_id() >= N_CODES;
    /* Short sequences go to different blocks. */
    int block = (blockIdx.x + row.n_sequences_before * gridDim.x / DECODE_ROWS) % gridDim.x;
    for (int i = first + block * WARPS + warp_id(); i < end; i += gridDim.x * WARPS) {
        PackedPiece piece;
        const uint8_t *packed = a.compressed.ratio ? paged_row(row, a.compressed, i)
                                                   : ring_row(row, a.window, oldest + i);
        row_format format = (a.compressed.ratio ? a.compressed : a.window).row.format;
        if (format == ROW_FP8) {
            piece.load(packed, lane_id(), is_rotary);
            piece.unpack(is_rotary);
        } else {
            piece.load_blocks(packed, lane_id(), format == ROW_MXFP8);
            piece.unpack_blocks();
        }
        at<uint4>(a.out + (start + i) * HEAD_WIDTH, 2 * lane_id()) = piece.first;
        at<uint4>(a.out + (start + i) * HEAD_WIDTH, 2 * lane_id() + 1) = piece.second;
    }
}

static __global__ void unpack(KERNEL_ARGS(unpack_args) a)
{
    DependentLaunch launch(a.header);
    launch.begin();
    for (int i = 0; i < DECODE_ROWS && a.first_rows[i] >= 0; i++)
        unpack_sequence(a, a.first_rows[i]);
}

kernel_launch unpack_kernel(const gpu_traits *gpu)
{
    return launch_of(unpack, 4 * gpu->n_multiprocessors, THREADS);
}

template <bool LATENT, bool WGMMA>
static kernel_launch launch_over(dim3 grid)
{
    return launch_of(attend_prefill<LATENT, WGMMA>, grid, THREADS,
                     BUFFERS<WGMMA> * TILE_BYTES<LATENT> + PANEL_ALIGNMENT);
}

kernel_launch attend_prefill_kernel(const attend_args *a, int max_rows, const gpu_traits *gpu)
{
    dim3 grid(max_rows, DIV_UP(a->queries.width / HEAD_WIDTH, 64));
    if (gpu->has_wgmma)
        return a->heads.data ? launch_over<true, true>(grid) : launch_over<false, true>(grid);
    return a->heads.data ? launch_over<true, false>(grid) : launch_over<false, false>(grid);
}
