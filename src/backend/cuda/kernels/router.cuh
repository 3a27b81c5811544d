/* A warp chooses one row's experts. That is on the critical path of a decode step, so it has no
 * branches and one round of loads. */
#pragma once

#include "device.cuh"

/* softplus(x) = max(x, 0) + log1p(e), and log1p(e) = 2 atanh(e / (2 + e)) has a short series. */
DEVICE float sqrt_softplus(float x)
{
    float e = __expf(-fabsf(x)), s = __fdividef(e, 2 + e), series = 0;
#pragma unroll
    for (int n = 13; n > 0; n -= 2)
        series = fmaf(series, s * s, 2.0F / n);
    float softplus = fmaf(series, s, fmaxf(x, 0));
    return softplus * rsqrtf(fmaxf(softplus, 0x1p-126F));
}

/* Lane k has the k-th. */
struct Choice {
    int expert;
    float weight;
};

/* Each lane ranks PER_LANE experts. */
template <int PER_LANE>
class Router
{
  public:
    /* Before the kernel's turn. */
    DEVICE Router(const routing &r, const device_row *row) : r(r)
    {
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            bias[i] = r.bias ? r.bias[min(32 * i + lane_id(), r.n_experts - 1)] : 0;
        if (r.table && row && lane_id() < r.n_used)
            expert = r.table[row->token * r.n_used + lane_id()];
    }

    DEVICE Choice choose(int row)
    {
        const float *scores = r.scores + (size_t)row * r.n_experts;
        float weight = r.table ? affinity(__ldcg(scores + expert)) : find_best(scores);
        weight = lane_id() < r.n_used ? weight : 0;
        return {expert, __fdividef(r.scale * weight, lanes_sum<MAX_EXPERTS_USED>(weight) + 1e-20F)};
    }

  private:
    DEVICE float affinity(float score) const
    {
        return r.sigmoid ? sigmoid(score) : sqrt_softplus(score);
    }

    /* Returns the affinity of the lane's choice. */
    DEVICE float find_best(const float *scores)
    {
        float values[PER_LANE];
        uint32_t keys[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            values[i] = __ldcg(scores + min(32 * i + lane_id(), r.n_experts - 1));
        if (r.sigmoid) {
#pragma unroll
            for (float &value : values)
                value = sigmoid(value);
        } else {
#pragma unroll
            for (float &value : values)
                value = sqrt_softplus(value);
        }
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) /* __fadd_rn(), or kernels might fuse it differently */
            keys[i] = max(sort_key(__fadd_rn(values[i], bias[i])), 1U) *
                      (32 * i + lane_id() < r.n_experts);
#pragma unroll 1
        for (int k = 0; k < r.n_used; k++) {
            uint32_t key = 0;
            int best = MAX_EXPERTS;
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                key = max(key, keys[i]);
            key = __reduce_max_sync(ALL_LANES, key);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                best = min(best, keys[i] == key ? 32 * i : MAX_EXPERTS);
            best = __reduce_min_sync(ALL_LANES, best + lane_id());
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                keys[i] = 32 * i + lane_id() == best ? 0 : keys[i];
            expert = lane_id() == k ? best : expert;
        }
        float chosen = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            float value = __shfl_sync(ALL_LANES, values[i], expert % 32);
            chosen = expert / 32 == i ? value : chosen;
        }
        return chosen;
    }

    const routing &r;
    float bias[PER_LANE];
    int expert = 0;
};

DEVICE void store_choice(const routing &r, int row, Choice choice)
{
    if (lane_id() < r.n_used) {
        r.ids[row * r.n_used + lane_id()] = choice.expert;
        r.weights[row * r.n_used + lane_id()] = choice.weight;
    }
}
