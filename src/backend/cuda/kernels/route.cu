/* Chooses each row's experts, and sorts the choices by expert so that each is read once. */
#include "device.cuh"

constexpr int THREADS = MAX_EXPERTS;
static_assert(THREADS == 32 * DECODE_ROWS, "one block chooses for a whole decode step");

DEVICE float affinity(float score)
{
    return sqrtf(score > 20 ? score : log1pf(expf(score)));
}

/* Lane k returns the k-th best expert. */
DEVICE int best_experts(const float *ranks, int n_experts, int n_used)
{
    uint32_t keys[MAX_EXPERTS / 32];
#pragma unroll
    for (int i = 0; i < MAX_EXPERTS / 32; i++) {
        int expert = 32 * i + lane_id();
        keys[i] = expert < n_experts ? max(sort_key(ranks[expert]), 1U) : 0;
    }
    int mine = 0;
    for (int k = 0; k < n_used; k++) {
        uint32_t key = 0;
        int expert = 0;
#pragma unroll
        for (int i = 0; i < MAX_EXPERTS / 32; i++)
            if (keys[i] > key) {
                key = keys[i];
                expert = 32 * i + lane_id();
            }
        bool is_best = key == __reduce_max_sync(ALL_LANES, key);
        expert = __reduce_min_sync(ALL_LANES, is_best ? expert : MAX_EXPERTS);
#pragma unroll
        for (int i = 0; i < MAX_EXPERTS / 32; i++)
            keys[i] = 32 * i + lane_id() == expert ? 0 : keys[i];
        mine = lane_id() == k ? expert : mine;
    }
    return mine;
}

/* A thread for each expert finds the ranks, then a warp for each row chooses. */
DEVICE void choose(const route_args &a, int first_row, int n_rows, float bias)
{
    __shared__ float ranks[DECODE_ROWS][MAX_EXPERTS];
    const float *scores = a.scores + (size_t)first_row * a.n_experts;
    if (!a.table && threadIdx.x < a.n_experts) {
#pragma unroll 4
        for (int i = 0; i < n_rows; i++)
            ranks[i][threadIdx.x] = affinity(scores[i * a.n_experts + threadIdx.x]) + bias;
    }
    __syncthreads();
    if (warp_id() >= n_rows)
        return;
    int row = first_row + warp_id();
    int n_used = a.lists.n_used;
    bool used = lane_id() < n_used;
    int expert = 0;
    if (!a.table)
        expert = best_experts(ranks[warp_id()], a.n_experts, n_used);
    else if (used)
        expert = a.table[a.header.rows[row].token * n_used + lane_id()];
    float weight = used ? affinity(scores[warp_id() * a.n_experts + expert]) : 0;
    weight = a.scale * weight / (lanes_sum<MAX_EXPERTS_USED>(weight) + 1e-20F);
    if (used) {
        a.ids[row * n_used + lane_id()] = expert;
        a.weights[row * n_used + lane_id()] = weight;
    }
}

/* The order within an expert varies from run to run, which no result depends on. */
DEVICE void sort_choices(const route_args &a, int n_choices)
{
    __shared__ int counts[MAX_EXPERTS];
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (int choice = threadIdx.x; choice < n_choices; choice += THREADS)
        atomicAdd(&counts[a.ids[choice]], 1);
    __syncthreads();
    int count = counts[threadIdx.x];
    int n_batches = DIV_UP(count, a.batch_rows);
    unsigned before = block_prefix(n_batches << 19 | count); /* both sums in one */
    int first = before & 0x7ffff, first_batch = before >> 19;
    counts[threadIdx.x] = first;
    for (int i = 0; i < n_batches; i++)
        a.lists.batches[first_batch + i] = {(int)threadIdx.x, first + i * a.batch_rows,
                                            min(a.batch_rows, count - i * a.batch_rows), 0};
    if (threadIdx.x == THREADS - 1)
        *a.lists.n_batches = first_batch + n_batches;
    __syncthreads();
    for (int choice = threadIdx.x; choice < n_choices; choice += THREADS)
        a.lists.choices[atomicAdd(&counts[a.ids[choice]], 1)] = choice;
}

static __global__ void __launch_bounds__(THREADS, 3) route(KERNEL_ARGS(route_args) a)
{
    Turn turn(a.header);
    int count = *a.header.count;
    float bias = a.bias && threadIdx.x < a.n_experts ? a.bias[threadIdx.x] : 0;
    turn.begin();
    int first_row = blockIdx.x * DECODE_ROWS;
    if (a.scores)
        choose(a, first_row, min(count - first_row, DECODE_ROWS), bias);
    if (a.batch_rows)
        sort_choices(a, count * a.lists.n_used);
}

kernel_launch route_kernel(const route_args *a, int max_rows)
{
    return launch_of(route, a->batch_rows ? 1 : DIV_UP(max_rows, DECODE_ROWS), THREADS);
}
