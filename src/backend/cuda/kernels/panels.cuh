/* Multiplies fragments in registers by rows in shared memory: with wgmma on Hopper, and with the
 * same layouts through mma or AMD's WMMA elsewhere.
 *
 * A panel is 64 rows of one slab, as two halves of 64 columns. Within each 128-byte line the
 * 16-byte pieces are swizzled by the row, as wgmma wants and as keeps ldmatrix free of conflicts.
 */
#pragma once

#include "tiles.cuh"

constexpr int PANEL_ROWS = 64;
constexpr int PANEL_BYTES = PANEL_ROWS * SLAB_COLUMNS * sizeof(half);
constexpr int PANEL_ALIGNMENT = 1024;

DEVICE uint8_t *align_panels(void *shared)
{
    return static_cast<uint8_t *>(shared) + -shared_address(shared) % PANEL_ALIGNMENT;
}

/* Where piece 0 to 15 of a row lies. */
DEVICE uint32_t panel_offset(int row, int piece)
{
    return piece / 8 * (PANEL_BYTES / 2) + 128 * row + 16 * ((piece ^ row) % 8);
}

/* A warp's 16 x 64 sums. After products_settle(), values 4n to 4n + 3 are those of mma() for the
 * panel's rows from 8n on. */
struct PanelSums {
    float values[32];
};

#ifdef HAS_WGMMA

constexpr int MOST_PANELS = 2;

/* Between a thread's copies into a panel and the barrier that publishes them. */
DEVICE void panels_publish()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void products_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void products_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int STILL_PENDING>
DEVICE void products_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}

#define EIGHT_SUMS(i)                                                                              \
    "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3]), "+f"(s[i + 4]), "+f"(s[i + 5]),    \
        "+f"(s[i + 6]), "+f"(s[i + 7])

/* Keeps the compiler from reading the sums before the wait that precedes this. */
DEVICE void products_settle(PanelSums &sums)
{
    float *s = sums.values;
    asm volatile("" : EIGHT_SUMS(0), EIGHT_SUMS(8), EIGHT_SUMS(16), EIGHT_SUMS(24)::"memory");
}

/* Four neighbouring warps call this together. */
DEVICE void panel_multiply(PanelSums &sums, const Fragments &a, uint32_t panel, int quarter)
{
    /* 128-byte swizzle, and 1024 bytes from one group of 8 rows to the next. */
    constexpr uint64_t LAYOUT = 1ULL << 62 | 64ULL << 32 | 1ULL << 16;
    float *s = sums.values;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t start = ((panel & 0x3ffff) >> 4) + panel_offset(0, 4 * quarter + 2 * i) / 16;
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                     "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,"
                     "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, "
                     "1, 1, 1, 0;"
                     : EIGHT_SUMS(0), EIGHT_SUMS(8), EIGHT_SUMS(16), EIGHT_SUMS(24)
                     : "r"(a.steps[i][0]), "r"(a.steps[i][1]), "r"(a.steps[i][2]),
                       "r"(a.steps[i][3]), "l"(LAYOUT + start));
    }
}

DEVICE void panel_multiply(PanelSums &first, PanelSums &second, const Fragments a[2],
                           uint32_t panel, int quarter)
{
    panel_multiply(first, a[0], panel, quarter);
    panel_multiply(second, a[1], panel, quarter);
}

#else

constexpr int MOST_PANELS = 1; /* most other cards have 99 KB of shared memory */

DEVICE void panels_publish() {}
DEVICE void products_begin() {}
DEVICE void products_commit() {}

template <int STILL_PENDING>
DEVICE void products_wait()
{
}

#ifdef RORQUAL_PORTABLE_KERNELS

/* WMMA takes the panel's rows on the left, straight from shared memory, and in an order that leaves
 * in each lane the sums of two lanes of mma(). The weights change lanes once for all 64 rows. */
DEVICE void panel_multiply(PanelSums &first, PanelSums &second, const Fragments a[2],
                           uint32_t panel, int quarter)
{
    int lane = lane_id() % 16;
    int row = lane / 4 % 2 * 8 + lane % 2 * 4 + lane / 8 * 2 + lane / 2 % 2;
#pragma unroll
    for (int step = 0; step < 2; step++) {
        Words<8> weights[2];
#pragma unroll
        for (int strip = 0; strip < 2; strip++) {
            const uint32_t *mine = a[strip].steps[step];
            Words<4> parts[4];
            gather(Words<4>{{mine[0], mine[1], mine[2], mine[3]}}, lane % 8 * 4, parts);
#pragma unroll
            for (int k = 0; k < 8; k++)
                weights[strip].at[k] =
                    lane < 8 ? parts[k % 4].at[k / 4 * 2] : parts[k % 4].at[k / 4 * 2 + 1];
        }
#pragma unroll
        for (int n = 0; n < PANEL_ROWS / 16; n++) {
            uint32_t address = panel + 16 * 128 * n;
            uint4 low = at_shared<uint4>(address + panel_offset(row, 4 * quarter + 2 * step));
            uint4 high = at_shared<uint4>(address + panel_offset(row, 4 * quarter + 2 * step + 1));
            Words<8> x = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
            wmma(first.values + 8 * n, x, weights[0]);
            wmma(second.values + 8 * n, x, weights[1]);
        }
    }
}

DEVICE void products_settle(PanelSums &sums)
{
    int g = lane_id() / 4, t = lane_id() % 4;
#pragma unroll
    for (int n = 0; n < PANEL_ROWS / 16; n++) {
        float *values = sums.values + 8 * n;
        Words<8> mine, rows[2];
#pragma unroll
        for (int i = 0; i < 8; i++)
            mine.at[i] = __float_as_uint(values[i]);
        gather<8>(mine, t / 2 * 16 + g, rows);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32_t *from = rows[i / 2 % 2].at + i / 4 * 2 + i % 2;
            uint32_t even = from[0], odd = from[4]; /* choosing an address would need a stack */
            values[i] = __uint_as_float(t % 2 ? odd : even);
            hold_here(values[i]);
        }
    }
}

#else

DEVICE void products_settle(PanelSums &) {}

DEVICE void panel_multiply(PanelSums &first, PanelSums &second, const Fragments a[2],
                           uint32_t panel, int quarter)
{
    uint32_t address = panel + panel_offset(lane_id() % 8, 4 * quarter + lane_id() / 8);
#pragma unroll
    for (int n = 0; n < PANEL_ROWS / 8; n++) {
        uint4 b = load_matrices(address + 1024 * n);
        mma(first.values + 4 * n, a[0].steps[0], b.x, b.y);
        mma(second.values + 4 * n, a[1].steps[0], b.x, b.y);
        mma(first.values + 4 * n, a[0].steps[1], b.z, b.w);
        mma(second.values + 4 * n, a[1].steps[1], b.z, b.w);
    }
}

#endif
#endif
