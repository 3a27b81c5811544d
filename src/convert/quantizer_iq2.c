/* IQ2_XXS by a full search of the grid. For eight magnitudes a with costs c, the error of entry g
 * at the scale s is c.aa - 2 s c.ag + s^2 c.gg. The last two sums are tabled once for all entries,
 * so trying another scale is cheap. */
#include "base/half.h"
#include "base/util.h"
#include "convert/quantizer.h"

#include <math.h>

enum { N_ENTRIES = 256, OCTETS_A_RUN = 4, RUN = 32, N_RUNS = LONG_BLOCK / RUN, TOP_LEVEL = 15 };

typedef struct {
    float magnitudes[8][N_ENTRIES];
} grid_columns;

typedef struct {
    float cross[N_ENTRIES], square[N_ENTRIES]; /* c.ag and c.gg */
    float own, cost;                           /* c.aa, and the sum of c */
    uint32_t signs;
} octet;

typedef struct {
    uint8_t entries[OCTETS_A_RUN];
    float cross, square;
} run_choice;

static void table_octet(const grid_columns *restrict grid, const float *x, const float *costs,
                        octet *restrict out)
{
    float weighted[8];
    int cheapest = 0;
    uint32_t signs = 0;
    out->own = out->cost = 0;
    for (int i = 0; i < 8; i++) {
        weighted[i] = costs[i] * fabsf(x[i]);
        signs |= (uint32_t)(x[i] < 0) << i;
        cheapest = weighted[i] < weighted[cheapest] ? i : cheapest;
        out->own += weighted[i] * fabsf(x[i]);
        out->cost += costs[i];
    }
    if (__builtin_parity(signs)) { /* the format has only even numbers of minus signs */
        signs ^= 1U << cheapest;
        weighted[cheapest] = -weighted[cheapest];
    }
    out->signs = signs & 127;
    for (int entry = 0; entry < N_ENTRIES; entry++) {
        float cross = 0, square = 0;
        for (int i = 0; i < 8; i++) {
            float magnitude = grid->magnitudes[i][entry];
            cross += weighted[i] * magnitude;
            square += costs[i] * magnitude * magnitude;
        }
        out->cross[entry] = cross;
        out->square[entry] = square;
    }
}

/* Errors are not negative, so they sort as integers, with the entry in their last eight bits. */
static int best_entry(const octet *o, float scale)
{
    int32_t best = INT32_MAX;
    for (int entry = 0; entry < N_ENTRIES; entry++) {
        float miss = o->own + scale * (scale * o->square[entry] - 2 * o->cross[entry]);
        int32_t key = (int32_t)(float_to_bits(miss) & 0x7fffff00U) | entry;
        best = MIN_OF(best, key);
    }
    return best & 255;
}

static run_choice choose(const octet *run, float scale)
{
    run_choice choice = {.cross = 0};
    for (int j = 0; j < OCTETS_A_RUN; j++) {
        int entry = best_entry(&run[j], scale);
        choice.entries[j] = (uint8_t)entry;
        choice.cross += run[j].cross[entry];
        choice.square += run[j].square[entry];
    }
    return choice;
}

/* How much less the error is than with zeros. */
static float gain_at(run_choice choice, float scale)
{
    return scale * (2 * choice.cross - scale * choice.square);
}

static float best_free_scale(const octet *run)
{
    /* Where the run's root mean square lands among the magnitudes 8, 25 and 43. */
    static const float landings[] = {18, 21, 24, 28, 33};
    float own = 0, cost = 0, best = 0, best_gain = 0;
    for (int j = 0; j < OCTETS_A_RUN; j++) {
        own += run[j].own;
        cost += run[j].cost;
    }
    for (size_t i = 0; i < COUNT_OF(landings); i++) {
        run_choice choice = choose(run, sqrtf(own / cost) / landings[i]);
        float scale = choice.cross / choice.square;
        if (scale > 0 && gain_at(choice, scale) > best_gain) {
            best_gain = gain_at(choice, scale);
            best = scale;
        }
    }
    return best;
}

void encode_iq2_xxs(const float *x, const float *costs, uint8_t *block)
{
    grid_columns grid;
    for (int i = 0; i < 8; i++)
        for (int entry = 0; entry < N_ENTRIES; entry++)
            grid.magnitudes[i][entry] = iq2_xxs_grid[entry][i];

    octet octets[N_RUNS][OCTETS_A_RUN];
    float scales[N_RUNS], largest = 0;
    for (int run = 0; run < N_RUNS; run++) {
        for (int j = 0; j < OCTETS_A_RUN; j++, x += 8, costs += 8)
            table_octet(&grid, x, costs, &octets[run][j]);
        scales[run] = best_free_scale(octets[run]);
        largest = MAX_OF(largest, scales[run]);
    }

    /* Level n is 2n + 1 steps. Each run takes the better of the two around its scale. */
    float step = MAX_OF(largest / (2 * TOP_LEVEL + 1), 0x1p-27F), cross = 0, square = 0;
    for (size_t run = 0; run < N_RUNS; run++) {
        int level = MIN_OF((int)((scales[run] / step - 1) / 2), TOP_LEVEL - 1);
        float n_steps = (float)(2 * level + 1);
        run_choice choice = choose(octets[run], n_steps * step);
        run_choice above = choose(octets[run], (n_steps + 2) * step);
        if (gain_at(above, (n_steps + 2) * step) > gain_at(choice, n_steps * step)) {
            choice = above;
            n_steps += 2;
            level++;
        }
        cross += n_steps * choice.cross;
        square += n_steps * n_steps * choice.square;
        uint32_t word = (uint32_t)level << 28;
        for (int j = 0; j < OCTETS_A_RUN; j++)
            word |= octets[run][j].signs << 7 * j;
        memcpy(block + 2 + 8 * run, choice.entries, sizeof choice.entries);
        memcpy(block + 6 + 8 * run, &word, sizeof word);
    }
    half_store(block, MIN_OF(8 * cross / square, LARGEST_WEIGHT));
}
