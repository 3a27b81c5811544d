/* Products of a prefill step. A block takes 256 weight rows and a panel of the step's
 * rows. Weights go from memory straight into fragments; only the activations pass through shared
 * memory. Columns are never split, so a row's sums do not depend on the rest of the step. */
#include "matmul_work.cuh"
#include "panels.cuh"
#include "strip_reader.cuh"

constexpr int HALF_ROWS = MATMUL_WARPS * STRIP_ROWS;
constexpr int STAGES = 3;
constexpr int SUM_STRIDE = 2 * HALF_ROWS + 4; /* padded against bank conflicts */
/* The sums of this many rows are written out early, so that those of the rest fit. */
constexpr int EARLY_ROWS = PORTABLE ? PANEL_ROWS / 2 : 0;
/* Blocks that run at the same time cover this many passes, so both operands stay in L2. */
constexpr int PASSES_TOGETHER = 8;

/* Longer passes decode each weight less often, but the wide types leave no registers for them. */
template <typename Type>
constexpr int LONGEST_PASS =
    Type::TILE_BYTES <= Q4_K::TILE_BYTES ? MATRIX_BATCH_ROWS : 2 * PANEL_ROWS;

/* What a block has to write, with its sums as [row][SUM_STRIDE]. */
struct Results {
    const float *sums, *scales;
    const int *out_rows;
    int n_rows;
};

/* Sixteen threads write a slab of a row. Each has a pair of each block, and in ROWS_MATRIX those
 * are neighbours. Several rows are loaded before any is stored, which the compiler may not do. */
template <bool IS_GATED, rows_format FORMAT>
DEVICE void write_slabs(const matmul_args &a, const Unit &unit, Results r)
{
    constexpr int SLABS = IS_GATED ? 1 : 2, STRIDE = MATMUL_THREADS / 16 / SLABS, BATCH = 2 * SLABS;
    int piece = threadIdx.x % 16, slab = threadIdx.x / 16 % SLABS * SLAB_COLUMNS;
    const device_rows out = unit.part.out;
#pragma unroll 1
    for (int first = threadIdx.x / 16 / SLABS; first < r.n_rows; first += BATCH * STRIDE) {
        float2 v[BATCH][4];
        size_t starts[BATCH];
#pragma unroll
        for (int i = 0; i < 4 * BATCH; i++) {
            int row = min(first + i / 4 * STRIDE, r.n_rows - 1);
            const float *from = r.sums + row * SUM_STRIDE + slab + i % 4 * 32 + 2 * piece;
            float2 sum = at<float2>(from), up = IS_GATED ? at<float2>(from + HALF_ROWS) : float2{};
            if (IS_GATED)
                sum = {swiglu(sum.x, up.x, a.limit), swiglu(sum.y, up.y, a.limit)};
            v[i / 4][i % 4] = {r.scales[row] * sum.x, r.scales[row] * sum.y};
            starts[i / 4] = (size_t)r.out_rows[row] * out.width + unit.first + slab;
        }
#pragma unroll
        for (int i = 0; i < BATCH && first + i * STRIDE < r.n_rows; i++) {
            if (FORMAT == ROWS_MATRIX)
                at<uint4>(out.data, starts[i] / 8 + piece) = {
                    to_halves(v[i][0]), to_halves(v[i][1]), to_halves(v[i][2]), to_halves(v[i][3])};
#pragma unroll
            for (int block = 0; block < 4 && FORMAT == ROWS_F32; block++)
                at<float2>(out.data, starts[i] / 2 + 16 * block + piece) = v[i][block];
        }
    }
}

DEVICE void write_out(const matmul_args &a, const Unit &unit, Results r)
{
    const device_rows out = unit.part.out;
    bool is_gated = unit.part.up_tiles, is_matrix = out.format == ROWS_MATRIX;
    int n_columns = unit.end - unit.first;
    bool is_usual = n_columns == (is_gated ? HALF_ROWS : 2 * HALF_ROWS) && out.width % 2 == 0 &&
                    !a.gate_product && out.format != ROWS_VECTOR;
    if (is_usual && is_gated)
        is_matrix ? write_slabs<true, ROWS_MATRIX>(a, unit, r)
                  : write_slabs<true, ROWS_F32>(a, unit, r);
    else if (is_usual)
        is_matrix ? write_slabs<false, ROWS_MATRIX>(a, unit, r)
                  : write_slabs<false, ROWS_F32>(a, unit, r);
#pragma unroll 1
    for (int row = warp_id(); !is_usual && row < r.n_rows; row += MATMUL_WARPS)
#pragma unroll 2
        for (int i = lane_id(); i < n_columns; i += 32) {
            const float *sum = r.sums + row * SUM_STRIDE + i;
            float result =
                unit.finish(r.out_rows[row], unit.first + i, *sum, is_gated ? sum[HALF_ROWS] : 0);
            store1(out, r.out_rows[row], unit.first + i, r.scales[row] * result);
        }
}

/* Leaves the sums in `shared`, as [row][SUM_STRIDE], and calls write_early() for the early ones. */
template <typename Type, typename Products, typename Write>
DEVICE void multiply(const matmul_args &a, const Pass &pass, const Unit &unit, const int *in_rows,
                     uint8_t *shared, Write write_early)
{
    constexpr int ROWS = Products::ROWS, STAGE_BYTES = Products::BYTES;
    uint4 *table = reinterpret_cast<uint4 *>(shared + STAGES * STAGE_BYTES);
    int n_slabs = 2 * a.n_tiles;
    int copy_row = threadIdx.x / 16, piece = threadIdx.x % 16;
    const uint4 *columns = &at<uint4>(a.in.data, unit.first_column / 8 + piece);
    uint32_t starts[ROWS / 16];
    auto fetch = [&](int slab, int stage) {
        uint32_t to =
            shared_address(shared) + stage * STAGE_BYTES + Products::offset(copy_row, piece);
        if (slab < n_slabs) {
#pragma unroll
            for (int i = 0; i < ROWS / 16; i++)
                copy16_async(to + i * 16 * 128, columns + slab * (SLAB_COLUMNS / 8) + starts[i]);
        }
        copies_commit();
    };

    StripReader<Type> strips[2];
    strips[0].open(unit.strip<Type>(pass.expert, 0, warp_id()), a);
    strips[1].open(unit.strip<Type>(pass.expert, 1, warp_id()), a);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS / 16; i++)
        starts[i] = in_rows[copy_row + 16 * i] * (a.in.width / 8U);
    fetch(0, 0);
    fetch(1, 1);
    fill_table<Type>(table);
    copies_wait<1>();
    Products::publish();
    __syncthreads();

    PanelSums<ROWS> sums[2] = {};
    int stage = 0;
    for (int first_slab = 0; first_slab < n_slabs; first_slab += 2) {
        strips[0].look_ahead(a, first_slab / 2);
        strips[1].look_ahead(a, first_slab / 2);
#pragma unroll
        for (int step = 0; step < 8; step++) {
            int slab = step / 4, quarter = step % 4;
            bool more = slab == 0 || first_slab + 2 < n_slabs;
            uint32_t panel = shared_address(shared) + stage * STAGE_BYTES;
            Fragments w[2];
#pragma unroll
            for (int strip = 0; strip < 2; strip++) {
                w[strip] = strips[strip].read(slab, quarter, more, table);
                Products::multiply_strip(sums, w, strip, panel, quarter);
            }
            if (quarter == 1) {
                /* Everyone is done with the slab before this one, and the next has arrived. */
                copies_wait<0>();
                Products::publish();
                __syncthreads();
                fetch(first_slab + slab + 2, stage == 0 ? STAGES - 1 : stage - 1);
            }
            if (quarter == 3)
                stage = stage == STAGES - 1 ? 0 : stage + 1;
        }
    }
    Products::template wait<0>();
    __syncthreads();

    float *mine = &at<float>(shared, 2 * (lane_id() % 4) * SUM_STRIDE + STRIP_ROWS * warp_id() +
                                         lane_id() / 4);
#pragma unroll
    for (int round = EARLY_ROWS ? 0 : 1; round < 2; round++) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (round == 0 || !EARLY_ROWS)
                Products::settle(sums[i]);
#pragma unroll
            for (int j = 0; j < ROWS / 2; j++) {
                int row = j / 4 * 8 + j % 2;
                if ((row >= EARLY_ROWS) == round)
                    mine[(row - round * EARLY_ROWS) * SUM_STRIDE + i * HALF_ROWS + j / 2 % 2 * 8] =
                        sums[i].values[j];
            }
        }
        if (round == 0) {
            __syncthreads();
            write_early();
            __syncthreads();
        }
    }
}

template <typename Type, bool WGMMA>
DEVICE void multiply_block(const matmul_args &a)
{
    constexpr int MOST_ROWS = WGMMA ? LONGEST_PASS<Type> : PANEL_ROWS;
    __shared__ int in_rows[MOST_ROWS], out_rows[MOST_ROWS];
    __shared__ float scales[MOST_ROWS];
    DependentLaunch launch(a.header);
    launch.begin();
    int index = blockIdx.z * gridDim.x + blockIdx.x;
    Pass pass = a.lists.batches ? Pass::of_expert(a, index, a.pass_rows)
                                : Pass::of_rows(a, index, a.pass_rows);
    if (pass.n_rows <= 0)
        return;
    Unit unit(a, blockIdx.y, HALF_ROWS);
    if (threadIdx.x < MOST_ROWS) {
        int out_row = pass.out_row(a, threadIdx.x);
        out_rows[threadIdx.x] = out_row;
        in_rows[threadIdx.x] = input_row(a, out_row);
        scales[threadIdx.x] = scale_of_row(a, out_row);
    }
    uint8_t *shared = align_panels(dynamic_shared());
    const float *sums = reinterpret_cast<float *>(shared);
    auto write_early = [&] {
        write_out(a, unit, {sums, scales, out_rows, min(pass.n_rows, EARLY_ROWS)});
    };
    if constexpr (!WGMMA)
        multiply<Type, WarpProducts<PANEL_ROWS>>(a, pass, unit, in_rows, shared, write_early);
    else if (MOST_ROWS > 128 && pass.n_rows > 128)
        multiply<Type, WarpgroupProducts<MOST_ROWS>>(a, pass, unit, in_rows, shared, write_early);
    else if (pass.n_rows > 96)
        multiply<Type, WarpgroupProducts<128>>(a, pass, unit, in_rows, shared, write_early);
    else if (pass.n_rows > 64)
        multiply<Type, WarpgroupProducts<96>>(a, pass, unit, in_rows, shared, write_early);
    else if (pass.n_rows > 32)
        multiply<Type, WarpgroupProducts<64>>(a, pass, unit, in_rows, shared, write_early);
    else
        multiply<Type, WarpgroupProducts<32>>(a, pass, unit, in_rows, shared, write_early);
    __syncthreads();
    write_out(a, unit,
              {sums, scales + EARLY_ROWS, out_rows + EARLY_ROWS, pass.n_rows - EARLY_ROWS});
}

template <typename Type, bool WGMMA>
static __global__ void __launch_bounds__(MATMUL_THREADS, 1) matmul(KERNEL_ARGS(matmul_args) a)
{
    if constexpr (!WGMMA || WarpgroupProducts<PANEL_ROWS>::IS_COMPILED)
        multiply_block<Type, WGMMA>(a);
}

int matmul_batch_rows(tensor_type type, int n_choices, int n_experts, const gpu_traits *gpu)
{
    if (n_choices <= gpu->tuned.values[TUNE_SKINNY_EXPERT_ROWS] * n_experts)
        return SKINNY_ROWS;
    return gpu->has_wgmma ? for_type(type, [](auto t) { return LONGEST_PASS<decltype(t)>; })
                          : PANEL_ROWS;
}

kernel_launch matmul_kernel(matmul_args *a, int max_rows, const gpu_traits *gpu)
{
    if (a->lists.batches ? a->lists.batch_rows == SKINNY_ROWS
                         : max_rows <= gpu->tuned.values[TUNE_SKINNY_ROWS])
        return skinny_matmul_kernel(a, max_rows, gpu);
    divide_work(a, HALF_ROWS, 1);
    bool is_small = a->n_units * DIV_UP(max_rows, PANEL_ROWS) <= gpu->n_multiprocessors;
    int n_rows = a->pass_rows = a->lists.batches              ? a->lists.batch_rows
                                : gpu->has_wgmma && !is_small ? 2 * PANEL_ROWS
                                                              : PANEL_ROWS;
    a->n_stages = gpu->tuned.values[TUNE_PREFETCH_TILES];
    int n_passes = a->lists.batches ? a->lists.most_batches : DIV_UP(max_rows, n_rows);
    dim3 grid(MIN_OF(n_passes, PASSES_TOGETHER), a->n_units, DIV_UP(n_passes, PASSES_TOGETHER));
    return for_type(a->parts[0].type, [&](auto t) {
        using Type = decltype(t);
        int loop_bytes = STAGES * n_rows * PANEL_ROW_BYTES + Type::TABLE_BYTES;
        int sum_bytes = (n_rows - EARLY_ROWS) * SUM_STRIDE * (int)sizeof(float);
        return launch_of(gpu->has_wgmma ? matmul<Type, true> : matmul<Type, false>, grid,
                         MATMUL_THREADS, MAX_OF(loop_bytes, sum_bytes) + PANEL_ALIGNMENT);
    });
}
