/* The ops that fill the caches, and the norms that share their dispatch. */
#include "backend/metal/encode.h"

#include "base/util.h"

ring_args ring_args_of(const encoder *e, const state_info *ring)
{
    return (ring_args){ring->offset, e->program->plan->ring_bytes, ring->capacity,
                       ring->row.size_bytes,
                       .first_checkpointed = MAX_OF(PAGE_TOKENS - ring->history, 0)};
}

paged_args paged_args_of(const encoder *e, const state_info *cache)
{
    return (paged_args){.offset = cache->offset,
                        .page_bytes = e->program->plan->page_bytes,
                        .row_bytes = cache->row.size_bytes,
                        .ratio = cache->ratio,
                        .rows_per_page = cache->ratio ? PAGE_TOKENS / cache->ratio : 1,
                        .pages_per_sequence = e->program->pages_per_sequence};
}

/* A prefill step outruns a ring, so attention reads a long window, which has each sequence's
 * history and then its rows of the step. */
static int long_capacity(const program *g, const state_info *window)
{
    return (window->history + 1) * MIN_OF(g->limits.n_sequences, DECODE_ROWS) + g->limits.n_rows;
}

uint64_t long_window_bytes(const program *g, const op *end)
{
    uint64_t size_bytes = 0;
    for (const op *o = g->plan->ops; o < end; o++)
        if (o->kind == OP_KV_STORE) {
            const state_info *window = state_of(g->plan, o->kv_store.window);
            size_bytes += (uint64_t)long_capacity(g, window) * window->row.size_bytes;
        }
    return size_bytes;
}

ring_args window_in_use(const encoder *e, const state_info *window)
{
    const program *g = e->program;
    for (const op *o = g->plan->ops; e->prefill && o < g->plan->ops + g->plan->n_ops; o++)
        if (o->kind == OP_KV_STORE && state_at(e, o->kv_store.window) == window)
            return (ring_args){.offset = (uint64_t)g->limits.n_sequences * g->plan->ring_bytes +
                                         long_window_bytes(g, o),
                               .capacity = long_capacity(g, window),
                               .row_bytes = window->row.size_bytes,
                               .gap = window->history + 1};
    return ring_args_of(e, window);
}

static void load_history(encoder *e, const row_task *task)
{
    history_args args = {task->ring, task->long_window};
    launch(e, &(dispatch){.kernel = {"moves", "load_window_history"},
                          ARGUMENTS(args),
                          .buffers = {buffer_of(e, BUFFER_ROWS), buffer_of(e, BUFFER_RINGS)},
                          .groups = {e->n_rows},
                          .n_threads = WIDE_GROUP});
}

static void describe_cache_row(const encoder *e, row_task *task, const row_layout *row, int rope)
{
    task->format = row->format;
    task->width = row->width;
    task->rope = weights_rope(e->program->plan, rope);
    task->first_rotary = row->width - 2 * task->rope.n_pairs;
}

static row_task task_of(const encoder *e, const op *o)
{
    const rms_norm_op *norm = &o->norm;
    row_task task = {.kind = TASK_NORM,
                     .width = width_of(e, o->in[0]),
                     .in_at = value_at(e, o->in[0]),
                     .out_at = value_at(e, o->out[0])};
    if (o->kind == OP_KV_STORE) {
        norm = &o->kv_store.norm;
        describe_cache_row(e, &task, &state_at(e, o->kv_store.window)->row, o->kv_store.rope);
        task.kind = TASK_KV_STORE;
        task.ring = ring_args_of(e, state_at(e, o->kv_store.window));
        task.long_window = window_in_use(e, state_at(e, o->kv_store.window));
    } else if (o->kind == OP_COMPRESS) {
        norm = &o->compress.norm;
        describe_cache_row(e, &task, &state_at(e, o->compress.rows)->row, o->compress.rope);
        task.kind = TASK_COMPRESS;
        task.ring = ring_args_of(e, state_at(e, o->compress.pending));
        task.pages = paged_args_of(e, state_at(e, o->compress.rows));
        task.overlap = o->compress.overlap;
        task.scores_at = value_at(e, o->in[1]);
        task.ape_at = vector_at(e, o->compress.ape);
    } else if (o->kind == OP_ROW_STORE) {
        norm = &o->row_store.norm;
        describe_cache_row(e, &task, &state_at(e, o->row_store.rows)->row, o->row_store.rope);
        task.kind = TASK_ROW_STORE;
        task.pages = paged_args_of(e, state_at(e, o->row_store.rows));
        task.bias_at = vector_at(e, o->row_store.bias);
        if (o->row_store.rotary_first)
            task.first_rotary = 0;
    }
    task.n_normed = norm->weight ? norm->weight->n_columns : 0;
    task.norm_at = vector_at(e, norm->weight);
    task.eps = norm->eps;
    return task;
}

static row_task norm_of_sum(const encoder *e, const op *add, const op *norm)
{
    row_task task = task_of(e, norm);
    task.sum_at = task.in_at;
    task.in_at = value_at(e, add->in[0]);
    task.addends_at = value_at(e, add->in[1]);
    task.n_addends = width_of(e, add->in[1]) / task.width;
    return task;
}

void encode_row_tasks(encoder *e, const stage *s)
{
    rows_args args = {.makes_rows = true};
    bool adds = s->ops[0]->kind == OP_ADD;
    int n_tasks = adds ? 1 : s->n_ops;
    bool compresses = false;
    for (int i = 0; i < n_tasks; i++) {
        args.tasks[i] = adds ? norm_of_sum(e, s->ops[0], s->ops[1]) : task_of(e, s->ops[i]);
        compresses |= s->ops[i]->kind == OP_COMPRESS;
    }
    dispatch d = {.kernel = {"rows", "run_row_tasks"},
                  ARGUMENTS(args),
                  .buffers = {constants_of(e), buffer_of(e, BUFFER_ROWS),
                              buffer_of(e, BUFFER_PAGE_TABLE), buffer_of(e, BUFFER_VALUES),
                              buffer_of(e, BUFFER_RINGS), buffer_of(e, BUFFER_PAGES)},
                  .groups = {rows_of(e, s->ops[0]), n_tasks},
                  .n_threads = WIDE_GROUP};
    if (!e->prefill) {
        args.saves_pending = true;
        launch(e, &d);
        return;
    }
    for (int i = 0; i < n_tasks; i++)
        if (args.tasks[i].kind == TASK_KV_STORE)
            load_history(e, &args.tasks[i]);
    launch(e, &d);
    args.makes_rows = false;
    args.saves_pending = true;
    if (compresses)
        launch(e, &d);
}

void encode_state(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const state_info *ring = state_at(e, o->state.ring);
    bool loads = o->kind == OP_STATE_LOAD;
    state_args args = {ring_args_of(e, ring), ring->row.width, 0};
    launch(e, &(dispatch){.kernel = {"moves", loads ? "state_load_rows" : "state_store_rows"},
                          ARGUMENTS(args),
                          .buffers = {buffer_of(e, BUFFER_ROWS), value_of(e, o->in[0]),
                                      buffer_of(e, BUFFER_RINGS), value_of(e, o->out[0])},
                          .groups = {DIV_UP(args.width, WIDE_GROUP), rows_of(e, o)},
                          .n_threads = WIDE_GROUP});
}
