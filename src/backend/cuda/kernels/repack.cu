/* Turns a file's rows into tiles, and reads single rows back for the embedding. */
#include "tiles.cuh"

/* A warp for each slab. */
template <typename Type>
static __global__ void repack(KERNEL_ARGS(repack_args) a)
{
    int n_tiles = a.n_columns / TILE_COLUMNS;
    int strip = blockIdx.x / n_tiles;
    const uint8_t *rows[2];
    for (int i = 0; i < 2; i++) {
        int row = min(strip * STRIP_ROWS + lane_id() / 4 + 8 * i, a.n_rows - 1);
        rows[i] = a.source + row * a.row_bytes + blockIdx.x % n_tiles * (a.row_bytes / n_tiles);
    }
    Type::pack(rows, a.type, a.tiles + (size_t)blockIdx.x * Type::TILE_BYTES, warp_id(), lane_id());
}

/* Each thread stands in for the lane that owns one block of the token's row. */
template <typename Type>
static __global__ void embed(KERNEL_ARGS(embed_args) a)
{
    extern __shared__ uint4 table[];
    Turn turn(a.header);
    Type::fill_table(table);
    __syncthreads();
    turn.begin();
    if (blockIdx.x >= *a.header.count)
        return;
    int token = a.header.rows[blockIdx.x].token;
    size_t first_tile = (size_t)(token / STRIP_ROWS) * (a.n_columns / TILE_COLUMNS);
    for (int block = threadIdx.x; block < a.n_columns / 32; block += blockDim.x) {
        const uint8_t *tile = a.tiles + (first_tile + block / 8) * Type::TILE_BYTES;
        int slab = block / 4 % 2;
        int lane = token % 8 * 4 + block % 4;
        auto head = Type::load_head(tile, slab, lane);
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            auto codes = Type::load_codes(tile, slab, lane, quarter);
            Fragments f = decode_quarter<Type>(head, codes, quarter, table);
#pragma unroll
            for (int step = 0; step < 2; step++) {
                float2 low = to_floats(token & 8 ? f.steps[step][1] : f.steps[step][0]);
                float2 high = to_floats(token & 8 ? f.steps[step][3] : f.steps[step][2]);
                for (int copy = 0; copy < a.n_copies; copy++)
                    store4(a.out, blockIdx.x, copy * a.n_columns + 32 * block + 8 * quarter + 4 * step,
                           {low.x, low.y, high.x, high.y});
            }
        }
    }
}

tensor_type tiled_type(tensor_type type)
{
    return type == TYPE_F32 || type == TYPE_BF16 ? TYPE_F16 : type;
}

kernel_launch repack_kernel(const repack_args *a)
{
    int n_tiles = 2 * DIV_UP(a->n_rows, PAIR_ROWS) * (a->n_columns / TILE_COLUMNS);
    return for_type(a->type, [&](auto t) { return launch_of(repack<decltype(t)>, n_tiles, 64); });
}

kernel_launch embed_kernel(tensor_type type, int max_rows)
{
    return for_type(type, [&](auto t) {
        return launch_of(embed<decltype(t)>, max_rows, 128, t.TABLE_BYTES);
    });
}
