#include "convert/quantizer.h"

#include "base/half.h"
#include "base/util.h"

#include <assert.h>
#include <math.h>

enum { SHORT_BLOCK = 32 };

static float largest_magnitude(const float *x, int n)
{
    uint32_t bits = 0;
    for (int i = 0; i < n; i++)
        bits = MAX_OF(bits, float_to_bits(x[i]) & 0x7fffffffU);
    return float_from_bits(bits);
}

static void encode_q8_0(const float *x, uint8_t *block)
{
    half_store(block, largest_magnitude(x, SHORT_BLOCK) / 127);
    float scale = half_load(block), inverse = scale > 0 ? 1 / scale : 0;
    for (int i = 0; i < SHORT_BLOCK; i++) {
        int code = (int)(x[i] * inverse + copysignf(0.5F, x[i]));
        block[2 + i] = (uint8_t)MIN_OF(MAX_OF(code, -127), 127);
    }
}

/* Returns the squared error. */
static double encode_mxfp4_at(const float *x, uint8_t scale_byte, uint8_t *block)
{
    float scale = scale_byte_to_float(scale_byte);
    double sum = 0;
    memset(block + 1, 0, SHORT_BLOCK / 2);
    block[0] = scale_byte;
    for (int i = 0; i < SHORT_BLOCK; i++) {
        float v = fabsf(x[i]) / scale;
        int code = (v > 0.25F) + (v >= 0.75F) + (v > 1.25F) + (v >= 1.75F) + (v > 2.5F) +
                   (v >= 3.5F) + (v > 5);
        code |= x[i] < 0 ? 8 : 0;
        block[1 + i % 16] |= code << 4 * (i / 16);
        double miss = x[i] - scale * e2m1_to_float(code);
        sum += miss * miss;
    }
    return sum;
}

/* The smallest scale that clips nothing, or half of it where finer steps are worth the clipping. */
static void encode_mxfp4(const float *x, uint8_t *block)
{
    uint32_t bits = float_to_bits(largest_magnitude(x, SHORT_BLOCK) / 6);
    uint8_t unclipped = (uint8_t)MAX_OF((bits + 0x7fffff) >> 23, 1);
    uint8_t finer[1 + SHORT_BLOCK / 2];
    if (encode_mxfp4_at(x, unclipped - 1, finer) < encode_mxfp4_at(x, unclipped, block))
        memcpy(block, finer, sizeof finer);
}

/* The fit with the least error is too small, by about 8% at two bits. Unlike the rest of the error,
 * that adds up over an expert's three matrices and over the experts, so the units are stretched. */
static void restore_gain(tensor_type type, const float *x, const float *importance, uint8_t *block)
{
    float decoded[LONG_BLOCK], own = 0, cross = 0, miss = 0;
    type_decode(type, block, decoded, LONG_BLOCK);
    for (int i = 0; i < LONG_BLOCK; i++) {
        own += importance[i] * x[i] * x[i];
        cross += importance[i] * x[i] * decoded[i];
        miss += importance[i] * (x[i] - decoded[i]) * (x[i] - decoded[i]);
    }
    if (2 * miss >= own) /* mostly noise, as around a lone large value in IQ2_XXS */
        return;
    float stretch = fminf(own / cross, 1.2F);
    uint8_t *unit = type == TYPE_Q2_K ? block + 80 : block;
    for (int left = type == TYPE_IQ2_XXS ? 1 : 2; left > 0; left--, unit += 2)
        half_store(unit, fminf(stretch * half_load(unit), LARGEST_WEIGHT));
}

static void encode_long_block(tensor_type type, const float *x, const float *importance,
                              uint8_t *block)
{
    float largest = largest_magnitude(x, LONG_BLOCK), variance = 0, costs[LONG_BLOCK];
    if (largest < 0x1p-26F) { /* below the smallest step of any block */
        memset(block, 0, (size_t)type_lookup(type)->block_bytes);
        return;
    }
    for (int i = 0; i < LONG_BLOCK; i++)
        variance += x[i] * x[i];
    variance *= (type == TYPE_Q4_K ? 2.0F : 1.0F) / LONG_BLOCK;
    for (int i = 0; i < LONG_BLOCK; i++)
        costs[i] = importance[i] * sqrtf(variance + x[i] * x[i]) / largest;
    if (type == TYPE_Q2_K)
        encode_q2_k(x, costs, block);
    else if (type == TYPE_Q4_K)
        encode_q4_k(x, costs, block);
    else
        encode_iq2_xxs(x, costs, block);
    restore_gain(type, x, importance, block);
}

bool type_takes_importance(tensor_type type)
{
    return type == TYPE_Q2_K || type == TYPE_Q4_K || type == TYPE_IQ2_XXS;
}

void type_encode(tensor_type type, const float *x, const float *importance, size_t n, void *blocks)
{
    const type_info *info = type_lookup(type);
    uint8_t *block = blocks;
    assert(n % (size_t)info->block_values == 0);
    for (size_t i = 0; i < n; i += (size_t)info->block_values, block += info->block_bytes)
        switch (type) {
        case TYPE_F32:
            memcpy(block, x + i, sizeof *x);
            break;
        case TYPE_F16:
            half_store(block, x[i]);
            break;
        case TYPE_Q8_0:
            encode_q8_0(x + i, block);
            break;
        case TYPE_MXFP4:
            encode_mxfp4(x + i, block);
            break;
        default:
            assert(type_takes_importance(type));
            encode_long_block(type, x + i, importance + i, block);
        }
}
