// Chooses each row's experts; for prefill, also sorts the choices by expert and adds up the
// results.
#include "common/base.metal"

// Metal has no log1p. Dividing by the rounded excess over 1 cancels the error of adding 1.
INLINE float softplus_of(float x)
{
    if (x > 20.0f)
        return x;
    const float small = precise::exp(x);
    const float sum = 1.0f + small;
    return sum == 1.0f ? small : precise::log(sum) * (small / (sum - 1.0f));
}

// An expert's rank is the number of experts that beat it, which needs no round for each choice.
// Grid: row.
kernel void route_rows(constant route_args &a [[buffer(0)]],
                       device const float *constants [[buffer(1)]],
                       device const row_args *rows [[buffer(2)]],
                       device const float *scores [[buffer(3)]],
                       device const int *table [[buffer(4)]], device int *ids [[buffer(5)]],
                       device float *weights [[buffer(6)]],
                       uint row [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]])
{
    threadgroup float affinities[MAX_EXPERTS];
    threadgroup uint4 key_quads[MAX_EXPERTS / 4];
    threadgroup uint chosen[MAX_EXPERTS_USED];
    threadgroup uint *keys = (threadgroup uint *)key_quads;
    const uint n_quads = divide_up(a.n_experts, 4);
    if (a.n_experts + tid < 4 * n_quads)
        keys[a.n_experts + tid] = 0;
    for (uint e = tid; e < a.n_experts; e += WIDE_GROUP) {
        const float affinity = precise::sqrt(softplus_of(scores[ulong(row) * a.n_experts + e]));
        affinities[e] = affinity;
        keys[e] = ordered_key(a.has_bias ? affinity + constants[a.bias_at + e] : affinity);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (a.has_table) {
        if (tid < a.n_used)
            chosen[tid] = min(uint(table[rows[row].token * a.n_used + tid]), a.n_experts - 1);
    } else {
        for (uint e = tid; e < a.n_experts; e += WIDE_GROUP) {
            const uint key = keys[e];
            uint4 n_better = uint4(0u);
            for (uint i = 0; i < n_quads; i++) {
                const uint4 loses_ties = uint4(uint4(0u, 1u, 2u, 3u) + 4 * i >= uint4(e));
                n_better += uint4(uint4(key_quads[i]) >= loses_ties + key);
            }
            const uint rank = n_better.x + n_better.y + n_better.z + n_better.w;
            if (rank < a.n_used)
                chosen[rank] = e;
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (tid >= a.n_used)
        return;
    float sum = 0.0f;
    for (uint k = 0; k < a.n_used; k++)
        sum += affinities[chosen[k]];
    ids[row * a.n_used + tid] = int(chosen[tid]);
    weights[row * a.n_used + tid] = a.scale * affinities[chosen[tid]] / (sum + 1e-20f);
}

// A counting sort in one threadgroup. An expert's choices come in no fixed order, on which no
// result depends. Tiles that are left over are empty.
kernel void group_choices(constant grouping_args &a [[buffer(0)]],
                          device const int *ids [[buffer(1)]],
                          device expert_tile *tiles [[buffer(2)]],
                          device uint *choices [[buffer(3)]],
                          uint tid [[thread_index_in_threadgroup]])
{
    threadgroup atomic_uint cursors[MAX_EXPERTS];
    for (uint e = tid; e < a.n_experts; e += WIDE_GROUP)
        atomic_store_explicit(&cursors[e], 0u, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint c = tid; c < a.n_choices; c += WIDE_GROUP)
        atomic_fetch_add_explicit(&cursors[ids[c]], 1u, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (tid < SIMD_LANES) {
        uint n_placed = 0;
        uint n_tiles = 0;
        for (uint base = 0; base < a.n_experts; base += SIMD_LANES) {
            const uint e = base + tid;
            const uint count =
                e < a.n_experts ? atomic_load_explicit(&cursors[e], memory_order_relaxed) : 0u;
            const uint own_tiles = divide_up(count, MATMUL_TILE);
            const uint first = n_placed + simd_prefix_exclusive_sum(count);
            const uint first_tile = n_tiles + simd_prefix_exclusive_sum(own_tiles);
            n_placed += simd_sum(count);
            n_tiles += simd_sum(own_tiles);
            if (e < a.n_experts)
                atomic_store_explicit(&cursors[e], first, memory_order_relaxed);
            for (uint t = 0; t < own_tiles; t++) {
                tiles[first_tile + t].expert = e;
                tiles[first_tile + t].first = first + t * MATMUL_TILE;
                tiles[first_tile + t].n_choices = min(count - t * MATMUL_TILE, uint(MATMUL_TILE));
            }
        }
        for (uint t = n_tiles + tid; t < a.n_tiles; t += SIMD_LANES)
            tiles[t].n_choices = 0;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint c = tid; c < a.n_choices; c += WIDE_GROUP)
        choices[atomic_fetch_add_explicit(&cursors[ids[c]], 1u, memory_order_relaxed)] = c;
}

// Grid: column, row.
kernel void combine_experts(constant combine_args &a [[buffer(0)]],
                            device const float *results [[buffer(1)]],
                            device const float *weights [[buffer(2)]],
                            device const float *addend [[buffer(3)]],
                            device float *out [[buffer(4)]],
                            uint2 place [[thread_position_in_grid]])
{
    if (place.x >= a.width)
        return;
    const ulong at = ulong(place.y) * a.width + place.x;
    float sum = a.has_addend ? addend[at] : 0.0f;
    for (uint c = place.y * a.n_used; c < (place.y + 1) * a.n_used; c++)
        sum = fma(weights[c], results[ulong(c) * a.width + place.x], sum);
    out[at] = sum;
}
