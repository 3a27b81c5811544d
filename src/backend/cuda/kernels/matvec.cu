/* Products of a decode step, which are bound by reading the weights.
 *
 * A warp takes two strips and a share of their columns. How the columns are shared depends on the
 * matrix alone, and a tensor core treats each row alike, so a row's sums do not depend on the rest
 * of the step. */
#include "product.cuh"

/* Padded so that a warp's stores fall in different banks. */
constexpr int SUM_STRIDE = PAIR_ROWS + 4;

struct Target {
    int part, first, end;
};

template <typename Type, int OCTETS, int BLOCKS>
static __global__ void __launch_bounds__(PRODUCT_THREADS, BLOCKS)
    matvec(KERNEL_ARGS(product_args) a)
{
    extern __shared__ uint4 table[];
    __shared__ float warp_sums[PRODUCT_WARPS][8 * OCTETS][SUM_STRIDE];
    __shared__ Target targets[PRODUCT_WARPS];
    __shared__ int out_rows[8 * OCTETS];
    __shared__ float scales[8 * OCTETS];
    Turn turn(a.header);
    bool early = !a.lists.batches || a.lists_settled;
    if (!early) {
        Type::fill_table(table);
        turn.begin();
    }
    Pass pass(a, blockIdx.y, 8 * OCTETS);
    if (pass.n_rows <= 0) {
        if (early && (blockIdx.x | blockIdx.y) == 0)
            turn.begin();
        return;
    }

    int g = lane_id() / 4, t = lane_id() % 4;
    int split_bits = __ffs(a.n_splits) - 1;
    int split = warp_id() & (a.n_splits - 1);
    int unit_index = (blockIdx.x * PRODUCT_WARPS + warp_id()) >> split_bits;
    Unit unit(a, min(unit_index, a.n_units - 1), STRIP_ROWS);
    int first_tile = unit.n_columns / TILE_COLUMNS * split >> split_bits;
    int n_tiles = (unit.n_columns / TILE_COLUMNS * (split + 1) >> split_bits) - first_tile;
    StripReader<Type> strips[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        strips[i].open(unit.strip<Type>(pass.expert, i, 0) + first_tile * Type::TILE_BYTES);
        if (a.n_ahead)
            prefetch_to_l2(strips[i].tile, min(n_tiles, a.n_ahead) * Type::TILE_BYTES);
    }
    const uint4 *inputs[OCTETS];
#pragma unroll
    for (int o = 0; o < OCTETS; o++)
        inputs[o] = &at<uint4>(a.in.data, (pass.in_row(pass.out_row(8 * o + g)) * a.in.width +
                                           unit.first_column + first_tile * TILE_COLUMNS) / 8 + t);
    /* Parked in shared memory, what the end needs leaves its registers to the weights. */
    if (lane_id() == 0)
        targets[warp_id()] = {unit.part, unit.first, unit_index < a.n_units ? unit.end : 0};
    if (threadIdx.x < 8 * OCTETS) {
        int out_row = threadIdx.x < pass.n_rows ? pass.out_row(threadIdx.x) : -1;
        out_rows[threadIdx.x] = out_row;
    }
    if (early) {
        Type::fill_table(table);
        turn.begin();
    }

    uint4 x[OCTETS][4];
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; i++)
        x[i / 4][i % 4] = inputs[i / 4][4 * (i % 4)];
    if (threadIdx.x < 8 * OCTETS) {
        scales[threadIdx.x] = 1;
        if (a.choice_weights && out_rows[threadIdx.x] >= 0)
            copy4_async(&scales[threadIdx.x], a.choice_weights + out_rows[threadIdx.x]);
        copies_commit();
    }
    if (Type::TABLE_BYTES)
        __syncthreads();
    float sums[2][OCTETS][4] = {};
    for (int left = n_tiles; left > 0; left--) {
        if (a.n_ahead && left > a.n_ahead)
            for (auto &strip : strips)
                prefetch_to_l2(strip.tile + a.n_ahead * Type::TILE_BYTES, Type::TILE_BYTES);
#pragma unroll
        for (int step = 0; step < 8; step++) {
            int slab = step / 4, quarter = step % 4;
            bool more = slab == 0 || left > 1;
#pragma unroll
            for (int i = 0; i < 2; i++) {
                Fragments w = strips[i].read(slab, quarter, more, table);
#pragma unroll
                for (int o = 0; o < OCTETS; o++) {
                    mma(sums[i][o], w.steps[0], x[o][quarter].x, x[o][quarter].y);
                    mma(sums[i][o], w.steps[1], x[o][quarter].z, x[o][quarter].w);
                }
            }
#pragma unroll
            for (int o = 0; o < OCTETS; o++)
                if (more)
                    x[o][quarter] = inputs[o][4 * (step + 4)];
        }
#pragma unroll
        for (int o = 0; o < OCTETS; o++)
            inputs[o] += TILE_COLUMNS / 8;
    }

#pragma unroll
    for (int i = 0; i < 2; i++)
#pragma unroll
        for (int j = 0; j < 4 * OCTETS; j++)
            warp_sums[warp_id()][j / 4 * 8 + 2 * t + j % 2][16 * i + 8 * (j / 2 % 2) + g] =
                sums[i][j / 4][j % 4];
    copies_wait<0>();
    __syncthreads();
    Target target = targets[warp_id()];
    int column = target.first + lane_id();
    int first_warp = warp_id() & -a.n_splits;
    for (int row = warp_id() - first_warp; row < 8 * OCTETS && out_rows[row] >= 0; row += a.n_splits) {
        float sum = 0;
        for (int i = 0; i < a.n_splits; i++)
            sum += warp_sums[first_warp + i][row][lane_id()];
        float second = __shfl_down_sync(ALL_LANES, sum, STRIP_ROWS);
        if (column < target.end)
            store1(a.parts[target.part].out, out_rows[row], column,
                   scales[row] * finish_sum(a, out_rows[row], column, sum, second));
    }
}

kernel_launch matvec_kernel(product_args *a, tensor_type type, int n_passes)
{
    /* Enough warps to keep the memory of the largest cards busy; measured on an H200. */
    const int wanted_warps = a->lists.batches ? tune("EW", 3072) : tune("DW", 2048);
    number_units(a, STRIP_ROWS);
    int n_tiles = a->in.width / a->n_groups / TILE_COLUMNS;
    int n_warps = a->n_units * (a->lists.batches ? a->lists.n_used : 1);
    a->n_splits = 1;
    while (2 * a->n_splits <= MIN_OF(n_tiles, PRODUCT_WARPS) && n_warps * a->n_splits < wanted_warps)
        a->n_splits *= 2;
    a->n_ahead = a->lists.batches ? tune("EA", 4) : tune("DA", 2);
    bool wide = !a->lists.batches && n_passes > 8;
    dim3 grid(DIV_UP(a->n_units * a->n_splits, PRODUCT_WARPS),
              a->lists.batches ? n_passes : DIV_UP(n_passes, 16));
    return for_type(type, [&](auto t) {
        using Type = decltype(t);
        constexpr bool is_f16 = Type::TILE_BYTES == F16::TILE_BYTES;
        auto kernel = wide ? matvec<Type, 2, is_f16 ? 1 : 2> : matvec<Type, 1, is_f16 ? 2 : 3>;
        if (!wide && tune(a->lists.batches ? "EB" : "DB", 3) == 2)
            kernel = matvec<Type, 1, 2>;
        return launch_of(kernel, grid, PRODUCT_THREADS, Type::TABLE_BYTES);
    });
}
