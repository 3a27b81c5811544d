/* Dense products of a decode step, which are bound by reading the weights. */
#include "norm.cuh"
#include "warp_share.cuh"

#include <type_traits>

/* Padded so that a warp's stores fall in different banks. */
constexpr int SUM_STRIDE = PAIR_ROWS + 4;

/* A warp's sums go where its ring was. */
DEVICE float *sums_in(uint8_t *rings, const matmul_args &a, int warp, int row)
{
    return &at<float>(rings + warp * a.ring_bytes, row * SUM_STRIDE);
}

#ifdef RORQUAL_PORTABLE_KERNELS

/* A slab is decoded once, and the rows then take turns with it. */
template <typename Type, int, bool>
DEVICE void multiply(const matmul_args &a, const WarpShare &share, const DependentLaunch &)
{
    uint4 *shared = dynamic_shared();
    auto sums_of = [&](int warp, int row) {
        return sums_in(&at<uint8_t>(shared, Type::TABLE_BYTES), a, warp, row);
    };
    Pass pass = Pass::of_rows(a, blockIdx.y, DECODE_ROWS);
    WeightRing<Type> ring(share.warp, a, nullptr);
    Strips<Type> strips = share.strips<Type>();
    ring.start(strips);
    fill_table<Type>(shared);
    int place = lane_id() % 4 * 8 + lane_id() / 4;
    for (int row = 0; row < pass.n_rows; row++)
        sums_of(share.warp, row)[place] = 0;
    __syncthreads();

    const uint4 *input = &at<uint4>(
        a.in.data, ((size_t)pass.first * a.in.width + share.first_column()) / 8 + lane_id() % 4);
#pragma unroll 1
    for (int left = share.n_tiles; left > 0; left--) {
        Fragments slab[4][2];
        for_fragments(ring, strips, shared, [&](int strip, int step, const Fragments &w) {
            slab[step % 4][strip] = w;
            if (strip == 0 || step % 4 < 3)
                return;
#pragma unroll 1
            for (int row = 0; row < pass.n_rows; row++) {
                float sums[4] = {};
#pragma unroll
                for (int i = 0; i < 8; i++)
                    add_own_part(sums + i % 2 * 2, slab[i / 2][i % 2],
                                 input[row * a.in.width / 8 + i / 2 * 4]);
                sums_of(share.warp, row)[place] += quad_sums(sums);
            }
            input += SLAB_COLUMNS / 8;
        });
    }
    int lane_row = pass.out_row(a, lane_id());
    share.write_out(share.split, pass.n_rows, lane_row, scale_of_row(a, lane_row), sums_of);
}

#else

/* Waits for the kernel's turn, and normalises the input into the block's own copy. */
DEVICE void begin_with_norm(const matmul_args &a, const device_rows &to, int n_rows,
                            const DependentLaunch &launch)
{
    constexpr int SWEEPS = MATVEC_NORMED_WIDTH / 4 / MATMUL_THREADS;
    static_assert(MATMUL_THREADS == NORM_THREADS && SWEEPS <= 2, "the sums of norm_rows()");
    auto column = [](int i) { return 4 * (int)(threadIdx.x + i * MATMUL_THREADS); };
    float4 weights[SWEEPS];
#pragma unroll
    for (int i = 0; i < SWEEPS; i++)
        weights[i] = load4(a.norm.weight + min(column(i), to.width - 4));
    launch.begin();
#pragma unroll 1
    for (int row = 0; row < n_rows; row++) {
        float4 v[SWEEPS];
        float squares = 0;
#pragma unroll
        for (int i = 0; i < SWEEPS; i++)
            v[i] = column(i) < to.width ? load4(a.unnormed + row * to.width + column(i)) : float4{};
#pragma unroll
        for (int i = 0; i < SWEEPS; i++)
            squares = add_dot(v[i], v[i], squares);
        float factor = norm_factor(squares, to.width, a.norm.eps);
#pragma unroll
        for (int i = 0; i < SWEEPS && column(i) < to.width; i++) {
            store4(to, row, column(i), factor * v[i] * weights[i]);
            if (blockIdx.x == 0)
                store4({a.in.data, to.width, to.format}, row, column(i),
                       factor * v[i] * weights[i]);
        }
        __syncthreads();
    }
}

/* The input rows as right operands, loaded a slab ahead: L2 is slow while the weights stream. */
template <int OCTETS, bool IS_SHARED>
class InputFragments
{
  public:
    /* Lane i gives the index of row i. */
    DEVICE InputFragments(const device_rows &in, int lane_row, int first_column)
    {
#pragma unroll
        for (int o = 0; o < OCTETS; o++) {
            unsigned row = __shfl_sync(ALL_LANES, lane_row, 8 * o + lane_id() / 4);
            next[o] = &at<uint4>(in.data, (row * in.width + first_column) / 8 + lane_id() % 4);
        }
    }

    DEVICE void load(int slab)
    {
#pragma unroll
        for (int o = 0; o < OCTETS; o++) {
#pragma unroll
            for (int quarter = 0; quarter < 4; quarter++)
                values[4 * slab + quarter][o] =
                    IS_SHARED ? next[o][4 * quarter] : load_here(next[o] + 4 * quarter);
            next[o] += SLAB_COLUMNS / 8;
        }
    }

    uint4 values[8][OCTETS];

  private:
    const uint4 *next[OCTETS];
};

/* A pass has up to 8 * OCTETS rows. */
template <typename Type, int OCTETS, bool NORMS>
DEVICE void multiply(const matmul_args &a, const WarpShare &share, const DependentLaunch &launch)
{
    uint4 *shared = dynamic_shared();
    uint8_t *rings = &at<uint8_t>(shared, Type::TABLE_BYTES);
    Pass pass = Pass::of_rows(a, blockIdx.y, 8 * OCTETS);
    WeightRing<Type> ring(share.warp, a, rings);
    Strips<Type> strips = share.strips<Type>();
    ring.start(strips); /* without waiting to learn whether there are rows */
    if (Type::TABLE_BYTES) {
        fill_table<Type>(shared);
        __syncthreads();
    }
    int lane_row = pass.out_row(a, lane_id());
    device_rows in = {NORMS ? rings + MATMUL_WARPS * a.ring_bytes : a.in.data, a.in.width,
                      ROWS_VECTOR};
    InputFragments<OCTETS, NORMS> input(in, lane_row, share.first_column());
    if (NORMS)
        begin_with_norm(a, in, pass.n_rows, launch);
    else
        launch.begin();

    input.load(0);
    float sums[2][OCTETS][4] = {};
#pragma unroll 1
    for (int left = share.n_tiles; left > 0; left--) {
        input.load(1);
        for_fragments(ring, strips, shared, [&](int strip, int step, const Fragments &w) {
#pragma unroll
            for (int o = 0; o < OCTETS; o++) {
                uint4 x = input.values[step][o];
                mma(sums[strip][o], w.steps[0], x.x, x.y);
                mma(sums[strip][o], w.steps[1], x.z, x.w);
            }
            if (strip == 1 && step == 3 && left > 1)
                input.load(0);
        });
    }

    auto sums_of = [&](int warp, int row) { return sums_in(rings, a, warp, row); };
#pragma unroll
    for (int i = 0; i < 8 * OCTETS; i++) {
        int strip = i % 2, octet = i / 8, j = i / 2 % 4;
        sums_of(share.warp,
                8 * octet + 2 * (lane_id() % 4) + j % 2)[16 * strip + j / 2 * 8 + lane_id() / 4] =
            sums[strip][octet][j];
    }
    share.write_out(share.split, pass.n_rows, lane_row, scale_of_row(a, lane_row), sums_of);
}

#endif

/* The published files mix Q8_0 with F16 on one input, so that kernel takes both. */
template <typename Type, int OCTETS, bool NORMS = false>
static __global__ void __launch_bounds__(MATMUL_THREADS, OCTETS > 1 ? 2 : 3)
    matvec(KERNEL_ARGS(matmul_args) a)
{
    static_assert(WeightRing<Q8_0>::STAGE_BYTES >= WeightRing<F16>::STAGE_BYTES);
    DependentLaunch launch(a.header);
    WarpShare share(a);
    if (std::is_same_v<Type, Q8_0> && share.unit.part.type == TYPE_F16)
        multiply<F16, OCTETS, NORMS>(a, share, launch);
    else
        multiply<Type, OCTETS, NORMS>(a, share, launch);
}

bool matvec_mixes(tensor_type first, tensor_type second)
{
    return first == second || (first == TYPE_Q8_0 && second == TYPE_F16);
}

bool matvec_norms(tensor_type type)
{
    return !PORTABLE && matvec_mixes(TYPE_Q8_0, type);
}

/* Deep rings leave the next kernel no room to start early, so only a product that gives each
 * multiprocessor about one block has them. */
static int count_stages(const matmul_args *a, int n_blocks, int max_rows, int stage_bytes,
                        const gpu_traits *gpu)
{
    int n_stages_fit = gpu->block_shared_bytes / (MATMUL_WARPS * stage_bytes + RING_BARRIER_BYTES);
    if (n_blocks > gpu->n_multiprocessors)
        return n_stages_fit < 4 ? 1 : 2; /* two blocks at once */
    if (a->parts[0].up_tiles)
        return max_rows == 1 ? 1 : 2; /* the routed experts start beside it */
    bool is_deep = a->copies_in_bulk && n_stages_fit > 4 && !a->unnormed &&
                   2 * n_blocks > gpu->n_multiprocessors && a->n_tiles > a->n_splits;
    return is_deep ? 3 : 2;
}

kernel_launch matvec_kernel(matmul_args *a, int max_rows, const gpu_traits *gpu)
{
    split_columns(a, gpu->tuned.values[TUNE_MATVEC_WARPS], MATMUL_WARPS, gpu);
    divide_work(a, STRIP_ROWS, MATMUL_WARPS / a->n_splits);
    int n_blocks = a->n_units * a->n_splits / MATMUL_WARPS;
    int input_bytes = a->unnormed ? max_rows * a->in.width * (int)sizeof(half) : 0;
    return for_type(a->parts[0].type, [&](auto t) {
        using Type = decltype(t);
        int stage_bytes = WeightRing<Type>::STAGE_BYTES;
        a->n_stages = count_stages(a, n_blocks, max_rows, stage_bytes, gpu);
        a->ring_bytes =
            MAX_OF(a->n_stages * stage_bytes, DECODE_ROWS * SUM_STRIDE * (int)sizeof(float));
        auto kernel = max_rows > 8 ? matvec < Type, PORTABLE ? 1 : 2 > : matvec<Type, 1>;
        return launch_of(a->unnormed ? matvec<Q8_0, 1, !PORTABLE> : kernel,
                         dim3(n_blocks, DIV_UP(max_rows, 16)), MATMUL_THREADS,
                         Type::TABLE_BYTES + MATMUL_WARPS * a->ring_bytes + input_bytes);
    });
}
