/* RMSNorm of a row by a block. Every kernel that uses it rounds alike. */
#pragma once

#include "device.cuh"

constexpr int NORM_THREADS = 256; /* for rows of up to 8 values a thread */

/* Has a barrier, and needs one before the next call. */
DEVICE float norm_factor(float squares, int width, float eps)
{
    return rsqrtf(block_sum(squares) / width + eps);
}
