// Matrix-vector products, for decoding: projections and experts.
//
// A SIMD group takes SIMD_ROWS rows. Its lanes stride along them, so that neighbours load
// neighbouring bytes, and each piece of the input is loaded once for all the rows. The order of a
// sum depends on the matrix's shape alone, never on how many tokens there are.
#include "common/weights.metal"

constant uint present_types [[function_constant(MATVEC_TYPES)]];
constant uint token_tile [[function_constant(MATVEC_TOKEN_TILE)]];

struct row_block {
    device const uchar *first;
    uint row_bytes, n_rows; // rows past n_rows repeat the last
    device const float *x;
    uint token_stride, n_tokens; // and so do tokens
    uint n_columns, lane, n_lanes;
    threadgroup const uint4 *tables;
};

// A component for each row.
struct block_sums {
    float4 tokens[MAX_TOKEN_TILE];
};

template <uint Type, uint Span, bool HasOffsets>
INLINE void add_products(row_block b, thread block_sums &sums)
{
    uint row_offsets[SIMD_ROWS];
    UNROLL for (uint r = 0; r < SIMD_ROWS; r++)
        row_offsets[r] = min(r, b.n_rows - 1) * b.row_bytes;
    for (uint run = b.lane; run < b.n_columns / (PIECE * Span); run += b.n_lanes) {
        UNROLL for (uint part = 0; part < Span; part++) {
            piece x[MAX_TOKEN_TILE];
            float x_sums[MAX_TOKEN_TILE];
            UNROLL for (uint t = 0; t < MAX_TOKEN_TILE; t++) {
                if (t >= token_tile)
                    continue;
                x[t] = load_piece(b.x + min(t, b.n_tokens - 1) * b.token_stride +
                                  PIECE * (run * Span + part));
                x_sums[t] =
                    sum_of((x[t].quads[0] + x[t].quads[1]) + (x[t].quads[2] + x[t].quads[3]));
            }
            UNROLL for (uint r = 0; r < SIMD_ROWS; r++) {
                const piece_place at = {b.first + row_offsets[r], Span == 2 ? run : run / 2,
                                        Span == 2 ? part : run % 2, b.tables};
                const coded_piece w = decode_piece(Type, at);
                UNROLL for (uint t = 0; t < MAX_TOKEN_TILE; t++) {
                    if (t >= token_tile)
                        continue;
                    float sum = fma(w.scale, dot_pieces(w.codes, x[t]), float(sums.tokens[t][r]));
                    if (HasOffsets)
                        sum = fma(-w.offset, x_sums[t], sum);
                    sums.tokens[t][r] = sum;
                }
            }
        }
    }
}

// `type` is the same for the whole SIMD group, and all its lanes get the sums.
INLINE block_sums multiply_block(uint type, row_block b)
{
    block_sums sums;
    UNROLL for (uint t = 0; t < MAX_TOKEN_TILE; t++)
        sums.tokens[t] = float4(0.0f);
#define MULTIPLY_AS(TYPE, decoder, span, has_offsets)                                              \
    if ((present_types & type_bit(TYPE)) && type == TYPE)                                          \
        add_products<TYPE, span, has_offsets>(b, sums);
    FOR_EACH_TYPE(MULTIPLY_AS)
    UNROLL for (uint t = 0; t < MAX_TOKEN_TILE; t++)
        if (t < token_tile)
            sums.tokens[t] = simd_sum(sums.tokens[t]);
    return sums;
}

// SIMD_ROWS rows from `row` on, of matrix `index` of a stack. Rows past the end repeat the last.
INLINE row_block block_of(constant matrix_args &m, device const uchar *bytes, uint index, uint row,
                          device const float *x, uint n_columns, uint lane,
                          threadgroup const uint4 *tables)
{
    row = min(row, m.n_rows - 1);
    row_block b;
    b.first = bytes + (ulong(index) * m.n_rows + row) * m.row_bytes;
    b.row_bytes = m.row_bytes;
    b.n_rows = m.n_rows - row;
    b.x = x;
    b.token_stride = 0;
    b.n_tokens = 1;
    b.n_columns = n_columns;
    b.lane = lane;
    b.n_lanes = SIMD_LANES;
    b.tables = tables;
    return b;
}

// Several matrices of any types times one input. Grid: token tile, block of rows, group. Tokens
// come first so that the tiles of a batch meet the same weights in the cache.
kernel void project_vectors(
    constant matvec_args &a [[buffer(0)]], device const uint4 *constants [[buffer(1)]],
    device const float *x [[buffer(2)]], device float *scratch [[buffer(3)]],
    device const uchar *w0 [[buffer(4)]], device const uchar *w1 [[buffer(5)]],
    device const uchar *w2 [[buffer(6)]], device const uchar *w3 [[buffer(7)]],
    device const uchar *w4 [[buffer(8)]], device const uchar *w5 [[buffer(9)]],
    device const uchar *w6 [[buffer(10)]], device const uchar *w7 [[buffer(11)]],
    threadgroup uint4 *tables [[threadgroup(0)]], uint3 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]], uint simd [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]])
{
    threadgroup float4 partial[MAX_TOKEN_TILE][NARROW_GROUP / SIMD_LANES];
    stage_tables(present_types, constants, tables, tid, NARROW_GROUP);

    uint i = 0;
    while (group.y >= a.segments[i].end_block)
        i++;
    constant matvec_segment &s = a.segments[i];
    device const uchar *low = i == 0 ? w0 : i == 1 ? w1 : i == 2 ? w2 : w3;
    device const uchar *high = i == 4 ? w4 : i == 5 ? w5 : i == 6 ? w6 : w7;

    const uint split_bits = s.n_splits / 2;
    const uint rows_per_block = (NARROW_GROUP / SIMD_LANES * SIMD_ROWS) >> split_bits;
    const uint first_row = (group.y - s.first_block) * rows_per_block;
    const uint first_token = group.x * token_tile;
    row_block b = block_of(s.weights, i < 4 ? low : high, group.z,
                           first_row + (simd >> split_bits) * SIMD_ROWS,
                           x + (ulong(first_token) * a.n_groups + group.z) * a.n_columns,
                           a.n_columns, tid & (s.n_splits * SIMD_LANES - 1), tables);
    b.token_stride = a.n_groups * a.n_columns;
    b.n_tokens = a.n_tokens - first_token;
    b.n_lanes = s.n_splits * SIMD_LANES;
    const block_sums sums = multiply_block(s.weights.type, b);
    UNROLL for (uint t = 0; t < MAX_TOKEN_TILE; t++)
        if (t < token_tile && lane == 0)
            partial[t][simd] = sums.tokens[t];
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Now a SIMD group is a token and a lane is a row.
    const uint row = first_row + lane;
    if (simd >= min(token_tile, b.n_tokens) || lane >= rows_per_block || row >= s.weights.n_rows)
        return;
    float sum = 0.0f;
    for (uint split = 0; split < s.n_splits; split++)
        sum += partial[simd][(lane / SIMD_ROWS << split_bits) + split][lane % SIMD_ROWS];
    const ulong out_row = ulong(first_token + simd) * a.n_groups + group.z;
    scratch[s.out_at + out_row * s.weights.n_rows + row] = sum;
}

// Gate, up and SwiGLU of the shared and the routed experts. Half of the SIMD groups take the gate.
// Grid: token, block of hidden values, slot.
kernel void experts_up(
    constant experts_args &a [[buffer(0)]], device const uint4 *constants [[buffer(1)]],
    device const float *x [[buffer(2)]], device const int *ids [[buffer(3)]],
    device float *hidden [[buffer(4)]], device const uchar *shared_gate [[buffer(5)]],
    device const uchar *shared_up [[buffer(6)]], device const uchar *routed_gate [[buffer(7)]],
    device const uchar *routed_up [[buffer(8)]], threadgroup uint4 *tables [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]])
{
    threadgroup float4 products[2 * UP_ROWS / SIMD_ROWS];
    const bool is_shared = group.z < a.n_shared;
    constant swiglu_args *expert = is_shared ? &a.shared : &a.routed;
    const uint first_row = group.y * UP_ROWS;
    if (first_row >= expert->gate.n_rows)
        return;
    const uint id = is_shared ? 0 : uint(ids[group.x * a.n_routed + group.z - a.n_shared]);
    stage_tables(present_types, constants, tables, tid, WIDE_GROUP);

    const uint simds_per_matrix = UP_ROWS / SIMD_ROWS;
    const bool is_gate = simd < simds_per_matrix;
    constant matrix_args *m = is_gate ? &expert->gate : &expert->up;
    device const uchar *gate = is_shared ? shared_gate : routed_gate;
    device const uchar *up = is_shared ? shared_up : routed_up;
    const row_block b =
        block_of(*m, is_gate ? gate : up, id, first_row + simd % simds_per_matrix * SIMD_ROWS,
                 x + ulong(group.x) * a.n_inputs, a.n_inputs, lane, tables);
    const block_sums sums = multiply_block(m->type, b);
    if (lane == 0)
        products[simd] = sums.tokens[0];
    threadgroup_barrier(mem_flags::mem_threadgroup);

    threadgroup const float *values = (threadgroup const float *)products;
    const ulong slot = ulong(group.x) * (a.n_shared + a.n_routed) + group.z;
    if (tid < UP_ROWS)
        hidden[slot * a.hidden_stride + first_row + tid] =
            swiglu_of(values[tid], values[UP_ROWS + tid], expert->limit);
}

// Every expert's down projection, a SIMD group each, and their weighted sum in slot order.
// Grid: token, block of rows.
kernel void experts_down(
    constant experts_args &a [[buffer(0)]], device const uint4 *constants [[buffer(1)]],
    device const float *hidden [[buffer(2)]], device const int *ids [[buffer(3)]],
    device const float *weights [[buffer(4)]], device const float *addend [[buffer(5)]],
    device float *out [[buffer(6)]], device const uchar *shared_down [[buffer(7)]],
    device const uchar *routed_down [[buffer(8)]], threadgroup uint4 *tables [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]],
    uint simd [[simdgroup_index_in_threadgroup]], uint n_simds [[simdgroups_per_threadgroup]],
    uint lane [[thread_index_in_simdgroup]])
{
    threadgroup float4 products[MAX_EXPERTS_USED + 1];
    stage_tables(present_types, constants, tables, tid, n_simds * SIMD_LANES);

    const uint n_slots = a.n_shared + a.n_routed;
    for (uint slot = simd; slot < n_slots; slot += n_simds) {
        const bool is_shared = slot < a.n_shared;
        constant swiglu_args *expert = is_shared ? &a.shared : &a.routed;
        const uint id = is_shared ? 0 : uint(ids[group.x * a.n_routed + slot - a.n_shared]);
        const row_block b =
            block_of(expert->down, is_shared ? shared_down : routed_down, id, group.y * SIMD_ROWS,
                     hidden + (ulong(group.x) * n_slots + slot) * a.hidden_stride,
                     expert->gate.n_rows, lane, tables);
        const block_sums sums = multiply_block(expert->down.type, b);
        if (lane == 0)
            products[slot] = sums.tokens[0];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const uint row = group.y * SIMD_ROWS + tid;
    if (tid >= SIMD_ROWS || row >= a.n_outputs)
        return;
    const ulong at = ulong(group.x) * a.n_outputs + row;
    float sum = a.n_shared ? float(products[0][tid]) : a.has_addend ? addend[at] : 0.0f;
    for (uint k = 0; k < a.n_routed; k++)
        sum = fma(weights[group.x * a.n_routed + k], float(products[a.n_shared + k][tid]), sum);
    out[at] = sum;
}
