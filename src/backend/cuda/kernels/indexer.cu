/* Scores the indexer's keys and selects the best. */
#include "panels.cuh"

constexpr int SCORE_THREADS = 256;
constexpr int BLOCK_KEYS = SCORE_THREADS; /* two strips for each warp */
constexpr int STAGES = 3;
static_assert(SCORE_GROUP == 16, "a warp scores two groups");

/* A row of scores, as sort keys, is followed by the largest key of each group of them. */
DEVICE uint32_t *scores_of(const indexer_args &a, int row)
{
    return a.scores + (size_t)(row - a.first_row) * (a.most_keys + a.most_keys / SCORE_GROUP);
}

static_assert(MAX_INDEX_HEADS == PANEL_ROWS && INDEX_WIDTH == SLAB_COLUMNS, "a query is a panel");

/* Keys take the place of weights: 16 of them are a strip of one slab. */
DEVICE void load_keys(const indexer_args &a, const device_row &row, int first_key, int n_keys,
                      Fragments keys[4][2])
{
    uint4 codes[4];
    uint32_t scales[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint8_t *key = paged_row(row, a.keys, min(first_key + 8 * i, n_keys - 1));
        codes[i] = at<uint4>(key, lane_id() % 4);
        scales[i] = key[INDEX_WIDTH / 2 + lane_id() % 4];
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            uint32_t pairs[4];
            decode_e2m1(word_of(codes[i], quarter), power_of_two(scales[i]), pairs);
#pragma unroll
            for (int j = 0; j < 4; j++)
                keys[quarter][i / 2].steps[j / 2][j % 2 * 2 + i % 2] = pairs[j];
        }
}

DEVICE void load_half_keys(const indexer_args &a, const device_row &row, int first_key, int n_keys,
                           Fragments keys[4][2])
{
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint8_t *key = paged_row(row, a.keys, min(first_key + 8 * i, n_keys - 1));
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            uint4 pairs = at<uint4>(key, 4 * (lane_id() % 4) + quarter);
#pragma unroll
            for (int j = 0; j < 4; j++)
                keys[quarter][i / 2].steps[j / 2][j % 2 * 2 + i % 2] = word_of(pairs, j);
        }
    }
}

/* Sums over the heads. Lane 4g + t returns the score of the warp's key 8t + g. */
DEVICE float weigh_heads(const PanelSums<PANEL_ROWS> sums[2], const float *head_weights)
{
    float scores[4] = {};
#pragma unroll
    for (int n = 0; n < PANEL_ROWS / 8; n++) {
        float2 weights = at<float2>(head_weights, 4 * n + lane_id() % 4);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float *pair = sums[i / 2].values + 4 * n + 2 * (i % 2);
            scores[i] = fmaf(weights.x, fmaxf(pair[0], 0), scores[i]);
            scores[i] = fmaf(weights.y, fmaxf(pair[1], 0), scores[i]);
        }
    }
    return quad_sums(scores);
}

/* A block holds 256 keys in registers while a run of rows passes through shared memory. */
template <row_format FORMAT, typename Products>
DEVICE void score_keys(const indexer_args &a, int first_row, int n_rows, int first_key, int n_keys,
                       uint32_t panels)
{
    __shared__ __align__(8) float head_weights[STAGES][MAX_INDEX_HEADS];
    int n_heads = a.queries.width / INDEX_WIDTH;
    auto fetch = [&](int i, int stage) {
        size_t row = first_row + i;
        if (i < n_rows) {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                int head = threadIdx.x / 16 + 16 * j, piece = threadIdx.x % 16;
                copy16_async(panels + stage * Products::BYTES + Products::offset(head, piece),
                             &at<half>(a.queries.data, row * a.queries.width + 8 * piece +
                                                           min(head, n_heads - 1) * INDEX_WIDTH));
            }
            if (threadIdx.x < n_heads)
                copy4_async(&head_weights[stage][threadIdx.x],
                            a.head_weights + row * n_heads + threadIdx.x);
            else if (threadIdx.x < MAX_INDEX_HEADS)
                head_weights[stage][threadIdx.x] = 0;
        }
        copies_commit();
    };
    __syncthreads();
    fetch(0, 0);
    fetch(1, 1);
    first_key += 32 * warp_id() + lane_id() / 4;
    Fragments keys[4][2];
    device_row first = a.header.rows[first_row];
    if (FORMAT == ROW_F16)
        load_half_keys(a, first, first_key, n_keys, keys);
    else
        load_keys(a, first, first_key, n_keys, keys);
    int key = first_key + 8 * (lane_id() % 4);
    for (int i = 0, stage = 0; i < n_rows; i++, stage = stage == STAGES - 1 ? 0 : stage + 1) {
        copies_wait<1>();
        Products::publish();
        __syncthreads();
        PanelSums<PANEL_ROWS> sums[2] = {};
        Products::settle(sums[0]);
        Products::settle(sums[1]);
        Products::begin();
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++)
            Products::multiply(sums[0], sums[1], keys[quarter], panels + stage * Products::BYTES,
                               quarter);
        Products::commit();
        fetch(i + 2, stage == 0 ? STAGES - 1 : stage - 1);
        Products::template wait<0>();
        Products::settle(sums[0]);
        Products::settle(sums[1]);
        uint32_t score = sort_key(weigh_heads(sums, head_weights[stage]));
        bool visible = key < visible_rows(a.keys, first.position + i);
        uint32_t lower = __reduce_max_sync(ALL_LANES, visible && !(key & SCORE_GROUP) ? score : 0);
        uint32_t upper = __reduce_max_sync(ALL_LANES, visible && key & SCORE_GROUP ? score : 0);
        uint32_t *scores = scores_of(a, first_row + i);
        if (visible)
            scores[key] = score;
        if (visible && key % SCORE_GROUP == 0)
            scores[a.most_keys + key / SCORE_GROUP] = key & SCORE_GROUP ? upper : lower;
    }
}

/* The number of keys is not known when the graph is built, so blocks stride over the work. */
template <row_format FORMAT, typename Products>
static __global__ void __launch_bounds__(SCORE_THREADS, 1) index_score(KERNEL_ARGS(indexer_args) a)
{
    DependentLaunch launch(a.header);
    int first_row = a.first_row + blockIdx.y * a.shared_rows;
    int end = min(min(*a.header.count, a.first_row + a.n_rows), first_row + a.shared_rows);
    bool has_begun = false;
    for (int n_rows; first_row < end; first_row += n_rows) { /* a sequence at a time */
        device_row first = a.header.rows[first_row];
        n_rows = min(end - first_row, first.n_after + 1);
        int n_keys = visible_rows(a.keys, first.position + n_rows - 1);
        if (n_keys <= a.top_k || blockIdx.x * BLOCK_KEYS >= n_keys)
            continue;
        if (int key = blockIdx.x * BLOCK_KEYS + threadIdx.x; key < n_keys && !has_begun)
            for (int offset = 0; offset < a.keys.row.size_bytes; offset += PREFETCH_BYTES)
                prefetch_to_l2(paged_row(first, a.keys, key) + offset);
        if (!has_begun)
            launch.begin();
        has_begun = true;
        for (int key = blockIdx.x * BLOCK_KEYS; key < n_keys; key += gridDim.x * BLOCK_KEYS)
            if constexpr (Products::IS_COMPILED)
                score_keys<FORMAT, Products>(a, first_row, n_rows, key, n_keys,
                                             shared_address(align_panels(dynamic_shared())));
    }
    if (!has_begun && !(blockIdx.x | blockIdx.y))
        launch.begin();
}

constexpr int SELECT_THREADS = 1024;
constexpr int DIGIT_BITS = 11;
constexpr int BINS = 1 << DIGIT_BITS;
static_assert(BINS == 2 * SELECT_THREADS, "a thread for two bins");

/* When a whole bin is taken, the digits after it do not matter. */
constexpr int EVERY_ONE = 1 << 30;

struct Threshold {
    uint32_t key;
    int n_equal; /* how many scores with exactly this key are taken */
};

/* The keys of all the groups, or of those that a list names. */
struct Keys {
    DEVICE int index(int i) const
    {
        return groups ? groups[i / SCORE_GROUP] * SCORE_GROUP + i % SCORE_GROUP : i;
    }

    /* Calls visit(i, key) in order, four at a time. */
    template <typename Visit>
    DEVICE void each(int first, int end, int stride, Visit visit) const
    {
#pragma unroll 2
        for (int i = first; i < end; i += stride) {
            uint4 four = at<uint4>(keys + index(i));
#pragma unroll
            for (int j = 0; j < 4; j++)
                if (i + j < end)
                    visit(i + j, word_of(four, j));
        }
    }

    const uint32_t *keys;
    const int *groups;
    int n;
};

/* Radix select: each pass fixes the next digit of the k-th largest key. */
DEVICE Threshold find_threshold(const Keys &keys, int k)
{
    __shared__ int counts[BINS];
    __shared__ Threshold found;
    Threshold so_far = {0, k};
    int bin = BINS - 1 - 2 * threadIdx.x;
#pragma unroll 1
    for (int pass = 0; pass < 3; pass++) {
        int shift = max(32 - DIGIT_BITS * (pass + 1), 0);
        uint32_t known = pass ? ~0U << (32 - DIGIT_BITS * pass) : 0;
        counts[bin] = counts[bin - 1] = 0;
        __syncthreads();
        keys.each(4 * threadIdx.x, keys.n, 4 * SELECT_THREADS, [&](int, uint32_t key) {
            if ((key & known) == so_far.key)
                atomicAdd(&counts[(key & ~known) >> shift], 1);
        });
        __syncthreads();
        int upper = counts[bin], lower = counts[bin - 1];
        int needed = so_far.n_equal - block_prefix(upper + lower);
        if (needed > 0 && needed <= upper)
            found = {so_far.key | (uint32_t)bin << shift, needed == upper ? EVERY_ONE : needed};
        else if (needed > upper && needed <= upper + lower)
            found = {so_far.key | (uint32_t)(bin - 1) << shift,
                     needed == upper + lower ? EVERY_ONE : needed - upper};
        __syncthreads();
        so_far = found;
        if (so_far.n_equal == EVERY_ONE)
            break;
    }
    return so_far;
}

/* Writes the indexes of the k largest keys in ascending order. */
DEVICE void select_best(const Keys &keys, int k, int32_t *out)
{
    Threshold threshold = find_threshold(keys, k);
    int run = 4 * DIV_UP(keys.n, 4 * SELECT_THREADS);
    int first = threadIdx.x * run, end = min(first + run, keys.n);
    int n_above = 0, n_equal = 0;
    keys.each(first, end, 4, [&](int, uint32_t key) {
        n_above += key > threshold.key;
        n_equal += key == threshold.key;
    });
    int equal_before = 0;
    if (threshold.n_equal == EVERY_ONE) {
        n_above += n_equal;
    } else {
        equal_before = block_prefix(n_equal);
        __syncthreads();
    }
    int place = block_prefix(n_above) + min(equal_before, threshold.n_equal);
    if (n_above + n_equal)
        keys.each(first, end, 4, [&](int i, uint32_t key) {
            if (key > threshold.key || (key == threshold.key && equal_before++ < threshold.n_equal))
                out[place++] = keys.index(i);
        });
}

/* The best k keys lie in the k groups with the best maximums, so long rows take two short rounds.
 */
static __global__ void __launch_bounds__(SELECT_THREADS, 2)
    index_select(KERNEL_ARGS(indexer_args) a)
{
    constexpr int MOST_GROUPS = 2048;
    __shared__ int groups[MOST_GROUPS];
    DependentLaunch launch(a.header);
    int row = a.first_row + blockIdx.x;
    int n = row < *a.header.count ? visible_rows(a.keys, a.header.rows[row].position) : 0;
    n = a.block ? DIV_UP(n, a.block) : n;
    launch.begin();
    int32_t *selection = a.selection + (size_t)row * a.top_k;
    if (n <= a.top_k) {
        for (int i = threadIdx.x; i < n; i += SELECT_THREADS)
            selection[i] = i;
        return;
    }
    Keys keys = {scores_of(a, row), nullptr, n};
    if (n > 2 * a.top_k * SCORE_GROUP && a.top_k <= MOST_GROUPS) {
        select_best({keys.keys + a.most_keys, nullptr, DIV_UP(n, SCORE_GROUP)}, a.top_k, groups);
        __syncthreads();
        keys.groups = groups;
        keys.n =
            (a.top_k - 1) * SCORE_GROUP + min(n - groups[a.top_k - 1] * SCORE_GROUP, SCORE_GROUP);
    }
    select_best(keys, a.top_k, selection);
}

kernel_launch index_score_kernel(const indexer_args *a, const gpu_traits *gpu)
{
    int n_runs = DIV_UP(a->n_rows, a->shared_rows);
    int n_blocks = MAX_OF(gpu->n_multiprocessors / n_runs, 8);
    dim3 grid(MIN_OF(n_blocks, DIV_UP(a->most_keys, BLOCK_KEYS)), n_runs);
    auto with = [&](auto products) {
        using Products = decltype(products);
        return launch_of(a->keys.row.format == ROW_F16 ? index_score<ROW_F16, Products>
                                                       : index_score<ROW_FP4, Products>,
                         grid, SCORE_THREADS, STAGES * Products::BYTES + PANEL_ALIGNMENT);
    };
    return gpu->has_wgmma ? with(WarpgroupProducts<PANEL_ROWS>{})
                          : with(WarpProducts<PANEL_ROWS>{});
}

kernel_launch index_select_kernel(const indexer_args *a)
{
    return launch_of(index_select, a->n_rows, SELECT_THREADS);
}
