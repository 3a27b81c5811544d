/* Skinny GEMM: a prefill step's products for 16 rows at a time, as in a short step or an expert
 * that few rows chose. The sums are in matmul.cu's order, so the bits do not depend on which of the
 * two runs. */
#include "panels.cuh"
#include "strip_reader.cuh"
#include "weight_ring.cuh"

#include <type_traits>

using Products = WarpProducts<SKINNY_ROWS>;
constexpr int STAGES = 3; /* of the input, each a tile wide */
constexpr int STAGE_BYTES = 2 * Products::BYTES;
constexpr int FEWEST_WARPS = 2;

/* Narrow types hide their latency by many warps, for which rings would leave no room. */
template <typename Type>
constexpr bool IS_NARROW = Type::TILE_BYTES < Q3_K::TILE_BYTES;
template <typename Type>
constexpr bool HAS_RING = !PORTABLE && !IS_NARROW<Type>;

/* Both readers call use(strip, 4 * slab + quarter, fragments) for each tile in turn. */
template <typename Type>
class RingReader
{
  public:
    DEVICE RingReader(const matmul_args &a, int warp, uint8_t *rings) : ring(warp, a, rings) {}

    DEVICE void open(const matmul_args &a, const uint8_t *first, const uint8_t *second)
    {
        strips = {{first, second}, a.n_tiles * (8 / WeightRing<Type>::STAGE_QUARTERS)};
        ring.start(strips);
    }

    template <typename Use>
    DEVICE void read(const matmul_args &, int, const uint4 *table, Use use)
    {
        for_fragments(ring, strips, table, use);
    }

  private:
    WeightRing<Type> ring;
    Strips<Type> strips;
};

template <typename Type>
class RegisterReader
{
  public:
    DEVICE RegisterReader(const matmul_args &, int, uint8_t *) {}

    DEVICE void open(const matmul_args &a, const uint8_t *first, const uint8_t *second)
    {
        strips[0].open(first, a);
        strips[1].open(second, a);
    }

    template <typename Use>
    DEVICE void read(const matmul_args &a, int tile, const uint4 *table, Use use)
    {
        strips[0].look_ahead(a, tile);
        strips[1].look_ahead(a, tile);
#pragma unroll
        for (int i = 0; i < 16; i++)
            use(i % 2, i / 2,
                strips[i % 2].read(i / 8, i / 2 % 4, i < 8 || tile + 1 < a.n_tiles, table));
    }

  private:
    StripReader<Type> strips[2];
};

template <int USED_ROWS, typename Reader, typename Fetch>
DEVICE void multiply(const matmul_args &a, Reader &reader, uint32_t panels, const uint4 *table,
                     Fetch fetch, PanelSums<SKINNY_ROWS> sums[2])
{
#pragma unroll 1
    for (unsigned tile = 0; tile < a.n_tiles; tile++) {
        copies_wait<1>();
        __syncthreads();
        fetch(tile + 2);
        Fragments w[2];
        reader.read(a, tile, table, [&](int strip, int step, const Fragments &fragments) {
            w[strip] = fragments;
            if (strip == 1)
                Products::multiply<USED_ROWS>(
                    sums[0], sums[1], w,
                    panels + tile % STAGES * STAGE_BYTES + step / 4 * Products::BYTES, step % 4);
        });
    }
}

template <typename Type>
static __global__ void __launch_bounds__(MATMUL_THREADS, IS_NARROW<Type> ? 3 : 2)
    skinny_matmul(KERNEL_ARGS(matmul_args) a)
{
    __shared__ int in_rows[SKINNY_ROWS];
    DependentLaunch launch(a.header);
    if (a.lists.batches && !a.lists_settled)
        launch.begin();
    Pass pass = a.lists.batches ? Pass::of_expert(a, blockIdx.y, SKINNY_ROWS)
                                : Pass::of_rows(a, blockIdx.y, SKINNY_ROWS);
    if (pass.n_rows <= 0 && (blockIdx.x | blockIdx.y))
        return;
    int warp = __shfl_sync(ALL_LANES, warp_id(), 0);
    Unit unit(a, blockIdx.x * (blockDim.x / 32) + warp, STRIP_ROWS);
    uint8_t *shared = align_panels(dynamic_shared());
    uint32_t panels = shared_address(shared);
    uint4 *table = reinterpret_cast<uint4 *>(shared + STAGES * STAGE_BYTES);
    std::conditional_t<HAS_RING<Type>, RingReader<Type>, RegisterReader<Type>> reader(
        a, warp, &at<uint8_t>(table, Type::TABLE_BYTES));
    int lane_row = 0;
    if (pass.n_rows > 0) {
        reader.open(a, unit.strip<Type>(pass.expert, 0, 0), unit.strip<Type>(pass.expert, 1, 0));
        lane_row = pass.out_row(a, lane_id());
    }
    if (threadIdx.x < SKINNY_ROWS)
        in_rows[threadIdx.x] = input_row(a, lane_row);
    fill_table<Type>(table);
    if (!a.lists.batches || a.lists_settled)
        launch.begin();
    if (pass.n_rows <= 0)
        return;
    __syncthreads();

    constexpr int WARP_ROWS = SKINNY_ROWS / (IS_NARROW<Type> ? MATMUL_WARPS : FEWEST_WARPS);
    uint32_t starts[WARP_ROWS];
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++)
        starts[i] = in_rows[(warp + i * (blockDim.x / 32)) % SKINNY_ROWS] * (a.in.width / 8U);
    auto fetch = [&](unsigned tile) {
        const uint4 *columns =
            &at<uint4>(a.in.data, (unit.first_column + tile * TILE_COLUMNS) / 8 + lane_id());
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            if (int row = warp + i * (blockDim.x / 32); row < pass.n_rows && tile < a.n_tiles)
                copy16_async(panels + tile % STAGES * STAGE_BYTES +
                                 Products::offset(row, lane_id()),
                             columns + starts[i]);
        if (!HAS_RING<Type> || a.copies_in_bulk) /* or else they join the ring's next group */
            copies_commit();
    };
    fetch(0);
    fetch(1);
    copies_commit();
    copies_wait<0>();
    PanelSums<SKINNY_ROWS> sums[2] = {};
    if (PORTABLE || pass.n_rows > 8)
        multiply<SKINNY_ROWS>(a, reader, panels, table, fetch, sums);
    else
        multiply<8>(a, reader, panels, table, fetch, sums);
    Products::settle(sums[0]);
    Products::settle(sums[1]);

    float lane_scale = scale_of_row(a, lane_row);
#pragma unroll
    for (int i = 0; i < SKINNY_ROWS / 2; i++) {
        int row = i / 4 * 8 + 2 * (lane_id() % 4) + i % 2;
        int out_row = __shfl_sync(ALL_LANES, lane_row, row);
        float scale = __shfl_sync(ALL_LANES, lane_scale, row);
        float sum = sums[0].values[i];
#pragma unroll 1
        for (int column = unit.first + i / 2 % 2 * 8 + lane_id() / 4;
             column < unit.end && row < pass.n_rows; column += STRIP_ROWS, sum = sums[1].values[i])
            store1(unit.part.out, out_row, column,
                   scale * unit.finish(out_row, column, sum, sums[1].values[i]));
    }
}

kernel_launch skinny_matmul_kernel(matmul_args *a, int max_rows, const gpu_traits *gpu)
{
    int n_passes = a->lists.batches ? a->lists.most_batches : DIV_UP(max_rows, SKINNY_ROWS);
    a->copies_in_bulk = gpu->has_bulk_copies;
    return for_type(a->parts[0].type, [&](auto t) {
        using Type = decltype(t);
        int n_warps = MATMUL_WARPS;
        auto shared_bytes = [&] {
            a->n_stages = !HAS_RING<Type>
                              ? gpu->tuned.values[TUNE_PREFETCH_TILES] * (a->lists.batches ? 1 : 2)
                          : a->copies_in_bulk && n_warps == FEWEST_WARPS ? MOST_STAGES
                                                                         : 2;
            a->ring_bytes = HAS_RING<Type> ? a->n_stages * WeightRing<Type>::STAGE_BYTES : 0;
            return PANEL_ALIGNMENT + STAGES * STAGE_BYTES + Type::TABLE_BYTES +
                   n_warps * a->ring_bytes;
        };
        /* Small blocks spread a small matrix over the card. */
        divide_work(a, STRIP_ROWS, 1);
        while (!IS_NARROW<Type> && n_warps > FEWEST_WARPS &&
               (2 * a->n_units * n_passes <= n_warps * gpu->n_multiprocessors ||
                shared_bytes() + RING_BARRIER_BYTES > gpu->block_shared_bytes))
            n_warps /= 2;
        /* A block's warps share their input columns. */
        divide_work(a, STRIP_ROWS, n_warps, n_warps);
        return launch_of(skinny_matmul<Type>, dim3(a->n_units / n_warps, n_passes), 32 * n_warps,
                         shared_bytes());
    });
}
