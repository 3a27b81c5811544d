/* A warp's window on its two strips, in shared memory. Copies need no registers, so a kernel can
 * fetch much of its matrix while it waits for its turn, and they do not hold up the warp's other
 * loads. Hopper has an engine for them; elsewhere each lane copies its share. */
#pragma once

#include "product.cuh"

constexpr int MOST_STAGES = 4;

#if __CUDA_ARCH__ >= 900
static __shared__ uint64_t barriers[PRODUCT_WARPS][MOST_STAGES];
#endif

template <typename Type>
class WeightRing
{
  public:
    /* A stage is a whole tile of each strip, or of a wide type a part that is contiguous. */
    static constexpr int STAGE_QUARTERS = Type::TILE_BYTES > 8000 ? 2 : Type::TILE_BYTES > 4000 ? 4 : 8;
    static constexpr int PART_BYTES = Type::TILE_BYTES * STAGE_QUARTERS / 8;
    static constexpr int STAGE_BYTES = 2 * PART_BYTES;

    DEVICE WeightRing(int warp, uint8_t *memory, int n_stages)
        : memory(memory), warp(warp), n_stages(n_stages)
    {
        prepare();
    }

    /* When the strips before these have been used up. */
    DEVICE void start(const uint8_t *first, const uint8_t *second, int n_tiles)
    {
        from[0] = first;
        from[1] = second;
        n_left = n_tiles * (8 / STAGE_QUARTERS);
#pragma unroll 1
        for (int i = stage; i < stage + n_stages; i++)
            fill(i < n_stages ? i : i - n_stages);
    }

    /* Where a strip's tile would start, given that the stage has these quarters of it. */
    DEVICE const uint8_t *tile(int strip, int first_quarter) const
    {
        return memory + stage * STAGE_BYTES + (strip - first_quarter / STAGE_QUARTERS) * PART_BYTES;
    }

    DEVICE void advance()
    {
        __syncwarp();
        fill(stage);
        if (++stage == n_stages) {
            stage = 0;
            lap ^= 1;
        }
    }

#if __CUDA_ARCH__ >= 900
    DEVICE void wait() const
    {
        asm volatile("{ .reg .pred arrived;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 arrived, [%0], %1;\n"
                     "@!arrived bra again; }" ::"r"(barrier(stage)),
                     "r"(lap)
                     : "memory");
    }

  private:
    DEVICE uint32_t barrier(int index) const
    {
        return shared_address(&barriers[warp][index]);
    }

    DEVICE void prepare() const
    {
        if (lane_id() < MOST_STAGES)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(lane_id())) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
    }

    DEVICE void copy(uint32_t to, int index) const
    {
        uint32_t elected;
        asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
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
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                         ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to + i * PART_BYTES),
                         "l"(from[i]), "n"(PART_BYTES), "r"(barrier(index)), "l"(policy)
                         : "memory");
    }

    DEVICE void commit() const {}
#else
    /* With two stages or more. */
    DEVICE void wait() const
    {
        copies_wait<1>();
        __syncwarp();
    }

  private:
    DEVICE void prepare() const {}

    DEVICE void copy(uint32_t to, int) const
    {
#pragma unroll
        for (int i = 0; i < 2 * DIV_UP(PART_BYTES, 512); i++) {
            int offset = 16 * lane_id() + i / 2 * 512;
            if (offset < PART_BYTES)
                copy16_async(to + i % 2 * PART_BYTES + offset, from[i % 2] + offset);
        }
    }

    DEVICE void commit() const
    {
        copies_commit();
    }
#endif

    DEVICE void fill(int index)
    {
        if (n_left-- > 0)
            copy(shared_address(memory) + index * STAGE_BYTES, index);
        commit();
        from[0] += PART_BYTES;
        from[1] += PART_BYTES;
    }

    uint8_t *memory;
    int warp, n_stages, n_left, stage = 0, lap = 0;
    const uint8_t *from[2];
};
