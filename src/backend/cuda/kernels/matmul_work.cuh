/* What the vector and the matrix kernels share: which rows and which weights a block multiplies. */
#pragma once

#include "byte_tiles.cuh"

constexpr int MATMUL_WARPS = 8;
constexpr int MATMUL_THREADS = 32 * MATMUL_WARPS;
constexpr int MOST_EXPERT_WARPS = 16;

/* A run of the step's rows, or of the choices of one expert. It may be empty. */
struct Pass {
    static DEVICE Pass of_rows(const matmul_args &a, int index, int most_rows)
    {
        return {index * most_rows, min(*a.header.count - index * most_rows, most_rows), 0, false};
    }

    static DEVICE Pass of_expert(const matmul_args &a, int index, int most_rows)
    {
        expert_batch batch = a.lists.batches[min(index, a.lists.most_batches - 1)];
        return {index * most_rows, index < *a.lists.n_batches ? batch.n_choices : 0, batch.expert,
                true};
    }

    /* Rows past the end repeat the first, so that loads need no guard. */
    DEVICE int out_row(const matmul_args &a, int i) const
    {
        i = first + (i < n_rows ? i : 0);
        return is_expert ? a.lists.choices[i] : i;
    }

    int first, n_rows, expert;
    bool is_expert;
};

DEVICE int input_row(const matmul_args &a, int out_row)
{
    return a.lists.batches && !a.row_scales ? __umulhi(2 * out_row + 1, a.used_inverse) : out_row;
}

DEVICE float scale_of_row(const matmul_args &a, int out_row)
{
    return a.row_scales ? a.row_scales[out_row] : 1;
}

/* A run of one matrix's rows: 2 * `half_rows` of them, or `half_rows` of both gate and up. Units
 * that pad a part are empty. */
class Unit
{
  public:
    DEVICE Unit(const matmul_args &a, int index, int half_rows)
        : part(part_of(a, index)), a(a), half_rows(half_rows)
    {
        index -= part.first_unit;
        int span = part.up_tiles ? half_rows : 2 * half_rows;
        first = index * span;
        end = part.out.width;
        if (a.n_groups > 1) {
            int group = min(index / part.group_units, a.n_groups - 1);
            first = group * part.group_rows + (index - group * part.group_units) * span;
            end = (group + 1) * part.group_rows;
            first_column = group * a.n_tiles * TILE_COLUMNS;
        }
        end = min(end, first + span);
    }

    /* Strip `index` of one half. Strips past the end repeat the last. */
    template <typename Type>
    DEVICE const uint8_t *strip(int expert, int half, int index) const
    {
        int row = min(first + index * STRIP_ROWS + (part.up_tiles ? 0 : half * half_rows), end - 1);
        size_t tile = (unsigned)row / STRIP_ROWS * a.n_tiles;
        return (half && part.up_tiles ? part.up_tiles : part.tiles) + expert * a.expert_bytes +
               tile * Type::TILE_BYTES;
    }

    /* `second` is the sum of up, where the unit has both matrices. */
    DEVICE float finish(size_t out_row, int column, float sum, float second) const
    {
        if (part.up_tiles)
            return swiglu(sum, second, a.limit);
        if (a.gate_product)
            return swiglu(a.gate_product[out_row * part.out.width + column], sum, a.limit);
        return sum;
    }

    const matmul_part &part;
    int first, end, first_column = 0;

  private:
    static DEVICE const matmul_part &part_of(const matmul_args &a, int index)
    {
        int i = a.n_parts - 1;
#pragma unroll 1
        while (index < a.parts[i].first_unit)
            i--;
        return a.parts[i];
    }

    const matmul_args &a;
    int half_rows;
};

/* Each part is padded to a multiple of `block_units`, and each group to one of `group_multiple`. */
static void divide_work(matmul_args *a, int half_rows, int block_units, int group_multiple = 1)
{
    a->n_tiles = a->in.width / a->n_groups / TILE_COLUMNS;
    a->used_inverse = a->lists.batches ? (1U << 31) / a->lists.n_used : 0;
    a->n_units = 0;
    for (matmul_part *part = a->parts; part < a->parts + a->n_parts; part++) {
        part->first_unit = a->n_units;
        part->group_rows = part->out.width / a->n_groups;
        part->group_units = DIV_UP(part->group_rows, part->up_tiles ? half_rows : 2 * half_rows);
        part->group_units = (int)round_up(part->group_units, group_multiple);
        a->n_units += (int)round_up(a->n_groups * part->group_units, block_units);
    }
}
