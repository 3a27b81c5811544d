/* The gated delta rule as a fused recurrent scan. A block takes one head of one sequence and keeps
 * its matrix in registers. It is a pipeline of chunks: a warp for each position convolves and norms
 * the inputs into shared memory, all warps scan them, and a warp for each position norms and gates
 * the result. Prefill gives the first and last stage warps of their own (warp specialisation).
 * Decoding runs the same code, so a replay has the same bits. */
#include "device.cuh"

constexpr int W = DELTA_WIDTH;
constexpr int WARPS = 8;
constexpr int CHUNK = WARPS;
constexpr int TEAM = 8; /* lanes that share four columns */
constexpr int QUADS = W / 4 / TEAM;
static_assert(32 * WARPS / TEAM * 4 == W && DELTA_TAPS == 4, "the teams cover the matrix");
enum { Q, K, V, DECAY, BETA, GATE };

struct Chunk {
    float4 q[CHUNK][W / 4], k[CHUNK][W / 4], decay[CHUNK][W / 4];
    float4 v[CHUNK][W / 4]; /* and then the result */
    float beta[CHUNK];
};

DEVICE float4 sigmoid4(float4 v)
{
    return {sigmoid(v.x), sigmoid(v.y), sigmoid(v.z), sigmoid(v.w)};
}

DEVICE float4 multiply_add(float4 a, float4 b, float4 c)
{
    return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y), fmaf(a.z, b.z, c.z), fmaf(a.w, b.w, c.w)};
}

/* What a warp does for one position of the block's head; a lane has four channels. */
struct Positions {
    DEVICE int step_row(int position) const
    {
        return first_row + position - first.position;
    }

    DEVICE int column(int input) const
    {
        return input == BETA ? blockIdx.x : blockIdx.x * W + 4 * lane_id();
    }

    DEVICE const float *address(int input, int position) const
    {
        size_t width = input == BETA ? gridDim.x : a.out.width;
        return column(input) +
               (position < first.position
                    ? &at<float>(ring_row(first, a.recent, position), input * a.out.width)
                    : a.in[input] + step_row(position) * width);
    }

    DEVICE float4 convolve(int input, int position) const
    {
        float4 x[DELTA_TAPS];
#pragma unroll
        for (int tap = 0; tap < DELTA_TAPS; tap++) {
            int earlier = position - (DELTA_TAPS - 1) + tap;
            x[tap] = load4(address(input, max(earlier, 0)));
            x[tap] = earlier < 0 ? float4{} : x[tap];
        }
        const float *taps = a.taps[input] + DELTA_TAPS * column(input);
        float4 sum = {add_dot(load4(taps), {x[0].x, x[1].x, x[2].x, x[3].x}, 0),
                      add_dot(load4(taps + 4), {x[0].y, x[1].y, x[2].y, x[3].y}, 0),
                      add_dot(load4(taps + 8), {x[0].z, x[1].z, x[2].z, x[3].z}, 0),
                      add_dot(load4(taps + 12), {x[0].w, x[1].w, x[2].w, x[3].w}, 0)};
        return sum * sigmoid4(sum);
    }

    DEVICE void prepare(Chunk &chunk, int slot, int position) const
    {
        float rate = a.rates_are_logs ? __expf(a.rates[blockIdx.x]) : -a.rates[blockIdx.x];
        float4 d = load4(address(DECAY, position)) + load4(a.decay_bias + column(DECAY));
        float beta = *address(BETA, position);
        float4 q = convolve(Q, position), k = convolve(K, position), v = convolve(V, position);
        d = a.decay_bound * sigmoid4(rate * d);
        chunk.q[slot][lane_id()] = rsqrtf((lanes_sum(add_dot(q, q, 0)) + 1e-6F) * W) * q;
        chunk.k[slot][lane_id()] = rsqrtf(lanes_sum(add_dot(k, k, 0)) + 1e-6F) * k;
        chunk.v[slot][lane_id()] = v;
        chunk.decay[slot][lane_id()] = {__expf(d.x), __expf(d.y), __expf(d.z), __expf(d.w)};
        if (lane_id() == 0)
            chunk.beta[slot] = sigmoid(beta);
    }

    DEVICE void finish(const Chunk &chunk, int slot, int position) const
    {
        float4 gate = load4(address(GATE, position)), o = chunk.v[slot][lane_id()];
        o = rsqrtf(lanes_sum(add_dot(o, o, 0)) / W + a.norm.eps) * o;
        store4(a.out, step_row(position), column(GATE),
               o * load4(a.norm.weight + 4 * lane_id()) * sigmoid4(gate));
    }

    DEVICE void keep(int position) const
    {
        RingPlaces places(a.header.rows[step_row(position)], a.recent);
        if (!places.kept && !places.checkpointed)
            return;
        float4 inputs[BETA];
        float beta = *address(BETA, position);
#pragma unroll
        for (int input = Q; input < BETA; input++)
            inputs[input] = load4(address(input, position));
#pragma unroll
        for (int input = Q; input < BETA; input++)
            places.store((input * a.out.width + column(input)) / 4, inputs[input]);
        if (lane_id() == 0)
            places.store(BETA * a.out.width + column(BETA), beta);
    }

    const delta_rule_args &a;
    int first_row;
    device_row first;
};

/* A thread's part of the matrix: every TEAM-th quad of keys, in four columns. */
struct Memory {
    static DEVICE int place(int column, int quad)
    {
        return (threadIdx.x / TEAM * 4 + column) * (W / 4) + quad * TEAM + threadIdx.x % TEAM;
    }

    DEVICE void load(const uint8_t *stored, bool is_blank)
    {
#pragma unroll
        for (int i = 0; i < 4 * QUADS; i++)
            m[i / QUADS][i % QUADS] =
                is_blank ? float4{} : at<float4>(stored, place(i / QUADS, i % QUADS));
    }

    DEVICE void save(uint8_t *stored, int length) const
    {
#pragma unroll
        for (int i = 0; i < 4 * QUADS; i++)
            at<float4>(stored, place(i / QUADS, i % QUADS)) = m[i / QUADS][i % QUADS];
        if (threadIdx.x < W)
            at<float>(stored, W * W + threadIdx.x) = length;
    }

    DEVICE void take_in(Chunk &chunk, int slot)
    {
        int member = threadIdx.x % TEAM, team = threadIdx.x / TEAM;
        float4 k[QUADS], v = chunk.v[slot][team];
        float deltas[4] = {}, results[4] = {}, values[] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            float4 decay = chunk.decay[slot][quad * TEAM + member];
            k[quad] = chunk.k[slot][quad * TEAM + member];
#pragma unroll
            for (int c = 0; c < 4; c++) {
                m[c][quad] = m[c][quad] * decay;
                deltas[c] = add_dot(m[c][quad], k[quad], deltas[c]);
            }
        }
#pragma unroll
        for (int c = 0; c < 4; c++)
            deltas[c] = chunk.beta[slot] * (values[c] - lanes_sum<TEAM>(deltas[c]));
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            float4 q = chunk.q[slot][quad * TEAM + member];
#pragma unroll
            for (int c = 0; c < 4; c++) {
                m[c][quad] =
                    multiply_add(k[quad], {deltas[c], deltas[c], deltas[c], deltas[c]}, m[c][quad]);
                results[c] = add_dot(m[c][quad], q, results[c]);
            }
        }
        float result = quad_sums(results);
        result += __shfl_xor_sync(ALL_LANES, result, 4);
        if (member < 4)
            at<float>(&chunk.v[slot][team], member) = result;
    }

    float4 m[4][QUADS];
};

static __global__ void __launch_bounds__(64 * WARPS) delta_rule(KERNEL_ARGS(delta_rule_args) a)
{
    __shared__ Chunk chunks[2];
    DependentLaunch launch(a.header);
    int first_row = a.first_rows[blockIdx.y];
    if (first_row < 0)
        return;
    Positions positions = {a, first_row, a.header.rows[first_row]};
    /* Only earlier steps write the matrix, so it is fetched while the kernel before still runs. */
    int first = positions.first.position, end = first + positions.first.n_after + 1;
    uint8_t *stored = ring_row(positions.first, a.memory, blockIdx.x * (W + 1));
    int start = (int)fminf(fmaxf(at<float>(stored, W * W), max(first - ROLLBACK_ROWS, 0)), first);
    int saved = a.prefill ? max(start, end - ROLLBACK_ROWS) : first;
    bool scans = warp_id() < WARPS, serves = scans != a.prefill;
    Memory memory;
    memory.load(stored, first == 0 || !scans);
    int own_slot = warp_id() % WARPS;
    bool replays = serves && start + own_slot < first; /* which needs nothing of this step either */
    if (!replays)
        launch.begin();

    for (int turn = 0, scanned = start - CHUNK;; turn++, scanned += CHUNK) {
        int finished = scanned - CHUNK + own_slot, prepared = scanned + CHUNK + own_slot;
        if (serves && finished >= first && finished < end)
            positions.finish(chunks[turn % 2], own_slot, finished);
        if (scanned >= end)
            break;
        if (serves && prepared < end)
            positions.prepare(chunks[turn % 2], own_slot, prepared);
        if (replays && turn == 0)
            launch.begin();
        int n = scans && turn > 0 ? min(CHUNK, end - scanned) : 0;
#pragma unroll 1
        for (int slot = 0, position = scanned; slot < n; slot++, position++) {
            if (position == saved)
                memory.save(stored, position);
            memory.take_in(chunks[(turn + 1) % 2], slot);
            if ((position + 1) % PAGE_TOKENS != 0 || position < first)
                continue;
            int64_t distance = a.header.rows[positions.step_row(position)].checkpoint_distance;
            if (distance)
                memory.save(stored + distance * ROW_ALIGNMENT, position + 1);
        }
        __syncthreads();
    }
    for (int position = first + warp_id(); position < end; position += blockDim.x / 32)
        if (end - position <= a.recent.capacity ||
            position % PAGE_TOKENS + a.recent.history >= PAGE_TOKENS)
            positions.keep(position);
}

kernel_launch delta_rule_kernel(const delta_rule_args *a, int max_rows)
{
    return launch_of(delta_rule, dim3(a->out.width / W, MIN_OF(max_rows, DECODE_ROWS)),
                     (a->prefill ? 64 : 32) * WARPS);
}
