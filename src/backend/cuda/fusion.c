/* Which ops share their kernels. */
#include "backend/cuda/encode.h"

/* The residual path: a sum, the op that adds it to the streams, and the norm after that. */
static bool takes_residual(const schedule *order, const stage *s, const op *next)
{
    const plan *p = order->plan;
    const op *last = stage_last(s);
    value v = last->out[0];
    bool is_sum =
        (last->kind == OP_EXPERTS && last->in[3]) || (last->kind == OP_ADD && s->n_ops == 1);
    if (next->kind == OP_HC_POST || next->kind == OP_ADD)
        return is_sum && next->in[1] == v && value_is_private(p, v) &&
               (next->kind == OP_HC_POST || p->values[next->in[0]].width == p->values[v].width);
    return next->in[0] == v && ((last->kind == OP_HC_POST && next->kind == OP_HC_PRE) ||
                                (last->kind == OP_ADD && next->kind == OP_RMS_NORM &&
                                 p->values[last->in[1]].width == p->values[v].width));
}

/* The router is too small to fill the card, and the shared expert has the same input. The routed
 * experts then need not wait for that one's last product. */
static bool takes_router(const schedule *order, const stage *s, const op *next)
{
    const op *scores = s->ops[0];
    if (scores->linear.n_groups > 1 || scores->linear.n_weights > 1)
        return false;
    if (s->n_ops == 1)
        return next->kind == OP_ROUTE && next->in[0] == scores->out[0];
    if (s->n_ops == 2)
        return next->kind == OP_FFN && next->in[0] == scores->in[0] && gate_fuses(&next->ffn) &&
               scores->linear.weights[0]->n_rows + 2 * next->ffn.gate->n_rows <
                   MATVEC_FULLY_SPLIT_ROWS;
    if (s->n_ops == 3)
        return next->kind == OP_EXPERTS && next->in[1] == s->ops[1]->out[0] &&
               next->in[3] == s->ops[2]->out[0];
    return takes_residual(order, s, next);
}

/* The norm of a low-rank projection, and the product after it. */
static bool takes_product(const schedule *order, const stage *s, const op *next)
{
    value normed = s->ops[0]->out[0];
    return !order->prefill && s->n_ops == 1 && next->kind == OP_LINEAR && next->in[0] == normed &&
           order->plan->values[normed].width <= MATVEC_NORMED_WIDTH &&
           next->linear.n_weights == 1 && !op_is_unbounded(next);
}

/* Prefill's attention reads the step's own rows as the store leaves them, unpacked. */
static bool takes_attention(const schedule *order, const stage *s, const op *next)
{
    return order->prefill && next->kind == OP_ATTEND &&
           next->attend.window == s->ops[0]->kv_store.window;
}

const fusion_rule cuda_rules[] = {
    {KIND(OP_LINEAR), encode_linear, takes_router},
    {KIND(OP_EXPERTS), encode_experts, takes_residual},
    {KIND(OP_ADD) | KIND(OP_HC_POST), encode_residual, takes_residual},
    {KIND(OP_RMS_NORM), encode_normed_linear, takes_product},
    {KIND(OP_KV_STORE), encode_attend, takes_attention},

    {KIND(OP_LINEAR), encode_linear, NULL},
    {KIND(OP_EXPERTS), encode_experts, NULL},
    {KIND(OP_ADD) | KIND(OP_HC_POST) | KIND(OP_HC_PRE) | KIND(OP_RMS_NORM), encode_residual, NULL},
    {KIND(OP_KV_STORE), encode_kv_store, NULL},
    {KIND(OP_ATTEND), encode_attend, NULL},
    {KIND(OP_LATENT_ATTEND), encode_latent_attend, NULL},
    {KIND(OP_EMBED), encode_embed, NULL},
    {KIND(OP_COMPRESS), encode_compress, NULL},
    {KIND(OP_ROW_STORE), encode_row_store, NULL},
    {KIND(OP_INDEX_QUERY), encode_index_query, NULL},
    {KIND(OP_INDEX_SELECT), encode_index_select, NULL},
    {KIND(OP_ROUTE), encode_router, NULL},
    {KIND(OP_FFN), encode_ffn, NULL},
    {KIND(OP_GATHER), encode_gather, NULL},
    {KIND(OP_SAMPLE), encode_sample, NULL},
    {KIND(OP_CONCAT), encode_concat, NULL},
    {KIND(OP_STATE_STORE) | KIND(OP_STATE_LOAD), encode_state, NULL},
    {KIND(OP_DELTA_RULE), encode_delta_rule, NULL},
    {KIND(OP_POOL), encode_pool, NULL},
    {KIND(OP_STREAM_GATE), encode_stream_gate, NULL},
    {0},
};
