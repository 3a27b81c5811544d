// Flash attention over packed rows: the query's norm and rotation, the scores, an online softmax
// and the weighted sum in one pass. A row is both key and value, so it is decoded once.
//
// A position's list is its window and then its compressed rows, each padded to whole tiles. Only
// rows on the list are read, and the order of every sum follows from the position alone.
//
// Latent attention has no window, sink or norm. Its rows are a head wide and then have a rotary
// key, which counts in the scores only.
#include "common/cache.metal"

constant uint head_width [[function_constant(ATTEND_WIDTH)]];
constant uint rotary_width [[function_constant(ATTEND_ROTARY)]];
constant uint window_format [[function_constant(ATTEND_WINDOW_FORMAT)]];
constant uint compressed_format [[function_constant(ATTEND_COMPRESSED_FORMAT)]];
constant uint is_latent [[function_constant(ATTEND_LATENT)]];
constant uint vector_heads [[function_constant(ATTEND_HEADS)]]; // 1 or 2

struct row_list {
    uint sequence_id, position, first_in_window;
    uint n_window, n_compressed, n_selected;
    uint window_tiles, n_tiles, n_splits;
};

INLINE row_list list_rows(constant attend_args &a, device const row_args *rows, uint row)
{
    row_list list;
    list.sequence_id = rows[row].sequence_id;
    list.position = rows[row].position;
    const uint window_end = list.position + 1 + (a.sees_ahead ? rows[row].n_after : 0);
    list.n_window = min(window_end, a.window_tokens);
    list.first_in_window = window_end - list.n_window + window_shift(a.window, rows, row);
    list.n_compressed = visible_rows(a.compressed, list.position);
    const uint block = is_latent ? a.block : 1;
    list.n_selected = min(list.n_compressed / block, a.top_k) * block;
    if (a.top_k)
        list.n_compressed = list.n_selected + list.n_compressed % block;
    list.window_tiles = divide_up(list.n_window, ROW_TILE);
    list.n_tiles = list.window_tiles + divide_up(list.n_compressed, ROW_TILE);
    list.n_splits = min(divide_up(list.n_tiles, a.split_tiles), a.n_splits);
    return list;
}

// The index in the cache of one of the list's compressed rows.
INLINE uint listed_row(constant attend_args &a, row_list list, device const uint *selection, uint entry)
{
    const uint block = is_latent ? a.block : 1;
    if (entry < list.n_selected)
        return selection[entry / block] * block + entry % block;
    return a.top_k ? list.position + 1 - list.n_compressed + entry : entry;
}

struct row_tile {
    device const uchar *base;
    uint format, n_rows;
    uint2 lane_offset; // of the lane's row from `base`: a ulong, which cannot be shuffled
};

// Without the lane's row.
INLINE row_tile tile_of(row_list list, uint index, device const uchar *rings,
                        device const uchar *pages)
{
    const bool in_window = !is_latent && index < list.window_tiles;
    const uint first = (in_window ? index : index - list.window_tiles) * ROW_TILE;
    row_tile tile;
    tile.base = in_window ? rings : pages;
    tile.format = in_window ? window_format : compressed_format;
    tile.n_rows = min((in_window ? list.n_window : list.n_compressed) - first, uint(ROW_TILE));
    return tile;
}

// The lane's row is `own_row` of the tile, or the last.
INLINE row_tile find_tile(constant attend_args &a, row_list list, uint index, uint own_row,
                          device const uint *page_table, device const uchar *rings,
                          device const uchar *pages, device const uint *selection)
{
    const bool in_window = !is_latent && index < list.window_tiles;
    row_tile tile = tile_of(list, index, rings, pages);
    const uint entry =
        (in_window ? index : index - list.window_tiles) * ROW_TILE + min(own_row, tile.n_rows - 1);
    const ulong offset =
        in_window
            ? ring_offset(a.window, list.sequence_id, list.first_in_window + entry)
            : paged_offset(a.compressed, page_table, list.sequence_id, listed_row(a, list, selection, entry));
    tile.lane_offset = as_type<uint2>(offset);
    return tile;
}

// All lanes must call this.
INLINE device const uchar *row_of(row_tile tile, uint index)
{
    return tile.base + as_type<ulong>(simd_shuffle(tile.lane_offset, ushort(index)));
}

// Zeros past the head's end.
INLINE piece load_head_piece(uint format, device const uchar *row, uint index)
{
    if (index * PIECE >= head_width)
        return zero_piece();
    return load_row_piece(format, head_width, rotary_width, row, index);
}

INLINE piece turn_piece(piece p, uint index, threadgroup const float2 *turns, float direction)
{
    UNROLL for (uint i = 0; i < 4; i++)
        if (!is_latent)
            p.quads[i] = turn_quad(p.quads[i], index * PIECE + 4 * i, head_width - rotary_width,
                                   rotary_width, turns, direction);
    return p;
}

enum {
    SPAN = SIMD_LANES * PIECE, // values that a SIMD group holds with a piece in each lane
    MAX_SPANS = MAX_ROW_WIDTH / SPAN,
    N_SIMDS = WIDE_GROUP / SIMD_LANES,
    SIMD_ENTRIES = ROW_TILE / N_SIMDS,         // of each tile, in attend_vector
    TILES_AT_ONCE = SIMD_LANES / SIMD_ENTRIES, // whose addresses it finds together
};

struct head_vector {
    piece spans[MAX_SPANS];
};

INLINE head_vector load_head(uint format, device const uchar *row, uint lane)
{
    head_vector v;
    UNROLL for (uint s = 0; s < MAX_SPANS; s++) {
        v.spans[s] = zero_piece();
        if (s * SPAN < head_width)
            v.spans[s] = load_head_piece(format, row, s * SIMD_LANES + lane);
    }
    return v;
}

// This lane's share of a . b
INLINE float dot_heads(head_vector a, head_vector b)
{
    float sum = dot_pieces(a.spans[0], b.spans[0]);
    UNROLL for (uint s = 1; s < MAX_SPANS; s++)
        if (s * SPAN < head_width)
            sum += dot_pieces(a.spans[s], b.spans[s]);
    return sum;
}

// rope(rms(head)), or a latent query as it is. Heads past the last repeat it.
INLINE head_vector load_query(constant attend_args &a, device const float *queries, ulong row,
                              uint head, threadgroup const float2 *turns, uint lane)
{
    device const float *values =
        queries + (row * a.n_heads + min(head, a.n_heads - 1)) * head_width;
    head_vector q = load_head(ROW_F32, (device const uchar *)values, lane);
    if (is_latent)
        return q;
    const float factor =
        a.raw_queries ? 1.0f : rsqrt(simd_sum(dot_heads(q, q)) / float(head_width) + a.eps);
    UNROLL for (uint s = 0; s < MAX_SPANS; s++)
        if (s * SPAN < head_width)
            q.spans[s] =
                turn_piece(scale_piece(q.spans[s], factor), s * SIMD_LANES + lane, turns, 1.0f);
    return q;
}

// A split's weighted sum, then a quad that starts with its top score and its denominator.
INLINE ulong partial_offset(constant attend_args &a, uint batch_row, uint head, uint split)
{
    return ((ulong(batch_row) * a.n_heads + head) * a.n_splits + split) * (head_width + 4);
}

INLINE float sink_of(constant attend_args &a, device const float *constants, uint head)
{
    return is_latent ? MASKED : constants[a.sinks_at + min(head, a.n_heads - 1)];
}

// A SIMD group's online softmax over its rows, with a component for each head.
struct running_heads {
    head_vector sums[2];
    float2 top, total;
};

// Both rows are loaded before either is reduced, so their waits overlap. All lanes must call this.
INLINE void add_two_rows(row_tile tile, uint first_lane, bool has_second,
                         thread const head_vector *q, float scale, uint lane,
                         thread running_heads &run)
{
    head_vector v[2];
    float4 scores = float4(0.0f); // both heads of the first row, then of the second
    UNROLL for (uint r = 0; r < 2; r++)
        v[r] = load_head(tile.format, row_of(tile, first_lane + r), lane);
    UNROLL for (uint i = 0; i < 4; i++)
        if (i % 2 < vector_heads)
            scores[i] = dot_heads(q[i % 2], v[i / 2]);
    scores = simd_sum(scores) * scale;
    const float2 top = max(run.top, max(scores.xy, scores.zw));
    if (any(top > run.top)) { // rare after the first few rows
        const float2 kept = exp(run.top - top);
        run.top = top;
        run.total *= kept;
        UNROLL for (uint h = 0; h < 2; h++)
            UNROLL for (uint s = 0; s < MAX_SPANS; s++)
                if (h < vector_heads && s * SPAN < head_width)
                    run.sums[h].spans[s] = scale_piece(run.sums[h].spans[s], kept[h]);
    }
    float4 weights = exp(scores - float4(top, top));
    if (!has_second) // it repeats the first
        weights.zw = float2(0.0f);
    run.total += weights.xy + weights.zw;
    UNROLL for (uint i = 0; i < 4; i++)
        UNROLL for (uint k = 0; k < 4 * MAX_SPANS; k++)
            if (i % 2 < vector_heads && k / 4 * SPAN < head_width)
                run.sums[i % 2].spans[k / 4].quads[k % 4] =
                    fma(v[i / 2].spans[k / 4].quads[k % 4], float4(weights[i]),
                        run.sums[i % 2].spans[k / 4].quads[k % 4]);
}

// For decoding with a window, and for head sizes that attend_matrix does not take. The SIMD groups
// share the heads and part the rows, and their sums meet in threadgroup memory. Only a long list is
// also split over threadgroups (flash decoding): split s has the tiles s, s + n_splits and so on.
// Grid: heads, split, row of the batch.
kernel void attend_vector(
    constant attend_args &a [[buffer(0)]], device const float *constants [[buffer(1)]],
    device const row_args *rows [[buffer(2)]], device const uint *page_table [[buffer(3)]],
    device const uchar *rings [[buffer(4)]], device const uchar *pages [[buffer(5)]],
    device const float *queries [[buffer(6)]], device const uint *selections [[buffer(7)]],
    device float *partials [[buffer(8)]], device float4 *out [[buffer(10)]],
    uint3 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]])
{
    threadgroup float2 turns[MAX_ROPE_PAIRS];
    threadgroup float4 states[N_SIMDS];
    threadgroup float4 sums[N_SIMDS / 2][SPAN / 4];
    const ulong row = a.first_row + group.z;
    const row_list list = list_rows(a, rows, uint(row));
    if (group.y >= list.n_splits)
        return;
    stage_turns(a.rope, constants, list.position, turns, tid);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const uint first_head = group.x * vector_heads;
    head_vector q[2];
    running_heads run;
    run.top = float2(MASKED);
    run.total = float2(0.0f);
    UNROLL for (uint h = 0; h < 2; h++) {
        if (h < vector_heads)
            q[h] = load_query(a, queries, row, first_head + h, turns, lane);
        UNROLL for (uint s = 0; s < MAX_SPANS; s++)
            run.sums[h].spans[s] = zero_piece();
    }
    const uint first_entry = simd * SIMD_ENTRIES;
    for (uint first = group.y; first < list.n_tiles; first += TILES_AT_ONCE * list.n_splits) {
        const uint own_tile = min(first + lane / SIMD_ENTRIES * list.n_splits, list.n_tiles - 1);
        const row_tile found = find_tile(a, list, own_tile, first_entry + lane % SIMD_ENTRIES,
                                         page_table, rings, pages, selections + row * a.top_k);
        for (uint i = 0; i < TILES_AT_ONCE && first + i * list.n_splits < list.n_tiles; i++) {
            row_tile tile = tile_of(list, first + i * list.n_splits, rings, pages);
            tile.lane_offset = found.lane_offset;
            for (uint e = 0; e < SIMD_ENTRIES && first_entry + e < tile.n_rows; e += 2)
                add_two_rows(tile, i * SIMD_ENTRIES + e, first_entry + e + 1 < tile.n_rows, q,
                             a.scale, lane, run);
        }
    }
    if (lane == 0)
        states[simd] = float4(run.top, run.total);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const bool is_whole = list.n_splits == 1;
    UNROLL for (uint h = 0; h < 2; h++) {
        const uint head = first_head + h;
        if (h >= vector_heads || head >= a.n_heads)
            continue;
        const float sink = is_whole ? sink_of(a, constants, head) : MASKED;
        const float own_top = lane < N_SIMDS ? float(states[lane][h]) : MASKED;
        const float own_total = lane < N_SIMDS ? float(states[lane][2 + h]) : 0.0f;
        const float top = max(simd_max(own_top), sink);
        const float total = simd_sum(own_total * exp(own_top - top));
        float share = exp(float(run.top[h]) - top);
        if (is_whole)
            share /= total + exp(sink - top);
        device float *partial = partials + partial_offset(a, group.z, head, group.y);
        if (!is_whole && tid == 0)
            *(device float2 *)(partial + head_width) = float2(top, total);
        UNROLL for (uint s = 0; s < MAX_SPANS; s++) {
            if (s * SPAN >= head_width)
                continue;
            const piece own = scale_piece(run.sums[h].spans[s], share);
            UNROLL for (uint turn = 0; turn < 2; turn++) {
                threadgroup_barrier(mem_flags::mem_threadgroup);
                UNROLL for (uint i = 0; i < 4; i++) {
                    threadgroup float4 *sum = &sums[simd / 2][4 * lane + i];
                    if (simd % 2 == 0 && turn == 0)
                        *sum = own.quads[i];
                    if (simd % 2 == 1 && turn == 1)
                        *sum += own.quads[i];
                }
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);
            const uint quad = s * SPAN / 4 + tid;
            const bool has_quad = tid < SPAN / 4 && 4 * quad < head_width;
            const uint at = tid % (SPAN / 4);
            const float4 sum = (sums[0][at] + sums[1][at]) + (sums[2][at] + sums[3][at]);
            if (has_quad && is_whole)
                out[(row * a.n_heads + head) * (head_width / 4) + quad] =
                    turn_quad(sum, 4 * quad, head_width - rotary_width, rotary_width, turns, -1.0f);
            else if (has_quad)
                ((device float4 *)partial)[quad] = sum;
        }
    }
}

// Joins the splits and the sink, and turns the result back. A thread is a quad.
// Grid: head, row of the batch.
kernel void attend_merge(
    constant attend_args &a [[buffer(0)]], device const float *constants [[buffer(1)]],
    device const row_args *rows [[buffer(2)]], device const float *partials [[buffer(3)]],
    device float4 *out [[buffer(4)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]])
{
    threadgroup float2 turns[MAX_ROPE_PAIRS];
    threadgroup float shares[SIMD_LANES];
    const ulong row = a.first_row + group.y;
    const row_list list = list_rows(a, rows, uint(row));
    const uint n_splits = list.n_splits;
    if (!is_latent && n_splits == 1) // attend_vector has finished it
        return;
    if (!is_latent)
        stage_turns(a.rope, constants, list.position, turns, tid);
    if (tid < SIMD_LANES) {
        float2 state = float2(MASKED, 0.0f);
        if (lane < n_splits)
            state = *(device const float2 *)(partials + head_width +
                                             partial_offset(a, group.y, group.x, lane));
        const float sink = sink_of(a, constants, group.x);
        const float top = max(simd_max(float(state.x)), sink);
        const float kept = exp(state.x - top);
        shares[lane] = kept / (simd_sum(kept * state.y) + exp(sink - top));
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    if (4 * tid >= head_width)
        return;
    float4 sum = float4(0.0f);
    for (uint split = 0; split < n_splits; split++)
        sum = fma(load_quad(partials + partial_offset(a, group.y, group.x, split), tid),
                  float4(shares[split]), sum);
    if (!is_latent)
        sum = turn_quad(sum, 4 * tid, head_width - rotary_width, rotary_width, turns, -1.0f);
    out[(row * a.n_heads + group.x) * (head_width / 4) + tid] = sum;
}

enum {
    BAND = 16, // rows staged at a time: a whole tile would fill the threadgroup's memory
    // Padded, so that the rows of a fragment lie in different banks.
    STRIDE = MATRIX_MAX_WIDTH + MAX_KEY_WIDTH + 8,
    SLICE = MATRIX_MAX_WIDTH / N_SIMDS, // a SIMD group's columns; it also has 8 of a rotary key
    SLICE_PIECES = SLICE / PIECE,
    HEAD_FRAGMENTS = MATRIX_HEADS / 8,
};

// The softmax may lag this far behind the top score, so that the sums are seldom rescaled.
#define TOP_SLACK 3.0f

struct matrix_memory {
    float4 staged[BAND * STRIDE / 8]; // the queries, then each band of rows, then the results
    float scores[N_SIMDS][MATRIX_HEADS * BAND];
    float diagonals[HEAD_FRAGMENTS][64];
    float factors[MATRIX_HEADS];
    half weights[MATRIX_HEADS * BAND];
    float2 turns[MAX_ROPE_PAIRS];
};

struct slice_queries {
    simdgroup_half8x8 fragments[HEAD_FRAGMENTS][SLICE / 8];
    simdgroup_half8x8 rotary[HEAD_FRAGMENTS];
};

struct slice_sums {
    simdgroup_float8x8 fragments[HEAD_FRAGMENTS][SLICE / 8];
};

INLINE bool has_key_slice(uint simd)
{
    return is_latent && 8 * simd < rotary_width;
}

// The rotary parts of the latent queries, a quad for each thread. They follow the latents.
INLINE void stage_rotary_queries(constant attend_args &a, device const float *heads, ulong row,
                                 uint first_head, threadgroup matrix_memory &memory, uint tid)
{
    const uint line = tid / (MAX_KEY_WIDTH / 4);
    const uint column = tid % (MAX_KEY_WIDTH / 4) * 4;
    if (column >= rotary_width)
        return;
    const ulong head = row * a.n_heads + min(first_head + line, a.n_heads - 1);
    const float4 v = load_quad(heads + (head + 1) * a.rotary_stride - rotary_width, column / 4);
    ((threadgroup half4 *)&memory.staged[0])[(line * STRIDE + MATRIX_MAX_WIDTH + column) / 4] =
        half4(turn_quad(v, column, 0, rotary_width, &memory.turns[0], 1.0f));
}

// A SIMD group's slices of the rows from `first` on. All lanes must call this.
INLINE void stage_band(row_tile tile, uint first, threadgroup half *staged, uint simd, uint lane)
{
    const uint own_piece = simd * SLICE_PIECES + lane % SLICE_PIECES;
    UNROLL for (uint eight = 0; eight < BAND; eight += 8) {
        const uint line = eight + lane / SLICE_PIECES;
        stage_piece(staged + line * STRIDE + own_piece * PIECE,
                    load_head_piece(tile.format, row_of(tile, first + line), own_piece));
    }
    if (!has_key_slice(simd))
        return;
    const uint quad = 2 * simd + lane % 2;
    ((threadgroup uint2 *)(staged + lane / 2 * STRIDE + MATRIX_MAX_WIDTH))[quad] =
        ((device const uint2 *)(row_of(tile, first + lane / 2) + 2 * head_width))[quad];
}

INLINE void score_band(thread const slice_queries &q, threadgroup const half *staged, uint simd,
                       threadgroup float *scores)
{
    threadgroup const half *slice = staged + simd * SLICE;
    UNROLL for (uint first = 0; first < BAND; first += 8) {
        simdgroup_float8x8 sums[HEAD_FRAGMENTS];
        UNROLL for (uint h = 0; h < HEAD_FRAGMENTS; h++)
            sums[h] = make_filled_simdgroup_matrix<float, 8>(0.0f);
        UNROLL for (uint k = 0; k < SLICE / 8; k++) {
            simdgroup_half8x8 keys;
            simdgroup_load(keys, slice + first * STRIDE + 8 * k, STRIDE, ulong2(0, 0), true);
            UNROLL for (uint h = 0; h < HEAD_FRAGMENTS; h++)
                simdgroup_multiply_accumulate(sums[h], q.fragments[h][k], keys, sums[h]);
        }
        if (has_key_slice(simd)) {
            simdgroup_half8x8 keys;
            simdgroup_load(keys, staged + first * STRIDE + MATRIX_MAX_WIDTH + 8 * simd, STRIDE,
                           ulong2(0, 0), true);
            UNROLL for (uint h = 0; h < HEAD_FRAGMENTS; h++)
                simdgroup_multiply_accumulate(sums[h], q.rotary[h], keys, sums[h]);
        }
        UNROLL for (uint h = 0; h < HEAD_FRAGMENTS; h++)
            simdgroup_store(sums[h], scores + 8 * h * BAND + first, BAND);
    }
}

// A fragment's layout is unspecified, so its rows are scaled by multiplying with a diagonal.
INLINE void add_band(threadgroup const matrix_memory &memory, threadgroup const half *slice,
                     uint lane, thread slice_sums &sums)
{
    if (simd_min(memory.factors[lane % MATRIX_HEADS]) < 1.0f) {
        UNROLL for (uint h = 0; h < HEAD_FRAGMENTS; h++) {
            simdgroup_float8x8 diagonal;
            simdgroup_load(diagonal, &memory.diagonals[h][0], 8);
            UNROLL for (uint k = 0; k < SLICE / 8; k++)
                simdgroup_multiply(sums.fragments[h][k], diagonal, sums.fragments[h][k]);
        }
    }
    UNROLL for (uint first = 0; first < BAND; first += 8) {
        simdgroup_half8x8 weights[HEAD_FRAGMENTS];
        UNROLL for (uint h = 0; h < HEAD_FRAGMENTS; h++)
            simdgroup_load(weights[h], &memory.weights[8 * h * BAND + first], BAND);
        UNROLL for (uint k = 0; k < SLICE / 8; k++) {
            simdgroup_half8x8 values;
            simdgroup_load(values, slice + first * STRIDE + 8 * k, STRIDE);
            UNROLL for (uint h = 0; h < HEAD_FRAGMENTS; h++)
                simdgroup_multiply_accumulate(sums.fragments[h][k], weights[h], values,
                                              sums.fragments[h][k]);
        }
    }
}

// A thread holds one head's score for one row of the band. Its `total` is that column's share.
struct softmax_state {
    float top, total;
};

INLINE void weigh_band(threadgroup matrix_memory &memory, uint n_rows, float scale, uint tid,
                       thread softmax_state &state)
{
    float score = 0.0f;
    UNROLL for (uint simd = 0; simd < N_SIMDS; simd++)
        if (simd * SLICE < head_width || has_key_slice(simd))
            score += memory.scores[simd][tid];
    score = tid % BAND < n_rows ? score * scale : MASKED;
    float top = score;
    UNROLL for (uint bit = 1; bit < BAND; bit *= 2)
        top = max(top, simd_shuffle_xor(top, ushort(bit)));
    float kept = 1.0f;
    if (top > state.top + TOP_SLACK) {
        kept = exp(state.top - top);
        state.top = top;
    }
    const half weight = half(exp(score - state.top));
    state.total = fma(state.total, kept, float(weight));
    memory.weights[tid] = weight;
    const uint head = tid / BAND;
    if (tid % BAND == 0) {
        memory.factors[head] = kept;
        memory.diagonals[head / 8][head % 8 * 9] = kept;
    }
}

// For prefill, and for the long lists of latent attention when decoding: the heads of one position
// share their rows, so they are the matrices' rows here. A SIMD group keeps its slice of the
// queries and of the sums in registers, and decodes that slice of each row. Splits and grid are as
// in attend_vector.
kernel void attend_matrix(
    constant attend_args &a [[buffer(0)]], device const float *constants [[buffer(1)]],
    device const row_args *rows [[buffer(2)]], device const uint *page_table [[buffer(3)]],
    device const uchar *rings [[buffer(4)]], device const uchar *pages [[buffer(5)]],
    device const float *queries [[buffer(6)]], device const uint *selections [[buffer(7)]],
    device float *out [[buffer(8)]], device const float *rotary_heads [[buffer(9)]],
    uint3 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]],
    uint simd [[simdgroup_index_in_threadgroup]], uint lane [[thread_index_in_simdgroup]])
{
    threadgroup matrix_memory memory;
    threadgroup half *staged = (threadgroup half *)&memory.staged[0];
    threadgroup half *slice = staged + simd * SLICE;
    const bool has_slice = simd * SLICE < head_width;
    const ulong row = a.first_row + group.z;
    const uint first_head = group.x * MATRIX_HEADS;
    const row_list list = list_rows(a, rows, uint(row));
    if (group.y >= list.n_splits)
        return;
    stage_turns(a.rope, constants, list.position, &memory.turns[0], tid);
    if (tid < HEAD_FRAGMENTS * 64)
        memory.diagonals[tid / 64][tid % 64] = 0.0f;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint h = simd; h < MATRIX_HEADS; h += N_SIMDS)
        stage_piece(staged + h * STRIDE + lane * PIECE,
                    load_query(a, queries, row, first_head + h, &memory.turns[0], lane).spans[0]);
    if (is_latent)
        stage_rotary_queries(a, rotary_heads, row, first_head, memory, tid);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    slice_queries q;
    slice_sums sums;
    UNROLL for (uint h = 0; h < HEAD_FRAGMENTS; h++) {
        UNROLL for (uint k = 0; k < SLICE / 8; k++) {
            simdgroup_load(q.fragments[h][k], slice + 8 * h * STRIDE + 8 * k, STRIDE);
            sums.fragments[h][k] = make_filled_simdgroup_matrix<float, 8>(0.0f);
        }
        if (is_latent)
            simdgroup_load(q.rotary[h], staged + 8 * h * STRIDE + MATRIX_MAX_WIDTH + 8 * simd,
                           STRIDE);
    }

    softmax_state state = {MASKED, 0.0f};
    for (uint index = group.y; index < list.n_tiles; index += list.n_splits) {
        const row_tile tile =
            find_tile(a, list, index, lane, page_table, rings, pages, selections + row * a.top_k);
        for (uint first = 0; first < tile.n_rows; first += BAND) {
            if (has_slice || has_key_slice(simd)) {
                simdgroup_barrier(mem_flags::mem_threadgroup);
                stage_band(tile, first, staged, simd, lane);
                simdgroup_barrier(mem_flags::mem_threadgroup);
                score_band(q, staged, simd, &memory.scores[simd][0]);
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);
            weigh_band(memory, tile.n_rows - first, a.scale, tid, state);
            threadgroup_barrier(mem_flags::mem_threadgroup);
            if (has_slice)
                add_band(memory, slice, lane, sums);
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    UNROLL for (uint bit = 1; bit < BAND; bit *= 2)
        state.total += simd_shuffle_xor(state.total, ushort(bit));
    const uint own_head = first_head + tid / BAND;
    const float sink = sink_of(a, constants, own_head);
    const float top = max(state.top, sink);
    const float kept = exp(state.top - top);
    if (tid % BAND == 0)
        memory.factors[tid / BAND] =
            a.leaves_partials ? 1.0f : kept / (kept * state.total + exp(sink - top));
    if (a.leaves_partials && tid % BAND == 0 && own_head < a.n_heads)
        *(device float2 *)(out + partial_offset(a, group.z, own_head, group.y) + head_width) =
            float2(state.top, state.total);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const uint own_piece = simd * SLICE_PIECES + lane % SLICE_PIECES;
    const uint own_line = lane / SLICE_PIECES;
    threadgroup float4 *results = &memory.staged[simd * 8 * SLICE / 4];
    UNROLL for (uint h = 0; h < HEAD_FRAGMENTS; h++) {
        UNROLL for (uint k = 0; k < SLICE / 8; k++)
            simdgroup_store(sums.fragments[h][k], (threadgroup float *)results + 8 * k, SLICE);
        simdgroup_barrier(mem_flags::mem_threadgroup);
        piece p;
        UNROLL for (uint i = 0; i < 4; i++)
            p.quads[i] = results[4 * lane + i] * memory.factors[8 * h + own_line];
        simdgroup_barrier(mem_flags::mem_threadgroup);
        const uint head = first_head + 8 * h + own_line;
        if (head >= a.n_heads || own_piece * PIECE >= head_width)
            continue;
        if (a.leaves_partials)
            store_piece(out + partial_offset(a, group.z, head, group.y) + own_piece * PIECE, p);
        else
            store_piece(out + (row * a.n_heads + head) * head_width + own_piece * PIECE,
                        turn_piece(p, own_piece, &memory.turns[0], -1.0f));
    }
}
