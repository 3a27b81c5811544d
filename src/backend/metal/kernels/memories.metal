// What carries the past beside attention: the delta rule, pooling, and Engram's gate.
#include "common/cache.metal"

enum {
    W = 128,
    TAPS = 4,
    LONGEST_LAG = 16,
    CHUNK = WIDE_GROUP / SIMD_LANES,
    TEAM = 8, // lanes that share four columns
    QUADS = W / 4 / TEAM,
};
enum { IN_Q, IN_K, IN_V, IN_DECAY, IN_BETA, IN_GATE };

INLINE float4 sigmoid_quad(float4 v)
{
    return float4(sigmoid_of(v.x), sigmoid_of(v.y), sigmoid_of(v.z), sigmoid_of(v.w));
}

INLINE float dot_onto(float4 a, float4 b, float sum)
{
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

struct chunk_memory {
    float4 q[CHUNK][W / 4], k[CHUNK][W / 4], decay[CHUNK][W / 4];
    float4 v[CHUNK][W / 4]; // and then the result
    float beta[CHUNK];
};

// One head of one sequence, as a lane with four of its channels sees it.
struct head_view {
    device const float *constants;
    device float *scratch;
    device uchar *rings;
    uint head, lane, sequence_id, first_row, first;
};

INLINE uint column_of(head_view h, uint input)
{
    return input == IN_BETA ? h.head : h.head * W + 4 * h.lane;
}

INLINE device float *in_ring(constant delta_rule_args &a, head_view h, uint sequence_id, uint input,
                             uint position)
{
    return (device float *)(h.rings + ring_offset(a.recent, sequence_id, position)) +
           input * a.n_heads * W + column_of(h, input);
}

INLINE device float *input_at(constant delta_rule_args &a, head_view h, uint input, uint position)
{
    if (position < h.first)
        return in_ring(a, h, h.sequence_id, input, position);
    const ulong row = h.first_row + position - h.first;
    return h.scratch + a.in_at[input] + row * a.n_heads * (input == IN_BETA ? 1 : W) +
           column_of(h, input);
}

INLINE float4 convolve(constant delta_rule_args &a, head_view h, uint input, uint position)
{
    float4 x[TAPS];
    UNROLL for (uint tap = 0; tap < TAPS; tap++) {
        x[tap] = float4(0.0f);
        if (position + tap >= TAPS - 1)
            x[tap] = load_quad(input_at(a, h, input, position + tap - (TAPS - 1)), 0);
    }
    float4 sum = float4(0.0f);
    UNROLL for (uint c = 0; c < 4; c++)
        sum[c] = dot_onto(load_quad(h.constants + a.taps_at[input], column_of(h, input) + c),
                          float4(x[0][c], x[1][c], x[2][c], x[3][c]), 0.0f);
    return sum * sigmoid_quad(sum);
}

INLINE void prepare_position(constant delta_rule_args &a, head_view h,
                             threadgroup chunk_memory &chunk, uint slot, uint position)
{
    const float given = h.constants[a.rates_at + h.head];
    const float rate = a.rates_are_logs ? exp(given) : -given;
    const float4 d = load_quad(input_at(a, h, IN_DECAY, position), 0) +
                     load_quad(h.constants + a.decay_bias_at + column_of(h, IN_DECAY), 0);
    const float4 q = convolve(a, h, IN_Q, position);
    const float4 k = convolve(a, h, IN_K, position);
    chunk.q[slot][h.lane] = q * rsqrt((simd_sum(dot_onto(q, q, 0.0f)) + 1e-6f) * float(W));
    chunk.k[slot][h.lane] = k * rsqrt(simd_sum(dot_onto(k, k, 0.0f)) + 1e-6f);
    chunk.v[slot][h.lane] = convolve(a, h, IN_V, position);
    chunk.decay[slot][h.lane] = exp(sigmoid_quad(d * rate) * a.decay_bound);
    if (h.lane == 0)
        chunk.beta[slot] = sigmoid_of(*input_at(a, h, IN_BETA, position));
}

INLINE void finish_position(constant delta_rule_args &a, head_view h, float4 o, uint position)
{
    const ulong row = h.first_row + position - h.first;
    const float factor = rsqrt(simd_sum(dot_onto(o, o, 0.0f)) / float(W) + a.eps);
    *(device float4 *)(h.scratch + a.out_at + row * a.n_heads * W + column_of(h, IN_GATE)) =
        o * factor * load_quad(h.constants + a.norm_at, h.lane) *
        sigmoid_quad(load_quad(input_at(a, h, IN_GATE, position), 0));
}

INLINE void keep_position(constant delta_rule_args &a, head_view h, uint sequence_id, uint position)
{
    UNROLL for (uint input = IN_Q; input < IN_BETA; input++)
        *(device float4 *)in_ring(a, h, sequence_id, input, position) =
            load_quad(input_at(a, h, input, position), 0);
    if (h.lane == 0)
        *in_ring(a, h, sequence_id, IN_BETA, position) = *input_at(a, h, IN_BETA, position);
}

// A thread's part of the matrix: every TEAM-th quad of keys, in four columns.
struct matrix_part {
    float4 quads[4][QUADS];
};

INLINE uint place_of(uint tid, uint column, uint quad_index)
{
    return (tid / TEAM * 4 + column) * (W / 4) + quad_index * TEAM + tid % TEAM;
}

INLINE device float *stored_matrix(constant delta_rule_args &a, head_view h, uint sequence_id)
{
    return (device float *)(h.rings + ring_offset(a.memory, sequence_id, h.head * (W + 1)));
}

INLINE void save_matrix(thread const matrix_part &m, device float *stored, uint n_taken, uint tid)
{
    UNROLL for (uint i = 0; i < 4 * QUADS; i++)
        ((device float4 *)stored)[place_of(tid, i / QUADS, i % QUADS)] = m.quads[i / QUADS][i % QUADS];
    if (tid < W)
        stored[W * W + tid] = float(n_taken);
}

INLINE float4 team_sum(float4 v)
{
    UNROLL for (uint bit = 1; bit < TEAM; bit *= 2)
        v += simd_shuffle_xor(v, ushort(bit));
    return v;
}

INLINE void take_in(thread matrix_part &m, threadgroup chunk_memory &chunk, uint slot, uint tid)
{
    const uint member = tid % TEAM;
    const float4 v = chunk.v[slot][tid / TEAM];
    float4 deltas = float4(0.0f);
    float4 results = float4(0.0f);
    UNROLL for (uint i = 0; i < QUADS; i++) {
        const float4 decay = chunk.decay[slot][i * TEAM + member];
        const float4 k = chunk.k[slot][i * TEAM + member];
        UNROLL for (uint c = 0; c < 4; c++) {
            m.quads[c][i] *= decay;
            deltas[c] = dot_onto(m.quads[c][i], k, deltas[c]);
        }
    }
    deltas = (v - team_sum(deltas)) * chunk.beta[slot];
    UNROLL for (uint i = 0; i < QUADS; i++) {
        const float4 k = chunk.k[slot][i * TEAM + member];
        const float4 q = chunk.q[slot][i * TEAM + member];
        UNROLL for (uint c = 0; c < 4; c++) {
            m.quads[c][i] = fma(k, float4(deltas[c]), m.quads[c][i]);
            results[c] = dot_onto(m.quads[c][i], q, results[c]);
        }
    }
    results = team_sum(results);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    if (member == 0)
        chunk.v[slot][tid / TEAM] = results;
}

// The gated delta rule as a fused recurrent scan, with the head's matrix in registers. In each
// chunk a SIMD group prepares one position, all scan the chunk, and each gates its own result.
// Grid: head, row; only a sequence's first row works.
kernel void scan_delta_rule(
    constant delta_rule_args &a [[buffer(0)]], device const float *constants [[buffer(1)]],
    device const row_args *rows [[buffer(2)]], device float *scratch [[buffer(3)]],
    device uchar *rings [[buffer(4)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]], uint simd [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]])
{
    threadgroup chunk_memory chunk;
    if (row_follows(rows, group.y))
        return;
    const uint first = rows[group.y].position;
    const head_view h = {constants, scratch, rings, group.x, lane, uint(rows[group.y].sequence_id),
                         group.y, first};
    const uint end = first + rows[group.y].n_after + 1;
    device float *stored = stored_matrix(a, h, h.sequence_id);
    const uint earliest = max(first, uint(LONGEST_LAG)) - LONGEST_LAG;
    uint start = uint(min(max(stored[W * W], float(earliest)), float(first)));
    const uint saved = a.is_prefill ? max(start + LONGEST_LAG, end) - LONGEST_LAG : first;
    matrix_part m;
    UNROLL for (uint i = 0; i < 4 * QUADS; i++)
        m.quads[i / QUADS][i % QUADS] = select(
            load_quad(stored, place_of(tid, i / QUADS, i % QUADS)), float4(0.0f), bool4(first == 0));

    for (; start < end; start += CHUNK) {
        const uint n = min(uint(CHUNK), end - start);
        if (simd < n)
            prepare_position(a, h, chunk, simd, start + simd);
        threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        for (uint position = start; position < start + n; position++) {
            if (position == saved)
                save_matrix(m, stored, position, tid);
            take_in(m, chunk, position - start, tid);
            if ((position + 1) % TOKENS_A_PAGE != 0 || position < first)
                continue;
            const uint checkpoint = rows[group.y + position - first].checkpoint_sequence;
            if (checkpoint)
                save_matrix(m, stored_matrix(a, h, checkpoint), position + 1, tid);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (simd < n && start + simd >= first)
            finish_position(a, h, chunk.v[simd][lane], start + simd);
    }
    for (uint position = first + simd; position < end; position += CHUNK) {
        device const row_args &row = rows[group.y + position - first];
        if (position + a.recent.capacity >= end)
            keep_position(a, h, h.sequence_id, position);
        if (is_checkpointed(a.recent, row))
            keep_position(a, h, row.checkpoint_sequence, position);
    }
}

// All threads must call this.
INLINE float4 layer_norm(constant pool_args &a, device const float *constants, float4 v,
                         threadgroup float *partial, uint tid)
{
    const bool counts = 4 * tid < a.width;
    const uint quad_index = min(tid, a.width / 4 - 1);
    const float total = group_sum(counts && a.bias_at ? sum_of(v) : 0.0f, partial, tid);
    v -= total / float(a.width);
    const float squares = group_sum(counts ? dot(v, v) : 0.0f, partial + CHUNK, tid);
    v = v * rsqrt(squares / float(a.width) + a.eps) * load_quad(constants + a.norm_at, quad_index);
    if (a.bias_at)
        v += load_quad(constants + a.bias_at, quad_index);
    return v;
}

// An online softmax in each channel. A thread is a quad. Grid: row.
kernel void pool_rows(constant pool_args &a [[buffer(0)]], device const float *constants [[buffer(1)]],
                      device const row_args *rows [[buffer(2)]], device float *scratch [[buffer(3)]],
                      device const uchar *rings [[buffer(4)]],
                      uint row [[threadgroup_position_in_grid]],
                      uint tid [[thread_index_in_threadgroup]])
{
    threadgroup float partial[2 * CHUNK];
    const uint quad_index = min(tid, a.width / 4 - 1);
    const uint own = rows[row].position % a.group;
    float4 top = float4(MASKED);
    float4 total = float4(0.0f);
    float4 sum = float4(0.0f);
    for (uint member = 0; member <= own; member++) {
        const uint back = own - member;
        const uint position = rows[row].position - back;
        const uint sequence_id = rows[row].sequence_id;
        device const float *values = (device const float *)(rings + ring_offset(a.values, sequence_id, position));
        device const float *scores = (device const float *)(rings + ring_offset(a.scores, sequence_id, position));
        if (back <= row && rows[row - back].sequence_id == rows[row].sequence_id) {
            values = scratch + a.values_at + ulong(row - back) * a.width;
            scores = scratch + a.scores_at + ulong(row - back) * a.width;
        }
        float4 value = load_quad(values, quad_index);
        float4 score = load_quad(scores, quad_index);
        if (a.ape_at)
            score += load_quad(constants + a.ape_at + member * a.width, quad_index);
        if (a.norm_at)
            value = layer_norm(a, constants, value, partial, tid);
        const float4 next_top = max(top, score);
        const float4 kept = exp(top - next_top);
        const float4 weight = exp(score - next_top);
        total = fma(total, kept, weight);
        sum = fma(sum, kept, value * weight);
        top = next_top;
    }
    if (4 * tid < a.width)
        ((device float4 *)(scratch + a.out_at + ulong(row) * a.width))[tid] = sum / total;
}

// Fused: one pass takes both norms and the dot product, and a second adds the value.
// Grid: stream, row.
kernel void gate_streams(constant stream_gate_args &a [[buffer(0)]],
                         device const float *constants [[buffer(1)]],
                         device const float4 *streams [[buffer(2)]],
                         device const float4 *keys [[buffer(3)]], device float4 *out [[buffer(4)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]])
{
    enum { STREAMS = 4 };
    threadgroup float partial[3][CHUNK];
    const uint n_quads = a.width / 4;
    const uint start = group.x * n_quads;
    const ulong own = ulong(group.y) * STREAMS * n_quads + start;
    device const float4 *row_keys = keys + ulong(group.y) * (STREAMS + 1) * n_quads;
    float sums[3] = {0.0f, 0.0f, 0.0f};
    for (uint i = tid; i < n_quads; i += WIDE_GROUP) {
        const float4 x = streams[own + i];
        const float4 key = row_keys[start + i];
        float4 weight = load_quad(constants + a.weights_at[0], start + i);
        if (a.weights_at[1])
            weight *= load_quad(constants + a.weights_at[1], start + i);
        sums[0] += dot(x, x);
        sums[1] += dot(key, key);
        sums[2] += dot(x * weight, key);
    }
    UNROLL for (uint i = 0; i < 3; i++)
        sums[i] = group_sum(sums[i], &partial[i][0], tid);
    const float n = float(a.width);
    const float match = sums[2] * rsqrt(sums[0] / n + a.eps) * rsqrt(sums[1] / n + a.eps) * rsqrt(n);
    const float size = abs(match) < 1e-6f ? 1e-6f : abs(match);
    const float gate = sigmoid_of(size * rsqrt(size) * (as_type<uint>(match) >> 31 ? -1.0f : 1.0f));
    for (uint i = tid; i < n_quads; i += WIDE_GROUP)
        out[own + i] = fma(row_keys[STREAMS * n_quads + i], float4(gate), streams[own + i]);
}
