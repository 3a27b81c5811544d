/* The residual path: embedding, sums, norms, hyper-connections, and the head's ends. */
#include "backend/cuda/encode.h"

static void encode_copy(encoder *e, branch_output branch, const int32_t *picks, value out)
{
    copy_args a = {e->header, branch, picks, rows_of(e, out)};
    launch(e, copy_kernel(&a, e->max_rows), &a.header);
}

/* Either op may be absent. One kernel updates the streams and takes the sums for `pre`. */
static void encode_hyper(encoder *e, const op *post, branch_output branch, const op *pre)
{
    value streams = (post ? post : pre)->in[0];
    hc_update_args a = {.header = e->header,
                        .streams = data_of(e, streams),
                        .width = width_of(e, streams) / HC_STREAMS};
    int n_chunks = a.width / HC_CHUNK_COLUMNS;
    size_t sum_bytes = (size_t)e->max_rows * n_chunks * HC_SUM_WIDTH * sizeof(float);
    if (post) {
        a.branch = branch;
        a.mix = data_of(e, post->in[2]);
        a.updated = data_of(e, post->out[0]);
    }
    if (pre) {
        a.fn = weight(e, pre->hc_pre.fn, FORM_HALVES);
        a.n_fn_rows = (int)pre->hc_pre.fn->n_rows;
        a.sums = pre->out[1] ? take_tail(e, pre->out[1], sum_bytes) : take_work(e, 1, sum_bytes);
    }
    a.header.yields = true;
    launch(e, hc_update_kernel(&a, e->max_rows, e->traits), &a.header);
    if (!pre)
        return;
    hc_mix_args mix = {.header = e->header,
                       .streams = data_of(e, pre->in[0]),
                       .sums = a.sums,
                       .scale = weight(e, pre->hc_pre.scale, FORM_FLOATS),
                       .base = weight(e, pre->hc_pre.base, FORM_FLOATS),
                       .norm = norm_of(e, pre->hc_pre.norm),
                       .out = rows_of(e, pre->out[0]),
                       .mix = data_of(e, pre->out[1]),
                       .n_chunks = n_chunks,
                       .n_rounds = pre->hc_pre.n_rounds,
                       .hc_eps = pre->hc_pre.hc_eps,
                       .shifted = pre->hc_pre.shifted,
                       .earlier_pre = data_of(e, pre->in[1]),
                       .next_pre = data_of(e, pre->out[2])};
    mix.header.yields = true;
    launch(e, hc_mix_kernel(&mix, e->max_rows), &mix.header);
    e->aside = pre->out[1];
    if (!e->aside)
        return;
    /* Sinkhorn's rounds are slow, and not needed soon. */
    e->ways = LAUNCH_BESIDE | LAUNCH_ASIDE;
    launch(e, sinkhorn_kernel(e->max_rows), &mix.header);
}

/* `add` may be NULL. */
static void encode_add_norm(encoder *e, const op *add, branch_output branch, const op *o)
{
    norm_args a = {.header = e->header,
                   .in = data_of(e, (add ? add : o)->in[0]),
                   .norm = norm_of(e, o->norm),
                   .out = rows_of(e, o->out[0]),
                   .branch = branch,
                   .sum = add ? data_of(e, add->out[0]) : NULL};
    a.header.yields = true;
    launch(e, norm_kernel(&a, e->max_rows), &a.header);
}

void encode_sum(encoder *e, const stage *s, int first, branch_output sum)
{
    const op *o = first < s->n_ops ? s->ops[first] : NULL;
    const op *reader = first + 1 < s->n_ops ? s->ops[first + 1] : NULL;
    launcher_join(&e->launcher);
    if (!o) {
        encode_copy(e, sum, NULL, s->ops[first - 1]->out[0]);
    } else if (o->kind == OP_HC_POST) {
        encode_hyper(e, o, sum, reader);
    } else if (reader) {
        encode_add_norm(e, o, sum, reader);
    } else { /* an addition with no norm after it */
        value addend = o->in[1];
        encode_copy(e, sum, NULL, addend);
        encode_copy(e, (branch_output){data_of(e, o->in[0]), data_of(e, addend), 1}, NULL,
                    o->out[0]);
    }
}

void encode_residual(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    branch_output second = {.y = data_of(e, o->in[1])};
    if (o->kind == OP_HC_PRE) {
        encode_hyper(e, NULL, second, o);
    } else if (o->kind == OP_RMS_NORM) {
        encode_add_norm(e, NULL, second, o);
    } else if (o->kind == OP_HC_POST || (s->n_ops > 1 && s->ops[1]->kind == OP_RMS_NORM)) {
        encode_sum(e, s, 0, second);
    } else {
        int n_addends = width_of(e, o->in[1]) / width_of(e, o->in[0]);
        encode_sum(e, s, 1, (branch_output){data_of(e, o->in[0]), second.y, n_addends});
    }
}

void encode_embed(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    const tensor *table = o->embed.table;
    embed_args a = {.header = e->header,
                    .table = weight(e, table, FORM_STORED),
                    .type = table->type,
                    .row_bytes = table->row_bytes,
                    .n_columns = (int)table->n_columns,
                    .n_copies = o->embed.n_copies,
                    .out = rows_of(e, o->out[0]),
                    .earlier_tokens = data_of(e, o->in[0])};
    launch(e, embed_kernel(&a, e->max_rows), &a.header);
}

void encode_concat(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    concat_args a = {.header = e->header, .out = rows_of(e, o->out[0]), .n_runs = o->concat.n_runs};
    for (int i = 0; i < OP_MAX_INPUTS; i++)
        a.in[i] = rows_of(e, o->in[i]);
    launch(e, concat_kernel(&a, e->max_rows), &a.header);
}

void encode_gather(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    branch_output rows = {.y = data_of(e, o->in[0])};
    encode_copy(e, rows, e->memory->step->outputs, o->out[0]);
}

void encode_sample(encoder *e, const stage *s)
{
    const op *o = s->ops[0];
    sample_args a = {e->header,
                     data_of(e, o->in[0]),
                     data_of(e, o->in[1]),
                     data_of(e, o->in[2]),
                     width_of(e, o->in[0]),
                     data_of(e, o->out[0])};
    launch(e, sample_kernel(e->max_rows), &a.header);
}
