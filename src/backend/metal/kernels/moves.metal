// Kernels that only copy or add: between values, and to and from rings.
#include "common/cache.metal"

// Grid: column, output.
kernel void gather_rows(constant uint &width [[buffer(0)]],
                        device const uint *outputs [[buffer(1)]],
                        device const uint *values [[buffer(2)]], device uint *out [[buffer(3)]],
                        uint2 place [[thread_position_in_grid]])
{
    if (place.x < width)
        out[ulong(place.y) * width + place.x] = values[ulong(outputs[place.y]) * width + place.x];
}

// The runs of a row, added in order to the base if there is one, times a factor. Grid: column, row.
kernel void sum_runs(constant sum_args &a [[buffer(0)]], device const float *base [[buffer(1)]],
                     device const float *runs [[buffer(2)]], device float *out [[buffer(3)]],
                     uint2 place [[thread_position_in_grid]])
{
    if (place.x >= a.width)
        return;
    const ulong row = place.y;
    float sum = a.has_base ? base[row * a.width + place.x] : -0.0f;
    for (uint i = 0; i < a.n_runs; i++)
        sum += runs[(row * a.n_runs + i) * a.width + place.x];
    out[row * a.out_stride + place.x] = sum * a.factor;
}

// Grid: column, row.
kernel void state_store_rows(constant state_args &a [[buffer(0)]],
                          device const row_args *rows [[buffer(1)]],
                          device const uint *values [[buffer(2)]],
                          device uchar *rings [[buffer(3)]],
                          uint2 place [[thread_position_in_grid]])
{
    if (place.x >= a.width)
        return;
    device const row_args &row = rows[place.y];
    const uint value = values[ulong(place.y) * a.width + place.x];
    if (row.n_after < a.ring.capacity)
        ((device uint *)(rings + ring_offset(a.ring, row.sequence_id, row.position)))[place.x] = value;
    if (is_checkpointed(a.ring, row))
        ((device uint *)(rings + ring_offset(a.ring, row.checkpoint_sequence, row.position)))[place.x] =
            value;
}

// Grid: column, row.
kernel void state_load_rows(constant state_args &a [[buffer(0)]],
                        device const row_args *rows [[buffer(1)]],
                        device const uint *values [[buffer(2)]],
                        device const uchar *rings [[buffer(3)]], device uint *out [[buffer(4)]],
                        uint2 place [[thread_position_in_grid]])
{
    if (place.x >= a.width)
        return;
    const ulong row = place.y;
    const uint position = rows[row].position;
    uint recalled = 0;
    if (row_follows(rows, place.y))
        recalled = values[(row - 1) * a.width + place.x];
    else if (position > 0)
        recalled = ((device const uint *)(rings + ring_offset(a.ring, rows[row].sequence_id,
                                                              position - 1)))[place.x];
    out[row * a.width + place.x] = recalled;
}

// Copies each sequence's history from its ring to the long window. Grid: row; only a sequence's
// first row works.
kernel void load_window_history(constant history_args &a [[buffer(0)]],
                                device const row_args *rows [[buffer(1)]],
                                device uchar *rings [[buffer(2)]],
                                uint row [[threadgroup_position_in_grid]],
                                uint tid [[thread_index_in_threadgroup]])
{
    if (row_follows(rows, row))
        return;
    const uint end = rows[row].position, shift = window_shift(a.long_window, rows, row);
    const uint n_quads = a.stored.row_bytes / 16;
    for (uint i = tid; i < min(end, a.long_window.gap - 1) * n_quads; i += WIDE_GROUP) {
        const uint position = end - 1 - i / n_quads;
        device const uint4 *from =
            (device const uint4 *)(rings + ring_offset(a.stored, rows[row].sequence_id, position));
        device uint4 *to = (device uint4 *)(rings + ring_offset(a.long_window, 0, position + shift));
        to[i % n_quads] = from[i % n_quads];
    }
}
