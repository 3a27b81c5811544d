/* Products with the block types, on inputs rounded to bytes. Few inputs are multiplied with each
 * slice as it is unpacked. For more, a panel is unpacked once into the cache and multiplied in
 * tiles. Both add the same terms in the same order. */
#ifndef RORQUAL_BACKEND_CPU_FAST_BLOCK_PRODUCTS_H
#define RORQUAL_BACKEND_CPU_FAST_BLOCK_PRODUCTS_H

#include "backend/cpu/fast/slices.h"
#include "base/util.h"

enum {
    TILE_ROWS = N_REGISTERS / 8,
    TILE_INPUTS = 4,
    STREAM_INPUTS = 2,
    PASS_SLICES = 4096 / SLICE_VALUES, /* a tile's inputs for this many fit the first cache */
    PREFETCH_BYTES = 2048,
};

INLINE const void *input_of(const product *p, int i)
{
    return p->inputs + (p->picks ? p->picks[i] : i) * p->input_bytes;
}

/* Returns the scale. A run that is not finite gets a scale that is not. */
INLINE float round_run(const float *x, int8_t *codes)
{
    const float carrier = 0x1.8p23F; /* its last bit is worth 1 */
    int32_t largest = 0;
    for (int i = 0; i < 32; i++)
        largest = MAX_OF(largest, (int32_t)(float_to_bits(x[i]) & 0x7fffffffU));
    float scale = float_from_bits((uint32_t)largest) / 127;
    float inverse = scale > 0x1p-126F ? 1 / scale : 0;
    for (int i = 0; i < 32; i++)
        codes[i] = (int8_t)float_to_bits(x[i] * inverse + carrier);
    return scale;
}

/* From four values of each of eight vectors in a row, to the order of unpack_iq2_xxs(). */
INLINE void order_for_grid(vbits codes[8])
{
    static const uint8_t across[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    vbits halves[2][4];
    UNROLLED
    for (int j = 0; j < 8; j++)
        halves[j % 2][j / 2] = codes[j];
    UNROLLED
    for (int half = 0; half < 2; half++) {
        v_transpose(halves[half]);
        UNROLLED
        for (int j = 0; j < 4; j++)
            codes[4 * half + j] = v_shuffle(halves[half][j], v_sections(across, 0));
        v_transpose(codes + 4 * half);
    }
}

static void quantise(tensor_type type, const float *x, int n, void *out)
{
    for (slice *s = out; n > 0; n -= SLICE_VALUES, s++) {
        int8_t codes[LANES][32];
        float scales[LANES];
        for (int lane = 0; lane < LANES; lane++, x += 32)
            scales[lane] = round_run(x, codes[lane]);
        s->scale = v_load(scales);
        vbits sums[2] = {{0}};
        for (int half = 0; half < 2; half++) {
            load_runs((const uint8_t *)codes + 16 * half, 32, 1, s->codes + 4 * half);
            for (int j = 0; j < 4; j++)
                sums[half] = v_dot(sums[half], v_bytes(1), s->codes[4 * half + j]);
            s->extra[half] = -s->scale * v_to_floats(sums[half]);
        }
        if (!has_minimums(type))
            s->extra[0] = (vfloat)((sums[0] + sums[1]) * (uint32_t)-code_bias(type));
        if (type == TYPE_IQ2_XXS)
            order_for_grid(s->codes);
    }
}

/* How many vectors' products can be added in 16 bits: 32767 / (2 * 127 * the largest code). */
INLINE int paired_run(tensor_type type)
{
    if (!PAIRED_DOT)
        return 1;
    return type == TYPE_Q4_K ? 8 : type == TYPE_MXFP4 ? 4 : type == TYPE_Q2_K ? 2 : 1;
}

/* Adds the products of one run of vectors, from vector j on. */
INLINE vbits dot_run(tensor_type type, vbits sum, const slice *w, const slice *x, int j)
{
#if PAIRED_DOT
    if (moves_signs(type))
        return v_dot(sum, v_magnitudes(w->codes[j]), v_negate_where(x->codes[j], w->codes[j]));
    vshort pairs = v_pairs(w->codes[j], x->codes[j]);
    UNROLLED
    for (int i = 1; i < paired_run(type); i++)
        pairs += v_pairs(w->codes[j + i], x->codes[j + i]);
    return v_add_pairs(sum, pairs);
#else
    (void)type;
    return v_dot(sum, w->codes[j], x->codes[j]);
#endif
}

INLINE vbits first_sum(tensor_type type, const slice *x)
{
    return code_bias(type) ? (vbits)x->extra[0] : (vbits){0};
}

INLINE vfloat add_scaled(tensor_type type, vfloat total, vbits sum, const slice *w, const slice *x)
{
    total = v_fma(v_to_floats(sum), w->scale * x->scale, total);
    if (has_minimums(type))
        total = v_fma(w->extra[1], x->extra[1], v_fma(w->extra[0], x->extra[0], total));
    return total;
}

INLINE void prefetch_ahead(const uint8_t *p, size_t size_bytes)
{
    UNROLLED
    for (size_t at = 0; at < size_bytes; at += 64)
        __builtin_prefetch(p + PREFETCH_BYTES + at);
}

INLINE void stream_rows(tensor_type type, const product *p, int n_inputs)
{
    for (int r = 0; r < p->n_rows; r++) {
        const uint8_t *block = p->weights + r * p->row_bytes;
        const slice *x[STREAM_INPUTS];
        vfloat totals[STREAM_INPUTS] = {{0}};
        UNROLLED
        for (int i = 0; i < n_inputs; i++)
            x[i] = input_of(p, i);
        for (int n = p->n_columns / FAST_COLUMNS; n > 0; n--, block += stored_bytes(type)) {
            prefetch_ahead(block, stored_bytes(type));
            UNROLLED
            for (int part = 0; part < SLICES_PER_BLOCK; part++) {
                slice w;
                unpack(type, block, part, p->grid, &w);
                UNROLLED
                for (int i = 0; i < n_inputs; i++) {
                    vbits sum = first_sum(type, x[i]);
                    UNROLLED
                    for (int j = 0; j < 8; j += paired_run(type))
                        sum = dot_run(type, sum, &w, x[i], j);
                    totals[i] = add_scaled(type, totals[i], sum, &w, x[i]++);
                }
            }
        }
        UNROLLED
        for (int i = 0; i < n_inputs; i++)
            p->out[i * p->out_stride + r] = v_sum(totals[i]);
    }
}

/* Into [tile][slice][row of the tile]. The last tile is filled up with copies of the last row. */
INLINE void unpack_panel(tensor_type type, const product *p, slice *panel)
{
    int n_slices = p->n_columns / SLICE_VALUES;
    for (int r = 0; r < DIV_UP(p->n_rows, TILE_ROWS) * TILE_ROWS; r++) {
        const uint8_t *block = p->weights + MIN_OF(r, p->n_rows - 1) * p->row_bytes;
        slice *s = panel + (r - r % TILE_ROWS) * n_slices + r % TILE_ROWS;
        for (int n = p->n_columns / FAST_COLUMNS; n > 0; n--, block += stored_bytes(type)) {
            prefetch_ahead(block, stored_bytes(type));
            UNROLLED
            for (int part = 0; part < SLICES_PER_BLOCK; part++, s += TILE_ROWS)
                unpack(type, block, part, p->grid, s);
        }
    }
}

INLINE void multiply_tile(tensor_type type, const slice *w, const slice *const *x, int n_inputs,
                          int first, int end, vfloat totals[][TILE_INPUTS])
{
    for (int s = first; s < end; s++) {
        const slice *rows = w + s * TILE_ROWS;
        vbits sums[TILE_ROWS][TILE_INPUTS];
        UNROLLED
        for (int k = 0; k < TILE_ROWS * n_inputs; k++)
            sums[k % TILE_ROWS][k / TILE_ROWS] = first_sum(type, x[k / TILE_ROWS] + s);
        UNROLLED
        for (int j = 0; j < 8; j += paired_run(type)) {
            UNROLLED
            for (int k = 0; k < TILE_ROWS * n_inputs; k++) {
                int r = k % TILE_ROWS;
                int i = k / TILE_ROWS;
                sums[r][i] = dot_run(type, sums[r][i], rows + r, x[i] + s, j);
                KEEP_IN_REGISTER(sums[r][i]);
            }
        }
        UNROLLED
        for (int k = 0; k < TILE_ROWS * n_inputs; k++) {
            int r = k % TILE_ROWS;
            int i = k / TILE_ROWS;
            totals[r][i] = add_scaled(type, totals[r][i], sums[r][i], rows + r, x[i] + s);
        }
    }
}

INLINE void multiply_panel(tensor_type type, const product *p, int first_input, int n_inputs)
{
    int n_slices = p->n_columns / SLICE_VALUES;
    const slice *x[TILE_INPUTS];
    vfloat totals[PANEL_ROWS][TILE_INPUTS];
    memset(totals, 0, sizeof totals);
    UNROLLED
    for (int i = 0; i < n_inputs; i++)
        x[i] = input_of(p, first_input + i);
    for (int first = 0; first < n_slices; first += PASS_SLICES)
        for (int r = 0; r < p->n_rows; r += TILE_ROWS)
            multiply_tile(type, (const slice *)p->scratch + r * n_slices, x, n_inputs, first,
                          MIN_OF(first + PASS_SLICES, n_slices), totals + r);
    for (int i = 0; i < n_inputs; i++)
        for (int r = 0; r < p->n_rows; r++)
            p->out[(first_input + i) * p->out_stride + r] = v_sum(totals[r][i]);
}

INLINE void multiply_blocks(tensor_type type, const product *p)
{
    if (p->n_inputs == 1) {
        stream_rows(type, p, 1);
    } else if (p->n_inputs == 2) {
        stream_rows(type, p, 2);
    } else {
        unpack_panel(type, p, p->scratch);
        int i = 0;
        for (; i + TILE_INPUTS <= p->n_inputs; i += TILE_INPUTS)
            multiply_panel(type, p, i, TILE_INPUTS);
        if (p->n_inputs & 2)
            multiply_panel(type, p, i, 2);
        if (p->n_inputs & 1)
            multiply_panel(type, p, p->n_inputs - 1, 1);
    }
}

#endif
