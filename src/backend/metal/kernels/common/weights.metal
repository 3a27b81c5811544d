// Decodes weights a piece at a time. Every kernel that reads a matrix goes through here, so a new
// type is one decoder and one line in FOR_EACH_TYPE.
#pragma once
#include "base.metal"

// GGUF's numbers.
enum {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q4_K = 12,
    TYPE_IQ2_XXS = 16,
    TYPE_BF16 = 30,
    TYPE_MXFP4 = 39,
};

// The type, its decoder, how many neighbouring pieces a lane takes so that they share the work on
// their scale, and whether it has offsets.
#define FOR_EACH_TYPE(X)                                                                           \
    X(TYPE_F32, decode_f32, 1, false)                                                              \
    X(TYPE_F16, decode_f16, 1, false)                                                              \
    X(TYPE_BF16, decode_bf16, 1, false)                                                            \
    X(TYPE_Q8_0, decode_q8_0, 1, false)                                                            \
    X(TYPE_Q2_K, decode_q2_k, 2, true)                                                             \
    X(TYPE_Q4_K, decode_q4_k, 2, true)                                                             \
    X(TYPE_IQ2_XXS, decode_iq2_xxs, 2, false)                                                      \
    X(TYPE_MXFP4, decode_mxfp4, 2, false)

// weight = scale * code - offset
struct coded_piece {
    piece codes;
    float scale, offset;
};

// Piece `side`, 0 or 1, of the 32 values from 32 * `pair` on.
struct piece_place {
    device const uchar *row;
    uint pair, side;
    threadgroup const uint4 *tables;
};

INLINE uint type_bit(uint type)
{
    return 1u << (type % 32);
}

// The host sizes `tables` by the same rule.
INLINE void stage_tables(uint types, device const uint4 *source, threadgroup uint4 *tables,
                         uint thread_index, uint n_threads)
{
    if (!(types & (type_bit(TYPE_IQ2_XXS) | type_bit(TYPE_MXFP4))))
        return;
    const uint n_bytes = types & type_bit(TYPE_IQ2_XXS) ? TABLES_END : TABLE_IQ2_SIGNS;
    for (uint i = thread_index; i < n_bytes / 16; i += n_threads)
        tables[i] = source[i];
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

INLINE coded_piece scaled(piece codes, float scale, float offset)
{
    coded_piece p;
    p.codes = codes;
    p.scale = scale;
    p.offset = offset;
    return p;
}

INLINE piece bytes_as_piece(uint4 words)
{
    piece p;
    UNROLL for (uint i = 0; i < 4; i++)
        p.quads[i] = float4(as_type<uchar4>(uint(words[i])));
    return p;
}

INLINE coded_piece decode_f32(piece_place at)
{
    device const float *values = (device const float *)at.row + 32 * at.pair + 16 * at.side;
    return scaled(load_piece(values), 1.0f, 0.0f);
}

INLINE coded_piece decode_f16(piece_place at)
{
    return scaled(load_half_piece(at.row + 64 * at.pair + 32 * at.side), 1.0f, 0.0f);
}

INLINE coded_piece decode_bf16(piece_place at)
{
    device const ushort4 *bits = (device const ushort4 *)(at.row + 64 * at.pair + 32 * at.side);
    piece p;
    UNROLL for (uint i = 0; i < 4; i++)
        p.quads[i] = as_type<float4>(uint4(bits[i]) << 16);
    return scaled(p, 1.0f, 0.0f);
}

INLINE coded_piece decode_q8_0(piece_place at)
{
    device const uchar *block = at.row + 34 * at.pair;
    device const packed_ushort4 *codes = (device const packed_ushort4 *)(block + 2 + 16 * at.side);
    piece p;
    UNROLL for (uint i = 0; i < 2; i++) {
        const ushort4 eight = ushort4(codes[i]);
        p.quads[2 * i] = float4(as_type<char4>(eight.xy));
        p.quads[2 * i + 1] = float4(as_type<char4>(eight.zw));
    }
    return scaled(p, float(*(device const half *)block), 0.0f);
}

// The K types mask their codes in place and divide the scale, which saves a shift for each word.
INLINE coded_piece decode_q2_k(piece_place at)
{
    device const uchar *block = at.row + 84 * (at.pair / 8);
    const uint j = at.pair % 8;
    const uint shift = 2 * (j % 4);
    const float2 factors = float2(*(device const half2 *)(block + 80));
    const uint nibbles = block[2 * j + at.side];
    const uint4 words =
        uint4(*(device const packed_uint4 *)(block + 16 + 32 * (j / 4) + 16 * at.side));
    return scaled(bytes_as_piece(words & (0x03030303u << shift)),
                  factors.x * as_type<float>((127 - shift) << 23) * float(nibbles & 15),
                  factors.y * float(nibbles >> 4));
}

INLINE coded_piece decode_q4_k(piece_place at)
{
    device const uint4 *block = (device const uint4 *)(at.row + 144 * (at.pair / 8));
    const uint j = at.pair % 8;
    const uint4 head = block[0];
    const float2 factors = float2(as_type<half2>(uint(head.x)));
    const uint4 bytes = head >> (8 * (j % 4));
    const uint scale = j < 4 ? bytes.y & 63 : (bytes.w & 15) | ((bytes.y >> 2) & 48);
    const uint minimum = j < 4 ? bytes.z & 63 : ((bytes.w >> 4) & 15) | ((bytes.z >> 2) & 48);
    const uint4 words = block[1 + 2 * (j / 2) + at.side];
    return scaled(bytes_as_piece(words & (j % 2 ? 0xf0f0f0f0u : 0x0f0f0f0fu)),
                  factors.x * (j % 2 ? 0.0625f : 1.0f) * float(scale), factors.y * float(minimum));
}

// The grid is kept as half floats and the signs are flipped in their bits: nothing is converted
// from an integer, which is slow beside a multiply-add.
INLINE coded_piece decode_iq2_xxs(piece_place at)
{
    device const uchar *block = at.row + 66 * (at.pair / 8);
    const ushort4 fields = ushort4(*(device const packed_ushort4 *)(block + 2 + 8 * (at.pair % 8)));
    const uchar2 indices = as_type<uchar2>(ushort(at.side ? fields.y : fields.x));
    const uint packed_signs = as_type<uint>(fields.zw);
    threadgroup const uint *sign_table =
        (threadgroup const uint *)(at.tables + TABLE_IQ2_SIGNS / 16);
    threadgroup const uint4 *grid = at.tables + TABLE_IQ2_GRID / 16;
    piece p;
    UNROLL for (uint i = 0; i < 2; i++) {
        const uint signs = sign_table[(packed_signs >> (14 * at.side + 7 * i)) & 127];
        const uint4 flips = uint4(signs << 6, signs << 4, signs << 2, signs) & 0x80008000u;
        const uint4 halves = grid[indices[i]] ^ flips;
        p.quads[2 * i] = float4(as_type<half4>(halves.xy));
        p.quads[2 * i + 1] = float4(as_type<half4>(halves.zw));
    }
    const float factor = float(*(device const half *)block) * 0.125f;
    return scaled(p, factor * float(2 * (packed_signs >> 28) + 1), 0.0f);
}

INLINE coded_piece decode_mxfp4(piece_place at)
{
    device const uchar *block = at.row + 17 * at.pair;
    threadgroup const float *table = (threadgroup const float *)(at.tables + TABLE_FP4 / 16);
    piece p;
    UNROLL for (uint i = 0; i < 4; i++) {
        const uchar4 bytes = uchar4(((device const packed_uchar4 *)(block + 1))[i]);
        const ushort4 codes = (ushort4(bytes) >> ushort(4 * at.side)) & ushort(15);
        p.quads[i] = float4(table[codes.x], table[codes.y], table[codes.z], table[codes.w]);
    }
    return scaled(p, scale_of_byte(block[0]), 0.0f);
}

// With a constant type, all branches but one fall away.
INLINE coded_piece decode_piece(uint type, piece_place at)
{
#define DECODE_AS(TYPE, decoder, span, has_offsets)                                                \
    if (type == TYPE)                                                                              \
        return decoder(at);
    FOR_EACH_TYPE(DECODE_AS)
    return scaled(zero_piece(), 0.0f, 0.0f);
}

// Values 16 * index to 16 * index + 15 of a row.
INLINE piece load_weights(uint type, device const uchar *row, uint index,
                          threadgroup const uint4 *tables)
{
    const piece_place at = {row, index / 2, index % 2, tables};
    coded_piece p = decode_piece(type, at);
    UNROLL for (uint i = 0; i < 4; i++)
        p.codes.quads[i] = fma(p.codes.quads[i], float4(p.scale), float4(-p.offset));
    return p.codes;
}
