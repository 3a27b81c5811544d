/* Products of a decode step, which are bound by reading the weights.
 *
 * A warp takes two strips and a share of their columns. How the columns are shared depends on the
 * matrix alone, and a tensor core treats each row alike, so a row's sums do not depend on the rest
 * of the step. */
#include "product.cuh"
#include "weight_ring.cuh"

/* Padded so that a warp's stores fall in different banks. */
constexpr int SUM_STRIDE = PAIR_ROWS + 4;

template <typename Type, int OCTETS>
DEVICE void multiply_tile(WeightRing<Type> &ring, const uint4 *const inputs[OCTETS],
                          const uint4 *table, float sums[2][OCTETS][4])
{
    constexpr int STAGE_QUARTERS = WeightRing<Type>::STAGE_QUARTERS;
#pragma unroll
    for (int slab = 0; slab < 2; slab++) {
        uint4 x[OCTETS][4];
#pragma unroll
        for (int i = 0; i < 4 * OCTETS; i++)
            x[i / 4][i % 4] = inputs[i / 4][16 * slab + 4 * (i % 4)];
        typename Type::Head heads[2];
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            int step = 4 * slab + quarter;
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
                    mma(sums[i][o], w.steps[0], x[o][quarter].x, x[o][quarter].y);
                    mma(sums[i][o], w.steps[1], x[o][quarter].z, x[o][quarter].w);
                }
            }
            if ((step + 1) % STAGE_QUARTERS == 0)
                ring.advance();
        }
    }
}

/* A pass has up to 8 * OCTETS rows. */
template <typename Type, int OCTETS>
static __global__ void __launch_bounds__(PRODUCT_THREADS, OCTETS > 1 ? 2 : 3)
    matvec(KERNEL_ARGS(product_args) a)
{
    extern __shared__ uint4 table[];
    Turn turn(a.header);
    bool early = !a.lists.batches || a.lists_settled;
    if (!early)
        turn.begin();
    Pass pass(a, blockIdx.y, 8 * OCTETS);
    if (pass.n_rows <= 0) {
        if (early && (blockIdx.x | blockIdx.y) == 0)
            turn.begin();
        return;
    }

    int g = lane_id() / 4, t = lane_id() % 4;
    /* The shuffle tells the compiler that all that follows from it is the same in each lane. */
    int warp = __shfl_sync(ALL_LANES, warp_id(), 0);
    int split_bits = __ffs(a.n_splits) - 1;
    int split = warp & (a.n_splits - 1);
    int unit_index = (blockIdx.x * PRODUCT_WARPS + warp) >> split_bits;
    Unit unit(a, min(unit_index, a.n_units - 1), STRIP_ROWS);
    int first_tile = unit.n_tiles * split >> split_bits;
    int n_tiles = (unit.n_tiles * (split + 1) >> split_bits) - first_tile;
    int ring_bytes = a.n_stages * WeightRing<Type>::STAGE_BYTES;
    uint8_t *ring_memory = &at<uint8_t>(table, Type::TABLE_BYTES + warp * ring_bytes);
    WeightRing<Type> ring(warp, ring_memory, a.n_stages,
                          unit.strip<Type>(pass.expert, 0, 0) + first_tile * Type::TILE_BYTES,
                          unit.strip<Type>(pass.expert, 1, 0) + first_tile * Type::TILE_BYTES,
                          n_tiles);
    int lane_out_row = pass.out_row(lane_id());
    const uint4 *inputs[OCTETS];
#pragma unroll
    for (int o = 0; o < OCTETS; o++) {
        unsigned row = __shfl_sync(ALL_LANES, pass.in_row(lane_out_row), 8 * o + g);
        inputs[o] = &at<uint4>(a.in.data,
                               (row * a.in.width + unit.first_column + first_tile * TILE_COLUMNS) / 8 + t);
    }
    if (Type::TABLE_BYTES) {
        Type::fill_table(table);
        __syncthreads();
    }
    if (early)
        turn.begin();

    float lane_scale = a.choice_weights ? a.choice_weights[lane_out_row] : 1;
    float sums[2][OCTETS][4] = {};
#pragma unroll 1
    for (int i = 0; i < n_tiles; i++) {
        multiply_tile<Type, OCTETS>(ring, inputs, table, sums);
#pragma unroll
        for (int o = 0; o < OCTETS; o++)
            inputs[o] += TILE_COLUMNS / 8;
    }

    /* The warps add up through their rings, which have run dry. */
#pragma unroll
    for (int i = 0; i < 2; i++)
#pragma unroll
        for (int j = 0; j < 4 * OCTETS; j++)
            at<float>(ring_memory, (j / 4 * 8 + 2 * t + j % 2) * SUM_STRIDE + 16 * i +
                                       8 * (j / 2 % 2) + g) = sums[i][j / 4][j % 4];
    __syncthreads();
    int column = unit.first + lane_id();
#pragma unroll 1
    for (int row = split; row < pass.n_rows; row += a.n_splits) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < PRODUCT_WARPS; i++)
            if (i < a.n_splits)
                sum += at<float>(ring_memory + (i - split) * ring_bytes, row * SUM_STRIDE + lane_id());
        float second = __shfl_down_sync(ALL_LANES, sum, STRIP_ROWS);
        int out_row = __shfl_sync(ALL_LANES, lane_out_row, row);
        float scale = __shfl_sync(ALL_LANES, lane_scale, row);
        if (column < unit.end && unit_index < a.n_units)
            store1(a.parts[unit.part].out, out_row, column,
                   scale * finish_sum(a, out_row, column, sum, second));
    }
}

kernel_launch matvec_kernel(product_args *a, tensor_type type, int n_passes, const gpu_traits *gpu)
{
    /* Enough warps to keep the memory of the largest cards busy; measured on an H200. */
    const int wanted_warps = a->lists.batches ? tune("EW", 3072) : tune("DW", 2048);
    divide_work(a, STRIP_ROWS);
    int n_tiles = a->n_tiles;
    int n_warps = a->n_units * (a->lists.batches ? a->lists.n_used : 1);
    a->n_splits = 1;
    while (2 * a->n_splits <= MIN_OF(n_tiles, PRODUCT_WARPS) && n_warps * a->n_splits < wanted_warps)
        a->n_splits *= 2;
    bool wide = !a->lists.batches && n_passes > 8;
    dim3 grid(DIV_UP(a->n_units * a->n_splits, PRODUCT_WARPS),
              a->lists.batches ? n_passes : DIV_UP(n_passes, 16));
    bool one_each = (int)(grid.x * grid.y) <= gpu->n_multiprocessors;
    a->n_stages = !gpu->has_overlap ? 2 : a->lists.batches ? tune("ES", 2) : one_each ? tune("S1", 3) : tune("S2", 2);
    return for_type(type, [&](auto t) {
        using Type = decltype(t);
        return launch_of(wide ? matvec<Type, 2> : matvec<Type, 1>, grid, PRODUCT_THREADS,
                         Type::TABLE_BYTES +
                             PRODUCT_WARPS * a->n_stages * WeightRing<Type>::STAGE_BYTES);
    });
}
