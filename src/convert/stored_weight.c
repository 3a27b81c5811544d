#include "convert/stored_weight.h"

#include "base/half.h"
#include "base/util.h"
#include "gguf/gguf.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { FP8_TILE = 128, FP4_RUN = 32, NAME_ROOM = GGUF_MAX_NAME_BYTES + 32 };

/* DeepSeek's, and that of transformers. */
static const char *const scale_suffixes[] = {".scale", ".weight_scale_inv"};

static const stored_tensor *sibling(const safetensors *s, const char *name, const char *suffix,
                                    const char *other_suffix)
{
    const char *dot = strrchr(name, '.');
    char other[NAME_ROOM];
    if (!dot || strcmp(dot, suffix) != 0)
        return NULL;
    snprintf(other, sizeof other, "%.*s%s", (int)(dot - name), name, other_suffix);
    return safetensors_find(s, other);
}

bool stored_is_scale(const safetensors *s, const stored_tensor *t)
{
    return sibling(s, t->data.name, scale_suffixes[0], ".weight") ||
           sibling(s, t->data.name, scale_suffixes[1], ".weight");
}

static bool has_scales(const stored_weight *w, int64_t n_rows, int64_t n_columns)
{
    const stored_tensor *s = w->scales;
    return s && w->values->data.n_matrices == 1 && s->data.n_matrices == 1 &&
           s->data.n_rows == n_rows && s->data.n_columns == n_columns &&
           (s->dtype == DTYPE_E8M0 || s->dtype == DTYPE_BYTES ||
            (s->dtype == DTYPE_F32 && w->values->dtype == DTYPE_E4M3));
}

bool stored_weight_open(const safetensors *s, const stored_tensor *values, stored_weight *out,
                        error *err)
{
    static const tensor_type types[] = {
        [DTYPE_F32] = TYPE_F32,  [DTYPE_F16] = TYPE_F16,    [DTYPE_BF16] = TYPE_BF16,
        [DTYPE_I32] = TYPE_I32,  [DTYPE_I64] = TYPE_I32,    [DTYPE_E4M3] = TYPE_F32,
        [DTYPE_E8M0] = TYPE_F32, [DTYPE_BYTES] = TYPE_MXFP4};
    const tensor *t = &values->data;
    *out = (stored_weight){values, NULL, types[values->dtype], t->n_columns};
    for (size_t i = 0; i < COUNT_OF(scale_suffixes) && !out->scales; i++)
        out->scales = sibling(s, t->name, ".weight", scale_suffixes[i]);
    bool ok = !out->scales && values->dtype != DTYPE_E8M0;
    if (values->dtype == DTYPE_E4M3)
        ok = has_scales(out, DIV_UP(t->n_rows, FP8_TILE), DIV_UP(t->n_columns, FP8_TILE));
    if (values->dtype == DTYPE_BYTES) {
        out->n_columns *= 2;
        ok = out->n_columns % FP4_RUN == 0 && has_scales(out, t->n_rows, out->n_columns / FP4_RUN);
    }
    return ok || error_set(err, ERR_BAD_MODEL,
                           "%s and its scales do not go together: FP8 needs one for each 128 x 128 "
                           "values, FP4 an F8_E8M0 for each 32, and other types none",
                           t->name);
}

/* NaN stays NaN, for the writer to refuse. */
static void decode_fp8_row(const stored_weight *w, const uint8_t *codes, const uint8_t *scales,
                           float *out)
{
    for (int64_t tile = 0; tile * FP8_TILE < w->n_columns; tile++) {
        float scale = w->scales->dtype == DTYPE_F32 ? float_from_bits(load_u32(scales + 4 * tile))
                                                    : scale_byte_to_float(scales[tile]);
        for (int64_t i = tile * FP8_TILE; i < MIN_OF((tile + 1) * FP8_TILE, w->n_columns); i++) {
            unsigned magnitude = codes[i] & 0x7f;
            uint16_t half = (uint16_t)((codes[i] & 0x80) << 8 | magnitude << 7);
            out[i] = magnitude == 0x7f ? NAN : 256 * half_to_float(half) * scale;
        }
    }
}

/* The checkpoint pairs neighbours in a byte, and MXFP4 pairs values 16 apart. */
static void repack_fp4(const uint8_t *codes, const uint8_t *scales, size_t n_blocks, uint8_t *out)
{
    for (size_t block = 0; block < n_blocks; block++, codes += FP4_RUN / 2) {
        *out++ = scales[block];
        for (int i = 0; i < FP4_RUN / 4; i++) {
            *out++ = (uint8_t)((codes[i] & 15) | (codes[8 + i] & 15) << 4);
            *out++ = (uint8_t)(codes[i] >> 4 | (codes[8 + i] & 0xf0));
        }
    }
}

static bool narrow_integers(const stored_tensor *t, const uint8_t *bytes, size_t n, int64_t limit,
                            int32_t *out, error *err)
{
    for (size_t i = 0; i < n; i++) {
        int64_t number = (int32_t)load_u32(bytes + 4 * i);
        if (t->dtype == DTYPE_I64)
            memcpy(&number, bytes + 8 * i, sizeof number);
        if (number < 0 || number >= limit)
            return error_set(err, ERR_BAD_MODEL, "%s names expert %lld, and there are %lld",
                             t->data.name, (long long)number, (long long)limit);
        out[i] = (int32_t)number;
    }
    return true;
}

static bool read_rows(const stored_tensor *t, int64_t first, int64_t n, void *out, error *err)
{
    size_t row_bytes = t->data.row_bytes;
    return tensor_read(&t->data, (size_t)first * row_bytes, (size_t)n * row_bytes, out, err);
}

bool stored_weight_read(const stored_weight *w, int64_t first_row, int64_t n_rows, int64_t limit,
                        void *out, error *err)
{
    if (!w->scales && w->type != TYPE_I32)
        return read_rows(w->values, first_row, n_rows, out, err);
    int64_t tile_rows = w->type == TYPE_F32 ? FP8_TILE : 1, first_tile = first_row / tile_rows;
    int64_t n_tiles = DIV_UP(first_row + n_rows, tile_rows) - first_tile;
    size_t row_bytes = w->values->data.row_bytes, n_values = (size_t)(n_rows * w->n_columns);
    size_t tile_bytes = w->scales ? w->scales->data.row_bytes : 0;
    uint8_t *codes = malloc((size_t)n_rows * row_bytes + (size_t)n_tiles * tile_bytes);
    if (!codes)
        return error_no_memory(err);
    uint8_t *scales = codes + (size_t)n_rows * row_bytes;
    bool ok = read_rows(w->values, first_row, n_rows, codes, err) &&
              (!w->scales || read_rows(w->scales, first_tile, n_tiles, scales, err));
    if (ok && !w->scales)
        ok = narrow_integers(w->values, codes, n_values, limit, out, err);
    else if (ok && w->type == TYPE_MXFP4)
        repack_fp4(codes, scales, n_values / FP4_RUN, out);
    else
        for (int64_t row = 0; ok && row < n_rows; row++)
            decode_fp8_row(w, codes + row * row_bytes,
                           scales + ((first_row + row) / FP8_TILE - first_tile) * tile_bytes,
                           (float *)out + row * w->n_columns);
    free(codes);
    return ok;
}
