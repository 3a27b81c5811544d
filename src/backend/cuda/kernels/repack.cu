/* Turns a file's rows into tiles. */
#include "byte_tiles.cuh"

static __device__ const uint8_t zeros[32 * sizeof(float)] __align__(4) = {};

/* A warp for each slab. Only types with short blocks have rows that need padding. */
template <typename Type>
static __global__ void repack(KERNEL_ARGS(repack_args) a)
{
    int n_tiles = DIV_UP(a.n_columns, TILE_COLUMNS);
    int column =
        blockIdx.x % n_tiles * TILE_COLUMNS + SLAB_COLUMNS * warp_id() + lane_id() % 4 * 32;
    bool is_padding = column >= a.n_columns;
    StoredRun<Type::TYPE> runs[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int row = min((int)blockIdx.x / n_tiles * STRIP_ROWS + lane_id() / 4 + 8 * i, a.n_rows - 1);
        runs[i] = {a.type, is_padding ? zeros : a.source + row * a.row_bytes,
                   is_padding ? 0 : column / 32};
    }
    Type::pack(runs, a.tiles + (size_t)blockIdx.x * Type::TILE_BYTES, warp_id(), lane_id());
}

tensor_type tiled_type(tensor_type type)
{
    return type == TYPE_F32 || type == TYPE_BF16 ? TYPE_F16 : type;
}

kernel_launch repack_kernel(const repack_args *a)
{
    int n_tiles = 2 * DIV_UP(a->n_rows, PAIR_ROWS) * DIV_UP(a->n_columns, TILE_COLUMNS);
    return for_type(a->type, [&](auto t) { return launch_of(repack<decltype(t)>, n_tiles, 64); });
}
