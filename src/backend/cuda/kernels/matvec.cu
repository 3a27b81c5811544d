/* Products of a decode step, which are bound by reading the weights.
 *
 * A warp takes two strips and a share of their columns. How the columns are shared depends on the
 * matrices alone, and a tensor core treats each row alike, so a row's sums do not depend on the
 * rest of the step. */
#include "weight_ring.cuh"

#include <type_traits>

/* Padded so that a warp's stores fall in different banks. */
constexpr int SUM_STRIDE = PAIR_ROWS + 4;
constexpr int OCTET_SUM_BYTES = 8 * SUM_STRIDE * sizeof(float);

/* The input rows as right operands, loaded a slab ahead: L2 is slow while the weights stream. */
template <int OCTETS>
class InputReader
{
  public:
    /* Lane i gives the index of row i. */
    DEVICE InputReader(const device_rows &in, int lane_row, int first_column)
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
            for (int quarter = 0; quarter < 4; quarter++) {
                uint4 &v = values[slab][o][quarter];
                asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                             : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                             : "l"(next[o] + 4 * quarter));
            }
            next[o] += SLAB_COLUMNS / 8;
        }
    }

    uint4 values[2][OCTETS][4];

  private:
    const uint4 *next[OCTETS];
};

template <typename Type, int OCTETS>
DEVICE void multiply_tile(WeightRing<Type> &ring, InputReader<OCTETS> &input, bool more,
                          const uint4 *table, float sums[2][OCTETS][4])
{
    constexpr int STAGE_QUARTERS = WeightRing<Type>::STAGE_QUARTERS;
    typename Type::Head heads[2];
#pragma unroll
    for (int step = 0; step < 8; step++) {
        int slab = step / 4, quarter = step % 4;
        if (step == 0 || (step == 4 && more))
            input.load(slab ^ 1);
        if (step % STAGE_QUARTERS == 0)
            ring.wait();
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint8_t *tile = ring.tile(i, step);
            if (quarter == 0)
                heads[i] = Type::load_head(tile, slab, lane_id());
            Fragments w = decode_quarter<Type>(
                heads[i], Type::load_codes(tile, slab, lane_id(), quarter), quarter, table);
#pragma unroll
            for (int o = 0; o < OCTETS; o++) {
                uint4 x = input.values[slab][o][quarter];
                mma(sums[i][o], w.steps[0], x.x, x.y);
                mma(sums[i][o], w.steps[1], x.z, x.w);
            }
        }
        if ((step + 1) % STAGE_QUARTERS == 0)
            ring.advance();
    }
}

/* One warp's share of a product. A pass has up to 8 * OCTETS rows. */
template <typename Type, int OCTETS>
class WarpProduct
{
  public:
    DEVICE WarpProduct(const product_args &a, const Unit &unit, int warp, uint4 *shared)
        : a(a), unit(unit), table(shared), split(warp & (a.n_splits - 1)),
          ring(warp, &at<uint8_t>(shared, Type::TABLE_BYTES + warp * a.warp_bytes), a.n_stages)
    {
        int split_bits = __ffs(a.n_splits) - 1;
        first_tile = a.n_tiles * split >> split_bits;
        n_tiles = (a.n_tiles * (split + 1) >> split_bits) - first_tile;
        own_sums = &at<uint8_t>(shared, Type::TABLE_BYTES + (warp + 1) * a.warp_bytes -
                                            OCTETS * OCTET_SUM_BYTES);
    }

    DEVICE void fetch(const Pass &pass)
    {
        ring.start(unit.strip<Type>(pass.expert, 0, 0) + first_tile * Type::TILE_BYTES,
                   unit.strip<Type>(pass.expert, 1, 0) + first_tile * Type::TILE_BYTES, n_tiles);
    }

    DEVICE void multiply(int lane_in_row)
    {
        InputReader<OCTETS> input(a.in, lane_in_row, unit.first_column + first_tile * TILE_COLUMNS);
        input.load(0);
#pragma unroll
        for (int i = 0; i < 8 * OCTETS; i++)
            sums[i % 2][i / 8][i / 2 % 4] = 0;
#pragma unroll 1
        for (int left = n_tiles; left > 0; left--)
            multiply_tile<Type, OCTETS>(ring, input, left > 1, table, sums);
    }

    /* Adds up the splits. Lane i gives the index and the scale of row i. Has a barrier. */
    DEVICE void write_out(int n_rows, int lane_out_row, float lane_scale) const
    {
#pragma unroll
        for (int i = 0; i < 8 * OCTETS; i++) {
            int strip = i % 2, octet = i / 8, j = i / 2 % 4;
            at<float>(own_sums, (8 * octet + 2 * (lane_id() % 4) + j % 2) * SUM_STRIDE +
                                    16 * strip + j / 2 * 8 + lane_id() / 4) = sums[strip][octet][j];
        }
        __syncthreads();
        int column = unit.first + lane_id();
#pragma unroll 1
        for (int row = split; row < n_rows; row += a.n_splits) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < PRODUCT_WARPS; i++)
                if (i < a.n_splits)
                    sum += at<float>(own_sums + (i - split) * a.warp_bytes, row * SUM_STRIDE + lane_id());
            float second = __shfl_down_sync(ALL_LANES, sum, STRIP_ROWS);
            int out_row = __shfl_sync(ALL_LANES, lane_out_row, row);
            float scale = __shfl_sync(ALL_LANES, lane_scale, row);
            if (column < unit.end)
                store1(unit.part.out, out_row, column, scale * unit.finish(out_row, column, sum, second));
        }
    }

  private:
    const product_args &a;
    const Unit &unit;
    const uint4 *table;
    int split, first_tile, n_tiles;
    WeightRing<Type> ring;
    uint8_t *own_sums;
    float sums[2][OCTETS][4];
};

/* The shuffle tells the compiler that all that follows from this is the same in each lane. */
DEVICE int uniform_warp_id()
{
    return __shfl_sync(ALL_LANES, warp_id(), 0);
}

DEVICE Unit unit_of_warp(const product_args &a, int warp)
{
    return Unit(a, (blockIdx.x * PRODUCT_WARPS + warp) >> (__ffs(a.n_splits) - 1), STRIP_ROWS);
}

template <typename Type, int OCTETS>
DEVICE void run_dense(const product_args &a, const Unit &unit, int warp, const Turn &turn)
{
    extern __shared__ uint4 shared[];
    WarpProduct<Type, OCTETS> product(a, unit, warp, shared);
    Pass pass = Pass::of_rows(a, blockIdx.y, 8 * OCTETS);
    product.fetch(pass); /* without waiting to learn whether there are rows */
    if (Type::TABLE_BYTES) {
        Type::fill_table(shared);
        __syncthreads();
    }
    turn.begin();
    int lane_row = pass.out_row(a, lane_id());
    product.multiply(lane_row);
    product.write_out(pass.n_rows, lane_row, 1);
}

/* The published files mix Q8_0 with F16 on one input, so that kernel takes both. */
template <typename Type, int OCTETS>
static __global__ void __launch_bounds__(PRODUCT_THREADS, OCTETS > 1 ? 2 : 3)
    matvec(KERNEL_ARGS(product_args) a)
{
    Turn turn(a.header);
    int warp = uniform_warp_id();
    Unit unit = unit_of_warp(a, warp);
    if (std::is_same_v<Type, Q8_0> && unit.part.type == TYPE_F16)
        run_dense<F16, OCTETS>(a, unit, warp, turn);
    else
        run_dense<Type, OCTETS>(a, unit, warp, turn);
}

/* A block keeps its rows of the matrices, and goes from expert to expert. */
template <typename Type>
static __global__ void __launch_bounds__(PRODUCT_THREADS, 3) expert_matvec(KERNEL_ARGS(product_args) a)
{
    extern __shared__ uint4 shared[];
    Turn turn(a.header);
    int warp = uniform_warp_id();
    Unit unit = unit_of_warp(a, warp);
    WarpProduct<Type, 1> product(a, unit, warp, shared);
    Type::fill_table(shared);
    __syncthreads();
    if (!a.lists_settled)
        turn.begin();
    Pass pass = Pass::of_expert(a, blockIdx.y);
    int lane_row = pass.out_row(a, lane_id());
    if (pass.n_rows)
        product.fetch(pass);
    if (a.lists_settled)
        turn.begin();
    for (int index = blockIdx.y + gridDim.y; pass.n_rows; index += gridDim.y) {
        Pass next = Pass::of_expert(a, index);
        int next_lane_row = next.out_row(a, lane_id());
        float lane_scale = a.choice_weights ? a.choice_weights[lane_row] : 1;
        product.multiply(input_row(a, lane_row));
        if (next.n_rows)
            product.fetch(next);
        __syncthreads(); /* the sums of the pass before have been read */
        product.write_out(pass.n_rows, lane_row, lane_scale);
        pass = next;
        lane_row = next_lane_row;
    }
}

bool matvec_mixes(tensor_type first, tensor_type second)
{
    return first == second || (first == TYPE_Q8_0 && second == TYPE_F16);
}

static void choose_splits(product_args *a)
{
    /* Enough warps to keep the largest cards busy with one row; measured on an H200. */
    const int wanted_warps = a->lists.batches ? tune("EW", 3072) / a->lists.n_used : tune("DW", 2048);
    divide_work(a, STRIP_ROWS, 1);
    a->n_splits = 1;
    while (2 * a->n_splits <= MIN_OF(a->n_tiles, PRODUCT_WARPS) && a->n_units * a->n_splits < wanted_warps)
        a->n_splits *= 2;
    divide_work(a, STRIP_ROWS, PRODUCT_WARPS / a->n_splits);
}

kernel_launch matvec_kernel(product_args *a, int max_rows, const gpu_traits *gpu)
{
    choose_splits(a);
    int n_blocks = a->n_units * a->n_splits / PRODUCT_WARPS;
    bool is_experts = a->lists.batches;
    a->n_stages = !gpu->has_overlap ? 2 : is_experts ? tune("ES", 2) : n_blocks <= gpu->n_multiprocessors + 8 ? tune("S1", 3) : tune("S2", 2);
    return for_type(a->parts[0].type, [&](auto t) {
        using Type = decltype(t);
        static_assert(WeightRing<Q8_0>::STAGE_BYTES >= WeightRing<F16>::STAGE_BYTES);
        /* A dense product's sums go where its ring was, but an expert's ring is never idle. */
        a->warp_bytes = a->n_stages * WeightRing<Type>::STAGE_BYTES + (is_experts ? OCTET_SUM_BYTES : 0);
        int shared_bytes = Type::TABLE_BYTES + PRODUCT_WARPS * a->warp_bytes;
        if (is_experts) {
            int n_at_once = MAX_OF(3 * gpu->n_multiprocessors / n_blocks, 1);
            dim3 grid(n_blocks, MIN_OF(n_at_once, max_rows * a->lists.n_used));
            return launch_of(expert_matvec<Type>, grid, PRODUCT_THREADS, shared_bytes);
        }
        return launch_of(max_rows > 8 ? matvec<Type, 2> : matvec<Type, 1>,
                         dim3(n_blocks, DIV_UP(max_rows, 16)), PRODUCT_THREADS, shared_bytes);
    });
}
