// The small jobs that follow a layer's first projection, side by side in one dispatch: norms, the
// window row, and the compressors with their pooling, norm, rotation and packing.
#include "common/cache.metal"

struct pending_pair {
    float4 value, score;
};

// The step's own positions are taken from its inputs, since another threadgroup is still storing
// them. `back` counts positions before the row's.
INLINE pending_pair load_pending(constant row_job &job, device const float *constants,
                                 device const float *scratch, device const row_args *rows,
                                 device const uchar *rings, uint row, uint back, uint quad_index)
{
    const uint in_width = job.overlap ? 2 * job.width : job.width;
    const uint position = rows[row].position - back;
    pending_pair pair;
    if (back <= row && rows[row - back].slot == rows[row].slot) {
        device const float *inputs = scratch + ulong(row - back) * in_width;
        device const float *ape = constants + job.ape_at + position % job.pages.ratio * in_width;
        pair.value = load_quad(inputs + job.in_at, quad_index);
        pair.score = load_quad(inputs + job.scores_at, quad_index) + load_quad(ape, quad_index);
    } else {
        device const float *saved =
            (device const float *)(rings + ring_offset(job.ring, rows[row].slot, position));
        pair.value = load_quad(saved, quad_index);
        pair.score = load_quad(saved + in_width, quad_index);
    }
    return pair;
}

// One quad of the group that ends at this row, by an online softmax in each channel.
INLINE float4 pool_group(constant row_job &job, device const float *constants,
                         device const float *scratch, device const row_args *rows,
                         device const uchar *rings, uint row, uint quad_index)
{
    const uint ratio = job.pages.ratio;
    const uint n_positions = job.overlap ? min(2 * ratio, rows[row].position + 1) : ratio;
    float4 top = float4(MASKED);
    float4 total = float4(0.0f);
    float4 sum = float4(0.0f);
    for (uint back = 0; back < n_positions; back++) {
        const uint first_quad = job.overlap && back < ratio ? job.width / 4 : 0;
        const pending_pair pair =
            load_pending(job, constants, scratch, rows, rings, row, back, first_quad + quad_index);
        const float4 next_top = max(top, pair.score);
        const float4 kept = exp(top - next_top);
        const float4 weight = exp(pair.score - next_top);
        total = fma(total, kept, weight);
        sum = fma(sum, kept, pair.value * weight);
        top = next_top;
    }
    return sum / total;
}

// Thread i holds quad i. Whole SIMD groups must call this.
INLINE void store_row(constant row_job &job, uint row_bytes, float4 v, device uchar *row, uint tid)
{
    const uint column = 4 * tid;
    uint used_bytes = 4 * job.width;
    if (job.format == ROW_FP4) {
        const rounded_quad r = round_quad(hadamard(v, tid), e2m1());
        ((device ushort *)row)[tid] =
            ushort(r.codes.x | r.codes.y << 4 | r.codes.z << 8 | r.codes.w << 12);
        if (column % FP4_BLOCK == 0)
            row[job.width / 2 + column / FP4_BLOCK] = uchar(r.scale_byte);
        used_bytes = job.width / 2 + job.width / FP4_BLOCK;
    } else if (job.format == ROW_FP8) {
        const uint n_rotary = 2 * job.rope.n_pairs;
        const uint n_codes = job.width - n_rotary;
        const rounded_quad r = round_quad(select(float4(0.0f), v, bool4(column < n_codes)), e4m3());
        if (column < n_codes)
            ((device uchar4 *)row)[tid] = uchar4(r.codes);
        else if (column < job.width)
            *(device half4 *)(row + 2 * column - n_codes) = half4(v);
        if (column < n_codes && column % FP8_BLOCK == 0)
            row[job.width + n_rotary + column / FP8_BLOCK] = uchar(r.scale_byte);
        used_bytes = job.width + n_rotary + divide_up(n_codes, FP8_BLOCK);
    } else if (column < job.width) {
        ((device float4 *)row)[tid] = v;
    }
    if (used_bytes + tid < row_bytes)
        row[used_bytes + tid] = 0;
}

// Grid: row, job. A prefill step outruns the pending ring, so it saves in a dispatch of its own.
kernel void run_row_jobs(constant rows_args &a [[buffer(0)]],
                         device const float *constants [[buffer(1)]],
                         device const row_args *rows [[buffer(2)]],
                         device const uint *page_table [[buffer(3)]],
                         device float *scratch [[buffer(4)]], device uchar *rings [[buffer(5)]],
                         device uchar *pages [[buffer(6)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]],
                         uint simd [[simdgroup_index_in_threadgroup]],
                         uint lane [[thread_index_in_simdgroup]])
{
    threadgroup float partial[WIDE_GROUP / SIMD_LANES];
    threadgroup float2 turns[MAX_ROPE_PAIRS];
    constant row_job &job = a.jobs[group.y];
    const uint row = group.x;
    const uint n_quads = job.width / 4;
    device const float *input = scratch + job.in_at + ulong(row) * job.width;
    device const float *norm_weights = constants + job.norm_at;

    if (job.kind == JOB_NORM) {
        if (!a.makes_rows)
            return;
        float squares = 0.0f;
        for (uint i = tid; i < n_quads; i += WIDE_GROUP)
            squares += dot(load_quad(input, i), load_quad(input, i));
        const float factor =
            rsqrt(group_sum(squares, partial, simd, lane) / float(job.width) + job.eps);
        device float4 *out = (device float4 *)(scratch + job.out_at + ulong(row) * job.width);
        for (uint i = tid; i < n_quads; i += WIDE_GROUP)
            out[i] = load_quad(input, i) * factor * load_quad(norm_weights, i);
        return;
    }

    const uint slot = rows[row].slot;
    const uint position = rows[row].position;
    const bool compresses = job.kind == JOB_COMPRESS;
    device uchar *ring_row = rings + ring_offset(job.ring, slot, position);
    if (compresses && a.saves_pending && row + job.ring.capacity >= a.n_rows) {
        const uint n_in = job.overlap ? 2 * n_quads : n_quads;
        for (uint i = tid; i < n_in; i += WIDE_GROUP) {
            const pending_pair pair = load_pending(job, constants, scratch, rows, rings, row, 0, i);
            ((device float4 *)ring_row)[i] = pair.value;
            ((device float4 *)ring_row)[n_in + i] = pair.score;
        }
    }
    if (!a.makes_rows || (compresses && (position + 1) % job.pages.ratio != 0))
        return;

    stage_turns(job.rope, constants, compresses ? position + 1 - job.pages.ratio : position, turns,
                tid);
    float4 v = float4(0.0f);
    if (tid < n_quads && compresses)
        v = pool_group(job, constants, scratch, rows, rings, row, tid);
    else if (tid < n_quads)
        v = load_quad(input, tid);
    const float factor =
        rsqrt(group_sum(dot(v, v), partial, simd, lane) / float(job.width) + job.eps);
    if (simd * SIMD_LANES >= n_quads)
        return;
    if (tid < n_quads)
        v = turn_quad(v * factor * load_quad(norm_weights, tid), 4 * tid,
                      job.width - 2 * job.rope.n_pairs, turns, 1.0f);
    device uchar *out =
        compresses ? pages + paged_offset(job.pages, page_table, slot, position / job.pages.ratio)
                   : ring_row;
    store_row(job, compresses ? job.pages.row_bytes : job.ring.row_bytes, v, out, tid);
}

// Moves window rows between a sequence's ring and the longer one that a prefill step works in.
// Grid: position.
kernel void copy_ring_rows(constant ring_copy_args &a [[buffer(0)]],
                           device uchar *rings [[buffer(1)]],
                           uint index [[threadgroup_position_in_grid]],
                           uint tid [[thread_index_in_threadgroup]])
{
    const uint position = a.first_position + index;
    device const uint4 *from =
        (device const uint4 *)(rings + ring_offset(a.from, a.slot, position));
    device uint4 *to = (device uint4 *)(rings + ring_offset(a.to, a.slot, position));
    for (uint i = tid; i < a.from.row_bytes / 16; i += SIMD_LANES)
        to[i] = from[i];
}
