/* How the products of a decode step are shared out. A warp takes two strips and a split of their
 * columns. The splits depend on the matrices alone, and a tensor core treats each row alike, so a
 * row's sums do not depend on the rest of the step. */
#pragma once

#include "matmul_work.cuh"
#include "weight_ring.cuh"

struct WarpShare {
    /* The shuffle tells the compiler that all that follows from it is the same in each lane. */
    DEVICE explicit WarpShare(const matmul_args &a)
        : a(a), warp(__shfl_sync(ALL_LANES, warp_id(), 0)), split(warp & (a.n_splits - 1)),
          unit(a, (blockIdx.x * (blockDim.x / 32) + warp) >> split_bits(), STRIP_ROWS),
          first_tile(a.n_tiles * split >> split_bits()),
          n_tiles((a.n_tiles * (split + 1) >> split_bits()) - first_tile)
    {
    }

    DEVICE int split_bits() const
    {
        return __ffs(a.n_splits) - 1;
    }

    DEVICE int first_column() const
    {
        return unit.first_column + first_tile * TILE_COLUMNS;
    }

    template <typename Type>
    DEVICE Strips<Type> strips() const
    {
        return {{unit.strip<Type>(0, 0, 0) + first_tile * Type::TILE_BYTES,
                 unit.strip<Type>(0, 1, 0) + first_tile * Type::TILE_BYTES},
                n_tiles * (8 / WeightRing<Type>::STAGE_QUARTERS)};
    }

    /* Has a barrier, and then adds up the splits, whose 32 sums are at sums_of(warp, row). Each of
     * these warps gives another `first_row` below n_splits, and lane i the index and the scale of
     * row i. */
    template <typename SumsOf>
    DEVICE void write_out(int first_row, int n_rows, int lane_out_row, float lane_scale,
                          SumsOf sums_of) const
    {
        int column = unit.first + lane_id();
        const device_rows out = unit.part.out;
        int place = column_place(out.format, column);
        bool is_plain = !unit.part.up_tiles && !a.gate_product, is_wanted = column < unit.end;
        __syncthreads();
#pragma unroll 1
        for (int row = first_row; row < n_rows; row += a.n_splits) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < MATMUL_WARPS; i++)
                sum += i < a.n_splits ? sums_of(warp - split + i, row)[lane_id()] : 0;
            int out_row = __shfl_sync(ALL_LANES, lane_out_row, row);
            float scale = __shfl_sync(ALL_LANES, lane_scale, row);
            if (!is_plain)
                sum = unit.finish(out_row, min(column, unit.end - 1), sum,
                                  __shfl_down_sync(ALL_LANES, sum, STRIP_ROWS));
            if (is_wanted)
                store_at(out, (size_t)out_row * out.width + place, scale * sum);
        }
    }

    const matmul_args &a;
    int warp, split;
    Unit unit;
    int first_tile, n_tiles;
};

static void split_columns(matmul_args *a, int wanted_warps, int most_splits, const gpu_traits *gpu)
{
    a->copies_in_bulk = gpu->has_bulk_copies;
    divide_work(a, STRIP_ROWS, 1);
    a->n_splits = 1;
    while (2 * a->n_splits <= MIN_OF(a->n_tiles, most_splits) &&
           a->n_units * a->n_splits < wanted_warps)
        a->n_splits *= 2;
}
