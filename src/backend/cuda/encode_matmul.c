/* Linear layers, routing and experts. */
#include "backend/cuda/encode.h"

static matmul_part part_of(const encoder *e, const tensor *t, device_rows out)
{
    return (matmul_part){
        .tiles = weight(e, t, FORM_TILES), .type = tiled_type(t->type), .out = out};
}

static void multiply(encoder *e, matmul_args a)
{
    a.header = e->header;
    kernel_launch kernel = (e->many_rows      ? matmul_kernel
                            : a.lists.batches ? expert_matvec_kernel
                                              : matvec_kernel)(&a, e->max_rows, e->traits);
    launch(e, kernel, &a.header);
}

static rows_format operand_format(const encoder *e)
{
    return e->many_rows ? ROWS_MATRIX : ROWS_VECTOR;
}

static device_rows take_rows(encoder *e, int n_used, int64_t width, rows_format format)
{
    size_t row_bytes = (size_t)width * (format == ROWS_F32 ? sizeof(float) : sizeof(uint16_t));
    return (device_rows){take_work(e, (size_t)e->max_rows * MAX_OF(n_used, 1), row_bytes),
                         (int)width, format};
}

/* Turns the float32 input of an unbounded product into half floats and row scales. */
static void rescale_input(encoder *e, matmul_args *product)
{
    int n_used = MAX_OF(product->lists.n_used, 1);
    rescale_args a = {e->header, product->in.data, product->row_scales, .n_used = n_used};
    product->in = a.out = take_rows(e, n_used, product->in.width, operand_format(e));
    product->row_scales = a.scales = take_rows(e, n_used, 1, ROWS_F32).data;
    a.header.yields = true;
    launch(e, rescale_kernel(&a, e->max_rows), &a.header);
}

static device_rows take_hidden(encoder *e, const op *o, int n_used)
{
    return take_rows(e, n_used, o->ffn.gate->n_rows,
                     op_is_unbounded(o) ? ROWS_F32 : operand_format(e));
}

static matmul_part gated_part(const encoder *e, const op *o, device_rows hidden)
{
    matmul_part part = part_of(e, o->ffn.gate, hidden);
    part.up_tiles = weight(e, o->ffn.up, FORM_TILES);
    return part;
}

/* As few launches as the types allow. */
static void multiply_parts(encoder *e, const matmul_args *all)
{
    bool launched[OP_MAX_OUTPUTS] = {0};
    for (int first = 0; first < all->n_parts; first++) {
        matmul_args a = *all;
        a.n_parts = 0;
        for (int i = first; i < all->n_parts && (a.n_parts || !launched[first]); i++) {
            tensor_type type = all->parts[first].type, other = all->parts[i].type;
            if (!launched[i] && (e->many_rows ? type == other : matvec_mixes(type, other))) {
                a.parts[a.n_parts++] = all->parts[i];
                launched[i] = true;
            }
        }
        if (a.n_parts && first > 0 && !all->row_scales)
            e->ways = LAUNCH_BESIDE;
        if (a.n_parts)
            multiply(e, a);
    }
}

static matmul_args product_of(matmul_args a, const tensor *t, matmul_part part)
{
    a.n_groups = a.n_parts = 1;
    a.parts[0] = part;
    a.expert_bytes = tiled_matrix_bytes(t);
    return a;
}

/* `a` has the lists, if the op has experts. */
static void encode_down(encoder *e, const op *o, matmul_args a, device_rows hidden, device_rows out)
{
    matmul_part part = part_of(e, o->ffn.down, out);
    bool is_aside = e->ways & LAUNCH_ASIDE;
    a.in = hidden;
    a.row_scales = data_of(e, o->in[2]);
    a.lists_settled = true; /* the product before it has waited for them */
    if (op_is_unbounded(o) &&
        !(a.lists.batches && !e->many_rows && expert_matvec_takes_floats(part.type))) {
        rescale_input(e, &a);
        e->ways = is_aside ? LAUNCH_ASIDE : 0;
    }
    multiply(e, product_of(a, o->ffn.down, part));
}

static void encode_swiglu(encoder *e, const op *o, expert_lists lists, routing router,
                          device_rows out)
{
    const ffn_op *ffn = &o->ffn;
    device_rows hidden = take_hidden(e, o, lists.n_used);
    matmul_args a = {
        .in = rows_of(e, o->in[0]), .limit = ffn->limit, .lists = lists, .router = router};
    if (gate_fuses(ffn)) {
        multiply(e, product_of(a, ffn->gate, gated_part(e, o, hidden)));
    } else {
        device_rows gate = take_rows(e, lists.n_used, hidden.width, ROWS_F32);
        multiply(e, product_of(a, ffn->gate, part_of(e, ffn->gate, gate)));
        a.gate_product = gate.data;
        multiply(e, product_of(a, ffn->up, part_of(e, ffn->up, hidden)));
    }
    encode_down(e, o, (matmul_args){.lists = lists, .router = router}, hidden, out);
}

void encode_ffn(encoder *e, const stage *s)
{
    encode_swiglu(e, s->ops[0], (expert_lists){0}, (routing){0}, rows_of(e, s->ops[0]->out[0]));
}

/* Whether the op has all the experts that its ids can name. */
static bool has_all_experts(const encoder *e, const op *experts)
{
    const op *route = producer_of(e->plan, experts->in[1]);
    return route->kind == OP_ROUTE && experts->ffn.first_expert == 0 &&
           experts->ffn.gate->n_matrices == width_of(e, route->in[0]);
}

static const op *last_user(const encoder *e, value v)
{
    return &e->plan->ops[e->plan->values[v].last_use];
}

/* Then the lists follow the ids, and no second kernel has to make them. */
static bool router_sorts(const encoder *e, value ids)
{
    const op *user = last_user(e, ids);
    return !e->shape.prefill && user->kind == OP_EXPERTS && has_all_experts(e, user);
}

static int batch_rows(const encoder *e, const ffn_op *ffn, int n_choices, int n_experts)
{
    if (e->loaded->weights.is_hybrid)
        return hybrid_batch_rows(n_choices);
    if (!e->many_rows)
        return VECTOR_BATCH_ROWS;
    const tensor *matrices[] = {ffn->gate, ffn->up, ffn->down};
    int n_rows = MATRIX_BATCH_ROWS;
    for (size_t i = 0; i < COUNT_OF(matrices); i++)
        n_rows = MIN_OF(n_rows, matmul_batch_rows(tiled_type(matrices[i]->type), n_choices,
                                                  n_experts, e->traits));
    return n_rows;
}

/* Each batch has a choice, and each expert at most one batch that is not full. */
static expert_lists take_lists(encoder *e, const op *experts, bool after_ids)
{
    value ids = experts->in[1];
    int n_used = width_of(e, ids), n_choices = e->max_rows * n_used;
    int n_experts = (int)MIN_OF(experts->ffn.gate->n_matrices, MAX_EXPERTS);
    int n_rows = batch_rows(e, &experts->ffn, n_choices, n_experts);
    int n_batches = MIN_OF(n_choices, n_experts + n_choices / n_rows);
    size_t size_bytes = (n_batches + 1) * (sizeof(expert_batch) + n_rows * sizeof(int32_t));
    expert_batch *count = after_ids ? take_tail(e, ids, size_bytes) : take_work(e, 1, size_bytes);
    return (expert_lists){&count->expert, count + 1, &count[n_batches + 1].expert,
                          n_used,         n_batches, n_rows};
}

static routing routing_of(const encoder *e, const op *o)
{
    return (routing){.scores = data_of(e, o->in[0]),
                     .bias = weight(e, o->route.bias, FORM_FLOATS),
                     .table = weight(e, o->route.table, FORM_STORED),
                     .ids = data_of(e, o->out[0]),
                     .weights = data_of(e, o->out[1]),
                     .scale = o->route.scale,
                     .n_experts = width_of(e, o->in[0]),
                     .n_used = o->route.n_used,
                     .sigmoid = o->route.sigmoid};
}

static void encode_route(encoder *e, const op *o)
{
    route_args a = {e->header, routing_of(e, o), .lists.n_used = o->route.n_used};
    if (router_sorts(e, o->out[0]))
        a.lists = take_lists(e, last_user(e, o->out[0]), true);
    launch(e, route_kernel(&a, e->max_rows), &a.header);
}

void encode_router(encoder *e, const stage *s)
{
    encode_route(e, s->ops[0]);
}

static void encode_sort(encoder *e, const op *o, expert_lists lists)
{
    route_args a = {
        .header = e->header,
        .router = {.ids = data_of(e, o->in[1]), .n_experts = (int)o->ffn.gate->n_matrices},
        .lists = lists,
        .first_expert = o->ffn.first_expert};
    launch(e, route_kernel(&a, e->max_rows), &a.header);
}

static void encode_clear_absent(encoder *e, const op *o, device_rows products)
{
    absent_args a = {.header = e->header,
                     .ids = data_of(e, o->in[1]),
                     .n_used = width_of(e, o->in[1]),
                     .first_expert = o->ffn.first_expert,
                     .n_experts = (int)o->ffn.gate->n_matrices,
                     .width = products.width,
                     .spares_later = !o->in[3],
                     .products = products.data};
    e->ways = LAUNCH_BESIDE;
    launch(e, clear_absent_kernel(&a, e->max_rows), &a.header);
}

/* The stage's ops from `first` on. With a router that has scores, they do the routing too. */
static void encode_routed(encoder *e, const stage *s, int first, routing router)
{
    const op *o = s->ops[first];
    bool is_sorted = has_all_experts(e, o) && router_sorts(e, o->in[1]);
    expert_lists lists = take_lists(e, o, is_sorted);
    device_rows products = {data_of(e, o->out[0]), (int)o->ffn.down->n_rows, ROWS_F32};
    if (o->in[3])
        products = take_rows(e, lists.n_used, products.width, ROWS_F32);
    if (!is_sorted)
        encode_sort(e, o, lists);
    if (!has_all_experts(e, o)) /* which is never sorted, so this runs beside the sort */
        encode_clear_absent(e, o, products);
    if (o->ffn.rounding)
        encode_hybrid(e, o, lists, products);
    else
        encode_swiglu(e, o, lists, router, products);
    if (o->in[3])
        encode_sum(e, s, first + 1,
                   (branch_output){data_of(e, o->in[3]), products.data, lists.n_used});
}

void encode_experts(encoder *e, const stage *s)
{
    encode_routed(e, s, 0, (routing){0});
}

/* The shared expert runs beside the router, and then beside the routed ones. */
static void encode_mixture(encoder *e, const stage *s)
{
    const op *route = s->ops[1], *shared = s->ops[2];
    bool experts_route =
        e->max_rows == 1 && has_all_experts(e, s->ops[3]) && router_sorts(e, route->out[0]);
    device_rows hidden = take_hidden(e, shared, 1);
    matmul_args a = {.in = rows_of(e, shared->in[0]), .limit = shared->ffn.limit};
    e->ways = LAUNCH_BESIDE | LAUNCH_ASIDE;
    multiply(e, product_of(a, shared->ffn.gate, gated_part(e, shared, hidden)));
    e->ways = LAUNCH_ASIDE;
    encode_down(e, shared, (matmul_args){0}, hidden, rows_of(e, shared->out[0]));
    if (!experts_route)
        encode_route(e, route);
    encode_routed(e, s, 3, experts_route ? routing_of(e, route) : (routing){0});
}

/* With a router, perhaps the experts too. Where the routed ones are a later stage, the shared one's
 * first product shares the router's launch, and its last runs beside the routing. */
void encode_linear(encoder *e, const stage *s)
{
    bool has_experts = s->n_ops > 3;
    const op *o = s->ops[0], *route = stage_find(s, OP_ROUTE);
    const op *ffn = has_experts ? NULL : stage_find(s, OP_FFN);
    matmul_args all = {.in = rows_of(e, o->in[0]), .n_groups = o->linear.n_groups};
    if (op_is_unbounded(o))
        rescale_input(e, &all);
    if (ffn) {
        all.limit = ffn->ffn.limit;
        all.parts[all.n_parts++] = gated_part(e, ffn, take_hidden(e, ffn, 1));
    }
    for (int i = 0; i < o->linear.n_weights; i++)
        all.parts[all.n_parts++] = part_of(e, o->linear.weights[i], rows_of(e, o->out[i]));
    multiply_parts(e, &all);
    if (has_experts)
        encode_mixture(e, s);
    else if (route)
        encode_route(e, route);
    if (ffn) {
        e->ways = LAUNCH_BESIDE;
        encode_down(e, ffn, (matmul_args){0}, all.parts[0].out, rows_of(e, ffn->out[0]));
    }
}

void encode_normed_linear(encoder *e, const stage *s)
{
    const op *norm = s->ops[0], *o = s->ops[1];
    const tensor *t = o->linear.weights[0];
    matmul_args a = {.in = rows_of(e, o->in[0]),
                     .n_groups = o->linear.n_groups,
                     .n_parts = 1,
                     .parts = {part_of(e, t, rows_of(e, o->out[0]))},
                     .norm = norm_of(e, norm->norm)};
    if (e->max_rows <= MATVEC_NORMED_ROWS && matvec_norms(a.parts[0].type))
        a.unnormed = data_of(e, norm->in[0]);
    else
        encode_residual(e, s);
    multiply(e, a);
}
