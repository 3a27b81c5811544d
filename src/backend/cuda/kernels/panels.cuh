/* Multiplies fragments in registers by rows in shared memory: with wgmma on Hopper, and with the
 * same layouts through mma or AMD's WMMA elsewhere.
 *
 * A panel is some rows of one slab, as two halves of 64 columns. Within each 128-byte line the
 * 16-byte pieces are swizzled by the row, as wgmma wants and as keeps ldmatrix free of conflicts.
 */
#pragma once

#include "tiles.cuh"

constexpr int PANEL_ROWS = 64; /* at most without wgmma: most cards have 99 KB of shared memory */
constexpr int PANEL_ROW_BYTES = SLAB_COLUMNS * sizeof(half);
constexpr int PANEL_ALIGNMENT = 1024;

DEVICE uint8_t *align_panels(void *shared)
{
    return static_cast<uint8_t *>(shared) + -shared_address(shared) % PANEL_ALIGNMENT;
}

template <int ROWS_>
struct Panel {
    static constexpr int ROWS = ROWS_, BYTES = ROWS * PANEL_ROW_BYTES;

    /* Where piece 0 to 15 of a row lies. */
    static DEVICE uint32_t offset(int row, int piece)
    {
        return piece / 8 * (BYTES / 2) + 128 * row + 16 * ((piece ^ row) % 8);
    }
};

/* A warp's sums for 16 weight rows. After settle(), values 4n to 4n + 3 are those of mma() for the
 * panel's rows from 8n on. */
template <int ROWS>
struct PanelSums {
    float values[ROWS / 2];
};

/* Products by each warp alone. */
template <int ROWS>
struct WarpProducts : Panel<ROWS> {
    static constexpr bool IS_COMPILED = true;

    static DEVICE void publish() {}
    static DEVICE void begin() {}
    static DEVICE void commit() {}

    template <int STILL_PENDING>
    static DEVICE void wait()
    {
    }

    template <int USED_ROWS = ROWS>
    static DEVICE void multiply(PanelSums<ROWS> &first, PanelSums<ROWS> &second,
                                const Fragments a[2], uint32_t panel, int quarter);
    static DEVICE void settle(PanelSums<ROWS> &sums);

    /* As each strip's fragments become ready. */
    static DEVICE void multiply_strip(PanelSums<ROWS> sums[2], const Fragments a[2], int strip,
                                      uint32_t panel, int quarter)
    {
        if (strip == 1)
            multiply(sums[0], sums[1], a, panel, quarter);
    }
};

#ifdef HAS_WGMMA
#define EIGHT_SUMS(i)                                                                              \
    "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3]), "+f"(s[i + 4]), "+f"(s[i + 5]),    \
        "+f"(s[i + 6]), "+f"(s[i + 7])
#define SUMS_16 EIGHT_SUMS(0), EIGHT_SUMS(8)
#define SUMS_32 SUMS_16, EIGHT_SUMS(16), EIGHT_SUMS(24)
#define SUMS_48 SUMS_32, EIGHT_SUMS(32), EIGHT_SUMS(40)
#define SUMS_64 SUMS_48, EIGHT_SUMS(48), EIGHT_SUMS(56)
#define SUMS_80 SUMS_64, EIGHT_SUMS(64), EIGHT_SUMS(72)
#define PLACES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define PLACES_32 PLACES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define PLACES_48 PLACES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define PLACES_64 PLACES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PLACES_80 PLACES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define WGMMA(rows, n, others)                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.f16.f16 {" PLACES_##n          \
                 "}, " others ";"                                                                  \
                 : SUMS_##n                                                                        \
                 : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(descriptor),                    \
                   "n"(HALF_BYTES > 0 ? 1 : 0))

/* As mma() for N columns, which are rows of a panel. With HALF_BYTES, the distance between a
 * panel's halves, its rows are summed over instead. */
template <int N, int HALF_BYTES = 0>
DEVICE void wgmma(float *s, const uint32_t w[4], uint32_t panel, int offset)
{
    /* 128-byte swizzle, and 1024 bytes from one group of 8 rows to the next. */
    constexpr uint64_t LAYOUT = 1ULL << 62 | 64ULL << 32 | MAX_OF(HALF_BYTES / 16, 1) << 16;
    uint64_t descriptor = LAYOUT + (((panel & 0x3ffff) >> 4) + offset / 16);
    if constexpr (N == 32)
        WGMMA(32, 16, "{%16,%17,%18,%19}, %20, 1, 1, 1, %21");
    else if constexpr (N == 64)
        WGMMA(64, 32, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37");
    else if constexpr (N == 96)
        WGMMA(96, 48, "{%48,%49,%50,%51}, %52, 1, 1, 1, %53");
    else if constexpr (N == 128)
        WGMMA(128, 64, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69");
    else
        WGMMA(160, 80, "{%80,%81,%82,%83}, %84, 1, 1, 1, %85");
}
#else
template <int N, int HALF_BYTES = 0>
DEVICE void wgmma(float *, const uint32_t *, uint32_t, int)
{
}
#endif

/* Asynchronous products by four neighbouring warps together. */
template <int ROWS>
struct WarpgroupProducts : Panel<ROWS> {
#ifndef HAS_WGMMA
    static constexpr bool IS_COMPILED = false;
#else
    static constexpr bool IS_COMPILED = true;

    /* Between a thread's copies into a panel and the barrier that publishes them. */
    static DEVICE void publish()
    {
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    static DEVICE void begin()
    {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    }

    static DEVICE void commit()
    {
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    template <int STILL_PENDING>
    static DEVICE void wait()
    {
        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
    }

    /* Keeps the compiler from reading the sums before the wait that precedes this. */
    static DEVICE void settle(PanelSums<ROWS> &sums)
    {
#pragma unroll
        for (float &sum : sums.values)
            pin_register(sum);
    }

    static DEVICE void multiply(PanelSums<ROWS> &sums, const uint32_t w[4], uint32_t panel,
                                int step)
    {
        wgmma<ROWS>(sums.values, w, panel, Panel<ROWS>::offset(0, 2 * step));
    }

    static DEVICE void multiply(PanelSums<ROWS> &first, PanelSums<ROWS> &second,
                                const Fragments a[2], uint32_t panel, int quarter)
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            multiply(i % 2 ? second : first, a[i % 2].steps[i / 2], panel, 2 * quarter + i / 2);
    }

    /* A warp stalls while its products queue, so it decodes the other strip in between. */
    static DEVICE void multiply_strip(PanelSums<ROWS> sums[2], const Fragments a[2], int strip,
                                      uint32_t panel, int quarter)
    {
        begin();
        multiply(sums[strip], a[strip].steps[0], panel, 2 * quarter);
        multiply(sums[strip], a[strip].steps[1], panel, 2 * quarter + 1);
        commit();
        wait<2>();
    }
#endif
};

#ifdef RORQUAL_PORTABLE_KERNELS

/* WMMA takes the panel's rows on the left, straight from shared memory, and in an order that leaves
 * in each lane the sums of two lanes of mma(). The weights change lanes once for all rows. */
template <int ROWS>
template <int USED_ROWS>
DEVICE void WarpProducts<ROWS>::multiply(PanelSums<ROWS> &first, PanelSums<ROWS> &second,
                                         const Fragments a[2], uint32_t panel, int quarter)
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
        for (int n = 0; n < ROWS / 16; n++) {
            uint32_t address = panel + 16 * 128 * n;
            uint4 low =
                at_shared<uint4>(address + Panel<ROWS>::offset(row, 4 * quarter + 2 * step));
            uint4 high =
                at_shared<uint4>(address + Panel<ROWS>::offset(row, 4 * quarter + 2 * step + 1));
            Words<8> x = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
            wmma(first.values + 8 * n, x, weights[0]);
            wmma(second.values + 8 * n, x, weights[1]);
        }
    }
}

template <int ROWS>
DEVICE void WarpProducts<ROWS>::settle(PanelSums<ROWS> &sums)
{
    int g = lane_id() / 4, t = lane_id() % 4;
#pragma unroll
    for (int n = 0; n < ROWS / 16; n++) {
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

template <int ROWS>
DEVICE void WarpProducts<ROWS>::settle(PanelSums<ROWS> &)
{
}

template <int ROWS>
template <int USED_ROWS>
DEVICE void WarpProducts<ROWS>::multiply(PanelSums<ROWS> &first, PanelSums<ROWS> &second,
                                         const Fragments a[2], uint32_t panel, int quarter)
{
    uint32_t address = panel + Panel<ROWS>::offset(lane_id() % 8, 4 * quarter + lane_id() / 8);
#pragma unroll
    for (int n = 0; n < USED_ROWS / 8; n++) {
        uint4 b = load_matrices(address + 1024 * n);
        mma(first.values + 4 * n, a[0].steps[0], b.x, b.y);
        mma(second.values + 4 * n, a[1].steps[0], b.x, b.y);
        mma(first.values + 4 * n, a[0].steps[1], b.z, b.w);
        mma(second.values + 4 * n, a[1].steps[1], b.z, b.w);
    }
}

#endif
