/* Looks tokens up in the embedding. It starts the residual streams, which are float32, so the table
 * stays as in the file and is decoded exactly. */
#include "tiles.cuh"

constexpr int THREADS = 256;

DEVICE float half_at(const uint8_t *bytes)
{
    return __half2float(at<half>(bytes));
}

DEVICE float q2_k_value(const uint8_t *block, int i)
{
    int scale = block[i / 16];
    int code = block[16 + i / 128 * 32 + i % 32] >> 2 * (i / 32 % 4) & 3;
    return half_at(block + 80) * (scale & 15) * code - half_at(block + 82) * (scale >> 4);
}

DEVICE float q4_k_value(const uint8_t *block, int i)
{
    uint32_t fields = Q4_K::stored_fields(block, i / 32);
    int code = block[16 + i / 64 * 32 + i % 32] >> 4 * (i / 32 % 2) & 15;
    return half_at(block) * (fields & 63) * code - half_at(block + 2) * (fields >> 6);
}

DEVICE float iq2_xxs_value(const uint8_t *block, int i)
{
    const uint8_t *group = block + 2 + i / 32 * 8;
    uint32_t word = read_bytes(group + 4, 4);
    uint32_t signs = word >> 7 * (i / 8 % 4) & 127;
    signs |= __popc(signs) << 7;
    float size = half_at(block) * (2 * (word >> 28) + 1) / 8 * iq2_grid[group[i / 8 % 4]][i % 8];
    return signs >> i % 8 & 1 ? -size : size;
}

DEVICE float mxfp4_value(const uint8_t *block, int i)
{
    uint32_t pairs[4];
    decode_e2m1(block[1 + i % 16] >> 4 * (i / 16), __float2half2_rn(1), pairs);
    return ldexpf(to_floats(pairs[0]).x, block[0] - 127);
}

DEVICE float stored_value(tensor_type type, const uint8_t *row, int i)
{
    switch (type) {
    case TYPE_F32:
        return at<float>(row, i);
    case TYPE_BF16:
        return __uint_as_float(at<uint16_t>(row, i) << 16);
    case TYPE_Q8_0:
        return half_at(row + i / 32 * 34) * (int8_t)row[i / 32 * 34 + 2 + i % 32];
    case TYPE_Q2_K:
        return q2_k_value(row + i / 256 * 84, i % 256);
    case TYPE_Q4_K:
        return q4_k_value(row + i / 256 * 144, i % 256);
    case TYPE_IQ2_XXS:
        return iq2_xxs_value(row + i / 256 * 66, i % 256);
    case TYPE_MXFP4:
        return mxfp4_value(row + i / 32 * 17, i % 32);
    default:
        return half_at(row + 2 * i);
    }
}

DEVICE int token_of(const embed_args &a, int row)
{
    bool follows = a.earlier_tokens && a.header.rows[row].n_before > 0;
    return follows ? max(a.earlier_tokens[row - 1], 0) : a.header.rows[row].token;
}

static __global__ void embed(KERNEL_ARGS(embed_args) a)
{
    Turn turn(a.header);
    turn.begin();
    int column = blockIdx.y * THREADS + threadIdx.x;
    if (blockIdx.x >= *a.header.count)
        return;
    float v = stored_value(a.type, a.table + token_of(a, blockIdx.x) * a.row_bytes, column);
    for (int copy = 0; copy < a.n_copies; copy++)
        store1(a.out, blockIdx.x, copy * a.n_columns + column, v);
}

kernel_launch embed_kernel(const embed_args *a, int max_rows)
{
    return launch_of(embed, dim3(max_rows, a->n_columns / THREADS), THREADS);
}
