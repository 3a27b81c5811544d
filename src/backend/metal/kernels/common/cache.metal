// Where cache rows lie, how they are rotated, and their packed formats; plan/state.h defines them.
#pragma once
#include "base.metal"

enum { ROW_F32, ROW_FP8, ROW_FP4, ROW_F16, ROW_MXFP8, ROW_NVFP4 };
enum { FP8_BLOCK = 64, FP4_BLOCK = 32, MXFP8_BLOCK = 32, NVFP4_BLOCK = 16, MAX_ROPE_PAIRS = 64 };

INLINE ulong ring_offset(constant ring_args &ring, uint sequence_id, uint position)
{
    return ring.offset + sequence_id * ring.sequence_bytes + position % ring.capacity * ring.row_bytes;
}

// What to add to a position of the row's sequence, to find it in this window.
INLINE uint window_shift(constant ring_args &window, device const row_args *rows, uint row)
{
    return window.gap ? row + window.gap * (rows[row].n_sequences_before + 1) - rows[row].position : 0;
}

INLINE bool is_checkpointed(constant ring_args &ring, device const row_args &row)
{
    return row.checkpoint_sequence != 0 && row.position % TOKENS_A_PAGE >= ring.first_checkpointed;
}

INLINE ulong paged_offset(constant paged_args &cache, device const uint *page_table, uint sequence_id,
                          uint index)
{
    const ulong page = page_table[sequence_id * cache.pages_per_sequence + index / cache.rows_per_page];
    return page * cache.page_bytes + cache.offset + index % cache.rows_per_page * cache.row_bytes;
}

INLINE uint visible_rows(constant paged_args &cache, uint position)
{
    return cache.ratio ? (position + 1) / cache.ratio : 0;
}

// The cosine and sine for each pair; usable after the next barrier. Angles reach a million
// radians, which only the precise functions reduce.
INLINE void stage_turns(constant rope_args &rope, device const float *constants, uint position,
                        threadgroup float2 *turns, uint thread_index)
{
    if (thread_index >= rope.n_pairs)
        return;
    const float angle = float(position) * constants[rope.frequencies_at + thread_index];
    turns[thread_index] = float2(precise::cos(angle), precise::sin(angle));
}

// `v` is the quad that starts at `column` of a vector whose `n_rotary` values from `first_rotary`
// on turn. A direction of -1 turns them back.
INLINE float4 turn_quad(float4 v, uint column, uint first_rotary, uint n_rotary,
                        threadgroup const float2 *turns, float direction)
{
    if (column < first_rotary || column >= first_rotary + n_rotary)
        return v;
    const float2 a = turns[(column - first_rotary) / 2];
    const float2 b = turns[(column - first_rotary) / 2 + 1];
    return v * float4(a.x, a.x, b.x, b.x) + v.yxwz * float4(-a.y, a.y, -b.y, b.y) * direction;
}

// Of 128 values, a quad in each lane.
INLINE float4 hadamard(float4 v, uint lane)
{
    v = float4(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
    v = float4(v.xy + v.zw, v.xy - v.zw);
    UNROLL for (uint bit = 1; bit < SIMD_LANES; bit *= 2)
        v = simd_shuffle_xor(v, ushort(bit)) + v * (lane & bit ? -1.0f : 1.0f);
    return v * 0.08838834764831845f;
}

struct minifloat {
    float top, least_maximum;
    uint mantissa_bits, least_exponent, sign_bit, block_values;
};

INLINE minifloat e4m3()
{
    const minifloat f = {448.0f, 1e-4f, 3, 121, 0x80, FP8_BLOCK};
    return f;
}

INLINE minifloat e2m1()
{
    const minifloat f = {6.0f, 6.0f * FLT_MIN, 1, 127, 0x8, FP4_BLOCK};
    return f;
}

struct rounded_quad {
    uint4 codes;
    float4 values; // what the codes stand for
    uint scale_byte;
};

// For sizes within the format's range.
INLINE rounded_quad nearest_quad(float4 x, minifloat f)
{
    const uint4 octaves = max(as_type<uint4>(x) >> 23, uint4(f.least_exponent));
    const float4 steps = rint(x * as_type<float4>((254 + f.mantissa_bits - octaves) << 23));
    const rounded_quad r = {((octaves - f.least_exponent) << f.mantissa_bits) + uint4(steps),
                            steps * as_type<float4>((octaves - f.mantissa_bits) << 23), 0};
    return r;
}

// As round_quad(), without the values. A product with the scale's inverse would round some the
// other way.
INLINE rounded_quad round_nvfp4(float4 v)
{
    const float4 sizes = abs(v);
    float largest = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), 6.0f / 512.0f);
    UNROLL for (uint bit = 1; bit < NVFP4_BLOCK / 4; bit *= 2)
        largest = max(largest, simd_shuffle_xor(largest, ushort(bit)));
    const rounded_quad scale = nearest_quad(float4(min(largest / 6.0f, 448.0f)), e4m3());
    rounded_quad r = nearest_quad(min(sizes / scale.values, float4(6.0f)), e2m1());
    r.codes |= (as_type<uint4>(v) >> 31) << 3;
    r.scale_byte = scale.codes.x;
    return r;
}

// Neighbouring lanes hold a block, and all lanes must call this. A block that is not finite gets
// the infinite scale and zero codes, so that the fault reaches the logits.
INLINE rounded_quad round_quad(float4 v, minifloat f)
{
    const uint4 bits = as_type<uint4>(v);
    const uint4 magnitudes = bits & 0x7fffffffu;
    uint largest = max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
    for (uint bit = 1; bit < f.block_values / 4; bit *= 2)
        largest = max(largest, simd_shuffle_xor(largest, ushort(bit)));
    largest = max(largest, as_type<uint>(f.least_maximum));

    rounded_quad r;
    if (largest >= 0x7f800000u) {
        r.codes = uint4(0u);
        r.values = float4(NAN);
        r.scale_byte = 255;
        return r;
    }
    r.scale_byte = (largest + 0x3fffffffu - as_type<uint>(f.top)) >> 23;
    const float4 x = as_type<float4>(magnitudes) * as_type<float>((254 - r.scale_byte) << 23);
    const rounded_quad nearest = nearest_quad(x, f);
    const float4 rounded = nearest.values * scale_of_byte(r.scale_byte);
    r.codes = nearest.codes | (bits >> 31) * f.sign_bit;
    r.values = as_type<float4>(as_type<uint4>(rounded) | (bits & 0x80000000u));
    return r;
}

// Moved into half floats, the codes are 256 times too small.
INLINE float4 e4m3_quad(uint word)
{
    const uint2 spread = uint2(word << 8, word) & 0xff00ff00u;
    const uint2 halves = (spread & 0x80008000u) | ((spread >> 1) & 0x3f803f80u);
    const float4 shuffled = float4(as_type<half4>(halves));
    return float4(shuffled.x, shuffled.z, shuffled.y, shuffled.w);
}

// Moved into E4M3, the codes are 64 times too small.
INLINE piece load_nvfp4_piece(uint width, device const uchar *row, uint index)
{
    const uint2 words = ((device const uint2 *)row)[index];
    const float scale = e4m3_quad(row[width / 2 + index]).x * (256.0f * 256.0f * 64.0f);
    piece p;
    UNROLL for (uint i = 0; i < 4; i++) {
        uint codes = (words[i / 2] >> (16 * (i % 2))) & 0xffffu;
        codes = (codes | codes << 8) & 0x00ff00ffu;
        codes = codes | codes << 4;
        p.quads[i] = e4m3_quad((codes & 0x08080808u) << 4 | (codes & 0x07070707u) << 2) * scale;
    }
    return p;
}

// Piece `index` of a row in any format but ROW_FP4.
INLINE piece load_row_piece(uint format, uint width, uint n_rotary, device const uchar *row,
                            uint index)
{
    const uint column = index * PIECE;
    const uint n_codes = width - n_rotary;
    if (format == ROW_F32)
        return load_piece((device const float *)row + column);
    if (format == ROW_F16)
        return load_half_piece(row + 2 * column);
    if (format == ROW_NVFP4)
        return load_nvfp4_piece(width, row, index);
    if (format == ROW_FP8 && column >= n_codes)
        return load_half_piece(row + 2 * column - n_codes);
    const uint4 words = ((device const uint4 *)row)[index];
    const uint scale_at = format == ROW_FP8 ? n_rotary + column / FP8_BLOCK : column / MXFP8_BLOCK;
    const float scale = 256.0f * scale_of_byte(row[width + scale_at]);
    piece p;
    UNROLL for (uint i = 0; i < 4; i++)
        p.quads[i] = e4m3_quad(words[i]) * scale;
    return p;
}
