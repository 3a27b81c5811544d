// The small tasks that follow a layer's first projection, side by side in one dispatch: norms, the
// window and latent rows, and the compressors with their pooling, norm, rotation and packing.
#include "common/cache.metal"

struct pending_pair {
    float4 value, score;
};

// The step's own positions are taken from its inputs, since another threadgroup is still storing
// them. `back` counts positions before the row's.
INLINE pending_pair load_pending(constant row_task &task, device const float *constants,
                                 device const float *scratch, device const row_args *rows,
                                 device const uchar *rings, uint row, uint back, uint quad_index)
{
    const uint in_width = task.overlap ? 2 * task.width : task.width;
    const uint position = rows[row].position - back;
    pending_pair pair;
    if (back <= row && rows[row - back].sequence_id == rows[row].sequence_id) {
        device const float *inputs = scratch + ulong(row - back) * in_width;
        device const float *ape = constants + task.ape_at + position % task.pages.ratio * in_width;
        pair.value = load_quad(inputs + task.in_at, quad_index);
        pair.score = load_quad(inputs + task.scores_at, quad_index) + load_quad(ape, quad_index);
    } else {
        device const float *saved =
            (device const float *)(rings + ring_offset(task.ring, rows[row].sequence_id, position));
        pair.value = load_quad(saved, quad_index);
        pair.score = load_quad(saved + in_width, quad_index);
    }
    return pair;
}

// One quad of the group that ends at this row, by an online softmax in each channel.
INLINE float4 pool_group(constant row_task &task, device const float *constants,
                         device const float *scratch, device const row_args *rows,
                         device const uchar *rings, uint row, uint quad_index)
{
    const uint ratio = task.pages.ratio;
    const uint n_positions = task.overlap ? min(2 * ratio, rows[row].position + 1) : ratio;
    float4 top = float4(MASKED);
    float4 total = float4(0.0f);
    float4 sum = float4(0.0f);
    for (uint back = 0; back < n_positions; back++) {
        const uint first_quad = task.overlap && back < ratio ? task.width / 4 : 0;
        const pending_pair pair =
            load_pending(task, constants, scratch, rows, rings, row, back, first_quad + quad_index);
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
INLINE void store_row(constant row_task &task, uint row_bytes, float4 v, device uchar *row, uint tid)
{
    const uint column = 4 * tid;
    uint used_bytes = 4 * task.width;
    if (task.format == ROW_FP4 || task.format == ROW_NVFP4) {
        const uint block = task.format == ROW_FP4 ? FP4_BLOCK : NVFP4_BLOCK;
        if (task.kind == TASK_COMPRESS)
            v = hadamard(v, tid);
        const rounded_quad r = task.format == ROW_FP4 ? round_quad(v, e2m1()) : round_nvfp4(v);
        if (column < task.width)
            ((device ushort *)row)[tid] =
                ushort(r.codes.x | r.codes.y << 4 | r.codes.z << 8 | r.codes.w << 12);
        if (column < task.width && column % block == 0)
            row[task.width / 2 + column / block] = uchar(r.scale_byte);
        used_bytes = task.width / 2 + task.width / block;
    } else if (task.format == ROW_MXFP8) {
        minifloat f = e4m3();
        f.block_values = MXFP8_BLOCK;
        const rounded_quad r = round_quad(v, f);
        if (column < task.width)
            ((device uchar4 *)row)[tid] = uchar4(r.codes);
        if (column < task.width && column % MXFP8_BLOCK == 0)
            row[task.width + column / MXFP8_BLOCK] = uchar(r.scale_byte);
        used_bytes = task.width + task.width / MXFP8_BLOCK;
    } else if (task.format == ROW_FP8) {
        const uint n_rotary = 2 * task.rope.n_pairs;
        const uint n_codes = task.width - n_rotary;
        const rounded_quad r = round_quad(select(float4(0.0f), v, bool4(column < n_codes)), e4m3());
        if (column < n_codes)
            ((device uchar4 *)row)[tid] = uchar4(r.codes);
        else if (column < task.width)
            *(device half4 *)(row + 2 * column - n_codes) = half4(v);
        if (column < n_codes && column % FP8_BLOCK == 0)
            row[task.width + n_rotary + column / FP8_BLOCK] = uchar(r.scale_byte);
        used_bytes = task.width + n_rotary + divide_up(n_codes, FP8_BLOCK);
    } else if (task.format == ROW_F16) {
        if (column < task.width)
            ((device half4 *)row)[tid] = half4(v);
        used_bytes = 2 * task.width;
    } else if (column < task.width) {
        ((device float4 *)row)[tid] = v;
    }
    if (used_bytes + tid < row_bytes)
        row[used_bytes + tid] = 0;
}

// The addition that may come first has sum_runs' order, and a thread reads back only its own sums.
INLINE void normalise_row(constant row_task &task, device const float *constants,
                          device float *scratch, uint row, threadgroup float *partial, uint tid)
{
    const uint n_quads = task.width / 4;
    device float *own = scratch + ulong(row) * task.width;
    device const float *addends = scratch + task.addends_at + ulong(row) * task.n_addends * task.width;
    float squares = 0.0f;
    for (uint i = tid; i < n_quads; i += WIDE_GROUP) {
        float4 v = load_quad(own + task.in_at, i);
        for (uint run = 0; run < task.n_addends; run++)
            v += load_quad(addends, run * n_quads + i);
        if (task.n_addends)
            ((device float4 *)(own + task.sum_at))[i] = v;
        squares += dot(v, v);
    }
    const float factor = rsqrt(group_sum(squares, partial, tid) / float(task.width) + task.eps);
    device const float *sum = own + (task.n_addends ? task.sum_at : task.in_at);
    for (uint i = tid; i < n_quads; i += WIDE_GROUP)
        ((device float4 *)(own + task.out_at))[i] =
            load_quad(sum, i) * factor * load_quad(constants + task.norm_at, i);
}

// Thread i holds quad i, and all threads must call this. `partial` has room for two group sums.
INLINE float4 normalise_quad(constant row_task &task, device const float *constants, float4 v,
                             threadgroup float *partial, uint tid)
{
    const bool is_normed = 4 * tid < task.n_normed;
    if (task.bias_at) {
        const float total = group_sum(is_normed ? sum_of(v) : 0.0f, partial, tid);
        v -= is_normed ? total / float(task.n_normed) : 0.0f;
    }
    const float squares =
        group_sum(is_normed ? dot(v, v) : 0.0f, partial + WIDE_GROUP / SIMD_LANES, tid);
    if (!is_normed)
        return v;
    v = v * rsqrt(squares / float(task.n_normed) + task.eps) *
        load_quad(constants + task.norm_at, tid);
    if (task.bias_at)
        v += load_quad(constants + task.bias_at, tid);
    return v;
}

// Grid: row, task. A prefill step outruns the pending ring, so it saves in a dispatch of its own.
kernel void run_row_tasks(
    constant rows_args &a [[buffer(0)]], device const float *constants [[buffer(1)]],
    device const row_args *rows [[buffer(2)]], device const uint *page_table [[buffer(3)]],
    device float *scratch [[buffer(4)]], device uchar *rings [[buffer(5)]],
    device uchar *pages [[buffer(6)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]], uint simd [[simdgroup_index_in_threadgroup]])
{
    threadgroup float partial[2 * WIDE_GROUP / SIMD_LANES];
    threadgroup float2 turns[MAX_ROPE_PAIRS];
    constant row_task &task = a.tasks[group.y];
    const uint row = group.x;
    if (task.kind == TASK_NORM) {
        if (a.makes_rows)
            normalise_row(task, constants, scratch, row, partial, tid);
        return;
    }

    const uint n_quads = task.width / 4;
    const uint sequence_id = rows[row].sequence_id;
    const uint position = rows[row].position;
    const bool compresses = task.kind == TASK_COMPRESS;
    for (uint copy = 0; copy < 2 && compresses && a.saves_pending; copy++) {
        if (copy == 0 ? rows[row].n_after >= task.ring.capacity : !is_checkpointed(task.ring, rows[row]))
            continue;
        const uint to_sequence_id = copy == 0 ? sequence_id : rows[row].checkpoint_sequence;
        device float4 *saved = (device float4 *)(rings + ring_offset(task.ring, to_sequence_id, position));
        const uint n_in = task.overlap ? 2 * n_quads : n_quads;
        for (uint i = tid; i < n_in; i += WIDE_GROUP) {
            const pending_pair pair = load_pending(task, constants, scratch, rows, rings, row, 0, i);
            saved[i] = pair.value;
            saved[n_in + i] = pair.score;
        }
    }
    const uint ratio = max(task.pages.ratio, 1u);
    if (!a.makes_rows || (position + 1) % ratio != 0)
        return;

    stage_turns(task.rope, constants, position + 1 - ratio, turns, tid);
    float4 v = float4(0.0f);
    if (tid < n_quads && compresses)
        v = pool_group(task, constants, scratch, rows, rings, row, tid);
    else if (tid < n_quads)
        v = load_quad(scratch + task.in_at + ulong(row) * task.width, tid);
    v = normalise_quad(task, constants, v, partial, tid);
    if (simd * SIMD_LANES >= n_quads)
        return;
    v = turn_quad(v, 4 * tid, task.first_rotary, 2 * task.rope.n_pairs, turns, 1.0f);
    if (task.kind != TASK_KV_STORE) {
        const ulong offset = paged_offset(task.pages, page_table, sequence_id, position / task.pages.ratio);
        store_row(task, task.pages.row_bytes, v, pages + offset, tid);
        return;
    }
    const ulong places[3] = {
        ring_offset(task.ring, sequence_id, position),
        ring_offset(task.ring, rows[row].checkpoint_sequence, position),
        ring_offset(task.long_window, 0, position + window_shift(task.long_window, rows, row))};
    const bool wanted[3] = {rows[row].n_after < task.ring.capacity,
                            is_checkpointed(task.ring, rows[row]), task.long_window.gap != 0};
    for (uint i = 0; i < 3; i++)
        if (wanted[i])
            store_row(task, task.ring.row_bytes, v, rings + places[i], tid);
}
