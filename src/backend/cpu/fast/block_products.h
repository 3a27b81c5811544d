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
    STREAM_INPUTS = 8,                 /* where tiles overtake, measured on Zen 3 */
    PASS_SLICES = 2048 / SLICE_VALUES, /* a tile's inputs for this many fit the first cache */
    PREFETCH_BYTES = 2048,
};

INLINE const void *input_of(const product *p, int i)
{
    return p->inputs + (p->picks ? p->picks[i] : i) * p->input_bytes;
}

/* With PAIRED_DOT, the products of this many vectors are added up in 16 bits. */
INLINE int paired_run(tensor_type type)
{
    return PAIRED_DOT && type != TYPE_Q8_0 && type != EXPANDED ? 8 : 1;
}

/* Which of a run's values is byte `byte` of vector j; see unpack_iq2_xxs(). */
INLINE int value_at(tensor_type type, int j, int byte)
{
    return type == TYPE_IQ2_XXS ? 8 * byte + j : 4 * j + byte;
}

INLINE vfloat v_abs(vfloat x)
{
    return (vfloat)((vbits)x & 0x7fffffffU);
}

/* The least scale at which no weights can overflow 16 bits. Codes are not negative, so the worst
 * sum takes the largest code for the inputs of one sign, and 0 for the others. On normal inputs
 * this makes the step up to a quarter coarser, as one scale for 256 values would, and it saves
 * between a quarter and a third of the instructions. */
INLINE vfloat paired_scale(tensor_type type, const vfloat *x)
{
    int largest_code = type == TYPE_Q2_K   ? 45
                       : type == TYPE_Q4_K ? 15
                       : type == TYPE_Q5_K ? 31
                                           : 2 * code_bias(type);
    int run = paired_run(type), n_groups = 16 / run, group_values = 2 * run;
    vfloat worst = {0};
    UNROLLED
    for (int group = 0; group < n_groups; group++) {
        vfloat sum = {0};
        vfloat sizes = {0};
        UNROLLED
        for (int k = 0; k < group_values; k++) {
            vfloat value = x[value_at(type, group / 2 * run + k / 2, group % 2 * 2 + k % 2)];
            sum += value;
            sizes += v_abs(value);
        }
        worst = v_max(worst, sizes + v_abs(sum));
    }
    float room = 32767.0F / (float)MIN_OF(largest_code, 255) - (float)run; /* less the rounding */
    return worst * (0.5F / room);
}

/* A run that is not finite gets a scale that is not, so the fault reaches the result. */
INLINE void quantise_slice(tensor_type type, const float *values, slice *s)
{
    const float carrier = 0x1.8p23F; /* its last bit is worth 1 */
    vfloat x[32];
    UNROLLED
    for (int i = 0; i < 32; i += 4) {
        vbits four[4];
        load_runs((const uint8_t *)(values + i), 32 * sizeof(float), 1, four);
        UNROLLED
        for (int k = 0; k < 4; k++)
            x[i + k] = (vfloat)four[k];
    }
    vfloat largest[4] = {{0}};
    vfloat poison[4] = {{0}};
    for (int i = 0; i < 32; i++) {
        largest[i % 4] = v_max(largest[i % 4], v_abs(x[i]));
        poison[i % 4] = v_fma(x[i], (vfloat){0}, poison[i % 4]);
    }
    vfloat scale = v_max(v_max(largest[0], largest[1]), v_max(largest[2], largest[3])) / 127;
    if (PAIRED_DOT)
        scale = v_max(scale, paired_scale(type, x));
    vfloat inverse = 1 / v_max(scale, v_splat(0x1p-126F));
    s->scale = scale + ((poison[0] + poison[1]) + (poison[2] + poison[3]));
    vbits sums[2] = {{0}};
    UNROLLED
    for (int j = 0; j < 8; j++) {
        vbits codes = {0};
        UNROLLED
        for (int byte = 0; byte < 4; byte++)
            codes |= ((vbits)v_fma(x[value_at(type, j, byte)], inverse, v_splat(carrier)) & 255)
                     << 8 * byte;
        sums[j / 4] = v_dot(sums[j / 4], v_bytes(1), codes);
        s->codes[j] = codes;
    }
    s->extra[0] = has_minimums(type) ? -scale * v_to_floats(sums[0])
                                     : (vfloat)((sums[0] + sums[1]) * (uint32_t)-code_bias(type));
    s->extra[1] = has_minimums(type) ? -scale * v_to_floats(sums[1])
                                     : (vfloat)(sums[1] * (uint32_t)code_bias(type));
}

/* Adds the products of vector j. A paired run stays in 16 bits until add_scaled(). The sum
 * is unsigned because the codes of a run that is not finite may make it wrap. */
INLINE vbits dot_step(tensor_type type, vbits sum, vbits w, vbits x, int j)
{
#if PAIRED_DOT
    if (paired_run(type) > 1)
        return j == 0 ? (vbits)v_pairs(w, x) : (vbits)((vushort)sum + (vushort)v_pairs(w, x));
#endif
    (void)type;
    (void)j;
    return v_dot(sum, w, x);
}

INLINE vbits first_sum(tensor_type type, const slice *x)
{
    return code_bias(type) ? (vbits)x->extra[0] : (vbits){0};
}

INLINE vfloat add_scaled(tensor_type type, vfloat total, vbits sum, const slice *w, const slice *x)
{
#if PAIRED_DOT
    if (paired_run(type) > 1)
        sum = v_add_pairs(first_sum(type, x), (vshort)sum);
#endif
    total = v_fma(v_to_floats(sum), w->scale * x->scale, total);
    if (has_minimums(type))
        total = v_fma(w->extra[1], x->extra[1], v_fma(w->extra[0], x->extra[0], total));
    return total;
}

/* After vector j. */
INLINE vfloat add_first_half(tensor_type type, vfloat total, vbits sum, const slice *w,
                             const slice *x, int j)
{
    if (type != EXPANDED || j != 3)
        return total;
    return v_fma(v_to_floats(sum + (vbits)x->extra[1]), w->extra[0] * x->scale, total);
}

INLINE void prefetch_ahead(const uint8_t *p, size_t size_bytes)
{
    for (size_t at = 0; at < size_bytes; at += 64)
        __builtin_prefetch(p + PREFETCH_BYTES + at);
}

INLINE void stream_rows(tensor_type type, const product *p, int n_inputs)
{
    const slice *x[STREAM_INPUTS];
    size_t block_bytes = stored_bytes(type, p);
    for (int i = 0; i < n_inputs; i++)
        x[i] = input_of(p, i);
    for (int r = 0; r < p->n_rows; r++) {
        const uint8_t *block = p->weights + r * p->row_bytes;
        vfloat totals[STREAM_INPUTS] = {{0}};
        for (int s = 0; s < p->n_columns / SLICE_VALUES; block += block_bytes) {
            prefetch_ahead(block, block_bytes);
            UNROLLED
            for (int part = 0; part < SLICES_PER_BLOCK; part++, s++) {
                slice w;
                unpack(type, block, part, p, &w);
                for (int i = 0; i < n_inputs; i++) {
                    vbits sum = first_sum(type, x[i] + s);
                    UNROLLED
                    for (int j = 0; j < 8; j++) {
                        sum = dot_step(type, sum, w.codes[j], x[i][s].codes[j], j);
                        totals[i] = add_first_half(type, totals[i], sum, &w, x[i] + s, j);
                    }
                    totals[i] = add_scaled(type, totals[i], sum, &w, x[i] + s);
                }
            }
        }
        for (int i = 0; i < n_inputs; i++)
            p->out[i * p->out_stride + r] = v_sum(totals[i]);
    }
}

/* Through a local slice, which stays in registers. */
INLINE void store_slice(tensor_type type, const uint8_t *block, int part, const product *p,
                        slice *out)
{
    slice w;
    unpack(type, block, part, p, &w);
    UNROLLED
    for (int j = 0; j < 8; j++)
        out->codes[j] = w.codes[j];
    out->scale = w.scale;
    for (int half = 0; half < (has_minimums(type) ? 2 : type == EXPANDED); half++)
        out->extra[half] = w.extra[half];
}

/* Into [tile][slice][row of the tile]. The last tile is filled up with copies of the last row. */
INLINE void unpack_panel(tensor_type type, const product *p, slice *panel)
{
    size_t block_bytes = stored_bytes(type, p);
    int n_slices = p->n_columns / SLICE_VALUES;
    for (int r = 0; r < DIV_UP(p->n_rows, TILE_ROWS) * TILE_ROWS; r++) {
        const uint8_t *block = p->weights + MIN_OF(r, p->n_rows - 1) * p->row_bytes;
        slice *s = panel + (r - r % TILE_ROWS) * n_slices + r % TILE_ROWS;
        for (int n = p->n_columns / FAST_COLUMNS; n > 0; n--, block += block_bytes) {
            prefetch_ahead(block, block_bytes);
            UNROLLED
            for (int part = 0; part < SLICES_PER_BLOCK; part++, s += TILE_ROWS)
                store_slice(type, block, part, p, s);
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
        for (int j = 0; j < 8; j++) {
            vbits weights[TILE_ROWS];
            UNROLLED
            for (int r = 0; r < TILE_ROWS; r++)
                weights[r] = rows[r].codes[j];
            UNROLLED
            for (int i = 0; i < n_inputs; i++) {
                vbits input = x[i][s].codes[j];
                KEEP_IN_REGISTER(input);
                UNROLLED
                for (int r = 0; r < TILE_ROWS; r++) {
                    sums[r][i] = dot_step(type, sums[r][i], weights[r], input, j);
                    KEEP_IN_REGISTER(sums[r][i]);
                    totals[r][i] =
                        add_first_half(type, totals[r][i], sums[r][i], rows + r, x[i] + s, j);
                }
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
    } else if (p->n_inputs <= STREAM_INPUTS) {
        stream_rows(type, p, p->n_inputs);
    } else {
        unpack_panel(type, p, p->scratch);
        int i = 0;
        for (; i + TILE_INPUTS <= p->n_inputs; i += TILE_INPUTS)
            multiply_panel(type, p, i, TILE_INPUTS);
        if ((p->n_inputs - i) & 2)
            multiply_panel(type, p, i, 2);
        if ((p->n_inputs - i) & 1)
            multiply_panel(type, p, p->n_inputs - 1, 1);
    }
}

#endif
