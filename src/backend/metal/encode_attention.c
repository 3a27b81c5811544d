/* The ops that touch the caches: window rows, compressors, the indexer and attention. */
#include "backend/metal/encode.h"

#include "base/util.h"

/* Work that grows with the context is done for a batch of rows at a time, within these. */
static const uint64_t BATCH_BYTES = 64 << 20;
static const double BATCH_MULTIPLY_ADDS = 1e11;

static ring_args ring_args_of(const encoder *e, const ring_cache *ring)
{
    return (ring_args){ring->offset, e->program->plan->ring_bytes, ring->capacity,
                       ring->row.size_bytes};
}

static paged_args paged_args_of(const encoder *e, const paged_cache *cache)
{
    return (paged_args){.offset = cache->offset,
                        .page_bytes = e->program->plan->page_bytes,
                        .row_bytes = cache->row.size_bytes,
                        .ratio = cache->ratio,
                        .rows_per_page = cache->ratio ? PAGE_TOKENS / cache->ratio : 1,
                        .pages_per_slot = e->program->pages_per_slot};
}

static int most_visible(const encoder *e, const paged_cache *cache)
{
    return cache->ratio ? (e->last_position + 1) / cache->ratio : 0;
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

static ring_args window_in_use(const encoder *e, const ring_cache *window)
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

static void copy_windows(encoder *e, const stage *s, bool inwards)
{
    for (int i = 0; i < s->n_ops; i++) {
        if (s->ops[i]->kind != OP_KV_STORE)
            continue;
        const ring_cache *window = &s->ops[i]->kv_store.window;
        int start = e->first_row.position;
        int n = inwards ? MIN_OF(start, window->history) : MIN_OF(e->n_rows, window->capacity);
        ring_copy_args args = {.from = inwards ? ring_args_of(e, window) : window_in_use(e, window),
                               .to = inwards ? window_in_use(e, window) : ring_args_of(e, window),
                               .slot = e->first_row.slot,
                               .first_position = (inwards ? start : start + e->n_rows) - n};
        if (n > 0)
            launch(e, &(dispatch){.kernel = {"rows", "copy_ring_rows"},
                                  ARGUMENTS(args),
                                  .buffers = {buffer_of(e, BUFFER_RINGS)},
                                  .groups = {n},
                                  .n_threads = SIMD_LANES});
    }
}

static row_job job_of(const encoder *e, const op *o)
{
    const norm_op *norm = &o->norm;
    row_job job = {
        .kind = JOB_NORM, .in_at = value_at(e, o->in[0]), .out_at = value_at(e, o->out[0])};
    if (o->kind == OP_KV_STORE) {
        norm = &o->kv_store.norm;
        job.kind = JOB_KV_STORE;
        job.ring = window_in_use(e, &o->kv_store.window);
        job.rope = weights_rope(e->program->plan, o->kv_store.rope);
        job.format = o->kv_store.window.row.format;
    } else if (o->kind == OP_COMPRESS) {
        norm = &o->compress.norm;
        job.kind = JOB_COMPRESS;
        job.ring = ring_args_of(e, &o->compress.pending);
        job.pages = paged_args_of(e, &o->compress.rows);
        job.rope = weights_rope(e->program->plan, o->compress.rope);
        job.format = o->compress.rows.row.format;
        job.overlap = o->compress.overlap;
        job.scores_at = value_at(e, o->in[1]);
        job.ape_at = vector_at(e, o->compress.ape);
    }
    job.width = norm->weight->n_columns;
    job.norm_at = vector_at(e, norm->weight);
    job.eps = norm->eps;
    return job;
}

void encode_row_jobs(encoder *e, const stage *s)
{
    rows_args args = {.n_rows = rows_of(e, s->ops[0]), .makes_rows = true};
    bool compresses = false;
    for (int i = 0; i < s->n_ops; i++) {
        args.jobs[i] = job_of(e, s->ops[i]);
        compresses |= s->ops[i]->kind == OP_COMPRESS;
    }
    dispatch d = {.kernel = {"rows", "run_row_jobs"},
                  ARGUMENTS(args),
                  .buffers = {constants_of(e), buffer_of(e, BUFFER_ROWS),
                              buffer_of(e, BUFFER_PAGE_TABLE), buffer_of(e, BUFFER_VALUES),
                              buffer_of(e, BUFFER_RINGS), buffer_of(e, BUFFER_PAGES)},
                  .groups = {args.n_rows, s->n_ops},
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

void encode_index_query(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    index_query_args args = {weights_rope(e->program->plan, o->index_query.rope),
                             o->index_query.n_heads};
    launch(e, &(dispatch){.kernel = {"indexer", "round_index_queries"},
                          ARGUMENTS(args),
                          .buffers = {constants_of(e), buffer_of(e, BUFFER_ROWS),
                                      value_of(e, o->in[0]), value_of(e, o->out[0])},
                          .groups = {DIV_UP(args.n_heads, WIDE_GROUP / SIMD_LANES), e->n_rows},
                          .n_threads = WIDE_GROUP});
}

typedef struct {
    binding work;
    int n_rows;
} row_batch;

/* A decode step is always one batch. */
static row_batch take_batch(encoder *e, uint64_t row_bytes, double row_multiply_adds)
{
    uint64_t room_bytes = MIN_OF(BATCH_BYTES, e->gpu->max_buffer_bytes / 4);
    uint64_t size_bytes =
        MIN_OF(e->n_rows * row_bytes, MAX_OF(room_bytes, DECODE_ROWS * row_bytes));
    double n_rows = MIN_OF(e->n_rows, MAX_OF(BATCH_MULTIPLY_ADDS / row_multiply_adds, DECODE_ROWS));
    if (row_bytes)
        n_rows = MIN_OF(n_rows, (int)(size_bytes / row_bytes));
    return (row_batch){take_work(e, size_bytes), (int)n_rows};
}

static binding after_rows(binding b, int n_rows, uint32_t row_words)
{
    return (binding){b.buffer, b.offset + (uint64_t)n_rows * row_words * sizeof(uint32_t)};
}

void encode_index_select(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const index_select_op *select = &o->index_select;
    int n_keys = most_visible(e, &select->keys);
    int n_chunks = DIV_UP(n_keys, SELECT_CHUNK);
    bool has_choice = n_keys > select->top_k;
    /* A decode step needs many threadgroups from few rows; prefill, few loads of the queries. */
    select_args args = {.keys = paged_args_of(e, &select->keys),
                        .n_heads = select->n_heads,
                        .top_k = select->top_k,
                        .keys_per_group = e->prefill     ? 32 * ROW_TILE
                                          : n_chunks > 2 ? 8 * ROW_TILE
                                                         : 2 * ROW_TILE,
                        .score_stride = n_keys + 1,
                        .candidate_stride = n_chunks * select->top_k,
                        .in_two_rounds = n_chunks > 2};
    double row_work = (double)args.score_stride * select->n_heads * INDEX_WIDTH;
    row_batch batch =
        take_batch(e, (args.score_stride + 2ULL * args.candidate_stride) * sizeof(float), row_work);
    binding scores = batch.work;
    binding best_scores = after_rows(scores, batch.n_rows, args.score_stride);
    binding candidates = after_rows(best_scores, batch.n_rows, args.candidate_stride);
    binding rows = buffer_of(e, BUFFER_ROWS);
    for (int first = 0; first < e->n_rows; first += batch.n_rows) {
        int n_rows = MIN_OF(batch.n_rows, e->n_rows - first);
        args.first_row = first;
        if (has_choice)
            launch(e,
                   &(dispatch){.kernel = {"indexer", "score_keys"},
                               ARGUMENTS(args),
                               .buffers = {constants_of(e), rows, buffer_of(e, BUFFER_PAGE_TABLE),
                                           buffer_of(e, BUFFER_PAGES), value_of(e, o->in[0]),
                                           value_of(e, o->in[1]), scores},
                               .groups = {n_rows, DIV_UP(n_keys, args.keys_per_group)},
                               .n_threads = NARROW_GROUP,
                               .multiply_adds = n_rows * row_work});
        if (args.in_two_rounds)
            launch(e, &(dispatch){.kernel = {"indexer", "select_candidates"},
                                  ARGUMENTS(args),
                                  .buffers = {rows, scores, best_scores, candidates},
                                  .groups = {n_rows, n_chunks},
                                  .n_threads = WIDE_GROUP});
        launch(e, &(dispatch){.kernel = {"indexer", "select_keys"},
                              ARGUMENTS(args),
                              .buffers = {rows, args.in_two_rounds ? best_scores : scores,
                                          args.in_two_rounds ? candidates : scores,
                                          value_of(e, o->out[0])},
                              .groups = {n_rows},
                              .n_threads = WIDE_GROUP});
    }
}

static kernel_choice attention_kernel(const encoder *e, const attend_op *a, const char *name)
{
    const row_layout *window = &a->window.row;
    return (kernel_choice){"attention",
                           name,
                           {[ATTEND_WIDTH] = window->width,
                            [ATTEND_ROTARY] = 2 * e->program->plan->ropes[a->rope].n_pairs,
                            [ATTEND_WINDOW_FORMAT] = window->format,
                            [ATTEND_COMPRESSED_FORMAT] =
                                a->compressed.ratio ? a->compressed.row.format : window->format}};
}

void encode_attend(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const attend_op *a = &o->attend;
    int width = a->window.row.width;
    attend_args args = {.window = window_in_use(e, &a->window),
                        .compressed = paged_args_of(e, &a->compressed),
                        .rope = weights_rope(e->program->plan, a->rope),
                        .n_heads = a->n_heads,
                        .window_tokens = a->window.history + 1,
                        .top_k = width_of(e, o->in[1]),
                        .sinks_at = vector_at(e, a->sinks),
                        .eps = a->eps};
    uint32_t n_compressed = most_visible(e, &a->compressed);
    int n_tiles = DIV_UP(MIN_OF(args.window_tokens, e->last_position + 1U), ROW_TILE) +
                  DIV_UP(args.top_k ? MIN_OF(n_compressed, args.top_k) : n_compressed, ROW_TILE);
    /* Up to MAX_SPLITS, a split is one tile whatever the other rows need. */
    args.n_splits = e->prefill ? 1 : MIN_OF(n_tiles, MAX_SPLITS);
    bool by_matrix = e->prefill && width <= MATRIX_MAX_WIDTH;
    double row_work = 2.0 * n_tiles * ROW_TILE * a->n_heads * width;
    uint64_t partial_bytes = (uint64_t)a->n_heads * args.n_splits * (width + 4) * sizeof(float);
    row_batch batch = take_batch(e, by_matrix ? 0 : partial_bytes, row_work);
    binding rows = buffer_of(e, BUFFER_ROWS);
    binding out = value_of(e, o->out[0]);
    for (int first = 0; first < e->n_rows; first += batch.n_rows) {
        int n_rows = MIN_OF(batch.n_rows, e->n_rows - first);
        args.first_row = first;
        launch(e,
               &(dispatch){
                   .kernel = attention_kernel(e, a, by_matrix ? "attend_matrix" : "attend_vector"),
                   ARGUMENTS(args),
                   .buffers = {constants_of(e), rows, buffer_of(e, BUFFER_PAGE_TABLE),
                               buffer_of(e, BUFFER_RINGS), buffer_of(e, BUFFER_PAGES),
                               value_of(e, o->in[0]), value_of(e, o->in[1]),
                               by_matrix ? out : batch.work},
                   .groups = {DIV_UP(a->n_heads, by_matrix ? MATRIX_HEADS : VECTOR_HEADS),
                              args.n_splits, n_rows},
                   .n_threads = by_matrix ? WIDE_GROUP : NARROW_GROUP,
                   .multiply_adds = n_rows * row_work});
        if (!by_matrix)
            launch(e,
                   &(dispatch){.kernel = attention_kernel(e, a, "attend_merge"),
                               ARGUMENTS(args),
                               .buffers = {constants_of(e), rows, batch.work, out},
                               .groups = {a->n_heads, n_rows},
                               .n_threads = width > 4 * NARROW_GROUP ? WIDE_GROUP : NARROW_GROUP});
    }
}
