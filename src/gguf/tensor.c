/* The storage types. These decoders define the formats; every kernel is checked against them. */
#include "gguf/tensor.h"

#include "base/half.h"
#include "base/util.h"

#include <assert.h>
#include <errno.h>
#include <unistd.h>

const type_info *type_lookup(uint32_t type)
{
    static const type_info types[] = {
        [TYPE_F32] = {"F32", 1, 4},       [TYPE_F16] = {"F16", 1, 2},
        [TYPE_Q8_0] = {"Q8_0", 32, 34},   [TYPE_Q2_K] = {"Q2_K", 256, 84},
        [TYPE_Q4_K] = {"Q4_K", 256, 144}, [TYPE_IQ2_XXS] = {"IQ2_XXS", 256, 66},
        [TYPE_I32] = {"I32", 1, 4},       [TYPE_BF16] = {"BF16", 1, 2},
        [TYPE_MXFP4] = {"MXFP4", 32, 17},
    };
    return type < COUNT_OF(types) && types[type].name ? &types[type] : NULL;
}

bool tensor_read(const tensor *t, size_t offset, size_t size_bytes, void *out, error *err)
{
    assert(offset <= t->size_bytes && size_bytes <= t->size_bytes - offset);
    if (t->fd < 0) {
        memcpy(out, t->data + offset, size_bytes);
        return true;
    }
    for (size_t done = 0; done < size_bytes;) {
        size_t wanted = MIN_OF(size_bytes - done, (size_t)1 << 30); /* macOS refuses 2 GiB */
        ssize_t n =
            pread(t->fd, (uint8_t *)out + done, wanted, (off_t)(t->file_offset + offset + done));
        if (n == 0)
            return error_set(err, ERR_BAD_MODEL,
                             "the model file ends inside tensor %s; download it again to resume",
                             t->name);
        if (n < 0 && errno != EINTR)
            return error_set(err, ERR_IO, "cannot read tensor %s from the model file: %s", t->name,
                             strerror(errno));
        done += n > 0 ? (size_t)n : 0;
    }
    return true;
}

/* A half-float scale, then 32 signed bytes. */
static void decode_q8_0(const uint8_t *restrict block, float *restrict out)
{
    float scale = half_load(block);
    for (int i = 0; i < 32; i++)
        out[i] = scale * (float)(int8_t)block[2 + i];
}

/* A byte of scale and minimum for each 16 values, 64 bytes of codes, the units of both. */
static void decode_q2_k(const uint8_t *restrict block, float *restrict out)
{
    float scale_unit = half_load(block + 80);
    float minimum_unit = half_load(block + 82);
    for (size_t run = 0; run < 16; run++) {
        const uint8_t *codes = block + 16 + 32 * (run / 8) + 16 * (run % 2);
        float scale = scale_unit * (float)(block[run] & 15);
        float minimum = minimum_unit * (float)(block[run] >> 4);
        for (size_t i = 0; i < 16; i++)
            out[16 * run + i] = scale * (float)(codes[i] >> (run & 6) & 3) - minimum;
    }
}

/* The two units, 12 bytes with a 6-bit scale and minimum for each 32 values, the codes. */
static void decode_q4_k(const uint8_t *restrict block, float *restrict out)
{
    const uint8_t *packed = block + 4;
    for (size_t run = 0; run < 8; run++) {
        int s = run < 4 ? packed[run] & 63 : (packed[run + 4] & 15) | packed[run - 4] >> 6 << 4;
        int m = run < 4 ? packed[run + 4] & 63 : packed[run + 4] >> 4 | packed[run] >> 6 << 4;
        float scale = half_load(block) * (float)s;
        float minimum = half_load(block + 2) * (float)m;
        const uint8_t *codes = block + 16 + 32 * (run / 2);
        for (size_t i = 0; i < 32; i++)
            out[32 * run + i] = scale * (float)(codes[i] >> 4 * (run % 2) & 15) - minimum;
    }
}

/* A unit, then for each 32 values four grid indexes and a word: seven signs for each index, and a
 * 4-bit scale on top. The eighth sign makes the number of minus signs even. */
static void decode_iq2_xxs(const uint8_t *restrict block, float *restrict out)
{
    static const uint32_t sign_bit[8] = {1, 2, 4, 8, 16, 32, 64, 128};
    for (size_t run = 0; run < 8; run++) {
        const uint8_t *indexes = block + 2 + 8 * run;
        uint32_t word = load_u32(indexes + 4);
        float scale = half_load(block) * (float)(2 * (word >> 28) + 1) / 8;
        for (size_t j = 0; j < 4; j++, out += 8) {
            uint32_t signs = word >> 7 * j & 127;
            signs |= (uint32_t)__builtin_parity(signs) << 7;
            for (int i = 0; i < 8; i++) {
                int negative = (signs & sign_bit[i]) != 0;
                out[i] = scale * (float)(iq2_xxs_grid[indexes[j]][i] * (1 - 2 * negative));
            }
        }
    }
}

/* A scale byte, then values 0 to 15 in the low halves of 16 bytes and the rest in the high. */
static void decode_mxfp4(const uint8_t *restrict block, float *restrict out)
{
    float scale = scale_byte_to_float(block[0]);
    for (int i = 0; i < 16; i++) {
        out[i] = scale * e2m1_to_float(block[1 + i] & 15);
        out[16 + i] = scale * e2m1_to_float(block[1 + i] >> 4);
    }
}

void type_decode(tensor_type type, const void *blocks, float *out, size_t n)
{
    static void (*const decoders[])(const uint8_t *restrict, float *restrict) = {
        [TYPE_Q8_0] = decode_q8_0,       [TYPE_Q2_K] = decode_q2_k,   [TYPE_Q4_K] = decode_q4_k,
        [TYPE_IQ2_XXS] = decode_iq2_xxs, [TYPE_MXFP4] = decode_mxfp4,
    };
    const uint8_t *bytes = blocks;
    const type_info *info = type_lookup(type);
    assert(info && type != TYPE_I32 && n % (size_t)info->block_values == 0);
    if (type == TYPE_F32)
        memcpy(out, blocks, n * sizeof *out);
    else if (type == TYPE_F16)
        for (size_t i = 0; i < n; i++)
            out[i] = half_load(bytes + 2 * i);
    else if (type == TYPE_BF16)
        for (size_t i = 0; i < n; i++)
            out[i] = bfloat_to_float(load_u16(bytes + 2 * i));
    else
        for (size_t i = 0; i < n; i += (size_t)info->block_values, bytes += info->block_bytes)
            decoders[type](bytes, out + i);
}
