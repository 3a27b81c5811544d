/* Q2_K and Q4_K: each run of a block is scale * code - minimum, where scale and minimum are small
 * multiples of two units. Each run is first fitted freely; the largest results set the units; then
 * each run takes the best of the multiples nearby. Runs lie side by side, so that loops vectorise.
 */
#include "base/half.h"
#include "base/util.h"
#include "convert/quantizer.h"

enum { LANES = 8, MAX_RUN = 32, MAX_GROUPS = 2, N_STARTS = 5, N_REFITS = 2 };

typedef struct {
    int length, top_code;
    float smallest_scale; /* keeps codes within an int */
    float x[MAX_RUN][LANES], costs[MAX_RUN][LANES];
} run_group;

typedef struct {
    float scale[LANES], minimum[LANES];
} ranges;

/* Sums over each run, weighted by cost. */
typedef struct {
    float error[LANES], code[LANES], code_code[LANES], code_x[LANES], x[LANES], one[LANES];
} moments;

typedef struct {
    float scale_unit, minimum_unit;
    uint8_t scales[LANES * MAX_GROUPS], minimums[LANES * MAX_GROUPS], codes[LONG_BLOCK];
} fitted_block;

static float inverse_of(const run_group *g, float scale)
{
    return scale > g->smallest_scale ? 1 / scale : 0;
}

static inline int nearest_code(float steps, int top_code)
{
    int code = MAX_OF((int)(steps + 0.5F), 0);
    return MIN_OF(code, top_code);
}

static inline __attribute__((always_inline)) moments measure(const run_group *g, const ranges *r)
{
    moments m = {.error = {0}};
    float inverse[LANES];
    for (int lane = 0; lane < LANES; lane++)
        inverse[lane] = inverse_of(g, r->scale[lane]);
    for (int i = 0; i < g->length; i++)
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) {
            float x = g->x[i][lane], cost = g->costs[i][lane], raised = x + r->minimum[lane];
            float code = (float)nearest_code(raised * inverse[lane], g->top_code);
            float miss = raised - code * r->scale[lane];
            m.error[lane] += cost * miss * miss;
            m.code[lane] += cost * code;
            m.code_code[lane] += cost * code * code;
            m.code_x[lane] += cost * code * x;
            m.x[lane] += cost * x;
            m.one[lane] += cost;
        }
    return m;
}

/* Least squares for the codes that were measured, within what a block can store. */
static void refit(const moments *m, float largest, ranges *r)
{
    for (int lane = 0; lane < LANES; lane++) {
        float full = m->one[lane] * m->code_code[lane];
        float determinant = full - m->code[lane] * m->code[lane];
        if (determinant <= 1e-4F * full)
            continue;
        float scale = (m->one[lane] * m->code_x[lane] - m->code[lane] * m->x[lane]) / determinant;
        float minimum = (scale * m->code[lane] - m->x[lane]) / m->one[lane];
        if (minimum < 0) {
            minimum = 0;
            scale = m->code_x[lane] / m->code_code[lane];
        }
        if (scale >= 0 && scale <= 2 * largest && minimum <= 2 * largest) {
            r->scale[lane] = scale;
            r->minimum[lane] = minimum;
        }
    }
}

static void keep_better(const run_group *g, const ranges *trial, ranges *best, float *best_error)
{
    moments m = measure(g, trial);
    for (int lane = 0; lane < LANES; lane++)
        if (m.error[lane] < best_error[lane] || best_error[lane] < 0) {
            best_error[lane] = m.error[lane];
            best->scale[lane] = trial->scale[lane];
            best->minimum[lane] = trial->minimum[lane];
        }
}

static ranges fit_freely(const run_group *g, float largest)
{
    /* How many steps of the run's whole range to give up at its low and high ends. */
    static const float trims[N_STARTS][2] = {
        {0, 0}, {0.3F, 0.3F}, {0.6F, 0}, {0, 0.6F}, {-0.25F, -0.25F}};
    float low[LANES] = {0}, high[LANES] = {0}, best_error[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        best_error[lane] = -1;
        high[lane] = g->x[0][lane];
        for (int i = 0; i < g->length; i++) {
            low[lane] = MIN_OF(low[lane], g->x[i][lane]);
            high[lane] = MAX_OF(high[lane], g->x[i][lane]);
        }
    }
    ranges best = {.scale = {0}}, trial;
    for (int start = 0; start < N_STARTS; start++) {
        float n_steps = (float)g->top_code + trims[start][0] + trims[start][1];
        for (int lane = 0; lane < LANES; lane++) {
            trial.scale[lane] = (high[lane] - low[lane]) / n_steps;
            trial.minimum[lane] = MAX_OF(-low[lane] - trims[start][0] * trial.scale[lane], 0);
        }
        for (int round = 0; round < N_REFITS; round++) {
            moments m = measure(g, &trial);
            refit(&m, largest, &trial);
        }
        keep_better(g, &trial, &best, best_error);
    }
    return best;
}

static int multiple_near(float wanted, float unit, int offset, int top)
{
    return unit > 0 ? nearest_code(MIN_OF(wanted / unit, (float)top) + (float)offset, top) : 0;
}

static void fit_multiples(const run_group *g, const ranges *wanted, int top, int first_run,
                          fitted_block *out)
{
    ranges best = {.scale = {0}}, trial;
    float best_error[LANES] = {-1, -1, -1, -1, -1, -1, -1, -1};
    float scale_unit = out->scale_unit, minimum_unit = out->minimum_unit;
    for (int near = 0; near < 9; near++) {
        for (int lane = 0; lane < LANES; lane++) {
            int scale = multiple_near(wanted->scale[lane], scale_unit, near / 3 - 1, top);
            int minimum = multiple_near(wanted->minimum[lane], minimum_unit, near % 3 - 1, top);
            trial.scale[lane] = scale_unit * (float)scale;
            trial.minimum[lane] = minimum_unit * (float)minimum;
        }
        keep_better(g, &trial, &best, best_error);
    }
    for (int lane = 0; lane < LANES; lane++) {
        int run = first_run + lane;
        out->scales[run] = (uint8_t)multiple_near(best.scale[lane], scale_unit, 0, top);
        out->minimums[run] = (uint8_t)multiple_near(best.minimum[lane], minimum_unit, 0, top);
        float inverse = inverse_of(g, best.scale[lane]);
        for (int i = 0; i < g->length; i++)
            out->codes[run * g->length + i] =
                (uint8_t)nearest_code((g->x[i][lane] + best.minimum[lane]) * inverse, g->top_code);
    }
}

/* A half float of which `top` reach about as far as `largest`. Tiny ones are rounded up. */
static float unit_for(float largest, int top)
{
    float unit = largest / (float)top;
    return half_to_float(float_to_half(unit > 0 && unit < 0x1p-14F ? unit + 0x1p-25F : unit));
}

static void fit_block(const float *x, const float *costs, int run_length, int top_code,
                      int top_multiple, fitted_block *out)
{
    int n_groups = LONG_BLOCK / LANES / run_length;
    run_group groups[MAX_GROUPS];
    ranges wanted[MAX_GROUPS];
    float largest = 0, largest_scale = 0, largest_minimum = 0;
    for (int i = 0; i < LONG_BLOCK; i++)
        largest = MAX_OF(largest, MAX_OF(x[i], -x[i]));
    for (int k = 0; k < n_groups; k++) {
        run_group *g = &groups[k];
        g->length = run_length;
        g->top_code = top_code;
        g->smallest_scale = 1e-6F * largest;
        for (int lane = 0; lane < LANES; lane++)
            for (int i = 0; i < run_length; i++) {
                g->x[i][lane] = *x++;
                g->costs[i][lane] = *costs++;
            }
        wanted[k] = fit_freely(g, largest);
        for (int lane = 0; lane < LANES; lane++) {
            largest_scale = MAX_OF(largest_scale, wanted[k].scale[lane]);
            largest_minimum = MAX_OF(largest_minimum, wanted[k].minimum[lane]);
        }
    }
    out->scale_unit = unit_for(largest_scale, top_multiple);
    out->minimum_unit = unit_for(largest_minimum, top_multiple);
    for (int k = 0; k < n_groups; k++)
        fit_multiples(&groups[k], &wanted[k], top_multiple, k * LANES, out);
}

void encode_q2_k(const float *x, const float *costs, uint8_t *block)
{
    fitted_block fit;
    fit_block(x, costs, 16, 3, 15, &fit);
    for (int run = 0; run < 16; run++)
        block[run] = (uint8_t)(fit.scales[run] | fit.minimums[run] << 4);
    for (int i = 0; i < 64; i++) {
        const uint8_t *codes = &fit.codes[128 * (i / 32) + i % 32];
        block[16 + i] = (uint8_t)(codes[0] | codes[32] << 2 | codes[64] << 4 | codes[96] << 6);
    }
    half_store(block + 80, fit.scale_unit);
    half_store(block + 82, fit.minimum_unit);
}

void encode_q4_k(const float *x, const float *costs, uint8_t *block)
{
    fitted_block fit;
    fit_block(x, costs, 32, 15, 63, &fit);
    half_store(block, fit.scale_unit);
    half_store(block + 2, fit.minimum_unit);
    for (int run = 0; run < 4; run++) {
        int later_scale = fit.scales[run + 4], later_minimum = fit.minimums[run + 4];
        block[4 + run] = (uint8_t)(fit.scales[run] | later_scale >> 4 << 6);
        block[8 + run] = (uint8_t)(fit.minimums[run] | later_minimum >> 4 << 6);
        block[12 + run] = (uint8_t)((later_scale & 15) | (later_minimum & 15) << 4);
    }
    for (int i = 0; i < 128; i++) {
        const uint8_t *codes = &fit.codes[64 * (i / 32) + i % 32];
        block[16 + i] = (uint8_t)(codes[0] | codes[32] << 4);
    }
}
