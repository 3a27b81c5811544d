/* The ops that write a sequence's state. A step's rows for a ring are first staged in scratch and
 * enter the ring only when nothing reads the older ones, so a step may be longer than a ring. */
#include "backend/cpu/cpu.h"

#include <string.h>

uint8_t *cpu_ring_row(const op_call *call, const state_info *ring, int sequence_id, int position)
{
    return call->cpu->memory.rings + (size_t)sequence_id * call->plan->ring_bytes + ring->offset +
           (size_t)(position % ring->capacity) * ring->row.size_bytes;
}

static const void *staged_or_stored(const op_call *call, const state_info *ring,
                                    const uint8_t *staged, int row, int position)
{
    const step_row *reader = row_of(call, row);
    int writer = row - (reader->position - position);
    if (writer >= 0 && row_of(call, writer)->sequence_id == reader->sequence_id)
        return staged + (size_t)writer * ring->row.size_bytes;
    return cpu_ring_row(call, ring, reader->sequence_id, position);
}

static void commit(const op_call *call, const state_info *ring, const uint8_t *staged,
                   size_t row_bytes)
{
    for (int i = 0; i < call->n_rows; i++, staged += row_bytes) {
        const step_row *row = row_of(call, i);
        int lap = i + ring->capacity; /* would overwrite it */
        if (lap >= call->n_rows || row_of(call, lap)->sequence_id != row->sequence_id)
            memcpy(cpu_ring_row(call, ring, row->sequence_id, row->position), staged, row_bytes);
        if (row_is_checkpointed(row, ring))
            memcpy(cpu_ring_row(call, ring, row->checkpoint_sequence, row->position), staged,
                   row_bytes);
    }
}

static uint8_t *staged_window(const op_call *call, const state_info *window)
{
    const cpu_memory *memory = &call->cpu->memory;
    return memory->window_rows + memory->window_offsets[window - call->plan->states];
}

void cpu_window_rows(const op_call *call, const state_info *window, int row, int first, int n,
                     const uint8_t **rows)
{
    const uint8_t *staged = staged_window(call, window);
    for (int i = 0; i < n; i++)
        rows[i] = staged_or_stored(call, window, staged, row, first + i);
}

void cpu_commit_window(const op_call *kv_store)
{
    const state_info *window = state_of(kv_store->plan, kv_store->op->kv_store.window);
    commit(kv_store, window, staged_window(kv_store, window), (size_t)window->row.size_bytes);
}

uint8_t *cpu_paged_row(const op_call *call, const state_info *cache, int row, int index)
{
    const cpu_memory *memory = &call->cpu->memory;
    int per_page = PAGE_TOKENS / cache->ratio;
    size_t entry =
        (size_t)row_of(call, row)->sequence_id * memory->pages_per_sequence + index / per_page;
    return memory->page_tables[entry] + cache->offset +
           (size_t)(index % per_page) * cache->row.size_bytes;
}

static void kv_store(const op_call *call, int row)
{
    const kv_store_op *store = &call->op->kv_store;
    const row_layout *layout = &state_of(call->plan, store->window)->row;
    float x[MAX_ROW_WIDTH];
    floats_norm(x, value_row(call, call->op->in[0], row), &store->norm);
    floats_rotate(x, layout->width, rotation_of(call, store->rope, row), 1);
    row_pack(layout, x,
             staged_window(call, state_of(call->plan, store->window)) +
                 (size_t)row * layout->size_bytes);
}

/* In place, on as many values as the weight has. With a bias it is a layer norm. */
static void normalise(float *x, const rms_norm_op *norm, const tensor *bias)
{
    int n = (int)norm->weight->n_columns;
    float mean = 0, biases[MAX_ROW_WIDTH];
    for (int i = 0; bias && i < n; i++)
        mean += x[i] / (float)n;
    for (int i = 0; i < n; i++)
        x[i] -= mean;
    floats_norm(x, x, norm);
    if (bias) {
        floats_from_row(biases, bias, 0);
        floats_add_scaled(x, biases, 1, n);
    }
}

static void row_store(const op_call *call, int row)
{
    const row_store_op *store = &call->op->row_store;
    const state_info *rows = state_of(call->plan, store->rows);
    int width = rows->row.width, end = row_of(call, row)->position + 1;
    if (end % rows->ratio != 0)
        return;
    rotation turn = *rotation_of(call, store->rope, row);
    if (rows->ratio > 1)
        rotation_set(&turn, &call->plan->ropes[store->rope], end - rows->ratio);
    float x[MAX_ROW_WIDTH];
    memcpy(x, value_row(call, call->op->in[0], row), width * sizeof *x);
    if (store->norm.weight)
        normalise(x, &store->norm, store->bias);
    floats_rotate(x, store->rotary_first ? 2 * turn.n_pairs : width, &turn, 1);
    row_pack(&rows->row, x, cpu_paged_row(call, rows, row, end / rows->ratio - 1));
}

/* An online softmax in each channel. */
static void pool_row(const op_call *call, int row)
{
    const op *o = call->op;
    const state_info *values = state_of(call->plan, o->pool.values);
    const state_info *scores = state_of(call->plan, o->pool.scores);
    int width = values->row.width, last = row_of(call, row)->position;
    float u[MAX_ROW_WIDTH], ape[MAX_ROW_WIDTH] = {0}, peak[MAX_ROW_WIDTH], total[MAX_ROW_WIDTH];
    float *out = value_row(call, o->out[0], row);
    for (int k = 0; k < width; k++) {
        peak[k] = -INFINITY;
        total[k] = out[k] = 0;
    }
    for (int position = last - last % values->group; position <= last; position++) {
        const float *z =
            staged_or_stored(call, scores, value_row(call, o->in[1], 0), row, position);
        memcpy(u, staged_or_stored(call, values, value_row(call, o->in[0], 0), row, position),
               width * sizeof *u);
        if (o->pool.norm.weight)
            normalise(u, &o->pool.norm, o->pool.bias);
        if (o->pool.ape)
            floats_from_row(ape, o->pool.ape, position % values->group);
        for (int k = 0; k < width; k++) {
            float score = z[k] + ape[k], next_peak = fmaxf(peak[k], score);
            float kept = expf(peak[k] - next_peak), weight = expf(score - next_peak);
            peak[k] = next_peak;
            total[k] = total[k] * kept + weight;
            out[k] = out[k] * kept + weight * u[k];
        }
    }
    for (int k = 0; k < width; k++)
        out[k] /= total[k];
}

static void state_store(const op_call *call)
{
    const state_info *ring = state_of(call->plan, call->op->state.ring);
    commit(call, ring, value_row(call, call->op->in[0], 0), ring->row.width * sizeof(float));
}

static void state_load(const op_call *call, int row)
{
    const op *o = call->op;
    const step_row *reader = row_of(call, row);
    size_t size = state_of(call->plan, o->state.ring)->row.width * sizeof(float);
    void *out = value_row(call, o->out[0], row);
    if (reader->position == 0)
        memset(out, 0, size);
    else if (row_follows(call, row))
        memcpy(out, value_row(call, o->in[0], row - 1), size);
    else
        memcpy(out,
               cpu_ring_row(call, state_of(call->plan, o->state.ring), reader->sequence_id,
                            reader->position - 1),
               size);
}

typedef struct {
    const op_call *call;
    uint8_t *staged;
} compress_work;

static void stage_pair(const void *context, int row, int thread)
{
    (void)thread;
    const compress_work *work = context;
    const op *o = work->call->op;
    int width = value_width(work->call, o->in[0]);
    float *pair =
        (void *)(work->staged +
                 (size_t)row * state_of(work->call->plan, o->compress.pending)->row.size_bytes);
    memset(pair, 0, (size_t)state_of(work->call->plan, o->compress.pending)->row.size_bytes);
    memcpy(pair, value_row(work->call, o->in[0], row), width * sizeof *pair);
    floats_from_row(pair + width, o->compress.ape,
                    row_of(work->call, row)->position %
                        state_of(work->call->plan, o->compress.rows)->ratio);
    floats_add_scaled(pair + width, value_row(work->call, o->in[1], row), 1, width);
}

/* The values that `position` gives to the group that `row` ends. The scores are one input on. */
static const float *pooled_values(const compress_work *work, int row, int position)
{
    const compress_op *c = &work->call->op->compress;
    const state_info *rows = state_of(work->call->plan, c->rows);
    const float *pair = staged_or_stored(work->call, state_of(work->call->plan, c->pending),
                                         work->staged, row, position);
    bool own_group = row_of(work->call, row)->position - position < rows->ratio;
    return c->overlap && own_group ? pair + rows->row.width : pair;
}

static void pool_group(const compress_work *work, int row, float *pooled)
{
    const compress_op *c = &work->call->op->compress;
    const state_info *rows = state_of(work->call->plan, c->rows);
    int width = rows->row.width;
    int end = row_of(work->call, row)->position + 1;
    int first = MAX_OF(end - rows->ratio * (c->overlap ? 2 : 1), 0);
    float largest[MAX_ROW_WIDTH];
    float total[MAX_ROW_WIDTH];
    for (int k = 0; k < width; k++) {
        largest[k] = -INFINITY;
        total[k] = pooled[k] = 0;
    }
    for (int position = first; position < end; position++) {
        const float *scores = pooled_values(work, row, position) + c->ape->n_columns;
        for (int k = 0; k < width; k++)
            largest[k] = MAX_OF(largest[k], scores[k]);
    }
    for (int position = first; position < end; position++) {
        const float *values = pooled_values(work, row, position);
        for (int k = 0; k < width; k++) {
            float weight = expf(values[c->ape->n_columns + k] - largest[k]);
            total[k] += weight;
            pooled[k] += weight * values[k];
        }
    }
    for (int k = 0; k < width; k++)
        pooled[k] /= total[k];
}

static void finish_group(const void *context, int row, int thread)
{
    (void)thread;
    const compress_work *work = context;
    const compress_op *c = &work->call->op->compress;
    const state_info *rows = state_of(work->call->plan, c->rows);
    int end = row_of(work->call, row)->position + 1;
    if (end % rows->ratio != 0)
        return;
    float x[MAX_ROW_WIDTH];
    rotation turn;
    pool_group(work, row, x);
    floats_norm(x, x, &c->norm);
    rotation_set(&turn, &work->call->plan->ropes[c->rope], end - rows->ratio);
    floats_rotate(x, rows->row.width, &turn, 1);
    if (rows->row.format == ROW_FP4)
        floats_hadamard(x, rows->row.width);
    row_pack(&rows->row, x, cpu_paged_row(work->call, rows, row, end / rows->ratio - 1));
}

static uint8_t *carve_pairs(const op_call *call, carver *shared)
{
    return carve(shared, (size_t)call->n_rows,
                 (size_t)state_of(call->plan, call->op->compress.pending)->row.size_bytes);
}

static void compress(const op_call *call)
{
    carver shared = shared_scratch(call);
    compress_work work = {call, carve_pairs(call, &shared)};
    pool_run(call->cpu->pool, call->n_rows, stage_pair, &work);
    pool_run(call->cpu->pool, call->n_rows, finish_group, &work);
    commit(call, state_of(call->plan, call->op->compress.pending), work.staged,
           (size_t)state_of(call->plan, call->op->compress.pending)->row.size_bytes);
}

static void measure_compress(const op_call *call, carver *shared, carver *own)
{
    (void)own;
    carve_pairs(call, shared);
}

const cpu_op cpu_kv_store = {.run_row = kv_store};
const cpu_op cpu_compress = {.run = compress, .measure = measure_compress};
const cpu_op cpu_row_store = {.run_row = row_store};
const cpu_op cpu_state_store = {.run = state_store};
const cpu_op cpu_state_load = {.run_row = state_load};
const cpu_op cpu_pool = {.run_row = pool_row};
