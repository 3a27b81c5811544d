/* Turns the plan's ops into kernel launches, and captures those as one graph. */
#include "backend/cuda/launch.h"

typedef struct {
    const gpu *gpu;
    const plan *plan;
    const scratch_layout *layout;
    launcher launcher;
    graph_shape shape;
    bool timed; /* each op must do its own work */

    /* Of the op in hand. */
    launch_header header;
    int max_rows;
    bool many_rows; /* the matrix kernels run it */

    /* What earlier ops left in the work buffers. */
    value hc_sums_of, hidden_of, sorted_ids, unsummed, normed;
    branch_output unsummed_branch;
    const void *unpacked_window;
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
    bool found =
        next < e->plan->ops + e->plan->n_ops && next->kind == kind && next->in[input] == o->out[0];
    return found ? next : NULL;
}

#define LAUNCH(e, kernel, args, ...)                                                               \
    launcher_add(&(e)->launcher, kernel, &(args).header, (accesses){__VA_ARGS__, 0})
#define LAUNCH_LATER(e, kernel, args, ...)                                                         \
    launcher_hold(&(e)->launcher, kernel, &(args).header, sizeof(args), (accesses){__VA_ARGS__, 0})

/* ---- Products ---- */

static int batch_rows(const encoder *e)
{
    return e->many_rows ? matmul_batch_rows(&e->gpu->traits) : VECTOR_BATCH_ROWS;
}

static product_part part_of(const encoder *e, const tensor *t, device_rows out)
{
    return (product_part){
        .tiles = weight(e, t, FORM_TILES), .type = tiled_type(t->type), .out = out};
}

static void multiply(encoder *e, product_args a, size_t weight_bytes)
{
    a.header = e->header;
    a.lists_settled = launcher_settled(&e->launcher, a.lists.n_batches);
    accesses touched = {.reads = {a.in.data, a.lists.n_batches, a.choice_weights, a.gate_product},
                        .weight_bytes = weight_bytes};
    for (int i = 0; i < a.n_parts; i++)
        touched.writes[i] = a.parts[i].out.data;
    kernel_launch kernel = (e->many_rows      ? matmul_kernel
                            : a.lists.batches ? expert_matvec_kernel
                                              : matvec_kernel)(&a, e->max_rows, &e->gpu->traits);
    launcher_add(&e->launcher, kernel, &a.header, touched);
}

static device_rows hidden_rows(const encoder *e, const op *o)
{
    return (device_rows){work(e, o->kind == OP_EXPERTS ? WORK_EXPERT_HIDDEN : WORK_FFN_HIDDEN),
                         (int)o->ffn.gate->n_rows, e->many_rows ? ROWS_MATRIX : ROWS_VECTOR};
}

static bool gate_fuses(const ffn_op *ffn)
{
    return tiled_type(ffn->gate->type) == tiled_type(ffn->up->type);
}

static product_part gated_part(const encoder *e, const op *o)
{
    product_part part = part_of(e, o->ffn.gate, hidden_rows(e, o));
    part.up_tiles = weight(e, o->ffn.up, FORM_TILES);
    return part;
}

/* The router is too small to fill the card, and the shared expert has the same input. */
static const op *ffn_beside(const encoder *e, const op *o)
{
    const op *ffn = o + 2;
    bool found =
        !e->many_rows && !e->timed && reader_after(e, o, OP_ROUTE, 0) &&
        ffn < e->plan->ops + e->plan->n_ops && ffn->kind == OP_FFN && ffn->in[0] == o->in[0] &&
        gate_fuses(&ffn->ffn) && o->project.n_groups == 1 && o->project.n_weights == 1 &&
        o->project.weights[0]->n_rows + 2 * ffn->ffn.gate->n_rows < MATVEC_FULLY_SPLIT_ROWS;
    return found ? ffn : NULL;
}

/* As few launches as the types allow. */
static void encode_project(encoder *e, const op *o)
{
    product_args all = {.in = rows_of(e, o->in[0]), .n_groups = o->project.n_groups};
    size_t sizes[OP_MAX_OUTPUTS]; /* 0 once launched */
    const op *ffn = ffn_beside(e, o);
    if (ffn) {
        all.limit = ffn->ffn.limit;
        sizes[all.n_parts] = 2 * tiled_matrix_bytes(ffn->ffn.gate);
        all.parts[all.n_parts++] = gated_part(e, ffn);
        e->hidden_of = ffn->out[0];
    }
    for (int i = 0; i < o->project.n_weights; i++) {
        sizes[all.n_parts] = tiled_matrix_bytes(o->project.weights[i]);
        all.parts[all.n_parts++] = part_of(e, o->project.weights[i], rows_of(e, o->out[i]));
    }
    for (int first = 0; first < all.n_parts; first++) {
        product_args a = all;
        size_t weight_bytes = 0;
        a.n_parts = 0;
        for (int i = first; i < all.n_parts && (a.n_parts || sizes[first]); i++) {
            tensor_type type = all.parts[first].type;
            if (sizes[i] && (e->many_rows ? type == all.parts[i].type
                                          : matvec_mixes(type, all.parts[i].type))) {
                a.parts[a.n_parts++] = all.parts[i];
                weight_bytes += sizes[i];
                sizes[i] = 0;
            }
        }
        if (a.n_parts)
            multiply(e, a, weight_bytes);
    }
}

static void multiply_one(encoder *e, product_args a, const tensor *t, product_part part)
{
    a.n_groups = a.n_parts = 1;
    a.parts[0] = part;
    a.expert_bytes = tiled_matrix_bytes(t);
    multiply(e, a, a.expert_bytes * (part.up_tiles ? 2 : 1) * (size_t)MAX_OF(a.lists.n_used, 1));
}

static void encode_swiglu(encoder *e, const op *o, expert_lists lists, device_rows out)
{
    const ffn_op *ffn = &o->ffn;
    device_rows hidden = hidden_rows(e, o);
    product_args a = {.in = rows_of(e, o->in[0]), .limit = ffn->limit, .lists = lists};
    if (!gate_fuses(ffn)) {
        device_rows gate = {work(e, WORK_GATE_PRODUCT), hidden.width, ROWS_F32};
        multiply_one(e, a, ffn->gate, part_of(e, ffn->gate, gate));
        a.gate_product = gate.data;
        multiply_one(e, a, ffn->up, part_of(e, ffn->up, hidden));
    } else if (e->hidden_of != o->out[0]) {
        multiply_one(e, a, ffn->gate, gated_part(e, o));
    }
    a = (product_args){.in = hidden, .lists = lists, .choice_weights = data_of(e, o->in[2])};
    multiply_one(e, a, ffn->down, part_of(e, ffn->down, out));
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

/* Whether the op has all the experts that its ids can name. */
static bool has_all_experts(const encoder *e, const op *experts)
{
    const op *route = &e->plan->ops[e->plan->values[experts->in[1]].producer];
    return route->kind == OP_ROUTE && experts->ffn.first_expert == 0 &&
           experts->ffn.gate->n_matrices == e->plan->values[route->in[0]].width;
}

static void encode_route(encoder *e, const op *o)
{
    const op *user = &e->plan->ops[e->plan->values[o->out[0]].last_use];
    bool sorts = user->kind == OP_EXPERTS && has_all_experts(e, user) && !e->many_rows &&
                 e->max_rows <= DECODE_ROWS;
    route_args a = {.header = e->header,
                    .scores = data_of(e, o->in[0]),
                    .table = weight(e, o->route.table, FORM_STORED),
                    .bias = weight(e, o->route.bias, FORM_FLOATS),
                    .scale = o->route.scale,
                    .n_experts = e->plan->values[o->in[0]].width,
                    .ids = data_of(e, o->out[0]),
                    .weights = data_of(e, o->out[1]),
                    .lists = lists_of(e, o->out[0]),
                    .batch_rows = sorts ? batch_rows(e) : 0,
                    .sigmoid = o->route.sigmoid};
    LAUNCH(e, route_kernel(&a, e->max_rows), a, {a.scores}, {a.ids, a.weights, a.lists.n_batches});
    if (sorts)
        e->sorted_ids = o->out[0];
}

static void encode_sort(encoder *e, const op *o, expert_lists lists)
{
    route_args a = {.header = e->header,
                    .n_experts = (int)o->ffn.gate->n_matrices,
                    .ids = data_of(e, o->in[1]),
                    .lists = lists,
                    .batch_rows = batch_rows(e),
                    .first_expert = o->ffn.first_expert};
    LAUNCH(e, route_kernel(&a, e->max_rows), a, {a.ids}, {lists.n_batches});
    e->sorted_ids = NO_VALUE;
}

static void encode_clear_absent(encoder *e, const op *o, device_rows products)
{
    absent_args a = {.header = e->header,
                     .ids = data_of(e, o->in[1]),
                     .n_used = e->plan->values[o->in[1]].width,
                     .first_expert = o->ffn.first_expert,
                     .n_experts = (int)o->ffn.gate->n_matrices,
                     .width = products.width,
                     .spares_later = !o->in[3],
                     .products = products.data};
    LAUNCH(e, clear_absent_kernel(&a, e->max_rows), a, {a.ids}, {a.products});
}

/* The OP_NORM that one kernel can do together with this OP_ADD. */
static const op *norm_after(const encoder *e, const op *add)
{
    bool suits = !e->timed && rows_of(e, add->out[0]).format == ROWS_F32 &&
                 e->plan->values[add->in[1]].width == e->plan->values[add->in[0]].width;
    return suits ? reader_after(e, add, OP_NORM, 0) : NULL;
}

/* Leaves the adding to the next op, if that is the only reader and can do it. */
static void encode_sum(encoder *e, const op *o, branch_output branch)
{
    const value_info *out = &e->plan->values[o->out[0]];
    const op *add = reader_after(e, o, OP_ADD, 1);
    bool next_adds = reader_after(e, o, OP_HC_POST, 1) || (add && norm_after(e, add));
    if (next_adds && out->last_use == out->producer + 1 && !out->kept) {
        e->unsummed = o->out[0];
        e->unsummed_branch = branch;
    } else {
        encode_copy(e, branch, NULL, o->out[0]);
    }
}

static branch_output branch_of(const encoder *e, value v)
{
    return e->unsummed == v ? e->unsummed_branch : (branch_output){.y = data_of(e, v)};
}

static void encode_experts(encoder *e, const op *o)
{
    expert_lists lists = lists_of(e, o->in[1]);
    lists.most_batches =
        most_batches(e->max_rows, lists.n_used, (int)o->ffn.gate->n_matrices, batch_rows(e));
    device_rows products = {o->in[3] ? work(e, WORK_EXPERT_OUT) : data_of(e, o->out[0]),
                            (int)o->ffn.down->n_rows, ROWS_F32};
    if (e->sorted_ids != o->in[1] || !has_all_experts(e, o))
        encode_sort(e, o, lists);
    if (!has_all_experts(e, o))
        encode_clear_absent(e, o, products);
    encode_swiglu(e, o, lists, products);
    if (o->in[3])
        encode_sum(e, o, (branch_output){data_of(e, o->in[3]), products.data, lists.n_used});
}

/* ---- Hyper-connections ---- */

/* Either op may be absent. */
static void encode_hc_update(encoder *e, const op *post, const op *pre, value streams)
{
    hc_update_args a = {.header = e->header,
                        .streams = data_of(e, streams),
                        .width = e->plan->values[streams].width / HC_STREAMS,
                        .chunk_columns = hc_chunk_columns(e->many_rows),
                        .block_rows = e->many_rows ? 8 : 4};
    if (post) {
        a.branch = branch_of(e, post->in[1]);
        a.mix = data_of(e, post->in[2]);
        a.updated = data_of(e, post->out[0]);
    }
    if (pre) {
        a.fn = weight(e, pre->hc_pre.fn, FORM_HALVES);
        a.n_fn_rows = (int)pre->hc_pre.fn->n_rows;
        a.sums = work(e, WORK_HC_SUMS);
    }
    a.header.yields = true;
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
    a.header.yields = true;
    LAUNCH(e, hc_mix_kernel(&a, e->max_rows), a, {a.streams, a.sums}, {a.out.data});
    a.header.yields = false;
    if (a.mix)
        LAUNCH_LATER(e, sinkhorn_kernel(e->max_rows), a, {a.sums}, {a.mix});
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
    LAUNCH_LATER(e, kv_store_kernel(e->max_rows), a, {a.in, work(e, WORK_ROTATIONS)},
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
        LAUNCH_LATER(e, compress_kernel(&a, e->max_rows), a, {a.values, a.scores},
                     {ring_name(e, c->pending), pages_name(e, c->rows)});
    }
}

static void encode_row_store(encoder *e, const op *o)
{
    const row_store_op *store = &o->row_store;
    row_store_args a = {.header = e->header,
                        .in = data_of(e, o->in[0]),
                        .bias = weight(e, store->bias, FORM_FLOATS),
                        .norm = norm_of(e, store->norm),
                        .rotations = rotations_of(e, store->rope),
                        .n_normed = (int)store->norm.weight->n_columns,
                        .first_rotary =
                            store->rotary_first ? 0 : store->rows.row.width - ROTARY_WIDTH,
                        .rows = store->rows};
    LAUNCH_LATER(e, row_store_kernel(&a, e->max_rows), a, {a.in, work(e, WORK_ROTATIONS)},
                 {pages_name(e, a.rows)});
}

static void encode_memory(encoder *e, const op *o)
{
    memory_args a = {e->header, rows_of(e, o->in[0]), rows_of(e, o->out[0]), o->memory.ring};
    const void *ring = ring_name(e, a.ring);
    LAUNCH(e, memory_kernel(&a, e->max_rows), a, {a.in.data, ring},
           {a.out.data ? a.out.data : ring});
}

static void encode_index_query(encoder *e, const op *o)
{
    index_query_args a = {e->header, data_of(e, o->in[0]), rotations_of(e, o->index_query.rope),
                          rows_of(e, o->out[0]), o->index_query.plain};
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
                      .most_keys = most_keys(&e->gpu->loaded.limits, select),
                      .shared_rows = e->many_rows ? 32 : 1};
    for (; a.first_row < e->max_rows; a.first_row += a.n_rows) {
        a.n_rows = score_rows(e->max_rows - a.first_row, a.most_keys);
        LAUNCH(e, index_score_kernel(&a, &e->gpu->traits), a,
               {a.queries.data, a.head_weights, pages_name(e, a.keys)}, {a.scores});
        LAUNCH(e, index_select_kernel(&a), a, {a.scores}, {a.selection});
    }
}

static attend_args attend_args_of(const encoder *e, const op *o, int rope, paged_cache rows)
{
    return (attend_args){.header = e->header,
                         .queries = rows_of(e, o->in[0]),
                         .out = rows_of(e, o->out[0]),
                         .selection = data_of(e, o->in[1]),
                         .top_k = e->plan->values[o->in[1]].width,
                         .rotations = rotations_of(e, rope),
                         .compressed = rows,
                         .split_values = work(e, WORK_SPLIT_VALUES),
                         .split_weights = work(e, WORK_SPLIT_WEIGHTS)};
}

static void attend_in_splits(encoder *e, attend_args a)
{
    a.header.yields = true;
    LAUNCH(e, attend_decode_kernel(&a, e->max_rows), a,
           {a.queries.data, a.selection, work(e, WORK_ROTATIONS), pages_name(e, a.compressed),
            a.heads.data ? a.heads.data : ring_name(e, a.window)},
           {a.split_values});
    LAUNCH(e, attend_merge_kernel(&a, e->max_rows), a, {a.split_values}, {a.out.data});
}

static void encode_latent_attend(encoder *e, const op *o)
{
    attend_args a = attend_args_of(e, o, o->latent_attend.rope, o->latent_attend.rows);
    a.heads = rows_of(e, o->in[2]);
    a.scale = o->latent_attend.scale;
    if (e->many_rows)
        LAUNCH(e, attend_prefill_kernel(&a, e->max_rows), a,
               {a.queries.data, a.selection, a.heads.data, pages_name(e, a.compressed)},
               {a.out.data});
    else
        attend_in_splits(e, a);
}

static void encode_attend(encoder *e, const op *o)
{
    const void *rotations = work(e, WORK_ROTATIONS);
    attend_args a = attend_args_of(e, o, o->attend.rope, o->attend.compressed);
    a.sinks = weight(e, o->attend.sinks, FORM_FLOATS);
    a.eps = o->attend.eps;
    a.window = o->attend.window;
    a.sees_ahead = o->attend.sees_ahead;
    a.unpacked_window = work(e, WORK_WINDOW);
    a.unpacked_compressed = work(e, WORK_COMPRESSED);
    if (!e->many_rows) {
        attend_in_splits(e, a);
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
                    .out = rows_of(e, o->out[0]),
                    .earlier_tokens = data_of(e, o->in[0])};
    LAUNCH(e, embed_kernel(&a, e->max_rows), a, {a.earlier_tokens}, {a.out.data});
}

/* `add` may be NULL. */
static void encode_add_norm(encoder *e, const op *add, const op *o)
{
    norm_args a = {.header = e->header,
                   .in = data_of(e, (add ? add : o)->in[0]),
                   .norm = norm_of(e, o->norm),
                   .out = rows_of(e, o->out[0])};
    if (add) {
        a.branch = branch_of(e, add->in[1]);
        a.sum = data_of(e, add->out[0]);
    }
    a.header.yields = true;
    LAUNCH(e, norm_kernel(&a, e->max_rows), a, {a.in, a.branch.y, a.branch.choices},
           {a.out.data, a.sum});
    e->normed = o->out[0];
}

static void encode_norm(encoder *e, const op *o)
{
    if (e->normed != o->out[0])
        encode_add_norm(e, NULL, o);
}

static void encode_add(encoder *e, const op *o)
{
    int n_addends = e->plan->values[o->in[1]].width / e->plan->values[o->in[0]].width;
    if (norm_after(e, o))
        encode_add_norm(e, o, norm_after(e, o));
    else
        encode_sum(e, o, (branch_output){data_of(e, o->in[0]), data_of(e, o->in[1]), n_addends});
}

static void encode_join(encoder *e, const op *o)
{
    join_args a = {.header = e->header, .out = rows_of(e, o->out[0]), .n_runs = o->join.n_runs};
    for (int i = 0; i < OP_MAX_INPUTS; i++)
        a.in[i] = rows_of(e, o->in[i]);
    LAUNCH(e, join_kernel(&a, e->max_rows), a,
           {a.in[0].data, a.in[1].data, a.in[2].data, a.in[3].data}, {a.out.data});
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
    [OP_ADD] = encode_add,
    [OP_JOIN] = encode_join,
    [OP_ROW_STORE] = encode_row_store,
    [OP_LATENT_ATTEND] = encode_latent_attend,
    [OP_REMEMBER] = encode_memory,
    [OP_RECALL] = encode_memory,
};

/* Outputs are few, so they always take the vector kernels. */
static void choose_rows(encoder *e, bool per_output)
{
    const struct loaded *loaded = &e->gpu->loaded;
    e->header.count = per_output ? &loaded->step->n_outputs : &loaded->step->n_rows;
    e->header.rows = (const void *)((const char *)loaded->step + loaded->rows_offset);
    e->max_rows = per_output ? e->shape.max_outputs : e->shape.max_rows;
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

bool encode_graph(const gpu *g, graph_shape shape, const cudaEvent_t *op_events,
                  cudaGraphExec_t *graph, error *err)
{
    encoder e = {.gpu = g,
                 .plan = g->loaded.plan,
                 .layout = &g->loaded.layouts[shape.prefill],
                 .launcher = {.stream = g->stream,
                              .overlap = g->traits.has_overlap && !shape.prefill && !op_events,
                              .op_index = shape.first_op},
                 .shape = shape,
                 .timed = op_events != NULL};
    launcher *l = &e.launcher;
    if (!cuda_ok(cudaStreamBeginCapture(g->stream, cudaStreamCaptureModeRelaxed), "building a step",
                 err))
        return false;
    if (!shape.resumes)
        encode_rotations(&e);
    for (; l->op_index < shape.end_op; l->op_index++) {
        const op *o = &e.plan->ops[l->op_index];
        record(l, op_events);
        choose_rows(&e, op_is_per_output(e.plan, o));
        if (encoders[o->kind])
            encoders[o->kind](&e, o);
    }
    launcher_finish(l);
    record(l, op_events);
    cudaGraph_t captured = NULL;
    cudaError_t status = cudaStreamEndCapture(g->stream, &captured);
    bool ok = cuda_ok(l->status, "building a step", err) &&
              cuda_ok(status, "building a step", err) &&
              ((!l->n_launched && !op_events) ||
               cuda_ok(cudaGraphInstantiate(graph, captured, 0), "building a step", err));
    if (captured)
        cudaGraphDestroy(captured);
    return ok;
}
