/* AMX's instructions in plain C, for a build of the kernels that any AVX-512 processor runs. */
#ifndef RORQUAL_TESTS_SOFTWARE_TILES_H
#define RORQUAL_TESTS_SOFTWARE_TILES_H

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

static _Thread_local struct {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t n_rows[16];
} shapes;

static _Thread_local union {
    int8_t bytes[16][64];
    int32_t sums[16][16];
} tiles[8];

static void load_tile(int t, const void *from, size_t stride)
{
    for (size_t row = 0; row < shapes.n_rows[t]; row++)
        memcpy(tiles[t].bytes[row], (const char *)from + row * stride, shapes.row_bytes[t]);
}

static void store_tile(int t, void *to, size_t stride)
{
    for (size_t row = 0; row < shapes.n_rows[t]; row++)
        memcpy((char *)to + row * stride, tiles[t].bytes[row], shapes.row_bytes[t]);
}

static void multiply_tile_bytes(int c, int a, int b)
{
    for (int m = 0; m < shapes.n_rows[c]; m++)
        for (int k = 0; k < shapes.row_bytes[a]; k++)
            for (int n = 0; n < shapes.row_bytes[c] / 4; n++)
                tiles[c].sums[m][n] += tiles[a].bytes[m][k] * tiles[b].bytes[k / 4][4 * n + k % 4];
}

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_dpbssd
#undef _tile_stored
#define __AMX_INT8__ 1
#define _tile_loadconfig(config) memcpy(&shapes, config, sizeof shapes)
#define _tile_release() memset(&shapes, 0, sizeof shapes)
#define _tile_zero(t) memset(&tiles[t], 0, sizeof tiles[t])
#define _tile_loadd load_tile
#define _tile_stream_loadd load_tile
#define _tile_dpbssd multiply_tile_bytes
#define _tile_stored store_tile
// NOLINTEND(bugprone-reserved-identifier)

#endif
