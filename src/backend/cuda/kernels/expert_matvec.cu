/* The routed experts of a decode step, as a persistent grouped GEMV. A warp keeps its two strips
 * and its share of the columns, and goes from expert to expert, for one or two rows each, without
 * letting its ring run dry. The block stages each pass's input rows in shared memory once. */
#include "integer_tiles.cuh"
#include "router.cuh"
#include "warp_share.cuh"

constexpr int ROWS = VECTOR_BATCH_ROWS;
constexpr int MOST_SPLITS = 4;
constexpr int MOST_PASSES = 32; /* of a block: each lane holds one */
static_assert(ROWS == 2 && DECODE_ROWS * MAX_EXPERTS_USED <= 256, "a pass is packed in a word");

/* All of a block's passes come with one round of loads. Any later load would queue behind the
 * weights for microseconds. One warp makes them, since all blocks ask L2 for the same few lines. */
class Passes
{
  public:
    /* Warp 0 gives its lanes' passes. Has a barrier. */
    DEVICE explicit Passes(uint32_t own)
    {
        __shared__ uint32_t passes[MOST_PASSES];
        if (warp_id() == 0)
            passes[lane_id()] = own;
        __syncthreads();
        packed = passes[lane_id()];
        count = __popc(__ballot_sync(ALL_LANES, packed != NONE));
    }

    static DEVICE uint32_t listed(const expert_lists &lists)
    {
        int safe_index = min(own_index(), lists.most_batches - 1);
        int2 batch = __ldcg(reinterpret_cast<const int2 *>(lists.batches) + safe_index);
        int2 choices = __ldcg(reinterpret_cast<const int2 *>(lists.choices) + safe_index);
        uint32_t pass = (unsigned)batch.x << 17 |
                        (batch.y > 1 ? 1 << 16 | choices.y << 8 : choices.x << 8) | choices.x;
        return own_index() < __ldcg(lists.n_batches) ? pass : NONE;
    }

    /* Routing one row again in every block is faster than a kernel for it. */
    template <int PER_LANE>
    static DEVICE uint32_t routed(const matmul_args &a, const DependentLaunch &launch)
    {
        Router<PER_LANE> router(a.router, a.header.rows);
        if (!a.lists_settled)
            launch.begin();
        Choice choice = router.choose(0);
        if (!a.lists_settled && (blockIdx.x | blockIdx.y) == 0)
            store_choice(a.router, 0, choice);
        int expert = __shfl_sync(ALL_LANES, choice.expert, own_index() % 32);
        return own_index() < a.router.n_used ? expert << 17 | 0x101 * own_index() : NONE;
    }

    DEVICE int expert(int pass) const
    {
        return __shfl_sync(ALL_LANES, packed, pass) >> 17;
    }

    DEVICE int n_rows(int pass) const
    {
        return 1 + (__shfl_sync(ALL_LANES, packed, pass) >> 16 & 1);
    }

    DEVICE int choice(int pass, int row) const
    {
        return __shfl_sync(ALL_LANES, packed, pass) >> 8 * row & 255;
    }

    int count;

  private:
    static constexpr uint32_t NONE = 1; /* a pass of one row has its choice twice */

    static DEVICE int own_index()
    {
        return blockIdx.y + lane_id() * gridDim.y;
    }

    uint32_t packed;
};

/* The warp's strips of each expert in turn. */
template <typename Type>
struct ExpertStrips {
    DEVICE bool next(const uint8_t *from[2])
    {
        if (current.n_left == 0 && pass < passes.count) {
            current = first_expert;
            current.offset = passes.expert(pass++) * expert_bytes;
        }
        return current.next(from);
    }

    const Passes &passes;
    Strips<Type> first_expert;
    size_t expert_bytes;
    Strips<Type> current = {};
    int pass = 0;
};

/* One tile of an input row, as a product wants it. */
struct StagedTile {
    uint4 values[32];
    float scale, padding[3];
};

/* Products on half floats, as in the dense kernel. */
template <typename Type>
struct HalfProduct {
    static constexpr int TABLE_BYTES = 0;

    static DEVICE void fill_table(uint4 *, unsigned) {}

    static DEVICE float stage(const uint4 &halves, uint4 *staged)
    {
        staged[lane_id()] = halves;
        return 1;
    }

    template <int N_ROWS>
    DEVICE void add_tile(WeightRing<Type> &ring, ExpertStrips<Type> &strips,
                         const StagedTile *input, const uint4 *)
    {
#ifdef RORQUAL_PORTABLE_KERNELS
        for_fragments(ring, strips, nullptr, [&](int strip, int step, const Fragments &w) {
#pragma unroll
            for (int row = 0; row < N_ROWS; row++)
                add_own_part(sums[row] + 2 * strip, w, input[row].values[4 * step + lane_id() % 4]);
        });
#else
        const uint4 *x = &input[lane_id() / 4 % N_ROWS].values[lane_id() % 4];
        for_fragments(ring, strips, nullptr, [&](int strip, int step, const Fragments &w) {
            uint4 b = x[4 * step];
            mma(sums[strip], w.steps[0], b.x, b.y);
            mma(sums[strip], w.steps[1], b.z, b.w);
        });
#endif
    }

    /* Lane 4g + t returns that of weight row 8t + g. */
    DEVICE float total(int row) const
    {
#ifdef RORQUAL_PORTABLE_KERNELS
        return quad_sums(sums[row]);
#else
        float first_column[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            first_column[i] = lane_id() % 4 ? 0 : sums[i / 2][i % 2 * 2 + row];
        return quad_sums(first_column);
#endif
    }

    float sums[2][4] = {}; /* of each strip as in mma(), or in the portable kernels of each row */
};

template <typename Type>
struct IntegerProduct : IntegerTile<Type> {
    static DEVICE float stage(const uint4 &halves, uint4 *staged)
    {
        return stage_integers<Type>(halves, staged);
    }

    template <int N_ROWS>
    DEVICE void add_tile(WeightRing<Type> &ring, ExpertStrips<Type> &strips,
                         const StagedTile *input, const uint4 *table)
    {
        ring.wait();
        const uint8_t *tiles[] = {ring.tile(0, 0), ring.tile(1, 0)};
        add_integer_tile<Type, N_ROWS>(tiles, input, x, table, sums);
        ring.advance(strips);
    }

    DEVICE float total(int row) const
    {
        return quad_sums(sums[row]);
    }

    float sums[ROWS][4] = {};
    uint4 x[ROWS][2] = {}; /* most lanes keep their zeros */
};

template <typename Type>
using Product = std::conditional_t<HAS_INTEGER_FORM<Type>, IntegerProduct<Type>, HalfProduct<Type>>;

/* Brings a pass's input rows to shared memory, as [tile][row]. Each warp takes some tiles, and may
 * load its first early: L2 is slow while the weights stream. */
template <typename Type>
class InputRows
{
  public:
    DEVICE InputRows(const matmul_args &a, const Passes &passes, int warp)
        : a(a), passes(passes), warp(warp)
    {
    }

    DEVICE void load_first(int pass)
    {
        if (pass < passes.count && !has_floats() && warp < passes.n_rows(pass) * a.n_tiles)
            early = load_here(&at<uint4>(a.in.data, place(pass, warp)));
    }

    DEVICE void stage(int pass, StagedTile *tiles)
    {
        int n = passes.n_rows(pass) * a.n_tiles, n_warps = blockDim.x / 32;
#pragma unroll 1
        for (int i = warp; i < n; i += n_warps) {
            uint4 halves = early;
            float scale = 1;
            if (has_floats())
                halves = narrowed(&at<float4>(a.in.data, 2 * place(pass, i)), &scale);
            else if (i + n_warps < n)
                early = load_here(&at<uint4>(a.in.data, place(pass, i + n_warps)));
            StagedTile &to = tiles[i < a.n_tiles ? ROWS * i : ROWS * (i - a.n_tiles) + 1];
            to.scale = scale * Product<Type>::stage(halves, to.values);
        }
    }

  private:
    DEVICE bool has_floats() const
    {
        return HAS_INTEGER_FORM<Type> && a.in.format == ROWS_F32;
    }

    /* Of the lane's 8 values, in eights. */
    DEVICE unsigned place(int pass, int i) const
    {
        int row = i >= a.n_tiles, lane = lane_id();
        if (has_floats()) /* the columns that ROWS_VECTOR puts here */
            lane = lane / 16 * 16 + lane % 4 * 4 + lane / 4 % 4;
        return (input_row(a, passes.choice(pass, row)) * a.n_tiles + i - row * a.n_tiles) * 32 +
               lane;
    }

    /* Block floating point: an unbounded input's tile is scaled into the range of half floats. */
    static DEVICE uint4 narrowed(const float4 *from, float *scale)
    {
        float4 low = from[0], high = from[1];
        *scale = half_range_scale(lanes_max(fmaxf(largest_size(low), largest_size(high))));
        low = 1 / *scale * low;
        high = 1 / *scale * high;
        return {to_halves({low.x, low.y}), to_halves({low.z, low.w}), to_halves({high.x, high.y}),
                to_halves({high.z, high.w})};
    }

    const matmul_args &a;
    const Passes &passes;
    int warp;
    uint4 early = {};
};

/* The step's one row, by all warps but the one that routes. */
template <typename Type>
DEVICE void stage_only_row(const matmul_args &a, int index, StagedTile *tiles)
{
#pragma unroll 1
    for (int i = index; i < a.n_tiles; i += blockDim.x / 32 - 1)
        tiles[ROWS * i].scale =
            Product<Type>::stage(at<uint4>(a.in.data, 32 * i + lane_id()), tiles[ROWS * i].values);
}

using WarpSums = float[ROWS][PAIR_ROWS];

template <typename Type, int N_ROWS>
DEVICE void multiply(WeightRing<Type> &ring, ExpertStrips<Type> &strips, const StagedTile *input,
                     int n_tiles, WarpSums &sums)
{
    Product<Type> product;
#pragma unroll 1
    for (const StagedTile *end = input + ROWS * n_tiles; input < end; input += ROWS)
        product.template add_tile<N_ROWS>(ring, strips, input, dynamic_shared());
#pragma unroll
    for (int row = 0; row < N_ROWS; row++)
        sums[row][lane_id() % 4 * 8 + lane_id() / 4] = product.total(row);
}

/* The kernel that ROUTES has one row. Its bound on threads holds it to 80 registers, so that the
 * next fits beside it. */
template <typename Type, bool ROUTES>
static __global__ void __launch_bounds__(ROUTES ? 768 : 32 * MOST_EXPERT_WARPS, 1)
    expert_matvec(KERNEL_ARGS(matmul_args) a)
{
    StagedTile *staged =
        &at<StagedTile>(&at<uint8_t>(dynamic_shared(), Product<Type>::TABLE_BYTES));
    WarpSums *sums = reinterpret_cast<WarpSums *>(staged + ROWS * a.n_tiles);
    DependentLaunch launch(a.header);
    WarpShare share(a);
    WeightRing<Type> ring(share.warp, a, &at<uint8_t>(sums + blockDim.x / 32));
    fill_table<Product<Type>>(dynamic_shared());
    bool has_one_input = ROUTES && !a.lists_settled;
    uint32_t own = 0;
    if (ROUTES && share.warp == 0)
        own =
            a.router.n_experts > 256 ? Passes::routed<16>(a, launch) : Passes::routed<8>(a, launch);
    else if (!a.lists_settled)
        launch.begin();
    if (!ROUTES && share.warp == 0)
        own = Passes::listed(a.lists);
    if (has_one_input && share.warp > 0)
        stage_only_row<Type>(a, share.warp - 1, staged);
    Passes passes(own);
    InputRows<Type> input(a, passes, share.warp);
    if (!ROUTES && !a.lists_settled)
        input.load_first(0);
    ExpertStrips<Type> strips = {passes, share.strips<Type>(), a.expert_bytes};
    ring.start(strips);
    if (a.lists_settled) {
        launch.begin();
        input.load_first(0);
    }

#pragma unroll 1
    for (int pass = 0; pass < passes.count; pass++) {
        int n_rows = ROUTES ? 1 : passes.n_rows(pass);
        float lane_scale = scale_of_row(a, passes.choice(pass, lane_id() % ROWS));
        if (!has_one_input) {
            input.stage(pass, staged);
            input.load_first(pass + 1);
        }
        __syncthreads();
        const StagedTile *tiles = staged + ROWS * share.first_tile;
        if (n_rows > 1)
            multiply<Type, 2>(ring, strips, tiles, share.n_tiles, sums[share.warp]);
        else
            multiply<Type, 1>(ring, strips, tiles, share.n_tiles, sums[share.warp]);
        share.write_out((share.split - pass) & (a.n_splits - 1), n_rows,
                        passes.choice(pass, lane_id() % ROWS), lane_scale,
                        [&](int warp, int row) { return sums[warp][row]; });
    }
}

bool expert_matvec_takes_floats(tensor_type type)
{
    return for_type(type, [](auto t) { return HAS_INTEGER_FORM<decltype(t)>; });
}

/* Chooses the block that leaves the busiest multiprocessor the least work, and of those the
 * largest. A block's warps all take the same passes. */
static dim3 choose_grid(const matmul_args *a, int most_warps, const gpu_traits *gpu, int *n_warps)
{
    int n_passes = a->lists.most_batches, least = INT32_MAX;
    dim3 best;
    for (int warps = MOST_SPLITS; warps <= most_warps; warps += a->n_splits) {
        int across = DIV_UP(a->n_units * a->n_splits, warps);
        int down = MIN_OF(MAX_OF(gpu->n_multiprocessors / across, DIV_UP(n_passes, MOST_PASSES)),
                          n_passes);
        /* Fewer than 16 warps hide latencies badly. */
        int work = DIV_UP(across * down, gpu->n_multiprocessors) * DIV_UP(n_passes, down) *
                   (warps + MAX_OF(warps, 16) + 4);
        if (work <= least) {
            least = work;
            best = dim3(across, down);
            *n_warps = warps;
        }
    }
    return best;
}

kernel_launch expert_matvec_kernel(matmul_args *a, int, const gpu_traits *gpu)
{
    split_columns(a, gpu->tuned.values[TUNE_EXPERT_WARPS] / a->lists.n_used, MOST_SPLITS, gpu);
    a->n_stages = a->copies_in_bulk ? gpu->tuned.values[TUNE_EXPERT_STAGES] : 2;
    return for_type(a->parts[0].type, [&](auto t) {
        using Type = decltype(t);
        int fixed_bytes = Product<Type>::TABLE_BYTES + ROWS * a->n_tiles * (int)sizeof(StagedTile);
        int room = gpu->block_shared_bytes - RING_BARRIER_BYTES - fixed_bytes, n_warps = 0;
        auto warp_bytes = [&] {
            return a->n_stages * WeightRing<Type>::STAGE_BYTES + (int)sizeof(WarpSums);
        };
        while (a->n_stages > 2 && MATMUL_WARPS * warp_bytes() > room)
            a->n_stages--;
        a->ring_bytes = a->n_stages * WeightRing<Type>::STAGE_BYTES;
        int most_warps = MAX_OF(MIN_OF(room / warp_bytes(), MOST_EXPERT_WARPS), MOST_SPLITS);
        dim3 grid = choose_grid(a, most_warps, gpu, &n_warps);
        return launch_of(a->router.scores ? expert_matvec<Type, true> : expert_matvec<Type, false>,
                         grid, 32 * n_warps, fixed_bytes + n_warps * warp_bytes());
    });
}
