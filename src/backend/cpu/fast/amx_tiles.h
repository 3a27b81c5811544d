/* Block products for many inputs, with Intel's AMX. A tile product gives the exact sums of one run
 * for 16 inputs and 16 rows, and vectors then scale and add them as tiles.h does. So the bits are
 * the same, and the scaling is what takes the time. */
#ifndef RORQUAL_BACKEND_CPU_FAST_AMX_TILES_H
#define RORQUAL_BACKEND_CPU_FAST_AMX_TILES_H

#include "backend/cpu/fast/tiles.h"

enum {
    AMX_SIDE = LANES, /* rows of a tile, and inputs */
    HALVES = PANEL_ROWS / AMX_SIDE,
    AMX_INPUTS = 16, /* where it overtakes tiles.h */
};

/* Here a `slice` holds one run of 16 rows or inputs. Number 2v + h has lane 8h + v of the scales.
 * Rows have that lane of each vector of codes too, and inputs half h of vector v. */
_Static_assert(RUNS * sizeof(slice) * PANEL_ROWS / AMX_SIDE <=
                       (size_t)PANEL_ROWS * UNPACKED_BYTES &&
                   2 * RUNS * sizeof(slice) + sizeof(vbits) <= (size_t)AMX_SIDE * ARRANGED_BYTES,
               "the sizes in kernels.h");

// NOLINTBEGIN(portability-simd-intrinsics)
/* An 8 by 8 transpose in each half: out[r * stride] gets lane r of every vector. */
INLINE void spread_runs(vbits v[RUNS], vbits *out, size_t stride)
{
    vlong lower = {0, 1, 8, 9, 4, 5, 12, 13};
    v_transpose(v);
    v_transpose(v + 4);
    UNROLLED
    for (int r = 0; r < RUNS; r++)
        out[r * stride] = (vbits)_mm512_permutex2var_epi64(
            (__m512i)v[r % 4], (__m512i)(lower + r / 4 * 2), (__m512i)v[4 + r % 4]);
}

/* Of a slice or an input_term, as an array of vectors. */
INLINE int used_fields(tensor_type type)
{
    return 9 + 2 * has_minimums(type);
}

enum { FIELDS = sizeof(slice) / sizeof(vbits) };

/* Into [16 rows][run][slice], with signed codes. */
INLINE void unpack_runs(tensor_type type, const product *p, slice *panel)
{
    size_t block_bytes = stored_bytes(type, p), n_slices = (size_t)p->n_columns / SLICE_VALUES;
    for (int first = 0; first < p->n_rows; first += AMX_SIDE, panel += RUNS * n_slices)
        for (size_t s = 0; s < n_slices; s++) {
            slice w[RUNS];
            prefetch(p, (first + AMX_SIDE) * p->row_bytes + AMX_SIDE * s * block_bytes,
                     AMX_SIDE * block_bytes);
            for (int v = 0, row = first; v < RUNS; v++, row += VECTOR_ROWS)
                store_slice(type, row_at(p, row) + s * block_bytes, rows_apart(p, row), 0, p,
                            &w[v]);
            for (int field = 0; field < used_fields(type); field++) {
                vbits rows[RUNS];
                UNROLLED
                for (int v = 0; v < RUNS; v++)
                    rows[v] = add_bytes(((vbits *)&w[v])[field], field < 8 ? -code_bias(type) : 0);
                spread_runs(rows, (vbits *)(panel + s) + field, n_slices * FIELDS);
            }
        }
}

/* The terms of 16 inputs, in the order in which they are added. */
typedef struct {
    slice *runs; /* [run][term] */
    size_t stride;
    int *n_terms, *slices;
} input_runs;

/* They follow the panel. */
INLINE input_runs runs_of(const product *p, int first_input)
{
    size_t n_slices = (size_t)p->n_columns / SLICE_VALUES;
    size_t before = PANEL_ROWS * UNPACKED_BYTES + (size_t)first_input * ARRANGED_BYTES;
    slice *runs = (slice *)((char *)p->scratch + n_slices * before);
    int *n_terms = (int *)(runs + n_slices * 2 * RUNS);
    return (input_runs){runs, 2 * n_slices, n_terms, n_terms + 1};
}

INLINE vbits field_of_two(const input_term *const x[2], int field)
{
    return v_join(
        (vbits[]){v_repeat((const vrow *)x[0] + field), v_repeat((const vrow *)x[1] + field)});
}

INLINE void add_input_term(tensor_type type, const input_term *const *x, const input_runs *out)
{
    slice *to = out->runs + (*out->n_terms)++;
    vbits v[RUNS];
    for (int pair = 0; pair < AMX_SIDE / 2; pair++) {
        UNROLLED
        for (int j = 0; j < 8; j++)
            v[j] = field_of_two(x + 2 * pair, j);
        spread_runs(v, to->codes + pair, out->stride * FIELDS);
    }
    for (int field = 8; field < used_fields(type); field++) {
        UNROLLED
        for (int pair = 0; pair < AMX_SIDE / 2; pair++)
            v[pair] = field_of_two(x + 2 * pair, field);
        spread_runs(v, (vbits *)to + field, out->stride * FIELDS);
    }
}

/* Inputs past the last repeat it. */
INLINE void gather_inputs(tensor_type type, const product *p, int first, const input_runs *out)
{
    const input_slice *inputs[AMX_SIDE];
    for (int i = 0; i < AMX_SIDE; i++)
        inputs[i] = input_of(p, MIN_OF(first + i, p->n_inputs - 1));
    *out->n_terms = 0;
    for (int s = 0; s < p->n_columns / SLICE_VALUES; s++)
        for (int term = 0, refined = 0; term <= refined; term++) {
            const input_term *x[AMX_SIDE];
            for (int i = 0; i < AMX_SIDE; i++) {
                x[i] = inputs[i][s].terms + term;
                refined |= inputs[i][s].refined;
            }
            out->slices[*out->n_terms] = s;
            add_input_term(type, x, out);
        }
}

/* Four for sums, two for inputs and two for rows. */
static const struct {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t n_rows[16];
} tile_shapes __attribute__((aligned(64))) = {
    1, {0}, {64, 64, 64, 64, 32, 32, 64, 64}, {16, 16, 16, 16, 16, 16, 8, 8}};

/* As add_scaled(). */
INLINE void add_run(tensor_type type, const vbits *sums, const slice *w, const slice *x,
                    vfloat totals[AMX_SIDE])
{
    UNROLLED
    for (int i = 0; i < AMX_SIDE; i++) {
        int lane = i % 2 * 8 + i / 2;
        totals[i] =
            v_fma(v_to_floats(sums[i]), w->scale * ((const float *)&x->scale)[lane], totals[i]);
        UNROLLED
        for (int half = 0; half < 2 * has_minimums(type); half++)
            totals[i] =
                v_fma(w->extra[half], v_splat(((const float *)&x->extra[half])[lane]), totals[i]);
    }
}

/* Tile registers are not renamed, so they take turns. They are named by literals. */
#define TAKE_TURN(own, inputs, rows, stored)                                                       \
    case own:                                                                                      \
        if (i < n) {                                                                               \
            _tile_zero(own);                                                                       \
            _tile_loadd(inputs, next.x->codes, 32);                                                \
            _tile_loadd(rows, next.w->codes, 64);                                                  \
            _tile_dpbssd(own, inputs, rows);                                                       \
        }                                                                                          \
        _tile_stored(stored, sums[stored], 64);                                                    \
        break

/* Software pipelining: a tile product is stored two turns later, and scaled after two more. */
INLINE void multiply_group(tensor_type type, const product *p, const input_runs *in,
                           size_t *fetched, vfloat totals[RUNS][HALVES][AMX_SIDE])
{
    enum { TURNS = 4 };
    struct turn {
        const slice *w, *x;
        vfloat *out; /* after a run's last term */
    } under_way[TURNS], next = {0};
    vbits sums[TURNS][AMX_SIDE];
    vfloat running[AMX_SIDE] = {{0}};
    int n_slices = p->n_columns / SLICE_VALUES, n_halves = DIV_UP(p->n_rows, AMX_SIDE);
    int n_terms = *in->n_terms, n = RUNS * n_halves * n_terms;
    for (int i = 0, run = 0, half = 0, term = 0; i < n + TURNS; i++) {
        if (i < n) {
            next = (struct turn){(const slice *)p->scratch + (half * RUNS + run) * n_slices +
                                     in->slices[term],
                                 in->runs + run * in->stride + term, NULL};
            if (++term == n_terms) {
                next.out = totals[run][half];
                term = 0;
                half = half + 1 == n_halves ? 0 : half + 1;
                run += !half;
            }
        }
        prefetch_panel(p, fetched, TILE_PREFETCH_BYTES);
        __asm__ volatile("" : : "r"(sums) : "memory"); /* GCC does not see what tiles load */
        switch (i % TURNS) {
            TAKE_TURN(0, 4, 6, 2);
            TAKE_TURN(1, 5, 7, 3);
            TAKE_TURN(2, 4, 6, 0);
        default:
            TAKE_TURN(3, 5, 7, 1);
        }
        struct turn *oldest = &under_way[i % TURNS];
        if (i >= TURNS)
            add_run(type, sums[i % TURNS], oldest->w, oldest->x, running);
        if (i >= TURNS && oldest->out) {
            UNROLLED
            for (int k = 0; k < AMX_SIDE; k++) {
                oldest->out[k] = running[k];
                running[k] = v_zero();
            }
        }
        *oldest = next;
    }
}

/* In v_row_sum()'s order. */
INLINE void store_totals(const product *p, vfloat totals[RUNS][HALVES][AMX_SIDE], int first_input,
                         int first_row)
{
    vbits by_row = {0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
    __mmask16 rows = (__mmask16)((1U << MIN_OF(p->n_rows - first_row, AMX_SIDE)) - 1);
    for (int i = 0; i < MIN_OF(AMX_SIDE, p->n_inputs - first_input); i++) {
        vfloat t[RUNS];
        UNROLLED
        for (int run = 0; run < RUNS; run++)
            t[run] = totals[run][first_row / AMX_SIDE][i];
        vfloat sum = ((t[0] + t[4]) + (t[2] + t[6])) + ((t[1] + t[5]) + (t[3] + t[7]));
        _mm512_mask_storeu_ps(p->out + (first_input + i) * p->out_stride + first_row, rows,
                              _mm512_permutexvar_ps((__m512i)by_row, sum));
    }
}

/* After unpack_runs(). */
INLINE void multiply_runs(tensor_type type, const product *p)
{
    size_t fetched = 0;
    _tile_loadconfig(&tile_shapes);
    for (int first = 0; first < p->n_inputs; first += AMX_SIDE) {
        vfloat totals[RUNS][HALVES][AMX_SIDE];
        input_runs in = runs_of(p, first);
        if (!p->repeats_inputs)
            gather_inputs(type, p, first, &in);
        for (int i = first; i < MIN_OF(first + AMX_SIDE, p->n_inputs); i++) { /* as in tiles.h */
            __builtin_prefetch(p->out + i * p->out_stride, 1);
            __builtin_prefetch(p->out + i * p->out_stride + p->n_rows - 1, 1);
        }
        multiply_group(type, p, &in, &fetched, totals);
        for (int row = 0; row < p->n_rows; row += AMX_SIDE)
            store_totals(p, totals, first, row);
    }
    _tile_release();
}
// NOLINTEND(portability-simd-intrinsics)

#endif
