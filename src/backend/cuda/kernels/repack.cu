/* Turns a file's rows into tiles. */
#include "tiles.cuh"

static __device__ const uint8_t zeros[TILE_COLUMNS * sizeof(float)] __align__(16) = {};

/* A warp for each slab. */
template <typename Type>
static __global__ void repack(KERNEL_ARGS(repack_args) a)
{
    int n_tiles = DIV_UP(a.n_columns, TILE_COLUMNS);
    int strip = blockIdx.x / n_tiles, first_column = blockIdx.x % n_tiles * TILE_COLUMNS;
    bool is_padding = first_column + SLAB_COLUMNS * warp_id() + 32 * (lane_id() % 4) >= a.n_columns;
    const uint8_t *rows[2];
    for (int i = 0; i < 2; i++) {
        int row = min(strip * STRIP_ROWS + lane_id() / 4 + 8 * i, a.n_rows - 1);
        rows[i] = is_padding
                      ? zeros
                      : a.source + row * a.row_bytes + first_column * a.row_bytes / a.n_columns;
    }
    Type::pack(rows, a.type, a.tiles + (size_t)blockIdx.x * Type::TILE_BYTES, warp_id(), lane_id());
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
