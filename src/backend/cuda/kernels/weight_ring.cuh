/* A warp's window on its two strips, in shared memory. Copies need no registers, so a kernel can
 * fetch much of its matrix while it waits for its turn, and they do not hold up the warp's other
 * loads. From Hopper on, the TMA engine makes them; before, each lane copies its share. The
 * portable kernels have no such copies, so their window is the weights' own memory. */
#pragma once

#include "matmul_work.cuh"

constexpr int MOST_STAGES = 4;
constexpr int RING_BARRIER_BYTES = 1024; /* of static shared memory, at most */

#ifdef HAS_SM90
static __shared__ uint64_t barriers[MOST_EXPERT_WARPS][MOST_STAGES];
/* The same memory, but consumer Blackwell does not copy to the cluster's window in hardware. */
#if __CUDA_ARCH__ >= 1200
#define BULK_TARGET "shared::cta"
#else
#define BULK_TARGET "shared::cluster"
#endif
#endif

template <typename Type>
class WeightRing
{
  public:
    /* A stage is a whole tile of each strip, or of a wide type a part that is contiguous. Two
     * parts may overlap. */
    static constexpr int STAGE_QUARTERS = Type::TILE_BYTES > 8000               ? 2
                                          : Type::TILE_BYTES > Q4_K::TILE_BYTES ? 4
                                                                                : 8;
    static constexpr int OVERLAP_BYTES = STAGE_QUARTERS == 4 ? Type::UNIT_BYTES : 0;
    static constexpr int PART_BYTES = (Type::TILE_BYTES + OVERLAP_BYTES) * STAGE_QUARTERS / 8;
    static constexpr int STAGE_BYTES = PORTABLE ? 0 : 2 * PART_BYTES;

#ifdef RORQUAL_PORTABLE_KERNELS
    DEVICE WeightRing(int, const matmul_args &, uint8_t *) {}

    template <typename Source>
    DEVICE void start(Source &source)
    {
        source.next(parts);
    }

    DEVICE void wait() const {}

    DEVICE const uint8_t *tile(int strip, int first_quarter) const
    {
        return parts[strip] - first_quarter / STAGE_QUARTERS * (PART_BYTES - OVERLAP_BYTES);
    }

    template <typename Source>
    DEVICE void advance(Source &source)
    {
        __syncwarp();
        source.next(parts);
    }

  private:
    const uint8_t *parts[2] = {};
#else
    DEVICE WeightRing(int warp, const matmul_args &a, uint8_t *all_rings)
        : memory(all_rings + warp * a.ring_bytes), warp(warp), n_stages(a.n_stages),
          is_bulk(a.copies_in_bulk)
    {
#ifdef HAS_SM90
        if (lane_id() < MOST_STAGES)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(lane_id()))
                         : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
#endif
    }

    /* source.next() gives the two parts of each stage in turn, and false after the last. */
    template <typename Source>
    DEVICE void start(Source &source)
    {
#pragma unroll 1
        for (int i = 0; i < n_stages; i++)
            fill(i, source);
    }

    /* Where a strip's tile would start, given that the stage has these quarters of it. */
    DEVICE const uint8_t *tile(int strip, int first_quarter) const
    {
        int part = first_quarter / STAGE_QUARTERS;
        return memory + stage * STAGE_BYTES + (strip - part) * PART_BYTES + part * OVERLAP_BYTES;
    }

    template <typename Source>
    DEVICE void advance(Source &source)
    {
        __syncwarp();
        fill(stage, source);
        if (++stage == n_stages) {
            stage = 0;
            lap ^= 1;
        }
    }

    DEVICE void wait() const
    {
#ifdef HAS_SM90
        if (is_bulk) {
            asm volatile("{ .reg .pred arrived;\n"
                         "again: mbarrier.try_wait.parity.shared::cta.b64 arrived, [%0], %1;\n"
                         "@!arrived bra again; }" ::"r"(barrier(stage)),
                         "r"(lap)
                         : "memory");
            return;
        }
#endif
        n_stages == 1 ? copies_wait<0>() : copies_wait<1>(); /* so these have at most two stages */
        __syncwarp();
    }

  private:
#ifdef HAS_SM90
    DEVICE uint32_t barrier(int index) const
    {
        return shared_address(&barriers[warp][index]);
    }

    DEVICE void copy_in_bulk(uint32_t to, const uint8_t *from[2], int index) const
    {
        uint32_t elected;
        asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
                     : "=r"(elected));
        if (!elected)
            return;
        /* Weights pass through once; code, activations and cache rows should stay in L2. */
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier(index)),
                     "n"(STAGE_BYTES)
                     : "memory");
#pragma unroll
        for (int i = 0; i < 2; i++)
            asm volatile("cp.async.bulk." BULK_TARGET ".global.mbarrier::complete_tx::bytes"
                         ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to + i * PART_BYTES),
                         "l"(from[i]), "n"(PART_BYTES), "r"(barrier(index)), "l"(policy)
                         : "memory");
    }

#endif

    template <typename Source>
    DEVICE void fill(int index, Source &source)
    {
        const uint8_t *from[2];
        uint32_t to = shared_address(memory) + index * STAGE_BYTES;
        bool has_more = source.next(from);
#ifdef HAS_SM90
        if (is_bulk) {
            if (has_more)
                copy_in_bulk(to, from, index);
            return;
        }
#endif
        if (has_more) {
#pragma unroll
            for (int i = 0; i < 2 * DIV_UP(PART_BYTES, 512); i++)
                if (int offset = 16 * lane_id() + i / 2 * 512; offset < PART_BYTES)
                    copy16_async(to + i % 2 * PART_BYTES + offset, from[i % 2] + offset);
        }
        copies_commit();
    }

    uint8_t *memory;
    int warp, n_stages, stage = 0, lap = 0;
    bool is_bulk;
#endif
};

/* The source for a run of two strips. */
template <typename Type>
struct Strips {
    DEVICE bool next(const uint8_t *from[2])
    {
        if (n_left == 0)
            return false;
        from[0] = starts[0] + offset;
        from[1] = starts[1] + offset;
        offset += WeightRing<Type>::PART_BYTES - (n_left % 2 ? 0 : WeightRing<Type>::OVERLAP_BYTES);
        n_left--;
        return true;
    }

    const uint8_t *starts[2];
    int n_left;
    size_t offset;
};

#ifdef RORQUAL_PORTABLE_KERNELS
/* Adds the lane's own part of a quarter to the sums of its two rows. With few input rows, that is
 * less work than mma(), which moves operands between lanes and always takes eight. */
DEVICE void add_own_part(float sums[2], const Fragments &w, uint4 x)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        sums[i % 2] = dot_halves(w.steps[i / 4][i % 4], word_of(x, i / 2), sums[i % 2]);
}
#endif

/* Decodes the ring's next tiles, and calls use(strip, 4 * slab + quarter, fragments). */
template <typename Type, typename Source, typename Use>
DEVICE void for_fragments(WeightRing<Type> &ring, Source &source, const uint4 *table, Use use)
{
    constexpr int STAGE_QUARTERS = WeightRing<Type>::STAGE_QUARTERS;
    typename Type::Head heads[2];
#pragma unroll
    for (int step = 0; step < 8; step++) {
        int slab = step / 4, quarter = step % 4;
        if (step % STAGE_QUARTERS == 0)
            ring.wait();
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint8_t *tile = ring.tile(i, step);
            if (quarter == 0)
                heads[i] = Type::load_head(tile, slab, lane_id());
            use(i, step,
                decode_quarter<Type>(heads[i], Type::load_codes(tile, slab, lane_id(), quarter),
                                     quarter, table));
        }
        if ((step + 1) % STAGE_QUARTERS == 0)
            ring.advance(source);
    }
}
