/* What the vector and the matrix kernels share: which rows and which weights a block multiplies. */
#pragma once

#include "tiles.cuh"

constexpr int PRODUCT_WARPS = 8;
constexpr int PRODUCT_THREADS = 32 * PRODUCT_WARPS;

/* A run of the step's rows, or of the choices of one expert. */
class Pass
{
  public:
    DEVICE Pass(const product_args &a, int index, int most_rows) : a(a)
    {
        if (a.lists.batches) {
            int4 batch = __ldcg(reinterpret_cast<const int4 *>(a.lists.batches) + index);
            bool exists = index < __ldcg(a.lists.n_batches);
            expert = __shfl_sync(ALL_LANES, batch.x, 0);
            first = batch.y;
            n_rows = exists ? batch.z : 0;
        } else {
            first = index * most_rows;
            n_rows = min(*a.header.count - first, most_rows);
        }
    }

    /* Rows past the end repeat the first, so that loads need no guard. */
    DEVICE int out_row(int i) const
    {
        i = first + (i < n_rows ? i : 0);
        return a.lists.batches ? __ldcg(a.lists.choices + i) : i;
    }

    DEVICE int in_row(int out_row) const
    {
        return a.lists.batches && !a.choice_weights ? __umulhi(2 * out_row + 1, a.used_inverse) : out_row;
    }

    int n_rows, expert = 0;

  private:
    const product_args &a;
    int first;
};

/* A run of one matrix's rows: 2 * `half_rows` of them, or `half_rows` of both gate and up. */
class Unit
{
  public:
    DEVICE Unit(const product_args &a, int index, int half_rows) : a(a), half_rows(half_rows)
    {
        part = a.n_parts - 1;
#pragma unroll 1
        while (index < a.parts[part].first_unit)
            part--;
        index -= a.parts[part].first_unit;
        int span = a.up_tiles ? half_rows : 2 * half_rows;
        first = index * span;
        end = a.parts[part].out.width;
        n_tiles = a.n_tiles;
        if (a.n_groups > 1) {
            int group_rows = end / a.n_groups;
            int group_units = DIV_UP(group_rows, span);
            int group = index / group_units;
            first = group * group_rows + index % group_units * span;
            end = (group + 1) * group_rows;
            first_column = group * n_tiles * TILE_COLUMNS;
        }
        end = min(end, first + span);
    }

    /* Strip `index` of one half. Strips past the end repeat the last. */
    template <typename Type>
    DEVICE const uint8_t *strip(int expert, int half, int index) const
    {
        int row = min(first + index * STRIP_ROWS + (a.up_tiles ? 0 : half * half_rows), end - 1);
        size_t tile = (unsigned)row / STRIP_ROWS * n_tiles;
        return (half && a.up_tiles ? a.up_tiles : a.parts[part].tiles) + expert * a.expert_bytes +
               tile * Type::TILE_BYTES;
    }

    int part, first, end, n_tiles, first_column = 0;

  private:
    const product_args &a;
    int half_rows;
};

/* `second` is the sum of up, where the unit has both matrices. */
DEVICE float finish_sum(const product_args &a, size_t out_row, int column, float sum, float second)
{
    if (a.up_tiles)
        return swiglu(sum, second, a.limit);
    if (a.gate_product)
        return swiglu(a.gate_product[out_row * a.parts[0].out.width + column], sum, a.limit);
    return sum;
}

static void divide_work(product_args *a, int half_rows)
{
    a->n_tiles = a->in.width / a->n_groups / TILE_COLUMNS;
    a->used_inverse = a->lists.batches ? (1U << 31) / a->lists.n_used : 0;
    int span = a->up_tiles ? half_rows : 2 * half_rows;
    a->n_units = 0;
    for (int i = 0; i < a->n_parts; i++) {
        a->parts[i].first_unit = a->n_units;
        a->n_units += a->n_groups * DIV_UP(a->parts[i].out.width / a->n_groups, span);
    }
}
