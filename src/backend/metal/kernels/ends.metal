// The two ends of a pass, embedding and choosing a token, and a kernel that only reads.
#include "common/weights.metal"

constant uint table_type [[function_constant(EMBED_TYPE)]];

// A thread is a piece. Grid: pieces, row.
kernel void embed_rows(constant embed_args &a [[buffer(0)]],
                       device const uint4 *constants [[buffer(1)]],
                       device const row_args *rows [[buffer(2)]],
                       device const uchar *embeddings [[buffer(3)]],
                       device const int *earlier [[buffer(4)]], device float *out [[buffer(5)]],
                       threadgroup uint4 *table_memory [[threadgroup(0)]],
                       uint2 place [[thread_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]])
{
    const weight_tables tables =
        stage_tables(TYPE_BIT(table_type), constants, table_memory, tid, SIMD_LANES);
    if (place.x * PIECE >= a.width)
        return;
    uint token = rows[place.y].token;
    if (a.takes_earlier && row_follows(rows, place.y))
        token = uint(max(earlier[place.y - 1], 0));
    device const uchar *row = embeddings + ulong(token) * a.row_bytes;
    const piece p = load_weights(table_type, row, place.x, tables);
    for (uint copy = 0; copy < a.n_copies; copy++)
        store_piece(out + (ulong(place.y) * a.n_copies + copy) * a.width + place.x * PIECE, p);
}

// A candidate is a key and an index. A value that is not finite beats all, with the index -1.
INLINE uint2 better_of(uint2 a, uint2 b)
{
    return select(a, b, bool2(b.x > a.x || (b.x == a.x && b.y < a.y)));
}

INLINE uint2 best_in_simd(uint2 own)
{
    const uint key = simd_max(uint(own.x));
    return uint2(key, simd_min(own.x == key ? uint(own.y) : UINT_MAX));
}

// Grid: chunk, row.
kernel void find_chunk_maxima(constant uint &width [[buffer(0)]],
                              device const float *values [[buffer(1)]],
                              device uint2 *maxima [[buffer(2)]],
                              uint2 group [[threadgroup_position_in_grid]],
                              uint tid [[thread_index_in_threadgroup]],
                              uint simd [[simdgroup_index_in_threadgroup]],
                              uint lane [[thread_index_in_simdgroup]])
{
    threadgroup uint2 partial[WIDE_GROUP / SIMD_LANES];
    const uint end = min((group.x + 1) * ARGMAX_CHUNK, width);
    uint2 best = uint2(0u, UINT_MAX);
    for (uint i = group.x * ARGMAX_CHUNK + tid; i < end; i += WIDE_GROUP) {
        const float x = values[ulong(group.y) * width + i];
        const bool is_finite = (as_type<uint>(x) & 0x7fffffffu) < 0x7f800000u;
        best = better_of(best, select(uint2(UINT_MAX), uint2(ordered_key(x), i), bool2(is_finite)));
    }
    best = best_in_simd(best);
    if (lane == 0)
        partial[simd] = best;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (simd != 0)
        return;
    best = best_in_simd(partial[lane % (WIDE_GROUP / SIMD_LANES)]);
    if (lane == 0)
        maxima[group.y * divide_up(width, ARGMAX_CHUNK) + group.x] = best;
}

// One SIMD group. Grid: row.
kernel void find_maximum(constant uint &width [[buffer(0)]],
                         device const uint2 *maxima [[buffer(1)]], device uint *out [[buffer(2)]],
                         uint row [[threadgroup_position_in_grid]],
                         uint lane [[thread_index_in_simdgroup]])
{
    const uint n_chunks = divide_up(width, ARGMAX_CHUNK);
    uint2 best = uint2(0u, UINT_MAX);
    for (uint i = lane; i < n_chunks; i += SIMD_LANES)
        best = better_of(best, maxima[row * n_chunks + i]);
    best = best_in_simd(best);
    if (lane == 0)
        out[row] = best.y;
}

// Measures bandwidth, and makes the driver map a buffer. The write, which almost never happens,
// keeps the compiler from dropping the loads.
kernel void read_through(constant uint &n_words [[buffer(0)]],
                         device const uint4 *words [[buffer(1)]], device uint *out [[buffer(2)]],
                         uint index [[thread_position_in_grid]],
                         uint n_threads [[threads_per_grid]])
{
    uint4 sum = uint4(0u);
    for (uint i = index; i < n_words; i += n_threads)
        sum += words[i];
    if (sum.x + sum.y + sum.z + sum.w == 0x9e3779b9u)
        out[0] = index;
}
