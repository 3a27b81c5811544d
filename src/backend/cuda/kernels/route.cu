/* Chooses each row's experts, and sorts the choices by expert so that each is read once. */
#include "router.cuh"

constexpr int THREADS = MAX_EXPERTS;
constexpr int BLOCK_ROWS = THREADS / 32;
static_assert(BLOCK_ROWS >= DECODE_ROWS, "one block chooses for a whole decode step");

/* Each thread has the count of one expert. Returns where its choices start. */
DEVICE int make_batches(const route_args &a, int expert, int count)
{
    int n_batches = DIV_UP((unsigned)count, a.lists.batch_rows);
    int first = block_prefix(n_batches);
    for (int i = 0; i < n_batches; i++)
        a.lists.batches[first + i] = {expert,
                                      min(a.lists.batch_rows, count - i * a.lists.batch_rows)};
    if (threadIdx.x == THREADS - 1)
        *a.lists.n_batches = first + n_batches;
    return first * a.lists.batch_rows;
}

/* Slots are many, but a layer uses at most MAX_EXPERTS of them, so each finds a bin of its own. */
template <bool ARE_MANY>
DEVICE int bin_of(int *experts, int expert)
{
    if (!ARE_MANY)
        return expert;
    int bin = expert % MAX_EXPERTS;
    for (int tries = 0; tries < MAX_EXPERTS; tries++, bin = (bin + 1) % MAX_EXPERTS) {
        int owner = experts[bin] < 0 ? atomicCAS(&experts[bin], -1, expert) : experts[bin];
        if (owner < 0 || owner == expert)
            break;
    }
    return bin;
}

/* The order of the experts and within each varies from run to run, which no result depends on. */
template <bool ARE_MANY>
static __global__ void sort_choices(KERNEL_ARGS(route_args) a)
{
    __shared__ int counts[MAX_EXPERTS], experts[MAX_EXPERTS];
    DependentLaunch launch(a.header);
    int n_choices = *a.header.count * a.lists.n_used;
    counts[threadIdx.x] = 0;
    experts[threadIdx.x] = ARE_MANY ? -1 : (int)threadIdx.x;
    __syncthreads();
    launch.begin();
#pragma unroll 8
    for (int choice = threadIdx.x; choice < n_choices; choice += THREADS) {
        int expert = a.router.ids[choice] - a.first_expert;
        if (expert >= 0 && expert < a.router.n_experts)
            atomicAdd(&counts[bin_of<ARE_MANY>(experts, expert)], 1);
    }
    __syncthreads();
    counts[threadIdx.x] = make_batches(a, experts[threadIdx.x], counts[threadIdx.x]);
    __syncthreads();
    for (int choice = threadIdx.x; choice < n_choices; choice += THREADS) {
        int expert = a.router.ids[choice] - a.first_expert;
        if (expert >= 0 && expert < a.router.n_experts)
            a.lists.choices[atomicAdd(&counts[bin_of<ARE_MANY>(experts, expert)], 1)] = choice;
    }
}

/* A block for each choice. */
static __global__ void clear_absent(KERNEL_ARGS(absent_args) a)
{
    DependentLaunch launch(a.header);
    bool wanted = blockIdx.x < *a.header.count * a.n_used;
    launch.begin();
    if (!wanted)
        return;
    int id = a.ids[blockIdx.x];
    if ((id >= a.first_expert && id - a.first_expert < a.n_experts) ||
        (id == EXPERT_LATER && a.spares_later))
        return;
    for (int column = threadIdx.x; column < a.width; column += blockDim.x)
        a.products[(size_t)blockIdx.x * a.width + column] = 0;
}

/* It leaves half the registers to the experts' block that waits on the same multiprocessor. */
template <int PER_LANE>
static __global__ void __launch_bounds__(THREADS, 2) route(KERNEL_ARGS(route_args) a)
{
    __shared__ int counts[MAX_EXPERTS];
    DependentLaunch launch(a.header);
    int row = blockIdx.x * BLOCK_ROWS + warp_id();
    bool wanted = row < *a.header.count;
    Router<PER_LANE> router(a.router, wanted ? a.header.rows + row : nullptr);
    counts[threadIdx.x] = 0;
    __syncthreads();
    launch.begin();
    Choice choice = {};
    if (wanted)
        store_choice(a.router, row, choice = router.choose(row));
    if (!a.lists.batch_rows)
        return;
    bool used = wanted && lane_id() < a.lists.n_used;
    int rank = used ? atomicAdd(&counts[choice.expert], 1) : 0;
    __syncthreads();
    counts[threadIdx.x] = make_batches(a, threadIdx.x, counts[threadIdx.x]);
    __syncthreads();
    if (used)
        a.lists.choices[counts[choice.expert] + rank] = row * a.lists.n_used + lane_id();
}

kernel_launch route_kernel(const route_args *a, int max_rows)
{
    if (!a->router.scores)
        return launch_of(a->router.n_experts > MAX_EXPERTS ? sort_choices<true>
                                                           : sort_choices<false>,
                         1, THREADS);
    return launch_of(a->router.n_experts > 256 ? route<16> : route<8>, DIV_UP(max_rows, BLOCK_ROWS),
                     THREADS);
}

kernel_launch clear_absent_kernel(const absent_args *a, int max_rows)
{
    return launch_of(clear_absent, max_rows * a->n_used, 128);
}
