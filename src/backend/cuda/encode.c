/* Turns the plan's ops into kernel launches, and captures those as one graph. */
#include "backend/cuda/launch.h"

typedef struct {
    const gpu *gpu;
    const plan *plan;
    const scratch_layout *layout;
    launcher launcher;
    int step_rows, step_outputs;

    /* Of the op in hand. */
    launch_header header;
    int max_rows;
    bool many_rows; /* the matrix kernels run it */

    /* What earlier ops left in the work buffers. */
    value hc_sums_of, sorted_ids, unsummed;
    branch_output unsummed_branch;
    const void *unpacked_window;
    hc_mix_args late_sinkhorn;
    int sinkhorn_rows;
} encoder;

static device_rows rows_of(const encoder *e, value v)
{
    return scratch_value(e->gpu, e->layout->prefill, v);
}

static void *data_of(const encoder *e, value v)
{
    return rows_of(e, v).data;
}

static void *work(const encoder *e, work_buffer buffer)
{
    return e->gpu->loaded.scratch + e->layout->work_offsets[buffer];
}

static const void *weight(const encoder *e, const tensor *t, weight_form form)
{
    return weights_find(&e->gpu->loaded.weights, t, form);
}

static device_norm norm_of(const encoder *e, norm_op norm)
{
    return (device_norm){weight(e, norm.weight, FORM_FLOATS), norm.eps};
}

static const rotation *rotations_of(const encoder *e, int rope)
{
    const rotation *all = work(e, WORK_ROTATIONS);
    return all + (size_t)rope * (size_t)e->layout->n_rows * (ROTARY_WIDTH / 2);
}

/* Addresses that stand for a cache in the launcher's lists: its bytes in the first slot, and, as
 * pages have no one place, an odd address, which no ring has. */
static const void *ring_name(const encoder *e, ring_cache ring)
{
    return e->gpu->loaded.rings + ring.offset;
}

static const void *pages_name(const encoder *e, paged_cache cache)
{
    return cache.ratio ? e->gpu->loaded.rings + 1 + cache.offset : NULL;
}

/* The op after `o`, if it is of that kind and has `o`'s result as that input. */
static const op *reader_after(const encoder *e, const op *o, op_kind kind, int input)
{
    const op *next = o + 1;
    bool found = next < e->plan->ops + e->plan->n_ops && next->kind == kind &&
                 next->in[input] == o->out[0];
    return found ? next : NULL;
}

#define LAUNCH(e, kernel, args, ...)                                                               \
    launcher_add(&(e)->launcher, kernel, &(args).header, (accesses){__VA_ARGS__})

/* ---- Products ---- */

static int batch_rows(const encoder *e)
{
    return e->many_rows ? matmul_batch_rows(&e->gpu->traits) : VECTOR_BATCH_ROWS;
}

static void multiply(encoder *e, product_args a, const tensor *t)
{
    tensor_type type = tiled_type(t->type);
    int n_passes = e->max_rows;
    a.header = e->header;
    if (a.lists.batches) {
        n_passes = most_batches(e->max_rows, a.lists.n_used, (int)t->n_matrices, batch_rows(e));
        a.expert_bytes = tiled_matrix_bytes(t);
        a.lists_settled = launcher_settled(&e->launcher, a.lists.n_batches);
    }
    accesses touched = {.reads = {a.in.data, a.lists.n_batches, a.choice_weights, a.gate_product}};
    for (int i = 0; i < a.n_parts; i++)
        touched.writes[i] = a.parts[i].out.data;
    kernel_launch kernel =
        (e->many_rows ? matmul_kernel : matvec_kernel)(&a, type, n_passes, &e->gpu->traits);
    launcher_add(&e->launcher, kernel, &a.header, touched);
}

/* One launch for each type among the weights. */
static void encode_project(encoder *e, const op *o)
{
    const project_op *project = &o->project;
    bool done[OP_MAX_OUTPUTS] = {0};
    for (int first = 0; first < project->n_weights; first++) {
        product_args a = {.in = rows_of(e, o->in[0]), .n_groups = project->n_groups};
        tensor_type type = tiled_type(project->weights[first]->type);
        for (int i = first; i < project->n_weights; i++) {
            if (done[i] || tiled_type(project->weights[i]->type) != type)
                continue;
            done[i] = true;
            a.parts[a.n_parts++] = (product_part){
                .tiles = weight(e, project->weights[i], FORM_TILES), .out = rows_of(e, o->out[i])};
        }
        if (a.n_parts)
            multiply(e, a, project->weights[first]);
    }
}

static void multiply_one(encoder *e, product_args a, const tensor *t, device_rows out)
{
    a.n_groups = a.n_parts = 1;
    a.parts[0] = (product_part){.tiles = weight(e, t, FORM_TILES), .out = out};
    multiply(e, a, t);
}

static void encode_swiglu(encoder *e, const op *o, expert_lists lists, device_rows out)
{
    const ffn_op *ffn = &o->ffn;
    device_rows hidden = {work(e, lists.batches ? WORK_EXPERT_HIDDEN : WORK_FFN_HIDDEN),
                          (int)ffn->gate->n_rows, e->many_rows ? ROWS_MATRIX : ROWS_VECTOR};
    product_args a = {.in = rows_of(e, o->in[0]), .limit = ffn->limit, .lists = lists};
    if (tiled_type(ffn->gate->type) == tiled_type(ffn->up->type)) {
        a.up_tiles = weight(e, ffn->up, FORM_TILES);
        multiply_one(e, a, ffn->gate, hidden);
    } else {
        device_rows gate = {work(e, WORK_GATE_PRODUCT), hidden.width, ROWS_F32};
        multiply_one(e, a, ffn->gate, gate);
        a.gate_product = gate.data;
        multiply_one(e, a, ffn->up, hidden);
    }
    a = (product_args){.in = hidden, .lists = lists, .choice_weights = data_of(e, o->in[2])};
    multiply_one(e, a, ffn->down, out);
}

static void encode_copy(encoder *e, branch_output branch, const int32_t *picks, value out)
{
    copy_args a = {e->header, branch, picks, rows_of(e, out)};
    LAUNCH(e, copy_kernel(&a, e->max_rows), a, {branch.y, branch.choices}, {a.out.data});
}

/* ---- Experts ---- */

static expert_lists lists_of(const encoder *e, value ids)
{
    expert_batch *batches = work(e, WORK_BATCHES);
    return (expert_lists){.n_batches = &batches->expert,
                          .batches = batches + 1,
                          .choices = work(e, WORK_CHOICES),
                          .n_used = e->plan->values[ids].width};
}

static void encode_route(encoder *e, const op *o)
{
    const op *user = &e->plan->ops[e->plan->values[o->out[0]].last_use];
    bool sorts = user->kind == OP_EXPERTS && !e->many_rows && e->max_rows <= DECODE_ROWS;
    route_args a = {.header = e->header,
                    .scores = data_of(e, o->in[0]),
                    .table = weight(e, o->route.table, FORM_STORED),
                    .bias = weight(e, o->route.bias, FORM_FLOATS),
                    .scale = o->route.scale,
                    .n_experts = e->plan->values[o->in[0]].width,
                    .ids = data_of(e, o->out[0]),
                    .weights = data_of(e, o->out[1]),
                    .lists = lists_of(e, o->out[0]),
                    .batch_rows = sorts ? batch_rows(e) : 0};
    LAUNCH(e, route_kernel(&a, e->max_rows), a, {a.scores}, {a.ids, a.weights, a.lists.n_batches});
    if (sorts)
        e->sorted_ids = o->out[0];
}

static void encode_experts(encoder *e, const op *o)
{
    expert_lists lists = lists_of(e, o->in[1]);
    if (e->sorted_ids != o->in[1]) {
        route_args a = {.header = e->header,
                        .ids = data_of(e, o->in[1]),
                        .lists = lists,
                        .batch_rows = batch_rows(e)};
        LAUNCH(e, route_kernel(&a, e->max_rows), a, {a.ids}, {lists.n_batches});
        e->sorted_ids = o->in[1];
    }
    const value_info *out = &e->plan->values[o->out[0]];
    encode_swiglu(e, o, lists, (device_rows){work(e, WORK_EXPERT_OUT), out->width, ROWS_F32});
    branch_output branch = {data_of(e, o->in[3]), work(e, WORK_EXPERT_OUT), lists.n_used};
    if (reader_after(e, o, OP_HC_POST, 1) && out->last_use == out->producer + 1 && !out->kept) {
        e->unsummed = o->out[0];
        e->unsummed_branch = branch;
    } else {
        encode_copy(e, branch, NULL, o->out[0]);
    }
}

/* ---- Hyper-connections ---- */

/* Nothing needs the mix until the block ends, so it waits for a kernel to run beside. */
static void encode_late_sinkhorn(encoder *e)
{
    hc_mix_args a = e->late_sinkhorn;
    if (a.mix)
        LAUNCH(e, sinkhorn_kernel(e->sinkhorn_rows), a, {a.sums}, {a.mix});
    e->late_sinkhorn.mix = NULL;
}

/* Either op may be absent. */
static void encode_hc_update(encoder *e, const op *post, const op *pre, value streams)
{
    hc_update_args a = {.header = e->header,
                        .streams = data_of(e, streams),
                        .width = e->plan->values[streams].width / HC_STREAMS,
                        .chunk_columns = hc_chunk_columns(e->many_rows)};
    if (post) {
        a.branch = e->unsummed == post->in[1] ? e->unsummed_branch
                                              : (branch_output){.y = data_of(e, post->in[1])};
        a.mix = data_of(e, post->in[2]);
        a.updated = data_of(e, post->out[0]);
    }
    if (pre) {
        a.fn = weight(e, pre->hc_pre.fn, FORM_HALVES);
        a.n_fn_rows = (int)pre->hc_pre.fn->n_rows;
        a.sums = work(e, WORK_HC_SUMS);
    }
    LAUNCH(e, hc_update_kernel(&a, e->max_rows), a,
           {a.streams, a.mix, a.branch.y, a.branch.choices}, {a.updated, a.sums});
    e->hc_sums_of = pre ? pre->out[0] : NO_VALUE;
}

static void encode_hc_pre(encoder *e, const op *o)
{
    if (e->hc_sums_of != o->out[0])
        encode_hc_update(e, NULL, o, o->in[0]);
    const hc_pre_op *pre = &o->hc_pre;
    hc_mix_args a = {.header = e->header,
                     .streams = data_of(e, o->in[0]),
                     .sums = work(e, WORK_HC_SUMS),
                     .scale = weight(e, pre->scale, FORM_FLOATS),
                     .base = weight(e, pre->base, FORM_FLOATS),
                     .norm = norm_of(e, pre->norm),
                     .out = rows_of(e, o->out[0]),
                     .mix = data_of(e, o->out[1]),
                     .n_rounds = pre->n_rounds,
                     .hc_eps = pre->hc_eps};
    a.n_chunks = DIV_UP(a.out.width, hc_chunk_columns(e->many_rows));
    LAUNCH(e, hc_mix_kernel(&a, e->max_rows), a, {a.streams, a.sums}, {a.out.data});
    e->late_sinkhorn = a;
    e->sinkhorn_rows = e->max_rows;
}

/* ---- Caches and attention ---- */

static void encode_unpack(encoder *e, unpack_args a, work_buffer to)
{
    a.header = e->header;
    a.out = work(e, to);
    LAUNCH(e, unpack_kernel(&e->gpu->traits), a,
           {ring_name(e, a.window), pages_name(e, a.compressed)}, {a.out});
}

static void encode_kv_store(encoder *e, const op *o)
{
    const kv_store_op *store = &o->kv_store;
    kv_store_args a = {.header = e->header,
                       .in = data_of(e, o->in[0]),
                       .norm = norm_of(e, store->norm),
                       .rotations = rotations_of(e, store->rope),
                       .window = store->window};
    if (e->many_rows) {
        encode_unpack(e, (unpack_args){.window = store->window}, WORK_WINDOW);
        a.unpacked = work(e, WORK_WINDOW);
        e->unpacked_window = ring_name(e, store->window);
    }
    LAUNCH(e, kv_store_kernel(e->max_rows), a, {a.in, work(e, WORK_ROTATIONS)},
           {ring_name(e, store->window), a.unpacked});
}

static void encode_compress(encoder *e, const op *o)
{
    const compress_op *c = &o->compress;
    compress_args a = {.header = e->header,
                       .values = data_of(e, o->in[0]),
                       .scores = data_of(e, o->in[1]),
                       .ape = weight(e, c->ape, FORM_FLOATS),
                       .norm = norm_of(e, c->norm),
                       .rope = e->gpu->loaded.ropes + c->rope,
                       .overlap = c->overlap,
                       .pending = c->pending,
                       .rows = c->rows};
    for (int pass = 0; pass <= e->many_rows; pass++) {
        a.pools = pass == 0;
        a.keeps = pass == e->many_rows;
        LAUNCH(e, compress_kernel(&a, e->max_rows), a, {a.values, a.scores},
               {ring_name(e, c->pending), pages_name(e, c->rows)});
    }
}

static void encode_index_query(encoder *e, const op *o)
{
    index_query_args a = {e->header, data_of(e, o->in[0]), rotations_of(e, o->index_query.rope),
                          rows_of(e, o->out[0])};
    LAUNCH(e, index_query_kernel(&a, e->max_rows), a, {a.in, work(e, WORK_ROTATIONS)},
           {a.out.data});
}

static void encode_index_select(encoder *e, const op *o)
{
    const index_select_op *select = &o->index_select;
    indexer_args a = {.header = e->header,
                      .queries = rows_of(e, o->in[0]),
                      .head_weights = data_of(e, o->in[1]),
                      .keys = select->keys,
                      .scores = work(e, WORK_SCORES),
                      .selection = data_of(e, o->out[0]),
                      .top_k = select->top_k,
                      .score_stride = score_stride(&e->gpu->loaded.limits, select),
                      .shared_rows = e->many_rows ? 32 : 1};
    for (; a.first_row < e->max_rows; a.first_row += a.n_rows) {
        a.n_rows = score_rows(e->max_rows - a.first_row, a.score_stride);
        LAUNCH(e, index_score_kernel(&a, &e->gpu->traits), a,
               {a.queries.data, a.head_weights, pages_name(e, a.keys)}, {a.scores});
        LAUNCH(e, index_select_kernel(&a), a, {a.scores}, {a.selection});
    }
}

static void encode_attend(encoder *e, const op *o)
{
    const attend_op *attend = &o->attend;
    const void *rotations = work(e, WORK_ROTATIONS);
    attend_args a = {.header = e->header,
                     .queries = rows_of(e, o->in[0]),
                     .out = rows_of(e, o->out[0]),
                     .selection = data_of(e, o->in[1]),
                     .top_k = e->plan->values[o->in[1]].width,
                     .sinks = weight(e, attend->sinks, FORM_FLOATS),
                     .eps = attend->eps,
                     .rotations = rotations_of(e, attend->rope),
                     .window = attend->window,
                     .compressed = attend->compressed,
                     .unpacked_window = work(e, WORK_WINDOW),
                     .unpacked_compressed = work(e, WORK_COMPRESSED),
                     .split_values = work(e, WORK_SPLIT_VALUES),
                     .split_weights = work(e, WORK_SPLIT_WEIGHTS)};
    if (!e->many_rows) {
        LAUNCH(e, attend_decode_kernel(&a, e->max_rows), a,
               {a.queries.data, a.selection, rotations, ring_name(e, a.window),
                pages_name(e, a.compressed)},
               {a.split_values});
        LAUNCH(e, attend_merge_kernel(&a, e->max_rows), a, {a.split_values}, {a.out.data});
        return;
    }
    if (e->unpacked_window != ring_name(e, a.window))
        encode_unpack(e, (unpack_args){.window = a.window, .with_own_rows = true}, WORK_WINDOW);
    e->unpacked_window = ring_name(e, a.window);
    if (a.compressed.ratio)
        encode_unpack(e, (unpack_args){.compressed = a.compressed}, WORK_COMPRESSED);
    LAUNCH(e, attend_prefill_kernel(&a, e->max_rows), a,
           {a.queries.data, a.selection, rotations, a.unpacked_window, a.unpacked_compressed},
           {a.out.data});
}

/* ---- The rest ---- */

static void encode_embed(encoder *e, const op *o)
{
    const tensor *table = o->embed.table;
    embed_args a = {.header = e->header,
                    .table = weight(e, table, FORM_STORED),
                    .type = table->type,
                    .row_bytes = table->row_bytes,
                    .n_columns = (int)table->n_columns,
                    .n_copies = o->embed.n_copies,
                    .out = rows_of(e, o->out[0])};
    LAUNCH(e, embed_kernel(&a, e->max_rows), a, {NULL}, {a.out.data});
}

static void encode_norm(encoder *e, const op *o)
{
    norm_args a = {e->header, data_of(e, o->in[0]), norm_of(e, o->norm), rows_of(e, o->out[0])};
    LAUNCH(e, norm_kernel(e->max_rows), a, {a.in}, {a.out.data});
}

static void encode_ffn(encoder *e, const op *o)
{
    encode_swiglu(e, o, (expert_lists){0}, rows_of(e, o->out[0]));
}

static void encode_hc_post(encoder *e, const op *o)
{
    encode_hc_update(e, o, reader_after(e, o, OP_HC_PRE, 0), o->in[0]);
}

static void encode_gather(encoder *e, const op *o)
{
    branch_output rows = {.y = data_of(e, o->in[0])};
    encode_copy(e, rows, e->gpu->loaded.step->outputs, o->out[0]);
}

static void encode_argmax(encoder *e, const op *o)
{
    argmax_args a = {e->header, data_of(e, o->in[0]), e->plan->values[o->in[0]].width,
                     data_of(e, o->out[0])};
    LAUNCH(e, argmax_kernel(e->max_rows), a, {a.in}, {a.out});
}

static void (*const encoders[OP_KIND_COUNT])(encoder *, const op *) = {
    [OP_EMBED] = encode_embed,
    [OP_NORM] = encode_norm,
    [OP_PROJECT] = encode_project,
    [OP_HC_PRE] = encode_hc_pre,
    [OP_HC_POST] = encode_hc_post,
    [OP_KV_STORE] = encode_kv_store,
    [OP_COMPRESS] = encode_compress,
    [OP_INDEX_QUERY] = encode_index_query,
    [OP_INDEX_SELECT] = encode_index_select,
    [OP_ATTEND] = encode_attend,
    [OP_ROUTE] = encode_route,
    [OP_FFN] = encode_ffn,
    [OP_EXPERTS] = encode_experts,
    [OP_GATHER] = encode_gather,
    [OP_ARGMAX] = encode_argmax,
};

/* Outputs are few, so they always take the vector kernels. */
static void choose_rows(encoder *e, bool per_output)
{
    const struct loaded *loaded = &e->gpu->loaded;
    e->header.count = per_output ? &loaded->step->n_outputs : &loaded->step->n_rows;
    e->header.rows = (const void *)((const char *)loaded->step + loaded->rows_offset);
    e->max_rows = per_output ? e->step_outputs : e->step_rows;
    e->many_rows = e->layout->prefill && !per_output;
}

static void encode_rotations(encoder *e)
{
    choose_rows(e, false);
    rotations_args a = {e->header, e->gpu->loaded.ropes, e->plan->n_ropes, e->layout->n_rows,
                        work(e, WORK_ROTATIONS)};
    LAUNCH(e, rotations_kernel(e->max_rows), a, {NULL}, {a.out});
}

static void record(launcher *l, const cudaEvent_t *op_events)
{
    if (op_events && l->status == cudaSuccess)
        l->status =
            cudaEventRecordWithFlags(op_events[l->op_index], l->stream, cudaEventRecordExternal);
}

bool encode_graph(const gpu *g, bool prefill, int max_rows, int max_outputs,
                  const cudaEvent_t *op_events, cudaGraphExec_t *graph, error *err)
{
    encoder e = {.gpu = g,
                 .plan = g->loaded.plan,
                 .layout = &g->loaded.layouts[prefill],
                 .launcher = {.stream = g->stream,
                              .overlap = g->traits.has_overlap && !prefill && !op_events},
                 .step_rows = max_rows,
                 .step_outputs = max_outputs};
    launcher *l = &e.launcher;
    if (!cuda_ok(cudaStreamBeginCapture(g->stream, cudaStreamCaptureModeRelaxed),
                 "building a step", err))
        return false;
    encode_rotations(&e);
    for (; l->op_index < e.plan->n_ops; l->op_index++) {
        const op *o = &e.plan->ops[l->op_index];
        record(l, op_events);
        choose_rows(&e, op_is_per_output(e.plan, o));
#ifdef TUNING
        l->name = op_name(o->kind);
#endif
        if (encoders[o->kind])
            encoders[o->kind](&e, o);
        if (o->kind != OP_HC_PRE || !l->overlap || !reader_after(&e, o, OP_PROJECT, 0))
            encode_late_sinkhorn(&e);
    }
    record(l, op_events);
    cudaGraph_t captured = NULL;
    cudaError_t status = cudaStreamEndCapture(g->stream, &captured);
    bool ok = cuda_ok(l->status, "building a step", err) && cuda_ok(status, "building a step", err) &&
              cuda_ok(cudaGraphInstantiate(graph, captured, 0), "building a step", err);
    if (captured)
        cudaGraphDestroy(captured);
    return ok;
}
