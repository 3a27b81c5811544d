/* The forward pass of DeepSeek V4 and V4.1. Neighbouring ops that do not depend on each other may
 * overlap on a GPU, so the order within a layer is chosen for that. */
#include "model/architectures.h"
#include "model/deepseek4/dspark.h"
#include "plan/build.h"

#include <stdlib.h>

typedef struct {
    v4_shape shape;
    v4_weights weights;
    dspark_weights drafter;
    int32_t token_classes[]; /* Engram's */
} v4_model;

/* What attention projects from its input. */
enum { Q, KV, POOL_KV, POOL_GATE, KEY_KV, KEY_GATE, HEAD_WEIGHTS, N_PARTS };

static value selection_by(plan *p, const v4_shape *s, const v4_attention *w, compress_op keys,
                          value low_query, const value part[N_PARTS])
{
    index_query_op query = {.n_heads = s->n_index_heads, .rope = keys.rope};
    index_select_op select = {s->n_index_heads, s->index_top_k, .keys = keys.rows};
    value heads = op_linear(p, w->index_q_b, low_query);
    op_compress(p, keys, part[KEY_KV], part[KEY_GATE]);
    /* The model scales the head weights by a positive constant, which changes no ranking. */
    return op_index_select(p, select, op_index_query(p, query, heads), part[HEAD_WEIGHTS]);
}

state_id v4_add_window(plan *p, const v4_shape *s, int rope, int n_tokens)
{
    return plan_add_window(p, s->is_v41 ? ROW_MXFP8 : ROW_FP8, s->head_width, rope, n_tokens);
}

static value attend_and_project(plan *p, const v4_shape *s, const v4_attention *w, attend_op attend,
                                value queries, value kv, value selection)
{
    op_kv_store(p, (kv_store_op){w->kv_norm, attend.rope, attend.window}, kv);
    value heads = op_attend(p, attend, queries, selection);
    value low_output = op_linear_grouped(p, w->output_a, s->n_output_groups, heads);
    return op_linear(p, w->output_b, low_output);
}

/* A drafter's block brings its own window. */
static value attention(plan *p, const v4_shape *s, const v4_attention *w, int rope,
                       state_id block_window, value x)
{
    const v4_compressor *pool = &w->compressor, *key = &w->index_compressor;
    attend_op attend = {w->sinks, s->n_heads,   s->eps,
                        rope,     block_window, .sees_ahead = block_window};
    compress_op rows = {0}, keys = {0};
    if (!block_window)
        attend.window = v4_add_window(p, s, rope, s->window_tokens);
    if (pool->kv)
        rows = plan_add_compressor(p, pool->ape, pool->norm, rope, ROW_FP8);
    if (w->index_q_b)
        keys = plan_add_compressor(p, key->ape, key->norm, rope, ROW_FP4);
    attend.compressed = rows.rows;

    const tensor *weights[N_PARTS] = {
        w->q_a, w->kv, pool->kv, pool->gate, key->kv, key->gate, w->index_head_weights};
    value part[N_PARTS];
    op_linear_many(p, weights, N_PARTS, x, part);
    value low_query = op_rms_norm(p, w->q_norm, part[Q]);
    value selection = w->index_q_b ? selection_by(p, s, w, keys, low_query, part) : NO_VALUE;
    value queries = op_linear(p, w->q_b, low_query);
    if (pool->kv)
        op_compress(p, rows, part[POOL_KV], part[POOL_GATE]);
    return attend_and_project(p, s, w, attend, queries, part[KV], selection);
}

/* The key comes from the row as it is before its rotation and rounding. */
static void write_shared_rows(plan *p, const v4_shape *s, const v4_attention *w, int rope,
                              const value part[N_PARTS], v4_flow *flow)
{
    value pooled = part[POOL_KV];
    if (w->ratio > 1)
        pooled = op_pool(p, plan_add_pool(p, (pool_op){0}, s->head_width, w->ratio), pooled,
                         part[POOL_GATE]);
    flow->rows =
        plan_add_state(p, paged_state(row_layout_of(ROW_NVFP4, s->head_width, 0), w->ratio));
    flow->keys =
        plan_add_state(p, paged_state(row_layout_of(ROW_FP4, s->index_width, 0), w->ratio));
    op_row_store(p, (row_store_op){w->compressor.norm, .rope = rope, .rows = flow->rows}, pooled);
    value key = op_linear(p, w->index_compressor.kv, op_rms_norm(p, w->compressor.norm, pooled));
    op_row_store(p, (row_store_op){w->index_compressor.norm, .rope = rope, .rows = flow->keys},
                 key);
}

static void select_shared_rows(plan *p, const v4_shape *s, value queries, value head_weights,
                               v4_flow *flow)
{
    index_select_op select = {s->n_index_heads, s->index_top_k, flow->keys,
                              flow->pool ? s->block_keys : 0};
    index_select_op blocks = {s->n_index_heads, s->pool_blocks, flow->keys, s->block_keys};
    flow->selection = op_index_select_among(p, select, queries, head_weights, flow->pool);
    if (p->layer == s->pool_layer)
        flow->pool = op_index_select(p, blocks, queries, head_weights);
}

/* V4.1's. */
static value shared_attention(plan *p, const v4_shape *s, const v4_attention *w, int rope,
                              state_id block_window, value x, v4_flow *flow)
{
    attend_op attend = {
        w->sinks,           s->n_heads, s->eps, rope, block_window, .sees_ahead = block_window,
        .raw_queries = true};
    if (!block_window)
        attend.window = v4_add_window(p, s, rope, s->window_tokens);
    const tensor *weights[N_PARTS] = {w->q_a, w->kv, w->compressor.kv,
                                      w->compressor.gate, [HEAD_WEIGHTS] = w->index_head_weights};
    value part[N_PARTS];
    op_linear_many(p, weights, N_PARTS, x, part);
    value low_query = op_rms_norm(p, w->q_norm, part[Q]);
    if (w->compressor.kv)
        write_shared_rows(p, s, w, rope, part, flow);
    if (w->index_q_b) {
        index_query_op query = {s->n_index_heads, rope, .unmixed = true};
        value index_queries = op_index_query(p, query, op_linear(p, w->index_q_b, low_query));
        select_shared_rows(p, s, index_queries, part[HEAD_WEIGHTS], flow);
    }
    attend.compressed = w->ratio ? flow->rows : NO_STATE;
    return attend_and_project(p, s, w, attend, op_linear(p, w->q_b, low_query), part[KV],
                              w->ratio ? flow->selection : NO_VALUE);
}

static value experts(plan *p, const v4_experts *w, value x)
{
    expert_choice choice = op_route(p, w->route, op_linear(p, w->router, x));
    value shared = op_ffn(p, w->shared, x);
    return op_experts(p, w->routed, choice, x, shared);
}

void v4_layer_forward(plan *p, const v4_shape *s, const v4_layer *w, int rope,
                      state_id block_window, v4_flow *flow)
{
    value streams =
        w->engram.table ? v41_engram_forward(p, &w->engram, flow->streams) : flow->streams;
    hc_input in = op_hc_pre_after(p, w->before_attention, streams, flow->pre);
    value y = s->is_v41 ? shared_attention(p, s, &w->attention, rope, block_window, in.x, flow)
                        : attention(p, s, &w->attention, rope, block_window, in.x);
    streams = op_hc_post(p, streams, y, in.mix);
    in = op_hc_pre_after(p, w->before_experts, streams, in.next_pre);
    flow->streams = op_hc_post(p, streams, experts(p, &w->experts, in.x), in.mix);
    flow->pre = in.next_pre;
}

/* A shifted head has no mixer and uses none. The op wants one, so it gets the last layer's. */
value v4_head_forward(plan *p, hc_pre_op head, const v4_layer *last, value streams, value pre)
{
    if (head.shifted) {
        tensor fn = *last->before_experts.fn;
        fn.n_rows = HC_STREAMS;
        fn.size_bytes = HC_STREAMS * fn.row_bytes;
        head.fn = plan_add_view(p, fn);
        head.scale = last->before_experts.scale;
        head.base = last->before_experts.base;
    }
    return op_hc_pre_after(p, head, streams, pre).x;
}

/* After its last writer, V4.1 keeps only windows, and each carries a position a little further. */
static void mark_tail(plan *p, const v4_shape *s, int n_layers)
{
    if (!s->is_v41 || s->pool_layer + 1 >= n_layers)
        return;
    p->tail_layer = s->pool_layer + 1;
    p->tail_reach = ROLLBACK_ROWS;
    for (const op *o = p->ops; o < p->ops + p->passes[PASS_MAIN].end_op; o++)
        if (o->kind == OP_KV_STORE && o->layer >= p->tail_layer)
            p->tail_reach += state_of(p, o->kv_store.window)->history;
}

static void forward(const model *m, plan *p)
{
    const v4_model *v4 = m->weights;
    const v4_shape *s = &v4->shape;
    const v4_weights *w = &v4->weights;
    value after_layer[V4_MAX_LAYERS];
    int plain = plan_add_rope(p, &s->plain_rope);
    int stretched = plan_add_rope(p, &s->stretched_rope);
    p->layer = -1;
    v4_flow flow = {.streams = op_embed(p, (embed_op){w->embedding, HC_STREAMS})};
    for (int i = 0; i < m->n_layers; i++) {
        p->layer = i;
        v4_layer_forward(p, s, &w->layers[i], s->ratio[i] ? stretched : plain, NO_STATE, &flow);
        after_layer[i] = flow.streams;
    }
    p->layer = -1;
    value pre = flow.pre ? op_gather(p, flow.pre) : NO_VALUE;
    value x =
        v4_head_forward(p, w->head, &w->layers[m->n_layers - 1], op_gather(p, flow.streams), pre);
    p->logits = plan_keep(p, op_linear(p, w->output, x));
    if (m->drafts)
        dspark_forward(p, s, w, &v4->drafter, plain, after_layer);
    if (!p->out_of_memory)
        mark_tail(p, s, m->n_layers);
}

static bool describe(model *m, error *err)
{
    v4_shape shape = {.is_v41 = m->kind == &deepseek41_architecture};
    binder b = {.file = m->file, .architecture = m->architecture};
    b.dialect = shape.is_v41 ? v41_dialect(&b) : NULL;
    v4_read_shape(&b, &shape);
    if (!binder_finish(&b, err))
        return false;
    v4_model *v4 = m->weights =
        calloc(1, sizeof *v4 + (shape.is_v41 ? shape.n_vocab : 0) * sizeof(int32_t));
    if (!v4)
        return error_no_memory(err);
    v4->shape = shape;
    const v4_shape *s = &v4->shape;
    m->n_vocab = s->n_vocab;
    m->max_context_tokens = s->max_context_tokens;
    m->n_layers = s->n_layers;
    m->width = s->width;
    m->n_heads = s->n_heads;
    m->n_experts = s->n_experts;
    m->n_experts_used = s->n_experts_used;
    v4_bind_weights(&b, s, &v4->weights);
    if (s->is_v41)
        v41_bind_engram(&b, s, v4->token_classes, &v4->weights);
    return binder_finish(&b, err);
}

static bool bind_drafter(model *m, const gguf *support, error *err)
{
    v4_model *v4 = m->weights;
    return dspark_bind(support, &v4->shape, m->name, &v4->drafter, err);
}

const architecture deepseek4_architecture = {"deepseek4", describe, bind_drafter, forward};
const architecture deepseek41_architecture = {"deepseek41", describe, bind_drafter, forward};
