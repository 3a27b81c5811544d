/* The ops that fill the caches, and the norms that share their dispatch. */
#include "backend/metal/encode.h"

#include "base/util.h"

ring_args ring_args_of(const encoder *e, const ring_cache *ring)
{
    return (ring_args){ring->offset, e->program->plan->ring_bytes, ring->capacity,
                       ring->row.size_bytes,
                       .first_marked = MAX_OF(PAGE_TOKENS - ring->history, 0)};
}

paged_args paged_args_of(const encoder *e, const paged_cache *cache)
{
    return (paged_args){.offset = cache->offset,
                        .page_bytes = e->program->plan->page_bytes,
                        .row_bytes = cache->row.size_bytes,
                        .ratio = cache->ratio,
                        .rows_per_page = cache->ratio ? PAGE_TOKENS / cache->ratio : 1,
                        .pages_per_slot = e->program->pages_per_slot};
}

/* A prefill step works in a ring that is long enough for it and its history, so the kernels see no
 * difference. Rows are copied in before the step's own are stored, and out again after. */
static int long_capacity(const program *g, const ring_cache *window)
{
    return window->history + g->limits.n_rows;
}

uint64_t long_window_bytes(const program *g, const op *end)
{
    uint64_t size_bytes = 0;
    for (const op *o = g->plan->ops; o < end; o++)
        if (o->kind == OP_KV_STORE)
            size_bytes +=
                (uint64_t)long_capacity(g, &o->kv_store.window) * o->kv_store.window.row.size_bytes;
    return size_bytes;
}

ring_args window_in_use(const encoder *e, const ring_cache *window)
{
    const program *g = e->program;
    for (const op *o = g->plan->ops; e->prefill && o < g->plan->ops + g->plan->n_ops; o++)
        if (o->kind == OP_KV_STORE && o->kv_store.window.offset == window->offset)
            return (ring_args){.offset = (uint64_t)g->limits.n_slots * g->plan->ring_bytes +
                                         long_window_bytes(g, o),
                               .capacity = long_capacity(g, window),
                               .row_bytes = window->row.size_bytes};
    return ring_args_of(e, window);
}

static void copy_ring_rows(encoder *e, ring_copy_args args, int end_position, int n)
{
    args.slot = e->first_row.slot;
    args.first_position = end_position - n;
    if (n > 0)
        launch(e, &(dispatch){.kernel = {"moves", "copy_ring_rows"},
                              ARGUMENTS(args),
                              .buffers = {buffer_of(e, BUFFER_RINGS)},
                              .groups = {n},
                              .n_threads = SIMD_LANES});
}

static void copy_window(encoder *e, const ring_cache *window, bool inwards)
{
    ring_args stored = ring_args_of(e, window), in_use = window_in_use(e, window);
    int start = e->first_row.position, slot = e->first_row.slot;
    if (inwards) {
        copy_ring_rows(e, (ring_copy_args){stored, in_use, .to_slot = slot}, start,
                       MIN_OF(start, window->history));
        return;
    }
    ring_copy_args args = {in_use, stored, .to_slot = slot};
    copy_ring_rows(e, args, start + e->n_rows, MIN_OF(e->n_rows, window->capacity));
    for (int first = 0, end; e->rows && first < e->n_rows; first = end) {
        end = MIN_OF(first + PAGE_TOKENS - (start + first) % PAGE_TOKENS, e->n_rows);
        int n_marked = (start + end - 1) % PAGE_TOKENS + 1 - (int)stored.first_marked;
        args.to_slot = e->rows[first].mark_slot;
        if (args.to_slot)
            copy_ring_rows(e, args, start + end, MIN_OF(n_marked, end - first));
    }
}

static void copy_windows(encoder *e, const stage *s, bool inwards)
{
    for (int i = 0; i < s->n_ops; i++)
        if (s->ops[i]->kind == OP_KV_STORE)
            copy_window(e, &s->ops[i]->kv_store.window, inwards);
}

static void describe_cache_row(const encoder *e, row_job *job, const row_layout *row, int rope)
{
    job->format = row->format;
    job->width = row->width;
    job->rope = weights_rope(e->program->plan, rope);
    job->first_rotary = row->width - 2 * job->rope.n_pairs;
}

static row_job job_of(const encoder *e, const op *o)
{
    const norm_op *norm = &o->norm;
    row_job job = {.kind = JOB_NORM,
                   .width = width_of(e, o->in[0]),
                   .in_at = value_at(e, o->in[0]),
                   .out_at = value_at(e, o->out[0])};
    if (o->kind == OP_KV_STORE) {
        norm = &o->kv_store.norm;
        describe_cache_row(e, &job, &o->kv_store.window.row, o->kv_store.rope);
        job.kind = JOB_KV_STORE;
        job.ring = window_in_use(e, &o->kv_store.window);
    } else if (o->kind == OP_COMPRESS) {
        norm = &o->compress.norm;
        describe_cache_row(e, &job, &o->compress.rows.row, o->compress.rope);
        job.kind = JOB_COMPRESS;
        job.ring = ring_args_of(e, &o->compress.pending);
        job.pages = paged_args_of(e, &o->compress.rows);
        job.overlap = o->compress.overlap;
        job.scores_at = value_at(e, o->in[1]);
        job.ape_at = vector_at(e, o->compress.ape);
    } else if (o->kind == OP_ROW_STORE) {
        norm = &o->row_store.norm;
        describe_cache_row(e, &job, &o->row_store.rows.row, o->row_store.rope);
        job.kind = JOB_ROW_STORE;
        job.pages = paged_args_of(e, &o->row_store.rows);
        job.bias_at = vector_at(e, o->row_store.bias);
        if (o->row_store.rotary_first)
            job.first_rotary = 0;
    }
    job.n_normed = norm->weight->n_columns;
    job.norm_at = vector_at(e, norm->weight);
    job.eps = norm->eps;
    return job;
}

static row_job norm_of_sum(const encoder *e, const op *add, const op *norm)
{
    row_job job = job_of(e, norm);
    job.sum_at = job.in_at;
    job.in_at = value_at(e, add->in[0]);
    job.addends_at = value_at(e, add->in[1]);
    job.n_addends = width_of(e, add->in[1]) / job.width;
    return job;
}

void encode_row_jobs(encoder *e, const stage *s)
{
    rows_args args = {.n_rows = rows_of(e, s->ops[0]), .makes_rows = true};
    bool adds = s->ops[0]->kind == OP_ADD;
    int n_jobs = adds ? 1 : s->n_ops;
    bool compresses = false;
    for (int i = 0; i < n_jobs; i++) {
        args.jobs[i] = adds ? norm_of_sum(e, s->ops[0], s->ops[1]) : job_of(e, s->ops[i]);
        compresses |= s->ops[i]->kind == OP_COMPRESS;
    }
    dispatch d = {.kernel = {"rows", "run_row_jobs"},
                  ARGUMENTS(args),
                  .buffers = {constants_of(e), buffer_of(e, BUFFER_ROWS),
                              buffer_of(e, BUFFER_PAGE_TABLE), buffer_of(e, BUFFER_VALUES),
                              buffer_of(e, BUFFER_RINGS), buffer_of(e, BUFFER_PAGES)},
                  .groups = {args.n_rows, n_jobs},
                  .n_threads = WIDE_GROUP};
    if (!e->prefill) {
        args.saves_pending = true;
        launch(e, &d);
        return;
    }
    copy_windows(e, s, true);
    launch(e, &d);
    copy_windows(e, s, false);
    args.makes_rows = false;
    args.saves_pending = true;
    if (compresses)
        launch(e, &d);
}

void encode_memory(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const ring_cache *ring = &o->memory.ring;
    bool recalls = o->kind == OP_RECALL;
    int n_rows = rows_of(e, o);
    memory_args args = {ring_args_of(e, ring), ring->row.width,
                        recalls ? 0 : MAX_OF(n_rows - ring->capacity, 0)};
    launch(e, &(dispatch){.kernel = {"moves", recalls ? "recall_rows" : "remember_rows"},
                          ARGUMENTS(args),
                          .buffers = {buffer_of(e, BUFFER_ROWS), value_of(e, o->in[0]),
                                      buffer_of(e, BUFFER_RINGS), value_of(e, o->out[0])},
                          .groups = {DIV_UP(args.width, WIDE_GROUP), n_rows},
                          .n_threads = WIDE_GROUP});
}
